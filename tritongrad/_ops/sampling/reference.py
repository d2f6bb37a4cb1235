"""The sampling ops in torch ops. Each rounds every step as its kernel does, so both choose the same rows."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from tritongrad._core.checks import precise
from tritongrad._core.layout import cdiv
from tritongrad._ops.distances.reference.blocks import row_blocks
from tritongrad._ops.neighbours.query import rising

CHUNK = 32
"""How many partial sums a squared distance has."""
_NOT_FINITE, _TAKEN = -1.0, -2.0
"""In place of a distance: for a row that comes after all finite ones, and for one that was chosen or is padding."""


class Selection(NamedTuple):
    """The settings of farthest_points."""

    k: int
    start: int | None
    """None where each cloud has its own."""
    padded: bool
    packed: bool

    def named(self, *integers: Tensor) -> tuple[Tensor | None, ...]:
        """The lengths, the offsets and the starts, from those of them that were given."""
        given = list(integers)
        return tuple([given.pop(0) if has else None for has in (self.padded, self.packed, self.start is None)])


class Ball(NamedTuple):
    """The settings of first_within."""

    k: int
    radius: float
    x_padded: bool
    y_padded: bool


def sum_of_squares(differences: Tensor) -> Tensor:
    """Over the first dim, in a fixed order: chunk is added to chunk, and then neighbours in pairs.

    A selection follows from every choice before it, so one rounding that differed would change all the rest.
    """
    width = differences.shape[0]
    if width == 0:
        return differences.sum(0)
    squares = differences * differences
    if width > CHUNK:
        padding = (0, 0) * (squares.ndim - 1) + (0, cdiv(width, CHUNK) * CHUNK - width)
        squares = functools.reduce(torch.add, (pad(squares, padding) if padding[-1] else squares).split(CHUNK))
    terms = list(squares)
    while len(terms) > 1:
        terms = [functools.reduce(torch.add, terms[at : at + 2]) for at in range(0, len(terms), 2)]
    return terms[0]


def _columns(x: Tensor) -> Tensor:
    """With the columns first, so that each op runs along the rows."""
    return x.detach().to(precise(x.dtype)).movedim(-1, 0).contiguous()


def _initial(columns: Tensor, real: Tensor) -> Tensor:
    return torch.where(real, torch.where(columns.isfinite().all(0), math.inf, _NOT_FINITE), _TAKEN).to(columns.dtype)


def _padded(x: Tensor, steps: int, counts: Tensor, starts: Tensor) -> list[Tensor]:
    columns, row = _columns(x), starts[..., None]
    nearest, chosen = _initial(columns, torch.arange(x.shape[-2], device=x.device) < counts[..., None]), [row]
    for _ in range(steps - 1):
        squares = sum_of_squares(columns - columns.gather(-1, row.expand(x.shape[-1], *row.shape)))
        nearest = torch.fmin(nearest, squares).scatter(-1, row, _TAKEN)
        chosen.append(row := nearest.argmax(-1, keepdim=True))
    return chosen


def _packed(x: Tensor, steps: int, offsets: Tensor, starts: Tensor) -> list[Tensor]:
    columns, rows = _columns(x), torch.arange(x.shape[0], device=x.device)
    # The rows before the first offset and those after the last make a cloud each, of padding.
    cloud, last = torch.searchsorted(offsets, rows, right=True), x.shape[0] - 1
    nearest, row = _initial(columns, (cloud > 0) & (cloud < offsets.shape[0])), pad(offsets[:-1] + starts, (1, 1))
    chosen = [row]
    for _ in range(steps - 1):
        own = row.clamp(max=last)[cloud]
        nearest = torch.fmin(nearest, sum_of_squares(columns - columns[:, own])).masked_fill(rows == own, _TAKEN)
        most = nearest.new_full(row.shape, _TAKEN).scatter_reduce(0, cloud, nearest, "amax")
        tied = torch.where(nearest == most[cloud], rows, last)
        chosen.append(row := torch.full_like(row, last).scatter_reduce(0, cloud, tied, "amin"))
    return [row[1:-1, None] for row in chosen]


def farthest(selection: Selection, x: Tensor, *integers: Tensor) -> Tensor:
    """The result of farthest_points."""
    (lengths, offsets, starts), k, rows = selection.named(*integers), selection.k, x.shape[-2]
    if offsets is not None:
        counts = (offsets := rising(offsets, rows)).diff()
    elif lengths is not None:
        counts = lengths.long().clamp(0, rows)
    else:
        counts = torch.full(x.shape[:-2], rows, device=x.device)
    if (steps := min(k, rows)) == 0:
        return counts.new_full((*counts.shape, k), -1)
    starts = counts.new_full((), min(selection.start or 0, rows)) if starts is None else starts.long()
    starts = starts.minimum(counts - 1).clamp(min=0)
    chosen = torch.cat(_padded(x, steps, counts, starts) if offsets is None else _packed(x, steps, offsets, starts), -1)
    return pad(chosen, (0, k - steps)).masked_fill(torch.arange(k, device=x.device) >= counts[..., None], -1)


def within(ball: Ball, x: Tensor, y: Tensor, *lengths: Tensor) -> Tensor:
    """The result of first_within."""
    queries, others, count, found = _columns(x), _columns(y), y.shape[-2], []
    rows, radius = torch.arange(count, device=x.device), queries.new_full((), 1).mul(ball.radius)
    real = rows < (lengths[-1][..., None, None] if ball.y_padded else count)
    for block in row_blocks(x, y, count * x.shape[-1] + ball.k):
        inside = sum_of_squares(others[..., None, :] - queries.narrow(-1, *block)[..., None]) < radius * radius
        # The j-th row inside is where the running count of them reaches j.
        ranks = torch.arange(1, ball.k + 1, device=x.device).expand(*inside.shape[:-1], ball.k)
        found.append(torch.searchsorted((inside & real).cumsum(-1), ranks.contiguous()))
    indices = torch.cat(found, -2)
    missing = indices == count
    if ball.x_padded:
        missing = missing | (torch.arange(x.shape[-2], device=x.device) >= lengths[0][..., None])[..., None]
    return indices.masked_fill(missing, -1)
