"""Pure planning: from sizes and strides to kernel launches.

The primitives and the gradients of views come here on every call, without the router, so the planners cache.
"""

import functools
import math
from typing import NamedTuple

import torch

from tritongrad._core import layout
from tritongrad._core.layout import PLANS, Dim, Ints, cdiv, divisor
from tritongrad._core.plan import Bits, Kernel, Launch, Plan
from tritongrad.strided import _kernels
from tritongrad.strided._region import Region

INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
"""The type in which elements of each size are moved."""
TILE_BYTES, WARPS, TRANSPOSE_SIDE = 8192, 4, 64
"""Measured on an H100 and an H200."""
SMALL = 1 << 16
"""Up to so many elements no access has a vector and no tile fits the sizes, so that few kernels serve them all."""


def tile_for(elements: int, itemsize: int) -> tuple[int, int]:
    """A tile's elements, and the most that one access may move."""
    if elements <= SMALL:  # they may still lie far apart, as on a diagonal, so they are spread over many programs
        return min(32 * WARPS, layout.MAX_TILE), 1
    tile = min(TILE_BYTES // itemsize, layout.MAX_TILE)
    return tile, min(layout.VECTOR_BYTES // itemsize, tile)


def _in_memory_order(shape: Ints, *strides: Ints) -> list[Dim]:
    return layout.collapse(sorted(layout.dims_of(shape, *strides), key=lambda dim: dim.strides), len(strides))


@functools.lru_cache(PLANS)
def plan_fill(shape: Ints, strides: Ints, itemsize: int, bits: int) -> Plan:
    dims = _in_memory_order(shape, strides)
    tile, vector = tile_for(layout.count(dims), itemsize)
    vector, wide = layout.vector_width(dims, 0, 0, vector), layout.needs_wide(dims)
    kernel = Kernel(_kernels.fill_kernel, (INTEGERS[itemsize],), wide=wide, warps=WARPS, TILE=tile, VECTOR=vector)
    return Plan((), [Launch(kernel, cdiv(layout.count(dims), tile), (layout.flattened(dims), Bits(bits)))])


@functools.lru_cache(PLANS)
def plan_copy(shape: Ints, dst: Ints, src: Ints, dtype: torch.dtype, accumulate: bool) -> Plan:
    dims = _in_memory_order(shape, dst, src)
    tile, vector = tile_for(layout.count(dims), dtype.itemsize)
    src_dim = layout.fastest(dims, 1) or 0  # where the source is fastest: past 0, the copy transposes
    if src_dim:
        columns, rows = dims[:src_dim], dims[src_dim:]
        tile = min(TRANSPOSE_SIDE**2, layout.MAX_TILE)
        width = height = 1 << (tile.bit_length() - 1) // 2
        if layout.count(dims) > SMALL:
            height = layout.extent_for(layout.count(rows), height)
            width = layout.extent_for(layout.count(columns), tile // height)
    else:
        columns, rows, width = dims, layout.collapse([], 2), tile
    height = tile // width
    column_tiles = cdiv(layout.count(columns), width)
    vectors = (
        layout.vector_width(dims, 0, 0, min(vector, width)),
        layout.vector_width(dims, src_dim, 1, min(vector, height if src_dim else width)),
    )
    kernel = Kernel(
        _kernels.copy_kernel,
        (dtype if accumulate else INTEGERS[dtype.itemsize],) * 2,
        wide=layout.needs_wide(dims),
        warps=WARPS * (2 if src_dim else 1),
        packed=[at for at in (0, 1) if vectors[at] > 1],
        ROWS=height,
        COLUMNS=width,
        DST_VECTOR=vectors[0],
        SRC_AXIS=0 if src_dim else 1,
        SRC_VECTOR=vectors[1],
        ACCUMULATE=accumulate,
    )
    scalars = layout.flattened(rows), layout.flattened(columns), divisor(column_tiles)
    return Plan((), [Launch(kernel, cdiv(layout.count(rows), height) * column_tiles, scalars)])


@functools.lru_cache(PLANS)
def plan_copy_into(region: Region, src: Ints, dtype: torch.dtype, accumulate: bool) -> Plan:
    """A copy into a region of a row-major base, which is not empty."""
    (copy,) = plan_copy(region.view_shape, region.strides, src, dtype, accumulate).launches
    return Plan((), [copy.on(0, 1, start=region.offset)])


class _Cut(NamedTuple):
    """One dim of the base, with the part that the view takes and the gradient's stride along it."""

    size: int
    start: int
    length: int
    step: int
    stride: int
    tied: bool


def _cuts(region: Region, src: Ints) -> list[_Cut]:
    """Fastest first, with each whole dim merged into the next where the gradient allows."""
    axes = [extent.axis for extent in region.extents]
    cuts: list[_Cut] = []
    for dim in reversed(range(len(axes))):
        size, (start, step, axis) = region.shape[dim], region.extents[dim]
        length = 1 if axis is None else region.view_shape[axis]
        stride = src[axis] if axis is not None and length > 1 and axes.index(axis) == dim else 0
        cut = _Cut(size, start, length, step, stride, length > 1 and axes.count(axis) > 1)
        if size == 1:
            continue
        if cuts and step == 1 and not cut.tied:
            last = cuts[-1]
            if last.length == last.size and not last.tied and (length == 1 or stride == last.stride * last.size):
                cuts[-1] = _Cut(size * last.size, start * last.size, length * last.size, 1, last.stride, False)
                continue
        cuts.append(cut)
    return cuts or [_Cut(1, 0, 1, 1, 0, False)]


@functools.lru_cache(PLANS)
def plan_embed(region: Region, src: Ints, dtype: torch.dtype) -> Plan:
    """From a view's gradient to its base's."""
    launches: list[Launch] = []
    if launch := _embed_launch(region, src, dtype.itemsize):
        launches.append(launch.on(1, 0))
    elif 0 not in region.shape:
        launches.append(plan_fill(region.shape, region.base_strides, dtype.itemsize, 0).launches[0].on(1))
        if 0 not in region.view_shape:
            launches.append(plan_copy_into(region, src, dtype, False).launches[0].on(1, 0, start=region.offset))
    return Plan([(region.shape, region.base_strides, dtype)], launches)


def _embed_launch(region: Region, src: Ints, itemsize: int) -> Launch | None:
    """None where a fill and a copy do better.

    That is for an empty view, for a large gradient that must be transposed, and for a sparse view of a large base whose
    odd sizes would make the index arithmetic slower than the memory.
    """
    count, viewed = math.prod(region.shape), math.prod(region.view_shape)
    source = layout.collapse(layout.dims_of(region.view_shape, src), 1)
    if viewed == 0 or (layout.fastest(source, 0) and source[0].strides[0] and viewed * 16 > count):
        return None
    cuts = _cuts(region, src)
    tile, vector = tile_for(count, itemsize)
    first = cuts[0]
    run = math.gcd(vector, first.size)
    if count >= 1 << 24 and viewed * 16 <= count and run * itemsize < 4 * len(cuts):
        return None
    packed = first.stride == 1 and first.step == 1 and not first.tied
    kernel = Kernel(
        _kernels.embed_kernel,
        (INTEGERS[itemsize],) * 2,
        wide=layout.needs_wide([Dim(count, (1,))]) or layout.needs_wide(source),
        warps=WARPS,
        TILE=tile,
        RUN=run,
        DST_VECTOR=math.gcd(vector, count),
        SRC_VECTOR=math.gcd(run, first.start, first.length, *(cut.stride for cut in cuts[1:])) if packed else 1,
        # Only a tiny square gains by skipping the check, so larger diagonals share one variant whatever their shape.
        CUT=tuple(cut.length < cut.size or (cut.tied and cut.size > 16) for cut in cuts),
        STEPPED=tuple(cut.step > 1 for cut in cuts),
        TIED=tuple(at for at, cut in enumerate(cuts) if cut.tied),
    )
    extents = tuple((divisor(c.size), c.start, (c.length - 1) * c.step + 1, divisor(c.step), c.stride) for c in cuts)
    return Launch(kernel, cdiv(count, tile), (count, extents))
