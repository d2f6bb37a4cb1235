"""Euclidean distances of wide rows, and their gradients, as products on tensor cores.

|x|^2 + |y|^2 - 2 x.y is wrong by up to about 1e-6 of |x|^2 + |y|^2. That is harmless unless the rows are close, by
`is_close`. These kernels leave such pairs out and say where they are, and `repairs` takes their direct differences.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from tritongrad._core.tiles import below, convert, load, loop, offsets_along, only_if, store, zeros
from tritongrad._ops.distances.kernels import anchors, halves
from tritongrad._ops.distances.kernels.anchors import SAMPLE, anchors_of, is_close, load_cross_terms
from tritongrad._ops.distances.kernels.halves import load_halves, load_run
from tritongrad._ops.distances.kernels.rows import Sides, own_batch, two_sum

LEFT_OUT = tl.constexpr(-1.0)
"""What stands in the result for a close pair, until it is repaired."""


@dataclass(frozen=True)
class Access:
    """How a kernel reads or writes a tensor with one element for each pair."""

    axis: int
    vector: int
    triangle: bool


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
def _results(squares: tl.tensor, own: tl.tensor, other: tl.tensor, SQUARED: tl.constexpr) -> tl.tensor:
    return tl.where(is_close(squares, own, other), LEFT_OUT, squares if SQUARED else tl.sqrt(squares))


@triton.jit
def distance_kernel(
    ptrs: tl.tuple,
    fields: tl.tuple,
    padded: tl.tuple,
    strides: tl.tuple,
    sizes: tl.tuple,
    TILE: tl.constexpr,
    RESULT: tl.constexpr,
    SQUARED: tl.constexpr,
    INDEX: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """`ptrs` are each side's halves, scales, squares, labels and cross terms, then flags, and then the results.

    A tile's flag says whether it has a close pair.
    """
    sides, program = Sides(*fields), tl.program_id(0).to(INDEX)
    batch, top, left = tile_of(program, sides, TILE)
    x, y, chunks = own_batch(sides, batch, 0), own_batch(sides, batch, 1), tl.cdiv(sides.width, TILE.columns)
    anchored = tl.load(ptrs[3] + x * padded[0] + top) != anchors.CENTRED
    dots = zeros(TILE.rows, TILE.others, tl.float32)
    lost = dots
    needed = tl.where(top < left + TILE.others, chunks, 0) if RESULT.triangle else chunks
    for chunk in loop(needed, num_stages=TILE.stages):
        own = load_halves(ptrs[0], (x * chunks + chunk) * padded[0] + top, TILE.rows, TILE.columns)
        other = load_halves(ptrs[5], (y * chunks + chunk) * padded[1] + left, TILE.others, TILE.columns)
        # The running sum stays out of the tensor cores, whose truncations would add up over a wide row.
        dots, lost = two_sum(dots, halves.product(own, (other[0].T, other[1].T), lost))

    mine, theirs = x * padded[0] + top, y * padded[1] + left
    dots *= load_run(ptrs[1], mine, TILE.rows)[:, None] * load_run(ptrs[6], theirs, TILE.others)[None, :]
    own_squares = load_run(ptrs[2], mine, TILE.rows)[:, None]
    other_squares = load_run(ptrs[7], theirs, TILE.others)[None, :]
    squares = own_squares + other_squares - 2 * dots
    if anchored:
        own_labels, other_labels = load_run(ptrs[3], mine, TILE.rows), load_run(ptrs[8], theirs, TILE.others)
        squares += load_cross_terms(ptrs[4] + x * sizes[1] * padded[0], padded[0], top, other_labels, TILE.rows).T
        squares += load_cross_terms(ptrs[9] + y * sizes[1] * padded[1], padded[1], left, own_labels, TILE.others)
        # Two copies of one anchor, such as rows of padding, are known to be 0 apart.
        equal = (own_labels[:, None] == other_labels[None, :]) & (own_squares == 0) & (other_squares == 0)
        results = tl.where(equal, 0.0, _results(squares, own_squares, other_squares, SQUARED))
    else:
        results = _results(squares, own_squares, other_squares, SQUARED)
    rows, others = top + tl.arange(0, TILE.rows), left + tl.arange(0, TILE.others)
    offsets, mask = locate_tile(strides, sides, batch, rows, others, RESULT)
    if RESULT.triangle:
        mask &= rows[:, None] < others[None, :]
    tl.store(ptrs[10] + program, tl.max(((results == LEFT_OUT) & mask).to(tl.int32)))
    for at in tl.static_range(11, len(ptrs)):
        store(ptrs[at], offsets, results, mask, RESULT.axis, RESULT.vector, ALIGNED)


@triton.jit
def part_of(program: tl.tensor, sides: Sides, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    """The split, the batch, the first row and the chunk of columns. Programs that read the same pairs run together."""
    chunks, down = tl.cdiv(sides.width, COLUMNS), tl.cdiv(sides.rows[0], ROWS)
    rest = program // chunks // down
    return rest // sides.batches[0], rest % sides.batches[0], program // chunks % down * ROWS, program % chunks


@triton.jit
def _weights(
    ptrs: tl.tuple,
    strides: tl.tuple,
    sides: Sides,
    batch: tl.tensor,
    pairs: tl.tuple,
    squares: tl.tuple,
    ACCESS: tl.constexpr,
    SQUARED: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tuple:
    """The weight of each of a tile of `pairs`, or 0 if it is close. Then its distance if it is close, or 0."""
    grad = load_pairs(ptrs[0], strides[0], sides, batch, pairs[0], pairs[1], ACCESS[0], ALIGNED)
    distances = load_pairs(ptrs[1], strides[1], sides, batch, pairs[0], pairs[1], ACCESS[1], ALIGNED)
    close = is_close(distances if SQUARED else distances * distances, squares[0], squares[1])
    return tl.where(close, 0.0, 2 * grad if SQUARED else grad / distances), tl.where(close, distances, 0.0)


@triton.jit
def distance_gradient_kernel(
    ptrs: tl.tuple,
    fields: tl.tuple,
    padded: tl.tuple,
    strides: tl.tuple,
    share: tl.tensor,
    sizes: tl.tuple,
    TILE: tl.constexpr,
    ACCESS: tl.constexpr,
    SQUARED: tl.constexpr,
    VECTOR: tl.constexpr,
    INDEX: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """Side 0's gradient, the sum of w * (x - y), as x * sum(w) - w @ y. Each split takes a `share` of the other rows.

    After each side's halves, scales, squares and labels, `ptrs` are the anchors, the incoming gradient, the distances,
    a flag for each row with a close pair, and the gradient. Those two are for each split.
    """
    sides = Sides(*fields)
    split, batch, top, chunk = part_of(tl.program_id(0).to(INDEX), sides, TILE.rows, TILE.columns)
    x, y, chunks = own_batch(sides, batch, 0), own_batch(sides, batch, 1), tl.cdiv(sides.width, TILE.columns)
    rows, own_squares = top + tl.arange(0, TILE.rows), load_run(ptrs[2], x * padded[0] + top, TILE.rows)[:, None]
    weighted = zeros(TILE.rows, TILE.columns, tl.float32)
    total, flags = tl.zeros(rows.shape, tl.float32), tl.zeros(rows.shape, tl.float32)
    steps = tl.cdiv(tl.minimum(share, sides.rows[1] - split * share), TILE.others)
    if tl.load(ptrs[3] + x * padded[0] + top) != anchors.CENTRED:
        sums = zeros(TILE.rows, SAMPLE, tl.float32)
        for step in loop(steps, num_stages=TILE.stages):
            left = split * share + step * TILE.others
            pairs = rows, left + tl.arange(0, TILE.others)
            squares = own_squares, load_run(ptrs[6], y * padded[1] + left, TILE.others)[None, :]
            weights = _weights(ptrs[9:11], strides, sides, batch, pairs, squares, ACCESS, SQUARED, ALIGNED)[0]
            sums += anchors.sums_by_label(weights, load_run(ptrs[7], y * padded[1] + left, TILE.others))
        origins = anchors_of(ptrs[8], batch, sizes, TILE.columns)
        labels = load_run(ptrs[3], x * padded[0] + top, TILE.rows)[:, None]
        weighted = anchors.pulls(sums, origins, chunk, labels, TILE.columns)

    for step in loop(steps, num_stages=TILE.stages):
        left = split * share + step * TILE.others
        pairs = rows, left + tl.arange(0, TILE.others)
        squares = own_squares, load_run(ptrs[6], y * padded[1] + left, TILE.others)[None, :]
        weights, left_out = _weights(ptrs[9:11], strides, sides, batch, pairs, squares, ACCESS, SQUARED, ALIGNED)
        total += tl.sum(weights, 1)
        flags += tl.sum(left_out, 1)  # equal rows need no repair

        # The weights are split as the rows were, with a scale for each row of this tile.
        weights *= load_run(ptrs[5], y * padded[1] + left, TILE.others)[None, :]
        exponent = tl.maximum(halves.exponent_of(tl.max(tl.abs(weights), 1)) - 14, -126)[:, None]
        other = load_halves(ptrs[4], (y * chunks + chunk) * padded[1] + left, TILE.others, TILE.columns)
        part = halves.product(halves.halved(weights * halves.power_of_two(-exponent)), other, tl.zeros_like(weighted))
        weighted += part * halves.power_of_two(exponent)

    high, low = load_halves(ptrs[0], (x * chunks + chunk) * padded[0] + top, TILE.rows, TILE.columns)
    own = (high.to(tl.float32) + low.to(tl.float32)) * load_run(ptrs[1], x * padded[0] + top, TILE.rows)[:, None]
    places = (split * sides.batches[0] + batch) * sides.rows[0] + rows
    columns = chunk * TILE.columns + tl.arange(0, TILE.columns)
    tl.store(ptrs[11] + places, (flags != 0).to(tl.int32), only_if(rows < sides.rows[0], chunk == 0))
    offsets = places[:, None] * sides.width + columns[None, :]
    mask = (rows < sides.rows[0])[:, None] & below(columns, sides.width, VECTOR)[None, :]
    store(ptrs[12], offsets, own * total[:, None] - weighted, mask, 1, VECTOR, ALIGNED)


@triton.jit
def splits_kernel(
    ptrs: tl.tuple, splits: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr, INDEX: tl.constexpr, ALIGNED: tl.constexpr
) -> None:
    """Adds up the splits of a gradient of `count` elements, and rounds it."""
    places, total = tl.program_id(0).to(INDEX) * BLOCK + tl.arange(0, BLOCK), tl.zeros((BLOCK,), tl.float32)
    for split in loop(splits):
        total += tl.load(ptrs[0] + split * count + places, places < count, other=0)
    tl.store(ptrs[1] + places, convert(total, ptrs[1].dtype.element_ty), places < count)
