"""The distances at the edges of their range and at their singular points, whole and with the reduction split."""

import itertools
from math import inf, nan

import pytest
import torch
from records import BY_NAME, Sample, check, doubles
from support import CUT, FLOATS, LAYOUTS, SERIAL, assert_accurate, name_of, reached, thinned

import tritongrad

EXPONENTS = [1, 2, 3, 2.5, 0.5, -1.5, inf, -inf]


@pytest.fixture(params=["whole", "split"])
def norm(request, rig, tune):
    """`norm(d, p)` gives dist of `d` from zeros and its gradient. A split one has several tiles, if `d` is long."""
    tune(**(CUT if request.param == "split" else SERIAL))

    def run(d, p, create_graph=False):
        d = d.detach().to(rig.device).requires_grad_()
        rig.work.clear()
        result = tritongrad.dist(d, torch.zeros_like(d), p)
        assert rig.work and ("split" in reached(rig.work)) == (request.param == "split" and len(d) > 16)
        return result, *torch.autograd.grad(result, d, create_graph=create_graph, materialize_grads=True)

    return run


def in_float64(d, p):
    d = d.detach().double().requires_grad_()
    result = torch.dist(d, torch.zeros_like(d), p)
    return result, *torch.autograd.grad(result, d)


def spread(values, dtype=torch.float32):
    """Three values as 51, so that each has a tile to itself."""
    return torch.tensor(values, dtype=dtype).repeat_interleave(17)


@pytest.mark.parametrize(
    "d, dtype, p, result, gradient",
    [
        ([3e19, 4e19, 0], torch.float32, 2, 5e19, [0.6, 0.8, 0]),
        ([3e-30, 4e-30, 0], torch.float32, 2, 5e-30, [0.6, 0.8, 0]),
        ([300, 0, 0], torch.float16, 3, 300, [1, 0, 0]),
        ([0, 4, 4], torch.float32, 0.5, 16, [0, 2, 2]),
        ([3, -3, 1], torch.float32, inf, 3, [0.5, -0.5, 0]),
        ([3, -1, 1], torch.float32, -inf, 1, [0, -0.5, 0.5]),
        ([0, 1, 2], torch.float32, -2, 0, [0, 0, 0]),
        *(([0, 0, 0], torch.float32, p, 0, [0, 0, 0]) for p in EXPONENTS),
        ([nan, 1, 0], torch.float32, 1, nan, [0, 1, 0]),
        *(([nan, 1, 0], torch.float32, p, nan, [nan] * 3) for p in (2, 3, 0.5, -1.5)),
        *(([nan, 1, 0], torch.float32, p, nan, [0] * 3) for p in (inf, -inf)),
    ],
    ids=lambda value: name_of(value) or str(value),
)
@pytest.mark.parametrize("create_graph", [False, True])
def test_worked_examples(d, dtype, p, result, gradient, create_graph, rig, tune):
    tune(**SERIAL)
    d = torch.tensor(d, dtype=dtype, device=rig.device, requires_grad=True)
    found = tritongrad.dist(d, torch.zeros_like(d), p)
    assert_accurate(found, torch.tensor(result, dtype=torch.float64))
    grad = torch.autograd.grad(found, d, create_graph=create_graph)[0]
    assert_accurate(grad, torch.tensor(gradient, dtype=torch.float64))
    assert rig.work


_LINES = [[0, 0, 0], [0, -4, 4], [2, 0, 0], [nan, 1, 0], [0, 1, nan], [3, -3, 3], [1, 2, 2]]
_RANGES = [
    [1e-30, 1, 1e30],
    [1e30, 1e-30, -2e30],
    [1e-30, 0, -2e-30],
    [1e25, 1, 1],
    [2e-10, 1e-9, 4e-10],
    [1e9, 2e9, 1],
]


@pytest.mark.parametrize("p", EXPONENTS)
@pytest.mark.parametrize("line", _LINES + _RANGES, ids=str)
def test_singular_points_and_mixed_magnitudes(line, p, norm):
    expected = in_float64(spread(line), p)
    for create_graph in (False, True):
        result, grad = norm(spread(line), p, create_graph)
        assert_accurate(result, expected[0])
        # A power magnifies the error of its logarithm, which is up to 200 here.
        assert_accurate(grad, expected[1], slack=4)


@pytest.mark.parametrize("p", EXPONENTS)
@pytest.mark.parametrize("line", [[inf, 1, 0], [1, -inf, 2], [inf, inf, inf], [inf, 1, nan]], ids=str)
def test_infinite_differences(line, p, norm):
    result, grad = norm(spread(line), p)
    expected, gradient = in_float64(spread(line), p)
    assert_accurate(result, expected)
    if gradient.isfinite().all():
        assert_accurate(grad, gradient)


_SHIFTS = {
    torch.float32: (110, -120),
    torch.bfloat16: (110, -110),
    torch.float16: (3, -8),
    torch.float64: (1000, -1000),
}


@pytest.mark.parametrize("dtype, p", thinned(itertools.product(FLOATS, [*EXPONENTS, 40, -40]), 3), ids=name_of)
def test_a_result_that_fits_never_overflows_or_underflows_on_the_way(dtype, p, norm):
    d = ((torch.rand(51, dtype=torch.float64) + 1) * torch.randn(51).sign()).to(dtype)
    result, gradient = in_float64(d, p)
    for scale in (2.0**shift for shift in _SHIFTS[dtype]):
        found, grad = norm(d * scale, p)
        slack = max(1, abs(p) / 8) if abs(p) < inf else 1  # the power of a rounded ratio
        assert_accurate(found, result * scale)
        assert_accurate(grad, gradient, slack=slack)


@pytest.mark.parametrize("p", [2, 3, 0.5])
def test_subnormal_differences(p, norm):
    d = spread([2.0**-130, 0, -(2.0**-131)])
    for found, expected in zip(norm(d, p), in_float64(d, p), strict=True):
        assert_accurate(found, expected)


_QUICKER = [(torch.bfloat16, p, "rough") for p in (1.01, 1.5, 3, 64)]
_QUICKER += [(torch.float32, p, "whole") for p in range(3, 8)]


@pytest.mark.parametrize("dtype, p, method", thinned(_QUICKER, len(_QUICKER)), ids=name_of)
def test_the_quicker_powers_are_as_accurate(dtype, p, method, norm, rig):
    lines = [*_LINES, *_RANGES, [2.0**-130, 0, -(2.0**-131)], [1, 0.996, -1.008], [inf, 1, 0]]
    for d in [torch.randn(51).to(dtype), *(spread(line, dtype) for line in lines)]:
        (result, grad), (expected, gradient) = norm(d, p), in_float64(d.double() / (top := _peak(d)), p)
        assert_accurate(result, expected * top)
        if not d.isinf().any():
            assert_accurate(grad, gradient, slack=4)
        assert rig.work[0].kernel.constants["METHOD"] == method


def _peak(d):
    """A scale that keeps float64's own powers in range."""
    return d.double().nan_to_num(0, 0, 0).abs().max().clamp(min=1e-45).log2().round().exp2()


@pytest.mark.parametrize(
    "shapes, dim, layout, dtype",
    [
        ([(70, 45), (1, 45)], 1, "dense", torch.bfloat16),
        ([(3, 9, 301), (3, 1, 301)], 2, "misaligned", torch.float16),
        ([(4, 3, 2100), (1, 3, 2100)], 1, "padded", torch.float32),
        ([(2, 70, 67), (2, 70, 67)], None, "transposed", torch.bfloat16),
        ([(700, 3), (700, 3)], 1, "dense", torch.bfloat16),
        ([(5, 40, 33), (5, 40, 33)], 0, "transposed", torch.float32),
    ],
    ids=["short rows", "longer rows", "a short sum down columns", "crossed", "points", "few terms crossed"],
)
def test_the_tiles_of_large_inputs_at_their_real_size(shapes, dim, layout, dtype, rig, tune):
    tune(norm_programs=2, norm_cached=2, norm_small=0)
    a, b = (torch.randn(shape).to(rig.device, dtype) for shape in shapes)
    operands = LAYOUTS[layout](a).requires_grad_(), b.requires_grad_()
    in_double = doubles(operands)
    ours, stock = tritongrad.dist(*operands, dim=dim), torch.linalg.vector_norm(in_double[0] - in_double[1], dim=dim)
    incoming = torch.randn_like(ours)
    found = ours, *torch.autograd.grad(ours, operands, incoming)
    for each, expected in zip(found, (stock, *torch.autograd.grad(stock, in_double, incoming.to(stock))), strict=True):
        assert_accurate(each, expected)
    assert rig.work


def test_an_exponent_that_rounds_to_one(norm):
    _, grad = norm(spread([3, 0, -4]), 1 + 1e-9)
    assert_accurate(grad, spread([1, 0, -1], torch.float64))


@pytest.mark.parametrize("p", [1e-2, 1000, -1000])
def test_extreme_exponents(p, norm):
    d = torch.zeros(51) if p > 0 else torch.full((51,), 1e3)
    d[[0, 50]] = torch.tensor([3.0, -3.0])
    result, grad = norm(d, p)
    assert_accurate(result, torch.tensor(3 * 2 ** (1 / p), dtype=torch.float64), slack=4)
    # The power multiplies the rounding error of the norm by p.
    assert_accurate(grad[[0, 50]], torch.tensor([1, -1]).double() * 2 ** (1 / p - 1), slack=max(8, abs(p) / 32))


def test_p_zero_counts_and_has_no_gradient(norm):
    result, grad = norm(spread([nan, 1, 0]), 0)
    assert result.item() == 34 and not grad.any()


@pytest.mark.parametrize("name", ["cdist", "pdist"])
@pytest.mark.parametrize("p", [0, 1, 2, 3, 0.5, inf])
def test_equal_rows_ties_and_zero_differences(name, p, rig, tune):
    tune(max_tile=256)
    sample = Sample([(9, 5), (11, 5)] if name == "cdist" else (11, 5), p)
    operands = [torch.randint(3, shape, device=rig.device).float() for shape in sample.shapes]
    operands[0][3] = operands[-1][7]
    check(BY_NAME[name], sample, [x.requires_grad_() for x in operands], rig, idle=p == 0)
    assert rig.work


@pytest.mark.parametrize("name", ["cdist", "pdist"])
@pytest.mark.parametrize("p", [0, 1, 2, 3])
def test_a_nan_spoils_only_its_own_row(name, p, rig, tune):
    tune(max_tile=256)
    shapes = [(9, 5), (11, 5)] if name == "cdist" else [(11, 5)]
    operands = [torch.randn(shape, device=rig.device) for shape in shapes]
    operands[0][2, 1] = nan
    result = getattr(tritongrad, name)(*[x.requires_grad_() for x in operands], p)
    assert_accurate(result, BY_NAME[name].reference(*[x.detach().cpu().double() for x in operands], p))
    if name == "cdist":
        (grad,) = torch.autograd.grad(result, operands[0], torch.ones_like(result))
        assert grad[:2].isfinite().all() and grad[3:].isfinite().all()
    assert rig.work


@pytest.mark.parametrize("p", [2, 3])
def test_rows_of_very_different_sizes_share_a_tile(p, rig, tune):
    tune(max_tile=256)
    sizes = torch.tensor([1e-30, 1, 1e30])
    a, b = (torch.randn(rows, 5) * sizes[torch.arange(rows) % 3, None] for rows in (9, 11))
    result = tritongrad.cdist(a.to(rig.device).requires_grad_(), b.to(rig.device), p)
    assert_accurate(result, BY_NAME["cdist"].reference(a.double(), b.double(), p), scale=0)
    assert "outer" in reached(rig.work)


@pytest.mark.parametrize("requires_grad", [True, False])
def test_small_calls_neither_cancel_nor_overflow(requires_grad, rig):
    a = torch.full((26, 1), 10000.0, device=rig.device, requires_grad=requires_grad)
    far = torch.tensor([[3e19, 4e19], [0, 0]], device=rig.device, requires_grad=requires_grad)
    with tritongrad.routing("auto"):
        assert tritongrad.cdist(a, a.detach() + 1).unique().tolist() == [1]
        for result in (tritongrad.dist(*far), tritongrad.pdist(far)[0]):
            assert_accurate(result, torch.tensor(5e19, dtype=torch.float64))


_PAIRWISE = {
    "cdist": tritongrad.cdist,
    "dist": lambda a, b, p: tritongrad.dist(a, b, p, dim=1),
    "pdist": lambda a, b, p: tritongrad.pdist(torch.cat([a, b]), p)[: len(b)],
}


_NORMS = list(itertools.product(_PAIRWISE, [1.5, 2, 3, 0.5, 1, inf]))


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("name, p", [each for each in _NORMS if each[1] == 2 or each in thinned(_NORMS, 3)])
@pytest.mark.parametrize("far", [3e38, inf])
def test_a_distance_that_is_not_used_may_be_infinite(name, p, far, create_graph, rig):
    a = torch.tensor([[1.0, 2]], device=rig.device, requires_grad=True)
    b = torch.tensor([[0, 0], [far, far]], device=rig.device)
    (grad,) = torch.autograd.grad(_PAIRWISE[name](a, b, p).min(), a, create_graph=create_graph)
    assert_accurate(grad[0], in_float64(a[0], p)[1])
    assert rig.work


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("name", _PAIRWISE)
@pytest.mark.parametrize("dtype, scale", [(torch.float32, 1), (torch.float64, 8)], ids=name_of)
def test_a_gradient_fits_although_its_derivative_does_not(dtype, scale, name, create_graph, rig):
    a = torch.full((1, 8), 2.0 ** (-30 * scale), dtype=dtype, device=rig.device, requires_grad=True)
    result = _PAIRWISE[name](a, torch.zeros_like(a), 1 / (48 * scale)).sum()
    (grad,) = torch.autograd.grad(result, a, a.new_tensor(2.0 ** (-40 * scale)), create_graph=create_graph)
    # The root multiplies the rounding error of the sum by 1 / p.
    assert_accurate(result, torch.tensor(2.0 ** (114 * scale), dtype=torch.float64), slack=8 * scale)
    assert_accurate(grad, torch.full((1, 8), 2.0 ** (104 * scale - 3), dtype=torch.float64), slack=8 * scale)
    assert rig.work


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_gradient_fits_although_its_derivative_underflows(create_graph, rig):
    a = torch.full((8,), 2.0**30, device=rig.device, requires_grad=True)
    result = tritongrad.dist(a, torch.zeros_like(a), -1 / 48)
    (grad,) = torch.autograd.grad(result, a, a.new_tensor(2.0**40), create_graph=create_graph)
    assert_accurate(grad, torch.full((8,), 2.0**-107, dtype=torch.float64), slack=8)
    assert rig.work


@pytest.mark.parametrize("p", [1 / 48, -1 / 48])
def test_a_small_exponent_counts_terms_of_any_size(p, norm):
    d = torch.full((51,), 0.0 if p > 0 else inf)
    d[[0, 50]] = torch.tensor([1e-30, 1e30])
    assert_accurate(norm(d, p)[0], in_float64(d, p)[0], slack=8)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=name_of)
def test_pdist_of_no_rows_has_an_empty_gradient(dtype, device):
    x = torch.ones(0, 3, dtype=dtype, device=device, requires_grad=True)
    result = tritongrad.pdist(x)
    assert (result.shape, result.dtype) == ((0,), dtype)
    assert torch.autograd.grad(result.sum(), x)[0].shape == (0, 3)


def test_cdist_multiplies_when_asked_to(rig):
    a = torch.randn(3, 4, device=rig.device, requires_grad=True)
    arguments = a, a + 1, 2, "use_mm_for_euclid_dist"
    assert torch.equal(tritongrad.cdist(*arguments), torch.cdist(*arguments)) and not rig.work


@pytest.mark.parametrize("name", ["dist", "cdist"])
def test_one_tensor_on_both_sides(name, rig):
    x = torch.randn(3, 4, device=rig.device, requires_grad=True)
    double = x.detach().cpu().double().requires_grad_()
    for leaf, function in ((x, getattr(tritongrad, name)), (double, BY_NAME[name].reference)):
        result = function(leaf, leaf)
        result.backward(torch.ones_like(result))
    assert_accurate(x.grad, double.grad)
    assert rig.work


@pytest.mark.parametrize("name, side", thinned(itertools.product(["dist", "cdist"], [0, 1]), 2))
def test_only_one_operand_needs_a_gradient(name, side, rig):
    record = BY_NAME[name]
    operands = record.operands(record.samples[1], torch.float32, rig.device)
    operands[1 - side].requires_grad_(False)
    check(record, Sample([], *record.samples[1].args, **record.samples[1].kwargs), operands, rig)


_MIXED = [
    ((3, 4), torch.float16, (4,), torch.bfloat16),
    ((3, 4), torch.bfloat16, (), torch.float64),
    ((3, 4), torch.float32, (3, 4), torch.int64),
    ((3, 1), torch.float64, (4,), torch.float16),
    ((), torch.float32, (3, 4), torch.uint8),
    ((), torch.float16, (), torch.float32),
]


@pytest.mark.parametrize("case", thinned(_MIXED, 3), ids=str)
def test_dtypes_promote_as_in_subtraction(case, rig):
    a, b = ((torch.rand(shape, device=rig.device) * 9).to(dtype) for shape, dtype in (case[:2], case[2:]))
    operands = [x.requires_grad_(x.is_floating_point()) for x in (a, b)]
    in_double = doubles(operands)
    result, expected = tritongrad.dist(a, b), torch.dist(*in_double)
    assert result.dtype == torch.dist(a, b).dtype
    assert_accurate(result, expected)
    (result + expected.to(rig.device)).backward()
    for x, double in zip(operands, in_double, strict=True):
        if x.requires_grad:
            # The arithmetic follows the result's dtype, so an fp64 scalar beside a narrower tensor gets fp32's digits.
            assert_accurate(x.grad.float() if x.dtype == torch.float64 != result.dtype else x.grad, double.grad)
    assert rig.work


@pytest.mark.parametrize("name, shape", [("dist", ()), ("dist", (1, 1)), ("cdist", (1, 1))], ids=str)
def test_one_element_gets_a_tile_of_one(name, shape, rig, tune):
    tune()
    a, b = (torch.full(shape, value, device=rig.device, requires_grad=True) for value in (1.0, 4.0))
    result = getattr(tritongrad, name)(a, b)
    result.backward()
    assert [result.item(), a.grad.item(), b.grad.item()] == [3, -1, 1]
    assert {launch.kernel.constants["TILING"].extents for launch in rig.work} == {(1, 1, 1)}


@pytest.mark.parametrize("layout", thinned([lambda x: x.t(), lambda x: x.t()[::2]], 1))
def test_gradients_of_dist_follow_their_operands(layout, rig):
    a = layout(torch.randn(4, 6, device=rig.device)).requires_grad_()
    grads = [torch.autograd.grad(dist(a, torch.ones_like(a)), a)[0] for dist in (tritongrad.dist, torch.dist)]
    assert grads[0].stride() == grads[1].stride()


@pytest.mark.parametrize("p", [0, 1, 2, 0.5])
def test_dist_of_nothing_is_zero(p, rig):
    x = torch.ones(0, 3, device=rig.device, requires_grad=True)
    assert tritongrad.dist(x, x.new_ones(3), p).item() == 0


@pytest.mark.parametrize("name", thinned(["dist", "cdist"], 1))
def test_nothing_of_the_broadcast_shape_is_allocated(name, rig):
    shapes = [(32, 1, 64), (32, 64)] if name == "dist" else [(32, 64)] * 2
    operands = [torch.randn(shape, device=rig.device, requires_grad=True) for shape in shapes]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        torch.autograd.grad(getattr(tritongrad, name)(*operands, 3).sum(), operands)
    largest = max(max(event.cpu_memory_usage, event.device_memory_usage) for event in profile.events())
    assert rig.work and 0 < largest <= 32 * 32 * 64 * 4 // 4


def test_a_wide_row_of_like_terms_is_summed_in_short_walks(rig, tune):
    """Like terms round alike, so the error grows with the length of a walk, even where there are programs enough."""
    tune(norm_programs=1)
    x, y = (torch.rand(8, 1, device=rig.device).expand(8, 1 << 14).contiguous() for _ in range(2))
    result = tritongrad.cdist(x, y, 2, "donot_use_mm_for_euclid_dist")
    torch.testing.assert_close(result.double(), (x[:, :1].double() - y[:, 0]).abs() * 128, rtol=6e-6, atol=0)
    assert "split" in reached(rig.work)


def test_a_long_sum_keeps_its_digits(rig):
    count = 1 << (24 if rig.device.type == "cuda" else 18)
    x = torch.full((count,), 0.3, device=rig.device)
    assert_accurate(tritongrad.dist(x, torch.zeros_like(x)), x[0].cpu().double() * count**0.5)
    assert "split" in reached(rig.work)
