"""The functions that are applied once for each channel and step."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from tritongrad._core.tiles import INTERPRETED, log1p
from tritongrad._ops.selective.kernels.chunks import real
from tritongrad._ops.selective.kernels.grid import LOG2E

_LOG1P = tl.constexpr(
    (0.0053648106, -0.03006574, 0.079204455, -0.13753796, 0.19153652, -0.24857163, 0.33321324, -0.49999648, 1.0)
)
"""log(1 + x) / x on [0, 1], highest power first, to a relative error of 4e-8."""


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    """A step size is small, and needs all its digits. The hardware's logarithm lacks them near 1."""
    if x.dtype == tl.float64:
        result = tl.where(x > 20, x, tl.maximum(x, 0) + log1p(tl.exp(-tl.abs(x))))
    else:
        small = tl.exp2(tl.abs(x) * -LOG2E)
        series = small * _LOG1P[0] + _LOG1P[1]
        for power in tl.static_range(2, 9):
            series = series * small + _LOG1P[power]
        result = series * small + tl.maximum(x, 0)
    return result


@triton.jit
def _reciprocal(x: tl.tensor) -> tl.tensor:
    """1 / x for x >= 1. A division would also scale x, in case it is tiny or huge."""
    if not INTERPRETED and hasattr(libdevice, "fast_dividef"):
        result = libdevice.fast_dividef(1.0, x)
    else:
        result = 1 / x
    return result


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    if x.dtype == tl.float64:
        result = 1 / (1 + tl.exp(-x))
    else:
        result = _reciprocal(1 + tl.exp2(x * -LOG2E))
    return result


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x * sigmoid(x)


@triton.jit
def step_sizes(delta: tl.tensor, bias: tl.tensor, inside: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """They are zero beyond the sequence, where a step then leaves the state as it is."""
    dt = real(delta, FORM) + bias if FORM.bias else real(delta, FORM)
    return tl.where(inside, softplus(dt) if FORM.softplus else dt, 0)


@triton.jit
def softplus_slope(x: tl.tensor) -> tl.tensor:
    """Above 20 softplus is the identity, which only fp64 can tell."""
    return tl.where(x > 20, 1, sigmoid(x)) if x.dtype == tl.float64 else sigmoid(x)
