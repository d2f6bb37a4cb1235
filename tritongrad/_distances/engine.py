"""Running the distance kernels."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tritongrad._distances.problem import Problem
from tritongrad._runtime import tuning
from tritongrad._runtime.plan import Pass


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


def prepare(a: Tensor, b: Tensor, problem: Problem, for_backward: bool) -> Pass:
    """`measure` as a function of any operands laid out like these."""
    operands = (a.shape, a.stride(), a.dtype), (b.shape, b.stride(), b.dtype)
    return _plans().plan_norm(problem, *operands, result_dtypes(problem, for_backward), tuning.current).on(a, b)


def measure(a: Tensor, b: Tensor, problem: Problem, for_backward: bool) -> list[Tensor]:
    """A tensor for each of `result_dtypes` that is wanted. For pdist, `b` is `a`."""
    return list(prepare(a, b, problem, for_backward)(a, b))


def prepare_gradients(
    problem: Problem, wanted: tuple[bool, ...], grad: Tensor, a: Tensor, b: Tensor, *norms: Tensor
) -> Pass:
    """The gradients that are `wanted`, laid out as `a` and `b` are, as a function of any tensors like these.

    `norms` are the unrounded norm, and the ties if they are shared. pdist's gradient is all in the first.
    """
    targets = [torch.empty_like(x).stride() if want else None for x, want in zip((a, b), wanted, strict=True)]
    layouts = [(tuple(x.shape), x.stride(), x.dtype) for x in (a, b, grad)]
    plan = _plans().plan_gradients(problem, *layouts[:2], tuple(targets), layouts[2], tuning.current)
    if all(x.is_contiguous() for x in norms):
        return plan.on(grad, a, b, *norms)
    # A saved-tensor hook may hand back any layout.
    return lambda grad, a, b, *norms: plan(grad, a, b, *[x.contiguous() for x in norms])


def spread(results: Sequence[Tensor], wanted: tuple[bool, ...]) -> tuple[Any, Any]:
    """The `wanted` gradients in their places, with None for the other."""
    return results[0] if wanted[0] else None, results[-1] if wanted[1] else None


def gradients(
    grad: Tensor, a: Tensor, b: Tensor, norms: list[Tensor], problem: Problem, wanted: tuple[bool, ...]
) -> tuple[Any, Any]:
    return spread(prepare_gradients(problem, wanted, grad, a, b, *norms)(grad, a, b, *norms), wanted)
