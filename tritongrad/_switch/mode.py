"""enabled(): reroute torch's own functions, methods and brackets, for code that an import cannot reach."""

import functools
import inspect
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.overrides import TorchFunctionMode, has_torch_function_unary

from tritongrad._core import calls, checks, modes, router
from tritongrad._core.checks import needs_grad
from tritongrad._core.function import Function
from tritongrad._ops.views.api.diagonals import Diagonal
from tritongrad._ops.views.api.routing import is_large
from tritongrad._ops.views.api.slicing import Index
from tritongrad._switch import adapters, fast_paths, recomputation
from tritongrad._switch.spellings import SPELLINGS
from tritongrad._torch import checkpoints, context, dynamo
from tritongrad._torch.checkpoints import traced_checkpoint

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Observer(TorchFunctionMode):
    """A mode of ours that changes no call, so that a switch inside it may still reroute them."""


class enabled(router.Switch):
    """A context manager or decorator, inside which torch's own functions, methods and brackets go to tritongrad's ops.

    It does for any code what `patch` does for a Module. It nests, and holds for the current thread only. Each call's
    path is chosen in forward, so `backward` may stand outside.

    Raises:
        TypeError: If it is given an argument, as by `@enabled` with no brackets.

    Example:
        >>> x = torch.randn(4, 8, requires_grad=True)
        >>> with tritongrad.enabled(), tritongrad.record() as calls:
        ...     loss = x.cumsum(1)[:, -1].sum()
        >>> [call.op for call in calls]
        ['cumsum', 'index']
    """

    __signature__ = inspect.Signature()
    _entered: recomputation.Place | None = None
    """Where the switch went on. Compiled code cannot tell."""

    @dynamo.never_a_frame
    def __init__(self, misplaced: None = None, /) -> None:
        if misplaced is not None:
            raise TypeError(
                "enabled() takes no arguments. Write `with tritongrad.enabled():` around code, `@tritongrad.enabled()` "
                "above a function, or `tritongrad.patch(module)` for a Module."
            )

    @dynamo.never_a_frame  # compiled alone, after a graph break, it would answer one `func` with another's graph
    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        # Every torch call comes by here, x.shape included, so a miss must stay one look-up.
        if func not in SPELLINGS:
            if func is traced_checkpoint and is_dynamo_compiling():
                args = functools.partial(_switched, args[0]), *args[1:]
            return func(*args, **kwargs) if kwargs else func(*args)
        call, function, is_view = SPELLINGS[func]
        if is_dynamo_compiling():
            ours = calls.in_graph and not is_view and not modes.hooked and not _another_mode_waits()
        elif is_view and args and is_large(args[0]) is False and not calls.listening.logs:
            ours = False
        else:
            ours = self._reroutes(function, is_view, types, args, kwargs)
        if not kwargs:
            return call(*args) if ours else func(*args)
        # Only torch knows the overload of diagonal for named dims.
        return call(*args, **kwargs) if ours and "outdim" not in kwargs else func(*args, **kwargs)

    def _reroutes(
        self, function: type[Function], is_view: bool, types: Any, args: tuple[Any, ...], kwargs: Any
    ) -> bool:
        if not checkpoints.outside_functions() and self._entered:
            recomputation.carry_into_reentrant(enabled, self._entered)
        if is_view:
            # torch.jit.trace runs the code again under no_grad, and compares the source lines of the two runs.
            unseen = _has_no_node(function, args) and not (calls.listening.logs or torch.jit.is_tracing())
            if unseen or is_compiling():
                return False
        reason: str | None
        if types and types != (Tensor,):
            reason = "a subclass overrides torch functions"  # and it must see the very function that was called
        elif not context.can_route():
            reason = "a private torch API changed"
        elif has_torch_function_unary(None) and _another_mode_waits():
            reason = "another torch function mode is waiting for this call"
        elif not is_view:
            reason = self._obstacle_in_hooks(function.op_name, args, kwargs) if context.saved_tensor_hooks() else None
        # DTensor's own diagonal gathers the whole tensor, while its other views lose nothing.
        elif args and type(args[0]) is not Tensor and function is not Diagonal and router.any_dtensor(args[:1]):
            reason = "DTensor's own view can be written in place"
        else:
            return True
        # An enclosing switch sees this call next, and then notes it.
        if reason and calls.listening.logs and router.beside_switch() is None:
            calls.note(function.op_name, args[:2], "torch", reason)
        return not reason

    def obstacle_to_adapter(self, op: str, tensors: list[Tensor], reason: str | None) -> str | None:
        """Why a model's loop on these tensors cannot be replaced by `op`. The adapter may have its own `reason`."""
        if _another_mode_waits():
            reason = reason or "another torch function mode is waiting for its calls"
        if is_dynamo_compiling():
            # A checkpoint around compiled code may recompute without the switch.
            ours = calls.in_graph and not modes.hooked and modes.current.mode != "never" and not dynamo.exporting()
            return reason or (None if ours else "compiled code cannot take it")
        if modes.current.mode == "never":
            reason = reason or "routing is 'never'"
        if not checkpoints.outside_functions() and self._entered:
            recomputation.carry_into_reentrant(enabled, self._entered)
        return self._obstacle_in_hooks(op, tensors, None, reason) if context.saved_tensor_hooks() else reason

    def _obstacle_in_hooks(self, op: str, args: Sequence[Any], kwargs: Any, reason: str | None = None) -> str | None:
        """Why a checkpoint's two passes might save different tensors, if this call were ours.

        Any other `reason` counts only in the first pass, since it may be new in the second.
        """
        if self._entered is None or not recomputation.carry_through_hooks(enabled, self._entered):
            return "saved-tensor hooks are set, which may be a checkpoint that recomputes without the switch"
        tensors = (x for x in (*args, *(kwargs or {}).values()) if isinstance(x, Tensor))
        if not recomputation.in_both_passes(op, needs_grad(*tensors), not reason):
            return reason or "the first pass of the checkpoint ran without the switch"
        return None

    @dynamo.never_a_frame
    def __enter__(self) -> "enabled":
        adapters.install(is_dynamo_compiling())
        if is_dynamo_compiling():
            return dynamo.undone_in_time(router.Switch.__enter__, self)
        fast_paths.install()
        this_time = enabled()  # one object may be entered in several places at once
        this_time._entered = recomputation.here() if context.can_route() else None
        router.Switch.__enter__(this_time)
        return self

    @dynamo.never_a_frame
    def __exit__(self, *exception: Any) -> None:
        if is_dynamo_compiling():
            return dynamo.undone_in_time(router.Switch.__exit__, self, *exception)
        super().__exit__(*exception)

    def __call__(self, function: _Function) -> _Function:
        if isinstance(function, (type, torch.nn.Module)):
            warnings.warn(
                "enabled() turns a class or a Module into a plain function, which has no parameters. Write "
                "`tritongrad.patch(module)` for a Module, or `@tritongrad.enabled()` above a method.",
                stacklevel=2,
            )

        @functools.wraps(function)
        def switched(*args: Any, **kwargs: Any) -> Any:
            with enabled():
                return function(*args, **kwargs)

        return cast(_Function, switched)


def _switched(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with enabled():
        return function(*args, **kwargs)


def _another_mode_waits() -> bool:
    """Whether a mode that was entered before the switch is yet to see the call. It may change what the call means."""
    return not all(
        isinstance(mode, (enabled, Observer)) or context.only_sets_the_device(mode) for mode in context.function_modes()
    )


def _has_no_node(function: type[Function], args: tuple[Any, ...]) -> bool:
    """The commonest reasons to leave the view of a large tensor to torch, found in a fraction of the router's time."""
    if not is_grad_enabled():
        return True
    if not args or type(args[0]) not in checks.PLAIN_TYPES:
        return False
    return not args[0].requires_grad or (function is Index and type(args[1]) is Tensor)


@dynamo.never_a_frame
def is_on() -> bool:
    """Whether one more switch would change nothing, but for the host time of every torch call."""
    innermost = context.function_modes()[-1:] if context.can_route() else ()
    return any(isinstance(mode, enabled) and mode._entered == recomputation.here() for mode in innermost)
