"""The raw view gradients, with ATen's signatures."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from tritongrad._core import checks
from tritongrad._core.arguments import is_int
from tritongrad._core.function import Function
from tritongrad._core.plan import DTYPES
from tritongrad._core.router import route
from tritongrad._core.specialization import Specialization
from tritongrad._ops.views.api.diagonals import Diagonal
from tritongrad._ops.views.api.single import View
from tritongrad._ops.views.api.slicing import Select, Slice
from tritongrad._ops.views.plan import rules
from tritongrad.strided._region import Region
from tritongrad.strided._registry import backend_for


class Embedding(Function):
    """Zeros of a base's shape, with a gradient where `view` would lie. It records no node."""

    view: ClassVar[type[View]]

    @classmethod
    def choose(cls, sized: bool, grad: Tensor, input_sizes: Any, *args: Any) -> checks.Decision:
        if not isinstance(input_sizes, (list, tuple)) or not all(map(is_int, (*input_sizes, *args))):
            return rules.NOT_INTEGERS
        if grad.dtype not in DTYPES or grad.is_meta:
            return "torch", f"no kernel for {grad.dtype} on {grad.device.type}"
        if checks.needs_grad(grad):
            return "torch", "the result needs a gradient"
        try:
            fits = cls.view.reference(torch.empty(input_sizes, device="meta"), *args).shape == grad.shape
        except (RuntimeError, IndexError, ValueError):
            fits = False
        if not fits:
            return "torch", "the arguments do not give the gradient's shape"
        if sized and math.prod(map(int, input_sizes)) * grad.element_size() < rules.LEAST_BYTES[grad.is_cuda]:
            return checks.TOO_SMALL
        return backend_for(grad.device).name, checks.TAKEN[sized]

    @classmethod
    def settings_for(cls, grad: Tensor, input_sizes: Sequence[int], *args: int) -> Region:
        return cls.view.locate(tuple(map(int, input_sizes)), *args)

    @classmethod
    def run(cls, spec: Specialization, grad: Tensor) -> Tensor:
        return backend_for(grad.device)._embed(spec.settings, grad)


class DiagonalEmbedding(Embedding):
    op_name, view, reference = "diagonal_backward", Diagonal, torch.ops.aten.diagonal_backward.default


class SliceEmbedding(Embedding):
    op_name, view, reference = "slice_backward", Slice, torch.ops.aten.slice_backward.default


class SelectEmbedding(Embedding):
    op_name, view, reference = "select_backward", Select, torch.ops.aten.select_backward.default


def diagonal_backward(grad_output: Tensor, input_sizes: Sequence[int], offset: int, dim1: int, dim2: int) -> Tensor:
    """A new tensor of `input_sizes` with `grad_output` on the diagonal and zeros elsewhere."""
    return route(DiagonalEmbedding, (grad_output, input_sizes, offset, dim1, dim2))


def slice_backward(
    grad_output: Tensor, input_sizes: Sequence[int], dim: int, start: int, end: int, step: int
) -> Tensor:
    """A new tensor of `input_sizes` with `grad_output` at `start:end:step` of `dim` and zeros elsewhere."""
    return route(SliceEmbedding, (grad_output, input_sizes, dim, start, end, step))


def select_backward(grad_output: Tensor, input_sizes: Sequence[int], dim: int, index: int) -> Tensor:
    """A new tensor of `input_sizes` with `grad_output` at `index` of `dim` and zeros elsewhere."""
    return route(SelectEmbedding, (grad_output, input_sizes, dim, index))
