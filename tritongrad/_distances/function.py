"""What dist, cdist and pdist share. Their plans import the kernels, and so Triton, on first use."""

import functools
import itertools
import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from tritongrad._distances import blocks, product_tiling
from tritongrad._distances.problem import Problem
from tritongrad._routing import modes, private
from tritongrad._routing.function import Function
from tritongrad._routing.plan import Plan, Run, TorchPlan
from tritongrad._routing.router import obstacle_in


def is_exponent(p: Any) -> bool:
    """Whether `p` is a number that stays itself in fp32."""
    return (type(p) in (int, float) or isinstance(p, Real)) and (p == 0 or 1e-30 < abs(p) < 1e30 or abs(p) == math.inf)


def wants_stock() -> bool:
    """Whether `routing("never")` asks for torch's own op. A checkpoint must save the same tensors under any routing."""
    return not modes.hooked and modes.current.mode == "never"


def are_strided(*operands: Any) -> bool:
    return all(isinstance(x, Tensor) and x.layout == torch.strided and not x.is_nested for x in operands)


def is_plain_call(*operands: Tensor) -> bool:
    """Whether a node of ours can take these operands. Otherwise autograd must follow our torch ops."""
    return not torch.compiler.is_compiling() and not obstacle_in(operands)


class Norm(Function):
    """The p-norm of a broadcast difference, over the dims that a `Problem` names. Nothing of that shape is stored.

    Forward saves the operands, the unrounded norm and, where ties share the gradient, their number.
    """

    operands, saves, Settings = 2, True, Problem

    @classmethod
    def plan_forward(cls, problem: Problem, a: Tensor, b: Tensor) -> Run:
        from tritongrad._distances import plans, product_plans

        planner = product_plans.plan_distances if product_tiling.suits(problem, a, b) else plans.plan_norm
        return planner(problem, a, b).or_else(functools.partial(cls.by_torch, problem))

    @classmethod
    def by_torch(cls, problem: Problem, a: Tensor, b: Tensor) -> list[Tensor]:
        return blocks.measure(problem, a, b)

    @classmethod
    def without_kernels(cls, problem: Problem, *operands: Tensor) -> Tensor:
        """The op in torch ops, under a node that saves what the kernels' does."""
        return private.outside_transforms(cls.run, TorchPlan(cls, problem, any(problem.wanted)), *operands)

    @classmethod
    def plan_backward(cls, problem: Problem, grad: Tensor, *saved: Tensor) -> Run:
        from tritongrad._distances import plans, product_plans

        def by_torch(grad: Tensor, first: Tensor, second: Tensor, *norms: Tensor) -> list[Tensor]:
            both = blocks.gradients(problem, grad, *problem.as_saved(first, second))
            return list(itertools.compress(both, problem.wanted))

        plans.check_saved(problem, grad, *saved)
        if product_tiling.suits(problem, *saved[:2]):
            run = product_plans.plan_slopes(problem, by_torch, grad, *saved)
        else:
            run = plans.plan_gradients(problem, grad, *saved).or_else(by_torch)
        if all(map(Tensor.is_contiguous, saved[2:])):
            return run
        # A saved-tensor hook may hand back any layout.
        return lambda grad, first, second, *norms: run(grad, first, second, *[x.contiguous() for x in norms])

    @classmethod
    def empty_results(cls, problem: Problem, a: Tensor, b: Tensor) -> list[Tensor]:
        shape = problem.result_shape(torch.broadcast_shapes(*(x.shape for x in problem.aligned(a, b))))
        return [a.new_empty(shape, dtype=dtype) for dtype in problem.result_dtypes() if dtype]

    @classmethod
    def empty_gradients(cls, problem: Problem, grad: Tensor, *saved: Tensor) -> list[Tensor]:
        return [torch.empty_like(x) for x in itertools.compress(problem.as_saved(*saved[:2]), problem.wanted)]

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor | None, plan: Plan) -> Sequence[Tensor]:
        b = a if b is None else b
        problem, results = plan.settings, plan.forward(a, b)
        plan.keep(ctx, *problem.as_saved(a, b), *results[-1 - problem.shares_ties :])
        return (results[0],)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        plan, problem, saved = ctx.plan, ctx.plan.settings, ctx.saved_tensors
        if grad is None or (problem.p == 0 and not problem.pairs):  # as in torch, where only pairs get zeros
            return None, None, None
        if problem.p == 0:
            results = [torch.zeros_like(x) for x in saved[:2]]
        else:
            results = plan.backward(ctx, grad, *saved) or blocks.gradients(problem, grad, *problem.as_saved(*saved[:2]))
        return results[0] if problem.wanted[0] else None, results[-1] if problem.wanted[1] else None, None
