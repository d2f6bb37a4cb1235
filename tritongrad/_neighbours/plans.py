"""Pure planning for knn."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tritongrad._distances import rows
from tritongrad._distances.halves import Wanted, plan_halves
from tritongrad._launch.launch import Launches
from tritongrad._launch.layout import cdiv, power_of_two
from tritongrad._launch.steps import Steps
from tritongrad._neighbours import gradients, ranking, search
from tritongrad._neighbours.query import Query, batch_of
from tritongrad._neighbours.search import Blocks, Tile
from tritongrad._routing.plan import Run

# Measured on an H100. A tile must fit the 99 KiB of shared memory that the smaller cards have.
POINTS, NARROW, WIDE = Tile(8, 128, 1), Tile(4, 128, 1), Tile(16, 128, 1)
"""For direct differences, up to 4 columns, up to `rows.NARROW`, and beyond."""
HELD, STREAMED = Tile(128, 64, 4, 64, 3), Tile(64, 128, 4, 32, 3)
"""On tensor cores, where the queries are one chunk of columns, and where they are more."""
GROUP, CONTEST = 32, 6
"""The most rows in a group, and how many terms the ranking takes in the time of one group's contest in the search."""
SPARE = 3
"""How many more groups than k a search on tensor cores keeps, so that their bound clears the k-th distance."""
WARPS = 1024
"""The rows are split until so many warps have work ..."""
MERGED, LEAST_SPAN = 4096, 1024
"""... but a query has at most so many candidates from its splits, each of which has at least so many rows."""
LEAST_QUERIES, LEAST_TERMS = 8, 1 << 22
"""Below either, ranking every row is quicker than searching first."""
RANKED, RANKED_COLUMNS = 32, 16
"""The tile in which one query meets its candidates."""
CHUNK = 128
"""How many pairs of one row are summed beforehand."""


def _slots(count: int) -> int:
    return 1 if count == 1 else max(power_of_two(count), 4)


def _splits(warps: int, count: int, k: int) -> int:
    return max(min(WARPS // warps, MERGED // k, count // LEAST_SPAN), 1)


class _Planner:
    def __init__(self, query: Query, x: Tensor, y: Tensor, *lengths: Tensor) -> None:
        self.query, self.x, self.y, self.problem = query, x, y, query.problem
        batch = batch_of(x, y)
        self.batches, self.sides = math.prod(batch), rows.sides_of(x, y, batch)
        self.queries = self.batches * x.shape[-2]
        self.steps = Steps(
            [each.dtype for each in (x, y, *lengths)],
            [((*batch, x.shape[-2], query.k), dtype) for dtype in query.dtypes()],
        )
        self.lengths = [2 if query.x_padded else None, 2 + query.x_padded if query.y_padded else None]

    def launch(self, function: Any, programs: int, tensors: Sequence[int], *scalars: Any, **constants: Any) -> None:
        """With both sides' layouts, and any lengths after the `tensors`."""
        places = tuple([None if at is None else len(tensors) + at - 2 for at in self.lengths])
        given = *tensors, *[at for at in self.lengths if at is not None]
        self.steps.launch(function, programs, given, self.sides, *scalars, **constants, LENGTHS=places)

    def rank(self, source: Any, read: Sequence[int], splits: int, span: int, listed: int = 0, group: int = 1) -> None:
        """The last step. The best of each split are ranked once more."""
        k, (distances, indices, *unrounded) = self.query.k, self.steps.outputs
        written = (
            [indices, distances, *unrounded]
            if splits == 1
            else [self.steps.buffer((self.queries, splits, k), torch.int32)]
        )
        form = rows.form_of(self.problem, 1 if self.x.shape[-1] <= rows.NARROW else RANKED_COLUMNS, self.x, self.y)
        tensors, scalars = (0, 1, *read, *written), (k, splits, span, listed, group, self.problem.p)
        shape = {"SOURCE": source.value, "PAIRS": RANKED, "SLOTS": _slots(k), "FORM": form}
        places = tuple(range(2 + len(read), len(tensors)))
        self.launch(ranking.ranking_kernel, self.queries * splits, tensors, *scalars, warps=1, **shape, WRITES=places)
        if splits > 1:
            self.rank(ranking.LISTED, written, 1, self.y.shape[-2], splits * k)

    def blocks(self, tile: Tile, kept: int) -> tuple[Blocks, int, int]:
        """The blocks, the programs that search them, and the buffer of the groups that they keep."""
        count, tiles = self.y.shape[-2], self.batches * cdiv(self.x.shape[-2], tile.queries)
        splits = _splits(tiles * tile.warps, count, self.query.k)
        # Larger groups make the search cheaper, and the ranking dearer.
        most = max(min(GROUP, math.isqrt(CONTEST * count // (splits * kept * self.x.shape[-1]))), 1)
        share = cdiv(count, splits * tile.groups * most)
        group = cdiv(count, splits * tile.groups * share)
        blocks = cdiv(count, group * tile.groups)
        sizes = Blocks(group, blocks * group * tile.groups, splits := cdiv(blocks, share), share, kept)
        return sizes, tiles * splits, self.steps.buffer((self.queries, splits, kept), torch.int32)

    def rank_groups(self, source: Any, read: Sequence[int], tile: Tile, sizes: Blocks) -> None:
        self.rank(source, read, sizes.splits, sizes.share * sizes.group * tile.groups, sizes.kept, sizes.group)

    def by_differences(self) -> None:
        x, y, width = self.x, self.y, self.x.shape[-1]
        tile = POINTS if width <= 4 else NARROW if width <= rows.NARROW else WIDE
        if self.problem.real == torch.float64 or self.query.k > 32:  # for the registers
            tile = replace(tile, queries=tile.queries // 2)
        sizes, programs, groups = self.blocks(tile, self.query.k)
        own, lengths = math.prod(y.shape[:-2]), [at for at in self.lengths[1:] if at is not None]
        packed, alone = (
            self.steps.buffer((own, sizes.padded, width), self.problem.real),
            rows.sides_of(y, y, tuple(y.shape[:-2])),
        )
        layout: dict[str, Any] = {
            "GROUPS": tile.groups,
            "FORM": rows.form_of(self.problem, 16, y),
            "LENGTHS": 2 if lengths else None,
        }
        tiles = own * sizes.padded // tile.groups
        self.steps.launch(search.pack_kernel, tiles, (1, packed, *lengths), alone, sizes.padded, sizes.group, **layout)
        shape = {
            "TILE": tile,
            "SLOTS": _slots(sizes.kept),
            "WIDTH": width * (width <= rows.NARROW),
            "FORM": rows.form_of(self.problem, 1, x),
        }
        self.launch(
            search.differences_kernel,
            programs,
            (0, packed, groups),
            tuple(sizes),
            self.problem.p,
            warps=tile.warps,
            **shape,
        )
        self.rank_groups(ranking.IN_RANGE, [groups], tile, sizes)

    def by_products(self) -> None:
        width = self.x.shape[-1]
        tile = replace(HELD, columns=max(power_of_two(width), 16)) if width <= HELD.columns else STREAMED
        if self.query.k + SPARE > 32:  # for the registers
            tile = replace(tile, queries=64)
        sizes, programs, groups = self.blocks(tile, self.query.k + SPARE)
        padded = cdiv(self.x.shape[-2], tile.queries) * tile.queries
        operands = (
            Wanted(self.x, 0, padded, self.lengths[0]),
            Wanted(self.y, 1, sizes.padded, self.lengths[1], sizes.group, tile.groups),
        )
        made, bounds = (
            plan_halves(self.steps, tile.columns, *operands),
            self.steps.buffer((self.queries, sizes.splits), torch.float32),
        )
        # Each instruction of a tensor core sums 16 products and truncates. The halves and the squares add a little.
        error = (3 * cdiv(width, 16) + 6) * 2.0**-21
        shape = {"TILE": tile, "SLOTS": _slots(sizes.kept), "ONE_CHUNK": width <= tile.columns}
        self.launch(
            search.products_kernel,
            programs,
            (*made, groups, bounds),
            tuple(sizes),
            padded,
            error,
            warps=tile.warps,
            **shape,
        )
        self.rank_groups(ranking.BOUNDED, [groups, bounds], tile, sizes)


def plan_search(query: Query, x: Tensor, y: Tensor, *lengths: Tensor) -> Launches:
    """From operands laid out like these, and dense lengths, to a tensor for each of `query.dtypes`."""
    planner, (count, width) = _Planner(query, x, y, *lengths), y.shape[-2:]
    if x.shape[-2] < LEAST_QUERIES or planner.queries * count * width < LEAST_TERMS or count < 8 * query.k:
        span = cdiv(count, _splits(planner.queries, count, query.k))
        planner.rank(ranking.ALL, (), cdiv(count, span), span)
    elif query.p == 2 and query.problem.real == torch.float32 and width > rows.NARROW:
        planner.by_products()
    else:
        planner.by_differences()
    return planner.steps.launches()


def plan_gradient(query: Query, side: int, *read: Tensor) -> Run:
    """From both operands and a dense incoming gradient, distances and indices, like these, to one side's gradient."""
    x, y, *_, indices = read
    own, batch, problem = read[side], batch_of(x, y), query.problem
    sides, pairs, width = rows.sides_of(x, y, batch), indices.numel(), own.shape[-1]
    form, dtypes = rows.form_of(problem, 64, x, y), [each.dtype for each in read]

    def launch(steps: Steps, whose: Any, count: int, *tensors: int) -> None:
        lanes = 1 if whose is gradients.QUERIES or pairs < count else 8
        tile = max(min(1024 // form.columns, 128) // lanes, 1)
        shape = {"WHOSE": whose.value, "SIDE": side, "ROWS": tile, "PAIRS": lanes, "CHUNK": CHUNK, "FORM": form}
        programs = cdiv(count, tile) * cdiv(width, form.columns)
        steps.launch(
            gradients.pairs_kernel, programs, (0, 1, 2, 3, 4, *tensors), sides, query.k, count, problem.p, **shape
        )

    if side == 0 and math.prod(x.shape[:-2]) == math.prod(batch):
        steps = Steps(dtypes, [(x.shape, x.dtype)])
        launch(steps, gradients.QUERIES, x.numel() // width, *steps.outputs)
        return steps.launches().or_else(None)

    naming = Steps([torch.int64], [((pairs,), torch.int32)])
    naming.launch(gradients.owners_kernel, cdiv(pairs, 512), (0, 1), sides, query.k, SIDE=side, PAIRS=512)
    steps = Steps([*dtypes, torch.int32, torch.int64], [(own.shape, own.dtype)])
    sums = steps.buffer((cdiv(pairs, CHUNK), width), problem.real)
    launch(steps, gradients.CHUNKS, cdiv(pairs, CHUNK), sums, 5, 6)
    launch(steps, gradients.SORTED, own.numel() // width, *steps.outputs, 5, 6, sums)
    owners, summing = naming.launches(), steps.launches()
    return lambda *read: summing.run(None, *read, *owners.run(None, read[-1])[0].sort(stable=True))
