"""cdist and pdist for tensors that no plan can take: under torch.func, forward AD or a tracer, and for subclasses.

torch's own ops will not do. By default cdist cancels, and under a vmap over the incoming gradient alone, as in jacrev,
its backward gives every row the first row's gradient.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from tritongrad._core import checks
from tritongrad._ops.distances.reference import blocks, formulas
from tritongrad._ops.distances.reference.problem import Problem
from tritongrad._torch import context, dynamo

_DIRECT = "donot_use_mm_for_euclid_dist"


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


def _problem(x: Tensor, p: float, squared: bool, products: bool) -> Problem:
    return Problem(p, x.dtype, (True, True), pairs=True, squared=squared, products=products)


@torch.library.custom_op("tritongrad::cdist_in_blocks", mutates_args=())
def _opaque_distances(a: Tensor, b: Tensor, p: float, squared: bool, products: bool) -> Tensor:
    """One op of a compiled graph. Inductor would unroll the blocks, or else store the broadcast difference."""
    return blocks.distances(_problem(a, p, squared, products), a, b).contiguous()


@torch.library.custom_op("tritongrad::cdist_in_blocks_backward", mutates_args=())
def _opaque_gradients(grad: Tensor, a: Tensor, b: Tensor, p: float, squared: bool, products: bool) -> list[Tensor]:
    return [each.contiguous() for each in blocks.gradients(_problem(a, p, squared, products), grad, a, b)]


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.options = inputs[2:]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    if torch.is_grad_enabled():
        return *blocks.gradients(_problem(grad, *ctx.options), grad, *ctx.saved_tensors), None, None, None
    return *_opaque_gradients(grad, *ctx.saved_tensors, *ctx.options), None, None, None


_opaque_distances.register_autograd(_backward, setup_context=_keep)
_opaque_distances.register_fake(lambda a, b, *options: a.new_empty((*a.shape[:-1], b.shape[-2])))
_opaque_gradients.register_fake(lambda grad, a, b, *options: [a.new_empty(a.shape), b.new_empty(b.shape)])


def _with_one_batch(problem: Problem, a: Tensor, b: Tensor) -> list[Tensor]:
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return [x.to(problem.real).expand(*batch, -1, -1) for x in (a, b)]


def squares(a: Tensor, b: Tensor) -> Tensor:
    """cdist squared, with no broadcast difference. The derivatives, of any order, are a matrix product's."""
    a, b = a.to(formulas.widest(a)), b.to(formulas.widest(a))
    exact = torch.cdist(a.detach(), b.detach(), 2, _DIRECT).square()
    a, b = formulas.finite(a), formulas.finite(b)
    if b.shape[-2]:
        centre = b.detach().sort(-2).values.narrow(-2, b.shape[-2] // 2, 1)  # `median` has no deterministic form
        a, b = a - centre, b - centre
    smooth = a.square().sum(-1, keepdim=True) + b.square().sum(-1).unsqueeze(-2) - 2 * a @ b.mT
    return formulas.with_slopes(exact, smooth)


def _by_differences(problem: Problem, a: Tensor, b: Tensor) -> Tensor:
    return formulas.differentiable_norm(formulas.difference(a, b, problem), problem).squeeze(-1)


def _exported(problem: Problem, a: Tensor, b: Tensor) -> Tensor:
    """An exported program cannot loop over blocks, so it has torch's direct differences where those are in range."""
    if formulas.widest(a) != torch.float64 or not (problem.p == 1 or formulas.fits_float64(problem)):
        return _by_differences(problem, a, b)
    a, b = a.double(), b.double()
    if problem.p in (0, 1):
        return torch.cdist(a, b, problem.p, _DIRECT)
    exact = torch.cdist(a.detach(), b.detach(), problem.p, _DIRECT)
    return formulas.with_slopes(exact, torch.cdist(formulas.finite(a), formulas.finite(b), problem.p, _DIRECT))


def distances(problem: Problem, a: Tensor, b: Tensor) -> Tensor:
    """In `problem.dtype`, for operands that are valid and not empty."""
    whole, compiling = problem._replace(triangle=False), torch.compiler.is_compiling()
    exporting = (compiling and dynamo.exporting()) or torch.jit.is_tracing()
    plain = type(a) in checks.PLAIN_TYPES and type(b) in checks.PLAIN_TYPES
    if not compiling and context.only_grad_and_vmap():
        matrix = _Distances.apply(whole, *_with_one_batch(problem, a, b))
    elif compiling and plain and not exporting and not context.transform():
        matrix = _opaque_distances(*_with_one_batch(problem, a, b), problem.p, problem.squared, problem.products)
    elif problem.squared:
        matrix = squares(a, b)
    elif exporting:
        matrix = _exported(whole, a, b)
    elif compiling:
        matrix = _by_differences(whole, a, b)
    else:
        matrix = blocks.pairs(_by_differences, whole, a, b, b.shape[-2] * b.shape[-1])
    return (formulas.triangle_of(matrix) if problem.triangle else matrix).to(problem.dtype)
