"""The Chamfer distance, which is two calls of knn and their means."""

import math

import torch
from torch import Tensor

from tritongrad._core import checks
from tritongrad._core.router import any_dtensor
from tritongrad._ops.distances.reference.problem import cdist_dtype
from tritongrad._ops.neighbours.api import knn
from tritongrad._ops.neighbours.arguments import clouds_error, norm_error
from tritongrad._ops.neighbours.query import rising
from tritongrad._ops.scans.api.cumulative import cumsum


def _mean_nearest(
    x: Tensor, y: Tensor, x_lengths: Tensor | None, y_lengths: Tensor | None, p: float, squared: bool
) -> Tensor:
    if x.shape[-2] == 0 or y.shape[-2] == 0:
        zeros = (x[..., :0, :].sum((-2, -1)) + y[..., :0, :].sum((-2, -1))).to(checks.precise(x.dtype))
        if x.shape[-2] == 0:
            return zeros
        return zeros + math.inf if x_lengths is None else zeros.masked_fill(x_lengths > 0, math.inf)
    distances, indices = knn(x, y, 1, p, squared=squared, x_lengths=x_lengths, y_lengths=y_lengths)
    real = checks.precise(distances.dtype)
    if x_lengths is None:
        return distances.sum((-2, -1), dtype=real) / x.shape[-2]
    count = x_lengths.long().clamp(0, x.shape[-2])
    mean = distances.masked_fill(indices < 0, 0).sum((-2, -1), dtype=real) / count.clamp(min=1)
    return mean if y_lengths is None else mean.masked_fill((count > 0) & (y_lengths <= 0), math.inf)


def _mean_nearest_packed(x: Tensor, y: Tensor, x_offsets: Tensor, y_offsets: Tensor, p: float, squared: bool) -> Tensor:
    distances = knn(x, y, 1, p, squared=squared, x_offsets=x_offsets, y_offsets=y_offsets).distances.flatten()
    offsets, rows = rising(x_offsets, x.shape[0]), x.shape[0]
    # A scan that restarts at each cloud adds in a fixed order, which `index_add` on a GPU does not.
    starts = offsets.new_zeros(rows + 1, dtype=torch.bool).scatter(0, offsets, True)[:rows]
    sums = cumsum(distances, 0, dtype=checks.precise(distances.dtype), resets=starts)
    totals, counts = torch.cat([sums.new_zeros(1), sums]).gather(0, offsets)[1:], offsets[1:] - offsets[:-1]
    return totals.masked_fill(counts == 0, 0) / counts.clamp(min=1)


def chamfer(
    x: Tensor,
    y: Tensor,
    p: float = 2.0,
    *,
    squared: bool = False,
    x_lengths: Tensor | None = None,
    y_lengths: Tensor | None = None,
    x_offsets: Tensor | None = None,
    y_offsets: Tensor | None = None,
) -> Tensor:
    """For each pair of clouds, the mean distance from a row of `x` to its nearest in `y`, plus the same the other way.

    Two empty clouds are 0 apart, and an empty one is inf from any other.

    Args:
        x: The first clouds, ... x n x d, or n x d with offsets.
        y: The second clouds, ... x m x d, or m x d with offsets. The batch dims broadcast against those of `x`.
        p: The order of the norm, as in `cdist`.
        squared: Whether to average sums of squares in place of distances. It needs `p=2`.
        x_lengths: For padded clouds, how many rows of each batch of `x` are real, as in `knn`.
        y_lengths: The same for `y`.
        x_offsets: For packed clouds, where each cloud of `x` starts and the last one ends, as in `knn`.
        y_offsets: The same for `y`.

    Returns:
        A tensor of the batches' shape, or with one value for each packed cloud.

    Raises:
        TypeError: An argument has the wrong type.
        RuntimeError: The shapes, dtypes or devices do not agree, or `p` is negative.

    Example:
        >>> x, y = torch.tensor([[0.0], [1.0], [7.0]]), torch.tensor([[0.0], [4.0]])
        >>> tritongrad.chamfer(x[:2], y[:1])
        tensor(0.5000)
        >>> tritongrad.chamfer(x, y, x_offsets=torch.tensor([0, 2, 3]), y_offsets=torch.tensor([0, 1, 2]))
        tensor([0.5000, 6.0000])
    """
    error = clouds_error("chamfer", x, y, x_lengths, y_lengths, x_offsets, y_offsets) or norm_error(
        "chamfer", p, squared
    )
    if error:
        raise error
    dtype = cdist_dtype(x)
    if dtype == torch.float16:  # too narrow for a distance whose mean fits, and for its share of the gradient
        x, y = x.float(), y.float()
    if x_offsets is not None and y_offsets is not None:
        there = _mean_nearest_packed(x, y, x_offsets, y_offsets, p, squared)
        back = _mean_nearest_packed(y, x, y_offsets, x_offsets, p, squared)
    else:
        there = _mean_nearest(x, y, x_lengths, y_lengths, p, squared)
        back = _mean_nearest(y, x, y_lengths, x_lengths, p, squared)
    total = there + back
    if any_dtensor((total,)):
        total = total.clamp(min=0)  # only to finish a sum that is pending between the ranks, as `.item()` would not
    return total.to(dtype)
