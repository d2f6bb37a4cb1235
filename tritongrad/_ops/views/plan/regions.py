"""From a valid basic index to its region."""

import functools
from typing import Any

from tritongrad._core.arguments import is_int
from tritongrad._core.layout import PLANS, Ints
from tritongrad.strided._region import Extent, Region, region

Key = tuple[Any, ...]
"""A basic index of integers, None and Ellipsis, and (start, stop, step) for slices, which Python cannot always hash."""

_ALL = (None, None, None)


def basic_key(key: Any) -> Key | None:
    """`key` in hashable form, or None if it is no basic index. `x[True]`, for one, is no view."""
    items: list[Any] = []
    for item in key if type(key) is tuple else (key,):
        if type(item) is slice:
            item = (item.start, item.stop, item.step)
            for bound in item:
                if bound is not None and type(bound) is not int and not is_int(bound):
                    return None
        elif type(item) is not int and item is not None and item is not Ellipsis and not is_int(item):
            return None
        items.append(item)
    return tuple(items) if items.count(Ellipsis) < 2 else None


@functools.lru_cache(PLANS)  # equal keys then give one region, for which the strided planners keep one plan
def of_index(shape: Ints, key: Key) -> Region:
    skipped = (_ALL,) * (len(shape) - sum(item is not None and item is not Ellipsis for item in key))
    at = next((at for at, item in enumerate(key) if item is Ellipsis), len(key))
    view_shape: list[int] = []
    extents: list[Extent] = []
    for item in key[:at] + skipped + key[at + 1 :]:
        if item is None:
            view_shape.append(1)
        elif type(item) is tuple:
            taken = range(*slice(*item).indices(shape[len(extents)]))
            extents.append(Extent(taken.start, taken.step, len(view_shape)))
            view_shape.append(len(taken))
        else:
            extents.append(Extent(int(item) % shape[len(extents)], 1, None))
    return region(shape, view_shape, extents)


def along(shape: Ints, dim: int, item: Any) -> Region:
    """For a key that has `item` at `dim`, and takes all of the other dims."""
    return of_index(shape, (_ALL,) * (dim % len(shape)) + (item,))
