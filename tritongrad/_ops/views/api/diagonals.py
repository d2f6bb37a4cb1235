"""diagonal."""

import functools

import torch
from torch import Tensor

from tritongrad._core.arguments import numpy_keywords
from tritongrad._core.layout import PLANS, Ints
from tritongrad._ops.views.api.routing import route_view
from tritongrad._ops.views.api.single import View
from tritongrad.strided._region import Extent, Region, region


@functools.lru_cache(PLANS)  # equal calls then give one region, for which the strided planners keep one plan
def _locate(shape: Ints, offset: int, dim1: int, dim2: int) -> Region:
    starts = {int(dim1) % len(shape): max(-int(offset), 0), int(dim2) % len(shape): max(int(offset), 0)}
    others = [dim for dim in range(len(shape)) if dim not in starts]
    length = max(min(shape[dim] - start for dim, start in starts.items()), 0)
    extents = [
        Extent(starts[dim], 1, len(others)) if dim in starts else Extent(0, 1, others.index(dim))
        for dim in range(len(shape))
    ]
    return region(shape, [*(shape[dim] for dim in others), length], extents)


class Diagonal(View):
    """A view of a diagonal of two dims, which becomes the last dim."""

    op_name, reference, locate = "diagonal", torch.diagonal, staticmethod(_locate)

    @staticmethod
    def apply(input: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
        return route_view(Diagonal, (input, offset, dim1, dim2), True)


@numpy_keywords
def diagonal(input: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """A view of a diagonal of two dims, as `torch.diagonal`.

    Forward is torch's own view. Backward gains when a large tensor has many views, which then share one gradient
    buffer.

    Args:
        input: A tensor with two dims or more.
        offset: Which diagonal: 0 is the main one, and a positive number is above it.
        dim1: The dim of the diagonal's rows.
        dim2: The dim of its columns.

    Returns:
        A view without `dim1` and `dim2`, and with the diagonal as its last dim.

    Raises:
        IndexError: If a dim is out of range.
        RuntimeError: If the two dims are the same.

    Example:
        >>> x = torch.arange(6).reshape(2, 3)
        >>> tritongrad.diagonal(x, 1)
        tensor([1, 5])
    """
    return route_view(Diagonal, (input, offset, dim1, dim2))
