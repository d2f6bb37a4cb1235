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
    kernel_dtypes,
    result_of,
    widest,
    wrap_dim,
)
from tritongrad._ops.scans.reference import formulas, trees
from tritongrad._ops.scans.reference.trees import Axis
from tritongrad._torch import context

if TYPE_CHECKING:
    from tritongrad._ops.scans.plan.planner import Scan


class Cumulative(Function):
    """A scan with one result, whose gradient is another scan in the other direction.

    Its arguments are the input, the resets, `dim`, `dtype`, `reverse`, `exclusive` and `keep_shards`.
    """

    operands, optional = 2, 1
    torch_op: ClassVar[Callable[..., Tensor]]
    identity: ClassVar[float]
    by_tree: ClassVar[Callable[..., Tensor]]
    """(x, axis): the inclusive scan in differentiable torch ops, in 64 bits."""
    operators: ClassVar[Callable[[], tuple[Any, Any]]]
    """Gives what makes forward's operator and backward's, which reads the incoming gradient and what is `kept`."""
    gradient: ClassVar[Callable[..., Tensor]]
    """(settings, grad, *kept), in differentiable torch ops. It must also serve with only what `backward_reads`."""
    backward_reads: ClassVar[int | None] = None
    """How many of the incoming gradient and the kept tensors backward's kernel takes. None is all."""
    autocasts: ClassVar[bool] = True
    """Whether CUDA autocast makes the result fp32."""
    reads_values: ClassVar[bool] = False
    """Whether the reference checks its range on the host."""

    class Settings(NamedTuple):
        dim: int
        reverse: bool
        exclusive: bool
        packed: bool
        """Whether there are resets. They are then the last operand."""
        given: torch.dtype
        """The input's, as the kernel gets it."""
        dtype: torch.dtype
        """The result's."""
        wanted: tuple[bool, ...]

        def axis(self, *resets: Tensor) -> Axis:
            return Axis(self.dim, self.reverse, *resets)

    @staticmethod
    def second_result(dtype: torch.dtype) -> list[torch.dtype]:
        """The dtype of what forward's kernel writes for backward beside the result, if anything."""
        return []

    @staticmethod
    def kept(results: Sequence[Tensor], x: Tensor, *resets: Tensor) -> tuple[Tensor, ...]:
        return resets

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
            if resets is not None or doubtful or cls is LogCumSumExp:
                return result_of(cls.by_tree(x, axis), sample.dtype)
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

    @classmethod
    def dtypes(cls, settings: Settings) -> list[torch.dtype]:
        return [settings.dtype, *(cls.second_result(settings.dtype) if any(settings.wanted) else ())]

    @classmethod
    def plan_forward(cls, settings: Settings, *operands: Tensor) -> Plan:
        return _forward_scan(cls, settings, *kernel_dtypes(*operands)).plan(*operands)

    @classmethod
    def plan_backward(cls, settings: Settings, *read: Tensor) -> Plan:
        return _backward_scan(cls, settings, *kernel_dtypes(*read)).plan(*read)

    @classmethod
    def backward_in_torch(cls, settings: Settings, *read: Tensor) -> list[Tensor]:
        return [cls.gradient(settings, *read)]

    @classmethod
    def empty_results(cls, settings: Settings, x: Tensor, *resets: Tensor) -> list[Tensor]:
        return [x.new_empty(x.shape, dtype=dtype) for dtype in cls.dtypes(settings)]

    @classmethod
    def empty_gradients(cls, settings: Settings, grad: Tensor, *saved: Tensor) -> list[Tensor]:
        return [grad.new_empty(grad.shape, dtype=settings.given)]

    @classmethod
    def run(cls, spec: Specialization, x: Tensor, resets: Tensor | None) -> Tensor:
        if x.dtype != spec.settings.given:
            x = x.to(spec.settings.given)
        operands = (x,) if resets is None else (x, resets.expand(x.shape))
        return (cls.apply_node(*operands, spec) if spec.differentiable else spec.forward(*operands))[0]

    @staticmethod
    def forward(ctx: Any, *operands_and_spec: Any) -> Sequence[Tensor]:
        *operands, spec = operands_and_spec
        results = spec.forward(*operands)
        spec.save(ctx, *spec.function.kept(results, *operands))
        return results[:1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None, None]:
        # A plain cumsum saves nothing. Not asking lets its backward run again without retain_graph, as torch's does.
        spec = ctx.spec
        saved = ctx.saved_tensors if spec.saved else ()
        if grad is None:
            return None, None, None
        if results := spec.backward(grad, *saved, reads=spec.function.backward_reads):
            return results[0], None, None
        return spec.function.in_graph(spec, grad, *saved).to(spec.settings.given), None, None

    @classmethod
    def in_graph(cls, spec: Specialization, grad: Tensor, *saved: Tensor) -> Tensor:
        """The gradient, where backward builds a graph or a kernel cannot read `grad`."""
        return cls.gradient(spec.settings, grad, *saved)


@functools.lru_cache(PLANS)
def _forward_scan(function: type[Cumulative], settings: Cumulative.Settings, *dtypes: torch.dtype) -> "Scan":
    from tritongrad._ops.scans.plan.planner import Scan

    outputs = function.dtypes(settings)
    operator = function.operators()[0](widest((*dtypes, *outputs)), settings.exclusive)
    operator = operator.with_resets(len(dtypes) - 1, False) if settings.packed else operator
    return Scan(operator, settings.dim, settings.reverse, dtypes, outputs)


@functools.lru_cache(PLANS)
def _backward_scan(function: type[Cumulative], settings: Cumulative.Settings, *dtypes: torch.dtype) -> "Scan":
    from tritongrad._ops.scans.plan.planner import Scan

    operator = function.operators()[1](widest((*dtypes, settings.given)), settings.exclusive)
    operator = operator.with_resets(len(dtypes) - 1, True) if settings.packed else operator
    return Scan(operator, settings.dim, not settings.reverse, dtypes, [settings.given])


def _as_inclusive(settings: Cumulative.Settings, axis: Axis, grad: Tensor, *read: Tensor) -> list[Tensor]:
    """What gives an exclusive scan's gradient by the inclusive one's formula. The last elements are in no result."""
    if not settings.exclusive:
        return [grad, *read]
    back = axis.backwards()
    last = back.earlier(torch.zeros_like(read[0], dtype=torch.bool), True) if read else grad
    return [back.earlier(grad, 0), *[x.masked_fill(last, 0) for x in read]]


@kept_in_graphs
class CumSum(Cumulative):
    """The running sum along a dim, in the order of a serial sum. It is its own gradient, and saves only any resets."""

    op_name, torch_op, identity = "cumsum", torch.cumsum, 0

    @staticmethod
    def apply(
        input: Tensor,
        dim: int,
        dtype: torch.dtype | None = None,
        reverse: bool = False,
        exclusive: bool = False,
        resets: Tensor | None = None,
        keep_shards: bool = False,
    ) -> Tensor:
        return route(CumSum, (input, resets, dim, dtype, bool(reverse), bool(exclusive), bool(keep_shards)), True)

    @staticmethod
    def by_tree(x: Tensor, axis: Axis) -> Tensor:
        return axis.scan(trees.SUM, trees.widened(x))[0]

    @staticmethod
    def operators() -> tuple[Any, Any]:
        from tritongrad._ops.scans.kernels.operators import running_sum

        return running_sum, running_sum

    @classmethod
    def forward_in_torch(
        cls, settings: Cumulative.Settings, x: Tensor, resets: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        options = settings.dim, None, settings.reverse, settings.exclusive, False
        return (cls.reference(x.to(precise(settings.dtype)), resets, *options).to(settings.dtype),)

    @staticmethod
    def gradient(settings: Cumulative.Settings, grad: Tensor, *resets: Tensor) -> Tensor:
        axis = settings.axis(*resets)
        return formulas.sum_gradient(_as_inclusive(settings, axis, grad)[0], axis)

    @classmethod
    def in_graph(cls, spec: Specialization, grad: Tensor, *resets: Tensor) -> Tensor:
        if not (spec.kernels and checks.readable(grad)):
            return cls.gradient(spec.settings, grad, *resets)
        back = spec.settings.axis(*resets).backwards()
        return cls.apply(grad, back.dim, None, back.reverse, spec.settings.exclusive, back.resets)


@kept_in_graphs
class CumProd(Cumulative):
    """The running product along a dim. It saves the input and the unrounded result, and never divides by either."""

    op_name, torch_op, identity = "cumprod", torch.cumprod, 1
    by_tree, reads_values = staticmethod(formulas.differentiable_products), True

    @staticmethod
    def apply(
        input: Tensor,
        dim: int,
        dtype: torch.dtype | None = None,
        reverse: bool = False,
        exclusive: bool = False,
        resets: Tensor | None = None,
        keep_shards: bool = False,
    ) -> Tensor:
        return route(CumProd, (input, resets, dim, dtype, bool(reverse), bool(exclusive), bool(keep_shards)), True)

    @staticmethod
    def mistrusts_torch(x: Tensor) -> bool:
        if is_transformed(x):
            return x.is_floating_point() or x.is_complex()
        # A checkpoint must save the same tensors in both passes, under whichever routing they run.
        eager = x.is_floating_point() and checks.needs_grad(x) and is_eager(x)
        return eager and (modes.current.mode != "never" or bool(context.saved_tensor_hooks()))

    @staticmethod
    def operators() -> tuple[Any, Any]:
        from tritongrad._ops.scans.kernels.operators import product, product_gradient

        return product, product_gradient

    @staticmethod
    def second_result(dtype: torch.dtype) -> list[torch.dtype]:
        return [] if precise(dtype) == dtype else [precise(dtype)]

    @staticmethod
    def kept(results: Sequence[Tensor], x: Tensor, *resets: Tensor) -> tuple[Tensor, ...]:
        return x, results[-1], *resets

    @classmethod
    def forward_in_torch(cls, settings: Cumulative.Settings, x: Tensor, *resets: Tensor) -> tuple[Tensor, ...]:
        axis = settings.axis(*resets)
        x = x.to(precise(settings.dtype))
        result = cls.by_tree(axis.earlier(x, 1) if settings.exclusive else x, axis)
        result = result_of(result, precise(settings.dtype))
        return result.to(settings.dtype), result

    @staticmethod
    def gradient(settings: Cumulative.Settings, grad: Tensor, x: Tensor, result: Tensor, *resets: Tensor) -> Tensor:
        axis = settings.axis(*resets)
        grad, x = _as_inclusive(settings, axis, grad, x)
        return formulas.product_gradient(grad, x, axis)

    @classmethod
    def backward_in_torch(cls, settings: Cumulative.Settings, *read: Tensor) -> list[Tensor]:
        axis = settings.axis(*read[3:])
        grad, x = _as_inclusive(settings, axis, read[0], read[1].to(precise(settings.dtype)))
        quick = formulas.quick_product_gradient(grad, x, axis)
        return [formulas.product_gradient(grad, x, axis) if quick is None else quick]


@kept_in_graphs
class LogCumSumExp(Cumulative):
    """The log of the running sum of exponentials along a dim.

    It saves each element's log-odds against those before it, and the input, which only a second derivative needs.
    """

    op_name, torch_op, autocasts, backward_reads = "logcumsumexp", torch.logcumsumexp, False, -1
    identity, by_tree, mistrusts_torch = -math.inf, staticmethod(formulas.log_sums), staticmethod(is_transformed)

    @staticmethod
    def apply(
        input: Tensor,
        dim: int,
        reverse: bool = False,
        exclusive: bool = False,
        resets: Tensor | None = None,
        keep_shards: bool = False,
    ) -> Tensor:
        return route(LogCumSumExp, (input, resets, dim, None, bool(reverse), bool(exclusive), bool(keep_shards)), True)

    @staticmethod
    def operators() -> tuple[Any, Any]:
        from tritongrad._ops.scans.kernels.operators import log_sum, log_sum_gradient

        return log_sum, log_sum_gradient

    @staticmethod
    def second_result(dtype: torch.dtype) -> list[torch.dtype]:
        return [precise(dtype)]

    @staticmethod
    def kept(results: Sequence[Tensor], x: Tensor, *resets: Tensor) -> tuple[Tensor, ...]:
        return results[-1], *resets, x

    @classmethod
    def forward_in_torch(
        cls, settings: Cumulative.Settings, x: Tensor, resets: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        x, axis = x.to(precise(settings.dtype)), Axis(settings.dim, settings.reverse, resets)
        result = cls.reference(x, resets, settings.dim, None, settings.reverse, settings.exclusive, False)
        return result.to(settings.dtype), formulas.log_odds(x, axis).to(x.dtype)

    @staticmethod
    def gradient(settings: Cumulative.Settings, grad: Tensor, log_odds: Tensor, *others: Tensor) -> Tensor:
        axis, inputs = settings.axis(*others[: settings.packed]), others[settings.packed :]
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
    """`torch.cumsum`: the running sum along `dim`, from the end if `reverse`.

    `exclusive` leaves each position's own element out, and the sum starts afresh where the bool mask `resets` is set.
    With `keep_shards`, a DTensor stays sharded along `dim`.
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
    """`torch.cumprod`: the running product along `dim`. The other keywords are those of `cumsum`."""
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
    """`torch.logcumsumexp`: the log of the running sum of exponentials. The other keywords are those of `cumsum`."""
    if out is not None:
        return _into(out, LogCumSumExp, input, dim, None, reverse, exclusive, resets is not None, keep_shards)
    return route(LogCumSumExp, (input, resets, dim, None, bool(reverse), bool(exclusive), bool(keep_shards)))
