"""Pure planning for knn: from settings, shapes and strides to buffers and launches."""

import math
from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritongrad._core.builder import PlanBuilder
from tritongrad._core.layout import Ints, cdiv
from tritongrad._core.plan import Plan, Runnable
from tritongrad._ops.distances.plan.operands import SplitOperand, capability_of, plan_halves, row_spec, sides_of
from tritongrad._ops.distances.reference.problem import batch_shape
from tritongrad._ops.neighbours import tiling
from tritongrad._ops.neighbours.kernels import gradients, ranking, search
from tritongrad._ops.neighbours.kernels.search import Blocks
from tritongrad._ops.neighbours.packed import plan_offsets, plan_ranges
from tritongrad._ops.neighbours.query import Query
from tritongrad._ops.neighbours.tiling import FEW_COLUMNS, Tile


def _clouds(query: Query, x: Tensor, y: Tensor, *extents: Tensor) -> tuple[int, int, int]:
    """How many there are, and the queries and rows of each. Of packed ones, the host knows only the mean sizes."""
    if not query.packed:
        return math.prod(batch_shape(x, y)), x.shape[-2], y.shape[-2]
    clouds = max(extents[0].shape[0] - 1, 1)
    return clouds, cdiv(x.shape[-2], clouds), cdiv(y.shape[-2], clouds)


def searches_groups(query: Query, x: Tensor, y: Tensor, *extents: Tensor) -> bool:
    """Whether there are too many pairs to rank them all."""
    return tiling.searches(*_clouds(query, x, y, *extents), x.shape[-1], query.k)


class _Search:
    """The launches of one forward pass: a search that narrows the candidates, if it pays, and their exact ranking."""

    def __init__(self, query: Query, x: Tensor, y: Tensor, *extents: Tensor) -> None:
        self.query, self.x, self.y, self.problem = query, x, y, query.problem
        batch = batch_shape(x, y)
        self.batches, self.sides = math.prod(batch), sides_of(x, y, batch)
        self.queries, (self.count, self.width) = self.batches * x.shape[-2], y.shape[-2:]
        results = [((*batch, x.shape[-2], query.k), dtype) for dtype in query.dtypes()]
        self.builder = PlanBuilder([each.dtype for each in (x, y, *extents)], results)
        self.lengths = [2 if query.x_padded else None, 2 + query.x_padded if query.y_padded else None]
        self.ranges, self.clouds = None, _clouds(query, x, y, *extents)
        self.cloud_rows = self.clouds[2]
        if query.packed:
            clouds = extents[0].shape[0] - 1
            rising = plan_offsets(self.builder, (2, 3), (self.queries, self.count), clouds)
            self.ranges = plan_ranges(self.builder, rising, self.queries, clouds)
        self.needed = query.k + query.exclude_self + 2 * query.packed
        """How many groups are sure to hold the k nearest rows."""

    def launch(self, function: Any, programs: int, tensors: Sequence[int], *scalars: Any, **constants: Any) -> None:
        """With both sides' layouts, and any lengths or ranges after the `tensors`."""
        extents = *self.lengths, self.ranges
        given = *tensors, *[at for at in extents if at is not None]
        places = tuple([None if at is None else given.index(at) for at in extents])
        self.builder.launch(function, programs, given, self.sides, *scalars, **constants, EXTENTS=places)

    def rank(self, source: Any, inputs: Sequence[int], splits: int, span: int, listed: int = 0, group: int = 1) -> None:
        """The last step. The best of each split are ranked once more."""
        k, (distances, indices, *unrounded) = self.query.k, self.builder.outputs
        written = [indices, distances, *unrounded]
        if splits > 1:
            written = [self.builder.buffer((self.queries, splits, k), torch.int32)]
        spec = row_spec(self.problem, 1 if self.width <= FEW_COLUMNS else tiling.RANKED_COLUMNS, self.x, self.y)
        tensors = 0, 1, *inputs, *written
        scalars = k, splits, span, listed, group, self.problem.p, self.query.radius, int(self.query.exclude_self)
        shape = {"SOURCE": source.value, "PAIRS": tiling.RANKED, "SLOTS": tiling.slots(k), "SPEC": spec}
        places = tuple(range(2 + len(inputs), len(tensors)))
        self.launch(ranking.ranking_kernel, self.queries * splits, tensors, *scalars, warps=1, **shape, WRITES=places)
        if splits > 1:
            self.rank(ranking.LISTED, written, 1, self.count, splits * k)

    def blocks(self, tile: Tile, kept: int, places: int) -> tuple[Blocks, int]:
        """The blocks of a search in this `tile`, and the buffer of the groups that it keeps.

        Each split has a multiple of so many `places` for groups.
        """
        count, tiles = self.count, self.batches * cdiv(self.x.shape[-2], tile.queries)
        splits = tiling.splits(tiles * tile.warps, count, self.query.k)
        largest = tiling.largest_group(min(count // splits, self.cloud_rows), self.width, self.query.k)
        share = cdiv(count, splits * places * min(largest, cdiv(self.cloud_rows, places)))
        group = cdiv(count, splits * places * share)
        blocks = cdiv(count, group * places)
        sizes = Blocks(group, blocks * group * places, splits := cdiv(blocks, share), share * places, kept)
        return sizes, self.builder.buffer((self.queries, splits, kept), torch.int32)

    def search(
        self, kernel: Any, tile: Tile, sizes: Blocks, tensors: Sequence[int], *scalars: Any, **more: Any
    ) -> None:
        programs = self.batches * cdiv(self.x.shape[-2], tile.queries) * sizes.splits
        shape = {"warps": tile.warps, "TILE": tile, "SLOTS": tiling.slots(sizes.kept)}
        self.launch(kernel, programs, tensors, tuple(sizes), *scalars, **shape, **more)

    def rank_groups(self, source: Any, inputs: Sequence[int], sizes: Blocks) -> None:
        self.rank(source, inputs, sizes.splits, sizes.share * sizes.group, sizes.kept, sizes.group)

    def pack(self, tile: Tile, sizes: Blocks, tensors: Sequence[int], layout: Ints = ()) -> None:
        y, lengths = self.y, [at for at in self.lengths[1:] if at is not None]
        scalars = sides_of(y, y, tuple(y.shape[:-2])), sizes.padded, sizes.group, layout
        shape: dict[str, Any] = {"GROUPS": tile.groups, "RUN": tile.columns, "SPEC": row_spec(self.problem, 16, y)}
        programs, place = math.prod(y.shape[:-2]) * sizes.padded // tile.groups, 1 + len(tensors) if lengths else None
        self.builder.launch(search.pack_kernel, programs, (1, *tensors, *lengths), *scalars, **shape, LENGTHS=place)

    def differences(self, tile: Tile, sizes: Blocks, *tensors: int) -> None:
        """`tensors` are the packed rows, the groups and, for a second search, the first one's bounds."""
        held = self.width if self.width <= FEW_COLUMNS else 0
        shape = {"WIDTH": held, "AGAIN": len(tensors) > 2, "SPEC": row_spec(self.problem, 1 if held else 4, self.x)}
        self.search(search.differences_kernel, tile, sizes, (0, *tensors), self.problem.p, **shape)

    def by_differences(self) -> None:
        tile = tiling.for_differences(self.width, self.needed, self.problem.real.itemsize)
        sizes, groups = self.blocks(tile, self.needed, tile.groups)
        width = cdiv(self.width, tile.columns) * tile.columns
        packed = self.builder.buffer((*self.y.shape[:-2], sizes.padded, width), self.problem.real)
        self.pack(tile, sizes, [packed])
        self.differences(tile, sizes, packed, groups)
        self.rank_groups(ranking.IN_RANGE, [groups], sizes)

    def by_products(self) -> None:
        kept, queries = self.needed + tiling.spare(self.needed), self.x.shape[-2]
        capability = capability_of(self.x)
        tile, second = tiling.for_products(self.width, kept, capability), tiling.for_differences(self.width, kept, 4)
        again = tiling.searches_again(*self.clouds, self.width)
        sizes, groups = self.blocks(tile, kept, second.groups if again else tile.groups)
        own = SplitOperand(self.x, 0, cdiv(queries, tile.queries) * tile.queries, self.lengths[0])
        others = SplitOperand(self.y, 1, sizes.padded, self.lengths[1], sizes.group)
        made = plan_halves(self.builder, tile.columns, own, others, groups=tile.groups).sides
        bounds = self.builder.buffer((self.queries, sizes.splits), torch.float32)
        scalars = own.padded, self.needed, tiling.product_error(self.width, capability)
        shape = {"ONE_CHUNK": self.width <= tile.columns, "AGAIN": again}
        tiles = own.padded // tile.queries
        flags = [self.builder.buffer((self.batches, sizes.splits, tiles), torch.int32)] if again else []
        tensors = *made[0], *made[1], groups, bounds, *flags
        self.search(search.products_kernel, tile, sizes, tensors, *scalars, **shape)
        if again:
            packed = made[1][0]  # the halves of y are no longer needed, and take as many bytes
            shared, each = math.prod(self.y.shape[:-2]) < self.batches, sizes.splits * tiles
            read = (0, 0, self.batches * each) if shared else (each, tiles, tiles)
            self.pack(second, sizes, [packed, *flags], (sizes.share // second.groups, *read))
            self.differences(second, sizes, packed, groups, bounds)
        self.rank_groups(ranking.BOUNDED, [groups, bounds], sizes)


def plan_forward(query: Query, x: Tensor, y: Tensor, *extents: Tensor) -> Plan:
    """From operands laid out like these, and dense lengths or offsets, to a tensor for each of `query.dtypes`."""
    planner, (count, width) = _Search(query, x, y, *extents), y.shape[-2:]
    if not searches_groups(query, x, y, *extents):
        span = cdiv(count, tiling.splits(planner.queries, count, query.k))
        planner.rank(ranking.ALL, (), cdiv(count, span), span)
    elif query.p == 2 and query.problem.real == torch.float32 and tiling.suits_products(width, planner.needed):
        planner.by_products()
    else:
        planner.by_differences()
    return planner.builder.plan()


def plan_backward(query: Query, *inputs: Tensor) -> Runnable:
    """From the incoming gradient, both operands, the distances and the indices to the wanted gradients.

    All but the operands must be row-major.
    """
    _, x, y, _, indices = inputs
    batch, problem, wanted = batch_shape(x, y), query.problem, list(compress((0, 1), query.wanted))
    batches, pairs, width = math.prod(batch), indices.numel(), x.shape[-1]
    sides, spec, each = sides_of(x, y, batch), row_spec(problem, 64, x, y), pairs // batches
    shared = [math.prod(own.shape[:-2]) < batches for own in (x, y)]
    # A counting kernel sorts few pairs within one batch. For the sides that it cannot serve, torch sorts them.
    sorted_sides = [side for side in wanted if shared[side] or (side == 1 and pairs * each > tiling.COUNTED)]

    find_owners = PlanBuilder([torch.int64], [((pairs,), torch.int32) for _ in sorted_sides])
    for side, owners in zip(sorted_sides, find_owners.outputs, strict=True):
        find_owners.launch(gradients.owners_kernel, cdiv(pairs, 512), (0, owners), sides, query.k, SIDE=side, PAIRS=512)
    dtypes = [own.dtype for own in inputs] + [torch.int32, torch.int64] * len(sorted_sides)
    builder = PlanBuilder(dtypes, [(inputs[1 + side].shape, inputs[1 + side].dtype) for side in wanted])

    def sum_pairs(mode: Any, side: int, count: int, *tensors: int) -> None:
        # For points, 4 lanes a row take half the time of 8. With fewer, rows that many queries pick hold up their tile.
        lanes = 4 if mode is gradients.SORTED and spec.columns <= 4 else 8
        lanes = 1 if mode is gradients.QUERIES or (mode is gradients.SORTED and 4 * pairs < count) else lanes
        tile = max(min(1024 // spec.columns, 128) // lanes, 1)
        shape = {"MODE": mode.value, "SIDE": side, "ROWS": tile, "PAIRS": lanes, "CHUNK": tiling.CHUNK, "SPEC": spec}
        shape["SUMS"] = max(lanes, 32 // spec.columns)
        programs, scalars = cdiv(count, tile) * cdiv(width, spec.columns), (sides, query.k, count, problem.p)
        builder.launch(gradients.pairs_kernel, programs, (1, 2, 0, 3, 4, *tensors), *scalars, **shape)

    for side, target in zip(wanted, builder.outputs, strict=True):
        count = inputs[1 + side].numel() // width
        if side in sorted_sides:
            order = [len(inputs) + 2 * sorted_sides.index(side) + at for at in range(2)]
        elif side == 1:
            order = [builder.buffer((pairs,), dtype) for dtype in (torch.int32, torch.int64)]
            tensors, programs = (len(inputs) - 1, *order), batches * cdiv(each, 16)
            builder.launch(gradients.counting_kernel, programs, tensors, each, y.shape[-2], PAIRS=16, OTHERS=128)
        else:
            sum_pairs(gradients.QUERIES, side, count, target)
            continue
        sums = builder.buffer((chunks := cdiv(pairs, tiling.CHUNK), width), problem.real)
        sum_pairs(gradients.CHUNKS, side, chunks, sums, *order)
        sum_pairs(gradients.SORTED, side, count, target, *order, sums)
    return _SortThenSum(find_owners.plan(), builder.plan()) if sorted_sides else builder.plan()


class _SortThenSum(NamedTuple):
    """Name the row that owns each pair, sort the pairs by that, and then sum each row's."""

    find_owners: Plan
    sum_pairs: Plan

    def run(self, *inputs: Tensor) -> Sequence[Tensor]:
        orders = [x for owners in self.find_owners.run(inputs[-1]) for x in owners.sort(stable=True)]
        return self.sum_pairs.run(*inputs, *orders)
