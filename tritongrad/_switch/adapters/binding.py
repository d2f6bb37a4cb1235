"""Putting an adapter in front of a library's function. Outside the switch, that function runs as before."""

import functools
import inspect
import threading
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tritongrad._core import calls, modes, router
from tritongrad._switch.fast_paths import Forward
from tritongrad._torch import context, dynamo
from tritongrad._torch.probe import on_new_thread

REPLACED = "in place of the model's loop"
"""How `record()` starts the reason of a call that an adapter made."""


class Adapter(NamedTuple):
    op: str
    owner: str | None
    """The class whose method holds the loop, or None if a function of the module does."""
    name: str
    replacement: Callable[..., Any]
    """It has the parameters of the library's function."""
    example: Callable[[Callable[..., Tensor]], dict[str, Any]]
    """Tiny arguments, in order, from a function that makes a tensor of a shape. The call returns a tuple."""
    obstacle: Callable[[dict[str, Any]], str | None] = lambda given: None
    """Why a call with these arguments is left to the library."""


class _Aside(threading.local):
    def __init__(self) -> None:
        self.switches: tuple[Any, ...] = ()
        """Any switch that has left the stack of modes while a layer runs. It still counts as on for the adapters.

        Dynamo guards on the length of a tuple. It sets no guard on a mode, so None would pass for one.
        """


_aside = _Aside()


def _slot(module: ModuleType, adapter: Adapter) -> tuple[Any, str]:
    """The object and the attribute that hold the library's function."""
    owner = getattr(module, adapter.owner, None) if adapter.owner else module
    # The `kernels` package wraps the function in a Module, which pickles refer to, and which calls the function only
    # where the user has not chosen a kernel from the hub. So the Module stays, and the adapter goes inside it.
    if isinstance(wrapper := getattr(owner, adapter.name, None), torch.nn.Module):
        for cell in type(wrapper).forward.__closure__ or ():
            if inspect.isfunction(cell.cell_contents):
                return cell, "cell_contents"
    return owner, adapter.name


def is_bound(module: ModuleType, adapter: Adapter) -> bool:
    return hasattr(getattr(*_slot(module, adapter), None), "tritongrad_fault")


def bind(module: ModuleType, adapter: Adapter, layers: Sequence[str]) -> bool:
    """Whether there was anything left to rebind."""
    (owner, name), rebound = _slot(module, adapter), False
    if inspect.isfunction(stock := getattr(owner, name, None)) and not is_bound(module, adapter):
        setattr(owner, name, _adapted(adapter, stock))
        rebound = True
    for layer in layers:
        cls: Any = getattr(module, layer, None)
        if cls and inspect.isfunction(forward := vars(cls).get("forward")):
            cls.forward = Forward(forward, _layer_runner(module, adapter, layer == layers[-1]))
            rebound = True
    return rebound


@dynamo.never_a_frame
def _switch() -> Any:
    """This thread's innermost switch, or None."""
    for mode in reversed(context.function_modes() if is_dynamo_compiling() or context.can_route() else ()):
        if isinstance(mode, router.Switch):
            return mode
    return _aside.switches[0] if _aside.switches else None


def _choices(stock: Any) -> tuple[Callable[..., Any], bool, Sequence[str] | None]:
    """The loop, whether transformers' wrapper has found a fused kernel, and that kernel's devices if it names any."""
    if not (hasattr(stock, "__wrapped__") and stock.__globals__["__name__"].startswith("transformers.")):
        return stock, False, None
    variables = inspect.getclosurevars(stock).nonlocals
    packages = {str(getattr(x, "__module__", "")).partition(".")[0] for x in variables.values() if callable(x)}
    return stock.__wrapped__, bool(packages - {"transformers"}), variables.get("supported_devices")


def _adapted(adapter: Adapter, stock: Any) -> Callable[..., Any]:
    op, _, name, replacement, _, obstacle = adapter
    names, (loop, fused, devices) = tuple(inspect.signature(replacement).parameters), _choices(stock)
    checked = functools.cache(functools.partial(_check, adapter, loop))

    @dynamo.constant_while_tracing
    def fault() -> str:
        return checked()

    @dynamo.never_a_frame
    def attempt(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The result, or None if the caller is to run the library's function."""
        if (switch := _switch()) is None:
            return None
        given = {**dict(zip(names, args)), **kwargs}  # noqa: B905
        tensors = [x for x in given.values() if isinstance(x, Tensor)]
        reason: str | None
        if fused and (devices is None or tensors[0].device.type in devices):
            reason = "a fused kernel is installed"
        elif len(args) > len(names) or not all(key in names for key in kwargs):
            reason = f"{name} got an argument that the adapter does not know"
        else:
            reason = fault() or obstacle(given)
        reason = switch.obstacle_to_adapter(op, tensors, reason)
        if is_dynamo_compiling():
            return None if reason else replacement(*args, **kwargs)
        if reason:
            _note_declined(adapter, tensors, reason)
            # The switch comes back for the loop, whose views gain from it.
            back = [each for each in _aside.switches if each is switch]
            return context.under_function_modes([*context.function_modes(), *back], lambda: stock(*args, **kwargs))
        calls.listening.latest = None
        result = replacement(*args, **kwargs)
        if entry := calls.listening.latest:
            entry.correct(entry.call.path, f"{REPLACED}; {entry.call.reason}")
        return result

    @dynamo.not_a_frame
    def adapted(*args: Any, **kwargs: Any) -> Any:
        result = attempt(args, kwargs)
        return stock(*args, **kwargs) if result is None else result

    vars(functools.update_wrapper(adapted, stock))["tritongrad_fault"] = checked
    return adapted


def _note_declined(adapter: Adapter, operands: Sequence[object], reason: str) -> None:
    if calls.listening.logs:
        calls.note(adapter.op, operands, "torch", f"the model's own code runs: {reason}")


def _check(adapter: Adapter, loop: Callable[..., Any]) -> str:
    """What is wrong, if the library's function and its replacement disagree on a tiny input."""

    def agree() -> bool:
        generator = torch.Generator().manual_seed(0)
        given = adapter.example(
            lambda *shape: torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu")
        )
        with modes.routing("never"):
            ours = adapter.replacement(**given)
        return all(
            (x.shape, x.dtype) == (y.shape, y.dtype) and torch.allclose(x, y, rtol=1e-4, atol=1e-6)
            for theirs in (loop(*given.values()), loop(**given))
            for x, y in zip(ours, theirs, strict=True)
        )

    if isinstance(outcome := on_new_thread(agree), BaseException):
        return f"{adapter.name} raised {type(outcome).__name__} on a test input"
    return "" if outcome else f"{adapter.name} gave an unexpected result on a test input"


def _layer_runner(module: ModuleType, adapter: Adapter, innermost: bool) -> Callable[..., Any]:
    """Runs a layer's `forward` with the switch off the stack, since each torch call that it sees costs host time."""

    @dynamo.never_a_frame
    def is_recognised(operands: Sequence[object]) -> bool:
        if fault := getattr(getattr(*_slot(module, adapter), None), "tritongrad_fault", None):
            return not fault()
        if innermost:
            _note_declined(adapter, operands, f"this release has no function {adapter.name}")
        return False

    @dynamo.not_a_frame
    def run(function: Callable[..., Any], layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = functools.partial(function, layer, *args, **kwargs)
        if is_dynamo_compiling() or (others := router.beside_switch()) is None or not is_recognised(args[:1]):
            return call()
        earlier, _aside.switches = _aside.switches, (_switch(),)
        try:
            return context.under_function_modes(others, call)
        finally:
            _aside.switches = earlier

    return run
