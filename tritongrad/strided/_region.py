"""Where a view lies in its base, whatever the base's strides."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tritongrad._core.layout import Ints, dense_strides


class Extent(NamedTuple):
    """The view's part of one dim of the base. Two extents on one axis make a diagonal."""

    start: int
    step: int
    axis: int | None
    """The view's axis that walks this dim. None if the view holds just `start`."""


class Band(NamedTuple):
    """All of the base between two positions of one dim."""

    dim: int
    start: int
    stop: int


@dataclass(frozen=True, eq=False)  # regions are cached, and hashing by identity is quick
class Region:
    shape: Ints
    base_strides: Ints
    view_shape: Ints
    extents: tuple[Extent, ...]
    strides: Ints
    """The view's strides, and below its offset, in a row-major base."""
    offset: int
    band: Band | None
    """Set if the view cuts just one dim, and takes neighbouring positions of it."""
    whole: bool


def region(shape: Sequence[int], view_shape: Sequence[int], extents: Sequence[Extent]) -> Region:
    base_strides, empty = dense_strides(shape), 0 in view_shape
    strides, offset = [0] * len(view_shape), 0
    cuts, normalized = [], []
    for dim, (size, stride, (start, step, axis)) in enumerate(zip(shape, base_strides, extents, strict=True)):
        length = 1 if axis is None else view_shape[axis]
        step = step if length > 1 else 1  # a step past the end may not even fit 64 bits
        normalized.append(Extent(start, step, axis))
        offset += 0 if empty else start * stride
        if axis is not None:
            strides[axis] += step * stride
        if length != size:
            cuts.append(Band(dim, start, start + length) if step == 1 else None)
    axes = [extent.axis for extent in extents if extent.axis is not None]
    band = cuts[0] if len(cuts) == 1 and len(set(axes)) == len(axes) and not empty else None
    whole = math.prod(view_shape) == math.prod(shape)
    return Region(tuple(shape), base_strides, tuple(view_shape), tuple(normalized), tuple(strides), offset, band, whole)
