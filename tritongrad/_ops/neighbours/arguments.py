"""The errors of knn and chamfer. Each function gives the error to raise, if any, since the router must not raise."""

from numbers import Real
from typing import Any

import torch
from torch import Tensor

from tritongrad._core.arguments import is_int
from tritongrad._core.checks import FLOATS
from tritongrad._core.layout import broadcast
from tritongrad._ops.distances.reference.problem import batch_shape, cdist_dtype

_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def _points_error(op: str, x: Any, y: Any) -> Exception | None:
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


def integers_error(op: str, name: str, integers: Any, rows: Tensor) -> Exception | None:
    """For lengths or offsets, which must be a tensor of integers on the device of their `rows`."""
    if not isinstance(integers, Tensor):
        return TypeError(f"{op}(): {name} must be a tensor, not {type(integers).__name__}")
    if integers.dtype not in _INTEGERS:
        return RuntimeError(f"{op}(): {name} must hold integers, but is {integers.dtype}")
    if integers.device != rows.device:
        return RuntimeError(
            f"{op}(): {name} is on {integers.device} and the rows on {rows.device}, not on the same device"
        )
    return None


def _lengths_error(op: str, x: Tensor, y: Tensor, x_lengths: Any, y_lengths: Any) -> Exception | None:
    for name, lengths, own in (("x_lengths", x_lengths, x), ("y_lengths", y_lengths, y)):
        if lengths is None:
            continue
        if (error := integers_error(op, name, lengths, own)) is not None:
            return error
        if lengths.shape != own.shape[:-2] and lengths.shape != (batch := batch_shape(x, y)):
            return RuntimeError(
                f"{op}(): {name} must have the batches' shape, {list(batch)}, but has {list(lengths.shape)}"
            )
    return None


def packing_error(op: str, rows_name: str, rows: Tensor, name: str, offsets: Tensor) -> Exception | None:
    """For the shapes of packed `rows` and their `offsets`."""
    if rows.ndim != 2:
        return RuntimeError(f"{op}(): with offsets, {rows_name} must have 2 dims, but has {rows.ndim}")
    if offsets.ndim != 1 or offsets.shape[0] == 0:
        return RuntimeError(
            f"{op}(): {name} must be 1-D, with one entry more than there are clouds, "
            f"but has the shape {list(offsets.shape)}"
        )
    return None


def _offsets_error(op: str, x: Tensor, y: Tensor, x_offsets: Any, y_offsets: Any) -> Exception | None:
    if x_offsets is None or y_offsets is None:
        return RuntimeError(f"{op}(): x_offsets and y_offsets must be given together")
    for side, offsets, own in (("x", x_offsets, x), ("y", y_offsets, y)):
        if (error := integers_error(op, f"{side}_offsets", offsets, own)) is not None:
            return error
        if (error := packing_error(op, side, own, f"{side}_offsets", offsets)) is not None:
            return error
    if x_offsets.shape[0] != y_offsets.shape[0]:
        return RuntimeError(
            f"{op}(): x_offsets has {x_offsets.shape[0]} entries and y_offsets has {y_offsets.shape[0]}, "
            "but they must have as many"
        )
    return None


def clouds_error(
    op: str, x: Any, y: Any, x_lengths: Any, y_lengths: Any, x_offsets: Any, y_offsets: Any
) -> Exception | None:
    """For the operands."""
    if (error := _points_error(op, x, y)) is not None:
        return error
    if x_offsets is None and y_offsets is None:
        return _lengths_error(op, x, y, x_lengths, y_lengths)
    if x_lengths is not None or y_lengths is not None:
        return RuntimeError(f"{op}(): clouds are padded or packed, so lengths and offsets cannot both be given")
    return _offsets_error(op, x, y, x_offsets, y_offsets)


def magnitude_error(op: str, name: str, value: Any) -> Exception | None:
    if type(value) not in (int, float) and not isinstance(value, Real):
        return TypeError(f"{op}(): {name} must be a number, not {type(value).__name__}")
    return None if value >= 0 else RuntimeError(f"{op}(): {name} must not be negative, but is {value}")


def norm_error(op: str, p: Any, squared: bool) -> Exception | None:
    if (error := magnitude_error(op, "p", p)) is not None:
        return error
    return RuntimeError(f"{op}(): squared=True needs p=2, but p is {p}") if squared and p != 2 else None


def _count_error(k: Any, rows: int | None) -> Exception | None:
    """Given the `rows` among which each query searches, there must be k of them."""
    if not is_int(k) and not isinstance(k, torch.SymInt):
        return TypeError(f"knn(): k must be an int, not {type(k).__name__}")
    if rows is None:
        return RuntimeError(f"knn(): k must be at least 1, but is {k}") if k < 1 else None
    if rows <= 0:
        return RuntimeError("knn(): there are no rows among which to search")
    if not 1 <= k <= rows:
        return RuntimeError(f"knn(): k must be from 1 to the {rows} rows among which it searches, but is {k}")
    return None


def knn_error(*args: Any) -> Exception | None:
    """For the arguments as the router gets them."""
    x, y, x_lengths, y_lengths, x_offsets, y_offsets, k, p, squared, radius, exclude_self = args
    error = clouds_error("knn", x, y, x_lengths, y_lengths, x_offsets, y_offsets)
    if error is not None:
        return error
    may_lack_rows = y_lengths is not None or y_offsets is not None or radius is not None
    if (error := _count_error(k, None if may_lack_rows else y.shape[-2] - int(exclude_self))) is not None:
        return error
    error = None if radius is None else magnitude_error("knn", "radius", radius)
    return norm_error("knn", p, squared) if error is None else error
