"""The p-norm, defined once for every kernel: its terms, how partial results merge, its root and its derivative.

A partial result is (scale, total). For a finite p the norm is scale * total ** (1 / p), and the scale keeps the total
in range. For p = inf or -inf the scale is the norm and the total counts the ties. METHOD is `Problem.method`.
"""

import triton
import triton.language as tl

from tritongrad._core.tiles import rough_log2

INF = tl.constexpr(float("inf"))


@triton.constexpr_function
def lowest_leads(method: str) -> bool:
    """Whether the smallest difference dominates the norm."""
    return method in ("inverse", "min")


@triton.constexpr_function
def is_extreme(method: str) -> bool:
    return method in ("max", "min")


@triton.constexpr_function
def is_scaled(method: str) -> bool:
    return method in ("square", "whole", "rough", "power", "fraction", "inverse")


@triton.constexpr_function
def neutral(method: str) -> float:
    """The magnitude that changes no norm."""
    return float("inf") if method in ("inverse", "min") else 0.0


@triton.jit
def _highest(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def leading(a: tl.tensor, b: tl.tensor, METHOD: tl.constexpr) -> tl.tensor:
    """The magnitude that dominates, or NaN."""
    return -_highest(-a, -b) if lowest_leads(METHOD) else _highest(a, b)


@triton.jit
def leading_along(x: tl.tensor, AXIS: tl.constexpr, METHOD: tl.constexpr) -> tl.tensor:
    # Magnitudes order as their bits do, with NaN above inf. tl.max on floats would drop NaN.
    bits = x.to(tl.int64 if x.dtype == tl.float64 else tl.int32, bitcast=True)
    top = tl.max(bits & ((1 << (x.dtype.primitive_bitwidth - 1)) - 1), AXIS, keep_dims=True).to(x.dtype, bitcast=True)
    if lowest_leads(METHOD):
        top = tl.where(top != top, top, tl.min(bits, AXIS, keep_dims=True).to(x.dtype, bitcast=True))
    return top


@triton.jit
def _log2(x: tl.tensor, METHOD: tl.constexpr) -> tl.tensor:
    return rough_log2(x) if METHOD == "rough" else tl.log2(x)


@triton.jit
def _log2_ratio(small: tl.tensor, large: tl.tensor, METHOD: tl.constexpr) -> tl.tensor:
    """log2(small / large). For p near or below 1, a ratio too small to represent still has a power that counts."""
    BITS: tl.constexpr = 512 if small.dtype == tl.float64 else 64
    up, down = tl.full((), 2.0**BITS, small.dtype), tl.full((), 2.0**-BITS, small.dtype)
    tiny = small < tl.where(large < INF, large * tl.full((), 2.0 ** -(BITS * 25 // 16), small.dtype), 0.0)
    ratio = small * tl.where(tiny, up, 1.0) / (large * tl.where(tiny, down, 1.0))
    return _log2(ratio, METHOD) - tl.where(tiny, 2.0 * BITS, 0.0)


@triton.jit
def _times_exp2(x: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """x * 2**exponent, in two steps: the power alone may be out of range."""
    half = tl.exp2(exponent * 0.5)
    return x * half * half


@triton.jit
def power(x: tl.tensor, p: tl.tensor, METHOD: tl.constexpr) -> tl.tensor:
    if METHOD == "square":
        result = x * x
    elif METHOD == "whole":
        bits, square = p.to(tl.int32), x * x
        result = tl.where(bits & 1 != 0, x, 1.0) * tl.where(bits & 2 != 0, square, 1.0)
        result *= tl.where(bits & 4 != 0, square * square, 1.0)
    else:
        result = tl.exp2(p * _log2(x, METHOD))
    return result


@triton.jit
def opaque_zero(p: tl.tensor) -> tl.tensor:
    """A zero that the compiler does not know, for p >= 0. An unrolled sum that starts from it rounds as a loop does.

    From a zero that it knew, the compiler would drop the first sum, and could fuse either product with the second.
    """
    return tl.minimum(p, 0)


@triton.jit
def accumulate(peak: tl.tensor, total: tl.tensor, size: tl.tensor, p: tl.tensor, METHOD: tl.constexpr) -> tl.tuple:
    """Add one magnitude to each accumulator."""
    if METHOD == "count":
        total += tl.where(size != 0, 1.0, 0.0)
    elif METHOD == "count_or_nan":
        total += tl.where(size > 0, 1.0, size)
    elif METHOD == "sum":
        total += size
    elif METHOD == "squared":
        total += size * size
    else:
        top = leading(peak, size, METHOD)
        if is_extreme(METHOD):
            total = tl.where(top == peak, total, 0.0) + tl.where(top == size, 1.0, 0.0)
        else:
            total += power(size, p, METHOD)
        peak = top
    return peak, total


@triton.jit
def usable(peak: tl.tensor) -> tl.tensor:
    """The peak as a scale. A peak of zero, inf or NaN decides the norm without one."""
    return tl.where((peak > 0) & (peak < INF), peak, 1.0)


@triton.jit
def out_of_range(scale: tl.tensor, p: tl.tensor, METHOD: tl.constexpr) -> tl.tensor:
    """Whether unscaled powers near this one might overflow when summed, or underflow while they still count."""
    largest = power(scale, p, METHOD)
    return (largest > 2.0**60) | (largest < 2.0**-60)


@triton.jit
def scale_for(peak: tl.tensor, p: tl.tensor, METHOD: tl.constexpr) -> tl.tensor:
    """By what to divide the terms of one pair: 1 where they are in range.

    For squares it is a power of two, so that the norm has the bits of an unscaled sum wherever that would have fitted.
    """
    peak = usable(peak)
    scale = peak
    if METHOD == "square":
        bits = peak.to(tl.int64 if peak.dtype == tl.float64 else tl.int32, bitcast=True)
        exponent = bits >> peak.dtype.fp_mantissa_width << peak.dtype.fp_mantissa_width
        scale = tl.where(exponent > 0, exponent.to(peak.dtype, bitcast=True), peak)
        # One row of such squares still fits. The spatial search is quickest without a scale, and clouds are padded far.
        scale = tl.where((peak > 1) & (peak < 2.0**48), 1.0, scale)
    return tl.where(out_of_range(peak, p, METHOD), scale, 1.0)


@triton.jit
def rescaled(total: tl.tensor, scale: tl.tensor, top: tl.tensor, p: tl.tensor, METHOD: tl.constexpr) -> tl.tensor:
    """A partial total, moved from its own scale to the leading one."""
    if is_extreme(METHOD):
        total = tl.where(scale == top, total, 0.0)
    elif is_scaled(METHOD):
        if METHOD == "fraction":
            factor = tl.exp2(p * _log2_ratio(scale, top, METHOD))
        elif METHOD == "inverse":
            factor = tl.exp2(-p * _log2_ratio(top, scale, METHOD))
        else:
            factor = power(scale / top, p, METHOD)
        total = tl.where((total == 0) | (total == INF), total, total * factor)
    return total


@triton.jit
def root(scale: tl.tensor, total: tl.tensor, p: tl.tensor, METHOD: tl.constexpr) -> tl.tensor:
    """The norm. `p` is fp64 here: the root multiplies the error of an fp32 logarithm by its own size."""
    if is_extreme(METHOD):
        norm = scale
    elif METHOD == "square":
        norm = scale * (tl.sqrt(total) if total.dtype == tl.float64 else tl.sqrt_rn(total))
    elif METHOD == "rough":
        norm = scale * power(total, (1 / p).to(total.dtype), METHOD)
    elif is_scaled(METHOD):
        norm = _times_exp2(scale.to(tl.float64), tl.log2(total.to(tl.float64)) / p).to(total.dtype)
    else:
        norm = total
    return norm


@triton.jit
def derivative(d: tl.tensor, norm: tl.tensor, weight: tl.tensor, p: tl.tensor, METHOD: tl.constexpr) -> tl.tensor:
    """weight times the derivative of the norm by one difference. Zero where there is none, or the norm is not used."""
    if METHOD == "square":
        gradient = tl.where((norm == 0) | (weight == 0), 0.0, d / norm * weight)
    elif METHOD == "squared":
        gradient = tl.where(weight == 0, 0.0, 2 * weight * d)
    elif is_scaled(METHOD):
        gradient = tl.where(d < 0, -weight, weight)
        if METHOD == "whole":
            gradient *= power(tl.abs(d) / norm, p - 1, METHOD)
        elif METHOD == "fraction":
            gradient = _times_exp2(gradient, (p - 1) * _log2_ratio(tl.abs(d), norm, METHOD))
        elif METHOD == "inverse":
            gradient = _times_exp2(gradient, (1 - p) * _log2_ratio(norm, tl.abs(d), METHOD))
        else:
            gradient *= tl.exp2((p - 1) * _log2_ratio(tl.abs(d), norm, METHOD))
        if METHOD == "fraction" or METHOD == "inverse":  # for any other, the power of a zero is zero already
            gradient = tl.where((d == 0) & (norm == norm), 0.0, gradient)
        gradient = tl.where((norm == 0) | (weight == 0), 0.0, gradient)
    else:
        gradient = tl.where(d > 0, weight, tl.where(d < 0, -weight, 0.0))
        if is_extreme(METHOD):
            gradient = tl.where(tl.abs(d) == norm, gradient, 0.0)
    return gradient
