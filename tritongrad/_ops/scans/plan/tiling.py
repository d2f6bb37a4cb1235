"""How a scan sees its tensors, and the rule that picks its tile and schedule."""

import functools
import math
from typing import Literal, NamedTuple

import torch

from tritongrad._core import layout
from tritongrad._core.layout import PLANS, Dim, Ints, cdiv, extent_for, power_of_two

OUTER, STEP, INNER = range(3)
Workload = Literal["light", "costly", "costly ordered", "ordered", "serial", "complex", "lean complex"]
"""A costly operator takes fp64 or an exponential, and an ordered one joins its runs as a plain sum does.

A serial or complex one has `advance`. The planner calls it lean if only one of its inputs changes from step to step.
"""

# The numbers were measured on an H100 and an H200. Tile sizes are powers of two.
SMALL, SMALL_LENGTH = 1 << 21, 8192
"""Up to so many elements and steps, the host sets the pace. `GENERAL` tiles then serve any sizes and strides."""
SERIAL_TILES = 32
"""Walking this many tiles takes less time than the two more launches that chunks need. Looking back needs one."""
PROGRAMS = 8192
"""How many programs the chunks of rows should make. Columns, which carry a state for each line, make a quarter."""
LOOKS_BACK = torch.version.hip is None
"""That one program sees another's notes while both run has been tested on NVIDIA's GPUs alone."""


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
    registers: int | None = None
    """A limit for each thread. Without one the assembler picks its own, and may spill to reach it."""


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
_MANY_COMPLEX, _COMPLEX_CHUNK = (1536, ScanShape(512, 4, 128)), ScanShape(1024, 8, 128)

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
    "costly ordered columns": _rule(_MANY_COLUMNS, (128, ScanShape(2048, 8, 32, 2, ahead=True)), chunks=_COLUMN_CHUNK),
    # Flags of resets are too narrow for Triton's stages, so they are loaded ahead.
    "packed costly columns": _rule(_MANY_COLUMNS, (128, ScanShape(2048, 8, 32, 2, ahead=True)), chunks=_COLUMN_CHUNK),
    "packed costly ordered columns": _rule(
        _MANY_COLUMNS, (128, ScanShape(2048, 8, 32, ahead=True, registers=128)), chunks=_COLUMN_CHUNK
    ),
    "packed ordered columns": _rule(
        _MANY_COLUMNS,
        (512, ScanShape(1024, 8, 32, ahead=True)),
        (128, ScanShape(4096, 8, 32, 2, ahead=True)),
        chunks=_COLUMN_CHUNK,
    ),
    "packed ordered half columns": _rule(
        _MANY_COLUMNS, (128, ScanShape(4096, 16, 32, 2, ahead=True)), chunks=_COLUMN_CHUNK
    ),
    # A serial operator moves more tensors, and holds fewer states.
    "serial rows": _rule((384, ScanShape(2048, 8)), (192, _LONG_ROW), chunks=_LONG_ROW),
    "packed serial rows": _rule(
        (1536, ScanShape(512, 8, registers=72)), (384, ScanShape(1024, 8)), (192, _LONG_ROW), chunks=_LONG_ROW
    ),
    "serial short rows": _rule((1536, ScanShape(256, 8)), (192, ScanShape(512, 8))),
    "serial columns": _rule(
        _MANY_COLUMNS,
        (256, ScanShape(2048, 8, 64, 2, ahead=True)),
        (128, ScanShape(2048, 8, 32, 2, ahead=True)),
        chunks=ScanShape(2048, 8, 32, 2),
    ),
    "serial half columns": _rule(
        _MANY_COLUMNS, (256, ScanShape(4096, 8, 64, 2, ahead=True)), _FEW_COLUMNS, chunks=ScanShape(2048, 4, 128, 4)
    ),
    # Joining two complex runs is dear, so they are as long as the registers allow.
    "complex rows": _rule((1536, ScanShape(256, 8)), (384, ScanShape(1024, 8)), (192, ScanShape(2048, 8))),
    "complex columns": _rule(_MANY_COMPLEX, (128, ScanShape(1024, 8, 32, ahead=True)), chunks=_COMPLEX_CHUNK),
    "lean complex columns": _rule(_MANY_COMPLEX, (128, ScanShape(2048, 16, 32, ahead=True)), chunks=_COMPLEX_CHUNK),
    "complex mixed": _rule((192, ScanShape(1024, 4, 32))),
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


class ScanTile(NamedTuple):
    extents: Ints
    shape: ScanShape
    schedule: Literal["whole", "chunks", "look back"] = "whole"


# The lines of a small scan are all outer. Each tile has the axis that neighbouring threads walk.
GENERAL = {
    "short lines": (ScanTile((128, 4, 1), ScanShape(512, 4)), OUTER),
    "columns": (ScanTile((32, 64, 1), ScanShape(2048, 8)), OUTER),
    "short rows": (ScanTile((4, 128, 1), ScanShape(512, 4)), STEP),
    "rows": (ScanTile((1, 1024, 1), ScanShape(1024, 4)), STEP),
}


def general_name(lines: int, length: int, inners: int) -> str:
    """The entry of `GENERAL` for a small scan."""
    if lines <= 512:  # all run at once, however little of its tile each fills
        return "rows"
    if length <= 16:
        return "short lines"
    return "columns" if inners >= 8 else "short rows" if length <= 512 else "rows"


class LayoutKey(NamedTuple):
    """All that the tile and the compiled kernel depend on in a `Space`, and so their cache key."""

    sizes: Ints
    """Rounded up."""
    axes: Ints
    """For each set of strides, the axis along which it is fastest ..."""
    vectors: Ints
    """... and how many elements one access can move there. 0 if it stands still along the first set's axis."""
    ranks: Ints
    """How many dims make the outer and the inner axis."""
    wide: bool
    constant: Ints = ()
    """The sets of strides that stand still from step to step."""


class Space(NamedTuple):
    """A tensor as outer x length x inner, with one set of strides for each distinct layout. The first is row-major."""

    outer: list[Dim]
    step: Dim
    inner: list[Dim]

    def layout_key(self) -> LayoutKey:
        outer, step, inner = self
        dims = [outer[0], step, inner[0], *outer[1:], *inner[1:]]
        axes: list[int] = []
        vectors = []
        for strides in range(len(step.strides)):
            if strides and dims[axes[0]].size > 1 and dims[axes[0]].strides[strides] == 0:
                # It is broadcast, and so too small to have a say in the tile.
                along = (outer, [step], inner)[axes[0]]
                axes.append(axes[0])
                vectors.append(int(axes[0] == OUTER or any(dim.strides[strides] for dim in along)))
                continue
            axis = layout.fastest(dims[:3], strides)
            axes.append(axis if axis is not None else INNER if inner[0].size > 1 else STEP)
            vectors.append(layout.vector_width(dims, axes[-1], strides))
        sizes = map(layout.rounded_up, (layout.count(outer), step.size, layout.count(inner)))
        constant = tuple([at for at, stride in enumerate(step.strides) if stride == 0 and step.size > 1])
        ranks = len(outer), len(inner)
        return LayoutKey(tuple(sizes), tuple(axes), tuple(vectors), ranks, layout.needs_wide(dims), constant)


def space_of(shape: Ints, dim: int, layouts: list[Ints]) -> Space:
    dims = layout.dims_of(shape, *layouts)
    at = len(shape) - 1 - dim
    inner, outer = layout.collapse(dims[:at], len(layouts)), layout.collapse(dims[at + 1 :], len(layouts))
    # An input may be fastest along any dim, as channels-last is. Lines are independent, so that dim can lead the outer.
    written = inner[0] if inner[0].size > 1 else dims[at]
    for strides in range(1, len(layouts)):
        movable = [*outer, *inner[1:]]
        fastest = layout.fastest([dims[at], inner[0], *movable], strides)
        if fastest is not None and fastest >= 2 and written.strides[strides]:
            lead = movable[fastest - 2]
            outer = [lead, *(each for each in outer if each is not lead and each.size > 1)]
            inner = [each for each in inner if each is not lead]
            break
    # A lone step gets no stride, so that the masked steps beside it are as aligned as it is.
    return Space(outer, layout.collapse([dims[at]], len(layouts))[0], inner)


def rule_name(key: LayoutKey, workload: Workload, itemsize: int, packed: bool) -> str:
    """The entry of `RULES` for this scan."""
    (_, length, inners), axes, odd = key.sizes, key.axes, [0 < vector < 4 for vector in key.vectors]
    costly, half = "costly" in workload, "half " * (itemsize < 4)
    if "complex" in workload:
        columns = set(axes) == {INNER} and inners >= 32
        return "complex rows" if set(axes) == {STEP} else f"{workload} columns" if columns else "complex mixed"
    if set(axes) == {STEP}:
        if workload == "serial":
            usual = "serial short rows" if length <= 512 else "packed serial rows" if packed else "serial rows"
            return "odd rows" if any(odd) or itemsize == 8 else usual
        dear = (costly and itemsize < 4) or (length > 512 and (costly or itemsize < 4))
        if (costly and itemsize == 8) or (dear and any(odd)):
            return "odd rows"
        if costly:
            return f"costly {half}rows"
        return "light rows" if itemsize < 4 or length <= 512 else "rows"
    if set(axes) == {INNER}:
        if inners <= 4:
            return "thin columns"
        if length <= 8 or itemsize == 8:
            return "columns"
        name = "odd columns" if odd[0] else f"{half}columns"
        return next(
            each for each in [f"packed {workload} {name}"] * packed + [f"{workload} {name}", name] if each in RULES
        )
    if axes[0] == STEP:
        return "crossed rows"
    return "crossed lines" if OUTER in axes else "odd crossed columns" if odd[0] else "crossed columns"


def _fit(shape: ScanShape, key: LayoutKey, workload: Workload, itemsize: int) -> ScanTile:
    """Every layout gets whole memory sectors, and what is left of the tile goes to the steps."""
    costly = "costly" in workload
    if itemsize == 16:
        # In shared memory, the two parts of neighbouring lines would fall into one bank.
        shape = ScanShape(shape.elements // 2, shape.run // 2, shape.width, ahead=shape.stages > 1)
    elif itemsize == 8 and "complex" not in workload:  # else registers or shared memory run out
        shape = shape._replace(ahead=False)
        if shape.elements * shape.stages > 2048:
            shape = shape._replace(elements=shape.elements // 2, vector=min(shape.vector, 2))
        if costly and set(key.axes) != {STEP}:  # the time to compile goes with the square of the run
            shape = shape._replace(elements=min(shape.elements, 512), run=min(shape.run, 4), vector=1, stages=1)
    sizes, fast, written = key.sizes, set(key.axes), key.axes[0]
    budget, least = min(shape.elements, layout.MAX_TILE), [32, 32, 32]
    if written != STEP or (len(fast) > 1 and not costly):
        least[written] = layout.whole_sectors(itemsize)
    extents = [extent_for(sizes[axis], shape.width, least[axis]) if axis in fast - {STEP} else 1 for axis in range(3)]
    run = min(shape.run, power_of_two(sizes[STEP]), max(budget // 4, 1))
    while math.prod(extents) * run > budget:
        extents[extents.index(max(extents))] //= 2
    for axis in (STEP, INNER):
        room = extents[axis] * budget // math.prod(extents)
        extents[axis] = max(extents[axis], extent_for(sizes[axis], room, least[axis]))
    extents[OUTER] *= budget // math.prod(extents)
    return ScanTile(tuple(extents), shape._replace(run=min(run, extents[STEP])))


def _looking_back(odd: bool, workload: Workload, itemsize: int, packed: bool) -> ScanTile:
    """Its tile lies in one line. Runs of 32 take twice as long to compile, and gain over 3% only in a packed sum."""
    costly, ordered = "costly" in workload, workload == "ordered"
    if odd and (costly or itemsize < 4):
        steps, run = 2048, 8
    elif ordered and packed and not odd:
        steps, run = 4096, 32
    else:
        steps, run = 4096 if (ordered or odd or itemsize < 4) and not costly else 2048, 16
    if itemsize >= 8:
        steps, run = (2048, 8) if itemsize == 8 else (1024, 4)
    steps = min(steps, layout.MAX_TILE)
    return ScanTile((1, steps, 1), ScanShape(steps, max(min(run, steps // 4), 1)), "look back")


@functools.lru_cache(PLANS)
def tile_for(key: LayoutKey, workload: Workload, itemsize: int, packed: bool) -> ScanTile:
    """`itemsize` is the first input's, or a complex state's, and `packed` says whether there are resets."""
    rule = RULES[rule_name(key, workload, itemsize, packed)]
    for enough, shape in rule.shapes:
        tile = _fit(shape, key, workload, itemsize)
        outers, tiles, inners = map(cdiv, key.sizes, tile.extents)
        if tiles == 1:  # there is no other tile to have in flight
            return tile._replace(shape=tile.shape._replace(stages=1))
        if outers * inners >= enough:
            return tile
    if LOOKS_BACK and set(key.axes) == {STEP} and key.sizes[INNER] == 1 and tiles > SERIAL_TILES // 4:
        return _looking_back(any(0 < vector < 4 for vector in key.vectors), workload, itemsize, packed)
    if tiles <= SERIAL_TILES:
        return tile
    # The tile past a chunk is another program's, so none is loaded ahead.
    return _fit(rule.chunks._replace(ahead=False), key, workload, itemsize)._replace(schedule="chunks")


def chunk_tiles(tile: ScanTile, programs: int, tiles: int) -> int:
    """How many of a line's `tiles` one program takes, where whole lines would make so many `programs`."""
    if tile.schedule != "chunks":
        return tiles if tile.schedule == "whole" else 1
    wanted = PROGRAMS // (1 if tile.extents[OUTER] * tile.extents[INNER] == 1 else 4)
    return cdiv(tiles, cdiv(tiles, cdiv(tiles, max(cdiv(wanted, programs), 2))))
