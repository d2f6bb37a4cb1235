"""When cdist and pdist go to tensor cores, and in what tiles. Measured on an H200."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tritongrad._core.layout import broadcast, cdiv, power_of_two
from tritongrad._ops.distances.reference.problem import Problem


@dataclass(frozen=True)
class Tile:
    """It must fit the 99 KiB of shared memory that smaller cards have."""

    rows: int
    others: int
    columns: int
    warps: int
    stages: int

    def fitted(self, width: int) -> "Tile":
        return replace(self, columns=min(self.columns, max(power_of_two(width), 16)))


LEAST_TERMS, LEAST_ROWS, LEAST_WIDTH = 1 << 28, 32, 16
"""A smaller problem is done sooner by direct differences, which need fewer launches."""
DISTANCES, SLOPES = Tile(128, 64, 32, 4, 3), Tile(64, 64, 128, 4, 2)
PROGRAMS = 512
"""A gradient is split until it has about this many."""
PADDING = 128
"""Rows are padded to a multiple of this, which every tile divides."""


def suits(problem: Problem, a: Tensor, b: Tensor) -> bool:
    if not (problem.products and problem.p == 2 and problem.real == torch.float32):
        return False
    (n, width), m, batches = a.shape[-2:], b.shape[-2], math.prod(broadcast(a.shape[:-2], b.shape[:-2]) or ())
    # Direct differences skip half of a triangle, and tensor cores must read its gradient without vectors.
    terms = batches * n * m * width // (4 if problem.triangle else 1)
    return min(n, m) >= LEAST_ROWS and width >= LEAST_WIDTH and terms >= LEAST_TERMS


def share(others: int, programs: int) -> int:
    """How many of the `others` one split of a gradient takes, where a split has so many `programs`."""
    return cdiv(others, PADDING * max(PROGRAMS // programs, 1)) * PADDING
