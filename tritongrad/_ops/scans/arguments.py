"""What the scans' Functions share."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tritongrad._core import checks, compiler
from tritongrad._core.arguments import is_dim
from tritongrad._core.layout import broadcasts
from tritongrad._core.router import has_tangent
from tritongrad._ops.scans.reference.trees import Axis
from tritongrad._torch import context


def choose_scan(
    x: Tensor, resets: Tensor | None, dim: Any, covered: bool, reads_values: bool = False
) -> checks.Decision:
    """`covered` says whether the op has a kernel for x's dtype, and `reads_values` whether its reference reads any."""
    if not (reads_values and is_compiled_for_cpu(x)) and (obstacle := compiler.kernel_obstacle(x)):
        return "torch", obstacle
    if not covered:
        return "torch", f"no kernel for {x.dtype}"
    if not is_dim(dim, x.ndim):
        return "torch", "dim is not an axis of the input"
    if fault_in_resets("", resets, x.shape, x.device):
        return "torch", "resets is not a mask of the input"
    return checks.at_any_size(x)


def is_compiled_for_cpu(x: Tensor) -> bool:
    """A reference that reads values cannot be traced, so a graph calls it through the op that would hold kernels."""
    return torch.compiler.is_dynamo_compiling() and x.is_cpu and x.numel() > 0


def fault_in_resets(op: str, resets: Any, shape: Sequence[int], device: torch.device) -> Exception | None:
    """The error that `resets` deserves, for a result of that shape."""
    if resets is None:
        return None
    if not isinstance(resets, Tensor):
        return TypeError(f"{op}(): resets must be a tensor, not {type(resets).__name__}")
    if resets.dtype != torch.bool:
        return RuntimeError(f"{op}(): resets must be a bool tensor, but is {resets.dtype}")
    if resets.device != device:
        return RuntimeError(f"{op}(): resets is on {resets.device} and the input on {device}, not on the same device")
    if not broadcasts(resets.shape, shape):
        return RuntimeError(f"{op}(): resets of shape {list(resets.shape)} does not broadcast to {list(shape)}")
    return None


def checked_axis(
    torch_op: Callable[..., Any], x: Tensor, resets: Tensor | None, dim: int, reverse: bool, **options: Any
) -> tuple[Axis, Any]:
    """The lines of a valid call, and torch's result for one element. So errors and dtypes are torch's own."""
    sample = torch_op(x.new_zeros([1] * x.ndim) if isinstance(x, Tensor) else x, dim, **options)
    if error := fault_in_resets(torch_op.__name__, resets, x.shape, x.device):
        raise error
    return Axis(wrap_dim(dim, x), reverse, None if resets is None else resets.expand(x.shape)), sample


def is_transformed(x: Tensor) -> bool:
    """Whether torch.func or forward-mode AD follows `x`."""
    if torch.compiler.is_dynamo_compiling():
        return context.transform() is not None
    return bool(context.can_route() and context.transform()) and (not checks.is_plain(x) or has_tangent(x))


def is_eager(x: Tensor) -> bool:
    """Whether `x` has values, and nothing is tracing what is done with them.

    Under saved-tensor hooks a dispatch mode does not count, since a checkpoint's other pass may run without it.
    """
    if torch.compiler.is_compiling() or not context.can_route() or torch.jit.is_tracing():
        return False
    memory = torch.func.debug_unwrap(x)
    plain = type(memory) in checks.PLAIN_TYPES and checks.is_plain(memory) and not x.is_meta
    return plain and x.numel() > 0 and (not context.in_dispatch_mode() or bool(context.saved_tensor_hooks()))


def can_read(*tensors: Tensor) -> bool:
    """Whether the host may branch on their values. It then waits for a GPU, which no captured graph can do."""
    return all(is_eager(x) and not (x.is_cuda and torch.cuda.is_current_stream_capturing()) for x in tensors)


def allows_function(*tensors: Tensor) -> bool:
    """Whether a reference may take its derivatives from a Function of ours, and not from autograd's own formulas."""
    return all(is_eager(x) for x in tensors) and context.functions_are_followed()


def anywhere(mask: Tensor) -> bool:
    """Whether any element is set, of a mask that we `can_read`. Under vmap, that is in any sample."""
    return bool(torch.func.debug_unwrap(mask).any())


def result_of(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Row-major, and no view of anything."""
    return x.to(dtype).clone(memory_format=torch.contiguous_format)


def require_kernels(first: Tensor, *others: Tensor) -> None:
    """Raise if no kernel can read these inputs of a plan, which a compiled graph does not check."""
    if any(x.device != first.device for x in others):
        raise RuntimeError("a tensor that was saved for backward came back on another device")
    if not compiler.has_kernels(first.device):
        raise compiler.KernelFailure(f"no kernels for {first.device}")


def wrap_dim(dim: int, x: Tensor) -> int:
    return int(dim) % max(x.ndim, 1)


def positions(x: Tensor, dim: int) -> Tensor:
    """Each element's position along `dim`, in a shape that broadcasts against `x`."""
    if x.ndim == 0:
        return torch.zeros((), dtype=torch.int64, device=x.device)
    return torch.arange(x.shape[dim], device=x.device).view((-1,) + (1,) * (x.ndim - 1 - dim % x.ndim))
