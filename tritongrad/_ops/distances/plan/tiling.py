"""The tile rules: first for direct differences, and then for tensor cores.

Dims are in memory order, with strides for both operands and then TARGET.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from tritongrad._core import layout
from tritongrad._core.layout import Dim, cdiv, extent_for, power_of_two
from tritongrad._ops.distances.reference.problem import Problem, batch_shape

Capability = tuple[int, int] | None
"""That of an NVIDIA card, or None for any other device."""

TARGET = 2
"""The operand that a kernel writes, after the two that it subtracts. It reduces wherever this one stands still."""

# Measured on an H100 and an H200. Tile sizes are powers of two.
TILE, OUTER_TILE, OUTER_DEPTH, WARPS = 2048, 4096, 16, 4
SMALL, SMALL_PAIRS = 4 << 20, 16 << 20
"""Under so many bytes of differences, or for pairs of any one tensor, a few general tiles serve all sizes."""
PROGRAMS = 2048
"""A reduction with few outputs is split until it has about this many programs ..."""
SERIAL_TILES = 8
"""... but each keeps at least this many tiles."""
LONGEST_WALK = 512
"""Even a busy GPU splits a sum of more tiles. Like terms round alike, which over this many moves a root by 6e-6."""
CACHED = 1 << 21
"""An operand with fewer elements stays in L2 however it is walked."""


class NormTile(NamedTuple):
    extents: dict[int, int]
    """For up to three dims, by their place."""
    warps: int
    streaming: bool = True
    """Whether memory sets the pace. An outer product needs its registers for arithmetic."""


def size_of(dims: list[Dim], operand: int) -> int:
    return layout.count(dim for dim in dims if dim.strides[operand])


def _filled(extents: dict[int, int], grow: list[int], dims: list[Dim], budget: int, least: int = 32) -> dict[int, int]:
    while math.prod(extents.values()) > budget:
        extents[max(extents, key=extents.__getitem__)] //= 2
    for at in grow:
        room = extents[at] * budget // math.prod(extents.values())
        # The last axis takes all that is left, so that small shapes share the kernels of large ones.
        extents[at] = (
            room if at == grow[-1] else max(extents[at], extent_for(dims[at].size, room, least if at == 0 else 32))
        )
    return extents


def _outer_product(dims: list[Dim], sides: list[int]) -> NormTile:
    """Each loaded value is used along the other operand's axis, so both of those `sides` must be long."""
    budget, warps = min(OUTER_TILE, layout.MAX_TILE), WARPS
    extents = {}
    for at in [at for at in range(len(dims)) if at not in sides][:1]:
        # A short reduced dim is left to the loop: inside the tile it would cost shuffles for every output.
        short = dims[at].size <= 4 and not dims[at].strides[TARGET]
        extents[at] = 1 if short else extent_for(dims[at].size, OUTER_DEPTH)
    if math.prod(extents.values()) <= 4:
        budget, warps = max(budget // warps, 1), 1  # with so little to share, barriers cost more than they save
    side = max(math.isqrt(budget // math.prod(extents.values())), 1)
    extents.update({at: extent_for(dims[at].size, 1 << side.bit_length() - 1) for at in sides})
    return NormTile(_filled(extents, sides, dims, budget), warps, streaming=False)


def _streaming(dims: list[Dim], larger: int, itemsize: int, elements: int) -> NormTile:
    budget, warps = elements // (2 if itemsize == 8 else 1), WARPS
    total, outputs = layout.count(dims), size_of(dims, TARGET)
    if outputs == 1 and total * itemsize < SMALL:  # a few programs at most, which wait for one tile after another
        budget, warps = budget * 2, warps * 2
    budget = min(budget, layout.MAX_TILE)
    # An operand that moves along the fastest dim is fetched as often as the largest, whatever its own size.
    busy = [k for k, stride in enumerate(dims[0].strides) if stride or size_of(dims, k) * 16 >= total]
    fast = list(dict.fromkeys([0, *(at for k in busy if (at := layout.fastest(dims, k)) is not None)]))[:3]
    others = [at for at in range(len(dims)) if at not in fast]
    # Summing down columns across threads costs more than a short walk does. It is worth that only to make more
    # programs, and so fewer partial results.
    depth = min(power_of_two(cdiv(budget * PROGRAMS, 2 * outputs)), 8) if dims[0].strides[TARGET] else 0
    if depth == 1 and dims[0].size >= 32:
        others = [at for at in others if dims[at].strides[TARGET]]
    grow = [*fast, *others][:3]
    extents = {at: extent_for(dims[at].size, 32) if at in fast else 1 for at in grow}
    for at in [at for at in grow if not dims[at].strides[TARGET]][:1]:
        extents[at] = max(extents[at], extent_for(dims[at].size, depth))

    read = [larger, 1 - larger] if size_of(dims, 1 - larger) == total else [larger]
    if any(layout.vector_width(dims, layout.fastest(dims, k) or 0, k, 8) * itemsize < 8 for k in read):
        rows = not dims[0].strides[TARGET] and len(fast) == 1 and len(grow) > 1 and dims[grow[1]].strides[TARGET]
        if rows and dims[0].size > 8 and total <= 4096 * outputs and outputs >= 8 * PROGRAMS:
            # Many short rows. One warp walks a few, so that each thread has many terms for its share of the shuffles.
            extents = {0: min(max(power_of_two(dims[0].size) // 8, 4), 64), grow[1]: 1}
            return NormTile(_filled(extents, grow[1:2], dims, min(256, budget)), 1)
        warps *= 2  # every narrow access needs an address of its own, so a thread can keep fewer in flight
    return NormTile(_filled(extents, grow, dims, budget, layout.whole_sectors(itemsize)), warps)


def tile_for(dims: list[Dim], larger: int, itemsize: int) -> NormTile:
    """`larger` is the operand by which `dims` are ordered."""
    sizes = [dim.size for dim in dims]
    if sizes == [1]:
        # No access moves along this dim, so Triton would give every thread a whole tile of it, on which ptxas stalls.
        return NormTile({0: 1}, 1)
    apart = [
        max((at for at, dim in enumerate(dims) if not dim.strides[1 - side]), key=sizes.__getitem__, default=None)
        for side in (0, 1)
    ]
    sides = sorted({at for at in apart if at is not None and sizes[at] >= 8})
    if len(sides) == 2:
        return _outer_product(dims, sides)
    if sizes[0] in (3, 5, 6, 7) and not dims[0].strides[TARGET] and dims[1:] and dims[1].strides[TARGET]:
        # So few terms are left to the loop. Inside the tile, each of their threads would take the root of the sum.
        tile = _streaming(dims[1:], larger, itemsize, TILE // 2)
        return tile._replace(extents={at + 1: extent for at, extent in tile.extents.items()})
    return _streaming(dims, larger, itemsize, TILE)


def leading_dim(dims: list[Dim], tiles: list[int]) -> int:
    """The dim to go through first, so that an operand too large for L2 is used again at once. Here dims end fastest."""
    reread = [
        (size, at)
        for operand in range(len(dims[0].strides))
        if operand != TARGET and (size := size_of(dims, operand)) >= CACHED
        for at, dim in enumerate(dims)
        if tiles[at] > 1 and not dim.strides[operand]
    ]
    return max(reread)[1] if reread else len(dims) - 1


@dataclass(frozen=True)
class ProductTile:
    """A tile on tensor cores. It must fit the 99 KiB of shared memory that smaller cards have."""

    rows: int
    others: int
    columns: int
    warps: int
    stages: int

    def fitted(self, width: int) -> "ProductTile":
        return replace(self, columns=min(self.columns, max(power_of_two(width), 16)))


LEAST_TERMS, LEAST_ROWS, LEAST_WIDTH = 1 << 28, 32, 16
"""A smaller problem is done sooner by direct differences, which need fewer launches."""
FORWARD_TILE, BACKWARD_TILE = ProductTile(128, 64, 32, 4, 3), ProductTile(64, 32, 128, 4, 3)
PRODUCT_PROGRAMS = 512
"""A gradient is split until it has about this many programs."""
ANCHORS = 64
"""The most points from which rows in classes are measured. The kernels' sample has no more."""
PADDING = 128
"""Rows are padded to a multiple of this, which every tile divides."""


def uses_tensor_cores(problem: Problem, a: Tensor, b: Tensor) -> bool:
    if not (problem.products and problem.p == 2 and problem.real == torch.float32):
        return False
    (n, width), m, batches = a.shape[-2:], b.shape[-2], math.prod(batch_shape(a, b))
    # Direct differences skip half of a triangle, and tensor cores must read its gradient without vectors.
    terms = batches * n * m * width // (4 if problem.triangle else 1)
    return min(n, m) >= LEAST_ROWS and width >= LEAST_WIDTH and terms >= LEAST_TERMS


def multiplies_in_registers(capability: Capability) -> bool:
    """Hopper's tensor cores read from shared memory. Those of other cards need room in registers for their operands."""
    return capability is not None and capability[0] != 9


def for_gradient(width: int, transposed: bool, capability: Capability) -> ProductTile:
    """If `transposed`, the incoming gradient is read across the rows of its side, which is quicker in longer steps."""
    tile = BACKWARD_TILE.fitted(width)
    return replace(tile, others=64, stages=2) if transposed and not multiplies_in_registers(capability) else tile


def anchor_count(rows: int) -> int:
    """For the `rows` of the shorter side. Each anchor costs as much as a few more rows, and leaves fewer repairs."""
    return min(2 * math.isqrt(rows), ANCHORS)


def rows_per_split(others: int, programs: int) -> int:
    """How many of the `others` one split of a gradient takes, where a split has so many `programs`."""
    return cdiv(others, PADDING * max(PRODUCT_PROGRAMS // programs, 1)) * PADDING
