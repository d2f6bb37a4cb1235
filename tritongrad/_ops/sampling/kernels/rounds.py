"""Farthest-point sampling of a cloud that is too large for one program's registers, in rounds of many choices.

The cloud's blocks of rows are dealt to groups. In a round, each group lowers its rows' keys by the choices of the round
before, and lists its few farthest rows. The program that finishes last then samples among the listed rows alone. Keys
only fall, so a choice is right if it is no nearer than the last entry of any list. That holds for the first, and soon
for dozens or hundreds, since the farthest rows lie in many separate gaps.

A block skips each choice that is too far from its box to bring a row nearer. With the rows ordered along a curve, that
is nearly every choice. The result depends neither on that order nor on timing.

It cannot hang. A program takes its round and group from a ticket, so it waits only for tickets that running programs
hold, in whatever order the GPU starts them and however few it runs at once.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from tritongrad._core.tiles import load, loop, store
from tritongrad._ops.neighbours.kernels.best import LAST
from tritongrad._ops.sampling.kernels.points import Cloud, Columns, held_squares, places, read
from tritongrad._ops.sampling.kernels.selection import (
    TAKEN,
    WARP,
    after,
    as_keys,
    farther,
    farthest,
    first_keys,
    is_farther,
    select,
)

TICKETS, FINISHED, ROUND, BEFORE, DONE, RADIUS = map(tl.constexpr, range(6))
"""The words of a cloud's board, which starts as zeros. The last three describe the choices of the round before."""
BOARD = tl.constexpr(16)


@dataclass(frozen=True)
class Tile(Columns):
    """Each count of rows is for one thread."""

    threads: int
    whole: int
    """The rows of a cloud that needs no rounds, or 0 if there is none."""
    block: int
    """The rows of a block, or 0 if no cloud needs rounds."""
    listed: int
    """The rows in the lists of all groups."""


class Scratch(NamedTuple):
    """What one cloud keeps between rounds. The keys are in the order of the blocks."""

    board: tl.tensor
    keys: tl.tensor
    lists: tl.tensor
    """The keys of the listed rows, and then their indices."""
    boxes: tl.tensor
    """For each block, the least and the greatest value of each column."""


@triton.jit
def _store_box(box: tl.tensor, points: tl.tuple, TILE: tl.constexpr) -> None:
    for column in tl.static_range(tl.constexpr(TILE.held)):
        x = points[column]
        tl.store(box + 2 * column, tl.min(tl.where(x == x, x, float("inf"))))
        tl.store(box + 2 * column + 1, tl.max(tl.where(x == x, x, float("-inf"))))


@triton.jit
def _reaches(box: tl.tensor, centres: tl.tuple, radius: tl.tensor) -> tl.tensor:
    """Whether each centre may matter to a row in the box, given that no key is above the squared `radius`.

    Rounding never reverses an order, so no row is nearer than the box. A centre must reach its own box, to be marked
    as taken. If it is not finite, its distance from that box is NaN.
    """
    nearest = ()
    for column in tl.static_range(len(centres)):
        low, high = tl.load(box + 2 * column), tl.load(box + 2 * column + 1)
        nearest += (tl.minimum(tl.maximum(centres[column], low), high),)
    return ~(held_squares(nearest, centres) > radius)


@triton.jit
def _after_round(
    cloud: Cloud,
    keys: tl.tensor,
    rows: tl.tensor,
    points: tl.tuple,
    box: tl.tensor,
    results: tl.tuple,
    choices: tl.tuple,
    TILE: tl.constexpr,
) -> tl.tensor:
    """A block's keys after the `choices` of a round. Each warp tests 32 of them at a time, and needs no other."""
    before, done, radius = choices
    for batch in loop(tl.cdiv(done - before, WARP)):
        at = tl.minimum(before + batch * WARP + tl.arange(0, WARP), done - 1)
        pending = (tl.load(results[0] + at) - results[1]).to(tl.int32)
        if TILE.held > 0:
            pending = tl.where(_reaches(box, read(cloud, pending, TILE), radius), pending, LAST)
        chosen = tl.min(pending)
        while chosen != LAST:
            pending = tl.where(pending == chosen, LAST, pending)
            keys = after(cloud, keys, rows, points, chosen, TILE)
            chosen = tl.min(pending)
    return keys


@triton.jit
def _update_and_list(
    cloud: Cloud,
    scratch: Scratch,
    ordered: tl.tuple,
    results: tl.tuple,
    start: tl.tensor,
    group: tl.tensor,
    groups: tl.tensor,
    entries: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """One group's part of a round."""
    SIZE: tl.constexpr = TILE.block * TILE.threads
    before, done = tl.load(scratch.board + BEFORE).to(tl.int32), tl.load(scratch.board + DONE).to(tl.int32)
    radius = tl.load(scratch.board + RADIUS).to(scratch.keys.dtype.element_ty).to(TILE.real, bitcast=True)
    tile = places(TILE.block, TILE.threads)
    taken = as_keys(TAKEN, tile, TILE.real)
    # Each place of the tile keeps the farthest of the rows that pass through it, and the next as a bound on the rest.
    best_keys, best_rows, next_keys, next_rows = taken, tile, taken, tile
    for turn in loop(tl.cdiv(tl.cdiv(cloud.count, SIZE) - group, groups)):
        block = (group + turn * groups).to(tl.int32)
        at, box = block * SIZE + tile, scratch.boxes + block * 2 * TILE.held
        inside = at < cloud.count
        rows = at
        if len(ordered) > 0:
            rows = tl.where(inside, (load(ordered[0], at, inside, 0, 1, 1, False) - ordered[1]).to(tl.int32), LAST)
        if done == 0:
            points = read(cloud, rows, TILE)
            keys = first_keys(cloud, rows, points, start, TILE)
            _store_box(box, points, TILE)
            if len(ordered) > 0:  # gathering in every round would take longer than the round
                for column in tl.static_range(tl.constexpr(TILE.held)):
                    store(ordered[2].base + column * ordered[2].column_stride, at, points[column], inside, 1, 1, False)
        else:
            points = read(ordered[2] if len(ordered) > 0 else cloud, at, TILE)
            keys = tl.where(inside, load(scratch.keys, at, inside, 0, 1, 1, False), taken)
            keys = _after_round(cloud, keys, rows, points, box, results, (before, done, radius), TILE)
        store(scratch.keys, at, keys, inside, 1, 1, False)
        wins = is_farther(keys, rows, best_keys, best_rows)
        lost_keys, lost_rows = tl.where(wins, best_keys, keys), tl.where(wins, best_rows, rows)
        best_keys, best_rows = tl.where(wins, keys, best_keys), tl.where(wins, rows, best_rows)
        next_keys, next_rows = farther(next_keys, next_rows, lost_keys, lost_rows)

    for entry in loop(entries):
        if entry == entries - 1:  # the last entry must be farther than every row that is not listed
            best_keys, best_rows = farther(best_keys, best_rows, next_keys, next_rows)
        key, row = farthest(best_keys, best_rows)
        tl.store(scratch.lists + entry * groups + group, key)
        tl.store(scratch.lists + TILE.listed * TILE.threads + entry * groups + group, row)
        best_keys = tl.where(best_rows == row, taken, best_keys)


@triton.jit
def _select_listed(
    cloud: Cloud,
    scratch: Scratch,
    results: tl.tuple,
    stop: tl.tensor,
    groups: tl.tensor,
    entries: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    """The end of a round. It leaves its choices on the board, and gives how many are done."""
    at = places(TILE.listed, TILE.threads)
    listed, taken = at < groups * entries, as_keys(TAKEN, at, TILE.real)
    keys = tl.where(listed, load(scratch.lists, at, listed, 0, 1, 1, False), taken)
    rows = load(scratch.lists + TILE.listed * TILE.threads, at, listed, LAST, 1, 1, False).to(tl.int32)
    before, points = tl.load(scratch.board + DONE).to(tl.int32), read(cloud, rows, TILE)
    bound, radius = farthest(tl.where(at >= groups * (entries - 1), keys, taken), rows), tl.max(keys)
    done = select(cloud, keys, rows, points, results, before, stop, bound, TILE)
    tl.debug_barrier()
    tl.store(scratch.board + BEFORE, before)
    tl.store(scratch.board + DONE, done)
    tl.store(scratch.board + RADIUS, radius)
    return done


@triton.jit
def _await_round(board: tl.tensor, number: tl.tensor) -> tl.tensor:
    """Whether that round takes place."""
    current = tl.atomic_add(board + ROUND, 0, sem="acquire")
    while current < number:
        current = tl.atomic_add(board + ROUND, 0, sem="acquire")
    return current != LAST


@triton.jit
def take_part(
    cloud: Cloud,
    scratch: Scratch,
    ordered: tl.tuple,
    results: tl.tuple,
    start: tl.tensor,
    stop: tl.tensor,
    groups: tl.tensor,
    entries: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """Work on a cloud's rounds until `stop` rows are chosen. Each of the `groups` lists so many `entries`.

    `ordered` is empty, or has the indices of the rows in the order of the blocks, what was added to each, and a `Cloud`
    with room for a copy of the rows in that order.
    """
    ticket = tl.atomic_add(scratch.board + TICKETS, 1, sem="relaxed")
    while _await_round(scratch.board, ticket // groups):
        group = (ticket % groups).to(tl.int32)
        _update_and_list(cloud, scratch, ordered, results, start, group, groups, entries, TILE)
        tl.debug_barrier()  # one thread's release must follow the stores of all
        if tl.atomic_add(scratch.board + FINISHED, 1, sem="acq_rel") % groups == groups - 1:
            done = _select_listed(cloud, scratch, results, stop, groups, entries, TILE)
            tl.debug_barrier()
            tl.atomic_xchg(scratch.board + ROUND, tl.where(done < stop, ticket // groups + 1, LAST), sem="release")
        ticket = tl.atomic_add(scratch.board + TICKETS, 1, sem="relaxed")
