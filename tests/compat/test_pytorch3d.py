"""compat.pytorch3d beside what pytorch3d 0.7.4 gave, and the plain formulas for the arguments that came later."""

import inspect
from math import nan
from types import SimpleNamespace

import pytest
import torch
from data.record_compat import points, pytorch3d_calls, pytorch3d_results, recorded
from support import assert_same_bits
from torch.nn.utils.rnn import pad_sequence

import tritongrad
from tritongrad.compat import pytorch3d
from tritongrad.compat.pytorch3d import ball_query, chamfer_distance, knn_gather, knn_points, sample_farthest_points

RECORDED = recorded("pytorch3d")
ON_KERNELS = ["knn_points padded", "ball_query", "sample_farthest_points list", "chamfer_distance Pointclouds"]


class Pointclouds:
    """As much of pytorch3d's class as its loss uses."""

    def __init__(self, clouds, normals=None):
        self.clouds, self.normals = clouds, normals

    def points_padded(self):
        return pad_sequence(self.clouds, batch_first=True)

    def num_points_per_cloud(self):
        return torch.tensor(list(map(len, self.clouds)), device=self.clouds[0].device)

    def normals_padded(self):
        return self.normals and pad_sequence(self.normals, batch_first=True)


@pytest.mark.parametrize(
    "case, routing", [*[(case, "never") for case in RECORDED], *[(case, "always") for case in ON_KERNELS]]
)
def test_results_and_gradients_are_those_of_pytorch3d(case, routing, rig):
    calls = pytorch3d_calls(SimpleNamespace(**vars(pytorch3d), Pointclouds=Pointclouds), rig.device)
    assert calls.keys() == RECORDED.keys()
    with tritongrad.routing(routing):
        found = pytorch3d_results(calls[case], rig.device)
    torch.testing.assert_close(found, RECORDED[case], rtol=1e-5, atol=2e-6, check_device=False)
    assert bool(rig.work) == (routing == "always")


def test_the_signatures_are_those_of_pytorch3d():
    def parameters(function):
        return " ".join(
            str(each.replace(annotation=each.empty)) for each in inspect.signature(function).parameters.values()
        )

    assert {name: parameters(getattr(pytorch3d, name)) for name in pytorch3d.__all__} == {
        "ball_query": "p1 p2 lengths1=None lengths2=None K=500 radius=0.2 return_nn=True "
        "skip_points_outside_cube=False",
        "chamfer_distance": "x y x_lengths=None y_lengths=None x_normals=None y_normals=None weights=None "
        "batch_reduction='mean' point_reduction='mean' norm=2 single_directional=False abs_cosine=True",
        "knn_gather": "x idx lengths=None",
        "knn_points": "p1 p2 lengths1=None lengths2=None norm=2 K=1 version=-1 return_nn=False return_sorted=True",
        "sample_farthest_points": "points lengths=None K=50 random_start_point=False",
    }
    x = torch.ones(1, 1, 1)
    assert knn_points(x, x)._fields == ball_query(x, x)._fields == ("dists", "idx", "knn")


@pytest.fixture
def in_torch():
    """These tests are about the layer, and not about the kernels beneath it."""
    with tritongrad.routing("never"):
        yield


def test_the_later_arguments_of_chamfer_distance(device, in_torch):
    x, y, u, v = (points(2, rows, 3, seed=seed).to(device) for seed, rows in enumerate((4, 5, 4, 5)))
    matrix, weights = (x[:, :, None] - y[:, None]).square().sum(-1), torch.tensor([3.0, 1.0], device=device)
    (there, nearest), back = matrix.min(2), matrix.amin(1)
    cosines = torch.cosine_similarity(u, v.take_along_dim(nearest[..., None], 1), 2)
    each = {"batch_reduction": None, "point_reduction": None}
    for options, wanted in [
        (each, ((there, back), None)),
        ({"single_directional": True}, (there.mean(), None)),
        ({"point_reduction": "max"}, (torch.maximum(there.amax(1), back.amax(1)).mean(), None)),
        (
            {"point_reduction": "max", "single_directional": True, "weights": weights},
            (there.amax(1) @ weights / 4, None),
        ),
        ({**each, "single_directional": True, "x_normals": u, "y_normals": v}, (there, 1 - cosines.abs())),
        (
            {"single_directional": True, "abs_cosine": False, "x_normals": u, "y_normals": v},
            (there.mean(), 1 - cosines.mean()),
        ),
        ({"weights": weights * 0}, (there.sum() * 0, None)),
    ]:
        torch.testing.assert_close(chamfer_distance(x, y, **options), wanted)
    assert [each.shape for each in chamfer_distance(x, y, None, None, u, v, **each)[1]] == [(2, 4), (2, 5)]


def test_padding_that_holds_nan_reaches_no_result_or_gradient(device, in_torch):
    def results(padding):
        x = points(2, 3, 3, seed=0).to(device)
        x[0, 2:], x[1, 0:] = padding, padding
        y, lengths = x.requires_grad_() * 0.5, torch.tensor([2, 0], device=device)
        found = [
            *chamfer_distance(x, y, lengths, lengths, y, x),
            *ball_query(x, y, lengths, lengths, 3, 9.0)[::2],
            *knn_points(x, y, lengths, lengths, K=3, return_nn=True)[::2],
            sample_farthest_points(x, lengths, 3)[0],
        ]
        return *found, *torch.autograd.grad(sum(each.sum() for each in found), x)

    torch.testing.assert_close(results(nan), results(0.0))


@pytest.mark.parametrize("sizes", [(0, 2, 2), (2, 0, 2), (2, 2, 0)], ids=["no clouds", "no queries", "no points"])
def test_empty_tensors(sizes, device):
    x, y = (torch.ones(sizes[0], rows, 3, device=device, requires_grad=True) for rows in sizes[1:])
    zeros, loss = torch.zeros(*sizes[:2], 4, device=device), chamfer_distance(x, y, x_normals=x, y_normals=y)[0]
    padded = zeros, zeros.long(), zeros[..., None].expand(-1, -1, -1, 3)
    torch.testing.assert_close(tuple(knn_points(x, y, K=4, return_nn=True)), padded)
    torch.testing.assert_close(tuple(ball_query(x, y, K=4)), (zeros, zeros.long() - 1, padded[2]))
    assert loss == 0 and not any(each.any() for each in torch.autograd.grad(loss, [x, y]))
    chosen, idx = sample_farthest_points(y[:, :0], K=[4] * sizes[0], random_start_point=True)
    assert not chosen.any() and idx.tolist() == [[-1] * 4] * sizes[0]


def test_a_random_start_is_any_real_point(device, in_torch):
    x, lengths = points(200, 5, 2, seed=0).to(device), torch.tensor([3, 5] * 100, device=device)
    starts = sample_farthest_points(x, lengths, torch.ones_like(lengths), True)[1]
    assert [each.unique().tolist() for each in (starts[::2], starts[1::2])] == [[0, 1, 2], [0, 1, 2, 3, 4]]


def test_the_loss_of_half_clouds_is_fp32(device, in_torch):
    x = torch.full((1, 2, 1), 300.0, dtype=torch.float16, device=device)
    torch.testing.assert_close(chamfer_distance(x, x * 0)[0], torch.tensor(180_000.0, device=device))


def test_the_loss_of_half_normals_is_summed_in_fp32(device, in_torch):
    x = torch.ones(1, 40_000, 1, dtype=torch.float16, device=device)
    loss = chamfer_distance(x, x[:, :1], x_normals=x, y_normals=-x[:, :1], abs_cosine=False)[1]
    torch.testing.assert_close(loss, torch.tensor(4.0, device=device))


def _step(x, lengths):
    centres = sample_farthest_points(x, lengths, 64, False)[0]
    found = ball_query(centres, x, None, lengths, 32, 0.5), knn_points(x, centres, lengths, K=3, return_nn=True)
    loss = sum(chamfer_distance(centres, x, None, lengths, centres, x, lengths.float()))
    return loss + sum(each.dists.sum() + each.knn.square().sum() for each in found)


def test_a_step_compiles_as_one_graph():
    x, lengths = points(2, 5, 3, seed=0).requires_grad_(), torch.tensor([5, 3])
    with tritongrad.routing("never"):
        found = [step(x, lengths) for step in (torch.compile(_step, fullgraph=True, backend="eager"), _step)]
    torch.testing.assert_close(*[(each, torch.autograd.grad(each, x)) for each in found])


@pytest.mark.gpu
def test_a_step_replays_in_a_cuda_graph_with_the_same_bits(rig):
    x = torch.randn(4, 2000, 3, device=rig.device, requires_grad=True)
    lengths, graph = torch.tensor([2000, 700, 40, 1999], device=rig.device), torch.cuda.CUDAGraph()
    (wanted,) = torch.autograd.grad(_step(x, lengths), x)
    with torch.cuda.graph(graph):
        (found,) = torch.autograd.grad(_step(x, lengths), x)
    graph.replay()
    assert_same_bits(found, wanted)
    assert rig.work


_X, _TWO = torch.ones(2, 4, 3), torch.tensor([1, 5])


@pytest.mark.parametrize(
    "function, args, keywords, words",
    [
        (knn_points, (_X, _X[:1]), {}, "agree in N and D"),
        (ball_query, (_X, _X[..., :2]), {}, "agree in N and D"),
        (knn_points, (_X, _X), {"norm": 3}, "norm must be 1 or 2"),
        (knn_gather, (_X, torch.zeros(1, 1, 1).long()), {}, "idx must have the shape"),
        (sample_farthest_points, (_X, _TWO), {}, "a length of 5 is above the 4 points"),
        (sample_farthest_points, (_X, _TWO[:1]), {}, "lengths must have the shape"),
        (sample_farthest_points, (_X, [1, 2], 1, True), {}, "lengths must be a tensor of integers"),
        (knn_gather, (_X, torch.zeros(2, 1, 1).long(), _TWO / 2), {}, "lengths must be a tensor of integers"),
        (chamfer_distance, (_X, _X), {"x_normals": _X, "y_normals": _X[..., :1]}, "normals of x have 3 columns"),
        (sample_farthest_points, (_X,), {"K": [1]}, "one count for each"),
        (chamfer_distance, (_X[0], _X[0]), {}, r"shape \(N, P, D\)"),
        (chamfer_distance, ([_X], _X), {}, "got a list"),
        (chamfer_distance, (Pointclouds(list(_X)), _X, _TWO), {}, "of its own"),
        (chamfer_distance, (_X, _X), {"x_normals": _X[:, :2]}, "do not fit"),
        (chamfer_distance, (_X, _X), {"weights": -_TWO}, "must not be negative"),
        (chamfer_distance, (_X, _X), {"weights": _TWO[:1]}, "weights must have the shape"),
        (chamfer_distance, (_X, _X), {"batch_reduction": "max"}, "batch_reduction must be"),
        (chamfer_distance, (_X, _X), {"point_reduction": "min"}, "point_reduction must be"),
        (chamfer_distance, (_X, _X), {"point_reduction": None}, "needs batch_reduction=None"),
        (chamfer_distance, (_X, _X), {"point_reduction": "max", "y_normals": _X}, "takes no normals"),
    ],
)
def test_what_cannot_be_honoured_raises(function, args, keywords, words):
    with pytest.raises(ValueError, match=words):
        function(*args, **keywords)
