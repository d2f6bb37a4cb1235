"""knn in torch ops: a search, and then the distances of the chosen pairs, in blocks of bounded memory."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from tritongrad._distances import formulas
from tritongrad._neighbours.query import Query, batch_of

BLOCK = 1 << 22
"""How many numbers a block holds, unless one query in each batch, or y itself, has more."""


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


def _queries_at_once(x: Tensor, y: Tensor, each: int) -> int:
    """Where a query takes so many numbers in `each` batch."""
    return max(max(BLOCK, y.numel()) // max(math.prod(batch_of(x, y)) * each, 1), 1)


def _search(query: Query, x: Tensor, y: Tensor, y_lengths: Tensor | None) -> Tensor:
    x, y = (each.detach().to(torch.float32 if x.is_mps else torch.float64) for each in (x, y))
    there = None if y_lengths is None else _within(y.shape[-2], y_lengths)[..., None, :]
    # At other p, torch's cdist overflows, or passes over a NaN.
    by_cdist, problem, found = query.p in (0, 1, 2), query.problem._replace(dtype=x.dtype), []
    for block in x.split(_queries_at_once(x, y, y.shape[-2] * (1 if by_cdist else y.shape[-1])), -2):
        if by_cdist:
            scores = as_scores(torch.cdist(block, y, query.p, "donot_use_mm_for_euclid_dist"))
        else:
            scores = as_scores(formulas.norm(formulas.difference(block, y, problem), problem)[..., 0])
        found.append(first_of(scores if there is None else scores.masked_fill(~there, math.inf), query.k))
    return torch.cat(found, -2)


def _blocks(query: Query, x: Tensor, y: Tensor, *results: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Of the queries, and of tensors shaped like their results."""
    count = _queries_at_once(x, y, query.k * y.shape[-1])
    return zip(*[each.split(count, -2) for each in (x, *results)], strict=True)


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


def _norms(query: Query, d: Tensor) -> Tensor:
    """With the derivatives of the kernels: zero between equal rows, and all of it for each tie at p = inf."""
    if query.squared:
        return d.square().sum(-1)
    if query.p == 0:
        return ((d != 0).to(d.dtype) + d.masked_fill(d.isinf(), 0) * 0).sum(-1)
    if query.p == math.inf and d.shape[-1]:
        size = d.abs()
        peak = size.detach().amax(-1, keepdim=True)
        return peak[..., 0] + torch.where((size == peak) & size.isfinite(), size - size.detach(), 0).sum(-1)
    equal = (d == 0).all(-1, keepdim=True)
    if not d.shape[-1]:
        return d.sum(-1)
    return formulas.norm(d.masked_fill(equal, 1), query.problem).masked_fill(equal, 0)[..., 0]


def _distances(query: Query, x: Tensor, y: Tensor, indices: Tensor) -> Tensor:
    parts = [_norms(query, _differences(query, own, y, chosen)) for own, chosen in _blocks(query, x, y, indices)]
    return torch.cat(parts, -2)


def nearest(query: Query, x: Tensor, y: Tensor, *lengths: Tensor, differentiable: bool = False) -> list[Tensor]:
    """The distances, the indices, and the distances unrounded. A graph holds the differences of the chosen pairs."""
    indices = _search(query, x, y, lengths[-1] if query.y_padded else None)
    if query.y_padded:
        indices = indices.masked_fill(indices >= lengths[-1][..., None, None], -1)
    if query.x_padded:
        indices = indices.masked_fill(~_within(x.shape[-2], lengths[0])[..., None], -1)
    distances = _distances(query, x.detach(), y.detach(), indices)
    if differentiable:
        distances = formulas.with_slopes(distances, _distances(query, formulas.finite(x), formulas.finite(y), indices))
    distances = distances.masked_fill(indices < 0, math.inf)
    return [distances.to(query.dtype), indices, distances]


def _slopes(query: Query, grad: Tensor, x: Tensor, y: Tensor, indices: Tensor) -> Tensor:
    d = _differences(query, x, y, indices)
    weights, norms = torch.where(indices < 0, 0, grad.to(d.dtype)).unsqueeze(-1), _norms(query, d).unsqueeze(-1)
    unused = (weights == 0) & ~norms.isfinite()
    d, norms = torch.where(unused, 0, d), torch.where(unused, 0, norms)
    weights = weights if query.squared else torch.where(norms == 0, 0, weights)
    return formulas.slope(d, norms, None, weights, query.problem)


def gradients(query: Query, grad: Tensor, x: Tensor, y: Tensor, indices: Tensor) -> list[Tensor]:
    """Of `x` and `y`."""
    sums, parts = y.new_zeros(math.prod(y.shape[:-1]), y.shape[-1], dtype=query.problem.real), []
    for own, weights, chosen in _blocks(query, x, y, grad, indices):
        slopes, places = _slopes(query, weights, own, y, chosen), _places(y, chosen)
        pulls = -slopes.reshape(places.shape[0], y.shape[-1])
        sums = sums.index_add(0, places, pulls) if y.is_cpu else sums.index_put((places,), pulls, accumulate=True)
        parts.append(slopes.sum(-2))
    return [torch.cat(parts, -2).sum_to_size(x.shape).to(x.dtype), sums.reshape(y.shape).to(y.dtype)]
