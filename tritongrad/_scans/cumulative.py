"""cumsum, cumprod and logcumsumexp."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tritongrad._runtime import checks, gate, memo, private, saved
from tritongrad._runtime.arguments import is_dim, numpy_keywords
from tritongrad._runtime.checks import FLOATS, precise
from tritongrad._runtime.gate import Op, route
from tritongrad._runtime.plan import Pass
from tritongrad._runtime.release import fingerprint
from tritongrad._scans import formulas
from tritongrad._scans.engine import check_beside, choose_scan, prepare, wrap_dim
from tritongrad.distributed import _hooks as hooks

_STOCK: dict[str, Any] = {"cumsum": torch.cumsum, "cumprod": torch.cumprod, "logcumsumexp": torch.logcumsumexp}


def _stock(name: str, x: Tensor, dim: int, dtype: torch.dtype | None, reverse: bool) -> Tensor:
    options = {} if dtype is None else {"dtype": dtype}
    if reverse:
        return _STOCK[name](x.flip(dim), dim, **options).flip(dim).contiguous()
    return _STOCK[name](x, dim, **options)


def _second_result(name: str, dtype: torch.dtype, for_backward: bool) -> tuple[torch.dtype, ...]:
    """The dtype of what backward needs beside the result, if anything: log-shares, or an unrounded product."""
    needed = name == "logcumsumexp" or (name == "cumprod" and precise(dtype) != dtype)
    return (precise(dtype),) if needed and for_backward else ()


def _by_torch(name: str, dim: int, dtype: torch.dtype, reverse: bool, for_backward: bool, x: Tensor) -> list[Tensor]:
    x = x.to(precise(dtype))
    result = (
        formulas.products(x, dim, reverse).to(x.dtype) if name == "cumprod" else _stock(name, x, dim, None, reverse)
    )
    second = formulas.log_shares(x, dim, reverse) if for_backward and name == "logcumsumexp" else result
    return [result.to(dtype), second]


def _prepare(x: Tensor, name: str, dim: int, dtype: torch.dtype, reverse: bool, for_backward: bool) -> Pass:
    by_torch = functools.partial(_by_torch, name, dim, dtype, reverse, for_backward)
    return prepare(name, by_torch, (dtype, *_second_result(name, dtype, for_backward)), dim, reverse, x)


def _to_save(name: str, x: Tensor, results: Sequence[Tensor]) -> tuple[Tensor, ...]:
    return () if name == "cumsum" else (x, results[-1])


def _to_read(name: str, kept: Sequence[Tensor]) -> Sequence[Tensor]:
    """What backward's kernel takes of the saved tensors. logcumsumexp saves its input only for the formulas."""
    return kept[1:] if name == "logcumsumexp" else kept


def _prepare_backward(name: str, dim: int, dtype: torch.dtype, reverse: bool, grad: Tensor, *read: Tensor) -> Pass:
    """`dtype` is the input's."""

    def by_torch(grad: Tensor, first: Any = None, *unused: Tensor) -> list[Tensor]:
        if name == "logcumsumexp":
            return [formulas.gradient_from_log_shares(grad, first, dim, reverse)]
        return [formulas.gradient(name, grad, first, dim, reverse)]

    return prepare(f"{name}_backward" if read else name, by_torch, (dtype,), dim, not reverse, grad, *read)


class _Cumulative(gate.RoutedFunction):
    @staticmethod
    def forward(ctx: Any, x: Tensor, call: tuple[Pass, tuple[Any, ...], bool]) -> Tensor:
        run, recipe, _ = ctx.call = call
        results = run(x)
        ctx.set_materialize_grads(False)
        saved.keep(ctx, *_to_save(recipe[1], x, results))
        return results[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        # A node that saved nothing may run again without retain_graph, as torch's does. Asking would raise then.
        kept = ctx.saved_tensors if ctx.outlines else ()
        _, recipe, kernels = ctx.call
        _, name, dim, dtype, reverse = recipe
        if grad is None:
            return None, None
        kernels &= saved.intact(kept, ctx.outlines)
        read = _to_read(name, kept)
        if kernels and (run := memo.gradient_pass(recipe, grad, *read)):
            return run(grad, *read)[0], None
        if kernels and not kept and checks.readable(grad):
            return CumSum.apply(grad, dim, None, not reverse).to(dtype), None
        return formulas.gradient(name, grad, kept[0] if kept else None, dim, reverse).to(dtype), None


@torch.library.custom_op("tritongrad::cumulative", mutates_args=())
def _opaque(
    x: Tensor, name: str, dim: int, dtype: torch.dtype, reverse: bool, for_backward: bool, release: str
) -> list[Tensor]:
    return list(_prepare(x, name, dim, dtype, reverse, for_backward)(x))


@_opaque.register_fake
def _(
    x: Tensor, name: str, dim: int, dtype: torch.dtype, reverse: bool, for_backward: bool, release: str
) -> list[Tensor]:
    return [x.new_empty(x.shape, dtype=each) for each in (dtype, *_second_result(name, dtype, for_backward))]


@torch.library.custom_op("tritongrad::cumulative_backward", mutates_args=())
def _opaque_backward(
    grad: Tensor, read: list[Tensor], name: str, dim: int, dtype: torch.dtype, reverse: bool
) -> Tensor:
    check_beside(grad, *read)
    return _prepare_backward(name, dim, dtype, reverse, grad, *read)(grad, *read)[0]


@_opaque_backward.register_fake
def _(grad: Tensor, read: list[Tensor], name: str, dim: int, dtype: torch.dtype, reverse: bool) -> Tensor:
    return grad.new_empty(grad.shape, dtype=dtype)


def _keep_opaque(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    x, name, dim, _, reverse, *_ = inputs
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*_to_read(name, _to_save(name, x, output)))
    ctx.call = name, dim, x.dtype, reverse


def _use_opaque(ctx: Any, grads: list[Tensor | None]) -> tuple[Tensor | None, ...]:
    read = [] if ctx.call[0] == "cumsum" else list(ctx.saved_tensors)
    return None if grads[0] is None else _opaque_backward(grads[0], read, *ctx.call), *[None] * 6


_opaque.register_autograd(_use_opaque, setup_context=_keep_opaque)


def _result_dtype(name: str, x: Tensor, dtype: torch.dtype | None) -> torch.dtype:
    return dtype or (x.dtype if name == "logcumsumexp" else checks.autocast_result(x, x.dtype))


def _narrows(x: Tensor, dtype: torch.dtype) -> bool:
    """torch casts the input first. Only a narrowing cast shows in the result, so only that one is made."""
    return torch.promote_types(x.dtype, dtype) != dtype


def _covered(x: Tensor, dtype: Any) -> bool:
    return x.dtype in FLOATS and (dtype is None or dtype in FLOATS)


def _choose(sized: bool, x: Tensor, dim: Any, dtype: Any, reverse: bool) -> checks.Verdict:
    return choose_scan(x, dim, _covered(x, dtype))


def _cumulative_op(name: str, function: type[_Cumulative]) -> Op:
    apply = private.bare_apply(function)

    def bind(x: Tensor, dim: int, dtype: torch.dtype | None, reverse: bool, kernels: bool = True) -> Callable[..., Any]:
        dim, dtype = wrap_dim(dim, x), _result_dtype(name, x, dtype)
        differentiable = checks.needs_grad(x)
        if _narrows(x, dtype):
            return lambda x: bind(x := (x if differentiable else x.detach()).to(dtype), dim, dtype, reverse, kernels)(x)
        if kernels:
            run = _prepare(x, name, dim, dtype, reverse, differentiable)
        else:
            run = functools.partial(_by_torch, name, dim, dtype, reverse, differentiable)
        call = run, (_prepare_backward, name, dim, x.dtype, reverse), kernels
        return (lambda x: apply(x, call)) if differentiable else lambda x: run(x)[0]

    def traced(x: Tensor, dim: int, dtype: torch.dtype | None, reverse: bool) -> Tensor:
        if not checks.traces_kernels(x) or not _covered(x, dtype) or not is_dim(dim, x.ndim):
            return _stock(name, x, dim, dtype, reverse)
        dtype = _result_dtype(name, x, dtype)
        x = x.to(dtype) if _narrows(x, dtype) else x
        return _opaque(x, name, wrap_dim(dim, x), dtype, reverse, checks.needs_grad(x), fingerprint())[0]

    return gate.bound_op(name, functools.partial(_stock, name), bind, _choose, traced, hooks.cumulative)


class CumSum(_Cumulative):
    """The running sum along a dim: the Function behind `cumsum`."""

    @staticmethod
    def apply(input: Tensor, dim: int, dtype: torch.dtype | None = None, reverse: bool = False) -> Tensor:
        return route(_CUMSUM, (input, dim, dtype, bool(reverse)), True)


class CumProd(_Cumulative):
    """The running product along a dim: the Function behind `cumprod`."""

    @staticmethod
    def apply(input: Tensor, dim: int, dtype: torch.dtype | None = None, reverse: bool = False) -> Tensor:
        return route(_CUMPROD, (input, dim, dtype, bool(reverse)), True)


class LogCumSumExp(_Cumulative):
    """The log of the running sum of exponentials along a dim: the Function behind `logcumsumexp`."""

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
