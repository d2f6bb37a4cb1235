"""Running the distance kernels."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tritongrad._distances import formulas
from tritongrad._distances.problem import Problem, broadcast
from tritongrad._runtime import saved, tuning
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
    plan = _plans().plan_norm(problem, *operands, result_dtypes(problem, for_backward), tuning.current)
    return plan.on(functools.partial(formulas.measure, problem), a, b)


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

    def by_torch(*tensors: Tensor) -> list[Tensor]:
        return list(itertools.compress(formulas.gradients(problem, *tensors), wanted))

    run = plan.on(by_torch, grad, a, b, *norms)
    if all(x.is_contiguous() for x in norms):
        return run
    # A saved-tensor hook may hand back any layout.
    return lambda grad, a, b, *norms: run(grad, a, b, *[x.contiguous() for x in norms])


def spread(results: Sequence[Tensor], wanted: tuple[bool, ...]) -> tuple[Any, Any]:
    """The `wanted` gradients in their places, with None for the other."""
    return results[0] if wanted[0] else None, results[-1] if wanted[1] else None


def gradients(
    grad: Tensor, a: Tensor, b: Tensor, norms: list[Tensor], problem: Problem, wanted: tuple[bool, ...]
) -> tuple[Any, Any]:
    """For a compiled graph or shards. There is no note there of what was saved, so it must agree with `grad`."""
    alike = problem.name == "dist" or a.shape[-1] == b.shape[-1]
    shape = broadcast(*(x.shape for x in problem.aligned(a, b))) if alike else None
    outlines = [(x.shape, x.dtype, grad.device) for x in (a, b)] + [(grad.shape, problem.real, grad.device)] * len(
        norms
    )
    if shape is None or problem.result_shape(shape) != grad.shape or not saved.intact([a, b, *norms], outlines):
        raise RuntimeError(
            f"{problem.name}(): a tensor that was saved for backward came back with another shape or dtype"
        )
    return spread(prepare_gradients(problem, wanted, grad, a, b, *norms)(grad, a, b, *norms), wanted)
