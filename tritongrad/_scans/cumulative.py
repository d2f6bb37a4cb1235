"""cumsum, cumprod and logcumsumexp."""

import functools
from typing import Any

import torch
from torch import Tensor

from tritongrad._runtime import gate, private
from tritongrad._runtime.arguments import is_dim, numpy_keywords
from tritongrad._runtime.gate import FLOATS, Op, route
from tritongrad._scans import formulas
from tritongrad._scans.engine import choose_scan, precise, scan, wrap_dim
from tritongrad.distributed import _hooks as hooks

_STOCK: dict[str, Any] = {"cumsum": torch.cumsum, "cumprod": torch.cumprod, "logcumsumexp": torch.logcumsumexp}


def _stock(name: str, x: Tensor, dim: int, dtype: torch.dtype | None, reverse: bool) -> Tensor:
    options = {} if dtype is None else {"dtype": dtype}
    if reverse:
        return _STOCK[name](x.flip(dim), dim, **options).flip(dim).contiguous()
    return _STOCK[name](x, dim, **options)


def _wants_copy(name: str, dtype: torch.dtype) -> bool:
    """Whether backward needs an fp32 copy of the result. A rounded one costs logcumsumexp's gradient 3 % in bf16."""
    return name != "cumsum" and precise(dtype) != dtype


def _forward(x: Tensor, name: str, dim: int, dtype: torch.dtype, reverse: bool, copy: bool) -> list[Tensor]:
    return scan(name, (x,), (dtype, torch.float32) if copy else (dtype,), dim, reverse)


def _backward(grad: Tensor, saved: list[Tensor], name: str, dim: int, dtype: torch.dtype, reverse: bool) -> Tensor:
    """`saved` is the input and the result, or nothing for cumsum. `dtype` is the input's."""
    return scan(f"{name}_backward" if saved else name, (grad, *saved), (dtype,), dim, not reverse)[0]


def _keep(ctx: Any, x: Tensor, results: list[Tensor], name: str, dim: int, reverse: bool) -> None:
    ctx.set_materialize_grads(False)
    if name != "cumsum":
        ctx.save_for_backward(x, results[-1])
    ctx.call = name, dim, x.dtype, reverse


class _Cumulative(gate.RoutedFunction):
    @staticmethod
    def forward(ctx: Any, x: Tensor, call: tuple[str, int, torch.dtype, bool, bool]) -> Tensor:
        name, dim, dtype, reverse, ctx.kernels = call
        if ctx.kernels:
            results = _forward(x, name, dim, dtype, reverse, _wants_copy(name, dtype))
        else:
            result = _stock(name, x.to(precise(dtype)), dim, None, reverse)
            results = [result.to(dtype), result]
        _keep(ctx, x, results, name, dim, reverse)
        return results[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        saved = ctx.saved_tensors
        name, dim, dtype, reverse = ctx.call
        if grad is None:
            return None, None
        if ctx.kernels and gate.readable(grad, *saved):
            if not gate.needs_grad(grad, *saved):
                return _backward(grad, saved, *ctx.call), None
            if not saved:
                return CumSum.apply(grad, dim, None, not reverse).to(dtype), None
        return formulas.gradient(name, grad, saved[0] if saved else None, dim, reverse).to(dtype), None


_opaque = torch.library.custom_op("tritongrad::cumulative", _forward, mutates_args=())
_opaque_backward = torch.library.custom_op("tritongrad::cumulative_backward", _backward, mutates_args=())


@_opaque.register_fake
def _(x: Tensor, name: str, dim: int, dtype: torch.dtype, reverse: bool, copy: bool) -> list[Tensor]:
    return [x.new_empty(x.shape, dtype=each) for each in [dtype] + [torch.float32] * copy]


@_opaque_backward.register_fake
def _(grad: Tensor, saved: list[Tensor], name: str, dim: int, dtype: torch.dtype, reverse: bool) -> Tensor:
    return grad.new_empty(grad.shape, dtype=dtype)


def _keep_opaque(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    x, name, dim, _, reverse, _ = inputs
    ctx.mark_non_differentiable(*output[1:])
    _keep(ctx, x, output, name, dim, reverse)


def _use_opaque(ctx: Any, grads: list[Tensor | None]) -> tuple[Tensor | None, ...]:
    grad = None if grads[0] is None else _opaque_backward(grads[0], list(ctx.saved_tensors), *ctx.call)
    return grad, None, None, None, None, None


_opaque.register_autograd(_use_opaque, setup_context=_keep_opaque)


def _cast(name: str, x: Tensor, dtype: torch.dtype | None) -> tuple[Tensor, torch.dtype]:
    """The input and the result's dtype. torch casts first, which only a narrowing cast makes visible."""
    if dtype is None:
        dtype = x.dtype if name == "logcumsumexp" else gate.autocast_result(x, x.dtype)
    return x if torch.promote_types(x.dtype, dtype) == dtype else x.to(dtype), dtype


def _covered(x: Tensor, dtype: Any) -> bool:
    return x.dtype in FLOATS and (dtype is None or dtype in FLOATS)


def _choose(sized: bool, x: Tensor, dim: Any, dtype: Any, reverse: bool) -> gate.Verdict:
    return choose_scan(sized and not reverse, x, dim, _covered(x, dtype))


def _cumulative_op(name: str, function: type[_Cumulative]) -> Op:
    apply = private.bare_apply(function)

    def ours(x: Tensor, dim: int, dtype: torch.dtype | None, reverse: bool, kernels: bool = True) -> Tensor:
        x, dtype = _cast(name, x, dtype)
        if gate.needs_grad(x) or not kernels:
            return apply(x, (name, wrap_dim(dim, x), dtype, reverse, kernels))
        return _forward(x, name, wrap_dim(dim, x), dtype, reverse, False)[0]

    def traced(x: Tensor, dim: int, dtype: torch.dtype | None, reverse: bool) -> Tensor:
        if not gate.traces_kernels(x) or not _covered(x, dtype) or not is_dim(dim, x.ndim):
            return _stock(name, x, dim, dtype, reverse)
        x, dtype = _cast(name, x, dtype)
        return _opaque(x, name, wrap_dim(dim, x), dtype, reverse, gate.needs_grad(x) and _wants_copy(name, dtype))[0]

    stand_in = functools.partial(ours, kernels=False)
    return Op(name, functools.partial(_stock, name), ours, _choose, traced, stand_in, sharded=hooks.cumulative)


class CumSum(_Cumulative):
    """`cumsum` without the size rule."""

    @staticmethod
    def apply(input: Tensor, dim: int, dtype: torch.dtype | None = None, reverse: bool = False) -> Tensor:
        return route(_CUMSUM, (input, dim, dtype, bool(reverse)), True)


class CumProd(_Cumulative):
    """`cumprod` without the size rule."""

    @staticmethod
    def apply(input: Tensor, dim: int, dtype: torch.dtype | None = None, reverse: bool = False) -> Tensor:
        return route(_CUMPROD, (input, dim, dtype, bool(reverse)), True)


class LogCumSumExp(_Cumulative):
    """`logcumsumexp` without the size rule."""

    @staticmethod
    def apply(input: Tensor, dim: int, reverse: bool = False) -> Tensor:
        return route(_LOGCUMSUMEXP, (input, dim, None, bool(reverse)), True)


_CUMSUM = _cumulative_op("cumsum", CumSum)
_CUMPROD = _cumulative_op("cumprod", CumProd)
_LOGCUMSUMEXP = _cumulative_op("logcumsumexp", LogCumSumExp)


def _call(op: Op, x: Tensor, dim: int, dtype: torch.dtype | None, out: Tensor | None, reverse: bool) -> Tensor:
    if out is None:
        return route(op, (x, dim, dtype, bool(reverse)))
    if reverse:
        raise TypeError(f"{op.name}(): out= cannot be combined with reverse=True")
    gate.note_out(op, x)
    return _STOCK[op.name](x, dim, out=out, **({} if dtype is None else {"dtype": dtype}))


@numpy_keywords
def cumsum(
    input: Tensor, dim: int, *, dtype: torch.dtype | None = None, out: Tensor | None = None, reverse: bool = False
) -> Tensor:
    """`torch.cumsum`: the running sum along `dim`, from the end if `reverse`."""
    return _call(_CUMSUM, input, dim, dtype, out, reverse)


@numpy_keywords
def cumprod(
    input: Tensor, dim: int, *, dtype: torch.dtype | None = None, out: Tensor | None = None, reverse: bool = False
) -> Tensor:
    """`torch.cumprod`: the running product along `dim`, from the end if `reverse`."""
    return _call(_CUMPROD, input, dim, dtype, out, reverse)


@numpy_keywords
def logcumsumexp(input: Tensor, dim: int, *, out: Tensor | None = None, reverse: bool = False) -> Tensor:
    """`torch.logcumsumexp`: the log of the running sum of exponentials along `dim`, from the end if `reverse`."""
    return _call(_LOGCUMSUMEXP, input, dim, None, out, reverse)
