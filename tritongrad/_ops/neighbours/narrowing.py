"""The search on the CPU, where quick scores narrow the field and only the rows that remain get exact distances.

The k-th lowest of any scores of a query, widened by their error, is a limit that none of its k nearest rows exceeds.
Listing the rows within that limit reads the data, which costs nothing on the host.
"""

import math
from collections.abc import Callable, Iterator

import numpy
import torch
from torch import Tensor
from torch.nn.functional import pad

from tritongrad._core import checks
from tritongrad._core.layout import cdiv
from tritongrad._ops.distances.reference import blocks, formulas
from tritongrad._ops.distances.reference.problem import DIRECT, batch_shape
from tritongrad._ops.neighbours.query import Query, may_read

LEAST_PAIRS = 1 << 15
"""A smaller problem is done sooner by exact distances for every pair, unless their float64 copy of y is large."""
LEAST_QUERIES = 8
"""Fewer do not repay the copy of the rows that a product needs."""
WIDEST = 4096
"""For wider rows, the error bound of a product in fp32 is too loose to narrow much."""
GROUP = 16
"""Only the minimum of each group of so many scores is looked at, until it turns out to be close."""

Limit = Callable[[Tensor], Tensor]
"""From each query's k-th lowest score to the highest that one of its k nearest rows may have."""
Scorer = Callable[[Tensor], tuple[Tensor, Limit]]
"""From a block of queries to their scores, none of which is NaN or inf."""


def suits(query: Query, x: Tensor, y: Tensor, *others: Tensor) -> bool:
    if not (may_read(x) and checks.readable(x, y, *others) and formulas.widest(x) == torch.float64 and x.shape[-1]):
        return False
    pairs = math.prod(batch_shape(x, y)) * x.shape[-2] * y.shape[-2]
    if pairs == 0 or (pairs < LEAST_PAIRS and y.numel() <= blocks.BLOCK) or y.shape[-2] < 8 * query.k:
        return False
    # At p = inf, cdist passes over a NaN. Other powers leave the range of fp32 too soon to narrow anything.
    return 1 <= query.p <= 8 or (query.p == math.inf and math.isfinite(x.sum() + y.sum()))


def _by_product(y: Tensor, dtype: torch.dtype) -> Scorer:
    """Scores of |y|^2 - 2 x.y, measured from the median of a sample, which outliers do not move."""
    width, info = y.shape[-1], torch.finfo(dtype)
    centre = formulas.finite(y[..., :: cdiv(y.shape[-2], 32), :].to(dtype).nanmedian(-2, keepdim=True).values)
    rows = y.new_empty(*y.shape[:-1], width + 1, dtype=dtype)
    centred = rows[..., :width].copy_(y).sub_(centre)
    # As a share of |x|^2 + |y|^2, this covers the centring, the product, and the rounding of the exact distance.
    error, squares = 4 * (width + 8) * info.eps, torch.linalg.vector_norm(centred, dim=-1).square_()
    # A row whose products may overflow, or that is not finite, gets one `far` score. No limit that high is trusted.
    far, trusted = info.max * 2.0**-8, info.max * 2.0**-16
    in_range = squares < far
    rows[..., width] = (squares * (1 - error)).where(in_range, far)
    if not in_range.all():
        centred.masked_fill_(~in_range[..., None], 0)
    scores = rows.new_empty(0)  # reused, since the page faults of a fresh block cost half as much as the product

    def scored(x: Tensor) -> tuple[Tensor, Limit]:
        x = x - centre
        own = x.square().sum(-1, keepdim=True)

        def limit(kth: Tensor) -> Tensor:
            widened = kth + 16 * error * (own + kth.abs()) + 16 * width * info.tiny
            return widened.where((own < trusted) & (kth < trusted), math.inf)

        factors = pad(-2 * x.where(own < trusted, 0), (0, 1), value=1)
        return torch.matmul(factors, rows.mT, out=scores.resize_(0)), limit  # autocast leaves a call with `out` alone

    return scored


def _by_differences(query: Query, y: Tensor) -> Scorer:
    """Scores that are torch's distances, with no wider dtype and no care for range."""
    y, width, root = y.to(query.problem.real), y.shape[-1], 1 if query.p == math.inf else 1 / query.p
    info = torch.finfo(y.dtype)
    # Outside these, the sum of the powers may have underflowed or overflowed.
    lowest, highest = (width * info.tiny) ** root, (info.max / 4) ** root

    def limit(kth: Tensor) -> Tensor:
        widened = (kth + 2 * lowest) * (1 + 4 * (width + math.log(info.max)) * info.eps)
        return widened.where(widened < highest, math.inf)

    return lambda x: (torch.cdist(x.to(y.dtype), y, query.p, DIRECT).nan_to_num_(info.max), limit)


def scorers(query: Query, x: Tensor, y: Tensor) -> Iterator[Scorer]:
    """The quickest comes first, and then any that is more precise."""
    queries, width = math.prod(batch_shape(x, y)) * x.shape[-2] // math.prod(y.shape[:-2]), y.shape[-1]
    # A product needs a copy of the rows, which must be small, or smaller than the matrix of distances.
    if query.p != 2 or queries < LEAST_QUERIES or (y.numel() > blocks.BLOCK and queries <= 2 * width):
        yield _by_differences(query, y)
        return
    exact_fp32 = torch.backends.mkldnn.matmul.fp32_precision in ("none", "ieee")  # type: ignore[attr-defined]
    if exact_fp32 and query.problem.real == torch.float32 and width <= WIDEST:
        yield _by_product(y, torch.float32)
    yield _by_product(y, torch.float64)


def close_pairs(scores: Tensor, limit: Limit, k: int) -> Tensor | None:
    """The rising flat places of the `scores` that may belong to a query's `k` nearest rows. Those of inf never do.

    None means that too many remain for a list to pay.
    """
    count = scores.shape[-1]
    # Consecutive rows go to different groups, since they are often each other's neighbours.
    groups = max(count // GROUP, 4 * k)
    whole, rest = scores.split([count - count % groups, count % groups], -1)
    minima = whole.unflatten(-1, (-1, groups)).amin(-2)
    minima[..., : rest.shape[-1]].clamp_(max=rest)
    # NumPy's selection, and its scan of a sparse mask, are several times quicker than torch's.
    lowest = minima.flatten(0, -2).numpy()
    kth = torch.from_numpy(numpy.partition(lowest, k - 1)[:, k - 1]).view(*scores.shape[:-1], 1)
    limits = limit(kth).clamp(max=torch.finfo(scores.dtype).max).reshape(-1, 1).numpy()
    owners, firsts = numpy.divmod(numpy.flatnonzero(lowest <= limits)[:, None], groups)
    if len(owners) > lowest.size // 2:
        return None
    rows = firsts + numpy.arange(0, count, groups)
    places = owners * count + rows
    close = (scores.numpy().take(places, mode="clip") <= limits.take(owners)) & (rows < count)
    return torch.from_numpy(numpy.sort(places[close]))
