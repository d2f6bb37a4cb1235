"""The scan kernel. An op supplies three elementwise functions, and this does all the memory work.

A tile is outer x steps x inner. With ENTER, COMBINE and LEAVE from the op, each line computes

    state[i] = COMBINE(state[i - 1], ENTER(values[i], position))
    results[i] = LEAVE(state[i], values[i], position)

where states, values and results are tuples, and i counts steps in the direction of the scan.
"""

import triton
import triton.language as tl

from tritongrad._runtime.tiles import below, convert, divide, loop, offsets_along, pointers

WHOLE = tl.constexpr(0)
"""Each program scans its lines from end to end."""
TOTALS = tl.constexpr(1)
"""Each program writes only the last state of its chunk."""
RESUME = tl.constexpr(2)
"""Each program scans its chunk, starting from the scanned totals of the chunks before it."""


@triton.jit
def _flip_runs(x: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """Reverse each run of RUN steps. A run lies in one thread, so this only renames registers."""
    if RUN > 1:
        runs = tl.reshape(x, (x.shape[0], x.shape[1] // RUN, RUN, x.shape[2]))
        x = tl.reshape(tl.flip(runs, 2), x.shape)
    return x


@triton.jit
def _last_step(x: tl.tensor) -> tl.tensor:
    """x[:, -1:, :], bit for bit."""
    bits = x.to(tl.core.get_int_dtype(x.dtype.primitive_bitwidth, signed=True), bitcast=True)
    last = (tl.arange(0, x.shape[1]) == x.shape[1] - 1)[None, :, None]
    return tl.sum(tl.where(last, bits, 0), 1, keep_dims=True).to(bits.dtype).to(x.dtype, bitcast=True)


@triton.jit
def _locate(
    ptrs: tl.tuple, starts: tl.tuple, strides: tl.tuple, at: tl.tensor, ACCESS: tl.constexpr, ALIGNED: tl.constexpr
) -> tl.tensor:
    offsets = starts[ACCESS[1]] + (at * strides[ACCESS[1]])[None, :, None]
    return pointers(ptrs[ACCESS[0]], offsets, ACCESS[2], ACCESS[3], ALIGNED)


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
    ENTER: tl.constexpr,
    COMBINE: tl.constexpr,
    LEAVE: tl.constexpr,
    START: tl.constexpr,
    STATE: tl.constexpr,
    READS: tl.constexpr,
    WRITES: tl.constexpr,
    OUTERS: tl.constexpr,
    STEPS: tl.constexpr,
    INNERS: tl.constexpr,
    RUNS: tl.constexpr,
    REVERSE: tl.constexpr,
    PHASE: tl.constexpr,
    STAGES: tl.constexpr,
    INDEX: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """`ptrs` are the inputs, the outputs and, with chunks, a chunks x lines buffer for each word of the state.

    Each of READS and WRITES is (pointer, set of strides, fastest axis, vector width). A read adds how many steps ahead
    it looks, and its value past the ends. A write to pointer -1 is left out. RUNS is the widest access along each axis.
    START is the identity of COMBINE, in the types STATE.
    """
    program = tl.program_id(0).to(INDEX)
    if PHASE == TOTALS:
        # Going through the chunks backwards leaves the first ones in L2 for the next pass.
        program = tl.num_programs(0) - 1 - program
    rest = divide(program, inner_tiles)
    outer_tile = divide(rest, chunks)
    chunk = rest - outer_tile * chunks[0]
    outers = outer_tile * OUTERS + tl.arange(0, OUTERS)
    inners = (program - rest * inner_tiles[0]) * INNERS + tl.arange(0, INNERS)
    lines = below(outers, outer[0], RUNS[0])[:, None, None] & below(inners, inner[0], RUNS[2])[None, None, :]
    starts = ()
    for layout in tl.static_range(len(step_strides)):
        down, across = offsets_along(outers, outer, layout), offsets_along(inners, inner, layout)
        starts += (down[:, None, None] + across[None, None, :],)

    slots = (chunk * outer[0] + outers[:, None, None]) * inner[0] + inners[None, None, :]
    carry = ()
    for word in tl.static_range(len(STATE)):
        if PHASE == RESUME:
            before = ptrs[len(ptrs) - len(STATE) + word] + (slots - outer[0] * inner[0])
            carry += (tl.load(before, lines & (chunk > 0), other=START[word]),)
        else:
            carry += (tl.full((OUTERS, 1, INNERS), START[word], STATE[word]),)

    # Vector accesses need rising addresses. So a reverse scan reverses whole runs by address, and each run in
    # registers. Triton's own reverse=True sends every element through shuffles.
    FLIP: tl.constexpr = RUNS[1] if REVERSE else 1
    lane = tl.arange(0, STEPS)
    first = chunk * chunk_tiles * STEPS
    for tile in loop(tl.minimum(chunk_tiles, tl.cdiv(length - first, STEPS)), num_stages=STAGES):
        step = first + tile * STEPS + lane
        inside = lines & below(step, length, RUNS[1])[None, :, None]
        if REVERSE:
            position = length - 1 - step
            address = length - FLIP - first - tile * STEPS - lane // FLIP * FLIP + lane % FLIP
        else:
            position = step
            address = step

        values = ()
        for read in tl.static_range(len(READS)):
            if READS[read][4] == 0:
                value = tl.load(_locate(ptrs, starts, step_strides, address, READS[read], ALIGNED), inside)
                values += (_flip_runs(value, FLIP),)
            else:
                beside = position + (-READS[read][4] if REVERSE else READS[read][4])
                there = lines & ((beside >= 0) & (beside < length))[None, :, None]
                source = _locate(ptrs, starts, step_strides, beside, READS[read], ALIGNED)
                values += (tl.load(source, there, other=READS[read][5]),)

        position = tl.broadcast_to(position[None, :, None], (OUTERS, STEPS, INNERS))
        state = ENTER(values, position, STATE)
        if len(STATE) == 1:
            state = (COMBINE(carry[0], tl.associative_scan(state[0], 1, COMBINE)),)
        else:
            state = COMBINE(*carry, *tl.associative_scan(state, 1, COMBINE))
        carry = ()
        for word in tl.static_range(len(STATE)):
            carry += (_last_step(state[word]),)

        if PHASE != TOTALS:
            results = LEAVE(state, values, position)
            for write in tl.static_range(len(WRITES)):
                if WRITES[write][0] >= 0:
                    target = _locate(ptrs, starts, step_strides, address, WRITES[write], ALIGNED)
                    tl.store(target, _flip_runs(convert(results[write], target.dtype.element_ty), FLIP), inside)

    if PHASE == TOTALS:
        for word in tl.static_range(len(STATE)):
            tl.store(ptrs[len(ptrs) - len(STATE) + word] + slots, carry[word], lines)


@triton.jit
def unchanged(words: tl.tuple, unused: tl.tuple, also_unused: tl.tuple) -> tl.tuple:
    """ENTER and LEAVE for the scan over the chunks' totals."""
    return words
