"""linear_scan as an operator for the engine. A stretch's state is its product of gates, and its value from zero.

A product's rounding error is the same in every stretch of like gates, so over a long memory it adds up where a loop's
averages out: at a gate of 0.9999, to tens of times the loop's error. So a third word carries what the product rounded
away. A half result is too coarse to show the difference, and goes without.

The product may leave the range that a loop's state stays in. So each run is checked: walked from the state before it,
it must end where the next one starts. If all do, the results are those of a loop.

The reads are the terms, the gates, for the gates' gradient the results, and then any initial state. See
`complex_affine` for the arithmetic of a complex result.
"""

from dataclasses import replace

import torch
import triton
import triton.language as tl

from tritongrad._core.tiles import convert
from tritongrad._ops.scans.kernels import complex_affine
from tritongrad._ops.scans.kernels.operators import Operator, Read
from tritongrad._ops.scans.reference.recurrence import state_dtype


@triton.jit
def _enter(values: tl.tuple, position: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    gate = convert(values[1], DTYPE)
    return gate, convert(values[0], DTYPE), tl.zeros_like(gate)


@triton.jit
def _enter_rough(values: tl.tuple, position: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    return _enter(values, position, DTYPE)[:2]


@triton.jit
def _advance(state: tl.tuple, values: tl.tuple) -> tl.tuple:
    gate = convert(values[1], state[0].dtype)
    later = (state[0] * gate, tl.fma(gate, state[1], convert(values[0], gate.dtype)))
    if len(state) == 3:
        later += (tl.fma(state[2], gate, tl.fma(state[0], gate, -later[0])),)
    return later


@triton.jit
def _advance_from_initial(state: tl.tuple, values: tl.tuple) -> tl.tuple:
    return _advance((state[0], state[1] + convert(values[2], state[1].dtype)) + state[2:], values)


@triton.jit
def _combine_rough(gain: tl.tensor, total: tl.tensor, later_gain: tl.tensor, later: tl.tensor) -> tl.tuple:
    return gain * later_gain, tl.fma(later_gain, total, later)


@triton.jit
def _combine(
    gain: tl.tensor, total: tl.tensor, lost: tl.tensor, later_gain: tl.tensor, later: tl.tensor, later_lost: tl.tensor
) -> tl.tuple:
    product = gain * later_gain
    lost = tl.fma(gain, later_lost, tl.fma(lost, later_gain, tl.fma(gain, later_gain, -product)))
    return product, tl.fma(later_gain, total, tl.fma(later_lost, total, later)), lost


@triton.jit
def _size(element: tl.tensor, REAL: tl.constexpr) -> tl.tensor:
    if isinstance(element, tl.tensor):
        size = tl.abs(convert(element, REAL))
    else:
        size = tl.abs(convert(element[0], REAL)) + tl.abs(convert(element[1], REAL))
    return size


@triton.jit
def _value(state: tl.tuple) -> tl.tensor:
    return state[1] if len(state) < 6 else state[2:4]


@triton.jit
def _differ(walked: tl.tensor, given: tl.tensor, allowed: tl.tensor) -> tl.tensor:
    return ~((tl.abs(walked - given) < allowed) | (walked == given) | ((walked != walked) & (given != given)))


@triton.jit
def _doubt(states: tl.tuple, steps: tl.tuple, given: tl.tuple) -> tl.tensor:
    REAL: tl.constexpr = given[1].dtype
    walked, given = _value(states[len(steps)]), _value(given)
    # Terms may cancel, so the roundings go by their sizes. Growth is left out, or it would excuse any error.
    size = _size(_value(states[1]), REAL) + _size(steps[0][0][0], REAL)
    for at in tl.static_range(1, len(steps)):
        values, reset = steps[at]
        size *= tl.minimum(_size(values[1], REAL), 1.0)
        if len(reset) > 0:
            size = tl.where(reset[0] != 0, 0.0, size)
        size += _size(values[0], REAL)
    if REAL == tl.float64:
        allowed = (size + _size(walked, REAL)) * 2.0**-30 + tl.full((), 2.0**-1022, REAL)
    else:
        allowed = (size + _size(walked, REAL)) * 2.0**-10 + 2.0**-126
    if isinstance(walked, tl.tensor):
        doubted = _differ(walked, given, allowed)
    else:
        doubted = _differ(walked[0], given[0], allowed) | _differ(walked[1], given[1], allowed)
    return doubted


@triton.jit
def _leave(state: tl.tuple, values: tl.tuple, position: tl.tensor) -> tl.tuple:
    return state[1], state[1]


@triton.jit
def _leave_gradients(state: tl.tuple, values: tl.tuple, position: tl.tensor) -> tl.tuple:
    before = convert(values[2], state[1].dtype)
    if len(values) == 4:
        before += convert(values[3], before.dtype)
    return state[1], tl.where(before == 0, 0.0, state[1] * before)


def _operator(dtype: torch.dtype, reads: tuple[Read, ...], from_initial: bool, gates: bool) -> Operator:
    word = state_dtype(dtype).to_real()
    if dtype.is_complex:
        advance = complex_affine.advance_from_initial if from_initial else complex_affine.advance
        leave = complex_affine.leave_gradients if gates else complex_affine.leave
        functions, start = (complex_affine.enter, complex_affine.combine, leave), (1, 0, 0, 0, 0, 0)
        plain = Operator(*functions, start, (word,) * 6, reads, "complex", advance)
    else:
        words = 3 if word == dtype else 2
        enter, combine = (_enter, _combine) if words == 3 else (_enter_rough, _combine_rough)
        advance, leave = _advance_from_initial if from_initial else _advance, _leave_gradients if gates else _leave
        plain = Operator(enter, combine, leave, (1, 0, 0)[:words], (word,) * words, reads, "serial", advance)
    return replace(plain, fallback=plain, doubt=_doubt)


def recurrence(dtype: torch.dtype, initial: bool) -> Operator:
    """For a result of `dtype`. It gives that twice, the second time for the last state."""
    reads = Read(0), Read(1), Read(2, -1, outside=True)
    return _operator(dtype, reads[: 2 + initial], initial, False)


def gradients(dtype: torch.dtype, gates: bool, initial: bool) -> Operator:
    """The terms' gradient is the same scan the other way, with each gate one step later, and conjugate.

    With `gates`, it also gives theirs: that times the conjugate of the result of the step before.
    """
    factors = Read(1, -1), Read(2, 1), Read(3, 1, outside=True)
    reads = Read(0), *[read._replace(conjugate=True) for read in factors]
    return _operator(dtype, reads[: 3 + initial if gates else 2], False, gates)
