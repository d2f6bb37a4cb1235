"""Direct differences for the close pairs that `products` leaves out. The work grows with their number alone."""

import triton
import triton.language as tl

from tritongrad._core.tiles import convert, loop
from tritongrad._ops.distances.kernels import products, terms
from tritongrad._ops.distances.kernels.anchors import is_close
from tritongrad._ops.distances.kernels.halves import load_run
from tritongrad._ops.distances.kernels.products import load_pairs, locate
from tritongrad._ops.distances.kernels.rows import Sides, chosen, load_columns, norms, own_batch

ROWS = tl.constexpr(16)


@triton.jit
def _most(pending: tl.tensor) -> tl.tensor:
    return tl.max(tl.sum(pending.to(tl.int32), 1))


@triton.jit
def _take(pending: tl.tensor) -> tl.tuple:
    """Each row's first pending place, whether it has one, and what is pending after that."""
    places = tl.arange(0, pending.shape[1])[None, :]
    first = tl.min(tl.where(pending, places, pending.shape[1]), 1, keep_dims=True)
    return first, first < pending.shape[1], pending & (places != first)


@triton.jit
def close_distances_kernel(
    ptrs: tl.tuple,
    fields: tl.tuple,
    strides: tl.tuple,
    TILE: tl.constexpr,
    RESULT: tl.constexpr,
    SPEC: tl.constexpr,
    INDEX: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """`ptrs` are both operands, and then the flags and the results of `distance_kernel`."""
    sides, program = Sides(*fields), tl.program_id(0).to(INDEX)
    batch, top, left = products.tile_of(program, sides, TILE)
    others = left + tl.arange(0, TILE.others)
    for block in loop(tl.load(ptrs[2] + program) * (TILE.rows // ROWS)):
        rows = top + block * ROWS + tl.arange(0, ROWS)
        pending = load_pairs(ptrs[3], strides, sides, batch, rows, others, RESULT, ALIGNED) == products.LEFT_OUT
        if RESULT.triangle:
            pending &= rows[:, None] < others[None, :]
        for _ in loop(_most(pending)):
            place, found, pending = _take(pending)
            pairs = chosen(sides, batch, rows[:, None], found, 0), chosen(sides, batch, left + place, found, 1)
            distances = norms(ptrs, sides, pairs, 2.0, SPEC, ALIGNED)
            offsets = locate(strides, sides, batch, rows[:, None], left + place, RESULT)[0]
            for at in tl.static_range(3, len(ptrs)):
                tl.store(ptrs[at] + offsets, convert(distances, ptrs[at].dtype.element_ty), found)


@triton.jit
def close_gradient_kernel(
    ptrs: tl.tuple,
    fields: tl.tuple,
    padded: tl.tuple,
    strides: tl.tuple,
    share: tl.tensor,
    OTHERS: tl.constexpr,
    ACCESS: tl.constexpr,
    SPEC: tl.constexpr,
    INDEX: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """Adds to the gradient. `ptrs` are both operands, their squares, and the last four of the product's kernel."""
    sides = Sides(*fields)
    split, batch, top, chunk = products.part_of(tl.program_id(0).to(INDEX), sides, ROWS, SPEC.columns)
    rows = top + tl.arange(0, ROWS)
    places, inside = (split * sides.batches[0] + batch) * sides.rows[0] + rows, rows < sides.rows[0]
    if tl.max(tl.load(ptrs[6] + places, inside, other=0)) > 0:
        own_squares = load_run(ptrs[2], own_batch(sides, batch, 0) * padded[0] + top, ROWS)[:, None]
        own_rows = chosen(sides, batch, rows[:, None], inside[:, None], 0)
        own = load_columns(ptrs, sides, own_rows, chunk, 0, SPEC, ALIGNED)
        total = tl.zeros_like(own)
        for step in loop(tl.cdiv(tl.minimum(share, sides.rows[1] - split * share), OTHERS)):
            left = split * share + step * OTHERS
            tile = load_pairs(ptrs[5], strides[1], sides, batch, rows, left + tl.arange(0, OTHERS), ACCESS[1], ALIGNED)
            other_squares = load_run(ptrs[3], own_batch(sides, batch, 1) * padded[1] + left, OTHERS)[None, :]
            squares = tile if SPEC.method == "squared" else tile * tile
            pending = is_close(squares, own_squares, other_squares) & (tile != 0)
            for _ in loop(_most(pending)):
                place, found, pending = _take(pending)
                grads = ptrs[4] + locate(strides[0], sides, batch, rows[:, None], left + place, ACCESS[0])[0]
                distances = ptrs[5] + locate(strides[1], sides, batch, rows[:, None], left + place, ACCESS[1])[0]
                grad, distance = convert(tl.load(grads, found, other=0), tl.float32), tl.load(distances, found, other=0)
                other = load_columns(ptrs, sides, chosen(sides, batch, left + place, found, 1), chunk, 1, SPEC, ALIGNED)
                total += terms.derivative(own - other, distance, grad, grad, SPEC.method)
        columns = (chunk * SPEC.columns + tl.arange(0, SPEC.columns))[None, :]
        targets, mask = ptrs[7] + places[:, None] * sides.width + columns, inside[:, None] & (columns < sides.width)
        tl.store(targets, tl.load(targets, mask, other=0) + total, mask)
