"""The order of running sums, and the range of products and log-sums, by the kernels and by the formulas."""

import contextlib
import itertools
from fractions import Fraction
from math import inf, nan

import pytest
import torch
from records import loop
from support import BACK, CUT, SERIAL, TUNED, assert_accurate, forget_plans, name_of, reached, thinned
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import tritongrad
from tritongrad._core import compiler
from tritongrad._ops.scans.reference import trees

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
    before, after, x = (each.narrow(dim, at, x.size(dim) - 1) for each, at in ((result, 0), (result, 1), (x, 1)))
    return (after - before).masked_fill(after == before, 0), x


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


@pytest.mark.parametrize("name, neutral", [("logcumsumexp", -inf), ("cumprod", 1)])
def test_other_scans_stay_level_at_neutral_elements(name, neutral, rig):
    x = torch.rand(16, 512, dtype=f64).add(0.5).masked_fill(torch.rand(16, 512) < 0.5, neutral)
    steps, terms = _steps(name, x.to(rig.device), 1)
    assert not steps[terms == neutral].any()
    assert rig.work


@pytest.mark.parametrize(
    "shape, dim, tiles, schedule",
    [
        ((4, 2000), 1, {}, "rows"),
        ((150, 3), 0, {**SERIAL, "max_tile": 64}, "columns"),
        ((1, 300), 1, _SHORT_CHUNKS, "chunks"),
        ((1, 300), 1, _SHORT_WINDOWS, "look_back"),
        ((4, 2000), 1, {}, "torch"),
        *_ORDERED[8:],
    ],
    ids=str,
)
@pytest.mark.parametrize("name, dtype, neutral", [("logcumsumexp", f32, -inf), ("cumprod", f64, 1)], ids=name_of)
def test_other_scans_keep_their_order_on_each_schedule(name, dtype, neutral, shape, dim, tiles, schedule, rig, tune):
    """Many terms are too small to move a log-sum, and some stretches are neutral from end to end."""
    tune(**tiles)
    weights = _weights(shape, f32).double()
    x = weights.log() if name == "logcumsumexp" else 1 + weights * torch.randn(shape) / 100
    x, resets = x.to(rig.device, dtype), torch.rand(shape, device=rig.device) < 2 / shape[dim]
    for exclusive, options in [(False, {}), (True, {"resets": resets})][schedule == "torch" :]:
        with tritongrad.routing("never" if schedule == "torch" else "always"):
            result = getattr(tritongrad, name)(x, dim, exclusive=exclusive, **options)
        before, after, terms = (
            each.narrow(dim, at, shape[dim] - 1) for each, at in ((result, 0), (result, 1), (x, 1 - exclusive))
        )
        within = ~resets.narrow(dim, 1, shape[dim] - 1) | (not exclusive)
        assert (after == before)[within & (terms == neutral)].all()
        assert name == "cumprod" or (after >= before)[within].all()
        with tritongrad.routing("never"):
            expected = getattr(tritongrad, name)(x.double(), dim, exclusive=exclusive, **options)
        # Millions of fp64 factors round differently in another order.
        assert_accurate(result, expected.cpu(), slack=1000 if dtype == f64 else 1)
    assert schedule in reached(rig.work) or (schedule == "torch" and not rig.work)


@pytest.mark.parametrize("wild", [inf, -inf, torch.nan])
@pytest.mark.parametrize("schedule", ["chunks", "look_back"])
def test_a_later_inf_or_nan_leaves_the_sums_before_it_alone(wild, schedule, rig, tune):
    tune(**(CUT if schedule == "chunks" else BACK))
    x = torch.ones(100)
    x[[41, 77]] = torch.tensor([wild, -inf])
    assert_accurate(tritongrad.cumsum(x.to(rig.device), 0), x.double().cumsum(0), exact=True)
    assert schedule in reached(rig.work)


WAYS = thinned(["tiles", "chunks"], 1) + ["look back"] + ["default", "create_graph", "recomputed"]


@pytest.fixture(params=WAYS)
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
def test_logcumsumexp_keeps_the_digits_of_every_share(line, derive, device, request):
    """The gradient of the last result alone is the softmax, whose small elements count as much as the large."""
    length = (
        4 if line == "rising fast" else 1 << 20 if device.type == "cuda" and "default" in request.node.name else 300
    )
    x, last = _LINES[line](length), torch.arange(length) == length - 1
    assert_accurate(derive("logcumsumexp", x, last)[1], x.double().softmax(0), scale=0, slack=2)


def test_logcumsumexp_gives_an_infinite_element_the_whole_gradient(derive):
    _, grad = derive("logcumsumexp", torch.tensor([0, inf, 2, 3]), torch.ones(4))
    assert grad.tolist() == [1, 3, 0, 0]


@pytest.mark.parametrize("line", [[0.0, 110], [110.0, 0], [0.0, 30, 60, 90, 120]], ids=str)
def test_logcumsumexp_scales_a_tiny_share_by_a_huge_gradient(line, derive):
    x = torch.tensor(line)
    _, grad = derive("logcumsumexp", x, (torch.arange(len(x)) == len(x) - 1) * 1e30)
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


@pytest.mark.parametrize(
    "factor, count, dtype, derive",
    thinned([(*line, way) for line in [(20, 400, f32), (-20, 600, f32), (-1e30, 80, f64)] for way in WAYS], 15),
    ids=name_of,
    indirect=["derive"],
)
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


@pytest.mark.parametrize(
    "line",
    [
        pytest.param([1e-30, 1e-30, 1e30, 1e30, 1e30], id="underflow"),
        pytest.param([1e30, 1e30, 1e-30, 1e-30, 1e-30], id="overflow"),
        # Long enough to leave fp64 however a scan groups the factors. With a dozen of each, some groupings stay inside.
        pytest.param([0] + [1e-30] * 200 + [1e30] * 200, id="behind a zero"),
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


_HALVES = [2.0**-16] * 10 + [2.0**16] * 10
"""Its product passes below fp32's range and comes back."""


@pytest.mark.parametrize("line", [_HALVES, _HALVES[::-1], [0, *_HALVES], [3, *_HALVES, 0, 5]], ids=list("abcd"))
def test_the_gradient_of_cumprod_where_a_prefix_left_fp32(line, derive):
    last = [0] * (len(line) - 1) + [1]
    for found, expected in zip(
        derive("cumprod", torch.tensor(line), torch.tensor(last)), _exactly(line, last), strict=True
    ):
        assert_accurate(found, expected, scale=0)


@pytest.mark.parametrize(
    "tiles, dim, dtype", [(SERIAL, 0, bf16), (CUT, 0, f64), (BACK, 1, f32)], ids=["tiles", "chunks", "look back"]
)
def test_the_range_of_a_packed_exclusive_cumprod(tiles, dim, dtype, rig, tune):
    """Each of two lines has one stretch that leaves the range, and NaN where no result takes an element."""
    tune(**tiles)
    factor = 2.0 ** (-600 if dtype == f64 else -100)
    wild, tame = [factor, factor, 1 / factor, 1 / factor, 3], [2, 0.5, 0, 4] * 3
    x, resets, incoming, expected = [], [], [], []
    for stretch in (wild, tame, tame, wild):
        last = [0] * (len(stretch) - 1) + [1]
        x, resets, incoming = [*x, *stretch, nan], [*resets, True, *[False] * len(stretch)], [*incoming, 0, *last]
        expected += [*_exactly(stretch, last)[1].tolist(), 0]
    x, resets, incoming, expected = (
        torch.tensor(each, dtype=kind, device=rig.device).view(2, -1).flip(1).movedim(1, dim).contiguous()
        for each, kind in [(x, dtype), (resets, torch.bool), (incoming, dtype), (expected, f64)]
    )
    result = tritongrad.cumprod(x.requires_grad_(), dim, exclusive=True, resets=resets, reverse=True)
    assert_accurate(torch.autograd.grad(result, x, incoming)[0], expected, scale=0)
    assert rig.work


class _WithoutFloat64(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        results = func(*args, **kwargs or {})
        assert not any(torch.is_tensor(x) and x.dtype in (f64, torch.complex128) for x in tree_leaves(results)), func
        return results


@pytest.fixture(params=["eager", "vjp", "no float64"])
def by_torch(request, monkeypatch):
    """`by_torch(scan, x, incoming)` gives the values and the gradient, on a CPU that has no kernels."""
    monkeypatch.setattr(compiler, "has_kernels", lambda device: False)
    monkeypatch.setattr(trees, "has_float64", lambda x: request.param != "no float64")
    forget_plans()

    def run(scan, x, incoming):
        incoming = incoming.to(x)
        with _WithoutFloat64() if request.param == "no float64" else contextlib.nullcontext():
            if request.param == "compiled":
                torch._dynamo.reset()
                scan = torch.compile(scan, fullgraph=True, backend="aot_eager")
            elif request.param != "eager":
                result, pull = torch.func.vjp(scan, x)
                return result, pull(incoming)[0]
            result = scan(x.requires_grad_())
            return result, torch.autograd.grad(result, x, incoming)[0]

    yield run
    forget_plans()


@pytest.mark.parametrize("by_torch", ["eager", "compiled", "vjp", "no float64"], indirect=True)
@pytest.mark.parametrize("resets", [None, torch.tensor(False)], ids=["plain", "packed"])
@pytest.mark.parametrize(
    "line",
    [
        [0.5] * 160 + [2.0] * 160,
        [2.0] * 160 + [0.5] * 160,
        [0] + [2.0**-100] * 20 + [2.0**100] * 20,
        [2, 0, 0] + [20.0] * 400,
        [0.5, 3, 0, 0.25] + [2.0**-100] * 20,
    ],
    ids=["down", "up", "behind a zero", "behind two zeros", "underflow"],
)
def test_the_range_of_cumprod_in_torch_ops(line, resets, by_torch):
    last = [0] * (len(line) - 1) + [1]
    found = by_torch(lambda x: tritongrad.cumprod(x, 0, resets=resets), torch.tensor(line), torch.tensor(last))
    for each, expected in zip(found, _exactly(line, last), strict=True):
        assert_accurate(each, expected, scale=0, slack=8)


@pytest.mark.parametrize("by_torch", ["eager", "compiled", "vjp"], indirect=True)
@pytest.mark.parametrize(
    "factor, dtype", [(2.0**-100, f32), (2.0**100, f32), (2.0**-600, f64), (2.0**600, f64)], ids=str
)
def test_the_gradient_of_a_product_that_is_out_of_range(factor, dtype, by_torch):
    x = torch.full((2,), factor, dtype=dtype)
    assert by_torch(lambda x: tritongrad.cumprod(x, 0), x, torch.tensor([0, 1]))[1].tolist() == [factor] * 2


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("factor", [2.0**-600, 2.0**600, 2.0**-600 * 1j], ids=str)
def test_torch_func_keeps_the_derivatives_of_a_product_that_is_out_of_range(factor, device):
    x = torch.full((2,), factor, dtype=torch.result_type(torch.ones(1, dtype=f64), factor), device=device)
    first = torch.tensor([1, 0]).to(x)

    def gradient(x):
        return torch.func.vjp(lambda x: tritongrad.cumprod(x, 0), x)[1](first.flip(0))[0]

    found, second = torch.func.jvp(gradient, (x,), (first,))
    assert found.tolist() == [factor.conjugate()] * 2 and second.tolist() == [0, 1]
    assert torch.func.jvp(lambda x: tritongrad.cumprod(x, 0), (x,), (first,))[1].tolist() == [1, factor]


@pytest.mark.parametrize("by_torch", ["compiled"], indirect=True)
@pytest.mark.parametrize("dtype, reverse, exclusive", [(f32, True, False), (bf16, False, True)], ids=str)
def test_an_ordinary_cumprod_that_is_compiled_for_the_cpu(dtype, reverse, exclusive, by_torch):
    x, incoming = torch.tensor([[2, 0.5, 3, 4], [2, 0, 3, 4]], dtype=dtype), torch.tensor([[1, 2, 0, 1]] * 2)

    def scan(x):
        return tritongrad.cumprod(x, 1, reverse=reverse, exclusive=exclusive)

    found, result = by_torch(scan, x, incoming), scan(x)
    torch.testing.assert_close(found, (result, *torch.autograd.grad(result, x, incoming.to(x))))


def test_logcumsumexp_in_torch_ops(by_torch):
    def scan(x):
        return tritongrad.logcumsumexp(x, 0, resets=torch.tensor(False))

    assert by_torch(scan, torch.tensor([0, 1, nan, 2]), torch.ones(4))[1].isnan().all()
    assert by_torch(scan, torch.tensor([0, inf, 2, 3]), torch.ones(4))[1].tolist() == [1, 3, 0, 0]
    assert_accurate(by_torch(scan, torch.full((4,), 1e8), torch.arange(4) == 3)[1], torch.full((4,), 0.25, dtype=f64))
    x = torch.tensor([0.0, 110])
    assert_accurate(
        by_torch(scan, x, torch.tensor([0, 1e30]))[1], x.double().softmax(0).detach() * 1e30, scale=0, slack=8
    )


def test_the_range_of_linear_scan_in_torch_ops(by_torch):
    b, last = torch.zeros(2000).index_fill(0, torch.tensor(1000), 1e-10), (torch.arange(2000) == 1999) * 1e-10
    found = by_torch(lambda b: tritongrad.linear_scan(1.1, b, 0), b, last)
    gate = torch.tensor(1.1).item()
    for each, expected in zip(
        found, (loop(gate, b.double(), 0), loop(gate, last.double(), 0, reverse=True)), strict=True
    ):
        assert_accurate(each, expected, scale=0, slack=16)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.")
@pytest.mark.parametrize("by_torch", ["eager"], indirect=True)
@pytest.mark.parametrize("tracer", ["compile", "trace"])
def test_the_torch_ops_look_at_no_value_while_they_are_traced(tracer, by_torch):
    def scans(x):
        products = tritongrad.cumprod(x, 0) + tritongrad.cumprod(x, 0, resets=x > 1)
        return tritongrad.linear_scan(x, products + tritongrad.logcumsumexp(x, 0), 0)

    x = torch.tensor([0.5, 0, 2])
    traced = torch.compile(scans, fullgraph=True, backend="eager") if tracer == "compile" else torch.jit.trace(scans, x)
    torch.testing.assert_close(*[by_torch(each, x, torch.ones(3)) for each in (traced, scans)])


@pytest.mark.parametrize("name", ["cumsum", "cumprod", "logcumsumexp", "cummax"])
def test_packed_scans_and_their_second_derivatives_need_no_float64(name, rig, monkeypatch):
    """The formulas, which serve `create_graph`, are what a checkpoint runs on such a device too."""
    x, resets = torch.rand(2, 9, device=rig.device).requires_grad_(), torch.rand(9, device=rig.device) < 0.3

    def derivatives(mode):
        with tritongrad.routing(mode):
            result = getattr(tritongrad, name)(x, 1, resets=resets)[0]
        with _WithoutFloat64() if narrow else contextlib.nullcontext():
            (grad,) = torch.autograd.grad(result.square().sum(), x, create_graph=True)
            return result, grad, torch.autograd.grad(grad.square().sum(), x)[0]

    narrow = False
    expected = derivatives("never")
    narrow = True
    monkeypatch.setattr(trees, "has_float64", lambda x: False)
    for mode in ("always", "never"):
        torch.testing.assert_close(derivatives(mode), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_forward_mode_where_torchs_own_is_wrong(device):
    x, along = torch.tensor([[0.0, 0, 900], [1, 3, 5]], device=device)
    assert torch.func.jvp(lambda x: tritongrad.logcumsumexp(x, 0), (x,), (along,))[1].tolist() == [1, 2, 5]
    with torch.autograd.forward_ad.dual_level():
        dual = tritongrad.logcumsumexp(torch.autograd.forward_ad.make_dual(x, along), 0)
        assert torch.autograd.forward_ad.unpack_dual(dual).tangent.tolist() == [1, 2, 5]

    for line in ([2.0, 0, 3, 4], [0.0, 2, 0, 1], [1.0, 1, 2, 1]):
        x = torch.tensor(line, device=device)
        expected = torch.func.jacrev(
            torch.func.jacrev(lambda x: torch.stack(list(itertools.accumulate(x, torch.mul))))
        )(x)
        for outer, inner in itertools.product([torch.func.jacfwd, torch.func.jacrev], repeat=2):
            torch.testing.assert_close(outer(inner(lambda x: tritongrad.cumprod(x, 0)))(x), expected)
