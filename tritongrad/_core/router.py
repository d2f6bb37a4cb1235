"""The router, which sends each call to our kernels or to the torch op, and remembers its answer."""

import functools
import sys
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled, is_inference_mode_enabled
from torch.autograd import forward_ad
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.overrides import TorchFunctionMode, has_torch_function_unary

from tritongrad._core import calls, checks, modes, outcomes, transforms
from tritongrad._core.arguments import IMMUTABLE, frozen
from tritongrad._core.calls import listening
from tritongrad._core.checks import PLAIN_TYPES, Decision, needs_grad
from tritongrad._core.function import Function, tensors_in
from tritongrad._core.modes import current
from tritongrad._core.specialization import Specialization
from tritongrad._torch import checkpoints, context, dynamo
from tritongrad._torch.context import escapes_guards
from tritongrad._torch.guards import Guard, guard_for

on_shards: Any = None
"""Takes a Function, that op for local tensors, and arguments with a DTensor among them. `distributed` supplies it.

It gives None for a call that it leaves to DTensor's own op.
"""

CAPACITY = 1024
"""The cache starts afresh at so many keys. Keeping every length that ever came would only slow the collector down."""


class _Entry(NamedTuple):
    guard: Guard
    decision: Decision
    spec: Specialization | None
    """None for a call that goes to torch."""


cache: dict[Hashable, tuple[_Entry, ...]] = {}


class Switch(TorchFunctionMode):
    """The base of `enabled`, by which the router knows it."""


def beside_switch() -> list[object] | None:
    """If a switch is on, the other function modes. Ops run under just those, or their torch calls would be rerouted."""
    stack = context.function_modes() if context.can_route() else ()
    others = [mode for mode in stack if not isinstance(mode, Switch)]
    return others if len(others) < len(stack) else None


@dynamo.never_a_frame
def route(function: type[Function], args: tuple[Any, ...], forced: bool = False) -> Any:
    """Run an op. `forced` skips the size rule. A repeated call takes one look-up and one guard."""
    if is_dynamo_compiling():
        traced = calls.in_graph and function.traced
        return traced(*args) if traced and _traceable(function, args) else function.reference(*args)
    if has_torch_function_unary(None) and (others := beside_switch()) is not None:
        return context.under_function_modes(others, route, function, args, forced)

    mode = current.mode
    key = [function, forced, mode, mode == "never" and modes.hooked, is_grad_enabled(), is_inference_mode_enabled()]
    tensors = []
    for arg in args:
        kind = type(arg)
        if kind in IMMUTABLE:
            key += kind, arg  # 1 is not 1.0 or True
        elif kind in PLAIN_TYPES and not arg.is_nested:
            key.append(arg.shape)
            tensors.append(arg)
        elif (value := frozen(arg)) is not None:
            key.append(value)
        else:
            return _route_anew(function, args, forced, None, [])
    for guard, decision, spec in cache.get(signature := tuple(key), ()):
        if guard(*tensors) and not escapes_guards():
            if listening.logs:
                return _run(function, args, decision, spec)
            return function.run(spec, *args[: function.operands]) if spec else function.reference(*args)
    return _route_anew(function, args, forced, signature, tensors)


def _route_anew(
    function: type[Function], args: tuple[Any, ...], forced: bool, key: Hashable, guarded: list[Tensor]
) -> Any:
    """Decide on a call and run it. The decision is remembered under any `key`, for tensors like the `guarded` ones."""
    tensors, sized, spec = tensors_in(function, args), current.mode == "auto" and not forced, None
    transformed = function.batching and transforms.serves(*tensors) and dynamo.can_skip_frames()
    if not transformed and (reason := obstacle_in(tensors)):
        local = functools.partial(route, function, forced=forced)
        if (result := by_shards(function, args, local, saves=True)) is not None:
            return result
        return _run(function, args, ("torch", reason), None)
    # A selective checkpoint pairs the torch ops of its two passes by their order, and may cache their results. So it
    # must see nothing of a call that the kernels could take, under whichever routing each pass runs.
    if checkpoints.in_selective_checkpoint() and function.choose(False, *args)[0] != "torch":
        return checkpoints.outside_selective_checkpoints(route, function, args, forced)
    if transformed:
        return _run(function, args, *_under_transforms(function, args))
    if reason := detour():
        decision = "torch", reason
        # This may be one pass of a checkpoint whose other pass is ours.
        if context.saved_tensor_hooks() and needs_grad(*tensors) and function.choose(sized, *args)[0] != "torch":
            spec = Specialization(function, function.settings_for(*args), True, kernels=False)
        if context.transform() or context.in_dispatch_mode():
            run = functools.partial(_run, function, args, decision, spec)
            return context.outside_transforms(run) if spec else run()
    elif (decision := function.choose(sized, *args))[0] != "torch":
        spec = Specialization(function, function.settings_for(*args), needs_grad(*tensors))
    if key is not None:
        if len(cache) >= CAPACITY:
            cache.clear()
        cache[key] = _Entry(guard_for(*guarded), decision, spec), *cache.get(key, ())[:15]
    return _run(function, args, decision, spec)


def _under_transforms(function: type[Function], args: tuple[Any, ...]) -> tuple[Decision, Specialization | None]:
    """No size rule applies, since the shapes are those of one sample. Nor can a guard recognise these operands."""
    decision, reason = function.choose(False, *args), detour(transformed=True)
    # Under saved-tensor hooks, this may be one pass of a checkpoint whose other pass is ours.
    if decision[0] == "torch" or (reason and not context.saved_tensor_hooks()):
        return ("torch", reason or decision[1]), None
    spec = transforms.Transformed(function, function.settings_for(*args), kernels=not reason)
    return ("torch", reason) if reason else (decision[0], "inside torch.func"), spec


def _run(function: type[Function], args: tuple[Any, ...], decision: Decision, spec: Specialization | None) -> Any:
    operands = args[: function.operands]
    if listening.logs:
        entry = calls.note(function.op_name, operands, *decision)
        if spec:
            return outcomes.followed(entry, function.run, spec, *operands)
    return function.run(spec, *operands) if spec else function.reference(*args)


def obstacle_in(tensors: tuple[Any, ...]) -> str | None:
    """Why no Function of ours can take these operands."""
    if not (context.can_route() and dynamo.can_skip_frames()):
        return "a private torch API changed"
    if torch.jit.is_tracing():
        return "inside torch.jit.trace"
    transform = context.transform()
    for x in tensors:
        if type(x) not in PLAIN_TYPES:
            return transform or f"the input is a {type(x).__name__}"
        if not checks.is_plain(x) or (transform and has_tangent(x)):
            return transform or "the input is not plain strided memory"
    return None


def detour(transformed: bool = False) -> str | None:
    """Why this thread may run no kernel just now. The transforms around a `transformed` call are no reason."""
    if current.mode == "never":
        return "routing is 'never'"
    transform = None if transformed else context.transform()
    return transform or ("a dispatch mode is active" if context.in_dispatch_mode() else None)


def has_tangent(x: Tensor) -> bool:
    # A selective checkpoint would count the look as an op.
    return checkpoints.outside_selective_checkpoints(forward_ad.unpack_dual, x).tangent is not None


def by_shards(function: type[Function], args: tuple[Any, ...], local: Callable[..., Any], saves: bool) -> Any:
    """The result of a call on DTensors. None if there is none among the operands, or DTensor's own op must give it.

    `local` runs the op on a tuple of arguments with plain tensors, and `saves` says whether it saves any for backward.
    """
    tensors = tensors_in(function, args)
    if not (any_dtensor(tensors) and context.can_route()) or is_compiling():
        return None
    run = functools.partial(on_shards, function, lambda *shards: local(shards), args)
    if current.mode != "never" and not context.transform():
        return run()
    # The other pass of a checkpoint may be ours, and DTensor's own op saves other tensors.
    if saves and context.saved_tensor_hooks() and all(any_dtensor((x,)) and not has_tangent(x) for x in tensors):
        return context.outside_transforms(run)
    return None


def any_dtensor(operands: tuple[Any, ...]) -> bool:
    # No DTensor exists before its module is imported, which takes a second. Another thread may be partway through.
    kind = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    return kind is not None and any(isinstance(x, kind) for x in operands)


def _traceable(function: type[Function], args: tuple[Any, ...]) -> bool:
    plain = all(type(x) in PLAIN_TYPES for x in tensors_in(function, args))
    if dynamo.exporting() or context.transform() or not plain:
        return False
    # A checkpoint around a compiled function must recompute with the same graph, whatever the routing then is.
    return (modes.DEFAULT if modes.hooked else modes.current.mode) != "never"
