"""Pure arithmetic on sizes and strides, shared by the planners."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

Ints = tuple[int, ...]
PLANS = 4096
"""How many results a cached planner remembers."""

# Tiles come from pure rules: autotuning would delay the first call, break graph capture and change the order of sums
# between runs. Tests lower these limits, and each family's own, so that small inputs reach every schedule.
MAX_TILE = 1 << 16
"""No tile has more elements."""
WIDE_FROM = 2**31 - 2**17
"""An index or an offset from here on needs 64 bits, once it is padded to a whole tile."""
VECTOR_BYTES = 16


class Dim(NamedTuple):
    """One dim of an iteration space, with the stride of each operand along it."""

    size: int
    strides: Ints


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(n: int) -> int:
    """The least power of two that is at least `n`."""
    return 1 << max(n - 1, 0).bit_length()


def extent_for(size: int, most: int, least: int = 32) -> int:
    """A tile's extent along a dim: at most `most`, and narrower, down to `least`, where over a quarter is padding."""
    extent = min(power_of_two(size), most)
    while extent > least and cdiv(size, extent) * extent * 3 > size * 4:
        extent //= 2
    return extent


def whole_sectors(itemsize: int) -> int:
    """How many neighbours a tile should write. Sectors that two programs share are slow, and cost more than padding."""
    return max(256 // max(itemsize, 2), 32)


def dense_strides(shape: Sequence[int]) -> Ints:
    return tuple(math.prod(max(size, 1) for size in shape[dim + 1 :]) for dim in range(len(shape)))


def dims_of(shape: Sequence[int], *strides: Sequence[int]) -> list[Dim]:
    """The dims of `shape`, last first."""
    return [Dim(size, tuple(each)) for size, *each in zip(shape, *strides, strict=True)][::-1]


def collapse(dims: Iterable[Dim], operands: int) -> list[Dim]:
    """Drop unit dims and join neighbours that every operand walks evenly. Fastest first, and never empty."""
    joined: list[Dim] = []
    for dim in dims:
        if dim.size == 1:
            continue
        if joined and dim.strides == tuple(stride * joined[-1].size for stride in joined[-1].strides):
            joined[-1] = Dim(joined[-1].size * dim.size, joined[-1].strides)
        else:
            joined.append(dim)
    return joined or [Dim(1, (0,) * operands)]


def count(dims: Iterable[Dim]) -> int:
    return math.prod(dim.size for dim in dims)


def fastest(dims: Sequence[Dim], operand: int) -> int | None:
    """Which of `dims` has the operand's smallest stride. None if it is constant along all of them."""
    moving = [(dim.strides[operand], at) for at, dim in enumerate(dims) if dim.size > 1 and dim.strides[operand]]
    return min(moving)[1] if moving else None


def vector_width(dims: Sequence[Dim], at: int, operand: int, most: int) -> int:
    """How many elements along `dims[at]` the operand can move in one aligned access. `most` is a power of two."""
    if dims[at].strides[operand] != 1:
        return 1
    others = (dim.strides[operand] for index, dim in enumerate(dims) if index != at and dim.size > 1)
    return math.gcd(most, dims[at].size, *others)


def needs_wide(dims: Sequence[Dim]) -> bool:
    reach = [sum((dim.size - 1) * dim.strides[operand] for dim in dims) for operand in range(len(dims[0].strides))]
    strides = [stride for dim in dims for stride in dim.strides]
    return max(count(dims), *reach, *strides) >= WIDE_FROM


def divisor(size: int) -> Ints:
    """`size` with the multiplier and shift by which `tiles.divide` avoids a division (Granlund and Montgomery)."""
    shift = (size - 1).bit_length()
    multiplier = (2**32 * (2**shift - size) // size + 1) % 2**32
    return size, multiplier - (multiplier >> 31 << 32), shift


def flattened(dims: Sequence[Dim]) -> tuple[int, tuple[Ints, ...], tuple[Ints, ...]]:
    """`dims` as one axis, in the form `tiles.offsets_along` takes: the count, the divisors, each operand's strides."""
    return count(dims), tuple(divisor(dim.size) for dim in dims), tuple(zip(*(d.strides for d in dims), strict=True))
