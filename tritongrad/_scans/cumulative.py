"""cumsum, cumprod and logcumsumexp."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tritongrad._runtime import checks, gate, memo, private
from tritongrad._runtime.arguments import is_dim, numpy_keywords
from tritongrad._runtime.checks import FLOATS, precise
from tritongrad._runtime.gate import Op, route
from tritongrad._runtime.plan import Pass
from tritongrad._scans import formulas
from tritongrad._scans.engine import choose_scan, prepare, wrap_dim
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


def _prepare(x: Tensor, name: str, dim: int, dtype: torch.dtype, reverse: bool, copy: bool) -> Pass:
    return prepare(name, (dtype, torch.float32) if copy else (dtype,), dim, reverse, x)


def _forward(x: Tensor, name: str, dim: int, dtype: torch.dtype, reverse: bool, copy: bool) -> list[Tensor]:
    return list(_prepare(x, name, dim, dtype, reverse, copy)(x))


def _by_torch(name: str, dim: int, dtype: torch.dtype, reverse: bool, x: Tensor) -> list[Tensor]:
    result = _stock(name, x.to(precise(dtype)), dim, None, reverse)
    return [result.to(dtype), result]


def _prepare_backward(name: str, dim: int, dtype: torch.dtype, reverse: bool, grad: Tensor, *saved: Tensor) -> Pass:
    """`saved` is the input and the result, or nothing for cumsum. `dtype` is the input's."""
    return prepare(f"{name}_backward" if saved else name, (dtype,), dim, not reverse, grad, *saved)


def _backward(grad: Tensor, saved: list[Tensor], name: str, dim: int, dtype: torch.dtype, reverse: bool) -> Tensor:
    return _prepare_backward(name, dim, dtype, reverse, grad, *saved)(grad, *saved)[0]


def _keep(ctx: Any, name: str, x: Tensor, results: Sequence[Tensor]) -> None:
    ctx.set_materialize_grads(False)
    if name != "cumsum":
        ctx.save_for_backward(x, results[-1])


class _Cumulative(gate.RoutedFunction):
    @staticmethod
    def forward(ctx: Any, x: Tensor, call: tuple[Pass, tuple[Any, ...], bool]) -> Tensor:
        run, recipe, _ = ctx.call = call
        results = run(x)
        _keep(ctx, recipe[1], x, results)
        return results[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        saved = ctx.saved_tensors
        _, recipe, kernels = ctx.call
        if grad is None:
            return None, None
        if kernels and (run := memo.gradient_pass(recipe, grad, *saved)):
            return run(grad, *saved)[0], None
        _, name, dim, dtype, reverse = recipe
        if kernels and not saved and checks.readable(grad):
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
    _keep(ctx, name, x, output)
    ctx.call = name, dim, x.dtype, reverse


def _use_opaque(ctx: Any, grads: list[Tensor | None]) -> tuple[Tensor | None, ...]:
    grad = None if grads[0] is None else _opaque_backward(grads[0], list(ctx.saved_tensors), *ctx.call)
    return grad, None, None, None, None, None


_opaque.register_autograd(_use_opaque, setup_context=_keep_opaque)


def _result_dtype(name: str, x: Tensor, dtype: torch.dtype | None) -> torch.dtype:
    return dtype or (x.dtype if name == "logcumsumexp" else checks.autocast_result(x, x.dtype))


def _narrows(x: Tensor, dtype: torch.dtype) -> bool:
    """torch casts the input first. Only a narrowing cast shows in the result, so only that one is made."""
    return torch.promote_types(x.dtype, dtype) != dtype


def _covered(x: Tensor, dtype: Any) -> bool:
    return x.dtype in FLOATS and (dtype is None or dtype in FLOATS)


def _choose(sized: bool, x: Tensor, dim: Any, dtype: Any, reverse: bool) -> checks.Verdict:
    return choose_scan(sized and not reverse, x, dim, _covered(x, dtype))


def _cumulative_op(name: str, function: type[_Cumulative]) -> Op:
    apply = private.bare_apply(function)

    def bind(x: Tensor, dim: int, dtype: torch.dtype | None, reverse: bool, kernels: bool = True) -> Callable[..., Any]:
        dim, dtype = wrap_dim(dim, x), _result_dtype(name, x, dtype)
        if _narrows(x, dtype):
            return lambda x: bind(x := x.to(dtype), dim, dtype, reverse, kernels)(x)
        differentiable = checks.needs_grad(x)
        if kernels:
            run = _prepare(x, name, dim, dtype, reverse, differentiable and _wants_copy(name, dtype))
        else:
            run = functools.partial(_by_torch, name, dim, dtype, reverse)
        call = run, (_prepare_backward, name, dim, x.dtype, reverse), kernels
        return (lambda x: apply(x, call)) if differentiable else lambda x: run(x)[0]

    def traced(x: Tensor, dim: int, dtype: torch.dtype | None, reverse: bool) -> Tensor:
        if not checks.traces_kernels(x) or not _covered(x, dtype) or not is_dim(dim, x.ndim):
            return _stock(name, x, dim, dtype, reverse)
        dtype = _result_dtype(name, x, dtype)
        x = x.to(dtype) if _narrows(x, dtype) else x
        return _opaque(x, name, wrap_dim(dim, x), dtype, reverse, checks.needs_grad(x) and _wants_copy(name, dtype))[0]

    return gate.bound_op(name, functools.partial(_stock, name), bind, _choose, traced, hooks.cumulative)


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


def _into(out: Tensor, op: Op, x: Tensor, dim: int, dtype: torch.dtype | None, reverse: bool) -> Tensor:
    if reverse:
        raise TypeError(f"{op.name}(): out= cannot be combined with reverse=True")
    gate.note_out(op, x)
    return _STOCK[op.name](x, dim, out=out, **({} if dtype is None else {"dtype": dtype}))


@numpy_keywords
def cumsum(
    input: Tensor, dim: int, *, dtype: torch.dtype | None = None, out: Tensor | None = None, reverse: bool = False
) -> Tensor:
    """`torch.cumsum`: the running sum along `dim`, from the end if `reverse`."""
    if out is not None:
        return _into(out, _CUMSUM, input, dim, dtype, reverse)
    return route(_CUMSUM, (input, dim, dtype, bool(reverse)))


@numpy_keywords
def cumprod(
    input: Tensor, dim: int, *, dtype: torch.dtype | None = None, out: Tensor | None = None, reverse: bool = False
) -> Tensor:
    """`torch.cumprod`: the running product along `dim`, from the end if `reverse`."""
    if out is not None:
        return _into(out, _CUMPROD, input, dim, dtype, reverse)
    return route(_CUMPROD, (input, dim, dtype, bool(reverse)))


@numpy_keywords
def logcumsumexp(input: Tensor, dim: int, *, out: Tensor | None = None, reverse: bool = False) -> Tensor:
    """`torch.logcumsumexp`: the log of the running sum of exponentials along `dim`, from the end if `reverse`."""
    if out is not None:
        return _into(out, _LOGCUMSUMEXP, input, dim, None, reverse)
    return route(_LOGCUMSUMEXP, (input, dim, None, bool(reverse)))
