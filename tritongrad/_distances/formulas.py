"""The norm and its gradient in differentiable torch ops, as `terms` defines them.

They serve double backward, incoming gradients that a kernel cannot read, and kernels that fail to compile. Unlike the
kernels, they hold the broadcast difference.
"""

import math

import torch
from torch import Tensor

from tritongrad._distances.problem import Problem
from tritongrad._routing.checks import precise


def difference(a: Tensor, b: Tensor, problem: Problem) -> Tensor:
    a, b = problem.aligned(a, b)
    return a.to(problem.real) - b.to(problem.real)


def norm(d: Tensor, problem: Problem) -> Tensor:
    """The norm with its reduced dims kept, scaled so that nothing overflows on the way."""
    dims, p = problem.reduced(d.ndim), problem.p
    scale: Tensor | float = 1.0
    if problem.squared:
        return d.square().sum(dims, keepdim=True)
    if 0 < abs(p) < 1:
        # These powers cannot leave the range, while a scaled term could, and so could the root of a scaled sum.
        return torch.linalg.vector_norm(d.double(), p, dims, keepdim=True).to(d.dtype)
    if p not in (0, 1) and not math.isinf(p):
        peak = (torch.amax if p > 0 else torch.amin)(d.detach().abs(), dims, keepdim=True)
        scale = torch.where((peak > 0) & peak.isfinite(), peak, 1)
    return scale * torch.linalg.vector_norm(d / scale, p, dims, keepdim=True)


def ties(d: Tensor, r: Tensor, problem: Problem) -> Tensor:
    return (d.abs() == r).sum(problem.reduced(d.ndim), keepdim=True, dtype=d.dtype)


def finite(x: Tensor) -> Tensor:
    return x.nan_to_num(0, 0, 0)


def with_slopes(exact: Tensor, smooth: Tensor) -> Tensor:
    """`exact`, with the derivatives of `smooth`, which is the same for operands that were made `finite`.

    Where `exact` is not finite the gradient overflows, unless the incoming one is zero. A NaN would not spare that.
    """
    gain = torch.ones_like(exact).masked_fill(~exact.isfinite(), torch.finfo(exact.dtype).max)
    return exact + finite(smooth - smooth.detach()) * gain * gain


def _triangle(matrix: Tensor) -> Tensor:
    """Above the diagonal, row by row. `triu_indices` would fix the size in an exported program."""
    count, lengths = matrix.shape[0], torch.arange(matrix.shape[0] - 1, -1, -1, device=matrix.device)
    rows = torch.repeat_interleave(lengths, output_size=count * (count - 1) // 2)
    return matrix[rows, torch.arange(rows.shape[0], device=matrix.device) + (count - lengths.cumsum(0))[rows]]


def squares(a: Tensor, b: Tensor, triangle: bool) -> Tensor:
    """cdist or pdist squared, with no broadcast difference. The derivatives, of any order, are a matrix product's."""
    real, wide = precise(a.dtype), torch.float32 if a.is_mps else torch.float64
    a, b = a.to(wide), b.to(wide)
    exact = torch.cdist(a.detach(), b.detach(), 2, "donot_use_mm_for_euclid_dist").square()
    a, b = finite(a), finite(b)
    if b.shape[-2]:
        centre = b.detach().sort(-2).values.narrow(-2, b.shape[-2] // 2, 1)  # `median` has no deterministic form
        a, b = a - centre, b - centre
    result = with_slopes(exact, a.square().sum(-1, keepdim=True) + b.square().sum(-1).unsqueeze(-2) - 2 * a @ b.mT)
    return (_triangle(result) if triangle else result).to(real)


def measure(problem: Problem, a: Tensor, b: Tensor) -> list[Tensor]:
    """The result, with all that backward needs beside it. It need not be differentiable."""
    a, b, tied = a.to(problem.real), b.to(problem.real), []
    if problem.squared:
        r = squares(a, b, problem.triangle)
    elif problem.triangle:
        r = torch.pdist(a, problem.p)
    elif problem.pairs:
        r = torch.cdist(a, b, problem.p, "donot_use_mm_for_euclid_dist")
    else:
        d = difference(a, b, problem)
        r, shape = norm(d, problem), problem.result_shape(d.shape)
        r, tied = r.reshape(shape), [ties(d, r, problem).reshape(shape)] if problem.shares_ties else []
    return [r, *tied] if problem.dtype == problem.real else [r.to(problem.dtype), r, *tied]


def slope(d: Tensor, r: Tensor, tied: Tensor | None, weight: Tensor, problem: Problem) -> Tensor:
    """`weight` times the derivative of the norm `r` by each difference."""
    p = problem.p
    if problem.squared:
        return 2 * d * weight
    if p == 1:
        return d.sign() * weight
    if math.isinf(p):
        return d.sign() * (d.abs() == r) / (1 if tied is None else tied.clamp(min=1)) * weight
    divisor = r.masked_fill(r == 0, 1)
    if p == 2:
        return d / divisor * weight
    flat = ((d == 0) & (r == r)) | (r == 0)
    size = d.abs().masked_fill(flat, 1)
    if -1 < p < 1:
        # The ratio can be out of range while its power is not, and so can the power while its product is not.
        half = size ** ((p - 1) / 2) * divisor ** ((1 - p) / 2)
        return (d.sign() * weight * half * half).masked_fill(flat, 0)
    return (d.sign() * (size / divisor).masked_fill(flat, 1) ** (p - 1)).masked_fill(flat, 0) * weight


def _as_matrix(pairs: Tensor, count: int) -> Tensor:
    """From pdist's triangle to the symmetric matrix with a zero diagonal."""
    rows = torch.arange(count, device=pairs.device)
    low, high = torch.minimum(rows[:, None], rows), torch.maximum(rows[:, None], rows)
    return torch.where(low < high, pairs[low * (2 * count - low - 3) // 2 + high - 1], 0)


def gradients(problem: Problem, grad: Tensor, a: Tensor, b: Tensor, *norms: Tensor) -> list[Tensor]:
    """The gradients of `a` and `b`. `norms` are the unrounded norm and any ties, which are else worked out afresh."""
    d = difference(a, b, problem)
    if problem.triangle:
        grad, norms = _as_matrix(grad, len(a)), tuple(_as_matrix(each, len(a)) for each in norms)
    if norms:
        r, *tied = (each.reshape(problem.kept_shape(d.shape)) for each in norms)
    else:
        r = norm(d, problem)
        tied = [ties(d, r, problem)] if problem.shares_ties else []
    grad = grad.reshape(r.shape)
    unused = (grad == 0) & ~r.isfinite()  # as when a minimum has passed over it
    d, r = torch.where(unused, 0, d), torch.where(unused, 0, r)
    each = slope(d, r, tied[0] if tied else None, grad if problem.squared else torch.where(r == 0, 0, grad), problem)
    sums = [each.sum_to_size(x.shape) for x in problem.aligned(a, b)]
    return [sums[0].reshape(a.shape).to(a.dtype), (-sums[1]).reshape(b.shape).to(b.dtype)]
