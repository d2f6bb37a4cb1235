"""What a call of linear_scan means: its settings, its errors, and its result and gradients in torch ops."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritongrad._launch.layout import broadcast, broadcasts
from tritongrad._routing.arguments import is_dim, is_int
from tritongrad._scans import trees
from tritongrad._scans.common import fault_in_resets, result_of
from tritongrad._scans.trees import Axis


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


def at_least(x: Tensor, dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(x.dtype, dtype)


def result_dtype(*operands: Tensor | None) -> torch.dtype:
    """As in the loop, where a 0-dim operand can only make the result complex."""
    given = [x for x in operands if x is not None]
    dtype = functools.reduce(torch.promote_types, [x.dtype for x in given if x.ndim])
    return torch.promote_types(dtype, torch.complex64) if any(x.is_complex() for x in given) else dtype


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


def result(settings: Recurrence, b: Tensor, a: Tensor, *others: Tensor) -> Tensor:
    initial, resets = settings.optional(others)
    shape = broadcast(a.shape, b.shape) or ()
    a, b = (trees.widened(x.to(at_least(x, settings.dtype))).expand(shape) for x in (a, b))
    axis = settings.axis(shape, resets)
    a = a if resets is None else a.masked_fill(resets, 0)
    b = b + a * axis.earlier(torch.zeros_like(b), 0, initial if initial is None else initial.to(b.dtype))
    return result_of(axis.scan(trees.AFFINE, a, b)[1], settings.dtype)


def gradients(
    scan: Callable[..., Tensor], settings: Recurrence, grad: Tensor, a: Tensor, *saved: Tensor
) -> list[Tensor]:
    """The gradient of `b`, and each other that is wanted. `scan` takes the arguments of `LinearScan.reference`."""
    axis = settings.axis(grad.shape, settings.optional(saved, False)[1]).backwards()
    gates = axis._replace(resets=None).earlier(a.conj().expand(grad.shape), 0)
    terms = scan(gates, grad.to(at_least(grad, torch.float32)), None, axis.resets, axis.dim, axis.reverse)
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
