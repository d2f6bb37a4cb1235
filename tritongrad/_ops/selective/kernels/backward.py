"""The backward pass.

With h the state, g its gradient, x = dt u, and dy the gradient of the result before its gate:

    h[t] = decay[t] h[t - 1] + x[t] B[t]        dC[t] = the sum over channels of dy[t] h[t]
    g[t] = q[t + 1] + dy[t] C[t]                dB[t] = the sum over channels of g[t] x[t]
    q[t] = decay[t] g[t]                        dx[t] = the sum over states of g[t] B[t]

and q[t] h[t - 1] is the gradient of the exponent dt[t] A.

A thread has one channel, and takes its states one at a time. A chunk of one state needs nearly all its registers, so
what it has for each state waits in a workspace that is small enough to stay in the cache.

The sums over channels are sums over threads. To make them cheap, neighbouring threads form a *ring*, and each starts
at another state: in its i-th *slot*, the thread at position p has state (i + p) % ring. After each slot, the running
sum for a state moves to the thread that has that state next, and it is complete once it has been round. That takes
one shuffle a term, and the order of the terms is fixed. More states than a ring has positions take several *laps*.

A tuple here holds a value for each step of a chunk, in the order of the scan.
"""

import triton
import triton.language as tl

from tritongrad._core.tiles import convert, load, loop
from tritongrad._ops.selective.kernels import chunks, states
from tritongrad._ops.selective.kernels.activations import sigmoid, silu, softplus_slope, step_sizes
from tritongrad._ops.selective.kernels.chunks import folded, in_order, real, repeated, rows_of, tile_of, unless_reset
from tritongrad._ops.selective.kernels.grid import LOG2E, STRIP, Form, Place, Sizes, chunk_after, locate, row_start

_RATE, _Q, _DA, _FIXED = map(tl.constexpr, range(4))
"""The planes of a workspace, each slots x channels. A B or C that does not vary with time has two more."""


@triton.constexpr_function
def _fixed_plane(which: int, form: Form) -> int:
    """The plane of B (0) or C (1), which its gradient follows. For 2, the number of planes."""
    return _FIXED.value + 2 * form.varying[:which].count(False)


@triton.jit
def _state_in(slot: tl.tensor, lanes: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """Which state a slot of each of these channels has. Two lanes share a position."""
    return (slot & -FORM.ring) + ((slot + (lanes >> 1)) & (FORM.ring - 1))


@triton.jit
def _passed_on(sums: tl.tuple, FORM: tl.constexpr) -> tl.tuple:
    """Each thread gets the sums for its next state. Along a row that one warp holds, a gather is a shuffle."""
    WARPS: tl.constexpr = sums[0].shape[0] // STRIP
    lanes = tl.broadcast_to(tl.arange(0, STRIP)[None, :], WARPS, STRIP)
    sources = (lanes & (-2 * FORM.ring)) + ((lanes + 2) & (2 * FORM.ring - 1))
    return [tl.reshape(tl.gather(tl.reshape(each, WARPS, STRIP), sources, 1), each.shape) for each in sums]


@triton.jit
def _fma(a: tl.tuple, b: tl.tuple, c: tl.tuple) -> tl.tuple:
    sums: tl.tuple = ()
    for t in tl.static_range(len(a)):
        sums += (tl.fma(a[t], b[t], c[t]),)
    return sums


@triton.jit
def _dot(a: tl.tuple, b: tl.tuple) -> tl.tensor:
    """From the last step to the first, as the gradients become known."""
    total = a[len(a) - 1] * b[len(a) - 1]
    for t in tl.static_range(len(a) - 2, -1, -1):
        total = tl.fma(a[t], b[t], total)
    return total


@triton.jit
def _in_pairs(terms: tl.tuple) -> tl.tensor:
    """Their sum, which rounds less than one taken from left to right."""
    return terms[0] if len(terms) == 1 else _in_pairs(terms[0::2]) + _in_pairs(terms[1::2])


@triton.jit
def _there_and_back(
    h: tl.tensor, q: tl.tensor, rate: tl.tensor, dts: tl.tuple, xs: tl.tuple, dys: tl.tuple, B: tl.tuple, C: tl.tuple,
    resets: tl.tensor, FORM: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """From h before a chunk and q after it, to each step's h, g and gradient of the exponent, and q before it."""
    decays: tl.tuple = ()
    hs: tl.tuple = (h,)
    gs: tl.tuple = ()
    dexponents: tl.tuple = ()
    for t in tl.static_range(len(dts)):
        decays += (tl.exp2(dts[t] * rate),)
        hs += (tl.fma(decays[t], unless_reset(hs[t], resets, t, FORM), xs[t] * B[t]),)
    for t in tl.static_range(len(dts) - 1, -1, -1):
        gs = (tl.fma(dys[t], C[t], q),) + gs
        q = unless_reset(gs[0] * decays[t], resets, t, FORM)
        dexponents = (unless_reset(q * hs[t], resets, t, FORM),) + dexponents
    return hs[1:], gs, dexponents, q


@triton.jit
def _weights(packed: tl.tensor, own: tl.tensor, state: tl.tensor, WHICH: tl.constexpr, FORM: tl.constexpr) -> tl.tuple:
    """Each thread's state of B (0) or C (1). `own` points to its slot in the workspace."""
    WIDTH: tl.constexpr = state.shape[0]
    RUNS: tl.constexpr = FORM.steps // FORM.run
    if FORM.varying[WHICH]:
        # One load compiles faster than one for each run.
        runs = (WHICH * FORM.varying[0] * RUNS + tl.arange(0, RUNS)[:, None]) * FORM.slots + state[None, :]
        offsets = tl.arange(0, FORM.run)[:, None] + tl.reshape(runs, 1, RUNS * WIDTH) * FORM.run
        tile = load(packed, offsets, tl.full((1, 1), True, tl.int1), 0, 0, FORM.run, True)
        steps = rows_of(tl.reshape(tl.permute(tl.reshape(tile, FORM.run, RUNS, WIDTH), 1, 0, 2), FORM.steps, WIDTH))
    else:
        steps = repeated(tl.load(own + _fixed_plane(WHICH, FORM) * FORM.slots * WIDTH), FORM.steps)
    return steps


@triton.jit
def _with_terms(
    sums: tl.tuple, a: tl.tuple, b: tl.tuple, own: tl.tensor, WHICH: tl.constexpr, FORM: tl.constexpr
) -> tl.tuple:
    """Add a b to the gradient of B (0) or C (1): to the ring's `sums`, or else to the thread's own in the workspace."""
    if FORM.varying[WHICH]:
        sums = _passed_on(_fma(a, b, sums), FORM)
    else:
        own += (_fixed_plane(WHICH, FORM) + 1) * FORM.slots * own.shape[0]
        tl.store(own, tl.load(own) + _dot(a, b))
    return sums


@triton.jit
def _write_sums(
    base: tl.tensor, sums: tl.tuple, lap: tl.tensor, chunk: tl.tensor, place: Place, sizes: Sizes, FORM: tl.constexpr
) -> None:
    """Add up the rings' sums for dB or dC, into batch x groups x programs x n x length."""
    WIDTH: tl.constexpr = sums[0].shape[0]
    pairs = folded(tile_of(in_order(sums, FORM)), 2 * FORM.ring)
    even, odd = tl.split(tl.reshape(pairs, FORM.steps, FORM.ring, 2))
    times, state = chunk * FORM.steps + tl.arange(0, FORM.steps)[:, None], lap * FORM.ring + tl.arange(0, FORM.ring)
    rows = row_start(place.batch, place, sizes) // WIDTH * sizes.states + state[None, :]
    tl.store(base + rows * sizes.length + times, even + odd, (times < sizes.length) & (state[None, :] < sizes.states))


@triton.jit
def _touched(base: tl.tensor, COUNT: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """Bring COUNT numbers into the L1 cache, by loading one from each sector. The result only has to be used."""
    APART: tl.constexpr = 256 // base.dtype.element_ty.primitive_bitwidth
    ROWS: tl.constexpr = max(COUNT // APART // WIDTH, 1)
    return tl.sum(tl.reshape(tl.load(base + tl.arange(0, ROWS * WIDTH) * APART % COUNT), ROWS, WIDTH), 0)


@triton.jit
def _anew(place: Place, zero: tl.tensor) -> Place:
    """The same place, though the compiler cannot tell. It would hold tiles' addresses through the inner loop."""
    return Place(place.batch, place.group, place.left + zero, place.segment, place.first, place.count)


@triton.jit
def _read_steps(
    ptrs: tl.tuple, strides: tl.tuple, chunk: tl.tensor, place: Place, sizes: Sizes, HOW: tl.constexpr,
    WIDTH: tl.constexpr, FORM: tl.constexpr, ALIGNED: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The incoming gradient, delta, u and any z. Here the steps are in the order of the memory."""
    tiles = chunks.read_tiles(ptrs, strides, chunk, place, sizes, HOW, WIDTH, 4 if FORM.gate else 3, FORM, ALIGNED)
    return [rows_of(tile) for tile in tiles]


@triton.jit
def _inputs(read: tl.tuple, bias: tl.tensor, remaining: tl.tensor, FORM: tl.constexpr) -> tl.tuple:
    """dt, x and dy."""
    dts: tl.tuple = ()
    xs: tl.tuple = ()
    dys: tl.tuple = ()
    for t in tl.static_range(len(read[0])):
        dt, dy = step_sizes(read[1][t], bias, t < remaining, FORM), real(read[0][t], FORM)
        if FORM.gate:
            dy *= silu(real(read[3][t], FORM))
        dts, xs, dys = dts + (dt,), xs + (dt * real(read[2][t], FORM),), dys + (dy,)
    return in_order(dts, FORM), in_order(xs, FORM), in_order(dys, FORM)


@triton.jit
def _input_gradients(
    read: tl.tuple, dts: tl.tuple, dys: tl.tuple, ys: tl.tuple, dxs: tl.tuple, ddts: tl.tuple, D: tl.tensor,
    bias: tl.tensor, remaining: tl.tensor, FORM: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The rows of du, ddelta and any dz, rounded, and the chunk's part of dD and dbias."""
    dts, dys, ys = in_order(dts, FORM), in_order(dys, FORM), in_order(ys, FORM)
    dxs, ddts = in_order(dxs, FORM), in_order(ddts, FORM)
    dus: tl.tuple = ()
    ddeltas: tl.tuple = ()
    dzs: tl.tuple = ()
    dDs: tl.tuple = ()
    dbiases: tl.tuple = ()
    for t in tl.static_range(len(dts)):
        u, y, du = real(read[2][t], FORM), ys[t], dxs[t] * dts[t]
        ddelta = ddts[t] * (1 / LOG2E) + dxs[t] * u
        if FORM.softplus:
            ddelta *= softplus_slope(real(read[1][t], FORM) + bias)
        if FORM.skip:
            y, du = y + D * u, du + D * dys[t]
        if FORM.gate:
            z = real(read[3][t], FORM)
            gate = sigmoid(z)
            dzs += (convert(real(read[0][t], FORM) * y * gate * (1 + z * (1 - gate)), read[3][t].dtype),)
        dDs, dbiases = dDs + (dys[t] * u,), dbiases + (tl.where(t < remaining, ddelta, 0),)
        dus, ddeltas = dus + (convert(du, read[2][t].dtype),), ddeltas + (convert(ddelta, read[1][t].dtype),)
    return (dus, ddeltas, dzs), _in_pairs(dDs), _in_pairs(dbiases)


@triton.jit
def backward_kernel(
    ptrs: tl.tuple, shape: tl.tuple, strides: tl.tuple, FORM: tl.constexpr, HOW: tl.constexpr, WIDTH: tl.constexpr,
    INITIAL: tl.constexpr, LAST: tl.constexpr, INDEX: tl.constexpr, ALIGNED: tl.constexpr,
) -> None:  # fmt: skip
    """Writes the gradients of u, delta, z and the initial state, and each program's part of all the others.

    The first seven tensors are the incoming gradient, delta, u and z, and then du, ddelta and dz.
    """
    A_ptr, B_ptr, C_ptr, D_ptr, bias_ptr, dlast_ptr, dinitial_ptr, resets_ptr, ends_ptr, totals_ptr = ptrs[7:17]
    checkpoints_ptr, work_ptr, dA_ptr, dB_ptr, dC_ptr, dD_ptr, dbias_ptr = ptrs[17:]
    A_strides, B_strides, C_strides, D_stride, bias_stride, dlast_strides, dense = strides[7:]
    STEPS: tl.constexpr = FORM.steps
    PLANE: tl.constexpr = FORM.slots * WIDTH
    sizes = Sizes(*shape)
    place, lanes = locate(sizes, sizes.segments, 0, WIDTH, INDEX), tl.arange(0, WIDTH)
    work_ptr += tl.program_id(0).to(INDEX) * (_fixed_plane(2, FORM) * PLANE)

    for lap in loop(FORM.laps):
        slots, columns = lap * FORM.ring + tl.arange(0, FORM.ring)[:, None], lanes[None, :]
        held, fresh = _state_in(slots, columns, FORM), work_ptr + (slots * WIDTH + columns)
        rates = states.read_rates(A_ptr, A_strides, held, columns, place, sizes, FORM)
        zeros = tl.zeros_like(rates)
        qs = states.read(dlast_ptr, dlast_strides, held, columns, place, sizes, FORM) if LAST else zeros
        qs = states.entering(qs, rates, ends_ptr, totals_ptr, held, columns, place, sizes, FORM, True)
        planes: tl.tuple = rates, qs, zeros
        if not FORM.varying[0]:
            planes += states.read(B_ptr, B_strides, held, columns, place, sizes, FORM), zeros
        if not FORM.varying[1]:
            planes += states.read(C_ptr, C_strides, held, columns, place, sizes, FORM), zeros
        for at in tl.static_range(len(planes)):
            states.store(fresh + at * PLANE, planes[at])
    tl.debug_barrier()

    zero = tl.zeros((WIDTH,), FORM.real)
    bias = chunks.per_channel(bias_ptr, bias_stride, WIDTH, place, sizes, FORM) if FORM.bias else zero
    D = chunks.per_channel(D_ptr, D_stride, WIDTH, place, sizes, FORM) if FORM.skip else zero
    dD, dbias = zero.to(tl.float64), zero.to(tl.float64)  # at one addition a chunk, this is cheap on any card
    for done in loop(place.count):
        chunk = chunk_after(done, place, sizes, True, FORM)
        remaining = sizes.length - chunk * STEPS
        checkpoint = checkpoints_ptr + row_start(place.batch * sizes.chunks + chunk, place, sizes) * FORM.slots
        packed = chunks.packed_at(B_ptr if FORM.varying[0] else C_ptr, chunk, place, sizes, FORM)
        # The inner loop's loads share the GPU's few counters of outstanding loads, so one miss would stall them all.
        touched = _touched(checkpoint, PLANE, WIDTH) + _touched(work_ptr, PLANE, WIDTH)
        touched += _touched(work_ptr + _Q * PLANE, 2 * PLANE, WIDTH)
        if FORM.planes:
            touched += _touched(packed, FORM.planes * STEPS * FORM.slots, WIDTH)
        rate = tl.load(work_ptr + lanes)
        resets = tl.load(resets_ptr + place.batch * sizes.chunks + chunk) if FORM.resets else 0
        here = _anew(place, tl.minimum(remaining, 0))
        read = _read_steps(ptrs, strides, chunk, here, sizes, HOW, WIDTH, FORM, ALIGNED)
        dts, xs, dys = _inputs(read, bias, remaining, FORM)
        tl.store(work_ptr + lanes, touched, lanes < -remaining)  # stores nothing, which the compiler cannot know

        ys, dxs, ddts = repeated(zero, STEPS), repeated(zero, STEPS), repeated(zero, STEPS)
        for lap in loop(FORM.laps):
            dBs, dCs = repeated(zero, STEPS), repeated(zero, STEPS)
            for turn in loop(FORM.ring):
                slot = lap * FORM.ring + turn
                own, state = work_ptr + (slot * WIDTH + lanes), _state_in(slot, lanes, FORM)
                B, C = _weights(packed, own, state, 0, FORM), _weights(packed, own, state, 1, FORM)
                h = tl.load(checkpoint + states.offsets(state, lanes, FORM))
                q, dA = tl.load(own + _Q * PLANE), tl.load(own + _DA * PLANE)
                next_rate = tl.load(own + WIDTH)  # after the last slot, this is some other value that goes unused
                hs, gs, dexponents, q = _there_and_back(h, q, rate, dts, xs, dys, B, C, resets, FORM)
                ys, dxs, ddts = _fma(hs, C, ys), _fma(gs, B, dxs), _fma(dexponents, repeated(rate, STEPS), ddts)
                dBs, dCs = _with_terms(dBs, gs, xs, own, 0, FORM), _with_terms(dCs, hs, dys, own, 1, FORM)
                tl.store(own + _Q * PLANE, q)
                tl.store(own + _DA * PLANE, dA + _dot(dexponents, dts))
                rate = next_rate
            if FORM.varying[0]:
                _write_sums(dB_ptr, dBs, lap, chunk, place, sizes, FORM)
            if FORM.varying[1]:
                _write_sums(dC_ptr, dCs, lap, chunk, place, sizes, FORM)

        # There are no registers in which to keep the inputs, so they are read again.
        here = _anew(place, tl.minimum(chunk, 0))
        read = _read_steps(ptrs, strides, chunk, here, sizes, HOW, WIDTH, FORM, ALIGNED)
        rows, more_dD, more_dbias = _input_gradients(read, dts, dys, ys, dxs, ddts, D, bias, remaining, FORM)
        dD, dbias = dD + more_dD, dbias + more_dbias
        for at in tl.static_range(4, 7 if FORM.gate else 6):
            chunks.write(ptrs[at], strides[at], tile_of(rows[at - 4]), chunk, here, sizes, HOW[at], FORM, ALIGNED)

    tl.debug_barrier()
    # Each segment has its own row of the partial sums.
    part = Place(place.batch * sizes.segments + place.segment, place.group, place.left, 0, 0, 0)
    for lap in loop(FORM.laps):
        slots, columns = lap * FORM.ring + tl.arange(0, FORM.ring)[:, None], lanes[None, :]
        held, final = _state_in(slots, columns, FORM), work_ptr + (slots * WIDTH + columns)
        states.write(dA_ptr, dense, states.load(final + _DA * PLANE), held, columns, part, sizes, FORM)
        for which in tl.static_range(2):
            if not FORM.varying[which]:
                sums = states.load(final + (_fixed_plane(which, FORM) + 1) * PLANE)
                states.write(dC_ptr if which else dB_ptr, dense, sums, held, columns, part, sizes, FORM)
        if INITIAL:  # noqa: SIM102
            if place.segment == 0:
                states.write(dinitial_ptr, dense, states.load(final + _Q * PLANE), held, columns, place, sizes, FORM)
    channels = (part.batch * sizes.groups + place.group) * sizes.width + place.left + lanes
    if FORM.skip:
        tl.store(dD_ptr + channels, dD.to(FORM.real), place.left + lanes < sizes.width)
    if FORM.bias:
        tl.store(dbias_ptr + channels, dbias.to(FORM.real), place.left + lanes < sizes.width)
