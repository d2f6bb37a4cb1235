"""What the scans' Functions share."""

from typing import Any

import torch
from torch import Tensor

from tritongrad._launch.compiler import kernel_obstacle
from tritongrad._routing import checks
from tritongrad._routing.arguments import is_dim


def choose_scan(x: Tensor, dim: Any, covered: bool) -> checks.Verdict:
    """`covered` says whether the op has a kernel for x's dtype."""
    if obstacle := kernel_obstacle(x):
        return "torch", obstacle
    if not covered:
        return "torch", f"no kernel for {x.dtype}"
    if not is_dim(dim, x.ndim):
        return "torch", "dim is not an axis of the input"
    return checks.at_any_size(x)


def dtypes_of(grad: Tensor, *saved: Tensor) -> list[torch.dtype]:
    if any(x.device != grad.device for x in saved):  # a compiled graph does not notice
        raise RuntimeError("a tensor that was saved for backward came back on another device")
    return [x.dtype for x in (grad, *saved)]


def wrap_dim(dim: int, x: Tensor) -> int:
    return int(dim) % max(x.ndim, 1)


def positions(x: Tensor, dim: int) -> Tensor:
    """Each element's position along `dim`, in a shape that broadcasts against `x`."""
    if x.ndim == 0:
        return torch.zeros((), dtype=torch.int64, device=x.device)
    return torch.arange(x.shape[dim], device=x.device).view((-1,) + (1,) * (x.ndim - 1 - dim % x.ndim))
