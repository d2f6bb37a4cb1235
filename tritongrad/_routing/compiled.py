"""The adapter that keeps a Function's kernels in a graph of torch.compile.

It makes three ops in the `tritongrad` namespace. Two are opaque, and run forward's and backward's kernels. Dynamo sees
the third, which applies the Function itself to a plan of those two. So a graph gets the same autograd as eager code.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from tritongrad._routing.checks import needs_grad
from tritongrad._routing.plan import Plan, run_planned
from tritongrad._routing.release import fingerprint

_Class = TypeVar("_Class", bound=type)
_SCHEMA_TYPES = {
    bool: "bool",
    int: "int",
    float: "float",
    torch.dtype: "ScalarType",
    tuple[int, ...]: "int[]",
    tuple[bool, ...]: "bool[]",
}


class _OpaquePlan(Plan):
    """A plan that calls the opaque ops, for AOTAutograd to trace."""

    def __init__(self, function: Any, settings: Any, forward: Any, backward: Any) -> None:
        super().__init__(function, settings, True)
        self._forward, self._backward = forward, backward

    def forward(self, *operands: Tensor) -> Sequence[Tensor]:
        return tuple(self._forward(operands, *self.settings, fingerprint()))

    def backward(self, ctx: Any, *tensors: Tensor | None) -> Sequence[Tensor] | None:
        if not self._intact(ctx, tensors) or torch.is_grad_enabled():
            return None
        return self._backward(tensors[: self.function.backward_reads], *self.settings, fingerprint())


class _InGraph:
    """As much of a plan as `Function.run` needs, for Dynamo to trace. Any node is inside the op."""

    differentiable = False

    def __init__(self, op: Any, settings: Any) -> None:
        self.op, self.settings = op, settings

    def forward(self, *operands: Tensor) -> Sequence[Tensor]:
        return tuple(self.op(list(operands), *self.settings, fingerprint()))


def _define(name: str, settings: Any, real: Callable[..., Any], fake: Callable[..., Any] | None) -> Any:
    """An op of (tensors, *settings, release) that is `real(settings, *tensors)`. With no `fake`, tracing enters it."""

    def on_settings(function: Callable[..., Any]) -> Callable[..., list[Tensor]]:
        def call(tensors: list[Tensor], *fields: Any) -> list[Tensor]:
            given = [tuple(field) if isinstance(field, list) else field for field in fields[:-1]]
            return list(function(settings(*given), *tensors))

        return call

    fields = "".join(f"{_SCHEMA_TYPES[hint]} {field}, " for field, hint in settings.__annotations__.items())
    qualified, schema = f"tritongrad::{name}", f"(Tensor[] tensors, {fields}str release) -> Tensor[]"
    torch.library.define(qualified, schema, tags=[torch.Tag.pt2_compliant_tag])
    torch.library.impl(qualified, "default" if fake else "CompositeImplicitAutograd", on_settings(real))
    if fake:
        torch.library.register_fake(qualified, on_settings(fake))
    return getattr(torch.ops.tritongrad, name).default


def kept_in_graphs(cls: _Class) -> _Class:
    """Decorates a Function whose `forward` returns a tuple.

    Its `Settings` is a named tuple of `_SCHEMA_TYPES`, in which only `wanted` depends on who needs a gradient. Its
    `empty_results` and `empty_gradients` take what `plan_forward` and `plan_backward` do, and give tensors laid out as
    the kernels'. Dynamo traces its `choose`, `settle` and `run`.
    """
    function: Any = cls
    name, settings = function.op_name, function.Settings
    run_forward = functools.partial(run_planned, function.plan_forward)
    run_backward = functools.partial(run_planned, function.plan_backward)
    forward = _define(f"{name}_forward", settings, run_forward, function.empty_results)
    backward = _define(f"{name}_backward", settings, run_backward, function.empty_gradients)

    def under_node(settings: Any, *operands: Tensor) -> Sequence[Tensor]:
        # Only here is `requires_grad` true. Dynamo misses that a write through an alias has set it.
        wanted = tuple(at < function.operands and needs_grad(x) for at, x in enumerate(operands))
        plan = _OpaquePlan(function, settings._replace(wanted=wanted), forward, backward)
        return function.under_node(*operands, plan) if any(wanted) else plan.forward(*operands)

    both = _define(name, settings, under_node, None)

    def traced(*args: Any) -> Any:
        if function.choose(False, *args)[0] == "torch":
            return function.reference(*args)
        return function.run(_InGraph(both, function.settle(*args)), *args[: function.operands])

    function.traced = staticmethod(traced)
    return cls
