"""torch's own direct differences for cdist and pdist on the CPU, wherever they are exact. Nothing there is quicker.

They are exact for rows that are not too wide to sum one term at a time, with values whose powers stay in range.
Checking that reads the data, which costs nothing on the host.
"""

import math

import torch
from torch import Tensor

from tritongrad._core import checks
from tritongrad._ops.distances.reference.problem import DIRECT, Problem
from tritongrad._torch import aten

WIDEST = {False: 128, True: 1024}
"""For cdist and for pdist, which sums in eight lanes or more: up to so many columns, a sum in fp32 is within 1e-5."""
PRODUCTS_WIN = {False: 48, True: 512}
"""From so many columns on, a matrix product in float64 takes less time."""
_WEIGHTS = 2.0**40
"""The largest incoming gradient is within this factor of 1, so that its products with the powers stay in range too."""


def _in_range(x: Tensor, p: float) -> bool:
    """Whether the p-th power of any difference of such values is zero or a normal number, with room to sum them."""
    info, sizes = torch.finfo(x.dtype), x.abs()
    least, most = sizes.masked_fill(sizes == 0, 1).aminmax()
    return least.item() * info.eps / 2 >= info.tiny ** (1 / p) and most.item() <= (info.max / 2**32) ** (1 / p)


def suits(problem: Problem, a: Tensor, b: Tensor, *grads: Tensor) -> bool:
    p, width, triangle = problem.p, a.shape[-1], problem.triangle
    if problem.squared or not (a.is_cpu and (1 <= p <= 3 or p == math.inf) and width <= WIDEST[triangle]):
        return False
    if problem.products and p == 2 and width >= PRODUCTS_WIN[triangle]:
        return False
    if not (checks.readable(a, b, *grads) and all(map(torch.numel, (a, b, *grads))) and aten.has_distance_gradients()):
        return False
    weights = [max(-least.item(), most.item()) for least, most in map(torch.aminmax, grads)]
    ordinary = all(1 / _WEIGHTS < each < _WEIGHTS for each in weights)
    return ordinary and all(_in_range(x.to(problem.real), p if p < math.inf else 1) for x in (a, b)[triangle:])


def distances(problem: Problem, a: Tensor, b: Tensor) -> Tensor:
    a, b = a.to(problem.real), b.to(problem.real)
    return torch.pdist(a, problem.p) if problem.triangle else torch.cdist(a, b, problem.p, DIRECT)


def gradients(problem: Problem, grad: Tensor, a: Tensor, b: Tensor, norms: Tensor) -> list[Tensor]:
    """Those that are wanted."""
    p, (grad, x, y, norms) = problem.p, (each.to(problem.real) for each in (grad, a, b, norms))
    if problem.triangle:
        return [aten.pdist_gradient(grad, x, p, norms).to(a.dtype)]
    of_a = [aten.cdist_gradient(grad, x, y, p, norms).to(a.dtype)] if problem.wanted[0] else []
    return [*of_a, aten.cdist_gradient(grad.mT, y, x, p, norms.mT).to(b.dtype)] if problem.wanted[1] else of_a
