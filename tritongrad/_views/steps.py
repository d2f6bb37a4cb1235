"""Which views can be a step of a loop: those of one position or one block of a dim, and all of the other dims."""

import functools
from numbers import Integral
from typing import Any, NamedTuple

from tritongrad._launch.layout import PLANS, Ints
from tritongrad._routing.arguments import is_int

ALL, _NONE, _ELLIPSIS = slice(None), type(None), type(Ellipsis)


class Form(NamedTuple):
    """What the steps of one loop have in common."""

    dim: int
    length: int | None
    """A block's. None drops the dim."""
    new_axes: Ints = ()
    """Where the key has None, as dims to unsqueeze in turn."""


Step = tuple[Form, int]
"""With the position at which the view starts, which is in range."""
Spelling = tuple[tuple[type, ...], int, int]
"""The types in a key, how many of them are slices, and where its integer is."""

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
    items = key if type(key) is tuple else (key,)
    integer, slices, forms = _places(len(shape), *map(type, items))
    if not forms or items.count(ALL) != len(slices) - (integer is None):
        return None
    if integer is not None:
        form = forms[integer]
        index, size = int(items[integer]), shape[form.dim]
        return (form, index % size) if -size <= index < size else None
    for at in slices:
        if (cut := items[at]) != ALL:
            break
    for bound in (cut.start, cut.stop):
        if bound is not None and type(bound) is not int and not is_int(bound):
            return None
    if cut.step is not None and not (is_int(cut.step) and cut.step == 1):
        return None
    form = forms[at]
    start, stop, _ = cut.indices(shape[form.dim])
    return (_form(form.dim, stop - start, form.new_axes), start) if start < stop else None


def spelling(rank: int, key: Any) -> Spelling:
    """Of a key that `of_key` took for a position."""
    types = tuple(map(type, key if type(key) is tuple else (key,)))
    integer, slices, _ = _places(rank, *types)
    return types, len(slices), integer or 0


@functools.lru_cache(PLANS)
def _places(rank: int, *types: type) -> tuple[int | None, Ints, dict[int, Form]]:
    """Where a key of these types has its integer and its slices, and the form of a position at each.

    There are no forms if it has several integers, or is no valid basic index.
    """
    places = [at for at, kind in enumerate(types) if kind not in (_NONE, _ELLIPSIS)]
    integers = [at for at in places if issubclass(types[at], Integral) and types[at] is not bool]
    slices, skipped = tuple([at for at in places if types[at] is slice]), rank - len(places)
    if integers[1:] or len(integers) + len(slices) < len(places) or types.count(_ELLIPSIS) > 1 or skipped < 0:
        return None, (), {}
    dims = [at + (skipped - 1) * types[:at].count(_ELLIPSIS) for at in range(len(types))]
    new_axes = tuple([dim for dim, kind in zip(dims, types, strict=True) if kind is _NONE])
    forms = {at: Form(dims[at] - types[:at].count(_NONE), None, new_axes) for at in places}
    return integers[0] if integers else None, slices, forms
