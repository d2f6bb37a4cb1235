"""cummax and cummin. Their plans import the kernels, and so Triton, on first use."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, TypedDict, overload

import torch
from torch import Tensor

from tritongrad._core import calls, checks
from tritongrad._core.arguments import numpy_keywords
from tritongrad._core.compiled import kept_in_graphs
from tritongrad._core.compiler import KernelFailure
from tritongrad._core.function import Function
from tritongrad._core.layout import PLANS
from tritongrad._core.plan import DTYPES, Plan
from tritongrad._core.router import route
from tritongrad._core.specialization import Specialization, run_planned
from tritongrad._ops.scans.arguments import checked_axis, choose_scan, positions, require_kernels, result_of, wrap_dim
from tritongrad._ops.scans.batching import SCAN
from tritongrad._ops.scans.reference import trees

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from tritongrad._ops.scans.plan.planner import Scan


class Extremum(Function):
    """The best value so far along a dim, and its position.

    Those positions never fall along the scan, so the gradient is a sum over each stretch between two records. Forward
    saves a flag for each record, not the input and the indices: 1 byte an element instead of 12. A reset is one more
    record, so backward needs no mask.

    Its arguments are the input, the resets, `dim`, `reverse`, `return_indices` and `keep_shards`.
    """

    operands, optional, batching = 2, 1, SCAN
    torch_op: ClassVar[Callable[..., Any]]
    result_type: ClassVar[Any]
    largest: ClassVar[bool]

    class Settings(NamedTuple):
        dim: int
        reverse: bool
        indices: bool
        wanted: tuple[bool, ...]

        def dtypes(self, dtype: torch.dtype) -> tuple[torch.dtype | None, ...]:
            return dtype, torch.int64 if self.indices else None, torch.bool if any(self.wanted) else None

    @classmethod
    def apply(
        cls,
        input: Tensor,
        dim: int,
        reverse: bool = False,
        return_indices: bool = True,
        resets: Tensor | None = None,
        keep_shards: bool = False,
    ) -> Any:
        return route(cls, (input, resets, dim, bool(reverse), bool(return_indices), bool(keep_shards)), True)

    @classmethod
    def reference(cls, x: Tensor, resets: Any, dim: int, reverse: bool, return_indices: bool, _: bool = False) -> Any:
        if resets is not None:
            axis, wide = checked_axis(cls.torch_op, x, resets, dim, reverse)[0], trees.widened(x.detach())
            at = positions(x, dim).expand(x.shape)
            indices = result_of(axis.scan(trees.extremum(wide.dtype, cls.largest), wide, at)[1], torch.int64)
            return cls.result_type((x.gather(dim, indices), indices)) if return_indices else x.gather(dim, indices)
        if not reverse:
            result = cls.torch_op(x, dim)
            return result if return_indices else result.values
        values, indices = cls.torch_op(x.flip(dim), dim)
        values = values.flip(dim).contiguous()
        if not return_indices:
            return values
        last = x.shape[dim] - 1 if x.ndim else 0
        return cls.result_type((values, (last - indices.flip(dim)).contiguous()))

    @classmethod
    def choose(cls, sized: bool, x: Tensor, resets: Any, dim: Any, reverse: bool, *unused: bool) -> checks.Decision:
        decision = choose_scan(x, resets, dim, x.dtype in DTYPES)
        if decision[0] == "torch" or checks.needs_grad(x):
            return decision
        sized = sized and not reverse and resets is None  # torch's results are the same bits, so speed decides
        if sized and x.numel() < 1 << 20 and (x.ndim == 0 or x.size(dim) < 1024):  # torch walks a long axis slowly
            return "torch", "no gradient, and too small to gain"
        return "triton", f"forward only, and {checks.TAKEN[sized]}"

    @classmethod
    def settings_for(cls, x: Tensor, resets: Any, dim: int, reverse: bool, return_indices: bool, _: bool) -> Settings:
        return cls.Settings(wrap_dim(dim, x), reverse, return_indices, checks.wanted(x))

    @classmethod
    def plan_forward(cls, settings: Settings, *operands: Tensor) -> Plan:
        return _forward_scan(cls, settings, *[x.dtype for x in operands]).plan(*operands)

    @classmethod
    def forward_in_torch(cls, settings: Settings, x: Tensor, resets: Tensor | None = None) -> tuple[Tensor, ...]:
        values, indices = cls.reference(x, resets, settings.dim, settings.reverse, True)
        records = [indices == positions(x, settings.dim)] if any(settings.wanted) else []
        return values, *[indices] * settings.indices, *records

    @classmethod
    def plan_backward(cls, settings: Settings, grad: Tensor, records: Tensor) -> Plan:
        require_kernels(grad, records)
        return _backward_scan(settings, grad.dtype, records.dtype).plan(grad, records)

    @classmethod
    def backward_in_torch(cls, settings: Settings, grad: Tensor, records: Tensor) -> list[Tensor]:
        wide, indices = grad.to(checks.precise(grad.dtype)), _indices_of(settings, records)
        return [wide.new_zeros(wide.shape).scatter_add(settings.dim, indices, wide).to(grad.dtype)]

    @classmethod
    def empty_results(cls, settings: Settings, x: Tensor, *resets: Tensor) -> list[Tensor]:
        return [x.new_empty(x.shape, dtype=dtype) for dtype in settings.dtypes(x.dtype) if dtype]

    @classmethod
    def empty_gradients(cls, settings: Settings, grad: Tensor, records: Tensor) -> list[Tensor]:
        return [grad.new_empty(grad.shape)]

    @classmethod
    def run(cls, spec: Specialization, x: Tensor, resets: Tensor | None) -> Any:
        operands = (x,) if resets is None else (x, resets.expand(x.shape))
        results = cls.apply_node(*operands, spec) if spec.differentiable else spec.forward(*operands)
        return cls.result_type(results[:2]) if spec.settings.indices else results[0]

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Sequence[Tensor]:
        spec: Specialization = args[-1]
        results = spec.forward(*args[:-1])
        spec.save(ctx, results[-1])
        return results[:-1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *unused: None) -> tuple[Tensor | None, None, None]:
        spec, (records,) = ctx.spec, ctx.saved_tensors
        if grad is None:
            return None, None, None
        if results := spec.backward(grad, records):
            return results[0], None, None
        if spec.kernels and checks.readable(grad):
            calls.note_formulas(False)
            return _SegmentSum.apply(spec.settings, grad, records.bool()), None, None
        return Extremum.backward_in_torch(spec.settings, grad, records)[0], None, None


@functools.lru_cache(PLANS)
def _forward_scan(function: type[Extremum], settings: Extremum.Settings, *dtypes: torch.dtype) -> "Scan":
    from tritongrad._ops.scans.kernels.operators import extremum
    from tritongrad._ops.scans.plan.planner import Scan

    operator, outputs = extremum(dtypes[0], function.largest), settings.dtypes(dtypes[0])
    return Scan(operator, settings.dim, settings.reverse, dtypes, outputs, resets=len(dtypes) == 2)


@functools.lru_cache(PLANS)
def _backward_scan(settings: Extremum.Settings, *dtypes: torch.dtype) -> "Scan":
    from tritongrad._ops.scans.kernels.operators import segment_sum
    from tritongrad._ops.scans.plan.planner import Scan

    return Scan(segment_sum(dtypes[0]), settings.dim, settings.reverse, dtypes, dtypes[:1], backward=True)


@kept_in_graphs  # Inductor's own gradient is a scatter with atomics, which in bf16 takes a hundred times as long
class CumMax(Extremum):
    """The running maximum along a dim, and its position. The last tie and the last NaN win."""

    op_name, torch_op, result_type, largest = "cummax", torch.cummax, torch.return_types.cummax, True


@kept_in_graphs
class CumMin(Extremum):
    """The running minimum along a dim, and its position. The last tie and the last NaN win."""

    op_name, torch_op, result_type, largest = "cummin", torch.cummin, torch.return_types.cummin, False


def _indices_of(settings: Extremum.Settings, records: Tensor) -> Tensor:
    at, records = positions(records, settings.dim), records.bool()
    if settings.reverse:
        return CumMin.reference(torch.where(records, at, records.numel()), None, settings.dim, True, False)
    return CumMax.reference(torch.where(records, at, 0), None, settings.dim, False, False)


class _SegmentSum(torch.autograd.Function):
    """Keeps backward's kernel, and so the accuracy and determinism, when backward builds a graph."""

    @staticmethod
    def forward(ctx: Any, settings: Extremum.Settings, grad: Tensor, records: Tensor) -> Tensor:
        ctx.save_for_backward(records)
        ctx.settings = settings
        try:
            return run_planned(Extremum.plan_backward, settings, grad, records)[0]
        except KernelFailure:
            return Extremum.backward_in_torch(settings, grad, records)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, None]:
        return None, grad.gather(ctx.settings.dim, _indices_of(ctx.settings, *ctx.saved_tensors)), None


def _into(out: Any, function: type[Extremum], x: Tensor, dim: int, *ours: Any) -> Any:
    if any(ours):
        keywords = "reverse, return_indices, resets or keep_shards"
        raise TypeError(f"{function.op_name}(): out= cannot be combined with {keywords}")
    calls.note_out(function.op_name, x)
    return function.torch_op(x, dim, out=out)


class _Options(TypedDict, total=False):
    """The keywords that do not change the type of the result."""

    out: Any
    reverse: bool
    resets: Tensor | None
    keep_shards: bool


@overload
def cummax(
    input: Tensor, dim: int, *, return_indices: Literal[True] = True, **options: "Unpack[_Options]"
) -> torch.return_types.cummax: ...
@overload
def cummax(input: Tensor, dim: int, *, return_indices: Literal[False], **options: "Unpack[_Options]") -> Tensor: ...
@overload
def cummax(
    input: Tensor, dim: int, *, return_indices: bool, **options: "Unpack[_Options]"
) -> torch.return_types.cummax | Tensor: ...
@numpy_keywords
def cummax(
    input: Tensor,
    dim: int,
    *,
    out: Any = None,
    reverse: bool = False,
    return_indices: bool = True,
    resets: Tensor | None = None,
    keep_shards: bool = False,
) -> Any:
    """`torch.cummax`: the running maximum along `dim` and its position. The last tie and the last NaN win.

    Args:
        input: A tensor of any shape and any real dtype.
        dim: The dim along which to scan.
        out: A pair of tensors to write the values and the indices into. torch's own op then runs.
        reverse: Whether to scan from the end. The indices still count from the start.
        return_indices: Whether to return the indices too. Leaving them out saves writing 8 bytes an element.
        resets: A bool mask that broadcasts to `input`. The scan starts afresh at each position where it is set.
        keep_shards: Whether a DTensor stays sharded along `dim`. It changes nothing for other tensors.

    Returns:
        The named tuple `(values, indices)`, each of the shape of `input`, or the values alone. The indices are int64.

    Raises:
        IndexError: `dim` is out of range.
        TypeError: An argument has the wrong type, or `out` is given with a keyword that torch's op lacks.
        RuntimeError: `resets` is not a bool mask on the device of `input`, or does not broadcast to it.

    Example:
        >>> x = torch.tensor([1.0, 3.0, 2.0, 0.0])
        >>> values, indices = tritongrad.cummax(x, 0)
        >>> values, indices
        (tensor([1., 3., 3., 3.]), tensor([0, 1, 1, 1]))
        >>> tritongrad.cummax(x, 0, reverse=True, return_indices=False)
        tensor([3., 3., 2., 0.])
    """
    if out is not None:
        return _into(out, CumMax, input, dim, reverse, not return_indices, resets is not None, keep_shards)
    return route(CumMax, (input, resets, dim, bool(reverse), bool(return_indices), bool(keep_shards)))


@overload
def cummin(
    input: Tensor, dim: int, *, return_indices: Literal[True] = True, **options: "Unpack[_Options]"
) -> torch.return_types.cummin: ...
@overload
def cummin(input: Tensor, dim: int, *, return_indices: Literal[False], **options: "Unpack[_Options]") -> Tensor: ...
@overload
def cummin(
    input: Tensor, dim: int, *, return_indices: bool, **options: "Unpack[_Options]"
) -> torch.return_types.cummin | Tensor: ...
@numpy_keywords
def cummin(
    input: Tensor,
    dim: int,
    *,
    out: Any = None,
    reverse: bool = False,
    return_indices: bool = True,
    resets: Tensor | None = None,
    keep_shards: bool = False,
) -> Any:
    """`torch.cummin`: the running minimum along `dim` and its position. The last tie and the last NaN win.

    Args:
        input: A tensor of any shape and any real dtype.
        dim: The dim along which to scan.
        out: A pair of tensors to write the values and the indices into. torch's own op then runs.
        reverse: Whether to scan from the end. The indices still count from the start.
        return_indices: Whether to return the indices too. Leaving them out saves writing 8 bytes an element.
        resets: A bool mask that broadcasts to `input`. The scan starts afresh at each position where it is set.
        keep_shards: Whether a DTensor stays sharded along `dim`. It changes nothing for other tensors.

    Returns:
        The named tuple `(values, indices)`, each of the shape of `input`, or the values alone. The indices are int64.

    Raises:
        IndexError: `dim` is out of range.
        TypeError: An argument has the wrong type, or `out` is given with a keyword that torch's op lacks.
        RuntimeError: `resets` is not a bool mask on the device of `input`, or does not broadcast to it.

    Example:
        >>> x = torch.tensor([2.0, 1.0, 3.0, 4.0])
        >>> values, indices = tritongrad.cummin(x, 0)
        >>> values, indices
        (tensor([2., 1., 1., 1.]), tensor([0, 1, 1, 1]))
        >>> tritongrad.cummin(x, 0, resets=torch.tensor([False, False, True, False])).values
        tensor([2., 1., 3., 3.])
    """
    if out is not None:
        return _into(out, CumMin, input, dim, reverse, not return_indices, resets is not None, keep_shards)
    return route(CumMin, (input, resets, dim, bool(reverse), bool(return_indices), bool(keep_shards)))
