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

from tritongrad._core.tiles import only_if
from tritongrad._ops.scans.kernels import ordered
from tritongrad._ops.scans.kernels.runs import from_group
from tritongrad._ops.scans.kernels.states import across_groups, choose

POSTED = tl.constexpr(1 << 32)


@triton.jit
def take_ticket(board: tl.tensor) -> tl.tensor:
    return tl.atomic_add(board, 1, sem="relaxed")


@triton.constexpr_function
def _unsigned(dtype: tl.dtype) -> tl.dtype:
    return tl.dtype(f"uint{dtype.primitive_bitwidth}")


@triton.jit
def _as_notes(state: tl.tuple) -> tl.tuple:
    notes = ()
    for word in tl.static_range(len(state)):
        bits = state[word].to(_unsigned(state[word].dtype), bitcast=True).to(tl.uint64)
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
        state += (bits.to(_unsigned(like[word].dtype)).to(like[word].dtype, bitcast=True),)
    return state


@triton.jit
def next_board(board: tl.tensor, state: tl.tuple) -> tl.tensor:
    """Where a second scan may post, behind the notes of one whose states are like `state`."""
    return board + len(_as_notes(state)) * tl.num_programs(0)


@triton.jit
def _post(places: tl.tensor, state: tl.tuple, mask: tl.tensor) -> None:
    notes = _as_notes(state)
    for row in tl.static_range(len(notes)):
        tl.atomic_xchg(places + row * tl.num_programs(0), notes[row], mask, sem="relaxed")


@triton.jit
def _any_missing(notes: tl.tuple) -> tl.tensor:
    marks = notes[0]
    for row in tl.static_range(1, len(notes)):
        marks &= notes[row]
    return tl.min((marks >> 32).to(tl.int32)) == 0


@triton.jit
def _read_missing(places: tl.tensor, notes: tl.tuple) -> tl.tuple:
    read = ()
    for row in tl.static_range(len(notes)):
        read += (tl.load(places + row * tl.num_programs(0), notes[row] == 0, notes[row], volatile=True),)
    return read


@triton.jit
def around(
    board: tl.tensor, ticket: tl.tensor, tile: tl.tensor, total: tl.tuple, start: tl.tuple, OP: tl.constexpr
) -> tl.tuple:
    """The state of a line before and after its `tile`, whose own is `total`. `start` is the identity.

    Each group, which is one thread, reads one note. So a window has one tile fewer than a tile has groups.
    """
    GROUPS: tl.constexpr = total[0].shape[1]
    group = tl.arange(0, GROUPS)[None, :, None]
    own = (tile % (GROUPS - 1) + 1).to(tl.int32)
    places = board + 1 + (ticket - own + group)
    _post(places, total, only_if(group == own, own < GROUPS - 1))

    known = choose(group == own, total, start)
    awaited = (group < own) & (tile - own + group >= 0)
    notes = _read_missing(places, [tl.where(awaited, 0, each) for each in _as_notes(known)])
    while _any_missing(notes):
        notes = _read_missing(places, notes)

    window = _as_state(notes, total)
    if OP.order == "any":
        through = across_groups(window, OP)
    else:
        through = ordered.join_groups((window,), window, start, 1, OP)[0][0]
    _post(places, through, only_if(group == own, own == GROUPS - 1))
    lane = own + tl.zeros_like(group)
    return [from_group(each, lane - 1) for each in through], [from_group(each, lane) for each in through]
