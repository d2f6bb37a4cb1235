"""Pure planning for the scan engine: from an operator and layouts to launches."""

import functools
import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from operator import mul
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from tritongrad._core import layout
from tritongrad._core.layout import Dim, Ints, cdiv, divisor, flattened
from tritongrad._core.plan import Buffer, Kernel, Launch, Plan
from tritongrad._ops.scans.kernels import engine
from tritongrad._ops.scans.kernels.operators import Operator, Read, running_max
from tritongrad._ops.scans.kernels.runs import Access
from tritongrad._ops.scans.plan import tiling
from tritongrad._ops.scans.plan.tiling import INNER, OUTER, STEP, LayoutKey, ScanShape, ScanTile
from tritongrad.strided._plans import plan_fill


def _registers(operator: Operator, tile: ScanTile, warps: int) -> int | None:
    """A limit for long runs that would take a few registers more, so that a multiprocessor held fewer programs."""
    if operator.workload == "costly" and tile.shape.stages > 1 and operator.state == (torch.float32,) * 2:
        return 168  # the assembler might spill to reach 128
    if tile.shape.run < 8 or tile.shape.registers:
        return tile.shape.registers
    if "costly" not in operator.workload:
        return 128 if operator.doubt and tile.shape.ahead and warps == 8 else None
    if torch.float64 in operator.state:
        return 128
    # Looking back is bound by latency: on an H100 this limit takes a tenth off a long logcumsumexp.
    return 96 if tile.schedule == "look back" and not operator.resets else None


def _kernel(
    operator: Operator,
    layout_key: LayoutKey,
    tile: ScanTile,
    dtypes: tuple[torch.dtype, ...],
    layouts: Ints,
    writes: Ints,
    reverse: bool,
    phase: tl.constexpr,
    dim: int | None = None,
    last_only: int | None = None,
) -> Kernel:
    """`layouts` gives each pointer's set of strides, and `writes` the pointers that take the operator's results.

    The pointer `last_only` takes just the last step.
    """
    if phase is engine.REDO:  # it goes one step at a time, so a smaller tile compiles faster
        tile = ScanTile((tile.extents[OUTER], 1, tile.extents[INNER]), ScanShape(1, 1))
    vectors = [1, 1, 1]
    run, lines = tile.shape.run, tile.shape.vector

    def access(pointer: int, ahead: int = 0, past_ends: int = 0, outside: bool = False, conj: bool = False) -> Access:
        strides = layouts[pointer] if pointer >= 0 else 0
        axis = layout_key.axes[strides]
        most = min(16 // dtypes[pointer].itemsize, run) if axis == STEP else min(lines, tile.extents[axis])
        element = 1 + (dtypes[pointer] == torch.complex128), dtypes[pointer].is_complex
        vector = min(layout_key.vectors[strides], most) if pointer >= 0 else 1
        if pointer == last_only:
            return Access(pointer, strides, axis, 1, int(not reverse), 0, True, *element)
        vectors[axis] = max(vectors[axis], vector)
        constant = (vector == 0 and axis == STEP) or (operator.advance is not None and strides in layout_key.constant)
        shared = sum([read.input == pointer for read in operator.reads]) > 1
        options = {
            "conjugate": conj and element[1],
            "constant": constant,
            "shared": shared,
            "staged": tile.shape.stages > 1,
        }
        return Access(pointer, strides, axis, vector, ahead, past_ends, outside, *element, **options)

    reads, stores = tuple(access(*read) for read in operator.reads), tuple(map(access, writes))
    groups = tile.extents[STEP] // run
    fallback_reads = operator.fallback.reads if operator.fallback else ()

    def singly(accesses: Iterable[Access]) -> tuple[Access, ...]:
        return tuple([replace(each, vector=1) for each in accesses])

    each_takes = 1 if phase is engine.REDO else run if phase is engine.LOOK_BACK else max(run, 4) * lines
    warps = min(math.prod(tile.extents) // (32 * each_takes), 8)
    return Kernel(
        engine.scan_kernel,
        tuple([torch.int64 if dtype == torch.complex64 else dtype for dtype in dtypes]),
        wide=layout_key.wide,
        warps=max(warps, 1),
        registers=_registers(operator, tile, warps),
        packed=[each.pointer for each in reads + stores if each.vector > 1],
        DIM=dim,
        OP=operator,
        READS=reads,
        WRITES=stores,
        OUTERS=tile.extents[OUTER],
        GROUPS=groups,
        INNERS=tile.extents[INNER],
        RUN=run,
        OUTER_VECTOR=vectors[OUTER],
        INNER_VECTOR=vectors[INNER],
        REVERSE=reverse,
        PHASE=phase.value,
        STAGES=tile.shape.stages,
        AHEAD=tile.shape.ahead,
        FALLBACK_READS=singly([access(*read) for read in fallback_reads]),
        FALLBACK_WRITES=singly(stores),
    )


def _carries_kernel(operator: Operator, tile: ScanTile, axis: int, wide: bool) -> Kernel:
    """The scan from one set of chunks x lines totals into another."""
    words = tuple(range(len(operator.state)))
    reads = tuple(map(Read, words))
    plain = Operator(engine.unchanged, operator.combine, engine.unchanged, operator.start, operator.state, reads)
    plain = replace(plain, order=operator.order)
    layout_key = LayoutKey((), (axis,), (1,), (1, 1), wide)
    writes = tuple(len(words) + word for word in words)
    return _kernel(plain, layout_key, tile, operator.state * 2, (0, 0) * len(words), writes, False, engine.WHOLE)


def _are_near(shape: Ints, strides: Sequence[Ints]) -> bool:
    """Whether 32 bits reach all of a small tensor with each set of `strides`, of which one is dense."""
    return len(set(strides)) == 1 or max([sum(map(mul, shape, each)) for each in strides]) < layout.WIDE_FROM


class Scan:
    """A scan along `dim` >= 0 of inputs of these dtypes. It keeps its kernels, so new sizes cost only arithmetic.

    The result is a new row-major tensor for each of the operator's results that has a dtype in `outputs`. With
    `last_state`, the last of them holds only the last step, and lacks `dim`. With `resets`, those are the last input.
    A `backward` scan is the gradient of one with that `reverse`, and so runs the other way.
    """

    def __init__(
        self,
        operator: Operator,
        dim: int,
        reverse: bool,
        inputs: Sequence[torch.dtype],
        outputs: Sequence[torch.dtype | None],
        resets: bool = False,
        backward: bool = False,
        last_state: bool = False,
    ) -> None:
        self._operator = operator.with_resets(len(inputs) - 1, backward) if resets else operator
        self._dim, self._reverse = dim, reverse != backward
        self._outputs = [dtype for dtype in outputs if dtype is not None]
        self._dtypes = (*inputs, *self._outputs)
        pointer = iter(range(len(inputs), len(self._dtypes)))
        self._writes = tuple(-1 if dtype is None else next(pointer) for dtype in outputs)
        self._last_only = len(self._dtypes) - 1 if last_state else None
        self._itemsize = 2 * operator.state[0].itemsize if operator.workload == "complex" else inputs[0].itemsize
        self._kernels: dict[Hashable, Any] = {}

    def plan(self, *inputs: Tensor, shape: Sequence[int] | None = None) -> Plan:
        """For inputs laid out like these, which have one shape or broadcast to the `shape` that is given."""
        if shape is not None:
            return self._plan(shape, *[layout.broadcast_strides(x.shape, x.stride(), shape) for x in inputs])
        if any(x.shape != inputs[0].shape for x in inputs):
            raise RuntimeError("a tensor that was saved for backward came back with another shape")
        return self._plan(inputs[0].shape, *map(Tensor.stride, inputs))

    def _plan(self, size: Sequence[int], *given: Ints) -> Plan:
        shape, dim = tuple(size), self._dim
        dense = layout.dense_strides(shape)
        buffers, strides = [(shape, dense, dtype) for dtype in self._outputs], (dense, *given)
        if self._last_only is not None:
            step = shape[:dim] + shape[dim + 1 :]
            apart = layout.dense_strides(step)
            buffers[-1], strides = (step, apart, self._outputs[-1]), (*strides, (*apart[:dim], 0, *apart[dim:]))
        if len(shape) < 2:  # one line
            shape, dim, strides = (1, *(shape or (1,))), 1, tuple([(0, *(each or (1,))) for each in strides])
        count, length = math.prod(shape), shape[dim]
        if count > tiling.SMALL or length > tiling.SMALL_LENGTH or not _are_near(shape, strides):
            return Plan(buffers, *self._tuned(shape, strides, dim))
        # No dims are joined and no access has a vector, so the kernel depends on no size or stride.
        key = tiling.general_name(count // length, length, strides[0][dim]), len(shape), dim
        general = self._kernels.get(key) or self._kernels.setdefault(key, self._general(key[0], dim, len(strides)))
        return Plan(buffers, [Launch(general, cdiv(count, length * general.constants["OUTERS"]), ((shape, *strides),))])

    def _typed(self, wide: bool) -> Operator:
        position = torch.int64 if wide else torch.int32
        return replace(self._operator, state=tuple(word or position for word in self._operator.state))

    def _general(self, name: str, dim: int, sets: int) -> Kernel:
        tile, axis = tiling.GENERAL[name]
        layout_key, layouts = LayoutKey((), (axis,) * sets, (1,) * sets, (), False), self._layouts(range(1, sets))
        settings = self._writes, self._reverse, engine.WHOLE, dim, self._last_only
        return _kernel(self._typed(False), layout_key, tile, self._dtypes, layouts, *settings)

    def _layouts(self, given: Iterable[int]) -> Ints:
        """Each pointer's set of strides, from those of the inputs and of any last state. The others have the first."""
        sets, inputs = tuple(given), len(self._dtypes) - len(self._outputs)
        return *sets[:inputs], *[0] * (len(self._dtypes) - len(sets)), *sets[inputs:]

    def _tuned(self, shape: Ints, strides: Sequence[Ints], dim: int) -> tuple[Sequence[Launch], Sequence[Buffer]]:
        """The launches and their scratch."""
        dense = strides[0]
        if 1 in shape:
            strides = [
                tuple([a if n > 1 else b for n, a, b in zip(shape, each, dense, strict=True)]) for each in strides
            ]
        distinct = list(dict.fromkeys(strides))
        layouts = self._layouts(map(distinct.index, strides[1:]))
        space = tiling.space_of(shape, dim, distinct)
        layout_key = space.layout_key()
        tile = tiling.tile_for(
            layout_key, self._workload(layout_key, layouts), self._itemsize, self._operator.resets > 0
        )
        if (key := (tile, layouts, layout_key[1:])) not in self._kernels:
            self._kernels[key] = self._phases(layout_key, tile, layouts)
        state, *kernels = self._kernels[key]

        outer, inner, length = flattened(space.outer), flattened(space.inner), space.step.size
        outer_tiles, tiles, inner_tiles = map(cdiv, (outer[0], length, inner[0]), tile.extents)
        chunk_tiles = tiling.chunk_tiles(tile, outer_tiles * inner_tiles, tiles)
        chunks, lines, first = cdiv(tiles, chunk_tiles), outer[0] * inner[0], len(self._dtypes)
        geometry = outer, inner, length, space.step.strides, divisor(inner_tiles)
        programs = outer_tiles * inner_tiles
        launches = [Launch(phase, programs * chunks, ((*geometry, divisor(chunks), chunk_tiles),)) for phase in kernels]
        if tile.schedule == "whole":
            return launches, []

        # Where programs share a line, they mark their doubts in the first scratch, and one more pass redoes those.
        operator, marks = self._operator, 2 * lines if self._operator.fallback else 0
        if marks:
            launches[-1] = Launch(kernels[-1], programs, ((*geometry, divisor(1), chunk_tiles),)).on(*range(first + 1))
        if tile.schedule == "look back":
            rows = sum([cdiv(word.itemsize, 4) for word in state]) * (2 if operator.highest else 1)
            board = (layout.rounded_up(256 + marks + chunks * lines * rows),), (1,)
            return [plan_fill(*board, 8, 0).launches[0].on(first), *launches], [(*board, torch.int64)]

        # The totals are scanned in place, unless the last pass wants them too.
        scratch: list[Buffer] = [((marks,), (1,), torch.int64)] if marks else []
        totals = range(first + len(scratch), first + len(scratch) + len(state))
        scratch += [((chunks * lines,), (1,), word) for word in state * (1 if operator.order == "any" else 2)]
        end = first + len(scratch)
        carries = self._carries(chunks, lines, layout_key.wide).on(*totals, *range(end - len(state), end))
        launches[:2] = launches[0].on(*range(totals.stop)), carries, launches[1].on(*range(end))
        if operator.highest:
            # No chunk knows the results of those before it, so a second scan goes over them all, in place.
            result = first - len(self._outputs)
            more, spare = self._highest._tuned(shape, (dense, dense, *strides[2:]), dim)
            tensors = result, *range(1, result), result, *range(end, end + len(spare))
            launches += [launch.on(*([tensors[at] for at in launch.tensors] or tensors)) for launch in more]
            scratch += spare
        return launches, scratch

    def _workload(self, layout_key: LayoutKey, layouts: Ints) -> tiling.Workload:
        if self._operator.workload != "complex":
            return self._operator.workload
        moving = [read for read in self._operator.reads if layouts[read.input] not in layout_key.constant]
        return "lean complex" if len(moving) == 1 else "complex"

    @functools.cached_property
    def _highest(self) -> "Scan":
        """The running maximum of the first output, between the same resets."""
        dtype, resets = self._outputs[0], self._operator.resets > 0
        return Scan(running_max(dtype), self._dim, self._reverse, [dtype, *[torch.bool] * resets], [dtype], resets)

    def _phases(self, layout_key: LayoutKey, tile: ScanTile, layouts: Ints) -> tuple[Any, ...]:
        """The dtypes of the state, and then the kernel of each pass over the input."""
        operator = self._typed(layout_key.wide)
        state, marks = operator.state, (torch.int64,) if operator.fallback else ()
        redo = [(engine.REDO, marks)] if marks else []
        resume = engine.RESUME, marks + state * (1 + (operator.order != "any"))
        phases: dict[str, list[tuple[tl.constexpr, tuple[torch.dtype, ...]]]] = {
            "whole": [(engine.WHOLE, ())],
            "look back": [(engine.LOOK_BACK, (torch.int64,)), *redo],
            "chunks": [(engine.TOTALS, marks + state), resume, *redo],
        }
        build = functools.partial(_kernel, operator, layout_key, tile, last_only=self._last_only)
        passes = phases[tile.schedule]
        return state, *[build(self._dtypes + more, layouts, self._writes, self._reverse, at) for at, more in passes]

    def _carries(self, chunks: int, lines: int, wide: bool) -> Launch:
        """The scan of the chunks' totals. They are few, so its tile is long, not wide."""
        budget = min(2048, layout.MAX_TILE)
        steps = min(1024 if lines <= 512 else 64, budget)
        if (key := ("carries", steps, lines > 1, wide)) not in self._kernels:
            tile = ScanTile((1, steps, budget // steps), ScanShape(budget, min(8, steps)))
            self._kernels[key] = _carries_kernel(self._typed(wide), tile, INNER if lines > 1 else STEP, wide)
        outer, inner, programs = flattened([Dim(1, (0,))]), flattened([Dim(lines, (1,))]), cdiv(lines, budget // steps)
        return Launch(
            self._kernels[key], programs, ((outer, inner, chunks, (lines,), divisor(programs), divisor(1), chunks),)
        )
