"""The search over all pairs, which only narrows the field.

The rows of y come in groups of consecutive ones. A query's k nearest rows lie in the k groups whose own nearest row is
nearest. So the inner loop keeps one minimum for each group and no index, and only those minima compete.

A block is as many tiles as a group has rows, stored so that each place of those tiles holds one group. Where there are
few queries, the blocks are split between programs, and each split is a search of its own.

Packed clouds are stored as one. A tile of queries visits only the blocks that its clouds touch, and each query passes
over the groups outside its own. A group's minimum may still come from a row that the query may not choose: at either
end of its cloud, and where it is itself excluded. The planner has one more group kept for each of those.
"""

# Triton grows tuples in unrolled loops, which mypy cannot type.
# mypy: disable-error-code="assignment, var-annotated"

from typing import NamedTuple

import triton
import triton.language as tl

from tritongrad._core.tiles import loop, zeros
from tritongrad._ops.distances.kernels import halves, terms
from tritongrad._ops.distances.kernels.halves import load_halves, load_run, row_at
from tritongrad._ops.distances.kernels.rows import Sides, chosen, length_of, load_columns, own_batch
from tritongrad._ops.neighbours import tiling
from tritongrad._ops.neighbours.kernels import best
from tritongrad._ops.neighbours.kernels.clouds import range_of

SPARE = tl.constexpr(tiling.SPARE)


class Blocks(NamedTuple):
    group: tl.tensor
    """How many rows a group has."""
    padded: tl.tensor
    """The rows of y, in whole blocks."""
    splits: tl.tensor
    share: tl.tensor
    """How many blocks a split has."""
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
    first, group = split * blocks.share, blocks.group.to(tl.int32)
    if EXTENTS[2] is None:
        low, high = range_of(ptrs, sides, batch, top, EXTENTS)
        high = tl.cdiv(high, group)
        lowest, highest = low, high
    else:
        low, high = range_of(ptrs, sides, batch, (top + tl.arange(0, TILE.queries))[:, None], EXTENTS)
        low, high = tl.where(low < high, low // group, best.LAST), tl.where(low < high, tl.cdiv(high, group), 0)
        lowest, highest = tl.min(low), tl.max(high)
    end = tl.minimum(tl.cdiv(highest, TILE.groups), first + blocks.share)
    first = tl.minimum(tl.maximum(first, lowest // TILE.groups), end)
    return _Work(batch, top, split, first, end - first, low, high)


@triton.jit
def _keep(
    keys: tl.tensor, groups: tl.tensor, new_keys: tl.tensor, block: tl.tensor, work: _Work, EXTENTS: tl.constexpr
) -> tl.tuple:
    """The best of the groups that are kept and those of one `block`."""
    numbers = (block.to(tl.int32) * new_keys.shape[1] + tl.arange(0, new_keys.shape[1]))[None, :]
    if EXTENTS[2] is not None:
        new_keys = tl.where((numbers >= work.low) & (numbers < work.high), new_keys, best.no_key(keys.dtype))
    return best.keep(keys, groups, new_keys, numbers)


@triton.jit
def _write(base: tl.tensor, x: tl.tensor, count: tl.tensor, sides: Sides, blocks: Blocks, work: _Work) -> None:
    """Into a buffer of batches x queries x splits x `count`."""
    queries, slots = (work.top + tl.arange(0, x.shape[0]))[:, None], tl.arange(0, x.shape[1])[None, :]
    places = ((work.batch * sides.rows[0] + queries) * blocks.splits + work.split) * count + slots
    tl.store(base + places, x, (queries < sides.rows[0]) & (slots < count))


@triton.jit
def pack_kernel(
    ptrs: tl.tuple,
    fields: tl.tuple,
    padded: tl.tensor,
    group: tl.tensor,
    GROUPS: tl.constexpr,
    SPEC: tl.constexpr,
    LENGTHS: tl.constexpr,
    INDEX: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """From rows to batches x tiles x columns x GROUPS, with NaN for padding. Any lengths are the last of the `ptrs`."""
    sides, first = Sides(*fields), tl.program_id(0).to(INDEX) * GROUPS
    batch, places = first // padded, tl.arange(0, GROUPS)[:, None]
    numbers = row_at(first % padded + places, group, GROUPS)
    own = chosen(sides, batch, numbers, numbers < length_of(ptrs, LENGTHS, batch, sides.rows[0]), 0)
    for chunk in loop(tl.cdiv(sides.width, SPEC.columns)):
        columns = (chunk * SPEC.columns + tl.arange(0, SPEC.columns))[None, :]
        y = tl.where(own.valid, load_columns(ptrs, sides, own, chunk, 0, SPEC, ALIGNED), float("nan"))
        tl.store(ptrs[1] + first * sides.width + columns * GROUPS + places, y, (columns < sides.width) & (places >= 0))


@triton.jit
def differences_kernel(
    ptrs: tl.tuple,
    fields: tl.tuple,
    sizes: tl.tuple,
    p: tl.tensor,
    TILE: tl.constexpr,
    SLOTS: tl.constexpr,
    WIDTH: tl.constexpr,
    SPEC: tl.constexpr,
    EXTENTS: tl.constexpr,
    INDEX: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """Ranks by the sum of the powers of the differences. Given a WIDTH, the queries stay in registers.

    `ptrs` are the queries, the packed rows, the kept groups and any EXTENTS.
    """
    sides, blocks, real_p = Sides(*fields), Blocks(*sizes), tl.full((), p, SPEC.real)
    work = _work(ptrs, sides, blocks, TILE, EXTENTS)
    numbers = (work.top + tl.arange(0, TILE.queries))[:, None]
    queries = chosen(sides, work.batch, numbers, numbers < sides.rows[0], 0)
    blank = zeros(TILE.queries, TILE.groups, SPEC.real)
    held = ()
    for column in tl.static_range(WIDTH):
        held += (load_columns(ptrs, sides, queries, column, 0, SPEC, ALIGNED) + blank,)
    keys, groups = best.empty(blocks.kept, TILE.queries, SLOTS, best.key_type(SPEC.real))
    first = work.first
    tile = (
        ptrs[1] + (own_batch(sides, work.batch, 1) * blocks.padded + first * blocks.group * TILE.groups) * sides.width
    )
    places = tl.arange(0, TILE.groups)[None, :]
    for block in loop(work.blocks):
        least = best.as_bits(blank + float("nan"))
        for _ in loop(blocks.group.to(tl.int32)):
            peak, total = blank, blank
            if WIDTH > 0:
                for column in tl.static_range(WIDTH):
                    size = tl.abs(held[column] - tl.load(tile + column * TILE.groups + places))
                    peak, total = terms.accumulate(peak, total, size, real_p, SPEC.method)
                tile += WIDTH * TILE.groups
            else:
                for step in loop(sides.width):
                    size = tl.abs(load_columns(ptrs, sides, queries, step, 0, SPEC, ALIGNED) - tl.load(tile + places))
                    peak, total = terms.accumulate(peak, total, size, real_p, SPEC.method)
                    tile += TILE.groups
            least = tl.minimum(least, best.as_bits(peak if SPEC.method == "max" else total))
        if SPEC.method == "square":  # two sums may share a root, and then tie in the ranking
            least = best.as_bits(terms.root(1.0, least.to(SPEC.real, bitcast=True), real_p, SPEC.method))
        keys, groups = _keep(keys, groups, best.key_of(least), first + block, work, EXTENTS)
    _write(ptrs[2], groups, blocks.kept, sides, blocks, work)


@triton.jit
def _without_beaten(keys: tl.tensor, groups: tl.tensor, upper: tl.tensor, k: tl.tensor) -> tl.tuple:
    """Drops each spare group that k others beat even at their `upper` bounds. Also gives a bound for all not kept.

    The ranking checks that bound, so this decides only how much it reads. A key of 0 may be a row that was not split.
    """
    bound = tl.max(keys, 1, keep_dims=True)
    for _ in tl.static_range(SPARE):
        worst = tl.max(keys, 1, keep_dims=True)
        ahead = (keys > 0) & (upper < worst.to(tl.float32, bitcast=True))
        beaten = tl.sum(ahead.to(tl.int32), 1, keep_dims=True) >= k
        bound, keys = tl.where(beaten, worst, bound), tl.where(beaten & (keys == worst), -1, keys)
    return tl.where(keys < 0, -1, groups), bound.to(tl.float32, bitcast=True)


@triton.jit
def products_kernel(
    ptrs: tl.tuple,
    fields: tl.tuple,
    sizes: tl.tuple,
    padded_queries: tl.tensor,
    error: tl.tensor,
    TILE: tl.constexpr,
    SLOTS: tl.constexpr,
    ONE_CHUNK: tl.constexpr,
    EXTENTS: tl.constexpr,
    INDEX: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """Ranks on tensor cores, by a lower bound on the squared distance. That is `error` of |x|^2 + |y|^2 too low.

    `ptrs` are each side's halves, scales and squares, the kept groups, a bound for all the others, and any EXTENTS.
    """
    sides, blocks, trusted = Sides(*fields), Blocks(*sizes), 1 - tl.full((), error, tl.float32)
    work = _work(ptrs, sides, blocks, TILE, EXTENTS)
    x, y, chunks = own_batch(sides, work.batch, 0), own_batch(sides, work.batch, 1), tl.cdiv(sides.width, TILE.columns)
    factors = -2 * load_run(ptrs[1], x * padded_queries + work.top, TILE.queries)[:, None]
    own_squares = load_run(ptrs[2], x * padded_queries + work.top, TILE.queries)[:, None]
    in_range = tl.abs(own_squares) < halves.INF
    own_squares = tl.where(in_range, own_squares * trusted, 0.0)
    if ONE_CHUNK:
        held = load_halves(ptrs[0], x * padded_queries + work.top, TILE.queries, TILE.columns)
    keys, groups = best.empty(blocks.kept, TILE.queries, SLOTS, tl.int32)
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
            scales = load_run(ptrs[4], y * blocks.padded + left, TILE.groups)[None, :]
            squares = load_run(ptrs[5], y * blocks.padded + left, TILE.groups)[None, :] * trusted
            least = tl.minimum(least, dots * scales * factors + squares)
        bounds = tl.maximum(least + own_squares, 0.0).to(tl.int32, bitcast=True)
        keys, groups = _keep(keys, groups, bounds, first + block, work, EXTENTS)
    # A key is up to twice the error too low, and |y|^2 is at most twice |x|^2 + |x - y|^2.
    lower = keys.to(tl.float32, bitcast=True)
    upper = lower + 8 * (1 - trusted) * (own_squares + lower)
    groups, bound = _without_beaten(keys, groups, upper, blocks.kept - SPARE)
    _write(ptrs[6], groups, blocks.kept, sides, blocks, work)
    _write(ptrs[7], tl.where(in_range, bound, 0.0), 1, sides, blocks, work)
