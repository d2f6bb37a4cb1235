"""Pure planning for the gradients of knn."""

import math
from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritongrad._core.builder import PlanBuilder
from tritongrad._core.layout import cdiv
from tritongrad._core.plan import Plan, Runnable
from tritongrad._ops.distances.kernels import rows
from tritongrad._ops.neighbours.kernels import gradients
from tritongrad._ops.neighbours.plan import tiling
from tritongrad._ops.neighbours.reference.query import Query, batch_of


def plan_gradients(query: Query, *read: Tensor) -> Runnable:
    """From the incoming gradient, both operands, the distances and the indices to the wanted gradients.

    All but the operands must be row-major.
    """
    _, x, y, _, indices = read
    batch, problem, wanted = batch_of(x, y), query.problem, list(compress((0, 1), query.wanted))
    batches, pairs, width = math.prod(batch), indices.numel(), x.shape[-1]
    sides, form, each = rows.sides_of(x, y, batch), rows.form_of(problem, 64, x, y), pairs // batches
    shared = [math.prod(own.shape[:-2]) < batches for own in (x, y)]
    by_torch = [side for side in wanted if shared[side] or (side == 1 and pairs * each > tiling.COUNTED)]

    naming = PlanBuilder([torch.int64], [((pairs,), torch.int32) for _ in by_torch])
    for side, owners in zip(by_torch, naming.outputs, strict=True):
        naming.launch(gradients.owners_kernel, cdiv(pairs, 512), (0, owners), sides, query.k, SIDE=side, PAIRS=512)
    dtypes = [own.dtype for own in read] + [torch.int32, torch.int64] * len(by_torch)
    steps = PlanBuilder(dtypes, [(read[1 + side].shape, read[1 + side].dtype) for side in wanted])

    def add_up(whose: Any, side: int, count: int, *tensors: int) -> None:
        lanes = 1 if whose is gradients.QUERIES or (whose is gradients.SORTED and 4 * pairs < count) else 8
        tile = max(min(1024 // form.columns, 128) // lanes, 1)
        shape = {"WHOSE": whose.value, "SIDE": side, "ROWS": tile, "PAIRS": lanes, "CHUNK": tiling.CHUNK, "FORM": form}
        programs, scalars = cdiv(count, tile) * cdiv(width, form.columns), (sides, query.k, count, problem.p)
        steps.launch(gradients.pairs_kernel, programs, (1, 2, 0, 3, 4, *tensors), *scalars, **shape)

    for side, target in zip(wanted, steps.outputs, strict=True):
        count = read[1 + side].numel() // width
        if side in by_torch:
            order = [len(read) + 2 * by_torch.index(side) + at for at in range(2)]
        elif side == 1:
            order = [steps.buffer((pairs,), dtype) for dtype in (torch.int32, torch.int64)]
            tensors, programs = (len(read) - 1, *order), batches * cdiv(each, 16)
            steps.launch(gradients.counting_kernel, programs, tensors, each, y.shape[-2], PAIRS=16, OTHERS=128)
        else:
            add_up(gradients.QUERIES, side, count, target)
            continue
        sums = steps.buffer((chunks := cdiv(pairs, tiling.CHUNK), width), problem.real)
        add_up(gradients.CHUNKS, side, chunks, sums, *order)
        add_up(gradients.SORTED, side, count, target, *order, sums)
    return _SortedByTorch(naming.plan(), steps.plan()) if by_torch else steps.plan()


class _SortedByTorch(NamedTuple):
    """Name the row that owns each pair, sort the pairs by that, and then sum each row's."""

    naming: Plan
    summing: Plan

    def run(self, *read: Tensor) -> Sequence[Tensor]:
        return self.summing.run(*read, *[x for owners in self.naming.run(read[-1]) for x in owners.sort(stable=True)])
