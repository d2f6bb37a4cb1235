"""The norm and its gradient in differentiable torch ops, as `terms` defines them.

They serve devices without kernels, tracers, double backward, incoming gradients that a kernel cannot read, and kernels
that fail to compile. Unlike the kernels, they hold the broadcast difference.
"""

import math

import torch
from torch import Tensor

from tritongrad._ops.distances.reference.problem import Problem


def widest(x: Tensor) -> torch.dtype:
    """The widest float that is sure to exist on the device of `x`. MPS, for one, has no float64."""
    return torch.float64 if x.device.type in ("cpu", "cuda") else torch.float32


def fits_float64(problem: Problem) -> bool:
    """Whether float64 holds the p-th power of any difference, with no need to scale it."""
    return problem.real == torch.float32 and abs(problem.p) <= 6


def difference(a: Tensor, b: Tensor, problem: Problem) -> Tensor:
    a, b = problem.aligned(a, b)
    return a.to(problem.real) - b.to(problem.real)


def norm(d: Tensor, problem: Problem) -> Tensor:
    """The norm with its reduced dims kept. Nothing overflows or underflows on the way."""
    dims, p, dtype = problem.reduced(d.ndim), problem.p, d.dtype
    if problem.squared:
        return d.square().sum(dims, keepdim=True)
    if p == 0 and problem.pairs:
        return ((d != 0).to(dtype) + d.masked_fill(d.isinf(), 0) * 0).sum(dims, keepdim=True)  # NaN stays
    if p == 1:
        return d.abs().sum(dims, keepdim=True)
    if abs(p) == math.inf:
        return _peak(d, problem)
    if d.is_cpu or abs(p) < 1:  # the CPU sums a norm serially, and a root below 1 magnifies the error of the sum
        d = d.to(widest(d))
    # Powers below 1 cannot leave the range, while a scaled term could, and so could the root of a scaled sum.
    if abs(p) < 1 or (d.dtype == torch.float64 and fits_float64(problem)) or not d.numel():
        return torch.linalg.vector_norm(d, p, dims, keepdim=True).to(dtype)
    peak = _peak(d.detach(), problem)
    scale = torch.where((peak > 0) & peak.isfinite(), peak, 1)
    return (scale * torch.linalg.vector_norm(d / scale, p, dims, keepdim=True)).to(dtype)


def _peak(d: Tensor, problem: Problem) -> Tensor:
    """The magnitude that dominates the norm."""
    return (torch.amax if problem.p > 0 else torch.amin)(d.abs(), problem.reduced(d.ndim), keepdim=True)


def ties(d: Tensor, r: Tensor, problem: Problem) -> Tensor:
    return (d.abs() == r).sum(problem.reduced(d.ndim), keepdim=True, dtype=d.dtype)


def finite(x: Tensor) -> Tensor:
    return x.nan_to_num(0, 0, 0)


def with_derivatives_of(exact: Tensor, smooth: Tensor) -> Tensor:
    """`exact`, with the derivatives of `smooth`, which is the same for operands that were made `finite`.

    Where `exact` is not finite the gradient overflows, unless the incoming one is zero. A NaN would not spare that.
    """
    gain = torch.ones_like(exact).masked_fill(~exact.isfinite(), torch.finfo(exact.dtype).max)
    return exact + finite(smooth - smooth.detach()) * gain * gain


def differentiable_norm(d: Tensor, problem: Problem) -> Tensor:
    """`norm` with the kernels' derivatives. Those are zero at a norm of zero, and of a norm that is not used."""
    dims, p, dtype = problem.reduced(d.ndim), problem.p, d.dtype
    if p == 1 or (p == 0 and problem.pairs):
        return norm(d, problem)
    if p == math.inf and problem.pairs:  # each tie gets all of the gradient
        size, peak = d.abs(), _peak(d.detach(), problem)
        return peak + torch.where((size == peak) & size.isfinite(), size - size.detach(), 0).sum(dims, keepdim=True)
    if p == 0 or abs(p) == math.inf:
        return torch.linalg.vector_norm(d, p, dims, keepdim=True)
    if problem.squared:
        return with_derivatives_of(norm(d.detach(), problem), norm(finite(d), problem))
    # Backward passes through products of the incoming gradient and a power of the norm, which need the wider range.
    d = d.to(widest(d))
    exact = norm(d.detach(), problem)
    if p == 2 and d.dtype != dtype:
        # This takes one pass, and no division for each term in backward.
        total = torch.where(d.abs() < math.inf, d, 0).square().sum(dims, keepdim=True)
        smooth = total.masked_fill(total == 0, 1).sqrt()
    else:
        smooth = norm(torch.where((exact != 0) & exact.isfinite(), d, 1), problem)
    # Through the plain sum, a norm that is not finite spoils the gradient of all its terms if it is used.
    smooth = torch.where(exact.isfinite(), smooth.masked_fill(exact == 0, 0), d.sum(dims, keepdim=True))
    return with_derivatives_of(exact, smooth).to(dtype)


def triangle_of(matrix: Tensor) -> Tensor:
    """Above the diagonal, row by row. `triu_indices` would fix the size in an exported program."""
    height, width = matrix.shape
    lengths = width - 1 - torch.arange(height, device=matrix.device)
    rows = torch.repeat_interleave(lengths, output_size=height * (2 * width - height - 1) // 2)
    return matrix[rows, torch.arange(rows.shape[0], device=matrix.device) + (width - lengths.cumsum(0))[rows]]


def _derivative(d: Tensor, r: Tensor, tied: Tensor | None, weight: Tensor, problem: Problem) -> Tensor:
    """`weight` times the derivative of the norm `r` by each difference."""
    p = problem.p
    if problem.squared:
        return 2 * d * weight
    if p == 1:
        return d.sign() * weight
    if abs(p) == math.inf:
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


def difference_gradient(problem: Problem, grad: Tensor, d: Tensor, *norms: Tensor) -> Tensor:
    """The gradient of the differences. `norms` are the unrounded norm and any ties, else worked out afresh."""
    if problem.p == 0:
        return torch.zeros_like(d)
    if norms:
        r, *tied = (each.reshape(problem.kept_shape(d.shape)) for each in norms)
    else:
        r = norm(d, problem)
        if torch.is_grad_enabled():  # torch's second derivative is NaN at a norm of zero, as on the diagonal of pdist
            r = norm(d.masked_fill(r == 0, 1), problem).masked_fill(r == 0, 0)
        tied = [ties(d, r, problem)] if problem.shares_ties else []
    grad = grad.reshape(r.shape)
    if problem.p != 1 and abs(problem.p) != math.inf:  # for those, every derivative is finite
        unused = (grad == 0) & ~r.isfinite()  # as when a minimum has passed over it
        d, r = torch.where(unused, 0, d), torch.where(unused, 0, r)
    weight = grad if problem.squared else torch.where(r == 0, 0, grad)
    return _derivative(d, r, tied[0] if tied else None, weight, problem)


def gradients(problem: Problem, grad: Tensor, a: Tensor, b: Tensor, *norms: Tensor) -> list[Tensor]:
    """The gradients of `a` and `b`. For pdist, `grad` is a matrix."""
    each = difference_gradient(problem, grad, difference(a, b, problem), *norms)
    sums = [each.sum_to_size(x.shape) for x in problem.aligned(a, b)]
    return [sums[0].reshape(a.shape).to(a.dtype), (-sums[1]).reshape(b.shape).to(b.dtype)]
