"""The autograd Function behind dist, cdist and pdist."""

import functools
import math
from collections.abc import Callable
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from tritongrad._distances import engine, formulas
from tritongrad._distances.problem import Problem
from tritongrad._runtime import checks, gate, private

Stock = Callable[[Tensor, Tensor], Tensor]


def is_exponent(p: Any) -> bool:
    """Whether `p` is a number that stays itself in fp32."""
    return (type(p) in (int, float) or isinstance(p, Real)) and (p == 0 or 1e-30 < abs(p) < 1e30 or abs(p) == math.inf)


def _measure_with(stock: Stock, problem: Problem, a: Tensor, b: Tensor) -> list[Tensor]:
    """`engine.measure` by the torch op."""
    norm = stock(a.to(problem.real), b.to(problem.real))
    results = [norm] if problem.dtype == problem.real else [norm.to(problem.dtype), norm]
    if problem.shares_ties:
        d = formulas.difference(a, b, problem)
        results.append(formulas.ties(d, formulas.norm(d, problem), problem).reshape(norm.shape))
    return results


def _flat_gradients(a: Tensor, b: Tensor, problem: Problem, wanted: tuple[bool, ...]) -> list[Tensor | None]:
    """For p = 0. As in torch, dist has no gradient there, and the others have zeros."""
    return [
        torch.zeros_like(x) if want and problem.name != "dist" else None for x, want in zip((a, b), wanted, strict=True)
    ]


class Norm(gate.RoutedFunction):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor | None, call: tuple[Callable[..., Any], Problem, bool]) -> Tensor:
        measure, problem, ctx.kernels = call
        b = a if b is None else b
        results = measure(a, b)
        ctx.set_materialize_grads(False)
        # In torch's order. A checkpoint that mixed our pass with torch's would otherwise get the wrong sign, silently.
        operands = (b, a) if problem.name == "dist" else (a, b)
        ctx.save_for_backward(*operands, *engine.kept(results, problem))
        ctx.problem = problem
        return results[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        a, b, *norms = ctx.saved_tensors
        problem, wanted = ctx.problem, ctx.needs_input_grad[:2]
        if problem.name == "dist":
            a, b = b, a
        results: list[Any]
        if grad is None:
            results = [None, None]
        elif problem.p == 0:
            results = _flat_gradients(a, b, problem, wanted)
        elif ctx.kernels and checks.first_order(grad, a, b):
            results = engine.gradients(grad, a, b, norms, problem, wanted)
        else:
            results = [
                x if want else None for x, want in zip(formulas.gradients(grad, a, b, problem), wanted, strict=True)
            ]
        return results[0], results[1], None


def bind(function: type[Norm], a: Tensor, b: Tensor, problem: Problem, stock: Stock | None) -> Callable[..., Tensor]:
    """The problem under `function`'s node, as a function of operands laid out like these. pdist's takes only one.

    A `stock` op replaces the kernels, but the same tensors are saved.
    """
    differentiable = checks.needs_grad(a, b)
    if stock is None:
        measure = engine.prepare(a, b, problem, differentiable)
    else:
        measure = functools.partial(_measure_with, stock, problem)
    if not differentiable:
        return lambda a, b=None: measure(a, a if b is None else b)[0]
    apply, call = private.bare_apply(function), (measure, problem, stock is None)
    return lambda a, b=None: apply(a, b, call)
