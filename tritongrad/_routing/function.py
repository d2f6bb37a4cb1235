"""The base of every op."""

import atexit
import time
from collections.abc import Callable, Hashable
from typing import Any, ClassVar

import torch
from torch import Tensor

from tritongrad._routing import arguments, private, shortcuts
from tritongrad._routing.checks import Verdict
from tritongrad._routing.plan import Plan, Run

# Autograd's GPU thread lets go of a Python Function's gradients a moment after backward returns, and needs the GIL for
# that. If it is still waiting when the interpreter shuts down, the process aborts.
atexit.register(time.sleep, 0.02)


class _Meta(torch.autograd.function.FunctionMeta):
    """Dynamo traces `forward` of a class whose metaclass is exactly FunctionMeta. This one sends it through `apply`."""

    def __init__(cls: Any, name: str, bases: tuple[type, ...], own: dict[str, Any]) -> None:
        super().__init__(name, bases, own)
        if not cls.__module__.startswith("tritongrad.") and {"forward", "backward"} & own.keys():
            raise TypeError(f"{name}.apply would ignore this forward or backward: write a Function of your own")
        cls.required = cls.operands - cls.optional
        cls.under_node = shortcuts.unwrapped(cls)
        if cls.before_node_hook:
            private.before_node_hooks(cls, cls.before_node_hook)
        # A compiled training step calls backward with Dynamo watching, which would trade the kernels for formulas.
        if "backward" in own:
            private.never_a_frame(cls.backward)


class Function(torch.autograd.Function, metaclass=_Meta):
    """An op: torch's form of it, the calls that we take, how those are planned, and their forward and backward.

    `apply` goes through the router, and so accepts whatever the torch op does. `forward` takes the operands and
    a `Plan`. Below, `args` are all the arguments of `apply`, and `settings` is what `settle` makes of them.

    The router asks `choose` and `settle` once for each sort of call. So they may read only the operands' shapes,
    strides, dtypes, devices and `requires_grad`, grad and inference mode, autocast, `history`, and the other arguments.
    """

    # What an op defines.
    op_name: ClassVar[str]
    reference: ClassVar[Callable[..., Any]]
    """(*args): the op in torch. It also raises for every bad argument, so the errors are torch's own."""
    choose: ClassVar[Callable[..., Verdict]]
    """(sized, *args): the path for a call on plain tensors, without raising. With `sized`, the size rule applies."""
    settle: ClassVar[Callable[..., Any]]
    """(*args): the settings of a call that we take. They must hold no tensor, and no list of the caller's."""
    plan_forward: ClassVar[Callable[..., Run]]
    """(settings, *operands): forward's kernels, for any operands laid out like these. A view has none."""
    plan_backward: ClassVar[Callable[..., Run]]
    """(settings, *gradients, *saved): backward's kernels, likewise."""
    by_torch: ClassVar[Callable[..., Any]]
    """(settings, *operands): for an op that `saves`, the results of forward's kernels from torch's ops."""

    # What it may change.
    operands: ClassVar[int] = 1
    """How many of the leading arguments are tensors."""
    optional: ClassVar[int] = 0
    """How many of the last of those may be None. `run` leaves such out, so no node or kernel meets one."""
    saves: ClassVar[bool] = False
    """Whether forward computes and saves tensors. A checkpoint must find the same ones whoever recomputes them."""
    backward_reads: ClassVar[int | None] = None
    """How many of the incoming gradients and saved tensors, in that order, backward's kernels take. None is all."""
    least_bytes: ClassVar[tuple[int, int] | None] = None
    """Off a GPU and on one: the size rule refuses any smaller input, before the router looks for a plan."""
    in_loop: ClassVar[Callable[..., Any] | None] = None
    """(large, *args): the result, if the call goes on with a loop over its input, and else None. It notes the call."""
    alone: ClassVar[Callable[..., Any] | None] = None
    """(*args): torch's result where the size rule would take only a second call on the same input, and else None."""
    history: ClassVar[Callable[[Tensor], Hashable] | None] = None
    """What the plan depends on in the first operand's past."""
    outline: ClassVar[Callable[..., Hashable] | None] = None
    """(*args): all that `choose` and `settle` take from sizes and strides. With it, one plan serves many layouts."""
    one_shape: ClassVar[bool] = False
    """Whether all of a call's tensors have one shape. Its planned kernels must then check that, and take any layout."""
    freeze: ClassVar[Callable[..., tuple[Any, ...] | None]] = arguments.frozen
    """The arguments after the operands as a key, or None. Equal keys must make equal calls."""
    traced: ClassVar[Callable[..., Any] | None] = None
    """What torch.compile traces, if not the reference."""
    before_node_hook: ClassVar[Callable[[Any], None] | None] = None
    """Called with a node when a hook is registered on it."""

    required: ClassVar[int]
    under_node: ClassVar[Callable[..., Any]]
    """(*operands, plan): calls `forward` and records the node."""

    @classmethod
    def given(cls, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """The operands, without the optional ones that are None."""
        return *args[: cls.required], *[x for x in args[cls.required : cls.operands] if x is not None]

    @classmethod
    def run(cls, plan: Plan, *operands: Any, **unused: Any) -> Any:
        """The op's result, as the caller gets it."""
        return (cls.under_node(*operands, plan) if plan.differentiable else plan.forward(*operands))[0]
