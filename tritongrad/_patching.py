"""patch() and unpatch(): the switch as a property of a Module.

A patch is a few entries in the Module's `__dict__`, which shadow methods of its class. A pair of hooks would not do:
`forward` may be called directly, and no hook runs after a KeyboardInterrupt.

Pickles of patched Modules name the classes here by this path, and their fields.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any, TypeVar

from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from tritongrad import _checkpoints
from tritongrad._routing import private
from tritongrad._switch import enabled, is_on

_Module = TypeVar("_Module", bound=Module)

_METHODS = "forward", "training_step"
"""Lightning calls the second, which need not call the first."""
_PATCHES = "_tritongrad_patches"
"""Lists a Module's patches, since another library may wrap them in turn."""


class Patch:
    """Stands for one method of one Module. Unlike a closure, it follows the Module into a deep copy or a pickle."""

    def __init__(self, module: Module, name: str) -> None:
        self.module, self.name, self.on, method = module, name, True, getattr(module, name)
        ordinary = name not in vars(module) and getattr(method, "__self__", None) is module
        self.earlier = None if ordinary else method

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The method. `inspect.signature` follows this, and Hugging Face's Trainer drops the inputs that it lacks."""
        if self.earlier is not None:
            return self.earlier
        bind = functools.partial if is_dynamo_compiling() else MethodType
        return bind(getattr(type(self.module), self.name), self.module)

    def __getattr__(self, name: str) -> Any:
        if name in ("__name__", "__qualname__", "__code__"):
            return getattr(self.__wrapped__, name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")


class Switched(Patch):
    """The method, inside the switch."""

    def __getattr__(self, name: str) -> Any:
        if name == "__func__" and self.earlier is None:
            return _unbound(getattr(type(self.module), self.name))
        return super().__getattr__(name)

    # torch.compile starts at the method's own frame. This one serves every class, and would hit the recompile limit.
    @private.not_a_frame
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        method = self.__wrapped__
        if not is_dynamo_compiling() and str(getattr(method, "__module__", "")).startswith("torch."):
            method, args = _in_a_frame, (method, *args)
        if not self.on or (private.exporting() if is_dynamo_compiling() else is_on()):
            return method(*args, **kwargs)
        with enabled():
            return method(*args, **kwargs)


def _in_a_frame(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """torch.compile starts at none of torch's own frames, so it would take a Sequential layer by layer."""
    return method(*args, **kwargs)


def _unbound(function: Callable[..., Any]) -> Callable[..., Any]:
    """A patched method's `__func__`. accelerate wraps that and binds it anew, so that deep copies still work."""

    def switched(module: Module, /, *args: Any, **kwargs: Any) -> Any:
        with enabled() if hasattr(module, _PATCHES) else contextlib.nullcontext():
            return function(module, *args, **kwargs)

    vars(switched)["__signature__"] = inspect.signature(function)
    return switched


class Replicating(Patch):
    """The method by which DataParallel copies a Module's `__dict__`. A replica must not run the original's forward."""

    def __call__(self) -> Module:
        replica = self.__wrapped__()
        for each in vars(replica).pop(_PATCHES, ()):
            _remove(each, replica)
        return patch(replica) if self.on else replica


def _remove(patch: Patch, module: Module) -> None:
    if vars(module).get(patch.name) is patch:
        del vars(module)[patch.name]
        if patch.earlier is not None:
            vars(module)[patch.name] = patch.earlier


def _checked(name: str, module: Any) -> Module:
    if not isinstance(module, Module):
        given = f"the class {module.__name__}" if isinstance(module, type) else f"a {type(module).__name__}"
        raise TypeError(f"{name}() takes an instance of torch.nn.Module, not {given}. For a function, see enabled().")
    return private.uncompiled(module)


def patch(module: _Module) -> _Module:
    """From now on, run the Module's `forward` inside `enabled()`. This works in place, and returns the Module.

    A container with no `forward`, such as a `ModuleList`, has each of its parts patched.
    """
    target = _checked("patch", module)
    names = [name for name in _METHODS if name in vars(target) or _defines(target, name)]
    if not names:
        for part in target.children():
            patch(part)
    elif _PATCHES not in vars(target):
        patches = [*(Switched(target, name) for name in names), Replicating(target, private.REPLICATE)]
        vars(target).update({each.name: each for each in patches}, **{_PATCHES: patches})
    return module


def _defines(module: Module, name: str) -> bool:
    return getattr(type(module), name, None) is not getattr(Module, name, None)


def unpatch(module: _Module) -> _Module:
    """Undo `patch`, on the Module and on all of its parts. This works in place, and returns the Module."""
    for part in _checked("unpatch", module).modules():
        for each in vars(part).pop(_PATCHES, ()):
            each.on = False  # for one that has been wrapped, and so must stay
            _remove(each, part)
    _checkpoints.carry_into_waiting(enabled)
    return module
