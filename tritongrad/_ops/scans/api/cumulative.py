"""cumsum, cumprod and logcumsumexp. Their plans import the kernels, and so Triton, on first use."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from tritongrad._core import calls, checks, modes
from tritongrad._core.arguments import numpy_keywords
from tritongrad._core.checks import FLOATS, precise
from tritongrad._core.compiled import kept_in_graphs
from tritongrad._core.function import Function
from tritongrad._core.layout import PLANS
from tritongrad._core.plan import Plan
from tritongrad._core.router import route
from tritongrad._core.specialization import Specialization
from tritongrad._ops.scans.arguments import (
    checked_axis,
    choose_scan,
    is_eager,
    is_transformed,
    require_kernels,
    result_of,
    wrap_dim,
)
from tritongrad._ops.scans.batching import SCAN
from tritongrad._ops.scans.reference import formulas
from tritongrad._ops.scans.reference.trees import Axis
from tritongrad._torch import context

if TYPE_CHECKING:
    from tritongrad._ops.scans.plan.planner import Scan


class Cumulative(Function):
    """A scan with one result, whose gradient is another scan in the other direction.

    Its arguments are the input, the resets, `dim`, `dtype`, `reverse`, `exclusive` and `keep_shards`. Its kernels are
    the operators under its name in `kernels.operators.CUMULATIVE`.
    """

    operands, optional, batching = 2, 1, SCAN
    torch_op: ClassVar[Callable[..., Tensor]]
    identity: ClassVar[float]
    inclusive_scan: ClassVar[Callable[..., Tensor]]
    """(x, axis): the op in differentiable torch ops, for where `torch_op` lacks an option or is wrong."""
    gradient: ClassVar[Callable[..., Tensor]]
    """(settings, grad, *saved), in differentiable torch ops."""
    backward_reads: ClassVar[int | None] = None
    """How many of the incoming gradient and the saved tensors backward's kernel takes. None is all."""
    autocasts: ClassVar[bool] = True
    """Whether CUDA autocast makes the result fp32."""
    reads_values: ClassVar[bool] = False
    """Whether the reference checks its range on the host."""

    class Settings(NamedTuple):
        dim: int
        reverse: bool
        exclusive: bool
        has_resets: bool
        """They are then the last operand."""
        input_dtype: torch.dtype
        """As the kernel gets it."""
        dtype: torch.dtype
        """The result's."""
        wanted: tuple[bool, ...]

        def axis(self, *resets: Tensor) -> Axis:
            return Axis(self.dim, self.reverse, *resets)

    @classmethod
    def apply(
        cls,
        input: Tensor,
        dim: int,
        dtype: torch.dtype | None = None,
        reverse: bool = False,
        exclusive: bool = False,
        resets: Tensor | None = None,
        keep_shards: bool = False,
    ) -> Tensor:
        return route(cls, (input, resets, dim, dtype, bool(reverse), bool(exclusive), bool(keep_shards)), True)

    @staticmethod
    def mistrusts_torch(x: Tensor) -> bool:
        """Whether torch's own op may give wrong derivatives of `x`."""
        return False

    @classmethod
    def reference(
        cls, x: Tensor, resets: Any, dim: int, dtype: Any, reverse: bool, exclusive: bool, shard: bool
    ) -> Tensor:
        options = {} if dtype is None else {"dtype": dtype}
        doubtful = isinstance(x, Tensor) and cls.mistrusts_torch(x)
        if resets is not None or exclusive or shard or doubtful:
            axis, sample = checked_axis(cls.torch_op, x, resets, dim, reverse, **options)
            x = x.to(sample.dtype)
            # An exclusive scan is the inclusive one of the elements one step before.
            x = axis.earlier(x, cls.identity) if exclusive else x
            # torch's logcumsumexp has derivatives of NaN behind a leading -inf, and at the zeros of an empty shard.
            if resets is not None or doubtful or cls.torch_op is torch.logcumsumexp:
                return result_of(cls.inclusive_scan(x, axis), sample.dtype)
        if reverse:
            return cls.torch_op(x.flip(dim), dim, **options).flip(dim).contiguous()
        return cls.torch_op(x, dim, **options)

    @classmethod
    def choose(cls, sized: bool, x: Tensor, resets: Any, dim: Any, dtype: Any, *unused: bool) -> checks.Decision:
        return choose_scan(x, resets, dim, x.dtype in FLOATS and (dtype is None or dtype in FLOATS), cls.reads_values)

    @classmethod
    def settings_for(
        cls, x: Tensor, resets: Any, dim: int, dtype: Any, reverse: bool, exclusive: bool, _: bool
    ) -> Settings:
        dtype = dtype or (checks.autocast_result(x, x.dtype) if cls.autocasts else x.dtype)
        # torch casts the input first. Only a narrowing cast shows in the result, so only that one is made.
        given = x.dtype if torch.promote_types(x.dtype, dtype) == dtype else dtype
        return cls.Settings(wrap_dim(dim, x), reverse, exclusive, resets is not None, given, dtype, checks.wanted(x))

    @staticmethod
    def output_dtypes(settings: Settings) -> tuple[torch.dtype, ...]:
        """Forward's kernel may write a second tensor beside the result, for backward."""
        return (settings.dtype, precise(settings.dtype)) if any(settings.wanted) else (settings.dtype,)

    @classmethod
    def plan_forward(cls, settings: Settings, *operands: Tensor) -> Plan:
        require_kernels(*operands)
        return _scan(cls, settings, False, *[x.dtype for x in operands]).plan(*operands)

    @classmethod
    def plan_backward(cls, settings: Settings, *tensors: Tensor) -> Plan:
        require_kernels(*tensors)
        return _scan(cls, settings, True, *[x.dtype for x in tensors]).plan(*tensors)

    @classmethod
    def forward_in_torch(cls, settings: Settings, x: Tensor, *resets: Tensor) -> tuple[Tensor, ...]:
        options = settings.axis(*resets).resets, settings.dim, None, settings.reverse, settings.exclusive, False
        return (cls.reference(x.to(precise(settings.dtype)), *options).to(settings.dtype),)

    @classmethod
    def backward_in_torch(cls, settings: Settings, *tensors: Tensor) -> list[Tensor]:
        return [cls.gradient(settings, *tensors)]

    @classmethod
    def empty_results(cls, settings: Settings, x: Tensor, *resets: Tensor) -> list[Tensor]:
        return [x.new_empty(x.shape, dtype=dtype) for dtype in cls.output_dtypes(settings)]

    @classmethod
    def empty_gradients(cls, settings: Settings, grad: Tensor, *saved: Tensor) -> list[Tensor]:
        return [grad.new_empty(grad.shape, dtype=settings.input_dtype)]

    @classmethod
    def run(cls, spec: Specialization, x: Tensor, resets: Tensor | None) -> Tensor:
        if x.dtype != spec.settings.input_dtype:
            x = x.to(spec.settings.input_dtype)
        operands = (x,) if resets is None else (x, resets.expand(x.shape))
        return (cls.apply_node(*operands, spec) if spec.differentiable else spec.forward(*operands))[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None, None]:
        # A plain cumsum saves nothing. Not asking lets its backward run again without retain_graph, as torch's does.
        spec = ctx.spec
        saved = ctx.saved_tensors if spec.saved else ()
        if grad is None:
            return None, None, None
        if results := spec.backward(grad, *saved, reads=spec.function.backward_reads):
            return results[0], None, None
        return spec.function.differentiable_gradient(spec, grad, *saved).to(spec.settings.input_dtype), None, None

    @classmethod
    def differentiable_gradient(cls, spec: Specialization, grad: Tensor, *saved: Tensor) -> Tensor:
        """For a backward that builds a graph, or a `grad` that no kernel can read."""
        return cls.gradient(spec.settings, grad, *saved)


@functools.lru_cache(PLANS)
def _scan(function: type[Cumulative], settings: Cumulative.Settings, backward: bool, *inputs: torch.dtype) -> "Scan":
    from tritongrad._ops.scans.kernels.operators import CUMULATIVE
    from tritongrad._ops.scans.plan.planner import Scan

    outputs = (settings.input_dtype,) if backward else function.output_dtypes(settings)
    widest = torch.float64 if torch.float64 in inputs + outputs else inputs[0]
    operator = CUMULATIVE[function.op_name][backward](widest, settings.exclusive)
    return Scan(operator, settings.dim, settings.reverse, inputs, outputs, settings.has_resets, backward)


def _has_eager_gradient(x: Tensor) -> bool:
    """Whether plain autograd follows `x`, and its formulas are ours to choose."""
    eager = x.is_floating_point() and checks.needs_grad(x) and is_eager(x)
    # A checkpoint must save the same tensors in both passes, under whichever routing they run.
    return eager and (modes.current.mode != "never" or bool(context.saved_tensor_hooks()))


def _as_inclusive(settings: Cumulative.Settings, axis: Axis, grad: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """What gives an exclusive scan's gradient by the inclusive one's formula. The last elements are in no result."""
    if not settings.exclusive:
        return grad, x
    back = axis.backwards()
    return back.earlier(grad, 0), x.masked_fill(back.earlier(torch.zeros_like(x, dtype=torch.bool), True), 0)


@kept_in_graphs
class CumSum(Cumulative):
    """The running sum along a dim, in the order of a serial sum. It is its own gradient, and saves only any resets."""

    op_name, torch_op, identity, inclusive_scan = "cumsum", torch.cumsum, 0, staticmethod(formulas.sums)

    @staticmethod
    def output_dtypes(settings: Cumulative.Settings) -> tuple[torch.dtype, ...]:
        return (settings.dtype,)

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Sequence[Tensor]:
        spec: Specialization = args[-1]
        spec.save(ctx, *args[1:-1])
        return spec.forward(*args[:-1])

    @staticmethod
    def gradient(settings: Cumulative.Settings, grad: Tensor, *resets: Tensor) -> Tensor:
        back = settings.axis(*resets).backwards()
        grad = back.earlier(grad, 0) if settings.exclusive else grad
        if resets or not grad.ndim:  # under vmap, torch cannot flip a scalar
            return formulas.sums(grad, back)
        return back.by_op(torch.cumsum, grad.to(precise(grad.dtype)))

    @classmethod
    def differentiable_gradient(cls, spec: Specialization, grad: Tensor, *resets: Tensor) -> Tensor:
        if not (spec.kernels and checks.readable(grad)):
            return cls.gradient(spec.settings, grad, *resets)
        back = spec.settings.axis(*resets).backwards()
        return cls.apply(grad, back.dim, None, back.reverse, spec.settings.exclusive, back.resets)


@kept_in_graphs
class CumProd(Cumulative):
    """The running product along a dim. It saves the input and the unrounded result, and never divides by either."""

    op_name, torch_op, identity, reads_values = "cumprod", torch.cumprod, 1, True
    inclusive_scan = staticmethod(formulas.differentiable_products)

    @staticmethod
    def mistrusts_torch(x: Tensor) -> bool:
        if is_transformed(x):
            return x.is_floating_point() or x.is_complex()
        return _has_eager_gradient(x)

    @staticmethod
    def output_dtypes(settings: Cumulative.Settings) -> tuple[torch.dtype, ...]:
        return (settings.dtype,) if precise(settings.dtype) == settings.dtype else Cumulative.output_dtypes(settings)

    @staticmethod
    def forward(ctx: Any, x: Tensor, *resets_and_spec: Any) -> Sequence[Tensor]:
        *resets, spec = resets_and_spec
        results = spec.forward(x, *resets)
        spec.save(ctx, x, results[-1], *resets)
        return results[:1]

    @classmethod
    def forward_in_torch(cls, settings: Cumulative.Settings, x: Tensor, *resets: Tensor) -> tuple[Tensor, ...]:
        x, axis = x.to(precise(settings.dtype)), settings.axis(*resets)
        result = result_of(cls.inclusive_scan(axis.earlier(x, 1) if settings.exclusive else x, axis), x.dtype)
        return result.to(settings.dtype), result

    @staticmethod
    def gradient(settings: Cumulative.Settings, grad: Tensor, x: Tensor, result: Tensor, *resets: Tensor) -> Tensor:
        axis = settings.axis(*resets)
        return formulas.product_gradient(*_as_inclusive(settings, axis, grad, x), axis)


@kept_in_graphs
class LogCumSumExp(Cumulative):
    """The log of the running sum of exponentials along a dim.

    It saves each element's log-odds against those before it, and the input, which only a second derivative needs.
    """

    op_name, torch_op, identity, autocasts, backward_reads = "logcumsumexp", torch.logcumsumexp, -math.inf, False, -1
    inclusive_scan, reads_values = staticmethod(formulas.log_sums), True

    @staticmethod
    def mistrusts_torch(x: Tensor) -> bool:
        """torch's gradient is NaN at an infinity, and has the rounding error of the result: 1e-5 at 128 in fp32."""
        return is_transformed(x) or (x.is_cpu and _has_eager_gradient(x) and not x.detach().abs().amax() < 128)

    @classmethod
    def apply(  # type: ignore[override]  # torch's op has no `dtype`
        cls,
        input: Tensor,
        dim: int,
        reverse: bool = False,
        exclusive: bool = False,
        resets: Tensor | None = None,
        keep_shards: bool = False,
    ) -> Tensor:
        return route(cls, (input, resets, dim, None, bool(reverse), bool(exclusive), bool(keep_shards)), True)

    @staticmethod
    def forward(ctx: Any, x: Tensor, *resets_and_spec: Any) -> Sequence[Tensor]:
        *resets, spec = resets_and_spec
        results = spec.forward(x, *resets)
        spec.save(ctx, results[-1], *resets, x)
        return results[:1]

    @classmethod
    def forward_in_torch(cls, settings: Cumulative.Settings, x: Tensor, *resets: Tensor) -> tuple[Tensor, ...]:
        results = super().forward_in_torch(settings, x, *resets)
        if not any(settings.wanted):
            return results
        return *results, formulas.log_odds(x, settings.axis(*resets)).to(precise(settings.dtype))

    @staticmethod
    def gradient(settings: Cumulative.Settings, grad: Tensor, log_odds: Tensor, *others: Tensor) -> Tensor:
        """It has the input to work from, unless it stands in for the kernel."""
        axis, inputs = settings.axis(*others[: settings.has_resets]), others[settings.has_resets :]
        grad, read = _as_inclusive(settings, axis, grad, inputs[0] if inputs else log_odds)
        return formulas.gradient_from_log_odds(grad, formulas.log_odds(read, axis) if inputs else read, axis)


def _into(out: Tensor, function: type[Cumulative], x: Tensor, dim: int, dtype: Any, *ours: Any) -> Tensor:
    if any(ours):
        raise TypeError(f"{function.op_name}(): out= cannot be combined with reverse, exclusive, resets or keep_shards")
    calls.note_out(function.op_name, x)
    return function.torch_op(x, dim, out=out, **({} if dtype is None else {"dtype": dtype}))


@numpy_keywords
def cumsum(
    input: Tensor,
    dim: int,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    reverse: bool = False,
    exclusive: bool = False,
    resets: Tensor | None = None,
    keep_shards: bool = False,
) -> Tensor:
    """`torch.cumsum`: the running sum along `dim`, with the same bits on every run.

    Args:
        input: A tensor of any shape.
        dim: The dim along which to scan.
        dtype: The dtype to which `input` is cast first, and so that of the result.
        out: A tensor to write the result into. torch's own op then runs.
        reverse: Whether to scan from the end.
        exclusive: Whether to leave each position's own element out, so that the first result is 0.
        resets: A bool mask that broadcasts to `input`. The scan starts afresh at each position where it is set.
        keep_shards: Whether a DTensor stays sharded along `dim`. It changes nothing for other tensors.

    Returns:
        A tensor of the shape of `input`. Without `dtype`, that of integers and bools is int64, as in torch.

    Raises:
        IndexError: `dim` is out of range.
        TypeError: An argument has the wrong type, or `out` is given with a keyword that torch's op lacks.
        RuntimeError: `resets` is not a bool mask on the device of `input`, or does not broadcast to it.

    Example:
        >>> x = torch.tensor([1.0, 2.0, 3.0, 4.0])
        >>> tritongrad.cumsum(x, 0)
        tensor([ 1.,  3.,  6., 10.])
        >>> tritongrad.cumsum(x, 0, reverse=True, exclusive=True)
        tensor([9., 7., 4., 0.])
        >>> tritongrad.cumsum(x, 0, resets=torch.tensor([False, False, True, False]))
        tensor([1., 3., 3., 7.])
    """
    if out is not None:
        return _into(out, CumSum, input, dim, dtype, reverse, exclusive, resets is not None, keep_shards)
    return route(CumSum, (input, resets, dim, dtype, bool(reverse), bool(exclusive), bool(keep_shards)))


@numpy_keywords
def cumprod(
    input: Tensor,
    dim: int,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    reverse: bool = False,
    exclusive: bool = False,
    resets: Tensor | None = None,
    keep_shards: bool = False,
) -> Tensor:
    """`torch.cumprod`: the running product along `dim`. Its gradient is right at zeros, and where a product underflows.

    Args:
        input: A tensor of any shape.
        dim: The dim along which to scan.
        dtype: The dtype to which `input` is cast first, and so that of the result.
        out: A tensor to write the result into. torch's own op then runs.
        reverse: Whether to scan from the end.
        exclusive: Whether to leave each position's own element out, so that the first result is 1.
        resets: A bool mask that broadcasts to `input`. The scan starts afresh at each position where it is set.
        keep_shards: Whether a DTensor stays sharded along `dim`. It changes nothing for other tensors.

    Returns:
        A tensor of the shape of `input`. Without `dtype`, that of integers and bools is int64, as in torch.

    Raises:
        IndexError: `dim` is out of range.
        TypeError: An argument has the wrong type, or `out` is given with a keyword that torch's op lacks.
        RuntimeError: `resets` is not a bool mask on the device of `input`, or does not broadcast to it.

    Example:
        >>> opacity = torch.tensor([0.5, 0.5, 1.0, 0.5])
        >>> tritongrad.cumprod(1 - opacity, 0, exclusive=True)
        tensor([1.0000, 0.5000, 0.2500, 0.0000])
    """
    if out is not None:
        return _into(out, CumProd, input, dim, dtype, reverse, exclusive, resets is not None, keep_shards)
    return route(CumProd, (input, resets, dim, dtype, bool(reverse), bool(exclusive), bool(keep_shards)))


@numpy_keywords
def logcumsumexp(
    input: Tensor,
    dim: int,
    *,
    out: Tensor | None = None,
    reverse: bool = False,
    exclusive: bool = False,
    resets: Tensor | None = None,
    keep_shards: bool = False,
) -> Tensor:
    """`torch.logcumsumexp`: the log of the running sum of exponentials along `dim`, with no overflow on the way.

    Args:
        input: A floating-point or complex tensor of any shape.
        dim: The dim along which to scan.
        out: A tensor to write the result into. torch's own op then runs.
        reverse: Whether to scan from the end.
        exclusive: Whether to leave each position's own element out, so that the first result is -inf.
        resets: A bool mask that broadcasts to `input`. The scan starts afresh at each position where it is set.
        keep_shards: Whether a DTensor stays sharded along `dim`. It changes nothing for other tensors.

    Returns:
        A tensor of the shape and dtype of `input`.

    Raises:
        IndexError: `dim` is out of range.
        TypeError: An argument has the wrong type, or `out` is given with a keyword that torch's op lacks.
        RuntimeError: `resets` is not a bool mask on the device of `input`, or does not broadcast to it.

    Example:
        >>> tritongrad.logcumsumexp(torch.tensor([0.0, 0.0, 1000.0]), 0).round().tolist()
        [0.0, 1.0, 1000.0]
        >>> tritongrad.logcumsumexp(torch.zeros(3), 0, exclusive=True)
        tensor([  -inf, 0.0000, 0.6931])
    """
    if out is not None:
        return _into(out, LogCumSumExp, input, dim, None, reverse, exclusive, resets is not None, keep_shards)
    return route(LogCumSumExp, (input, resets, dim, None, bool(reverse), bool(exclusive), bool(keep_shards)))
