"""Running the distance kernels."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tritongrad._distances.problem import Problem
from tritongrad._runtime import tuning
from tritongrad._runtime.launch import allocate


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


def prepare(a: Tensor, b: Tensor, problem: Problem, for_backward: bool) -> Callable[[Tensor, Tensor], list[Tensor]]:
    """`measure` as a function of any operands laid out like these."""
    operands = (a.shape, a.stride(), a.dtype), (b.shape, b.stride(), b.dtype)
    return _plans().plan_norm(problem, *operands, result_dtypes(problem, for_backward), tuning.current)


def measure(a: Tensor, b: Tensor, problem: Problem, for_backward: bool) -> list[Tensor]:
    """A tensor for each of `result_dtypes` that is wanted. For pdist, `b` is `a`."""
    return prepare(a, b, problem, for_backward)(a, b)


def kept(results: list[Tensor], problem: Problem) -> list[Tensor]:
    """The part of `measure`'s results that `gradients` takes: the unrounded norm, and the ties if they are shared."""
    return results[-2:] if problem.shares_ties else results[-1:]


def gradients(
    grad: Tensor, a: Tensor, b: Tensor, norms: list[Tensor], problem: Problem, wanted: tuple[bool, ...]
) -> list[Any]:
    """The gradients of `a` and `b`, laid out as they are, or None where not `wanted`. pdist's is all in the first."""
    operands = a, b
    results: list[Any] = [torch.empty_like(a) if wanted[0] else None, torch.empty_like(b) if wanted[1] else None]
    passes = _plans().plan_gradients(
        problem,
        (a.shape, a.stride(), a.dtype),
        (b.shape, b.stride(), b.dtype),
        (results[0].stride() if wanted[0] else None, results[1].stride() if wanted[1] else None),
        (grad.shape, grad.stride(), grad.dtype),
        tuning.current,
    )
    # A saved-tensor hook may hand back any layout.
    norm, ties = norms[0].contiguous(), norms[-1].contiguous()
    for own, both, launch, partials, merge in passes:
        sums = results[own] if merge is None else allocate(a, partials)[0]
        launch(operands[own], operands[1 - own], sums, grad, norm, ties, *([results[1 - own]] if both else ()))
        if merge is not None:
            merge(sums, sums, results[own])
    return results
