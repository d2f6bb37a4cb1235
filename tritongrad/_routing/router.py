"""The router, which sends each call to a plan of ours or to the torch op."""

import functools
import sys
from collections.abc import Hashable
from typing import Any

import torch
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from tritongrad._routing import calls, modes, outcomes, private
from tritongrad._routing.arguments import IMMUTABLE
from tritongrad._routing.checks import ALONE, TOO_SMALL, Verdict, needs_grad
from tritongrad._routing.function import Function
from tritongrad._routing.plan import Plan, TorchPlan, cache
from tritongrad._routing.private import PLAIN_TYPES
from tritongrad._routing.shortcuts import describe

on_shards: Any = None
"""Takes a Function, that op for local tensors, and arguments with a DTensor among them. `distributed` supplies it.

It gives None for a call that it leaves to DTensor's own op.
"""


class Switch(TorchFunctionMode):
    """The base of `enabled`, by which the router knows it."""


def beside_switch() -> list[object] | None:
    """If a switch is on, the other function modes. Ops run under just those, or their torch calls would be rerouted."""
    stack = private.function_modes() if private.can_route() else ()
    others = [mode for mode in stack if not isinstance(mode, Switch)]
    return others if len(others) < len(stack) else None


@private.never_a_frame
def route(function: type[Function], args: tuple[Any, ...], forced: bool = False) -> Any:
    """Run an op. `forced` skips the size rule. A repeated call stays in this frame, for the reason in `shortcuts`."""
    if is_dynamo_compiling():
        traced = calls.in_graph and function.traced
        return traced(*args) if traced and _traceable(function, args) else function.reference(*args)
    if private.any_function_mode() and (others := beside_switch()) is not None:
        return private.under_function_modes(others, route, function, args, forced)

    x, mode, least = args[0], modes.current.mode, function.least_bytes
    sized = mode == "auto" and not forced
    try:
        small = x.nbytes < least[x.is_cuda] and sized if least and type(x) in PLAIN_TYPES else None
    except RuntimeError:  # a sparse tensor has no such size
        small = None
    in_loop = small is not None and mode != "never" and not forced and function.in_loop
    if in_loop and (result := in_loop(not small, *args)) is not None:
        return result
    if small:
        verdict, ours = TOO_SMALL, None
    elif sized and small is False and function.alone and (result := function.alone(*args)) is not None:
        if calls.listening.logs:
            outcomes.leave_on(result, calls.note(function.op_name, args[:1], *ALONE))
        return result
    else:
        operands, rest = args[: function.operands], args[function.operands :]
        kinds, key = describe(operands, function.outline is None), None
        types = tuple(map(type, rest))  # they tell 1 from 1.0 and True
        fixed = rest if IMMUTABLE.issuperset(types) else function.freeze(rest)
        if kinds and None not in kinds[: function.required] and fixed is not None:
            sizes, past = function.outline and function.outline(*args), function.history and function.history(x)
            hooked = sized or private.saved_tensor_hooks()  # they matter only to a call without the size rule
            recording = torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
            key = function, kinds, sizes, fixed, types, past, recording, mode, sized, hooked
        elif any_dtensor(operands) and (result := _by_shards(function, args, mode, forced)) is not None:
            return result
        elif function.saves and _is_ours_in_selective_checkpoint(function, args):
            return private.outside_selective_checkpoints(route, function, args, forced)
        verdict, ours = cache.get(key) or _decide(function, args, mode, sized, key)

    if calls.listening.logs:
        entry = calls.note(function.op_name, args[: function.operands], *verdict)
        ours = ours and outcomes.followed(ours, entry)
    return ours(*operands) if ours else function.reference(*args)


def _by_shards(function: type[Function], args: tuple[Any, ...], mode: str, forced: bool) -> Any:
    """The result on DTensors, or None if DTensor's own op must give it."""
    if not private.can_route() or is_compiling():
        return None
    run = functools.partial(on_shards, function, lambda *local: route(function, local, forced), args)
    if mode != "never" and not private.transform():
        return run()
    # The other pass of a checkpoint may be ours, and DTensor's own op saves other tensors.
    untransformed = (any_dtensor((x,)) and not private.has_tangent(x) for x in function.given(args))
    if function.saves and private.saved_tensor_hooks() and all(untransformed):
        return private.outside_transforms(run)
    return None


def _decide(function: type[Function], args: Any, mode: str, sized: bool, key: Hashable) -> tuple[Verdict, Any]:
    """The verdict, and the planned op as a function of the operands, or None for torch's. A `key` remembers them."""
    operands, settings, ours = function.given(args), None, None
    if obstacle := obstacle_in(operands):
        verdict = "torch", obstacle
    elif detour := _detour(mode):
        verdict = "torch", detour
        if _recomputable_by_us(function, args, sized):
            twin = TorchPlan(function, settings := function.settle(*args), True)
            ours = functools.partial(private.outside_transforms, function.run, twin)
    elif (verdict := function.choose(sized, *args))[0] != "torch":
        plan = Plan(function, settings := function.settle(*args), needs_grad(*operands))
        ours = functools.partial(function.run, plan)
    return (verdict, ours) if key is None else cache.remember(key, (verdict, ours), settings)


def obstacle_in(operands: tuple[Any, ...]) -> str | None:
    """Why no plan can take these operands."""
    if not private.can_route():
        return "a private torch API changed"
    if private.jit_tracing():
        return "inside torch.jit.trace"
    transform = private.transform()
    for x in operands:
        if type(x) not in PLAIN_TYPES:
            return transform or f"the input is a {type(x).__name__}"
        if not private.is_plain(x) or (transform and private.has_tangent(x)):
            return transform or "the input is not plain strided memory"
    return None


def _detour(mode: str) -> str | None:
    """Why this thread may run no kernel just now."""
    if mode == "never":
        return "routing is 'never'"
    return private.transform() or ("a dispatch mode is active" if private.in_dispatch_mode() else None)


def _recomputable_by_us(function: type[Function], args: tuple[Any, ...], sized: bool) -> bool:
    """Whether a call on a detour may be one of a checkpoint's two passes, and the other one ours.

    Only one of them need be under the routing, the dispatch mode or the transform, as in a vmap over `autograd.grad`.
    """
    if not (function.saves and private.saved_tensor_hooks() and needs_grad(*function.given(args))):
        return False
    return function.choose(sized, *args)[0] != "torch"


def _is_ours_in_selective_checkpoint(function: type[Function], args: tuple[Any, ...]) -> bool:
    """Such a checkpoint pairs the torch ops of its two passes by their order, and may cache their results.

    So it must see nothing of a call that the kernels could take, under whichever routing each pass runs.
    """
    if not (private.can_route() and private.in_selective_checkpoint()) or obstacle_in(function.given(args)):
        return False
    return function.choose(False, *args)[0] != "torch"


def _traceable(function: type[Function], args: tuple[Any, ...]) -> bool:
    plain = all(type(x) in PLAIN_TYPES for x in function.given(args))
    if private.exporting() or private.transform() or not plain:
        return False
    # A checkpoint around a compiled function must recompute with the same graph, whatever the routing then is.
    return (modes.DEFAULT if modes.hooked else modes.current.mode) != "never"


def any_dtensor(operands: tuple[Any, ...]) -> bool:
    # No DTensor exists before its module is imported, and importing it takes a second.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and any(isinstance(x, module.DTensor) for x in operands)
