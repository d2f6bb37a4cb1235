"""The routing mode: a per-thread setting whose default comes from the variable TRITONGRAD."""

import functools
import os
import threading
from collections.abc import Callable
from typing import Any, Literal, TypeVar, cast

from tritongrad._torch import context

_Function = TypeVar("_Function", bound=Callable[..., Any])
Mode = Literal["auto", "always", "never"]


def _checked(mode: str, source: str) -> Mode:
    if mode not in ("auto", "always", "never"):
        raise ValueError(f"{source} must be 'auto', 'always' or 'never', but got {mode!r}")
    return cast(Mode, mode)


DEFAULT = _checked(os.environ.get("TRITONGRAD") or "auto", "the environment variable TRITONGRAD")


class _Current(threading.local):
    def __init__(self) -> None:
        self.mode = DEFAULT


current = _Current()


def __getattr__(name: str) -> bool:
    """`hooked`: whether saved-tensor hooks are set, for Dynamo, which guards on an attribute but not on a call."""
    if name != "hooked":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return not context.can_route() or context.saved_tensor_hooks(while_tracing=True) is not None


class routing:
    """Choose, for this thread, when tritongrad's kernels run in place of torch's ops.

    Like `torch.set_grad_enabled`, it works as a context manager, as a decorator and as a plain call. The environment
    variable `TRITONGRAD`, which is read on import, sets the default of every thread.

    Args:
        mode: "auto" runs the kernels wherever they exist, but leaves small views to torch. "always" takes those too.
            "never" gives torch's own op, or a reference in torch ops where torch has none.

    Raises:
        ValueError: If `mode` is none of those.

    Example:
        >>> with tritongrad.routing("never"), tritongrad.record() as calls:
        ...     sums = tritongrad.cumsum(torch.ones(3), 0)
        >>> calls[0].path, calls[0].reason
        ('torch', "routing is 'never'")
    """

    def __init__(self, mode: Mode) -> None:
        self._mode = _checked(mode, "the routing mode")
        self._earlier = [current.mode]
        self._fresh = True
        current.mode = mode

    def __enter__(self) -> None:
        if not self._fresh:
            self._earlier.append(current.mode)
        self._fresh = False
        current.mode = self._mode

    def __exit__(self, *exception: object) -> None:
        current.mode = self._earlier.pop()

    def __call__(self, function: _Function) -> _Function:
        # Decorating must not change the mode of the code around the definition.
        with self:
            pass

        @functools.wraps(function)
        def routed(*args: Any, **kwargs: Any) -> Any:
            with routing(self._mode):
                return function(*args, **kwargs)

        return cast(_Function, routed)
