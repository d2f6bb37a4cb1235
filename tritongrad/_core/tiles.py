"""Device functions shared by the kernels: indexing, memory accesses and conversions."""

from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from tritongrad._core.compiler import interpreting

INTERPRETED = tl.constexpr(interpreting())
FIRST_LEADS = tl.constexpr(triton.__version__.startswith("3.6."))
"""Where an access has no runs, Triton 3.6 lays threads along its first axis, and later releases along its last.

So every access moves its fastest axis there. Only speed depends on it.
"""


def triton_type(dtype: torch.dtype) -> tl.dtype:
    return getattr(tl, str(dtype).removeprefix("torch."))


def _interpreted_loop(stop: tl.tensor | int, **hints: int) -> range:
    # Triton 3.6 cannot interpret range() with a run-time bound under NumPy 2.4.
    return range(stop if isinstance(stop, int) else stop.handle.data.item())


loop: Any = _interpreted_loop if interpreting() else tl.range


@triton.jit
def zeros(ROWS: tl.constexpr, COLUMNS: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """`tl.zeros` cannot take a field of a constant in its shape."""
    return tl.zeros((ROWS, COLUMNS), DTYPE)


@triton.jit
def divide(n: tl.tensor, divisor: tl.tuple) -> tl.tensor:
    """n // size for n >= 0, with `divisor` from `layout.divisor`, or just (size,)."""
    if len(divisor) == 1 or n.dtype == tl.int64:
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
def _pointers(
    base: tl.tensor, offsets: tl.tensor, AXIS: tl.constexpr, VECTOR: tl.constexpr, ALIGNED: tl.constexpr
) -> tl.tensor:
    """base + offsets, with the claim that AXIS comes in consecutive runs of VECTOR elements, masked ones included.

    The compiler may load a run from its first address alone, even one element at a time. So the claim must be exact.
    """
    BYTES: tl.constexpr = base.dtype.element_ty.primitive_bitwidth // 8
    ALIGNMENT: tl.constexpr = min(VECTOR * BYTES, 16) if ALIGNED else BYTES
    RANK: tl.constexpr = len(offsets.shape)
    # A hint sticks to the instruction that made the value, so the sum has to be taken here.
    ptrs = base + offsets
    if offsets.shape[AXIS] > 1:  # else the sum may become a scalar, on which a hint of this rank crashes the compiler
        ptrs = tl.multiple_of(ptrs, [ALIGNMENT if axis == AXIS else BYTES for axis in (0, 1, 2, 3, 4)[:RANK]])
        ptrs = tl.max_contiguous(ptrs, [VECTOR if axis == AXIS else 1 for axis in (0, 1, 2, 3, 4)[:RANK]])
    return ptrs


@triton.constexpr_function
def _origin(at: int, source: int, destination: int) -> int:
    """The axis that stands `at` a place once `source` has moved to `destination`."""
    others = [axis for axis in range(4) if axis != source]
    return source if at == destination else others[at - (at > destination)]


@triton.jit
def _moved(x: tl.tensor, SOURCE: tl.constexpr, DESTINATION: tl.constexpr) -> tl.tensor:
    """`movedim`. It only renames the axes, and no data changes threads."""
    if SOURCE != DESTINATION:
        x = tl.permute(x, [_origin(at, SOURCE, DESTINATION) for at in (0, 1, 2, 3)[: len(x.shape)]])
    return x


@triton.jit
def load(
    base: tl.tensor,
    offsets: tl.tensor,
    mask: tl.tensor,
    other: tl.constexpr,
    AXIS: tl.constexpr,
    VECTOR: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tensor:
    """`tl.load`, with neighbouring threads walking AXIS, which comes in runs of VECTOR elements.

    Each run starts at a multiple of VECTOR from `base`, which is a multiple of 16 bytes if ALIGNED.
    """
    LEAD: tl.constexpr = 0 if FIRST_LEADS else len(offsets.shape) - 1
    if len(base.shape) > 0:
        base = _moved(base, AXIS, LEAD)
    source = _pointers(base, _moved(offsets, AXIS, LEAD), LEAD, VECTOR, ALIGNED)
    return _moved(tl.load(source, _moved(tl.broadcast_to(mask, offsets.shape), AXIS, LEAD), other), LEAD, AXIS)


@triton.jit
def store(
    base: tl.tensor,
    offsets: tl.tensor,
    x: tl.tensor,
    mask: tl.tensor,
    AXIS: tl.constexpr,
    VECTOR: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """The counterpart of `load`. It rounds x to the type of the memory."""
    LEAD: tl.constexpr = 0 if FIRST_LEADS else len(offsets.shape) - 1
    x, mask = tl.broadcast_to(convert(x, base.dtype.element_ty), offsets.shape), tl.broadcast_to(mask, offsets.shape)
    target = _pointers(base, _moved(offsets, AXIS, LEAD), LEAD, VECTOR, ALIGNED)
    tl.store(target, _moved(x, AXIS, LEAD), _moved(mask, AXIS, LEAD))


@triton.jit
def below(index: tl.tensor, bound: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """index < bound for a 1-D index, where the answer is the same over each run of RUN elements."""
    return tl.max_constancy(index < bound, [RUN])


@triton.jit
def only_if(mask: tl.tensor, condition: tl.tensor) -> tl.tensor:
    """mask & condition, for a scalar comparison. The interpreter would make that integers, and refuse it as a mask."""
    return tl.where(condition, mask, False) if INTERPRETED else mask & condition


@triton.constexpr_function
def _stacked(shape: tl.tuple, count: int) -> tuple[int, ...]:
    return *shape, count


@triton.jit
def together(slices: tl.tuple) -> tl.tensor:
    """A power of two of tensors, stacked along a new last dim. No data changes threads."""
    if len(slices) == 1:
        x = tl.expand_dims(slices[0], -1)
    elif len(slices) == 2:
        x = tl.join(slices[0], slices[1])
    else:
        pairs = tl.join(together(slices[0::2]), together(slices[1::2]))
        x = tl.reshape(pairs, _stacked(slices[0].shape, len(slices)))
    return x


@triton.jit
def paired(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Two fp32 as one word."""
    return low.to(tl.uint32, bitcast=True).to(tl.uint64) | high.to(tl.uint32, bitcast=True).to(tl.uint64) << 32


@triton.jit
def unpaired(pair: tl.tensor) -> tl.tuple:
    return pair.to(tl.uint32).to(tl.float32, bitcast=True), (pair >> 32).to(tl.uint32).to(tl.float32, bitcast=True)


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


_LOG1P = tl.constexpr(
    (0.05413321, -0.12067516, 0.14983995, -0.16822815, 0.19977072, -0.24993442, 0.3333355, -0.5000006)
)
"""(log(1 + x) - x) / x**2 on [-1/4, 1/2], highest power first, for a relative error of 3e-08 in the logarithm."""


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    """log(1 + x) for x from 0 to 2**100, or NaN. The interpreter has no libdevice, and `tl.log` takes twice as long."""
    rounded = 1 + x
    if x.dtype == tl.float32:
        # A power of two brings 1 + x between 3/4 and 3/2, and the 1 is taken off again before anything is rounded.
        exponent = (rounded.to(tl.int32, bitcast=True) - 0x3F400000) & -0x800000
        scale = (0x3F800000 - exponent).to(tl.float32, bitcast=True)
        rest = tl.fma(x, scale, scale - 1)
        series = rest * _LOG1P[0] + _LOG1P[1]
        for power in tl.static_range(2, 8):
            series = series * rest + _LOG1P[power]
        result = tl.fma(series * rest, rest, rest) + exponent.to(tl.float32) * (0.6931471805599453 * 2**-23)
    else:
        # What the sum rounded away is so small that its slope needs few digits, which saves a division in fp64.
        result = tl.log(rounded) + (x - (rounded - 1)) * (1 / rounded.to(tl.float32)).to(x.dtype)
    return result
