"""The numbers behind the tile rules.

Planners are pure functions of a layout and a `Tuning`. There is no autotuning: it would delay the first call, break
graph capture and change the order of sums between runs. Tests swap `current` so that small inputs reach every schedule.
"""

from dataclasses import dataclass
from typing import NamedTuple


class ScanShape(NamedTuple):
    """One way to tile a scan."""

    elements: int
    run: int
    """How many consecutive steps a thread takes."""
    width: int = 1
    """How many neighbouring lines the tile spans, where those are what is contiguous."""
    vector: int = 1
    """How many of them a thread takes."""
    stages: int = 1
    """How many tiles are in flight at once."""


@dataclass(frozen=True, eq=False)
class Tuning:
    """The defaults were measured on an H200. Tile sizes are powers of two."""

    max_tile: int = 1 << 16
    """No tile has more elements."""
    wide: bool = False
    """Use 64-bit offsets even where 32 bits would do."""
    vector_bytes: int = 16

    copy_bytes: int = 8192
    copy_warps: int = 4
    transpose_side: int = 64

    # A scan takes the first shape of its list that keeps the GPU busy. If none does, it cuts its axis into chunks.
    rows: tuple[ScanShape, ...] = (ScanShape(1024, 8), ScanShape(2048, 16), ScanShape(4096, 16))
    costly_rows: tuple[ScanShape, ...] = (ScanShape(512, 16), ScanShape(1024, 16), ScanShape(4096, 16))
    """For short rows, and where arithmetic is dear beside memory: one warp, and so no barriers."""
    columns: tuple[ScanShape, ...] = (ScanShape(1024, 4, 256, 2), ScanShape(2048, 4, 32, 4, 3))
    thin_columns: tuple[ScanShape, ...] = (ScanShape(512, 4, 4), ScanShape(2048, 4, 4))
    crossed: tuple[ScanShape, ...] = (ScanShape(2048, 8, 32, 2), ScanShape(2048, 8, 32, 2, 3))
    """For an input and an output that are contiguous along different axes."""
    column_chunks: ScanShape = ScanShape(2048, 8, 256, 2)  # noqa: RUF009 (a tuple)
    scan_busy: int = 3 << 18
    """How many elements in flight keep the GPU busy."""
    scan_serial_tiles: int = 32
    """Walking this many tiles takes less time than the two more launches that chunks need."""
    scan_programs: int = 8192
    """How many programs the chunks of rows should make. Columns, which carry a state for each line, make a quarter."""

    norm_tile: int = 2048
    norm_outer_tile: int = 4096
    norm_outer_depth: int = 16
    norm_warps: int = 4
    norm_programs: int = 2048
    """A reduction with few outputs is split until it has about this many programs ..."""
    norm_serial_tiles: int = 8
    """... but each keeps at least this many tiles."""


current = Tuning()
