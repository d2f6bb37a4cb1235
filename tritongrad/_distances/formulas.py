"""The norm and its gradient in differentiable torch ops, as `terms` defines them.

They serve double backward and incoming gradients that a kernel cannot read, and do hold the broadcast difference.
"""

import math

import torch
from torch import Tensor

from tritongrad._distances.problem import Problem


def difference(a: Tensor, b: Tensor, problem: Problem) -> Tensor:
    a, b = problem.aligned(a, b)
    return a.to(problem.real) - b.to(problem.real)


def norm(d: Tensor, problem: Problem) -> Tensor:
    """The norm with its reduced dims kept, scaled so that nothing overflows on the way."""
    dims, p = problem.reduced(d.ndim), problem.p
    scale: Tensor | float = 1.0
    if p not in (0, 1) and not math.isinf(p):
        peak = (torch.amax if p > 0 else torch.amin)(d.detach().abs(), dims, keepdim=True)
        scale = torch.where((peak > 0) & peak.isfinite(), peak, 1)
    return scale * torch.linalg.vector_norm(d / scale, p, dims, keepdim=True)


def ties(d: Tensor, r: Tensor, problem: Problem) -> Tensor:
    return (d.abs() == r).sum(problem.reduced(d.ndim), keepdim=True, dtype=d.dtype)


def slope(d: Tensor, r: Tensor, tied: Tensor | None, p: float) -> Tensor:
    """The derivative of the norm `r` by each difference."""
    if p == 1:
        return d.sign()
    if math.isinf(p):
        return d.sign() * (d.abs() == r) / (1 if tied is None else tied.clamp(min=1))
    divisor = r.masked_fill(r == 0, 1)
    if p == 2:
        return d / divisor
    flat = ((d == 0) & (r == r)) | (r == 0)
    size = d.abs().masked_fill(flat, 1)
    # For 0 < p < 1 the ratio can underflow while its power fits. For other p it is the powers that could.
    factor = size ** (p - 1) * divisor ** (1 - p) if 0 < p < 1 else (size / divisor).masked_fill(flat, 1) ** (p - 1)
    return (d.sign() * factor).masked_fill(flat, 0)


def gradients(grad: Tensor, a: Tensor, b: Tensor, problem: Problem) -> list[Tensor]:
    d = difference(a, b, problem)
    r = norm(d, problem)
    if problem.name == "pdist":
        rows = torch.arange(len(a), device=a.device)
        low, high = torch.minimum(rows[:, None], rows), torch.maximum(rows[:, None], rows)
        grad = torch.where(low < high, grad[low * (2 * len(a) - low - 3) // 2 + high - 1], 0)
    tied = ties(d, r, problem) if problem.shares_ties else None
    return weighted(grad, a, b, d, r, tied, problem)


def weighted(
    grad: Tensor, a: Tensor, b: Tensor, d: Tensor, r: Tensor, tied: Tensor | None, problem: Problem
) -> list[Tensor]:
    """The gradients of `a` and `b`, from their difference `d` and its norm `r` with the reduced dims kept."""
    each = slope(d, r, tied, problem.p) * grad.reshape(r.shape).masked_fill(r == 0, 0)
    sums = [each.sum_to_size(x.shape) for x in problem.aligned(a, b)]
    return [sums[0].reshape(a.shape).to(a.dtype), (-sums[1]).reshape(b.shape).to(b.dtype)]
