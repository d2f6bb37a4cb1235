"""The public primitives: check the arguments, then call the device's backend."""

import functools
from numbers import Number
from typing import Any

import torch
from torch import Tensor

from tritongrad._core import checks, modes
from tritongrad._core.layout import PLANS, Ints
from tritongrad.strided._backend import PORTABLE, Backend
from tritongrad.strided._registry import backend_for


def fill(dst: Tensor, value: complex) -> Tensor:
    """Set every element of a tensor to one number.

    Args:
        dst: A tensor of any shape and strides.
        value: The number.

    Returns:
        `dst`.

    Raises:
        RuntimeError: If `dst` is sparse or nested, or overlaps itself.

    Example:
        >>> tritongrad.strided.fill(torch.empty(3), 2)
        tensor([2., 2., 2.])
    """
    _check_destination("fill", dst)
    if not isinstance(value, Number):
        raise TypeError(f"fill(): the value must be a number, not {type(value).__name__}")
    backend = _writer(dst)
    backend.fill(dst, value)
    return _written(dst, backend)


def strided_copy(dst: Tensor, src: Tensor, accumulate: bool = False) -> Tensor:
    """Copy one tensor into another, or add it. Nothing is broadcast or converted.

    Args:
        dst: A tensor of any shape and strides.
        src: A tensor of the same shape, dtype and device. It may overlap `dst`.
        accumulate: Whether to add `src` to `dst`.

    Returns:
        `dst`.

    Raises:
        RuntimeError: If the two differ in shape, dtype or device, if one is sparse or nested, or if `dst` overlaps
            itself.

    Example:
        >>> tritongrad.strided.strided_copy(torch.ones(2), torch.tensor([4.0, 5.0]), accumulate=True)
        tensor([5., 6.])
    """
    _check_destination("strided_copy", dst)
    _check_strided("strided_copy", src)
    for what in ("shape", "dtype", "device"):
        if getattr(dst, what) != getattr(src, what):
            raise RuntimeError(
                f"strided_copy(): dst has {what} {getattr(dst, what)}, but src has {what} {getattr(src, what)}"
            )
    backend = _writer(dst, src)
    if checks.readable(dst, src) and _spans_meet(dst, src):
        src = backend.contiguous(src)
    backend.strided_copy(dst, src, bool(accumulate))
    return _written(dst, backend)


def contiguous(src: Tensor) -> Tensor:
    """A tensor with the same values in row-major order. It is differentiable.

    Args:
        src: A tensor of any shape and strides.

    Returns:
        `src` if it is row-major already, and otherwise a copy.

    Raises:
        RuntimeError: If `src` is sparse or nested.

    Example:
        >>> tritongrad.strided.contiguous(torch.ones(2, 3).T).stride()
        (2, 1)
    """
    _check_strided("contiguous", src)
    if src.is_contiguous() or not _for_backend(src):
        return src.contiguous()
    return _Pack.apply(src) if checks.needs_grad(src) else backend_for(src.device).contiguous(src)


class _Pack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, src: Tensor) -> Tensor:
        return backend_for(src.device).contiguous(src)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def _for_backend(*tensors: Tensor) -> bool:
    return modes.current.mode != "never" and checks.readable(*tensors) and not torch.jit.is_tracing()


def _writer(dst: Tensor, *sources: Tensor) -> Backend:
    """The device's backend, or torch's ops where autograd must record or refuse the write."""
    if not _for_backend(dst, *sources) or checks.needs_grad(dst, *sources):
        return PORTABLE
    if dst.is_inference() and not torch.is_inference_mode_enabled():
        raise RuntimeError("Inplace update to inference tensor outside InferenceMode is not allowed.")
    return backend_for(dst.device)


def _written(dst: Tensor, backend: Backend) -> Tensor:
    if backend is not PORTABLE:
        torch.autograd.graph.increment_version(dst)
    return dst


def _check_strided(name: str, x: Tensor) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name}(): expected a Tensor, not {type(x).__name__}")
    if x.layout != torch.strided or x.is_nested:
        raise RuntimeError(f"{name}(): expected a strided tensor, not a sparse or nested one")


def _check_destination(name: str, dst: Tensor) -> None:
    _check_strided(name, dst)
    if not dst.is_contiguous() and _overlaps_itself(tuple(dst.shape), dst.stride()):
        raise RuntimeError(
            f"{name}(): more than one element of the destination refers to a single memory location "
            f"(shape {tuple(dst.shape)}, strides {dst.stride()})"
        )


@functools.lru_cache(PLANS)
def _overlaps_itself(shape: Ints, strides: Ints) -> bool:
    dims = sorted((stride, size) for size, stride in zip(shape, strides, strict=True) if size > 1)
    # A dim that steps over all the faster ones cannot cause an overlap.
    while dims and dims[-1][0] > sum(stride * (size - 1) for stride, size in dims[:-1]):
        dims.pop()
    offsets = torch.zeros(1, dtype=torch.int64, device="cpu")
    for stride, size in dims:
        if stride == 0 or len(offsets) * size > int(offsets.max()) + stride * (size - 1) + 1:
            return True
        offsets = (offsets[:, None] + torch.arange(size, device="cpu") * stride).flatten()
    return len(offsets.unique()) < len(offsets)


def _spans_meet(a: Tensor, b: Tensor) -> bool:
    def end(x: Tensor) -> int:
        last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
        return x.data_ptr() + (last + 1) * x.element_size()

    return a.data_ptr() < end(b) and b.data_ptr() < end(a)
