"""The tile rules of knn, measured on an H200. A tile must fit the 99 KiB of shared memory that smaller cards have."""

import math
from dataclasses import dataclass, replace

from tritongrad._core.layout import cdiv, power_of_two
from tritongrad._ops.distances.plan.tiling import Capability, multiplies_in_registers


@dataclass(frozen=True)
class Tile:
    """Of a search."""

    queries: int
    groups: int
    warps: int
    columns: int = 1
    """How many one step takes."""
    stages: int = 1
    """How many steps of the inner loop have their loads under way at once."""


FEW_COLUMNS = 8
"""Up to this width, a thread takes a whole pair by direct differences."""
POINTS, NARROW, WIDE = Tile(8, 128, 1), Tile(4, 128, 1), Tile(8, 128, 1, 2, 2)
"""For direct differences: up to 4 columns, up to FEW_COLUMNS, and beyond."""
HELD, STREAMED = Tile(128, 64, 4, 64, 3), Tile(64, 128, 4, 32, 3)
"""On tensor cores: where the queries are one chunk of columns, and where they are more."""
RANKED, RANKED_COLUMNS = 32, 16
"""The tile in which one query meets its candidates."""
GROUP, CONTEST = 32, 8
"""The most rows in a group, and how many terms the ranking takes in the time of one group's contest in the search."""
MOST_BOUNDS = 1024
"""A search on tensor cores keeps at most so many groups."""
SPARE = 3
"""A search on tensor cores keeps at least so many more groups than k, so that their bound clears the k-th distance."""
AGAIN_QUERIES, AGAIN_TERMS = 32, 1 << 31
"""Below either, a search on tensor cores is not followed by one by differences. Queries in doubt rank every row."""
WARPS = 1024
"""The rows are split until so many warps have work ..."""
MERGED, LEAST_SPAN = 4096, 1024
"""... but a query has at most so many candidates from its splits, each of which has at least so many rows."""
LEAST_QUERIES, LEAST_TERMS = 8, 1 << 26
"""Below either, ranking every row is quicker than searching first."""
COUNTED = 1 << 28
"""Backward sorts the pairs by counting, while that takes at most so many comparisons."""
CHUNK = 64
"""How many pairs of one row are summed beforehand, in backward."""


def searches(batches: int, queries: int, rows: int, width: int, k: int) -> bool:
    terms = batches * queries * rows * max(width, RANKED_COLUMNS)
    return queries >= LEAST_QUERIES and terms >= LEAST_TERMS and rows >= 8 * k


def suits_products(width: int, needed: int) -> bool:
    return width > FEW_COLUMNS and needed + SPARE <= MOST_BOUNDS


def searches_again(batches: int, queries: int, rows: int, width: int) -> bool:
    return queries >= AGAIN_QUERIES and batches * queries * rows * width >= AGAIN_TERMS


def spare(needed: int) -> int:
    """Farther neighbours lie closer together, so more of them need more spare groups. Those only fill free slots."""
    return min(max(needed // 8, SPARE), slots(needed + SPARE) - needed)


def product_error(width: int, capability: Capability) -> float:
    """A bound on the error of a squared distance from tensor cores, as a share of |x|^2 + |y|^2.

    Each instruction sums 16 products and truncates them, and the halves and the squares add a little. Before sm_90 an
    instruction keeps one bit less and truncates its sum twice. Other makes of card get that larger bound too.
    """
    error = (3 * cdiv(width, 16) + 6) * 2.0**-21
    return error if capability is not None and capability >= (9, 0) else 3 * error


def slots(count: int) -> int:
    """Room to keep so many."""
    return 1 if count == 1 else max(power_of_two(count), 4)


def splits(warps: int, rows: int, k: int) -> int:
    """Where one split has so many `warps`."""
    return max(min(WARPS // warps, MERGED // k, rows // LEAST_SPAN), 1)


def largest_group(rows: int, width: int, k: int) -> int:
    """For the `rows` of one split. Larger groups make the search cheaper, and the ranking dearer."""
    return max(min(GROUP, math.isqrt(CONTEST * rows // (k * width))), 1)


def for_differences(width: int, kept: int, itemsize: int) -> Tile:
    tile = POINTS if width <= 4 else NARROW if width <= FEW_COLUMNS else WIDE
    if itemsize == 8 or kept > 32:  # for the registers
        return replace(tile, queries=max(min(tile.queries // 2, 4096 // (itemsize * slots(kept))), 1))
    return tile


def for_products(width: int, kept: int, capability: Capability) -> Tile:
    tile = replace(HELD, columns=max(power_of_two(width), 16)) if width <= HELD.columns else STREAMED
    if kept > 32:  # for the registers
        return replace(tile, queries=min(64, 16384 // slots(kept)), groups=64)
    return replace(tile, queries=128, groups=64, warps=8) if multiplies_in_registers(capability) else tile
