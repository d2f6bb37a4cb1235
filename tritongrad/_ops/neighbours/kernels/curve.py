"""Sort keys that order rows along a Hilbert curve, at the resolution of the floats themselves.

A grid over a cloud's extent would put every real row into one cell as soon as a few lie far away. This curve has no
extent. It starts at the origin and fills ever larger cubes of one orthant, so a row's place on it is a floating-point
number: the orthant, the exponent of the largest coordinate, and then one digit for each bit of the mantissas.
"""

# Triton grows tuples in unrolled loops, which mypy cannot type.
# mypy: disable-error-code="assignment, var-annotated"

import triton
import triton.language as tl

from tritongrad._core.tiles import loop
from tritongrad._ops.distances.kernels.rows import Sides, chosen, length_of, load_columns
from tritongrad._ops.neighbours.kernels import best
from tritongrad._ops.neighbours.kernels.clouds import cloud_of


@triton.jit
def _aligned(point: tl.tuple, EXPONENT: tl.constexpr, MANTISSA: tl.constexpr) -> tl.tuple:
    """The largest exponent, and the mantissas shifted to it, on the axes as the curve turns them at that size."""
    WIDTH: tl.constexpr = len(point)
    magnitudes, top = (), tl.full(point[0].shape, 1, tl.int32)
    for axis in tl.static_range(WIDTH):
        magnitudes += (best.as_bits(tl.abs(point[axis])),)
        top = tl.maximum(top, (magnitudes[axis] >> MANTISSA).to(tl.int32))
    mantissas = ()
    for axis in tl.static_range(WIDTH):
        exponent = tl.maximum(magnitudes[axis] >> MANTISSA, 1)
        shift = tl.minimum(top.to(exponent.dtype) - exponent, MANTISSA + 1)
        mantissas += ((magnitudes[axis] - ((exponent - 1) << MANTISSA)) >> shift,)
    turns = (top ^ ((1 << EXPONENT) - 1)) % WIDTH
    for turn in tl.static_range(1, WIDTH):
        turned = ()
        for axis in tl.static_range(WIDTH):
            turned += (tl.where(turns >= turn, mantissas[axis - 1], mantissas[axis]),)
        mantissas = turned
    return top, mantissas


@triton.jit
def _next_digit(mantissas: tl.tuple, bit: tl.tensor) -> tl.tuple:
    """The Gray code of the cell at one `bit`, and the mantissas as seen from within that cell (Skilling, 2004)."""
    first, others = mantissas[0], ()
    digit = ((first & bit) != 0).to(tl.int32)
    first = tl.where(digit != 0, first ^ (bit - 1), first)
    for axis in tl.static_range(1, len(mantissas)):
        upper = (mantissas[axis] & bit) != 0
        swapped = tl.where(upper, 0, (first ^ mantissas[axis]) & (bit - 1))
        first ^= tl.where(upper, bit - 1, swapped)
        others += (mantissas[axis] ^ swapped,)
        digit = 2 * digit + upper.to(tl.int32)
    return digit, (first,) + others


@triton.jit
def _from_gray(code: tl.tensor) -> tl.tensor:
    for step in tl.static_range(6):
        code ^= code >> (1 << step)
    return code


@triton.jit
def curve_keys(point: tl.tuple, cloud: tl.tensor, levels: tl.tuple) -> tl.tuple:
    """The words of a key, most significant first, each with so many `levels` of digits. The `cloud` leads the first."""
    MANTISSA: tl.constexpr = 52 if point[0].dtype == tl.float64 else 23
    EXPONENT: tl.constexpr = 11 if point[0].dtype == tl.float64 else 8
    WIDTH: tl.constexpr = len(point)
    exponent, mantissas = _aligned(point, EXPONENT, MANTISSA)
    # Every other orthant is walked inwards, so that the curve leaves one where it enters the next.
    head, backwards = cloud.to(tl.int64), tl.zeros_like(exponent)
    for axis in tl.static_range(WIDTH):
        backwards ^= (point[axis] < 0).to(tl.int32)
        head = 2 * head + backwards
    head = (head << EXPONENT) | (exponent ^ (backwards * ((1 << EXPONENT) - 1)))
    words, bit = (), tl.full((), 1 << MANTISSA, mantissas[0].dtype)
    for word in tl.static_range(len(levels)):
        code = backwards.to(tl.int64)
        for _ in loop(tl.cast(levels[word], tl.int32)):
            digit, mantissas = _next_digit(mantissas, bit)
            code, bit = (code << WIDTH) | digit, bit >> 1
        code, size = _from_gray(code), tl.cast(levels[word], tl.int64) * WIDTH
        words += ((head << size) | (code ^ (backwards.to(tl.int64) << size)),)
        head, backwards = tl.zeros_like(head), (code & 1).to(tl.int32)
    return words


@triton.jit
def keys_kernel(
    ptrs: tl.tuple,
    fields: tl.tuple,
    start: tl.tensor,
    first_cloud: tl.tensor,
    levels: tl.tuple,
    offsets: tl.tuple,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    SPEC: tl.constexpr,
    LENGTHS: tl.constexpr,
    OFFSETS: tl.constexpr,
    INDEX: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """The keys of one operand's rows, written from `start` on. Sorted, each cloud keeps the places that it had.

    `ptrs` are the rows, each word of the keys, and any LENGTHS or OFFSETS. Given the latter, `offsets` says where this
    operand's begin and how many clouds they have. The padding of a batch counts as a cloud behind it.
    """
    sides, count = Sides(*fields), tl.cast(fields[1][0], tl.int32)
    places = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    batch, rows, inside = places // count, places % count, places < sides.batches[0] * count
    batch = tl.where(inside, batch, 0)
    if OFFSETS is None:
        cloud = 2 * batch + (rows >= length_of(ptrs, LENGTHS, batch, count)).to(tl.int32)
    else:
        cloud = cloud_of(ptrs[OFFSETS] + offsets[0], offsets[1], rows) + 1
    own, point = chosen(sides, batch.to(INDEX), rows, inside, 0), ()
    for axis in tl.static_range(WIDTH):
        point += (load_columns(ptrs, sides, own, axis, 0, SPEC, ALIGNED),)
    words = curve_keys(point, cloud.to(tl.int64) + first_cloud, levels)
    for word in tl.static_range(len(levels)):
        tl.store(ptrs[1 + word] + start + places, words[word], inside)
