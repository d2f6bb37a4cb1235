"""The questions that ops ask about their operands and their incoming gradients."""

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from tritongrad._runtime import private
from tritongrad._runtime.compiler import has_kernels

Verdict = tuple[str, str]
"""A path ("torch" for the stock op) and the reason for taking it."""

RESTRICTED = "torch", "autograd restricts views of this input"
"""The one verdict that rests on a tensor's history, and so must not be remembered for others of its kind."""

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def precise(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which sums of one of `FLOATS` are taken."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def needs_grad(*tensors: Tensor) -> bool:
    """Whether torch would record an op on these. On inference tensors alone it does not, even on a Parameter."""
    if not (torch.is_grad_enabled() and any(x.requires_grad for x in tensors)):
        return False
    return is_dynamo_compiling() or not (torch.is_inference_mode_enabled() or all(x.is_inference() for x in tensors))


def kernel_obstacle(x: Tensor) -> str | None:
    """Why no scan or distance kernel can read `x`, whatever its dtype."""
    if not has_kernels(x.device):
        return f"no kernels for {x.device.type}"
    if x.numel() == 0:
        return "the input is empty"
    if not x.is_cuda and torch.is_autocast_enabled(x.device.type):
        return f"autocast on {x.device.type}"
    return None


@private.constant_while_tracing
def _has_kernels(device: torch.device) -> bool:
    return has_kernels(device)


def traces_kernels(x: Tensor) -> bool:
    """`kernel_obstacle` for Dynamo: whether the graph may hold one of our opaque ops on `x`."""
    return _has_kernels(x.device) and x.numel() > 0 and (x.is_cuda or not torch.is_autocast_enabled(x.device.type))


def autocast_result(x: Tensor, dtype: torch.dtype) -> torch.dtype:
    """The result's dtype for the ops that CUDA autocast runs in fp32."""
    return torch.promote_types(dtype, torch.float32) if x.is_cuda and torch.is_autocast_enabled("cuda") else dtype


def at_any_size(*operands: Tensor) -> Verdict:
    """The verdict for a scan or a distance, whose accuracy must depend neither on size nor on the grad mode."""
    return "triton", "needs a gradient" if needs_grad(*operands) else "to match a call with a gradient"


def readable(*grads: Tensor | None) -> bool:
    """Whether a kernel, which sees only memory, may take these incoming gradients."""
    if is_compiling() or not private.works("routing") or private.transform() or private.in_dispatch_mode():
        return False
    return all(grad is None or (type(grad) in private.PLAIN_TYPES and private.is_plain(grad)) for grad in grads)


def first_order(*grads: Tensor) -> bool:
    """Whether a kernel may run this backward: `readable`, and no graph of it is being built."""
    if is_dynamo_compiling() or torch.is_grad_enabled():
        return False
    return private.kinds_of(grads) is not None or readable(*grads)
