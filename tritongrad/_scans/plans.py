"""Pure, cached planning for the scan engine: the tile, the schedule and the launches."""

import functools
import math
from typing import NamedTuple

import torch
import triton.language as tl

from tritongrad._runtime import layout
from tritongrad._runtime.launch import Launch
from tritongrad._runtime.layout import PLANS, Dim, Ints, cdiv, divisor, extent_for, power_of_two
from tritongrad._runtime.plan import Plan
from tritongrad._runtime.tiles import triton_type
from tritongrad._runtime.tuning import ScanShape, Tuning
from tritongrad._scans import kernel
from tritongrad._scans.steps import OPERATORS, Operator, Read

OUTER, STEP, INNER = range(3)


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


class Tile(NamedTuple):
    extents: Ints
    shape: ScanShape
    chunks: int = 1
    packed: bool = True
    """Whether to use vector accesses where the sizes allow, at the price of more compiled variants."""


def _space(shape: Ints, dim: int, layouts: list[Ints]) -> Space:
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
    return Space(outer, dims[at], inner)


def _fit(shape: ScanShape, sizes: Ints, fast: set[int], tuning: Tuning) -> Tile:
    """Every layout gets whole memory sectors, and what is left of the tile goes to the steps."""
    budget = min(shape.elements, tuning.max_tile)
    extents = [extent_for(sizes[axis], shape.width) if axis in fast - {STEP} else 1 for axis in (OUTER, STEP, INNER)]
    run = min(shape.run, power_of_two(sizes[STEP]), max(budget // 4, 1))
    while math.prod(extents) * run > budget:
        extents[extents.index(max(extents))] //= 2
    for axis in (STEP, INNER):
        extents[axis] = max(extents[axis], extent_for(sizes[axis], extents[axis] * budget // math.prod(extents)))
    extents[OUTER] *= budget // math.prod(extents)
    return Tile(tuple(extents), shape._replace(run=min(run, extents[STEP])))


def _tile(space: Space, costly: bool, itemsize: int, tuning: Tuning) -> Tile:
    """The tile rule."""
    sizes = space.sizes()
    fast = {space.axis(strides) for strides in range(len(space.step.strides))}
    if fast == {STEP}:
        shapes = tuning.costly_rows if costly or itemsize < 4 or sizes[STEP] <= 512 else tuning.rows
    else:
        shapes = tuning.crossed if fast != {INNER} else tuning.columns if sizes[INNER] > 4 else tuning.thin_columns

    def fit(shape: ScanShape) -> tuple[Tile, int, int]:
        if itemsize == 8 and shape.elements * shape.stages > 2048:  # else registers or shared memory run out
            shape = shape._replace(elements=shape.elements // 2, vector=min(shape.vector, 2))
        tile = _fit(shape, sizes, fast, tuning)
        counts = [cdiv(size, extent) for size, extent in zip(sizes, tile.extents, strict=True)]
        return tile, counts[OUTER] * counts[INNER], counts[STEP]

    for shape in shapes:
        tile, programs, tiles = fit(shape)
        if tiles == 1 or programs * math.prod(tile.extents) * shape.stages >= tuning.scan_busy:
            return tile
    if tiles <= tuning.scan_serial_tiles:
        return tile
    if shapes is tuning.columns:
        tile, programs, tiles = fit(tuning.column_chunks)
    elif shapes is not tuning.rows:
        tile, programs, tiles = fit(shapes[0] if costly or fast != {STEP} else shapes[-1])
    wanted = tuning.scan_programs // (1 if fast == {STEP} else 4)
    return tile._replace(chunks=cdiv(tiles, cdiv(tiles, max(cdiv(wanted, programs), 2))))


def _launch(
    operator: Operator,
    space: Space,
    tile: Tile,
    dtypes: tuple[torch.dtype, ...],
    layouts: Ints,
    writes: Ints,
    reverse: bool,
    phase: tl.constexpr,
    wide: bool,
) -> Launch:
    """`layouts` gives each pointer's set of strides, and `writes` the pointers that take the operator's results."""
    sizes, dims = space.sizes(), space.dims()
    vectors = [1, 1, 1]
    run, lines = tile.shape.run, tile.shape.vector

    def access(pointer: int) -> Ints:
        strides = layouts[pointer]
        axis = space.axis(strides)
        most = min(16 // dtypes[pointer].itemsize, run) if axis == STEP else min(lines, tile.extents[axis])
        vector = layout.vector_width(dims, axis, strides, most) if tile.packed else 1
        vectors[axis] = max(vectors[axis], vector)
        return pointer, strides, axis, vector

    reads = tuple((*access(read.input), read.ahead, read.past_ends) for read in operator.reads)
    stores = tuple(map(access, writes))
    inner_tiles = cdiv(sizes[INNER], tile.extents[INNER])
    return Launch(
        kernel.scan_kernel,
        cdiv(sizes[OUTER], tile.extents[OUTER]) * inner_tiles * tile.chunks,
        dtypes,
        (
            layout.flattened(space.outer),
            layout.flattened(space.inner),
            sizes[STEP],
            space.step.strides,
            divisor(inner_tiles),
            divisor(tile.chunks),
            cdiv(cdiv(sizes[STEP], tile.extents[STEP]), tile.chunks),
        ),
        wide=wide,
        warps=max(min(math.prod(tile.extents) // (32 * max(run, 4) * lines), 8), 1),
        packed=[pointer for pointer, _, _, vector, *_ in reads + stores if vector > 1],
        OP=kernel.Functions(operator.enter, operator.combine, operator.leave),
        START=operator.start,
        STATE=tuple(map(triton_type, operator.state)),
        READS=reads,
        WRITES=stores,
        OUTERS=tile.extents[OUTER],
        GROUPS=tile.extents[STEP] // run,
        INNERS=tile.extents[INNER],
        RUN=run,
        VECTORS=tuple(vectors),
        REVERSE=reverse,
        PHASE=phase.value,
        STAGES=tile.shape.stages,
    )


def _carries(operator: Operator, chunks: int, lines: int, wide: bool, tuning: Tuning) -> Launch:
    """The scan, in place, over the chunks x lines totals. They are few, so its tile is long rather than wide."""
    words = tuple(range(len(operator.state)))
    plain = operator._replace(enter=kernel.unchanged, leave=kernel.unchanged, reads=tuple(map(Read, words)))
    budget = min(2048, tuning.max_tile)
    steps = min(1024 if lines <= 512 else 64, budget)
    space = Space([Dim(1, (0,))], Dim(chunks, (lines,)), [Dim(lines, (1,))])
    tile = Tile((1, steps, budget // steps), ScanShape(budget, min(8, steps)), packed=False)
    return _launch(plain, space, tile, operator.state, (0,) * len(words), words, False, kernel.WHOLE, wide)


@functools.lru_cache(PLANS)
def plan_scan(
    name: str,
    shape: Ints,
    dim: int,
    reverse: bool,
    inputs: tuple[tuple[torch.dtype, Ints], ...],
    outputs: tuple[torch.dtype | None, ...],
    tuning: Tuning,
) -> Plan:
    """`inputs` are dtypes with strides. Outputs are row-major, and None stands for a result that is not wanted."""
    wanted = [dtype for dtype in outputs if dtype is not None]
    buffers = tuple((tuple(shape), layout.dense_strides(shape), dtype) for dtype in wanted)
    shape, dense = shape or (1,), layout.dense_strides(shape or (1,))
    given = [
        tuple(
            stride if size > 1 else packed for size, stride, packed in zip(shape, strides or (1,), dense, strict=True)
        )
        for _, strides in inputs
    ]
    distinct = list(dict.fromkeys([dense, *given]))
    space = _space(shape, dim, distinct)
    wide = layout.needs_wide(space.dims(), tuning)
    dtypes = (*(dtype for dtype, _ in inputs), *wanted)
    operator = OPERATORS[name](torch.float64 if torch.float64 in dtypes else dtypes[0])
    state = tuple(word or (torch.int64 if wide else torch.int32) for word in operator.state)
    operator = operator._replace(state=state)
    layouts = (*map(distinct.index, given), *(0 for _ in wanted))
    pointer = iter(range(len(inputs), len(dtypes)))
    writes = tuple(-1 if dtype is None else next(pointer) for dtype in outputs)
    tile = _tile(space, operator.costly, dtypes[0].itemsize, tuning)

    def launch(phase: tl.constexpr, *carries: torch.dtype) -> Launch:
        return _launch(operator, space, tile, dtypes + carries, layouts, writes, reverse, phase, wide)

    if tile.chunks == 1:
        return Plan(buffers, [(launch(kernel.WHOLE), range(len(dtypes)))])
    lines = math.prod(shape) // shape[dim]
    every = range(len(dtypes) + len(state))
    steps = [
        (launch(kernel.TOTALS, *state), every),
        (_carries(operator, tile.chunks, lines, wide, tuning), every[len(dtypes) :]),
        (launch(kernel.RESUME, *state), every),
    ]
    return Plan(buffers, steps, [((tile.chunks * lines,), (1,), word) for word in state])
