"""cummaxmin_backward: the raw gradient of cummax and cummin, which is a scatter-add for any indices."""

from typing import Any

import torch
from torch import Tensor

from tritongrad._runtime import checks, gate, tuning
from tritongrad._runtime.checks import precise
from tritongrad._runtime.compiler import KernelFailure
from tritongrad._scans.engine import choose_scan, wrap_dim
from tritongrad._scans.extrema import segment_sum
from tritongrad.distributed import _hooks as hooks


def _by_torch(grad: Tensor, indices: Tensor, dim: int) -> Tensor:
    stray = (indices < 0) | (indices >= (grad.shape or (1,))[dim])
    wide = grad.to(precise(grad.dtype)).masked_fill(stray, 0)
    return wide.new_zeros(wide.shape).scatter_add(dim, indices.masked_fill(stray, 0), wide).to(grad.dtype)


def _ours(grad: Tensor, input: Tensor, indices: Tensor, dim: int) -> Tensor:
    from tritongrad._scans.scatter_kernels import plan_scatter

    dim = wrap_dim(dim, grad)
    find, repair = plan_scatter(grad.shape, dim, grad.stride(), indices.stride(), grad.dtype, tuning.current)
    records = grad.new_empty(grad.shape, dtype=torch.bool)
    irregular = grad.new_zeros(1, dtype=torch.int32)
    try:
        find(records, irregular, indices)
        result = segment_sum(grad, records, dim, False)
        sums = result if precise(grad.dtype) == grad.dtype else torch.empty_like(result, dtype=torch.float32)
        repair(result, sums, irregular, grad, indices)
    except KernelFailure:
        return _by_torch(grad, indices, dim)
    return result


def _choose(sized: bool, grad: Tensor, input: Tensor, indices: Tensor, dim: Any) -> checks.Verdict:
    alike = grad.shape == input.shape == indices.shape and grad.device == input.device == indices.device
    if not alike or grad.dtype != input.dtype or indices.dtype != torch.int64:
        return "torch", "the arguments differ in shape, dtype or device"
    if checks.needs_grad(grad):
        return "torch", "the result needs a gradient"
    return choose_scan(grad, dim, grad.dtype in checks.FLOATS)


_OP = gate.Op(
    "cummaxmin_backward",
    torch.ops.aten.cummaxmin_backward.default,
    _ours,
    _choose,
    sharded=hooks.cummaxmin_backward,
    operands=3,
)


def cummaxmin_backward(grad: Tensor, input: Tensor, indices: Tensor, dim: int) -> Tensor:
    """Add each element of `grad` into zeros of `input`'s shape, at its index along `dim`, in a fixed order.

    Indices from `cummax` or `cummin` take the fast path. Any others in range give the right result, more slowly. The
    kernels skip indices that are out of range, since raising would need a read on the host.
    """
    return gate.route(_OP, (grad, input, indices, dim))
