"""dist, cdist and pdist as one problem: a norm over some dims of a broadcast difference."""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from tritongrad._core.checks import precise
from tritongrad._core.layout import Ints, broadcast

_Any = TypeVar("_Any")
DIRECT = "donot_use_mm_for_euclid_dist"
"""The `compute_mode` in which cdist takes direct differences."""


def cdist_dtype(x: Tensor) -> torch.dtype:
    """The dtype of cdist's result for an operand like `x`. Autocast runs it in fp32, on the CPU too."""
    device = x.device.type
    autocast = device in ("cpu", "cuda", "mps", "xpu") and torch.is_autocast_enabled(device)
    return torch.promote_types(x.dtype, torch.float32) if autocast else x.dtype


def batch_shape(a: Tensor, b: Tensor) -> Ints:
    """The broadcast batch dims of two tensors of rows."""
    return broadcast(a.shape[:-2], b.shape[:-2]) or ()


class Problem(NamedTuple):
    """The settings of one call."""

    p: float
    dtype: torch.dtype
    """The result's."""
    wanted: tuple[bool, ...]
    """Which operands get a gradient."""
    dims: Ints = (-1,)
    """The reduced dims of the broadcast shape, rising."""
    keepdim: bool = False
    pairs: bool = False
    """Whether each row of one operand meets each row of the other, in place of their broadcasting as they are."""
    triangle: bool = False
    """Whether the operands are one tensor, and the result only the pairs above the diagonal, row by row."""
    squared: bool = False
    """Whether the result is the sum of squares, with no root."""
    products: bool = False
    """Whether wide rows may go to tensor cores at p = 2."""

    @property
    def real(self) -> torch.dtype:
        """The dtype of the arithmetic."""
        return precise(self.dtype)

    @property
    def shares_ties(self) -> bool:
        """At p = inf torch's dist shares the gradient among ties, while its cdist and pdist give each all of it."""
        return not self.pairs and math.isinf(self.p)

    @property
    def method(self) -> str:
        """How the kernels take the power. Every p of one method shares a compiled kernel.

        A precise logarithm takes longer than the memory traffic of a half type or of fp64. So half types take a "rough"
        one, good to about 1e-6, and small "whole" exponents multiply. Below 1, a derivative may be out of range.
        """
        count = "count_or_nan" if self.pairs else "count"  # as torch has them
        special = {0: count, 1: "sum", 2: "squared" if self.squared else "square", math.inf: "max", -math.inf: "min"}
        if self.p in special:
            return special[self.p]
        if self.p < 1.001:  # in fp32, anything nearer may be 1
            return "fraction" if self.p > 0 else "inverse"
        if self.p <= 64 and self.dtype != self.real:
            return "rough"
        return "whole" if self.p in range(3, 8) else "power"

    def result_dtypes(self) -> tuple[torch.dtype | None, ...]:
        """The result, then what backward needs beside it, if anything: the norm unrounded, and the number of ties."""
        extras = self.dtype != self.real, self.shares_ties
        return self.dtype, *[self.real if needed and any(self.wanted) else None for needed in extras]

    def as_saved(self, a: _Any, b: _Any) -> tuple[_Any, _Any]:
        """The operands in the order in which they are saved, or back. torch's dist saves them in reverse.

        A checkpoint that mixed our pass with torch's would otherwise get the wrong sign, silently.
        """
        return (a, b) if self.pairs else (b, a)

    def aligned(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        """Views of the operands, or of their gradients, that broadcast against each other."""
        return (a.unsqueeze(-2), b.unsqueeze(-3)) if self.pairs else (a, b)

    def aligned_dims(self, a: Ints, b: Ints) -> tuple[Ints, Ints]:
        """The same for the operands' shapes or strides."""
        return ((*a[:-1], 1, a[-1]), (*b[:-2], 1, *b[-2:])) if self.pairs else (a, b)

    def reduced(self, rank: int) -> Ints:
        return tuple([dim % rank for dim in self.dims])

    def kept_shape(self, shape: Sequence[int]) -> Ints:
        """The broadcast shape with 1 for each reduced dim."""
        reduced = self.reduced(len(shape))
        return tuple(1 if dim in reduced else n for dim, n in enumerate(shape))

    def result_shape(self, shape: Sequence[int]) -> Ints:
        """The result's shape, from the broadcast shape."""
        if self.triangle:
            return (shape[0] * (shape[0] - 1) // 2,)
        reduced = self.reduced(len(shape))
        return tuple([1 if dim in reduced else n for dim, n in enumerate(shape) if self.keepdim or dim not in reduced])
