"""The gradients of knn: each row sums the gradients of the pairs that it is in. A pair is one entry of the result.

A query's pairs lie side by side. Those of a row of y are found by a stable sort, so they are always added in one order.
One row may be in any number of pairs, so each chunk of the sorted pairs that belongs to a single row is summed first.
"""

import triton
import triton.language as tl

from tritongrad._core.tiles import convert, loop
from tritongrad._ops.distances.kernels import terms
from tritongrad._ops.distances.kernels.rows import Sides, chosen, differences, own_batch

QUERIES, CHUNKS, SORTED = map(tl.constexpr, range(3))
"""A launch sums the pairs of each query, of each chunk of the sorted pairs, or of each sorted owner."""
NO_OWNER = tl.constexpr(2**31 - 1)


@triton.jit
def owners_kernel(
    ptrs: tl.tuple,
    fields: tl.tuple,
    k: tl.tensor,
    SIDE: tl.constexpr,
    PAIRS: tl.constexpr,
    INDEX: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """From the indices to each pair's row, counted through the own batches of one SIDE."""
    sides = Sides(*fields)
    pairs = tl.program_id(0).to(INDEX) * PAIRS + tl.arange(0, PAIRS)
    inside = pairs < sides.batches[0] * sides.rows[0] * k
    indices = tl.load(ptrs[0] + pairs, inside, other=-1)
    rows = indices if SIDE == 1 else pairs // k % sides.rows[0]
    owners = own_batch(sides, pairs // k // sides.rows[0], SIDE) * sides.rows[SIDE] + rows
    tl.store(ptrs[1] + pairs, tl.where(indices < 0, NO_OWNER, owners), inside)


@triton.jit
def _owner_at(indices: tl.tensor, pairs: tl.tensor, count: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """A pair with no neighbour stands with the first row, to which it adds nothing."""
    index = tl.minimum(tl.maximum(tl.load(indices + pairs, pairs < count, other=0), 0), rows - 1)
    return tl.where(pairs < count, index.to(tl.int32), NO_OWNER)


@triton.jit
def counting_kernel(
    ptrs: tl.tuple,
    count: tl.tensor,
    rows: tl.tensor,
    PAIRS: tl.constexpr,
    OTHERS: tl.constexpr,
    INDEX: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """From the indices to the sorted owners and the order of their pairs, where each batch has `rows` of its own.

    Each of a batch's `count` pairs counts those that come before it. For few, that costs less than launching a sort.
    """
    program, tiles = tl.program_id(0).to(INDEX), tl.cdiv(count, PAIRS)
    batch, pairs = program // tiles, (program % tiles * PAIRS + tl.arange(0, PAIRS)).to(tl.int32)[:, None]
    indices, before = ptrs[0] + batch * count, tl.zeros((PAIRS, OTHERS), tl.int32)
    owners = _owner_at(indices, pairs, count, rows)
    for step in loop(tl.cdiv(count, OTHERS)):
        others = (step * OTHERS + tl.arange(0, OTHERS)).to(tl.int32)[None, :]
        before += (_owner_at(indices, others, count, rows) - (others < pairs).to(tl.int32) < owners).to(tl.int32)
    places = batch * count + tl.sum(before, 1, keep_dims=True)
    tl.store(ptrs[1] + places, batch * rows + owners, pairs < count)
    tl.store(ptrs[2] + places, batch * count + pairs, pairs < count)


@triton.jit
def _span_of(owners: tl.tensor, count: tl.tensor, rows: tl.tensor) -> tl.tuple:
    """Where each of the `rows` begins and ends among the sorted `owners`. Two searches in one loop wait together."""
    begin, end, reach = tl.zeros_like(rows), tl.zeros_like(rows), count
    while reach > 0:
        half = (reach + 1) >> 1
        begin += tl.where(tl.load(owners + begin + half - 1, begin + half <= count, other=NO_OWNER) < rows, half, 0)
        end += tl.where(tl.load(owners + end + half - 1, end + half <= count, other=NO_OWNER) <= rows, half, 0)
        reach -= half
    return begin, end


@triton.jit
def _sum_of_chunks(
    sums: tl.tensor, first: tl.tensor, count: tl.tensor, columns: tl.tensor, width: tl.tensor, SUMS: tl.constexpr
) -> tl.tensor:
    """For each row, the total of the `count` sums from its `first` chunk on, of which it takes SUMS at a time."""
    totals = tl.zeros((first.shape[0], SUMS, columns.shape[2]), sums.dtype.element_ty)
    for step in loop(tl.cdiv(tl.max(count), SUMS)):
        taken = step * SUMS + tl.arange(0, SUMS)[None, :, None]
        totals += tl.load(sums + (first + taken) * width + columns, (taken < count) & (columns < width), other=0)
    return tl.sum(totals, 1, keep_dims=True)


@triton.jit
def pairs_kernel(
    ptrs: tl.tuple,
    fields: tl.tuple,
    k: tl.tensor,
    count: tl.tensor,
    p: tl.tensor,
    MODE: tl.constexpr,
    SIDE: tl.constexpr,
    ROWS: tl.constexpr,
    PAIRS: tl.constexpr,
    SUMS: tl.constexpr,
    CHUNK: tl.constexpr,
    SPEC: tl.constexpr,
    INDEX: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """`ptrs` are both operands, the incoming gradient, the distances, the indices and the `count` x width sums.

    Then come any sorted owners, the order of their pairs, and the chunks' sums.
    """
    sides, program = Sides(*fields), tl.program_id(0).to(INDEX)
    chunks, every = tl.cdiv(sides.width, SPEC.columns), sides.batches[0] * sides.rows[0] * k
    rows, chunk = (program // chunks * ROWS + tl.arange(0, ROWS))[:, None, None], program % chunks
    inside, columns = rows < count, (chunk * SPEC.columns + tl.arange(0, SPEC.columns))[None, None, :]
    totals, lanes = tl.zeros((ROWS, PAIRS, columns.shape[2]), SPEC.real), tl.arange(0, PAIRS)[None, :, None]
    if MODE == QUERIES:
        begin, length = rows * k, tl.where(inside, k, 0)
    elif MODE == CHUNKS:
        begin, inside = rows * CHUNK, inside & ((rows + 1) * CHUNK <= every)
        owner = tl.load(ptrs[6] + begin, inside, other=NO_OWNER)
        last = tl.load(ptrs[6] + begin + CHUNK - 1, inside, other=0)
        length = tl.where((owner == last) & (owner != NO_OWNER), CHUNK, 0)
    else:
        begin, end = _span_of(ptrs[6], every, rows)
        first = tl.cdiv(begin, CHUNK)
        whole = tl.maximum(end // CHUNK - first, 0)
        if tl.max(whole) > 0:
            totals += tl.where(lanes == 0, _sum_of_chunks(ptrs[8], first, whole, columns, sides.width, SUMS), 0.0)
        length = end - begin - whole * CHUNK

    for step in loop(tl.cdiv(tl.max(length), PAIRS)):
        pairs, valid = begin + step * PAIRS + lanes, step * PAIRS + lanes < length
        if MODE == SORTED:
            pairs += tl.where(pairs >= first * CHUNK, whole * CHUNK, 0)
        if MODE != QUERIES:
            pairs = tl.load(ptrs[7] + pairs, valid, other=0)
        indices = tl.load(ptrs[4] + pairs, valid, other=-1)
        weights = convert(tl.load(ptrs[2] + pairs, valid, other=0), SPEC.real)
        valid &= (indices >= 0) & (indices < sides.rows[1]) & (weights != 0)
        batch = pairs // k // sides.rows[0]
        queries = chosen(sides, batch, pairs // k - batch * sides.rows[0], valid, 0)
        both = queries, chosen(sides, batch, indices, valid, 1)
        distances, d = tl.load(ptrs[3] + pairs, valid, other=0), differences(ptrs, sides, both, chunk, SPEC, ALIGNED)
        weights = -weights if SIDE == 1 else weights
        totals += tl.where(valid, terms.derivative(d, distances, weights, tl.full((), p, SPEC.real), SPEC.method), 0.0)
    sums = convert(tl.sum(totals, 1, keep_dims=True), ptrs[5].dtype.element_ty)
    tl.store(ptrs[5] + rows * sides.width + columns, sums, inside & (columns < sides.width))
