"""knn and chamfer on hard data, through each way of searching and through the reference in torch ops."""

from math import inf, nan

import pytest
import torch
from records import doubles, nearest
from support import AGAIN, FLOATS, HARD, SEARCH, SPLIT, as_tuple, assert_accurate, assert_same_bits, name_of, reached
from torch.utils._python_dispatch import TorchDispatchMode

import tritongrad
from tritongrad._core.layout import cdiv
from tritongrad._core.plan import Plan
from tritongrad._ops.distances.reference import blocks
from tritongrad._ops.neighbours import tiling
from tritongrad._ops.neighbours.api import MAX_K
from tritongrad._ops.neighbours.kernels.ranking import NO_BOUND
from tritongrad._ops.neighbours.plan import plan_forward
from tritongrad._ops.neighbours.query import Query

WAYS = {
    "ranking": (3, {}),
    "differences": (3, SEARCH),
    "products": (12, SEARCH),
    "differences split": (3, SPLIT),
    "products differences split": (12, {**SPLIT, **AGAIN}),
    "torch": (3, {}),
}
"""What a search of some tens of rows reaches, and the width and limits that lead there."""


@pytest.fixture(params=WAYS)
def width(request, rig, tune):
    columns, limits = WAYS[request.param]
    tune(**limits)
    with tritongrad.routing("never" if request.param == "torch" else "always"):
        yield columns
    assert not rig.work if request.param == "torch" else set(request.param.split()) <= reached(rig.work)


def leaves(rig, *tensors):
    return [x.to(rig.device).requires_grad_() for x in tensors]


def assert_nearest(x, y, k, p=2.0):
    """Each neighbour is at the distance given, which is that of the true one. Then the gradients of those pairs."""
    distances, indices = tritongrad.knn(x, y, k, p)
    in_double = doubles([x, y])
    chosen = torch.linalg.vector_norm(in_double[0][:, None] - in_double[1][indices.cpu()], p, -1)
    for expected in (nearest(*in_double, k, p).distances, chosen):
        torch.testing.assert_close(distances.cpu().double(), expected, rtol=1e-5, atol=0)
    assert (indices.sort().values.diff() > 0).all()
    incoming = torch.randn_like(distances)
    wanted = torch.autograd.grad(chosen, in_double, incoming.cpu().double())
    for grad, each in zip(torch.autograd.grad(distances, [x, y], incoming), wanted, strict=True):
        assert_accurate(grad, each)


@pytest.mark.parametrize("data", HARD)
def test_neighbours_are_exact(data, width, rig):
    points = HARD[data](torch.randn(144, width))
    assert_nearest(*leaves(rig, points[:4], points[4:]), 3)


@pytest.mark.parametrize("p", [0.25, 1, 7, 150.5, inf])
@pytest.mark.parametrize("scale", [1, 1e-20])
def test_powers_that_leave_the_range(p, scale, rig, tune):
    tune(**SEARCH)
    x, y = torch.randn(3, 5), torch.randn(70, 5)
    found = tritongrad.knn((x * scale).to(rig.device), (y * scale).to(rig.device), 2, p)
    distances, indices = nearest(x.double(), y.double(), 2, p)
    assert_accurate(found.distances, distances * scale, scale=0)
    assert found.indices.tolist() == indices.tolist() and "differences" in reached(rig.work)


def test_spare_groups_are_ranked_only_where_they_come_close(rig, tune):
    tune(**SEARCH)
    x, y = torch.randn(2, 64, device=rig.device), torch.randn(512, 64, device=rig.device)
    y[::64] = x[1] + 0.1
    plan = plan_forward(Query(1, 2.0, False, torch.float32, False, False, (False, False)), x, y)
    _, indices, groups, *_ = Plan(plan.outputs + plan.scratch, plan.launches).run(x, y)
    assert (groups >= 0).sum((1, 2)).tolist() == [1, 1 + tiling.SPARE]
    assert indices.tolist() == nearest(x.double(), y.double(), 1).indices.tolist()


def test_the_lower_index_wins_a_tie(width, rig):
    x, y = (torch.randint(2, (rows, width), device=rig.device).float() for rows in (4, 140))
    assert tritongrad.knn(x, y, 9).indices.tolist() == nearest(x.double(), y.double(), 9).indices.tolist()


@pytest.mark.parametrize("limits", [{}, SEARCH], ids=["ranking", "differences"])
def test_two_sums_with_one_root_tie(limits, rig, tune):
    tune(**limits)
    y = torch.full((140, 2), 9.0, device=rig.device)
    y[0, 0], y[0, 1], y[139, 0], y[139, 1] = 1, 3.4e-4, 1, 0
    assert [each.item() for each in tritongrad.knn(torch.zeros_like(y[:1]), y, 1)] == [1, 0]
    assert ("differences" in reached(rig.work)) == bool(limits)


@pytest.mark.parametrize("p", [0, inf])
@pytest.mark.parametrize("routing", ["always", "never"])
def test_ties_and_gradients_are_those_of_cdist(p, routing, rig, tune):
    tune(**SEARCH)
    x, y = leaves(rig, torch.randint(3, (3, 4)).float(), torch.randint(3, (70, 4)).float())
    with tritongrad.routing(routing):
        distances, indices = tritongrad.knn(x, y, 5, p)
    expected = torch.cdist(x, y, p).sort(stable=True)
    assert indices.equal(expected.indices[:, :5]) and distances.equal(expected.values[:, :5])
    grads = [torch.autograd.grad(each[:, :5].sum(), [x, y]) for each in (distances, expected.values)]
    torch.testing.assert_close(*grads)
    assert bool(rig.work) == (routing == "always")


def test_nan_comes_after_inf(width, rig):
    x, y = torch.zeros(2, width), torch.full((140, width), nan)
    x[1, 0], y[130], y[50], y[90], y[2] = nan, 0, inf, 1, -nan
    distances, indices = tritongrad.knn(x.to(rig.device), y.to(rig.device), 6)
    assert indices.tolist() == [[130, 90, 50, 0, 1, 2], [0, 1, 2, 3, 4, 5]]
    assert_accurate(distances, torch.tensor([[0, width**0.5, inf, nan, nan, nan], [nan] * 6], dtype=torch.float64))


def test_a_row_that_is_not_chosen_cannot_spoil_a_gradient(width, rig):
    x, y = torch.randn(3, width), torch.randn(140, width)
    y[0], y[7, 1], y[70, 0] = nan, inf, 3e38
    x, y = leaves(rig, x, y)
    grads = torch.autograd.grad(tritongrad.knn(x, y, 2).distances.sum(), [x, y])
    in_double = doubles([x, y.nan_to_num(99, 99).clamp(max=99)])
    torch.testing.assert_close(
        doubles(grads), torch.autograd.grad(nearest(*in_double, 2)[0].sum(), in_double), rtol=0, atol=1e-5
    )


_UNUSED = {
    "knn": lambda x, y: tritongrad.knn(x, y, 4).distances,
    "knn p=3": lambda x, y: tritongrad.knn(x, y, 4, 3).distances,
    "cdist squared": lambda x, y: tritongrad.cdist(x, y, squared=True).sort().values,
}


@pytest.mark.parametrize("name", _UNUSED)
@pytest.mark.parametrize("far", [nan, inf, 1e18])
@pytest.mark.parametrize("way", ["always", "never", "torch.func"])
def test_a_distance_spoils_a_gradient_only_if_it_is_used(way, far, name, rig):
    def gradient(y, used):
        def total(x):
            return _UNUSED[name](x, y)[:, :used].sum()

        if way == "torch.func":
            return torch.func.grad(total)(x)
        with tritongrad.routing(way):
            return torch.autograd.grad(total(x), x)[0]

    x, y = leaves(rig, torch.randn(2, 3), torch.randn(4, 3))
    first = torch.tensor([0], device=rig.device)
    torch.testing.assert_close(gradient(y.index_fill(0, first, far), 3), gradient(y.index_fill(0, first, 99), 3))
    assert gradient(y.index_fill(0, first, far), 4).isfinite().all() == (far == 1e18)
    assert bool(rig.work) == (way != "never")


@pytest.mark.parametrize(
    "function", [lambda x: tritongrad.pdist(x, squared=True), lambda x: tritongrad.knn(x, x, 2, 3)]
)
def test_an_exported_program_takes_other_sizes(function):
    module = type("Model", (torch.nn.Module,), {"forward": lambda self, x: function(x)})()
    program = torch.export.export(module, (torch.randn(6, 3),), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
    x = torch.randn(9, 3)
    torch.testing.assert_close(tuple(program.module()(x)), tuple(function(x)))


def _padded(rig, width, x_lengths, y_lengths):
    """With padding that would be the nearest of all, or else NaN."""
    x, y = torch.randn(len(x_lengths), 3, width), torch.randn(len(y_lengths), 140, width)
    for batch, (queries, rows) in enumerate(zip(x_lengths, y_lengths, strict=True)):
        x[batch, max(queries, 0) :] = nan
        y[batch, max(rows, 0) :] = nan if batch % 2 else x[batch, 0]
    lengths = torch.tensor(x_lengths, device=rig.device), torch.tensor(y_lengths, device=rig.device).int()
    return leaves(rig, x, y), dict(zip(("x_lengths", "y_lengths"), lengths, strict=True))


@pytest.mark.parametrize("create_graph", [False, True])
def test_padding_is_never_read_into_a_result(create_graph, width, rig):
    x_lengths, y_lengths = [2, 99, 1, -4, 1], [75, 2, 0, 999, 140]
    operands, lengths = _padded(rig, width, x_lengths, y_lengths)
    distances, indices = tritongrad.knn(*operands, 3, **lengths)
    in_double, total = doubles(operands), 0
    expected = torch.full((5, 3, 3), inf, dtype=torch.float64), torch.full((5, 3, 3), -1)
    for batch, (queries, rows) in enumerate(zip(x_lengths, y_lengths, strict=True)):
        if queries > 0 and rows > 0:
            found = nearest(in_double[0][batch, :queries], in_double[1][batch, :rows], min(rows, 3))
            total += found.distances.sum()
            for whole, part in zip(expected, found, strict=True):
                whole[batch, :queries, :rows] = part.detach()
    assert_accurate(distances, expected[0])
    assert indices.tolist() == expected[1].tolist()
    incoming = torch.ones_like(distances).masked_fill(indices < 0, nan)
    grads = torch.autograd.grad(distances, operands, incoming, create_graph=create_graph)
    for grad, wanted in zip(grads, torch.autograd.grad(total, in_double), strict=True):
        assert_accurate(grad, wanted)
        assert not grad[(wanted == 0).to(rig.device)].any()


@pytest.mark.parametrize("rows", [0, 2])
@pytest.mark.parametrize("routing", ["always", "never"])
def test_with_lengths_k_may_exceed_the_padded_rows(routing, rows, rig):
    x, y = leaves(rig, torch.zeros(2, 1, 1), torch.tensor([[2.0], [-1.0]])[:rows].repeat(2, 1, 1))
    with tritongrad.routing(routing):
        distances, indices = tritongrad.knn(x, y, 3, y_lengths=torch.tensor([9, 1], device=rig.device))
    grads = [each.flatten().tolist() for each in torch.autograd.grad(distances.sum(), [x, y])]
    assert distances[:, 0].tolist() == ([[1, 2, inf], [2, inf, inf]] if rows else [[inf] * 3] * 2)
    assert indices[:, 0].tolist() == ([[1, 0, -1], [0, -1, -1]] if rows else [[-1] * 3] * 2)
    assert grads == ([[0, -1], [1, -1, 1, 0]] if rows else [[0, 0], []])
    assert bool(rig.work) == (routing == "always" and rows > 0)


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=name_of)
@pytest.mark.parametrize("routing", ["always", "never"])
def test_the_distances_may_be_masked_in_place(routing, dtype, rig):
    x, y = leaves(rig, torch.zeros(1, 2, dtype=dtype), torch.tensor([[0, 2], [9, 0]], dtype=dtype))
    with tritongrad.routing(routing):
        found = tritongrad.knn(x, y, 2)
    assert found.values is found.distances
    found.values[found.values > 5] = 0
    grads = torch.autograd.grad(found.values.mul_(3).sum(), [x, y])
    assert [each.tolist() for each in grads] == [[[0, -3]], [[0, 3], [0, 0]]]
    assert bool(rig.work) == (routing == "always")


def _on_tensor_cores(products, group, bits):
    """Their sum, where each `group` is aligned to its largest term and cut to `bits`, and each sum is cut to fp32."""

    def cut(x, largest, bits):
        unit = (largest.abs().clamp(min=1e-300).log2().floor() - bits).exp2()
        return (x / unit).trunc() * unit

    total = torch.zeros(1, dtype=torch.float64)
    for some in products.split(group):
        terms = torch.cat([total, some])
        total = cut(terms, terms.abs().max(), bits).sum(0, keepdim=True)
        total = cut(total, total, 23)
    return total.item()


@pytest.mark.parametrize("capability", [(8, 0), (8, 6), (8, 9), (9, 0), None], ids=str)
def test_the_error_bound_covers_each_cards_tensor_cores(capability):
    """One large product comes first, and then many that each fall just short of its last bit."""
    group, bits = (16, 25) if capability == (9, 0) else (8, 24)
    products = torch.full((4096,), 0.999 * 2.0**-bits, dtype=torch.float64)
    products[0] = 1
    # A row meets itself, so 2 x.y is all of |x|^2 + |y|^2. The halves take three instructions for each 16 columns.
    error = 3 * (1 - _on_tensor_cores(products, group, bits) / products.sum().item())
    assert error < tiling.product_error(4096, capability) < 2 * error


def test_shared_rows_may_have_a_length_in_each_batch(width, rig):
    x, y = leaves(rig, torch.randn(2, 2, width), torch.randn(140, width))
    distances, indices = tritongrad.knn(x, y, 2, y_lengths=torch.tensor([5, 0, 100], device=rig.device)[::2])
    in_double = doubles([x, y])
    expected = [nearest(in_double[0][batch], in_double[1][:rows], 2) for batch, rows in enumerate((5, 100))]
    assert indices.tolist() == [each.indices.tolist() for each in expected]
    wanted = torch.autograd.grad(sum(each.distances.sum() for each in expected), in_double)
    for grad, each in zip(torch.autograd.grad(distances.sum(), [x, y]), wanted, strict=True):
        assert_accurate(grad, each)


@pytest.mark.parametrize("width, way", [(2, "differences"), (16, "products")])
def test_many_neighbours(width, way, rig, tune):
    tune(**SEARCH)
    x, y = torch.randn(1, width, device=rig.device), torch.randn(560, width, device=rig.device)
    assert tritongrad.knn(x, y, 70).indices.tolist() == nearest(x.double(), y.double(), 70).indices.tolist()
    assert way in reached(rig.work)


def test_a_k_beyond_the_kernels_takes_the_reference(rig):
    assert_nearest(*leaves(rig, torch.randn(1, 2), torch.randn(1100, 2)), MAX_K + 1)
    assert not rig.work


def _in_classes(points, count):
    return points + 1000 * torch.randn(count, points.shape[1])[torch.randint(count, (len(points),))]


@pytest.mark.parametrize("shared", [False, True], ids=["own rows", "shared rows"])
def test_only_queries_in_doubt_are_searched_again(shared, rig, tune):
    tune(**SEARCH, **AGAIN)
    classes = _in_classes(torch.randn(203, 16), 2)
    x = torch.stack([1000 * torch.randn(3, 16), classes[:3]])
    y = torch.stack([1000 * torch.randn(200, 16), classes[3:]])
    if shared:  # the first batch of queries lies among the loose rows, and the second in the classes
        y, x[0] = torch.cat([y[0, :100], y[1, :100]]), y[0, :3]
    y[..., 40:70:10, :] = x[0, 0]  # a few equal rows are no reason for doubt
    x[1, 0] = x[0, 0]  # among shared rows, this query is searched again only because its tile is
    x, y, k = x.to(rig.device), y.to(rig.device), 4
    plan = plan_forward(Query(k, 2.0, False, torch.float32, False, False, (False, False)), x, y)
    _, indices, groups, *_, bounds, _ = Plan(plan.outputs + plan.scratch, plan.launches).run(x, y)
    expected = nearest(x.double(), y.double(), k).indices
    assert (bounds == NO_BOUND.value).flatten().tolist() == [False] * 3 + [True] * 3
    assert indices.tolist() == expected.tolist()
    group = cdiv(y.shape[-2], 128)  # the ranking finds the neighbours anyway, but slowly if they are not listed
    assert (groups.view(2, 3, 1, -1) == expected[..., None] // group).any(-1).all()


@pytest.mark.parametrize("scale", [2.0**-40, 2.0**40])
def test_a_power_of_two_changes_no_bit_but_the_exponent(scale, rig):
    x, y = torch.randn(2, 3, device=rig.device), torch.randn(30, 3, device=rig.device)
    assert_same_bits(tritongrad.knn(x * scale, y * scale, 8).distances, tritongrad.knn(x, y, 8).distances * scale)
    assert "ranking" in reached(rig.work)


@pytest.mark.gpu
@pytest.mark.parametrize("width, k", [(64, 16), (64, 100), (64, 1000), (5, 100)])
def test_many_neighbours_and_classes_at_real_sizes(width, k, rig):
    normal = torch.randn(20_001, width)
    for points in (normal, _in_classes(normal, 2), _in_classes(normal, 300), (normal > 0).float()):
        x, y = points[:4000].to(rig.device), points[4000:].to(rig.device)
        found = tritongrad.knn(x, y, k)
        matrix = torch.cdist(x[::8].double(), y.double(), 2, "donot_use_mm_for_euclid_dist")
        expected = matrix.sort(stable=True)
        for distances in (expected.values[:, :k], matrix.gather(1, found.indices[::8])):
            torch.testing.assert_close(found.distances[::8].double(), distances, rtol=1e-5, atol=0)
        assert found.indices.equal(tritongrad.knn(x, y, k).indices) and (found.indices.sort().values.diff() > 0).all()
    assert found.indices[::8].equal(expected.indices[:, :k])  # rows of bits tie exactly, and often
    assert "differences" in reached(rig.work)


@pytest.mark.parametrize("sort, counted", [("counting", 1 << 20), ("owners", 0)])
def test_every_query_may_pick_one_row(sort, counted, rig, tune):
    tune(pairs_chunk=8, pairs_counted=counted)
    x, y = torch.randn(45, 3), torch.randn(4, 3) + torch.tensor([[50], [0], [60], [70]])
    x[11], x[30] = 50, 70
    assert_nearest(*leaves(rig, x, y), 1)
    assert sort in reached(rig.work)


@pytest.mark.gpu
@pytest.mark.parametrize("width, k", [(3, 1), (3, 16), (64, 1), (300, 8), (24, 64)])
@pytest.mark.parametrize("data", ["far from the origin", "tight clusters", "repeated rows"])
def test_real_sizes_are_exact_and_repeatable(data, width, k, rig):
    points = HARD[data](torch.randn(9001, width))
    x, y = leaves(rig, points[:3000], points[3000:])
    found = tritongrad.knn(x, y, k)
    matrix = torch.cdist(x.double(), y.double(), 2, "donot_use_mm_for_euclid_dist")
    for expected in (matrix.topk(k, largest=False).values, matrix.gather(1, found.indices)):
        torch.testing.assert_close(found.distances.double(), expected, rtol=1e-5, atol=0)
    incoming = torch.randn_like(found.distances)
    first, second = (torch.autograd.grad(tritongrad.knn(x, y, k)[0], [x, y], incoming) for _ in range(2))
    chosen = torch.linalg.vector_norm(x.double()[:, None] - y.double()[found.indices], 2, -1)
    for grad, again, wanted in zip(first, second, torch.autograd.grad(chosen, [x, y], incoming.double()), strict=True):
        assert_same_bits(grad, again)
        assert_accurate(grad, wanted.double())
    assert ("products" if width > 8 else "differences") in reached(rig.work)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shapes, k", [([(100_000, 3)] * 2, 16), ([(32_768, 64)] * 2, 16), ([(4, 32), (1 << 20, 32)], 8)]
)
def test_memory_is_linear_and_the_gpu_is_filled(shapes, k, launches, device):
    x, y = (torch.randn(shape, device=device, requires_grad=True) for shape in shapes)
    torch.cuda.reset_peak_memory_stats()
    distances = tritongrad.knn(x, y, k).distances
    grads = torch.autograd.grad(distances, [x, y], distances)
    assert grads and torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 128 << 20
    assert max(each.programs for each in launches if "pairs" not in each.kernel.function.__name__) >= 1024


def test_indices_that_a_hook_has_rounded_are_refused(rig):
    x, y = leaves(rig, torch.randn(2, 3), torch.randn(4, 3))
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, torch.Tensor.half):
        distances = tritongrad.knn(x, y, 1).distances
    with pytest.raises(RuntimeError, match="indices that were saved for backward"):
        distances.sum().backward()


@pytest.mark.parametrize("p", [2, 3])
def test_the_reference_works_in_blocks(p, monkeypatch):
    class Sizes(TorchDispatchMode):
        largest = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            self.largest = max(self.largest, *[each.numel() for each in as_tuple(result)])
            return result

    x, y = (torch.randn(shape, requires_grad=True) for shape in [(2, 30, 8), (50, 8)])
    monkeypatch.setattr(blocks, "BLOCK", 800)
    with Sizes() as sizes:
        found = tritongrad.knn(x, y, 10, p)
        grads = torch.autograd.grad(found.distances, [x, y], found.distances)
    expected = nearest(x, y, 10, p)
    wanted = torch.autograd.grad(expected.distances, [x, y], expected.distances)
    torch.testing.assert_close([*found, *grads], [*expected, *wanted], rtol=1e-5, atol=1e-4)
    assert sizes.largest == 800


@pytest.mark.parametrize("routing", ["always", "never"])
def test_squares_have_curvature_at_equal_rows(routing, rig):
    point = torch.tensor([[1.0, 2.0]], device=rig.device)
    with tritongrad.routing(routing):
        for function in (
            lambda x: tritongrad.knn(x, point, 1, squared=True).distances,
            lambda x: tritongrad.cdist(x, point, squared=True),
            lambda x: tritongrad.pdist(torch.cat([x, point]), squared=True),
        ):
            hessian = torch.autograd.functional.hessian(lambda x: function(x).sum(), point)  # noqa: B023
            assert hessian.view(2, 2).tolist() == [[2, 0], [0, 2]]
    assert bool(rig.work) == (routing == "always")


@pytest.mark.parametrize("options", [{}, {"p": 1}, {"squared": True}], ids=str)
@pytest.mark.parametrize("dtype", FLOATS[:2], ids=name_of)
def test_chamfer(options, dtype, rig):
    operands = leaves(rig, torch.randn(2, 1, 4, 3).to(dtype), torch.randn(2, 3, 3).to(dtype))
    in_double, found = doubles(operands), tritongrad.chamfer(*operands, **options)
    expected = sum(nearest(*sides, 1, **options).distances.mean((-2, -1)) for sides in (in_double, in_double[::-1]))
    assert found.dtype == dtype and rig.work
    assert_same_bits(tritongrad.nn.Chamfer(**options)(*operands), found)
    tolerance = 4 * torch.finfo(dtype).eps
    ours, theirs = (
        torch.autograd.grad(result.sum(), each) for result, each in ((found, operands), (expected, in_double))
    )
    torch.testing.assert_close(doubles([found, *ours]), [expected, *theirs], rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("routing", ["always", "never"])
def test_chamfer_of_fp16_fits_although_one_square_does_not(routing, rig):
    x, y = leaves(rig, torch.tensor([[300.0]] + [[0.0]] * 99).half(), torch.zeros(1, 1).half())
    with tritongrad.routing(routing):
        found = tritongrad.chamfer(x, y, squared=True)
    of_x, of_y = torch.autograd.grad(found, [x, y])
    assert (found.item(), found.dtype, of_x[0].item(), of_y.item()) == (900, torch.float16, 6, -6)
    assert bool(rig.work) == (routing == "always")


def test_chamfer_against_no_rows(rig):
    x, none = leaves(rig, torch.ones(2, 4, 3).half(), torch.ones(0, 3).half())
    lengths = torch.tensor([0, 3], device=rig.device)
    found = [tritongrad.chamfer(*sides) for sides in ((x, none), (none, x), (x[:, :0], none))]
    found.append(tritongrad.chamfer(x, none, x_lengths=lengths, y_lengths=lengths))
    assert [each.tolist() for each in found] == [[inf, inf], [inf, inf], [0, 0], [0, inf]]
    of_x, of_none = torch.autograd.grad(sum(found).sum(), [x, none])
    assert found[0].dtype == x.dtype and not of_x.any() and of_none.shape == (0, 3)


def test_chamfer_of_padded_and_empty_clouds(rig):
    (x, y), lengths = _padded(rig, 3, [2, 0, 0, 1], [5, 0, 3, 0])
    found = tritongrad.nn.Chamfer()(x, y[:, :6], **lengths)
    alone = tritongrad.chamfer(x[0, :2], y[0, :5])
    torch.testing.assert_close(found.tolist(), [alone.item(), 0.0, inf, inf])
    torch.testing.assert_close(torch.autograd.grad(found.sum(), [x, y]), torch.autograd.grad(alone, [x, y]))
    assert rig.work


@pytest.mark.parametrize(
    "change, error, words",
    [
        ({"k": 0}, RuntimeError, "k must be from 1 to the 5 rows"),
        ({"k": 6}, RuntimeError, "k must be from 1 to the 5 rows"),
        ({"k": True}, TypeError, "k must be an int"),
        ({"y": torch.ones(2, 5, 4)}, RuntimeError, "x has 3 columns and y has 4"),
        ({"y": torch.ones(2, 5, 3).double()}, RuntimeError, "same dtype"),
        ({"p": 1, "squared": True}, RuntimeError, "needs p=2"),
        ({"x_lengths": [1, 2]}, TypeError, "x_lengths must be a tensor"),
        ({"x_lengths": torch.ones(2)}, RuntimeError, "x_lengths must hold integers"),
        ({"y_lengths": torch.ones(2).bool()}, RuntimeError, "y_lengths must hold integers"),
        ({"y_lengths": torch.ones(3).long()}, RuntimeError, r"y_lengths must have the batches' shape, \[2\]"),
        ({"y_lengths": torch.ones(2, device="meta").long()}, RuntimeError, "same device"),
    ],
)
def test_errors_come_before_any_launch(change, error, words, rig):
    given = {"x": torch.ones(2, 4, 3), "y": torch.ones(2, 5, 3), "k": 1, **change}
    given = {name: x.to(rig.device) if torch.is_tensor(x) and x.is_cpu else x for name, x in given.items()}
    with pytest.raises(error, match=f"knn.*{words}"):
        tritongrad.knn(**given)
    if "k" not in change:
        del given["k"]
        with pytest.raises(error, match=f"chamfer.*{words}"):
            tritongrad.chamfer(**given)
    assert not rig.work
