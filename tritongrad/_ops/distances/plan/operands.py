"""Planning that cdist and knn share: how kernels address two batches of rows, and their split into fp16 halves."""

import math
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from tritongrad._core import layout
from tritongrad._core.builder import PlanBuilder
from tritongrad._core.layout import Ints, cdiv
from tritongrad._core.tiles import triton_type
from tritongrad._ops.distances.kernels import anchors, halves
from tritongrad._ops.distances.kernels.rows import RowSpec
from tritongrad._ops.distances.plan.tiling import Capability, anchor_count
from tritongrad._ops.distances.reference.problem import Problem


def capability_of(x: Tensor) -> Capability:
    return torch.cuda.get_device_capability(x.device) if x.is_cuda and torch.version.hip is None else None


def batch_axis(batch: Ints, *strides: Ints) -> tuple[Any, ...]:
    return layout.flattened(layout.collapse(layout.dims_of(batch, *strides), len(strides)))


def batch_strides(batch: Ints, x: Tensor) -> Ints:
    """The strides of x's batches, broadcast to `batch`."""
    return layout.broadcast_strides(x.shape[:-2], x.stride()[:-2], batch)


def vector_of(x: Tensor, axis: int = -1) -> int:
    """How many elements along `axis` one access can move."""
    others = [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1]
    fits = x.stride(axis) == 1 and x.shape[axis] % 4 == 0 and sum([stride % 4 > 0 for stride in others]) == 1
    return 4 if fits else 1


def row_spec(problem: Problem, columns: int, *operands: Tensor) -> RowSpec:
    """With tiles of at most so many `columns`."""
    columns = min(max(layout.power_of_two(operands[0].shape[-1]), 4), columns)
    vectors = tuple([min(vector_of(x), columns) for x in operands])
    return RowSpec(tl.constexpr(problem.method), triton_type(problem.real), columns, vectors)


def sides_of(x: Tensor, y: Tensor, batch: Ints) -> tuple[Any, ...]:
    """The fields of `Sides`."""
    own = [layout.broadcast_strides(z.shape[:-2], layout.dense_strides(z.shape[:-2]), batch) for z in (x, y)]
    batches = batch_axis(batch, batch_strides(batch, x), batch_strides(batch, y), *own)
    return batches, (x.shape[-2], y.shape[-2]), (x.stride(-2), y.stride(-2)), (x.stride(-1), y.stride(-1)), x.shape[-1]


class SplitOperand(NamedTuple):
    """An operand that is to be split into halves."""

    x: Tensor
    number: int
    """Its number among the tensors of the plan."""
    padded: int
    """Its rows, in whole tiles."""
    lengths: int | None = None
    """The number of the tensor with its lengths."""
    group: int = 1

    def sides(self) -> tuple[Any, ...]:
        return sides_of(self.x, self.x, tuple(self.x.shape[:-2]))

    def spec(self, columns: int) -> RowSpec:
        return RowSpec(tl.constexpr("square"), tl.float32, columns, (vector_of(self.x),))

    def pointers(self, *buffers: int) -> tuple[int, ...]:
        return self.number, *buffers, *([] if self.lengths is None else [self.lengths])


class Halves(NamedTuple):
    """The numbers of the buffers that a split fills."""

    sides: list[list[int]]
    """Each operand's halves, scales and squares, and any labels and cross terms."""
    anchors: int
    sizes: tuple[int, int]
    """As `anchors.anchors_of` takes them."""


def plan_halves(
    builder: PlanBuilder, columns: int, *operands: SplitOperand, groups: int = 1, uses: Any = halves.CENTRE
) -> Halves:
    """Splits each operand in chunks of `columns`. The last one gives the centre, and any other anchors."""
    last, count = operands[-1], anchor_count(min(each.x.shape[-2] for each in operands))
    chunks, apart = cdiv(last.x.shape[-1], columns), all(each.x.shape[:-2] == last.x.shape[:-2] for each in operands)
    programs = chunks * (math.prod(last.x.shape[:-2]) if apart else 1)  # batches that broadcast share their anchors
    origins = builder.buffer((programs, anchors.SAMPLE.value, columns), torch.float32)
    votes = [] if uses is halves.CENTRE else [builder.buffer((programs,), torch.float32)]
    lengths = None if last.lengths is None else 2 + len(votes)
    constants: dict[str, Any] = {"SPEC": last.spec(columns), "VOTES": bool(votes), "LENGTHS": lengths}
    builder.launch(anchors.centre_kernel, programs, last.pointers(origins, *votes), last.sides(), **constants)

    made: list[list[int]] = []
    tensors: list[int] = []
    starts, pointers = [0], [0]
    for each in operands:
        batches, rows = math.prod(each.x.shape[:-2]), each.padded
        buffers = [((batches, chunks, rows, 2, columns), torch.float16), *[((batches, rows), torch.float32)] * 2]
        optional = [((batches, rows), torch.int32), ((batches, count, rows), torch.float32)]
        made.append([builder.buffer(*buffer) for buffer in (*buffers, *optional[: uses.value])])
        tensors += each.pointers(origins, *made[-1], *votes)
        starts.append(starts[-1] + batches * rows // halves.ROWS.value)
        pointers.append(len(tensors))
    sizes = chunks * apart, count
    scalars = tuple([(each.sides(), each.padded, sizes, each.group) for each in operands])
    specs = tuple([each.spec(columns) for each in operands])
    constants = {"POINTERS": tuple(pointers), "GROUPS": groups, "USES": uses.value, "SPECS": specs}
    builder.launch(halves.halves_kernel, starts[-1], tensors, tuple(starts), scalars, **constants)
    return Halves(made, origins, sizes)
