"""Pure planning: from sizes and strides to kernel launches.

The primitives and fusion come here on every call, without the router, so their planners have caches of their own.
"""

import functools
import itertools
import math
from typing import NamedTuple

import torch

from tritongrad._launch import layout
from tritongrad._launch.launch import Bits, Buffer, Launch, Launches
from tritongrad._launch.layout import PLANS, Dim, Ints, cdiv, divisor
from tritongrad.strided import _kernels
from tritongrad.strided._region import Region

INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
"""The type in which elements of each size are moved."""

TILE_BYTES, WARPS, TRANSPOSE_SIDE = 8192, 4, 64
"""Measured on an H100 and an H200."""


def _tile(elements: int, itemsize: int) -> tuple[int, int]:
    """A tile's elements, and the most that one access may move."""
    # Few elements may still lie far apart, as on a diagonal, so they are spread over more multiprocessors.
    tile = min(TILE_BYTES // itemsize if elements > 1 << 16 else 32 * WARPS, layout.MAX_TILE)
    return tile, min(layout.VECTOR_BYTES // itemsize, tile)


def _in_memory_order(shape: Ints, *strides: Ints) -> list[Dim]:
    return layout.collapse(sorted(layout.dims_of(shape, *strides), key=lambda dim: dim.strides), len(strides))


@functools.lru_cache(PLANS)
def plan_fill(shape: Ints, strides: Ints, itemsize: int, bits: int) -> Launches:
    dims = _in_memory_order(shape, strides)
    tile, vector = _tile(layout.count(dims), itemsize)
    launch = Launch(
        _kernels.fill_kernel,
        cdiv(layout.count(dims), tile),
        (INTEGERS[itemsize],),
        (layout.flattened(dims), Bits(bits)),
        wide=layout.needs_wide(dims),
        warps=WARPS,
        TILE=tile,
        VECTOR=layout.vector_width(dims, 0, 0, vector),
    )
    return Launches((), [launch])


@functools.lru_cache(PLANS)
def plan_copy(shape: Ints, dst: Ints, src: Ints, dtype: torch.dtype, accumulate: bool) -> Launches:
    dims = _in_memory_order(shape, dst, src)
    tile, vector = _tile(layout.count(dims), dtype.itemsize)
    turn = layout.fastest(dims, 1) or 0
    if turn:
        columns, rows = dims[:turn], dims[turn:]
        tile = min(TRANSPOSE_SIDE**2, layout.MAX_TILE)
        height = layout.extent_for(layout.count(rows), 1 << (tile.bit_length() - 1) // 2)
        width = layout.extent_for(layout.count(columns), tile // height)
    else:
        columns, rows, width = dims, layout.collapse([], 2), tile
    height = tile // width
    column_tiles = cdiv(layout.count(columns), width)
    vectors = (
        layout.vector_width(dims, 0, 0, min(vector, width)),
        layout.vector_width(dims, turn, 1, min(vector, height if turn else width)),
    )
    launch = Launch(
        _kernels.copy_kernel,
        cdiv(layout.count(rows), height) * column_tiles,
        (dtype if accumulate else INTEGERS[dtype.itemsize],) * 2,
        (layout.flattened(rows), layout.flattened(columns), divisor(column_tiles)),
        wide=layout.needs_wide(dims),
        warps=WARPS * (2 if turn else 1),
        packed=[at for at in (0, 1) if vectors[at] > 1],
        ROWS=height,
        COLUMNS=width,
        DST_VECTOR=vectors[0],
        SRC_AXIS=0 if turn else 1,
        SRC_VECTOR=vectors[1],
        ACCUMULATE=accumulate,
    )
    return Launches((), [launch])


@functools.lru_cache(PLANS)
def plan_copy_into(region: Region, src: Ints, dtype: torch.dtype, accumulate: bool) -> Launches:
    """A copy into a region of a row-major base, which is not empty."""
    (copy,) = plan_copy(region.view_shape, region.strides, src, dtype, accumulate).steps
    return Launches((), [copy.on(0, 1, start=region.offset)])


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
    axes = [window.axis for window in region.windows]
    cuts: list[_Cut] = []
    for dim in reversed(range(len(axes))):
        size, (start, step, axis) = region.shape[dim], region.windows[dim]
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
def plan_embed(region: Region, src: Ints, dtype: torch.dtype) -> Launches:
    """From a view's gradient to its base's."""
    steps: list[Launch] = []
    if launch := _embed_launch(region, src, dtype.itemsize):
        steps.append(launch.on(1, 0))
    elif 0 not in region.shape:
        steps.append(plan_fill(region.shape, region.base_strides, dtype.itemsize, 0).steps[0].on(1))
        if 0 not in region.view_shape:
            steps.append(plan_copy_into(region, src, dtype, False).steps[0].on(1, 0, start=region.offset))
    return Launches([(region.shape, region.base_strides, dtype)], steps)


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
    tile, vector = _tile(count, itemsize)
    first = cuts[0]
    run = math.gcd(vector, first.size)
    if count >= 1 << 24 and viewed * 16 <= count and run * itemsize < 4 * len(cuts):
        return None
    packed = first.stride == 1 and first.step == 1 and not first.tied
    return Launch(
        _kernels.embed_kernel,
        cdiv(count, tile),
        (INTEGERS[itemsize],) * 2,
        (
            count,
            tuple((divisor(c.size), c.start, (c.length - 1) * c.step + 1, divisor(c.step), c.stride) for c in cuts),
        ),
        wide=layout.needs_wide([Dim(count, (1,))]) or layout.needs_wide(source),
        warps=WARPS,
        TILE=tile,
        RUN=run,
        DST_VECTOR=math.gcd(vector, count),
        SRC_VECTOR=math.gcd(run, first.start, first.length, *(cut.stride for cut in cuts[1:])) if packed else 1,
        # Only a tiny square gains by skipping the check, so larger diagonals share one variant whatever their shape.
        CUT=tuple(cut.length < cut.size or (cut.tied and cut.size > 16) for cut in cuts),
        STEPPED=any(cut.step > 1 for cut in cuts),
        TIED=tuple(at for at, cut in enumerate(cuts) if cut.tied),
    )


class _Piece(NamedTuple):
    """A piece seen as a matrix inside the rows x width destination."""

    number: int
    start: int
    width: int
    row_stride: int
    column_stride: int


def plan_join(buffer: Buffer, dim: int, lengths: Ints, sources: tuple[Ints | None, ...]) -> Launches:
    """From the pieces that have strides in `sources` to the buffer, with zeros for the others."""
    shape, dst, dtype = buffer
    if 0 in shape:
        return Launches([buffer], [])
    base = len(sources) - sources.count(None)
    others = sorted((each for each in range(len(shape)) if each != dim), key=dst.__getitem__)
    inner = [each for each in others if dst[each] < dst[dim]]
    outer = [each for each in others if dst[each] >= dst[dim]]
    rows, unit = math.prod(shape[each] for each in outer), math.prod(shape[each] for each in inner)

    @functools.cache
    def matrix_strides(length: int, src: Ints | None) -> tuple[int, int] | None:
        if src is None:
            return -16, 1  # never read, but the claim of aligned runs covers these addresses too
        down = layout.collapse([Dim(shape[each], (src[each],)) for each in outer], 1)
        across = layout.collapse([*(Dim(shape[each], (src[each],)) for each in inner), Dim(length, (src[dim],))], 1)
        transposed = 0 < down[0].strides[0] < across[0].strides[0] and across[0].size > 4
        return None if len(down) > 1 or len(across) > 1 or transposed else (down[0].strides[0], across[0].strides[0])

    runs: list[list[_Piece]] = [[]]
    steps: list[Launch] = []
    inputs, position = itertools.count(), 0
    for length, src in zip(lengths, sources, strict=True):
        number = base if src is None else next(inputs)  # a slot for zeros is never read
        src = src if src is None or len(src) == len(shape) else (*src[:dim], 0, *src[dim:])
        if length and (strides := matrix_strides(length, src)):
            piece = _Piece(number, position * unit, length * unit, *strides)
            if src is None and runs[-1] and runs[-1][-1].row_stride < 0:
                zeros = runs[-1].pop()
                piece = zeros._replace(width=zeros.width + piece.width)
            runs[-1].append(piece)
        elif length:  # no matrix, or a transposed one
            (copy,) = plan_copy((*shape[:dim], length, *shape[dim + 1 :]), dst, src, dtype, False).steps
            steps.append(copy.on(base, number, start=position * dst[dim]))
            runs.append([])
        position += length

    for run in filter(None, runs):
        slots = 4 if len(run) <= 4 else 8 if len(run) <= 8 else 32
        for at in range(0, len(run), slots):
            steps.append(_join_launch(base, run[at : at + slots], slots, rows, shape[dim] * unit, dtype.itemsize))
    return Launches([buffer], steps)


def _join_launch(base: int, pieces: list[_Piece], slots: int, rows: int, width: int, itemsize: int) -> Launch:
    stop = pieces[-1].start + pieces[-1].width
    span = stop - pieces[0].start
    tile, vector = _tile(rows * span, itemsize)
    widths = [piece.width for piece in pieces]
    mixed = span * itemsize < len(pieces) * min(256, tile)
    # In a mixed tile every column searches the pieces, so a thread should have one column and many rows.
    most = min(32 * WARPS, tile) if mixed else tile
    columns = layout.extent_for(span if mixed else max(span // len(pieces), 1), most)
    if not mixed and rows * columns < tile:
        columns = tile // layout.power_of_two(rows)
    firsts = [0, *itertools.accumulate(cdiv(each, columns) for each in widths)]
    column_tiles = cdiv(span, columns) if mixed else firsts[-1]
    dst_vector = math.gcd(vector, columns, width, pieces[0].start, stop, *(() if mixed else widths))
    packed = all(piece.column_stride == 1 for piece in pieces)
    edges = [edge for piece in pieces for edge in (piece.start, piece.row_stride)]
    reaches = [[Dim(rows, (width, abs(p.row_stride))), Dim(width, (1, p.column_stride))] for p in pieces]
    table = [
        (first, p.start, p.start + p.width, p.row_stride, p.column_stride)
        for first, p in zip(firsts, pieces, strict=False)
    ]
    spare = slots - len(pieces)
    launch = Launch(
        _kernels.join_kernel,
        cdiv(rows, tile // columns) * column_tiles,
        (INTEGERS[itemsize],) * (1 + slots),
        (rows, width, divisor(column_tiles), tuple(table + table[-1:] * spare)),
        wide=any(layout.needs_wide(dims) for dims in reaches),
        warps=WARPS,
        ROWS=tile // columns,
        COLUMNS=columns,
        DST_VECTOR=dst_vector,
        SRC_VECTOR=math.gcd(dst_vector, *edges) if packed else 1,
        MIXED=mixed,
    )
    return launch.on(base, *(piece.number for piece in pieces + pieces[-1:] * spare))
