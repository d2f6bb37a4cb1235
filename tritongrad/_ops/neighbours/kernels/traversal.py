"""The search of the tree: each thread takes one query, and keeps its nearest rows in registers, in order.

A query starts at the leaf where it would lie on the curve, and works outwards: always at the lowest level that has a
child left, and there the nearest child first. Its whole stack is one word, with a bit for each child on its path.

The threads of a warp need different steps at different times. So a round has a few turns for each: inserting rows,
opening nodes, and sifting one leaf. A thread that needs more waits for the next round, and holds up no other.

Some queries are about as far from every row, such as the centre of a sphere, and one thread would take longer over
them than the GPU over all the rest. Those that outlast a number of rounds are listed, and a second launch starts them
again. If they are few, it gives each a whole warp, whose threads share out the leaves. The result is exact either way.
"""

# Triton grows tuples in unrolled loops, which mypy cannot type.
# mypy: disable-error-code="assignment, var-annotated"

from typing import NamedTuple

import triton
import triton.language as tl

from tritongrad._core.tiles import convert, loop
from tritongrad._ops.distances.kernels.rows import Sides, chosen, load_columns, own_batch
from tritongrad._ops.distances.kernels.terms import INF
from tritongrad._ops.neighbours.kernels import best, bounds
from tritongrad._ops.neighbours.kernels.best import LAST
from tritongrad._ops.neighbours.kernels.bounds import Limits, comes_before
from tritongrad._ops.neighbours.kernels.clouds import range_of
from tritongrad._ops.neighbours.kernels.tree import FAN, child_of, children_of, load_run


class Turns(NamedTuple):
    rounds: tl.tensor
    """After so many, a query is slow."""
    inserts: tl.tensor
    opens: tl.tensor
    """How many of each a round has."""


class Tree(NamedTuple):
    leaves: tl.tensor
    nodes: tl.tensor
    count: tl.tensor
    """Of the leaves."""


class Queries(NamedTuple):
    """One for each thread. What loops carry has one dim: as a column, it would take FAN registers for each value."""

    point: tl.tuple
    low: tl.tensor
    high: tl.tensor
    """The places on the curve where the rows of its cloud begin and end."""
    excluded: tl.tensor
    """An index that it may not choose, or -1."""
    share: tl.tensor
    """The bits of the stack for the children that this thread takes."""


class Walk(NamedTuple):
    leaf: tl.tensor
    """Any leaf below the node that was entered last. Its digits are the path from the root."""
    stack: tl.tensor
    """FAN bits for each level from the leaves up, for the children that are still to be tested."""
    arrived: tl.tensor
    """Whether the `leaf` itself was entered, and is still to be sifted."""


class Nearest(NamedTuple):
    """Rising. Spare slots come first, so that the last is always the one to beat. An empty one has the number LAST."""

    keys: tl.tuple
    numbers: tl.tuple


@triton.jit
def _any(flags: tl.tensor) -> tl.tensor:
    return tl.max(flags.to(tl.int32)) > 0


@triton.jit
def _lowest_bit(bits: tl.tensor) -> tl.tensor:
    """Its place, from the exponent of a float. 0 gives a negative one."""
    return ((bits & (0 - bits)).to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127


@triton.jit
def _bits_between(low: tl.tensor, high: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Of COUNT bits, those from `low` up to `high`, which is no less."""
    return (1 << tl.minimum(tl.maximum(high, 0), COUNT)) - (1 << tl.minimum(tl.maximum(low, 0), COUNT))


@triton.jit
def _as_bits(flags: tl.tensor) -> tl.tensor:
    """Each row of FAN `flags` as one number."""
    return tl.sum(tl.where(flags, 1 << tl.arange(0, FAN)[None, :], 0), 1)


@triton.jit
def _in_cloud(queries: Queries, eldest: tl.tensor, level: tl.tensor, LEAF: tl.constexpr) -> tl.tensor:
    """Bits for those of the FAN siblings from the `eldest` that have rows of the query's cloud."""
    first, last = queries.low // LEAF, (queries.high - 1) // LEAF
    return _bits_between((first >> 2 * level) - eldest, (last >> 2 * level) + 1 - eldest, FAN)


@triton.jit
def _own_leaf(keys: tl.tuple, place: tl.tensor, mask: tl.tensor, queries: Queries, LEAF: tl.constexpr) -> tl.tensor:
    """The last leaf of the cloud that starts before the query, by the key at its `place`. The `mask` hides the clouds.

    `keys` are the order, the first words in that order, and any second words as they were.
    """
    leaf, own = queries.low // LEAF, tl.load(keys[1] + place) & mask
    own_second = tl.load(keys[2] + tl.load(keys[0] + place)) if len(keys) > 2 else 0
    reach = tl.max((queries.high - 1) // LEAF - leaf)
    while reach > 0:
        half = (reach + 1) >> 1
        start = (leaf + half) * LEAF
        inside = start < queries.high
        first = tl.load(keys[1] + start, inside, other=0) & mask
        before, tied = first < own, inside & (first == own)
        if len(keys) > 2:
            before |= tied & (tl.load(keys[2] + tl.load(keys[0] + start, tied, other=0), tied, other=0) < own_second)
        leaf, reach = tl.where(inside & before, leaf + half, leaf), reach - half
    return leaf


@triton.jit
def _start(queries: Queries, leaf: tl.tensor, depth: tl.tensor, LEAF: tl.constexpr) -> Walk:
    """At a `leaf`, with every sibling on the way down to it still to be tested."""
    stack = tl.zeros_like(queries.share)
    for level in loop(depth):
        own = leaf >> 2 * level
        siblings = _in_cloud(queries, own & -FAN, level, LEAF) & ~(1 << (own & (FAN - 1)))
        stack |= siblings.to(stack.dtype) << tl.cast(level * FAN, stack.dtype)
    return Walk(leaf, stack & queries.share, queries.low < queries.high)


@triton.jit
def _open(
    tree: Tree,
    queries: Queries,
    walk: Walk,
    nearest: Nearest,
    limits: Limits,
    tight: tl.tensor,
    p: tl.tensor,
    TILE: tl.constexpr,
    SPEC: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> Walk:
    """Tests the children that are left at the lowest level, drops those that are out of reach, and enters one.

    Unless the limits of the whole warp are `tight`, that one must also pass a slower and sharper test.
    """
    STACK: tl.constexpr = walk.stack.dtype
    WIDTH: tl.constexpr = len(queries.point)
    active = ~walk.arrived & (walk.stack != 0)
    level = tl.maximum(_lowest_bit(walk.stack), 0) >> 2
    shift, eldest = (level * FAN).to(STACK), (walk.leaf >> 2 * level) & -FAN
    left = tl.where(active, (walk.stack >> shift).to(tl.int32) & (2**FAN - 1), 0)
    parent = tl.where(active, (tree.count >> 2 * level + 2) + (eldest >> 2), 0)
    boxes = children_of(tree.nodes, parent, WIDTH, SPEC.real, ALIGNED)
    sizes, children = bounds.box_measures(queries.point, boxes, p, SPEC), tl.arange(0, FAN)[None, :]
    wanted = sizes < tl.where(boxes.first < limits.number[:, None], limits.as_near[:, None], limits.nearer[:, None])
    wanted &= (left & _in_cloud(queries, eldest, level, TILE.leaf))[:, None] & (1 << children) != 0
    # The child takes the place of the last bits, so that one minimum finds it.
    ranked = tl.where(wanted, (sizes >> 2 << 2) | children.to(sizes.dtype), tl.zeros_like(sizes) - 1)
    child, kept = tl.min(ranked, 1).to(tl.int32) & (FAN - 1), _as_bits(wanted)
    enters = kept != 0
    if not tight:
        box = child_of(tree.nodes, parent, child, WIDTH, SPEC.real)
        key = bounds.box_key(queries.point, box, p, SPEC)
        enters &= comes_before(key, box.first, nearest.keys[-1], nearest.numbers[-1])
    below = tl.where(enters, queries.share & (tl.full((), 2**FAN - 1, STACK) << shift >> FAN), 0)
    stack = (walk.stack ^ ((left ^ (kept & ~(1 << child))).to(STACK) << shift)) | below
    leaf = tl.where(enters, (eldest + child) << 2 * level, walk.leaf)
    return Walk(leaf, stack, walk.arrived | (enters & (level == 0)))


@triton.jit
def _sift(
    tree: Tree,
    queries: Queries,
    leaf: tl.tensor,
    least: tl.tensor,
    limits: Limits,
    p: tl.tensor,
    TILE: tl.constexpr,
    SPEC: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tensor:
    """Bits for the rows of a `leaf` that may be within the `limits`, and have at least the `least` measure."""
    WIDTH: tl.constexpr = len(queries.point)
    LEAF: tl.constexpr = TILE.leaf
    starts, found = leaf.to(tl.int64) * ((WIDTH + 1) * LEAF), tl.zeros_like(leaf)
    smallest = limits.nearer
    for run in tl.static_range(0, LEAF, FAN):
        differences = ()
        for axis in tl.static_range(WIDTH):
            column = load_run(tree.leaves, starts + (axis * LEAF + run), ALIGNED)
            differences += (queries.point[axis][:, None] - column.to(SPEC.real, bitcast=True),)
        sizes = bounds.measure(differences, p, SPEC)
        found += _as_bits((sizes >= least[:, None]) & (sizes < limits.as_near[:, None])) << run
        smallest = tl.minimum(smallest, tl.min(sizes, 1))
    # Seen from far away, whole leaves tie, and only their indices count. Reading those every time would cost registers.
    tied = (found != 0) & limits.tight & (smallest >= limits.nearer)
    if _any(tied):
        lower = tl.zeros_like(found)
        for run in tl.static_range(0, LEAF, FAN):
            numbers = load_run(tree.leaves, starts + (WIDTH * LEAF + run), ALIGNED).to(tl.int32)
            lower += _as_bits(numbers < limits.number[:, None]) << run
        found = tl.where(tied, found & lower, found)
    return found & _bits_between(queries.low - leaf * LEAF, queries.high - leaf * LEAF, LEAF)


@triton.jit
def _candidate(
    tree: Tree, queries: Queries, leaf: tl.tensor, row: tl.tensor, p: tl.tensor, TILE: tl.constexpr, SPEC: tl.constexpr
) -> tl.tuple:
    """The key and the index of one `row` of a `leaf`."""
    WIDTH: tl.constexpr = len(queries.point)
    record, differences = tree.leaves + (leaf.to(tl.int64) * ((WIDTH + 1) * TILE.leaf) + row), ()
    for axis in tl.static_range(WIDTH):
        differences += (queries.point[axis] - tl.load(record + axis * TILE.leaf).to(SPEC.real, bitcast=True),)
    number = tl.load(record + WIDTH * TILE.leaf).to(tl.int32)
    return bounds.distance_key(differences, p, SPEC), number


@triton.jit
def _empty(spare: tl.tensor, radius: tl.tensor, SLOTS: tl.constexpr) -> Nearest:
    keys, numbers = (), ()
    for slot in tl.static_range(SLOTS):
        keys += (tl.where(slot < spare, -1, radius),)
        numbers += (tl.full(radius.shape, LAST, tl.int32),)
    return Nearest(keys, numbers)


@triton.jit
def _insert(nearest: Nearest, key: tl.tensor, number: tl.tensor) -> Nearest:
    """From the last slot to the first, so that each can be written in place."""
    keys, numbers, before = (), (), comes_before(key, number, nearest.keys[-1], nearest.numbers[-1])
    for slot in tl.static_range(len(nearest.keys) - 1, -1, -1):
        new_key, new_number, replaced = key, number, before
        if slot > 0:
            before = comes_before(key, number, nearest.keys[slot - 1], nearest.numbers[slot - 1])
            new_key = tl.where(before, nearest.keys[slot - 1], key)
            new_number = tl.where(before, nearest.numbers[slot - 1], number)
        keys = (tl.where(replaced, new_key, nearest.keys[slot]),) + keys
        numbers = (tl.where(replaced, new_number, nearest.numbers[slot]),) + numbers
    return Nearest(keys, numbers)


@triton.jit
def _pop(nearest: Nearest, shared: tl.tensor) -> tl.tuple:
    """The first key and number, and the rest. If the query is `shared`, they are the first of the whole warp."""
    key, number = nearest.keys[0], nearest.numbers[0]
    if shared:
        key = tl.full(key.shape, tl.min(key), key.dtype)
        number = tl.full(key.shape, tl.min(tl.where(nearest.keys[0] == key, number, LAST)), tl.int32)
    # Several threads may have found the same row, and all of them drop it.
    drops, keys, numbers = (nearest.keys[0] == key) & (nearest.numbers[0] == number), (), ()
    for slot in tl.static_range(1, len(nearest.keys)):
        keys += (tl.where(drops, nearest.keys[slot], nearest.keys[slot - 1]),)
        numbers += (tl.where(drops, nearest.numbers[slot], nearest.numbers[slot - 1]),)
    return key, number, Nearest(keys + nearest.keys[-1:], numbers + nearest.numbers[-1:])


@triton.jit
def _search(
    tree: Tree,
    queries: Queries,
    walk: Walk,
    nearest: Nearest,
    after: tl.tuple,
    turns: Turns,
    p: tl.tensor,
    TILE: tl.constexpr,
    SPEC: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tuple:
    """The nearest rows that come `after` a key and a number, and which queries were too slow to find them."""
    least = bounds.limits_for(tl.maximum(after[0] - 1, 0), after[1], SPEC).nearer
    least = least if TILE.resumes else tl.zeros_like(least)
    sifted, found, busy = tl.zeros_like(walk.leaf), tl.zeros_like(walk.leaf), walk.arrived
    rounds = turns.rounds
    while _any(busy) & (rounds > 0):
        turn = 0
        while (turn < turns.inserts) & (tl.max(found) > 0):
            key, number = _candidate(tree, queries, sifted, tl.maximum(_lowest_bit(found), 0), p, TILE, SPEC)
            counts = (found != 0) & (number != queries.excluded)
            if TILE.resumes:
                counts &= comes_before(after[0], after[1], key, number)
            nearest = _insert(nearest, tl.where(counts, key, best.no_key(key.dtype)), tl.where(counts, number, LAST))
            found, turn = found & (found - 1), turn + 1

        limits, turn = bounds.limits_for(nearest.keys[-1], nearest.numbers[-1], SPEC), 0
        tight = ~_any(~limits.tight & (walk.stack != 0))
        while (turn < turns.opens) & _any(~walk.arrived & (walk.stack != 0)):
            walk, turn = _open(tree, queries, walk, nearest, limits, tight, p, TILE, SPEC, ALIGNED), turn + 1

        ready = walk.arrived & (found == 0)
        if _any(ready):
            sifted = tl.where(ready, walk.leaf, sifted)
            rows = _sift(tree, queries, tl.where(ready, sifted, 0), least, limits, p, TILE, SPEC, ALIGNED)
            found, walk = tl.where(ready, rows, found), Walk(walk.leaf, walk.stack, walk.arrived & ~ready)
        busy, rounds = walk.arrived | (walk.stack != 0) | (found != 0), rounds - 1
    return nearest, busy


@triton.jit
def _share_of(lanes: tl.tensor, shared: tl.tensor, STACK: tl.constexpr) -> tl.tensor:
    """The threads of a warp that shares a query take the nodes above the leaves in turn."""
    own = (0x10 << (lanes & 3)) | (0x100 << (lanes >> 2 & 3)) | (0x3000 << 2 * (lanes >> 4 & 1))
    return tl.where(shared, ~0xFFF0 | own, -1).to(STACK)


@triton.jit
def _list(count: tl.tensor, listed: tl.tensor, numbers: tl.tensor, slow: tl.tensor) -> None:
    """Appends those of the `numbers` that are `slow`. No result depends on the order of the list."""
    if _any(slow):
        first = tl.atomic_add(count, tl.sum(slow.to(tl.int32)), sem="relaxed")
        tl.store(listed + first + tl.cumsum(slow.to(tl.int32), 0) - 1, numbers, slow)


@triton.jit
def traversal_kernel(
    ptrs: tl.tuple,
    fields: tl.tuple,
    sizes: tl.tuple,
    options: tl.tuple,
    counts: tl.tuple,
    TILE: tl.constexpr,
    LANES: tl.constexpr,
    WIDTH: tl.constexpr,
    SPEC: tl.constexpr,
    WRITES: tl.constexpr,
    EXTENTS: tl.constexpr,
    INDEX: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """`counts` are the `Turns`. With no rounds, it takes the slow queries of the launch before, and finishes them.

    `ptrs` are the queries; the leaves and the nodes; the count and the list of the slow queries; the order of all rows,
    those of y before those of x, and up to two words of their keys; the results, which WRITES places; and any EXTENTS.
    """
    sides = Sides(*fields)
    before_x, depth, mask = sizes
    k, p, radius, exclude_self = options
    rounds, inserts, opens = [tl.cast(each, tl.int32) for each in counts]
    again, lanes, each = rounds == 0, tl.arange(0, LANES), tl.cast(sides.rows[0], tl.int32)
    count = tl.where(again, tl.load(ptrs[3]), tl.cast(sides.batches[0], tl.int32) * each)
    shared = again & (count <= tl.num_programs(0))
    step = tl.where(shared, 0, 1)
    first = tl.where(shared, 1, LANES) * tl.program_id(0)
    if first < count:
        due, numbers = first + step * lanes < count, tl.minimum(first + step * lanes, count - 1)
        if again:
            numbers = tl.load(ptrs[4] + numbers)
        batch, place = (numbers // each).to(INDEX), numbers % each
        start = before_x + own_batch(sides, batch, 0) * each
        row = (tl.load(ptrs[5] + start + place) - start).to(tl.int32)
        own, point = chosen(sides, batch[:, None], row[:, None], due[:, None], 0), ()
        for axis in tl.static_range(WIDTH):
            point += (tl.reshape(load_columns(ptrs, sides, own, axis, 0, SPEC, ALIGNED), (LANES,)),)
        low, high = range_of(ptrs, sides, batch, row, EXTENTS)
        cloud = (own_batch(sides, batch, 1) * sides.rows[1]).to(tl.int32)
        share = _share_of(lanes, shared, tl.uint64 if TILE.deep else tl.uint32)
        queries = Queries(point, cloud + low, cloud + high, tl.where(exclude_self != 0, row, -1), share)
        tree = Tree(ptrs[1], ptrs[2], tl.cdiv(tl.cast(before_x, tl.int32), TILE.leaf))
        leaf = _own_leaf(ptrs[5 : WRITES[0]], start + place, mask, queries, TILE.leaf)
        walk = _start(queries, leaf, tl.cast(depth, tl.int32), TILE.leaf)

        reach = tl.full((LANES,), radius, SPEC.real)
        limit = best.key_of(best.as_bits(reach * reach if SPEC.method == "squared" else tl.abs(reach)))
        limit = tl.where(reach < 0, best.no_key(limit.dtype), limit)
        key, number, slow = tl.full((LANES,), -1, limit.dtype), tl.zeros_like(row), tl.zeros_like(due)
        results, writes = (batch * each + row) * k, due & (lanes * (1 - step) == 0)
        # More neighbours than fit in registers take several searches, each for those that follow the last one's.
        for search in loop(tl.cdiv(tl.cast(k, tl.int32), TILE.slots) if TILE.resumes else 1):
            done = search * TILE.slots
            spare = tl.maximum(done + TILE.slots - tl.cast(k, tl.int32), 0)
            active = walk.arrived & due & ~slow & (number != LAST)
            nearest, unfinished = _search(
                tree,
                queries,
                Walk(walk.leaf, tl.where(active, walk.stack, 0), active),
                _empty(spare, limit, TILE.slots),
                (key, number),
                Turns(tl.where(again, LAST, rounds), inserts, opens),
                p,
                TILE,
                SPEC,
                ALIGNED,
            )
            slow |= unfinished
            for slot in loop(TILE.slots):
                key, number, nearest = _pop(nearest, shared)
                places, kept = results + (done + slot - spare), writes & (key >= 0)
                tl.store(ptrs[WRITES[0]] + places, tl.where(number == LAST, -1, number), kept)
                distances = tl.where(number == LAST, INF, key.to(SPEC.real, bitcast=True))
                for at in tl.static_range(1, len(WRITES)):
                    tl.store(ptrs[WRITES[at]] + places, convert(distances, ptrs[WRITES[at]].dtype.element_ty), kept)
        _list(ptrs[3], ptrs[4], numbers, slow)
