"""Which views can be a step of a loop: those of one position or one block of a dim, and all of the other dims."""

import functools
from typing import Any, NamedTuple

from tritongrad._launch.layout import PLANS, Ints
from tritongrad._routing.arguments import is_int


class Form(NamedTuple):
    """What the steps of one loop have in common."""

    dim: int
    length: int | None
    """A block's. None drops the dim."""
    new_axes: Ints = ()
    """Where the key has None, as dims to unsqueeze in turn. `dim` counts them."""


Step = tuple[Form, int]
"""With the position at which the view starts, which is in range."""

_form = functools.lru_cache(PLANS)(Form)


def of_position(shape: Ints, dim: Any, index: Any) -> Step | None:
    if is_int(dim) and is_int(index) and -len(shape) <= dim < len(shape) and -shape[dim] <= index < shape[dim]:
        return _form(int(dim) % len(shape), None), int(index) % shape[dim]
    return None


def of_block(shape: Ints, dim: Any, start: Any, length: Any) -> Step | None:
    first = of_position(shape, dim, start)
    if first and is_int(length) and 0 < length <= shape[dim] - first[1]:
        return _form(first[0].dim, int(length)), first[1]
    return None


def of_key(shape: Ints, key: Any) -> Step | None:
    items, cut = key if type(key) is tuple else (key,), None
    for at, item in enumerate(items):
        if type(item) is slice:
            if item.start is item.stop is item.step is None:
                continue
        elif item is None or item is Ellipsis:
            continue
        if cut is not None:
            return None
        cut = at
    if cut is None or not (found := _place(tuple(map(type, items)), cut, len(shape))):
        return None
    item, size, form = items[cut], shape[found[0]], found[1]
    if type(item) is not slice:
        return (form, int(item) % size) if is_int(item) and -size <= item < size else None
    if not all(each is None or is_int(each) for each in (item.start, item.stop, item.step)) or item.step not in (
        None,
        1,
    ):
        return None
    start, stop, _ = item.indices(size)
    return (_form(form.dim, stop - start, form.new_axes), start) if start < stop else None


@functools.lru_cache(PLANS)
def _place(types: tuple[type, ...], cut: int, rank: int) -> tuple[int, Form] | None:
    """The dim that a key of these types cuts, and the form of a position there. None if the key is not valid."""
    ellipses, nones = types.count(type(Ellipsis)), types.count(type(None))
    skipped = rank - (len(types) - ellipses - nones)
    if ellipses > 1 or skipped < 0:
        return None
    dims = [at + (skipped - 1) * types[:at].count(type(Ellipsis)) for at in range(len(types))]
    new_axes = tuple([dim for dim, kind in zip(dims, types, strict=True) if kind is type(None)])
    return dims[cut] - types[:cut].count(type(None)), Form(dims[cut], None, new_axes)
