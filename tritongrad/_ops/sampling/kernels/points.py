"""The rows of one cloud, and their squared distances from a point, rounded just as `reference.sum_of_squares` does."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import triton
import triton.language as tl

from tritongrad._core.tiles import below, load, loop, widen, zeros
from tritongrad._ops.sampling import reference

CHUNK, _HALVINGS = tl.constexpr(reference.CHUNK), tl.constexpr(reference.CHUNK.bit_length() - 1)


@dataclass(frozen=True)
class Columns:
    """What the rows are compiled for."""

    real: Any
    held: int
    """The width, where a row is kept in registers. With 0, rows of any width are read again for each distance."""
    vector: int
    """How many columns of those one access can move."""

    def without_vectors(self) -> "Columns":
        return replace(self, vector=1)


class Cloud(NamedTuple):
    base: tl.tensor
    count: tl.tensor
    row_stride: tl.tensor
    column_stride: tl.tensor
    width: tl.tensor


@triton.constexpr_function
def for_pointers(columns: Columns, aligned: bool) -> Columns:
    return columns if aligned else columns.without_vectors()


@triton.jit
def places(ROWS: tl.constexpr, THREADS: tl.constexpr) -> tl.tensor:
    return tl.arange(0, ROWS)[:, None] * THREADS + tl.arange(0, THREADS)[None, :]


@triton.jit
def mark_unused(results: tl.tensor, used: tl.tensor, k: tl.tensor, THREADS: tl.constexpr) -> None:
    while used < k:
        at = used + tl.arange(0, THREADS)
        tl.store(results + at, -1, at < k)
        used += THREADS


@triton.jit
def read(cloud: Cloud, rows: tl.tensor, COLUMNS: tl.constexpr) -> tl.tuple:
    """A tensor for each column of the `rows`, or only their offsets. One that is past the end reads the last row."""
    offsets = tl.minimum(rows, cloud.count - 1) * cloud.row_stride
    if COLUMNS.held == 0:
        points = (offsets,)
    else:
        points = ()
        for column in tl.static_range(tl.constexpr(COLUMNS.held)):
            base = cloud.base + column * cloud.column_stride
            if len(offsets.shape) == 2:
                points += (widen(load(base, offsets, offsets >= 0, 0, 1, 1, False)),)
            else:
                points += (widen(tl.load(base + offsets)),)
    return points


@triton.jit
def _square(x: tl.tensor) -> tl.tensor:
    """A plain product would be fused with the sum that takes it, and skip the rounding that torch's ops have."""
    return tl.fma(x, x, tl.zeros_like(x))


@triton.jit
def _in_pairs(terms: tl.tuple) -> tl.tensor:
    HALF: tl.constexpr = 4 if len(terms) > 4 else 2 if len(terms) > 2 else 1
    if len(terms) == 1:
        total = terms[0]
    else:
        total = _in_pairs(terms[:HALF]) + _in_pairs(terms[HALF:])
    return total


@triton.jit
def held_squares(points: tl.tuple, centre: tl.tuple) -> tl.tensor:
    terms = ()
    for column in tl.static_range(len(points)):
        terms += (_square(points[column] - centre[column]),)
    return _in_pairs(terms)


@triton.jit
def _chunk(cloud: Cloud, offsets: tl.tensor, columns: tl.tensor, ROWS: tl.constexpr, VECTOR: tl.constexpr) -> tl.tensor:
    starts = tl.reshape(offsets, (ROWS, 1)) if len(offsets.shape) > 0 else offsets
    inside = below(columns, cloud.width, VECTOR)[None, :]
    return widen(load(cloud.base, starts + columns[None, :] * cloud.column_stride, inside, 0, 1, VECTOR, True))


@triton.jit
def squares(cloud: Cloud, points: tl.tuple, source: Cloud, centre: tl.tuple, COLUMNS: tl.constexpr) -> tl.tensor:
    """From a tile of `points` of the `cloud` to a `centre` in the `source`. That is one row, or one for each point."""
    if COLUMNS.held > 0:
        result = held_squares(points, centre)
    else:
        ROWS: tl.constexpr = points[0].shape[0] * points[0].shape[1]
        sums = zeros(ROWS, CHUNK, COLUMNS.real)
        for chunk in loop(tl.cdiv(cloud.width, CHUNK)):
            columns = chunk * CHUNK + tl.arange(0, CHUNK)
            own = _chunk(cloud, points[0], columns, ROWS, COLUMNS.vector)
            sums += _square(own - _chunk(source, centre[0], columns, ROWS, COLUMNS.vector))
        for _ in tl.static_range(_HALVINGS):
            sums = tl.sum(tl.reshape(sums, (ROWS, sums.shape[1] // 2, 2)), 2)
        result = tl.reshape(sums, points[0].shape)
    return result
