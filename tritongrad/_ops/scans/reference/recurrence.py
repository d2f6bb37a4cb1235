"""What a call of linear_scan means: its settings, its errors, and its result and gradients in torch ops."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritongrad._core.arguments import is_dim, is_int
from tritongrad._core.layout import broadcast, broadcasts
from tritongrad._ops.scans.arguments import anywhere, fault_in_resets, is_eager, positions, result_of
from tritongrad._ops.scans.reference import exponents, trees
from tritongrad._ops.scans.reference.trees import Axis


class Recurrence(NamedTuple):
    dim: int
    reverse: bool
    dtype: torch.dtype
    """The result's."""
    terms: torch.dtype
    """That of `b`."""
    initial: bool
    packed: bool
    """Whether there is an initial state, and whether there are resets."""
    last_state: bool
    """Whether the last state is a second result."""
    wanted: tuple[bool, ...]
    """For `b`, `a` and then those two, if they are there. The kernels and the node take them in that order."""

    def optional(self, tensors: Sequence[Tensor], initial: bool = True) -> tuple[Tensor | None, Tensor | None]:
        """The initial state and the resets, with which `tensors` end."""
        return tensors[-1 - self.packed] if self.initial and initial else None, tensors[-1] if self.packed else None

    def axis(self, shape: Sequence[int], resets: Tensor | None) -> Axis:
        return Axis(self.dim, self.reverse, None if resets is None else resets.expand(shape))

    @property
    def wants_initial(self) -> bool:
        return self.initial and self.wanted[2]

    @property
    def unrounded_terms(self) -> torch.dtype:
        """The dtype of the terms' gradient where others come from it. That of a state handed on must not be rounded."""
        return state_dtype(self.dtype) if self.last_state and self.wants_initial else self.dtype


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
            kinds = "a tensor" if name == "b" else "a tensor or a number"
            return TypeError(f"linear_scan(): {name} must be {kinds}, not {type(x).__name__}")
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


def _by_loop(a: Tensor, b: Tensor, initial: Tensor | None, axis: Axis) -> Tensor:
    h = b.new_zeros(()) if initial is None else initial.to(b.dtype)
    resets = [None] * b.shape[axis.dim] if axis.resets is None else axis.resets.split(1, axis.dim)
    steps, results = list(zip(a.split(1, axis.dim), b.split(1, axis.dim), resets, strict=True)), []
    for gate, term, reset in steps[:: -1 if axis.reverse else 1]:
        h = gate * (h if reset is None else torch.where(reset, 0, h)) + term
        results.append(h)
    return torch.cat(results[:: -1 if axis.reverse else 1], axis.dim)


def _by_tree(a: Tensor, b: Tensor, initial: Tensor | None, axis: Axis) -> Tensor:
    later = positions(b, axis.dim) != (b.shape[axis.dim] - 1 if axis.reverse else 0)
    before = axis.earlier(torch.zeros_like(b), 0, initial if initial is None else initial.to(b.dtype))
    gains = [x.expand(b.shape) for x in exponents.split(a, axis.dim)]
    return axis.scan(trees.AFFINE, *gains, b + a.masked_fill(later, 0) * before)[2]


def results(settings: Recurrence, b: Tensor, a: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
    """The result, and the last state if it is asked for."""
    (initial, resets), dim, real = settings.optional(others), settings.dim, state_dtype(settings.dtype)
    shape = broadcast(a.shape, b.shape) or ()
    a, b = (trees.widened(x.to(at_least(x, settings.dtype))) for x in (a, b))
    a, b, axis = along(a, shape, dim), b.expand(shape), settings.axis(shape, resets)
    a = a if resets is None else torch.where(resets, 0, a)

    # Gates that grow magnify whatever a tree rounds or cancels differently, and an inf meets other signs in a tree than
    # in the loop. The CPU can look for both, and then runs the loop itself.
    looks = b.is_cpu and is_eager(a) and b.numel() > 0
    if looks and anywhere(a.abs() > 1) and anywhere(exponents.rise(a, dim, axis.reverse) > 24):
        states = _by_loop(a.to(real), b.to(real), initial, axis)
    else:
        infinite = looks and any(anywhere(x.isinf()) for x in (a, b, initial) if x is not None and is_eager(x))
        states = (_by_loop if infinite else _by_tree)(a, b, initial, axis)
    if not settings.last_state:
        return (result_of(states, settings.dtype),)
    if shape[dim] == 0:
        last = states.sum(dim, keepdim=True) + (0 if initial is None else initial)
    else:
        last = states.narrow(dim, 0 if axis.reverse else -1, 1)
    return result_of(states, settings.dtype), result_of(last.squeeze(dim), real)


def with_last_gradient(settings: Recurrence, shape: Sequence[int], grad: Tensor | None, last: Tensor) -> Tensor:
    """The result's gradient, with that of the last state added to its last step, unrounded."""
    grad, at = last.new_zeros(shape) if grad is None else grad.to(last.dtype), 0 if settings.reverse else -1
    return grad.select_scatter(grad.select(settings.dim, at) + last, settings.dim, at)


def gradients(
    scan: Callable[..., Tensor], settings: Recurrence, grad: Tensor, a: Tensor, *saved: Tensor
) -> list[Tensor]:
    """The gradient of `b`, and each other that is wanted. `scan` takes the arguments of `LinearScan.reference`."""
    axis = settings.axis(grad.shape, settings.optional(saved, False)[1]).backwards()
    gates = axis._replace(resets=None).earlier(a.conj().expand(grad.shape), 0)
    terms = scan(gates, grad.to(at_least(grad, torch.float32)), None, axis.resets, axis.dim, axis.reverse, False)
    results = [terms]
    if settings.wanted[1]:
        results.append(gate_gradient(settings, a.shape, terms, *saved))
    if settings.wants_initial:
        results.append(initial_gradient(settings, terms, a, *saved))
    return results


def gate_gradient(settings: Recurrence, shape: Sequence[int], terms: Tensor, result: Tensor, *others: Tensor) -> Tensor:
    initial, resets = settings.optional(others)
    result = result.to(at_least(result, torch.float32))
    before = settings.axis(terms.shape, resets).earlier(result, 0, initial if initial is None else initial.to(result))
    return trees.carried(terms.to(before.dtype), before.conj()).sum_to_size(tuple(shape))


def initial_gradient(settings: Recurrence, terms: Tensor, a: Tensor, *saved: Tensor) -> Tensor:
    def first(x: Tensor) -> Tensor:
        return x.expand(terms.shape).narrow(settings.dim, -settings.reverse, 1)

    gradient = first(terms).to(at_least(terms, torch.float32)) * first(a).conj()
    return (gradient.masked_fill(first(saved[-1]), 0) if settings.packed else gradient).contiguous()
