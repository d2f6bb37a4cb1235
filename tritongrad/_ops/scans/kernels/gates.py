"""The gradient of a broadcast gate: the sum of the terms' gradient times the result one step before.

The products are never stored. Programs divide the gate's own elements and, if those are few, the sum too.
"""

import triton
import triton.language as tl

from tritongrad._core.tiles import convert, load, loop, offsets_along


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
