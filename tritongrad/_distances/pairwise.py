"""cdist and pdist."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tritongrad._distances import engine
from tritongrad._distances.function import Norm, bind, is_exponent
from tritongrad._distances.problem import Problem, broadcast
from tritongrad._runtime import checks, gate, private
from tritongrad._runtime.arguments import numpy_keywords
from tritongrad._runtime.checks import FLOATS
from tritongrad._runtime.gate import route
from tritongrad._runtime.release import fingerprint
from tritongrad.distributed import _hooks as hooks

_IF_NECESSARY = "use_mm_for_euclid_dist_if_necessary"
_ALWAYS = "use_mm_for_euclid_dist"
_NEVER = "donot_use_mm_for_euclid_dist"
_HALVES = (torch.float16, torch.bfloat16)


class CDist(Norm):
    """The distances between two sets of rows: the Function behind `cdist`, which has no size rule here."""

    @staticmethod
    def apply(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = _IF_NECESSARY) -> Tensor:
        return route(_CDIST, (x1, x2, p, compute_mode), True)


class PDist(Norm):
    """The distances within one set of rows: the Function behind `pdist`."""

    @staticmethod
    def apply(input: Tensor, p: float = 2.0) -> Tensor:
        return route(_PDIST, (input, p), True)


def _torch_multiplies(a: Tensor, b: Tensor, p: float, mode: str) -> bool:
    return p == 2 and (mode == _ALWAYS or (mode == _IF_NECESSARY and (a.shape[-2] > 25 or b.shape[-2] > 25)))


def _is_half(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dtype in _HALVES and x.ndim >= 2


def _stock_cdist(a: Tensor, b: Tensor, p: float, mode: str) -> Tensor:
    # Only torch's matrix product takes half types.
    if _is_half(a) and _is_half(b) and a.dtype == b.dtype and not _torch_multiplies(a, b, p, mode):
        result = torch.cdist(a.float(), b.float(), p, mode)
        return result if torch.is_autocast_enabled("cuda" if a.is_cuda else "cpu") else result.to(a.dtype)
    return torch.cdist(a, b, p, mode)


def _stock_pdist(x: Tensor, p: float) -> Tensor:
    if _is_half(x):
        return _stock_pdist(x.float(), p).to(checks.autocast_result(x, x.dtype))
    if isinstance(x, Tensor) and x.ndim == 2 and x.size(0) == 0:
        x = torch.cat(
            [x, x.new_zeros(1, x.size(1))]
        )  # one row has no pairs either, and torch's backward crashes on none
    return torch.pdist(x, p)


def _cdist_obstacle(sized: bool, a: Tensor, b: Tensor, p: Any, mode: Any) -> str | None:
    if a.dtype not in FLOATS or b.dtype not in FLOATS:
        return f"no kernel for {b.dtype if a.dtype in FLOATS else a.dtype}"
    if a.device != b.device or checks.autocast_result(a, a.dtype) != checks.autocast_result(b, b.dtype):
        return "the operands differ in dtype or device"
    if min(a.ndim, b.ndim) < 2 or a.shape[-1] != b.shape[-1] or b.numel() == 0:
        return "the operands are not rows of one length"
    if not (is_exponent(p) and p >= 0 and mode in (_IF_NECESSARY, _ALWAYS, _NEVER)):
        return "p or compute_mode is not valid"
    if _torch_multiplies(a, b, p, mode):
        work = max(a.numel() * b.shape[-2], b.numel() * a.shape[-2])
        if mode == _ALWAYS or (sized and a.shape[-1] >= 16 and work >= 1 << 27):
            return "a matrix product is asked for, or is faster"
    return None


def _pdist_obstacle(x: Tensor, p: Any) -> str | None:
    if x.dtype not in FLOATS:
        return f"no kernel for {x.dtype}"
    if x.ndim != 2 or x.shape[0] < 2:
        return "the input is not two rows or more"
    return None if is_exponent(p) and p >= 0 else "p is not valid"


def _choose_cdist(sized: bool, a: Tensor, b: Tensor, p: Any, mode: Any) -> checks.Verdict:
    # A checkpoint must recompute by the same path whatever the routing then is, so there the size rule stays on.
    if obstacle := checks.kernel_obstacle(a) or _cdist_obstacle(sized or private.saved_tensor_hooks(), a, b, p, mode):
        return "torch", obstacle
    if broadcast(a.shape[:-2], b.shape[:-2]) is None:
        return "torch", "the batches do not broadcast"
    return checks.at_any_size(a, b)


def _choose_pdist(sized: bool, x: Tensor, p: Any) -> checks.Verdict:
    if obstacle := checks.kernel_obstacle(x) or _pdist_obstacle(x, p):
        return "torch", obstacle
    return checks.at_any_size(x)


def _bind_cdist(a: Tensor, b: Tensor, p: float, mode: str, kernels: bool = True) -> Callable[..., Tensor]:
    problem = Problem("cdist", float(p), checks.autocast_result(a, a.dtype))
    return bind(CDist, a, b, problem, kernels)


def _bind_pdist(x: Tensor, p: float, kernels: bool = True) -> Callable[..., Tensor]:
    problem = Problem("pdist", float(p), checks.autocast_result(x, x.dtype))
    return bind(PDist, x, x, problem, kernels)


# Inductor has no lowering of its own for these, and torch's backward holds an n x m x d buffer.


def _problem(b: Tensor | None, p: float, dtype: torch.dtype) -> Problem:
    return Problem("pdist" if b is None else "cdist", p, dtype)


@torch.library.custom_op("tritongrad::pairwise", mutates_args=())
def _opaque(
    a: Tensor, b: Tensor | None, p: float, dtype: torch.dtype, for_backward: bool, release: str
) -> list[Tensor]:
    return engine.measure(a, a if b is None else b, _problem(b, p, dtype), for_backward)


@_opaque.register_fake
def _(a: Tensor, b: Tensor | None, p: float, dtype: torch.dtype, for_backward: bool, release: str) -> list[Tensor]:
    problem = _problem(b, p, dtype)
    shape = problem.result_shape(torch.broadcast_shapes(*(x.shape for x in problem.aligned(a, a if b is None else b))))
    return [a.new_empty(shape, dtype=each) for each in engine.result_dtypes(problem, for_backward) if each is not None]


@torch.library.custom_op("tritongrad::pairwise_backward", mutates_args=())
def _opaque_backward(grad: Tensor, a: Tensor, b: Tensor | None, norm: Tensor, p: float, side: int) -> Tensor:
    if p == 0:
        return torch.zeros_like(b if side and b is not None else a)
    problem = _problem(b, p, grad.dtype)
    return engine.gradients(grad, a, a if b is None else b, [norm], problem, (side == 0, side == 1))[side]


@_opaque_backward.register_fake
def _(grad: Tensor, a: Tensor, b: Tensor | None, norm: Tensor, p: float, side: int) -> Tensor:
    return torch.empty_like(b if side and b is not None else a)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:2], output[-1])
    ctx.p = inputs[2]


def _use(ctx: Any, grads: list[Tensor | None]) -> tuple[Tensor | None, ...]:
    wanted = [grads[0] is not None and ctx.needs_input_grad[side] for side in (0, 1)]
    saved = ctx.saved_tensors
    results = [_opaque_backward(grads[0], *saved, ctx.p, side) if wanted[side] else None for side in (0, 1)]
    return *results, None, None, None, None


_opaque.register_autograd(_use, setup_context=_keep)


def _traced_cdist(a: Tensor, b: Tensor, p: float, mode: str) -> Tensor:
    if not checks.traces_kernels(a) or _cdist_obstacle(True, a, b, p, mode):
        return _stock_cdist(a, b, p, mode)
    return _opaque(a, b, float(p), checks.autocast_result(a, a.dtype), checks.needs_grad(a, b), fingerprint())[0]


def _traced_pdist(x: Tensor, p: float) -> Tensor:
    if not checks.traces_kernels(x) or _pdist_obstacle(x, p):
        return _stock_pdist(x, p)
    return _opaque(x, None, float(p), checks.autocast_result(x, x.dtype), checks.needs_grad(x), fingerprint())[0]


_CDIST = gate.bound_op("cdist", _stock_cdist, _bind_cdist, _choose_cdist, _traced_cdist, hooks.cdist, operands=2)
_PDIST = gate.bound_op("pdist", _stock_pdist, _bind_pdist, _choose_pdist, _traced_pdist, hooks.pdist)


def cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = _IF_NECESSARY) -> Tensor:
    """`torch.cdist`: the p-norm distance from each row of `x1` to each row of `x2`. Batch dims broadcast."""
    return route(_CDIST, (x1, x2, p, compute_mode))


@numpy_keywords
def pdist(input: Tensor, p: float = 2.0) -> Tensor:
    """`torch.pdist`: the p-norm distance between each pair of rows, as the upper triangle, row by row."""
    return route(_PDIST, (input, p))
