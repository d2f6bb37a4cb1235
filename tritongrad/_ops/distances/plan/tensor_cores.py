"""Pure planning for cdist and pdist on tensor cores."""

import math
from itertools import compress
from operator import mul
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritongrad._core import layout
from tritongrad._core.builder import PlanBuilder
from tritongrad._core.layout import Ints, cdiv
from tritongrad._core.plan import Plan, Runnable
from tritongrad._ops.distances.kernels import halves, products, repairs
from tritongrad._ops.distances.kernels.products import Access
from tritongrad._ops.distances.plan import operands
from tritongrad._ops.distances.plan.tiling import BACKWARD_TILE, FORWARD_TILE, PADDING, for_gradient, rows_per_split
from tritongrad._ops.distances.reference.problem import Problem, batch_shape


def _needs_wide(*tensors: Tensor) -> bool:
    """Whether an offset into these, of which the first two are the operands, or into any scratch may need 64 bits."""
    a, b = tensors[:2]
    n, m, width = (cdiv(size, PADDING) * PADDING for size in (a.shape[-2], b.shape[-2], a.shape[-1]))
    # Only a gradient of few programs is split, so its splits are small. A triangle's offsets are halved last.
    scratch = math.prod(batch_shape(a, b)) * max(n * m, 2 * max(n, m) * width)
    spans = [max(sum(map(mul, x.shape, x.stride())), *x.stride()) for x in tensors]
    return max(scratch, *spans) >= layout.WIDE_FROM


def _halves(
    builder: PlanBuilder, problem: Problem, columns: int, uses: Any, first: int, a: Tensor, b: Tensor
) -> tuple[operands.Halves, Ints]:
    """Both sides split into halves, and each one's padded number of rows."""
    padded = tuple([cdiv(x.shape[-2], PADDING) * PADDING for x in (a, b)])
    split = list(map(operands.SplitOperand, (a, b), (first, first + 1), padded))
    made = operands.plan_halves(builder, columns, *split[problem.triangle :], uses=uses)
    return made._replace(sides=[made.sides[0], made.sides[-1]]), padded


def _pairs(problem: Problem, x: Tensor, transposed: bool = False) -> tuple[tuple[Any, ...], Access]:
    """The strides of a tensor with an element for each pair, and its access. If `transposed`, side 0 is its columns."""
    if problem.triangle:
        return (0, 0, x.stride(0)), Access(1, 1, True)
    x, batch = x.mT if transposed else x, tuple(x.shape[:-2])
    axis = int(not 0 < x.stride(-2) < x.stride(-1))
    strides = operands.batch_axis(batch, operands.batch_strides(batch, x)), *x.stride()[-2:]
    return strides, Access(axis, operands.vector_of(x, axis - 2), False)


def plan_forward(problem: Problem, a: Tensor, b: Tensor) -> Plan:
    batch, n, m, tile = batch_shape(a, b), a.shape[-2], b.shape[-2], FORWARD_TILE.fitted(a.shape[-1])
    shape = problem.result_shape((*batch, n, m, 1))
    outputs = [(shape, dtype) for dtype in problem.result_dtypes() if dtype]
    builder = PlanBuilder((a.dtype, b.dtype), outputs, _needs_wide(a, b))
    made, padded = _halves(builder, problem, tile.columns, halves.CROSS_TERMS, 0, a, b)
    programs, sides = math.prod(batch) * cdiv(n, tile.rows) * cdiv(m, tile.others), operands.sides_of(a, b, batch)
    written = builder.buffer((programs,), torch.int32), *builder.outputs
    strides, access = _pairs(problem, torch.empty(shape, device="meta"))
    tensors, spec = (*made.sides[0], *made.sides[1], *written), operands.row_spec(problem, 128, a, b)
    shared: dict[str, Any] = {"TILE": tile, "RESULT": access}
    own = {**shared, "warps": tile.warps, "SQUARED": problem.squared}
    builder.launch(products.distance_kernel, programs, tensors, sides, padded, strides, made.sizes, **own)
    builder.launch(repairs.close_distances_kernel, programs, (0, 1, *written), sides, strides, **shared, SPEC=spec)
    return builder.plan()


def plan_backward(problem: Problem, grad: Tensor, a: Tensor, b: Tensor, distances: Tensor) -> Runnable:
    batch, width, inputs = batch_shape(a, b), a.shape[-1], (a, b)
    tile, batches = BACKWARD_TILE.fitted(width), math.prod(batch)
    wanted = list(compress(enumerate(inputs), problem.wanted))
    # The kernels give each batch a row-major gradient of its own. For any other operand, torch finishes it.
    whole = all(x.is_contiguous() and math.prod(x.shape[:-2]) == batches for _, x in wanted)
    outputs = [(x.shape, x.dtype) if whole else ((*batch, *x.shape[-2:]), torch.float32) for _, x in wanted]
    builder = PlanBuilder([x.dtype for x in (grad, a, b, distances)], outputs, _needs_wide(a, b, grad))
    (made, anchors, sizes), padded = _halves(builder, problem, tile.columns, halves.LABELS, 1, a, b)
    dense = torch.empty(distances.shape, device="meta")
    for (own, mine), (shape, dtype), target in zip(wanted, outputs, builder.outputs, strict=True):
        theirs, count = inputs[1 - own], mine.shape[-2]
        programs = batches * cdiv(count, tile.rows) * cdiv(width, tile.columns)
        share = rows_per_split(theirs.shape[-2], programs)
        splits = cdiv(theirs.shape[-2], share)
        sums = target if (splits, dtype) == (1, torch.float32) else builder.buffer((splits, *shape), torch.float32)
        strides, access = zip(*[_pairs(problem, x, own == 1) for x in (grad, dense)], strict=True)
        scalars = operands.sides_of(mine, theirs, batch), (padded[own], padded[1 - own]), strides, share
        common = 0, 3, builder.buffer((splits, batches, count), torch.int32), sums
        tensors, spec = (*made[own], *made[1 - own], anchors, *common), operands.row_spec(problem, 128, mine, theirs)
        tile = for_gradient(width, access[1].axis == 0, operands.capability_of(a))
        constants: dict[str, Any] = {"warps": tile.warps, "TILE": tile, "ACCESS": access, "SQUARED": problem.squared}
        constants["VECTOR"] = 1 if width % 4 else 4
        builder.launch(products.distance_gradient_kernel, programs * splits, tensors, *scalars, sizes, **constants)
        programs = splits * batches * cdiv(count, repairs.ROWS.value) * cdiv(width, spec.columns)
        tensors = 1 + own, 2 - own, made[own][2], made[1 - own][2], *common
        constants = {"OTHERS": PADDING, "ACCESS": access, "SPEC": spec}
        builder.launch(repairs.close_gradient_kernel, programs, tensors, *scalars, **constants)
        if sums != target:
            elements = math.prod(shape)
            builder.launch(products.splits_kernel, cdiv(elements, 512), (sums, target), splits, elements, BLOCK=512)
    return builder.plan() if whole else _SummedOverBatches(builder.plan(), problem.wanted)


class _SummedOverBatches(NamedTuple):
    """From a row-major fp32 gradient for each batch to one that is shaped and laid out like its operand."""

    plan: Plan
    wanted: tuple[bool, ...]

    def run(self, grad: Tensor, *saved: Tensor) -> list[Tensor]:
        results = zip(compress(saved[:2], self.wanted), self.plan.run(grad, *saved), strict=True)
        return [torch.empty_like(x).copy_(sums.sum_to_size(x.shape)) for x, sums in results]
