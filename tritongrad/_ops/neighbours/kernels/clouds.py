"""Packed clouds: from offsets, which may hold anything, to the rows of y that each query may choose."""

import triton
import triton.language as tl

from tritongrad._core.tiles import loop
from tritongrad._ops.distances.kernels.rows import Sides, length_of, own_batch


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)


@triton.jit
def offsets_kernel(
    ptrs: tl.tuple, rows: tl.tuple, count: tl.tensor, BLOCK: tl.constexpr, INDEX: tl.constexpr, ALIGNED: tl.constexpr
) -> None:
    """Each program clamps the `count` offsets of one side to its `rows`, and takes their running maximum.

    `ptrs` are each side's offsets, and then the sides x `count` results.
    """
    for side in tl.static_range(len(rows)):
        if tl.program_id(0) == side:
            highest = tl.zeros((), tl.int32)
            for step in loop(tl.cdiv(count, BLOCK)):
                places = step * BLOCK + tl.arange(0, BLOCK)
                given = tl.load(ptrs[side] + places, places < count, other=0).to(tl.int64)
                offsets = tl.minimum(tl.maximum(given, highest), rows[side]).to(tl.int32)
                results = ptrs[len(rows)] + side * count + places
                tl.store(results, tl.associative_scan(offsets, 0, _larger), places < count)
                highest = tl.max(offsets)


@triton.jit
def cloud_of(offsets: tl.tensor, clouds: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """The cloud of each of the `rows`, by rising `offsets`: -1 before the first, and `clouds` after the last."""
    cloud, reach = tl.zeros_like(rows).to(tl.int32) - 1, tl.cast(clouds, tl.int32) + 1
    while reach > 0:
        half = (reach + 1) >> 1
        inside = cloud + half <= clouds
        cloud += tl.where(inside & (tl.load(offsets + cloud + half, inside, other=0) <= rows), half, 0)
        reach -= half
    return cloud


@triton.jit
def ranges_kernel(
    ptrs: tl.tuple, count: tl.tensor, clouds: tl.tensor, BLOCK: tl.constexpr, INDEX: tl.constexpr, ALIGNED: tl.constexpr
) -> None:
    """From both sides' rising offsets to the range of each of `count` queries, which is empty for one in no cloud."""
    queries = tl.program_id(0).to(INDEX) * BLOCK + tl.arange(0, BLOCK)
    cloud = cloud_of(ptrs[0], clouds, queries)
    for end in tl.static_range(2):
        bound = tl.load(ptrs[0] + clouds + 1 + cloud + end, (cloud >= 0) & (cloud < clouds), other=0)
        tl.store(ptrs[1] + 2 * queries + end, bound, queries < count)


@triton.jit
def range_of(ptrs: tl.tuple, sides: Sides, batch: tl.tensor, queries: tl.tensor, EXTENTS: tl.constexpr) -> tl.tuple:
    """The first row of y that each of the `queries` may choose, and the row after the last. Padding may choose none.

    EXTENTS are the places among the `ptrs` of each side's lengths and of the ranges, or None for those not there.
    """
    exists = queries < length_of(ptrs, EXTENTS[0], own_batch(sides, batch, 0), sides.rows[0])
    if EXTENTS[2] is None:
        high = tl.where(exists, length_of(ptrs, EXTENTS[1], own_batch(sides, batch, 1), sides.rows[1]), 0)
        low = tl.zeros_like(high)
    else:
        low = tl.load(ptrs[EXTENTS[2]] + 2 * queries, exists, other=0)
        high = tl.load(ptrs[EXTENTS[2]] + 2 * queries + 1, exists, other=0)
    return low.to(tl.int32), high.to(tl.int32)
