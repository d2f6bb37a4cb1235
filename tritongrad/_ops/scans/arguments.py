"""What the scans' Functions share."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tritongrad._core import checks
from tritongrad._core.arguments import is_dim
from tritongrad._core.compiler import kernel_obstacle
from tritongrad._core.layout import broadcasts
from tritongrad._core.router import has_tangent
from tritongrad._ops.scans.reference.trees import Axis
from tritongrad._torch import context


def choose_scan(x: Tensor, resets: Tensor | None, dim: Any, covered: bool) -> checks.Decision:
    """`covered` says whether the op has a kernel for x's dtype."""
    if obstacle := kernel_obstacle(x):
        return "torch", obstacle
    if not covered:
        return "torch", f"no kernel for {x.dtype}"
    if not is_dim(dim, x.ndim):
        return "torch", "dim is not an axis of the input"
    if fault_in_resets("", resets, x.shape, x.device):
        return "torch", "resets is not a mask of the input"
    return checks.at_any_size(x)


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
    if fault := fault_in_resets(torch_op.__name__, resets, x.shape, x.device):
        raise fault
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


def anywhere(mask: Tensor) -> bool:
    """Whether any of an eager CPU tensor is set. Under vmap, that is in any sample."""
    return bool(torch.func.debug_unwrap(mask).any())


def result_of(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Row-major, and no view of anything."""
    return x.to(dtype).clone(memory_format=torch.contiguous_format)


def check_devices(grad: Tensor, *saved: Tensor) -> None:
    if any(x.device != grad.device for x in saved):  # a compiled graph does not notice
        raise RuntimeError("a tensor that was saved for backward came back on another device")


def dtypes_of(grad: Tensor, *saved: Tensor) -> list[torch.dtype]:
    check_devices(grad, *saved)
    return [x.dtype for x in (grad, *saved)]


def widest(dtypes: Sequence[torch.dtype]) -> torch.dtype:
    """The dtype for which a scan of these operands makes its operator."""
    return torch.float64 if torch.float64 in dtypes else dtypes[0]


def wrap_dim(dim: int, x: Tensor) -> int:
    return int(dim) % max(x.ndim, 1)


def positions(x: Tensor, dim: int) -> Tensor:
    """Each element's position along `dim`, in a shape that broadcasts against `x`."""
    if x.ndim == 0:
        return torch.zeros((), dtype=torch.int64, device=x.device)
    return torch.arange(x.shape[dim], device=x.device).view((-1,) + (1,) * (x.ndim - 1 - dim % x.ndim))
