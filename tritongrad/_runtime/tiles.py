"""Device functions shared by the kernels: indexing, vectorisation hints and conversions."""

from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from tritongrad._runtime.launch import interpreting

INTERPRETED = tl.constexpr(interpreting())


def triton_type(dtype: torch.dtype) -> tl.dtype:
    return getattr(tl, str(dtype).removeprefix("torch."))


def _interpreted_loop(stop: tl.tensor | int, num_stages: int = 1) -> range:
    # Triton 3.6 cannot interpret range() with a run-time bound under NumPy 2.4.
    return range(stop if isinstance(stop, int) else stop.handle.data.item())


loop: Any = _interpreted_loop if interpreting() else tl.range


@triton.jit
def divide(n: tl.tensor, divisor: tl.tuple) -> tl.tensor:
    """n // size for n >= 0, with `divisor` from `layout.divisor`."""
    if n.dtype == tl.int64:
        quotient = n // divisor[0]
    else:
        unsigned = n.to(tl.uint32)
        high = tl.umulhi(unsigned, divisor[1].to(tl.uint32))
        quotient = ((high + unsigned) >> divisor[2].to(tl.uint32)).to(tl.int32)
    return quotient


@triton.jit
def offsets_along(index: tl.tensor, axis: tl.tuple, OPERAND: tl.constexpr) -> tl.tensor:
    """Where one operand keeps each `index` of an axis from `layout.flattened`."""
    divisors, strides = axis[1], axis[2][OPERAND]
    offsets = tl.zeros_like(index)
    for dim in tl.static_range(len(divisors) - 1):
        rest = divide(index, divisors[dim])
        offsets += (index - rest * divisors[dim][0]) * strides[dim]
        index = rest
    return offsets + index * strides[len(divisors) - 1]


@triton.jit
def pointers(
    base: tl.tensor, offsets: tl.tensor, AXIS: tl.constexpr, VECTOR: tl.constexpr, ALIGNED: tl.constexpr
) -> tl.tensor:
    """base + offsets, where neighbouring threads should walk AXIS, which comes in aligned runs of VECTOR elements.

    Triton lays threads along the axis that it believes most contiguous, so the run claimed is at least 2. That is safe:
    an access is only as wide as the alignment, which is claimed truthfully.
    """
    BYTES: tl.constexpr = base.dtype.element_ty.primitive_bitwidth // 8
    ALIGNMENT: tl.constexpr = min(VECTOR * BYTES, 16) if ALIGNED else BYTES
    RANK: tl.constexpr = len(offsets.shape)
    # A hint sticks to the instruction that made the value, so the sum has to be taken here.
    ptrs = base + offsets
    if offsets.shape[AXIS] > 1:  # else the sum may become a scalar, on which a hint of this rank crashes the compiler
        ptrs = tl.multiple_of(ptrs, [ALIGNMENT if axis == AXIS else BYTES for axis in (0, 1, 2, 3)[:RANK]])
        ptrs = tl.max_contiguous(ptrs, [max(VECTOR, 2) if axis == AXIS else 1 for axis in (0, 1, 2, 3)[:RANK]])
    return ptrs


@triton.jit
def below(index: tl.tensor, bound: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """index < bound for a 1-D index, where the answer is the same over each run of RUN elements."""
    return tl.max_constancy(index < bound, [RUN])


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    """Half types as fp32, others unchanged. bf16 keeps every bit, a NaN's payload included."""
    if x.dtype == tl.bfloat16:
        wide = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    elif x.dtype == tl.float16:
        wide = x.to(tl.float32)
    else:
        wide = x
    return wide


@triton.jit
def upper_half(x: tl.tensor) -> tl.tensor:
    """The inverse of `widen` for bf16."""
    return (x.to(tl.uint32, bitcast=True) >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)


@triton.jit
def convert(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """x rounded to nearest in DTYPE."""
    if x.dtype == DTYPE:
        converted = x
    elif DTYPE == tl.bfloat16 and INTERPRETED:
        # The interpreter would truncate.
        bits = x.to(tl.float32).to(tl.uint32, bitcast=True)
        rounded = (bits + 0x7FFF + ((bits >> 16) & 1)).to(tl.float32, bitcast=True)
        converted = upper_half(tl.where(x != x, float("nan"), rounded))
    elif DTYPE == tl.bfloat16 or DTYPE == tl.float16:
        converted = widen(x).to(tl.float32).to(DTYPE)
    else:
        converted = widen(x).to(DTYPE)
    return converted


@triton.jit
def rough_log2(x: tl.tensor) -> tl.tensor:
    """log2 of fp32 in one instruction: good to 2**-22 near 1, and to 2 ulp elsewhere."""
    if not INTERPRETED and hasattr(libdevice, "fast_log2f"):
        result = libdevice.fast_log2f(x)
    else:
        result = tl.log2(x)
    return result


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    """log(1 + x) for finite x >= 0: the interpreter has no libdevice."""
    rounded = 1 + x
    # What the sum rounded away is so small that its slope needs few digits, which saves a division in fp64.
    return tl.log(rounded) + (x - (rounded - 1)) * (1 / rounded.to(tl.float32)).to(x.dtype)
