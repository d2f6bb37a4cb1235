"""dist, and pairwise_distance for the switch."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritongrad._core import checks
from tritongrad._core.arguments import is_dim, is_int, numpy_keywords
from tritongrad._core.checks import FLOATS
from tritongrad._core.compiled import kept_in_graphs
from tritongrad._core.compiler import kernel_obstacle
from tritongrad._core.function import Function
from tritongrad._core.layout import Ints, broadcast
from tritongrad._core.plan import DTYPES
from tritongrad._core.router import any_dtensor, route
from tritongrad._core.specialization import Specialization
from tritongrad._ops.distances.api.function import Norm, are_strided, is_exponent, is_plain_call, wants_stock
from tritongrad._ops.distances.reference import formulas
from tritongrad._ops.distances.reference.problem import Problem

Dims = int | Sequence[int] | None


class Dist(Norm):
    """The p-norm of the difference of two tensors that broadcast, over all of their dims or some."""

    op_name = "dist"

    @staticmethod
    def apply(input: Tensor, other: Tensor, p: float = 2, dim: Dims = None, keepdim: bool = False) -> Tensor:
        return route(Dist, (input, other, p, dim, keepdim), True)

    @classmethod
    def reference(cls, a: Tensor, b: Tensor, p: float, dim: Dims, keepdim: bool) -> Tensor:
        if wants_stock() or not are_strided(a, b) or _refusal(a, b, p, dim, keepdim):
            return _stock(a, b, p, dim, keepdim)
        problem = cls.settings_for(a, b, p, dim, keepdim)
        if is_plain_call(a, b):
            return cls.without_kernels(problem, a, b) if _have_terms(a, b) else _stock(a, b, p, dim, keepdim)
        norm = formulas.differentiable_norm(formulas.difference(a, b, problem), problem)
        for each in () if keepdim else reversed(problem.dims):  # DTensor in torch 2.11 squeezes only one at a time
            norm = norm.squeeze(each)
        return norm.to(problem.dtype)

    @staticmethod
    def traced(a: Tensor, b: Tensor, p: float, dim: Dims, keepdim: bool) -> Tensor:
        """Inductor fuses a norm with its neighbours where that takes one pass. The others keep our kernels.

        So does p = 2 with a gradient, for which Inductor would save a mask of the broadcast shape.
        """
        fuses = not is_exponent(p) or a.device != b.device or p in (0, 1, math.inf, -math.inf)
        fuses = fuses or (p == 2 and not checks.needs_grad(a, b))
        return Dist.reference(a, b, p, dim, keepdim) if fuses else _OpaqueDist.traced(a, b, p, dim, keepdim)

    @classmethod
    def choose(cls, sized: bool, a: Tensor, b: Tensor, p: Any, dim: Any, keepdim: Any) -> checks.Decision:
        if reason := kernel_obstacle(b if _is_host_scalar(a, b) else a) or _refusal(a, b, p, dim, keepdim):
            return "torch", reason
        if not _have_terms(a, b):
            return "torch", "the operands do not broadcast to any element"
        return checks.at_any_size(a, b)

    @classmethod
    def settings_for(cls, a: Tensor, b: Tensor, p: float, dim: Dims, keepdim: bool) -> Problem:
        dtype = checks.autocast_result(a if a.is_cuda else b, _result_dtype(a, b))
        return Problem(float(p), dtype, checks.wanted(a, b), _reduced(dim, max(a.ndim, b.ndim)) or (), keepdim)

    @classmethod
    def run(cls, spec: Specialization, a: Tensor, b: Tensor) -> Tensor:
        if a.is_cpu != b.is_cpu:
            a, b = _beside(a, b), _beside(b, a)
        return (cls.apply_node(a, b, spec) if spec.differentiable else spec.forward(a, b))[0]


@kept_in_graphs
class _OpaqueDist(Dist):
    """`Dist` as one op of a compiled graph."""


class PairwiseDistance(Function):
    """The p-norm of `a - b + eps` along the last dim, as the `Dist` from `a - b` to `-eps`.

    Added to an operand, a small `eps` would be rounded away, and with it the distance between equal rows. As in
    torch, the operands are not saved, so they may be written in place before backward.
    """

    op_name, operands = "pairwise_distance", 2

    class Settings(NamedTuple):
        eps: float
        by_kernels: Specialization
        by_torch: Specialization

    @classmethod
    def reference(cls, a: Tensor, b: Tensor, p: float, eps: float, keepdim: bool) -> Tensor:
        stock = wants_stock() or any_dtensor((a, b))
        if stock or not are_strided(a, b) or cls._refusal(a, b, eps) or _refusal(a, b, p, -1, keepdim):
            return torch.pairwise_distance(a, b, p, eps, keepdim)
        return Dist.reference(a - b, a.new_full((), -eps, dtype=checks.precise(a.dtype)), p, -1, keepdim)

    @staticmethod
    def _refusal(a: Tensor, b: Tensor, eps: Any) -> str | None:
        if a.dtype != b.dtype or a.device != b.device:
            return "the operands differ in dtype or device"
        if not (a.ndim and b.ndim and (type(eps) is float or isinstance(eps, Real))):
            return "the operands are not rows, or eps is not plain"
        return None

    @classmethod
    def choose(cls, sized: bool, a: Tensor, b: Tensor, p: Any, eps: Any, keepdim: Any) -> checks.Decision:
        return ("torch", reason) if (reason := cls._refusal(a, b, eps)) else Dist.choose(sized, a, b, p, -1, keepdim)

    @classmethod
    def settings_for(cls, a: Tensor, b: Tensor, p: float, eps: float, keepdim: bool) -> Settings:
        problem, differentiable = Dist.settings_for(a, b, p, -1, keepdim), checks.needs_grad(a, b)
        problem = problem._replace(wanted=(differentiable, False))
        return cls.Settings(
            float(eps), *[Specialization(Dist, problem, differentiable, each) for each in (True, False)]
        )

    @classmethod
    def run(cls, spec: Specialization, a: Tensor, b: Tensor) -> Tensor:
        eps, by_kernels, by_torch = spec.settings
        a, b = a - b, a.new_full((), -eps, dtype=checks.precise(a.dtype))
        return Dist.run(by_kernels if spec.kernels else by_torch, a, b)


def _refusal(a: Tensor, b: Tensor, p: Any, dim: Any, keepdim: Any) -> str | None:
    """Why this call is torch's own, whatever the device and the sizes."""
    if a.device != b.device and not (_is_host_scalar(a, b) or _is_host_scalar(b, a)):
        return "the operands are on different devices"
    for x in (a, b):
        if x.dtype not in DTYPES or x.dtype == torch.bool or not (a.is_floating_point() or b.is_floating_point()):
            return f"no kernel for {x.dtype}"
    if not is_exponent(p) or type(keepdim) is not bool or _reduced(dim, max(a.ndim, b.ndim)) is None:
        return "p, dim or keepdim is not plain"
    return None


def _have_terms(a: Tensor, b: Tensor) -> bool:
    shape = broadcast(a.shape, b.shape)
    return shape is not None and 0 not in shape


def _stock(a: Any, b: Any, p: Any, dim: Any, keepdim: Any) -> Tensor:
    """torch's op. With `dim` or `keepdim`, that is the norm of a difference, for which half types are widened."""
    if dim is None and keepdim is False:
        return torch.dist(a, b, p)
    if not are_strided(a, b) or _result_dtype(a, b) not in FLOATS or torch.bool in (a.dtype, b.dtype):
        return torch.linalg.vector_norm(torch.sub(a, b), p, dim, keepdim)
    # torch traces the norm of an empty tensor only if the dims are a sequence, and none is negative.
    dim = dim if dim is None else _reduced(dim, max(a.ndim, b.ndim)) or dim
    dtype = checks.autocast_result(a if a.is_cuda else b, _result_dtype(a, b))
    real = checks.precise(dtype)
    return torch.linalg.vector_norm(a.to(real) - b.to(real), p, dim, keepdim).to(dtype)


def _result_dtype(a: Tensor, b: Tensor) -> torch.dtype:
    # torch.result_type, which Dynamo cannot trace: a 0-dim operand yields to one of its own category or higher.
    if a.dtype != b.dtype and (a.ndim == 0) != (b.ndim == 0):
        sized, scalar = (b, a) if a.ndim == 0 else (a, b)
        if sized.is_floating_point() and not scalar.is_complex():
            return sized.dtype
    return torch.promote_types(a.dtype, b.dtype)


def _reduced(dim: Any, rank: int) -> Ints | None:
    """`dim` as a rising tuple, or None if it is malformed. No dims at all mean every dim, as in torch."""
    dims = (dim,) if is_int(dim) else () if dim is None else dim
    if not isinstance(dims, (list, tuple)) or not all(is_dim(each, rank) for each in dims):
        return None
    wrapped = {int(each) % max(rank, 1) for each in dims}
    if len(wrapped) < len(dims):
        return None
    return tuple(sorted(wrapped) if wrapped and rank else range(rank))


def _is_host_scalar(x: Tensor, beside: Tensor) -> bool:
    return x.is_cpu and x.ndim == 0 and beside.is_cuda and not checks.needs_grad(x)


def _beside(x: Tensor, other: Tensor) -> Tensor:
    # Filled from the host's value: a copy would synchronise, and could not be captured.
    return torch.full((), x.item(), dtype=x.dtype, device=other.device) if x.is_cpu else x


@numpy_keywords
def dist(input: Tensor, other: Tensor, p: float = 2, *, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """`torch.dist`: the p-norm of `input - other`, which broadcast.

    With `dim`, the norm is over those dims of the broadcast shape only, as in `torch.linalg.vector_norm`.
    """
    return route(Dist, (input, other, p, dim, keepdim))


@numpy_keywords
def pairwise_distance(x1: Tensor, x2: Tensor, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False) -> Tensor:
    """`F.pairwise_distance`: the p-norm of `x1 - x2 + eps` along the last dim."""
    return route(PairwiseDistance, (x1, x2, p, eps, keepdim))
