"""The numbers behind the tile rules.

Planners are pure functions of a layout and a `Tuning`. There is no autotuning: it would delay the first call, break
graph capture and change the order of sums between runs. Tests swap `current` so that small inputs reach every schedule.
"""

from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class Tuning:
    """The defaults were measured on an H100. Tile sizes are powers of two."""

    max_tile: int = 1 << 16
    """No tile has more elements."""
    wide: bool = False
    """Use 64-bit offsets even where 32 bits would do."""
    vector_bytes: int = 16

    copy_bytes: int = 8192
    copy_warps: int = 4
    transpose_side: int = 64

    row_tile: int = 1024
    row_run: int = 8
    column_tile: int = 2048
    column_width: int = 256
    column_run: int = 8
    column_vector: int = 2
    scan_stages: int = 1
    scan_busy: int = 512
    """A scan with fewer programs than this cuts its axis into chunks ..."""
    scan_serial_tiles: int = 16
    """... unless each program has at most this many tiles to walk."""
    scan_programs: int = 2048
    """How many programs the chunks should make."""

    norm_tile: int = 2048
    norm_outer_tile: int = 4096
    norm_outer_depth: int = 16
    norm_warps: int = 4
    norm_programs: int = 2048
    """A reduction with few outputs is split until it has about this many programs ..."""
    norm_serial_tiles: int = 8
    """... but each keeps at least this many tiles."""


current = Tuning()
