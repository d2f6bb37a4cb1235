"""Pure planning for knn: from settings, shapes and strides to buffers and launches."""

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
from tritongrad._ops.distances.kernels.halves import Wanted, plan_halves
from tritongrad._ops.distances.reference.problem import batch_shape
from tritongrad._ops.neighbours import tiling
from tritongrad._ops.neighbours.kernels import gradients, ranking, search
from tritongrad._ops.neighbours.kernels.search import Blocks
from tritongrad._ops.neighbours.reference import Query
from tritongrad._ops.neighbours.tiling import FEW_COLUMNS, Tile


def _capability(x: Tensor) -> tuple[int, int] | None:
    """That of the NVIDIA card which holds `x`, if one does."""
    return torch.cuda.get_device_capability(x.device) if x.is_cuda and torch.version.hip is None else None


class _Planner:
    def __init__(self, query: Query, x: Tensor, y: Tensor, *lengths: Tensor) -> None:
        self.query, self.x, self.y, self.problem = query, x, y, query.problem
        batch = batch_shape(x, y)
        self.batches, self.sides = math.prod(batch), rows.sides_of(x, y, batch)
        self.queries, (self.count, self.width) = self.batches * x.shape[-2], y.shape[-2:]
        results = [((*batch, x.shape[-2], query.k), dtype) for dtype in query.dtypes()]
        self.steps = PlanBuilder([each.dtype for each in (x, y, *lengths)], results)
        self.lengths = [2 if query.x_padded else None, 2 + query.x_padded if query.y_padded else None]

    def launch(self, function: Any, programs: int, tensors: Sequence[int], *scalars: Any, **constants: Any) -> None:
        """With both sides' layouts, and any lengths after the `tensors`."""
        places = tuple([None if at is None else len(tensors) + at - 2 for at in self.lengths])
        given = *tensors, *[at for at in self.lengths if at is not None]
        self.steps.launch(function, programs, given, self.sides, *scalars, **constants, LENGTHS=places)

    def rank(self, source: Any, read: Sequence[int], splits: int, span: int, listed: int = 0, group: int = 1) -> None:
        """The last step. The best of each split are ranked once more."""
        k, (distances, indices, *unrounded) = self.query.k, self.steps.outputs
        written = [indices, distances, *unrounded]
        if splits > 1:
            written = [self.steps.buffer((self.queries, splits, k), torch.int32)]
        form = rows.form_of(self.problem, 1 if self.width <= FEW_COLUMNS else tiling.RANKED_COLUMNS, self.x, self.y)
        tensors, scalars = (0, 1, *read, *written), (k, splits, span, listed, group, self.problem.p)
        shape = {"SOURCE": source.value, "PAIRS": tiling.RANKED, "SLOTS": tiling.slots(k), "FORM": form}
        places = tuple(range(2 + len(read), len(tensors)))
        self.launch(ranking.ranking_kernel, self.queries * splits, tensors, *scalars, warps=1, **shape, WRITES=places)
        if splits > 1:
            self.rank(ranking.LISTED, written, 1, self.count, splits * k)

    def blocks(self, tile: Tile, kept: int) -> tuple[Blocks, int, int]:
        """The blocks, the programs that search them, and the buffer of the groups that they keep."""
        count, tiles = self.count, self.batches * cdiv(self.x.shape[-2], tile.queries)
        splits = tiling.splits(tiles * tile.warps, count, self.query.k)
        share = cdiv(count, splits * tile.groups * tiling.largest_group(count // splits, self.width, self.query.k))
        group = cdiv(count, splits * tile.groups * share)
        blocks = cdiv(count, group * tile.groups)
        sizes = Blocks(group, blocks * group * tile.groups, splits := cdiv(blocks, share), share, kept)
        return sizes, tiles * splits, self.steps.buffer((self.queries, splits, kept), torch.int32)

    def rank_groups(self, source: Any, read: Sequence[int], tile: Tile, sizes: Blocks) -> None:
        self.rank(source, read, sizes.splits, sizes.share * sizes.group * tile.groups, sizes.kept, sizes.group)

    def pack(self, tile: Tile, sizes: Blocks) -> int:
        y, lengths = self.y, [at for at in self.lengths[1:] if at is not None]
        batches, form = math.prod(y.shape[:-2]), rows.form_of(self.problem, 16, y)
        packed = self.steps.buffer((batches, sizes.padded, self.width), self.problem.real)
        scalars = rows.sides_of(y, y, tuple(y.shape[:-2])), sizes.padded, sizes.group
        shape: dict[str, Any] = {"GROUPS": tile.groups, "FORM": form, "LENGTHS": 2 if lengths else None}
        programs = batches * sizes.padded // tile.groups
        self.steps.launch(search.pack_kernel, programs, (1, packed, *lengths), *scalars, **shape)
        return packed

    def by_differences(self) -> None:
        tile = tiling.for_differences(self.width, self.query.k, self.problem.real.itemsize)
        sizes, programs, groups = self.blocks(tile, self.query.k)
        held, form = self.width if self.width <= FEW_COLUMNS else 0, rows.form_of(self.problem, 1, self.x)
        tensors, scalars = (0, self.pack(tile, sizes), groups), (tuple(sizes), self.problem.p)
        shape = {"TILE": tile, "SLOTS": tiling.slots(sizes.kept), "WIDTH": held, "FORM": form}
        self.launch(search.differences_kernel, programs, tensors, *scalars, warps=tile.warps, **shape)
        self.rank_groups(ranking.IN_RANGE, [groups], tile, sizes)

    def by_products(self) -> None:
        tile = tiling.for_products(self.width, kept := self.query.k + tiling.SPARE)
        sizes, programs, groups = self.blocks(tile, kept)
        padded = cdiv(self.x.shape[-2], tile.queries) * tile.queries
        queries = Wanted(self.x, 0, padded, self.lengths[0])
        others = Wanted(self.y, 1, sizes.padded, self.lengths[1], sizes.group)
        made = plan_halves(self.steps, tile.columns, queries, others, groups=tile.groups)
        bounds = self.steps.buffer((self.queries, sizes.splits), torch.float32)
        scalars = tuple(sizes), padded, tiling.product_error(self.width, _capability(self.x))
        shape = {"TILE": tile, "SLOTS": tiling.slots(kept), "ONE_CHUNK": self.width <= tile.columns}
        self.launch(search.products_kernel, programs, (*made, groups, bounds), *scalars, warps=tile.warps, **shape)
        self.rank_groups(ranking.BOUNDED, [groups, bounds], tile, sizes)


def plan_forward(query: Query, x: Tensor, y: Tensor, *lengths: Tensor) -> Plan:
    """From operands laid out like these, and dense lengths, to a tensor for each of `query.dtypes`."""
    planner, (count, width) = _Planner(query, x, y, *lengths), y.shape[-2:]
    if not tiling.searches(planner.batches, x.shape[-2], count, width, query.k):
        span = cdiv(count, tiling.splits(planner.queries, count, query.k))
        planner.rank(ranking.ALL, (), cdiv(count, span), span)
    elif query.p == 2 and query.problem.real == torch.float32 and width > FEW_COLUMNS:
        planner.by_products()
    else:
        planner.by_differences()
    return planner.steps.plan()


def plan_backward(query: Query, *read: Tensor) -> Runnable:
    """From the incoming gradient, both operands, the distances and the indices to the wanted gradients.

    All but the operands must be row-major.
    """
    _, x, y, _, indices = read
    batch, problem, wanted = batch_shape(x, y), query.problem, list(compress((0, 1), query.wanted))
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
