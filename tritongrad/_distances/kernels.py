"""The kernels for a norm over some dims of a broadcast difference. Nothing of the broadcast shape is stored.

A `space` is (sizes, tiles along each dim, each operand's strides), slowest dim first. Its last three dims are the axes
of the tile, and any others go one position at a time. Programs divide the kept dims, and a loop walks the reduced ones.
Where there are few outputs that loop is split between programs, and their partial results are merged in a fixed order.

An operand's ACCESS is (its strides, its fastest axis, its vector width, and whether it moves along each tile axis). It
is loaded only along the axes on which it moves, so in an outer product each value is fetched once per tile.
"""

# Triton grows tuples in unrolled loops, which mypy cannot type.
# mypy: disable-error-code="assignment, var-annotated"

import triton
import triton.language as tl

from tritongrad._distances import terms
from tritongrad._runtime.tiles import below, convert, divide, load, loop, store


@triton.jit
def _unravel(n: tl.tensor, tiles: tl.tuple, SHAPE: tl.constexpr, REDUCED: tl.constexpr) -> tl.tuple:
    """The n-th tile of the reduced or the kept dims, as a number for every dim, and what is left of n."""
    lead = n * 0
    if SHAPE[2][SHAPE[3]] == REDUCED:
        rest = divide(n, tiles[SHAPE[3]])
        lead, n = n - rest * tiles[SHAPE[3]][0], rest
    numbers = ()
    for dim in tl.static_range(len(tiles) - 1, -1, -1):
        if dim == SHAPE[3]:
            numbers = (lead,) + numbers
        elif SHAPE[2][dim] == REDUCED:
            rest = divide(n, tiles[dim])
            numbers = (n - rest * tiles[dim][0],) + numbers
            n = rest
        else:
            numbers = (n * 0,) + numbers
    return numbers, n


@triton.jit
def _spread(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    return x[:, None, None] if AXIS == 0 else x[None, :, None] if AXIS == 1 else x[None, None, :]


@triton.jit
def _tile(kept: tl.tuple, step: tl.tensor, space: tl.tuple, SHAPE: tl.constexpr) -> tl.tuple:
    """(positions along the other dims, positions along the tile's axes, which of those exist).

    SHAPE is (the tile's extents, the widest access along each axis, which dims are reduced, the dim to go first).
    """
    reduced, _ = _unravel(step, space[1], SHAPE, True)
    OTHERS: tl.constexpr = len(kept) - 3
    numbers, positions, inside = (), (), ()
    for dim in tl.static_range(len(kept)):
        numbers += (reduced[dim] if SHAPE[2][dim] else kept[dim],)
    for axis in tl.static_range(3):
        along = numbers[OTHERS + axis] * SHAPE[0][axis] + tl.arange(0, SHAPE[0][axis])
        positions += (_spread(along, axis),)
        inside += (_spread(below(along, space[0][OTHERS + axis], SHAPE[1][axis]), axis),)
    return numbers, positions, inside


@triton.jit
def _locate(tile: tl.tuple, space: tl.tuple, ACCESS: tl.constexpr, PAIR: tl.constexpr) -> tl.tuple:
    """Offsets and a mask. PAIR names two axes that index the upper triangle of a symmetric matrix, row by row."""
    numbers, positions, inside = tile
    strides = space[2][ACCESS[0]]
    OTHERS: tl.constexpr = len(numbers) - 3
    if len(PAIR) == 2:
        low, high = (
            tl.minimum(positions[PAIR[0]], positions[PAIR[1]]),
            tl.maximum(positions[PAIR[0]], positions[PAIR[1]]),
        )
        offsets = ((low * (2 * space[0][PAIR[0]] - low - 3) >> 1) + high - 1) * strides[PAIR[1]]
        mask = inside[PAIR[0]] & inside[PAIR[1]] & (low < high)
    else:
        offsets = tl.zeros((1, 1, 1), numbers[0].dtype)
        mask = tl.full((1, 1, 1), True, tl.int1)
        for dim in tl.static_range(OTHERS):
            offsets += numbers[dim] * strides[dim]
        for axis in tl.static_range(3):
            if ACCESS[3 + axis]:
                offsets += positions[axis] * strides[OTHERS + axis]
                mask &= inside[axis]
    return offsets, mask


@triton.jit
def _load(
    base: tl.tensor,
    tile: tl.tuple,
    space: tl.tuple,
    ACCESS: tl.constexpr,
    PAIR: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tensor:
    offsets, mask = _locate(tile, space, ACCESS, PAIR)
    return load(base, offsets, mask, 0, ACCESS[1], ACCESS[2], ALIGNED)


@triton.jit
def _only_terms(x: tl.tensor, tile: tl.tuple, padding: tl.constexpr, SHAPE: tl.constexpr) -> tl.tensor:
    """x as a whole tile, with `padding` past the end of each reduced axis."""
    for axis in tl.static_range(3):
        if SHAPE[2][len(SHAPE[2]) - 3 + axis] and SHAPE[0][axis] > 1:
            x = tl.where(tile[2][axis], x, padding)
    return tl.broadcast_to(x, (SHAPE[0][0], SHAPE[0][1], SHAPE[0][2]))


@triton.jit
def _sum_terms(x: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    # The fastest axis goes first, so that little is left to cross warps through shared memory.
    for axis in tl.static_range(2, -1, -1):
        if SHAPE[2][len(SHAPE[2]) - 3 + axis] and SHAPE[0][axis] > 1:
            x = tl.sum(x, axis, keep_dims=True)
    return x


@triton.jit
def _walk(
    ptrs: tl.tuple,
    space: tl.tuple,
    work: tl.tuple,
    scale: tl.tensor,
    p: tl.tensor,
    SCALED: tl.constexpr,
    KIND: tl.constexpr,
    SHAPE: tl.constexpr,
    ACCESS: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tuple:
    """The peak and the total over this program's `work`: (its tile of the kept dims, first step, steps)."""
    kept, first, steps = work
    peaks = tl.full((SHAPE[0][0], SHAPE[0][1], SHAPE[0][2]), terms.neutral(KIND), p.dtype)
    totals = tl.zeros_like(peaks)
    for step in loop(steps):
        tile = _tile(kept, first + step, space, SHAPE)
        a = convert(_load(ptrs[0], tile, space, ACCESS[0], (), ALIGNED), p.dtype)
        size = tl.abs(a - convert(_load(ptrs[1], tile, space, ACCESS[1], (), ALIGNED), p.dtype))
        if SCALED:
            size /= scale
        if terms.is_extreme(KIND):
            # Padding must not count as a tie.
            there = _only_terms(tl.full((1, 1, 1), True, tl.int1), tile, False, SHAPE)
            new_peaks, new_totals = terms.accumulate(peaks, totals, size, p, KIND)
            peaks, totals = tl.where(there, new_peaks, peaks), tl.where(there, new_totals, totals)
        else:
            peaks, totals = terms.accumulate(
                peaks, totals, _only_terms(size, tile, terms.neutral(KIND), SHAPE), p, KIND
            )
    peak = peaks
    for axis in tl.static_range(2, -1, -1):
        if SHAPE[2][len(SHAPE[2]) - 3 + axis] and SHAPE[0][axis] > 1:
            peak = terms.leading_along(peak, axis, KIND)
    if terms.is_extreme(KIND):
        totals = terms.rescaled(totals, peaks, peak, p, KIND)
    return peak, _sum_terms(totals, SHAPE)


@triton.jit
def _share_of_work(
    program: tl.tensor, space: tl.tuple, steps: tl.tensor, share: tl.tensor, SHAPE: tl.constexpr
) -> tl.tuple:
    kept, split = _unravel(program, space[1], SHAPE, False)
    return (kept, split * share, tl.minimum(share, steps - split * share)), split


@triton.jit
def _results(scale: tl.tensor, total: tl.tensor, p: tl.tensor, KIND: tl.constexpr) -> tl.tuple:
    """The norm for the caller, the norm for backward, and the number of ties."""
    norm = terms.root(scale, total, tl.full((), p, tl.float64), KIND)
    return norm, norm, total


@triton.jit
def norm_kernel(
    ptrs: tl.tuple,
    space: tl.tuple,
    steps: tl.tensor,
    share: tl.tensor,
    outputs: tl.tensor,
    p: tl.tensor,
    KIND: tl.constexpr,
    REAL: tl.constexpr,
    SHAPE: tl.constexpr,
    ACCESS: tl.constexpr,
    PAIR: tl.constexpr,
    WRITES: tl.constexpr,
    INDEX: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """`ptrs` are the operands, then those of `_results` that WRITES names, or else the partial totals and scales."""
    work, split = _share_of_work(tl.program_id(0).to(INDEX), space, steps, share, SHAPE)
    tile = _tile(work[0], split * 0, space, SHAPE)
    above = tl.full((1, 1, 1), True, tl.int1)
    if len(PAIR) == 2:
        above = tile[1][PAIR[0]] < tile[1][PAIR[1]]
        needed = work[0][PAIR[0]] * SHAPE[0][PAIR[0]] + 1 < (work[0][PAIR[1]] + 1) * SHAPE[0][PAIR[1]]
        work = (work[0], work[1], tl.where(needed, work[2], 0))

    # Scaling costs a division a term, and few inputs need it. So sum without, and again with if the peak says so.
    real_p = tl.full((), p, REAL)
    scale, total = _walk(ptrs, space, work, real_p, real_p, False, KIND, SHAPE, ACCESS, ALIGNED)
    if terms.is_scaled(KIND):
        scale = terms.usable(scale)
        if tl.max(terms.out_of_range(scale, real_p, KIND).to(tl.int32)) > 0:
            total = _walk(ptrs, space, work, scale, real_p, True, KIND, SHAPE, ACCESS, ALIGNED)[1]
        elif KIND == "square":
            scale = tl.full(scale.shape, 1, REAL)
        else:
            total /= terms.power(scale, real_p, KIND)

    offsets, mask = _locate(tile, space, ACCESS[2], PAIR)
    if len(WRITES) == 0:
        for word in tl.static_range(2):
            base = ptrs[2 + word] + split * outputs
            store(base, offsets, scale if word else total, mask & above, ACCESS[2][1], ACCESS[2][2], False)
    else:
        results = _results(scale, total, p, KIND)
        for write in tl.static_range(len(WRITES)):
            store(ptrs[2 + write], offsets, results[WRITES[write]], mask & above, ACCESS[2][1], ACCESS[2][2], ALIGNED)


@triton.jit
def merge_kernel(
    ptrs: tl.tuple,
    splits: tl.tensor,
    outputs: tl.tensor,
    p: tl.tensor,
    KIND: tl.constexpr,
    WRITES: tl.constexpr,
    SPLITS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INDEX: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """From splits x outputs partial totals and scales to results. As KIND "sum" it also adds partial gradients."""
    REAL: tl.constexpr = ptrs[0].dtype.element_ty
    output = (tl.program_id(0).to(INDEX) * OUTPUTS + tl.arange(0, OUTPUTS))[None, :]
    top = tl.full((1, OUTPUTS), terms.neutral(KIND), REAL)
    total = tl.zeros_like(top)
    for tile in loop(tl.cdiv(splits, SPLITS)):
        split = (tile * SPLITS + tl.arange(0, SPLITS).to(INDEX))[:, None]
        inside = (split < splits) & (output < outputs)
        totals = tl.load(ptrs[0] + split * outputs + output, inside, other=0)
        scales = tl.load(ptrs[1] + split * outputs + output, inside, other=0)
        # An empty total has no scale to speak of.
        counts = inside if terms.is_extreme(KIND) else totals != 0
        higher = terms.leading(top, terms.leading_along(tl.where(counts, scales, terms.neutral(KIND)), 0, KIND), KIND)
        totals = terms.rescaled(totals, scales, higher, tl.full((), p, REAL), KIND)
        total = terms.rescaled(total, top, higher, tl.full((), p, REAL), KIND) + tl.sum(totals, 0, keep_dims=True)
        top = higher
    results = _results(top, total, p, KIND)
    for write in tl.static_range(len(WRITES)):
        target = ptrs[2 + write] + output
        tl.store(target, convert(results[WRITES[write]], target.dtype.element_ty), output < outputs)


@triton.jit
def _load_for_slope(
    ptrs: tl.tuple,
    tile: tl.tuple,
    space: tl.tuple,
    ACCESS: tl.constexpr,
    PAIR: tl.constexpr,
    TIES: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tuple:
    """Both operands, the incoming gradient, the norm and any ties."""
    loaded = (
        _load(ptrs[0], tile, space, ACCESS[0], (), ALIGNED),
        _load(ptrs[1], tile, space, ACCESS[1], (), ALIGNED),
        _load(ptrs[3], tile, space, ACCESS[3], PAIR, ALIGNED),
        _load(ptrs[4], tile, space, ACCESS[4], PAIR, ALIGNED),
    )
    if TIES:
        loaded += (_load(ptrs[5], tile, space, ACCESS[4], PAIR, ALIGNED),)
    return loaded


@triton.jit
def gradient_kernel(
    ptrs: tl.tuple,
    space: tl.tuple,
    steps: tl.tensor,
    share: tl.tensor,
    outputs: tl.tensor,
    p: tl.tensor,
    KIND: tl.constexpr,
    REAL: tl.constexpr,
    SHAPE: tl.constexpr,
    ACCESS: tl.constexpr,
    PAIR: tl.constexpr,
    TIES: tl.constexpr,
    SUMS: tl.constexpr,
    AHEAD: tl.constexpr,
    INDEX: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """The gradient of one operand, summed over the dims along which it is broadcast.

    `ptrs` are that operand, the other, its gradient (splits x outputs), the incoming gradient, the norm and the ties.
    A seventh takes the other operand's gradient in the same pass, which is possible if that one is not broadcast.
    With AHEAD each turn of the loop loads the next tile. Otherwise the compiler may wait for narrow loads one by one.
    """
    # Going backwards starts with what the forward pass left in L2.
    work, split = _share_of_work((tl.num_programs(0) - 1 - tl.program_id(0)).to(INDEX), space, steps, share, SHAPE)
    kept, first, count = work
    totals = tl.zeros((SHAPE[0][0], SHAPE[0][1], SHAPE[0][2]), REAL)
    if AHEAD:
        upcoming = _load_for_slope(ptrs, _tile(kept, first, space, SHAPE), space, ACCESS, PAIR, TIES, ALIGNED)
    # Around a loop the compiler keeps every address in registers, which leaves none for loads in flight.
    for step in loop(count if SUMS else 1):
        tile = _tile(kept, first + step, space, SHAPE)
        if AHEAD:
            loaded, later = upcoming, _tile(kept, first + tl.minimum(step + 1, count - 1), space, SHAPE)
            upcoming = _load_for_slope(ptrs, later, space, ACCESS, PAIR, TIES, ALIGNED)
        else:
            loaded = _load_for_slope(ptrs, tile, space, ACCESS, PAIR, TIES, ALIGNED)
        weight = convert(loaded[2], REAL)
        if TIES:
            weight /= tl.maximum(loaded[4], 1.0)
        difference = convert(loaded[0], REAL) - convert(loaded[1], REAL)
        gradient = terms.slope(difference, loaded[3], weight, tl.full((), p, REAL), KIND)
        if len(ptrs) == 7:
            offsets, mask = _locate(tile, space, ACCESS[5], ())
            store(ptrs[6], offsets, -gradient, mask, ACCESS[5][1], ACCESS[5][2], ALIGNED)
        totals += _only_terms(gradient, tile, 0.0, SHAPE)
    places, inside = _locate(_tile(kept, split * 0, space, SHAPE), space, ACCESS[2], ())
    store(ptrs[2] + split * outputs, places, _sum_terms(totals, SHAPE), inside, ACCESS[2][1], ACCESS[2][2], ALIGNED)
