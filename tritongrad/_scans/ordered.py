"""Running sums that never fall at a positive term and stay level at a zero, as a serial sum does. Samplers search them.

Rounding is monotone, so a stretch keeps that order when one number is added to all of its sums. It joins the stretch
before it in order if that number is the very last sum of that stretch, to the bit. So stretches are joined in pairs
(Sklansky's scan), and each sum takes the totals before it one by one, from the nearest stretch outwards.
"""

import triton
import triton.language as tl


@triton.jit
def _from_partner(x: tl.tensor, APART: tl.constexpr) -> tl.tensor:
    """x[:, group ^ APART, :] for every group. Within a warp it is one shuffle."""
    bits = x.to(tl.int64 if x.dtype == tl.float64 else tl.int32, bitcast=True)
    pairs = tl.reshape(bits, (x.shape[0], x.shape[1] // (2 * APART), 2, APART, x.shape[2]))
    return tl.reshape(pairs ^ tl.xor_sum(pairs, 2, keep_dims=True), x.shape).to(x.dtype, bitcast=True)


@triton.jit
def join_groups(sums: tl.tuple, total: tl.tensor, APART: tl.constexpr) -> tl.tuple:
    """From sums within stretches of APART groups, and each stretch's `total`, to the same for the whole tile."""
    if APART < total.shape[1]:
        other = _from_partner(total, APART)
        earlier = tl.where((tl.arange(0, total.shape[1]) & APART != 0)[None, :, None], other, 0.0)
        sums, total = join_groups([earlier + each for each in sums], total + other, 2 * APART)
    return sums, total


@triton.jit
def between(within: tl.tensor, total: tl.tensor, before: tl.tensor, after: tl.tensor) -> tl.tensor:
    """`before` + `within`, in a stretch whose own sums end at `total` and whose successor starts from `after`.

    That was summed in another order, so it may be a rounding away from `before` + `total`. The sums are kept on their
    side of it, and end on it.
    """
    joined = before + within
    total = tl.where(after == after, total, after)  # a NaN from a later element must not reach these sums
    joined = tl.where(within <= total, tl.minimum(joined, after, propagate_nan=tl.PropagateNan.ALL), joined)
    return tl.where(within >= total, tl.maximum(joined, after, propagate_nan=tl.PropagateNan.ALL), joined)
