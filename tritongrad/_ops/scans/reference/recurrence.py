"""What a call of linear_scan means: its settings, its errors, and its result and gradients in torch ops."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritongrad._core import checks
from tritongrad._core.arguments import is_dim, is_int
from tritongrad._core.layout import broadcast, broadcasts
from tritongrad._ops.scans.arguments import allows_function, anywhere, can_read, fault_in_resets, positions, result_of
from tritongrad._ops.scans.reference import exponents, formulas, in_place, trees
from tritongrad._ops.scans.reference.trees import Axis


class Recurrence(NamedTuple):
    """The settings of a call."""

    dim: int
    reverse: bool
    dtype: torch.dtype
    """The result's."""
    terms_dtype: torch.dtype
    """That of `b`."""
    has_initial: bool
    has_resets: bool
    last_state: bool
    """Whether the last state is a second result."""
    wanted: tuple[bool, ...]
    """For `b`, `a`, and any initial state and resets. The kernels and the node take them in that order."""

    def axis(self, shape: Sequence[int], tensors: Sequence[Tensor]) -> Axis:
        """Any resets are the last of `tensors`."""
        return Axis(self.dim, self.reverse, tensors[-1].expand(shape) if self.has_resets else None)

    @property
    def unrounded(self) -> "Recurrence":
        """For every state in its own dtype, as `states` gives them."""
        return self._replace(dtype=state_dtype(self.dtype), last_state=False)

    @property
    def wants_initial(self) -> bool:
        return self.has_initial and self.wanted[2]

    @property
    def unrounded_terms(self) -> torch.dtype:
        """The dtype of the terms' gradient where others come from it. That of a state handed on must not be rounded."""
        return state_dtype(self.dtype) if self.last_state and self.wants_initial else self.dtype

    def sums_gates(self, grad: Tensor, a: Tensor) -> bool:
        """Whether the gates are broadcast, and want a gradient."""
        return self.wanted[1] and a.shape != grad.shape

    def gradient_dtypes(self, grad: Tensor, a: Tensor) -> tuple[torch.dtype, ...]:
        """What backward's scan writes. The terms' gradient is not rounded to their dtype if others come from it."""
        summed = self.sums_gates(grad, a)
        terms = self.unrounded_terms if summed or self.wants_initial else self.terms_dtype
        return (terms, a.dtype) if self.wanted[1] and not summed else (terms,)


def at_least(x: Tensor, dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(x.dtype, dtype)


def result_dtype(a: Tensor, b: Tensor, initial: Tensor | None, last_state: bool) -> torch.dtype:
    """As in the loop, where a 0-dim operand can only make the result complex. So can a state that is handed on."""
    given = [x for x in (a, b, initial) if x is not None]
    dtype = functools.reduce(torch.promote_types, [x.dtype for x in given[: 3 - last_state] if x.ndim])
    return torch.promote_types(dtype, torch.complex64) if any(x.is_complex() for x in given) else dtype


def state_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def fault_in(a: Any, b: Any, initial: Any, resets: Any, dim: Any) -> Exception | None:
    """The error that these arguments deserve."""
    for name, x in [("b", b), ("a", a), ("initial", b if initial is None else initial)]:
        if not isinstance(x, Tensor):
            expected = "a tensor" if name == "b" else "a tensor or a number"
            return TypeError(f"linear_scan(): {name} must be {expected}, not {type(x).__name__}")
        if not (x.is_floating_point() or x.is_complex()):
            return RuntimeError(f"linear_scan(): {name} must be floating point or complex, but is {x.dtype}")
        if x.device != b.device:
            return RuntimeError(f"linear_scan(): {name} is on {x.device} and b on {b.device}, not on the same device")
    if not is_int(dim):
        return TypeError(f"linear_scan(): dim must be an int, not {type(dim).__name__}")
    if (shape := broadcast(a.shape, b.shape)) is None:
        return RuntimeError(f"linear_scan(): a of shape {list(a.shape)} and b of {list(b.shape)} do not broadcast")
    if not (shape and is_dim(dim, len(shape))):
        return IndexError(f"linear_scan(): dim {dim} is out of range for a result of shape {list(shape)}")
    if initial is not None:
        step = list(shape)
        step[dim % len(shape) : dim % len(shape) + 1] = [1] * (initial.ndim == len(shape))
        if not broadcasts(initial.shape, step):
            return RuntimeError(
                f"linear_scan(): initial of shape {list(initial.shape)} does not broadcast to one step, {step}"
            )
    return fault_in_resets("linear_scan", resets, shape, b.device)


def with_dim(initial: Tensor, dim: int, ndim: int) -> Tensor:
    """The initial state in a shape that broadcasts to the result."""
    return initial.unsqueeze(dim - ndim) if ndim - dim <= initial.ndim < ndim else initial


def along(x: Tensor, shape: Sequence[int], dim: int) -> Tensor:
    """With as many dims as `shape`, and its length along `dim`."""
    return x[(None,) * (len(shape) - x.ndim)].expand([size if at == dim else -1 for at, size in enumerate(shape)])


def _by_loop(axis: Axis, a: Tensor, b: Tensor, initial: Tensor) -> Tensor:
    resets = [None] * b.shape[axis.dim] if axis.resets is None else axis.resets.split(1, axis.dim)
    steps = list(zip(a.split(1, axis.dim), b.split(1, axis.dim), resets, strict=True))
    h, results = initial, []
    for gate, term, reset in steps[:: -1 if axis.reverse else 1]:
        h = gate * (h if reset is None else torch.where(reset, 0, h)) + term
        results.append(h)
    return torch.cat(results[:: -1 if axis.reverse else 1], axis.dim)


def _by_tree(axis: Axis, a: Tensor, b: Tensor, initial: Tensor) -> Tensor:
    later = positions(b, axis.dim) != (b.shape[axis.dim] - 1 if axis.reverse else 0)
    before, gains = axis.earlier(torch.zeros_like(b), 0, initial), exponents.split(a, axis.dim)
    return axis.scan(trees.AFFINE, *[x.expand(b.shape) for x in gains], b + a.masked_fill(later, 0) * before)[-1]


def _can_write(*tensors: Tensor) -> bool:
    """Whether ops with `out=` can take these, and the host can check what they wrote."""
    return not checks.needs_grad(*tensors) and checks.readable(*tensors) and can_read(tensors[0])


def _gates(settings: Recurrence, shape: Sequence[int], a: Tensor, others: Sequence[Tensor]) -> Tensor:
    """A gate of zero stands for a reset, for as long as the states are finite."""
    a = along(a, shape, settings.dim)
    return torch.where(others[-1], 0, a) if settings.has_resets else a


def states(settings: Recurrence, b: Tensor, a: Tensor, *others: Tensor) -> Tensor:
    """The state after each step, for a `b` of the result's shape and a dtype that is no half type."""
    axis, initial = settings.axis(b.shape, others), others[0] if settings.has_initial else b.new_zeros(())
    a = _gates(settings, b.shape, a, others)
    if _can_write(b, a, *others):
        result = b.new_empty(b.shape, dtype=settings.dtype)
        gates, terms, first, out = (x.movedim(axis.dim, 0) for x in (a, b, initial.expand(b.shape), result))
        resets = None if axis.resets is None else axis.resets.movedim(axis.dim, 0)
        finite = in_place.scan(gates, terms, first[0].to(settings.dtype), out, axis.reverse, resets)
        # Its steps may round once, where the plain loop's round twice. Only gates that grow can magnify that.
        if finite or not exponents.may_grow(a, axis.dim, axis.reverse):
            return result
    # Gates that grow, or an inf that meets other signs, make a tree differ from the loop.
    elif not (checked := can_read(a, b, initial)) or not exponents.may_grow(a, axis.dim, axis.reverse):
        result = _by_tree(axis, *map(trees.widened, (a, b, initial))).to(settings.dtype)
        if not (checked and anywhere(~result.isfinite())):
            return result
    return _by_loop(axis, *[x.to(settings.dtype) for x in (a, b, initial)])


def differentiable_states(scan: Callable[..., Tensor], settings: Recurrence, *operands: Tensor) -> Tensor:
    """`states`, whose values and derivatives all come from `scan`, wherever a Function can see to that."""
    return _States.apply(scan, settings, *operands) if allows_function(*operands) else states(settings, *operands)


class _States(torch.autograd.Function):
    """A derivative is another recurrence, so it gets a check of its own. Autograd would send it through the tree."""

    @staticmethod
    def forward(scan: Callable[..., Tensor], settings: Recurrence, *operands: Tensor) -> Tensor:
        return scan(settings, *operands)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        scan, ctx.settings, _, a, *others = inputs
        ctx.scan = functools.partial(differentiable_states, scan)
        ctx.save_for_backward(a, output, *others)
        ctx.save_for_forward(a, output, *others)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        settings = ctx.settings._replace(wanted=ctx.needs_input_grad[2:])
        saved = ctx.saved_tensors
        found = iter(_gradients_in_place(settings, grad, *saved) or gradients(ctx.scan, settings, grad, *saved))
        return None, None, next(found), *[next(found) if each else None for each in settings.wanted[1:]]

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        settings, (a, result, *others), (terms, gates, *initial) = ctx.settings, ctx.saved_tensors, tangents[2:]
        terms = terms + formulas.times(gates, _states_before(settings, result, *others))
        return ctx.scan(settings, terms, a, *initial[: settings.has_initial], *others[settings.has_initial :])

    @staticmethod
    def vmap(info: Any, dims: Any, scan: Any, settings: Recurrence, *operands: Tensor) -> tuple[Tensor, int]:
        # With the samples last, the operands still broadcast and `dim` stays where it is.
        b, *others = [
            x[..., None] if at is None else x.movedim(at, -1) for x, at in zip(operands, dims[2:], strict=True)
        ]
        return differentiable_states(scan, settings, b.expand(*b.shape[:-1], info.batch_size), *others), b.ndim - 1


def results(scan: Callable[..., Tensor], settings: Recurrence, *operands: Tensor) -> tuple[Tensor, ...]:
    """The result, and the last state if it is asked for. `scan` stands for `states`."""
    unrounded, dim = settings.unrounded, settings.dim
    b, a, *others = [x if x.dtype == torch.bool else x.to(at_least(x, unrounded.dtype)) for x in operands]
    if settings.has_initial:  # the caller may overwrite the state before backward
        others[0] = others[0].clone()
    b = b.expand(broadcast(a.shape, b.shape) or ())
    if b.is_cpu and _can_write(b, a, *others):  # nothing is saved, so the caller gets the states and no copy of them
        h = states(unrounded, b, a, *others)
        result = h.to(settings.dtype).contiguous()
    else:
        h = scan(unrounded, b, a, *others)
        result = result_of(h, settings.dtype)
    if not settings.last_state:
        return (result,)
    if h.shape[dim] == 0:
        last = h.sum(dim, keepdim=True) + (others[0] if settings.has_initial else 0)
    else:
        last = h.narrow(dim, 0 if settings.reverse else -1, 1)
    return result, result_of(last.squeeze(dim), unrounded.dtype)


def with_last_gradient(settings: Recurrence, shape: Sequence[int], grad: Tensor | None, last: Tensor) -> Tensor:
    """The result's gradient, with that of the last state added to its last step, unrounded."""
    dim, grad = settings.dim, last.new_zeros(shape) if grad is None else grad.to(last.dtype)
    # In torch, `slice_scatter` has no complex derivative, and that of `select_scatter` is wrong under vmap.
    parts = list(grad.tensor_split([1 if settings.reverse else shape[dim] - 1], dim))
    parts[not settings.reverse] = parts[not settings.reverse] + last.unsqueeze(dim)
    return torch.cat(parts, dim)


def gradients(
    scan: Callable[..., Tensor], settings: Recurrence, grad: Tensor, a: Tensor, *saved: Tensor
) -> list[Tensor]:
    """The gradient of `b`, and each other that is wanted. `scan` stands for `states`."""
    back = settings.axis(grad.shape, saved).backwards()
    gates = Axis(back.dim, back.reverse).earlier(a.conj().expand(grad.shape), 0)
    turned = settings.unrounded._replace(reverse=back.reverse, has_initial=False)
    terms = scan(turned, grad.to(at_least(grad, torch.float32)), gates, *[back.resets] * settings.has_resets)
    results = [terms]
    if settings.wanted[1]:
        before = _states_before(settings, *saved)
        results.append(trees.carried(terms.to(before.dtype), before.conj()).sum_to_size(a.shape))
    if settings.wants_initial:
        results.append(initial_gradient(settings, terms, a, *saved))
    return results


def _gradients_in_place(
    settings: Recurrence, grad: Tensor, a: Tensor, h: Tensor, *others: Tensor
) -> list[Tensor] | None:
    """`gradients` on the CPU, with no shifted copy of anything. None where they are in doubt."""
    if not (grad.is_cpu and _can_write(grad, a, h, *others)):
        return None
    terms, gates = torch.empty_like(h), _gates(settings, h.shape, a, others).conj()
    if not in_place.backward(settings.reverse, *[x.movedim(settings.dim, 0) for x in (gates, grad, terms)]):
        return None
    results = [terms]
    if settings.wanted[1]:
        products, initial = torch.empty_like(h), others[0] if settings.has_initial else h.new_zeros(())
        given = terms, h.conj(), initial.conj().expand(h.shape), products
        in_place.times_earlier(settings.reverse, *[x.movedim(settings.dim, 0) for x in given])
        results.append((products.masked_fill_(others[-1], 0) if settings.has_resets else products).sum_to_size(a.shape))
    return [*results, initial_gradient(settings, terms, a, h, *others)] if settings.wants_initial else results


def _states_before(settings: Recurrence, result: Tensor, *others: Tensor) -> Tensor:
    """What each gate multiplies."""
    result = result.to(at_least(result, torch.float32))
    initial = others[0].to(result) if settings.has_initial else None
    return settings.axis(result.shape, others).earlier(result, 0, initial)


def initial_gradient(settings: Recurrence, terms: Tensor, a: Tensor, *saved: Tensor) -> Tensor:
    def first(x: Tensor) -> Tensor:
        return x.expand(terms.shape).narrow(settings.dim, -settings.reverse, 1)

    gradient = first(terms).to(at_least(terms, torch.float32)) * first(a).conj()
    return (gradient.masked_fill(first(saved[-1]), 0) if settings.has_resets else gradient).contiguous()
