"""The scan kernel. An op supplies three elementwise functions, and this does all the memory work.

Each line computes

    state[i] = combine(state[i - 1], enter(values[i], position))
    results[i] = leave(state[i], values[i], position)

where states, values and results are tuples, and i counts steps in the direction of the scan.

A tile is outers x groups x inners, and each of its entries stands for a run of consecutive steps. A run is a tuple of
tensors, so it lies in one thread whatever layout Triton picks. Only the runs' totals cross threads, and reversing a run
or looking one step along it costs nothing. Triton's scan of a whole tile takes two to three times the instructions.
"""

# Triton grows tuples in unrolled loops, which mypy cannot type.
# mypy: disable-error-code="assignment, misc, var-annotated"

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from tritongrad._launch.tiles import below, divide, load, loop, offsets_along, store
from tritongrad._scans import ordered, tiling


@dataclass(frozen=True)
class Functions:
    """An op's three device functions, as one constant."""

    enter: Any
    combine: Any
    leave: Any

    @property
    def cache_key(self) -> str:
        """Triton keys its disk cache by this, so that a changed function is compiled again."""
        return self.enter.cache_key + self.combine.cache_key + self.leave.cache_key


@dataclass(frozen=True)
class Access:
    """How the kernel reads or writes one tensor. A write to pointer -1 is left out."""

    pointer: int
    strides: int
    """Which set of strides it has."""
    axis: int
    """Its fastest: outer, step or inner."""
    vector: int
    ahead: int
    """How many steps a read looks ahead, in the direction of the scan."""
    past_ends: int
    """What a read finds there."""


class Place(NamedTuple):
    """Where a program's lines lie."""

    ptrs: tl.tuple
    starts: tl.tuple
    """For each set of strides, the offset of each line."""
    step_strides: tl.tuple
    lines: tl.tensor
    """Which lines exist."""
    length: tl.tensor


STEP = tl.constexpr(tiling.STEP)
WHOLE = tl.constexpr(0)
"""Each program scans its lines from end to end."""
TOTALS = tl.constexpr(1)
"""Each program writes only the last state of its chunk."""
RESUME = tl.constexpr(2)
"""Each program scans its chunk, starting from the scanned totals of the chunks before it."""


@triton.jit
def _apart(x: tl.tensor) -> tl.tuple:
    """A tuple of the slices along the last dim."""
    if x.shape[3] == 2:
        slices = tl.split(x)
    else:
        evens, odds = tl.split(tl.reshape(x, (x.shape[0], x.shape[1], x.shape[2], x.shape[3] // 2, 2)))
        evens, odds = _apart(evens), _apart(odds)
        slices = ()
        for at in tl.static_range(len(evens)):
            slices += (evens[at], odds[at])
    return slices


@triton.jit
def _together(slices: tl.tuple) -> tl.tensor:
    """The inverse of `_apart`."""
    if len(slices) == 2:
        x = tl.join(slices[0], slices[1])
    else:
        pairs = tl.join(_together(slices[0::2]), _together(slices[1::2]))
        x = tl.reshape(pairs, (pairs.shape[0], pairs.shape[1], pairs.shape[2], len(slices)))
    return x


@triton.jit
def _in_order(run: tl.tuple, REVERSE: tl.constexpr) -> tl.tuple:
    """From the order of memory to the order of the scan, and back."""
    turned = ()
    for at in tl.static_range(len(run)):
        turned += (run[len(run) - 1 - at if REVERSE else at],)
    return turned


@triton.jit
def _locate(place: Place, at: tl.tensor, WIDTH: tl.constexpr, ACCESS: tl.constexpr) -> tl.tuple:
    """Offsets and a mask for each group's position `at`. For a WIDTH above 1, a last dim adds the next positions."""
    stride = place.step_strides[ACCESS.strides]
    offsets = place.starts[ACCESS.strides] + at * stride
    if WIDTH == 1:
        mask = place.lines & (at >= 0) & (at < place.length)
    else:
        further = tl.arange(0, WIDTH).to(at.dtype)[None, None, None, :]
        offsets = offsets[:, :, :, None] + further * stride
        each = at[:, :, :, None] + further
        inside = tl.max_constancy((each >= 0) & (each < place.length), [1, 1, 1, tl.constexpr(ACCESS.vector)])
        mask = place.lines[:, :, :, None] & inside
    return offsets, mask


@triton.jit
def _load(place: Place, at: tl.tensor, WIDTH: tl.constexpr, READ: tl.constexpr, ALIGNED: tl.constexpr) -> tl.tensor:
    offsets, mask = _locate(place, at, WIDTH, READ)
    VECTOR: tl.constexpr = WIDTH if READ.axis == STEP else READ.vector
    AXIS: tl.constexpr = READ.axis if WIDTH == 1 else 3
    return load(place.ptrs[READ.pointer], offsets, mask, READ.past_ends, AXIS, VECTOR, ALIGNED)


@triton.jit
def _read(
    place: Place, low: tl.tensor, RUN: tl.constexpr, READ: tl.constexpr, REVERSE: tl.constexpr, ALIGNED: tl.constexpr
) -> tl.tuple:
    """The run whose lowest position is `low`, in the order of the scan."""
    WIDTH: tl.constexpr = READ.vector if READ.axis == STEP else 1
    run = ()
    for at in tl.static_range(0, RUN, WIDTH):
        loaded = _load(place, low + at, WIDTH, READ, ALIGNED)
        run += (loaded,) if WIDTH == 1 else _apart(loaded)
    SHIFT: tl.constexpr = -READ.ahead if REVERSE else READ.ahead
    if SHIFT != 0:
        edge = (_load(place, low + (RUN if SHIFT > 0 else -1), 1, READ, ALIGNED),)
        run = run[1:] + edge if SHIFT > 0 else edge + run[: RUN - 1]
    return _in_order(run, REVERSE)


@triton.jit
def _read_all(
    place: Place,
    step: tl.tensor,
    RUN: tl.constexpr,
    READS: tl.constexpr,
    REVERSE: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tuple:
    """Each input's run from `step` on."""
    runs = ()
    for read in tl.static_range(len(READS)):
        runs += (_read(place, place.length - RUN - step if REVERSE else step, RUN, READS[read], REVERSE, ALIGNED),)
    return runs


@triton.jit
def _write(place: Place, low: tl.tensor, run: tl.tuple, WRITE: tl.constexpr, ALIGNED: tl.constexpr) -> None:
    """`run` is in the order of memory."""
    if WRITE.axis == STEP and len(run) > 1:
        # One store for the tile, so that Triton deals it out again and every warp writes whole sectors.
        offsets, mask = _locate(place, low, len(run), WRITE)
        store(place.ptrs[WRITE.pointer], offsets, _together(run), mask, 3, WRITE.vector, ALIGNED)
    else:
        for at in tl.static_range(len(run)):
            offsets, mask = _locate(place, low + at, 1, WRITE)
            store(place.ptrs[WRITE.pointer], offsets, run[at], mask, WRITE.axis, WRITE.vector, ALIGNED)


@triton.jit
def _from_group(x: tl.tensor, group: tl.tensor) -> tl.tensor:
    """x[:, group, :] for every group, where -1 is the last."""
    # For a gather of more than one dim Triton would move the whole axis into one warp, and every run with it.
    outer, inner = tl.arange(0, x.shape[0])[:, None, None], tl.arange(0, x.shape[2])[None, None, :]
    index = tl.broadcast_to((outer * x.shape[1] + (group & (x.shape[1] - 1))) * x.shape[2] + inner, x.shape)
    return tl.reshape(tl.gather(tl.reshape(x, (x.numel,)), tl.reshape(index, (x.numel,)), 0), x.shape)


@triton.jit
def _as_tuple(words: tl.tuple, WORDS: tl.constexpr) -> tl.tuple:
    """Triton's scan wants a lone word bare."""
    return (words,) if WORDS == 1 else words


@triton.jit
def scan_kernel(
    ptrs: tl.tuple,
    outer: tl.tuple,
    inner: tl.tuple,
    length: tl.tensor,
    step_strides: tl.tuple,
    inner_tiles: tl.tuple,
    chunks: tl.tuple,
    chunk_tiles: tl.tensor,
    OP: tl.constexpr,
    START: tl.constexpr,
    STATE: tl.constexpr,
    READS: tl.constexpr,
    WRITES: tl.constexpr,
    OUTERS: tl.constexpr,
    GROUPS: tl.constexpr,
    INNERS: tl.constexpr,
    RUN: tl.constexpr,
    OUTER_VECTOR: tl.constexpr,
    INNER_VECTOR: tl.constexpr,
    REVERSE: tl.constexpr,
    PHASE: tl.constexpr,
    STAGES: tl.constexpr,
    AHEAD: tl.constexpr,
    ORDERED: tl.constexpr,
    INDEX: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """`ptrs` are the inputs, the outputs and, with chunks, a chunks x lines buffer for each word of the state.

    READS and WRITES hold an `Access` each. OUTER_VECTOR and INNER_VECTOR are the widest of those along each axis. START
    is the identity of OP.combine, in the types STATE.

    With AHEAD each turn of the loop loads the next tile. Triton's STAGES do not reach 2-byte loads, and left alone the
    compiler puts each of those just before its use.

    ORDERED is for a plain sum, and joins the runs as `ordered` does. To RESUME, that also needs the chunks' totals as
    they were before their scan, in the last pointer but one.
    """
    WORDS: tl.constexpr = len(STATE)
    program = tl.program_id(0).to(INDEX)
    if PHASE == TOTALS:
        # Going through the chunks backwards leaves the first ones in L2 for the next pass.
        program = tl.num_programs(0) - 1 - program
    rest = divide(program, inner_tiles)
    outer_tile = divide(rest, chunks)
    chunk = rest - outer_tile * chunks[0]
    outers = outer_tile * OUTERS + tl.arange(0, OUTERS)
    inners = (program - rest * inner_tiles[0]) * INNERS + tl.arange(0, INNERS)
    lines = below(outers, outer[0], OUTER_VECTOR)[:, None, None] & below(inners, inner[0], INNER_VECTOR)[None, None, :]
    starts = ()
    for layout in tl.static_range(len(step_strides)):
        down, across = offsets_along(outers, outer, layout), offsets_along(inners, inner, layout)
        starts += (down[:, None, None] + across[None, None, :],)
    place = Place(ptrs, starts, step_strides, lines, length)

    group = tl.arange(0, GROUPS)[None, :, None]
    everywhere = tl.zeros((OUTERS, GROUPS, INNERS), tl.int32)
    slots = (chunk * outer[0] + outers[:, None, None]) * inner[0] + inners[None, None, :] + everywhere
    carry = ()
    for word in tl.static_range(WORDS):
        if PHASE == RESUME:
            earlier = ptrs[len(ptrs) - WORDS + word] + (slots - outer[0] * inner[0])
            carry += (tl.load(earlier, lines & (chunk > everywhere), other=START[word]),)
        else:
            carry += (tl.full(slots.shape, START[word], STATE[word]),)
    bounds = ()
    if ORDERED and PHASE == RESUME:
        total, after = tl.load(ptrs[len(ptrs) - 2] + slots, lines), tl.load(ptrs[len(ptrs) - 1] + slots, lines)
        bounds, carry = (total,) + carry + (after,), (tl.zeros_like(total),)

    first = chunk * chunk_tiles * (GROUPS * RUN)
    if AHEAD:
        upcoming = _read_all(place, first + group * RUN, RUN, READS, REVERSE, ALIGNED)
    for tile in loop(tl.minimum(chunk_tiles, tl.cdiv(length - first, GROUPS * RUN)), num_stages=STAGES):
        step = first + (tile * GROUPS + group) * RUN
        low = length - RUN - step if REVERSE else step
        if AHEAD:
            runs, upcoming = upcoming, _read_all(place, step + GROUPS * RUN, RUN, READS, REVERSE, ALIGNED)
        else:
            runs = _read_all(place, step, RUN, READS, REVERSE, ALIGNED)

        values, positions, states = (), (), ()
        for at in tl.static_range(RUN):
            values += ([run[at] for run in runs],)
            positions += (low + (RUN - 1 - at if REVERSE else at) + everywhere,)
            state = OP.enter(values[at], positions[at], STATE)
            if at > 0:
                state = _as_tuple(OP.combine(*states[at - 1], *state), WORDS)
            states += (state,)

        if ORDERED:
            sums, last = ordered.join_tile([each[0] for each in states], carry[0], bounds)
            carry = (last,)
        elif GROUPS == 1:
            before, carry = carry, _as_tuple(OP.combine(*carry, *state), WORDS)
        else:
            through = _as_tuple(tl.associative_scan(state[0] if WORDS == 1 else state, 1, OP.combine), WORDS)
            through = _as_tuple(OP.combine(*carry, *through), WORDS)
            before = ()
            for word in tl.static_range(WORDS):
                before += (tl.where(group == 0, carry[word], _from_group(through[word], group - 1)),)
            carry = [_from_group(each, everywhere - 1) for each in through]

        if PHASE != TOTALS:
            results = ()
            for at in tl.static_range(RUN):
                state = (sums[at],) if ORDERED else _as_tuple(OP.combine(*before, *states[at]), WORDS)
                results += (OP.leave(state, values[at], positions[at]),)
            for write in tl.static_range(len(WRITES)):
                if WRITES[write].pointer >= 0:
                    written = [result[write] for result in results]
                    _write(place, low, _in_order(written, REVERSE), WRITES[write], ALIGNED)

    if PHASE == TOTALS:
        for word in tl.static_range(WORDS):
            tl.store(ptrs[len(ptrs) - WORDS + word] + slots, carry[word], lines & (group == 0))


@triton.jit
def unchanged(words: tl.tuple, unused: tl.tuple, also_unused: tl.tuple) -> tl.tuple:
    """`enter` and `leave` for the scan over the chunks' totals."""
    return words
