"""Pure planning for the search."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tritongrad._core.builder import PlanBuilder
from tritongrad._core.layout import cdiv
from tritongrad._core.plan import Plan
from tritongrad._ops.distances.kernels import rows
from tritongrad._ops.distances.kernels.halves import Wanted, plan_halves
from tritongrad._ops.neighbours.kernels import ranking, search
from tritongrad._ops.neighbours.kernels.search import Blocks
from tritongrad._ops.neighbours.plan import tiling
from tritongrad._ops.neighbours.plan.tiling import FEW_COLUMNS, Tile
from tritongrad._ops.neighbours.reference.query import Query, batch_of


def _capability(x: Tensor) -> tuple[int, int] | None:
    """That of the NVIDIA card which holds `x`, if one does."""
    return torch.cuda.get_device_capability(x.device) if x.is_cuda and torch.version.hip is None else None


class _Planner:
    def __init__(self, query: Query, x: Tensor, y: Tensor, *lengths: Tensor) -> None:
        self.query, self.x, self.y, self.problem = query, x, y, query.problem
        batch = batch_of(x, y)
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


def plan_search(query: Query, x: Tensor, y: Tensor, *lengths: Tensor) -> Plan:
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
