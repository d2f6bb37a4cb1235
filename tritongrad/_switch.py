"""enabled(): reroute torch's own functions, methods and brackets, for code that an import cannot reach."""

import copy
import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling, is_dynamo_compiling

from tritongrad import _checkpoints, _fast_paths
from tritongrad._routing import calls, modes, private, router
from tritongrad._routing.checks import needs_grad
from tritongrad._routing.function import Function
from tritongrad._routing.private import traced_checkpoint
from tritongrad._spellings import SPELLINGS
from tritongrad._views import loops
from tritongrad._views.diagonals import Diagonal
from tritongrad._views.slicing import Index
from tritongrad._views.writes import Assign

_Function = TypeVar("_Function", bound=Callable[..., Any])


class enabled(router.Switch):
    """Inside this context, or a function decorated with it, torch's own spellings of our ops go through the router.

    That is the torch function, the Tensor method and basic brackets, read or assigned to. It nests, and holds for
    this thread only. For a Module there is `patch`.
    """

    __signature__ = inspect.Signature()
    _entered: _checkpoints.Place | None = None
    """Where the switch went on. Compiled code cannot tell."""

    @private.never_a_frame
    def __init__(self, misplaced: None = None, /) -> None:
        if misplaced is not None:
            raise TypeError(
                "enabled() takes no arguments. Write `with tritongrad.enabled():` around code, `@tritongrad.enabled()` "
                "above a function, or `tritongrad.patch(module)` for a Module."
            )

    # Compiled on its own, after a graph break, this frame would answer one `func` with the graph of another.
    @private.never_a_frame
    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        # Every torch call comes by here, x.shape included, so a miss must stay one look-up.
        if func not in SPELLINGS:
            if func is traced_checkpoint and is_dynamo_compiling():
                args = functools.partial(_switched, args[0]), *args[1:]
            return func(*args, **kwargs) if kwargs else func(*args)
        call, function = SPELLINGS[func]
        if is_dynamo_compiling():
            ours = calls.in_graph and function.saves and not modes.hooked
        elif function is Index and (view := loops.read_again(*args)) is not None:
            return view
        else:
            ours = self._reroutes(function, types, args, kwargs)
        if not kwargs:
            return call(*args) if ours else func(*args)
        # Only torch knows the overload of diagonal for named dims.
        return call(*args, **kwargs) if ours and "outdim" not in kwargs else func(*args, **kwargs)

    def _reroutes(self, function: type[Function], types: Any, args: tuple[Any, ...], kwargs: Any) -> bool:
        if not private.outside_functions() and self._entered:
            _checkpoints.carry_into_reentrant(enabled, self._entered)
        if not function.saves:
            # torch.jit.trace runs the code again under no_grad, and compares the source lines of the two runs.
            unseen = _gains_nothing(function, args) and not (calls.listening.logs or torch.jit.is_tracing())
            if unseen or is_compiling():
                return False
        reason: str | None
        if types and types != (Tensor,):
            reason = "a subclass overrides torch functions"  # and it must see the very function that was called
        elif not private.can_route():
            reason = "a private torch API changed"
        elif function.saves:
            reason = self._obstacle_in_hooks(function, args, kwargs) if private.saved_tensor_hooks() else None
        # DTensor's own diagonal gathers the whole tensor, while its other views lose nothing.
        elif args and type(args[0]) is not Tensor and function is not Diagonal and router.any_dtensor(args[:1]):
            reason = "DTensor's own view can be written in place"
        else:
            return True
        # An enclosing switch sees this call next, and then notes it.
        if reason and calls.listening.logs and router.beside_switch() is None:
            calls.note(function.op_name, args[:2], "torch", reason)
        return not reason

    def _obstacle_in_hooks(self, function: type[Function], args: tuple[Any, ...], kwargs: Any) -> str | None:
        """Why a checkpoint's two passes might save different tensors, if this call were ours."""
        if self._entered is None or not _checkpoints.carry_through_hooks(enabled, self._entered):
            return "saved-tensor hooks are set, which may be a checkpoint that recomputes without the switch"
        tensors = (x for x in (*args, *(kwargs or {}).values()) if isinstance(x, Tensor))
        if not _checkpoints.in_both_passes(function.op_name, needs_grad(*tensors)):
            return "the first pass of the checkpoint ran without the switch"
        return None

    @private.never_a_frame
    def __enter__(self) -> "enabled":
        if is_dynamo_compiling():
            return private.undone_in_time(router.Switch.__enter__, self)
        _fast_paths.install()
        this_time = copy.copy(self)  # one object may be entered in several places at once
        this_time._entered = _checkpoints.here() if private.can_route() else None
        router.Switch.__enter__(this_time)
        return self

    @private.never_a_frame
    def __exit__(self, *exception: Any) -> None:
        if is_dynamo_compiling():
            return private.undone_in_time(router.Switch.__exit__, self, *exception)
        super().__exit__(*exception)
        if not is_compiling() and router.beside_switch() is None:
            loops.close_windows()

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


def _gains_nothing(function: type[Function], args: tuple[Any, ...]) -> bool:
    """For a view or a write: the commonest reasons to leave it to torch, found in a fraction of the router's time."""
    if not is_grad_enabled():
        return True
    if not args or type(args[0]) not in private.PLAIN_TYPES:
        return False
    if function is Assign:
        return type(args[1]) is Tensor
    return not args[0].requires_grad or (function is Index and type(args[1]) is Tensor)


@private.never_a_frame
def is_on() -> bool:
    """Whether one more switch would change nothing, but for the host time of every torch call."""
    innermost = private.function_modes()[-1:] if private.can_route() else ()
    return any(isinstance(mode, enabled) and mode._entered == _checkpoints.here() for mode in innermost)
