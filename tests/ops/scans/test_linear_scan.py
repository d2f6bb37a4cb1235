"""linear_scan beyond what holds for every op: its operands, its range and its accuracy. The reference is the loop."""

import itertools
from math import inf, nan

import numpy as np
import pytest
import torch
from records import doubles, loop
from support import (
    BACK,
    CUT,
    FLOATS,
    LAYOUTS,
    SERIAL,
    TUNED,
    assert_accurate,
    assert_same_bits,
    forget_plans,
    reached,
    thinned,
)
from torch.profiler import profile

import tritongrad
from tritongrad import linear_scan
from tritongrad._core import compiler
from tritongrad._ops.scans.api import linear
from tritongrad._ops.scans.reference import recurrence

TILES = {"general": {}, "serial": SERIAL, "chunks": CUT, "look_back": BACK}
PATHS = [*TILES, "torch"]


@pytest.fixture
def path(request, rig, tune):
    """Each schedule of the kernels, and the torch ops that stand in where there are none."""
    tune(**TILES.get(request.param, {}))
    with tritongrad.routing("never" if request.param == "torch" else "always"):
        yield
    assert bool(rig.work) == (request.param != "torch")


def on(paths):
    return pytest.mark.parametrize("path", paths, indirect=True)


def leaves(rig, dtype, *shapes):
    a, *others = (torch.randn(shape, device=rig.device) for shape in shapes)
    return [x.to(dtype).requires_grad_() for x in (a.tanh(), *others)]


def compare(operands, dim, resets=None, slack=1, **options):
    def run(scan, operands, resets, grad=None):
        h = scan(*operands[:2], dim, initial=operands[2] if operands[2:] else None, resets=resets, **options)
        grad = torch.randn_like(h) if grad is None else grad
        return grad, h, *torch.autograd.grad(h, [x for x in operands if x.requires_grad], grad)

    grad, h, *grads = run(linear_scan, operands, resets)
    _, expected, *wanted = run(loop, doubles(operands), resets if resets is None else resets.cpu(), grad.cpu().double())
    assert_accurate(h, expected, slack=slack)
    # The gradients of the gates and of the initial state come from rounded results.
    slack *= torch.finfo(h.dtype).eps / torch.finfo(torch.float32).eps / 16 if h.itemsize == 2 else 1
    for actual, each in zip(grads, wanted, strict=True):
        assert_accurate(actual, each, slack=slack)
    return h


_GATES = (2, 21, 8), (8,), (2, 21, 1), (21, 1), (), (2, 1, 8)
_INITIALS = None, (2, 8), (2, 1, 8), (8,), ()
_RESETS = None, (2, 21, 8), (2, 21, 1), (21, 1), (8,)
_BROADCASTS = [
    (_GATES[at % 6], _INITIALS[at % 5], _RESETS[(at + at // 5) % 5], at % 4 > 1, FLOATS[at // 3 % 4])
    for at in range(30)
]


@pytest.mark.parametrize(
    "path, case",
    thinned(zip(itertools.cycle(["serial", "chunks", "general", "torch"]), _BROADCASTS), 5),
    indirect=["path"],
    ids=str,
)
def test_operands_that_broadcast(path, case, rig):
    gate, initial, resets, reverse, dtype = case
    operands = leaves(rig, dtype, gate, (2, 21, 8), *[initial] * (initial is not None))
    compare(operands, 1, resets and torch.rand(resets, device=rig.device) < 0.2, reverse=reverse)


@pytest.mark.parametrize(
    "path, gate, reverse",
    thinned(itertools.product(PATHS, [(2, 64), (2, 1)], [False, True]), 3),
    indirect=["path"],
    ids=str,
)
def test_rows_with_an_initial_state_and_resets(path, gate, reverse, rig):
    resets = torch.rand(2, 64, device=rig.device) < 0.1
    resets[0, :], resets[1, [0, -1]] = False, True
    compare(leaves(rig, torch.float32, gate, (2, 64), (2,)), -1, resets, reverse=reverse)


@pytest.mark.parametrize("layout", thinned(LAYOUTS, 1))
def test_layouts_of_the_optional_operands(layout, rig, tune):
    tune(**SERIAL)
    operands = [
        LAYOUTS[layout](x.detach()).requires_grad_() for x in leaves(rig, torch.float32, (3, 1, 4), (3, 9, 4), (3, 4))
    ]
    compare(operands, 1, LAYOUTS[layout](torch.rand(3, 9, 4, device=rig.device) < 0.3))
    assert "gate" in reached(rig.work)


@pytest.mark.parametrize(
    "wanted", thinned([each for each in itertools.product([False, True], repeat=3) if any(each)], 2), ids=str
)
def test_only_what_is_wanted_is_computed_and_saved(wanted, rig):
    operands = [
        x.detach().requires_grad_(each)
        for x, each in zip(leaves(rig, torch.float32, (3, 5), (3, 5), (3,)), wanted, strict=True)
    ]
    compare(operands, 1)
    saved = linear_scan(*operands[:2], 1, initial=operands[2])
    assert len(saved.grad_fn.saved_tensors) == (3 if wanted[0] else 1)


@on(["general", "torch"])
def test_numbers_and_mixed_dtypes(path, rig):
    (b,) = leaves(rig, torch.bfloat16, (3, 40))
    for gate in (0.999, np.float32(0.999), torch.tensor(0.999, dtype=torch.float64)):
        h = linear_scan(gate, b, 1, initial=2)
        assert h.dtype == b.dtype  # in which that gate would be 1
        assert_accurate(h, loop(0.999, b.cpu().double(), 1, initial=2))
    assert_accurate(linear_scan(1, b.double(), 1), b.cpu().double().cumsum(1))
    assert_accurate(linear_scan(0.1, b.double(), 1), loop(0.1, b.cpu().double(), 1))
    assert compare([*leaves(rig, torch.float32, (3, 40)), b], 1).dtype == torch.float32


@on(thinned(PATHS, 2))
def test_gates_of_zero_and_products_that_overflow_behind_a_zero(path, rig):
    a, b = torch.full((2, 80), -1e30, device=rig.device), torch.zeros(2, 80, device=rig.device)
    a[:, 70:], b[:, 70:] = 0.5, 1
    a[1, 3], b[1, :3], a[1, :3] = 0, 1, 1
    assert_accurate(linear_scan(a, b, 1), loop(a.cpu().double(), b.cpu().double(), 1))
    grad = torch.zeros_like(b)
    grad[1, :3] = 1
    ours = torch.autograd.grad(linear_scan(a.requires_grad_(), b.requires_grad_(), 1), (a, b), grad)
    twins = doubles((a, b))
    for actual, expected in zip(ours, torch.autograd.grad(loop(*twins, 1), twins, grad.cpu().double()), strict=True):
        assert_accurate(actual, expected)


@pytest.mark.parametrize(
    "path, reverse, graph", thinned(itertools.product(PATHS, [False, True], [False, True]), 2), indirect=["path"]
)
def test_nothing_crosses_a_reset(path, reverse, graph, rig):
    """The middle stretch is poisoned, and so are the initial state and the gates that a reset leaves unused."""
    a, b, grad = (x.detach() for x in leaves(rig, torch.float32, *[(70,)] * 3))
    steps = torch.arange(70, device=rig.device)
    resets, middle = (steps == 0) | (steps == 19) | (steps == 50), (steps >= 19) & (steps < 50)

    def run(poison):
        tensors = (
            a.masked_fill(middle | resets, poison),
            b.masked_fill(middle, poison),
            grad.masked_fill(middle, poison),
        )
        *operands, incoming, mask, kept = (x.flip(0) if reverse else x for x in (*tensors, resets, ~middle))
        operands = [x.requires_grad_() for x in (*operands, torch.full_like(a[0], poison))]
        h = linear_scan(*operands[:2], 0, initial=operands[2], reverse=reverse, resets=mask)
        grads = torch.autograd.grad(h, operands, incoming, create_graph=graph)
        assert grads[2] == 0 and not grads[0][mask].any()
        return torch.stack([h, *grads[:2]])[:, kept]

    clean = run(0.5)
    for poison in (nan, inf):
        torch.testing.assert_close(run(poison), clean, rtol=0, atol=0)


@on(["general", "torch"])
def test_a_nan_reaches_what_it_does_in_the_loop(path, rig):
    a, b = (x.detach() for x in leaves(rig, torch.float32, (3, 9), (3, 9)))
    a[0, 0], a[1, 4], b[2, 6] = nan, nan, nan
    assert_accurate(linear_scan(a, b, 1), loop(a.cpu().double(), b.cpu().double(), 1))


def _line(length, fill, **at):
    line = torch.full((length,), float(fill))
    for place, value in at.items():
        line[int(place[1:])] = value
    return line


_RANGES = {
    "a small state grows": lambda: (_line(48, 1e3), _line(48, 0, _26=1e-30)),
    "an infinite term decays": lambda: (_line(48, 1e-4), _line(48, 1, _1=-inf)),
    "an overflow keeps its sign": lambda: (_line(48, 1e4), torch.randn(48)),
    "an infinite gate": lambda: (_line(48, 0.5, _21=inf), torch.randn(48)),
    "a state returns": lambda: (_line(48, 1, _14=1e-30, _15=1e-30, _16=1e30, _33=1e30), _line(48, 0, _0=1e30)),
    "a fixed point": lambda: (_line(48, 33), _line(48, -32, _0=1)),
}
"""Gates and terms for which a tree of products leaves the range, or cancels, where the loop does not."""


def assert_as_the_loop(a, b, dim, device, ours=linear_scan, **options):
    """The incoming gradient is the terms turned round, so that backward meets what forward does."""
    found = []
    for scan, where in ((ours, device), (loop, "cpu")):
        operands = [x.to(where, copy=True).requires_grad_() for x in (a, b)]
        h = scan(*operands, dim, **{name: x.to(where) if torch.is_tensor(x) else x for name, x in options.items()})
        found.append([x.cpu() for x in (h, *torch.autograd.grad(h, operands, b.flip(dim).to(where)))])
    assert_same_where_known(*found)


def assert_same_where_known(ours, loops):
    for actual, expected in zip(ours, loops, strict=True):
        known = ~expected.isnan()
        torch.testing.assert_close(actual.cpu()[known], expected[known], rtol=2e-4, atol=1e-37)


@pytest.mark.parametrize(
    "path, case",
    [*zip(itertools.cycle(TILES), _RANGES), ("chunks", "a fixed point"), *itertools.product(["torch"], _RANGES)],
    indirect=["path"],
)
def test_the_range_is_the_loops(path, case, rig):
    assert_as_the_loop(*_RANGES[case](), 0, rig.device)


def test_the_range_is_the_loops_when_compiled_for_the_cpu(monkeypatch, launches):
    monkeypatch.setattr(compiler, "has_kernels", lambda device: False)
    forget_plans()
    torch._dynamo.reset()
    compiled = torch.compile(linear_scan, fullgraph=True, backend="aot_eager")
    for case in _RANGES.values():
        assert_as_the_loop(*case(), 0, "cpu", compiled, initial=torch.zeros(()))
    assert not launches


@pytest.fixture(params=["host", "kernel"])
def checked_by(request, rig, tune, monkeypatch):
    """The device for each of the two that can check the values under torch.func. On a GPU it is the kernel."""
    if request.param == "kernel":
        tune(max_tile=64)
        monkeypatch.setattr(linear, "_host_should_check", lambda x: False)
        monkeypatch.setattr(recurrence, "can_read", lambda *tensors: False)
    else:
        monkeypatch.setattr(compiler, "has_kernels", lambda device: False)
    yield rig.device if request.param == "kernel" else "cpu"
    assert bool(rig.work) == (request.param == "kernel")


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_the_range_is_the_loops_under_torch_func(checked_by):
    def derivatives(op, a, b):
        h, pull = torch.func.vjp(torch.func.vmap(lambda a, b: op(a, b, 0)), a, b)
        return h, *pull(b.flip(1)), torch.func.jvp(lambda b: op(a, b, 1), (b,), (b,))[1]

    a, b = map(torch.stack, zip(*[case() for case in _RANGES.values()], strict=True))
    assert_same_where_known(derivatives(linear_scan, a.to(checked_by), b.to(checked_by)), derivatives(loop, a, b))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_second_derivatives_under_torch_func(checked_by):
    a, b, initial = (torch.randn(shape, dtype=torch.float64, device=checked_by) for shape in [(2,), (3, 2), (2,)])
    resets = torch.tensor([[0, 0], [0, 1], [0, 0]], dtype=torch.bool, device=checked_by)

    def second(op, outer, inner):
        def total(a, b, initial):
            return op(a, b, 0, initial=initial, resets=resets, reverse=True).square().sum()

        return outer(inner(total, (0, 1, 2)))(a, b, initial)

    expected = second(loop, torch.func.jacrev, torch.func.jacrev)
    for outer, inner in itertools.product([torch.func.jacfwd, torch.func.jacrev], repeat=2):
        torch.testing.assert_close(second(linear_scan, outer, inner), expected)


@pytest.mark.parametrize("gates", [(48,), ()], ids=str)
def test_an_infinite_incoming_gradient_in_torch_ops(gates):
    a, b = torch.full(gates, 0.5, requires_grad=True), torch.randn(48).abs_().requires_grad_()
    with tritongrad.routing("never"):
        found = [
            torch.autograd.grad(op(a, b, 0, initial=1.0), (a, b), _line(48, 1, _40=inf)) for op in (linear_scan, loop)
        ]
    torch.testing.assert_close(*found)


def test_a_sum_of_terms_may_overflow_where_the_loop_does_not():
    b = torch.tensor([0, -1, 1, 1], dtype=torch.float64) * 1.5e308
    with tritongrad.routing("never"):
        assert torch.equal(linear_scan(1, b, 0), loop(1, b, 0))


@pytest.mark.parametrize("path, dim", [("serial", 0), ("chunks", 0), ("look_back", 1)], indirect=["path"])
def test_only_the_doubtful_stretches_take_the_loops_way(path, dim, rig):
    a, b, resets = torch.rand(40, 3) / 2 + 0.5, torch.rand(40, 3), torch.zeros(40, 3, dtype=torch.bool)
    resets[[9, 28], 1] = resets[20, 2] = True
    a[10:28, 1], b[10:, 1], b[27, 1] = 1e-6, 1, -inf
    a, b, resets = (x.movedim(0, dim).contiguous() for x in (a, b, resets))
    assert_as_the_loop(a, b, dim, rig.device, resets=resets, reverse=True, initial=torch.ones(3))


@pytest.mark.parametrize("mode", ["auto", "never", "vmap"])
def test_long_lines_that_grow_or_hold_an_infinity(mode, device):
    def scan(gate, b):
        # The interpreter would take a minute over so many single steps.
        with tritongrad.routing("auto" if device.type == "cuda" and mode != "never" else "never"):
            if mode == "vmap":
                return torch.func.vmap(lambda b: linear_scan(gate, b, 0))(b[None].to(device))[0].cpu()
            return linear_scan(gate, b.to(device), 0).cpu()

    assert scan(1.1, _line(2000, 0, _1000=1e-10))[-1].item() == pytest.approx(2.245e31, rel=1e-3)
    assert scan(0.5, _line(3000, 0, _1=-inf))[1:].tolist() == [-inf] * 2999


@pytest.mark.parametrize(
    "path, shape, dim, dtype, reverse",
    [
        ("general", (2, 9, 3), 1, torch.bfloat16, False),
        ("general", (5,), 0, torch.float64, True),
        ("serial", (2, 21), 1, torch.float16, True),
        ("chunks", (19, 4), 0, torch.bfloat16, False),
        ("look_back", (2, 40), 1, torch.float32, False),
        ("torch", (2, 9, 3), -2, torch.bfloat16, True),
    ],
    indirect=["path"],
    ids=str,
)
def test_the_last_state_and_its_gradient(path, shape, dim, dtype, reverse, rig):
    real, end = torch.promote_types(dtype, torch.float32), 0 if reverse else -1
    a, b = leaves(rig, dtype, shape, shape)
    initial = torch.randn_like(b.select(dim, 0), dtype=real, requires_grad=True)
    h, last = linear_scan(a, b, dim, initial=initial, reverse=reverse, return_last_state=True)
    assert (h.dtype, last.dtype, last.shape) == (dtype, real, initial.shape)
    exact = doubles((a, b, initial))
    expected = loop(*exact[:2], dim, initial=exact[2], reverse=reverse)
    assert_accurate(h, expected)
    assert_accurate(last, expected.select(dim, end))
    grads = torch.randn_like(h), torch.randn_like(last)
    for used in (slice(0, 2), slice(1, 2)):
        outputs, incoming = (expected, expected.select(dim, end))[used], [x.cpu().double() for x in grads[used]]
        ours = torch.autograd.grad((h, last)[used], (a, b, initial), grads[used], retain_graph=True)
        wanted = torch.autograd.grad(outputs, exact, incoming, retain_graph=True)
        for actual, each, slack in zip(ours, wanted, (4096 if h.itemsize == 2 else 1, 1, 1), strict=True):
            assert_accurate(actual, each, slack=slack)


@on(["general", "torch"])
def test_half_precision_in_pieces_equals_one_call(path, rig):
    """bf16 cannot hold 400 + 0.6, so a state that was rounded between the calls would stall."""
    steps = 1000 if rig.device.type == "cuda" else 8
    first = torch.full((2,), 400.0 * (steps < 1000), device=rig.device, requires_grad=True)
    b, module = (
        torch.ones(2, steps, dtype=torch.bfloat16, device=rig.device),
        tritongrad.nn.LinearScan(1, return_last_state=True),
    )
    state, pieces = first, []
    for piece in b.split(1, 1):
        h, state = module(0.999, piece, state)
        pieces.append(h)
    whole, last = tritongrad.LinearScan.apply(0.999, b, 1, first, return_last_state=True)
    torch.testing.assert_close(torch.cat(pieces, 1), whole)
    torch.testing.assert_close(*[(x, *torch.autograd.grad(x.sum(), first)) for x in (state, last)], rtol=1e-4, atol=0)
    assert last[0].item() == pytest.approx(632.3 if steps == 1000 else 404.78, rel=1e-4)


def test_the_last_state_of_no_steps_is_the_initial_one(device):
    b, initial = torch.ones(3, 0, dtype=torch.float16, device=device), torch.randn(3, device=device)
    assert torch.equal(linear_scan(0.5, b, 1, initial=initial, return_last_state=True)[1], initial)
    assert linear_scan(0.5, b, 1, return_last_state=True)[1].tolist() == [0] * 3


def test_the_last_state_under_compile_and_in_second_derivatives(rig):
    def scan(a, b, initial):
        return linear_scan(a, b, 1, initial=initial, return_last_state=True)

    def step(scan):
        h, last = scan(*operands)
        return h, last, *torch.autograd.grad(h.sum() + last.square().sum(), operands)

    operands = leaves(rig, torch.float64, (3,), (2, 4, 3), (2, 3))
    compiled = step(torch.compile(scan, fullgraph=True, backend="aot_eager"))
    assert rig.work
    torch.testing.assert_close(compiled, step(scan))
    assert torch.autograd.gradgradcheck(scan, operands, fast_mode=True)


@pytest.mark.parametrize("gate", thinned([(2, 4), (4,)], 1), ids=str)
def test_second_derivatives_run_the_kernels(gate, rig):
    operands = leaves(rig, torch.float64, gate, (2, 4), (2,))
    resets = torch.tensor([[0, 0, 1, 0], [1, 0, 0, 0]], dtype=torch.bool, device=rig.device)

    def scan(a, b, initial):
        return linear_scan(a, b, 1, initial=initial, resets=resets)

    grads = torch.autograd.grad(scan(*operands).square().sum(), operands, create_graph=True)
    assert len(rig.work) == 2
    torch.autograd.grad(sum(x.square().sum() for x in grads), operands)
    assert len(rig.work) >= 4
    assert torch.autograd.gradgradcheck(scan, operands, fast_mode=True)


@tritongrad.routing("never")
def test_the_reference_takes_complex_gates_and_every_kind_of_derivative():
    operands = [torch.randn(shape, dtype=torch.complex128, requires_grad=True) for shape in ((3,), (2, 7, 3), (2, 3))]
    resets = torch.rand(2, 7, 1) < 0.3

    def scan(a, b, initial, op=linear_scan):
        return op(a, b, 1, initial=initial, resets=resets, reverse=True)

    torch.testing.assert_close(scan(*operands), scan(*operands, loop))
    assert torch.autograd.gradcheck(scan, operands, check_forward_ad=True, check_batched_grad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(scan, operands, check_fwd_over_rev=True, fast_mode=True)
    real = operands[1].real
    torch.testing.assert_close(linear_scan(0.5j, real, 1), loop(0.5j, real, 1))


def test_torchs_ops_take_a_logarithmic_number_of_steps():
    def ops(length):
        with tritongrad.routing("never"), profile() as seen:
            linear_scan(0.5, torch.ones(length, requires_grad=True), 0).sum().backward()
        return len(seen.events())

    assert ops(1 << 16) < 2.2 * ops(1 << 8)


@pytest.mark.parametrize("gate", [0.9999, 0.99, -0.999, None])
def test_a_long_memory_is_as_accurate_as_the_loop(gate, rig, tune):
    """2^20 steps on a GPU. The interpreter takes fewer, through as many levels of tiles."""
    length = 1 << (20 if rig.device.type == "cuda" else 13)
    tune(**{**TUNED, "scan_serial_tiles": 4})
    b = torch.randn(length) + 1
    a = 1 - torch.rand(length) / 500 if gate is None else torch.full((length,), gate)

    def serial(a, b):
        return np.array(
            list(itertools.accumulate(zip(a, b, strict=True), lambda h, x: x[0] * h + x[1], initial=b[0] * 0))[1:]
        )

    exact = serial(a.double().tolist(), b.double().tolist())
    error = np.abs(serial(a.numpy(), b.numpy()) - exact).max()
    for columns in (False, True)[: 1 + (rig.device.type == "cuda")]:
        given = [x.to(rig.device)[:, None].repeat(1, 1 + 31 * columns) for x in (a, b)]
        assert np.abs(linear_scan(*given, 0)[:, 0].cpu().numpy() - exact).max() <= error
    assert rig.work


def test_the_same_bits_whether_or_not_a_gradient_is_wanted(rig):
    a, b = leaves(rig, torch.float32, (3, 50), (3, 50))
    assert_same_bits(linear_scan(a, b, 1), linear_scan(a.detach(), b.detach(), 1))


_X = torch.ones(3, 4)


@pytest.mark.parametrize(
    "change, error, message",
    [
        ({"a": _X[:2]}, RuntimeError, "do not broadcast"),
        ({"a": _X.long()}, RuntimeError, "a must be floating point"),
        ({"a": 2, "b": _X.int()}, RuntimeError, "b must be floating point"),
        ({"a": "half"}, TypeError, "a must be a tensor or a number"),
        ({"a": None}, TypeError, "a must be a tensor or a number"),
        ({"b": 1.0}, TypeError, "b must be a tensor"),
        ({"a": _X.to("meta")}, RuntimeError, "same device"),
        ({"initial": _X[0]}, RuntimeError, "one step"),
        ({"initial": _X}, RuntimeError, "one step"),
        ({"initial": _X[:, 0].long()}, RuntimeError, "initial must be floating point"),
        ({"initial": _X[:, 0].to("meta")}, RuntimeError, "same device"),
        ({"resets": _X}, RuntimeError, "must be a bool tensor"),
        ({"resets": [True]}, TypeError, "resets must be a tensor"),
        ({"resets": _X[None].bool()}, RuntimeError, "does not broadcast"),
        ({"resets": _X.bool().to("meta")}, RuntimeError, "same device"),
        ({"dim": -3}, IndexError, "out of range"),
    ],
)
def test_errors(change, error, message, rig):
    given = {"a": _X, "b": _X, "dim": 1, **change}
    with pytest.raises(error, match=message):
        linear_scan(
            **{name: x.to(rig.device) if torch.is_tensor(x) and not x.is_meta else x for name, x in given.items()}
        )
    assert not rig.work


@pytest.mark.gpu
def test_a_broadcast_gate_takes_no_full_size_memory(rig):
    a, b = leaves(rig, torch.float32, (256,), (16, 1024, 256))
    grad = torch.ones_like(b)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.autograd.grad(linear_scan(a, b, 1), (a, b), grad)
    assert torch.cuda.max_memory_allocated() - before < 2.3 * b.nbytes
