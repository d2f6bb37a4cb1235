"""Running a scan, and what the scan ops share on the way there."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tritongrad._runtime import checks, saved, tuning
from tritongrad._runtime.arguments import is_dim
from tritongrad._runtime.plan import Pass


@functools.cache
def _planner() -> Callable[..., Any]:
    from tritongrad._scans.plans import plan_scan  # imports Triton

    return plan_scan


def prepare(
    name: str, by_torch: Pass, outputs: tuple[torch.dtype | None, ...], dim: int, reverse: bool, *inputs: Tensor
) -> Pass:
    """One of `steps.OPERATORS` along `dim` >= 0, as a function of any tensors laid out like `inputs`, of one shape.

    It returns a new row-major tensor for each of the operator's results that has a dtype in `outputs`.
    """
    layouts = tuple([(x.dtype, x.stride()) for x in inputs])
    return _planner()(name, inputs[0].shape, dim, reverse, layouts, outputs, tuning.current).on(by_torch, *inputs)


def check_beside(grad: Tensor, *tensors: Tensor) -> None:
    """For the saved tensors of a compiled graph. The scan kernel reads any dtype, but only one shape."""
    saved.intact(tensors, [(grad.shape, x.dtype, grad.device) for x in tensors])


def wrap_dim(dim: int, x: Tensor) -> int:
    return int(dim) % max(x.ndim, 1)


def choose_scan(x: Tensor, dim: Any, covered: bool) -> checks.Verdict:
    """`covered` says whether the op has a kernel for x's dtype."""
    if obstacle := checks.kernel_obstacle(x):
        return "torch", obstacle
    if not covered:
        return "torch", f"no kernel for {x.dtype}"
    if not is_dim(dim, x.ndim):
        return "torch", "dim is not an axis of the input"
    return checks.at_any_size(x)


def positions(x: Tensor, dim: int) -> Tensor:
    """Each element's position along `dim`, in a shape that broadcasts against `x`."""
    if x.ndim == 0:
        return torch.zeros((), dtype=torch.int64, device=x.device)
    return torch.arange(x.shape[dim], device=x.device).view((-1,) + (1,) * (x.ndim - 1 - dim % x.ndim))
