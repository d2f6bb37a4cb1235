"""enabled(): reroute torch's own functions, methods and brackets, for code that an import cannot reach."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from tritongrad._distances.norms import dist
from tritongrad._distances.pairwise import cdist, pdist
from tritongrad._runtime import calls, gate, modes, private
from tritongrad._scans.cumulative import cumprod, cumsum, logcumsumexp
from tritongrad._scans.extrema import cummax, cummin
from tritongrad._views.diagonals import diagonal
from tritongrad._views.slicing import index, narrow, select
from tritongrad._views.splitting import chunk, split, split_with_sizes, tensor_split, unbind

_Function = TypeVar("_Function", bound=Callable[..., Any])
_VIEWS = (diagonal, narrow, select, split, split_with_sizes, chunk, unbind, tensor_split)
_SAVING = (cummax, cummin, cumsum, cumprod, logcumsumexp, dist, cdist, pdist)
_ON_SHARDS = (diagonal, *_SAVING)


def _split_method(self: Tensor, split_size: Any, dim: int = 0) -> tuple[Tensor, ...]:
    return split(self, split_size, dim)


_OURS: dict[Any, Callable[..., Any]] = {
    getattr(owner, op.__name__): op
    for op in _VIEWS + _SAVING
    for owner in (torch, Tensor)
    if hasattr(owner, op.__name__)
}
_OURS[Tensor.split] = _split_method
_OURS[Tensor.__getitem__] = index


class enabled(gate.Switch):
    """Inside this context, or a function decorated with it, torch's own spellings of our ops go through the gate.

    That is the torch function, the Tensor method and basic bracket indexing. It nests, and holds for this thread only.
    """

    # Compiled on its own, after a graph break, this frame would answer one `func` with the graph of another.
    @private.never_a_frame
    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        # Every torch call comes by here, x.shape included, so a miss must stay one look-up.
        ours = _OURS.get(func)
        if ours is None or not _reroutes(ours, types, args):
            return func(*args, **kwargs) if kwargs else func(*args)
        if not kwargs:
            return ours(*args)
        # Only torch knows the overload of diagonal for named dims.
        return func(*args, **kwargs) if "outdim" in kwargs else ours(*args, **kwargs)

    def __call__(self, function: _Function) -> _Function:
        @functools.wraps(function)
        def switched(*args: Any, **kwargs: Any) -> Any:
            with enabled():
                return function(*args, **kwargs)

        return cast(_Function, switched)


def _reroutes(ours: Callable[..., Any], types: Any, args: tuple[Any, ...]) -> bool:
    if torch.compiler.is_compiling():
        return ours in _SAVING and not modes.hooked
    if types and types != (Tensor,):
        reason = "a subclass overrides torch functions"  # and it must see the very function that was called
    elif not private.works("routing"):
        reason = "a private torch API changed"
    elif ours in _SAVING and private.saved_tensor_hooks():
        # A checkpoint recomputes with the switch off, and torch's op would then save other tensors than ours did.
        reason = "saved-tensor hooks are set, as in a checkpoint"
    elif args and type(args[0]) is not Tensor and ours not in _ON_SHARDS and gate.any_dtensor(args[:1]):
        reason = "DTensor's own view can be written in place"
    else:
        return True
    # An enclosing switch sees this call next, and then notes it.
    if calls.listening.logs and not (private.works("routing") and gate.switch_among(private.function_modes())):
        calls.note("split" if ours is _split_method else ours.__name__, args[:2], "torch", reason)
    return False
