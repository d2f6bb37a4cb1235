"""The gradients of cumsum, cumprod and logcumsumexp in differentiable torch ops, and what their kernels save.

They serve double backward and incoming gradients that a kernel cannot read. torch's own formulas would not do: they
read zeros on the host, and give NaN behind a masked prefix. Gradients come in fp32 or better. The
private functions serve lines without resets, take the scan's dim last, and run first to last.
"""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from tritongrad._routing.checks import precise
from tritongrad._scans import trees
from tritongrad._scans.trees import Axis


def _reaches(x: Tensor) -> Iterator[int]:
    """The distances by which a scan of `x` doubles its stretches."""
    reach = 1
    while reach < x.shape[-1]:
        yield reach
        reach *= 2


def _earlier(x: Tensor, reach: int, first: float = 0) -> Tensor:
    return pad(x[..., :-reach], (reach, 0), value=first)


def _scaled(x: Tensor, exponent: Tensor) -> Tensor:
    """x * 2**exponent in fp64, by factors that are finite."""
    exponent = exponent.clamp(-2046, 2046)
    half = (exponent / 2).floor()
    return x * half.exp2() * (exponent - half).exp2()


def _times(a: Tensor, b: Tensor) -> Tensor:
    """a * b, where a zero absorbs an inf or NaN, as in the kernel."""
    return torch.where((b == 0) & ~a.isfinite(), 0, a) * torch.where((a == 0) & ~b.isfinite(), 0, b)


def _levels(x: Tensor) -> tuple[Tensor, Tensor]:
    """The exponent of each product of the nonzero elements so far, and each element's step in it. Both are constants.

    Stretches of a product overflow where its prefixes do not, and behind a zero. Without their steps, they stay near 1.
    """
    levels = x.detach().abs().log2().nan_to_num(0, 0, 0).cumsum(-1).round()
    return levels, pad(levels, (1, 0)).diff()


def _products(x: Tensor) -> Tensor:
    levels, steps = _levels(x)
    return _scaled(_scaled(x, -steps).cumprod(-1), levels)


def _cumprod(grad: Tensor, x: Tensor) -> Tensor:
    """result[i - 1] * s[i], where s[i] = grad[i] + x[i + 1] * s[i + 1]."""
    levels, steps = _levels(x)
    gain = _scaled(x, -steps)
    prefix, gain, total, level = _earlier(gain, 1, first=1), gain[..., 1:], grad, levels
    for reach in _reaches(x):
        prefix = _times(prefix, _earlier(prefix, reach, first=1))
        later, later_level = pad(_times(gain, total[..., reach:]), (0, reach)), pad(level[..., reach:], (0, reach))
        # A zero must not set the level, but it keeps its own: the second derivative needs its factor.
        top = torch.where(later == 0, level, torch.where(total == 0, later_level, torch.maximum(level, later_level)))
        total = total * (level - top).clamp(max=1000).exp2() + later * (later_level - top).clamp(max=1000).exp2()
        gain, level = _times(gain[..., :-reach], gain[..., reach:]), top
    return _scaled(_times(prefix, total), level - steps)


def _discount(low: Tensor, high: Tensor) -> Tensor:
    return (low - high).masked_fill(low == high, 0).exp()  # equal infinities have no difference


def _discounted_sums(term: Tensor, level: Tensor) -> Tensor:
    """The sum over j <= i of term[j] * exp(level[j] - level[i]), for constant levels that never fall."""
    for reach in _reaches(term):
        term = term + pad(term[..., :-reach] * _discount(level[..., :-reach], level[..., reach:]), (reach, 0))
    return term


def _exponentials(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The running peak, each exp(x - peak), and the running sum on the same scale. Nothing is rounded at x's size."""
    peak = x.detach().cummax(-1).values
    own = (x - peak.masked_fill(peak == -math.inf, 0)).masked_fill(x == math.inf, 0).exp()
    return peak, own, _discounted_sums(own, peak)


def _logcumsumexp(grad: Tensor, x: Tensor) -> Tensor:
    peak, own, total = _exponentials(x)
    return own * _discounted_sums((grad / total.masked_fill(total == 0, 1)).flip(-1), -peak.flip(-1)).flip(-1)


def _log_shares(x: Tensor) -> Tensor:
    peak, _, total = _exponentials(x)
    # For a new peak the total is 1 plus the earlier terms, and the sum would round those away.
    earlier = _earlier(total, 1) * _discount(_earlier(peak, 1, first=-math.inf), peak)
    return torch.where(x == peak, -earlier.log1p(), x - peak - total.log()).masked_fill(x == -math.inf, -math.inf)


def _along(formula: Callable[..., Tensor], dtype: torch.dtype, axis: Axis, *tensors: Tensor) -> Tensor:
    dim, reverse = axis.dim, axis.reverse
    lines = [torch.atleast_1d(each).to(dtype).transpose(dim, -1) for each in tensors]
    result = formula(*(line.flip(-1) for line in lines)).flip(-1) if reverse else formula(*lines)
    return result.transpose(dim, -1).reshape(tensors[-1].shape).contiguous()


def sum_gradient(grad: Tensor, axis: Axis) -> Tensor:
    if axis.resets is not None:
        return axis.backwards().scan(trees.SUM, trees.widened(grad))[0]
    grad = grad.to(precise(grad.dtype))
    return grad.cumsum(axis.dim) if axis.reverse else grad.flip(axis.dim).cumsum(axis.dim).flip(axis.dim)


def product_gradient(grad: Tensor, x: Tensor, axis: Axis) -> Tensor:
    if axis.resets is None:
        return _along(_cumprod, torch.float64, axis, grad, x)
    x, back = x.double(), axis.backwards()
    (before,) = axis.scan(trees.PRODUCT, axis.earlier(x, 1))
    return _times(before, back.scan(trees.AFFINE, back.earlier(x, 0), grad.double())[1])


def log_sum_gradient(grad: Tensor, x: Tensor, axis: Axis) -> Tensor:
    if axis.resets is None:
        return _along(_logcumsumexp, precise(grad.dtype), axis, grad, x)
    return gradient_from_log_shares(grad, log_shares(x, axis), axis)


def products(x: Tensor, axis: Axis) -> Tensor:
    """cumprod in fp64, with the range of the kernel. torch's own gives NaN where a stretch overflows behind a zero."""
    if axis.resets is None and x.is_floating_point():
        return _along(_products, torch.float64, axis, x)
    (result,) = axis.scan(trees.PRODUCT, trees.widened(x))
    # A zero absorbs an overflow, but not an inf that was given.
    return result.masked_fill((result == 0) & axis.any_so_far(x.isinf()), math.nan) if x.is_floating_point() else result


def log_sums(x: Tensor, axis: Axis) -> Tensor:
    """logcumsumexp in fp64."""
    x = trees.widened(x)
    return axis.scan(trees.LOG_SUM, x.masked_fill(x == -math.inf, -math.inf))[0]  # which gets no gradient


def log_shares(x: Tensor, axis: Axis) -> Tensor:
    """What logcumsumexp keeps for backward: each element minus the unrounded result at its position."""
    if axis.resets is None:
        return _along(_log_shares, precise(x.dtype), axis, x)
    return (x - log_sums(x, axis)).masked_fill(x == math.inf, 0).masked_fill(x == -math.inf, -math.inf)


def gradient_from_log_shares(grad: Tensor, log_shares: Tensor, axis: Axis) -> Tensor:
    """In fp64, since it multiplies very many numbers near 1."""
    log_shares, back = log_shares.double(), axis.backwards()
    return log_shares.exp() * back.scan(trees.AFFINE, back.earlier(-log_shares.expm1(), 0), grad.double())[1]
