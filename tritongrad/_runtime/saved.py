"""Saved tensors may come back changed, through a saved-tensor hook or an assignment to `.data`.

A kernel planned for the originals would then misread them, or read out of bounds.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

Outline = tuple[Sequence[int], torch.dtype, torch.device]


def keep(ctx: Any, *tensors: Tensor) -> None:
    """`ctx.save_for_backward`, with a note in `ctx.outlines` of what was saved."""
    ctx.save_for_backward(*tensors)
    ctx.outlines = [(x.shape, x.dtype, x.device) for x in tensors]


def intact(tensors: Sequence[Tensor], outlines: Sequence[Outline]) -> bool:
    """Whether the tensors still have their dtypes. With another shape or device there is no gradient to be had."""
    same = True
    for x, (shape, dtype, device) in zip(tensors, outlines, strict=True):
        if x.shape != shape or x.device != device:
            raise RuntimeError(
                f"a tensor that was saved for backward with shape {tuple(shape)} on {device} came back with shape "
                f"{tuple(x.shape)} on {x.device}. Was its .data replaced, or did a saved-tensor hook change it?"
            )
        same = same and x.dtype == dtype
    return same
