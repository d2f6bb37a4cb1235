"""The Triton kernels of the strided layer. Those that only move data see it as integers of the same size."""

# Triton grows tuples in unrolled loops, which mypy cannot type.
# mypy: disable-error-code="assignment, var-annotated"

import triton
import triton.language as tl

from tritongrad._core.tiles import below, divide, load, offsets_along, only_if, store, together, widen


@triton.jit
def fill_kernel(
    ptrs: tl.tuple,
    axis: tl.tuple,
    bits: tl.tensor,
    TILE: tl.constexpr,
    VECTOR: tl.constexpr,
    INDEX: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(INDEX) * TILE + tl.arange(0, TILE)
    value = bits.to(ptrs[0].dtype.element_ty)
    store(ptrs[0], offsets_along(index, axis, 0), value, below(index, axis[0], VECTOR), 0, VECTOR, ALIGNED)


@triton.jit
def copy_kernel(
    ptrs: tl.tuple,
    rows: tl.tuple,
    columns: tl.tuple,
    column_tiles: tl.tuple,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DST_VECTOR: tl.constexpr,
    SRC_AXIS: tl.constexpr,
    SRC_VECTOR: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    INDEX: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """The destination is fastest along columns. A source that is fastest along rows is turned in shared memory."""
    program = tl.program_id(0).to(INDEX)
    row_tile = divide(program, column_tiles)
    row = row_tile * ROWS + tl.arange(0, ROWS)
    column = (program - row_tile * column_tiles[0]) * COLUMNS + tl.arange(0, COLUMNS)
    rows_inside = below(row, rows[0], SRC_VECTOR if SRC_AXIS == 0 else 1)
    columns_inside = below(column, columns[0], DST_VECTOR if SRC_AXIS == 0 else max(DST_VECTOR, SRC_VECTOR))
    inside = rows_inside[:, None] & columns_inside[None, :]

    dst_offsets = offsets_along(row, rows, 0)[:, None] + offsets_along(column, columns, 0)[None, :]
    src_offsets = offsets_along(row, rows, 1)[:, None] + offsets_along(column, columns, 1)[None, :]
    value = load(ptrs[1], src_offsets, inside, None, SRC_AXIS, SRC_VECTOR, ALIGNED)
    if ACCUMULATE:
        value = widen(load(ptrs[0], dst_offsets, inside, None, 1, DST_VECTOR, ALIGNED)) + widen(value)
    store(ptrs[0], dst_offsets, value, inside, 1, DST_VECTOR, ALIGNED)


@triton.jit
def embed_kernel(
    ptrs: tl.tuple,
    count: tl.tensor,
    extents: tl.tuple,
    TILE: tl.constexpr,
    RUN: tl.constexpr,
    DST_VECTOR: tl.constexpr,
    SRC_VECTOR: tl.constexpr,
    CUT: tl.constexpr,
    STEPPED: tl.constexpr,
    TIED: tl.constexpr,
    INDEX: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """Walk the dense destination and fetch the elements that lie in the view.

    An extent is (size, start, span, step, source stride), fastest dim first. CUT says which leave something out,
    STEPPED which skip, and TIED names the two dims of a diagonal. RUN divides the fastest size, so that RUN neighbours
    share the arithmetic of the other dims.
    """
    lane = tl.arange(0, TILE)
    first = tl.program_id(0).to(INDEX) * TILE
    index = first + lane
    rest = first + lane // RUN * RUN
    wanted = rest < count
    offsets = tl.zeros_like(index)
    positions = ()
    for dim in tl.static_range(len(extents)):
        size, start, span, step, stride = extents[dim]
        position = rest
        if dim < len(extents) - 1:
            rest = divide(rest, size)
            position -= rest * size[0]
        if dim == 0:
            position += lane % RUN
        if CUT[dim]:
            position -= start
            wanted &= position.to(tl.uint64 if INDEX == tl.int64 else tl.uint32) < span  # also false below zero
        if STEPPED[dim]:
            steps = divide(position, step)
            wanted &= steps * step[0] == position
            position = steps
        offsets += position * stride
        positions += (position,)
    if len(TIED) == 2:
        wanted &= positions[TIED[0]] == positions[TIED[1]]
    value = load(ptrs[1], offsets, tl.max_constancy(wanted, [SRC_VECTOR]), 0, 0, SRC_VECTOR, ALIGNED)
    store(ptrs[0], index, value, below(index, count, DST_VECTOR), 0, DST_VECTOR, ALIGNED)


@triton.jit
def join_kernel(
    ptrs: tl.tuple,
    rows: tl.tensor,
    width: tl.tensor,
    column_tiles: tl.tuple,
    span: tl.tuple,
    pieces: tl.tuple,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DST_VECTOR: tl.constexpr,
    SRC_VECTOR: tl.constexpr,
    MIXED: tl.constexpr,
    INDEX: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """Write columns of a dense rows x width destination, each from the piece that it lies in.

    A piece is (first tile, first column, last column + 1, row stride, column stride), and a negative row stride stands
    for zeros. Pieces travel as kernel arguments: a table in device memory would need a copy from the host, which a
    CUDA graph cannot keep.

    A tile lies in one piece, unless MIXED: narrow pieces share tiles so as to fill sectors. Such a tile has `span`
    columns, and each of its rows holds as many rows of the destination as fit.
    """
    program = tl.program_id(0).to(INDEX)
    row_tile = divide(program, column_tiles)
    row = (row_tile * ROWS + tl.arange(0, ROWS))[:, None]
    tile = program - row_tile * column_tiles[0]
    lane = tl.arange(0, COLUMNS).to(INDEX)
    if MIXED:
        fold, folds = divide(lane, span), COLUMNS // span[0]
        column = pieces[0][1] + (tile - fold) * span[0] + lane
        row = row * folds + fold[None, :]

    base = ptrs[1]
    first, start, stop, row_stride, column_stride = pieces[0]
    for piece in tl.static_range(1, len(pieces)):
        before = below(column, pieces[piece][1], SRC_VECTOR)[None, :] if MIXED else tile < pieces[piece][0]
        base = tl.where(before, base, ptrs[1 + piece])
        first = tl.where(before, first, pieces[piece][0])
        start = tl.where(before, start, pieces[piece][1])
        stop = tl.where(before, stop, pieces[piece][2])
        row_stride = tl.where(before, row_stride, pieces[piece][3])
        column_stride = tl.where(before, column_stride, pieces[piece][4])
    if MIXED:
        last = tl.where((fold < folds) & (column < pieces[len(pieces) - 1][2]), rows, 0)
        inside = tl.max_constancy(row < last[None, :], [1, DST_VECTOR])
        used = tl.max_constancy(row_stride >= 0, [1, SRC_VECTOR])
    else:
        column = start + (tile - first) * COLUMNS + lane
        inside = (row < rows) & below(column, stop, DST_VECTOR)[None, :]
        used = row_stride >= tl.zeros((1, 1), INDEX)

    src_offsets = row * row_stride + (column[None, :] - start) * column_stride
    value = load(base, src_offsets, inside & used, 0, 1, SRC_VECTOR, ALIGNED)
    store(ptrs[0], row * width + column[None, :], value, inside, 1, DST_VECTOR, ALIGNED)


@triton.jit
def interleave_kernel(
    ptrs: tl.tuple,
    rows: tl.tensor,
    width: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    row_strides: tl.tuple,
    ROWS: tl.constexpr,
    DST_VECTOR: tl.constexpr,
    INDEX: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """`join_kernel` for many pieces of one column each, which must be read along their rows to be read in sectors."""
    row = tl.program_id(0).to(INDEX) * ROWS + tl.arange(0, ROWS)
    columns = ()
    for piece in tl.static_range(len(row_strides)):
        stride = row_strides[piece]
        columns += (load(ptrs[1 + piece], row * stride, only_if(row < rows, stride >= 0), 0, 0, 1, ALIGNED),)
    column = start + tl.arange(0, len(row_strides))
    inside = (row < rows)[:, None] & below(column, stop, DST_VECTOR)[None, :]
    store(ptrs[0], row[:, None] * width + column[None, :], together(columns), inside, 1, DST_VECTOR, ALIGNED)
