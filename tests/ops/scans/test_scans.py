"""The scans on the inputs that torch or a peer gets wrong, on every schedule."""

import functools
import itertools
from dataclasses import replace
from math import inf, nan

import pytest
import torch
from records import BY_NAME, Sample, check
from support import (
    BACK,
    CUT,
    FLOATS,
    INTEGERS,
    LAYOUTS,
    SERIAL,
    assert_accurate,
    assert_same_bits,
    name_of,
    reached,
    thinned,
)

import tritongrad
from tritongrad._ops.scans.plan import tiling
from tritongrad._ops.scans.plan.tiling import RULES, ScanRule

SCHEDULES = {"rows": (SERIAL, 1), "columns": (SERIAL, 0), "chunks": (CUT, 1), "look_back": (BACK, 1)}


@pytest.fixture(params=thinned(SCHEDULES, 3))
def along(request, rig, tune):
    """`along(name, line)` gives a scan's values, its indices if it has any, and its gradient, by each schedule.

    Every line is padded to one length, so that all share their kernels and span some tiles: in front by `lead` copies
    of `filler`, which move it across a tile's edge, and behind by copies of its last element.
    """
    tiles, dim = SCHEDULES[request.param]
    tune(**tiles)

    def run(name, line, incoming=None, *, lead=0, filler=None):
        rest = 24 - lead - len(line)
        padded = [[filler] * lead + line + line[-1:] * rest, [0] * lead + (incoming or [1] * len(line)) + [0] * rest]
        x, grad = (
            torch.tensor([each] * (2 - dim), dtype=torch.float32, device=rig.device).movedim(1, dim) for each in padded
        )
        x = x.contiguous().requires_grad_()
        outputs = getattr(tritongrad, name)(x, dim)
        outputs = [outputs] if isinstance(outputs, torch.Tensor) else list(outputs)
        outputs += torch.autograd.grad(outputs[0], x, grad.contiguous())
        assert request.param in reached(rig.work)
        return [output.detach().movedim(dim, 1)[-1, lead : lead + len(line)].cpu() for output in outputs]

    return run


def wanted(values):
    return torch.tensor(values, dtype=torch.float64)


@pytest.mark.parametrize("lead", [0, 14])
@pytest.mark.parametrize(
    "line, incoming, indices, gradient",
    [
        ([2, 5, 5, 1, 5], None, [0, 1, 2, 2, 4], [1, 1, 2, 0, 1]),
        ([1, nan, 7, nan, 2], None, [0, 1, 1, 3, 3], [1, 2, 0, 2, 0]),
        ([1, 2, 0, 0], [1e9, 1, 1, 1], [0, 1, 1, 1], [1e9, 3, 0, 0]),
        ([1, 0, 2, 0], [1, 2, 1e9, 0], [0, 0, 2, 2], [3, 0, 1e9, 0]),
        ([1, 0, 2, 3, 0], [1, 1, nan, inf, 1], [0, 0, 2, 3, 3], [2, 0, nan, inf, 0]),
        ([-inf, -inf, inf, inf], None, [0, 1, 2, 3], [1, 1, 1, 1]),
    ],
    ids=["ties", "nan", "after a large one", "before a large one", "wild gradients stay apart", "infinities"],
)
def test_cummax_indices_and_gradients(line, incoming, indices, gradient, lead, along):
    _, found, grad = along("cummax", line, incoming, lead=lead, filler=-inf)
    assert (found - lead).tolist() == indices
    assert_accurate(grad, wanted(gradient), exact=True)


_RULES = {
    "rows": ((3, 1100), 1, None, torch.float32),
    "light rows": ((3, 1104), 1, None, torch.float16),
    "costly rows": ((3, 1100), 1, None, torch.float32),
    "costly half rows": ((3, 1104), 1, None, torch.bfloat16),
    "odd rows": ((3, 1101), 1, None, torch.bfloat16),
    "columns": ((70, 40), 0, None, torch.float32),
    "half columns": ((70, 136), 0, None, torch.bfloat16),
    "odd columns": ((70, 131), 0, None, torch.float16),
    "ordered columns": ((70, 40), 0, None, torch.float32),
    "ordered half columns": ((140, 72), 0, None, torch.bfloat16),
    "ordered odd columns": ((70, 131), 0, None, torch.float16),
    "packed costly columns": ((70, 48), 0, None, torch.float32),
    "costly ordered columns": ((70, 48), 0, None, torch.float32),
    "packed costly ordered columns": ((70, 48), 0, None, torch.float32),
    "packed ordered columns": ((140, 48), 0, None, torch.float32),
    "packed ordered half columns": ((70, 48), 0, None, torch.bfloat16),
    "serial rows": ((3, 1100), 1, None, torch.float32),
    "packed serial rows": ((3, 1104), 1, None, torch.float32),
    "serial short rows": ((3, 400), 1, None, torch.bfloat16),
    "serial columns": ((70, 40), 0, None, torch.float32),
    "serial half columns": ((70, 136), 0, None, torch.bfloat16),
    "thin columns": ((600, 3), 0, None, torch.float32),
    "crossed rows": ((37, 135), 1, "transposed", torch.float32),
    "crossed columns": ((70, 72), 0, "transposed", torch.bfloat16),
    "odd crossed columns": ((37, 131), 0, "transposed", torch.float32),
    "crossed lines": ((35, 3, 67), 1, "transposed", torch.float32),
}
_TILES = [(name, shape, False) for name, rule in RULES.items() for _, shape in rule.shapes if "complex" not in name]
"""test_complex_gates.py has the others."""
_TILES += [(name, RULES[name].chunks, True) for name in ("odd rows", "columns", "crossed rows")]


@pytest.mark.parametrize("rule, tile, cut", thinned(_TILES, 14), ids=lambda x: x if isinstance(x, str) else None)
def test_every_tile_at_its_real_size(rule, tile, cut, rig, tune, monkeypatch):
    shape, dim, layout, dtype = _RULES[rule]
    only = ScanRule(((1 << 30 if cut else 0, tile),), tile)
    tune(scan_rules=dict.fromkeys(RULES, only), scan_serial_tiles=0, scan_programs=1, scan_small=0)
    chosen, choose = [], tiling.rule_name
    monkeypatch.setattr(tiling, "rule_name", lambda *args: chosen.append(choose(*args)) or chosen[-1])
    name = "logcumsumexp" if "costly" in rule else "cumsum" if "ordered" in rule else "cummax"
    record = BY_NAME["linear_scan" if "serial" in rule else name]
    sample = Sample([shape] * len(record.samples[0].shapes), dim)
    if "packed" in rule:  # the reference is in torch ops, which test_packed_scans.py checks against a loop
        resets = torch.rand(shape) < 0.05
        op = functools.partial(record.op, resets=resets.to(rig.device))
        record = replace(record, reference=tritongrad.routing("never")(functools.partial(record.op, resets=resets)))
    else:
        op = None
    check(record, sample, record.operands(sample, dtype, rig.device, layout or "dense"), rig, op=op)
    assert rule in chosen and rig.work


@pytest.mark.parametrize("layout", ["dense", "transposed"])
@pytest.mark.parametrize(
    "tile, shape, dim",
    [
        ("rows", (3, 1030), 1),
        ("short lines", (131, 5, 4), 1),
        ("columns", (67, 2, 257), 0),
        ("short rows", (513, 17), 1),
    ],
)
def test_each_general_tile_takes_any_layout(tile, shape, dim, layout, rig):
    record, sample = BY_NAME["cummax"], Sample(shape, dim)
    check(record, sample, record.operands(sample, torch.float32, rig.device, layout), rig, lay=LAYOUTS[layout])
    assert {launch.kernel.constants["OUTERS"] for launch in rig.work} == {tiling.GENERAL[tile][0].extents[0]}


@pytest.mark.skipif(torch.cuda.is_available(), reason="only the interpreter lets a test choose the order")
def test_looking_back_does_not_rely_on_the_order_in_which_programs_start(rig, tune, monkeypatch):
    from triton.runtime.interpreter import interpreter_builder as builder

    tune(**BACK)
    start = builder.set_grid_idx
    monkeypatch.setattr(builder, "set_grid_idx", lambda x, y, z: start(builder.grid_dim[0] - 1 - x, y, z))
    assert tritongrad.cumsum(torch.ones(2, 100), 1).tolist() == [list(range(1, 101))] * 2
    assert "look_back" in reached(rig.work)


def test_reverse_is_flip_scan_flip(rig):
    x = torch.tensor([1.0, 3, 3, 2], device=rig.device)
    assert tritongrad.cummax(x, 0, reverse=True).indices.tolist() == [1, 1, 2, 3]
    assert rig.work


def _awkward(shape, dtype):
    """Full of ties, with both zeros, the type's extremes and NaNs of many payloads, signalling ones included."""
    if dtype == torch.bool:
        return torch.rand(shape) < torch.linspace(0.05, 0.95, shape[1])[:, None]
    if not dtype.is_floating_point:
        low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
        pool = torch.tensor([low, high, low + 1, high - 1] + [0, 1, 2, 100] * 4, dtype=dtype)
        return pool[torch.randint(len(pool), shape)]
    tiny = torch.finfo(dtype).smallest_normal / 4
    pool = torch.tensor([inf, -inf, tiny, -tiny, 1, -1] + [0.0, -0.0] * 12, dtype=torch.float64).to(dtype)
    raw = pool[torch.randint(len(pool), shape)].view(INTEGERS[dtype.itemsize])
    nans = pool[:2].view(raw.dtype)[torch.randint(2, shape)] | torch.randint(1, 128, shape, dtype=raw.dtype)
    return torch.where(torch.rand(shape) < 0.04, nans, raw).view(dtype)


_EXACT = [*FLOATS, torch.bool, torch.uint8, *INTEGERS.values()]
_SHAPES = {"rows": (SERIAL, (4, 21, 1)), "columns": (SERIAL, (1, 21, 4)), "chunks": (CUT, (2, 40, 1))}
_SHAPES["look_back"] = BACK, (1, 70, 1)


@pytest.mark.parametrize(
    "dtype, schedule, name", thinned(itertools.product(_EXACT, _SHAPES, ["cummax", "cummin"]), 11), ids=name_of
)
def test_extrema_are_bit_identical_to_torch(dtype, schedule, name, rig, tune):
    tiles, shape = _SHAPES[schedule]
    tune(**tiles)
    x, reverse = _awkward(shape, dtype), (_EXACT.index(dtype) + len(schedule)) % 2 == 1
    values, indices = getattr(tritongrad, name)(x.to(rig.device), 1, reverse=reverse)
    expected = BY_NAME[name].reference(x, 1, reverse=reverse).indices
    assert torch.equal(indices.cpu(), expected)
    # torch's values are the input's bits at those indices, though its own half-precision ops may tidy a NaN.
    assert_same_bits(values, x.view(INTEGERS[dtype.itemsize]).gather(1, expected).view(dtype))
    assert schedule in reached(rig.work)


@pytest.mark.parametrize("return_indices", [True, False])
def test_extrema_keep_one_byte_an_element(return_indices, rig):
    x, saved = torch.randn(3, 4, device=rig.device, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        tritongrad.cummax(x, 1, return_indices=return_indices)
    assert rig.work
    assert 0 < sum(each.untyped_storage().nbytes() for each in saved) <= x.numel()


def test_changing_the_indices_does_not_change_the_gradient(rig):
    x = torch.tensor([[1.0, 0, 2, 0]] * 3, device=rig.device, requires_grad=True)
    values, indices = tritongrad.cummax(x, 1)
    indices.zero_()
    values.backward(torch.ones_like(x))
    assert x.grad.tolist() == [[2, 0, 2, 0]] * 3


@pytest.mark.parametrize("dtype", thinned([torch.bfloat16, torch.float16], 1), ids=name_of)
@pytest.mark.parametrize("create_graph", [False, True])
def test_half_precision_is_summed_in_fp32(dtype, create_graph, rig):
    x = torch.zeros(8192, dtype=dtype, device=rig.device)
    x[0] = 1
    ones = torch.ones_like(x).requires_grad_(create_graph)
    values, indices = tritongrad.cummax(x.requires_grad_(), 0)
    (grad,) = torch.autograd.grad(values, x, ones, create_graph=create_graph)
    raw = tritongrad.cummaxmin_backward(ones.detach(), x, indices, 0)
    assert grad.tolist() == raw.tolist() == [8192] + [0] * 8191
    assert_accurate(tritongrad.cumsum(ones.detach(), 0), torch.arange(1, 8193).double())


@pytest.mark.parametrize("lead", [0, 14])
@pytest.mark.parametrize(
    "line, gradient",
    [
        ([2, 0, 3, 4], [1, 32, 0, 0]),
        ([0, 2, 3], [9, 0, 0]),
        ([2, 0, 3, 0, 5], [1, 8, 0, 0, 0]),
        ([2, 3, 0], [4, 2, 6]),
    ],
)
def test_cumprod_with_zeros(line, gradient, lead, along):
    values, grad = along("cumprod", line, lead=lead, filler=1)
    assert values.tolist() == wanted(line).cumprod(0).tolist()
    assert grad.tolist() == gradient


@pytest.mark.parametrize("lead", [1, 7])
@pytest.mark.parametrize(
    "line",
    [
        [1e-30, 1e30, 1e30, 1e-30, 1],
        [1e30, 1e-30, 1e-30, 1e30, 1],
        [0] + [1e30] * 15 + [1],
        [2, inf, -3, 1],
        [2, 0, inf, 1],
        [inf, 2, 0, 1],
        [2, nan, 0, 1],
    ],
    ids=str,
)
def test_cumprod_overflows_only_where_a_prefix_does(line, lead, along):
    values, _ = along("cumprod", line, lead=lead, filler=1)
    assert_accurate(values, torch.tensor(line).double().cumprod(0), scale=0)


def test_cumprod_keeps_the_sign_of_zero(rig):
    x = torch.tensor([[-2.0, 0, 3, -1], [1, -0.0, 1, 1], [0, -1, -1, -1]])
    assert_same_bits(tritongrad.cumprod(x.to(rig.device), 1), x.cumprod(1))
    assert rig.work


def test_cumprod_passes_on_a_nan_gradient(along):
    """A loss scaler finds an overflow by the NaN or inf that reaches the parameters."""
    _, grad = along("cumprod", [2, 3, 4, 1], [1, 1, nan, 0])
    assert grad.isnan().tolist() == [True, True, True, False]


def _logcumsumexp_by_definition(line, incoming):
    x, incoming = torch.tensor(line).double(), wanted(incoming)
    prefixes = torch.where(torch.ones(len(x), len(x)).tril() > 0, x, -inf)
    return prefixes.logsumexp(1), incoming @ prefixes.softmax(1).nan_to_num()


@pytest.mark.parametrize("lead", [0, 15])
@pytest.mark.parametrize(
    "line, incoming",
    [
        ([-inf, -inf, 1, 2], [0, 0, 1, 1]),
        ([1, -inf, -inf, 2], [1, 1, 1, 1]),
        ([-inf, -inf, -inf], [0, 0, 0]),
        ([-200, 0, 200, -200], [1, -1, 2, 1]),
        ([3e38, 0, -3e38], [1, 1, 1]),
        ([0, 0, 0, 0], [1, -1, 1, -1]),
    ],
    ids=str,
)
def test_logcumsumexp_with_masks_and_extremes(line, incoming, lead, along):
    results = along("logcumsumexp", line, incoming, lead=lead, filler=-inf)
    values, gradient = _logcumsumexp_by_definition(line, incoming)
    assert_accurate(results[0], values, scale=1)
    assert_accurate(results[1], gradient)


@pytest.mark.parametrize("line", [[1, inf, 2, inf], [1, nan, 2, inf], [-inf, inf, -inf], [-inf, nan, 0]], ids=str)
def test_logcumsumexp_of_inf_and_nan(line, along):
    assert_accurate(along("logcumsumexp", line)[0], wanted(line).logcumsumexp(0))


def test_logcumsumexp_keeps_small_terms(along):
    values, _ = along("logcumsumexp", [0, -30, -30])
    assert_accurate(values, wanted([0, 1, 2]).mul(wanted(-30).exp()).log1p(), scale=0)


@pytest.mark.parametrize(
    "name, line, incoming, gradient",
    [("cumprod", [2, 0, 3, 4], [1, 1, 1, 1], [1, 32, 0, 0]), ("logcumsumexp", [-inf, -inf, 0, 0], [0, 0, 1, 1], None)],
)
def test_singular_gradients_stay_finite_under_create_graph(name, line, incoming, gradient, rig):
    x = torch.tensor([line] * 3, dtype=torch.float32, device=rig.device, requires_grad=True)
    result = getattr(tritongrad, name)(x, 1)
    (grad,) = torch.autograd.grad(result, x, x.new_tensor([incoming] * 3), create_graph=True)
    assert_accurate(grad[0], wanted(gradient or [0, 0, 1.5, 0.5]))
    assert torch.autograd.grad(grad.square().sum(), x)[0].isfinite().all()


_CASTS = [(torch.bfloat16, torch.float32), (torch.float32, torch.float64), (torch.float64, torch.float16)]


@pytest.mark.parametrize(
    "name, casts", thinned(itertools.product(["cumsum", "cumprod"], [*_CASTS, (torch.float16, torch.bfloat16)]), 2)
)
def test_dtype_casts_before_scanning(name, casts, rig):
    given, asked = casts
    x = torch.randn(3, 4, device=rig.device).to(given).requires_grad_()
    twin = x.detach().to(asked).cpu().double().requires_grad_()
    result, expected = getattr(tritongrad, name)(x, 1, dtype=asked), getattr(torch, name)(twin, 1)
    incoming = torch.randn_like(result)
    result.backward(incoming)
    expected.backward(incoming.cpu().double())
    assert (result.dtype, x.grad.dtype) == (asked, given) and rig.work
    assert_accurate(result, expected)
    coarser = max(given, asked, key=lambda dtype: torch.finfo(dtype).eps)
    assert_accurate(x.grad.to(coarser), twin.grad)


_INDICES = {
    "random": lambda shape, length: torch.randint(length, shape),
    "all the last": lambda shape, length: torch.full(shape, length - 1),
    "rising": lambda shape, length: torch.randint(length, shape).sort(1).values,
    "reversed scan": lambda shape, length: BY_NAME["cummax"].reference(torch.randn(shape), 1, reverse=True).indices,
    "one stray": lambda shape, length: torch.randn(shape).cummax(1).indices.put(torch.tensor(0), torch.tensor(7)),
    "out of range": lambda shape, length: torch.randint(-length, 2 * length, shape),
    "in range modulo 2^32": lambda shape, length: torch.arange(length)[:, None].expand(shape) + (1 << 32),
    "extremes": lambda shape, length: torch.tensor([-(2**63), 2**63 - 1, 0, length])[torch.randint(4, shape)],
}


@pytest.mark.parametrize("kind", _INDICES)
@pytest.mark.parametrize(
    "dtype, layout, tiles",
    thinned([(torch.bfloat16, "dense", {}), (torch.float32, "transposed", CUT), (torch.float64, "stepped", {})], 1),
    ids=name_of,
)
def test_cummaxmin_backward_is_a_scatter_add_that_skips_indices_out_of_range(kind, dtype, layout, tiles, rig, tune):
    tune(**tiles)
    shape = (2, 19, 3)
    grad, indices = torch.randn(shape).to(dtype), _INDICES[kind](shape, 19)
    valid = (indices >= 0) & (indices < 19)
    expected = torch.zeros(shape).double().scatter_add(1, indices * valid, grad.double() * valid)
    grad, indices = (LAYOUTS[layout](x.to(rig.device)) for x in (grad, indices))
    assert_accurate(tritongrad.cummaxmin_backward(grad, grad, indices, 1), expected)
    assert "repair" in reached(rig.work)


@pytest.mark.parametrize(
    "change",
    [
        lambda grad, x, indices: (grad, x, indices, 2),
        lambda grad, x, indices: (grad, x, indices, 0.5),
        lambda grad, x, indices: (grad, x, indices.float(), 1),
        lambda grad, x, indices: (grad, x, indices[0], 1),
        lambda grad, x, indices: (grad[:2], x, indices, 1),
        lambda grad, x, indices: (grad, x.double(), indices, 1),
    ],
)
def test_cummaxmin_backward_errors(change, rig):
    x = torch.randn(3, 4, device=rig.device)
    arguments = change(x, x, x.cummax(1).indices)
    with pytest.raises((RuntimeError, IndexError)) as expected:
        torch.ops.aten.cummaxmin_backward(*arguments)
    with pytest.raises(expected.type):
        tritongrad.cummaxmin_backward(*arguments)
    assert not rig.work
