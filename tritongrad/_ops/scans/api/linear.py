"""linear_scan. Its plans import the kernels, and so Triton, on first use."""

import contextlib
import functools
from collections.abc import Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal, TypedDict, overload

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tritongrad._core import calls, checks, modes
from tritongrad._core.checks import FLOATS
from tritongrad._core.compiled import kept_in_graphs
from tritongrad._core.compiler import KernelFailure, kernel_obstacle
from tritongrad._core.function import Function
from tritongrad._core.plan import Runnable
from tritongrad._core.router import route
from tritongrad._core.specialization import Specialization, run_planned
from tritongrad._ops.scans.arguments import is_compiled_for_cpu, is_eager, require_kernels
from tritongrad._ops.scans.batching import RECURRENCE
from tritongrad._ops.scans.reference import recurrence
from tritongrad._ops.scans.reference.recurrence import Recurrence, fault_in, result_dtype, state_dtype, with_dim
from tritongrad._torch import context

if TYPE_CHECKING:
    from typing_extensions import Unpack

_DTYPES = *FLOATS, torch.complex64, torch.complex128


@kept_in_graphs
class LinearScan(Function):
    """h[t] = a[t] * h[t - 1] + b[t] along a dim.

    The gradient of `b` is the same scan the other way, with each gate one step later. That of `a` is that times the
    result of the step before. So forward saves the gates and, only if they need a gradient, the result.
    """

    op_name, operands, optional, Settings = "linear_scan", 4, 2, Recurrence
    batching = RECURRENCE

    @staticmethod
    def apply(
        a: Tensor | complex,
        b: Tensor,
        dim: int,
        initial: Tensor | complex | None = None,
        reverse: bool = False,
        resets: Tensor | None = None,
        return_last_state: bool = False,
    ) -> Any:
        return route(LinearScan, _arguments(a, b, dim, initial, reverse, resets, return_last_state), True)

    @classmethod
    def reference(
        cls, a: Tensor, b: Tensor, initial: Tensor | None, resets: Tensor | None, dim: int, reverse: bool, last: bool
    ) -> Any:
        if error := fault_in(a, b, initial, resets, dim):
            raise error
        settings = cls.settings_for(a, b, initial, resets, dim, reverse, last)
        transformed = is_eager(b) and context.transform() and modes.current.mode != "never"
        entry = calls.listening.latest if transformed and calls.listening.logs else None
        scan = functools.partial(_states_by_kernel, entry) if transformed else recurrence.states
        operands = _in_order(settings, a, b, initial, resets)
        results = recurrence.results(functools.partial(recurrence.differentiable_states, scan), settings, *operands)
        return results if last else results[0]

    @classmethod
    def choose(
        cls, sized: bool, a: Tensor, b: Tensor, initial: Any, resets: Any, dim: Any, *_: bool
    ) -> checks.Decision:
        numbers = [x for x in (a, b, initial) if x is not None]
        for x in b, a:
            if not is_compiled_for_cpu(x) and (obstacle := kernel_obstacle(x)):
                return "torch", obstacle
        for x in numbers:
            if x.dtype not in _DTYPES:
                return "torch", f"no kernel for {x.dtype}"
        if fault_in(a, b, initial, resets, dim):
            return "torch", "the arguments are not valid"
        return checks.at_any_size(*numbers)

    @classmethod
    def settings_for(
        cls, a: Tensor, b: Tensor, initial: Any, resets: Any, dim: int, reverse: bool, last: bool
    ) -> Recurrence:
        given = [x for x in (b, a, initial, resets) if x is not None]
        optional = initial is not None, resets is not None
        dim, dtype = int(dim) % max(a.ndim, b.ndim), result_dtype(a, b, initial, last)
        return Recurrence(dim, reverse, dtype, b.dtype, *optional, last, checks.wanted(*given))

    @classmethod
    def forward_in_torch(cls, settings: Recurrence, *operands: Tensor) -> tuple[Tensor, ...]:
        return recurrence.results(recurrence.states, settings, *operands)

    @classmethod
    def plan_forward(cls, settings: Recurrence, *operands: Tensor) -> Runnable:
        require_kernels(*operands)
        from tritongrad._ops.scans.plan.linear import plan_forward

        return plan_forward(settings, *operands)

    @classmethod
    def plan_backward(cls, settings: Recurrence, *tensors: Tensor) -> Runnable:
        require_kernels(*tensors)
        from tritongrad._ops.scans.plan.linear import plan_backward

        return plan_backward(settings, *tensors)

    @classmethod
    def backward_in_torch(cls, settings: Recurrence, *read: Tensor) -> list[Tensor]:
        scan = _states_by_router if torch.is_grad_enabled() else recurrence.states
        return _real_parts(settings, read[1], recurrence.gradients(scan, settings, *read))

    @classmethod
    def empty_results(cls, settings: Recurrence, b: Tensor, a: Tensor, *others: Tensor) -> list[Tensor]:
        shape, dim = torch.broadcast_shapes(a.shape, b.shape), settings.dim
        last = [b.new_empty(shape[:dim] + shape[dim + 1 :], dtype=state_dtype(settings.dtype))]
        return [b.new_empty(shape, dtype=settings.dtype), *last * settings.last_state]

    @classmethod
    def empty_gradients(cls, settings: Recurrence, grad: Tensor, a: Tensor, *saved: Tensor) -> list[Tensor]:
        terms = grad.new_empty(grad.shape, dtype=settings.gradient_dtypes(grad, a)[0])
        initial = [recurrence.initial_gradient(settings, terms, a, *saved)] if settings.wants_initial else []
        return [terms, *[a.new_empty(a.shape)] * settings.wanted[1], *initial]

    @classmethod
    def run(cls, spec: Specialization, *operands: Any) -> Any:
        operands = _in_order(spec.settings, *operands)
        results = cls.apply_node(*operands, spec) if spec.differentiable else spec.forward(*operands)
        return tuple(results) if spec.settings.last_state else results[0]

    @staticmethod
    def forward(ctx: Any, *operands_and_spec: Any) -> Sequence[Tensor]:
        b, a, *others, spec = operands_and_spec
        settings, results = spec.settings, spec.forward(b, a, *others)
        spec.save(ctx, a, *((results[0], *others) if settings.wanted[1] else others[settings.has_initial :]))
        if settings.last_state:
            ctx.shape = results[0].shape
        return results

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, last: Tensor | None = None) -> tuple[Tensor | None, ...]:
        spec, settings, saved = ctx.spec, ctx.spec.settings, ctx.saved_tensors
        if last is not None:
            grad = recurrence.with_last_gradient(settings, ctx.shape, grad, last)
        if grad is None:
            return (None,) * (len(settings.wanted) + 1)
        if is_complex := settings.dtype.is_complex:
            grad = _resolved(grad)
        found = spec.backward(grad, *saved) or recurrence.gradients(_states_by_router, settings, grad, *saved)
        # Autograd sums the gradient of a broadcast `b` or initial state.
        terms, *others = _real_parts(settings, saved[0], found) if is_complex else found
        rest = iter(others)
        return terms if settings.wanted[0] else None, *[next(rest) if x else None for x in settings.wanted[1:]], None


def _real_parts(settings: Recurrence, a: Tensor, gradients: Sequence[Tensor]) -> list[Tensor]:
    """A real `b` or `a` beside complex operands takes the real part of its gradient. `initial` is never real there."""
    is_complex = settings.terms_dtype.is_complex, *[a.is_complex()] * settings.wanted[1], True
    return [x if keep or not x.is_complex() else x.real for x, keep in zip(gradients, is_complex, strict=False)]


def _resolved(x: Tensor) -> Tensor:
    """A kernel sees only memory, so a conjugate or negated view is copied. A compiled graph does that by itself."""
    return x.resolve_conj().resolve_neg() if not is_dynamo_compiling() and (x.is_conj() or x.is_neg()) else x


def _as_tensor(x: Any, b: Tensor, other: Any) -> Any:
    """A number, or a 0-dim tensor on the CPU, as a tensor beside `b`."""
    if isinstance(x, Tensor):
        return _resolved(x.to(b.device, non_blocking=True) if x.ndim == 0 and x.is_cpu else x)
    if not isinstance(x, (Real, complex)):
        return x
    double = any(isinstance(each, Tensor) and each.dtype in (torch.float64, torch.complex128) for each in (b, other))
    if isinstance(x, complex):  # a DTensor's `new_full` takes no complex number
        return b.new_zeros((), dtype=torch.complex128 if double else torch.complex64).fill_(x)
    return b.new_full((), float(x), dtype=torch.float64 if double else torch.float32)


def _arguments(a: Any, b: Any, dim: Any, initial: Any, reverse: Any, resets: Any, last: Any) -> tuple[Any, ...]:
    if isinstance(b, Tensor):
        a, b = _as_tensor(a, b, initial), _resolved(b)
        initial = initial if initial is None else _as_tensor(initial, b, a)
    return a, b, initial, resets, dim, bool(reverse), bool(last)


def _in_order(settings: Recurrence, a: Tensor, b: Tensor, initial: Any, resets: Any) -> tuple[Tensor, ...]:
    if initial is None:
        return (b, a) if resets is None else (b, a, resets)
    initial = with_dim(initial, settings.dim, max(a.ndim, b.ndim))
    if settings.dtype.is_complex and not initial.is_complex():
        initial = initial.to(settings.dtype)
    return (b, a, initial) if resets is None else (b, a, initial, resets)


def _states_by_router(settings: Recurrence, b: Tensor, a: Tensor, resets: Tensor | None = None) -> Tensor:
    return route(LinearScan, (a, _resolved(b), None, resets, settings.dim, settings.reverse, False), True)


def _host_should_check(x: Tensor) -> bool:
    """On a GPU the kernel checks the values, so that the host need not wait."""
    return x.is_cpu


def _states_by_kernel(entry: calls.Entry | None, settings: Recurrence, *operands: Tensor) -> Tensor:
    """For forward mode, in which every derivative is a scan too. `record()` has any `entry` down as torch's so far."""
    if not (_host_should_check(operands[0]) or context.in_dispatch_mode()) and all(map(checks.is_plain, operands)):
        with contextlib.suppress(KernelFailure):
            states = run_planned(LinearScan.plan_forward, settings, *operands)[0]
            if entry:
                entry.correct("triton", entry.call.reason)
            return states
    return recurrence.states(settings, *operands)


class _Options(TypedDict, total=False):
    """The keywords that do not change the type of the result."""

    initial: Tensor | complex | None
    reverse: bool
    resets: Tensor | None


@overload
def linear_scan(
    a: Tensor | complex, b: Tensor, dim: int, *, return_last_state: Literal[False] = ..., **options: "Unpack[_Options]"
) -> Tensor: ...
@overload
def linear_scan(
    a: Tensor | complex, b: Tensor, dim: int, *, return_last_state: Literal[True], **options: "Unpack[_Options]"
) -> tuple[Tensor, Tensor]: ...
@overload
def linear_scan(
    a: Tensor | complex, b: Tensor, dim: int, *, return_last_state: bool, **options: "Unpack[_Options]"
) -> Tensor | tuple[Tensor, Tensor]: ...
def linear_scan(
    a: Tensor | complex,
    b: Tensor,
    dim: int,
    *,
    initial: Tensor | complex | None = None,
    reverse: bool = False,
    resets: Tensor | None = None,
    return_last_state: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Compute every state of the recurrence `h[t] = a[t] * h[t - 1] + b[t]` along a dim.

    The result is finite wherever the plain loop's is. `a`, `b` and `initial` get gradients of any order, and their
    dtypes promote as they would in the loop. Any of them may be complex.

    Args:
        a: The gates: a number, or a tensor that broadcasts against `b`. They may have any sign or phase, or be zero.
        b: The terms, a floating-point or complex tensor with any strides.
        dim: The dim of the result along which `t` runs.
        initial: The state before the first step: a number, or a tensor that broadcasts to one step of the result,
            with or without `dim`. Default: zero.
        reverse: Whether to run from the end, so that `h[t] = a[t] * h[t + 1] + b[t]`.
        resets: A bool tensor that broadcasts to the result. Where it is set, `h[t] = b[t]`, and nothing earlier
            counts, not even a NaN. So it marks each sequence's first step, or with `reverse` its last.
        return_last_state: Whether to return the last state too, for the next call's `initial`. In such a call,
            `initial` does not widen the result.

    Returns:
        `h`, a new row-major tensor with the broadcast shape of `a` and `b`. With `return_last_state`, a tuple of `h`
        and its last step without `dim`. That is not rounded, so it is fp32 if `h` has a half type.

    Raises:
        TypeError: If `b` or `resets` is not a tensor, `a` or `initial` is neither a tensor nor a number, or `dim` is
            not an int.
        IndexError: If `dim` is out of range.
        RuntimeError: If the shapes do not broadcast, the devices differ, an operand holds integers, or `resets` is
            not bool.

    Example:
        >>> rewards = torch.tensor([1.0, 0.0, 2.0, 4.0])
        >>> tritongrad.linear_scan(0.5, rewards, 0, reverse=True)  # discounted returns
        tensor([2., 2., 4., 4.])
        >>> h, state = tritongrad.linear_scan(1j, rewards, 0, return_last_state=True)  # a quarter turn at each step
        >>> state
        tensor(4.+1.j)
        >>> starts = torch.tensor([[False, False, True, False]])  # batch x time, so it needs a dim for the channels
        >>> tritongrad.linear_scan(1.0, torch.ones(1, 4, 2), 1, resets=starts[..., None])[..., 0]
        tensor([[1., 2., 1., 2.]])
    """
    return route(LinearScan, _arguments(a, b, dim, initial, reverse, resets, return_last_state))
