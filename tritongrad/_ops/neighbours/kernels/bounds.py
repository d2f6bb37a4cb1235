"""The distances of the spatial search, and the tests that skip a row or a box without ever losing a neighbour.

A distance has the bits that `rows.norms` gives it, and a key as in `best`. Most tests spare themselves the root and
the scaling, and compare a *measure*: the sum of squares at p = 2, the distance itself at p = 1 and inf, and the largest
difference at any other p. Rounding keeps the order of its operands, so a box's measure is at most that of any row in
it, with no margin. That matters: where a million rows tie, only an exact bound lets their indices rule them out.
"""

# Triton grows tuples in unrolled loops, which mypy cannot type.
# mypy: disable-error-code="assignment, var-annotated"

from typing import NamedTuple

import triton
import triton.language as tl

from tritongrad._ops.distances.kernels import terms
from tritongrad._ops.neighbours.kernels import best
from tritongrad._ops.neighbours.kernels.tree import Boxes

SMALL, LARGE = tl.constexpr(2.0**-28), tl.constexpr(2.0**47)
"""A Euclidean distance between these was taken without scaling."""


class Limits(NamedTuple):
    """What the row to beat says of measures, as unsigned bits."""

    nearer: tl.tensor
    """Any row that is nearer has a lower measure than this ..."""
    as_near: tl.tensor
    """... and any that is as near, than this."""
    tight: tl.tensor
    """Whether no other row has. If not, `nearer` is 0."""
    number: tl.tensor
    """A row with a lower index than this needs only be as near."""


@triton.constexpr_function
def _measures_exactly(method: str) -> bool:
    return method in ("square", "squared", "sum", "max")


@triton.constexpr_function
def _margin(method: str) -> int:
    """How many units in the last place cover the errors of two distances."""
    return 32 if method == "square" else 1024


@triton.jit
def comes_before(key: tl.tensor, number: tl.tensor, other_key: tl.tensor, other_number: tl.tensor) -> tl.tensor:
    """For numbers that are not negative."""
    if key.dtype == tl.int64:
        before = (key < other_key) | ((key == other_key) & (number < other_number))
    else:  # two instructions in place of three
        own = (key.to(tl.int64) << 32) | number.to(tl.uint32).to(tl.int64)
        before = own < ((other_key.to(tl.int64) << 32) | other_number.to(tl.uint32).to(tl.int64))
    return before


@triton.jit
def _accumulated(differences: tl.tuple, p: tl.tensor, METHOD: tl.constexpr) -> tl.tuple:
    total = tl.full(differences[0].shape, 0, differences[0].dtype)
    peak, total = total, total + terms.opaque_zero(p)
    for axis in tl.static_range(len(differences)):
        peak, total = terms.accumulate(peak, total, tl.abs(differences[axis]), p, METHOD)
    return peak, total


@triton.jit
def measure(differences: tl.tuple, p: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    real_p = tl.full((), p, SPEC.real)
    if SPEC.method == "max" or not _measures_exactly(SPEC.method):
        result = _accumulated(differences, real_p, "max")[0]
    else:
        result = _accumulated(differences, real_p, SPEC.method)[1]
    return best.as_bits(result)


@triton.jit
def distance_key(differences: tl.tuple, p: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    real_p = tl.full((), p, SPEC.real)
    scale, total = _accumulated(differences, real_p, SPEC.method)
    if terms.is_scaled(SPEC.method):
        scale = terms.scale_for(scale, real_p, SPEC.method)
        if tl.max((scale != 1).to(tl.int32)) > 0:
            total = _accumulated([tl.abs(each) / scale for each in differences], real_p, SPEC.method)[1]
    return best.key_of(best.as_bits(terms.root(scale, total, tl.full((), p, tl.float64), SPEC.method)))


@triton.jit
def _above_product(a: tl.tensor, b: tl.tensor, REAL: tl.constexpr) -> tl.tensor:
    """The bits of the least float above the exact product of the floats with these bits."""
    a, b = a.to(REAL, bitcast=True), b.to(REAL, bitcast=True)
    bits = best.as_bits(a * b)
    return bits + (tl.fma(a, b, -(a * b)) >= 0).to(bits.dtype)


@triton.jit
def limits_for(key: tl.tensor, number: tl.tensor, SPEC: tl.constexpr) -> Limits:
    """The limits of the row with this `key` and `number`. Every measure is below those of no key."""
    distance = key.to(SPEC.real, bitcast=True)
    bits, unbounded = best.as_bits(distance), key == best.no_key(key.dtype)
    everything = tl.zeros_like(bits) - 1
    if SPEC.method == "square":
        # A root rounds to r or less iff its square is at most r times the float after r.
        tight = (distance > SMALL) & (distance < LARGE)
        nearer = tl.where(tight, _above_product(bits - 1, bits, SPEC.real), 0)
        tiny = tl.where(key == 0, 1, best.as_bits(tl.full(key.shape, 4 * SMALL * SMALL, SPEC.real)))
        as_near = tl.where(tight, _above_product(bits, bits + 1, SPEC.real), tiny)
        as_near, tight = tl.where(distance < LARGE, as_near, everything), tight | (key == 0)
    else:
        finite = distance < terms.INF
        tight = finite & _measures_exactly(SPEC.method)
        nearer = tl.where(tight, bits, 0)
        as_near = tl.where(finite, bits + tl.where(tight, 1, _margin(SPEC.method)).to(bits.dtype), everything)
    return Limits(
        tl.where(unbounded, everything, nearer), as_near, tight | unbounded, tl.where(tight, number, best.LAST)
    )


@triton.jit
def box_measures(point: tl.tuple, boxes: Boxes, p: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """From each point to a row of `boxes`."""
    KEY: tl.constexpr = best.key_type(SPEC.real)
    gaps = ()
    for axis in tl.static_range(len(point)):
        # Floats that are not negative order as integers do, of which recent cards take such a maximum in one step.
        below = (boxes.lower[axis] - point[axis][:, None]).to(KEY, bitcast=True)
        above = (point[axis][:, None] - boxes.upper[axis]).to(KEY, bitcast=True)
        gaps += (tl.maximum(tl.maximum(below, above), 0).to(SPEC.real, bitcast=True),)
    return measure(gaps, p, SPEC)


@triton.jit
def box_key(point: tl.tuple, box: Boxes, p: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """No row of the `box` has a lower key. It serves where limits are not tight: any p or scale, inf and NaN."""
    near, far, flat = (), (), tl.full(box.first.shape, True, tl.int1)
    for axis in tl.static_range(len(point)):
        lower, upper = box.lower[axis], box.upper[axis]
        # As bits, a minimum passes over the NaN of inf - inf, and a maximum keeps it.
        below, above = best.as_bits(tl.abs(point[axis] - lower)), best.as_bits(tl.abs(point[axis] - upper))
        gap = tl.minimum(below, above).to(SPEC.real, bitcast=True)
        gap = tl.where((lower < point[axis]) & (point[axis] < upper), 0.0, gap)
        near += (tl.where(lower <= upper, gap, float("nan")),)
        far += (tl.maximum(below, above).to(SPEC.real, bitcast=True),)
        flat &= near[axis] == far[axis]
    keys = distance_key(near, p, SPEC)
    if terms.is_scaled(SPEC.method):
        # Scaling and powers are approximate, so they may not keep the order. They do where all rows have the same
        # differences, and at p = 2 where all have the same scale.
        real_p = tl.full((), p, SPEC.real)
        least, most = _accumulated(near, real_p, "max")[0], _accumulated(far, real_p, "max")[0]
        exact = flat | ~(least < terms.INF)
        if SPEC.method == "square":
            same = terms.scale_for(least, real_p, SPEC.method) == terms.scale_for(most, real_p, SPEC.method)
            exact |= same & (most < terms.INF)
        keys = tl.where(exact, keys, tl.maximum(keys - _margin(SPEC.method), 0))
    return keys
