"""The gradients of views in differentiable torch ops: for double backward, and where no kernel can read them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tritongrad._core.layout import Ints
from tritongrad.strided._region import Region


def view_of(region: Region, base: Tensor) -> Tensor:
    """The region's elements in order. Unlike as_strided and brackets, it works on batched tensors and subclasses."""
    view = base
    walked: list[int] = []
    for start, step, axis in region.extents:
        if axis is None:
            view = view.select(len(walked), start)
        else:
            stop = start + region.view_shape[axis] * step
            view = torch.ops.aten.slice.Tensor(view, len(walked), start, stop, step)
            walked.append(axis)
    tied = [dim for dim, axis in enumerate(walked) if walked.count(axis) > 1]
    return view.diagonal(0, tied[0], tied[1]) if tied else view


def embed(region: Region, grad: Tensor) -> Tensor:
    """The gradient of a view's base: that of the view inside the region, and zeros outside."""
    base = grad.new_zeros(region.shape)
    view = view_of(region, base)
    view.copy_(grad.reshape(view.shape))
    return base


def join(shape: Ints, dim: int, lengths: Ints, grads: Sequence[Tensor | None], like: Tensor) -> Tensor:
    """The gradient of a base from those of the pieces that cover its `dim`. None stands for zeros `like` the others."""
    parts = []
    for length, grad in zip(lengths, grads, strict=True):
        part = like.new_zeros((*shape[:dim], length, *shape[dim + 1 :])) if grad is None else grad
        parts.append(part if part.ndim == len(shape) else part.unsqueeze(dim))
    return torch.cat(parts, dim)
