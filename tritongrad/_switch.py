"""enabled(): reroute torch's own functions, methods and brackets, for code that an import cannot reach."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tritongrad._ops import OPS, Op
from tritongrad._routing import calls, modes, private, router
from tritongrad._routing.function import Function
from tritongrad._views import loops
from tritongrad._views.diagonals import Diagonal
from tritongrad._views.slicing import index
from tritongrad._views.splitting import split
from tritongrad._views.writes import Assign, assign

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _split_method(self: Tensor, split_size: Any, dim: int = 0) -> tuple[Tensor, ...]:
    return split(self, split_size, dim)


_OURS: dict[Any, Op] = {
    getattr(owner, op.function.op_name): op
    for op in OPS
    for owner in (torch, Tensor)
    if hasattr(torch, op.function.op_name) and hasattr(owner, op.function.op_name)
}
_OURS[Tensor.split] = _OURS[torch.split]._replace(public=_split_method)
_BRACKETS = _OURS[Tensor.__getitem__] = next(op for op in OPS if op.public is index)
_OURS[Tensor.__setitem__] = Op(assign, Assign, (), ())
_ON_SHARDS = {Diagonal, *(op.function for op in OPS if op.function.saves)}
"""What is rerouted for a DTensor too. Its own diagonal gathers the whole tensor, while its other views lose nothing."""


class enabled(router.Switch):
    """Inside this context, or a function decorated with it, torch's own spellings of our ops go through the router.

    That is the torch function, the Tensor method and basic brackets, read or assigned to. It nests, and holds for
    this thread only.
    """

    # Compiled on its own, after a graph break, this frame would answer one `func` with the graph of another.
    @private.never_a_frame
    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        # Every torch call comes by here, x.shape included, so a miss must stay one look-up.
        ours = _OURS.get(func)
        if ours is _BRACKETS and not is_dynamo_compiling() and (view := loops.read_again(*args)) is not None:
            return view
        if ours is None or not _reroutes(ours.function, types, args):
            return func(*args, **kwargs) if kwargs else func(*args)
        if not kwargs:
            return ours.public(*args)
        # Only torch knows the overload of diagonal for named dims.
        return func(*args, **kwargs) if "outdim" in kwargs else ours.public(*args, **kwargs)

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        if not torch.compiler.is_compiling() and router.beside_switch() is None:
            loops.close_windows()

    def __call__(self, function: _Function) -> _Function:
        @functools.wraps(function)
        def switched(*args: Any, **kwargs: Any) -> Any:
            with enabled():
                return function(*args, **kwargs)

        return cast(_Function, switched)


def _reroutes(function: type[Function], types: Any, args: tuple[Any, ...]) -> bool:
    if torch.compiler.is_compiling():
        return function.saves and not modes.hooked
    if types and types != (Tensor,):
        reason = "a subclass overrides torch functions"  # and it must see the very function that was called
    elif not private.can_route():
        reason = "a private torch API changed"
    elif function.saves and private.saved_tensor_hooks():
        # A checkpoint recomputes with the switch off, and torch's op would then save other tensors than ours did.
        reason = "saved-tensor hooks are set, as in a checkpoint"
    elif args and type(args[0]) is not Tensor and function not in _ON_SHARDS and router.any_dtensor(args[:1]):
        reason = "DTensor's own view can be written in place"
    else:
        return True
    # An enclosing switch sees this call next, and then notes it.
    if calls.listening.logs and router.beside_switch() is None:
        calls.note(function.op_name, args[:2], "torch", reason)
    return False
