"""`affine` for a complex result. Each of its three words is two here, a real and an imaginary part.

A complex number is a pair of tensors. A real operand arrives as one tensor, and is never copied to a complex one.
"""

import triton
import triton.language as tl

from tritongrad._core.tiles import convert


@triton.jit
def as_complex(element: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    if isinstance(element, tl.tensor):
        pair = convert(element, DTYPE), tl.zeros(element.shape, DTYPE)
    else:
        pair = convert(element[0], DTYPE), convert(element[1], DTYPE)
    return pair


@triton.jit
def _plus(x: tl.tuple, y: tl.tuple) -> tl.tuple:
    return x[0] + y[0], x[1] + y[1]


@triton.jit
def _times(x: tl.tuple, y: tl.tuple) -> tl.tuple:
    return tl.fma(x[0], y[0], -(x[1] * y[1])), tl.fma(x[0], y[1], x[1] * y[0])


@triton.jit
def _fma(x: tl.tuple, y: tl.tuple, z: tl.tuple) -> tl.tuple:
    """x * y + z in four instructions. Half of the product meets z first, so it may overflow where the loop does not."""
    return tl.fma(x[0], y[0], tl.fma(-x[1], y[1], z[0])), tl.fma(x[0], y[1], tl.fma(x[1], y[0], z[1]))


@triton.jit
def _exact_dot(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tl.tuple:
    """a * b + c * d, and what it rounds away (Knuth's two-sum)."""
    # The compiler would fuse a plain product into the sums, which must all see the same rounded value.
    first, second = tl.fma(a, b, tl.zeros_like(a)), tl.fma(c, d, tl.zeros_like(a))
    total = first + second
    taken = total - first
    return total, (first - (total - taken)) + (second - taken) + (tl.fma(a, b, -first) + tl.fma(c, d, -second))


@triton.jit
def _exact_product(x: tl.tuple, y: tl.tuple) -> tl.tuple:
    """x * y, and what it rounds away."""
    real, imaginary = _exact_dot(x[0], y[0], -x[1], y[1]), _exact_dot(x[0], y[1], x[1], y[0])
    return (real[0], imaginary[0]), (real[1], imaginary[1])


@triton.jit
def carried(gradient: tl.tuple, before: tl.tuple) -> tl.tuple:
    """Their product, where a state of zero absorbs a gradient that has overflowed."""
    product, zero = _times(gradient, before), (before[0] == 0) & (before[1] == 0)
    return tl.where(zero, 0.0, product[0]), tl.where(zero, 0.0, product[1])


@triton.jit
def enter(values: tl.tuple, position: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    gate = as_complex(values[1], DTYPE)
    return gate + as_complex(values[0], DTYPE) + (tl.zeros_like(gate[0]), tl.zeros_like(gate[0]))


@triton.jit
def advance(state: tl.tuple, values: tl.tuple) -> tl.tuple:
    gate, term = as_complex(values[1], state[0].dtype), as_complex(values[0], state[0].dtype)
    gain, lost = _exact_product(state[:2], gate)
    return gain + _plus(_times(gate, state[2:4]), term) + _fma(state[4:], gate, lost)


@triton.jit
def advance_from_initial(state: tl.tuple, values: tl.tuple) -> tl.tuple:
    return advance(state[:2] + _plus(state[2:4], as_complex(values[2], state[0].dtype)) + state[4:], values)


@triton.jit
def combine(
    gain_re: tl.tensor,
    gain_im: tl.tensor,
    total_re: tl.tensor,
    total_im: tl.tensor,
    lost_re: tl.tensor,
    lost_im: tl.tensor,
    later_gain_re: tl.tensor,
    later_gain_im: tl.tensor,
    later_re: tl.tensor,
    later_im: tl.tensor,
    later_lost_re: tl.tensor,
    later_lost_im: tl.tensor,
) -> tl.tuple:
    gain, total = (gain_re, gain_im), (total_re, total_im)
    later_gain, later_lost = (later_gain_re, later_gain_im), (later_lost_re, later_lost_im)
    product, lost = _exact_product(gain, later_gain)
    lost = _fma(gain, later_lost, _fma((lost_re, lost_im), later_gain, lost))
    return product + _fma(later_gain, total, _fma(later_lost, total, (later_re, later_im))) + lost


@triton.jit
def leave(state: tl.tuple, values: tl.tuple, position: tl.tensor) -> tl.tuple:
    return state[2:4], state[2:4]


@triton.jit
def leave_gradients(state: tl.tuple, values: tl.tuple, position: tl.tensor) -> tl.tuple:
    before = as_complex(values[2], state[0].dtype)
    if len(values) == 4:
        before = _plus(before, as_complex(values[3], state[0].dtype))
    return state[2:4], carried(state[2:4], before)
