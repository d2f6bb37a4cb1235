"""slice, narrow, select and index."""

import operator
from typing import Any

import torch
from torch import Tensor

from tritongrad._runtime.arguments import numpy_keywords
from tritongrad._runtime.checks import Verdict
from tritongrad._runtime.gate import route
from tritongrad._runtime.layout import Ints
from tritongrad._views import regions, rules
from tritongrad._views.single import SingleView, view_op
from tritongrad.distributed import _hooks as hooks
from tritongrad.strided._region import Region


class Slice(SingleView):
    """`slice` without the size rule."""

    @staticmethod
    def apply(input: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Tensor:
        return route(_SLICE, (input, dim, start, end, step), True)


class Narrow(SingleView):
    """`narrow` without the size rule."""

    @staticmethod
    def apply(input: Tensor, dim: int, start: int | Tensor, length: int) -> Tensor:
        return route(_NARROW, (input, dim, start, length), True)


class Select(SingleView):
    """`select` without the size rule."""

    @staticmethod
    def apply(input: Tensor, dim: int, index: int) -> Tensor:
        return route(_SELECT, (input, dim, index), True)


class Index(SingleView):
    """`index` without the size rule."""

    @staticmethod
    def apply(input: Tensor, key: Any) -> Tensor:
        return route(_INDEX, (input, key), True)


_EVERYTHING = {None, Ellipsis, (None, None, None)}


def _choose_index(sized: bool, x: Tensor, key: Any) -> Verdict:
    verdict = rules.choose_view(sized, x)
    if verdict[0] == "torch":
        return verdict
    items = regions.basic_key(key)
    if items is None:
        return "torch", "the key is not a basic index"
    if sized and _EVERYTHING.issuperset(items):
        return "torch", "the key takes every element"
    return verdict


def _locate_index(shape: Ints, key: Any) -> Region:
    return regions.of_index(shape, regions.basic_key(key))


_SLICE = view_op("slice", Slice, torch.ops.aten.slice.Tensor, regions.of_slice, sharded=hooks.slice_)
_NARROW = view_op("narrow", Narrow, torch.narrow, regions.of_narrow, sharded=hooks.narrow)
_SELECT = view_op("select", Select, torch.select, regions.of_select, sharded=hooks.select)
_INDEX = view_op(
    "index",
    Index,
    operator.getitem,
    _locate_index,
    _choose_index,
    sharded=hooks.index(regions.basic_key),
    freeze=lambda args: regions.basic_key(*args),
)


@numpy_keywords
def slice(input: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Tensor:
    """`torch.ops.aten.slice`: a view of `start:end:step` along `dim`."""
    return route(_SLICE, (input, dim, start, end, step))


@numpy_keywords
def narrow(input: Tensor, dim: int, start: int | Tensor, length: int) -> Tensor:
    """`torch.narrow`: a view of `length` positions from `start` along `dim`."""
    return route(_NARROW, (input, dim, start, length))


@numpy_keywords
def select(input: Tensor, dim: int, index: int) -> Tensor:
    """`torch.select`: a view of position `index` along `dim`, without that dim."""
    return route(_SELECT, (input, dim, index))


def index(input: Tensor, key: Any) -> Tensor:
    """`input[key]`. Integers, slices, None and Ellipsis make one autograd node; other keys go to torch."""
    return route(_INDEX, (input, key))
