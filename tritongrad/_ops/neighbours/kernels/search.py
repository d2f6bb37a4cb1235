"""The search over all pairs, which only narrows the field.

The rows of y come in groups of consecutive ones. A query's k nearest rows lie in the k groups whose own nearest row is
nearest. So the inner loop keeps one minimum for each group and no index, and only those minima compete.

A block is as many tiles as a group has rows, stored so that each place of those tiles holds one group. Where there are
few queries, the blocks are split between programs, and each split is a search of its own.

Tensor cores give only lower bounds, which say little about rows in tight classes or about ties. A query that they
leave in doubt gets NO_BOUND, and is searched again by differences.

Packed clouds are stored as one. A tile of queries visits only the blocks that its clouds touch, and each query passes
over the groups outside its own. A group's minimum may still come from a row that the query may not choose: at either
end of its cloud, and where it is itself excluded. The planner has one more group kept for each of those.
"""

# Triton grows tuples in unrolled loops, which mypy cannot type.
# mypy: disable-error-code="assignment, var-annotated"

from typing import NamedTuple

import triton
import triton.language as tl

from tritongrad._core.tiles import convert, loop, only_if, zeros
from tritongrad._ops.distances.kernels import halves, terms
from tritongrad._ops.distances.kernels.halves import load_halves, load_run, row_at
from tritongrad._ops.distances.kernels.rows import STRETCH, Sides, chosen, length_of, load_columns, own_batch
from tritongrad._ops.neighbours.kernels import best
from tritongrad._ops.neighbours.kernels.clouds import range_of
from tritongrad._ops.neighbours.kernels.ranking import NO_BOUND

_LEAST_KEY = tl.constexpr(2.0**-126)
"""Stands for a lower bound of 0. A group with a row that was not split has a key below it, and may be anywhere."""


class Blocks(NamedTuple):
    group: tl.tensor
    """How many rows a group has."""
    padded: tl.tensor
    """The rows of y, in whole blocks."""
    splits: tl.tensor
    share: tl.tensor
    """How many groups a split has, in whole blocks."""
    kept: tl.tensor
    """How many groups each query keeps in each split."""


class _Work(NamedTuple):
    batch: tl.tensor
    top: tl.tensor
    """The first query."""
    split: tl.tensor
    first: tl.tensor
    """The first block."""
    blocks: tl.tensor
    low: tl.tensor
    high: tl.tensor
    """For each query, the range of the groups that hold a row which it may choose."""


@triton.jit
def _work(ptrs: tl.tuple, sides: Sides, blocks: Blocks, TILE: tl.constexpr, EXTENTS: tl.constexpr) -> _Work:
    program, down = tl.program_id(0).to(tl.int64), tl.cdiv(sides.rows[0], TILE.queries)
    top, split, batch = program % down * TILE.queries, program // down % blocks.splits, program // down // blocks.splits
    share, group = blocks.share // TILE.groups, blocks.group.to(tl.int32)
    first = split * share
    if EXTENTS[2] is None:
        low, high = range_of(ptrs, sides, batch, top, EXTENTS)
        high = tl.cdiv(high, group)
        lowest, highest = low, high
    else:
        low, high = range_of(ptrs, sides, batch, (top + tl.arange(0, TILE.queries))[:, None], EXTENTS)
        low, high = tl.where(low < high, low // group, best.LAST), tl.where(low < high, tl.cdiv(high, group), 0)
        lowest, highest = tl.min(low), tl.max(high)
    end = tl.minimum(tl.cdiv(highest, TILE.groups), first + share)
    first = tl.minimum(tl.maximum(first, lowest // TILE.groups), end)
    return _Work(batch, top, split, first, end - first, low, high)


@triton.jit
def _candidates(keys: tl.tensor, block: tl.tensor, work: _Work, EXTENTS: tl.constexpr) -> tl.tuple:
    """The `keys` of the groups of one `block` that each query may choose, and the groups' numbers."""
    numbers = (block.to(tl.int32) * keys.shape[1] + tl.arange(0, keys.shape[1]))[None, :]
    if EXTENTS[2] is not None:
        keys = tl.where((numbers >= work.low) & (numbers < work.high), keys, best.no_key(keys.dtype))
    return keys, numbers


@triton.jit
def _place(sides: Sides, blocks: Blocks, batch: tl.tensor, queries: tl.tensor, split: tl.tensor) -> tl.tensor:
    """In a buffer of batches x queries x splits."""
    return (batch * sides.rows[0] + queries) * blocks.splits + split


@triton.jit
def _is_searched_again(flags: tl.tensor, batch: tl.tensor, block: tl.tensor, layout: tl.tuple) -> tl.tensor:
    """Whether any program of the first search that met a `block` of a `batch` of y raised its flag.

    The `layout` has the blocks of a split, the flags' strides for batches and splits, and how many flags to read.
    """
    share, batch_stride, split_stride, count = layout
    flags += batch * batch_stride + block // share * split_stride
    found = tl.zeros((512,), tl.int32)
    for step in loop(tl.cdiv(count, 512)):
        places = step * 512 + tl.arange(0, 512)
        found |= tl.load(flags + places, places < count, other=0)
    return tl.max(found) > 0


@triton.jit
def pack_kernel(
    ptrs: tl.tuple,
    fields: tl.tuple,
    padded: tl.tensor,
    group: tl.tensor,
    layout: tl.tuple,
    GROUPS: tl.constexpr,
    RUN: tl.constexpr,
    SPEC: tl.constexpr,
    LENGTHS: tl.constexpr,
    INDEX: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """From rows to batches x tiles x runs x GROUPS x RUN columns, with NaN for rows of padding.

    For a second search, the third of the `ptrs` are the first one's flags, with this `layout`. Any lengths come last.
    """
    sides, first = Sides(*fields), tl.program_id(0).to(INDEX) * GROUPS
    batch, places = first // padded, tl.arange(0, GROUPS)[:, None]
    numbers = row_at(first % padded + places, group, GROUPS)
    own = chosen(sides, batch, numbers, numbers < length_of(ptrs, LENGTHS, batch, sides.rows[0]), 0)
    chunks, width = tl.cdiv(sides.width, SPEC.columns), tl.cdiv(sides.width, RUN) * RUN
    tile = ptrs[1].to(tl.pointer_type(SPEC.real)) + first * width
    if len(layout) > 0:
        chunks = tl.where(_is_searched_again(ptrs[2], batch, first % padded // (group * GROUPS), layout), chunks, 0)
    for chunk in loop(chunks):
        columns = (chunk * SPEC.columns + tl.arange(0, SPEC.columns))[None, :]
        y = tl.where(own.valid, load_columns(ptrs, sides, own, chunk, 0, SPEC, ALIGNED), float("nan"))
        tl.store(tile + (columns // RUN * GROUPS + places) * RUN + columns % RUN, y, (columns < width) & (places >= 0))


@triton.jit
def _wide_sums(
    queries: tl.tensor,
    tile: tl.tensor,
    sides: Sides,
    p: tl.tensor,
    TILE: tl.constexpr,
    SPEC: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tuple:
    """The peaks and the totals of a tile, from pointers to the first column of the `queries` and of the packed rows.

    Each load takes two columns. With one, the loads and not the arithmetic would set the pace.
    """
    blank, runs, both = zeros(TILE.queries, TILE.groups, SPEC.real), tl.cdiv(sides.width, 2), tl.arange(0, 2)
    peak, total, places = blank, blank, tl.arange(0, TILE.groups)[None, :, None] * 2 + both
    for stretch in loop(tl.cdiv(runs, STRETCH // 2)):
        part, first = blank, stretch * (STRETCH // 2)
        for step in loop(tl.minimum(runs - first, STRETCH // 2), loop_unroll_factor=TILE.stages):
            columns = (first + step) * 2 + both[None, None, :]
            if SPEC.vectors[0] > 1 and ALIGNED:
                source = tl.multiple_of(queries[:, :, None] + columns, [1, 1, 2 * queries.dtype.element_ty.itemsize])
                x = tl.load(tl.max_contiguous(source, [1, 1, 2]))
            else:
                x = tl.load(queries[:, :, None] + columns * sides.column_strides[0], columns < sides.width, other=0)
            y = tl.load(tl.multiple_of(tile + (first + step) * (2 * TILE.groups), 16) + places)
            sizes = tl.split(tl.abs(convert(x, SPEC.real) - y))
            for at in tl.static_range(2):
                peak, part = terms.accumulate(peak, part, sizes[at], p, SPEC.method)
        total += part
    return peak, total


@triton.jit
def differences_kernel(
    ptrs: tl.tuple,
    fields: tl.tuple,
    sizes: tl.tuple,
    p: tl.tensor,
    TILE: tl.constexpr,
    SLOTS: tl.constexpr,
    WIDTH: tl.constexpr,
    AGAIN: tl.constexpr,
    SPEC: tl.constexpr,
    EXTENTS: tl.constexpr,
    INDEX: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """Ranks by the sum of the powers of the differences. Given a WIDTH, the queries stay in registers.

    `ptrs` are the queries, the packed rows, the kept groups, the bounds if it searches AGAIN, and any EXTENTS.
    """
    sides, blocks, real_p = Sides(*fields), Blocks(*sizes), tl.full((), p, SPEC.real)
    work = _work(ptrs, sides, blocks, TILE, EXTENTS)
    numbers = (work.top + tl.arange(0, TILE.queries))[:, None]
    place, inside = _place(sides, blocks, work.batch, numbers, work.split), numbers < sides.rows[0]
    queries = chosen(sides, work.batch, tl.minimum(numbers, sides.rows[0] - 1), inside, 0)
    count = work.blocks
    if AGAIN:
        # One query in doubt brings the others of its tile along.
        own = work.top + tl.arange(0, TILE.queries)
        bounds = ptrs[3] + _place(sides, blocks, work.batch, own, work.split)
        due = tl.max((tl.load(bounds, own < sides.rows[0], other=0) == NO_BOUND).to(tl.int32)) > 0
        tl.store(bounds, NO_BOUND, only_if(own < sides.rows[0], due))
        count, inside = tl.where(due, count, 0), only_if(inside, due)
    blank = zeros(TILE.queries, TILE.groups, SPEC.real)
    held = ()
    for column in tl.static_range(WIDTH):
        held += (load_columns(ptrs, sides, queries, column, 0, SPEC, ALIGNED) + blank,)
    keys, groups = best.empty(blocks.kept, TILE.queries, SLOTS, best.key_type(SPEC.real))
    first = work.first
    row = own_batch(sides, work.batch, 1) * blocks.padded + first * blocks.group * TILE.groups
    width = tl.cdiv(sides.width, TILE.columns) * TILE.columns
    tile = ptrs[1].to(tl.pointer_type(SPEC.real)) + row * width
    places = tl.arange(0, TILE.groups)[None, :]
    for block in loop(count):
        least = best.as_bits(blank + float("nan"))
        for _ in loop(blocks.group.to(tl.int32)):
            if WIDTH > 0:
                peak, total = blank, blank + terms.opaque_zero(real_p)  # for the bits of the ranking
                for column in tl.static_range(WIDTH):
                    size = tl.abs(held[column] - tl.load(tile + column * TILE.groups + places))
                    peak, total = terms.accumulate(peak, total, size, real_p, SPEC.method)
                tile += WIDTH * TILE.groups
            else:
                peak, total = _wide_sums(ptrs[0] + queries.starts, tile, sides, real_p, TILE, SPEC, ALIGNED)
                tile += width * TILE.groups
            least = tl.minimum(least, best.as_bits(peak if SPEC.method == "max" else total))
        if SPEC.method == "square":  # two sums may share a root, and then tie in the ranking
            least = best.as_bits(terms.root(1.0, least.to(SPEC.real, bitcast=True), real_p, SPEC.method))
        keys, groups = best.keep(keys, groups, *_candidates(best.key_of(least), first + block, work, EXTENTS))
    slots = tl.arange(0, SLOTS)[None, :]
    tl.store(ptrs[2] + place * blocks.kept + slots, groups, inside & (slots < blocks.kept))


@triton.jit
def _count_below(keys: tl.tensor, limit: tl.tensor) -> tl.tensor:
    lower = keys.to(tl.float32, bitcast=True)
    return tl.sum(((lower >= _LEAST_KEY) & (lower < limit)).to(tl.int32), 1, keep_dims=True)


@triton.jit
def _looks_doubtful(
    keys: tl.tensor, own_squares: tl.tensor, error: tl.tensor, needed: tl.tensor, PLACES: tl.constexpr
) -> tl.tensor:
    """Whether the ranking is likely to find the bound too low. A wrong guess costs only time."""
    worst = tl.max(keys, 1, keep_dims=True).to(tl.float32, bitcast=True)
    # The maximum is about |x|^2 + |y|^2, both where the rows are close and where they are at right angles.
    limit = worst * (1 - PLACES * 2.0**-24) - error * tl.maximum(2 * own_squares, worst)
    return (worst < halves.INF) & (_count_below(keys, limit) < needed)


@triton.jit
def _without_beaten(
    keys: tl.tensor, own_squares: tl.tensor, error: tl.tensor, needed: tl.tensor, spare: tl.tensor
) -> tl.tuple:
    """Drops each `spare` group that the `needed` ones beat for sure, and gives the least key of all not kept.

    The ranking checks that bound, so this decides only how much it reads.
    """
    bound = tl.max(keys, 1, keep_dims=True)
    for _ in loop(spare):
        worst = tl.max(keys, 1, keep_dims=True)
        # A key is up to twice the error too low, and |y|^2 is at most twice |x|^2 + |x - y|^2.
        limit = worst.to(tl.float32, bitcast=True) * (1 - 8 * error) - 8 * error * own_squares
        beaten = _count_below(keys, limit) >= needed
        bound, keys = tl.where(beaten, worst, bound), tl.where(beaten & (keys == worst), -1, keys)
    return keys, bound


@triton.jit
def products_kernel(
    ptrs: tl.tuple,
    fields: tl.tuple,
    sizes: tl.tuple,
    padded_queries: tl.tensor,
    needed: tl.tensor,
    error: tl.tensor,
    TILE: tl.constexpr,
    SLOTS: tl.constexpr,
    ONE_CHUNK: tl.constexpr,
    AGAIN: tl.constexpr,
    EXTENTS: tl.constexpr,
    INDEX: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """Ranks on tensor cores, by a lower bound on the squared distance. That is `error` of |x|^2 + |y|^2 too low.

    `ptrs` are each side's halves, scales and squares, the kept groups, a bound for all the others, and any EXTENTS.
    If a search may follow AGAIN, the bounds are followed by a flag for each program that needs it.
    """
    PLACES: tl.constexpr = max(SLOTS, TILE.groups)
    sides, blocks, trusted = Sides(*fields), Blocks(*sizes), 1 - tl.full((), error, tl.float32)
    work = _work(ptrs, sides, blocks, TILE, EXTENTS)
    x, y, chunks = own_batch(sides, work.batch, 0), own_batch(sides, work.batch, 1), tl.cdiv(sides.width, TILE.columns)
    factors = -2 * load_run(ptrs[1], x * padded_queries + work.top, TILE.queries)[:, None]
    own_squares = load_run(ptrs[2], x * padded_queries + work.top, TILE.queries)[:, None]
    in_range, not_split = tl.abs(own_squares) < halves.INF, own_squares < 0
    own_squares = tl.where(in_range, own_squares * trusted, 0.0)
    queries = (work.top + tl.arange(0, TILE.queries))[:, None]
    place, inside = _place(sides, blocks, work.batch, queries, work.split), queries < sides.rows[0]
    lists = ptrs[6] + place * blocks.kept
    if ONE_CHUNK:
        held = load_halves(ptrs[0], x * padded_queries + work.top, TILE.queries, TILE.columns)
    keys = best.empty_bounds(blocks.kept, TILE.queries, SLOTS, PLACES)
    blank, first = zeros(TILE.queries, TILE.groups, tl.float32), work.first
    for block in loop(work.blocks):
        least = blank + halves.INF
        for step in loop(blocks.group, num_stages=TILE.stages if ONE_CHUNK else 1):
            left = ((first + block) * blocks.group + step) * TILE.groups
            if ONE_CHUNK:
                other = load_halves(ptrs[3], y * blocks.padded + left, TILE.groups, TILE.columns)
                dots = halves.product(held, (other[0].T, other[1].T), blank)
            else:
                dots = blank
                for chunk in loop(chunks, num_stages=TILE.stages):
                    own = load_halves(
                        ptrs[0], (x * chunks + chunk) * padded_queries + work.top, TILE.queries, TILE.columns
                    )
                    other = load_halves(ptrs[3], (y * chunks + chunk) * blocks.padded + left, TILE.groups, TILE.columns)
                    dots = halves.product(own, (other[0].T, other[1].T), dots)
            # With 64-bit offsets, LLVM would keep a running pointer for each of a thread's elements, and spill.
            places = left.to(tl.int32) + tl.arange(0, TILE.groups)
            scales = tl.load(tl.multiple_of(ptrs[4] + y * blocks.padded, 16) + places)[None, :]
            squares = tl.load(tl.multiple_of(ptrs[5] + y * blocks.padded, 16) + places)[None, :] * trusted
            least = tl.minimum(least, dots * scales * factors + squares)
        bounds = tl.where(least > -halves.INF, tl.maximum(least + own_squares, _LEAST_KEY), 0.0)
        bounds = _candidates(bounds.to(tl.int32, bitcast=True), first + block, work, EXTENTS)[0]
        keys = best.keep_bounds(keys, bounds, (first + block).to(tl.int32) * TILE.groups, lists, inside, PLACES)

    doubtful = inside & (not_split | (in_range & _looks_doubtful(keys, own_squares, 1 - trusted, needed, PLACES)))
    keys, bound = _without_beaten(keys, own_squares, 1 - trusted + PLACES * 2.0**-25, needed, blocks.kept - needed)
    bound = (bound & -PLACES).to(tl.float32, bitcast=True)
    bound = tl.where(in_range & (bound > _LEAST_KEY), bound, 0.0)
    if AGAIN:
        bound = tl.where(doubtful, NO_BOUND, bound)
        tl.store(ptrs[8] + tl.program_id(0), tl.max(doubtful.to(tl.int32)))
    tl.store(ptrs[7] + place, bound, inside)
    tl.debug_barrier()  # other threads may have written the groups that are struck off here
    slots = tl.arange(0, SLOTS)[None, :]
    tl.store(lists + slots, -1, inside & (slots < blocks.kept) & ((keys < 0) | (keys > best.LAST - PLACES)))
