"""knn in torch ops: its result, its errors, and a search in blocks of bounded memory. Nothing here imports Triton."""

import math
from collections.abc import Iterator
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from tritongrad._core.arguments import is_int
from tritongrad._core.checks import FLOATS, precise
from tritongrad._core.layout import Ints, broadcast
from tritongrad._ops.distances.reference import formulas
from tritongrad._ops.distances.reference.blocks import row_blocks
from tritongrad._ops.distances.reference.problem import DIRECT, Problem, batch_shape, cdist_dtype

_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


class Neighbours(NamedTuple):
    """The result of `knn`."""

    distances: Tensor
    indices: Tensor

    @property
    def values(self) -> Tensor:
        """The distances, under the name that `topk` gives them."""
        return self.distances


class Query(NamedTuple):
    k: int
    p: float
    squared: bool
    dtype: torch.dtype
    """The distances'."""
    x_padded: bool
    y_padded: bool
    """Whether each operand has lengths."""
    wanted: tuple[bool, ...]

    @property
    def problem(self) -> Problem:
        return Problem(self.p, self.dtype, self.wanted[:2], pairs=True, squared=self.squared)

    def dtypes(self) -> list[torch.dtype]:
        """The distances, the indices and, for backward, an unrounded copy of the distances that no caller can write."""
        return [self.dtype, torch.int64, *[precise(self.dtype)] * any(self.wanted)]


def _points_error(op: str, x: Any, y: Any) -> Exception | None:
    for name, each in (("x", x), ("y", y)):
        if not isinstance(each, Tensor):
            return TypeError(f"{op}(): {name} must be a tensor, not {type(each).__name__}")
        if each.dtype not in FLOATS:
            return RuntimeError(f"{op}(): {name} must be floating point, but is {each.dtype}")
        if each.ndim < 2:
            return RuntimeError(f"{op}(): {name} must have at least 2 dims, for rows and columns, but has {each.ndim}")
    if x.device != y.device:
        return RuntimeError(f"{op}(): x is on {x.device} and y on {y.device}, not on the same device")
    if cdist_dtype(x) != cdist_dtype(y):
        return RuntimeError(f"{op}(): x is {x.dtype} and y is {y.dtype}, but they must have the same dtype")
    if x.shape[-1] != y.shape[-1]:
        return RuntimeError(f"{op}(): x has {x.shape[-1]} columns and y has {y.shape[-1]}, but they must have as many")
    if broadcast(x.shape[:-2], y.shape[:-2]) is None:
        return RuntimeError(
            f"{op}(): the batches of x, {list(x.shape[:-2])}, and of y, {list(y.shape[:-2])}, do not broadcast"
        )
    return None


def _lengths_error(op: str, name: str, lengths: Any, own: Tensor, batch: Ints) -> Exception | None:
    if lengths is None:
        return None
    if not isinstance(lengths, Tensor):
        return TypeError(f"{op}(): {name} must be a tensor, not {type(lengths).__name__}")
    if lengths.dtype not in _INTEGERS:
        return RuntimeError(f"{op}(): {name} must hold integers, but is {lengths.dtype}")
    if lengths.device != own.device:
        return RuntimeError(
            f"{op}(): {name} is on {lengths.device} and the rows on {own.device}, not on the same device"
        )
    if lengths.shape != own.shape[:-2] and lengths.shape != batch:
        return RuntimeError(
            f"{op}(): {name} must have the batches' shape, {list(batch)}, but has {list(lengths.shape)}"
        )
    return None


def argument_error(
    op: str, x: Any, y: Any, x_lengths: Any, y_lengths: Any, k: Any, p: Any, squared: bool
) -> Exception | None:
    """The error to raise for these arguments, if any."""
    if (error := _points_error(op, x, y)) is not None:
        return error
    if not is_int(k) and not isinstance(k, torch.SymInt):
        return TypeError(f"{op}(): k must be an int, not {type(k).__name__}")
    if y_lengths is not None or op == "chamfer":  # these have an answer for too few rows
        if k < 1:
            return RuntimeError(f"{op}(): k must be at least 1, but is {k}")
    elif y.shape[-2] == 0:
        return RuntimeError(f"{op}(): there are no rows among which to search")
    elif not 1 <= k <= y.shape[-2]:
        return RuntimeError(f"{op}(): k must be from 1 to the {y.shape[-2]} rows among which it searches, but is {k}")
    if type(p) not in (int, float) and not isinstance(p, Real):
        return TypeError(f"{op}(): p must be a number, not {type(p).__name__}")
    if not p >= 0:
        return RuntimeError(f"{op}(): p must not be negative, but is {p}")
    if squared and p != 2:
        return RuntimeError(f"{op}(): squared=True needs p=2, but p is {p}")
    error = _lengths_error(op, "x_lengths", x_lengths, x, batch_shape(x, y))
    return _lengths_error(op, "y_lengths", y_lengths, y, batch_shape(x, y)) if error is None else error


def _within(count: int, lengths: Tensor) -> Tensor:
    return torch.arange(count, device=lengths.device) < lengths[..., None]


def first_of(scores: Tensor, k: int) -> Tensor:
    """The places of the k lowest along the last dim, in order. Of equal ones, the first wins: `topk` may take any."""
    count, last = scores.shape[-1], scores.topk(k, largest=False).values[..., -1:]
    places = torch.arange(count, device=scores.device)
    order = torch.where(scores < last, places - count, torch.where(scores == last, places, count))
    kept = order.topk(k, largest=False).indices
    return kept.gather(-1, scores.gather(-1, kept).sort(stable=True).indices)


def as_scores(distances: Tensor) -> Tensor:
    """With inf and then NaN as the largest numbers, which leaves inf for what is not there."""
    most = torch.finfo(distances.dtype).max
    return distances.nan_to_num(most, most * (1 - torch.finfo(distances.dtype).eps))


def _search(query: Query, x: Tensor, y: Tensor, y_lengths: Tensor | None) -> Tensor:
    """Where a batch has fewer than k rows, the last indices are past its length."""
    wide = formulas.widest(x)
    # Elsewhere torch's cdist may overflow, pass over a NaN, or hold all the differences.
    by_cdist = wide == torch.float64 and (query.p in (0, 1) or (query.p == 2 and formulas.fits_float64(query.problem)))
    x, y, problem, found = x.detach().to(wide), y.detach().to(wide), query.problem._replace(dtype=wide), []
    for rows in row_blocks(x, y, y.shape[-2] * (1 if by_cdist else y.shape[-1]) + query.k * query.y_padded):
        if by_cdist or not y.shape[-1]:
            scores = as_scores(torch.cdist(x.narrow(-2, *rows), y, query.p, DIRECT))
        else:
            scores = as_scores(formulas.norm(formulas.difference(x.narrow(-2, *rows), y, problem), problem)[..., 0])
        if y_lengths is not None:
            scores = scores.masked_fill(~_within(y.shape[-2], y_lengths)[..., None, :], math.inf)
            scores = pad(scores, (0, query.k), value=math.inf)
        found.append(first_of(scores, query.k))
    return torch.cat(found, -2)


def _blocks(query: Query, x: Tensor, y: Tensor, *results: Tensor) -> Iterator[list[Tensor]]:
    """Of the queries, and of tensors shaped like their results."""
    for rows in row_blocks(x, y, query.k * y.shape[-1]):
        yield [each.narrow(-2, *rows) for each in (x, *results)]


def _places(y: Tensor, indices: Tensor) -> Tensor:
    """The chosen rows, counted through y's batches."""
    firsts = torch.arange(math.prod(y.shape[:-2]), device=y.device).view(*y.shape[:-2], 1, 1) * y.shape[-2]
    return (firsts + indices.clamp(min=0)).flatten()


def _differences(query: Query, x: Tensor, y: Tensor, indices: Tensor) -> Tensor:
    """Zero where there is no pair. Each way of gathering has a deterministic gradient on its own device."""
    flat, places = y.to(query.problem.real).flatten(0, -2), _places(y, indices)
    chosen = flat.index_select(0, places) if y.is_cpu else flat[places]
    d = x.to(flat.dtype).unsqueeze(-2) - chosen.view(*indices.shape, y.shape[-1])
    return d.masked_fill(indices[..., None] < 0, 0)


def _distances(query: Query, x: Tensor, y: Tensor, indices: Tensor, differentiable: bool) -> Tensor:
    norm, parts = formulas.differentiable_norm if differentiable else formulas.norm, []
    for own, chosen in _blocks(query, x, y, indices):
        d = _differences(query, own, y, chosen)
        parts.append(norm(d, query.problem).squeeze(-1) if d.shape[-1] else d.sum(-1))
    return torch.cat(parts, -2)


def nearest(query: Query, x: Tensor, y: Tensor, *lengths: Tensor, differentiable: bool = False) -> list[Tensor]:
    """The distances, the indices, and the distances unrounded. A graph holds the differences of the chosen pairs."""
    indices = _search(query, x, y, lengths[-1] if query.y_padded else None)
    if query.y_padded:
        indices = indices.masked_fill(indices >= lengths[-1].long().clamp(max=y.shape[-2])[..., None, None], -1)
    if query.x_padded:
        indices = indices.masked_fill(~_within(x.shape[-2], lengths[0])[..., None], -1)
    distances = _distances(query, x, y, indices, differentiable).masked_fill(indices < 0, math.inf)
    return [distances.to(query.dtype, copy=True), indices, distances]


def gradients(query: Query, grad: Tensor, x: Tensor, y: Tensor, indices: Tensor) -> list[Tensor]:
    """Of `x` and `y`."""
    sums, parts = y.new_zeros(math.prod(y.shape[:-1]), y.shape[-1], dtype=query.problem.real), []
    for own, weights, chosen in _blocks(query, x, y, grad, indices):
        d, places = _differences(query, own, y, chosen), _places(y, chosen)
        grads = formulas.difference_gradient(query.problem, weights.masked_fill(chosen < 0, 0), d) if d.shape[-1] else d
        of_y = -grads.reshape(places.shape[0], y.shape[-1])
        sums = sums.index_add(0, places, of_y) if y.is_cpu else sums.index_put((places,), of_y, accumulate=True)
        parts.append(grads.sum(-2))
    return [torch.cat(parts, -2).sum_to_size(x.shape).to(x.dtype), sums.reshape(y.shape).to(y.dtype)]
