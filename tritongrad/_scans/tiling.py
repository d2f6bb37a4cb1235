"""How a scan sees its tensors, and the rule that picks its tile and schedule."""

import math
from typing import NamedTuple

from tritongrad._launch import layout
from tritongrad._launch.layout import Dim, Ints, cdiv, extent_for, power_of_two

OUTER, STEP, INNER = range(3)

# The numbers were measured on an H100 and an H200. Tile sizes are powers of two.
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


class Space(NamedTuple):
    """A tensor as outer x length x inner, with one set of strides for each distinct layout. The first is row-major."""

    outer: list[Dim]
    step: Dim
    inner: list[Dim]

    def sizes(self) -> Ints:
        return layout.count(self.outer), self.step.size, layout.count(self.inner)

    def dims(self) -> list[Dim]:
        """The fastest dim of each axis, then the others."""
        return [self.outer[0], self.step, self.inner[0], *self.outer[1:], *self.inner[1:]]

    def axis(self, strides: int) -> int:
        """The axis along which this layout is fastest."""
        fastest = layout.fastest(self.dims()[:3], strides)
        return fastest if fastest is not None else INNER if self.inner[0].size > 1 else STEP


class ScanTile(NamedTuple):
    extents: Ints
    shape: ScanShape
    chunks: int = 1
    packed: bool = True
    """Whether to use vector accesses where the sizes allow, at the price of more compiled variants."""


def space_of(shape: Ints, dim: int, layouts: list[Ints]) -> Space:
    dims = layout.dims_of(shape, *layouts)
    at = len(shape) - 1 - dim
    inner, outer = layout.collapse(dims[:at], len(layouts)), layout.collapse(dims[at + 1 :], len(layouts))
    # An input may be fastest along any dim, as channels-last is. Lines are independent, so that dim can lead the outer.
    for strides in range(1, len(layouts)):
        movable = [*outer, *inner[1:]]
        fastest = layout.fastest([dims[at], inner[0], *movable], strides)
        if fastest is not None and fastest >= 2:
            lead = movable[fastest - 2]
            outer = [lead, *(each for each in outer if each is not lead and each.size > 1)]
            inner = [each for each in inner if each is not lead]
            break
    # A lone step gets no stride, so that the masked steps beside it are as aligned as it is.
    return Space(outer, layout.collapse([dims[at]], len(layouts))[0], inner)


def rule_name(space: Space, costly: bool, ordered: bool, itemsize: int) -> str:
    """The entry of `RULES` for this scan."""
    _, length, inners = space.sizes()
    axes = [space.axis(strides) for strides in range(len(space.step.strides))]
    odd = [layout.vector_width(space.dims(), axis, strides, 4) < 4 for strides, axis in enumerate(axes)]
    if set(axes) == {STEP}:
        if (costly and itemsize == 8) or (length > 512 and any(odd) and (costly or itemsize < 4)):
            return "odd rows"
        if costly:
            return "costly half rows" if itemsize < 4 else "costly rows"
        return "light rows" if itemsize < 4 or length <= 512 else "rows"
    if set(axes) == {INNER}:
        if inners <= 4:
            return "thin columns"
        if length <= 8 or itemsize == 8:
            return "columns"
        name = "odd columns" if odd[0] else "half columns" if itemsize < 4 else "columns"
        return f"ordered {name}" if ordered else name
    if axes[0] == STEP:
        return "crossed rows"
    return "crossed lines" if OUTER in axes else "odd crossed columns" if odd[0] else "crossed columns"


def _fit(shape: ScanShape, space: Space, costly: bool, itemsize: int) -> ScanTile:
    """Every layout gets whole memory sectors, and what is left of the tile goes to the steps."""
    if itemsize == 8:  # else registers or shared memory run out
        shape = shape._replace(ahead=False)
        if shape.elements * shape.stages > 2048:
            shape = shape._replace(elements=shape.elements // 2, vector=min(shape.vector, 2))
    sizes, budget = space.sizes(), min(shape.elements, layout.MAX_TILE)
    fast = {space.axis(strides) for strides in range(len(space.step.strides))}
    least = [32, 32, 32]
    if space.axis(0) != STEP or (len(fast) > 1 and not costly):
        least[space.axis(0)] = layout.whole_sectors(itemsize)
    extents = [extent_for(sizes[axis], shape.width, least[axis]) if axis in fast - {STEP} else 1 for axis in range(3)]
    run = min(shape.run, power_of_two(sizes[STEP]), max(budget // 4, 1))
    while math.prod(extents) * run > budget:
        extents[extents.index(max(extents))] //= 2
    for axis in (STEP, INNER):
        room = extents[axis] * budget // math.prod(extents)
        extents[axis] = max(extents[axis], extent_for(sizes[axis], room, least[axis]))
    extents[OUTER] *= budget // math.prod(extents)
    return ScanTile(tuple(extents), shape._replace(run=min(run, extents[STEP])))


def tile_for(space: Space, costly: bool, ordered: bool, itemsize: int) -> ScanTile:
    """`costly` and `ordered` are the operator's, and `itemsize` the first input's."""
    rule = RULES[rule_name(space, costly, ordered, itemsize)]

    def fit(shape: ScanShape) -> tuple[ScanTile, int, int]:
        tile = _fit(shape, space, costly, itemsize)
        counts = [cdiv(size, extent) for size, extent in zip(space.sizes(), tile.extents, strict=True)]
        return tile, counts[OUTER] * counts[INNER], counts[STEP]

    for enough, shape in rule.shapes:
        tile, programs, tiles = fit(shape)
        if tiles == 1:  # there is no other tile to have in flight
            return tile._replace(shape=tile.shape._replace(stages=1))
        if programs >= enough:
            return tile
    if tiles <= SERIAL_TILES:
        return tile
    tile, programs, tiles = fit(rule.chunks._replace(ahead=False))  # the tile past a chunk is another program's
    wanted = PROGRAMS // (1 if tile.extents[OUTER] * tile.extents[INNER] == 1 else 4)
    return tile._replace(chunks=cdiv(tiles, cdiv(tiles, max(cdiv(wanted, programs), 2))))
