"""patch() and unpatch(): the switch as a property of a Module.

A patch is a flag and a few entries in the Module's `__dict__`, which shadow methods of its class. A pair of hooks would
not do: `forward` may be called directly, and no hook runs after a KeyboardInterrupt.

Each entry belongs to one Module. So the methods that copy a Module are shadowed too: they leave the entries out, and
patch the finished copy. Pickles name `_rebuild`, `Switched` and `Replicating`, and the keys of `Patch.__getstate__`.
"""

import functools
import inspect
import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any, TypeGuard, TypeVar

from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from tritongrad._switch import recomputation
from tritongrad._switch.mode import enabled, is_on
from tritongrad._torch import dynamo, modules

_Module = TypeVar("_Module", bound=Module)

_FLAG = "_tritongrad_patched"
"""The entries obey this, since one that another library has wrapped cannot be taken out."""
_METHODS = "forward", "training_step"
"""Lightning calls the second, which need not call the first."""
_SAVED_FORWARDS = "_old_forward", "_original_forward"
"""Where accelerate keeps the `forward` that it will put back when its hook or its mixed precision is removed."""
_COPIERS = modules.REPLICATE, "__deepcopy__"
_KEYS = *_METHODS, *_SAVED_FORWARDS, *_COPIERS, "__reduce_ex__"
_WRAPPERS = {
    "DataParallel": "module",
    "DistributedDataParallel": "module",
    "FullyShardedDataParallel": "module",
    "DeepSpeedEngine": "module",
    "PeftModel": "base_model",
    "PeftMixedModel": "base_model",
    "BaseTuner": "model",
}
"""The classes that `unwrap_model` and peft's `merge_and_unload` take off, with the child that is left."""


class Patch:
    """Stands for one method of one Module: that of its class, or the `earlier` one that the instance had.

    It lives in the Module's `__dict__`, so a strong reference to the Module would be a cycle. But like a bound method,
    it must work when it is all that is left. So it holds the `__dict__`, and leaves that when the Module dies.
    """

    # With a `__dict__`, functools.wraps would copy these onto every wrapper.
    __slots__ = ("attributes", "cls", "earlier", "name", "owner")

    def __init__(self, module: Module, name: str, earlier: Callable[..., Any] | None) -> None:
        self.name, self.earlier, self.cls, self.attributes = name, earlier, type(module), vars(module)
        self.owner: Callable[[], Module | None] = weakref.ref(module, functools.partial(_release, self.attributes))

    @property
    @dynamo.never_a_frame
    def module(self) -> Module:
        module = self.owner()
        if module is None:
            module = object.__new__(self.cls)
            object.__setattr__(module, "__dict__", self.attributes)
            self.owner = lambda: module
        return module

    @property
    @dynamo.never_a_frame
    def __wrapped__(self) -> Callable[..., Any]:
        """The method. `inspect.signature` follows this, and Hugging Face's Trainer drops the inputs that it lacks."""
        if self.earlier is not None:
            return self.earlier
        module = self.module
        function = getattr(type(module), self.name)
        return functools.partial(function, module) if is_dynamo_compiling() else MethodType(function, module)

    def __getattr__(self, name: str) -> Any:
        if name in ("__name__", "__qualname__", "__code__"):
            return getattr(self.__wrapped__, name)
        raise AttributeError(f"a patched method has no attribute {name!r}. For torch.jit.script, unpatch the Module.")

    def __getstate__(self) -> dict[str, Any]:
        return {"module": self.module, "name": self.name, "earlier": self.earlier}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Patch.__init__(self, state["module"], state["name"], state["earlier"])
        if state.get("on") and self.name == modules.REPLICATE:  # release 0.2.0 saved one with each patched Module
            _patch_after_setstate(self.module)


class Switched(Patch):
    """The method, inside the switch."""

    __slots__ = ()

    # torch.compile starts at the method's own frame. This one serves every class, and would hit the recompile limit.
    @dynamo.not_a_frame
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self.module  # held until the call ends, as a bound method would hold it
        if _FLAG not in module.__dict__ or (dynamo.exporting() if is_dynamo_compiling() else is_on()):
            return self._run(args, kwargs)
        with enabled():
            return self._run(args, kwargs)

    @dynamo.not_a_frame
    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        method = self.__wrapped__
        if not is_dynamo_compiling() and str(getattr(method, "__module__", "")).startswith("torch."):
            return _in_a_frame(method, *args, **kwargs)
        return method(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        # accelerate wraps `__func__` and binds the result anew, so that a deep copy runs its own parameters.
        if name == "__func__" and getattr(method := self.__wrapped__, "__self__", None) is self.module:
            return _switched(method.__func__)  # type: ignore[attr-defined]
        return super().__getattr__(name)

    def __eq__(self, other: object) -> bool:
        """accelerate restores a saved `forward` only if it finds its equal along the `__wrapped__` of the new one."""
        if other is self or isinstance(other, Patch):
            return other is self
        method = self.__wrapped__
        function = getattr(method, "__func__", method)
        return other in (method, function) or getattr(other, "__code__", None) is _SWITCHED_CODE

    __hash__ = Patch.__hash__


def _in_a_frame(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """torch.compile starts at none of torch's own frames, so it would take a Sequential layer by layer."""
    return method(*args, **kwargs)


def _switched(function: Callable[..., Any]) -> Callable[..., Any]:
    """`Switched` as a plain function. It has no `__wrapped__`, so whoever strips its wrappers stops here."""

    def forward(module: Module, /, *args: Any, **kwargs: Any) -> Any:
        if _FLAG not in module.__dict__:
            return function(module, *args, **kwargs)
        with enabled():
            return function(module, *args, **kwargs)

    vars(forward)["__signature__"] = inspect.signature(function)
    return forward


_SWITCHED_CODE = _switched(_in_a_frame).__code__


def _switch_under_wrappers(module: Module) -> None:
    """Before 1.16, accelerate's `unwrap_model` binds whatever is at the end of the `__wrapped__` of `forward`."""
    function, bound = type(module).forward, vars(module).get("_old_forward", module.forward)
    if isinstance(bound, MethodType):
        last: Any = inspect.unwrap(bound.__func__, stop=lambda each: getattr(each, "__wrapped__", None) is function)
        if getattr(last, "__wrapped__", None) is function:
            last.__wrapped__ = _switched(function)


class Replicating(Patch):
    """A method that returns a copy of the Module."""

    __slots__ = ()

    def __call__(self, *args: Any) -> Module:
        return _patch_copy(self.module, self.__wrapped__(*args))


class _Reducing(Patch):
    """`__reduce_ex__`, which copy.copy, copy.deepcopy and pickle all look up on the instance."""

    __slots__ = ()

    def __call__(self, protocol: int) -> tuple[Any, ...]:
        def plain(value: Any) -> Any:
            return _remove_entries(dict(value), self.module) if type(value) is dict else value

        make, args, *rest = self.__wrapped__(protocol)
        has_state = bool(rest) and rest[0] is not None
        return _rebuild, (make, tuple(map(plain, args)), has_state), *map(plain, rest)


def _rebuild(make: Callable[..., Module], args: tuple[Any, ...], has_state: bool) -> Module:
    module = make(*args)
    (_patch_after_setstate if has_state else _add_entries)(module)
    return module


def _patch_after_setstate(module: Module) -> None:
    def set_state(state: Any) -> None:
        del vars(module)["__setstate__"]
        module.__setstate__(state)
        vars(module).pop("_tritongrad_patches", None)  # the flag of release 0.2.0
        _renew_entries(module)

    vars(module)["__setstate__"] = set_state


def _patch_copy(original: Module, copy: Module) -> Module:
    if _FLAG in vars(original):
        _renew_entries(copy)
    return copy


def _renew_entries(copy: Module) -> None:
    """A shallow copy may have come with the entries of its original, which would run the original."""
    inherited = vars(copy).get("__reduce_ex__")
    _remove_entries(vars(copy), inherited.module if isinstance(inherited, Patch) else copy)
    _add_entries(copy)


def _follow_own_copy(cls: Any) -> None:
    """copy.copy looks for `__copy__` on the class alone, so a class that has one is the only place to shadow it."""
    if (copier := getattr(cls, "__copy__", None)) and getattr(copier, "__module__", None) != __name__:
        cls.__copy__ = lambda module: _patch_copy(module, copier(module))


def _add_entries(module: Module) -> None:
    attributes, cls = vars(module), type(module)

    def shadow(key: str, entry: type[Patch], name: str) -> None:
        method = getattr(module, key)
        if not _belongs(method, module):
            from_class = key not in attributes or getattr(method, "__func__", None) is getattr(cls, name, None)
            ordinary = from_class and getattr(method, "__self__", None) is module
            attributes[key] = entry(module, name, None if ordinary else method)

    if "_original_forward" in attributes:
        _switch_under_wrappers(module)
    for key in _methods_of(module):
        shadow(key, Switched, key)
    for key in filter(attributes.__contains__, _SAVED_FORWARDS):
        shadow(key, Switched, "forward")
    for key in filter(functools.partial(hasattr, cls), _COPIERS):
        shadow(key, Replicating, key)
    shadow("__reduce_ex__", _Reducing, "__reduce_ex__")
    _follow_own_copy(cls)
    attributes[_FLAG] = True


def _remove_entries(attributes: dict[str, Any], module: Module) -> dict[str, Any]:
    """Put back what the Module's entries shadow."""
    attributes.pop(_FLAG, None)
    for key in _KEYS:
        if _belongs(entry := attributes.get(key), module):
            if entry.earlier is None and key == entry.name:
                del attributes[key]
            else:
                attributes[key] = entry.__wrapped__
    return attributes


def _release(attributes: dict[str, Any], _: object) -> None:
    """Break the cycle between a dead Module's `__dict__` and its entries."""
    for key in _KEYS:
        if _belongs(attributes.get(key), None):
            del attributes[key]


def _belongs(value: Any, module: Module | None) -> TypeGuard[Patch]:
    """A Module may also hold another's method. An entry that is still being unpickled has no owner yet."""
    return isinstance(value, Patch) and hasattr(value, "owner") and value.owner() is module


def _methods_of(module: Module) -> list[str]:
    return [
        name
        for name in _METHODS
        if name in vars(module) or getattr(type(module), name, None) is not getattr(Module, name, None)
    ]


def _checked(name: str, module: Any) -> Module:
    if not isinstance(module, Module):
        given = f"the class {module.__name__}" if isinstance(module, type) else f"a {type(module).__name__}"
        raise TypeError(f"{name}() takes an instance of torch.nn.Module, not {given}. For a function, see enabled().")
    return modules.uncompiled(module)


def patch(module: _Module) -> _Module:
    """Make a Module use tritongrad's ops from now on, with no change to its code or its weights.

    Its `forward` then runs inside `enabled()`. So torch's scans, distances and views go to ours, and so do the loops
    over tokens in transformers' Mamba, FalconMamba, Jamba, Zamba and RecurrentGemma. Other Modules are not affected.
    transformers may still warn that its own fast path is missing. The loop is replaced all the same.

    Every torch call in there costs about a microsecond more, so a model with nothing to gain gets slower. `compare`
    says which parts to patch, and `record` shows what ran.

    The patch lasts through copies, `torch.save`, checkpoints, `torch.compile`, DDP, FSDP2, accelerate and peft.

    Args:
        module: Any Module. One with no `forward`, such as a `ModuleList`, has each of its parts patched. A wrapper,
            such as DDP or a peft model, has the model inside it patched too.

    Returns:
        The same Module, which is changed in place.

    Raises:
        TypeError: If `module` is not a Module.

    Example:
        >>> class Peaks(torch.nn.Module):
        ...     def forward(self, x):
        ...         return x.cummax(1).values
        >>> model = tritongrad.patch(Peaks())
        >>> with tritongrad.record() as calls:
        ...     peaks = model(torch.randn(4, 8))
        >>> [call.op for call in calls]
        ['cummax']
    """
    target = _checked("patch", module)
    runs, inside = _methods_of(target), {_WRAPPERS.get(cls.__name__) for cls in type(target).__mro__}
    if runs:
        _add_entries(target)
    for name, part in target.named_children():
        if not runs or name in inside:
            patch(part)
    return module


def unpatch(module: _Module) -> _Module:
    """Undo `patch`, on a Module and on all of its parts.

    Args:
        module: Any Module, patched or not.

    Returns:
        The same Module, which is changed in place.

    Raises:
        TypeError: If `module` is not a Module.

    Example:
        >>> model = tritongrad.patch(torch.nn.PairwiseDistance())
        >>> with tritongrad.record() as calls:
        ...     distances = tritongrad.unpatch(model)(torch.ones(2, 3), torch.zeros(2, 3))
        >>> len(calls)
        0
    """
    for part in _checked("unpatch", module).modules():
        _remove_entries(vars(part), part)
    recomputation.carry_into_waiting(enabled)
    return module
