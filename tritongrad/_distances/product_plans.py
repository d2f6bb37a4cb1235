"""Pure planning for cdist and pdist on tensor cores."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from tritongrad._distances import products, repairs, rows
from tritongrad._distances.halves import Wanted, plan_halves
from tritongrad._distances.problem import Problem
from tritongrad._distances.products import Access, Tile
from tritongrad._launch.compiler import KernelFailure
from tritongrad._launch.launch import Launches
from tritongrad._launch.layout import Ints, broadcast, cdiv, power_of_two
from tritongrad._launch.steps import Steps
from tritongrad._routing.plan import Run

# Measured on an H100. A tile must fit the 99 KiB of shared memory that the smaller cards have.
LEAST_TERMS, LEAST_ROWS, LEAST_WIDTH = 1 << 28, 32, 16
"""A smaller problem is done sooner by direct differences, which need fewer launches."""
DISTANCES = Tile(128, 64, 32, 4, 3)
SLOPES = Tile(64, 64, 128, 4, 2)
PROGRAMS = 512
"""A gradient is split until it has about this many."""
PADDING = 128


def suits(problem: Problem, a: Tensor, b: Tensor) -> bool:
    if not (problem.products and problem.p == 2 and problem.real == torch.float32):
        return False
    (*_, n, width), m = a.shape, b.shape[-2]
    return min(n, m) >= LEAST_ROWS and width >= LEAST_WIDTH and math.prod(_batch(a, b)) * n * m * width >= LEAST_TERMS


def _batch(a: Tensor, b: Tensor) -> Ints:
    return broadcast(a.shape[:-2], b.shape[:-2]) or ()


def _fitted(tile: Tile, width: int) -> Tile:
    return replace(tile, columns=min(tile.columns, max(power_of_two(width), 16)))


def _halves(steps: Steps, problem: Problem, tile: Tile, first: int, a: Tensor, b: Tensor) -> tuple[list[Any], Ints]:
    """Each side's halves, scales and squares, and its padded number of rows."""
    padded = tuple([cdiv(x.shape[-2], PADDING) * PADDING for x in (a, b)])
    operands = list(map(Wanted, (a, b), (first, first + 1), padded))
    made = plan_halves(steps, tile.columns, *operands[problem.triangle :])
    return [made[:3], made[-3:]], padded


def _pairs(problem: Problem, x: Tensor, turned: bool = False) -> tuple[tuple[Any, ...], Access]:
    """The strides of a tensor with an element for each pair, and its access. If `turned`, side 0 is its columns."""
    if problem.triangle:
        return (0, 0, x.stride(0)), Access(1, 1, True)
    x, batch = x.mT if turned else x, tuple(x.shape[:-2])
    axis = int(not 0 < x.stride(-2) < x.stride(-1))
    return (rows.batch_axis(batch, rows.along(batch, x)), *x.stride()[-2:]), Access(
        axis, rows.vector_of(x, axis - 2), False
    )


def plan_distances(problem: Problem, a: Tensor, b: Tensor) -> Launches:
    batch, n, m, tile = _batch(a, b), a.shape[-2], b.shape[-2], _fitted(DISTANCES, a.shape[-1])
    shape = problem.result_shape((*batch, n, m, 1))
    steps = Steps((a.dtype, b.dtype), [(shape, dtype) for dtype in problem.result_dtypes() if dtype])
    made, padded = _halves(steps, problem, tile, 0, a, b)
    programs, sides = math.prod(batch) * cdiv(n, tile.rows) * cdiv(m, tile.others), rows.sides_of(a, b, batch)
    written = steps.buffer((programs,), torch.int32), *steps.outputs
    strides, access = _pairs(problem, torch.empty(shape, device="meta"))
    tensors, form = (*made[0], *made[1], *written), rows.form_of(problem, 128, a, b)
    shared: dict[str, Any] = {"TILE": tile, "RESULT": access}
    steps.launch(
        products.distance_kernel,
        programs,
        tensors,
        sides,
        padded,
        strides,
        warps=tile.warps,
        **shared,
        SQUARED=problem.squared,
    )
    steps.launch(repairs.close_distances_kernel, programs, (0, 1, *written), sides, strides, **shared, FORM=form)
    return steps.launches()


def _as_gradient(sums: Tensor, x: Tensor) -> Tensor:
    """Summed over the splits and any batches along which x is broadcast, and laid out like it."""
    total = sums.sum_to_size(x.shape)
    return total if x.is_contiguous() and x.dtype == total.dtype else torch.empty_like(x).copy_(total)


def plan_slopes(problem: Problem, by_torch: Run, grad: Tensor, a: Tensor, b: Tensor, distances: Tensor) -> Run:
    batch, width, operands = _batch(a, b), a.shape[-1], (a, b)
    tile, batches, owners = _fitted(SLOPES, width), math.prod(batch), list(compress((0, 1), problem.wanted))
    parts = []
    for own in owners:
        count, others = operands[own].shape[-2], operands[1 - own].shape[-2]
        programs = batches * cdiv(count, tile.rows) * cdiv(width, tile.columns)
        share = cdiv(others, PADDING * max(PROGRAMS // programs, 1)) * PADDING
        parts.append((own, count, programs, share, cdiv(others, share)))
    shapes = [(*[splits] * (splits > 1), *batch, count, width) for _, count, _, _, splits in parts]
    steps = Steps([x.dtype for x in (grad, a, b, distances)], [(shape, torch.float32) for shape in shapes])
    made, padded = _halves(steps, problem, tile, 1, a, b)
    dense = torch.empty(distances.shape, device="meta")
    for (own, count, programs, share, splits), target in zip(parts, steps.outputs, strict=True):
        mine, theirs = operands[own], operands[1 - own]
        strides, access = zip(*[_pairs(problem, x, own == 1) for x in (grad, dense)], strict=True)
        scalars = rows.sides_of(mine, theirs, batch), (padded[own], padded[1 - own]), strides, share
        common, form = (
            (0, 3, steps.buffer((splits, batches, count), torch.int32), target),
            rows.form_of(problem, 128, mine, theirs),
        )
        tensors = *made[own], *made[1 - own], *common
        steps.launch(
            products.slopes_kernel,
            programs * splits,
            tensors,
            *scalars,
            warps=tile.warps,
            TILE=tile,
            ACCESS=access,
            SQUARED=problem.squared,
        )
        programs = splits * batches * cdiv(count, repairs.ROWS.value) * cdiv(width, form.columns)
        tensors = 1 + own, 2 - own, made[own][2], made[1 - own][2], *common
        steps.launch(repairs.close_slopes_kernel, programs, tensors, *scalars, OTHERS=PADDING, ACCESS=access, FORM=form)
    launches = steps.launches()

    def run(grad: Tensor, *saved: Tensor) -> Sequence[Tensor]:
        try:
            sums: Sequence[Tensor] = launches.run(None, grad, *saved)
        except KernelFailure:
            sums = by_torch(grad, *saved)
        return [_as_gradient(each, saved[own]) for each, own in zip(sums, owners, strict=True)]

    return run
