"""The kernels for a norm over some dims of a broadcast difference. Nothing of the broadcast shape is stored.

The last three dims of a `Space` are the axes of the tile, and any others go one position at a time. Programs divide the
kept dims, and a loop walks the reduced ones.
Where there are few outputs that loop is split between programs, and their partial results are merged in a fixed order.

An operand is loaded only along the axes on which it moves, so in an outer product each value is fetched once per tile.
"""

# Triton grows tuples in unrolled loops, which mypy cannot type.
# mypy: disable-error-code="assignment, var-annotated"

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from tritongrad._core.tiles import below, convert, divide, load, loop, store
from tritongrad._ops.distances.kernels import terms


@dataclass(frozen=True)
class Tiling:
    extents: tuple[int, ...]
    widest: tuple[int, ...]
    """The widest access along each axis."""
    reduced: tuple[bool, ...]
    """For every dim."""
    lead: int
    """The dim to go through first."""


@dataclass(frozen=True)
class Access:
    """How a kernel reads or writes one tensor."""

    strides: int
    """Which set of strides it has."""
    axis: int
    """Its fastest."""
    vector: int
    moves: tuple[bool, ...]
    """Along each axis."""
    rows: int | None = None
    """With `columns`, the axes of a symmetric matrix of which the tensor holds the upper triangle, row by row."""
    columns: int | None = None


A, B, TARGET, INCOMING, NORM, B_TARGET = map(tl.constexpr, range(6))
"""The places in a kernel's ACCESS. Only the gradient has the last three."""


class Space(NamedTuple):
    """Slowest dim first."""

    sizes: tl.tuple
    tiles: tl.tuple
    """How many there are along each dim, as divisors."""
    strides: tl.tuple
    """A set for each tensor."""


class Position(NamedTuple):
    """Where a tile lies."""

    numbers: tl.tuple
    """Its number along every dim."""
    indices: tl.tuple
    """Along each of its axes."""
    inside: tl.tuple
    """Which of those exist."""


class Work(NamedTuple):
    """A program's tile of the kept dims, and its steps through the reduced ones."""

    kept: tl.tuple
    first: tl.tensor
    steps: tl.tensor


@triton.jit
def _unravel(n: tl.tensor, tiles: tl.tuple, TILING: tl.constexpr, REDUCED: tl.constexpr) -> tl.tuple:
    """The n-th tile of the reduced or the kept dims, as a number for every dim, and what is left of n."""
    lead = n * 0
    if TILING.reduced[TILING.lead] == REDUCED:
        rest = divide(n, tiles[TILING.lead])
        lead, n = n - rest * tiles[TILING.lead][0], rest
    numbers = ()
    for dim in tl.static_range(len(tiles) - 1, -1, -1):
        if dim == TILING.lead:
            numbers = (lead,) + numbers
        elif TILING.reduced[dim] == REDUCED:
            rest = divide(n, tiles[dim])
            numbers = (n - rest * tiles[dim][0],) + numbers
            n = rest
        else:
            numbers = (n * 0,) + numbers
    return numbers, n


@triton.constexpr_function
def _is_summed(tiling: Tiling, axis: int) -> bool:
    return tiling.reduced[axis - 3] and tiling.extents[axis] > 1


@triton.jit
def _spread(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    return x[:, None, None] if AXIS == 0 else x[None, :, None] if AXIS == 1 else x[None, None, :]


@triton.jit
def _tile(kept: tl.tuple, step: tl.tensor, space: Space, TILING: tl.constexpr) -> Position:
    reduced, _ = _unravel(step, space.tiles, TILING, True)
    OTHERS: tl.constexpr = len(kept) - 3
    numbers, positions, inside = (), (), ()
    for dim in tl.static_range(len(kept)):
        numbers += (reduced[dim] if TILING.reduced[dim] else kept[dim],)
    for axis in tl.static_range(3):
        along = numbers[OTHERS + axis] * TILING.extents[axis] + tl.arange(0, TILING.extents[axis])
        positions += (_spread(along, axis),)
        inside += (_spread(below(along, space.sizes[OTHERS + axis], TILING.widest[axis]), axis),)
    return Position(numbers, positions, inside)


@triton.jit
def _locate(tile: Position, space: Space, ACCESS: tl.constexpr) -> tl.tuple:
    """Offsets and a mask."""
    numbers, positions, inside = tile.numbers, tile.indices, tile.inside
    strides = space.strides[ACCESS.strides]
    OTHERS: tl.constexpr = len(numbers) - 3
    if ACCESS.rows is not None:
        row, column = positions[ACCESS.rows], positions[ACCESS.columns]
        low, high = tl.minimum(row, column), tl.maximum(row, column)
        offsets = ((low * (2 * space.sizes[ACCESS.rows] - low - 3) >> 1) + high - 1) * strides[ACCESS.columns]
        mask = inside[ACCESS.rows] & inside[ACCESS.columns] & (low < high)
    else:
        offsets = tl.zeros((1, 1, 1), numbers[0].dtype)
        mask = tl.full((1, 1, 1), True, tl.int1)
        for dim in tl.static_range(OTHERS):
            offsets += numbers[dim] * strides[dim]
        for axis in tl.static_range(3):
            if ACCESS.moves[axis]:
                offsets += positions[axis] * strides[OTHERS + axis]
                mask &= inside[axis]
    return offsets, mask


@triton.jit
def _load(base: tl.tensor, tile: Position, space: Space, ACCESS: tl.constexpr, ALIGNED: tl.constexpr) -> tl.tensor:
    offsets, mask = _locate(tile, space, ACCESS)
    return load(base, offsets, mask, 0, ACCESS.axis, ACCESS.vector, ALIGNED)


@triton.jit
def _only_terms(x: tl.tensor, tile: Position, padding: tl.constexpr, TILING: tl.constexpr) -> tl.tensor:
    """x as a whole tile, with `padding` past the end of each reduced axis."""
    for axis in tl.static_range(3):
        if _is_summed(TILING, axis):
            x = tl.where(tile.inside[axis], x, padding)
    return tl.broadcast_to(x, TILING.extents)


@triton.jit
def _sum_terms(x: tl.tensor, TILING: tl.constexpr) -> tl.tensor:
    # The fastest axis goes first, so that little is left to cross warps through shared memory.
    for axis in tl.static_range(2, -1, -1):
        if _is_summed(TILING, axis):
            x = tl.sum(x, axis, keep_dims=True)
    return x


@triton.jit
def _walk(
    ptrs: tl.tuple,
    space: Space,
    work: Work,
    scale: tl.tensor,
    p: tl.tensor,
    SCALED: tl.constexpr,
    METHOD: tl.constexpr,
    TILING: tl.constexpr,
    ACCESS: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tuple:
    """The peak and the total over this program's `work`."""
    peaks = tl.full(TILING.extents, terms.neutral(METHOD), p.dtype)
    totals = tl.zeros_like(peaks)
    for step in loop(work.steps):
        tile = _tile(work.kept, work.first + step, space, TILING)
        a = convert(_load(ptrs[0], tile, space, ACCESS[A], ALIGNED), p.dtype)
        size = tl.abs(a - convert(_load(ptrs[1], tile, space, ACCESS[B], ALIGNED), p.dtype))
        if SCALED:
            size /= scale
        if terms.is_extreme(METHOD):
            # Padding must not count as a tie.
            there = _only_terms(tl.full((1, 1, 1), True, tl.int1), tile, False, TILING)
            new_peaks, new_totals = terms.accumulate(peaks, totals, size, p, METHOD)
            peaks, totals = tl.where(there, new_peaks, peaks), tl.where(there, new_totals, totals)
        else:
            peaks, totals = terms.accumulate(
                peaks, totals, _only_terms(size, tile, terms.neutral(METHOD), TILING), p, METHOD
            )
    peak = peaks
    for axis in tl.static_range(2, -1, -1):
        if _is_summed(TILING, axis):
            peak = terms.leading_along(peak, axis, METHOD)
    if terms.is_extreme(METHOD):
        totals = terms.rescaled(totals, peaks, peak, p, METHOD)
    return peak, _sum_terms(totals, TILING)


@triton.jit
def _share_of_work(
    program: tl.tensor, space: Space, steps: tl.tensor, share: tl.tensor, TILING: tl.constexpr
) -> tl.tuple:
    kept, split = _unravel(program, space.tiles, TILING, False)
    return Work(kept, split * share, tl.minimum(share, steps - split * share)), split


@triton.jit
def _results(scale: tl.tensor, total: tl.tensor, p: tl.tensor, METHOD: tl.constexpr) -> tl.tuple:
    """The norm for the caller, the norm for backward, and the number of ties."""
    norm = terms.root(scale, total, tl.full((), p, tl.float64), METHOD)
    return norm, norm, total


@triton.jit
def norm_kernel(
    ptrs: tl.tuple,
    dims: tl.tuple,
    steps: tl.tensor,
    share: tl.tensor,
    outputs: tl.tensor,
    p: tl.tensor,
    METHOD: tl.constexpr,
    REAL: tl.constexpr,
    TILING: tl.constexpr,
    ACCESS: tl.constexpr,
    WRITES: tl.constexpr,
    INDEX: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """`ptrs` are the operands, then those of `_results` that WRITES names, or else the partial totals and scales."""
    space = Space(*dims)
    work, split = _share_of_work(tl.program_id(0).to(INDEX), space, steps, share, TILING)
    tile = _tile(work.kept, split * 0, space, TILING)
    RESULT: tl.constexpr = ACCESS[TARGET]
    above = tl.full((1, 1, 1), True, tl.int1)
    if RESULT.rows is not None:
        above = tile.indices[RESULT.rows] < tile.indices[RESULT.columns]
        top = work.kept[RESULT.rows] * TILING.extents[RESULT.rows]
        needed = top + 1 < (work.kept[RESULT.columns] + 1) * TILING.extents[RESULT.columns]
        work = Work(work.kept, work.first, tl.where(needed, work.steps, 0))

    # Scaling costs a division a term, and few inputs need it. So sum without, and again with if the peak says so.
    real_p = tl.full((), p, REAL)
    scale, total = _walk(ptrs, space, work, real_p, real_p, False, METHOD, TILING, ACCESS, ALIGNED)
    if terms.is_scaled(METHOD):
        scale = terms.usable(scale)
        if tl.max(terms.out_of_range(scale, real_p, METHOD).to(tl.int32)) > 0:
            total = _walk(ptrs, space, work, scale, real_p, True, METHOD, TILING, ACCESS, ALIGNED)[1]
        elif METHOD == "square":
            scale = tl.full(scale.shape, 1, REAL)
        else:
            total /= terms.power(scale, real_p, METHOD)

    offsets, mask = _locate(tile, space, RESULT)
    if len(WRITES) == 0:
        for word in tl.static_range(2):
            base = ptrs[2 + word] + split * outputs
            store(base, offsets, scale if word else total, mask & above, RESULT.axis, RESULT.vector, False)
    else:
        results = _results(scale, total, p, METHOD)
        for write in tl.static_range(len(WRITES)):
            store(ptrs[2 + write], offsets, results[WRITES[write]], mask & above, RESULT.axis, RESULT.vector, ALIGNED)


@triton.jit
def merge_kernel(
    ptrs: tl.tuple,
    splits: tl.tensor,
    outputs: tl.tensor,
    p: tl.tensor,
    METHOD: tl.constexpr,
    WRITES: tl.constexpr,
    SPLITS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INDEX: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """From splits x outputs partial totals and scales to results. As METHOD "sum" it also adds partial gradients."""
    REAL: tl.constexpr = ptrs[0].dtype.element_ty
    output = (tl.program_id(0).to(INDEX) * OUTPUTS + tl.arange(0, OUTPUTS))[None, :]
    top = tl.full((1, OUTPUTS), terms.neutral(METHOD), REAL)
    total = tl.zeros_like(top)
    for tile in loop(tl.cdiv(splits, SPLITS)):
        split = (tile * SPLITS + tl.arange(0, SPLITS).to(INDEX))[:, None]
        inside = (split < splits) & (output < outputs)
        totals = tl.load(ptrs[0] + split * outputs + output, inside, other=0)
        scales = tl.load(ptrs[1] + split * outputs + output, inside, other=0)
        # An empty total has no scale to speak of.
        counts = inside if terms.is_extreme(METHOD) else totals != 0
        highest = terms.leading_along(tl.where(counts, scales, terms.neutral(METHOD)), 0, METHOD)
        higher = terms.leading(top, highest, METHOD)
        totals = terms.rescaled(totals, scales, higher, tl.full((), p, REAL), METHOD)
        total = terms.rescaled(total, top, higher, tl.full((), p, REAL), METHOD) + tl.sum(totals, 0, keep_dims=True)
        top = higher
    results = _results(top, total, p, METHOD)
    for write in tl.static_range(len(WRITES)):
        target = ptrs[2 + write] + output
        tl.store(target, convert(results[WRITES[write]], target.dtype.element_ty), output < outputs)


@triton.jit
def _load_for_gradient(
    ptrs: tl.tuple, tile: Position, space: Space, ACCESS: tl.constexpr, TIES: tl.constexpr, ALIGNED: tl.constexpr
) -> tl.tuple:
    """Both operands, the incoming gradient, the norm and any ties."""
    loaded = (
        _load(ptrs[0], tile, space, ACCESS[A], ALIGNED),
        _load(ptrs[1], tile, space, ACCESS[B], ALIGNED),
        _load(ptrs[3], tile, space, ACCESS[INCOMING], ALIGNED),
        _load(ptrs[4], tile, space, ACCESS[NORM], ALIGNED),
    )
    if TIES:
        loaded += (_load(ptrs[5], tile, space, ACCESS[NORM], ALIGNED),)
    return loaded


@triton.jit
def gradient_kernel(
    ptrs: tl.tuple,
    dims: tl.tuple,
    steps: tl.tensor,
    share: tl.tensor,
    outputs: tl.tensor,
    p: tl.tensor,
    METHOD: tl.constexpr,
    REAL: tl.constexpr,
    TILING: tl.constexpr,
    ACCESS: tl.constexpr,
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
    space = Space(*dims)
    # Going backwards starts with what the forward pass left in L2.
    work, split = _share_of_work((tl.num_programs(0) - 1 - tl.program_id(0)).to(INDEX), space, steps, share, TILING)
    kept, first, count = work.kept, work.first, work.steps
    totals = tl.full(TILING.extents, 0, REAL)
    if AHEAD:
        upcoming = _load_for_gradient(ptrs, _tile(kept, first, space, TILING), space, ACCESS, TIES, ALIGNED)
    # Around a loop the compiler keeps every address in registers, which leaves none for loads in flight.
    for step in loop(count if SUMS else 1):
        tile = _tile(kept, first + step, space, TILING)
        if AHEAD:
            loaded, later = upcoming, _tile(kept, first + tl.minimum(step + 1, count - 1), space, TILING)
            upcoming = _load_for_gradient(ptrs, later, space, ACCESS, TIES, ALIGNED)
        else:
            loaded = _load_for_gradient(ptrs, tile, space, ACCESS, TIES, ALIGNED)
        a, b, incoming, norm = loaded[:4]
        weight = convert(incoming, REAL)
        if TIES:
            weight /= tl.maximum(loaded[4], 1.0)
        # A weight of zero gives zero, so one selection for each term also clears the padding.
        for axis in tl.static_range(3):
            if _is_summed(TILING, axis):
                weight = tl.where(tile.inside[axis], weight, 0.0)
        gradient = terms.derivative(convert(a, REAL) - convert(b, REAL), norm, weight, tl.full((), p, REAL), METHOD)
        if len(ptrs) == 7:
            offsets, mask = _locate(tile, space, ACCESS[B_TARGET])
            store(ptrs[6], offsets, -gradient, mask, ACCESS[B_TARGET].axis, ACCESS[B_TARGET].vector, ALIGNED)
        totals += gradient
    places, inside = _locate(_tile(kept, split * 0, space, TILING), space, ACCESS[TARGET])
    base, sums = ptrs[2] + split * outputs, _sum_terms(totals, TILING)
    store(base, places, sums, inside, ACCESS[TARGET].axis, ACCESS[TARGET].vector, ALIGNED)
