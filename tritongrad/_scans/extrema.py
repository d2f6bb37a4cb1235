"""cummax and cummin."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tritongrad._runtime import checks, gate, memo, private, saved
from tritongrad._runtime.arguments import is_dim, numpy_keywords
from tritongrad._runtime.checks import precise
from tritongrad._runtime.gate import Op, route
from tritongrad._runtime.launch import DTYPES
from tritongrad._runtime.plan import Pass
from tritongrad._runtime.release import fingerprint
from tritongrad._scans.engine import check_beside, choose_scan, positions, prepare, wrap_dim
from tritongrad.distributed import _hooks as hooks

_STOCK: dict[str, Any] = {"cummax": torch.cummax, "cummin": torch.cummin}
_RESULT = {"cummax": torch.return_types.cummax, "cummin": torch.return_types.cummin}


def _stock(name: str, x: Tensor, dim: int, reverse: bool, return_indices: bool) -> Any:
    if not reverse:
        result = _STOCK[name](x, dim)
        return result if return_indices else result.values
    values, indices = _STOCK[name](x.flip(dim), dim)
    values = values.flip(dim).contiguous()
    if not return_indices:
        return values
    last = x.shape[dim] - 1 if x.ndim else 0
    return _RESULT[name]((values, (last - indices.flip(dim)).contiguous()))


def _prepare(name: str, x: Tensor, dim: int, reverse: bool, indices: bool, records: bool) -> Callable[..., Any]:
    """The forward pass, which gives the values, then the indices and the record flags if they are wanted."""
    outputs = (x.dtype, torch.int64 if indices else None, torch.bool if records else None)
    return prepare(name, functools.partial(_by_torch, name, dim, reverse, indices), outputs, dim, reverse, x)


def _by_torch(name: str, dim: int, reverse: bool, with_indices: bool, x: Tensor) -> tuple[Tensor, ...]:
    values, indices = _stock(name, x, dim, reverse, True)
    return values, *[indices] * with_indices, indices == positions(x, dim)


def _indices_of(records: Tensor, dim: int, reverse: bool) -> Tensor:
    at, records = positions(records, dim), records.bool()
    if reverse:
        return _stock("cummin", torch.where(records, at, records.numel()), dim, True, False)
    return _stock("cummax", torch.where(records, at, 0), dim, False, False)


def _backward_differentiably(grad: Tensor, records: Tensor, dim: int, reverse: bool, kernels: bool) -> Tensor:
    if kernels and checks.readable(grad):
        return _SegmentSum.apply(grad, records, dim, reverse)
    wide = grad.to(precise(grad.dtype))
    return wide.new_zeros(wide.shape).scatter_add(dim, _indices_of(records, dim, reverse), wide).to(grad.dtype)


def _prepare_backward(dim: int, reverse: bool, grad: Tensor, records: Tensor) -> Pass:
    def by_torch(grad: Tensor, records: Tensor) -> list[Tensor]:
        return [_backward_differentiably(grad, records, dim, reverse, False)]

    return prepare("segment_sum", by_torch, (grad.dtype,), dim, not reverse, grad, records)


def segment_sum(grad: Tensor, records: Tensor, dim: int, reverse: bool) -> Tensor:
    """The gradient of a scan in the direction `reverse` whose records are flagged."""
    return _prepare_backward(dim, reverse, grad, records)(grad, records)[0]


class _SegmentSum(torch.autograd.Function):
    """Keeps the kernel, and so the accuracy and determinism, when backward builds a graph."""

    @staticmethod
    def forward(ctx: Any, grad: Tensor, records: Tensor, dim: int, reverse: bool) -> Tensor:
        ctx.save_for_backward(records)
        ctx.dim, ctx.reverse = dim, reverse
        return segment_sum(grad, records, dim, reverse)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return grad.gather(ctx.dim, _indices_of(ctx.saved_tensors[0], ctx.dim, ctx.reverse)), None, None, None


class _Extremum(gate.RoutedFunction):
    @staticmethod
    def forward(ctx: Any, x: Tensor, call: tuple[Callable[..., Any], tuple[Any, ...], bool]) -> tuple[Tensor, ...]:
        results = call[0](x)
        ctx.set_materialize_grads(False)
        # Record flags, not the input and the indices: backward keeps 1 byte an element instead of 12.
        saved.keep(ctx, results[-1])
        ctx.call = call
        return results[:-1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *unused: None) -> tuple[Tensor | None, None]:
        (records,) = ctx.saved_tensors
        _, recipe, kernels = ctx.call
        if grad is None:
            return None, None
        kernels &= saved.intact((records,), ctx.outlines)
        if kernels and (run := memo.gradient_pass(recipe, grad, records)):
            return run(grad, records)[0], None
        _, dim, reverse = recipe
        return _backward_differentiably(grad, records, dim, reverse, kernels), None


# Inductor's own gradient is a scatter with atomics, which in bf16 is a hundred times slower than these kernels.


@torch.library.custom_op("tritongrad::extremum", mutates_args=())
def _opaque(x: Tensor, name: str, dim: int, reverse: bool, indices: bool, records: bool, release: str) -> list[Tensor]:
    return list(_prepare(name, x, dim, reverse, indices, records)(x))


@_opaque.register_fake
def _(x: Tensor, name: str, dim: int, reverse: bool, indices: bool, records: bool, release: str) -> list[Tensor]:
    dtypes = [x.dtype] + [torch.int64] * indices + [torch.bool] * records
    return [x.new_empty(x.shape, dtype=dtype) for dtype in dtypes]


@torch.library.custom_op("tritongrad::segment_sum", mutates_args=())
def _opaque_backward(grad: Tensor, records: Tensor, dim: int, reverse: bool) -> Tensor:
    check_beside(grad, records)
    return segment_sum(grad, records, dim, reverse)


@_opaque_backward.register_fake
def _(grad: Tensor, records: Tensor, dim: int, reverse: bool) -> Tensor:
    return grad.new_empty(grad.shape)


def _keep_records(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(output[-1])
    ctx.call = inputs[2:4]


def _use_records(ctx: Any, grads: list[Tensor | None]) -> tuple[Tensor | None, ...]:
    grad = None if grads[0] is None else _opaque_backward(grads[0], ctx.saved_tensors[0], *ctx.call)
    return grad, *[None] * 6


_opaque.register_autograd(_use_records, setup_context=_keep_records)


def _choose(sized: bool, x: Tensor, dim: Any, reverse: bool, return_indices: bool) -> checks.Verdict:
    verdict = choose_scan(x, dim, x.dtype in DTYPES)
    if verdict[0] == "torch" or checks.needs_grad(x):
        return verdict
    if not sized or reverse:
        return "triton", "the size rule is off"
    # torch's results are the same bits, so speed decides. It walks a long axis in few threads, so there we gain early.
    if x.numel() >= 1 << 20 or (x.ndim > 0 and x.size(dim) >= 1024):
        return "triton", "large enough to gain"
    return "torch", "no gradient, and too small to gain"


def _extremum_op(name: str, function: type[_Extremum]) -> Op:
    apply, result = private.bare_apply(function), _RESULT[name]

    def bind(x: Tensor, dim: int, reverse: bool, return_indices: bool, kernels: bool = True) -> Callable[..., Any]:
        dim, records = wrap_dim(dim, x), checks.needs_grad(x)
        if kernels:
            run = _prepare(name, x, dim, reverse, return_indices, records)
        else:
            run = functools.partial(_by_torch, name, dim, reverse, return_indices)
        if not records:
            return (lambda x: result(run(x)[:2])) if return_indices else lambda x: run(x)[0]
        call = run, (_prepare_backward, dim, reverse), kernels
        return (lambda x: result(apply(x, call))) if return_indices else lambda x: apply(x, call)[0]

    def traced(x: Tensor, dim: int, reverse: bool, return_indices: bool) -> Any:
        if not checks.traces_kernels(x) or x.dtype not in DTYPES or not is_dim(dim, x.ndim):
            return _stock(name, x, dim, reverse, return_indices)
        outputs = _opaque(x, name, wrap_dim(dim, x), reverse, return_indices, checks.needs_grad(x), fingerprint())
        return result((outputs[0], outputs[1])) if return_indices else outputs[0]

    return gate.bound_op(name, functools.partial(_stock, name), bind, _choose, traced, hooks.extremum)


class CumMax(_Extremum):
    """`cummax` without the size rule."""

    @staticmethod
    def apply(input: Tensor, dim: int, reverse: bool = False, return_indices: bool = True) -> Any:
        return route(_CUMMAX, (input, dim, bool(reverse), bool(return_indices)), True)


class CumMin(_Extremum):
    """`cummin` without the size rule."""

    @staticmethod
    def apply(input: Tensor, dim: int, reverse: bool = False, return_indices: bool = True) -> Any:
        return route(_CUMMIN, (input, dim, bool(reverse), bool(return_indices)), True)


_CUMMAX = _extremum_op("cummax", CumMax)
_CUMMIN = _extremum_op("cummin", CumMin)


def _into(out: Any, op: Op, x: Tensor, dim: int, reverse: bool, return_indices: bool) -> Any:
    if reverse or not return_indices:
        raise TypeError(f"{op.name}(): out= cannot be combined with reverse=True or return_indices=False")
    gate.note_out(op, x)
    return _STOCK[op.name](x, dim, out=out)


@numpy_keywords
def cummax(input: Tensor, dim: int, *, out: Any = None, reverse: bool = False, return_indices: bool = True) -> Any:
    """`torch.cummax`: the running maximum along `dim` and its position. The last tie and the last NaN win.

    `reverse` scans from the end. With `return_indices=False` the result is the values alone.
    """
    if out is not None:
        return _into(out, _CUMMAX, input, dim, reverse, return_indices)
    return route(_CUMMAX, (input, dim, bool(reverse), bool(return_indices)))


@numpy_keywords
def cummin(input: Tensor, dim: int, *, out: Any = None, reverse: bool = False, return_indices: bool = True) -> Any:
    """`torch.cummin`: the running minimum along `dim` and its position. The last tie and the last NaN win.

    `reverse` scans from the end. With `return_indices=False` the result is the values alone.
    """
    if out is not None:
        return _into(out, _CUMMIN, input, dim, reverse, return_indices)
    return route(_CUMMIN, (input, dim, bool(reverse), bool(return_indices)))
