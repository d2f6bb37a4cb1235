"""linear_scan with a complex result. The reference is the loop in complex128."""

import cmath
import itertools
from math import inf, nan

import numpy as np
import pytest
import torch
from records import loop
from support import BACK, CUT, LAYOUTS, SERIAL, TUNED, assert_accurate, assert_same_bits, reached, thinned

import tritongrad
from tritongrad import linear_scan
from tritongrad._ops.scans.plan import tiling

c64, c128, f32, f64, bf16 = torch.complex64, torch.complex128, torch.float32, torch.float64, torch.bfloat16
TILES = {"general": {}, "tuned": TUNED, "serial": SERIAL, "chunks": CUT, "look_back": BACK}


def leaves(device, *operands):
    """Each is a shape and a dtype. The gates lie within the unit circle."""
    a, *others = (torch.randn(shape, dtype=dtype) for shape, dtype in operands)
    return [x.to(device).requires_grad_() for x in (a / (1 + a.abs()), *others)]


def exact(x):
    return x.detach().to("cpu", c128 if x.is_complex() else f64, copy=True).requires_grad_(x.requires_grad)


def parts(x):
    return torch.view_as_real(x.resolve_conj().resolve_neg()) if x.is_complex() else x


def compare(operands, dim, resets=None, *, scan=linear_scan, lay=lambda grad: grad, **options):
    def run(scan, operands, resets, grad=None):
        h = scan(*operands[:2], dim, initial=operands[2] if operands[2:] else None, resets=resets, **options)
        grad = lay(torch.randn_like(h)) if grad is None else grad
        return grad, h, *torch.autograd.grad(h, [x for x in operands if x.requires_grad], grad)

    grad, *found = run(scan, operands, resets)
    _, *wanted = run(loop, list(map(exact, operands)), resets if resets is None else resets.cpu(), exact(grad))
    for actual, expected in zip(found, wanted, strict=True):
        assert_accurate(parts(actual), parts(expected))
    return found


_FULL = (2, 9, 2)
_CASES = {
    "all complex": ("serial", 1, [(_FULL, c64), (_FULL, c64), ((2, 2), c64)], (2, 9, 1), False),
    "a gate for each channel": ("chunks", 0, [((4,), c64), ((11, 4), c64), ((), f32)], None, True),
    "a thread for each column": ("tuned", 0, [((32,), c64), ((20, 32), f32)], (20, 32), False),
    "a real gate": ("general", 1, [(_FULL, f32), (_FULL, c64), ((2,), f64)], None, True),
    "a real gate for each step": ("serial", 0, [((6, 1), f32), ((6, 4), c64)], None, False),
    "a complex gate for each step": ("tuned", 0, [((6, 1), c64), ((6, 32), c64)], (6, 1), True),
    "real terms": ("look_back", 1, [((2, 40), c64), ((2, 40), f32)], (40,), True),
    "half terms": ("general", 0, [((), c64), ((9, 3), bf16)], None, False),
    "only a complex start": ("general", 1, [((2, 9), f32), ((2, 9), f32), ((2,), c64)], None, False),
    "odd rows": ("serial", 1, [((2, 1), c64), ((2, 21), c64), ((2,), c64)], None, True),
    "broadcast terms": ("tuned", 1, [((3, 16), c64), ((16,), c64)], None, False),
    "double rows": ("look_back", 0, [((36,), c128), ((36,), c128), ((), c128)], None, False),
    "double columns": ("chunks", 1, [((2,), c128), (_FULL, f64), ((2, 2), c128)], _FULL, True),
}


@pytest.mark.parametrize("case", thinned(_CASES, 3))
def test_values_and_gradients(case, rig, tune):
    tiles, dim, operands, resets, reverse = _CASES[case]
    tune(**TILES[tiles])
    operands = leaves(rig.device, *operands)
    _, *grads = compare(operands, dim, resets and torch.rand(resets, device=rig.device) < 0.15, reverse=reverse)
    assert [x.dtype for x in grads] == [x.dtype for x in operands]
    assert {each.kernel.constants.get("REVERSE") for each in rig.work} >= {False, True}
    assert tiles not in ("chunks", "look_back") or tiles in reached(rig.work)


_TILES = {shape: name for name in tiling.RULES if "complex" in name for _, shape in tiling.RULES[name].shapes}


@pytest.mark.parametrize("tile, rule", thinned(_TILES.items(), 1), ids=str)
def test_every_tile_at_its_real_size(tile, rule, rig, tune):
    tune(scan_rules={rule: tiling.ScanRule(((0, tile),), tile)}, scan_small=0)
    shape = (
        (tile.elements + 4,) if "rows" in rule else (tile.elements // tile.width + 3, 33 if "columns" in rule else 9)
    )
    compare(leaves(rig.device, (shape["lean" in rule :], c64), (shape, c64)), 0)
    assert [each.kernel.constants["RUN"] for each in rig.work[:2]] == [tile.run] * 2


@pytest.mark.parametrize("layout", thinned(LAYOUTS, 1))
def test_layouts(layout, rig, tune):
    tune(**SERIAL)
    operands = [LAYOUTS[layout](x.detach()).requires_grad_() for x in leaves(rig.device, *[((3, 8), c64)] * 2)]
    compare(operands, 1, lay=LAYOUTS[layout])
    assert len(rig.work) == 2


@pytest.mark.parametrize("view", [torch.conj, lambda x: x.conj().imag], ids=["conjugate", "negated"])
def test_conjugate_and_negated_views(view, rig):
    def through_views(scan):
        return lambda a, b, dim, initial, resets: scan(view(a), view(b), dim, initial=view(initial))

    operands = leaves(rig.device, ((3, 5), c64), ((3, 5), c64), ((3,), c64))
    h, twins = through_views(linear_scan)(*operands[:2], 1, operands[2], None), list(map(exact, operands))
    expected, grad = through_views(loop)(*twins[:2], 1, twins[2], None), view(torch.randn_like(operands[0]))
    found, wanted = torch.autograd.grad(h, operands, grad), torch.autograd.grad(expected, twins, exact(grad))
    for actual, each in zip((h, *found), (expected, *wanted), strict=True):
        assert_accurate(parts(actual), parts(each))
    assert len(rig.work) == 2


def test_the_last_state_continues_the_scan(rig):
    a, b = leaves(rig.device, ((2,), c64), (_FULL, f32))
    first, state = linear_scan(a, b[:, :6], 1, return_last_state=True)
    rest, state = linear_scan(a, b[:, 6:], 1, initial=state, return_last_state=True)
    assert (state.dtype, state.shape) == (c64, (2, 2))
    assert_same_bits(state, rest[:, -1])
    twins = exact(a), exact(b)
    whole = loop(*twins, 1)
    found = torch.autograd.grad(first.imag.sum() + state.abs().sum(), (a, b))
    wanted = torch.autograd.grad(whole[:, :6].imag.sum() + whole[:, -1].abs().sum(), twins)
    for actual, each in zip((torch.cat([first, rest], 1), *found), (whole, *wanted), strict=True):
        assert_accurate(parts(actual), parts(each))
    assert len(rig.work) == 6


def _line(fill, **at):
    line = torch.full((24,), fill, dtype=c64)
    for place, value in at.items():
        line[int(place[1:])] = value
    return line


_RANGES = {
    "a small state grows": lambda: (_line(6e4 + 8e4j), _line(0, _11=1e-30j)),
    "a state returns": lambda: (_line(1j, _6=1e-30j, _7=1e-30, _8=1e30, _17=1e30j), _line(0, _0=1e30)),
    "a fixed point": lambda: (_line(33j), _line(1 - 33j, _0=1)),
    "an overflow": lambda: (_line(1e4 + 1e3j), torch.randn(24, dtype=c64)),
    "an infinite term": lambda: (_line(1e-4 + 1e-4j), _line(1, _13=-inf)),
}
"""Gates and terms for which a tree of products leaves the range, or cancels, where the loop does not."""


def assert_as_the_loop(a, b, device, ours=linear_scan):
    found = []
    for scan, where in ((ours, device), (loop, "cpu")):
        operands = [x.to(where, copy=True).requires_grad_() for x in (a, b)]
        h = scan(*operands, 0)
        found.append([x.cpu() for x in (h, *torch.autograd.grad(h, operands, b.flip(0).to(where)))])
    for actual, expected in zip(*found, strict=True):
        finite = expected.isfinite()
        torch.testing.assert_close(actual[finite], expected[finite], rtol=2e-4, atol=1e-37)
    infinite = parts(found[1][0]).isinf()
    assert not parts(found[0][0])[infinite].isnan().any()


@pytest.mark.parametrize("tiles, case", thinned(zip(itertools.cycle(["serial", "chunks", "look_back"]), _RANGES), 1))
def test_the_range_is_the_loops(tiles, case, rig, tune):
    tune(**TILES[tiles])
    assert_as_the_loop(*_RANGES[case](), rig.device)
    assert rig.work


def test_nothing_crosses_a_reset(rig):
    a, b, grad = (x.detach() for x in leaves(rig.device, *[((24,), c64)] * 3))
    steps = torch.arange(24, device=rig.device)
    resets, middle = (steps == 7) | (steps == 17), (steps >= 7) & (steps < 17)

    def run(poison):
        operands = [x.requires_grad_() for x in (a.masked_fill(middle | resets, poison), b.masked_fill(middle, poison))]
        h = linear_scan(*operands, 0, resets=resets)
        return torch.stack([h, *torch.autograd.grad(h, operands, grad.masked_fill(middle, poison))])[:, ~middle]

    torch.testing.assert_close(run(complex(nan, inf)), run(0.5))
    assert len(rig.work) == 4


@pytest.mark.parametrize("gate", thinned([cmath.rect(0.9999, 0.7), cmath.rect(0.999, 0.01)], 1))
def test_a_long_memory_is_as_accurate_as_the_loop(gate, rig, tune):
    """2^18 steps on a GPU. The input turns with the gate, so that an error in their product adds up."""
    length = 1 << (18 if rig.device.type == "cuda" else 13)
    tune(**{**TUNED, "scan_serial_tiles": 4})
    a = torch.full((length,), gate, dtype=c64)
    b = (torch.arange(length, dtype=f64) * 1j * cmath.phase(gate)).exp().to(c64) + torch.randn_like(a)

    def serial(a, b):
        states = itertools.accumulate(zip(a, b, strict=True), lambda h, x: x[0] * h + x[1], initial=b[0] * 0)
        return np.array(list(states)[1:])

    true = serial(a.to(c128).tolist(), b.to(c128).tolist())
    found = linear_scan(a.to(rig.device), b.to(rig.device), 0).cpu().numpy()
    assert np.abs(found - true).max() <= np.abs(serial(a.numpy(), b.numpy()) - true).max()
    assert rig.work


@pytest.mark.parametrize("kernels", [True, False])
def test_compiled(kernels, rig, tune, monkeypatch):
    """Where there are no kernels, the graph calls the reference as one op, which keeps the range too."""
    device = rig.device if kernels else "cpu"
    if not kernels:
        monkeypatch.setattr(tritongrad._core.compiler, "has_kernels", lambda device: False)
    tune(**{} if rig.device.type == "cuda" else {"max_tile": 64})  # the interpreter pays for a whole tile
    torch._dynamo.reset()
    compiled = torch.compile(linear_scan, fullgraph=True, backend="aot_eager", dynamic=False)
    compare(leaves(device, ((2,), c64), (_FULL, f32), ((2, 2), f32)), 1, scan=compiled, lay=torch.conj)
    a, b = leaves(device, (_FULL, f32), (_FULL, c64))
    compare([a, b.conj()], 1, scan=compiled)
    torch.testing.assert_close(compiled(0.5j, b, 1), loop(0.5j, b, 1))
    assert_as_the_loop(*_RANGES["a fixed point"](), device, compiled)
    assert bool(rig.work) == kernels


@pytest.mark.parametrize("dtypes", thinned([(c128, f64), (f64, c128)], 1), ids=str)
def test_second_derivatives_run_the_kernels(dtypes, rig):
    def scan(a, b, initial):
        return linear_scan(a, b, 1, initial=initial)

    operands = leaves(rig.device, ((2, 3), dtypes[0]), ((2, 3), dtypes[1]), ((2,), f64))
    grads = torch.autograd.grad(scan(*operands).abs().sum(), operands, create_graph=True)
    assert len(rig.work) == 2
    twins = list(map(exact, operands))
    wanted = torch.autograd.grad(loop(*twins[:2], 1, initial=twins[2]).abs().sum(), twins, create_graph=True)
    second = [torch.autograd.grad(sum(x.abs().sum() for x in g), at) for g, at in [(grads, operands), (wanted, twins)]]
    for actual, each in zip(*second, strict=True):
        assert_accurate(parts(actual), parts(each), slack=4)
    assert len(rig.work) >= 4


@pytest.mark.gpu
@pytest.mark.parametrize("gate, shape, dim", [((2048, 2000), (2048, 2000), 1), ((512,), (16, 600, 512), 1)], ids=str)
def test_real_sizes(gate, shape, dim, rig):
    operands = leaves(rig.device, (gate, c64), (shape, c64))
    assert_same_bits(compare(operands, dim)[0], linear_scan(*operands, dim))
    assert rig.work
