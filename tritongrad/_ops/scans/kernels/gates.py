"""The gradient of a broadcast gate: the sum of the terms' gradient times the conjugate of the result before.

The products are never stored. Programs divide the gate's own elements and, if those are few, the sum too.
"""

import triton
import triton.language as tl

from tritongrad._core.tiles import FIRST_LEADS, convert, load, loop, offsets_along
from tritongrad._ops.scans.kernels.complex_affine import carried


@triton.jit
def _offsets(kept: tl.tuple, summed: tl.tuple, STRIDES: tl.constexpr) -> tl.tensor:
    return offsets_along(*kept, STRIDES)[:, None] + offsets_along(*summed, STRIDES)[None, :]


@triton.jit
def _load(
    base: tl.tensor, offsets: tl.tensor, mask: tl.tensor, FASTEST: tl.constexpr, PARTS: tl.constexpr, REAL: tl.constexpr
) -> tl.tuple:
    """Each part of the elements. torch aligns a complex one to its whole size, so it is one access."""
    if PARTS == 1:
        parts = (load(base, offsets, mask, 0, FASTEST, 1, False),)
    else:
        ORDER: tl.constexpr = FASTEST if FIRST_LEADS else 1 - FASTEST
        offsets, mask = tl.permute(offsets, (ORDER, 1 - ORDER)), tl.permute(mask, (ORDER, 1 - ORDER))
        pairs = load(base, offsets.to(tl.int64)[:, :, None] * 2 + tl.arange(0, 2), mask[:, :, None], 0, 2, 2, True)
        parts = tl.split(tl.permute(pairs, (ORDER, 1 - ORDER, 2)))
    return [convert(part, REAL) for part in parts]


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
    PARTS: tl.constexpr,
    GATE_PARTS: tl.constexpr,
    REAL: tl.constexpr,
    INDEX: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """`ptrs` are the terms' gradient, the result, any initial state and resets, and the splits x gates sums.

    Each axis has a set of strides for each input, then one that counts steps, and then the gates'. A scan begins at the
    step `first`, and `back` is the result's offset from one step to the one before. PARTS is 2 if the result is
    complex, and GATE_PARTS if the gate is.
    """
    program, tiles = tl.program_id(0).to(INDEX), tl.cdiv(kept_axis[0], KEPT)
    split = program // tiles
    gates = (program - split * tiles) * KEPT + tl.arange(0, KEPT)
    totals = [tl.zeros((KEPT, SUMMED), REAL) for _ in (0, 1)[:PARTS]]
    for tile in loop(tl.minimum(share, tl.cdiv(summed_axis[0], SUMMED) - split * share)):
        terms = (split * share + tile) * SUMMED + tl.arange(0, SUMMED)
        kept, summed = (gates, kept_axis), (terms, summed_axis)
        inside = (gates < kept_axis[0])[:, None] & (terms < summed_axis[0])[None, :]
        begins = _offsets(kept, summed, len(ptrs) - 1) == first
        grad = _load(ptrs[0], _offsets(kept, summed, 0), inside, FASTEST, PARTS, REAL)
        before = _load(ptrs[1], _offsets(kept, summed, 1) + back, inside & ~begins, FASTEST, PARTS, REAL)
        if INITIAL:
            initial = _load(ptrs[2], _offsets(kept, summed, 2), inside & begins, FASTEST, PARTS, REAL)
            before = [before[part] + initial[part] for part in (0, 1)[:PARTS]]
        if PACKED:
            resets = load(ptrs[2 + INITIAL], _offsets(kept, summed, 2 + INITIAL), inside, 0, FASTEST, 1, False)
            before = [tl.where(resets != 0, 0.0, part) for part in before]
        if PARTS == 1:
            totals = (totals[0] + tl.where(before[0] == 0, 0.0, grad[0] * before[0]),)
        else:
            products = carried(grad, (before[0], -before[1]))
            totals = totals[0] + products[0], totals[1] + products[1]
    places = (split * kept_axis[0] + offsets_along(gates, kept_axis, len(ptrs))).to(tl.int64) * GATE_PARTS
    for part in tl.static_range(GATE_PARTS):
        tl.store(ptrs[len(ptrs) - 1] + places + part, tl.sum(totals[part], 1), gates < kept_axis[0])
