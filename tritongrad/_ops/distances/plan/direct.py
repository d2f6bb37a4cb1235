"""Pure planning for direct differences. Schedules are cached by rounded sizes, so a new size costs only arithmetic."""

import functools
import math
from collections.abc import Sequence
from itertools import compress
from operator import itemgetter, mul
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritongrad._core import layout
from tritongrad._core.layout import PLANS, Ints, broadcast, cdiv, divisor
from tritongrad._core.plan import Buffer, Kernel, Launch, Plan
from tritongrad._core.tiles import triton_type
from tritongrad._ops.distances.kernels import reductions
from tritongrad._ops.distances.plan import tiling
from tritongrad._ops.distances.plan.schedule import (
    Pattern,
    pattern_of,
    round_coarsely,
    round_finely,
    schedule_for,
    strides_like,
)
from tritongrad._ops.distances.plan.tiling import TARGET
from tritongrad._ops.distances.reference.problem import Problem

Dtypes = tuple[torch.dtype, ...]
OperandKey = tuple[Ints, Pattern | None, torch.dtype]
"""The cache key of an operand: its rounded shape, the pattern of its strides and its dtype."""


def _keys(problem: Problem, a: Tensor, b: Tensor, shape: Ints) -> list[OperandKey]:
    if problem.pairs:
        small = max(a.nbytes, b.nbytes, math.prod(problem.result_shape(shape)) * a.itemsize) < tiling.SMALL_PAIRS
    else:
        small = math.prod(shape) * a.itemsize < tiling.SMALL
    rounded = round_coarsely if small else round_finely
    found: list[OperandKey] = []
    for x in (a, b):
        sizes = x.shape
        # The length of the rows that make pairs seldom changes, and each is read many times.
        key = (*map(rounded, sizes[:-1]), round_finely(sizes[-1])) if problem.pairs else tuple(map(rounded, sizes))
        found.append((key, _pattern(x), x.dtype))
    return found


def _pattern(x: Tensor) -> Pattern | None:
    return None if x.is_contiguous() else pattern_of(x.shape, x.stride())


class _Operand(NamedTuple):
    """An operand with rounded sizes, along the broadcast shape."""

    strides: Ints
    dims: Ints
    """Which of its own dims each is, from 1. Along 0 it stands still."""


def _operands(problem: Problem, shape: Ints, shapes: Sequence[Ints], strides: Sequence[Ints]) -> list[_Operand]:
    def along(a: Ints, b: Ints) -> list[Ints]:
        both = zip(problem.aligned_dims(*shapes), problem.aligned_dims(a, b), strict=True)
        own = [[n if size > 1 else 0 for size, n in zip(sizes, each, strict=True)] for sizes, each in both]
        return [(*[0] * (len(shape) - len(each)), *each) for each in own]

    return list(map(_Operand, along(*strides), along(*[tuple(range(1, len(each) + 1)) for each in shapes])))


def _result(problem: Problem, shape: Ints, pattern: Pattern | None) -> _Operand:
    """A tensor that is shaped like the result."""
    if problem.triangle:  # the kernel indexes it itself, so these strides only keep the two dims apart
        return _Operand((2 * shape[0] + 1, 1, 0), (0, 1, 0))
    own = problem.result_shape(shape)
    strides, dims = list(strides_like(own, pattern)), list(range(1, len(own) + 1))
    for dim in problem.reduced(len(shape)):
        strides[dim : dim + problem.keepdim] = dims[dim : dim + problem.keepdim] = (0,)
    return _Operand(tuple(strides), tuple(dims))


class _Work(NamedTuple):
    """The part of a launch that depends on the exact sizes."""

    wide: bool
    programs: int
    splits: int
    scalars: tuple[Any, ...]


class _Reduction:
    """`norm_kernel` or `gradient_kernel`, for all tensors with the same cache keys."""

    def __init__(self, problem: Problem, shape: Ints, operands: list[_Operand], itemsize: int) -> None:
        triangular: Ints = () if not problem.triangle else (TARGET,) if len(operands) == 3 else (3, 4)
        self.problem, self.kernels = problem, dict[tuple[bool, bool], Kernel]()
        self.schedule = schedule_for(shape, [each.strides for each in operands], problem.pairs, triangular, itemsize)
        firsts = [members[0] if members else None for members in self.schedule.members]
        self._picks = [itemgetter(*[0 if at is None else each.dims[at] for at in firsts]) for each in operands]

    def work(self, shape: Ints, strides: Sequence[Ints], outputs: int) -> _Work:
        """For the broadcast `shape`, and each operand's own `strides`."""
        schedule = self.schedule
        sizes = tuple([math.prod(map(shape.__getitem__, members)) for members in schedule.members])
        along = tuple([pick((0, *each)) for pick, each in zip(self._picks, strides, strict=True)])
        tiles = list(map(cdiv, sizes, schedule.extents))
        steps = math.prod(compress(tiles, schedule.tiling.reduced))
        programs = math.prod(tiles) // steps
        wanted = tiling.PROGRAMS // programs if programs * 3 <= tiling.PROGRAMS else 1
        wanted = max(wanted, cdiv(steps, tiling.LONGEST_WALK))
        share = max(cdiv(steps, wanted), min(steps, tiling.SERIAL_TILES))
        splits = cdiv(steps, share)

        reach = max([sum(map(mul, sizes, each)) for each in along])
        if self.problem.triangle:
            reach = max(reach, 2 * shape[0] ** 2, *[shape[0] ** 2 * each[0] for each in strides[3:]])
        wide = max(reach, *sizes, 2 * steps, 4 * splits * outputs) >= layout.WIDE_FROM
        scalars = (sizes, tuple(map(divisor, tiles)), along), steps, share, outputs, self.problem.p
        return _Work(wide, programs * splits, splits, scalars)

    def kernel(self, function: Any, work: _Work, dtypes: Dtypes, follows: Ints, **constants: Any) -> Kernel:
        """Make the kernel for such `work`. Each pointer `follows` the strides of an operand."""
        problem, schedule = self.problem, self.schedule
        made = self.kernels[work.wide, work.splits > 1] = Kernel(
            function,
            dtypes,
            wide=work.wide,
            warps=schedule.warps,
            packed=[at for at in range(len(dtypes)) if schedule.accesses[follows[at]].vector > 1],
            METHOD=problem.method,
            REAL=triton_type(problem.real),
            TILING=schedule.tiling,
            ACCESS=schedule.accesses,
            **constants,
        )
        return made


@functools.lru_cache(PLANS)
def _merge_kernel(method: str, wide: bool, dtypes: Dtypes, writes: Ints, width: int) -> Kernel:
    splits = min(2048, layout.MAX_TILE) // width
    return Kernel(
        reductions.merge_kernel, dtypes, wide=wide, warps=8, METHOD=method, WRITES=writes, SPLITS=splits, OUTPUTS=width
    )


def _merge(work: _Work, method: str, dtypes: Dtypes, writes: Ints, outputs: int, *tensors: int) -> Launch:
    width = min(1 if outputs == 1 else 16 if work.splits > 16 else 256, layout.MAX_TILE)
    merge = _merge_kernel(method, work.wide, dtypes, writes, width)
    return Launch(merge, cdiv(outputs, width), (work.splits, outputs, work.scalars[-1]), tensors)


@functools.lru_cache(PLANS)
def _norm(problem: Problem, a: OperandKey, b: OperandKey) -> tuple[_Reduction, Ints, Dtypes]:
    """The reduction, which of `problem.result_dtypes` it writes, and those dtypes."""
    shape, every = broadcast(*problem.aligned_dims(a[0], b[0])) or (), problem.result_dtypes()
    reads = _operands(problem, shape, (a[0], b[0]), (strides_like(*a[:2]), strides_like(*b[:2])))
    reduction = _Reduction(problem, shape, [*reads, _result(problem, shape, None)], min(a[2].itemsize, b[2].itemsize))
    return reduction, tuple(compress(range(3), every)), tuple(filter(None, every))


def plan_forward(problem: Problem, a: Tensor, b: Tensor) -> Plan:
    """From any operands laid out like these to a tensor for each of `problem.result_dtypes` that is not None."""
    shape = broadcast(*problem.aligned_dims(a.shape, b.shape)) or ()
    result = problem.result_shape(shape)
    outputs, dense = math.prod(result), layout.dense_strides(result)
    reduction, writes, dtypes = _norm(problem, *_keys(problem, a, b, shape))
    work = reduction.work(shape, (a.stride(), b.stride(), dense), outputs)
    results, reals, split = [(result, dense, dtype) for dtype in dtypes], (problem.real,) * 2, work.splits > 1
    norm = reduction.kernels.get((work.wide, split)) or reduction.kernel(
        reductions.norm_kernel,
        work,
        (a.dtype, b.dtype, *(reals if split else dtypes)),
        (0, 1, TARGET, TARGET, TARGET),
        WRITES=() if split else writes,
    )
    if not split:
        return Plan(results, [Launch(norm, work.programs, work.scalars)])
    partials = 2 + len(results), 3 + len(results)
    merge = _merge(work, problem.method, reals + dtypes, writes, outputs, *partials, *range(2, partials[0]))
    launches = Launch(norm, work.programs, work.scalars, (0, 1, *partials)), merge
    return Plan(results, launches, [((work.splits * outputs,), (1,), problem.real)] * 2)


class _Pass(NamedTuple):
    """It sums the gradient of one operand and, if `both`, writes the other's on the way."""

    own: int
    both: bool
    sums: bool
    """Whether that operand is broadcast."""
    reduction: _Reduction


@functools.lru_cache(PLANS)
def _passes(
    problem: Problem,
    a: OperandKey,
    b: OperandKey,
    dtype: torch.dtype,
    incoming: Pattern | None,
    *targets: Pattern | None,
) -> list[_Pass]:
    """`dtype` is the incoming gradient's, on which the kernels that each reduction keeps depend."""
    shape, shapes = broadcast(*problem.aligned_dims(a[0], b[0])) or (), (a[0], b[0])
    reads = _operands(problem, shape, shapes, (strides_like(*a[:2]), strides_like(*b[:2])))
    writes = _operands(problem, shape, shapes, list(map(strides_like, shapes, targets)))
    results = _result(problem, shape, incoming), _result(problem, shape, None)
    counts, sides = list(map(math.prod, shapes)), list(compress((0, 1), problem.wanted))
    both = len(sides) == 2 and max(counts) == math.prod(shape)
    passes = []
    for own in [counts.index(min(counts))] if both else sides:
        operands = [reads[own], reads[1 - own], writes[own], *results, writes[1 - own]][: 5 + both]
        reduction = _Reduction(problem, shape, operands, min(a[2].itemsize, b[2].itemsize))
        passes.append(_Pass(own, both, counts[own] < math.prod(shape), reduction))
    return passes


def plan_backward(problem: Problem, grad: Tensor, first: Tensor, second: Tensor, *norms: Tensor) -> Plan:
    """From an incoming gradient and saved tensors like these to the wanted gradients, laid out as the operands."""
    given, places, real, result = problem.as_saved(first, second), problem.as_saved(1, 2), problem.real, grad.shape
    shape = broadcast(*problem.aligned_dims(given[0].shape, given[1].shape)) or ()
    targets = [x if x.is_contiguous() else torch.empty_like(x, device="meta") for x in given]
    keys = _keys(problem, *given, shape)
    gradients = [(tuple(x.shape), x.stride(), x.dtype) for x in compress(targets, problem.wanted)]
    results, inputs = (grad.stride(), layout.dense_strides(result)), 3 + len(norms)
    launches: list[Launch] = []
    partials: list[Buffer] = []
    for own, both, sums, reduction in _passes(problem, *keys, grad.dtype, *map(_pattern, (grad, *targets))):
        mine, theirs, number = given[own], given[1 - own], inputs + (own and problem.wanted[0])
        strides = (mine.stride(), theirs.stride(), targets[own].stride(), *results, targets[1 - own].stride())
        work = reduction.work(shape, strides[: 5 + both], count := mine.numel())
        split = work.splits > 1
        kernel = reduction.kernels.get((work.wide, split)) or reduction.kernel(
            reductions.gradient_kernel,
            work,
            (mine.dtype, theirs.dtype, real if split else mine.dtype, grad.dtype, real, real, theirs.dtype)[: 6 + both],
            (0, 1, 2, 3, 4, 4, 5),
            TIES=problem.shares_ties,
            SUMS=sums,
            AHEAD=sums and reduction.schedule.streaming,
        )
        totals = inputs + len(gradients) + len(partials) if split else number
        tensors = (places[own], places[1 - own], totals, 0, 3, inputs - 1, inputs + 1 - own)[: 6 + both]
        launches.append(Launch(kernel, work.programs, work.scalars, tensors))
        if split:
            partials.append(((work.splits * count,), (1,), real))
            launches.append(_merge(work, "sum", (real, real, mine.dtype), (0,), count, totals, totals, number))
    return Plan(gradients, launches, partials)
