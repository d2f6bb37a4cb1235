"""The forward pass, and the pass that sums up each segment for either direction.

Both keep every state in registers. A program has SHARES threads for each of its WIDTH channels, in different warps,
and each takes a share of the states. That fills the GPU with fewer segments. What is done once for each channel and
step is spread over all the threads, as the tile was loaded.
"""

import triton
import triton.language as tl

from tritongrad._core.tiles import load, loop, paired, store, unpaired
from tritongrad._ops.selective.kernels import chunks, states
from tritongrad._ops.selective.kernels.activations import silu, step_sizes
from tritongrad._ops.selective.kernels.chunks import folded, in_order, real, repeated, rows_of, tile_of, unless_reset
from tritongrad._ops.selective.kernels.grid import Place, Sizes, chunk_after, locate, row_start


@triton.jit
def _threads(WIDTH: tl.constexpr, SHARES: tl.constexpr, FORM: tl.constexpr) -> tl.tuple:
    """Each thread's states, as a column of a tile, and its channel."""
    SHARE: tl.constexpr = FORM.slots // SHARES
    threads = tl.arange(0, SHARES * WIDTH)[None, :]
    return threads // WIDTH * SHARE + tl.arange(0, SHARE)[:, None], threads % WIDTH


@triton.jit
def _copies(tile: tl.tensor, SHARES: tl.constexpr) -> tl.tuple:
    copies = tl.broadcast_to(tile[:, None, :], tile.shape[0], SHARES, tile.shape[1])
    return rows_of(tl.reshape(copies, tile.shape[0], SHARES * tile.shape[1]))


@triton.jit
def _shared_out(dt: tl.tensor, x: tl.tensor, SHARES: tl.constexpr, FORM: tl.constexpr) -> tl.tuple:
    """The steps of two tiles in the order of the scan, for every thread that works on a channel."""
    if dt.dtype == tl.float32:
        # The compiler moves one tile of 64 bits between warps with a quarter of the barriers that two of 32 take.
        pairs = _copies(paired(dt, x), SHARES)
        dts: tl.tuple = ()
        xs: tl.tuple = ()
        for t in tl.static_range(len(pairs)):
            low, high = unpaired(pairs[t])
            dts, xs = dts + (low,), xs + (high,)
    else:
        dts, xs = _copies(dt, SHARES), _copies(x, SHARES)
    return in_order(dts, FORM), in_order(xs, FORM)


@triton.jit
def _sum_of_shares(ys: tl.tuple, WIDTH: tl.constexpr) -> tl.tensor:
    if ys[0].dtype == tl.float32 and ys[0].shape[0] > WIDTH:
        pairs = paired(tile_of(ys[0::2]), tile_of(ys[1::2]))
        left, right = tl.split(tl.permute(tl.reshape(pairs, pairs.shape[0], 2, pairs.shape[1] // 2), 0, 2, 1))
        left, right = unpaired(left), unpaired(right)
        sums = tl.join(left[0] + right[0], left[1] + right[1])
        tile = tl.reshape(tl.permute(sums, 0, 2, 1), len(ys), sums.shape[1])
    else:
        tile = tile_of(ys)
    return folded(tile, WIDTH)


@triton.jit
def _inputs(
    tiles: tl.tuple, bias: tl.tensor, chunk: tl.tensor, sizes: Sizes, BACKWARD: tl.constexpr, FORM: tl.constexpr
) -> tl.tuple:
    """The step sizes, and what B multiplies, or if BACKWARD what C does.

    The kernels compute these a chunk ahead. That hides the loads, and keeps the compiler from moving this work
    behind `_shared_out`, where each share would repeat it.
    """
    inside = tl.arange(0, FORM.steps)[:, None] < sizes.length - chunk * FORM.steps
    x, dt = real(tiles[0], FORM), step_sizes(tiles[1], bias, inside, FORM)
    if not BACKWARD:
        x *= dt
    elif FORM.gate:
        x *= silu(real(tiles[2], FORM))
    return dt, x


@triton.jit
def _read_planes(
    base: tl.tensor,
    chunk: tl.tensor,
    place: Place,
    sizes: Sizes,
    FIRST: tl.constexpr,
    PLANES: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tensor:
    """A chunk of some planes of the packed B and C, in words of 64 bits, as `paired` makes them."""
    start = chunks.packed_at(base, chunk, place, sizes, FORM) + FIRST * FORM.steps * FORM.slots
    WORDS: tl.constexpr = PLANES * FORM.steps * FORM.slots * FORM.real.primitive_bitwidth // 64
    words = start.to(tl.pointer_type(tl.uint64))
    return load(words, tl.arange(0, WORDS), tl.full((1,), True, tl.int1), 0, 0, 1, True)


@triton.jit
def _weights(words: tl.tensor, WIDTH: tl.constexpr, SHARES: tl.constexpr, FORM: tl.constexpr) -> tl.tuple:
    """From those words to a tile like the state for each plane and step.

    That goes through shared memory. Were each thread to load its own, it would wait for the next chunk's tiles too,
    since the GPU has few counters of outstanding loads.
    """
    SHARE: tl.constexpr = FORM.slots // SHARES
    RUNS: tl.constexpr = words.shape[0] // (2 * FORM.slots)
    copies = tl.broadcast_to(tl.reshape(words, RUNS, SHARES, SHARE, 2, 1), RUNS, SHARES, SHARE, 2, WIDTH)
    # The two words of a run were loaded by two threads. Splitting them first moves the words, and not their copies.
    rows = rows_of(tl.reshape(tl.permute(copies, 3, 0, 2, 1, 4), 2 * RUNS, FORM.slots * WIDTH))
    steps: tl.tuple = ()
    for at in tl.static_range(len(rows)):
        tile = tl.reshape(rows[at % 2 * RUNS + at // 2], SHARE, SHARES * WIDTH)
        steps += unpaired(tile) if FORM.real == tl.float32 else (tile.to(tl.float64, bitcast=True),)
    return steps


@triton.jit
def _write_states(base: tl.tensor, h: tl.tensor, WIDTH: tl.constexpr, FORM: tl.constexpr) -> None:
    """Into a buffer of states, a bundle at a time."""
    BUNDLES: tl.constexpr = h.shape[0] // FORM.bundle
    bundles = tl.permute(tl.reshape(h, BUNDLES, FORM.bundle, h.shape[1]), 1, 0, 2)
    at = tl.arange(0, BUNDLES * h.shape[1])
    first = at % h.shape[1] // WIDTH * h.shape[0] + at // h.shape[1] * FORM.bundle
    offsets = states.offsets(first, at % WIDTH, FORM)[None, :] + tl.arange(0, FORM.bundle)[:, None]
    store(base, offsets, tl.reshape(bundles, offsets.shape), tl.full((1, 1), True, tl.int1), 0, FORM.bundle, True)


@triton.jit
def summary_kernel(
    ptrs: tl.tuple, shape: tl.tuple, strides: tl.tuple, FORM: tl.constexpr, HOW: tl.constexpr, WIDTH: tl.constexpr,
    SHARES: tl.constexpr, STAGES: tl.constexpr, BACKWARD: tl.constexpr, INDEX: tl.constexpr, ALIGNED: tl.constexpr,
) -> None:  # fmt: skip
    """The state after each segment but the last, had it started at zero, and the sum of the segment's step sizes.

    The tiles are of u and delta, and M is B. If BACKWARD, this finds the state's gradient before each segment but the
    first: the tiles are of the incoming gradient, delta and z, and M is C.
    """
    A_ptr, M_ptr, bias_ptr, resets_ptr, ends_ptr, totals_ptr = ptrs[3:]
    A_strides, M_strides, bias_stride = strides[3:]
    TILES: tl.constexpr = 3 if BACKWARD and FORM.gate else 2
    STEPS: tl.constexpr = FORM.steps
    sizes = Sizes(*shape)
    place = locate(sizes, sizes.segments - 1, 1 if BACKWARD else 0, WIDTH, INDEX)
    chunk = chunk_after(0, place, sizes, BACKWARD, FORM)
    tiles = chunks.read_tiles(ptrs, strides, chunk, place, sizes, HOW, WIDTH, TILES, FORM, ALIGNED)

    held, lanes = _threads(WIDTH, SHARES, FORM)
    bias = chunks.per_channel(bias_ptr, bias_stride, WIDTH, place, sizes, FORM) if FORM.bias else 0
    rates = states.read_rates(A_ptr, A_strides, held, lanes, place, sizes, FORM)
    dt, x = _inputs(tiles, bias, chunk, sizes, BACKWARD, FORM)
    PLANE: tl.constexpr = 1 if BACKWARD and FORM.varying[0] else 0
    VARYING: tl.constexpr = FORM.varying[1 if BACKWARD else 0]
    if not VARYING:
        M = repeated(states.read(M_ptr, M_strides, held, lanes, place, sizes, FORM), STEPS)
    h, total, any_resets = tl.zeros_like(rates), tl.zeros_like(dt), tl.zeros((), tl.int32)
    for done in loop(place.count, num_stages=STAGES):
        this = chunk_after(done, place, sizes, BACKWARD, FORM)
        following = chunk_after(done + 1, place, sizes, BACKWARD, FORM)
        tiles = chunks.read_tiles(ptrs, strides, following, place, sizes, HOW, WIDTH, TILES, FORM, ALIGNED)
        resets = tl.load(resets_ptr + place.batch * sizes.chunks + this) if FORM.resets else 0
        dts, xs = _shared_out(dt, x, SHARES, FORM)
        if VARYING:
            M = _weights(_read_planes(M_ptr, this, place, sizes, PLANE, 1, FORM), WIDTH, SHARES, FORM)
        for t in tl.static_range(STEPS - 1 if BACKWARD else 0, -1 if BACKWARD else STEPS, -1 if BACKWARD else 1):
            decay = tl.exp2(dts[t][None, :] * rates)
            if BACKWARD:
                h = unless_reset(tl.fma(xs[t][None, :], M[t], h) * decay, resets, t, FORM)
            else:
                h = tl.fma(decay, unless_reset(h, resets, t, FORM), xs[t][None, :] * M[t])
        total, any_resets = total + dt, any_resets | resets
        dt, x = _inputs(tiles, bias, following, sizes, BACKWARD, FORM)

    start = row_start(place.batch * sizes.segments + place.segment, place, sizes)
    _write_states(ends_ptr + start * FORM.slots, h, WIDTH, FORM)
    totals_ptr += (start + tl.arange(0, WIDTH)) * 2
    tl.store(totals_ptr, tl.sum(total, 0))
    if FORM.resets:
        tl.store(totals_ptr + 1, any_resets.to(FORM.real))


@triton.jit
def forward_kernel(
    ptrs: tl.tuple, shape: tl.tuple, strides: tl.tuple, FORM: tl.constexpr, HOW: tl.constexpr, WIDTH: tl.constexpr,
    SHARES: tl.constexpr, STAGES: tl.constexpr, INITIAL: tl.constexpr, LAST: tl.constexpr, CHECKPOINTS: tl.constexpr,
    INDEX: tl.constexpr, ALIGNED: tl.constexpr,
) -> None:  # fmt: skip
    """Writes the result, and the LAST state and the CHECKPOINTS if asked. The first two tensors are u and delta."""
    z_ptr, out_ptr, A_ptr, B_ptr, C_ptr, D_ptr, bias_ptr, initial_ptr, last_ptr = ptrs[2:11]
    resets_ptr, ends_ptr, totals_ptr, checkpoints_ptr = ptrs[11:]
    z_strides, out_strides, A_strides, B_strides, C_strides = strides[2:7]
    D_stride, bias_stride, initial_strides, last_strides = strides[7:]
    STEPS: tl.constexpr = FORM.steps
    sizes = Sizes(*shape)
    place = locate(sizes, sizes.segments, 0, WIDTH, INDEX)
    chunk = chunk_after(0, place, sizes, False, FORM)
    tiles = chunks.read_tiles(ptrs, strides, chunk, place, sizes, HOW, WIDTH, 2, FORM, ALIGNED)

    held, lanes = _threads(WIDTH, SHARES, FORM)
    bias = chunks.per_channel(bias_ptr, bias_stride, WIDTH, place, sizes, FORM) if FORM.bias else 0
    if FORM.skip:
        D = chunks.per_channel(D_ptr, D_stride, WIDTH, place, sizes, FORM)
    rates = states.read_rates(A_ptr, A_strides, held, lanes, place, sizes, FORM)
    h = states.read(initial_ptr, initial_strides, held, lanes, place, sizes, FORM) if INITIAL else tl.zeros_like(rates)
    h = states.entering(h, rates, ends_ptr, totals_ptr, held, lanes, place, sizes, FORM, False)
    dt, x = _inputs(tiles, bias, chunk, sizes, False, FORM)
    u = real(tiles[0], FORM)
    PLANES: tl.constexpr = FORM.planes
    packed_ptr = B_ptr if FORM.varying[0] else C_ptr
    if not FORM.varying[0]:
        B = repeated(states.read(B_ptr, B_strides, held, lanes, place, sizes, FORM), STEPS)
    if not FORM.varying[1]:
        C = repeated(states.read(C_ptr, C_strides, held, lanes, place, sizes, FORM), STEPS)
    for done in loop(place.count, num_stages=STAGES):
        this, following = chunk_after(done, place, sizes, False, FORM), chunk_after(done + 1, place, sizes, False, FORM)
        tiles = chunks.read_tiles(ptrs, strides, following, place, sizes, HOW, WIDTH, 2, FORM, ALIGNED)
        if FORM.gate:
            z = chunks.read(z_ptr, z_strides, this, place, sizes, HOW[2], WIDTH, FORM, ALIGNED)
        resets = tl.load(resets_ptr + place.batch * sizes.chunks + this) if FORM.resets else 0
        if CHECKPOINTS:
            start = row_start(place.batch * sizes.chunks + this, place, sizes)
            _write_states(checkpoints_ptr + start * FORM.slots, h, WIDTH, FORM)
        dts, xs = _shared_out(dt, x, SHARES, FORM)
        if PLANES:
            planes = _weights(_read_planes(packed_ptr, this, place, sizes, 0, PLANES, FORM), WIDTH, SHARES, FORM)
        if FORM.varying[0]:
            B = planes[:STEPS]
        if FORM.varying[1]:
            C = planes[(PLANES - 1) * STEPS :]
        ys: tl.tuple = ()
        for t in tl.static_range(STEPS):
            decay = tl.exp2(dts[t][None, :] * rates)
            h = tl.fma(decay, unless_reset(h, resets, t, FORM), xs[t][None, :] * B[t])
            ys += (tl.sum(h * C[t], 0),)

        dt, x = _inputs(tiles, bias, following, sizes, False, FORM)
        y = _sum_of_shares(in_order(ys, FORM), WIDTH)
        if FORM.skip:
            y += D[None, :] * u
        if FORM.gate:
            y *= silu(real(z, FORM))
        chunks.write(out_ptr, out_strides, y, this, place, sizes, HOW[3], FORM, ALIGNED)
        u = real(tiles[0], FORM)

    if LAST:  # noqa: SIM102
        if place.segment == sizes.segments - 1:
            states.write(last_ptr, last_strides, h, held, lanes, place, sizes, FORM)
