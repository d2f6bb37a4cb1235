"""When a view goes through our Function."""

import math

import torch
from torch import Tensor

from tritongrad._core import checks
from tritongrad._core.checks import Decision
from tritongrad._torch import aliasing
from tritongrad.strided._registry import backend_for

# A view's node costs more host time than torch's. From these sizes on, torch's fill and add cost more than that.
LEAST_BYTES = 1 << 20, 64 << 20
"""Off a GPU, and on one."""

SHARED_BYTES = 2 << 20, 512 << 20
"""A shared buffer has a fixed cost on the host, which torch's dense gradients exceed once they add up to so much."""

LONE_BYTES, LONE_ELEMENTS = 256 << 20, 1 << 25
"""A lone view saves only torch's copy of its own elements, and only on a GPU. With such a base and so many elements,
the GPU takes longer than our node takes the host."""

TOO_FEW = "torch", "too few views of the tensor to gain"
NOT_BASIC = "torch", "the key is not a basic index"
NOT_INTEGERS = "torch", "the arguments are not plain integers"


def least_views(x: Tensor) -> int:
    """From how many views on those of `x` gain by sharing a buffer."""
    return max(SHARED_BYTES[x.is_cuda] // (x.nbytes or 1), 2)


def gains_alone(view: Tensor, between: int = 0) -> bool:
    """Elements that do not fill memory sectors count four times, and so do those of a gradient in `between`."""
    elements = view.numel() + 4 * between
    if elements * 4 < LONE_ELEMENTS or not view.is_cuda:
        return False
    runs = [size for size, stride in zip(view.shape, view.stride(), strict=True) if stride == 1]
    return elements >= LONE_ELEMENTS or (not view.is_contiguous() and math.prod(runs) * view.itemsize < 32)


def choose_view(sized: bool, x: Tensor, weight: float = 1) -> Decision:
    """The decision for a view of `x`. `weight` scales x for the size rule."""
    if not (x.requires_grad and torch.is_grad_enabled()):
        return "torch", "no gradient is needed"
    if sized and x.nbytes * weight < LEAST_BYTES[x.is_cuda]:
        return checks.TOO_SMALL
    if x.is_meta:
        return "torch", "the input is a meta tensor"
    if x.dtype not in checks.FLOATS:
        return "torch", f"no kernel for {x.dtype}"
    if not aliasing.can_view():
        return "torch", "a private torch API changed"
    if torch.is_inference_mode_enabled() or x.is_inference() or aliasing.writable(x) is None:
        return "torch", "autograd restricts views of this input"
    return backend_for(x.device).name, checks.TAKEN[sized]
