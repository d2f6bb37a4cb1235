"""A scan's tile, and how it is read and written.

A tile is outers x groups x inners, and each of its entries stands for a run of consecutive steps. A run is a tuple of
tensors, so it lies in one thread whatever layout Triton picks. Only the runs' totals cross threads, and reversing a run
or looking one step along it costs nothing. Triton's scan of a whole tile takes two to three times the instructions.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from tritongrad._core.tiles import load, store, together, widen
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
def in_order(run: tl.tuple, REVERSE: tl.constexpr) -> tl.tuple:
    """From the order of memory to the order of the scan, and back."""
    turned = ()
    for at in tl.static_range(len(run)):
        turned += (run[len(run) - 1 - at if REVERSE else at],)
    return turned


@triton.jit
def _is_inside(place: Place, at: tl.tensor) -> tl.tensor:
    return (at >= 0) & (at < place.length)


@triton.jit
def _locate(place: Place, at: tl.tensor, WIDTH: tl.constexpr, ACCESS: tl.constexpr) -> tl.tuple:
    """Offsets and a mask for each group's position `at`. For a WIDTH above 1, a last dim adds the next positions."""
    stride = place.step_strides[ACCESS.strides]
    offsets = place.starts[ACCESS.strides] + at * stride
    if WIDTH == 1:
        mask = place.lines & _is_inside(place, at)
    else:
        further = tl.arange(0, WIDTH).to(at.dtype)[None, None, None, :]
        offsets = offsets[:, :, :, None] + further * stride
        each = at[:, :, :, None] + further
        inside = tl.max_constancy((each >= 0) & (each < place.length), [1, 1, 1, tl.constexpr(ACCESS.vector)])
        mask = place.lines[:, :, :, None] & inside
    return offsets, mask


@triton.jit
def _load(place: Place, at: tl.tensor, WIDTH: tl.constexpr, READ: tl.constexpr, ALIGNED: tl.constexpr) -> tl.tensor:
    base = place.ptrs[READ.pointer]
    if READ.vector == 0 and READ.axis == INNER:
        offsets = place.outer_starts[READ.strides] + at * place.step_strides[READ.strides]
        loaded = load(base, offsets, place.outer_lines & _is_inside(place, at), READ.past_ends, STEP, 1, ALIGNED)
        loaded = tl.broadcast_to(loaded, (offsets.shape[0], offsets.shape[1], place.lines.shape[2]))
    else:
        offsets, mask = _locate(place, at, WIDTH, READ)
        VECTOR: tl.constexpr = WIDTH if READ.axis == STEP else READ.vector
        AXIS: tl.constexpr = READ.axis if WIDTH == 1 else 3
        loaded = load(base, offsets, mask, READ.past_ends, AXIS, VECTOR, ALIGNED)
    return loaded


@triton.jit
def _read(
    place: Place, low: tl.tensor, RUN: tl.constexpr, READ: tl.constexpr, REVERSE: tl.constexpr, ALIGNED: tl.constexpr
) -> tl.tuple:
    """The run whose lowest position is `low`, in the order of the scan."""
    SHIFT: tl.constexpr = -READ.ahead if REVERSE else READ.ahead
    run = ()
    if READ.outside or (READ.vector == 0 and READ.axis == STEP):
        only = _load(place, low * 0, 1, READ, ALIGNED)
        for at in tl.static_range(RUN):
            if SHIFT == 0:
                run += (only,)
            else:
                run += (tl.where(_is_inside(place, low + at + SHIFT) == READ.outside, READ.past_ends, widen(only)),)
    else:
        WIDTH: tl.constexpr = READ.vector if READ.axis == STEP else 1
        for at in tl.static_range(0, RUN, WIDTH):
            loaded = _load(place, low + at, WIDTH, READ, ALIGNED)
            run += (loaded,) if WIDTH == 1 else _apart(loaded)
        if SHIFT != 0:
            edge = (_load(place, low + (RUN if SHIFT > 0 else -1), 1, READ, ALIGNED),)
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
def write(place: Place, low: tl.tensor, run: tl.tuple, WRITE: tl.constexpr, ALIGNED: tl.constexpr) -> None:
    """`run` is in the order of memory."""
    if WRITE.outside:
        last, value = (place.length - 1) * WRITE.ahead - low, run[0]
        for at in tl.static_range(1, len(run)):
            value = tl.where(last == at, run[at], value)
        offsets, mask = place.starts[WRITE.strides] + tl.zeros_like(low), place.lines & (last >= 0) & (last < len(run))
        store(place.ptrs[WRITE.pointer], offsets, value, mask, WRITE.axis, WRITE.vector, ALIGNED)
    elif WRITE.axis == STEP and len(run) > 1:
        # One store for the tile, so that Triton deals it out again and every warp writes whole sectors.
        offsets, mask = _locate(place, low, len(run), WRITE)
        store(place.ptrs[WRITE.pointer], offsets, together(run), mask, 3, WRITE.vector, ALIGNED)
    else:
        for at in tl.static_range(len(run)):
            offsets, mask = _locate(place, low + at, 1, WRITE)
            store(place.ptrs[WRITE.pointer], offsets, run[at], mask, WRITE.axis, WRITE.vector, ALIGNED)


@triton.jit
def from_group(x: tl.tensor, group: tl.tensor) -> tl.tensor:
    """x[:, group, :] for every group, where -1 is the last."""
    # For a gather of more than one dim Triton would move the whole axis into one warp, and every run with it.
    outer, inner = tl.arange(0, x.shape[0])[:, None, None], tl.arange(0, x.shape[2])[None, None, :]
    index = tl.broadcast_to((outer * x.shape[1] + (group & (x.shape[1] - 1))) * x.shape[2] + inner, x.shape)
    return tl.reshape(tl.gather(tl.reshape(x, (x.numel,)), tl.reshape(index, (x.numel,)), 0), x.shape)
