"""The plan of cummaxmin_backward."""

from typing import NamedTuple

import torch
from torch import Tensor

from tritongrad._core import layout
from tritongrad._core.checks import precise
from tritongrad._core.layout import cdiv, divisor
from tritongrad._core.plan import Kernel, Launch, Plan
from tritongrad._ops.scans.kernels.scatter import find_records_kernel, repair_kernel

REPAIR_PROGRAMS = 3 << 18
"""At most this many mend a scatter with irregular indices, since nearly always they have nothing to do."""


class ScatterPlan(NamedTuple):
    """A sum between records, which is mended if the indices turn out to be other than those of a scan."""

    find_records: Plan
    segment_sum: Plan
    repair: Plan

    def run(self, grad: Tensor, indices: Tensor) -> list[Tensor]:
        records, irregular = grad.new_empty(grad.shape, dtype=torch.bool), grad.new_zeros(1, dtype=torch.int32)
        self.find_records.run(records, irregular, indices)
        (result,) = self.segment_sum.run(grad, records)
        sums = result if precise(grad.dtype) == grad.dtype else torch.empty_like(result, dtype=torch.float32)
        self.repair.run(result, sums, irregular, grad, indices)
        return [result]


def plan_scatter(dim: int, grad: Tensor, indices: Tensor, segment_sum: Plan) -> ScatterPlan:
    """For a gradient and indices laid out like these."""
    grad, indices = torch.atleast_1d(grad, indices)
    shape, dtype, dense = grad.shape, grad.dtype, layout.dense_strides(grad.shape)
    dims = layout.dims_of(shape, dense, grad.stride(), indices.stride())
    wide = layout.needs_wide(dims)
    step = dims.pop(len(shape) - 1 - dim)

    elements = layout.flattened(layout.collapse(layout.dims_of(shape, indices.stride()), 1))
    tile, scalars = min(1024, layout.MAX_TILE), (elements, divisor(dense[dim]), divisor(step.size), indices.stride(dim))
    kernel = Kernel(find_records_kernel, (torch.bool, torch.int32, torch.int64), wide=wide, warps=4, TILE=tile)
    find = Launch(kernel, cdiv(elements[0], tile), scalars)

    lines, side = layout.flattened(layout.collapse(dims, 3)), 16 if layout.MAX_TILE >= 4096 else 4
    dtypes = dtype, precise(dtype), torch.int32, dtype, torch.int64
    kernel = Kernel(repair_kernel, dtypes, wide=wide, warps=4, SIDE=side)
    repair = Launch(kernel, min(cdiv(lines[0], side), REPAIR_PROGRAMS), (lines, step.size, step.strides))
    return ScatterPlan(Plan((), [find]), segment_sum, Plan((), [repair]))
