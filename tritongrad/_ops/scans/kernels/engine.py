"""The scan kernel. An op supplies three elementwise functions, and this does all the memory work.

Each line computes

    state[i] = combine(state[i - 1], enter(values[i], position))
    results[i] = leave(state[i], values[i], position)

where states, values and results are tuples, and i counts steps in the direction of the scan. See `runs` for the tile,
and `states` for resets.

An op may add `advance(state, values)`, which is one step of a serial loop. Each run is then walked twice, once for its
total and once from the state before it, and no thread holds a state for each step. Where one thread has a whole line
to itself, it walks once, as the plain loop does.

An op that can leave its range also checks its results, and `serial` redoes those that it doubts.
"""

import triton
import triton.language as tl

from tritongrad._core.tiles import below, divide, loop, offsets_along, only_if, widen
from tritongrad._ops.scans.kernels import lookback, ordered, serial
from tritongrad._ops.scans.kernels.runs import Place, from_group, in_order, read_all, write
from tritongrad._ops.scans.kernels.states import across_groups, choose, extended, identity, join, results_of, values_at

WHOLE = tl.constexpr(0)
"""Each program scans its lines from end to end."""
TOTALS = tl.constexpr(1)
"""Each program writes only the last state of its chunk."""
RESUME = tl.constexpr(2)
"""Each program scans its chunk, starting from the scanned totals of the chunks before it."""
LOOK_BACK = tl.constexpr(3)
"""Each program scans one tile of one line, and learns the state before it from the programs of the earlier tiles."""
REDO = tl.constexpr(4)
"""Each program redoes what the programs that shared its lines have doubted, which is nearly always nothing."""


@triton.jit
def _without(numbers: tl.tuple, DIM: tl.constexpr) -> tl.tuple:
    """The others, last first."""
    others = ()
    for dim in tl.static_range(len(numbers)):
        if dim != DIM:
            others = (numbers[dim],) + others
    return others


@triton.jit
def _along(shape: tl.tuple, strides: tl.tuple, DIM: tl.constexpr) -> tl.tuple:
    """The outer and inner axes, the length and the steps' strides, where every dim but DIM is an outer one."""
    sizes = _without(shape, DIM)
    lines = sizes[0]
    for dim in tl.static_range(1, len(sizes)):
        lines *= sizes[dim]
    outer = lines, [(size,) for size in sizes], [_without(each, DIM) for each in strides]
    inner = lines * 0 + 1, ((lines,),), [(lines * 0,) for _ in strides]
    return outer, inner, shape[DIM], [each[DIM] for each in strides]


@triton.jit
def _highest_in_run(states: tl.tuple, steps: tl.tuple, lowest: tl.tuple, OP: tl.constexpr) -> tl.tuple:
    """The running maximum of the first result, before each step of a run and after the last. It skips a -inf."""
    HIGHEST: tl.constexpr = OP.highest
    highest = (lowest,)
    for at in tl.static_range(len(steps)):
        values, reset = steps[at]
        result = tl.where(widen(values[0]) == lowest[0], lowest[0], OP.leave(states[at + 1], values, 0)[0])
        highest += (join(highest[at], (result,) + reset, HIGHEST),)
    return highest


@triton.jit
def scan_kernel(
    ptrs: tl.tuple,
    space: tl.tuple,
    DIM: tl.constexpr,
    OP: tl.constexpr,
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
    FALLBACK_READS: tl.constexpr,
    FALLBACK_WRITES: tl.constexpr,
    INDEX: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """`ptrs` are the inputs, the outputs and, with chunks, a chunks x lines buffer for each word of the state.

    To LOOK_BACK, each chunk is one tile, and the last pointer is the board of `lookback`.

    With a DIM, `space` is just the shape and each set of strides, which saves the host all arithmetic.

    READS and WRITES hold an `Access` each. OUTER_VECTOR and INNER_VECTOR are the widest of those along each axis.

    With AHEAD each turn of the loop loads the next tile. Triton's STAGES do not reach 2-byte loads, and left alone the
    compiler puts each of those just before its use.

    An op with an order joins its runs as `ordered` does. To RESUME, that also needs the chunks' totals as they were
    before their scan, in the pointers before the scanned ones.

    The FALLBACK constants are those of OP.fallback, if any. Where programs share a line, the pointer after the
    outputs then begins with two marks for each line: how far its doubts reach from the end, and from the start.
    """
    WORDS: tl.constexpr = len(OP.start)
    ORDERED: tl.constexpr = OP.order != "any"
    ALONE: tl.constexpr = OP.advance is not None and GROUPS == 1 and PHASE == WHOLE
    CHECKED: tl.constexpr = OP.fallback is not None and not ALONE
    FALLBACK: tl.constexpr = OP.fallback
    HIGHEST: tl.constexpr = OP.highest
    if DIM is None:
        outer, inner, length, step_strides, inner_tiles, chunks, chunk_tiles = space
    else:
        outer, inner, length, step_strides = _along(space[0], space[1:], DIM)
        inner_tiles, chunks, chunk_tiles = (1,), (1,), length
    program = tl.program_id(0).to(INDEX)
    if PHASE == LOOK_BACK:
        board = ptrs[len(ptrs) - 1] + 2 * CHECKED * outer[0]
        program = lookback.take_ticket(board).to(INDEX)
    if PHASE == TOTALS:
        # Going through the chunks backwards leaves the first ones in L2 for the next pass.
        program = tl.num_programs(0) - 1 - program
    rest = divide(program, inner_tiles)
    outer_tile = divide(rest, chunks)
    chunk = rest - outer_tile * chunks[0]
    outers = outer_tile * OUTERS + tl.arange(0, OUTERS)
    inners = (program - rest * inner_tiles[0]) * INNERS + tl.arange(0, INNERS)
    outer_lines = below(outers, outer[0], OUTER_VECTOR)[:, None, None]
    lines = outer_lines & below(inners, inner[0], INNER_VECTOR)[None, None, :]
    starts, outer_starts = (), ()
    for layout in tl.static_range(len(step_strides)):
        outer_starts += (offsets_along(outers, outer, layout)[:, None, None],)
        starts += (outer_starts[layout] + offsets_along(inners, inner, layout)[None, None, :],)
    place = Place(ptrs, starts, step_strides, lines, length, outer_starts, outer_lines)

    group = tl.arange(0, GROUPS)[None, :, None]
    everywhere = tl.zeros((OUTERS, GROUPS, INNERS), tl.int32)
    slots = (chunk * outer[0] + outers[:, None, None]) * inner[0] + inners[None, None, :] + everywhere
    start, earlier, own, after = identity(slots, OP), (), (), ()
    for word in tl.static_range(WORDS):
        if PHASE == RESUME:
            scanned = ptrs[len(ptrs) - WORDS + word] + slots
            earlier += (tl.load(scanned - outer[0] * inner[0], lines & (chunk > everywhere), other=OP.start[word]),)
            if ORDERED:
                own += (tl.load(ptrs[len(ptrs) - 2 * WORDS + word] + slots, lines),)
            after += (tl.load(scanned, lines, other=OP.start[word]),)
    carry, bounds = earlier if PHASE == RESUME and not ORDERED else start, (own, earlier, after)
    if OP.highest is not None:
        lowest = start[:1] + start[OP.words :]
        highest_carry = lowest
    if CHECKED:
        from_end, from_start = tl.zeros_like(slots), tl.zeros_like(slots)
        if PHASE != WHOLE:
            line = outers[:, None, None] * inner[0] + inners[None, None, :]
            marks = ptrs[WRITES[len(WRITES) - 1].pointer + 1] + 2 * line

    first = chunk * chunk_tiles * (GROUPS * RUN)
    if PHASE == RESUME and (OP.highest is not None and OP.exclusive & 1):
        # The first result is that of the chunks before. After a -inf it must repeat the last of theirs to the bit,
        # which is left to the scan that follows.
        previous = read_all(place, tl.maximum(first - RUN, 0) + 0 * group, RUN, READS, REVERSE, ALIGNED)
        level = widen(previous[0][RUN - 1]) == lowest[0]
        highest_carry = (tl.where(level, lowest[0], OP.leave(earlier, earlier, 0)[0]),) + lowest[1:]
    if AHEAD:
        upcoming = read_all(place, first + group * RUN, RUN, READS, REVERSE, ALIGNED)
    tiles = tl.minimum(chunk_tiles, tl.cdiv(length - first, GROUPS * RUN))
    for tile in loop(0 if PHASE == REDO else 1 if PHASE == LOOK_BACK else tiles, num_stages=STAGES):
        step = first + (tile * GROUPS + group) * RUN
        low = length - RUN - step if REVERSE else step
        if AHEAD:
            runs, upcoming = upcoming, read_all(place, step + GROUPS * RUN, RUN, READS, REVERSE, ALIGNED)
        else:
            runs = read_all(place, step, RUN, READS, REVERSE, ALIGNED)

        # `states` holds the run's own state before each of its steps, and after the last.
        steps, positions, states = (), (), (carry if ALONE else start,)
        for at in tl.static_range(RUN):
            steps += (values_at(runs, at, READS, OP),)
            positions += (low + (RUN - 1 - at if REVERSE else at) + everywhere,)
            state = extended(() if at == 0 and OP.advance is None else states[at], steps[at], positions[at], OP)
            states += (state,)

        if ALONE:
            carry = state
        elif OP.order == "sum" and PHASE != RESUME and PHASE != LOOK_BACK and WORDS == 1:
            states, total = ordered.join_groups(states, state, start, 1, OP)
            states, carry = [join(carry, each, OP) for each in states], join(carry, total, OP)
        elif ORDERED:
            # Only the run's two ends go the whole way. Its sums then fit between them.
            ends, total = ordered.join_groups((start, state), state, start, 1, OP)
            if PHASE == LOOK_BACK:
                around = lookback.around(board, program, chunk, total, start, OP)
                ends = [ordered.between(each, total, around[0], around[1], OP) for each in ends]
            else:
                ends, carry = [join(carry, each, OP) for each in ends], join(carry, total, OP)
                if PHASE == RESUME:
                    ends = [ordered.between(each, bounds[0], bounds[1], bounds[2], OP) for each in ends]
            states = [ordered.between(each, state, ends[0], ends[1], OP) for each in states]
        else:
            if GROUPS == 1:
                before, carry = carry, join(carry, state, OP)
                through = carry
            else:
                through = across_groups(state, OP)
                if PHASE == LOOK_BACK:
                    totals = [from_group(each, everywhere - 1) for each in through]
                    carry, next_carry = lookback.around(board, program, chunk, totals, start, OP)
                through = join(carry, through, OP)
                before = choose(group == 0, carry, [from_group(each, group - 1) for each in through])
                carry = [from_group(each, everywhere - 1) for each in through]
            within, states = states, (before,)
            for at in tl.static_range(RUN if PHASE != TOTALS else 0):
                if OP.advance is None:
                    states += (join(before, within[at + 1], OP),)
                else:
                    states += (extended(states[at], steps[at], positions[at], OP),)

        if PHASE != TOTALS and PHASE != REDO:
            results = ()
            for at in tl.static_range(RUN):
                results += (results_of((start, states[at], states[at + 1]), steps[at], positions[at], OP),)

            if OP.highest is not None:
                # A maximum is exact in any order, so a second scan takes every fall out of the first one's results.
                highest = _highest_in_run(states, steps, lowest, OP)
                ahead, top = ordered.join_groups((lowest,), highest[RUN], lowest, 1, HIGHEST)
                if PHASE == LOOK_BACK:
                    second = lookback.next_board(board, start)
                    highest_carry = lookback.around(second, program, chunk, top, lowest, HIGHEST)[0]
                floor, highest_carry = join(highest_carry, ahead[0], HIGHEST), join(highest_carry, top, HIGHEST)
                highest, rough, results = [join(floor, each, HIGHEST) for each in highest], results, ()
                for at in tl.static_range(RUN):
                    held = results_of((lowest, highest[at], highest[at + 1]), steps[at], 0, HIGHEST)
                    results += (held[:1] + rough[at][1:],)

            if CHECKED:
                if OP.doubt is None:
                    doubted, reach = results[0][len(results[0]) - 1], step
                    for at in tl.static_range(1, RUN):
                        doubted |= results[at][len(results[at]) - 1]
                else:
                    if PHASE != WHOLE:
                        ends_chunk = (group + tile * GROUPS) == (1 if PHASE == LOOK_BACK else tiles) * GROUPS - 1
                        through = choose(ends_chunk, next_carry if PHASE == LOOK_BACK else after, through)
                    doubted, reach = OP.doubt(states, steps, through) & (step + RUN < length), step + RUN - 1
                from_end = tl.maximum(from_end, tl.where(doubted, length - reach, 0))
                from_start = tl.where(doubted, step + RUN, from_start)

            for output in tl.static_range(len(WRITES)):
                if WRITES[output].pointer >= 0:
                    written = [result[output] for result in results]
                    write(place, low, in_order(written, REVERSE), WRITES[output], ALIGNED)

    if PHASE == TOTALS:
        for word in tl.static_range(WORDS):
            tl.store(ptrs[len(ptrs) - WORDS + word] + slots, carry[word], lines & (group == 0))
    if CHECKED:
        if PHASE == TOTALS:
            for mark in tl.static_range(2):
                tl.store(marks + mark, 0, only_if(lines, chunk == 0))
        else:
            if PHASE == REDO:
                from_end, from_start = tl.load(marks, lines, 0).to(INDEX), tl.load(marks + 1, lines, 0).to(INDEX)
            if serial.any_of(from_end > 0):
                far, near = tl.max(from_end, 1, keep_dims=True), tl.max(from_start, 1, keep_dims=True)
                if PHASE != WHOLE and PHASE != REDO:
                    tl.atomic_max(marks, far.to(tl.int64), lines, sem="relaxed")
                    tl.atomic_max(marks + 1, near.to(tl.int64), lines, sem="relaxed")
                else:
                    tl.debug_barrier()  # other threads wrote what is about to be replaced
                    since, until, empty = length - far, near - 1, identity(far, FALLBACK)
                    serial.redo(place, since, until, empty, FALLBACK, FALLBACK_READS, FALLBACK_WRITES, REVERSE)


@triton.jit
def unchanged(words: tl.tuple, unused: tl.tuple, also_unused: tl.tuple) -> tl.tuple:
    """`enter` and `leave` for the scan over the chunks' totals."""
    return words
