"""The settings of a call of knn, and what offsets mean."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from tritongrad._core.checks import is_plain, precise
from tritongrad._ops.distances.reference.problem import Problem, batch_shape
from tritongrad._torch import context

NO_RADIUS = -1.0
"""The settings of a compiled graph's op cannot hold None."""
MAX_ROWS = 1 << 30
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

    @property
    def may_lack_rows(self) -> bool:
        """Whether a query can have fewer than k neighbours."""
        return self.x_padded or self.y_padded or self.packed or self.radius >= 0

    def dtypes(self) -> list[torch.dtype]:
        """The distances, the indices and, for backward, an unrounded copy of the distances that no caller can write."""
        return [self.dtype, torch.int64, *[precise(self.dtype)] * any(self.wanted)]


def too_many(x: Tensor, y: Tensor) -> bool:
    return math.prod(batch_shape(x, y)) * max(x.shape[-2], y.shape[-2]) >= MAX_ROWS


def rising(offsets: Tensor, rows: int) -> Tensor:
    """The offsets as they count: none lies outside the rows, and none is below one before it."""
    return offsets.long().clamp(0, rows).cummax(0).values


def may_read(x: Tensor) -> bool:
    """Whether the values of `x` may steer the work: reading them is free, and no tracer would keep them for good."""
    traced = torch.compiler.is_compiling() or torch.jit.is_tracing() or context.in_dispatch_mode()
    return not traced and x.is_cpu and is_plain(x)
