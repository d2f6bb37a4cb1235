"""diagonal."""

import torch
from torch import Tensor

from tritongrad._runtime.arguments import numpy_keywords
from tritongrad._runtime.gate import route
from tritongrad._views import regions
from tritongrad._views.single import SingleView, view_op
from tritongrad.distributed import _hooks as hooks


class Diagonal(SingleView):
    """`diagonal` without the size rule."""

    @staticmethod
    def apply(input: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
        return route(_DIAGONAL, (input, offset, dim1, dim2), True)


_DIAGONAL = view_op("diagonal", Diagonal, torch.diagonal, regions.of_diagonal, sharded=hooks.diagonal)


@numpy_keywords
def diagonal(input: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """`torch.diagonal`: a view of a diagonal of `dim1` and `dim2`, which becomes the last dim."""
    return route(_DIAGONAL, (input, offset, dim1, dim2))
