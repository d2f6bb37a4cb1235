"""diagonal."""

import torch
from torch import Tensor

from tritongrad._launch.layout import Ints
from tritongrad._routing.arguments import numpy_keywords
from tritongrad._routing.router import route
from tritongrad._views.single import View
from tritongrad.strided._region import Region, Window, region


class Diagonal(View):
    """A view of a diagonal of two dims, which becomes the last dim."""

    op_name, reference = "diagonal", torch.diagonal

    @staticmethod
    def apply(input: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
        return route(Diagonal, (input, offset, dim1, dim2), True)

    @staticmethod
    def locate(shape: Ints, offset: int, dim1: int, dim2: int) -> Region:
        starts = {int(dim1) % len(shape): max(-int(offset), 0), int(dim2) % len(shape): max(int(offset), 0)}
        others = [dim for dim in range(len(shape)) if dim not in starts]
        length = max(min(shape[dim] - start for dim, start in starts.items()), 0)
        windows = [
            Window(starts[dim], 1, len(others)) if dim in starts else Window(0, 1, others.index(dim))
            for dim in range(len(shape))
        ]
        return region(shape, [*(shape[dim] for dim in others), length], windows)


@numpy_keywords
def diagonal(input: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """`torch.diagonal`: a view of a diagonal of `dim1` and `dim2`, which becomes the last dim."""
    return route(Diagonal, (input, offset, dim1, dim2))
