"""Each scan as an operator for the engine: how an element enters, how states combine, and what is written."""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tritongrad._runtime.checks import precise
from tritongrad._runtime.tiles import convert, log1p, upper_half


class Read(NamedTuple):
    input: int
    ahead: int = 0
    """Steps in the direction of the scan."""
    past_ends: int = 0


class Operator(NamedTuple):
    enter: Any
    combine: Any
    leave: Any
    start: tuple[float, ...]
    state: tuple[Any, ...]
    """The dtype of each word. None is that of positions."""
    reads: tuple[Read, ...] = (Read(0),)
    costly: bool = False
    """Whether combining takes fp64 or an exponential."""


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
    best, at = state
    if values[0].dtype == tl.bfloat16:
        best = upper_half(best)
    return best, at, (at == position).to(tl.uint8)


def _extremum(dtype: torch.dtype, largest: bool) -> Operator:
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


def _segment_sum(dtype: torch.dtype) -> Operator:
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


def _sum(dtype: torch.dtype) -> Operator:
    return Operator(_enter_sum, _add, _leave_sum, (0,), (precise(dtype),))


# cumprod. A parallel scan multiplies stretches that start anywhere, and those can overflow where no prefix does. So it
# works in fp64, and NaN without an inf or NaN in the input, which the second word notes, is zero times an overflow.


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


def _product(dtype: torch.dtype) -> Operator:
    return Operator(
        _enter_product, _combine_products, _leave_product, (1, 0), (torch.float64, torch.int32), costly=True
    )


# Its gradient, from (gradient, x, result), is result[i - 1] * s[i], where s[i] = gradient[i] + x[i + 1] * s[i + 1].
# Nothing is divided by x, so zeros need no special case.


@triton.jit
def _times(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """a * b, where a zero absorbs an overflow."""
    product = a * b
    return tl.where((product != product) & ((a == a) & (b == b)), 0.0, product)


@triton.jit
def _enter_recurrence(values: tl.tuple, position: tl.tensor, STATE: tl.constexpr) -> tl.tuple:
    return convert(values[1], tl.float64), convert(values[0], tl.float64)


@triton.jit
def _combine_recurrences(gain: tl.tensor, total: tl.tensor, later_gain: tl.tensor, later: tl.tensor) -> tl.tuple:
    return _times(gain, later_gain), later + _times(later_gain, total)


@triton.jit
def _leave_recurrence(state: tl.tuple, values: tl.tuple, position: tl.tensor) -> tl.tuple:
    return (_times(convert(values[2], tl.float64), state[1]),)


def _product_gradient(dtype: torch.dtype) -> Operator:
    reads = (Read(0), Read(1, -1), Read(2, 1, past_ends=1))
    return Operator(
        _enter_recurrence, _combine_recurrences, _leave_recurrence, (1, 0), (torch.float64,) * 2, reads, True
    )


# logcumsumexp: the state (peak, rest) stands for exp(peak) * (1 + rest), which needs one exp a step and no log.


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
    result = state[0] + log1p(state[1])
    return result, result


def _log_sum(dtype: torch.dtype) -> Operator:
    state = (precise(dtype),) * 2
    return Operator(_enter_exponential, _combine_exponentials, _leave_exponential, (-math.inf, 0), state, costly=True)


# Its gradient, from (gradient, x, result), is the sum over j >= i of gradient[j] * exp(x[i] - result[j]). The state is
# that sum with result[i] for x[i]. Results never fall, so no exponent is positive.


@triton.jit
def _enter_weighted(values: tl.tuple, position: tl.tensor, STATE: tl.constexpr) -> tl.tuple:
    return convert(values[2], STATE[0]), convert(values[0], STATE[0])


@triton.jit
def _combine_weighted(level: tl.tensor, total: tl.tensor, later_level: tl.tensor, later: tl.tensor) -> tl.tuple:
    return later_level, later + total * tl.where(level == later_level, 1.0, tl.exp(later_level - level))


@triton.jit
def _leave_weighted(state: tl.tuple, values: tl.tuple, position: tl.tensor) -> tl.tuple:
    x = convert(values[1], state[0].dtype)
    return (tl.where(x == float("-inf"), 0.0, state[1] * tl.exp(x - state[0])),)


def _log_sum_gradient(dtype: torch.dtype) -> Operator:
    state, reads = (precise(dtype),) * 2, (Read(0), Read(1), Read(2))
    return Operator(_enter_weighted, _combine_weighted, _leave_weighted, (math.inf, 0), state, reads, True)


OPERATORS = {
    "cummax": lambda dtype: _extremum(dtype, True),
    "cummin": lambda dtype: _extremum(dtype, False),
    "segment_sum": _segment_sum,
    "cumsum": _sum,
    "cumprod": _product,
    "cumprod_backward": _product_gradient,
    "logcumsumexp": _log_sum,
    "logcumsumexp_backward": _log_sum_gradient,
}
"""Each makes the operator for the widest dtype among a scan's floating-point operands."""
