"""How a reduction is tiled and accessed. That is worked out on rounded sizes, once for all layouts that round alike.

The rounded layout claims no more than any of the real ones: it joins two dims, or allows a vector, only where each of
them does.
"""

import functools
import math
from typing import NamedTuple

from tritongrad._core import layout
from tritongrad._core.layout import PLANS, Dim, Ints, cdiv
from tritongrad._ops.distances.kernels import reductions
from tritongrad._ops.distances.plan.tiling import TARGET, leading_dim, size_of, tile_for

Pattern = tuple[tuple[int, int], ...]
"""The dims along which an operand moves, fastest first. Each has 0 if it follows the last evenly, or its alignment."""


def pattern_of(shape: Ints, strides: Ints) -> Pattern:
    pattern, even = [], 1
    for stride, dim in sorted(zip(strides, range(len(shape)), strict=True)):
        if stride and shape[dim] > 1:
            pattern.append((dim, 0 if stride == even else layout.coarse(stride)))
            even = stride * shape[dim]
    return tuple(pattern)


def strides_like(shape: Ints, pattern: Pattern | None) -> Ints:
    """The strides of a rounded shape. With no pattern, they are row-major."""
    if pattern is None:
        return layout.dense_strides(shape)
    strides, even = [0] * len(shape), 1
    for dim, alignment in pattern:
        strides[dim] = (even // 32 + 1) * 32 + alignment if alignment else even
        even = strides[dim] * shape[dim]
    return tuple(strides)


@functools.lru_cache(PLANS)
def round_finely(size: int) -> int:
    """The rounded size in a large problem. It is as well aligned as the real one."""
    if size <= 32:
        return size
    return cdiv(layout.rounded_up(size), 16) * 16 - {16: 0, 4: 4, 1: 1}[layout.coarse(size)]


@functools.lru_cache(PLANS)
def round_coarsely(size: int) -> int:
    """The rounded size in a small problem. It is odd, so that no access has a vector."""
    return 1 if size == 1 else 3 if size <= 4 else 31 if size <= 32 else 255 if size <= 256 else 2047


class Schedule(NamedTuple):
    """For each dim of a kernel's `Space`, slowest first, and then for the kernel."""

    members: tuple[Ints, ...]
    """The dims of the broadcast shape that it joins, fastest first."""
    extents: Ints
    tiling: reductions.Tiling
    accesses: tuple[reductions.Access, ...]
    warps: int
    streaming: bool


def _accesses(dims: list[Dim], extents: list[int], triangular: Ints, most: int) -> list[reductions.Access]:
    """With vectors of at most `most` elements."""
    axes = [dim if extent > 1 else Dim(1, dim.strides) for dim, extent in zip(dims[-3:], extents[-3:], strict=True)]
    # The triangle's rows are its slower axis.
    pair = tuple(sorted(range(3), key=lambda axis: -dims[axis].strides[triangular[-1]])[:2]) if triangular else ()

    def access(operand: int) -> reductions.Access:
        axis, vector = layout.fastest(axes, operand), 1
        if axis is not None and operand not in triangular:
            vector = layout.vector_width(dims, len(dims) - 3 + axis, operand, min(most, extents[axis - 3]))
        moves = tuple(dim.strides[operand] > 0 for dim in axes)
        return reductions.Access(operand, 2 if axis is None else axis, vector, moves, *pair * (operand in triangular))

    return list(map(access, range(len(dims[0].strides))))


def schedule_for(shape: Ints, strides: list[Ints], pairs: bool, triangular: Ints, itemsize: int) -> Schedule:
    """For operands with these `strides` along a rounded `shape`. The `triangular` ones hold an upper triangle."""
    operands, apart = len(strides), layout.dims_of(shape, *strides)
    # Rows against rows keep one order, whichever side has more of them.
    larger = 0 if pairs and min(shape[-3:-1]) >= 8 else max((0, 1), key=lambda operand: size_of(apart, operand))
    order = sorted(
        (dim for dim in reversed(range(len(shape))) if shape[dim] > 1),
        key=lambda dim: apart[~dim].strides[larger] or apart[~dim].strides[1 - larger] or math.inf,
    )
    dims = layout.collapse([apart[~dim] for dim in order], operands)
    members: list[Ints] = []
    for dim in dims:
        taken = next(n for n in range(len(order) + 1) if math.prod(shape[at] for at in order[:n]) == dim.size)
        members, order = [*members, tuple(order[:taken])], order[taken:]
    tile, warps, streaming = tile_for(dims, larger, itemsize)
    if triangular:  # the kernel finds a pair's place from the axes of its tile
        tile = tile | {at: 1 for at in range(len(dims)) if at not in tile}

    places = [*tile, *[-1] * (3 - len(tile)), *(at for at in range(len(dims)) if at not in tile)][::-1]
    dims = [dims[at] if at >= 0 else Dim(1, (0,) * operands) for at in places]
    extents = [tile.get(at, 1) for at in places]
    accesses = _accesses(dims, extents, triangular, max(layout.VECTOR_BYTES // itemsize, 1))
    widest = tuple(max([1, *(each.vector for each in accesses if each.axis == axis)]) for axis in range(3))
    reduced = tuple(dim.strides[TARGET] == 0 for dim in dims)
    lead = leading_dim(dims, [cdiv(dim.size, extent) for dim, extent in zip(dims, extents, strict=True)])
    tiling = reductions.Tiling(tuple(extents[-3:]), widest, reduced, lead)
    joined = tuple(members[at] if at >= 0 else () for at in places)
    return Schedule(joined, tuple(extents), tiling, tuple(accesses), warps, streaming)
