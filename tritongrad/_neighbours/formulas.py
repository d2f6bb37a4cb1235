"""knn in torch ops: a search in blocks of bounded memory, and then differentiable distances of the chosen pairs."""

import math

import torch
from torch import Tensor

from tritongrad._distances import formulas
from tritongrad._neighbours.query import Query, batch_of

BLOCK = 1 << 22
"""How many distances the search holds at once, unless one query in each batch has more."""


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
    x, y = (each.detach().to(torch.float32 if x.is_mps else torch.float64) for each in (x, y))
    there = None if y_lengths is None else _within(y.shape[-2], y_lengths)[..., None, :]
    found = []
    for block in x.split(max(BLOCK // max(math.prod(batch_of(x, y)) * y.shape[-2], 1), 1), -2):
        if query.p in (0, 1, 2):
            distances = torch.cdist(block, y, query.p, "donot_use_mm_for_euclid_dist")
        else:
            distances = _without_overflow(query, block, y)
        scores = as_scores(distances)
        found.append(first_of(scores if there is None else scores.masked_fill(~there, math.inf), query.k))
    return torch.cat(found, -2)


def _without_overflow(query: Query, x: Tensor, y: Tensor) -> Tensor:
    """torch's cdist overflows at a large p, and passes over a NaN at inf."""
    problem = query.problem._replace(dtype=x.dtype)
    parts = y.split(max(y.shape[-2] // max(y.shape[-1], 1), 1), -2)
    return torch.cat([formulas.norm(formulas.difference(x, part, problem), problem)[..., 0] for part in parts], -1)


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
    return (
        formulas.norm(d.masked_fill(equal, 1), query.problem).masked_fill(equal, 0)[..., 0]
        if d.shape[-1]
        else d.sum(-1)
    )


def nearest(query: Query, x: Tensor, y: Tensor, *lengths: Tensor) -> list[Tensor]:
    """The distances, the indices, and the distances unrounded."""
    indices = _search(query, x, y, lengths[-1] if query.y_padded else None)
    if query.y_padded:
        indices = indices.masked_fill(indices >= lengths[-1][..., None, None], -1)
    if query.x_padded:
        indices = indices.masked_fill(~_within(x.shape[-2], lengths[0])[..., None], -1)
    distances = _norms(query, _differences(query, x, y, indices)).masked_fill(indices < 0, math.inf)
    return [distances.to(query.dtype), indices, distances]


def gradients(query: Query, grad: Tensor, x: Tensor, y: Tensor, indices: Tensor) -> list[Tensor]:
    """Of `x` and `y`."""
    d, problem = _differences(query, x, y, indices), query.problem
    weights = torch.where(indices < 0, 0, grad.to(d.dtype)).unsqueeze(-1)
    norms = _norms(query, d).unsqueeze(-1)
    unused = (weights == 0) & ~norms.isfinite()
    d, norms = torch.where(unused, 0, d), torch.where(unused, 0, norms)
    slopes = formulas.slope(d, norms, None, weights if query.squared else torch.where(norms == 0, 0, weights), problem)
    pulls, places = -slopes.reshape(-1, y.shape[-1]), _places(y, indices)
    zeros = pulls.new_zeros(math.prod(y.shape[:-1]), y.shape[-1])
    sums = zeros.index_add(0, places, pulls) if y.is_cpu else zeros.index_put((places,), pulls, accumulate=True)
    return [slopes.sum(-2).sum_to_size(x.shape).to(x.dtype), sums.reshape(y.shape).to(y.dtype)]
