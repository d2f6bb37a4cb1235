"""knn and its gradient in torch ops, in blocks of bounded memory. Nothing here imports Triton."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from tritongrad._ops.distances.reference import formulas
from tritongrad._ops.distances.reference.blocks import row_blocks
from tritongrad._ops.neighbours.query import Query
from tritongrad._ops.neighbours.selection import nearest_indices


class Neighbours(NamedTuple):
    """The result of `knn`."""

    distances: Tensor
    indices: Tensor

    @property
    def values(self) -> Tensor:
        """The distances, under the name that `topk` gives them."""
        return self.distances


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
    return d.masked_fill(indices[..., None] < 0, 0) if query.may_lack_rows else d


def _distances(query: Query, x: Tensor, y: Tensor, indices: Tensor, differentiable: bool) -> Tensor:
    norm, parts = formulas.differentiable_norm if differentiable else formulas.norm, []
    for own, chosen in _blocks(query, x, y, indices):
        d = _differences(query, own, y, chosen)
        parts.append(norm(d, query.problem).squeeze(-1) if d.shape[-1] else d.sum(-1))
    return torch.cat(parts, -2)


def _within_radius(query: Query, distances: Tensor) -> Tensor:
    """The search ranks by wider sums, so two distances may be out of order by a rounding. That must leave no gap."""
    radius = distances.new_ones(()) * query.radius
    return (distances <= (radius * radius if query.squared else radius)).logical_not().cumsum(-1) == 0


def nearest(query: Query, x: Tensor, y: Tensor, *extents: Tensor, differentiable: bool = False) -> list[Tensor]:
    """The distances, the indices, and the distances unrounded. A graph holds the differences of the chosen pairs."""
    indices = nearest_indices(query, x, y, *extents)
    distances = _distances(query, x, y, indices, differentiable)
    if query.radius >= 0:
        indices = indices.where(_within_radius(query, distances.detach()), -1)
    distances = distances.masked_fill(indices < 0, math.inf)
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
