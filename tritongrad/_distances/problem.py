"""dist, cdist and pdist as one problem: a norm over some dims of a broadcast difference."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tritongrad._runtime.checks import precise
from tritongrad._runtime.layout import PLANS, Ints


class Problem(NamedTuple):
    name: str
    p: float
    dtype: torch.dtype
    """The result's."""
    dims: Ints | None = None
    """For dist: the reduced dims of the broadcast shape, rising and not negative. None is all."""
    keepdim: bool = False

    @property
    def real(self) -> torch.dtype:
        """The dtype of the arithmetic."""
        return precise(self.dtype)

    @property
    def shares_ties(self) -> bool:
        """At p = inf torch's dist shares the gradient among ties, while its cdist and pdist give each all of it."""
        return self.name == "dist" and math.isinf(self.p)

    def aligned(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        """Views of the operands, or of their gradients, that broadcast against each other."""
        return (a, b) if self.name == "dist" else (a.unsqueeze(-2), b.unsqueeze(-3))

    def reduced(self, rank: int) -> Ints:
        if self.name != "dist":
            return (rank - 1,)
        return tuple(range(rank)) if self.dims is None else self.dims

    def kept_shape(self, shape: Sequence[int]) -> Ints:
        """The broadcast shape with 1 for each reduced dim."""
        reduced = self.reduced(len(shape))
        return tuple(1 if dim in reduced else n for dim, n in enumerate(shape))

    def result_shape(self, shape: Sequence[int]) -> Ints:
        """The result's shape, from the broadcast shape."""
        if self.name == "pdist":
            return (shape[0] * (shape[0] - 1) // 2,)
        reduced = self.reduced(len(shape))
        return tuple(1 if dim in reduced else n for dim, n in enumerate(shape) if self.keepdim or dim not in reduced)


def kind_of(problem: Problem) -> str:
    """Which formula the kernels use. Every p of one kind shares a compiled kernel.

    A precise logarithm takes longer than the memory traffic of a half type or of fp64. So half types take a "rough"
    one, good to about 1e-6, and small "whole" exponents multiply. Below 1, a slope may be out of range.
    """
    count = "count" if problem.name == "dist" else "count_or_nan"  # as torch has them
    special = {0: count, 1: "sum", 2: "square", math.inf: "max", -math.inf: "min"}
    if problem.p in special:
        return special[problem.p]
    if problem.p < 1.001:  # in fp32, anything nearer may be 1
        return "fraction" if problem.p > 0 else "inverse"
    if problem.p <= 64 and problem.dtype != problem.real:
        return "rough"
    return "whole" if problem.p in range(3, 8) else "power"


@functools.lru_cache(PLANS)
def broadcast(a: Sequence[int], b: Sequence[int]) -> Ints | None:
    """The broadcast of two shapes, or None if there is none."""
    rank = max(len(a), len(b))
    pairs = list(zip((1,) * (rank - len(a)) + tuple(a), (1,) * (rank - len(b)) + tuple(b), strict=True))
    if any(x != y and 1 not in (x, y) for x, y in pairs):
        return None
    return tuple(y if x == 1 else x for x, y in pairs)
