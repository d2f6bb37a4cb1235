"""compat.pyg beside what pytorch_cluster 1.6.3 gave, and beside the plain formulas for what that lacks on the CPU."""

import inspect
from math import inf, nan

import pytest
import torch
from data.record_compat import points, pyg_calls, recorded

import tritongrad
from tritongrad._ops.neighbours import api
from tritongrad.compat import pyg

RECORDED = recorded("pyg")
ON_KERNELS = ["knn batches", "radius at rounded radii", "radius_graph", "nearest batches", "fps batches"]


def pairs(edges):
    return sorted(edges.T.tolist())


@pytest.mark.parametrize(
    "case, routing", [*[(case, "never") for case in RECORDED], *[(case, "always") for case in ON_KERNELS]]
)
def test_results_are_those_of_pytorch_cluster(case, routing, rig):
    calls, (wanted,) = pyg_calls(pyg, rig.device), RECORDED[case]
    assert calls.keys() == RECORDED.keys()
    with tritongrad.routing(routing):
        found = calls[case]()
    assert (found.dtype, found.shape, found.device) == (wanted.dtype, wanted.shape, rig.device)
    # Its radius search gives a query's neighbours in no order.
    assert pairs(found) == pairs(wanted) if case.startswith("radius") else found.tolist() == wanted.tolist()
    assert bool(rig.work) == (routing == "always")


def test_the_signatures_are_those_of_pytorch_geometric():
    def parameters(function):
        return " ".join(
            str(each.replace(annotation=each.empty)) for each in inspect.signature(function).parameters.values()
        )

    last, flow = "num_workers=1 batch_size=None", "flow='source_to_target'"
    assert {name: parameters(getattr(pyg, name)) for name in pyg.__all__} == {
        "fps": "x batch=None ratio=0.5 random_start=True batch_size=None",
        "knn": f"x y k batch_x=None batch_y=None cosine=False {last}",
        "knn_graph": f"x k batch=None loop=False {flow} cosine=False {last}",
        "nearest": "x y batch_x=None batch_y=None",
        "radius": f"x y r batch_x=None batch_y=None max_num_neighbors=32 {last}",
        "radius_graph": f"x r batch=None loop=False max_num_neighbors=32 {flow} {last}",
    }


@pytest.fixture
def in_torch():
    """These tests are about the layer, and not about the kernels beneath it."""
    with tritongrad.routing("never"):
        yield


def test_cosine_ranks_by_angle_and_a_row_of_zeros_has_none(device, in_torch):
    x = points(9, 4, seed=0).to(device)
    order = torch.cosine_similarity(x[:8, None], x[:8], 2).argsort(descending=True)
    x = x * torch.tensor([1e-30, 1, 1e30, 5, 1, 0.1, 1, 1, 0], device=device)[:, None]
    assert pyg.knn(x, x, 9, cosine=True)[1].tolist() == order.flatten().tolist()
    assert pyg.knn_graph(x.requires_grad_(), 2, cosine=True)[0].tolist() == order[:, 1:3].flatten().tolist()


@pytest.mark.parametrize("most", [0, 3, 100, None])
@pytest.mark.parametrize("by_cloud", [False, True])
def test_a_full_ball_keeps_the_nearest(by_cloud, most, device, in_torch, monkeypatch):
    if by_cloud:
        monkeypatch.setattr(pyg, "may_read", lambda offsets: False)
        monkeypatch.setattr(api, "MAX_K", 64)
    x, batch = torch.randn(170, 2, dtype=torch.float64), torch.tensor([0] * 20 + [3] * 150)
    matrix = torch.cdist(x, x).where(batch[:, None] == batch, inf).fill_diagonal_(inf)
    distances, indices = (each[:, :most] for each in matrix.sort())
    found = pyg.radius_graph(x.to(device), 3.0, batch, max_num_neighbors=most)
    assert found.tolist() == [indices[distances < 3].tolist(), (distances < 3).nonzero()[:, 0].tolist()]
    assert most is not None or (distances < 3).sum(1).max() > 128


def test_equal_points_get_k_neighbours_and_nan_none(device, in_torch):
    x = torch.tensor([1, 1, 1, nan], device=device)
    assert pyg.knn_graph(x, 1).tolist() == [[1, 0, 0], [0, 1, 2]]


@pytest.mark.parametrize("dtype", [torch.float16, torch.int32], ids=str)
def test_other_dtypes_keep_their_range(dtype, device, in_torch):
    x, batch = torch.tensor([0, 300, 900], device=device).to(dtype), torch.zeros(3, dtype=torch.int32, device=device)
    for query in (x[:1], x[:1].float()):
        assert pyg.radius(x, query, 500, batch).tolist() == [[0, 0], [0, 1]]


def test_no_points(device):
    none, batch, some = (
        torch.ones(0, 3, device=device),
        torch.zeros(0, device=device).long(),
        torch.ones(2, 3).to(device),
    )
    edges = pyg.knn_graph(none, 2, batch), pyg.radius_graph(none, 1.0, batch, batch_size=0), pyg.knn(some, none, 1)
    assert [each.shape for each in edges] == [(2, 0)] * 3
    assert pyg.fps(none, batch).shape == pyg.nearest(none, none).shape == pyg.fps(some, ratio=0).shape == (0,)


def test_fps_starts_anywhere_and_passes_over_a_skipped_cloud(device, in_torch):
    x, batch = torch.randn(300, 2, 2, device=device), torch.arange(300, device=device) // 3 * 2
    chosen = pyg.fps(x, batch, 0.3)
    assert batch[chosen].equal(batch.unique()) and (chosen % 3).unique().tolist() == [0, 1, 2]
    assert pyg.fps(x, batch, 1.0).sort().values.tolist() == list(range(300))


_X, _BATCH = torch.ones(3, 2), torch.tensor([0, 0, 2])


@pytest.mark.parametrize(
    "function, args, keywords, words",
    [
        (pyg.knn_graph, (_X, 1, _BATCH.flip(0)), {}, "must be sorted"),
        (pyg.fps, (_X, _BATCH - 1), {}, "must not be negative"),
        (pyg.radius, (_X, _X, 1.0, _BATCH, _BATCH[:2]), {}, "one integer for each of 3 points"),
        (pyg.knn, (_X, _X, 1, _BATCH), {}, "the other must be given too"),
        (pyg.knn, (_X, _X, -1), {}, "neighbours must not be negative"),
        (pyg.knn, (_X[None], _X[None], 1), {}, r"shape \(N, F\)"),
        (pyg.knn, (_X, _X[:, :1], 1), {}, "x has 2 columns and y has 1"),
        (pyg.knn_graph, (_X * 1j, 1), {}, "must be real"),
        (pyg.radius, (_X, _X, -1.0), {}, "r must not be negative, but is -1.0$"),
        (pyg.radius_graph, (_X, 1.0, _BATCH), {"batch_size": 2}, "names cloud 2"),
        (pyg.radius_graph, (_X, 1.0), {"flow": "up"}, "flow must be"),
        (pyg.nearest, (_X, _X, _BATCH, _BATCH // 2), {}, "points in x and none in y"),
        (pyg.nearest, (_X, _X[:0]), {}, "points in x and none in y"),
        (pyg.fps, (_X, None, 1.5), {}, "ratio must be from 0 to 1"),
    ],
)
def test_what_cannot_be_honoured_raises(function, args, keywords, words, in_torch):
    with pytest.raises(ValueError, match=words):
        function(*args, **keywords)
