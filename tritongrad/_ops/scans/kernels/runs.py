"""A scan's tile, and how it is read and written.

A tile is outers x groups x inners, and each of its entries stands for a run of consecutive steps. A run is a tuple of
tensors, so it lies in one thread whatever layout Triton picks. Only the runs' totals cross threads, and reversing a run
or looking one step along it costs nothing. Triton's scan of a whole tile takes two to three times the instructions.

A whole run is one access, with two more axes: its vectors, and the numbers within a vector. One of Triton's passes
takes time in proportion to a kernel's accesses times the square of its size, so an access for each step is slow to
compile.

A complex element is a pair of tensors.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from tritongrad._core.tiles import FIRST_LEADS, load, paired, store, together, unpaired
from tritongrad._ops.scans.kernels.states import choose, unless
from tritongrad._ops.scans.plan import tiling


@dataclass(frozen=True)
class Access:
    """How the kernel reads or writes one tensor. A write to pointer -1 is left out."""

    pointer: int
    strides: int
    """Which set of strides it has."""
    axis: int
    """Its fastest: outer, step or inner."""
    vector: int
    """0 if one element stands for the whole of that axis, as where the tensor is broadcast."""
    ahead: int
    """How many steps a read looks ahead, in the direction of the scan."""
    past_ends: int
    """What a read finds there."""
    outside: bool
    """Whether the tensor is one step that lies past the ends. A read then finds 0 everywhere else.

    A write keeps the scan's last step alone, and its `ahead` is 1 if that is the highest position.
    """
    parts: int
    """How many numbers an element is in memory. A complex128 is two, and a complex64 is one word of 64 bits."""
    is_complex: bool
    conjugate: bool = False
    constant: bool = False
    """Whether it is the same at every step."""
    shared: bool = False
    """Whether another read takes the same tensor, so that both had better load the same run."""
    staged: bool = False
    """Whether it goes through shared memory. A whole run would lie together there, so each vector is a load."""


class Place(NamedTuple):
    """Where a program's lines lie."""

    ptrs: tl.tuple
    starts: tl.tuple
    """For each set of strides, the offset of each line."""
    step_strides: tl.tuple
    lines: tl.tensor
    """Which lines exist."""
    length: tl.tensor
    outer_starts: tl.tuple
    outer_lines: tl.tensor
    """The same for the first line of each outer."""


STEP, INNER = tl.constexpr(tiling.STEP), tl.constexpr(tiling.INNER)
LEAD = tl.constexpr(0 if FIRST_LEADS else 4)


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


@triton.constexpr_function
def unsigned(dtype: tl.dtype) -> tl.dtype:
    return tl.dtype(f"uint{dtype.primitive_bitwidth}")


@triton.jit
def in_order(run: tl.tuple, REVERSE: tl.constexpr) -> tl.tuple:
    """From the order of memory to the order of the scan, and back."""
    turned = ()
    for at in tl.static_range(len(run)):
        turned += (run[len(run) - 1 - at if REVERSE else at],)
    return turned


@triton.jit
def _is_inside(place: Place, at: tl.tensor) -> tl.tensor:
    return at.to(unsigned(at.dtype)) < tl.cast(place.length, unsigned(at.dtype))


@triton.constexpr_function
def _axis(rank: int, access: Access, inners: int, width: int) -> int:
    """The axis that gets threads at this `rank`. The run's vectors come last, when no threads are left."""
    if access.axis == tiling.STEP and inners == 1:
        tile = [2, 1, 0]  # Triton's default. With an equal layout under another name, it computes some things twice
    else:
        tile = [access.axis, *((0, 1, 2) if FIRST_LEADS else (2, 1, 0))]
    return list(dict.fromkeys([4] * (width > 1) + tile + [4, 3]))[rank]


@triton.constexpr_function
def _rank(axis: int, access: Access, inners: int) -> int:
    return [_axis(rank, access, inners, 1) for rank in range(3)].index(axis)


@triton.jit
def _arranged(x: tl.tensor, ACCESS: tl.constexpr, INNERS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """With its axes in the order in which Triton deals out threads."""
    return tl.permute(x, [_axis(at if FIRST_LEADS else 4 - at, ACCESS, INNERS, WIDTH) for at in (0, 1, 2, 3, 4)])


@triton.jit
def _vector(x: tl.tensor, AT: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    """The numbers in one vector of a run, whose axes go from the slowest to the fastest. It takes no instruction."""
    if x.shape[0] > 1:  # `tl.split` would give a layout that Triton's scan cannot take
        chosen = tl.arange(0, x.shape[0])[:, None, None, None, None] == AT
        bits = tl.where(chosen, x.to(unsigned(x.dtype), bitcast=True), 0)
        x = tl.sum(bits, 0, keep_dims=True, dtype=bits.dtype).to(x.dtype, bitcast=True)
    if WIDTH == 1:
        numbers = (tl.reshape(x, (x.shape[2], x.shape[3], x.shape[4])),)
    else:
        numbers = _apart(tl.reshape(x, (x.shape[1], x.shape[2], x.shape[3], WIDTH)))
    return numbers


@triton.jit
def _locate(place: Place, low: tl.tensor, COUNT: tl.constexpr, WIDTH: tl.constexpr, ACCESS: tl.constexpr) -> tl.tuple:
    """Offsets and a mask for COUNT positions from each group's `low` on, in vectors of WIDTH."""
    PARTS: tl.constexpr = ACCESS.parts
    numbers, stride = tl.arange(0, WIDTH * PARTS), place.step_strides[ACCESS.strides]
    further = (tl.arange(0, COUNT // WIDTH)[:, None] * WIDTH + numbers[None, :] // PARTS).to(low.dtype)
    further = further[None, None, None, :, :]
    offsets = (place.starts[ACCESS.strides] + low * stride)[:, :, :, None, None] + further * stride
    if PARTS == 2:
        offsets = offsets.to(tl.int64) * 2 + numbers % 2
    UNSIGNED: tl.constexpr = unsigned(low.dtype)  # as in `_is_inside`, on whose result a hint would be lost
    inside = (low[:, :, :, None, None] + further).to(UNSIGNED) < tl.cast(place.length, UNSIGNED)
    if WIDTH * PARTS > 1:
        inside = tl.max_constancy(inside, [1, 1, 1, 1, (ACCESS.vector if WIDTH > 1 else 1) * PARTS])
    return offsets, place.lines[:, :, :, None, None] & inside


@triton.jit
def _load(place: Place, low: tl.tensor, COUNT: tl.constexpr, READ: tl.constexpr, ALIGNED: tl.constexpr) -> tl.tuple:
    """The elements at COUNT positions from each group's `low` on."""
    PARTS: tl.constexpr = READ.parts
    WIDTH: tl.constexpr = READ.vector if READ.axis == STEP and COUNT > 1 else 1
    VECTOR: tl.constexpr = WIDTH * PARTS if READ.axis == STEP or PARTS == 2 else max(READ.vector, 1)
    INNERS: tl.constexpr = place.lines.shape[2]
    offsets, mask = _locate(place, low, COUNT, WIDTH, READ)
    offsets, mask = _arranged(offsets, READ, INNERS, WIDTH * PARTS), _arranged(mask, READ, INNERS, WIDTH * PARTS)
    # torch aligns a complex element to its whole size.
    x = load(place.ptrs[READ.pointer], offsets, mask, READ.past_ends, LEAD, VECTOR, ALIGNED or VECTOR == PARTS)
    if FIRST_LEADS:  # a reshape keeps the layout only where that is row-major
        x = tl.permute(x, (4, 3, 2, 1, 0))
    elements = ()
    for vector in tl.static_range(COUNT // WIDTH):
        numbers = _vector(x, vector, WIDTH * PARTS)
        numbers = [tl.permute(each, [2 - _rank(axis, READ, INNERS) for axis in (0, 1, 2)]) for each in numbers]
        for at in tl.static_range(0, WIDTH * PARTS, PARTS):
            if PARTS == 2:
                elements += ((numbers[at], numbers[at + 1]),)
            else:
                elements += (unpaired(numbers[at]) if READ.is_complex else numbers[at],)
    return elements


@triton.jit
def _load_run(place: Place, low: tl.tensor, RUN: tl.constexpr, READ: tl.constexpr, ALIGNED: tl.constexpr) -> tl.tuple:
    COUNT: tl.constexpr = RUN if not READ.staged else READ.vector if READ.axis == STEP else 1
    run = ()
    for at in tl.static_range(0, RUN, COUNT):
        run += _load(place, low + at, COUNT, READ, ALIGNED)
    return run


@triton.jit
def _load_for_all_lines(place: Place, at: tl.tensor, READ: tl.constexpr) -> tl.tensor:
    """One element for each outer and group. That is too few for a layout of its own, so each thread loads it."""
    offsets = place.outer_starts[READ.strides] + at * place.step_strides[READ.strides]
    mask = place.outer_lines & _is_inside(place, at)
    loaded = load(place.ptrs[READ.pointer], offsets, mask, READ.past_ends, STEP, 1, False)
    return tl.broadcast_to(loaded, (offsets.shape[0], offsets.shape[1], place.lines.shape[2]))


@triton.jit
def _read(
    place: Place, low: tl.tensor, RUN: tl.constexpr, READ: tl.constexpr, REVERSE: tl.constexpr, ALIGNED: tl.constexpr
) -> tl.tuple:
    """The run whose lowest position is `low`, in the order of the scan."""
    SHIFT: tl.constexpr = -READ.ahead if REVERSE else READ.ahead
    ALL_LINES: tl.constexpr = READ.vector == 0 and READ.axis == INNER and not READ.is_complex
    run = ()
    if READ.outside or READ.constant:
        only = _load_for_all_lines(place, low * 0, READ) if ALL_LINES else _load(place, low * 0, 1, READ, ALIGNED)[0]
        for at in tl.static_range(RUN):
            if SHIFT == 0:
                run += (only,)
            else:
                run += (unless(_is_inside(place, low + at + SHIFT) == READ.outside, READ.past_ends, only),)
    elif ALL_LINES:
        for at in tl.static_range(RUN):
            run += (_load_for_all_lines(place, low + (at + SHIFT), READ),)
    elif SHIFT == 0 or RUN == 1 or not (READ.shared or (READ.axis == STEP and READ.vector > 1)):
        run = _load_run(place, low + SHIFT, RUN, READ, ALIGNED)
    else:
        run, edge = (
            _load_run(place, low, RUN, READ, ALIGNED),
            _load(place, low + (RUN if SHIFT > 0 else -1), 1, READ, ALIGNED),
        )
        run = run[1:] + edge if SHIFT > 0 else edge + run[: RUN - 1]
    return in_order(run, REVERSE)


@triton.jit
def read_all(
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
def _numbers(element: tl.tensor, WRITE: tl.constexpr) -> tl.tuple:
    """What stands for an element in memory. Real memory takes the real part."""
    if isinstance(element, tl.tensor):
        numbers = (element,)
    elif WRITE.is_complex and WRITE.parts == 1:
        numbers = (paired(element[0].to(tl.float32), element[1].to(tl.float32)),)
    else:
        numbers = element[: WRITE.parts]
    return numbers


@triton.jit
def write(place: Place, low: tl.tensor, run: tl.tuple, WRITE: tl.constexpr, ALIGNED: tl.constexpr) -> None:
    """`run` is in the order of memory."""
    PARTS: tl.constexpr = WRITE.parts
    COUNT: tl.constexpr = 1 if WRITE.outside else len(run)
    # With the whole run along the fastest axis, Triton deals it out again, and every warp writes whole sectors.
    WIDTH: tl.constexpr = COUNT if WRITE.axis == STEP else 1
    VECTOR: tl.constexpr = (WRITE.vector if WIDTH > 1 or WRITE.axis != STEP else 1) * PARTS
    numbers = _numbers(run[0], WRITE)
    if WRITE.outside:
        last = (place.length - 1) * WRITE.ahead - low
        for at in tl.static_range(1, len(run)):
            numbers = choose(last == at, _numbers(run[at], WRITE), numbers)
        offsets, mask = _locate(place, low * 0, 1, 1, WRITE)
        mask &= ((last >= 0) & (last < len(run)))[:, :, :, None, None]
    else:
        for at in tl.static_range(1, len(run)):
            numbers += _numbers(run[at], WRITE)
        offsets, mask = _locate(place, low, COUNT, WIDTH, WRITE)
    x = together(numbers)
    x = tl.reshape(x, (x.shape[0], x.shape[1], x.shape[2], COUNT // WIDTH, WIDTH * PARTS))
    offsets, x, mask = [_arranged(each, WRITE, offsets.shape[2], WIDTH * PARTS) for each in (offsets, x, mask)]
    store(place.ptrs[WRITE.pointer], offsets, x, mask, LEAD, VECTOR, ALIGNED or VECTOR == PARTS)


@triton.jit
def from_group(x: tl.tensor, group: tl.tensor) -> tl.tensor:
    """x[:, group, :] for every group, where -1 is the last."""
    # For a gather of more than one dim Triton would move the whole axis into one warp, and every run with it.
    outer, inner = tl.arange(0, x.shape[0])[:, None, None], tl.arange(0, x.shape[2])[None, None, :]
    index = tl.broadcast_to((outer * x.shape[1] + (group & (x.shape[1] - 1))) * x.shape[2] + inner, x.shape)
    return tl.reshape(tl.gather(tl.reshape(x, (x.numel,)), tl.reshape(index, (x.numel,)), 0), x.shape)
