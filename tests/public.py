"""One small call of every op, in each of its public forms, for the tests of how the ops fit into torch."""

from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
from records import BY_NAME

import tritongrad
from tritongrad._ops import registry


class Case(NamedTuple):
    name: str
    title: str
    """The name of its Function and its Module."""
    args: tuple
    operands: int
    stock: Callable

    def given(self, x, y):
        spread = BY_NAME[self.name].spread
        return spread(x, y) if spread else (x, y)[: self.operands]

    def function(self, x, y):
        return getattr(tritongrad, self.name)(*self.given(x, y), *self.args)

    def apply(self, x, y):
        return getattr(tritongrad, self.title).apply(*self.given(x, y), *self.args)

    def torch(self, x, y):
        return self.stock(*self.given(x, y), *self.args)

    def module(self):
        return getattr(tritongrad.nn, self.title)(*self.args)


def _case(op):
    record = BY_NAME[op.function.op_name]
    return Case(
        record.name, record.function, record.call, len(op.shapes), getattr(torch, record.name, record.reference)
    )


CASES = list(map(_case, registry.OPS))
CASE = {case.name: case for case in CASES}
VIEWS = list(map(_case, registry.VIEWS))
SAVING = [case for case in CASES if case not in VIEWS]
"""The scans and distances."""


def named(names):
    return [CASE[name] for name in names.split()]


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


def operands(device, rows=3, dtype=torch.float32):
    """Two leaves with 4 columns, whose values do not depend on the device."""
    return [torch.randn(rows, 4).to(device, dtype).requires_grad_() for _ in range(2)]


def tensors(result):
    return [result] if isinstance(result, torch.Tensor) else [x for part in result for x in tensors(part)]


def scalar(result):
    """A loss that weighs each output differently, and whose gradient depends on the values."""
    return sum((x * weight).sin().sum() for weight, x in enumerate(tensors(result), 1) if x.is_floating_point())


def step(function, *inputs):
    """The outputs of `function`, and the gradients of a loss on them."""
    result = function(*inputs)
    return tensors(result), torch.autograd.grad(scalar(result), inputs, allow_unused=True)


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def raw_gradients(ops, grad, x):
    """Every raw gradient, from `tritongrad` or `torch.ops.aten`."""
    rows, columns = grad.shape
    return (
        ops.diagonal_backward(grad, [rows, columns, columns], 0, 1, 2),
        ops.slice_backward(grad, [rows, 2 * columns], 1, 0, 2 * columns, 2),
        ops.select_backward(grad, [2, rows, columns], 0, 1),
        ops.cummaxmin_backward(grad, x, torch.cummax(x, 1).indices, 1),
    )
