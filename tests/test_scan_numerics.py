"""The order of running sums, and the range of products and log-sums, by the kernels and by the formulas."""

import itertools
from fractions import Fraction
from math import inf

import pytest
import torch
from support import BACK, CUT, FEW, SERIAL, TUNED, assert_accurate, name_of, reached, thinned
from torch.utils.checkpoint import checkpoint

import tritongrad

f16, bf16, f32, f64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
_SHORT_CHUNKS = {"max_tile": 64, "scan_serial_tiles": 1, "scan_programs": 12, "looks_back": False}
_SHORT_WINDOWS = {"max_tile": 64, "scan_serial_tiles": 1}
_ORDERED = [
    ((4, 256), 1, {}, "rows"),
    ((40, 520), 0, {}, "columns"),
    ((2, 9001), 1, {}, "rows"),
    ((300, 3), 0, TUNED, "columns"),
    ((3, 200), 1, SERIAL, "rows"),
    ((1, 1100), 1, _SHORT_CHUNKS, "chunks"),
    ((200, 4), 0, _SHORT_CHUNKS, "chunks"),
    ((1, 1100), 1, _SHORT_WINDOWS, "look_back"),
]
if torch.cuda.is_available():
    _ORDERED += ((3_000_001,), 0, {}, "look_back"), ((70_000, 64), 0, {}, "chunks")


def _weights(shape, dtype):
    """Half of them are zero, alone and in long stretches, and many others are too small to move a sum."""
    weights = torch.rand(shape, dtype=f64) * torch.where(torch.rand(shape) < 0.5, 1, 1e-6 if dtype != f64 else 1e-15)
    stretches = torch.arange(weights.numel()).view(shape) // 150 % 4 != 1
    return (weights * (torch.rand(shape) < 0.66) * stretches).to(dtype)


def _steps(name, x, dim, reverse=False):
    """How the result moves at each element but the first, and those elements."""
    result = getattr(tritongrad, name)(x, dim, reverse=reverse)
    result, x = (each.double().flip(dim) if reverse else each.double() for each in (result, x))
    return result.diff(dim=dim), x.narrow(dim, 1, x.size(dim) - 1)


@pytest.mark.parametrize("dtype, reverse", [(f32, False), (f64, True)], ids=name_of)
@pytest.mark.parametrize("shape, dim, tiles, schedule", _ORDERED, ids=str)
def test_cumsum_never_falls_and_stays_level_at_zeros(shape, dim, tiles, schedule, dtype, reverse, rig, tune):
    tune(**tiles)
    weights = _weights(shape, dtype)
    for signs in (1, -1, torch.randn(shape).sign()):
        steps, terms = _steps("cumsum", (weights * signs).to(rig.device, dtype), dim, reverse)
        assert not steps[terms == 0].any()
        assert isinstance(signs, torch.Tensor) or (steps * signs >= 0).all()
    assert schedule in reached(rig.work)


@pytest.mark.xfail(strict=True, reason="only a plain sum is cheap enough to join in order")
@pytest.mark.parametrize("name, neutral", [("logcumsumexp", -inf), ("cumprod", 1)])
def test_other_scans_stay_level_at_neutral_elements(name, neutral, rig):
    x = torch.rand(16, 512, dtype=f64).add(0.5).masked_fill(torch.rand(16, 512) < 0.5, neutral)
    steps, terms = _steps(name, x.to(rig.device), 1)
    assert not steps[terms == neutral].any()


@pytest.mark.parametrize("wild", [inf, -inf, torch.nan])
@pytest.mark.parametrize("schedule", ["chunks", "look_back"])
def test_a_later_inf_or_nan_leaves_the_sums_before_it_alone(wild, schedule, rig, tune):
    tune(**(CUT if schedule == "chunks" else BACK))
    x = torch.ones(100)
    x[[41, 77]] = torch.tensor([wild, -inf])
    assert_accurate(tritongrad.cumsum(x.to(rig.device), 0), x.double().cumsum(0), exact=True)
    assert schedule in reached(rig.work)


@pytest.fixture(params=thinned(["tiles", "chunks"], 1) + ["look back"] + ["default", "create_graph", "recomputed"])
def derive(request, rig, tune):
    """`derive(name, x, incoming)` gives the values and the gradient, by each way that there is to them."""
    tiles = {"tiles": SERIAL, "chunks": CUT, "look back": BACK}.get(request.param)
    tune(**({**tiles, "max_tile": 64} if tiles else {}))

    def run(name, x, incoming):
        x, scan = x.to(rig.device).requires_grad_(), getattr(tritongrad, name)
        result = checkpoint(scan, x, 0, use_reentrant=False) if request.param == "recomputed" else scan(x, 0)
        assert rig.work
        with tritongrad.routing("never"), torch.autograd.set_multithreading_enabled(False):
            (grad,) = torch.autograd.grad(result, x, incoming.to(x), create_graph=request.param == "create_graph")
        return result, grad

    return run


@pytest.mark.parametrize("offset, dtype", [(1e6, f32), (1e8, f32), (-3e38, f32), (1e8, bf16), (1e300, f64)], ids=str)
def test_logcumsumexp_shares_equally_at_any_offset(offset, dtype, derive):
    _, grad = derive("logcumsumexp", torch.full((4,), offset, dtype=dtype), torch.tensor([0, 0, 0, 1]))
    assert_accurate(grad, torch.full((4,), 0.25, dtype=f64))


_LINES = {
    "far from zero": lambda n: torch.randn(n) * 2 + 1e5,
    "level": lambda n: torch.zeros(n),
    "rising slowly": lambda n: torch.linspace(0, 3, n),
    "rising fast": lambda n: torch.arange(n) % 4 * 17.0,
    "falling": lambda n: torch.linspace(0, -60, n),
}


@pytest.mark.parametrize("line", _LINES)
def test_logcumsumexp_keeps_the_digits_of_every_share(line, derive, request):
    """The gradient of the last result alone is the softmax, whose small elements count as much as the large."""
    length = 4 if line == "rising fast" else 1 << 20 if FEW and "default" in request.node.name else 300
    x, last = _LINES[line](length), torch.arange(length) == length - 1
    assert_accurate(derive("logcumsumexp", x, last)[1], x.double().softmax(0), scale=0, slack=2)


def test_logcumsumexp_gives_an_infinite_element_the_whole_gradient(derive):
    _, grad = derive("logcumsumexp", torch.tensor([0, inf, 2, 3]), torch.ones(4))
    assert grad.tolist() == [1, 3, 0, 0]


@pytest.mark.xfail(strict=True, reason="a share underflows before the incoming gradient scales it")
def test_logcumsumexp_scales_a_tiny_share_by_a_huge_gradient(rig):
    x = torch.tensor([0.0, 110], device=rig.device, requires_grad=True)
    (grad,) = torch.autograd.grad(tritongrad.logcumsumexp(x, 0), x, x.new_tensor([0, 1e30]))
    assert_accurate(grad, x.double().softmax(0) * 1e30, scale=0, slack=8)


def _exactly(line, incoming):
    """cumprod and its gradient in rational numbers, rounded once."""

    def rounded(numbers):
        limit = 2**1024
        return torch.tensor([float(n) if abs(n) < limit else inf if n > 0 else -inf for n in numbers], dtype=f64)

    x, total, gradient = list(map(Fraction, line)), 0, []
    products = list(itertools.accumulate(x, lambda a, b: a * b, initial=1))
    for at in reversed(range(len(x))):
        total = Fraction(incoming[at]) + total * (x[at + 1] if at + 1 < len(x) else 0)
        gradient.append(products[at] * total)
    return rounded(products[1:]), rounded(gradient[::-1])


@pytest.mark.parametrize("factor, count, dtype", [(20, 400, f32), (-20, 600, f32), (-1e30, 80, f64)], ids=name_of)
def test_an_overflow_behind_two_zeros_does_not_reach_the_gradient(factor, count, dtype, derive):
    x = torch.tensor([2, 0, 0] + [factor] * count, dtype=dtype)
    values, grad = derive("cumprod", x, torch.ones(len(x)))
    assert values.tolist() == [2] + [0] * (count + 2)
    assert grad.tolist() == [1, 2] + [0] * (count + 1)


@pytest.mark.parametrize(
    "line, incoming, gradient",
    [([2, 0, 0, inf, 4], [1, 1, 1, 0, 0], [1, 2, 0, 0, 0]), ([0, 0, 3, 4], [1, 1, torch.nan, 1], [1, 0, 0, 0])],
    ids=["input", "incoming"],
)
def test_two_zeros_absorb_an_inf_or_nan(line, incoming, gradient, derive):
    _, grad = derive("cumprod", torch.tensor(line, dtype=f32), torch.tensor(incoming))
    assert grad[:4].tolist() == gradient[:4]


_NARROW_RESULT = pytest.mark.xfail(strict=True, reason="backward reads the result: a wider one is a third more traffic")
_NARROW_STATE = pytest.mark.xfail(strict=True, reason="only fp64 input pays for a separate exponent")


@pytest.mark.parametrize(
    "line",
    [
        pytest.param([1e-30, 1e-30, 1e30, 1e30, 1e30], id="underflow", marks=_NARROW_RESULT),
        pytest.param([1e30, 1e30, 1e-30, 1e-30, 1e-30], id="overflow", marks=_NARROW_RESULT),
        # Long enough to leave fp64 however a scan groups the factors. With a dozen of each, some groupings stay inside.
        pytest.param([0] + [1e-30] * 200 + [1e30] * 200, id="behind a zero", marks=_NARROW_STATE),
    ],
)
def test_the_gradient_of_cumprod_where_a_product_left_the_range(line, rig):
    x = torch.tensor(line, device=rig.device, requires_grad=True)
    (grad,) = torch.autograd.grad(tritongrad.cumprod(x, 0)[-1], x)
    assert_accurate(grad, _exactly(x.tolist(), [0] * (len(line) - 1) + [1])[1], scale=0)


@pytest.mark.parametrize(
    "middle",
    [
        [2.0**-600, 2.0**600, 2.0**600],
        [2.0**600, 2.0**-600, 2.0**-600],
        [0, 2.0**-600, 2.0**600, 2.0**600],
        [2.0**1000, 3 * 2.0**-1074, -(2.0**-990), 2.0**1023],
    ],
    ids=["up", "down", "behind a zero", "subnormal"],
)
def test_a_stretch_of_cumprod_may_leave_the_range_of_fp64(middle, derive):
    line = [1.0] * 63 + middle + [1.0] * 4  # across the edge of a run, a tile and a chunk
    for incoming in ([1] * len(line), [0] * (len(line) - 1) + [1]):
        found = derive("cumprod", torch.tensor(line, dtype=f64), torch.tensor(incoming))
        for each, expected in zip(found, _exactly(line, incoming), strict=True):
            assert_accurate(each, expected, scale=0)


@pytest.mark.parametrize("line", [[2, 0, 3, 4], [0, 2, 0, 5], [1e-3, 0, 1e3, 0, 0, 7]], ids=str)
def test_the_second_derivative_of_cumprod_at_zeros(line, rig):
    x = torch.tensor(line, dtype=f64, device=rig.device)

    def by_definition(x):
        return torch.stack(list(itertools.accumulate(x, torch.mul)))

    for derivative in (
        lambda scan: torch.autograd.functional.hessian(lambda x: scan(x).sum(), x),
        lambda scan: torch.autograd.functional.jvp(scan, x, x + 1),  # differentiates at an incoming gradient of zero
    ):
        torch.testing.assert_close(derivative(lambda x: tritongrad.cumprod(x, 0)), derivative(by_definition))
    assert rig.work
