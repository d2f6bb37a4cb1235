"""The errors of the sampling ops. Each function gives the error to raise, if any, since the router must not raise."""

from typing import Any

import torch

from tritongrad._core.arguments import is_int
from tritongrad._ops.neighbours.arguments import clouds_error, integers_error, magnitude_error, packing_error

_FARTHEST, _WITHIN = "farthest_points", "first_within"


def _count_error(op: str, name: str, count: Any) -> Exception | None:
    if not is_int(count) and not isinstance(count, torch.SymInt):
        return TypeError(f"{op}(): {name} must be an int, not {type(count).__name__}")
    return RuntimeError(f"{op}(): {name} must not be negative, but is {count}") if count < 0 else None


def farthest_error(x: Any, lengths: Any, offsets: Any, starts: Any, k: Any, start: Any) -> Exception | None:
    if (error := clouds_error(_FARTHEST, x, x, None, None, None, None)) is not None:
        return error
    for name, integers in (("lengths", lengths), ("offsets", offsets), ("start", starts)):
        if integers is not None and (error := integers_error(_FARTHEST, name, integers, x)) is not None:
            return error
    clouds = list(x.shape[:-2])
    if offsets is not None:
        if lengths is not None:
            return RuntimeError(f"{_FARTHEST}(): clouds are padded or packed, so give lengths or offsets, not both")
        if (error := packing_error(_FARTHEST, "x", x, "offsets", offsets)) is not None:
            return error
        clouds = [offsets.shape[0] - 1]
    for name, integers in (("lengths", lengths), ("start", starts)):
        if integers is not None and list(integers.shape) != clouds:
            return RuntimeError(
                f"{_FARTHEST}(): {name} must have one entry for each cloud, in the shape {clouds}, "
                f"but has {list(integers.shape)}"
            )
    error = _count_error(_FARTHEST, "k", k)
    return _count_error(_FARTHEST, "start", start) if error is None else error


def within_error(x: Any, y: Any, x_lengths: Any, y_lengths: Any, k: Any, radius: Any) -> Exception | None:
    if (error := clouds_error(_WITHIN, x, y, x_lengths, y_lengths, None, None)) is not None:
        return error
    if x.shape[:-2] != y.shape[:-2]:
        return RuntimeError(
            f"{_WITHIN}(): x has the batches {list(x.shape[:-2])} and y has {list(y.shape[:-2])}, not the same"
        )
    error = _count_error(_WITHIN, "k", k)
    return magnitude_error(_WITHIN, "radius", radius) if error is None else error
