"""The conventions of torch's argument parser."""

import functools
import inspect
from collections.abc import Callable
from numbers import Integral
from typing import Any, TypeVar, cast

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])
IMMUTABLE = {int, float, bool, str, type(None), torch.dtype}
_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim", "x": "input", "a": "input", "x1": "input", "x2": "other"}


def numpy_keywords(function: _Function) -> _Function:
    """Accept `axis=` and the other NumPy spellings, as torch's built-in ops do."""
    parameters = inspect.signature(function).parameters
    names = {alias: name for alias, name in _NUMPY_NAMES.items() if name in parameters}

    @functools.wraps(function)
    def renamed(*args: Any, **kwargs: Any) -> Any:
        if not kwargs:
            return function(*args)
        for alias in list(kwargs):
            if alias in names and names[alias] not in kwargs:
                kwargs[names[alias]] = kwargs.pop(alias)
        return function(*args, **kwargs)

    return cast(_Function, renamed)


def is_int(value: object) -> bool:
    return type(value) is int or (isinstance(value, Integral) and not isinstance(value, bool))


def frozen(args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """`args` with each list of integers as a tuple. None if anything else among them could change."""
    items = []
    for each in args:
        if type(each) in (list, tuple) and {int}.issuperset(map(type, each)):
            items.append(tuple(each))
        elif type(each) in IMMUTABLE:
            items.append(each)
        else:
            return None
    return tuple(items)


def is_dim(dim: Any, rank: int) -> bool:
    """Whether `dim` names an axis. A 0-dim tensor has one, as in torch."""
    return is_int(dim) and -max(rank, 1) <= dim < max(rank, 1)
