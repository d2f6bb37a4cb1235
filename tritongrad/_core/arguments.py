"""The conventions of torch's argument parser."""

import functools
import inspect
from collections.abc import Callable
from numbers import Integral, Real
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


def frozen(value: Any) -> tuple[Any, ...] | None:
    """`value` with its types, in a form that cannot change. None unless it is made of numbers, constants and lists."""
    if isinstance(value, (list, tuple)):
        items = tuple(value if {int}.issuperset(map(type, value)) else map(frozen, value))
        return None if None in items else (type(value), items)
    return (type(value), value) if type(value) in IMMUTABLE or isinstance(value, Real) else None


def is_dim(dim: Any, rank: int) -> bool:
    """Whether `dim` names an axis. A 0-dim tensor has one, as in torch."""
    return is_int(dim) and -max(rank, 1) <= dim < max(rank, 1)
