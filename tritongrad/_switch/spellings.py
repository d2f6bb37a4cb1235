"""Each of torch's ways to spell one of our ops, and what the switch calls in its place."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritongrad._core.arguments import is_int
from tritongrad._core.function import Function
from tritongrad._ops.distances.api import PairwiseDistance, pairwise_distance
from tritongrad._ops.registry import OPS
from tritongrad._ops.views.api.diagonals import Diagonal, diagonal
from tritongrad._ops.views.api.routing import ViewOp
from tritongrad._ops.views.api.slicing import Index, index
from tritongrad._ops.views.api.splitting import Split, TensorSplit, split, tensor_split


class Ours(NamedTuple):
    call: Callable[..., Any]
    """It takes the arguments of torch's spelling."""
    function: type[Function]
    is_view: bool


def _ours(call: Callable[..., Any], function: type[Function]) -> Ours:
    return Ours(call, function, issubclass(function, ViewOp))


def _split_method(self: Tensor, split_size: Any, dim: int = 0) -> tuple[Tensor, ...]:
    return split(self, split_size, dim)


def _linalg_diagonal(*args: Any, **kwargs: Any) -> Tensor:
    if len(args) == 1 and kwargs.keys() <= {"offset", "dim1", "dim2"}:
        return diagonal(*args, **{"dim1": -2, "dim2": -1, **kwargs})
    if not args and "A" in kwargs:
        return _linalg_diagonal(kwargs.pop("A"), **kwargs)
    return torch.linalg.diagonal(*args, **kwargs)


def _split_along(dim: int, least_rank: int, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """hsplit, vsplit or dsplit: `tensor_split`, but for a number of sections that must divide the dim."""
    given = {**dict(zip(("input", "either", "more"), args, strict=False)), **kwargs}
    x = given.pop("input", None)
    if isinstance(x, Tensor) and not x.is_nested and x.ndim >= least_rank and len(given) == 1:
        dim, ((name, how),) = min(dim, x.ndim - 1), given.items()
        divides = is_int(how) and how > 0 and x.shape[dim] % how == 0
        listed = isinstance(how, (list, tuple)) and all(map(is_int, how))
        if (divides and name in ("either", "sections")) or (listed and name in ("either", "indices")):
            return tensor_split(x, how, dim)
    return stock(*args, **kwargs)


SPELLINGS: dict[Any, Ours] = {
    **{
        getattr(owner, op.function.op_name): _ours(op.public, op.function)
        for op in OPS
        for owner in (torch, Tensor)
        if hasattr(torch, op.function.op_name) and hasattr(owner, op.function.op_name)
    },
    **{
        getattr(owner, name): _ours(functools.partial(_split_along, dim, least_rank, getattr(owner, name)), TensorSplit)
        for name, dim, least_rank in (("vsplit", 0, 2), ("hsplit", 1, 1), ("dsplit", 2, 3))
        for owner in (torch, Tensor)
    },
    Tensor.split: _ours(_split_method, Split),
    Tensor.__getitem__: _ours(index, Index),
    torch.linalg.diagonal: _ours(_linalg_diagonal, Diagonal),
    torch.pairwise_distance: _ours(pairwise_distance, PairwiseDistance),
}
