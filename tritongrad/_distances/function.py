"""The autograd Function behind dist, cdist and pdist."""

import functools
import math
from collections.abc import Callable
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritongrad._distances import engine, formulas
from tritongrad._distances.problem import Problem
from tritongrad._runtime import checks, gate, memo, private, saved
from tritongrad._runtime.plan import Pass


def is_exponent(p: Any) -> bool:
    """Whether `p` is a number that stays itself in fp32."""
    return (type(p) in (int, float) or isinstance(p, Real)) and (p == 0 or 1e-30 < abs(p) < 1e30 or abs(p) == math.inf)


def _flat_gradients(a: Tensor, b: Tensor, problem: Problem, wanted: tuple[bool, ...]) -> list[Tensor | None]:
    """For p = 0. As in torch, dist has no gradient there, and the others have zeros."""
    return [
        torch.zeros_like(x) if want and problem.name != "dist" else None for x, want in zip((a, b), wanted, strict=True)
    ]


class _Call(NamedTuple):
    measure: Pass
    problem: Problem
    kernels: bool
    swapped: bool
    """Whether the operands are saved in reverse, as torch's dist saves them. A checkpoint that mixed our pass with
    torch's would otherwise get the wrong sign, silently."""
    kept: slice
    """The results that backward takes: the unrounded norm, and the ties if they are shared."""


class Norm(gate.RoutedFunction):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor | None, call: _Call) -> Tensor:
        measure, _, _, swapped, kept = ctx.call = call
        b = a if b is None else b
        results = measure(a, b)
        ctx.set_materialize_grads(False)
        saved.keep(ctx, *((b, a) if swapped else (a, b)), *results[kept])
        return results[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        a, b, *norms = kept = ctx.saved_tensors
        _, problem, kernels, swapped, _ = ctx.call
        kernels &= saved.intact(kept, ctx.outlines)
        wanted = ctx.needs_input_grad[:2]
        if swapped:
            a, b = b, a
        if grad is None:
            return None, None, None
        if problem.p == 0:
            return *_flat_gradients(a, b, problem, wanted), None
        if kernels and (run := memo.gradient_pass((engine.prepare_gradients, problem, wanted), grad, a, b, *norms)):
            return *engine.spread(run(grad, a, b, *norms), wanted), None
        results = formulas.gradients(problem, grad, a, b)
        return results[0] if wanted[0] else None, results[1] if wanted[1] else None, None


def bind(function: type[Norm], a: Tensor, b: Tensor, problem: Problem, kernels: bool) -> Callable[..., Tensor]:
    """The problem under `function`'s node, as a function of operands laid out like these. pdist's takes only one.

    Without `kernels` torch's ops do the work, but the same tensors are saved.
    """
    differentiable = checks.needs_grad(a, b)
    if kernels:
        measure = engine.prepare(a, b, problem, differentiable)
    else:
        measure = functools.partial(formulas.measure, problem)
    if not differentiable:
        return lambda a, b=None: measure(a, a if b is None else b)[0]
    apply = private.bare_apply(function)
    call = _Call(measure, problem, kernels, problem.name == "dist", slice(-1 - problem.shares_ties, None))
    return lambda a, b=None: apply(a, b, call)
