"""Each scan as an operator for the engine: how an element enters, how states combine, and what is written.

Each public function makes an operator for the widest dtype among a scan's floating-point operands. See also `affine`.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import torch
import triton
import triton.language as tl

from tritongrad._core.checks import precise
from tritongrad._core.tiles import convert, log1p, triton_type, upper_half
from tritongrad._ops.scans.kernels import states, unbounded
from tritongrad._ops.scans.plan.tiling import Workload


class Read(NamedTuple):
    input: int
    ahead: int = 0
    """Steps in the direction of the scan."""
    past_ends: int = 0
    outside: bool = False
    """Whether the input is one step that lies past the ends. The read then finds 0 everywhere else."""
    conjugate: bool = False


@dataclass(frozen=True)
class Operator:
    """A scan's device functions and its state. The kernel takes it as one constant."""

    enter: Any
    """(values, position, the dtype of the first word): the state of one step."""
    combine: Any
    leave: Any
    start: tuple[float, ...]
    """The identity of `combine`."""
    state: tuple[Any, ...]
    """The dtype of each word. None is that of positions."""
    reads: tuple[Read, ...] = (Read(0),)
    workload: Workload = "light"
    advance: Any = None
    exclusive: int = 0
    """A bit for each result that leaves its own step out."""
    resets: int = 0
    """How many of the last reads are flags of resets. If any, the last word is the engine's."""
    order: Literal["any", "level", "sum"] = "any"
    """What `ordered` keeps of a serial scan: that it stays level at the identity, or all of a sum's order."""
    highest: "Operator | None" = None
    """A running maximum, by which the first result never falls, and stays level at a value of -inf."""
    fallback: "Operator | None" = None
    """The same scan for `serial`. Without a `doubt`, the last of `leave`'s results says where it is needed."""
    doubt: Any = None
    """(states, steps, next): whether a run, walked by `advance`, ended far from where the next one starts."""
    looks_ahead: bool = False
    """Whether, in `serial`, `leave` needs the last state of the stretch."""

    @property
    def types(self) -> tuple[tl.dtype, ...]:
        return tuple(map(triton_type, self.state))

    @property
    def words(self) -> int:
        """How many the state has, without that of the resets."""
        return len(self.combine.arg_names) // 2 if self.combine else len(self.state) - (self.resets > 0)

    @property
    def flat(self) -> Any:
        """`states.join` with each word as an argument of its own, for Triton's scan."""
        return self.combine if self.words == len(self.state) else states.with_resets(self.combine, self.words)

    @property
    def cache_key(self) -> str:
        """Triton keys its disk cache by this, so that a changed function is compiled again."""
        return " ".join(getattr(each, "cache_key", None) or str(each) for each in (*vars(self).values(), self.flat))

    def with_resets(self, input: int, backward: bool) -> "Operator":
        """Starting afresh where that input is set. A gradient runs the other way, so it does so one step later."""
        own, following = Read(input, -backward), Read(input, 1 - backward)
        flags = (following, own) if any(read.ahead == 1 for read in self.reads) else (own,)
        start, state = (*self.start, 0), (*self.state, torch.int32)
        fallback = self.fallback and self.fallback.with_resets(input, backward)
        return replace(self, start=start, state=state, reads=self.reads + flags, resets=len(flags), fallback=fallback)


# cummax and cummin: the state is the best value and its position.


@triton.jit
def _enter_extremum(values: tl.tuple, position: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    return convert(values[0], DTYPE), position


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
def _enter_segment(values: tl.tuple, position: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    return convert(values[0], DTYPE), values[2].to(tl.int32)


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
def _enter_sum(values: tl.tuple, position: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    return (convert(values[0], DTYPE),)


@triton.jit
def _add(total: tl.tensor, later: tl.tensor) -> tl.tensor:
    return total + later


@triton.jit
def _leave_sum(state: tl.tuple, values: tl.tuple, position: tl.tensor) -> tl.tuple:
    return state


def running_sum(dtype: torch.dtype, exclusive: bool) -> Operator:
    state = (precise(dtype),)
    return Operator(
        _enter_sum, _add, _leave_sum, (0,), state, workload="ordered", exclusive=int(exclusive), order="sum"
    )


# The running maximum alone, for `Operator.highest`.


@triton.jit
def _higher(best: tl.tensor, later: tl.tensor) -> tl.tensor:
    return tl.maximum(best, later, propagate_nan=tl.PropagateNan.ALL)


def running_max(dtype: torch.dtype) -> Operator:
    return Operator(_enter_sum, _higher, _leave_sum, (-math.inf,), (precise(dtype),), workload="ordered", order="level")


# cumprod. A parallel scan multiplies stretches that start anywhere, and those can overflow where no prefix does. So
# narrower types work in fp64, and doubt a result that is not finite. fp64 itself works in `unbounded`.


@triton.jit
def _is_wild(x: tl.tensor) -> tl.tensor:
    return ~(tl.abs(x) < float("inf"))


@triton.jit
def _multiply(product: tl.tensor, later: tl.tensor) -> tl.tensor:
    return product * later


@triton.jit
def _leave_product(state: tl.tuple, values: tl.tuple, position: tl.tensor) -> tl.tuple:
    product = state[0].to(tl.float32)
    return product, product, _is_wild(product)


@triton.jit
def _enter_unbounded(values: tl.tuple, position: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    return unbounded.of(convert(values[0], tl.float64))


@triton.jit
def _combine_unbounded(
    product: tl.tensor, exponent: tl.tensor, later: tl.tensor, later_exponent: tl.tensor
) -> tl.tuple:
    return unbounded.normalised(product * later, exponent + later_exponent)


@triton.jit
def _leave_unbounded(state: tl.tuple, values: tl.tuple, position: tl.tensor) -> tl.tuple:
    product = unbounded.rounded(*state[:2])
    return product, product


def product(dtype: torch.dtype, exclusive: bool) -> Operator:
    functions, state = (_enter_unbounded, _combine_unbounded, _leave_unbounded), (torch.float64, torch.int32)
    exact = Operator(*functions, (1, 0), state, workload="costly", exclusive=-exclusive, order="level")
    if dtype == torch.float64:
        return exact
    return replace(
        exact, enter=_enter_sum, combine=_multiply, leave=_leave_product, start=(1,), state=state[:1], fallback=exact
    )


# Its gradient, from (gradient, x, result), is result[i - 1] * s[i], where s[i] = gradient[i] + x[i + 1] * s[i + 1].
# Nothing is divided by x, so zeros need no special case. An exclusive product's is result[i] * t[i + 1], where
# t[i] = gradient[i] + x[i] * t[i + 1].
#
# A saved result that underflowed is doubted if s is large enough to bring it back into range. So is one beside an s
# that is about to underflow itself, since the factors before it may undo that.


@triton.jit
def _times(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """a * b, where a zero absorbs an overflow, and the NaN that two of opposite signs add up to."""
    return tl.where(b == 0, 0.0, a) * tl.where(a == 0, 0.0, b)


@triton.jit
def _enter_recurrence(values: tl.tuple, position: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    return convert(values[1], tl.float64), convert(values[0], tl.float64)


@triton.jit
def _combine_recurrences(gain: tl.tensor, total: tl.tensor, later_gain: tl.tensor, later: tl.tensor) -> tl.tuple:
    return gain * later_gain, later + later_gain * total


@triton.jit
def _leave_recurrence(state: tl.tuple, values: tl.tuple, position: tl.tensor) -> tl.tuple:
    gradient, size = (convert(values[2], tl.float64) * state[1]).to(tl.float32), tl.abs(state[1])
    extreme = (size > 2.0**24) | ((size < tl.full((), 2.0**-700, tl.float64)) & (size > 0))
    return gradient, _is_wild(gradient) | ((tl.abs(values[2]) < 2.0**-126) & extreme)


@triton.jit
def _enter_unbounded_recurrence(values: tl.tuple, position: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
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
    lost = (exponent < -1022) & (state[3] > 53)
    return unbounded.rounded(_times(before, state[2]), exponent + state[3]), lost | _is_wild(before)


# The fallback does without the saved result, unless a zero, inf or NaN made it. Beside s, its state has the product
# of the other factors from the far end, and a count of those three. A prefix is the whole product over that one.


@triton.jit
def _with_factor(product: tl.tensor, exponent: tl.tensor, singular: tl.tensor, value: tl.tensor) -> tl.tuple:
    x = convert(value, tl.float64)
    skipped = (x == 0) | _is_wild(x)
    factor, more = unbounded.of(tl.where(skipped, 1.0, x))
    product, exponent = unbounded.normalised(product * factor, exponent + more)
    return product, exponent, singular + skipped.to(tl.int32)


@triton.jit
def _enter_fallback(values: tl.tuple, position: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    total, exponent = unbounded.of(convert(values[0], tl.float64))
    none = tl.zeros_like(exponent)
    return (total, exponent) + _with_factor(tl.full(total.shape, 1, tl.float64), none, none, values[3])


@triton.jit
def _advance_fallback(state: tl.tuple, values: tl.tuple) -> tl.tuple:
    gain, gain_exponent, term, exponent = _enter_unbounded_recurrence(values, 0, 0)
    total = unbounded.plus(_times(state[0], gain), state[1] + gain_exponent, term, exponent)
    return total + _with_factor(state[2], state[3], state[4], values[3])


@triton.jit
def _leave_fallback(state: tl.tuple, values: tl.tuple, position: tl.tensor) -> tl.tuple:
    whole = values[4:]
    before = tl.where(whole[4] > state[4], convert(values[2], tl.float64), whole[2] / state[2])
    return (unbounded.rounded(_times(before, state[0]), whole[3] - state[3] + state[1]),)


@triton.jit
def _leave_fallback_but_last(state: tl.tuple, values: tl.tuple, position: tl.tensor) -> tl.tuple:
    return _leave_fallback(state[:2] + _with_factor(state[2], state[3], state[4], values[3]), values, position)


def product_gradient(dtype: torch.dtype, exclusive: bool) -> Operator:
    reads = (Read(0), Read(1), Read(2)) if exclusive else (Read(0), Read(1, -1), Read(2, 1, past_ends=1))
    zero, number = (0, unbounded.OF_ZERO.value), (torch.float64, torch.int32)
    functions = _enter_fallback, None, _leave_fallback_but_last if exclusive else _leave_fallback
    fallback = Operator(*functions, (*zero, 1, 0, 0), (*number * 2, torch.int32), (*reads, Read(1)), looks_ahead=True)
    fallback = replace(fallback, advance=_advance_fallback, exclusive=-exclusive)
    if dtype == torch.float64:
        functions = _enter_unbounded_recurrence, _combine_unbounded_recurrences, _leave_unbounded_recurrence
        return Operator(*functions, (1, 0, *zero), number * 2, reads, "costly", exclusive=-exclusive, fallback=fallback)
    functions = _enter_recurrence, _combine_recurrences, _leave_recurrence
    return Operator(*functions, (1, 0), (torch.float64,) * 2, reads, "costly", exclusive=-exclusive, fallback=fallback)


# logcumsumexp: the state (peak, rest) stands for exp(peak) * (1 + rest), which needs one exp a step and no log.
#
# Beside the result it writes each element's log-odds: the element minus the log-sum before it. Backward could not take
# that from the result, which at 1e8 is rounded to a multiple of 8.


@triton.jit
def _enter_exponential(values: tl.tuple, position: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    x = convert(values[0], DTYPE)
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
    highest = replace(running_max(dtype), exclusive=int(exclusive))
    start = -math.inf, 0
    return Operator(*functions, start, state, workload="costly ordered", exclusive=2 + exclusive, highest=highest)


# Its gradient, from (gradient, log-odds), is share[i] * s[i], where s[i] = gradient[i] + remainder[i + 1] * s[i + 1].
# The share is the sigmoid of the log-odds, and the remainder, 1 - share, is what an element leaves to the earlier ones.
#
# Each is applied as its square root, twice, since a huge gradient can make up for one that is below the dtype's range.
# A root near 1 would lose its digits, so one word packs either 1 - root or, if negative, -root. The state is that word
# for a stretch, and its s.


@triton.jit
def _roots(log_odds: tl.tensor) -> tl.tuple:
    """Those of the lesser and of the greater among the share and the remainder."""
    ratio = tl.exp(-0.5 * tl.abs(log_odds))
    greater = tl.rsqrt(1 + ratio * ratio)
    return ratio * greater, greater


@triton.jit
def _packed(log_odds: tl.tensor) -> tl.tensor:
    lesser, greater = _roots(log_odds)
    return tl.where(log_odds > 0, tl.where(lesser > 0, -lesser, 1.0), lesser * lesser / (1 + greater))


@triton.jit
def _root(packed: tl.tensor) -> tl.tensor:
    return tl.where(packed < 0, 0.0, 1.0) - packed


@triton.jit
def _enter_shared(values: tl.tuple, position: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    return _packed(convert(values[2], DTYPE)), convert(values[0], DTYPE)


@triton.jit
def _combine_shared(packed: tl.tensor, total: tl.tensor, later_packed: tl.tensor, later: tl.tensor) -> tl.tuple:
    root = _root(packed) * _root(later_packed)
    packed = tl.where(root < 0.75, tl.where(root > 0, -root, 1.0), packed + _root(packed) * later_packed)
    return packed, later + _root(later_packed) * (_root(later_packed) * total)


@triton.jit
def _leave_shared(state: tl.tuple, values: tl.tuple, position: tl.tensor) -> tl.tuple:
    log_odds = convert(values[1], state[1].dtype)
    lesser, greater = _roots(log_odds)
    root = tl.where(log_odds > 0, greater, lesser)
    return (tl.where(log_odds == float("-inf"), 0.0, root * (root * state[1])),)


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
    return Operator(_enter_shared, *functions, (0, 0), state, reads, "costly", exclusive=int(exclusive))


CUMULATIVE = {
    "cumsum": (running_sum, running_sum),
    "cumprod": (product, product_gradient),
    "logcumsumexp": (log_sum, log_sum_gradient),
}
"""What makes forward's operator and backward's, for each op of that name."""
