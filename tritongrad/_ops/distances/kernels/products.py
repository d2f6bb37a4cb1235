"""Euclidean distances of wide rows, and their gradients, as products on tensor cores.

|x|^2 + |y|^2 - 2 x.y is wrong by up to about 1e-6 of |x|^2 + |y|^2. That is harmless unless the rows are close, by
`is_close`. These kernels leave such pairs out and say where they are, and `repairs` takes their direct differences.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from tritongrad._core.tiles import below, convert, load, loop, offsets_along, only_if, store, zeros
from tritongrad._ops.distances.kernels import halves
from tritongrad._ops.distances.kernels.halves import load_halves, load_run
from tritongrad._ops.distances.kernels.rows import Sides, own_batch

LEFT_OUT = tl.constexpr(-1.0)
"""What stands in the result for a close pair, until it is repaired."""


@dataclass(frozen=True)
class Access:
    """How a kernel reads or writes a tensor with one element for each pair."""

    axis: int
    vector: int
    triangle: bool


@triton.jit
def is_close(square: tl.tensor, own: tl.tensor, other: tl.tensor) -> tl.tensor:
    """From a squared distance and the squares of both centred rows. A row that could not be split is close to all."""
    return ~(square > tl.abs(own) * 0.125 + tl.abs(other) * 0.125)


@triton.jit
def _row_start(row: tl.tensor, count: tl.tensor) -> tl.tensor:
    return (row * (2 * count - row - 3) >> 1) - 1


@triton.jit
def locate(
    strides: tl.tuple, sides: Sides, batch: tl.tensor, rows: tl.tensor, others: tl.tensor, ACCESS: tl.constexpr
) -> tl.tuple:
    """Offsets and a mask for 2-D `rows` and `others`. `strides` are an axis of batches, and one for each side."""
    if ACCESS.triangle:
        above, under = _row_start(rows, sides.rows[0]) + others, _row_start(others, sides.rows[0]) + rows
        offsets, mask = tl.where(rows < others, above, under) * strides[2], rows != others
    else:
        offsets, mask = offsets_along(batch, strides[0], 0) + rows * strides[1] + others * strides[2], True
    return offsets, mask


@triton.jit
def locate_tile(
    strides: tl.tuple, sides: Sides, batch: tl.tensor, rows: tl.tensor, others: tl.tensor, ACCESS: tl.constexpr
) -> tl.tuple:
    """The same for each of 1-D `rows` with each of `others`."""
    offsets, mask = locate(strides, sides, batch, rows[:, None], others[None, :], ACCESS)
    inside = below(rows, sides.rows[0], ACCESS.vector if ACCESS.axis == 0 else 1)[:, None]
    return offsets, inside & below(others, sides.rows[1], ACCESS.vector if ACCESS.axis == 1 else 1)[None, :] & mask


@triton.jit
def load_pairs(
    base: tl.tensor,
    strides: tl.tuple,
    sides: Sides,
    batch: tl.tensor,
    rows: tl.tensor,
    others: tl.tensor,
    ACCESS: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tensor:
    offsets, mask = locate_tile(strides, sides, batch, rows, others, ACCESS)
    return convert(load(base, offsets, mask, 0, ACCESS.axis, ACCESS.vector, ALIGNED), tl.float32)


@triton.jit
def tile_of(program: tl.tensor, sides: Sides, TILE: tl.constexpr) -> tl.tuple:
    """The batch, and the first row of each side."""
    across, down = tl.cdiv(sides.rows[1], TILE.others), tl.cdiv(sides.rows[0], TILE.rows)
    return program // across // down, program // across % down * TILE.rows, program % across * TILE.others


@triton.jit
def distance_kernel(
    ptrs: tl.tuple,
    fields: tl.tuple,
    padded: tl.tuple,
    strides: tl.tuple,
    TILE: tl.constexpr,
    RESULT: tl.constexpr,
    SQUARED: tl.constexpr,
    INDEX: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """`ptrs` are each side's halves, scales and squares, a flag for each tile with a close pair, and the results."""
    sides, program = Sides(*fields), tl.program_id(0).to(INDEX)
    batch, top, left = tile_of(program, sides, TILE)
    x, y, chunks = own_batch(sides, batch, 0), own_batch(sides, batch, 1), tl.cdiv(sides.width, TILE.columns)
    dots = zeros(TILE.rows, TILE.others, tl.float32)
    lost = dots
    needed = tl.where(top < left + TILE.others, chunks, 0) if RESULT.triangle else chunks
    for chunk in loop(needed, num_stages=TILE.stages):
        own = load_halves(ptrs[0], (x * chunks + chunk) * padded[0] + top, TILE.rows, TILE.columns)
        other = load_halves(ptrs[3], (y * chunks + chunk) * padded[1] + left, TILE.others, TILE.columns)
        # The running sum stays out of the tensor cores, whose truncations would add up over a wide row.
        dots, lost = halves.two_sum(dots, halves.product(own, (other[0].T, other[1].T), lost))

    x, y = x * padded[0] + top, y * padded[1] + left
    dots *= load_run(ptrs[1], x, TILE.rows)[:, None] * load_run(ptrs[4], y, TILE.others)[None, :]
    own_squares, other_squares = load_run(ptrs[2], x, TILE.rows)[:, None], load_run(ptrs[5], y, TILE.others)[None, :]
    squares = own_squares + other_squares - 2 * dots
    close = is_close(squares, own_squares, other_squares)
    results = tl.where(close, LEFT_OUT, squares if SQUARED else tl.sqrt(squares))
    rows, others = top + tl.arange(0, TILE.rows), left + tl.arange(0, TILE.others)
    offsets, mask = locate_tile(strides, sides, batch, rows, others, RESULT)
    if RESULT.triangle:
        mask &= rows[:, None] < others[None, :]
    tl.store(ptrs[6] + program, tl.max((close & mask).to(tl.int32)))
    for at in tl.static_range(7, len(ptrs)):
        store(ptrs[at], offsets, results, mask, RESULT.axis, RESULT.vector, ALIGNED)


@triton.jit
def part_of(program: tl.tensor, sides: Sides, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    """The split, the batch, the first row and the chunk of columns. Programs that read the same pairs run together."""
    chunks, down = tl.cdiv(sides.width, COLUMNS), tl.cdiv(sides.rows[0], ROWS)
    rest = program // chunks // down
    return rest // sides.batches[0], rest % sides.batches[0], program // chunks % down * ROWS, program % chunks


@triton.jit
def distance_gradient_kernel(
    ptrs: tl.tuple,
    fields: tl.tuple,
    padded: tl.tuple,
    strides: tl.tuple,
    share: tl.tensor,
    TILE: tl.constexpr,
    ACCESS: tl.constexpr,
    SQUARED: tl.constexpr,
    INDEX: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """Side 0's gradient, the sum of w * (x - y), as x * sum(w) - w @ y. Each split takes a `share` of the other rows.

    After each side's halves, scales and squares, `ptrs` are the incoming gradient, the distances, a flag for each row
    with a close pair, and the gradient. Those two are for each split.
    """
    sides = Sides(*fields)
    split, batch, top, chunk = part_of(tl.program_id(0).to(INDEX), sides, TILE.rows, TILE.columns)
    x, y, chunks = own_batch(sides, batch, 0), own_batch(sides, batch, 1), tl.cdiv(sides.width, TILE.columns)
    rows, own_squares = top + tl.arange(0, TILE.rows), load_run(ptrs[2], x * padded[0] + top, TILE.rows)[:, None]
    weighted = zeros(TILE.rows, TILE.columns, tl.float32)
    total, flags = tl.zeros(rows.shape, tl.float32), tl.zeros(rows.shape, tl.float32)
    for step in loop(tl.cdiv(tl.minimum(share, sides.rows[1] - split * share), TILE.others), num_stages=TILE.stages):
        left = split * share + step * TILE.others
        others = left + tl.arange(0, TILE.others)
        grad = load_pairs(ptrs[6], strides[0], sides, batch, rows, others, ACCESS[0], ALIGNED)
        distances = load_pairs(ptrs[7], strides[1], sides, batch, rows, others, ACCESS[1], ALIGNED)
        other_squares = load_run(ptrs[5], y * padded[1] + left, TILE.others)[None, :]
        close = is_close(distances if SQUARED else distances * distances, own_squares, other_squares)
        weights = tl.where(close, 0.0, 2 * grad if SQUARED else grad / distances)
        total += tl.sum(weights, 1)
        flags += tl.sum(tl.where(close, distances, 0.0), 1)  # equal rows need no repair

        # The weights are split as the rows were, with a scale for each row of this tile.
        weights *= load_run(ptrs[4], y * padded[1] + left, TILE.others)[None, :]
        exponent = tl.maximum(halves.exponent_of(tl.max(tl.abs(weights), 1)) - 14, -126)[:, None]
        other = load_halves(ptrs[3], (y * chunks + chunk) * padded[1] + left, TILE.others, TILE.columns)
        part = halves.product(halves.halved(weights * halves.power_of_two(-exponent)), other, tl.zeros_like(weighted))
        weighted += part * halves.power_of_two(exponent)

    high, low = load_halves(ptrs[0], (x * chunks + chunk) * padded[0] + top, TILE.rows, TILE.columns)
    own = (high.to(tl.float32) + low.to(tl.float32)) * load_run(ptrs[1], x * padded[0] + top, TILE.rows)[:, None]
    places = (split * sides.batches[0] + batch) * sides.rows[0] + rows
    columns = chunk * TILE.columns + tl.arange(0, TILE.columns)
    tl.store(ptrs[8] + places, (flags != 0).to(tl.int32), only_if(rows < sides.rows[0], chunk == 0))
    mask = (rows < sides.rows[0])[:, None] & (columns < sides.width)[None, :]
    store(ptrs[9], places[:, None] * sides.width + columns[None, :], own * total[:, None] - weighted, mask, 1, 1, False)


@triton.jit
def splits_kernel(
    ptrs: tl.tuple, splits: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr, INDEX: tl.constexpr, ALIGNED: tl.constexpr
) -> None:
    """Adds up the splits of a gradient of `count` elements, and rounds it."""
    places, total = tl.program_id(0).to(INDEX) * BLOCK + tl.arange(0, BLOCK), tl.zeros((BLOCK,), tl.float32)
    for split in loop(splits):
        total += tl.load(ptrs[0] + split * count + places, places < count, other=0)
    tl.store(ptrs[1] + places, convert(total, ptrs[1].dtype.element_ty), places < count)
