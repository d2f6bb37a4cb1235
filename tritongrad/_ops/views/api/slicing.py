"""slice, narrow, select and index."""

import operator
from typing import Any

import torch
from torch import Tensor

from tritongrad._core.arguments import numpy_keywords
from tritongrad._core.checks import Decision
from tritongrad._core.layout import Ints
from tritongrad._ops.views.api.routing import route_view
from tritongrad._ops.views.api.single import View
from tritongrad._ops.views.plan import regions, rules
from tritongrad.strided._region import Region


class Slice(View):
    """A view of every `step`-th position from `start` to `end` along a dim."""

    op_name, reference = "slice", torch.ops.aten.slice.Tensor

    @staticmethod
    def apply(input: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Tensor:
        return route_view(Slice, (input, dim, start, end, step), True)

    @staticmethod
    def locate(shape: Ints, dim: int, start: int | None, end: int | None, step: int) -> Region:
        return regions.along(shape, dim, (start, end, step))


class Narrow(View):
    """A view of `length` positions from `start` along a dim."""

    op_name, reference = "narrow", torch.narrow

    @staticmethod
    def apply(input: Tensor, dim: int, start: int | Tensor, length: int) -> Tensor:
        return route_view(Narrow, (input, dim, start, length), True)

    @staticmethod
    def locate(shape: Ints, dim: int, start: int, length: int) -> Region:
        start = int(start) + (shape[dim] if start < 0 else 0)
        return regions.along(shape, dim, (start, start + int(length), 1))


class Select(View):
    """A view of one position along a dim, without that dim."""

    op_name, reference, locate = "select", torch.select, regions.along

    @staticmethod
    def apply(input: Tensor, dim: int, index: int) -> Tensor:
        return route_view(Select, (input, dim, index), True)


class Index(View):
    """`input[key]` for a key of integers, slices, None and Ellipsis, under one node where torch makes one for each."""

    op_name, reference = "index", operator.getitem

    @staticmethod
    def apply(input: Tensor, key: Any) -> Tensor:
        return route_view(Index, (input, key), True)

    @classmethod
    def gains_alone(cls, view: Tensor, x: Tensor, key: Any) -> bool:
        """torch cuts one dim at a time, and fills and copies a gradient for the view in between too."""
        if regions.basic_key(key) is None:
            return False
        region = cls.locate(x.shape, key)
        lengths = [1 if axis is None else region.view_shape[axis] for _, _, axis in region.extents]
        shares = [length / size for length, size in zip(lengths, x.shape, strict=True) if length < size]
        return rules.gains_alone(view, between=int(x.numel() * shares[0]) if shares[1:] else 0)

    @classmethod
    def refusal(cls, key: Any) -> Decision | None:
        return rules.NOT_BASIC if regions.basic_key(key) is None else None

    @classmethod
    def choose(cls, sized: bool, x: Tensor, key: Any) -> Decision:
        decision = super().choose(sized, x, key)
        if sized and decision[0] != "torch" and {None, Ellipsis, (None,) * 3}.issuperset(regions.basic_key(key) or ()):
            return "torch", "the key takes every element"
        return decision

    @staticmethod
    def locate(shape: Ints, key: Any) -> Region:
        return regions.of_index(shape, regions.basic_key(key))


@numpy_keywords
def slice(input: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Tensor:
    """A view of `start:end:step` along a dim, as `torch.ops.aten.slice`.

    Forward is torch's own view. Backward gains when a large tensor has many views, which then share one gradient
    buffer.

    Args:
        input: A tensor of any shape.
        dim: The dim to cut.
        start: The first position, or None for 0. As in a Python slice, it may be negative or lie past an end.
        end: The position at which to stop, or None for the end.
        step: The distance between the positions.

    Returns:
        A view with the shape of `input`, but for the number of positions along `dim`.

    Raises:
        IndexError: If `dim` is out of range.
        RuntimeError: If `step` is not positive.

    Example:
        >>> x = torch.arange(6).reshape(2, 3)
        >>> tritongrad.slice(x, 1, step=2).tolist()
        [[0, 2], [3, 5]]
    """
    return route_view(Slice, (input, dim, start, end, step))


@numpy_keywords
def narrow(input: Tensor, dim: int, start: int | Tensor, length: int) -> Tensor:
    """A view of `length` positions along a dim, as `torch.narrow`.

    Forward is torch's own view. Backward gains when a large tensor has many views, which then share one gradient
    buffer.

    Args:
        input: A tensor of any shape.
        dim: The dim to cut.
        start: The first position. A negative one counts from the end.
        length: How many positions to keep.

    Returns:
        A view with the shape of `input`, but for `length` along `dim`.

    Raises:
        IndexError: If `dim` or `start` is out of range.
        RuntimeError: If `length` is negative, or reaches past the end.

    Example:
        >>> x = torch.arange(6).reshape(2, 3)
        >>> tritongrad.narrow(x, 1, 1, 2).tolist()
        [[1, 2], [4, 5]]
    """
    return route_view(Narrow, (input, dim, start, length))


@numpy_keywords
def select(input: Tensor, dim: int, index: int) -> Tensor:
    """A view of one position along a dim, as `torch.select`.

    Forward is torch's own view. Backward gains when a large tensor has many views, which then share one gradient
    buffer.

    Args:
        input: A tensor of any shape.
        dim: The dim to remove.
        index: The position. A negative one counts from the end.

    Returns:
        A view with the shape of `input` without `dim`.

    Raises:
        IndexError: If `dim` or `index` is out of range.

    Example:
        >>> x = torch.arange(6).reshape(2, 3)
        >>> tritongrad.select(x, 1, -1)
        tensor([2, 5])
    """
    return route_view(Select, (input, dim, index))


def index(input: Tensor, key: Any) -> Tensor:
    """`input[key]`, with one autograd node however many dims the key cuts.

    Forward is torch's own view. Backward gains when a large tensor has many views, which then share one gradient
    buffer.

    Args:
        input: A tensor of any shape.
        key: Integers, slices, None and Ellipsis, alone or in a tuple. Any other key is left to torch.

    Returns:
        What `input[key]` gives.

    Raises:
        IndexError: If a position is out of range, or the key has too many parts.
        ValueError: If a slice's step is not positive.

    Example:
        >>> x = torch.arange(6).reshape(2, 3)
        >>> tritongrad.index(x, (1, slice(1, None)))
        tensor([4, 5])
    """
    return route_view(Index, (input, key))
