"""patch() and unpatch(): the switch as a property of a Module.

Pickles of patched Modules name `Patched` at this path, and its fields.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from torch.nn import Module

from tritongrad._switch import enabled

_Module = TypeVar("_Module", bound=Module)


class Patched:
    def __init__(self, module: Module, name: str) -> None:
        self.module, self.name, self.earlier = module, name, vars(module).get(name)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.earlier or getattr(type(self.module), self.name).__get__(self.module)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with enabled():
            return self.__wrapped__(*args, **kwargs)


def patch(module: _Module) -> _Module:
    """Run `module`'s forward inside `enabled()` from now on. This works in place, and returns the Module."""
    if not isinstance(vars(module).get("forward"), Patched):
        vars(module)["forward"] = Patched(module, "forward")
    return module


def unpatch(module: _Module) -> _Module:
    """Undo `patch` on `module` and all of its parts. This works in place, and returns the Module."""
    for part in module.modules():
        if isinstance(patched := vars(part).get("forward"), Patched):
            del part.forward
            if patched.earlier:
                vars(part)["forward"] = patched.earlier
    return module
