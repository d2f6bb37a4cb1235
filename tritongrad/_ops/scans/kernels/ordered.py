"""Running sums that never fall at a positive term and stay level at a zero, as a serial sum does. Samplers search them.

Rounding is monotone, so a stretch keeps that order when one number is added to all of its sums. It joins the stretch
before it in order if that number is the very last sum of that stretch, to the bit. So stretches are joined in pairs
(Sklansky's scan), and each sum takes the totals before it one by one, from the nearest stretch outwards.

A sum is a state of `states`: one word, and with resets their flag. Any other op that joins in this way stays level at
its identity, as a product does at a 1.
"""

import triton
import triton.language as tl

from tritongrad._ops.scans.kernels.states import choose, join


@triton.jit
def _bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int64 if x.dtype == tl.float64 else tl.int32, bitcast=True)


@triton.jit
def _from_partner(x: tl.tensor, APART: tl.constexpr) -> tl.tensor:
    """x[:, group ^ APART, :] for every group. Within a warp it is one shuffle."""
    pairs = tl.reshape(_bits(x), (x.shape[0], x.shape[1] // (2 * APART), 2, APART, x.shape[2]))
    return tl.reshape(pairs ^ tl.xor_sum(pairs, 2, keep_dims=True), x.shape).to(x.dtype, bitcast=True)


@triton.jit
def join_groups(sums: tl.tuple, total: tl.tuple, start: tl.tuple, APART: tl.constexpr, OP: tl.constexpr) -> tl.tuple:
    """From sums within stretches of APART groups, and each stretch's `total`, to the same for the whole tile.

    `start` is the sum of nothing.
    """
    if APART < total[0].shape[1]:
        other = [_from_partner(word, APART) for word in total]
        second = (tl.arange(0, total[0].shape[1]) & APART != 0)[None, :, None]
        earlier = choose(second, other, start)
        if len(total) == 1:
            total = join(total, other, OP)
        else:
            total = join(choose(second, other, total), choose(second, total, other), OP)
        sums, total = join_groups([join(earlier, each, OP) for each in sums], total, start, 2 * APART, OP)
    return sums, total


@triton.jit
def between(within: tl.tuple, total: tl.tuple, before: tl.tuple, after: tl.tuple, OP: tl.constexpr) -> tl.tuple:
    """`before` and `within` joined, in a stretch whose own states end at `total` and the next starts from `after`.

    That was joined in another order, so it may be a rounding away from `before` and `total`. The states end on it.
    """
    if OP.order == "sum":
        state = _sum_between(within, total, before, after)
    else:
        ended = _bits(within[0]) == _bits(total[0])
        for word in tl.static_range(1, len(within)):
            ended &= within[word] == total[word]
        state = choose(ended, after, join(before, within, OP))
    return state


@triton.jit
def _sum_between(within: tl.tuple, total: tl.tuple, before: tl.tuple, after: tl.tuple) -> tl.tuple:
    """Sums are also kept on their side of `after`. A stretch with a reset ends on its own total, and needs neither."""
    own, end = within[0], after[0]
    joined = before[0] + own
    last = tl.where(end == end, total[0], end)  # a NaN from a later element must not reach these sums
    if len(within) > 1:
        last = tl.where(total[1] != 0, float("nan"), last)
    joined = tl.where(own <= last, tl.minimum(joined, end, propagate_nan=tl.PropagateNan.ALL), joined)
    joined = tl.where(own >= last, tl.maximum(joined, end, propagate_nan=tl.PropagateNan.ALL), joined)
    return (joined,) if len(within) == 1 else (tl.where(within[1] != 0, own, joined), before[1] | within[1])
