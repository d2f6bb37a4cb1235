"""Pure planning for a buffer that is joined from pieces."""

import functools
import itertools
import math
from typing import NamedTuple

from tritongrad._core import layout
from tritongrad._core.layout import PLANS, Dim, Ints, cdiv, divisor
from tritongrad._core.plan import Buffer, Kernel, Launch, Plan
from tritongrad.strided import _kernels, _plans
from tritongrad.strided._plans import INTEGERS, WARPS, plan_copy, plan_fill, tile_for


class _Piece(NamedTuple):
    """A piece seen as a matrix inside the rows x width destination."""

    number: int
    start: int
    width: int
    row_stride: int
    column_stride: int


@functools.lru_cache(PLANS // 16)  # each may have thousands of pieces
def plan_join(buffer: Buffer, dim: int, start: int, lengths: Ints, sources: tuple[Ints | None, ...]) -> Plan:
    """Write pieces along `dim` of a buffer, from `start` on. Those with no strides in `sources` are zeros.

    The inputs are the other pieces, and then the buffer.
    """
    shape, dst, dtype = buffer
    if 0 in shape:
        return Plan((), ())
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
    launches: list[Launch] = []
    inputs, position = itertools.count(), start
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
            (copy,) = plan_copy((*shape[:dim], length, *shape[dim + 1 :]), dst, src, dtype, False).launches
            launches.append(copy.on(base, number, start=position * dst[dim]))
            runs.append([])
        position += length

    large = sum(lengths) == shape[dim] and rows * shape[dim] * unit > _plans.SMALL
    if large and (rest := _beside_gap(runs, shape[dim] * unit, dtype.itemsize)):
        runs, launches = rest, [plan_fill(shape, dst, dtype.itemsize, 0).launches[0].on(base), *launches]
    for run in filter(None, runs):
        if len(run) > 8 and all(piece.width == 1 for piece in run):
            plan, slots = _interleave, 64 if dtype.itemsize < 8 else 32
        else:
            plan, slots = _join, 4 if len(run) <= 4 else 8 if len(run) <= 8 else 32
        for at in range(0, len(run), slots):
            pieces = run[at : at + slots]
            launch = plan(pieces, slots, rows, shape[dim] * unit, dtype.itemsize)
            spare = len(launch.kernel.dtypes) - 1 - len(pieces)
            launches.append(launch.on(base, *(piece.number for piece in pieces + pieces[-1:] * spare)))
    return Plan((), launches)


def _beside_gap(runs: list[list[_Piece]], width: int, itemsize: int) -> list[list[_Piece]] | None:
    """The runs without a gap that is nearly all of a long row. A fill of the whole buffer writes those zeros faster."""
    for at, run in enumerate(runs):
        for place, piece in enumerate(run):
            if piece.row_stride < 0 and piece.width * 16 >= max(width * 15, (1 << 16) // itemsize):
                return [*runs[:at], run[:place], run[place + 1 :], *runs[at + 1 :]]
    return None


def _is_wide(pieces: list[_Piece], rows: int, width: int) -> bool:
    down, across = max(abs(piece.row_stride) for piece in pieces), max(piece.column_stride for piece in pieces)
    return layout.needs_wide([Dim(rows, (width, down)), Dim(width, (1, across))])


def _join(pieces: list[_Piece], slots: int, rows: int, width: int, itemsize: int) -> Launch:
    stop = pieces[-1].start + pieces[-1].width
    total = stop - pieces[0].start
    tile, vector = tile_for(rows * total, itemsize)
    widths = [piece.width for piece in pieces]
    mixed = total * itemsize < len(pieces) * min(256, tile) or rows * total <= _plans.SMALL
    if mixed:  # every column searches the pieces, so a thread should have one column and many rows
        columns = min(32 * WARPS, tile)
        span = min(total, columns)
    else:
        span = columns = max(layout.extent_for(total // len(pieces), tile), tile // layout.power_of_two(rows))
    firsts = [0, *itertools.accumulate(cdiv(each, columns) for each in widths)]
    column_tiles = cdiv(total, span) if mixed else firsts[-1]
    dst_vector = math.gcd(vector, columns, width, pieces[0].start, stop, *(() if mixed else widths))
    packed = all(piece.column_stride == 1 for piece in pieces)
    edges = [edge for piece in pieces for edge in (piece.start, piece.row_stride)]
    kernel = Kernel(
        _kernels.join_kernel,
        (INTEGERS[itemsize],) * (1 + slots),
        wide=_is_wide(pieces, rows, width),
        warps=WARPS,
        # Left to pick a limit for so many single accesses, the assembler spills to reach it.
        registers=None if (itemsize, dst_vector) != (2, 1) else 128 if mixed else 80,
        ROWS=tile // columns,
        COLUMNS=columns,
        DST_VECTOR=dst_vector,
        SRC_VECTOR=math.gcd(dst_vector, *edges) if packed else 1,
        MIXED=mixed,
    )
    table = [
        (first, p.start, p.start + p.width, p.row_stride, p.column_stride)
        for first, p in zip(firsts, pieces, strict=False)
    ]
    scalars = rows, width, divisor(column_tiles), divisor(span), tuple(table + table[-1:] * (slots - len(pieces)))
    return Launch(kernel, cdiv(rows, tile // columns * (columns // span)) * column_tiles, scalars)


def _interleave(pieces: list[_Piece], slots: int, rows: int, width: int, itemsize: int) -> Launch:
    start, stop = pieces[0].start, pieces[-1].start + 1
    vector = math.gcd(tile_for(rows * len(pieces), itemsize)[1], width, start, stop)
    slots = min(max(layout.power_of_two(len(pieces)), 16), slots)
    height = min(32 * WARPS, layout.MAX_TILE)
    kernel = Kernel(
        _kernels.interleave_kernel,
        (INTEGERS[itemsize],) * (1 + slots),
        wide=_is_wide(pieces, rows, width),
        warps=WARPS,
        packed=[0] * (vector > 1),
        ROWS=height,
        DST_VECTOR=vector,
    )
    strides = *(piece.row_stride for piece in pieces), *[-1] * (slots - len(pieces))
    return Launch(kernel, cdiv(rows, height), (rows, width, start, stop, strides))
