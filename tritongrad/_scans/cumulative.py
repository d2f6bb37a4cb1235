"""cumsum, cumprod and logcumsumexp. Their plans import the kernels, and so Triton, on first use."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from tritongrad._launch.layout import PLANS
from tritongrad._routing import calls, checks
from tritongrad._routing.arguments import numpy_keywords
from tritongrad._routing.checks import FLOATS, precise
from tritongrad._routing.compiled import kept_in_graphs
from tritongrad._routing.function import Function
from tritongrad._routing.plan import Plan, Run
from tritongrad._routing.router import route
from tritongrad._scans import formulas
from tritongrad._scans.common import choose_scan, dtypes_of, wrap_dim

if TYPE_CHECKING:
    from tritongrad._scans.plans import Scan


class Cumulative(Function):
    """A scan with one result, whose gradient is another scan in the other direction."""

    saves = one_shape = True
    torch_op: ClassVar[Callable[..., Tensor]]
    operators: ClassVar[Callable[[], tuple[Any, Any]]]
    """Gives forward's operator, and backward's, which reads the incoming gradient and what is `kept`."""
    gradient: ClassVar[Callable[..., Tensor]]
    """(settings, grad, *kept), in differentiable torch ops. It must also serve with only what `backward_reads`."""
    autocasts: ClassVar[bool] = True
    """Whether CUDA autocast makes the result fp32."""

    class Settings(NamedTuple):
        dim: int
        reverse: bool
        given: torch.dtype
        """The input's, as the kernel gets it."""
        dtype: torch.dtype
        """The result's."""
        wanted: tuple[bool, ...]

    @staticmethod
    def second_result(dtype: torch.dtype) -> list[torch.dtype]:
        """The dtype of what forward's kernel writes for backward beside the result, if anything."""
        return []

    @staticmethod
    def kept(x: Tensor, results: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return ()

    @classmethod
    def reference(cls, x: Tensor, dim: int, dtype: torch.dtype | None, reverse: bool) -> Tensor:
        options = {} if dtype is None else {"dtype": dtype}
        if reverse:
            return cls.torch_op(x.flip(dim), dim, **options).flip(dim).contiguous()
        return cls.torch_op(x, dim, **options)

    @classmethod
    def choose(cls, sized: bool, x: Tensor, dim: Any, dtype: Any, reverse: bool) -> checks.Verdict:
        return choose_scan(x, dim, x.dtype in FLOATS and (dtype is None or dtype in FLOATS))

    @classmethod
    def settle(cls, x: Tensor, dim: int, dtype: torch.dtype | None, reverse: bool) -> Settings:
        dtype = dtype or (checks.autocast_result(x, x.dtype) if cls.autocasts else x.dtype)
        # torch casts the input first. Only a narrowing cast shows in the result, so only that one is made.
        given = x.dtype if torch.promote_types(x.dtype, dtype) == dtype else dtype
        return cls.Settings(wrap_dim(dim, x), reverse, given, dtype, checks.wanted(x))

    @classmethod
    def dtypes(cls, settings: Settings) -> list[torch.dtype]:
        return [settings.dtype, *(cls.second_result(settings.dtype) if any(settings.wanted) else ())]

    @classmethod
    def outline(cls, x: Tensor, *unused: Any) -> bool:
        return x.numel() == 0

    @classmethod
    def plan_forward(cls, settings: Settings, x: Tensor) -> Run:
        return _forward_scan(cls, settings, x.dtype).run

    @classmethod
    def plan_backward(cls, settings: Settings, *read: Tensor) -> Run:
        return _backward_scan(cls, settings, *dtypes_of(*read)).run

    @classmethod
    def empty_results(cls, settings: Settings, x: Tensor) -> list[Tensor]:
        return [x.new_empty(x.shape, dtype=dtype) for dtype in cls.dtypes(settings)]

    @classmethod
    def empty_gradients(cls, settings: Settings, grad: Tensor, *saved: Tensor) -> list[Tensor]:
        return [grad.new_empty(grad.shape, dtype=settings.given)]

    @classmethod
    def run(cls, plan: Plan, x: Tensor) -> Tensor:
        if x.dtype != plan.settings.given:
            x = x.to(plan.settings.given)
        return (cls.under_node(x, plan) if plan.differentiable else plan.forward(x))[0]

    @staticmethod
    def forward(ctx: Any, x: Tensor, plan: Any) -> Sequence[Tensor]:
        results = plan.forward(x)
        plan.keep(ctx, *plan.function.kept(x, results))
        return results[:1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        plan, saved = ctx.plan, ctx.saved_tensors
        if grad is None:
            return None, None
        if results := plan.backward(ctx, grad, *saved):
            return results[0], None
        return plan.function.gradient(plan.settings, grad, *saved).to(plan.settings.given), None


@functools.lru_cache(PLANS)
def _forward_scan(function: type[Cumulative], settings: Cumulative.Settings, dtype: torch.dtype) -> "Scan":
    from tritongrad._scans.plans import Scan

    make, by_torch = function.operators()[0], functools.partial(function.by_torch, settings)
    return Scan(make, settings.dim, settings.reverse, [dtype], function.dtypes(settings), by_torch)


@functools.lru_cache(PLANS)
def _backward_scan(function: type[Cumulative], settings: Cumulative.Settings, *dtypes: torch.dtype) -> "Scan":
    from tritongrad._scans.plans import Scan

    def by_torch(*read: Tensor) -> list[Tensor]:
        return [function.gradient(settings, *read)]

    return Scan(function.operators()[1], settings.dim, not settings.reverse, dtypes, [settings.given], by_torch)


@kept_in_graphs
class CumSum(Cumulative):
    """The running sum along a dim, in the order of a serial sum. It is its own gradient, and saves nothing."""

    op_name, torch_op = "cumsum", torch.cumsum

    @staticmethod
    def apply(input: Tensor, dim: int, dtype: torch.dtype | None = None, reverse: bool = False) -> Tensor:
        return route(CumSum, (input, dim, dtype, bool(reverse)), True)

    @staticmethod
    def operators() -> tuple[Any, Any]:
        from tritongrad._scans.operators import running_sum

        return running_sum, running_sum

    @classmethod
    def by_torch(cls, settings: Cumulative.Settings, x: Tensor) -> tuple[Tensor, ...]:
        return (cls.reference(x.to(precise(settings.dtype)), settings.dim, None, settings.reverse).to(settings.dtype),)

    @staticmethod
    def gradient(settings: Cumulative.Settings, grad: Tensor) -> Tensor:
        return formulas.sum_gradient(grad, settings.dim, settings.reverse)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        # This never asks for the saved tensors, so that it may run again without retain_graph, as torch's does.
        plan, settings = ctx.plan, ctx.plan.settings
        if grad is None:
            return None, None
        if results := plan.backward(ctx, grad):
            return results[0], None
        if plan.kernels and checks.readable(grad):
            return CumSum.apply(grad, settings.dim, None, not settings.reverse).to(settings.given), None
        return CumSum.gradient(settings, grad).to(settings.given), None


@kept_in_graphs
class CumProd(Cumulative):
    """The running product along a dim. It saves the input and the unrounded result, and never divides by either."""

    op_name, torch_op = "cumprod", torch.cumprod

    @staticmethod
    def apply(input: Tensor, dim: int, dtype: torch.dtype | None = None, reverse: bool = False) -> Tensor:
        return route(CumProd, (input, dim, dtype, bool(reverse)), True)

    @staticmethod
    def operators() -> tuple[Any, Any]:
        from tritongrad._scans.operators import product, product_gradient

        return product, product_gradient

    @staticmethod
    def second_result(dtype: torch.dtype) -> list[torch.dtype]:
        return [] if precise(dtype) == dtype else [precise(dtype)]

    @staticmethod
    def kept(x: Tensor, results: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return x, results[-1]

    @classmethod
    def by_torch(cls, settings: Cumulative.Settings, x: Tensor) -> tuple[Tensor, ...]:
        result = formulas.products(x, settings.dim, settings.reverse).to(precise(settings.dtype))
        return result.to(settings.dtype), result

    @staticmethod
    def gradient(settings: Cumulative.Settings, grad: Tensor, x: Tensor, result: Tensor) -> Tensor:
        return formulas.product_gradient(grad, x, settings.dim, settings.reverse)


@kept_in_graphs
class LogCumSumExp(Cumulative):
    """The log of the running sum of exponentials along a dim.

    It saves the log of each element's share of the sum so far, and the input, which only a second derivative needs.
    """

    op_name, torch_op, autocasts, backward_reads = "logcumsumexp", torch.logcumsumexp, False, 2

    @staticmethod
    def apply(input: Tensor, dim: int, reverse: bool = False) -> Tensor:
        return route(LogCumSumExp, (input, dim, None, bool(reverse)), True)

    @staticmethod
    def operators() -> tuple[Any, Any]:
        from tritongrad._scans.operators import log_sum, log_sum_gradient

        return log_sum, log_sum_gradient

    @staticmethod
    def second_result(dtype: torch.dtype) -> list[torch.dtype]:
        return [precise(dtype)]

    @staticmethod
    def kept(x: Tensor, results: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return results[-1], x

    @classmethod
    def by_torch(cls, settings: Cumulative.Settings, x: Tensor) -> tuple[Tensor, ...]:
        x = x.to(precise(settings.dtype))
        result = cls.reference(x, settings.dim, None, settings.reverse).to(settings.dtype)
        return result, formulas.log_shares(x, settings.dim, settings.reverse)

    @staticmethod
    def gradient(settings: Cumulative.Settings, grad: Tensor, log_shares: Tensor, x: Tensor | None = None) -> Tensor:
        if x is None:
            return formulas.gradient_from_log_shares(grad, log_shares, settings.dim, settings.reverse)
        return formulas.log_sum_gradient(grad, x, settings.dim, settings.reverse)


def _into(out: Tensor, function: type[Cumulative], x: Tensor, dim: int, dtype: Any, reverse: bool) -> Tensor:
    if reverse:
        raise TypeError(f"{function.op_name}(): out= cannot be combined with reverse=True")
    calls.note_out(function.op_name, x)
    return function.torch_op(x, dim, out=out, **({} if dtype is None else {"dtype": dtype}))


@numpy_keywords
def cumsum(
    input: Tensor, dim: int, *, dtype: torch.dtype | None = None, out: Tensor | None = None, reverse: bool = False
) -> Tensor:
    """`torch.cumsum`: the running sum along `dim`, from the end if `reverse`."""
    if out is not None:
        return _into(out, CumSum, input, dim, dtype, reverse)
    return route(CumSum, (input, dim, dtype, bool(reverse)))


@numpy_keywords
def cumprod(
    input: Tensor, dim: int, *, dtype: torch.dtype | None = None, out: Tensor | None = None, reverse: bool = False
) -> Tensor:
    """`torch.cumprod`: the running product along `dim`, from the end if `reverse`."""
    if out is not None:
        return _into(out, CumProd, input, dim, dtype, reverse)
    return route(CumProd, (input, dim, dtype, bool(reverse)))


@numpy_keywords
def logcumsumexp(input: Tensor, dim: int, *, out: Tensor | None = None, reverse: bool = False) -> Tensor:
    """`torch.logcumsumexp`: the log of the running sum of exponentials along `dim`, from the end if `reverse`."""
    if out is not None:
        return _into(out, LogCumSumExp, input, dim, None, reverse)
    return route(LogCumSumExp, (input, dim, None, bool(reverse)))
