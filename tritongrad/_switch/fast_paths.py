"""Keeping the inference fast path of torch's attention Modules under the switch.

Any torch function mode turns that path off. An encoder would then give other values at padded positions, and refuse
nested tensors. So the switch steps aside while one of these Modules runs inference.
"""

import functools
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from tritongrad._core import router
from tritongrad._torch import context, dynamo


class Forward:
    """Stands for `forward` on a class. Inside the switch `runner` calls it, and outside it is the very method."""

    def __init__(self, function: Any, runner: Callable[..., Any]) -> None:
        run = functools.partial(runner, function)

        @dynamo.not_a_frame
        def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            return run(module, args, kwargs)

        # TorchScript compiles the source of `__wrapped__`, but resolves its names in the wrapper's globals.
        wrapper = FunctionType(forward.__code__, function.__globals__, closure=forward.__closure__)
        self.function, self.wrapper = function, functools.update_wrapper(wrapper, function)

    @dynamo.never_a_frame
    def __get__(self, module: nn.Module | None, cls: type | None = None) -> Any:
        if is_dynamo_compiling():  # its test for the fast path ignores modes
            return self.function if module is None else functools.partial(self.function, module)
        function = self.function if router.beside_switch() is None else self.wrapper
        return function if module is None else MethodType(function, module)


@dynamo.not_a_frame
def _run(function: Callable[..., Any], module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    call = functools.partial(function, module, *args, **kwargs)
    if is_dynamo_compiling() or _trains(module) or (others := router.beside_switch()) is None:
        return call()
    return context.under_function_modes(others, call)


@dynamo.never_a_frame
def _trains(module: nn.Module) -> bool:
    return module.training or (torch.is_grad_enabled() and any(x.requires_grad for x in module.parameters()))


@functools.cache
def install() -> None:
    """Called when a switch goes on, so that importing patches nothing."""
    for cls in (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention):
        cls.forward = Forward(cls.forward, _run)  # type: ignore
