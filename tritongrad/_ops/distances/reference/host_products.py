"""Euclidean distances and their gradients on the CPU, as matrix products in float64.

As on tensor cores, the pairs for which |x|^2 + |y|^2 - 2 x.y would cancel are left out, and take direct differences.
Listing them reads the data, which costs nothing on the host.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from tritongrad._core import checks
from tritongrad._ops.distances.reference import formulas
from tritongrad._ops.distances.reference.problem import Problem

LEAST_TERMS = 1 << 15
"""A smaller problem is done sooner by direct differences, which take fewer ops."""
CLOSE = {torch.float32: 2.0**-20, torch.float64: 2.0**-3}
"""For each dtype of result, the least share of |x|^2 + |y|^2 at which a squared distance keeps enough digits."""


def suits(problem: Problem, a: Tensor, b: Tensor, *grads: Tensor) -> bool:
    if not (problem.products and problem.p == 2 and a.is_cpu and formulas.widest(a) == torch.float64):
        return False
    return checks.readable(a, b, *grads) and max(a.numel() * b.shape[-2], b.numel() * a.shape[-2]) >= LEAST_TERMS


def _products(problem: Problem, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Both operands centred, with zero for what is not finite; the squared distances; and which pairs are close."""
    centre = formulas.finite(b).double().mean(-2, keepdim=True)
    x, y = a - centre, b - centre
    # A row that is not finite, or so large that its products may overflow, is close to all.
    own, other = (each.square().sum(-1, keepdim=True) for each in (x, y))
    sums = own.where(own < 2.0**1000, math.inf) + other.where(other < 2.0**1000, math.inf).mT
    x, y = formulas.finite(x), formulas.finite(y)
    squares = (-2 * x @ y.mT).add_(sums)
    return x, y, squares, (squares > sums.mul_(CLOSE[problem.real]).add_(2.0**-900)).logical_not_()


def _close_pairs(close: Tensor, a: Tensor, b: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """The flat place of each, and its two rows counted through each operand's own batches, in bounded runs."""
    n, m = close.shape[-2:]
    own, other = (torch.arange(math.prod(x.shape[:-2])).view(x.shape[:-2]).expand(close.shape[:-2]) for x in (a, b))
    for places in close.flatten().nonzero()[:, 0].split(max(close.numel() // a.shape[-1], 1024)):
        batches = places // (n * m)
        yield places, own.flatten()[batches] * n + places // m % n, other.flatten()[batches] * m + places % m


def _rows(x: Tensor, numbers: Tensor) -> Tensor:
    return x.flatten(0, -2).index_select(0, numbers)


def distances(problem: Problem, a: Tensor, b: Tensor) -> Tensor:
    a, b = a.to(problem.real).contiguous(), b.to(problem.real).contiguous()
    *_, squares, close = _products(problem, a, b)
    result = (squares if problem.squared else squares.sqrt_()).to(problem.real)
    for places, own, other in _close_pairs(close, a, b):
        result.view(-1)[places] = formulas.norm(_rows(a, own) - _rows(b, other), problem)[:, 0]
    return result


def gradients(problem: Problem, grad: Tensor, a: Tensor, b: Tensor) -> list[Tensor]:
    a, b, grad = a.contiguous(), b.contiguous(), grad.contiguous()
    x, y, squares, close = _products(problem, a, b)
    weights = (2 * grad.double() if problem.squared else squares.rsqrt_().mul_(grad)).masked_fill_(close, 0)
    of_a = (x * weights.sum(-1, keepdim=True) - weights @ y).sum_to_size(a.shape).flatten(0, -2)
    of_b = (y * weights.sum(-2).unsqueeze(-1) - weights.mT @ x).sum_to_size(b.shape).flatten(0, -2)
    for places, own, other in _close_pairs(close, a, b):
        grads = formulas.difference_gradient(problem, grad.view(-1)[places], _rows(a, own) - _rows(b, other)).double()
        of_a.index_add_(0, own, grads)
        of_b.index_add_(0, other, -grads)
    return [of_a.view(a.shape).to(a.dtype), of_b.view(b.shape).to(b.dtype)]
