"""The gradients of cumsum, cumprod and logcumsumexp in differentiable torch ops.

They serve double backward and incoming gradients that a kernel cannot read. torch's own formulas would not do: they
read zeros on the host, and give NaN behind a masked prefix. Each takes the scan's dim last and runs first to last.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from tritongrad._runtime.checks import precise


def _suffix_sums(gain: Tensor, term: Tensor) -> Tensor:
    """s[i] = term[i] + gain[i] * s[i + 1], by doubling. `gain` lacks the last position."""
    length, reach = term.shape[-1], 1
    while reach < length:
        term = term + pad(gain * term[..., reach:], (0, reach))
        gain = gain[..., :-reach] * gain[..., reach:]
        reach *= 2
    return term


def _prefix_products(x: Tensor) -> Tensor:
    reach = 1
    while reach < x.shape[-1]:
        x = x * pad(x[..., :-reach], (reach, 0), value=1)
        reach *= 2
    return x


def _prefix_log_sums(x: Tensor) -> Tensor:
    """logcumsumexp, with a zero gradient at -inf."""
    reach = 1
    while reach < x.shape[-1]:
        earlier = pad(x[..., :-reach], (reach, 0), value=-math.inf)
        peak = torch.maximum(x, earlier).detach()
        masked = peak == -math.inf
        peak = peak.masked_fill(masked, 0)
        total = ((x - peak).exp() + (earlier - peak).exp()).masked_fill(masked, 1)
        x = (peak + total.log()).masked_fill(masked, -math.inf)
        reach *= 2
    return x


def _cumprod(grad: Tensor, x: Tensor) -> Tensor:
    return _prefix_products(pad(x[..., :-1], (1, 0), value=1)) * _suffix_sums(x[..., 1:], grad)


def _logcumsumexp(grad: Tensor, x: Tensor) -> Tensor:
    result = _prefix_log_sums(x)
    finite = result.masked_fill(result == -math.inf, 0)
    return (x - finite).exp() * _suffix_sums((result[..., :-1] - finite[..., 1:]).exp(), grad)


def gradient(name: str, grad: Tensor, x: Tensor | None, dim: int, reverse: bool) -> Tensor:
    """The input's gradient, in fp32 or better. cumsum needs no `x`."""
    # Stretches of a product overflow fp32 long before its prefixes do.
    dtype = torch.float64 if name == "cumprod" else precise(grad.dtype)
    if x is None:
        grad = grad.to(dtype)
        return grad.cumsum(dim) if reverse else grad.flip(dim).cumsum(dim).flip(dim)
    lines = [torch.atleast_1d(each).to(dtype).transpose(dim, -1) for each in (grad, x)]
    formula = _cumprod if name == "cumprod" else _logcumsumexp
    result = formula(*(line.flip(-1) for line in lines)).flip(-1) if reverse else formula(*lines)
    return result.transpose(dim, -1).reshape(x.shape).contiguous()
