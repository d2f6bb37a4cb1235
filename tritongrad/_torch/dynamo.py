"""Telling Dynamo, the front end of torch.compile, what to trace. Its public decorators take a second to import."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from tritongrad._torch.probe import probe

_C: Any = torch._C
_Function = TypeVar("_Function", bound=Callable[..., Any])


def exporting() -> bool:
    # In torch 2.11 Dynamo folds torch.compiler.is_exporting() to True under a plain torch.compile as well.
    flag = getattr(torch.compiler, "_is_exporting_flag", None)  # gone by torch 2.16
    return torch.compiler.is_exporting() if flag is None else flag


def constant_while_tracing(function: Any) -> Any:
    """`torch.compiler.assume_constant_result`."""
    function._dynamo_marked_constant = True
    return function


def trace_again() -> None:
    """From a function that is constant while tracing, and has rebound a name that Dynamo may have read already."""
    if restart := getattr(torch._dynamo.exc, "UnspecializeRestartAnalysis", None):
        raise restart()


def never_a_frame(function: _Function) -> _Function:
    """Let Dynamo inline `function`, but run it and all that it calls eagerly when eager code calls it."""
    with contextlib.suppress(AttributeError, TypeError):  # the probe reports it
        _skip_frames(function)
    return function


def not_a_frame(function: _Function) -> _Function:
    """`never_a_frame`, except that Dynamo may compile what `function` calls."""
    with contextlib.suppress(AttributeError, TypeError):
        _skip_frames(function, callees=False)
    return function


def _skip_frames(function: Any, callees: bool = True) -> None:
    frames = _C._dynamo.eval_frame
    skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip if callees else default))


def undone_in_time(function: Callable[..., Any], *args: Any) -> Any:
    """While Dynamo traces: call `function`, whose side effect it would refuse in the body of a checkpoint or a cond."""
    allow = getattr(torch._dynamo.utils, "_disable_side_effect_safety_checks_for_current_subtracer", None)
    return function(*args) if allow is None else allow(function, *args)


@probe("every call uses the torch op")
def can_skip_frames() -> bool:
    _skip_frames(lambda: None)
    return True
