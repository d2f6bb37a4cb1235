"""The points from which rows are measured before they meet on tensor cores.

|x|^2 + |y|^2 - 2 x.y cancels where two rows are much nearer to each other than to the origin. For most data one robust
centre mends that. Rows in classes, or along a curve, need more: each is then measured from its nearest anchor, which
is the centre or a row of a sample. With x = a + x', y = b + y' and D = a - b,

    |x - y|^2 = |x' - y'|^2 + D.(D / 2 + 2 x') - D.(-D / 2 + 2 y').

The first term is a product of short rows. The others are cross terms, each of one row and one anchor, so a small table
holds them. A pair still cancels only if y is nearer to x than every anchor is. For a random sample that is true of
one pair in as many as there are anchors, whatever the data. Poor anchors only leave more pairs to repair.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tritongrad._core.tiles import load, loop, zeros
from tritongrad._ops.distances.kernels.rows import Chosen, Sides, chosen, length_of, load_columns, two_sum
from tritongrad._ops.distances.kernels.terms import INF

SAMPLE = tl.constexpr(64)
"""The first so many rows of the sample are the anchors, with the centre in the place of the very first."""
CENTRED = tl.constexpr(-1)
"""The label of every row in a batch that needs only its centre. Any other label is the number of an anchor."""
FARTHEST = tl.constexpr(2.0**40)
"""No column of an anchor is farther from the centre, so that no cross term overflows."""


class Anchors(NamedTuple):
    """Those of one batch."""

    base: tl.tensor
    """Points to chunks x SAMPLE x columns."""
    count: tl.tensor


@triton.jit
def anchors_of(base: tl.tensor, batch: tl.tensor, sizes: tl.tuple, COLUMNS: tl.constexpr) -> Anchors:
    """`sizes` are the chunks from one batch to the next, and the number of anchors."""
    return Anchors(base + batch * sizes[0] * (SAMPLE * COLUMNS), sizes[1].to(tl.int32))


@triton.jit
def is_close(square: tl.tensor, own: tl.tensor, other: tl.tensor) -> tl.tensor:
    """Whether a product cancels, from the squared distance and the squares of both rows as they were measured.

    A row that could not be split is close to all. So are two anchors whose cross terms may have underflowed.
    """
    return ~(square > (tl.abs(own) * 0.125 + 2.0**-80) + tl.abs(other) * 0.125)


@triton.jit
def _medians_of_four(x: tl.tensor) -> tl.tensor:
    fours = tl.reshape(x, (2, 2, x.shape[0] // 4, x.shape[1]))
    return 0.5 * tl.max(tl.min(fours, 0), 0) + 0.5 * tl.min(tl.max(fours, 0), 0)


@triton.jit
def _vote(spread: tl.tensor, sample: tl.tensor) -> tl.tensor:
    """How much a chunk of columns adds to the distances. It is negative unless too many of its pairs are close."""
    squares = tl.sum(spread * spread, 1, keep_dims=True)
    close = is_close(squares + squares.T - 2 * tl.dot(spread, spread.T), squares, squares.T) & (sample != sample.T)
    return tl.where(tl.sum(close.to(tl.int32)) > SAMPLE, 1.0, -1.0) * tl.sum(squares)


@triton.jit
def centre_kernel(
    ptrs: tl.tuple,
    fields: tl.tuple,
    SPEC: tl.constexpr,
    VOTES: tl.constexpr,
    LENGTHS: tl.constexpr,
    INDEX: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """`ptrs` are the rows, the anchors, any votes on whether to use them, and any lengths.

    The anchors are batches x chunks x SAMPLE x columns. Without VOTES, only the centre is written.
    """
    sides, program = Sides(*fields), tl.program_id(0).to(INDEX)
    chunks = tl.cdiv(sides.width, SPEC.columns)
    batch, chunk = program // chunks, program % chunks
    length, numbers = length_of(ptrs, LENGTHS, batch, sides.rows[0]), tl.arange(0, SAMPLE)[:, None]
    # One row of each stretch suits sorted classes, and its uneven place suits classes that take turns. The stretches
    # come in the order of the golden ratio, so that the first few are spread as well.
    shares = numbers * 39 % SAMPLE * 65536 + numbers * numbers * 40503 % 65536
    sample = shares.to(tl.int64) * length // (SAMPLE * 65536)
    x = load_columns(ptrs, sides, chosen(sides, batch, sample, sample < length, 0), chunk, 0, SPEC, ALIGNED)
    x = tl.where(tl.abs(x) < INF, x, 0.0)
    centre = _medians_of_four(_medians_of_four(_medians_of_four(x)))  # one outlier would carry a mean away
    places = ptrs[1] + program * (SAMPLE * SPEC.columns) + tl.arange(0, SPEC.columns)[None, :]
    if VOTES:
        x = tl.minimum(tl.maximum(x, centre - FARTHEST), centre + FARTHEST)
        tl.store(places + numbers * SPEC.columns, tl.where(numbers == 0, centre, x))
        tl.store(ptrs[2] + program, _vote(x - centre, sample))
    else:
        tl.store(places, centre)


@triton.jit
def load_anchors(anchors: Anchors, chunk: tl.tensor, labels: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    """One `chunk` of the anchors with a column of `labels`."""
    offsets = labels * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return load(anchors.base + chunk * (SAMPLE * COLUMNS), offsets, tl.full((1, 1), True, tl.int1), 0, 1, 4, True)


@triton.jit
def are_needed(votes: tl.tensor, chunks: tl.tensor) -> tl.tensor:
    total = tl.zeros((128,), tl.float32)
    for step in loop(tl.cdiv(chunks, 128)):
        places = step * 128 + tl.arange(0, 128)
        total += tl.load(votes + places, places < chunks, other=0)
    return tl.sum(total) >= 0


@triton.jit
def nearest(
    ptrs: tl.tuple, sides: Sides, rows: Chosen, anchors: Anchors, SPEC: tl.constexpr, ALIGNED: tl.constexpr
) -> tl.tensor:
    """The label of each of the `rows`."""
    ROWS: tl.constexpr = rows.starts.shape[0]
    labels, least = zeros(ROWS, 1, tl.int32), zeros(ROWS, 1, tl.float32) + INF
    for label in loop(anchors.count):
        squares = zeros(ROWS, SPEC.columns, tl.float32)
        for chunk in loop(tl.cdiv(sides.width, SPEC.columns)):
            x = load_columns(ptrs, sides, rows, chunk, 0, SPEC, ALIGNED)
            difference = x - load_anchors(anchors, chunk, tl.zeros_like(labels) + label, SPEC.columns)
            squares += difference * difference
        square = tl.sum(squares, 1, keep_dims=True)
        labels, least = tl.where(square < least, label, labels), tl.where(square < least, square, least)
    return labels


@triton.jit
def write_cross_terms(
    ptrs: tl.tuple,
    sides: Sides,
    rows: Chosen,
    anchors: Anchors,
    labels: tl.tensor,
    places: tl.tensor,
    padded: tl.tensor,
    SPEC: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """Into the `places` of the `rows` in a table of anchors x `padded`. That with a row's own anchor is exactly 0."""
    for label in loop(anchors.count):
        total = zeros(labels.shape[0], SPEC.columns, tl.float32)
        lost = total
        for chunk in loop(tl.cdiv(sides.width, SPEC.columns)):
            own = load_anchors(anchors, chunk, labels, SPEC.columns)
            apart = own - load_anchors(anchors, chunk, tl.zeros_like(labels) + label, SPEC.columns)
            x = load_columns(ptrs, sides, rows, chunk, 0, SPEC, ALIGNED) - own
            total, lost = two_sum(total, apart * (0.5 * apart + 2 * x) + lost)
        tl.store(places + label * padded, tl.sum(total, 1, keep_dims=True))


@triton.jit
def load_cross_terms(
    table: tl.tensor, padded: tl.tensor, first: tl.tensor, labels: tl.tensor, COUNT: tl.constexpr
) -> tl.tensor:
    """A row for each of the other side's `labels`, with the cross terms of COUNT rows from the `first`."""
    starts = tl.multiple_of(labels * padded + first, 4)
    return tl.load(tl.multiple_of(table + starts, 16)[:, None] + tl.arange(0, COUNT)[None, :])


@triton.jit
def sums_by_label(weights: tl.tensor, labels: tl.tensor) -> tl.tensor:
    """For each row and anchor, the sum of the `weights` in the columns with that label.

    Tensor cores read 11 bits of each fp32, so the weights go in two parts.
    """
    chosen = tl.where(labels[:, None] == tl.arange(0, SAMPLE)[None, :], 1.0, 0.0)
    high = ((weights.to(tl.uint32, bitcast=True) + 0x1000) >> 13 << 13).to(tl.float32, bitcast=True)
    return tl.dot(high, chosen, tl.dot(weights - high, chosen))


@triton.jit
def pulls(sums: tl.tensor, anchors: Anchors, chunk: tl.tensor, labels: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    """A `chunk` of the sum of w * (b - a) for rows with these `labels`, from their `sums` of w for each anchor b."""
    own, total = load_anchors(anchors, chunk, labels, COLUMNS), zeros(labels.shape[0], COLUMNS, tl.float32)
    for label in loop(anchors.count):
        weight = tl.sum(tl.where(tl.arange(0, SAMPLE)[None, :] == label, sums, 0.0), 1, keep_dims=True)
        total += weight * (load_anchors(anchors, chunk, tl.zeros_like(labels) + label, COLUMNS) - own)
    return total
