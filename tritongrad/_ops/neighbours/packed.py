"""The launches that turn the offsets of packed clouds into bounds that other kernels can trust."""

from collections.abc import Sequence

import torch

from tritongrad._core.builder import PlanBuilder
from tritongrad._core.layout import cdiv
from tritongrad._ops.neighbours.kernels.clouds import offsets_kernel, ranges_kernel

BLOCK = 256
"""How many offsets or queries a program takes at a time."""


def plan_offsets(builder: PlanBuilder, offsets: Sequence[int], rows: Sequence[int], clouds: int) -> int:
    """The int32 buffer, sides x (clouds + 1), of what `rising` makes of each side's `offsets` into its `rows`."""
    rising = builder.buffer((len(offsets), clouds + 1), torch.int32)
    builder.launch(offsets_kernel, len(offsets), (*offsets, rising), tuple(rows), clouds + 1, BLOCK=BLOCK)
    return rising


def plan_ranges(builder: PlanBuilder, rising: int, queries: int, clouds: int) -> int:
    """The int32 buffer, queries x 2, of where each query's cloud starts and ends in y, from both sides' offsets."""
    ranges = builder.buffer((queries, 2), torch.int32)
    builder.launch(ranges_kernel, cdiv(queries, BLOCK), (rising, ranges), queries, clouds, BLOCK=BLOCK)
    return ranges
