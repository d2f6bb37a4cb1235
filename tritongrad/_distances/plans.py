"""Pure planning for the distance kernels: from layouts to a schedule, a split and the launches."""

import functools
import math
from itertools import compress
from operator import mul
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritongrad._distances import kernels, tiling
from tritongrad._distances.problem import Problem, broadcast
from tritongrad._distances.schedule import Schedule, close_to, general, pattern_of, schedule_for
from tritongrad._distances.tiling import TARGET
from tritongrad._launch import layout
from tritongrad._launch.launch import Buffer, Kernel, Launch, Launches
from tritongrad._launch.layout import PLANS, Ints, cdiv, divisor
from tritongrad._launch.tiles import triton_type

Dtypes = tuple[torch.dtype, ...]


def _strides_along(shape: Ints, sizes: Ints, strides: Ints) -> Ints:
    """The strides of a tensor when it is broadcast to `shape`."""
    own = [0 if size == 1 else stride for size, stride in zip(sizes, strides, strict=True)]
    return *(0,) * (len(shape) - len(own)), *own


def _result_strides(problem: Problem, shape: Ints, strides: Ints) -> Ints:
    """From the strides of a tensor shaped like the result to those along `shape`."""
    if problem.triangle:
        # The kernel indexes the triangle itself. These only keep the two dims apart and carry the stride.
        return 2 * shape[0] + 1, strides[0], 0
    along = list(strides)
    for dim in problem.reduced(len(shape)):
        along[dim : dim + problem.keepdim] = (0,)
    return tuple(along)


def _stand_in(problem: Problem, shape: Ints, nbytes: int) -> Ints:
    """The shape to schedule for, where the largest tensor has so many bytes."""
    if nbytes >= (tiling.SMALL_PAIRS if problem.pairs else tiling.SMALL):
        return tuple(map(close_to, shape))
    if problem.pairs:  # the rows' length seldom changes, and each is read many times
        return *map(general, shape[:-1]), close_to(shape[-1])
    return tuple(map(general, shape))


class _Reduction(NamedTuple):
    """What `norm_kernel` and `gradient_kernel` have in common."""

    schedule: Schedule
    wide: bool
    programs: int
    splits: int
    scalars: tuple[Any, ...]


def _reduction(
    problem: Problem, shape: Ints, stand_in: Ints, strides: list[Ints], outputs: int, itemsize: int
) -> _Reduction:
    triangular: Ints = () if not problem.triangle else (TARGET,) if len(strides) == 3 else (3, 4)
    patterns = {each: pattern_of(shape, each) for each in set(strides)}
    schedule = schedule_for(stand_in, tuple(map(patterns.get, strides)), problem.pairs, triangular, itemsize)

    sizes = tuple([math.prod(map(shape.__getitem__, members)) for members in schedule.members])
    tiles = list(map(cdiv, sizes, schedule.extents))
    steps = math.prod(compress(tiles, schedule.tiling.reduced))
    programs = math.prod(tiles) // steps
    # A long walk also lets rounding errors pile up, so even a busy GPU splits one.
    wanted = max(tiling.PROGRAMS // programs if programs * 3 <= tiling.PROGRAMS else 1, cdiv(steps, 1024))
    share = max(cdiv(steps, wanted), min(steps, tiling.SERIAL_TILES))
    splits = cdiv(steps, share)

    wide = (
        max(steps, 2 * splits * outputs) >= 2**30
        or max(*sizes, *[sum(map(mul, shape, each)) for each in patterns]) >= layout.WIDE_FROM
        or any(shape[0] ** 2 * strides[operand][1] >= 2**31 for operand in triangular)
    )
    along = tuple([tuple([each[members[0]] if members else 0 for members in schedule.members]) for each in strides])
    scalars = (sizes, tuple(map(divisor, tiles)), along), steps, share, outputs, float(problem.p)
    return _Reduction(schedule, wide, programs * splits, splits, scalars)


def _tiled(function: Any, problem: Problem, schedule: Schedule, wide: bool, dtypes: Dtypes, **more: Any) -> Kernel:
    constants = {"METHOD": problem.method, "REAL": triton_type(problem.real), "TILING": schedule.tiling}
    return Kernel(function, dtypes, wide=wide, warps=schedule.warps, **constants, ACCESS=schedule.accesses, **more)


@functools.lru_cache(PLANS)
def _norm_kernel(problem: Problem, schedule: Schedule, wide: bool, dtypes: Dtypes, writes: Ints) -> Kernel:
    packed = schedule.packed(0, 1, *[TARGET] * (len(dtypes) - 2))
    return _tiled(kernels.norm_kernel, problem, schedule, wide, dtypes, packed=packed, WRITES=writes)


@functools.lru_cache(PLANS)
def _gradient_kernel(problem: Problem, schedule: Schedule, wide: bool, dtypes: Dtypes, sums: bool) -> Kernel:
    packed = schedule.packed(*(0, 1, 2, 3, 4, 4, 5)[: len(dtypes)])
    flags = {"TIES": problem.shares_ties, "SUMS": sums, "AHEAD": sums and schedule.streaming}
    return _tiled(kernels.gradient_kernel, problem, schedule, wide, dtypes, packed=packed, **flags)


@functools.lru_cache(PLANS)
def _merge_kernel(method: str, wide: bool, dtypes: Dtypes, writes: Ints, width: int) -> Kernel:
    tile = {"SPLITS": min(2048, layout.MAX_TILE) // width, "OUTPUTS": width}
    return Kernel(kernels.merge_kernel, dtypes, wide=wide, warps=8, METHOD=method, WRITES=writes, **tile)


def _merge(work: _Reduction, method: str, dtypes: Dtypes, writes: Ints, outputs: int, *tensors: int) -> Launch:
    width = min(1 if outputs == 1 else 16 if work.splits > 16 else 256, layout.MAX_TILE)
    merge = _merge_kernel(method, work.wide, dtypes, writes, width)
    return Launch(merge, cdiv(outputs, width), (work.splits, outputs, work.scalars[-1]), tensors)


def plan_norm(problem: Problem, a: Tensor, b: Tensor) -> Launches:
    """From any operands laid out like these to a tensor for each of `problem.result_dtypes` that is not None."""
    sizes = problem.aligned_dims(a.shape, b.shape)
    shape = broadcast(*sizes) or ()
    result = problem.result_shape(shape)
    outputs, dense, itemsize = math.prod(result), layout.dense_strides(result), min(a.itemsize, b.itemsize)
    first, second = problem.aligned_dims(a.stride(), b.stride())
    reads = _strides_along(shape, sizes[0], first), _strides_along(shape, sizes[1], second)
    stand_in = _stand_in(problem, shape, max(a.nbytes, b.nbytes, outputs * itemsize))
    work = _reduction(problem, shape, stand_in, [*reads, _result_strides(problem, shape, dense)], outputs, itemsize)
    every = problem.result_dtypes()
    writes, dtypes = tuple(compress(range(3), every)), tuple(filter(None, every))
    results = [(result, dense, dtype) for dtype in dtypes]

    if work.splits == 1:
        norm = _norm_kernel(problem, work.schedule, work.wide, (a.dtype, b.dtype, *dtypes), writes)
        return Launches(results, [Launch(norm, work.programs, work.scalars)])
    reals, written = (problem.real,) * 2, range(2, 2 + len(results))
    partials = written.stop, written.stop + 1
    norm = _norm_kernel(problem, work.schedule, work.wide, (a.dtype, b.dtype, *reals), ())
    merge = _merge(work, problem.method, reals + dtypes, writes, outputs, *partials, *written)
    steps = Launch(norm, work.programs, work.scalars, (0, 1, *partials)), merge
    return Launches(results, steps, [((work.splits * outputs,), (1,), problem.real)] * 2)


def plan_gradients(problem: Problem, grad: Tensor, first: Tensor, second: Tensor, *norms: Tensor) -> Launches:
    """From an incoming gradient and saved tensors like these to the wanted gradients, laid out as the operands."""
    given, places, real, result = problem.as_saved(first, second), problem.as_saved(1, 2), problem.real, grad.shape
    sizes = problem.aligned_dims(given[0].shape, given[1].shape)
    shape = broadcast(*sizes)
    # Neither a compiled graph nor a shard has a note of what was saved, so it must agree with the incoming gradient.
    if (
        shape is None
        or problem.result_shape(shape) != result
        or (problem.pairs and sizes[0][-1] != sizes[1][-1])
        or any(x.device != grad.device for x in (first, second, *norms))
        or any(x.shape != result or x.dtype != real for x in norms)
    ):
        raise RuntimeError("a tensor that was saved for backward came back with another shape, dtype or device")

    sources = [x.stride() for x in given]
    targets = [x.stride() if x.is_contiguous() else torch.empty_like(x, device="meta").stride() for x in given]
    reads = writes = list(map(_strides_along, (shape, shape), sizes, problem.aligned_dims(*sources)))
    if targets != sources:
        writes = list(map(_strides_along, (shape, shape), sizes, problem.aligned_dims(*targets)))
    results = [_result_strides(problem, shape, each) for each in (grad.stride(), layout.dense_strides(result))]
    counts, inputs, itemsize = [x.numel() for x in given], 3 + len(norms), min(first.itemsize, second.itemsize)
    stand_in = _stand_in(problem, shape, max(first.nbytes, second.nbytes, grad.numel() * itemsize))
    sides = list(compress((0, 1), problem.wanted))
    gradients = [(tuple(given[side].shape), targets[side], given[side].dtype) for side in sides]
    steps: list[Launch] = []
    partials: list[Buffer] = []

    def add(own: int, both: bool) -> None:
        """Sum the gradient of one operand and, if `both`, write the other's on the way."""
        other, number = 1 - own, inputs + sides.index(own)
        strides = [reads[own], reads[other], writes[own], *results, *([writes[other]] if both else [])]
        work = _reduction(problem, shape, stand_in, strides, counts[own], itemsize)
        mine, theirs = given[own].dtype, given[other].dtype
        dtypes = (mine, theirs, mine if work.splits == 1 else real, grad.dtype, real, real, theirs)[: 6 + both]
        kernel = _gradient_kernel(problem, work.schedule, work.wide, dtypes, counts[own] < math.prod(shape))
        sums = number if work.splits == 1 else inputs + len(gradients) + len(partials)
        tensors = (places[own], places[other], sums, 0, 3, inputs - 1, inputs + other)[: 6 + both]
        steps.append(Launch(kernel, work.programs, work.scalars, tensors))
        if work.splits > 1:
            partials.append(((work.splits * counts[own],), (1,), real))
            steps.append(_merge(work, "sum", (real, real, mine), (0,), counts[own], sums, sums, number))

    if len(sides) == 2 and max(counts) == math.prod(shape):
        add(counts.index(min(counts)), True)
    else:
        for side in sides:
            add(side, False)
    return Launches(gradients, steps, partials)
