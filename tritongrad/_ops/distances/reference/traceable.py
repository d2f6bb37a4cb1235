"""The distances for tensors that no plan can take: under forward AD or a tracer, and for subclasses.

torch's own ops will not do. By default cdist cancels, and under a vmap over the incoming gradient alone, as in jacrev,
its backward gives every row the first row's gradient.
"""

import torch
from torch import Tensor

from tritongrad._ops.distances.reference import blocks, formulas
from tritongrad._ops.distances.reference.problem import DIRECT, Problem
from tritongrad._torch import dynamo


def squares(a: Tensor, b: Tensor) -> Tensor:
    """cdist squared, with no broadcast difference. The derivatives, of any order, are a matrix product's."""
    a, b = a.to(formulas.widest(a)), b.to(formulas.widest(a))
    exact = torch.cdist(a.detach(), b.detach(), 2, DIRECT).square()
    a, b = formulas.finite(a), formulas.finite(b)
    if b.shape[-2]:
        centre = b.detach().sort(-2).values.narrow(-2, b.shape[-2] // 2, 1)  # `median` has no deterministic form
        a, b = a - centre, b - centre
    smooth = a.square().sum(-1, keepdim=True) + b.square().sum(-1).unsqueeze(-2) - 2 * a @ b.mT
    return formulas.with_derivatives_of(exact, smooth)


def _by_differences(problem: Problem, a: Tensor, b: Tensor) -> Tensor:
    return formulas.differentiable_norm(formulas.difference(a, b, problem), problem).squeeze(-1)


def _exported(problem: Problem, a: Tensor, b: Tensor) -> Tensor:
    """An exported program cannot loop over blocks, so it has torch's direct differences where those are in range."""
    if formulas.widest(a) != torch.float64 or not (problem.p == 1 or formulas.fits_float64(problem)):
        return _by_differences(problem, a, b)
    a, b = a.double(), b.double()
    if problem.p in (0, 1):
        return torch.cdist(a, b, problem.p, DIRECT)
    exact = torch.cdist(a.detach(), b.detach(), problem.p, DIRECT)
    return formulas.with_derivatives_of(exact, torch.cdist(formulas.finite(a), formulas.finite(b), problem.p, DIRECT))


def pairwise(problem: Problem, a: Tensor, b: Tensor) -> Tensor:
    """cdist or pdist, for operands that are valid and not empty."""
    whole, compiling = problem._replace(triangle=False), torch.compiler.is_compiling()
    if problem.squared:
        matrix = squares(a, b)
    elif (compiling and dynamo.exporting()) or torch.jit.is_tracing():
        matrix = _exported(whole, a, b)
    elif torch.compiler.is_dynamo_compiling():
        matrix = _by_differences(whole, a, b)
    else:
        matrix = blocks.pairs(_by_differences, whole, a, b, b.shape[-2] * b.shape[-1])
    return (formulas.triangle_of(matrix) if problem.triangle else matrix).to(problem.dtype)


def dist(problem: Problem, a: Tensor, b: Tensor) -> Tensor:
    norm = formulas.differentiable_norm(formulas.difference(a, b, problem), problem)
    for dim in () if problem.keepdim else reversed(problem.dims):  # DTensor in torch 2.11 squeezes one at a time
        norm = norm.squeeze(dim)
    return norm.to(problem.dtype)
