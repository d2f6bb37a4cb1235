"""The one gate that sends each call to our Function or to the torch op."""

import functools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from tritongrad._runtime import calls, memo, modes, private, tuning
from tritongrad._runtime.arguments import IMMUTABLE, frozen
from tritongrad._runtime.checks import RESTRICTED, Verdict, needs_grad


@dataclass(frozen=True, eq=False)
class Op:
    """The ways to run one op. Every callable takes the op's arguments in order."""

    name: str
    stock: Callable[..., Any]
    """The torch op. It also raises for every bad argument, so the errors are torch's own."""
    ours: Callable[..., Any]
    choose: Callable[..., Verdict]
    """Picks a path for plain tensors. Its extra first argument says whether the size rule applies."""
    traced: Callable[..., Any] | None = None
    """What torch.compile traces, if not the torch op."""
    stand_in: Callable[..., Any] | None = None
    """For ops that save tensors: computes with torch ops, but saves what `ours` saves."""
    sharded: Callable[..., Any] | None = None
    """Runs the op on DTensors. Its extra first argument runs the op on local tensors."""
    operands: int = 1
    """How many of the leading arguments are tensors."""
    bind: Callable[..., Callable[..., Any]] | None = None
    """Plans `ours` as a function of the operands alone, which the gate keeps for later calls of the same kind."""
    least_bytes: tuple[int, int] | None = None
    """The size rule refuses every smaller input: off a GPU, and on one."""
    freeze: Callable[[tuple[Any, ...]], Any] = frozen
    """The arguments after the operands in hashable form, or None. Equal forms must make equal calls."""


def running(bind: Callable[..., Callable[..., Any]], operands: int = 1) -> Callable[..., Any]:
    """The `ours` that goes with `bind`."""
    return lambda *args, **options: bind(*args, **options)(*args[:operands])


def bound_op(
    name: str,
    stock: Callable[..., Any],
    bind: Callable[..., Callable[..., Any]],
    choose: Callable[..., Verdict],
    traced: Callable[..., Any],
    sharded: Callable[..., Any],
    operands: int = 1,
) -> Op:
    """An op that saves tensors. With `kernels=False`, `bind` gives its stand-in."""
    ours = running(bind, operands)
    return Op(name, stock, ours, choose, traced, functools.partial(ours, kernels=False), sharded, operands, bind)


class Switch(TorchFunctionMode):
    """The base of `enabled`, by which the gate knows it."""


def switch_among(stack: Sequence[object]) -> bool:
    return any(isinstance(mode, Switch) for mode in stack)


@private.never_a_frame
def route(op: Op, args: tuple[Any, ...], forced: bool = False) -> Any:
    """Run `op`. `forced` skips the size rule.

    Host time decides most cases (see `memo`), so this is a flat short cut for ordinary tensors in an ordinary thread.
    It must agree with `_route_in_full`, which takes everything else.
    """
    if is_dynamo_compiling() or calls.listening.logs or (mode := modes.current.mode) == "never":
        return _route_in_full(op, args, forced)
    x, count, sized = args[0], op.operands, mode == "auto" and not forced
    if sized and op.least_bytes and type(x) is Tensor:
        try:
            small = x.nbytes < op.least_bytes[x.is_cuda]
        except RuntimeError:  # sparse
            small = True
        if small:
            return op.stock(*args)
    operands, rest = args[:count], args[count:]
    kinds = private.kinds_of(operands)
    if kinds is None or (private.any_function_mode() and switch_among(private.function_modes())):
        return _route_in_full(op, args, forced)
    types = tuple(map(type, rest))  # they tell 1 from 1.0 and True
    if op.bind is None or (not IMMUTABLE.issuperset(types) and (rest := op.freeze(rest)) is None):
        return (op.stock if op.choose(sized, *args)[0] == "torch" else op.ours)(*args)

    # Everything that `choose` and `bind` may look at.
    recording = torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
    key = op, kinds, rest, types, recording, sized, sized or private.saved_tensor_hooks(), tuning.current
    run = memo.known.get(key)
    if run is None:
        verdict = op.choose(sized, *args)
        run = verdict[0] != "torch" and op.bind(*args)
        if verdict is not RESTRICTED:
            memo.remember(key, run)
    return run(*operands) if run else op.stock(*args)


def _route_in_full(op: Op, args: tuple[Any, ...], forced: bool) -> Any:
    mode = modes.current.mode
    operands = args[: op.operands]
    if is_compiling():
        if op.traced is not None and _traceable(mode, operands):
            return op.traced(*args)
        return op.stock(*args)

    run = op.stock
    if not private.works("routing"):
        path, reason = "torch", "a private torch API changed"
    elif (stack := private.function_modes()) and switch_among(stack):
        # Come back with the switch lifted, or it would reroute the torch calls made below.
        return private.under_function_modes([m for m in stack if not isinstance(m, Switch)], route, op, args, forced)
    elif obstacle := _obstacle(operands):
        if op.sharded is not None and mode != "never" and any_dtensor(operands):
            return op.sharded(lambda *local: route(op, local, forced), *args)
        path, reason = "torch", obstacle
        if op.stand_in is not None and _recomputable_by_us(op, args):
            run = functools.partial(private.outside_transforms, op.stand_in)
    else:
        path, reason = op.choose(mode == "auto" and not forced, *args)
        if path != "torch":
            run = op.ours
        if mode == "never" or private.in_dispatch_mode():
            # A checkpoint may recompute outside this mode, and must then find the same tensors saved.
            recomputed = path != "torch" and private.saved_tensor_hooks() and needs_grad(*operands)
            run = op.stand_in if recomputed and op.stand_in is not None else op.stock
            path, reason = "torch", "routing is 'never'" if mode == "never" else "a dispatch mode is active"
    calls.note(op.name, operands, path, reason)
    failures = calls.listening.failures
    result = run(*args)
    if calls.listening.failures > failures:
        calls.note_failure()
    return result


def _traceable(mode: str, operands: tuple[Any, ...]) -> bool:
    if private.exporting() or private.transform() or not all(type(x) in private.PLAIN_TYPES for x in operands):
        return False
    # A checkpoint around a compiled function must recompute with the same graph, whatever the routing then is.
    return (modes.DEFAULT if modes.hooked else mode) != "never"


def _obstacle(operands: tuple[Any, ...]) -> str | None:
    if transform := private.transform():
        return transform
    if private.jit_tracing():
        return "inside torch.jit.trace"
    for x in operands:
        if type(x) not in private.PLAIN_TYPES:
            return f"the input is a {type(x).__name__}"
        if not private.is_plain(x):
            return "the input is not plain strided memory"
    return None


def _recomputable_by_us(op: Op, args: tuple[Any, ...]) -> bool:
    """Whether this call under a transform may be one of a checkpoint's two passes, and the other one ours.

    That happens when only backward runs under the transform, as in a vmap over `autograd.grad`.
    """
    if not (private.transform() and private.saved_tensor_hooks()):
        return False
    operands = args[: op.operands]
    if not all(type(x) in private.PLAIN_TYPES and private.is_plain(x) and not private.has_tangent(x) for x in operands):
        return False
    return needs_grad(*operands) and op.choose(True, *args)[0] != "torch"


def any_dtensor(operands: tuple[Any, ...]) -> bool:
    # No DTensor exists before its module is imported, and importing it takes a second.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and any(isinstance(x, module.DTensor) for x in operands)


def note_out(op: Op, x: Tensor) -> None:
    if not is_compiling() and calls.listening.logs:
        calls.note(op.name, (x,), "torch", "out= is given")


class _Routed(torch.autograd.function.FunctionMeta):
    """Dynamo traces `forward` of a class whose metaclass is exactly FunctionMeta. This one sends it through `apply`."""


class RoutedFunction(torch.autograd.Function, metaclass=_Routed):
    """A Function whose `apply` goes through the gate, so that it accepts whatever the torch op accepts."""

    def __init_subclass__(cls) -> None:
        if not cls.__module__.startswith("tritongrad.") and {"forward", "backward"} & vars(cls).keys():
            raise TypeError(f"{cls.__name__}.apply would ignore this forward or backward: write a Function of your own")
        # A compiled training step calls backward with Dynamo watching, which would trade the kernels for formulas.
        if "backward" in vars(cls):
            private.never_a_frame(cls.backward)
