"""The numbers behind the scans' tiles, measured on an H100 and an H200. Tile sizes are powers of two."""

from typing import NamedTuple

SERIAL_TILES = 32
"""Walking this many tiles takes less time than the two more launches that chunks need."""
PROGRAMS = 8192
"""How many programs the chunks of rows should make. Columns, which carry a state for each line, make a quarter."""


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
    """How many tiles are in flight at once, through shared memory."""
    ahead: bool = False
    """Whether the next tile is in flight, in registers."""


class ScanRule(NamedTuple):
    """A scan takes the first shape that makes enough programs. If none does, it cuts its axis into chunks."""

    shapes: tuple[tuple[int, ScanShape], ...]
    """Each with the number of programs that is enough."""
    chunks: ScanShape


def _rule(*shapes: tuple[int, ScanShape], chunks: ScanShape | None = None) -> ScanRule:
    return ScanRule(shapes, chunks or shapes[0][1])


_LONG_ROW = ScanShape(4096, 16)
_ONE_WARP_FIRST = (1536, ScanShape(512, 16)), (768, ScanShape(1024, 16)), (192, _LONG_ROW)
_MANY_COLUMNS, _FEW_COLUMNS = (768, ScanShape(1024, 4, 256, 2)), (128, ScanShape(2048, 4, 32, 4, 3))
_COLUMN_CHUNK = ScanShape(2048, 8, 256, 2)
_HALF_COLUMNS = (256, ScanShape(2048, 4, 128, 4, 3))
_MANY_ODD, _FEW_ODD = (768, ScanShape(1024, 4, 128)), (128, ScanShape(2048, 8, 64, ahead=True))
_FEW_CROSSED = (128, ScanShape(2048, 8, 32, 2, 3))

RULES = {
    # The axis is contiguous. One warp needs no barriers, which suits short rows and dear arithmetic.
    "rows": _rule((768, ScanShape(1024, 8)), (384, ScanShape(2048, 16)), (192, _LONG_ROW), chunks=_LONG_ROW),
    "light rows": _rule(*_ONE_WARP_FIRST, chunks=_LONG_ROW),
    "costly rows": _rule((1536, ScanShape(512, 8)), *_ONE_WARP_FIRST[1:], chunks=_ONE_WARP_FIRST[0][1]),
    "costly half rows": _rule(*_ONE_WARP_FIRST),
    # Where a run cannot be loaded in vectors, or is of dear fp64, it is shorter.
    "odd rows": _rule(
        (3072, ScanShape(256, 8)),
        (256, ScanShape(1024, 8, ahead=True)),
        (128, ScanShape(2048, 8)),
        chunks=ScanShape(1024, 8),
    ),
    # Neighbouring lines are contiguous. Odd sizes allow no vectors, and put rows across the edges of sectors.
    "columns": _rule(_MANY_COLUMNS, _FEW_COLUMNS, chunks=_COLUMN_CHUNK),
    "half columns": _rule(_MANY_COLUMNS, _HALF_COLUMNS, _FEW_COLUMNS, chunks=_COLUMN_CHUNK),
    "odd columns": _rule(_MANY_ODD, (256, ScanShape(2048, 8, 128, 2, ahead=True)), _FEW_ODD),
    # An ordered sum pays for each doubling of the runs in a tile, so it takes longer ones.
    "ordered columns": _rule(_MANY_COLUMNS, (128, ScanShape(2048, 8, 32, 2, 3)), chunks=_COLUMN_CHUNK),
    "ordered half columns": _rule(
        _MANY_COLUMNS, _HALF_COLUMNS, (128, ScanShape(4096, 16, 32, 2, 3)), chunks=_COLUMN_CHUNK
    ),
    "ordered odd columns": _rule(_MANY_ODD, (256, ScanShape(4096, 16, 128, ahead=True)), _FEW_ODD),
    "thin columns": _rule((1536, ScanShape(512, 4, 4)), (384, ScanShape(2048, 4, 4))),
    # An input is contiguous along another axis than the outputs, which get the longer side of the tile.
    "crossed rows": _rule((384, ScanShape(2048, 8, 16, ahead=True)), _FEW_CROSSED),
    "crossed columns": _rule((384, ScanShape(2048, 8, 64)), _FEW_CROSSED),
    "odd crossed columns": _rule((192, ScanShape(2048, 8, 128, ahead=True)), (128, ScanShape(2048, 8, 32))),
    "crossed lines": _rule(
        (768, ScanShape(2048, 1, 64, 2, ahead=True)),
        (384, ScanShape(2048, 8, 32, 2)),
        _FEW_CROSSED,
        chunks=ScanShape(2048, 8, 32, 2),
    ),
}
