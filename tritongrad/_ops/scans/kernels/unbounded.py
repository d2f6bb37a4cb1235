"""fp64 with an exponent of its own, for products whose stretches leave the range that their prefixes stay in.

A number is (mantissa, exponent). The mantissa's magnitude is from 1 to 2, unless it is zero, inf or NaN.
"""

import triton
import triton.language as tl

LIMIT = tl.constexpr(1 << 27)
"""Exponents stop here, so that their sums fit 32 bits."""
OF_ZERO = tl.constexpr(-(1 << 29))
"""The exponent of zero. Even with another added to it, it is below all others."""


@triton.jit
def _power_of_two(exponent: tl.tensor) -> tl.tensor:
    return ((exponent + 1023).to(tl.int64) << 52).to(tl.float64, bitcast=True)


@triton.jit
def normalised(x: tl.tensor, exponent: tl.tensor) -> tl.tuple:
    """x * 2**exponent, for an x that is not subnormal."""
    bits = x.to(tl.int64, bitcast=True)
    field = (bits >> 52).to(tl.int32) & 0x7FF
    shift = tl.where((field == 0) | (field == 0x7FF), 0, field - 1023)
    exponent = tl.where(field == 0, OF_ZERO, tl.minimum(tl.maximum(exponent + shift, -LIMIT), LIMIT))
    return (bits - (shift.to(tl.int64) << 52)).to(tl.float64, bitcast=True), exponent


@triton.jit
def of(x: tl.tensor) -> tl.tuple:
    small = tl.abs(x) < 1
    return normalised(tl.where(small, x * 2.0**64, x), tl.where(small, -64, 0))


@triton.jit
def rounded(mantissa: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """The nearest fp64. No one power of two could reach both the subnormals and inf."""
    exponent = tl.minimum(tl.maximum(exponent, -2044), 2046)
    return mantissa * _power_of_two(exponent >> 1) * _power_of_two(exponent - (exponent >> 1))


@triton.jit
def plus(a: tl.tensor, a_exponent: tl.tensor, b: tl.tensor, b_exponent: tl.tensor) -> tl.tuple:
    """The sum, normalised. Either term may be a product of two numbers that is not."""
    top = tl.maximum(a_exponent, b_exponent)
    a *= _power_of_two(tl.maximum(a_exponent - top, -1022))
    return normalised(a + b * _power_of_two(tl.maximum(b_exponent - top, -1022)), top)
