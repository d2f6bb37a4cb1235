"""The questions that ops ask about their operands and their incoming gradients."""

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from tritongrad._torch import context

Decision = tuple[str, str]
"""A path ("torch" for the stock op) and the reason for taking it."""

TOO_SMALL = "torch", "too small to gain"
TAKEN = {True: "large enough to gain", False: "the size rule is off"}
"""Why an op with a size rule takes a call, by whether that rule applies."""

PLAIN_TYPES = {Tensor, torch.nn.Parameter}
FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def precise(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which sums of one of `FLOATS` are taken."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def needs_grad(*tensors: Tensor) -> bool:
    """Whether torch would record an op on these. On inference tensors alone it does not, even on a Parameter."""
    if not (torch.is_grad_enabled() and any(x.requires_grad for x in tensors)):
        return False
    return is_dynamo_compiling() or not (torch.is_inference_mode_enabled() or all(x.is_inference() for x in tensors))


def wanted(*operands: Tensor) -> tuple[bool, ...]:
    """Which of an op's operands get a gradient."""
    return tuple([x.requires_grad and needs_grad(*operands) for x in operands])


def autocast_result(x: Tensor, dtype: torch.dtype) -> torch.dtype:
    """The result's dtype for the ops that CUDA autocast runs in fp32."""
    return torch.promote_types(dtype, torch.float32) if x.is_cuda and torch.is_autocast_enabled("cuda") else dtype


def at_any_size(*operands: Tensor) -> Decision:
    """The decision for a scan or a distance, whose accuracy must depend neither on size nor on the grad mode."""
    return "triton", "needs a gradient" if needs_grad(*operands) else "forward only, to match a call with a gradient"


def is_plain(x: Tensor) -> bool:
    """Whether the memory behind `x` is all there is to it, so that a kernel may stand in for a torch op."""
    if type(x) not in PLAIN_TYPES or x.layout is not torch.strided or x.is_nested or x.is_conj() or x.is_neg():
        return False
    try:  # a batched or wrapped tensor has no address, and that of a zero or functionalized tensor is 0
        has_memory = x.data_ptr() != 0 or x.is_meta or x.numel() == 0
    except RuntimeError:
        return False
    return has_memory and not any(getattr(x, "names", ()))


def readable(*grads: Tensor | None) -> bool:
    """Whether a kernel, which sees only memory, may take these incoming gradients."""
    if is_compiling() or not context.can_route() or context.transform() or context.in_dispatch_mode():
        return False
    return all(grad is None or is_plain(grad) for grad in grads)


def first_order(*grads: Tensor | None) -> bool:
    """Whether a kernel may run this backward: the gradients are `readable`, and no graph of it is being built."""
    return not (is_dynamo_compiling() or torch.is_grad_enabled()) and readable(*grads)
