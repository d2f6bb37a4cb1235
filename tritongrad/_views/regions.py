"""From a view op's valid arguments to its region. Pure and cached."""

import functools
from typing import Any

from tritongrad._runtime.arguments import is_int
from tritongrad._runtime.layout import PLANS, Ints
from tritongrad.strided._region import Region, Window, region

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


@functools.lru_cache(PLANS)
def of_index(shape: Ints, key: Key) -> Region:
    skipped = (_ALL,) * (len(shape) - sum(item is not None and item is not Ellipsis for item in key))
    at = next((at for at, item in enumerate(key) if item is Ellipsis), len(key))
    view_shape: list[int] = []
    windows: list[Window] = []
    for item in key[:at] + skipped + key[at + 1 :]:
        if item is None:
            view_shape.append(1)
        elif type(item) is tuple:
            taken = range(*slice(*item).indices(shape[len(windows)]))
            windows.append(Window(taken.start, taken.step, len(view_shape)))
            view_shape.append(len(taken))
        else:
            windows.append(Window(int(item) % shape[len(windows)], 1, None))
    return region(shape, view_shape, windows)


def _along(shape: Ints, dim: int, item: Any) -> Region:
    return of_index(shape, (_ALL,) * (dim % len(shape)) + (item,))


@functools.lru_cache(PLANS)
def of_select(shape: Ints, dim: int, index: int) -> Region:
    return _along(shape, dim, index)


@functools.lru_cache(PLANS)
def of_slice(shape: Ints, dim: int, start: int | None, end: int | None, step: int) -> Region:
    return _along(shape, dim, (start, end, step))


@functools.lru_cache(PLANS)
def of_narrow(shape: Ints, dim: int, start: int, length: int) -> Region:
    start = int(start) + (shape[dim] if start < 0 else 0)
    return _along(shape, dim, (start, start + int(length), 1))


@functools.lru_cache(PLANS)
def of_diagonal(shape: Ints, offset: int, dim1: int, dim2: int) -> Region:
    starts = {int(dim1) % len(shape): max(-int(offset), 0), int(dim2) % len(shape): max(int(offset), 0)}
    others = [dim for dim in range(len(shape)) if dim not in starts]
    length = max(min(shape[dim] - start for dim, start in starts.items()), 0)
    windows = [
        Window(starts[dim], 1, len(others)) if dim in starts else Window(0, 1, others.index(dim))
        for dim in range(len(shape))
    ]
    return region(shape, [*(shape[dim] for dim in others), length], windows)
