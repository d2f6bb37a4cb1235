"""The autograd Function behind dist, cdist and pdist, and its form for torch.compile."""

from collections.abc import Callable
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from tritongrad._distances import engine, formulas
from tritongrad._distances.problem import Problem
from tritongrad._runtime import gate, private

Stock = Callable[[Tensor, Tensor], Tensor]


def is_exponent(p: object) -> bool:
    return type(p) in (int, float) or isinstance(p, Real)


def _measure_with(stock: Stock, a: Tensor, b: Tensor, problem: Problem) -> list[Tensor]:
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
    def forward(ctx: Any, a: Tensor, b: Tensor | None, problem: Problem, stock: Stock | None) -> Tensor:
        other = a if b is None else b
        results = engine.measure(a, other, problem, True) if stock is None else _measure_with(stock, a, other, problem)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(a, other, *engine.kept(results, problem))
        ctx.problem, ctx.kernels = problem, stock is None
        return results[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        a, b, *norms = ctx.saved_tensors
        problem, wanted = ctx.problem, ctx.needs_input_grad[:2]
        results: list[Any]
        if grad is None:
            results = [None, None]
        elif problem.p == 0:
            results = _flat_gradients(a, b, problem, wanted)
        elif ctx.kernels and gate.first_order(grad, a, b):
            results = engine.gradients(grad, a, b, norms, problem, wanted)
        else:
            results = [
                x if want else None for x, want in zip(formulas.gradients(grad, a, b, problem), wanted, strict=True)
            ]
        return results[0], results[1], None, None


def runner(function: type[Norm]) -> Callable[[Tensor, Tensor | None, Problem, Stock | None], Tensor]:
    """Run a problem under `function`'s node. A `stock` op replaces the kernels, but the same tensors are saved."""
    apply = private.bare_apply(function)

    def run(a: Tensor, b: Tensor | None, problem: Problem, stock: Stock | None) -> Tensor:
        other = a if b is None else b
        if stock is not None or gate.needs_grad(a, other):
            return apply(a, b, problem, stock)
        return engine.measure(a, other, problem, False)[0]

    return run
