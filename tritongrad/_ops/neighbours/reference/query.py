"""What a call of knn means: its settings, its result and its errors."""

from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritongrad._core.arguments import is_int
from tritongrad._core.checks import FLOATS, precise
from tritongrad._core.layout import Ints, broadcast
from tritongrad._ops.distances.reference.problem import Problem, cdist_dtype

_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


class Neighbours(NamedTuple):
    """The result of `knn`."""

    distances: Tensor
    indices: Tensor

    @property
    def values(self) -> Tensor:
        """The distances, under the name that `topk` gives them."""
        return self.distances


class Query(NamedTuple):
    k: int
    p: float
    squared: bool
    dtype: torch.dtype
    """The distances'."""
    x_padded: bool
    y_padded: bool
    """Whether each operand has lengths."""
    wanted: tuple[bool, ...]

    @property
    def problem(self) -> Problem:
        return Problem(self.p, self.dtype, self.wanted[:2], pairs=True, squared=self.squared)

    def dtypes(self) -> list[torch.dtype]:
        """The distances, the indices and, for backward, an unrounded copy of the distances that no caller can write."""
        return [self.dtype, torch.int64, *[precise(self.dtype)] * any(self.wanted)]


def batch_of(x: Tensor, y: Tensor) -> Ints:
    return broadcast(x.shape[:-2], y.shape[:-2]) or ()


def _fault_in_points(op: str, x: Any, y: Any) -> Exception | None:
    for name, each in (("x", x), ("y", y)):
        if not isinstance(each, Tensor):
            return TypeError(f"{op}(): {name} must be a tensor, not {type(each).__name__}")
        if each.dtype not in FLOATS:
            return RuntimeError(f"{op}(): {name} must be floating point, but is {each.dtype}")
        if each.ndim < 2:
            return RuntimeError(f"{op}(): {name} must have at least 2 dims, for rows and columns, but has {each.ndim}")
    if x.device != y.device:
        return RuntimeError(f"{op}(): x is on {x.device} and y on {y.device}, not on the same device")
    if cdist_dtype(x) != cdist_dtype(y):
        return RuntimeError(f"{op}(): x is {x.dtype} and y is {y.dtype}, but they must have the same dtype")
    if x.shape[-1] != y.shape[-1]:
        return RuntimeError(f"{op}(): x has {x.shape[-1]} columns and y has {y.shape[-1]}, but they must have as many")
    if broadcast(x.shape[:-2], y.shape[:-2]) is None:
        return RuntimeError(
            f"{op}(): the batches of x, {list(x.shape[:-2])}, and of y, {list(y.shape[:-2])}, do not broadcast"
        )
    return None


def _fault_in_lengths(op: str, name: str, lengths: Any, own: Tensor, batch: Ints) -> Exception | None:
    if lengths is None:
        return None
    if not isinstance(lengths, Tensor):
        return TypeError(f"{op}(): {name} must be a tensor, not {type(lengths).__name__}")
    if lengths.dtype not in _INTEGERS:
        return RuntimeError(f"{op}(): {name} must hold integers, but is {lengths.dtype}")
    if lengths.device != own.device:
        return RuntimeError(
            f"{op}(): {name} is on {lengths.device} and the rows on {own.device}, not on the same device"
        )
    if lengths.shape != own.shape[:-2] and lengths.shape != batch:
        return RuntimeError(
            f"{op}(): {name} must have the batches' shape, {list(batch)}, but has {list(lengths.shape)}"
        )
    return None


def fault_in(
    op: str, x: Any, y: Any, x_lengths: Any, y_lengths: Any, k: Any, p: Any, squared: bool
) -> Exception | None:
    """The error that these arguments deserve."""
    if (fault := _fault_in_points(op, x, y)) is not None:
        return fault
    if not is_int(k) and not isinstance(k, torch.SymInt):
        return TypeError(f"{op}(): k must be an int, not {type(k).__name__}")
    if y_lengths is not None or op == "chamfer":  # these have an answer for too few rows
        if k < 1:
            return RuntimeError(f"{op}(): k must be at least 1, but is {k}")
    elif y.shape[-2] == 0:
        return RuntimeError(f"{op}(): there are no rows among which to search")
    elif not 1 <= k <= y.shape[-2]:
        return RuntimeError(f"{op}(): k must be from 1 to the {y.shape[-2]} rows among which it searches, but is {k}")
    if type(p) not in (int, float) and not isinstance(p, Real):
        return TypeError(f"{op}(): p must be a number, not {type(p).__name__}")
    if not p >= 0:
        return RuntimeError(f"{op}(): p must not be negative, but is {p}")
    if squared and p != 2:
        return RuntimeError(f"{op}(): squared=True needs p=2, but p is {p}")
    fault = _fault_in_lengths(op, "x_lengths", x_lengths, x, batch_of(x, y))
    return _fault_in_lengths(op, "y_lengths", y_lengths, y, batch_of(x, y)) if fault is None else fault
