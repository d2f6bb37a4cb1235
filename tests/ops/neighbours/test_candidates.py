"""Which rows a query may choose: packed clouds, a radius and `exclude_self`, on the kernels and in torch ops."""

from itertools import accumulate, pairwise
from math import inf, nan

import pytest
import torch
from support import AGAIN, SEARCH, SPLIT, assert_accurate, assert_same_bits, reached

import tritongrad
from tritongrad._ops.neighbours import packed, selection

WAYS = {
    "ranking": (3, {}),
    "differences": (3, SEARCH),
    "products differences split": (12, {**SPLIT, **AGAIN}),
    "torch": (3, {}),
    "torch, with offsets that it may not read": (3, {}),
}


@pytest.fixture(params=WAYS)
def width(request, rig, tune, monkeypatch):
    (columns, limits), in_torch = WAYS[request.param], request.param.startswith("torch")
    tune(**limits)
    if "read" in request.param:
        monkeypatch.setattr(selection, "may_read", lambda offsets: False)
    with tritongrad.routing("never" if in_torch else "always"):
        yield columns
    assert not rig.work if in_torch else set(request.param.split()) <= reached(rig.work)


@pytest.fixture(params=["always", "never"])
def routed(request, rig):
    with tritongrad.routing(request.param):
        yield
    assert bool(rig.work) == (request.param == "always")


def offsets_on(device, x_offsets, y_offsets):
    return {"x_offsets": torch.tensor(x_offsets, device=device), "y_offsets": torch.tensor(y_offsets, device=device)}


def expected(x, y, k, x_offsets=None, y_offsets=None, radius=inf, exclude_self=False):
    """From the whole matrix in float64, with a loop over the clouds."""
    allowed = torch.full((len(x), len(y)), x_offsets is None)
    if x_offsets is not None:
        spans = [
            pairwise(accumulate([min(max(at, 0), len(rows)) for at in offsets.tolist()], max))
            for offsets, rows in ((x_offsets, x), (y_offsets, y))
        ]
        for queries, rows in zip(*spans, strict=True):
            allowed[slice(*queries), slice(*rows)] = True
    if exclude_self:
        allowed.diagonal().fill_(False)
    x, y = x.cpu().double(), y.cpu().double()
    matrix = torch.cdist(x.detach(), y.detach(), 2, "donot_use_mm_for_euclid_dist")
    matrix = torch.nn.functional.pad(matrix.where(allowed & (matrix <= radius), inf), (0, k), value=inf)
    values, indices = (each[:, :k] for each in matrix.sort(stable=True))
    differences = (x[:, None] - y[indices.clamp(max=len(y) - 1)]).where(values[..., None] < inf, 0)
    return differences.norm(dim=-1).where(values < inf, inf), indices.where(values < inf, -1)


def assert_as_expected(device, x, y, k, **options):
    operands = [each.to(device).requires_grad_() for each in (x, y)]
    found, (distances, indices) = tritongrad.knn(*operands, k, **options), expected(*operands, k, **options)
    assert found.indices.tolist() == indices.tolist()
    assert_accurate(found.distances, distances)
    incoming = torch.randn(indices.shape)
    grads = torch.autograd.grad(found.distances, operands, incoming.masked_fill(indices < 0, nan).to(device))
    for grad, wanted in zip(grads, torch.autograd.grad(distances, operands, incoming.double()), strict=True):
        assert_accurate(grad, wanted.double())
    return indices


def test_a_query_searches_only_its_own_cloud(width, rig):
    """The rows just outside each cloud are its queries' nearest, and share a group with rows inside."""
    x_offsets, y_offsets = [1, 3, 3, 4, 5, 7], [3, 401, 403, 403, 405, 899]
    x, y = torch.randn(8, width), torch.randn(901, width)
    y[2], y[401], y[404], y[899] = x[1], x[1], x[5], x[5]
    x[0], x[7], y[0], y[900] = nan, nan, nan, nan
    indices = assert_as_expected(rig.device, x, y, 3, **offsets_on(rig.device, x_offsets, y_offsets))
    assert (indices >= 0).sum(1).tolist() == [0, 3, 3, 0, 2, 3, 3, 0]


def test_a_row_is_no_neighbour_of_itself_but_an_equal_row_is(width, rig):
    y = torch.randn(300, width)
    y[299] = y[0] = y[3]
    assert assert_as_expected(rig.device, y[:4].clone(), y, 2, exclude_self=True)[::3].tolist() == [[3, 299], [0, 299]]


def test_all_three_together(width, rig):
    y = torch.randn(420, width).div(width**0.5)
    y[3] = 9
    options = {"radius": 1, "exclude_self": True, **offsets_on(rig.device, [0, 2, 5], [0, 2, 420])}
    assert (assert_as_expected(rig.device, y[:5].clone(), y, 4, **options) >= 0).sum(1)[3:].tolist() == [0, 4]


@pytest.mark.parametrize("dtype", [torch.int64, torch.int8], ids=str)
@pytest.mark.parametrize("routing", ["always", "never", "never, unread"])
def test_offsets_are_clamped_and_never_fall(routing, dtype, rig, monkeypatch):
    monkeypatch.setattr(packed, "BLOCK", 4)
    if "unread" in routing:
        monkeypatch.setattr(selection, "may_read", lambda offsets: False)
    far = torch.iinfo(dtype).max
    given = offsets_on(rig.device, [-far, 2, 1, 3, 0, 1, 4, far, 5], [1, 3, 4, 2, -1, 0, 6, far, 0])
    given = {name: each.to(dtype).repeat_interleave(2)[::2] for name, each in given.items()}
    with tritongrad.routing(routing.partition(",")[0]):
        indices = assert_as_expected(rig.device, torch.randn(5, 3), torch.randn(7, 3), 3, **given)
    assert [set(each) - {-1} for each in indices.tolist()] == [{1, 2}, {1, 2}, set(), {4, 5}, {6}]
    assert bool(rig.work) == (routing == "always")


@pytest.mark.parametrize("squared", [False, True])
def test_a_row_at_the_radius_counts_and_nan_never_does(squared, routed, rig):
    just_beyond = torch.tensor(0.1).nextafter(torch.tensor(1.0)).item()
    x, y = torch.zeros(1, 1, device=rig.device), torch.tensor([[nan], [just_beyond], [0.1], [inf], [0]]).to(rig.device)
    for radius, rows in ((0, [4]), (0.1, [4, 2]), (1e9, [4, 2, 1]), (inf, [4, 2, 1, 3])):
        distances, indices = tritongrad.nn.KNN(6, squared=squared, radius=radius)(x, y)
        assert indices[0].tolist() == rows + [-1] * (6 - len(rows)) and (distances[indices < 0] == inf).all()


def test_the_radius_applies_before_a_half_distance_is_rounded(routed, rig):
    y = torch.tensor([[1, 2**-6], [1, 0]], dtype=torch.bfloat16, device=rig.device)
    assert tritongrad.knn(torch.zeros_like(y[:1]), y, 2, radius=1).indices.tolist() == [[1, -1]]


def test_padded_clouds_count_their_own_rows_from_the_start_of_each(routed, rig):
    x = torch.tensor([[0.0, 1, 5], [0, 4, 5]], device=rig.device)[..., None]
    lengths = torch.tensor([1, 3], device=rig.device)
    found = tritongrad.knn(x, x, 2, x_lengths=lengths, y_lengths=lengths, radius=4, exclude_self=True)
    assert found.indices.tolist() == [[[-1, -1]] * 3, [[1, -1], [2, 0], [1, -1]]]


@pytest.mark.parametrize("rows", [(0, 2), (2, 0), (0, 0), (2, 2)], ids=str)
def test_no_rows_or_no_clouds(rows, rig):
    x, y = (torch.ones(count, 3, device=rig.device, requires_grad=True) for count in rows)
    given = offsets_on(rig.device, *[[1] if all(rows) else [0, 9]] * 2)
    for options in (given, {"radius": 1}) if not all(rows) else (given,):
        distances, indices = tritongrad.knn(x, y, 3, **options)
        assert indices.tolist() == [[-1] * 3] * len(x) and (distances == inf).all()
        assert not any(each.any() for each in torch.autograd.grad(distances.sum(), [x, y]))
    assert tritongrad.chamfer(x, y, **given).tolist() == ([] if all(rows) else [inf] if any(rows) else [0])


def test_chamfer_of_packed_clouds(routed, rig):
    """Neither an empty cloud, nor one with a NaN, nor a row in no cloud touches the others."""
    x, y = torch.randn(7, 3), torch.randn(6, 3)
    x[0], x[3], y[5] = nan, nan, inf
    x, y = (each.to(rig.device).requires_grad_() for each in (x, y))
    found = tritongrad.nn.Chamfer()(x, y, **offsets_on(rig.device, [1, 3, 0, 4, 5, 5, 7], [0, 1, 1, 2, 2, 3, 5]))
    matrices = torch.cdist(x[1:3], y[:1]), torch.cdist(x[5:], y[3:5])
    alone = torch.stack([each.amin(0).mean() + each.amin(1).mean() for each in matrices])
    torch.testing.assert_close(found.tolist(), [alone[0].item(), 0.0, nan, inf, inf, alone[1].item()], equal_nan=True)
    torch.testing.assert_close(*[torch.autograd.grad(each[0] - 2 * each[-1], [x, y]) for each in (found, alone)])


def test_a_compiled_graph_takes_other_offsets(rig):
    def both(x, offsets):
        given = {"x_offsets": offsets, "y_offsets": offsets}
        distances, indices = tritongrad.knn(x, x, 2, radius=2.5, exclude_self=True, **given)
        return distances.where(indices >= 0, 0).sum() + tritongrad.chamfer(x, x.cos(), **given).sum(), indices

    x = torch.randn(4, 3, device=rig.device, requires_grad=True)
    compiled = torch.compile(both, fullgraph=True, backend="aot_eager")
    for offsets in torch.tensor([[0, 1, 4], [0, 2, 3]], device=rig.device):
        rig.work.clear()
        found = compiled(x, offsets)
        assert "ranges" in reached(rig.work)
        with tritongrad.routing("never"):
            wanted = both(x, offsets)
        torch.testing.assert_close(*[(*each, torch.autograd.grad(each[0], x)) for each in (found, wanted)])


def test_transforms_and_export_of_packed_clouds():
    def loss(x, offsets):
        return tritongrad.chamfer(x, x.cos(), x_offsets=offsets, y_offsets=offsets).sum()

    xs, offsets = torch.randn(2, 6, 3), torch.tensor([[0, 2, 6], [1, 5, 6]])
    module = type("Model", (torch.nn.Module,), {"forward": lambda self, *args: loss(*args)})()
    program = torch.export.export(module, (xs[0], offsets[0])).module()
    torch.testing.assert_close(program(xs[1], offsets[1]), loss(xs[1], offsets[1]))
    for in_dim, given in ((None, offsets[0]), (0, offsets)):
        (wanted,) = torch.autograd.grad(sum(map(loss, xs.requires_grad_(), given.expand(2, 3))), xs)
        torch.testing.assert_close(torch.vmap(torch.func.grad(loss), (0, in_dim))(xs, given), wanted)


def test_many_small_clouds_do_not_cost_the_square_of_the_total(monkeypatch):
    pairs, search = [], selection._search

    def counted(query, x, y, allowed):
        pairs.append(x.shape[:-1].numel() * y.shape[-2])
        return search(query, x, y, allowed)

    monkeypatch.setattr(selection, "_search", counted)
    sizes = torch.cat([torch.tensor([0, 300]), torch.randint(9, (200,))])
    x, offsets = torch.randn(int(sizes.sum()), 3), sizes.cumsum(0)
    with tritongrad.routing("never"):
        assert_as_expected("cpu", x, x.cos(), 2, x_offsets=offsets, y_offsets=offsets)
    assert len(pairs) <= 5 and sum(pairs) < 2 * sizes.square().sum()


@pytest.mark.gpu
@pytest.mark.parametrize("width, k, most", [(3, 1, 900), (3, 16, 900), (64, 16, 900), (3, 8, 40)])
def test_real_sizes_replay_in_a_cuda_graph_with_other_offsets(width, k, most, rig):
    def step():
        options = {"x_offsets": offsets, "y_offsets": offsets}
        distances, indices = tritongrad.knn(x, x, k, radius=1.5 * width**0.5, exclude_self=True, **options)
        total = distances.where(indices >= 0, 0).sum() + tritongrad.chamfer(x, x.cos(), **options).sum()
        return distances.detach(), indices, *torch.autograd.grad(total, x)

    # Multiples of 1/16 have exact sums of squares, so the order cannot depend on a rounding.
    x = torch.randn(12_000, width, device=rig.device).mul(16).round().div(16).requires_grad_()
    first, second = torch.randint(most, (2, 24_000 // most), device=rig.device).cumsum(1)
    offsets, graph = first, torch.cuda.CUDAGraph()
    step()
    with torch.cuda.graph(graph):
        replayed = step()
    offsets.copy_(second)
    graph.replay()
    for each, again in zip(replayed, step(), strict=True):
        assert_same_bits(each, again)
    rows = x.detach()[: int(offsets[offsets <= 3000].max())]
    wanted = expected(rows, rows, k, offsets, offsets, 1.5 * width**0.5, True)[1]
    assert replayed[1][: len(rows)].cpu().equal(wanted)


@pytest.mark.parametrize(
    "change, error, words",
    [
        ({"y_offsets": None}, RuntimeError, "must be given together"),
        ({"x_offsets": [0, 4]}, TypeError, "x_offsets must be a tensor"),
        ({"y_offsets": torch.tensor([0.0, 5])}, RuntimeError, "y_offsets must hold integers"),
        ({"y_offsets": torch.tensor([0, 5], device="meta")}, RuntimeError, "same device"),
        ({"x_offsets": torch.tensor([[0, 4]])}, RuntimeError, "x_offsets must be 1-D"),
        ({"x_offsets": torch.zeros(0).long()}, RuntimeError, "one entry more than there are clouds"),
        ({"x_offsets": torch.tensor([0, 1, 4])}, RuntimeError, "x_offsets has 3 entries and y_offsets has 2"),
        ({"x": torch.ones(1, 4, 3)}, RuntimeError, "x must have 2 dims"),
        ({"x_lengths": torch.tensor(1)}, RuntimeError, "lengths and offsets cannot both"),
        ({"k": 0}, RuntimeError, "k must be at least 1"),
        ({"k": 5, "exclude_self": True, "x_offsets": None, "y_offsets": None}, RuntimeError, "from 1 to the 4 rows"),
        ({"k": 1, "radius": -1}, RuntimeError, "radius must not be negative"),
        ({"k": 1, "radius": nan}, RuntimeError, "radius must not be negative"),
        ({"k": 1, "radius": torch.tensor(1.0)}, TypeError, "radius must be a number"),
    ],
)
def test_errors_come_before_any_launch(change, error, words, rig):
    given = {"x": torch.ones(4, 3), "y": torch.ones(5, 3), **offsets_on("cpu", [0, 4], [0, 5]), **change}
    given = {name: x.to(rig.device) if torch.is_tensor(x) and x.is_cpu else x for name, x in given.items()}
    with pytest.raises(error, match=f"knn.*{words}"):
        tritongrad.knn(**{"k": 1, **given})
    if "k" not in change:
        with pytest.raises(error, match=f"chamfer.*{words}"):
            tritongrad.chamfer(**given)
    assert not rig.work


def test_a_second_search_keeps_to_each_cloud(rig, tune):
    tune(**SPLIT, **AGAIN)
    points = torch.randn(300, 35) + 3000 * torch.randn(2, 35)[torch.arange(300) % 2]
    options = {**offsets_on(rig.device, [0, 3, 3, 9], [0, 70, 75, 297]), "exclude_self": True}
    found = tritongrad.knn(points[:10].to(rig.device), points.to(rig.device), 3, **options)
    assert found.indices.tolist() == expected(points[:10], points, 3, **options)[1].tolist()
    assert {"products", "differences"} <= reached(rig.work)
