"""One pass over a long line: each program scans a tile, and takes the state before it from the other programs.

The tiles of a line come in fixed windows. Each posts its own total on a board, except that the last of a window posts
the state of the whole line so far. A tile waits for all the earlier notes of its window and the last of the window
before, and scans those in a fixed tree. So timing decides only how long it waits, and never what it adds to what.

It cannot hang. A program takes its tile from a ticket as it starts, so it waits only for programs that are running or
done, in whatever order the GPU starts them and however few it runs at once.

The board starts as zeros. It holds the next ticket, and then a row of notes for each 32 bits of the state. Those bits
and the mark that they are there share one 64-bit word, so no fence is needed.
"""

import triton
import triton.language as tl

from tritongrad._core.layout import power_of_two
from tritongrad._core.tiles import FIRST_LEADS, only_if, together
from tritongrad._ops.scans.kernels import ordered
from tritongrad._ops.scans.kernels.runs import from_group, unsigned
from tritongrad._ops.scans.kernels.states import across_groups, choose

POSTED = tl.constexpr(1 << 32)
_power_of_two = triton.constexpr_function(power_of_two)


@triton.jit
def take_ticket(board: tl.tensor) -> tl.tensor:
    return tl.atomic_add(board, 1, sem="relaxed")


@triton.jit
def _as_notes(state: tl.tuple) -> tl.tuple:
    notes = ()
    for word in tl.static_range(len(state)):
        bits = state[word].to(unsigned(state[word].dtype), bitcast=True).to(tl.uint64)
        notes += (bits.to(tl.uint32).to(tl.int64) | POSTED,)
        if state[word].dtype.primitive_bitwidth == 64:
            notes += ((bits >> 32).to(tl.int64) | POSTED,)
    return notes


@triton.jit
def _as_state(notes: tl.tuple, like: tl.tuple) -> tl.tuple:
    """The inverse of `_as_notes`."""
    state = ()
    for word in tl.static_range(len(like)):
        bits, notes = notes[0].to(tl.uint32).to(tl.int64), notes[1:]
        if like[word].dtype.primitive_bitwidth == 64:
            bits, notes = bits | notes[0] << 32, notes[1:]
        state += (bits.to(unsigned(like[word].dtype)).to(like[word].dtype, bitcast=True),)
    return state


@triton.jit
def next_board(board: tl.tensor, state: tl.tuple) -> tl.tensor:
    """Where a second scan may post, behind the notes of one whose states are like `state`."""
    return board + len(_as_notes(state)) * tl.num_programs(0)


@triton.jit
def _stacked(notes: tl.tuple) -> tl.tensor:
    """Rows x groups, or its transpose, so that Triton gives each thread a group. One access compiles fastest."""
    ROWS: tl.constexpr = _power_of_two(len(notes))
    x = tl.reshape(together(notes + notes[: ROWS - len(notes)]), (notes[0].shape[1], ROWS))
    return x if FIRST_LEADS else tl.trans(x)


@triton.jit
def around(
    board: tl.tensor, ticket: tl.tensor, tile: tl.tensor, total: tl.tuple, start: tl.tuple, OP: tl.constexpr
) -> tl.tuple:
    """The state of a line before and after its `tile`, whose own is `total`. `start` is the identity.

    Each group, which is one thread, reads one note. So a window has one tile fewer than a tile has groups.
    """
    GROUPS: tl.constexpr = total[0].shape[1]
    ROWS: tl.constexpr = len(_as_notes(total))
    ACROSS: tl.constexpr = 1 if FIRST_LEADS else 0
    group, rows = tl.arange(0, GROUPS)[None, :, None], tl.expand_dims(tl.arange(0, _power_of_two(ROWS)), 1 - ACROSS)
    own, reader = (tile % (GROUPS - 1) + 1).to(tl.int32), tl.expand_dims(tl.arange(0, GROUPS), ACROSS)
    places, mine = board + 1 + (ticket - own + reader) + rows * tl.num_programs(0), (reader == own) & (rows < ROWS)
    notes = _stacked(_as_notes(choose(group == own, total, start)))
    tl.atomic_xchg(places, notes, only_if(mine, own < GROUPS - 1), sem="relaxed")

    notes = tl.where((reader < own) & (tile - own + reader >= 0) & (rows < ROWS), 0, notes)
    waiting = tl.full((), True, tl.int1)
    while waiting:
        notes = tl.load(places, notes == 0, notes, volatile=True)
        waiting = tl.min(tl.min((notes >> 32).to(tl.int32), ACROSS)) == 0

    window = ()
    for at in tl.static_range(ROWS):
        window += (tl.sum(tl.where(rows == at, notes, 0), ACROSS)[None, :, None],)
    window = _as_state(window, total)
    if OP.order == "any":
        through = across_groups(window, OP)
    else:
        through = ordered.join_groups((window,), window, start, 1, OP)[0][0]
    tl.atomic_xchg(places, _stacked(_as_notes(through)), only_if(mine, own == GROUPS - 1), sem="relaxed")
    lane = own + tl.zeros_like(group)
    return [from_group(each, lane - 1) for each in through], [from_group(each, lane) for each in through]
