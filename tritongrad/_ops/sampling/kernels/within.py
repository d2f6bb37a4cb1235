"""The first rows by index that lie within a radius of each query."""

import triton
import triton.language as tl

from tritongrad._core.tiles import offsets_along
from tritongrad._ops.distances.kernels.rows import Sides, length_of
from tritongrad._ops.neighbours.kernels.best import LAST
from tritongrad._ops.sampling.kernels.points import Cloud, for_pointers, mark_unused, places, read, squares


@triton.jit
def _cloud(ptrs: tl.tuple, sides: Sides, batch: tl.tensor, SIDE: tl.constexpr) -> Cloud:
    base = ptrs[SIDE] + offsets_along(batch, sides.batches, SIDE)
    return Cloud(base, sides.rows[SIDE], sides.row_strides[SIDE], sides.column_strides[SIDE], sides.width)


@triton.jit
def _append(results: tl.tensor, found: tl.tensor, k: tl.tensor, pending: tl.tensor) -> tl.tensor:
    """Store the `pending` rows in order, until k are `found`. A turn for each is cheaper than a scan of every tile."""
    row = tl.min(pending)
    while (row != LAST) & (found < k):
        tl.store(results + found, row)
        pending = tl.where(pending == row, LAST, pending)
        row, found = tl.min(pending), found + 1
    return found


@triton.jit
def within_kernel(
    ptrs: tl.tuple,
    layout: tl.tuple,
    k: tl.tensor,
    radius: tl.tensor,
    QUERIES: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
    PLANNED: tl.constexpr,
    LENGTHS: tl.constexpr,
    INDEX: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """A warp walks the rows of y with a few queries, until each has k. `ptrs` start with x, y and the result."""
    COLUMNS: tl.constexpr = for_pointers(PLANNED, ALIGNED)
    sides = Sides(layout[0], layout[1], layout[2], layout[3], layout[4])
    tiles = tl.cdiv(sides.rows[0], QUERIES)
    batch, query = tl.program_id(0).to(INDEX) // tiles, tl.program_id(0).to(INDEX) % tiles * QUERIES
    x, y = _cloud(ptrs, sides, batch, 0), _cloud(ptrs, sides, batch, 1)
    real_queries, count = length_of(ptrs, LENGTHS[0], batch, x.count), length_of(ptrs, LENGTHS[1], batch, y.count)
    results, reach = ptrs[2] + (batch * x.count + query) * k, tl.full((), radius, COLUMNS.real)
    centres, found = (), ()
    for at in tl.static_range(QUERIES):
        centres += (read(x, query + at, COLUMNS),)
        found += (tl.where(query + at < real_queries, 0, k),)  # padding counts as full

    first, fewest, count = tl.zeros((), tl.int32), found[0], count.to(tl.int32)
    while (first < count) & (fewest < k):
        rows = first + places(ROWS, LANES)
        points, real, counts, fewest = read(y, rows, COLUMNS), tl.where(rows < count, rows, LAST), (), k
        for at in tl.static_range(QUERIES):
            inside = squares(y, points, x, centres[at], COLUMNS) < reach * reach
            counts += (_append(results + at * k, found[at], k, tl.where(inside, real, LAST)),)
            fewest = tl.minimum(fewest, counts[at])
        found, first = counts, first + ROWS * LANES

    for at in tl.static_range(QUERIES):
        if query + at < x.count:
            mark_unused(results + at * k, tl.where(query + at < real_queries, found[at], 0), k, LANES)
