"""The base of every op."""

import atexit
import time
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from tritongrad._core import transforms
from tritongrad._core.batching import BatchingRule
from tritongrad._core.checks import Decision
from tritongrad._core.plan import Runnable
from tritongrad._core.specialization import Specialization
from tritongrad._torch import dynamo, engine

# Autograd's GPU thread lets go of a Python Function's gradients a moment after backward returns, and needs the GIL for
# that. If it is still waiting when the interpreter shuts down, the process aborts.
atexit.register(time.sleep, 0.02)


class _Meta(torch.autograd.function.FunctionMeta):
    """Dynamo traces `forward` of a class whose metaclass is exactly FunctionMeta. This one sends it through `apply`."""

    def __init__(cls: Any, name: str, bases: tuple[type, ...], own: dict[str, Any]) -> None:
        super().__init__(name, bases, own)
        if not cls.__module__.startswith("tritongrad.") and {"forward", "backward"} & own.keys():
            raise TypeError(f"{name}.apply would ignore this forward or backward: write a Function of your own")
        # torch's two Python wrappers only repeat the router's checks, and choose between `backward` and `vjp`.
        cls.apply_node = super(torch.autograd.Function, cls).apply  # type: ignore[misc]
        engine.node_class(cls).apply = cls.backward
        # A Function inherits the methods of nodes, and one that overrides this means its nodes.
        engine.node_class(cls).register_hook = cls.register_hook
        # A compiled training step calls backward with Dynamo watching, which would trade the kernels for formulas.
        if "backward" in own:
            dynamo.never_a_frame(cls.backward)


class Function(torch.autograd.Function, metaclass=_Meta):
    """An op: what it means in torch, which calls we take, and how those are planned.

    `apply` goes through the router, and so accepts whatever the torch op does. Below, `args` are the arguments that
    the router gets: first the operands, which are tensors, and then the options.

    The router asks `choose` and `settings_for` once for each signature. So they may read only the options, the grad,
    inference and autocast modes, and the operands' shapes, strides, dtypes, devices and `requires_grad`.
    """

    op_name: ClassVar[str]
    operands: ClassVar[int] = 1
    optional: ClassVar[int] = 0
    """How many of the last operands may be None."""

    reference: ClassVar[Callable[..., Any]]
    """(*args): the op in torch. It also raises for every bad argument, so the errors are torch's own."""
    choose: ClassVar[Callable[..., Decision]]
    """(sized, *args): the path for a call on plain tensors, without raising. With `sized`, the size rule applies."""
    settings_for: ClassVar[Callable[..., Any]]
    """(*args): the options of a call that we take, in a normal form that holds no tensor and no list."""

    plan_forward: ClassVar[Callable[..., Runnable]]
    """(settings, *operands): forward's buffers and launches, for any operands laid out like these."""
    plan_backward: ClassVar[Callable[..., Runnable]]
    """(settings, *gradients, *saved): backward's, likewise."""
    forward_in_torch: ClassVar[Callable[..., Sequence[Tensor]]]
    backward_in_torch: ClassVar[Callable[..., Sequence[Tensor]]]
    """These take what the planners do, and give what the plans would. They stand in for a kernel that cannot run.

    While grad mode is on, `backward_in_torch` is differentiable.
    """

    batching: ClassVar[BatchingRule | None] = None
    """With a rule for `vmap`, the op keeps its kernels under torch.func. `transforms` says what else that takes."""
    transformed_backward = staticmethod(transforms.gradients)

    traced: ClassVar[Callable[..., Any] | None] = None
    """(*args): what torch.compile traces, if not the reference."""
    apply_node: ClassVar[Callable[..., Any]]
    """torch's own `apply`, which calls `forward` and records the node."""

    @classmethod
    def run(cls, spec: Specialization, *operands: Any, **unused: Any) -> Any:
        """The op's result, as the caller gets it."""
        return (cls.apply_node(*operands, spec) if spec.differentiable else spec.forward(*operands))[0]


def tensors_in(function: type[Function], args: tuple[Any, ...]) -> tuple[Any, ...]:
    """The operands of a call, without the optional ones that are None."""
    required = function.operands - function.optional
    return *args[:required], *[x for x in args[required : function.operands] if x is not None]
