"""The raw view gradients, with ATen's signatures."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tritongrad._runtime.arguments import is_int
from tritongrad._runtime.checks import Verdict, needs_grad
from tritongrad._runtime.gate import Op, route
from tritongrad._runtime.launch import DTYPES
from tritongrad._runtime.layout import PLANS, Ints
from tritongrad._views import regions, rules
from tritongrad.distributed import _hooks as hooks
from tritongrad.strided._region import Region
from tritongrad.strided._registry import backend_for


def _gradient_op(name: str, locate: Callable[..., Region]) -> Op:
    take = getattr(torch.ops.aten, name)

    @functools.lru_cache(PLANS)
    def checked(shape: Ints, *args: int | None) -> Region | None:
        try:
            take(torch.empty(shape, device="meta"), *args)
        except (RuntimeError, IndexError, ValueError):
            return None
        return locate(shape, *args)

    def choose(sized: bool, grad: Tensor, input_sizes: Any, *args: Any) -> Verdict:
        if not isinstance(input_sizes, (list, tuple)) or not all(map(is_int, (*input_sizes, *args))):
            return rules.NOT_INTEGERS
        if grad.dtype not in DTYPES or grad.is_meta:
            return "torch", f"no kernel for {grad.dtype} on {grad.device.type}"
        if needs_grad(grad):
            return "torch", "the result needs a gradient"
        region = checked(tuple(map(int, input_sizes)), *args)
        if region is None or region.view_shape != grad.shape:
            return "torch", "the arguments do not give the gradient's shape"
        if sized and math.prod(region.shape) * grad.element_size() < rules.LEAST_BYTES[grad.is_cuda]:
            return rules.TOO_SMALL
        return backend_for(grad.device).name, rules.REASONS[sized]

    def ours(grad: Tensor, input_sizes: Sequence[int], *args: int) -> Tensor:
        region = locate(tuple(map(int, input_sizes)), *args)
        return backend_for(grad.device)._embedding(region, grad)(grad)[0]

    stock = getattr(torch.ops.aten, f"{name}_backward").default
    return Op(f"{name}_backward", stock, ours, choose, sharded=hooks.view_gradient(name))


_DIAGONAL = _gradient_op("diagonal", regions.of_diagonal)
_SLICE = _gradient_op("slice", regions.of_slice)
_SELECT = _gradient_op("select", regions.of_select)


def diagonal_backward(grad_output: Tensor, input_sizes: Sequence[int], offset: int, dim1: int, dim2: int) -> Tensor:
    """A new tensor of `input_sizes` with `grad_output` on the diagonal and zeros elsewhere."""
    return route(_DIAGONAL, (grad_output, input_sizes, offset, dim1, dim2))


def slice_backward(
    grad_output: Tensor, input_sizes: Sequence[int], dim: int, start: int, end: int, step: int
) -> Tensor:
    """A new tensor of `input_sizes` with `grad_output` at `start:end:step` of `dim` and zeros elsewhere."""
    return route(_SLICE, (grad_output, input_sizes, dim, start, end, step))


def select_backward(grad_output: Tensor, input_sizes: Sequence[int], dim: int, index: int) -> Tensor:
    """A new tensor of `input_sizes` with `grad_output` at `index` of `dim` and zeros elsewhere."""
    return route(_SELECT, (grad_output, input_sizes, dim, index))
