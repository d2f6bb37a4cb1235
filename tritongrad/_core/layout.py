"""Pure arithmetic on sizes and strides, shared by the planners."""

import functools
import math
from collections.abc import Iterable, Sequence
from itertools import accumulate
from operator import mul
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


def rounded_up(size: int) -> int:
    """`size` with four significant bits. A tile rule sees no more, so that new sizes find its answer in a cache."""
    shift = max(size.bit_length() - 4, 0)
    return -(-size >> shift) << shift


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
    sizes = [size or 1 for size in shape] if 0 in shape else shape
    return tuple(accumulate(sizes[:0:-1], mul, initial=1))[::-1] if shape else ()


def broadcasts(shape: Sequence[int], to: Sequence[int]) -> bool:
    return len(shape) <= len(to) and all(n == 1 or n == size for n, size in zip(shape[::-1], to[::-1], strict=False))


def broadcast(a: Sequence[int], b: Sequence[int]) -> Ints | None:
    """The broadcast of two shapes, or None if there is none."""
    if len(a) < len(b):
        a, b = b, a
    shape = list(a)
    for dim, size in enumerate(b, len(a) - len(b)):
        if shape[dim] == 1:
            shape[dim] = size
        elif size != 1 and size != shape[dim]:
            return None
    return tuple(shape)


def broadcast_strides(shape: Sequence[int], strides: Sequence[int], to: Sequence[int]) -> Ints:
    """The strides of a tensor that is expanded `to` a shape. Only one that changed after it was saved may not fit."""
    if not broadcasts(shape, to):
        raise RuntimeError("a tensor that was saved for backward came back with another shape")
    return (0,) * (len(to) - len(shape)) + tuple([each * (n > 1) for n, each in zip(shape, strides, strict=True)])


def dims_of(shape: Sequence[int], *strides: Sequence[int]) -> list[Dim]:
    """The dims of `shape`, last first."""
    return list(map(Dim, shape, zip(*strides, strict=True)))[::-1]


def collapse(dims: Iterable[Dim], operands: int) -> list[Dim]:
    """Drop unit dims and join neighbours that every operand walks evenly. Fastest first, and never empty."""
    joined: list[Dim] = []
    even = None
    for dim in dims:
        size, strides = dim
        if size == 1:
            continue
        if strides == even:
            joined[-1] = Dim(joined[-1].size * size, joined[-1].strides)
        else:
            joined.append(dim)
        even = tuple(map(size.__mul__, strides))
    return joined or [Dim(1, (0,) * operands)]


def count(dims: Iterable[Dim]) -> int:
    return math.prod([dim.size for dim in dims])


def fastest(dims: Sequence[Dim], operand: int) -> int | None:
    """Which of `dims` has the operand's smallest stride. None if it is constant along all of them."""
    moving = [(dim.strides[operand], at) for at, dim in enumerate(dims) if dim.size > 1 and dim.strides[operand]]
    return min(moving)[1] if moving else None


def coarse(width: int) -> int:
    """Of the widths that a changing length allows, three get compiled variants."""
    return 16 if width % 16 == 0 else 4 if width % 4 == 0 else 1


def vector_width(dims: Sequence[Dim], at: int, operand: int, most: int = 16) -> int:
    """How many elements along `dims[at]` the operand can move in one aligned access. `most` is a power of two."""
    size, strides = dims[at]
    if strides[operand] != 1:
        return 1
    width = math.gcd(16, size, *[dim.strides[operand] for k, dim in enumerate(dims) if k != at and dim.size > 1])
    return min(width if size <= 16 else coarse(width), most)


def needs_wide(dims: Sequence[Dim]) -> bool:
    sizes, strides = zip(*dims, strict=True)
    if math.prod(sizes) >= WIDE_FROM:
        return True
    last = [size - 1 for size in sizes]
    return any(max(sum(map(mul, last, each)), *each) >= WIDE_FROM for each in zip(*strides, strict=True))


@functools.lru_cache(PLANS)
def divisor(size: int) -> Ints:
    """`size` with the multiplier and shift by which `tiles.divide` avoids a division (Granlund and Montgomery)."""
    shift = (size - 1).bit_length()
    multiplier = (2**32 * (2**shift - size) // size + 1) % 2**32
    return size, multiplier - (multiplier >> 31 << 32), shift


def flattened(dims: Sequence[Dim]) -> tuple[int, tuple[Ints, ...], tuple[Ints, ...]]:
    """`dims` as one axis, in the form `tiles.offsets_along` takes: the count, the divisors, each operand's strides."""
    sizes, strides = zip(*dims, strict=True)
    return math.prod(sizes), tuple(map(divisor, sizes)), tuple(zip(*strides, strict=True))
