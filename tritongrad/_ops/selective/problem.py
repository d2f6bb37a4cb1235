"""The arguments of a selective scan, and their errors."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritongrad._core.checks import FLOATS
from tritongrad._core.layout import Ints, dense_strides
from tritongrad._ops.scans.arguments import fault_in_resets

REQUIRED = 5
"""How many of the operands cannot be None."""


class Operands(NamedTuple):
    u: Tensor
    delta: Tensor
    A: Tensor
    B: Tensor
    C: Tensor
    D: Tensor | None
    z: Tensor | None
    delta_bias: Tensor | None
    initial: Tensor | None
    resets: Tensor | None

    def real(self) -> torch.dtype:
        """The precision of the state, and of all arithmetic."""
        double = any(x is not None and x.dtype in (torch.float64, torch.complex128) for x in self)
        return torch.float64 if double else torch.float32

    def last_shape(self) -> Ints:
        return *self.u.shape[:2], self.A.shape[1]

    def without_result(self) -> tuple[Tensor, "Operands"]:
        """The gradient of a result that no loss used, and operands that hold no inf to make a NaN of its zeros."""
        blank = {name: torch.zeros_like(x) for name in ("C", "D", "z") if (x := getattr(self, name)) is not None}
        return self.u.new_zeros(()).expand(self.u.shape), self._replace(**blank)


class Settings(NamedTuple):
    softplus: bool
    last_state: bool
    reverse: bool
    given: tuple[bool, ...]
    """Which of the optional operands are there."""
    wanted: tuple[bool, ...]
    """Which of the operands that are there get a gradient."""

    def operands(self, tensors: Sequence[Tensor]) -> Operands:
        """From the operands that are there, with which `tensors` start."""
        places = [REQUIRED + sum(self.given[:at]) if there else None for at, there in enumerate(self.given)]
        every: list[Any] = [*tensors[:REQUIRED], *[None if at is None else tensors[at] for at in places]]
        return Operands(*every)

    def for_backward(self, tensors: Sequence[Tensor]) -> tuple[Tensor, Tensor | None, Operands, Tensor]:
        """Backward takes the result's gradient, the last state's if it has one, the operands and the checkpoints."""
        incoming = len(tensors) - 1 - REQUIRED - sum(self.given)
        return tensors[0], tensors[1] if incoming == 2 else None, self.operands(tensors[incoming:]), tensors[-1]


def runs_along_channels(strides: Sequence[int]) -> bool:
    """Whether a batch x channels x length tensor has its channels nearer together than its steps."""
    return strides[2] == 0 or 0 < strides[1] < strides[2]


def strides_like(x: Tensor) -> Ints:
    """Dense strides for a result or a gradient of the size of u, which runs along the same dim as x."""
    _, channels, length = x.shape
    return (channels * length, 1, channels) if runs_along_channels(x.stride()) else (channels * length, length, 1)


def gradient_layouts(given: Operands) -> list[tuple[Ints, Ints, torch.dtype] | None]:
    """The shape, strides and dtype of the gradient of each operand but the resets."""
    return [
        None if x is None else (tuple(x.shape), strides_like(x) if at in (0, 1, 6) else dense_strides(x.shape), x.dtype)
        for at, x in enumerate(given[:-1])
    ]


def _has_shape(x: Tensor, *shape: int) -> bool:
    return x.ndim == len(shape) and all(ours == theirs for ours, theirs in zip(x.shape, shape, strict=True))


def _shape_error(given: Operands) -> str | None:
    u, A = given.u, given.A
    if u.ndim != 3:
        return f"u must be batch x channels x length, but has shape {list(u.shape)}"
    batch, channels, length = u.shape
    if A.ndim != 2 or A.shape[0] != channels:
        return f"A must be channels x n, with u's {channels} channels, but has shape {list(A.shape)}"
    n = A.shape[1]
    for name, x, meaning, shape in [
        ("delta", given.delta, "batch x channels x length", (batch, channels, length)),
        ("z", given.z, "batch x channels x length", (batch, channels, length)),
        ("D", given.D, "one value for each channel", (channels,)),
        ("delta_bias", given.delta_bias, "one value for each channel", (channels,)),
        ("initial", given.initial, "batch x channels x n", (batch, channels, n)),
    ]:
        if x is not None and not _has_shape(x, *shape):
            return f"{name} must be {meaning}, {list(shape)}, but has shape {list(x.shape)}"
    for name, x in [("B", given.B), ("C", given.C)]:
        # Beside a complex A, mamba_ssm takes real and imaginary parts in turn along the last dim.
        steps = 2 * length if A.is_complex() and not x.is_complex() else length
        grouped = x.ndim == 4 and _has_shape(x, batch, x.shape[1], n, steps)
        if grouped and (x.shape[1] == 0 or channels % x.shape[1] != 0):
            return f"{name} has {x.shape[1]} groups, which must divide the {channels} channels"
        if not (grouped or _has_shape(x, batch, n, steps) or _has_shape(x, channels, n)):
            return (
                f"{name} must be batch x n x length, {[batch, n, steps]}, or have groups after the batch, "
                f"or be channels x n, {[channels, n]}, but has shape {list(x.shape)}"
            )
    return None


def argument_error(given: Operands) -> Exception | None:
    """The error that these operands deserve."""
    u = given.u
    for at, (name, x) in enumerate(zip(Operands._fields[:-1], given[:-1], strict=True)):
        if x is None and at >= REQUIRED:
            continue
        if not isinstance(x, Tensor):
            return TypeError(f"selective_scan(): {name} must be a tensor, not {type(x).__name__}")
        of_state = name in ("A", "B", "C", "initial")
        if x.dtype not in FLOATS and not (of_state and x.is_complex() and given.A.is_complex()):
            allowed = "float16, bfloat16, float32 or float64" + (", or complex if A is" if of_state else "")
            return RuntimeError(f"selective_scan(): {name} must be {allowed}, but is {x.dtype}")
        if x.device != u.device:
            return RuntimeError(
                f"selective_scan(): {name} is on {x.device} and u on {u.device}, not on the same device"
            )
    if message := _shape_error(given):
        return RuntimeError(f"selective_scan(): {message}")
    return fault_in_resets("selective_scan", given.resets, (u.shape[0], u.shape[2]), u.device)
