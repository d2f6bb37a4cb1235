"""Pure planning for the sampling ops: from settings, shapes and strides to buffers and launches."""

import math
from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritongrad._core import layout
from tritongrad._core.builder import PlanBuilder
from tritongrad._core.checks import precise
from tritongrad._core.layout import cdiv
from tritongrad._core.plan import Launch, Plan, Runnable
from tritongrad._core.tiles import triton_type
from tritongrad._ops.distances.plan.operands import batch_axis, row_spec, sides_of, vector_of
from tritongrad._ops.distances.reference.problem import Problem
from tritongrad._ops.neighbours.kernels.curve import keys_kernel
from tritongrad._ops.neighbours.packed import plan_offsets
from tritongrad._ops.neighbours.spatial_tiling import KEYED
from tritongrad._ops.sampling import tiling
from tritongrad._ops.sampling.kernels.farthest import Pointers, farthest_kernel
from tritongrad._ops.sampling.kernels.points import Columns
from tritongrad._ops.sampling.kernels.rounds import BOARD, Tile
from tritongrad._ops.sampling.kernels.within import within_kernel
from tritongrad._ops.sampling.reference import Ball, Selection
from tritongrad.strided._plans import plan_fill


def _columns(*operands: Tensor) -> Columns:
    real, held = precise(operands[0].dtype), tiling.held_width(operands[0].shape[-1])
    return Columns(triton_type(real), held, 1 if held else min(*map(vector_of, operands), 16 // real.itemsize))


def _needs_wide(results: int, *operands: Tensor) -> bool:
    dims = [layout.dims_of(x.shape, x.stride()) for x in operands]
    return results >= layout.WIDE_FROM or any(map(layout.needs_wide, dims))


def _multiprocessors(x: Tensor) -> int:
    return torch.cuda.get_device_properties(x.device).multi_processor_count if x.is_cuda else 2


def _tile(x: Tensor, clouds: int, k: int, packed: bool) -> Tile:
    """Packed clouds have lengths that only the device knows, so there is room for most and rounds for the rest."""
    columns, (rows, width) = _columns(x), x.shape[-2:]
    fields = columns.real, columns.held, columns.vector
    call = width, precise(x.dtype).itemsize, clouds, k
    if whole := tiling.whole_tile(rows, *call):
        return Tile(*fields, *whole, 0, 0)
    if packed:
        rows = cdiv(rows, clouds)
        whole = tiling.whole_tile(rows * 3 // 2, *call) or tiling.whole_tile(rows, *call)
    threads, each = whole or (tiling.THREADS if columns.held else tiling.WIDE, 0)
    if not columns.held:
        return Tile(*fields, threads, each, 1, 1)
    return Tile(*fields, threads, each, tiling.BLOCK // threads, tiling.listed_rows(rows) // threads)


class _Sampler:
    """The plans of one call of farthest_points."""

    def __init__(self, selection: Selection, x: Tensor, *integers: Tensor) -> None:
        self.selection, self.x, self.dtypes = selection, x, [each.dtype for each in (x, *integers)]
        self.batch, (self.rows, self.width), self.total = tuple(x.shape[:-2]), x.shape[-2:], math.prod(x.shape[:-1])
        self.shape = (integers[0].shape[0] - 1,) if selection.packed else self.batch
        self.clouds, self.real = math.prod(self.shape), precise(x.dtype)
        self.tile = _tile(x, self.clouds, selection.k, selection.packed)

    def extents(self, builder: PlanBuilder) -> list[int]:
        """The tensor of the lengths or of the rising offsets, if there is one."""
        if self.selection.packed:
            return [plan_offsets(builder, [1], [self.rows], self.clouds)]
        return [1] if self.selection.padded else []

    def find_keys(self) -> Plan:
        """One word of the keys by which the neighbour search sorts. Sorted, each cloud keeps the places that it had."""
        x, (_, _, padded, packed) = self.x, self.selection
        builder = PlanBuilder(self.dtypes, [((self.total,), torch.int64)])
        # The cloud, the orthant and the exponent come before the levels of the curve.
        head = (2 * self.clouds + 1).bit_length() + self.width + (11 if self.real == torch.float64 else 8)
        scalars = sides_of(x, x, self.batch), 0, 0, (min((63 - head) // self.width, 24),), (0, self.clouds)
        extents: dict[str, Any] = {"LENGTHS": 2 if padded else None, "OFFSETS": 2 if packed else None}
        tensors, spec = (0, *builder.outputs, *self.extents(builder)), row_spec(Problem(2.0, x.dtype, ()), 1, x)
        programs = cdiv(self.total, KEYED)
        builder.launch(keys_kernel, programs, tensors, *scalars, ROWS=KEYED, WIDTH=self.width, SPEC=spec, **extents)
        return builder.plan()

    def scratch(self, builder: PlanBuilder) -> tuple[list[int], Launch]:
        """The buffers of a `Scratch` for each cloud that may need rounds, and the launch that clears the boards."""
        tile, key = self.tile, torch.int64 if self.real == torch.float64 else torch.int32
        slots = cdiv(self.total, tile.whole * tile.threads) if tile.whole else self.clouds
        blocks, boards = self.total // (tile.block * tile.threads) + slots, (slots * BOARD.value,)
        buffers = [
            builder.buffer(boards, torch.int64),
            builder.buffer((self.total,), key),
            builder.buffer((slots, 2, tile.listed * tile.threads), key),
            builder.buffer((blocks, max(tile.held, 1), 2), self.real),
        ]
        return buffers, plan_fill(boards, (1,), 8, 0).launches[0].on(buffers[0])

    def select(self, ordered: bool) -> Plan:
        """If the rows are `ordered`, that order is one more input."""
        x, tile, (k, start, padded, _) = self.x, self.tile, self.selection
        wide = _needs_wide(self.clouds * max(k, 2 * tile.listed * tile.threads), x)
        builder = PlanBuilder(self.dtypes + [torch.int64] * ordered, [((*self.shape, k), torch.int64)], wide)
        optional = {"lengths" if padded else "offsets": self.extents(builder)}
        clearing: list[Launch] = []
        if start is None:
            optional["starts"] = [len(self.dtypes) - 1]
        if tile.block:
            optional["scratch"], *clearing = self.scratch(builder)
        if ordered:
            optional["order"] = [len(self.dtypes), builder.buffer((self.width, self.total), self.real)]
        tensors = 0, *builder.outputs, *chain(*optional.values())
        at = Pointers(**{name: tensors.index(numbers[0]) for name, numbers in optional.items() if numbers})

        share = cdiv(self.total, tiling.PROGRAMS * _multiprocessors(x))
        # Wide rows are worth many programs at the price of short lists.
        groups = tile.listed * tile.threads // (tiling.ENTRIES[0] if tile.held else 2)
        helpers = max(min(self.rows // share, groups, tiling.HELPERS // self.clouds), 1)
        layout = batch_axis(self.batch, x.stride()[:-2]), self.rows, *x.stride()[-2:], self.width
        scalars = layout, self.clouds, k, min(start or 0, self.rows), (share, groups, tiling.ENTRIES[1])
        constants: dict[str, Any] = {"warps": cdiv(tile.threads, 32), "PLANNED": tile, "AT": at}
        builder.launch(farthest_kernel, self.clouds * helpers, tensors, *scalars, **constants)
        plan = builder.plan()
        return Plan(plan.outputs, [*clearing, *plan.launches], plan.scratch)


class _SortThenSelect(NamedTuple):
    """Give the rows keys along a curve, sort them, and sample with blocks of rows that lie close together."""

    find_keys: Plan
    select: Plan

    def run(self, *inputs: Tensor) -> Sequence[Tensor]:
        return self.select.run(*inputs, self.find_keys.run(*inputs)[0].sort().indices)


def plan_farthest(selection: Selection, x: Tensor, *integers: Tensor) -> Runnable:
    """From an x laid out like this, and dense lengths, offsets and starts, to the indices."""
    sampler = _Sampler(selection, x, *integers)
    if sampler.tile.block and tiling.sorts(sampler.clouds, sampler.total, sampler.width, selection.k):
        return _SortThenSelect(sampler.find_keys(), sampler.select(True))
    return sampler.select(False)


def plan_within(ball: Ball, x: Tensor, y: Tensor, *lengths: Tensor) -> Plan:
    """From operands laid out like these, and dense lengths, to the indices."""
    shape, batch, columns = (*x.shape[:-1], ball.k), tuple(x.shape[:-2]), _columns(x, y)
    inputs = [each.dtype for each in (x, y, *lengths)]
    queries, rows = tiling.within_tile(math.prod(x.shape[:-1]), x.shape[-1])
    builder = PlanBuilder(inputs, [(shape, torch.int64)], _needs_wide(math.prod(shape) + queries * ball.k, x, y))
    places = 3 if ball.x_padded else None, 3 + ball.x_padded if ball.y_padded else None
    programs, tensors = math.prod(batch) * cdiv(x.shape[-2], queries), (0, 1, *builder.outputs, *range(2, len(inputs)))
    tile: dict[str, Any] = {"QUERIES": queries, "ROWS": rows, "LANES": tiling.LANES, "PLANNED": columns}
    scalars = sides_of(x, y, batch), ball.k, ball.radius
    builder.launch(within_kernel, programs, tensors, *scalars, warps=1, **tile, LENGTHS=places)
    return builder.plan()
