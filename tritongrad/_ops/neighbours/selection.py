"""The indices of the nearest rows, found by torch ops in blocks of bounded memory."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from tritongrad._core.checks import PLAIN_TYPES
from tritongrad._core.compiled import define_op
from tritongrad._core.layout import cdiv
from tritongrad._ops.distances.reference import formulas
from tritongrad._ops.distances.reference.blocks import is_fixed, row_blocks
from tritongrad._ops.distances.reference.problem import DIRECT, batch_shape
from tritongrad._ops.neighbours import narrowing
from tritongrad._ops.neighbours.query import Query, may_read, rising
from tritongrad._torch import context, dynamo

_RUN = 1 << 16
"""How many numbers of each operand are gathered at a time, so that they stay in the cache."""


class _Allowed(NamedTuple):
    """The rows that each query may choose: from `low` up to `high`, but not `own`. Each is ... x n x 1, or None."""

    low: Tensor | None
    high: Tensor | None
    own: Tensor | None

    def for_queries(self, start: int, count: int) -> "_Allowed":
        return _Allowed(*[None if each is None else each.narrow(-2, start, count) for each in self])

    def masked(self, scores: Tensor, rows: Tensor, fill: Callable[..., Tensor] = Tensor.masked_fill) -> Tensor:
        """The `scores` of these `rows`, with inf for those that may not be chosen."""
        for bound, is_outside in zip(self, (torch.lt, torch.ge, torch.eq), strict=True):
            if bound is not None:
                scores = fill(scores, is_outside(rows, bound), math.inf)
        return scores


def first_of(scores: Tensor, k: int) -> Tensor:
    """The places of the k lowest along the last dim, in order. Of equal ones, the first wins: `topk` may take any."""
    if scores.is_cpu and is_fixed(scores.shape[-1]) and scores.shape[-1] <= 2 * k + 32:
        return scores.sort(stable=True).indices[..., :k].contiguous()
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


def _fits_cdist(query: Query, wide: torch.dtype) -> bool:
    """Elsewhere torch's cdist may overflow, pass over a NaN, or hold all the differences."""
    return wide == torch.float64 and (query.p in (0, 1) or (query.p == 2 and formulas.fits_float64(query.problem)))


def _exact_scores(query: Query, x: Tensor, y: Tensor) -> Tensor:
    """The matrix by which rows are ranked, from operands in the widest dtype."""
    if _fits_cdist(query, x.dtype) or not y.shape[-1]:
        return as_scores(torch.cdist(x, y, query.p, DIRECT))
    problem = query.problem._replace(dtype=x.dtype)
    return as_scores(formulas.norm(formulas.difference(x, y, problem), problem)[..., 0])


def _search_all(query: Query, x: Tensor, y: Tensor, allowed: _Allowed) -> Tensor:
    """With exact distances for every pair. It reads no value, so any device and any tracer can follow it."""
    wide, spare = formulas.widest(x), query.k if query.may_lack_rows else 0
    x, y, found = x.to(wide), y.to(wide), []
    for rows in row_blocks(x, y, y.shape[-2] * (1 if _fits_cdist(query, wide) else y.shape[-1]) + spare):
        scores = allowed.for_queries(*rows).masked(_exact_scores(query, x.narrow(-2, *rows), y), _numbers(y))
        scores = pad(scores, (0, spare), value=math.inf) if spare else scores
        best = first_of(scores, query.k)
        found.append(best.masked_fill(scores.gather(-1, best) == math.inf, -1))
    return torch.cat(found, -2)


def _rank_pairs(query: Query, x: Tensor, y: Tensor, pairs: Tensor) -> Tensor:
    """The nearest rows among `pairs`, which are rising flat places in the matrix of `x` against `y`."""
    shape, count = (*batch_shape(x, y), x.shape[-2]), y.shape[-2]
    owners, rows = pairs // count, pairs % count
    starts = (count * torch.arange(math.prod(y.shape[:-2]), device=y.device)).view(*y.shape[:-2], 1).expand(shape)
    sides = (x.expand(*shape, -1).flatten(0, -2), owners), (y.flatten(0, -2), starts.flatten()[owners] + rows)
    exact = []
    for run in range(0, max(len(pairs), 1), step := cdiv(_RUN, y.shape[-1])):
        both = [flat.index_select(0, chosen[run : run + step]).double()[:, None] for flat, chosen in sides]
        exact.append(_exact_scores(query, *both).flatten())
    # Each query's pairs go side by side, in the order of their rows, so that the lower index still wins a tie.
    sizes = owners.bincount(minlength=math.prod(shape))
    width = max(int(sizes.max()), query.k)
    shifts = width * torch.arange(len(sizes), device=y.device) - (sizes.cumsum(0) - sizes)
    places = torch.arange(len(pairs), device=y.device) + shifts[owners]
    scores, indices = exact[0].new_full((*shape, width), math.inf), rows.new_full((*shape, width), -1)
    scores.view(-1)[places], indices.view(-1)[places] = torch.cat(exact), rows
    return indices.gather(-1, first_of(scores, query.k))


def _search(query: Query, x: Tensor, y: Tensor, allowed: _Allowed) -> Tensor:
    """Every query meets every row of its batch."""
    if not narrowing.suits(query, x, y, *[each for each in allowed if each is not None]):
        return _search_all(query, x, y, allowed)
    scorers, found = narrowing.scorers(query, x, y), []
    scored = next(scorers)
    for rows in row_blocks(x, y, y.shape[-2]):
        queries, own = x.narrow(-2, *rows), allowed.for_queries(*rows)
        while True:
            scores, limit = scored(queries)
            pairs = narrowing.close_pairs(own.masked(scores, _numbers(y), Tensor.masked_fill_), limit, query.k)
            few = pairs is not None and len(pairs) <= scores.shape[:-1].numel() * (2 * query.k + 16)
            if few or (finer := next(scorers, None)) is None:
                break
            scored = finer
        found.append(_search_all(query, queries, y, own) if pairs is None else _rank_pairs(query, queries, y, pairs))
    return torch.cat(found, -2)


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


def _indices(query: Query, x: Tensor, y: Tensor, *extents: Tensor) -> Tensor:
    queries, low, high = _numbers(x)[:, None], None, None
    if query.packed:
        x_offsets, y_offsets = rising(extents[0], x.shape[0]), rising(extents[1], y.shape[0])
        if all(map(may_read, extents)):
            return _search_by_size(query, x, y, x_offsets, y_offsets)
        # The repeated ends give an empty range to a query before the first cloud, or after the last.
        bounds = torch.cat([y_offsets[:1], y_offsets, y_offsets[-1:]])
        starts = x_offsets.new_zeros(x.shape[0] + 1).scatter_add(0, x_offsets, torch.ones_like(x_offsets))
        clouds = starts.cumsum(0)[:-1, None]
        low, high = bounds[clouds], bounds[clouds + 1]
    if query.y_padded:
        high = extents[-1].long()[..., None, None].expand(*extents[-1].shape, x.shape[-2], 1)
    if query.x_padded:
        high = torch.where(queries < extents[0].long()[..., None, None], y.shape[-2] if high is None else high, 0)
    return _search(query, x, y, _Allowed(low, high, queries if query.exclude_self else None))


def _empty_indices(query: Query, x: Tensor, y: Tensor, *extents: Tensor) -> list[Tensor]:
    batch = torch.broadcast_shapes(x.shape[:-2], y.shape[:-2])
    return [x.new_empty(*batch, x.shape[-2], query.k, dtype=torch.int64)]


_opaque_indices = define_op("knn_indices", Query, lambda *args: [_indices(*args)], _empty_indices)


def nearest_indices(query: Query, x: Tensor, y: Tensor, *extents: Tensor) -> Tensor:
    """Nearest first, and -1 where a query has no more rows to choose from. The radius plays no part."""
    operands = [x.detach(), y.detach(), *extents]
    plain = all(type(each) in PLAIN_TYPES for each in operands)
    # A compiled graph calls the search as one op. Traced, it could read neither offsets nor scores.
    if torch.compiler.is_dynamo_compiling() and plain and not (dynamo.exporting() or context.transform()):
        return _opaque_indices(operands, *query, "")[0]
    return _indices(query, *operands)
