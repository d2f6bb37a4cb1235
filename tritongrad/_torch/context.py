"""What the calling thread has turned on: transforms, function and dispatch modes, and saved-tensor hooks."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode, has_torch_function_unary
from torch.utils import _python_dispatch
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

from tritongrad._torch.probe import probe

_C: Any = torch._C


profiling: Callable[[], bool] = getattr(torch.autograd, "_profiler_enabled", lambda: False)


def transform() -> str | None:
    """The active transform that a `ctx`-style Function cannot serve, if any."""
    if forward_ad._current_level >= 0:
        return "forward-mode AD is on"
    return "inside torch.func" if _C._are_functorch_transforms_active() else None


def only_grad_and_vmap() -> bool:
    """Whether torch.func is active, with no transform that needs more of a Function than its backward and vmap."""
    names = {each.key().name for each in _C._functorch.get_interpreter_stack() or ()}
    return bool(names) and names <= {"Grad", "Vmap"} and forward_ad._current_level < 0


def functions_are_followed() -> bool:
    """Whether a Function's `backward`, `jvp` and `vmap` serve every active transform.

    torch runs `jvp` with forward mode off, so a second level of it would silently get zeros.
    """
    names = [each.key().name for each in _C._functorch.get_interpreter_stack() or ()]
    return "Functionalize" not in names and names.count("Jvp") < 2


def outside_transforms(function: Callable[..., Any], *args: Any) -> Any:
    """Call `function`, whose arguments torch.func has not wrapped, as if no transform were active."""
    with torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack():
        return function(*args)


def in_dispatch_mode() -> bool:
    return _C._len_torch_dispatch_stack() > 0


def escapes_guards() -> bool:
    """Whether a dispatch mode or forward-mode AD is on. A tensor's guard sees the rest of the thread's state."""
    return _C._len_torch_dispatch_stack() > 0 or forward_ad._current_level >= 0


def dispatch_modes() -> Sequence[Any]:
    """The active dispatch modes, outermost first."""
    return _python_dispatch._get_current_dispatch_mode_stack()


def function_modes() -> Sequence[Any]:
    """The active torch function modes, outermost first."""
    any_is_on = torch.compiler.is_dynamo_compiling() or has_torch_function_unary(None)
    return torch.overrides._get_current_function_mode_stack() if any_is_on else ()


@contextlib.contextmanager
def replaced(base: Any, active: Sequence[Any], others: Sequence[Any]) -> Iterator[None]:
    """Put `others` on a stack of modes in place of the innermost ones, `active`.

    Only the methods of their `base` class run. A mode's own may have effects, such as resetting a counter.
    """

    def swap(old: Sequence[Any], new: Sequence[Any]) -> None:
        for mode in reversed(old):
            base.__exit__(mode, None, None, None)
        for mode in new:
            base.__enter__(mode)

    swap(active, others)
    try:
        yield
    finally:
        swap(others, active)


def only_sets_the_device(mode: object) -> bool:
    return type(mode).__module__ == "torch.utils._device"


def under_function_modes(modes: Sequence[Any], function: Callable[..., Any], *args: Any) -> Any:
    """Call `function` with `modes` in place of the active ones."""
    with replaced(TorchFunctionMode, function_modes(), modes):
        return function(*args)


def saved_tensor_hooks(while_tracing: bool = False) -> tuple[Any, Any] | None:
    """The innermost pair of them, if any is set."""
    return _C._autograd._top_saved_tensors_default_hooks(while_tracing)


def pack_hooks() -> list[Any]:
    """The first of each pair of saved-tensor hooks that is set, innermost first. torch shows only the innermost."""
    if (pair := saved_tensor_hooks()) is None:
        return []
    hooks = torch.autograd.graph.saved_tensors_hooks(*pair)
    hooks.__exit__()
    try:
        return [pair[0], *pack_hooks()]
    finally:
        hooks.__enter__()


@probe("every call uses the torch op")
def can_route() -> bool:
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x):
        sees_hooks = len(pack_hooks()) == len(pack_hooks()) == 1
    with torch.device("cpu"):
        sees_mode = not under_function_modes((), function_modes) and len(function_modes()) == 1
    outside_transforms(transform)  # the forward AD level is shared between threads, so any answer may be right
    idle = not (in_dispatch_mode() or dispatch_modes() or saved_tensor_hooks() or function_modes())
    return sees_hooks and sees_mode and idle
