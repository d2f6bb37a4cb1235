"""Two batches of rows, as kernels address them, and the norms of the differences of chosen pairs."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from tritongrad._core.tiles import below, convert, load, loop, offsets_along, zeros
from tritongrad._ops.distances.kernels import terms

STRETCH = tl.constexpr(64)
"""So many chunks are summed on their own, which keeps the rounding of a very wide row small."""


@dataclass(frozen=True)
class RowSpec:
    """What a kernel on pairs of rows is compiled for."""

    method: tl.constexpr
    """Triton cannot pass a bare string on to a device function."""
    real: Any
    columns: int
    """How many a tile has."""
    vectors: tuple[int, ...]
    """For each operand, how many neighbouring columns one access can move."""


class Sides(NamedTuple):
    """The layout of both operands. Side 0 is the first pointer of a kernel, and side 1 the second."""

    batches: tl.tuple
    """The broadcast batches as one axis. It has each side's strides, and then those that count each side's own."""
    rows: tl.tuple
    row_strides: tl.tuple
    column_strides: tl.tuple
    width: tl.tensor


@triton.jit
def own_batch(sides: Sides, batch: tl.tensor, SIDE: tl.constexpr) -> tl.tensor:
    return offsets_along(batch, sides.batches, 2 + SIDE)


@triton.jit
def length_of(ptrs: tl.tuple, AT: tl.constexpr, batch: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """How many of a batch's `rows` count, by the lengths in the pointer AT, if there is one."""
    if AT is None:
        length = batch * 0 + rows
    else:
        length = tl.minimum(tl.maximum(tl.load(ptrs[AT] + batch).to(tl.int64), 0), rows)
    return length


class Chosen(NamedTuple):
    """Some rows of one side. Their tensors end in a dim of 1, for the columns."""

    starts: tl.tensor
    valid: tl.tensor


@triton.jit
def chosen(sides: Sides, batch: tl.tensor, rows: tl.tensor, valid: tl.tensor, SIDE: tl.constexpr) -> Chosen:
    return Chosen(offsets_along(batch, sides.batches, SIDE) + rows.to(tl.int64) * sides.row_strides[SIDE], valid)


@triton.jit
def load_columns(
    ptrs: tl.tuple,
    sides: Sides,
    rows: Chosen,
    chunk: tl.tensor,
    SIDE: tl.constexpr,
    SPEC: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tensor:
    """One `chunk` of the columns of some `rows`. What is not there is zero."""
    columns = chunk * SPEC.columns + tl.arange(0, SPEC.columns).to(tl.int64)
    offsets = rows.starts + columns * sides.column_strides[SIDE]
    mask = rows.valid & below(columns, sides.width, SPEC.vectors[SIDE])
    AXIS: tl.constexpr = 0 if SPEC.columns == 1 else len(offsets.shape) - 1
    return convert(load(ptrs[SIDE], offsets, mask, 0, AXIS, SPEC.vectors[SIDE], ALIGNED), SPEC.real)


@triton.jit
def differences(
    ptrs: tl.tuple, sides: Sides, pairs: tl.tuple, chunk: tl.tensor, SPEC: tl.constexpr, ALIGNED: tl.constexpr
) -> tl.tensor:
    first = load_columns(ptrs, sides, pairs[0], chunk, 0, SPEC, ALIGNED)
    return first - load_columns(ptrs, sides, pairs[1], chunk, 1, SPEC, ALIGNED)


@triton.jit
def two_sum(total: tl.tensor, term: tl.tensor) -> tl.tuple:
    """The sum, and what it rounded away. Over a wide row of like terms, that would add up."""
    rounded = total + term
    return rounded, term - (rounded - total)


@triton.jit
def _walk(
    ptrs: tl.tuple,
    sides: Sides,
    pairs: tl.tuple,
    scale: tl.tensor,
    p: tl.tensor,
    SCALED: tl.constexpr,
    SPEC: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tuple:
    peaks = zeros(pairs[1].starts.shape[0], SPEC.columns, SPEC.real)
    totals, sums, chunks = peaks, peaks, tl.cdiv(sides.width, SPEC.columns)
    for stretch in loop(tl.cdiv(chunks, STRETCH)):
        for chunk in loop(tl.minimum(chunks - stretch * STRETCH, STRETCH)):
            size = tl.abs(differences(ptrs, sides, pairs, stretch * STRETCH + chunk, SPEC, ALIGNED))
            peaks, sums = terms.accumulate(peaks, sums, size / scale if SCALED else size, p, SPEC.method)
        # What this sum rounds away starts the next stretch, as in Kahan's summation.
        before, totals = totals, totals + sums
        sums = tl.where(totals < terms.INF, sums - (totals - before), 0.0)
    return terms.leading_along(peaks, 1, SPEC.method), tl.sum(totals, 1, keep_dims=True)


@triton.jit
def norms(
    ptrs: tl.tuple, sides: Sides, pairs: tl.tuple, p: tl.tensor, SPEC: tl.constexpr, ALIGNED: tl.constexpr
) -> tl.tensor:
    """A column with the distance of each of the `pairs`. None depends on its neighbours, so equal rows tie."""
    real_p = tl.full((), p, SPEC.real)
    scale, total = _walk(ptrs, sides, pairs, real_p, real_p, False, SPEC, ALIGNED)
    if terms.is_scaled(SPEC.method):
        scale = terms.scale_for(scale, real_p, SPEC.method)
        if tl.max((scale != 1).to(tl.int32)) > 0:
            total = _walk(ptrs, sides, pairs, scale, real_p, True, SPEC, ALIGNED)[1]
    return terms.root(scale, total, tl.full((), p, tl.float64), SPEC.method)
