"""Pure, cached planning for the distance kernels: the split, the accesses and the launches."""

import functools
import math
from typing import Any, NamedTuple

import torch

from tritongrad._distances import kernels
from tritongrad._distances.problem import Problem, broadcast, kind_of
from tritongrad._distances.tiling import TARGET, leading_dim, moving, size_of, tile_for
from tritongrad._runtime import layout
from tritongrad._runtime.launch import Launch
from tritongrad._runtime.layout import PLANS, Dim, Ints, cdiv, divisor
from tritongrad._runtime.plan import Buffer, Plan, Step
from tritongrad._runtime.tiles import triton_type
from tritongrad._runtime.tuning import Tuning

Operand = tuple[Ints, Ints, torch.dtype]
"""A shape, strides and a dtype."""


def _aligned(problem: Problem, side: int, operand: Operand) -> Operand:
    """`Problem.aligned` for one operand's layout."""
    if problem.name == "dist":
        return operand
    shape, strides, dtype = operand
    at = len(shape) - 1 - side
    return (*shape[:at], 1, *shape[at:]), (*strides[:at], 0, *strides[at:]), dtype


def _broadcast_strides(operand: Operand, rank: int) -> Ints:
    shape, strides, _ = operand
    return (0,) * (rank - len(shape)) + tuple(0 if n == 1 else stride for n, stride in zip(shape, strides, strict=True))


def _result_strides(problem: Problem, shape: Ints, strides: Ints | None = None) -> Ints:
    """The strides along `shape` of a tensor shaped like the result, by default a row-major one."""
    if problem.name == "pdist":
        # The kernel indexes the triangle itself. These only keep the two dims apart and carry the stride.
        return 2 * shape[0] + 1, 1 if strides is None else strides[0], 0
    reduced = problem.reduced(len(shape))
    present = [dim for dim in range(len(shape)) if problem.keepdim or dim not in reduced]
    if strides is None:
        strides = layout.dense_strides([1 if dim in reduced else shape[dim] for dim in present])
    return tuple(0 if dim in reduced else strides[present.index(dim)] for dim in range(len(shape)))


class _Pass(NamedTuple):
    """What `norm_kernel` and `gradient_kernel` have in common."""

    programs: int
    splits: int
    streaming: bool
    scalars: tuple[Any, ...]
    options: dict[str, Any]

    def packed(self, *operands: int) -> list[int]:
        """Which pointers have vector accesses, given the operand whose strides each follows."""
        return [at for at, operand in enumerate(operands) if self.options["ACCESS"][operand][2] > 1]


def _accesses(dims: list[Dim], extents: list[int], triangular: Ints, most: int) -> tuple[tuple[Any, ...], ...]:
    """Each operand's ACCESS, with vectors of at most `most` elements."""
    axes = [dim if extent > 1 else Dim(1, dim.strides) for dim, extent in zip(dims[-3:], extents[-3:], strict=True)]

    def access(operand: int) -> tuple[Any, ...]:
        axis, vector = layout.fastest(axes, operand), 1
        if axis is not None and operand not in triangular:
            vector = layout.vector_width(dims, len(dims) - 3 + axis, operand, min(most, extents[axis - 3]))
        return operand, 2 if axis is None else axis, vector, *(dim.strides[operand] > 0 for dim in axes)

    return tuple(map(access, range(len(dims[0].strides))))


def _pass(problem: Problem, shape: Ints, strides: list[Ints], outputs: int, itemsize: int, tuning: Tuning) -> _Pass:
    operands, pair = len(strides), problem.name == "pdist"
    triangular: Ints = () if not pair else (TARGET,) if operands == 3 else (3, 4)
    dims = layout.dims_of(shape, *strides)
    larger = max((0, 1), key=lambda operand: size_of(dims, operand))
    dims.sort(key=lambda dim: dim.strides[larger] or dim.strides[1 - larger] or math.inf)
    dims = layout.collapse(dims, operands)
    tile, warps, streaming = tile_for(dims, larger, itemsize, tuning)

    unit = [Dim(1, (0,) * operands)] * (3 - len(tile))
    dims = [*(dims[at] for at in tile), *unit, *(dim for at, dim in enumerate(dims) if at not in tile)][::-1]
    extents = [*tile.values(), *[1] * (len(dims) - len(tile))][::-1]
    tiles = [cdiv(dim.size, extent) for dim, extent in zip(dims, extents, strict=True)]
    reduced = tuple(dim.strides[TARGET] == 0 for dim in dims)
    steps = math.prod(count for count, is_reduced in zip(tiles, reduced, strict=True) if is_reduced)
    programs = math.prod(tiles) // steps
    # A long walk also lets rounding errors pile up, so even a busy GPU splits one.
    wanted = max(tuning.norm_programs // programs if programs * 3 <= tuning.norm_programs else 1, cdiv(steps, 1024))
    share = max(cdiv(steps, wanted), min(steps, tuning.norm_serial_tiles))
    splits = cdiv(steps, share)

    reaches = [[max(dims)], *(moving(dims, operand) or dims[-1:] for operand in range(operands))]
    wide = (
        max(steps, 2 * splits * outputs) >= 2**30
        or any(layout.needs_wide(each, tuning) for each in reaches)
        or any(shape[0] ** 2 * strides[operand][1] >= 2**31 for operand in triangular)
    )
    accesses = _accesses(dims, extents, triangular, max(tuning.vector_bytes // itemsize, 1))
    widest = tuple(max([1, *(access[2] for access in accesses if access[1] == axis)]) for axis in range(3))
    space = (
        tuple(dim.size for dim in dims),
        tuple(map(divisor, tiles)),
        tuple(zip(*(dim.strides for dim in dims), strict=True)),
    )
    rows_then_columns = sorted(range(3), key=lambda axis: -dims[axis].strides[triangular[-1]])[:2] if pair else ()
    options = {
        "wide": wide,
        "warps": warps,
        "KIND": kind_of(problem),
        "REAL": triton_type(problem.real),
        "SHAPE": (tuple(extents[-3:]), widest, reduced, leading_dim(dims, tiles, tuning)),
        "ACCESS": accesses,
        "PAIR": tuple(rows_then_columns),
    }
    return _Pass(programs * splits, splits, streaming, (space, steps, share, outputs, float(problem.p)), options)


def _merge(
    work: _Pass, kind: str, real: torch.dtype, outputs: int, results: dict[int, torch.dtype], tuning: Tuning
) -> Launch:
    budget = min(2048, tuning.max_tile)
    width = min(1 if outputs == 1 else 16 if work.splits > 16 else 256, budget)
    return Launch(
        kernels.merge_kernel,
        cdiv(outputs, width),
        (real, real, *results.values()),
        (work.splits, outputs, work.scalars[-1]),
        wide=work.options["wide"],
        warps=8,
        KIND=kind,
        WRITES=tuple(results),
        SPLITS=budget // width,
        OUTPUTS=width,
    )


@functools.lru_cache(PLANS)
def plan_norm(problem: Problem, a: Operand, b: Operand, dtypes: tuple[torch.dtype | None, ...], tuning: Tuning) -> Plan:
    """`dtypes` are those of the result, of its precise copy and of the ties, or None for one not wanted."""
    a, b = _aligned(problem, 0, a), _aligned(problem, 1, b)
    shape = broadcast(a[0], b[0]) or ()
    result = problem.result_shape(shape)
    outputs = math.prod(result)
    strides = [_broadcast_strides(a, len(shape)), _broadcast_strides(b, len(shape)), _result_strides(problem, shape)]
    work = _pass(problem, shape, strides, outputs, min(a[2].itemsize, b[2].itemsize), tuning)
    wanted = {at: dtype for at, dtype in enumerate(dtypes) if dtype is not None}
    results = tuple((result, layout.dense_strides(result), dtype) for dtype in wanted.values())

    def norm(writes: Ints, *targets: torch.dtype) -> Launch:
        options = {**work.options, "WRITES": writes, "packed": work.packed(0, 1, *[TARGET] * len(targets))}
        return Launch(kernels.norm_kernel, work.programs, (a[2], b[2], *targets), work.scalars, **options)

    written = range(2, 2 + len(results))
    if work.splits == 1:
        return Plan(results, [(norm(tuple(wanted), *wanted.values()), (0, 1, *written))])
    partials = written.stop, written.stop + 1
    steps = [
        (norm((), problem.real, problem.real), (0, 1, *partials)),
        (_merge(work, kind_of(problem), problem.real, outputs, wanted, tuning), (*partials, *written)),
    ]
    return Plan(results, steps, [((work.splits * outputs,), (1,), problem.real)] * 2)


@functools.lru_cache(PLANS)
def plan_gradients(
    problem: Problem, a: Operand, b: Operand, targets: tuple[Ints | None, ...], incoming: Operand, tuning: Tuning
) -> Plan:
    """From the incoming gradient, the operands, the norm and any ties to the gradients that are wanted.

    `targets` has the strides of each operand's gradient, which is dense, or None for one not wanted.
    """
    operands = _aligned(problem, 0, a), _aligned(problem, 1, b)
    shape = broadcast(operands[0][0], operands[1][0]) or ()
    counts = [math.prod(operand[0]) for operand in operands]
    reads = [_broadcast_strides(operand, len(shape)) for operand in operands]
    writes = {
        side: _broadcast_strides(_aligned(problem, side, (operand[0], strides, operand[2])), len(shape))
        for side, (operand, strides) in enumerate(zip((a, b), targets, strict=True))
        if strides is not None
    }

    inputs = 4 + problem.shares_ties
    gradients = [(x[0], strides, x[2]) for x, strides in zip((a, b), targets, strict=True) if strides is not None]
    numbers = {side: inputs + at for at, side in enumerate(writes)}
    steps: list[Step] = []
    partials: list[Buffer] = []

    def add_pass(own: int, both: bool) -> None:
        """Sum the gradient of one operand and, if `both`, write the other's on the way."""
        other, real = 1 - own, problem.real
        results = [_result_strides(problem, shape, incoming[1]), _result_strides(problem, shape)]
        strides = [reads[own], reads[other], writes[own], *results, *([writes[other]] if both else [])]
        work = _pass(problem, shape, strides, counts[own], min(a[2].itemsize, b[2].itemsize), tuning)
        mine, theirs = operands[own][2], operands[other][2]
        dtypes = (mine, theirs, mine if work.splits == 1 else real, incoming[2], real, real, theirs)[: 6 + both]
        broadcasts = counts[own] < math.prod(shape)
        launch = Launch(
            kernels.gradient_kernel,
            work.programs,
            dtypes,
            work.scalars,
            packed=work.packed(*(0, 1, 2, 3, 4, 4, 5)[: len(dtypes)]),
            **work.options,
            TIES=problem.shares_ties,
            SUMS=broadcasts,
            AHEAD=broadcasts and work.streaming,
        )
        sums = numbers[own] if work.splits == 1 else inputs + len(gradients) + len(partials)
        steps.append((launch, (1 + own, 1 + other, sums, 0, 3, inputs - 1, *([numbers[other]] if both else []))))
        if work.splits > 1:
            partials.append(((work.splits * counts[own],), (1,), real))
            steps.append((_merge(work, "sum", real, counts[own], {0: mine}, tuning), (sums, sums, numbers[own])))

    if len(writes) == 2 and max(counts) == math.prod(shape):
        add_pass(counts.index(min(counts)), True)
    else:
        for side in writes:
            add_pass(side, False)
    return Plan(gradients, steps, partials)
