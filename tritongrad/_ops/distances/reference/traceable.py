"""The distances for tensors that no plan can take: under torch.func, forward AD or a tracer, and for subclasses.

torch's own ops will not do. By default cdist cancels, and under a vmap over the incoming gradient alone, as in jacrev,
its backward gives every row the first row's gradient.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from tritongrad._ops.distances.reference import blocks, formulas
from tritongrad._ops.distances.reference.problem import DIRECT, Problem
from tritongrad._torch import context, dynamo


class _Batched(torch.autograd.Function):
    """An op of a `Problem` and of tensors that have the same batch dims. A vmap only adds one more of those."""

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.problem = inputs[0]
        ctx.save_for_backward(*inputs[1:])

    @classmethod
    def vmap(cls, info: Any, dims: tuple[int | None, ...], problem: Problem, *tensors: Tensor) -> tuple[Any, int]:
        both = zip(tensors, dims[1:], strict=True)
        batched = [x.expand(info.batch_size, *x.shape) if dim is None else x.movedim(dim, 0) for x, dim in both]
        return cls.apply(problem, *batched), 0


class _Distances(_Batched):
    @staticmethod
    def forward(problem: Problem, a: Tensor, b: Tensor) -> Tensor:
        return blocks.distances(problem, a, b)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gradients = _Gradients.apply if context.only_grad_and_vmap() else blocks.gradients
        return None, *gradients(ctx.problem, grad, *ctx.saved_tensors)


class _Gradients(_Batched):
    """torch.func always records backward. As one node, that record holds no differences."""

    @staticmethod
    def forward(problem: Problem, grad: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, ...]:
        return tuple(blocks.gradients(problem, grad, a, b))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, *torch.func.vjp(functools.partial(blocks.gradients, ctx.problem), *ctx.saved_tensors)[1]([*grads])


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
    if not compiling and context.only_grad_and_vmap():
        batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        matrix = _Distances.apply(whole, *[x.to(problem.real).expand(*batch, -1, -1) for x in (a, b)])
    elif problem.squared:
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
