"""Pure, cached planning for the scan engine: from an operator and layouts to launches."""

import functools
import math

import torch
import triton.language as tl

from tritongrad._runtime import layout
from tritongrad._runtime.launch import Launch
from tritongrad._runtime.layout import PLANS, Dim, Ints, cdiv, divisor
from tritongrad._runtime.plan import Plan, Step
from tritongrad._runtime.tiles import triton_type
from tritongrad._runtime.tuning import ScanShape, Tuning
from tritongrad._scans import kernel
from tritongrad._scans.steps import OPERATORS, Operator, Read
from tritongrad._scans.tiling import INNER, OUTER, STEP, Space, Tile, space_of, tile_for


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
        # Long runs of fp64 would take a few more, and a multiprocessor would then hold a quarter fewer threads.
        registers=128 if operator.costly and torch.float64 in operator.state and run >= 8 else None,
        packed=[pointer for pointer, _, _, vector, *_ in reads + stores if vector > 1 and pointer >= 0],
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
        AHEAD=tile.shape.ahead,
        ORDERED=operator.ordered,
    )


def _carries(operator: Operator, chunks: int, lines: int, wide: bool, tuning: Tuning) -> Launch:
    """The scan from one set of chunks x lines totals into another. They are few, so its tile is long, not wide."""
    words = tuple(range(len(operator.state)))
    plain = operator._replace(enter=kernel.unchanged, leave=kernel.unchanged, reads=tuple(map(Read, words)))
    budget = min(2048, tuning.max_tile)
    steps = min(1024 if lines <= 512 else 64, budget)
    space = Space([Dim(1, (0,))], Dim(chunks, (lines,)), [Dim(lines, (1,))])
    tile = Tile((1, steps, budget // steps), ScanShape(budget, min(8, steps)), packed=False)
    writes = tuple(len(words) + word for word in words)
    return _launch(plain, space, tile, operator.state * 2, (0, 0) * len(words), writes, False, kernel.WHOLE, wide)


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
    space = space_of(shape, dim, distinct)
    wide = layout.needs_wide(space.dims(), tuning)
    dtypes = (*(dtype for dtype, _ in inputs), *wanted)
    operator = OPERATORS[name](torch.float64 if torch.float64 in dtypes else dtypes[0])
    state = tuple(word or (torch.int64 if wide else torch.int32) for word in operator.state)
    operator = operator._replace(state=state)
    layouts = (*map(distinct.index, given), *(0 for _ in wanted))
    pointer = iter(range(len(inputs), len(dtypes)))
    writes = tuple(-1 if dtype is None else next(pointer) for dtype in outputs)
    tile = tile_for(space, operator.costly, operator.ordered, dtypes[0].itemsize, tuning)

    def launch(phase: tl.constexpr, *carries: torch.dtype) -> Launch:
        return _launch(operator, space, tile, dtypes + carries, layouts, writes, reverse, phase, wide)

    if tile.chunks == 1:
        return Plan(buffers, [(launch(kernel.WHOLE), range(len(dtypes)))])
    lines = math.prod(shape) // shape[dim]
    # The totals are scanned in place, unless the last pass wants them too.
    scratch = state * (2 if operator.ordered else 1)
    every = range(len(dtypes) + len(scratch))
    through_totals = every[: len(dtypes) + len(state)]
    steps: list[Step] = [
        (launch(kernel.TOTALS, *state), through_totals),
        (_carries(operator, tile.chunks, lines, wide, tuning), (*through_totals[-len(state) :], *every[-len(state) :])),
        (launch(kernel.RESUME, *scratch), every),
    ]
    return Plan(buffers, steps, [((tile.chunks * lines,), (1,), word) for word in scratch])
