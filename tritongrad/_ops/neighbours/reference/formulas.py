"""knn in torch ops: a search, and then the distances of the chosen pairs, in blocks of bounded memory."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from tritongrad._ops.distances.reference import formulas
from tritongrad._ops.distances.reference.blocks import row_blocks
from tritongrad._ops.neighbours.reference.query import Query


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
            scores = as_scores(torch.cdist(x.narrow(-2, *rows), y, query.p, "donot_use_mm_for_euclid_dist"))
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
        slopes = formulas.slopes(query.problem, weights.masked_fill(chosen < 0, 0), d) if d.shape[-1] else d
        pulls = -slopes.reshape(places.shape[0], y.shape[-1])
        sums = sums.index_add(0, places, pulls) if y.is_cpu else sums.index_put((places,), pulls, accumulate=True)
        parts.append(slopes.sum(-2))
    return [torch.cat(parts, -2).sum_to_size(x.shape).to(x.dtype), sums.reshape(y.shape).to(y.dtype)]
