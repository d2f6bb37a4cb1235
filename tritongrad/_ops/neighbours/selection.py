"""The indices of the nearest rows, found by torch ops in blocks of bounded memory."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn.functional import pad

from tritongrad._core import checks
from tritongrad._ops.distances.reference import formulas
from tritongrad._ops.distances.reference.blocks import row_blocks
from tritongrad._ops.distances.reference.problem import DIRECT
from tritongrad._ops.neighbours.query import Query, rising
from tritongrad._torch import context


class _Allowed(NamedTuple):
    """The rows that each query may choose: from `low` up to `high`, but not `own`. Each is ... x n x 1, or None."""

    low: Tensor | None
    high: Tensor | None
    own: Tensor | None

    def for_queries(self, start: int, count: int) -> "_Allowed":
        return _Allowed(*[None if each is None else each.narrow(-2, start, count) for each in self])

    def masked(self, scores: Tensor, rows: Tensor) -> Tensor:
        """The `scores` of these `rows`, with inf for those that may not be chosen."""
        for bound, is_outside in zip(self, (torch.lt, torch.ge, torch.eq), strict=True):
            if bound is not None:
                scores = scores.masked_fill(is_outside(rows, bound), math.inf)
        return scores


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


def _numbers(x: Tensor) -> Tensor:
    return torch.arange(x.shape[-2], device=x.device)


def _search(query: Query, x: Tensor, y: Tensor, allowed: _Allowed) -> Tensor:
    """Every query meets every row of its batch."""
    wide, spare = formulas.widest(x), query.k if allowed.high is not None or query.radius >= 0 else 0
    # Elsewhere torch's cdist may overflow, pass over a NaN, or hold all the differences.
    by_cdist = wide == torch.float64 and (query.p in (0, 1) or (query.p == 2 and formulas.fits_float64(query.problem)))
    x, y, problem, found = x.to(wide), y.to(wide), query.problem._replace(dtype=wide), []
    for rows in row_blocks(x, y, y.shape[-2] * (1 if by_cdist else y.shape[-1]) + spare):
        if by_cdist or not y.shape[-1]:
            distances = torch.cdist(x.narrow(-2, *rows), y, query.p, DIRECT)
        else:
            distances = formulas.norm(formulas.difference(x.narrow(-2, *rows), y, problem), problem)[..., 0]
        scores = allowed.for_queries(*rows).masked(as_scores(distances), _numbers(y))
        scores = pad(scores, (0, spare), value=math.inf) if spare else scores
        best = first_of(scores, query.k)
        found.append(best.masked_fill(scores.gather(-1, best) == math.inf, -1))
    return torch.cat(found, -2)


def _may_read(offsets: Tensor) -> bool:
    """Whether the values of these may steer the work: reading them is free, and no tracer would keep them for good."""
    traced = is_compiling() or torch.jit.is_tracing() or context.in_dispatch_mode()
    return not traced and offsets.is_cpu and checks.is_plain(offsets)


def _search_by_size(query: Query, x: Tensor, y: Tensor, x_offsets: Tensor, y_offsets: Tensor) -> Tensor:
    """Packed clouds whose sizes agree to a factor of two are searched together, as a padded batch."""
    x_sizes, y_sizes = x_offsets.diff(), y_offsets.diff()
    classes = 64 * x_sizes.float().log2().ceil() + y_sizes.float().log2().ceil()  # -inf if either cloud is empty
    found = [x_offsets.new_full((1, query.k), -1)]
    places = x_offsets.new_zeros(x.shape[0])  # where each query's result is among those found
    for each in classes[classes >= 0].unique():
        (clouds,) = (classes == each).nonzero(as_tuple=True)
        x_starts, y_starts = x_offsets[clouds, None], y_offsets[clouds, None]
        queries = x_starts + torch.arange(int(x_sizes[clouds].max()), device=x.device)
        rows = y_starts + torch.arange(int(y_sizes[clouds].max()), device=x.device)
        high = y_sizes[clouds, None, None].expand(*queries.shape, 1)
        allowed = _Allowed(None, high, (queries - y_starts)[..., None] if query.exclude_self else None)
        best = _search(query, x[queries.clamp(max=x.shape[0] - 1)], y[rows.clamp(max=y.shape[0] - 1)], allowed)
        real = queries < x_starts + x_sizes[clouds, None]
        places[queries[real]] = sum(map(len, found)) + torch.arange(int(real.sum()), device=x.device)
        found.append(torch.where(best < 0, -1, best + y_starts[..., None])[real])
    return torch.cat(found)[places]


def nearest_indices(query: Query, x: Tensor, y: Tensor, *extents: Tensor) -> Tensor:
    """Nearest first, and -1 where a query has no more rows to choose from. The radius plays no part."""
    x, y, queries, low, high = x.detach(), y.detach(), _numbers(x)[:, None], None, None
    if query.packed:
        x_offsets, y_offsets = rising(extents[0], x.shape[0]), rising(extents[1], y.shape[0])
        if all(map(_may_read, extents)):
            return _search_by_size(query, x, y, x_offsets, y_offsets)
        # The repeated ends give an empty range to a query before the first cloud, or after the last.
        bounds = torch.cat([y_offsets[:1], y_offsets, y_offsets[-1:]])
        starts = x_offsets.new_zeros(x.shape[0] + 1).scatter_add(0, x_offsets, torch.ones_like(x_offsets))
        clouds = starts.cumsum(0)[:-1, None]
        low, high = bounds[clouds], bounds[clouds + 1]
    elif query.y_padded:
        high = extents[-1].long()[..., None, None].expand(*extents[-1].shape, x.shape[-2], 1)
    indices = _search(query, x, y, _Allowed(low, high, queries if query.exclude_self else None))
    return indices.masked_fill(queries >= extents[0].long()[..., None, None], -1) if query.x_padded else indices
