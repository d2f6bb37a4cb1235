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
    """The gradient of `diagonal`, as `torch.ops.aten.diagonal_backward`, for use in a backward of your own.

    Args:
        grad_output: The gradient of the view, with the view's shape.
        input_sizes: The shape of the tensor of which it was taken.
        offset, dim1, dim2: The arguments of `diagonal`.

    Returns:
        A new tensor of `input_sizes`, with `grad_output` on the diagonal and zeros elsewhere.

    Raises:
        IndexError, RuntimeError: If the arguments make no view, or one of another shape.

    Example:
        >>> tritongrad.diagonal_backward(torch.tensor([1, 2]), [2, 3], 1, 0, 1).tolist()
        [[0, 1, 0], [0, 0, 2]]
    """
    return route(DiagonalEmbedding, (grad_output, input_sizes, offset, dim1, dim2))


def slice_backward(
    grad_output: Tensor, input_sizes: Sequence[int], dim: int, start: int, end: int, step: int
) -> Tensor:
    """The gradient of `slice`, as `torch.ops.aten.slice_backward`, for use in a backward of your own.

    Args:
        grad_output: The gradient of the view, with the view's shape.
        input_sizes: The shape of the tensor of which it was taken.
        dim, start, end, step: The arguments of `slice`.

    Returns:
        A new tensor of `input_sizes`, with `grad_output` at `start:end:step` of `dim` and zeros elsewhere.

    Raises:
        IndexError, RuntimeError: If the arguments make no view, or one of another shape.

    Example:
        >>> tritongrad.slice_backward(torch.tensor([1, 2]), [5], 0, 1, 5, 2)
        tensor([0, 1, 0, 2, 0])
    """
    return route(SliceEmbedding, (grad_output, input_sizes, dim, start, end, step))


def select_backward(grad_output: Tensor, input_sizes: Sequence[int], dim: int, index: int) -> Tensor:
    """The gradient of `select`, as `torch.ops.aten.select_backward`, for use in a backward of your own.

    Args:
        grad_output: The gradient of the view, with the view's shape.
        input_sizes: The shape of the tensor of which it was taken.
        dim, index: The arguments of `select`.

    Returns:
        A new tensor of `input_sizes`, with `grad_output` at `index` of `dim` and zeros elsewhere.

    Raises:
        IndexError, RuntimeError: If the arguments make no view, or one of another shape.

    Example:
        >>> tritongrad.select_backward(torch.tensor([1, 2]), [2, 3], 1, 0).tolist()
        [[1, 0, 0], [2, 0, 0]]
    """
    return route(SelectEmbedding, (grad_output, input_sizes, dim, index))
