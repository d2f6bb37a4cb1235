"""Each scan as an operator for the engine: how an element enters, how states combine, and what is written.

Each public function makes an operator for the widest dtype among a scan's floating-point operands. See also `affine`.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tritongrad._launch.tiles import convert, log1p, small_expm1, upper_half
from tritongrad._routing.checks import precise
from tritongrad._scans import unbounded
from tritongrad._scans.tiling import Kind


class Read(NamedTuple):
    input: int
    ahead: int = 0
    """Steps in the direction of the scan."""
    past_ends: int = 0
    outside: bool = False
    """Whether the input is one step that lies past the ends. The read then finds 0 everywhere else."""


class Operator(NamedTuple):
    enter: Any
    combine: Any
    leave: Any
    start: tuple[float, ...]
    state: tuple[Any, ...]
    """The dtype of each word. None is that of positions."""
    reads: tuple[Read, ...] = (Read(0),)
    kind: Kind = "light"
    advance: Any = None
    exclusive: int = 0
    """How many of the leading results leave their own step out."""
    resets: int = 0
    """How many of the last reads are flags of resets. If any, the last word is the engine's."""

    def with_resets(self, input: int, backward: bool) -> "Operator":
        """Starting afresh where that input is set. A gradient runs the other way, so it does so one step later."""
        own, following = Read(input, -backward), Read(input, 1 - backward)
        flags = (following, own) if any(read.ahead == 1 for read in self.reads) else (own,)
        start, state = (*self.start, 0), (*self.state, torch.int32)
        return self._replace(start=start, state=state, reads=self.reads + flags, resets=len(flags))


# cummax and cummin: the state is the best value and its position.


@triton.jit
def _enter_extremum(values: tl.tuple, position: tl.tensor, STATE: tl.constexpr) -> tl.tuple:
    return convert(values[0], STATE[0]), position


@triton.jit
def _later_wins(best: tl.tensor, at: tl.tensor, x: tl.tensor, position: tl.tensor, beats: tl.tensor) -> tl.tuple:
    # Selecting, unlike max(), keeps the later zero's sign and the later NaN's payload, as torch does.
    takes_over = beats | (x != x)
    return tl.where(takes_over, x, best), tl.where(takes_over, position, at)


@triton.jit
def _combine_max(best: tl.tensor, at: tl.tensor, x: tl.tensor, position: tl.tensor) -> tl.tuple:
    return _later_wins(best, at, x, position, x >= best)


@triton.jit
def _combine_min(best: tl.tensor, at: tl.tensor, x: tl.tensor, position: tl.tensor) -> tl.tuple:
    return _later_wins(best, at, x, position, x <= best)


@triton.jit
def _leave_extremum(state: tl.tuple, values: tl.tuple, position: tl.tensor) -> tl.tuple:
    best, at = state[:2]
    if values[0].dtype == tl.bfloat16:
        best = upper_half(best)
    return best, at, (at == position).to(tl.uint8)


def extremum(dtype: torch.dtype, largest: bool) -> Operator:
    if dtype.is_floating_point:
        value, start = torch.float32 if dtype == torch.bfloat16 else dtype, -math.inf if largest else math.inf
    else:
        value = torch.promote_types(dtype, torch.int32)
        start = torch.iinfo(value).min if largest else torch.iinfo(value).max
    combine = _combine_max if largest else _combine_min
    return Operator(_enter_extremum, combine, _leave_extremum, (start, 0), (value, None))


# Their gradient, from (gradient, record flags): each record takes the sum up to the next record. A difference of
# prefix sums would be simpler, and would lose small gradients behind a large one.


@triton.jit
def _enter_segment(values: tl.tuple, position: tl.tensor, STATE: tl.constexpr) -> tl.tuple:
    return convert(values[0], STATE[0]), values[2].to(tl.int32)


@triton.jit
def _combine_segments(total: tl.tensor, cut: tl.tensor, later: tl.tensor, later_cut: tl.tensor) -> tl.tuple:
    return tl.where(later_cut != 0, later, total + later), cut | later_cut


@triton.jit
def _leave_segment(state: tl.tuple, values: tl.tuple, position: tl.tensor) -> tl.tuple:
    return (tl.where(values[1] != 0, state[0], 0.0),)


def segment_sum(dtype: torch.dtype) -> Operator:
    state = (precise(dtype), torch.int32)
    return Operator(_enter_segment, _combine_segments, _leave_segment, (0, 0), state, (Read(0), Read(1), Read(1, -1)))


# cumsum, which is its own gradient in the other direction.


@triton.jit
def _enter_sum(values: tl.tuple, position: tl.tensor, STATE: tl.constexpr) -> tl.tuple:
    return (convert(values[0], STATE[0]),)


@triton.jit
def _add(total: tl.tensor, later: tl.tensor) -> tl.tensor:
    return total + later


@triton.jit
def _leave_sum(state: tl.tuple, values: tl.tuple, position: tl.tensor) -> tl.tuple:
    return state


def running_sum(dtype: torch.dtype, exclusive: bool) -> Operator:
    return Operator(_enter_sum, _add, _leave_sum, (0,), (precise(dtype),), kind="ordered", exclusive=exclusive)


# cumprod. A parallel scan multiplies stretches that start anywhere, and those can overflow where no prefix does. So
# narrower types work in fp64, where a NaN without an inf or NaN in the input, which the second word notes, is zero
# times an overflow. fp64 itself works in `unbounded`.


@triton.jit
def _enter_product(values: tl.tuple, position: tl.tensor, STATE: tl.constexpr) -> tl.tuple:
    x = convert(values[0], tl.float64)
    return x, 1 - (tl.abs(x) < float("inf")).to(tl.int32)


@triton.jit
def _combine_products(product: tl.tensor, wild: tl.tensor, later: tl.tensor, later_wild: tl.tensor) -> tl.tuple:
    return product * later, wild | later_wild


@triton.jit
def _leave_product(state: tl.tuple, values: tl.tuple, position: tl.tensor) -> tl.tuple:
    product = tl.where((state[0] != state[0]) & (state[1] == 0), 0.0, state[0])
    return product, product


@triton.jit
def _enter_unbounded(values: tl.tuple, position: tl.tensor, STATE: tl.constexpr) -> tl.tuple:
    return unbounded.of(convert(values[0], tl.float64))


@triton.jit
def _combine_unbounded(
    product: tl.tensor, exponent: tl.tensor, later: tl.tensor, later_exponent: tl.tensor
) -> tl.tuple:
    return unbounded.normalised(product * later, exponent + later_exponent)


@triton.jit
def _leave_unbounded(state: tl.tuple, values: tl.tuple, position: tl.tensor) -> tl.tuple:
    return (unbounded.rounded(*state[:2]),)


def product(dtype: torch.dtype, exclusive: bool) -> Operator:
    if dtype == torch.float64:
        functions = _enter_unbounded, _combine_unbounded, _leave_unbounded
    else:
        functions = _enter_product, _combine_products, _leave_product
    return Operator(*functions, (1, 0), (torch.float64, torch.int32), kind="costly", exclusive=2 * exclusive)


# Its gradient, from (gradient, x, result), is result[i - 1] * s[i], where s[i] = gradient[i] + x[i + 1] * s[i + 1].
# Nothing is divided by x, so zeros need no special case. An exclusive product's is result[i] * t[i + 1], where
# t[i] = gradient[i] + x[i] * t[i + 1].


@triton.jit
def _times(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """a * b, where a zero absorbs an overflow, and the NaN that two of opposite signs add up to."""
    return tl.where(b == 0, 0.0, a) * tl.where(a == 0, 0.0, b)


@triton.jit
def _enter_recurrence(values: tl.tuple, position: tl.tensor, STATE: tl.constexpr) -> tl.tuple:
    return convert(values[1], tl.float64), convert(values[0], tl.float64)


@triton.jit
def _combine_recurrences(gain: tl.tensor, total: tl.tensor, later_gain: tl.tensor, later: tl.tensor) -> tl.tuple:
    return _times(gain, later_gain), later + _times(later_gain, total)


@triton.jit
def _leave_recurrence(state: tl.tuple, values: tl.tuple, position: tl.tensor) -> tl.tuple:
    return (_times(convert(values[2], tl.float64), state[1]),)


@triton.jit
def _enter_unbounded_recurrence(values: tl.tuple, position: tl.tensor, STATE: tl.constexpr) -> tl.tuple:
    gain, total = unbounded.of(convert(values[1], tl.float64)), unbounded.of(convert(values[0], tl.float64))
    return gain[0], gain[1], total[0], total[1]


@triton.jit
def _combine_unbounded_recurrences(
    gain: tl.tensor,
    gain_exponent: tl.tensor,
    total: tl.tensor,
    exponent: tl.tensor,
    later_gain: tl.tensor,
    later_gain_exponent: tl.tensor,
    later: tl.tensor,
    later_exponent: tl.tensor,
) -> tl.tuple:
    gain, gain_exponent = unbounded.normalised(_times(gain, later_gain), gain_exponent + later_gain_exponent)
    total, exponent = unbounded.plus(_times(total, later_gain), exponent + later_gain_exponent, later, later_exponent)
    return gain, gain_exponent, total, exponent


@triton.jit
def _leave_unbounded_recurrence(state: tl.tuple, values: tl.tuple, position: tl.tensor) -> tl.tuple:
    before, exponent = unbounded.of(convert(values[2], tl.float64))
    return (unbounded.rounded(_times(before, state[2]), exponent + state[3]),)


def product_gradient(dtype: torch.dtype, exclusive: bool) -> Operator:
    reads = (Read(0), Read(1), Read(2)) if exclusive else (Read(0), Read(1, -1), Read(2, 1, past_ends=1))
    if dtype == torch.float64:
        functions = _enter_unbounded_recurrence, _combine_unbounded_recurrences, _leave_unbounded_recurrence
        start, state = (1, 0, 0, unbounded.OF_ZERO.value), (torch.float64, torch.int32) * 2
        return Operator(*functions, start, state, reads, "costly", exclusive=exclusive)
    functions = _enter_recurrence, _combine_recurrences, _leave_recurrence
    return Operator(*functions, (1, 0), (torch.float64,) * 2, reads, "costly", exclusive=exclusive)


# logcumsumexp: the state (peak, rest) stands for exp(peak) * (1 + rest), which needs one exp a step and no log.
#
# Beside the result it writes the log of each element's share of the sum so far. Backward could not take that from the
# result, which at 1e8 is rounded to a multiple of 8.


@triton.jit
def _enter_exponential(values: tl.tuple, position: tl.tensor, STATE: tl.constexpr) -> tl.tuple:
    x = convert(values[0], STATE[0])
    return x, tl.zeros_like(x)


@triton.jit
def _combine_exponentials(peak: tl.tensor, rest: tl.tensor, later: tl.tensor, later_rest: tl.tensor) -> tl.tuple:
    ratio = tl.where(peak == later, 1.0, tl.exp(-tl.abs(peak - later)))  # equal infinities have no difference
    stays = peak > later
    lesser = tl.where(stays, later_rest, rest)
    return tl.where(stays, peak, later), tl.where(stays, rest, later_rest) + (lesser * ratio + ratio)


@triton.jit
def _leave_exponential(state: tl.tuple, values: tl.tuple, position: tl.tensor) -> tl.tuple:
    peak, rest = state[:2]
    x, above = convert(values[0], peak.dtype), log1p(rest)
    return peak + above, tl.where(x == float("-inf"), x, tl.where(x == peak, 0.0, x - peak) - above)


def log_sum(dtype: torch.dtype, exclusive: bool) -> Operator:
    functions, state = (_enter_exponential, _combine_exponentials, _leave_exponential), (precise(dtype),) * 2
    return Operator(*functions, (-math.inf, 0), state, kind="costly", exclusive=exclusive)


# Its gradient, from (gradient, log-shares), is share[i] * s[i], where s[i] = gradient[i] + remainder[i + 1] * s[i + 1].
# The remainder, 1 - share, is what an element leaves to the earlier ones. Only the smaller of the two keeps its digits,
# so one word packs them: the share itself or, if negative, share - 1. The state is that word for a stretch, and its s.


@triton.jit
def _packed(log_share: tl.tensor) -> tl.tensor:
    near_one = (log_share > -0.25) & (log_share < 0)
    return tl.where(near_one, small_expm1(log_share), tl.exp(log_share))


@triton.jit
def _remainder(packed: tl.tensor) -> tl.tensor:
    return tl.where(packed < 0, 0.0, 1.0) - packed


@triton.jit
def _enter_shared(values: tl.tuple, position: tl.tensor, STATE: tl.constexpr) -> tl.tuple:
    return _packed(convert(values[2], STATE[0])), convert(values[0], STATE[0])


@triton.jit
def _combine_shared(packed: tl.tensor, total: tl.tensor, later_packed: tl.tensor, later: tl.tensor) -> tl.tuple:
    remainder = _remainder(packed) * _remainder(later_packed)
    share = packed + _remainder(packed) * later_packed
    packed = tl.where(remainder < 0.5, tl.where(remainder > 0, -remainder, 1.0), share)
    return packed, later + _remainder(later_packed) * total


@triton.jit
def _leave_shared(state: tl.tuple, values: tl.tuple, position: tl.tensor) -> tl.tuple:
    log_share = convert(values[1], state[1].dtype)
    return (tl.where(log_share == float("-inf"), 0.0, tl.exp(log_share) * state[1]),)


# An exclusive sum's gradient is share[i] * t[i + 1], where t[i] = gradient[i] + remainder[i] * t[i + 1]. The last
# element is in no result, so its share must not count even if it is NaN.


@triton.jit
def _combine_shared_but_last(
    packed: tl.tensor, total: tl.tensor, later_packed: tl.tensor, later: tl.tensor
) -> tl.tuple:
    packed, joined = _combine_shared(packed, total, later_packed, later)
    return packed, tl.where(total == 0, later, joined)


@triton.jit
def _leave_shared_but_last(state: tl.tuple, values: tl.tuple, position: tl.tensor) -> tl.tuple:
    return (tl.where(state[1] == 0, 0.0, _leave_shared(state, values, position)[0]),)


def log_sum_gradient(dtype: torch.dtype, exclusive: bool) -> Operator:
    state, reads = (precise(dtype),) * 2, (Read(0), Read(1), Read(1, 0 if exclusive else -1))
    functions = (_combine_shared_but_last, _leave_shared_but_last) if exclusive else (_combine_shared, _leave_shared)
    return Operator(_enter_shared, *functions, (0, 0), state, reads, "costly", exclusive=exclusive)
