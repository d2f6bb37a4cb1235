"""The adapter that keeps a Function's kernels in a graph of torch.compile.

It makes three ops in the `tritongrad` namespace. Two are opaque, and run forward's and backward's kernels. Dynamo sees
the third, which applies the Function itself with those two in place of its plans. So a graph gets the same autograd as
eager code.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from tritongrad._core.checks import needs_grad
from tritongrad._core.compiler import KernelFailure
from tritongrad._core.release import fingerprint
from tritongrad._core.specialization import Specialization, run_planned

_Class = TypeVar("_Class", bound=type)
_SCHEMA_TYPES = {
    bool: "bool",
    int: "int",
    float: "float",
    torch.dtype: "ScalarType",
    tuple[int, ...]: "int[]",
    tuple[bool, ...]: "bool[]",
}


class _Opaque(Specialization):
    """It calls the opaque ops, for AOTAutograd to trace."""

    def __init__(self, function: Any, settings: Any, forward: Any, backward: Any) -> None:
        super().__init__(function, settings, True)
        self._forward, self._backward = forward, backward

    def forward(self, *operands: Tensor) -> Sequence[Tensor]:
        return tuple(self._forward(operands, *self.settings, fingerprint()))

    def backward(self, *tensors: Tensor, reads: int | None = None) -> Sequence[Tensor] | None:
        if not self.came_back_intact(tensors) or torch.is_grad_enabled():
            return None
        return self._backward(tensors[:reads], *self.settings, fingerprint())


class _InGraph:
    """As much of a specialization as `Function.run` needs, for Dynamo to trace. Any node is inside the op."""

    differentiable = False

    def __init__(self, op: Any, settings: Any) -> None:
        self.op, self.settings = op, settings

    def forward(self, *operands: Tensor) -> Sequence[Tensor]:
        return tuple(self.op(list(operands), *self.settings, fingerprint()))


def _launch(planner: Any, in_torch: Any, empty: Any, settings: Any, *tensors: Tensor) -> Sequence[Tensor]:
    """Run one direction's kernels. If they fail, the graph still needs results in the layout that it was promised."""
    try:
        return run_planned(planner, settings, *tensors)
    except KernelFailure:
        results = in_torch(settings, *tensors)
        return [output.copy_(results[at]) for at, output in enumerate(empty(settings, *tensors))]


def define_op(name: str, settings: Any, real: Callable[..., Any], fake: Callable[..., Any] | None) -> Any:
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
    the kernels'. Dynamo traces its `choose`, `settings_for` and `run`.
    """
    function: Any = cls
    name, settings = function.op_name, function.Settings
    directions = (
        ("forward", function.plan_forward, function.forward_in_torch, function.empty_results),
        ("backward", function.plan_backward, function.backward_in_torch, function.empty_gradients),
    )
    forward, backward = (
        define_op(f"{name}_{direction}", settings, functools.partial(_launch, *parts), parts[-1])
        for direction, *parts in directions
    )

    def with_node(settings: Any, *operands: Tensor) -> Sequence[Tensor]:
        # Only here is `requires_grad` true. Dynamo misses that a write through an alias has set it.
        wanted = tuple(at < function.operands and needs_grad(x) for at, x in enumerate(operands))
        spec = _Opaque(function, settings._replace(wanted=wanted), forward, backward)
        return function.apply_node(*operands, spec) if any(wanted) else spec.forward(*operands)

    both = define_op(name, settings, with_node, None)

    def traced(*args: Any) -> Any:
        if function.choose(False, *args)[0] == "torch":
            return function.reference(*args)
        return function.run(_InGraph(both, function.settings_for(*args)), *args[: function.operands])

    function.traced = staticmethod(traced)
    return cls
