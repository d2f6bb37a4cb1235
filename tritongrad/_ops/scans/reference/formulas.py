"""cumsum, cumprod and logcumsumexp in differentiable torch ops: their results, gradients and what their kernels save.

They serve torch.func, double backward and incoming gradients that a kernel cannot read. torch's own formulas would not
do: they read zeros on the host, divide by a product that has underflowed, and give NaN behind a masked prefix. All
here works in 64 bits where the device has them.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from tritongrad._core.batching import vmap_by
from tritongrad._core.checks import precise, readable
from tritongrad._ops.scans.arguments import allows_function, can_read, is_transformed
from tritongrad._ops.scans.batching import SCAN
from tritongrad._ops.scans.reference import trees
from tritongrad._ops.scans.reference.exponents import largest_exponent, rise, scaled, split
from tritongrad._ops.scans.reference.trees import Axis, Monoid, Words, widened

WIDE_STEP = 512
"""From so many elements in a step on, the CPU runs a loop sooner than a tree."""


def times(a: Tensor, b: Tensor) -> Tensor:
    """a * b, where a zero absorbs an inf or NaN, as in the kernel."""
    return torch.where((b == 0) & ~a.isfinite(), 0, a) * torch.where((a == 0) & ~b.isfinite(), 0, b)


def with_values(result: Tensor, values: Tensor) -> Tensor:
    """`values`, which are a rounding away from `result`, with its derivatives."""
    return torch.where(result.isfinite(), values + (result - result.detach()), result)


def _suits_loop(x: Tensor, axis: Axis) -> bool:
    """Whether a packed scan is quicker one step at a time, and its derivatives are as good."""
    if axis.resets is None or not (x.is_cpu and x.ndim and can_read(x)) or is_transformed(x):
        return False
    wide = x.is_floating_point() and x.numel() >= WIDE_STEP * x.shape[axis.dim]
    return wide and bool(x.abs().amax() < 128)  # those of logaddexp hold the exponential of a difference


def sums(x: Tensor, axis: Axis) -> Tensor:
    return axis.scan(trees.SUM, widened(x))[0]


def products(x: Tensor, axis: Axis) -> Tensor:
    """cumprod. A product may leave the range and return, and its derivatives of any order do so with it."""
    x = widened(x)
    if not (x.is_floating_point() or x.is_complex()):
        return axis.scan(trees.PRODUCT, x)[0]
    zero = x == 0
    others = scaled(*axis.scan(trees.SCALED_PRODUCT, *split(x.masked_fill(zero, 1), axis.dim)))
    zeros, count = axis.scan(trees.SCALED_PRODUCT, x.masked_fill(~zero, 1), zero.long())
    # A zero absorbs an overflow, but not an inf that was given. Behind two zeros even the sum of the gradients has to
    # stay finite, since it is multiplied by one of them.
    top = 2.0 ** largest_exponent(x)
    limit = torch.where(count > 1, torch.full_like(x.real, top / 2**32), top)
    capped = torch.where((others.abs() > limit) & ~axis.any_so_far(x.isinf()), others.detach().sgn() * limit, others)
    return _level_at_ones(torch.where(count > 0, capped * zeros, others), x, axis)


def _level_at_ones(result: Tensor, x: Tensor, axis: Axis) -> Tensor:
    return with_values(result, axis.scan(trees.LATEST, result.detach().masked_fill(x == 1, 1), x != 1)[0])


def quick_products(x: Tensor, axis: Axis) -> Tensor | None:
    """cumprod with no exponents, which is many times quicker, or None if its derivatives may need them.

    torch's gradient sums the results and divides by the factors, so the results have to keep their digits.
    """
    if is_transformed(x) or not (x.is_cpu and can_read(x)):
        return None
    if axis.resets is None:
        result = axis.by_op(torch.cumprod, x)
        least, most = result.detach().abs().aminmax()
        if 2.0 ** -(bound := largest_exponent(x) // 4) <= least.item() and most.item() <= 2.0**bound:
            return result
    # What underflows in fp64 does not matter, unless growth or the division by a tiny factor makes up for it.
    wide, sizes = widened(x), x.detach().abs()
    least, most = sizes.masked_fill(sizes == 0, 1).aminmax()
    regained = (0 if most <= 1 else rise(x, axis.dim, axis.reverse)) - least.log2()
    if not (regained < (600 if wide.itemsize > x.itemsize else 100) and wide.dtype == torch.float64) or most.isinf():
        return None
    if axis.resets is None:
        return axis.by_op(torch.cumprod, wide)
    if _suits_loop(x, axis):
        return axis.by_loop(torch.mul, wide)
    return _level_at_ones(axis.scan(trees.PRODUCT, wide)[0], x, axis)


def _add_scaled(earlier: Words, later: Words) -> Words:
    """`trees.AFFINE` for gains near 1, where each value has an exponent of its own."""
    (gain, total, level), (later_gain, own, own_level) = earlier, later
    total, most = times(later_gain, total), largest_exponent(own) - 24
    # A zero must not set the level, but it keeps its own: the second derivative needs its factor.
    top = torch.where(total == 0, own_level, torch.where(own == 0, level, torch.maximum(level, own_level)))
    both = scaled(total, (level - top).clamp(max=most)) + scaled(own, (own_level - top).clamp(max=most))
    return times(gain, later_gain), both, top


def _scaled_prefixes(x: Tensor, axis: Axis) -> Words:
    """The mantissa and the exponent of each factor, and then those of each product."""
    factors, steps = split(widened(x), axis.dim)
    absorbing = Monoid(lambda earlier, later: (times(earlier[0], later[0]), earlier[1] + later[1]), (1, 0))
    return factors, steps, *axis.scan(absorbing, factors, steps)


def _quick_product_gradient(grad: Tensor, x: Tensor, axis: Axis) -> Tensor | None:
    """torch's own gradient, where that is safe and is not itself differentiated."""
    if torch.is_grad_enabled() or axis.resets is not None or not (readable(grad) and x.is_floating_point()):
        return None
    if (result := quick_products(x.to(precise(x.dtype)), axis)) is None:
        return None
    turned = [axis.dim] * axis.reverse
    grad, x, result = (each.to(result.dtype).flip(turned) for each in (grad, x, result))
    gradient = torch.ops.aten.cumprod_backward(grad, x, axis.dim, result).flip(turned)
    return gradient if gradient.isfinite().all() else None


def product_gradient(grad: Tensor, x: Tensor, axis: Axis) -> Tensor:
    """result[i - 1] * s[i], where s[i] = grad[i] + x[i + 1] * s[i + 1]."""
    if (quick := _quick_product_gradient(grad, x, axis)) is not None:
        return quick
    (factors, steps, prefix, levels), back = _scaled_prefixes(x, axis), axis.backwards()
    _, total, level = back.scan(Monoid(_add_scaled, (1, 0, 0)), back.earlier(factors, 0), widened(grad), levels)
    return scaled(times(axis.earlier(prefix, 1), total), level - steps)


class _Products(torch.autograd.Function):
    """`products`, with derivatives that are right even for a result that is out of range."""

    @staticmethod
    def forward(x: Tensor, resets: Tensor | None, dim: int, reverse: bool) -> Tensor:
        return products(x, Axis(dim, reverse, resets))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        x, resets, ctx.dim, ctx.reverse = inputs
        ctx.save_for_backward(x, resets)
        ctx.save_for_forward(x, resets)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        x, resets = ctx.saved_tensors
        return product_gradient(grad, x.conj(), Axis(ctx.dim, ctx.reverse, resets)), None, None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *unused: Any) -> Tensor:
        """t[i] = x[i] * t[i - 1] + tangent[i] * result[i - 1]."""
        x, resets = ctx.saved_tensors
        axis = Axis(ctx.dim, ctx.reverse, resets)
        factors, steps, prefix, levels = _scaled_prefixes(x, axis)
        terms = times(widened(tangent), axis.earlier(prefix, 1))
        _, total, level = axis.scan(Monoid(_add_scaled, (1, 0, 0)), factors, terms, -steps)
        return scaled(total, level + levels)

    @staticmethod
    def vmap(info: Any, dims: Any, x: Tensor, resets: Tensor | None, dim: int, reverse: bool) -> tuple[Tensor, int]:
        """torch's generated rule counts a gradient too often if the samples share the result, as with one step."""

        def run(axis: Axis, x: Tensor, *resets: Tensor) -> list[Tensor]:
            return [differentiable_products(x, Axis(axis.dim, reverse, *resets))]

        operands = [x] if resets is None else [x, resets]
        return vmap_by(SCAN.forward, run, Axis(dim, reverse), dims[: len(operands)], operands)[0][0], 0


def differentiable_products(x: Tensor, axis: Axis) -> Tensor:
    """cumprod, by the quickest form that keeps the range of its derivatives."""
    if not ((x.is_floating_point() or x.is_complex()) and allows_function(x)):
        return products(x, axis)
    result = quick_products(x, axis)
    return _Products.apply(x, axis.resets, axis.dim, axis.reverse) if result is None else result


def _peaks(x: Tensor, axis: Axis) -> Words:
    """The running peak, and how far the log-sum is above it. Nothing is rounded at the size of x."""
    peak, rest = axis.scan(trees.LOG_SUM, x.masked_fill(x == -math.inf, -math.inf), torch.zeros_like(x))
    return peak, rest.log1p()


def log_sums(x: Tensor, axis: Axis) -> Tensor:
    """logcumsumexp."""
    x = widened(x)
    if _suits_loop(x, axis):
        return axis.by_loop(torch.logaddexp, x)
    peak, above = _peaks(x, axis)
    if x.is_complex():
        return peak.real + (above + 1j * peak.imag).exp().log()  # on the principal branch
    result = peak + above
    return with_values(result, axis.scan(trees.MAX, result.detach().masked_fill(x == -math.inf, -math.inf))[0])


def log_odds(x: Tensor, axis: Axis) -> Tensor:
    """What logcumsumexp keeps for backward: each element minus the unrounded log-sum before it."""
    x = widened(x)
    peak, above = _peaks(axis.earlier(x, -math.inf), axis)
    return (trees.difference(x, peak) - above).masked_fill(x == -math.inf, -math.inf)


def gradient_from_log_odds(grad: Tensor, log_odds: Tensor, axis: Axis) -> Tensor:
    """share[i] * s[i], where s[i] = grad[i] + (1 - share[i + 1]) * s[i + 1], and a share is a sigmoid of log-odds."""

    def combine(earlier: Words, later: Words) -> Words:
        return earlier[0] + later[0], later[1] + trees.discounted(later[0], earlier[1])

    finite, back = widened(log_odds).clamp(-1e4, 1e4), axis.backwards()
    _, total = back.scan(Monoid(combine, (0, 0)), back.earlier(logsigmoid(-finite), 0), widened(grad))
    return trees.discounted(logsigmoid(finite), total).masked_fill(log_odds == -math.inf, 0)
