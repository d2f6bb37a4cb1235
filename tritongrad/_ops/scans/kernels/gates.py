"""The gradient of a broadcast gate: the sum of the terms' gradient times the result one step before.

The products are never stored. Programs divide the gate's own elements and, if those are few, the sum too.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from tritongrad._core import layout
from tritongrad._core.builder import PlanBuilder
from tritongrad._core.checks import precise
from tritongrad._core.layout import cdiv, flattened
from tritongrad._core.plan import Plan
from tritongrad._core.tiles import convert, load, loop, offsets_along, triton_type
from tritongrad._ops.scans.reference.recurrence import Recurrence

TILE, PROGRAMS = 2048, 2048


@triton.jit
def _offsets(kept: tl.tuple, summed: tl.tuple, STRIDES: tl.constexpr) -> tl.tensor:
    return offsets_along(*kept, STRIDES)[:, None] + offsets_along(*summed, STRIDES)[None, :]


@triton.jit
def gate_kernel(
    ptrs: tl.tuple,
    kept_axis: tl.tuple,
    summed_axis: tl.tuple,
    share: tl.tensor,
    first: tl.tensor,
    back: tl.tensor,
    KEPT: tl.constexpr,
    SUMMED: tl.constexpr,
    FASTEST: tl.constexpr,
    INITIAL: tl.constexpr,
    PACKED: tl.constexpr,
    REAL: tl.constexpr,
    INDEX: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """`ptrs` are the terms' gradient, the result, any initial state and resets, and the splits x gates sums.

    Each axis has a set of strides for each input, then one that counts steps, and then the gates'. A scan begins at the
    step `first`, and `back` is the result's offset from one step to the one before.
    """
    program, tiles = tl.program_id(0).to(INDEX), tl.cdiv(kept_axis[0], KEPT)
    split = program // tiles
    gates = (program - split * tiles) * KEPT + tl.arange(0, KEPT)
    totals = tl.zeros((KEPT, SUMMED), REAL)
    for tile in loop(tl.minimum(share, tl.cdiv(summed_axis[0], SUMMED) - split * share)):
        terms = (split * share + tile) * SUMMED + tl.arange(0, SUMMED)
        kept, summed = (gates, kept_axis), (terms, summed_axis)
        inside = (gates < kept_axis[0])[:, None] & (terms < summed_axis[0])[None, :]
        begins = _offsets(kept, summed, len(ptrs) - 1) == first
        grad = convert(load(ptrs[0], _offsets(kept, summed, 0), inside, 0, FASTEST, 1, False), REAL)
        before = convert(load(ptrs[1], _offsets(kept, summed, 1) + back, inside & ~begins, 0, FASTEST, 1, False), REAL)
        if INITIAL:
            before += convert(load(ptrs[2], _offsets(kept, summed, 2), inside & begins, 0, FASTEST, 1, False), REAL)
        if PACKED:
            resets = load(ptrs[2 + INITIAL], _offsets(kept, summed, 2 + INITIAL), inside, 0, FASTEST, 1, False)
            before = tl.where(resets != 0, 0.0, before)
        totals += tl.where(before == 0, 0.0, grad * before)
    places = split * kept_axis[0] + offsets_along(gates, kept_axis, len(ptrs))
    tl.store(ptrs[len(ptrs) - 1] + places, tl.sum(totals, 1), gates < kept_axis[0])


def plan_gate_sums(settings: Recurrence, gate: Sequence[int], grad: Tensor, saved: Sequence[Tensor]) -> Plan:
    """From a dense gradient of the terms, shaped like `grad`, and tensors like `saved` to a stack of partial sums."""
    shape, dim, real = grad.shape, settings.dim, precise(settings.dtype)
    inputs = [layout.dense_strides(shape), *[layout.broadcast_strides(x.shape, x.stride(), shape) for x in saved]]
    counting = [int(at == dim) for at in range(len(shape))]
    dims = layout.dims_of(shape, *inputs, counting, layout.broadcast_strides(gate, layout.dense_strides(gate), shape))
    kept = layout.collapse([each for each in dims if each.strides[-1]], len(inputs) + 2)
    summed = layout.collapse([each for each in dims if not each.strides[-1]], len(inputs) + 2)
    gates, terms, tile = layout.count(kept), layout.count(summed), min(TILE, layout.MAX_TILE)

    # The axis that is contiguous gets one of three extents, and the other takes the rest of the tile.
    fastest = int(kept[0].strides[0] != 1)
    length = (gates, terms)[fastest]
    extent = min(8 if length <= 16 else 32 if length <= 128 else 256, tile)
    across = extent if fastest == 0 else 1 if gates == 1 else tile // extent
    tiles, walk = cdiv(gates, across), cdiv(terms, tile // across)
    share = max(cdiv(walk, cdiv(PROGRAMS, tiles)), min(walk, 4))
    splits, back = cdiv(walk, share), inputs[1][dim] * (1 if settings.reverse else -1)
    dtypes = [settings.unrounded_terms, *[x.dtype for x in saved]]
    steps = PlanBuilder(dtypes, [((splits, *gate), real)], layout.needs_wide(dims))
    scalars = flattened(kept), flattened(summed), share, (shape[dim] - 1) * settings.reverse, back
    shaping = {"KEPT": across, "SUMMED": tile // across, "FASTEST": fastest}
    reading = {"INITIAL": int(settings.initial), "PACKED": settings.packed, "REAL": triton_type(real)}
    steps.launch(gate_kernel, tiles * splits, range(len(dtypes) + 1), *scalars, warps=8, **shaping, **reading)
    return steps.plan()
