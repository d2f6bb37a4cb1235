"""Each of torch's ways to spell one of our ops, and what the switch calls in its place."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritongrad._distances.norms import PairwiseDistance, pairwise_distance
from tritongrad._ops import OPS
from tritongrad._routing.arguments import is_int
from tritongrad._routing.function import Function
from tritongrad._views.diagonals import Diagonal, diagonal
from tritongrad._views.slicing import Index, index
from tritongrad._views.splitting import Split, TensorSplit, split, tensor_split
from tritongrad._views.writes import Assign, assign


class Ours(NamedTuple):
    call: Callable[..., Any]
    """It takes the arguments of torch's spelling."""
    function: type[Function]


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
        getattr(owner, op.function.op_name): Ours(op.public, op.function)
        for op in OPS
        for owner in (torch, Tensor)
        if hasattr(torch, op.function.op_name) and hasattr(owner, op.function.op_name)
    },
    **{
        getattr(owner, name): Ours(functools.partial(_split_along, dim, least_rank, getattr(owner, name)), TensorSplit)
        for name, dim, least_rank in (("vsplit", 0, 2), ("hsplit", 1, 1), ("dsplit", 2, 3))
        for owner in (torch, Tensor)
    },
    Tensor.split: Ours(_split_method, Split),
    Tensor.__getitem__: Ours(index, Index),
    Tensor.__setitem__: Ours(assign, Assign),
    torch.linalg.diagonal: Ours(_linalg_diagonal, Diagonal),
    torch.pairwise_distance: Ours(pairwise_distance, PairwiseDistance),
}
