"""What dist, cdist and pdist share. Their plans import the kernels, and so Triton, on first use."""

import itertools
import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from tritongrad._core import modes
from tritongrad._core.function import Function
from tritongrad._core.plan import Runnable, packing
from tritongrad._core.router import obstacle_in
from tritongrad._core.specialization import Specialization
from tritongrad._ops.distances.plan import product_tiling
from tritongrad._ops.distances.reference import blocks
from tritongrad._ops.distances.reference.problem import Problem
from tritongrad._torch import context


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

    operands, Settings = 2, Problem

    @classmethod
    def plan_forward(cls, problem: Problem, a: Tensor, b: Tensor) -> Runnable:
        from tritongrad._ops.distances.plan import direct, tensor_cores

        planner = tensor_cores.plan_distances if product_tiling.suits(problem, a, b) else direct.plan_norm
        return planner(problem, a, b)

    @classmethod
    def forward_in_torch(cls, problem: Problem, a: Tensor, b: Tensor) -> list[Tensor]:
        return blocks.measure(problem, a, b)

    @classmethod
    def without_kernels(cls, problem: Problem, *operands: Tensor) -> Tensor:
        """The op in torch ops, under a node that saves what the kernels' does."""
        spec = Specialization(cls, problem, any(problem.wanted), kernels=False)
        return context.outside_transforms(cls.run, spec, *operands)

    @classmethod
    def plan_backward(cls, problem: Problem, grad: Tensor, *saved: Tensor) -> Runnable:
        from tritongrad._ops.distances.plan import direct, tensor_cores

        direct.check_saved(problem, grad, *saved)
        planner = tensor_cores.plan_slopes if product_tiling.suits(problem, *saved[:2]) else direct.plan_gradients
        # A saved-tensor hook may hand the norms back in any layout.
        return packing(planner(problem, grad, *saved), (grad, *saved), range(3, len(saved) + 1))

    @classmethod
    def backward_in_torch(cls, problem: Problem, grad: Tensor, *saved: Tensor) -> list[Tensor]:
        return list(itertools.compress(blocks.gradients(problem, grad, *problem.as_saved(*saved[:2])), problem.wanted))

    @classmethod
    def empty_results(cls, problem: Problem, a: Tensor, b: Tensor) -> list[Tensor]:
        shape = problem.result_shape(torch.broadcast_shapes(*(x.shape for x in problem.aligned(a, b))))
        return [a.new_empty(shape, dtype=dtype) for dtype in problem.result_dtypes() if dtype]

    @classmethod
    def empty_gradients(cls, problem: Problem, grad: Tensor, *saved: Tensor) -> list[Tensor]:
        return [torch.empty_like(x) for x in itertools.compress(problem.as_saved(*saved[:2]), problem.wanted)]

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor | None, spec: Specialization) -> Sequence[Tensor]:
        b = a if b is None else b
        problem, results = spec.settings, spec.forward(a, b)
        spec.save(ctx, *problem.as_saved(a, b), *results[-1 - problem.shares_ties :])
        return (results[0],)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        spec, problem, saved = ctx.spec, ctx.spec.settings, ctx.saved_tensors
        if grad is None or (problem.p == 0 and not problem.pairs):  # as in torch, where only pairs get zeros
            return None, None, None
        if problem.p == 0:
            results = [torch.zeros_like(x) for x in saved[:2]]
        else:
            results = spec.backward(grad, *saved) or Norm.backward_in_torch(problem, grad, *saved)
        return results[0] if problem.wanted[0] else None, results[-1] if problem.wanted[1] else None, None
