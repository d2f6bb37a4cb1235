"""Pure planning for the scan engine: from an operator and layouts to launches."""

import math
from collections.abc import Callable, Sequence

import torch
import triton.language as tl
from torch import Tensor

from tritongrad._launch import layout
from tritongrad._launch.launch import Launch, Launches
from tritongrad._launch.layout import Dim, Ints, cdiv, divisor
from tritongrad._launch.tiles import triton_type
from tritongrad._scans import kernel
from tritongrad._scans.operators import Operator, Read
from tritongrad._scans.tiling import INNER, OUTER, STEP, ScanShape, ScanTile, Space, space_of, tile_for


def _launch(
    operator: Operator,
    space: Space,
    tile: ScanTile,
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

    def access(pointer: int, ahead: int = 0, past_ends: int = 0) -> kernel.Access:
        strides = layouts[pointer]
        axis = space.axis(strides)
        most = min(16 // dtypes[pointer].itemsize, run) if axis == STEP else min(lines, tile.extents[axis])
        vector = layout.vector_width(dims, axis, strides, most) if tile.packed else 1
        vectors[axis] = max(vectors[axis], vector)
        return kernel.Access(pointer, strides, axis, vector, ahead, past_ends)

    reads, stores = tuple(access(*read) for read in operator.reads), tuple(map(access, writes))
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
        packed=[each.pointer for each in reads + stores if each.vector > 1 and each.pointer >= 0],
        OP=kernel.Functions(operator.enter, operator.combine, operator.leave),
        START=operator.start,
        STATE=tuple(map(triton_type, operator.state)),
        READS=reads,
        WRITES=stores,
        OUTERS=tile.extents[OUTER],
        GROUPS=tile.extents[STEP] // run,
        INNERS=tile.extents[INNER],
        RUN=run,
        OUTER_VECTOR=vectors[OUTER],
        INNER_VECTOR=vectors[INNER],
        REVERSE=reverse,
        PHASE=phase.value,
        STAGES=tile.shape.stages,
        AHEAD=tile.shape.ahead,
        ORDERED=operator.ordered,
    )


def _carries(operator: Operator, chunks: int, lines: int, wide: bool) -> Launch:
    """The scan from one set of chunks x lines totals into another. They are few, so its tile is long, not wide."""
    words = tuple(range(len(operator.state)))
    plain = operator._replace(enter=kernel.unchanged, leave=kernel.unchanged, reads=tuple(map(Read, words)))
    budget = min(2048, layout.MAX_TILE)
    steps = min(1024 if lines <= 512 else 64, budget)
    space = Space([Dim(1, (0,))], Dim(chunks, (lines,)), [Dim(lines, (1,))])
    tile = ScanTile((1, steps, budget // steps), ScanShape(budget, min(8, steps)), packed=False)
    writes = tuple(len(words) + word for word in words)
    return _launch(plain, space, tile, operator.state * 2, (0, 0) * len(words), writes, False, kernel.WHOLE, wide)


def plan_scan(
    make: Callable[[torch.dtype], Operator],
    dim: int,
    reverse: bool,
    outputs: Sequence[torch.dtype | None],
    *inputs: Tensor,
) -> Launches:
    """A scan along `dim` >= 0 of any tensors laid out like `inputs`. `make` takes the widest floating-point dtype.

    The launches give a new row-major tensor for each of the operator's results that has a dtype in `outputs`.
    """
    shape = inputs[0].shape
    if any(x.shape != shape or x.device != inputs[0].device for x in inputs):  # a compiled graph does not notice
        raise RuntimeError("a tensor that was saved for backward came back with another shape or device")
    wanted = [dtype for dtype in outputs if dtype is not None]
    buffers = tuple((tuple(shape), layout.dense_strides(shape), dtype) for dtype in wanted)
    sizes = tuple(shape) or (1,)
    dense = layout.dense_strides(sizes)
    given = [tuple(x.stride(at) if size > 1 else dense[at] for at, size in enumerate(sizes)) for x in inputs]
    distinct = list(dict.fromkeys([dense, *given]))
    space = space_of(sizes, dim, distinct)
    wide = layout.needs_wide(space.dims())
    dtypes = (*(x.dtype for x in inputs), *wanted)
    operator = make(torch.float64 if torch.float64 in dtypes else dtypes[0])
    state = tuple(word or (torch.int64 if wide else torch.int32) for word in operator.state)
    operator = operator._replace(state=state)
    layouts = (*map(distinct.index, given), *(0 for _ in wanted))
    pointer = iter(range(len(inputs), len(dtypes)))
    writes = tuple(-1 if dtype is None else next(pointer) for dtype in outputs)
    tile = tile_for(space, operator.costly, operator.ordered, dtypes[0].itemsize)

    def launch(phase: tl.constexpr, *carries: torch.dtype) -> Launch:
        return _launch(operator, space, tile, dtypes + carries, layouts, writes, reverse, phase, wide)

    if tile.chunks == 1:
        return Launches(buffers, [launch(kernel.WHOLE)])
    lines = math.prod(sizes) // sizes[dim]
    # The totals are scanned in place, unless the last pass wants them too.
    scratch = state * (2 if operator.ordered else 1)
    numbers = range(len(dtypes), len(dtypes) + len(scratch))
    carries = _carries(operator, tile.chunks, lines, wide).on(*numbers[: len(state)], *numbers[-len(state) :])
    steps = launch(kernel.TOTALS, *state), carries, launch(kernel.RESUME, *scratch)
    return Launches(buffers, steps, [((tile.chunks * lines,), (1,), word) for word in scratch])
