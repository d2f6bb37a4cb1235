"""The settings of a call of knn, and what offsets mean."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from tritongrad._core.checks import precise
from tritongrad._ops.distances.reference.problem import Problem, batch_shape

NO_RADIUS = -1.0
"""The settings of a compiled graph's op cannot hold None."""
_MAX_ROWS = 1 << 30
"""The kernels number rows in 32 bits."""


class Query(NamedTuple):
    k: int
    p: float
    squared: bool
    dtype: torch.dtype
    """The distances'."""
    x_padded: bool
    y_padded: bool
    """Whether each operand has lengths."""
    wanted: tuple[bool, ...]
    packed: bool = False
    """Whether both operands have offsets."""
    exclude_self: bool = False
    radius: float = NO_RADIUS

    @property
    def problem(self) -> Problem:
        return Problem(self.p, self.dtype, self.wanted[:2], pairs=True, squared=self.squared)

    def dtypes(self) -> list[torch.dtype]:
        """The distances, the indices and, for backward, an unrounded copy of the distances that no caller can write."""
        return [self.dtype, torch.int64, *[precise(self.dtype)] * any(self.wanted)]


def too_many(x: Tensor, y: Tensor) -> bool:
    return math.prod(batch_shape(x, y)) * max(x.shape[-2], y.shape[-2]) >= _MAX_ROWS


def rising(offsets: Tensor, rows: int) -> Tensor:
    """The offsets as they count: none lies outside the rows, and none is below one before it."""
    return offsets.long().clamp(0, rows).cummax(0).values
