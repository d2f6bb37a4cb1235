"""Two batches of rows, as kernels address them, and the norms of the differences of chosen pairs."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tritongrad._core import layout
from tritongrad._core.layout import Ints
from tritongrad._core.tiles import below, convert, load, loop, offsets_along, triton_type, zeros
from tritongrad._ops.distances.kernels import terms
from tritongrad._ops.distances.reference.problem import Problem

STRETCH = tl.constexpr(64)
"""So many chunks are summed on their own, which keeps the rounding of a very wide row small."""


@dataclass(frozen=True)
class Form:
    """What a kernel on pairs of rows is compiled for."""

    method: tl.constexpr
    """Triton cannot pass a bare string on to a device function."""
    real: Any
    columns: int
    """How many a tile has."""
    vectors: tuple[int, ...]
    """For each operand, how many neighbouring columns one access can move."""


def batch_axis(batch: Ints, *strides: Ints) -> tuple[Any, ...]:
    return layout.flattened(layout.collapse(layout.dims_of(batch, *strides), len(strides)))


def along(batch: Ints, x: Tensor) -> Ints:
    """The strides of x's batches, broadcast to `batch`."""
    return layout.broadcast_strides(x.shape[:-2], x.stride()[:-2], batch)


def vector_of(x: Tensor, axis: int = -1) -> int:
    others = [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1]
    fits = x.stride(axis) == 1 and x.shape[axis] % 4 == 0 and sum([stride % 4 > 0 for stride in others]) == 1
    return 4 if fits else 1


def form_of(problem: Problem, columns: int, *operands: Tensor) -> Form:
    """With tiles of at most so many `columns`."""
    columns = min(max(layout.power_of_two(operands[0].shape[-1]), 4), columns)
    vectors = tuple([min(vector_of(x), columns) for x in operands])
    return Form(tl.constexpr(problem.method), triton_type(problem.real), columns, vectors)


def sides_of(x: Tensor, y: Tensor, batch: Ints) -> tuple[Any, ...]:
    """The fields of `Sides`."""
    own = [layout.broadcast_strides(z.shape[:-2], layout.dense_strides(z.shape[:-2]), batch) for z in (x, y)]
    batches = batch_axis(batch, along(batch, x), along(batch, y), *own)
    return batches, (x.shape[-2], y.shape[-2]), (x.stride(-2), y.stride(-2)), (x.stride(-1), y.stride(-1)), x.shape[-1]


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
    wanted: tl.tensor


@triton.jit
def chosen(sides: Sides, batch: tl.tensor, rows: tl.tensor, wanted: tl.tensor, SIDE: tl.constexpr) -> Chosen:
    return Chosen(offsets_along(batch, sides.batches, SIDE) + rows.to(tl.int64) * sides.row_strides[SIDE], wanted)


@triton.jit
def load_columns(
    ptrs: tl.tuple,
    sides: Sides,
    rows: Chosen,
    chunk: tl.tensor,
    SIDE: tl.constexpr,
    FORM: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tensor:
    """One `chunk` of the columns of some `rows`. What is not there is zero."""
    columns = chunk * FORM.columns + tl.arange(0, FORM.columns).to(tl.int64)
    offsets = rows.starts + columns * sides.column_strides[SIDE]
    mask = rows.wanted & below(columns, sides.width, FORM.vectors[SIDE])
    AXIS: tl.constexpr = 0 if FORM.columns == 1 else len(offsets.shape) - 1
    return convert(load(ptrs[SIDE], offsets, mask, 0, AXIS, FORM.vectors[SIDE], ALIGNED), FORM.real)


@triton.jit
def differences(
    ptrs: tl.tuple, sides: Sides, pairs: tl.tuple, chunk: tl.tensor, FORM: tl.constexpr, ALIGNED: tl.constexpr
) -> tl.tensor:
    first = load_columns(ptrs, sides, pairs[0], chunk, 0, FORM, ALIGNED)
    return first - load_columns(ptrs, sides, pairs[1], chunk, 1, FORM, ALIGNED)


@triton.jit
def _walk(
    ptrs: tl.tuple,
    sides: Sides,
    pairs: tl.tuple,
    scale: tl.tensor,
    p: tl.tensor,
    SCALED: tl.constexpr,
    FORM: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tuple:
    peaks = zeros(pairs[1].starts.shape[0], FORM.columns, FORM.real)
    totals, chunks = peaks, tl.cdiv(sides.width, FORM.columns)
    for stretch in loop(tl.cdiv(chunks, STRETCH)):
        sums = tl.zeros_like(totals)
        for chunk in loop(tl.minimum(chunks - stretch * STRETCH, STRETCH)):
            size = tl.abs(differences(ptrs, sides, pairs, stretch * STRETCH + chunk, FORM, ALIGNED))
            peaks, sums = terms.accumulate(peaks, sums, size / scale if SCALED else size, p, FORM.method)
        totals += sums
    return terms.leading_along(peaks, 1, FORM.method), tl.sum(totals, 1, keep_dims=True)


@triton.jit
def norms(
    ptrs: tl.tuple, sides: Sides, pairs: tl.tuple, p: tl.tensor, FORM: tl.constexpr, ALIGNED: tl.constexpr
) -> tl.tensor:
    """A column with the distance of each of the `pairs`. None depends on its neighbours, so equal rows tie."""
    real_p = tl.full((), p, FORM.real)
    scale, total = _walk(ptrs, sides, pairs, real_p, real_p, False, FORM, ALIGNED)
    if terms.is_scaled(FORM.method):
        scale = terms.usable(scale)
        scale = tl.where(terms.out_of_range(scale, real_p, FORM.method), scale, 1.0)
        if tl.max((scale != 1).to(tl.int32)) > 0:
            total = _walk(ptrs, sides, pairs, scale, real_p, True, FORM, ALIGNED)[1]
    return terms.root(scale, total, tl.full((), p, tl.float64), FORM.method)
