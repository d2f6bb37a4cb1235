"""cummaxmin_backward."""

from typing import Any

import torch
from torch import Tensor

from tritongrad._core import checks
from tritongrad._core.checks import precise
from tritongrad._core.function import Function
from tritongrad._core.plan import Runnable
from tritongrad._core.router import route
from tritongrad._core.specialization import Specialization
from tritongrad._ops.scans.api.extrema import Extremum
from tritongrad._ops.scans.arguments import choose_scan, wrap_dim


class Scatter(Function):
    """The raw gradient of cummax and cummin, which is a scatter-add for any indices. It records no node."""

    op_name, operands = "cummaxmin_backward", 3
    reference = torch.ops.aten.cummaxmin_backward.default

    @classmethod
    def choose(cls, sized: bool, grad: Tensor, input: Tensor, indices: Tensor, dim: Any) -> checks.Decision:
        alike = grad.shape == input.shape == indices.shape and grad.device == input.device == indices.device
        if not alike or grad.dtype != input.dtype or indices.dtype != torch.int64:
            return "torch", "the arguments differ in shape, dtype or device"
        if checks.needs_grad(grad):
            return "torch", "the result needs a gradient"
        return choose_scan(grad, None, dim, grad.dtype in checks.FLOATS)

    @classmethod
    def settings_for(cls, grad: Tensor, input: Tensor, indices: Tensor, dim: int) -> int:
        return wrap_dim(dim, grad)

    @classmethod
    def plan_forward(cls, dim: int, grad: Tensor, indices: Tensor) -> Runnable:
        from tritongrad._ops.scans.plan.scatter import plan_scatter

        records = grad.new_empty(grad.shape, dtype=torch.bool)
        segment_sum = Extremum.plan_backward(Extremum.Settings(dim, False, True, (True,)), grad, records)
        return plan_scatter(dim, grad, indices, segment_sum)

    @classmethod
    def forward_in_torch(cls, dim: int, grad: Tensor, indices: Tensor) -> list[Tensor]:
        stray = (indices < 0) | (indices >= (grad.shape or (1,))[dim])
        wide = grad.to(precise(grad.dtype)).masked_fill(stray, 0)
        return [wide.new_zeros(wide.shape).scatter_add(dim, indices.masked_fill(stray, 0), wide).to(grad.dtype)]

    @classmethod
    def run(cls, spec: Specialization, grad: Tensor, input: Tensor, indices: Tensor) -> Tensor:
        return spec.forward(grad, indices)[0]


def cummaxmin_backward(grad: Tensor, input: Tensor, indices: Tensor, dim: int) -> Tensor:
    """The gradient of `cummax` or `cummin`: each element of `grad`, added into zeros at its index along `dim`.

    The sums are taken in a fixed order. Indices from `cummax` or `cummin` take the fast path, and any others in range
    give the right result, more slowly. The kernels skip indices that are out of range, since raising would need a read
    on the host.

    Args:
        grad: The gradient of the values.
        input: The tensor that was scanned, of the same shape and dtype. Its values are not read.
        indices: The int64 indices that the scan returned, of the same shape.
        dim: The dim along which it was scanned.

    Returns:
        The gradient of `input`.

    Raises:
        IndexError: `dim` is out of range.
        RuntimeError: The shapes, dtypes or devices do not fit.

    Example:
        >>> x = torch.tensor([1.0, 3.0, 2.0, 0.0])
        >>> tritongrad.cummaxmin_backward(torch.ones(4), x, x.cummax(0).indices, 0)
        tensor([1., 3., 0., 0.])
    """
    return route(Scatter, (grad, input, indices, dim))
