"""Pure planning for the spatial search: keys along a curve, torch's sort, a tree of boxes, and its traversal."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritongrad._core.builder import PlanBuilder
from tritongrad._core.layout import cdiv
from tritongrad._core.plan import Plan
from tritongrad._core.tiles import triton_type
from tritongrad._ops.distances.plan.operands import row_spec, sides_of
from tritongrad._ops.distances.reference.problem import batch_shape
from tritongrad._ops.neighbours import spatial_tiling as tiling
from tritongrad._ops.neighbours.kernels import curve, traversal, tree
from tritongrad._ops.neighbours.packed import plan_offsets, plan_ranges
from tritongrad._ops.neighbours.plan import searches_groups
from tritongrad._ops.neighbours.query import Query


class SortThenSearch(NamedTuple):
    """Give the rows of both operands keys, sort them in one go, and search a tree over those of y."""

    find_keys: Plan
    search: Plan

    def run(self, *inputs: Tensor) -> Sequence[Tensor]:
        return self.search.run(*inputs, *_sorted(list(self.find_keys.run(*inputs))))


def _sorted(words: list[Tensor]) -> list[Tensor]:
    """The order of keys of several words, their first words in that order, and any second words as they were."""
    second = words[1:2]
    keys, order = words.pop().sort(stable=True)
    while words:
        keys, moved = words.pop().gather(0, order).sort(stable=True)
        order = order.gather(0, moved)
    return [order, keys, *second]


def _rows(x: Tensor) -> int:
    return math.prod(x.shape[:-1])


class _Planner:
    def __init__(self, query: Query, x: Tensor, y: Tensor, *extents: Tensor) -> None:
        self.query, self.x, self.y, self.width = query, x, y, x.shape[-1]
        self.dtypes = [each.dtype for each in (x, y, *extents)]
        self.lengths = 2 if query.x_padded else None, 2 + query.x_padded if query.y_padded else None
        self.clouds = extents[0].shape[0] - 1 if query.packed else 0
        # Rows in no cloud lie before and behind packed clouds, and each batch is followed by its padding.
        self.labels = [self.clouds + 2 if query.packed else 2 * math.prod(each.shape[:-2]) for each in (x, y)]
        self.head = self.width + (11 if query.problem.real == torch.float64 else 8)
        """How many bits the orthant and the exponent take."""
        self.levels = self._levels()

    def _levels(self) -> tuple[int, ...]:
        """How many levels of the curve each word of a key has, so that the words tell any two rows apart."""
        digits = 53 if self.query.problem.real == torch.float64 else 24
        needed = 1 + max(round(-math.log2(torch.finfo(each.dtype).eps)) for each in (self.x, self.y))
        levels = [min((63 - (sum(self.labels) - 1).bit_length() - self.head) // self.width, digits)]
        while sum(levels) < needed:
            levels.append(min(62 // self.width, needed - sum(levels)))
        return tuple(levels)

    def word_dtypes(self) -> list[torch.dtype]:
        """A radix sort takes a pass for each byte."""
        sizes = [levels * self.width for levels in self.levels[1:]]
        return [torch.int64, *[torch.int16 if n < 16 else torch.int32 if n < 32 else torch.int64 for n in sizes]]

    def offsets(self, builder: PlanBuilder) -> int | None:
        return plan_offsets(builder, (2, 3), (len(self.x), len(self.y)), self.clouds) if self.query.packed else None

    def reading(self, x: Tensor) -> dict[str, Any]:
        return {"WIDTH": self.width, "SPEC": row_spec(self.query.problem, 1, x)}

    def find_keys(self) -> Plan:
        shape = (_rows(self.x) + _rows(self.y),)
        builder = PlanBuilder(self.dtypes, [(shape, dtype) for dtype in self.word_dtypes()])
        offsets, last = self.offsets(builder), 1 + len(self.levels)
        for side, x, start, first_cloud in (1, self.y, 0, 0), (0, self.x, _rows(self.y), self.labels[1]):
            extents = {"LENGTHS": self.lengths[side], "OFFSETS": offsets}
            tensors = side, *builder.outputs, *[at for at in extents.values() if at is not None]
            scalars = start, first_cloud, self.levels, (side * (self.clouds + 1), self.clouds)
            constants = self.reading(x)
            constants |= {name: None if at is None else last for name, at in extents.items()}
            programs, sides = cdiv(_rows(x), tiling.KEYED), sides_of(x, x, tuple(x.shape[:-2]))
            builder.launch(curve.keys_kernel, programs, tensors, sides, *scalars, ROWS=tiling.KEYED, **constants)
        return builder.plan()

    def build_tree(self, builder: PlanBuilder, order: int, slow: int) -> tuple[int, int, int]:
        """The buffers of the leaves and of the nodes, and the tree's depth."""
        y, width, real = self.y, self.width, self.query.problem.real
        count, integer = cdiv(_rows(y), tiling.LEAF), torch.int64 if real == torch.float64 else torch.int32
        depth = max(cdiv((count - 1).bit_length(), 2), 1)
        start = count // tiling.FAN
        leaves = builder.buffer((count, width + 1, tiling.LEAF), integer)
        nodes = builder.buffer((start + cdiv(count, tiling.FAN), 2 * width + 1, tiling.FAN), integer)
        tensors, sides = (1, order, leaves, nodes, slow), sides_of(y, y, tuple(y.shape[:-2]))
        constants = {"LEAVES": tiling.GATHERED, "LEAF": tiling.LEAF} | self.reading(y)
        builder.launch(tree.leaves_kernel, cdiv(count, tiling.GATHERED), tensors, sides, start, **constants)
        span = tiling.FAN**tiling.SUBTREE_LEVELS
        constants = {"NODES": span // tiling.FAN, "WIDTH": width, "REAL": triton_type(real)}
        for left in range(depth - 1, 0, -tiling.SUBTREE_LEVELS):
            scalars = start, count, min(left, tiling.SUBTREE_LEVELS)
            builder.launch(tree.nodes_kernel, cdiv(count, span), (nodes,), *scalars, warps=8, **constants)
            start, count = start // span, cdiv(count, span)
        return leaves, nodes, depth

    def search(self) -> Plan:
        """From the operands, their extents, and what `_sorted` gives."""
        query, x, y, batch = self.query, self.x, self.y, batch_shape(self.x, self.y)
        queries, order = math.prod(batch) * x.shape[-2], len(self.dtypes)
        results = [((*batch, x.shape[-2], query.k), dtype) for dtype in query.dtypes()]
        given = [*self.dtypes, torch.int64, *self.word_dtypes()[:2]]
        builder = PlanBuilder(given, results)
        slow = [builder.buffer((size,), torch.int32) for size in (1, queries)]
        leaves, nodes, depth = self.build_tree(builder, order, slow[0])
        offsets = self.offsets(builder)
        extents = *self.lengths, None if offsets is None else plan_ranges(builder, offsets, queries, self.clouds)
        distances, indices, *unrounded = builder.outputs
        written = indices, distances, *unrounded
        tensors = 0, leaves, nodes, *slow, *range(order, len(given)), *written
        tensors += tuple([at for at in extents if at is not None])
        constants = {
            "TILE": tiling.tile_for(query.k, depth, query.problem.real.itemsize),
            "LANES": tiling.LANES,
            **self.reading(x),
            "WRITES": tuple(map(tensors.index, written)),
            "EXTENTS": tuple([None if at is None else tensors.index(at) for at in extents]),
        }
        sizes = _rows(y), depth, 2 ** (self.head + self.levels[0] * self.width) - 1
        scalars = sides_of(x, y, batch), sizes, (query.k, query.p, query.radius, int(query.exclude_self))
        programs, rounds = cdiv(queries, tiling.LANES), tiling.rounds(y.shape[-2] // max(self.clouds, 1), query.k)
        for grid, limit in (programs, rounds), (max(programs, min(queries, tiling.HELPING)), 0):
            turns = limit, *tiling.turns(query.k)
            builder.launch(traversal.traversal_kernel, grid, tensors, *scalars, turns, warps=1, **constants)
        return builder.plan()


def is_spatial(query: Query, x: Tensor, y: Tensor, *extents: Tensor) -> bool:
    """Whether a tree serves this call, and is better than meeting every pair."""
    if not tiling.serves(x.shape[-1], query.p):
        return False
    # A search of groups cannot afford other roots than the square one. It would miss a tie of two sums with one root.
    if query.p not in (1, 2, math.inf) and searches_groups(query, x, y, *extents):
        return True
    # Only the device knows the sizes of packed clouds. This lies between their mean, and one cloud with every row.
    cloud_rows = y.shape[-2] // math.isqrt(max(extents[0].shape[0] - 1, 1) if query.packed else 1)
    queries = math.prod(batch_shape(x, y)) * x.shape[-2]
    return tiling.pays(queries, _rows(y), cloud_rows, query.k)


def plan_spatial(query: Query, x: Tensor, y: Tensor, *extents: Tensor) -> SortThenSearch:
    """From operands laid out like these, and dense lengths or offsets, to a tensor for each of `query.dtypes`."""
    planner = _Planner(query, x, y, *extents)
    return SortThenSearch(planner.find_keys(), planner.search())
