"""Running the distance kernels."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from tritongrad._distances.problem import Problem, broadcast
from tritongrad._runtime import tuning


@functools.cache
def _plans() -> Any:
    from tritongrad._distances import plans  # imports Triton

    return plans


def result_dtypes(problem: Problem, for_backward: bool) -> tuple[torch.dtype | None, ...]:
    """The result, then what backward needs beside it: the norm unrounded, and the number of ties."""
    unrounded = for_backward and problem.dtype != problem.real
    return (
        problem.dtype,
        problem.real if unrounded else None,
        problem.real if for_backward and problem.shares_ties else None,
    )


def measure(a: Tensor, b: Tensor, problem: Problem, for_backward: bool) -> list[Tensor]:
    """A tensor for each of `result_dtypes` that is wanted. For pdist, `b` is `a`."""
    a, b = problem.aligned(a, b)
    dtypes = result_dtypes(problem, for_backward)
    operands = (a.shape, a.stride(), a.dtype), (b.shape, b.stride(), b.dtype)
    plan = _plans().plan_norm(problem, *operands, dtypes, tuning.current)
    results = [a.new_empty(plan.shape, dtype=dtype) for dtype in dtypes if dtype is not None]
    if plan.merge is None:
        plan.norm(a, b, *results)
    else:
        partials = a.new_empty(plan.partials, dtype=problem.real)
        plan.norm(a, b, partials)
        plan.merge(partials, *results)
    return results


def kept(results: list[Tensor], problem: Problem) -> list[Tensor]:
    """The part of `measure`'s results that `gradients` takes: the unrounded norm, and the ties if they are shared."""
    return results[-2:] if problem.shares_ties else results[-1:]


def gradients(
    grad: Tensor, a: Tensor, b: Tensor, norms: list[Tensor], problem: Problem, wanted: tuple[bool, ...]
) -> list[Any]:
    """The gradients of `a` and `b`, laid out as they are, or None where not `wanted`. pdist's is all in the first."""
    results = [torch.empty_like(x) if want else None for x, want in zip((a, b), wanted, strict=True)]
    operands = problem.aligned(a, b)
    targets = problem.aligned(*[x if result is None else result for x, result in zip((a, b), results, strict=True)])
    order = [side for side in (0, 1) if wanted[side]]
    if len(order) == 2:
        order.sort(key=lambda side: operands[side].numel())
        if operands[order[1]].numel() == math.prod(broadcast(operands[0].shape, operands[1].shape) or ()):
            own, other = order
            _pass(grad, operands[own], operands[other], norms, problem, targets[own], targets[other])
            return results
    for own in order:
        _pass(grad, operands[own], operands[1 - own], norms, problem, targets[own])
    return results


def _pass(grad: Tensor, own: Tensor, other: Tensor, norms: list[Tensor], problem: Problem, *targets: Tensor) -> None:
    launch, splits = _plans().plan_gradient(
        problem,
        (own.shape, own.stride(), own.dtype),
        (other.shape, other.stride(), other.dtype),
        tuple([target.stride() for target in targets]),
        (grad.shape, grad.stride(), grad.dtype),
        tuning.current,
    )
    target = targets[0]
    sums = target if splits == 1 else own.new_empty((splits, own.numel()), dtype=problem.real)
    launch(own, other, sums, grad, norms[0], norms[-1], *targets[1:])
    if splits > 1:
        memory = target.as_strided((own.numel(),), (1,))
        if target.dtype == sums.dtype:
            torch.sum(sums, 0, out=memory)
        else:
            memory.copy_(sums.sum(0))
