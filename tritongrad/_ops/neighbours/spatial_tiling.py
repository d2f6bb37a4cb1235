"""The tile rules of the spatial search, and the sizes at which it beats meeting every pair. Measured on an H200."""

import math
from dataclasses import dataclass

from tritongrad._core.layout import cdiv


@dataclass(frozen=True)
class Tile:
    """Of a search of the tree."""

    leaf: int
    """How many rows a leaf has."""
    slots: int
    """How many neighbours a thread keeps."""
    resumes: bool
    """Whether k is more than that."""
    deep: bool
    """Whether the stack needs 64 bits."""


FAN = 4
"""The children of a node. One access reads a field of all four, and the kernels' bit arithmetic is written for that."""
LANES = 32
"""The queries of a program, which is one warp. There must be at least 32."""
LEAF, SLOTS = 16, 32
"""The fields of a tile. More slots would spill registers."""
SHALLOW = 32 // FAN
"""The stack for so many levels fits in 32 bits."""
KEYED, GATHERED, SUBTREE_LEVELS = 256, 32, 5
"""While the tree is built, a program takes so many rows, so many leaves, or so many levels of nodes."""
ROUNDS, SLOW_SHARE = 256, 64
"""A query is slow after so many rounds, and more for a large k, and one more for every so many leaves of its cloud."""
HELPING = 4096
"""At least so many slow queries get a warp each."""
MOST_COLUMNS = 4
LEAST_ROWS, LEAST_SAVING = 256, 280_000
"""The rows of a cloud, and the nanoseconds of the launches and sorts that a tree costs however small it is."""


def serves(width: int, p: float) -> bool:
    """Boxes say little below p = 1, and a huge p makes the error of a distance too large to bound."""
    return 0 < width <= MOST_COLUMNS and (1 <= p <= 64 or p == math.inf)


def pays(queries: int, rows: int, cloud_rows: int, k: int) -> bool:
    """For so many `queries` and `rows` in all, and so many rows in each cloud. The estimates are in nanoseconds."""
    ranking = 0.8 + 0.9 * (k - 1) * min(math.sqrt(cloud_rows / 8192), 1)
    all_pairs = 0.2 * rows + queries * (0.00027 * cloud_rows + ranking)
    tree = 0.33 * (queries + rows) + queries * (0.3 + 0.07 * k)
    return cloud_rows >= LEAST_ROWS and all_pairs - tree >= LEAST_SAVING


def tile_for(k: int, depth: int, itemsize: int) -> Tile:
    searches = cdiv(k, SLOTS * 4 // itemsize)
    slots = cdiv(k, searches)
    return Tile(LEAF, slots if slots <= 2 else cdiv(slots, 4) * 4, searches > 1, depth > SHALLOW)


def turns(k: int) -> tuple[int, int]:
    """How many a round has for inserting rows, and for opening nodes. Among few slots, a row is quickly inserted."""
    return LEAF if k <= 2 else 4, 3


def rounds(cloud_rows: int, k: int) -> int:
    return ROUNDS + k // 4 + cloud_rows // (LEAF * SLOW_SHARE)
