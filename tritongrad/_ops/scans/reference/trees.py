"""Any scan in differentiable torch ops, in a logarithmic number of steps: for what torch has no op of its own."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritongrad._ops.scans.reference.exponents import scaled

Words = Sequence[Tensor]


class Monoid(NamedTuple):
    combine: Callable[[Words, Words], Words]
    """From the states of two stretches, one after the other, to that of both."""
    identity: tuple[Any, ...]

    def blanked(self, mask: Tensor, state: Words) -> list[Tensor]:
        """The identity where `mask` is set. Selecting keeps a NaN out of the result and of its gradient."""
        return [word.masked_fill(mask, unit) for word, unit in zip(state, self.identity, strict=True)]


def carried(gain: Tensor, total: Tensor) -> Tensor:
    """gain * total, where a zero stays zero through a gain that has overflowed."""
    return gain.masked_fill((total == 0) & ~gain.isfinite(), 0) * total


def difference(a: Tensor, b: Tensor) -> Tensor:
    """a - b, where equal infinities have none."""
    return (a - b).masked_fill((a == b) & a.isinf(), 0)


def discounted(log_factor: Tensor, x: Tensor) -> Tensor:
    root = (log_factor / 2).exp()  # a huge x, or gradient, can make up for a factor that is below the dtype's range
    return root * (root * x)


def _add_exponentials(earlier: Words, later: Words) -> Words:
    stays = earlier[0].real > later[0].real
    peak, rest = (torch.where(stays, a, b) for a, b in zip(earlier, later, strict=True))
    lesser, lesser_rest = (torch.where(stays, b, a) for a, b in zip(earlier, later, strict=True))
    return peak, rest + discounted(difference(lesser, peak), 1 + lesser_rest)


def _compose(earlier: Words, later: Words) -> Words:
    (gain, exponent, total), (later_gain, later_exponent, own) = earlier, later
    passed = scaled(total, later_exponent, later_gain)
    # A loop that has overflowed stays infinite, whatever the sign of the terms that the same growth makes overflow.
    own = own.masked_fill(passed.isinf() & own.isinf() & (later_exponent > 0), 0)
    return gain * later_gain, exponent + later_exponent, passed + own


SUM = Monoid(lambda earlier, later: (earlier[0] + later[0],), (0,))
PRODUCT = Monoid(lambda earlier, later: (earlier[0] * later[0],), (1,))
MAX = Monoid(lambda earlier, later: (torch.maximum(earlier[0], later[0]),), (-math.inf,))
LATEST = Monoid(lambda earlier, later: (torch.where(later[1], later[0], earlier[0]), earlier[1] | later[1]), (1, 0))
"""The state is a value, and whether it counts."""
SCALED_PRODUCT = Monoid(lambda earlier, later: (earlier[0] * later[0], earlier[1] + later[1]), (1, 0))
"""The state is a mantissa and an exponent."""
LOG_SUM = Monoid(_add_exponentials, (-math.inf, 0))
"""The state (peak, rest) stands for exp(peak) * (1 + rest). The derivatives of logaddexp are NaN at two infinities."""
AFFINE = Monoid(_compose, (1, 0, 0))
"""The state is a scaled product of gates, and a value."""


def extremum(dtype: torch.dtype, largest: bool) -> Monoid:
    """The state is the best value and its position. The last tie and the last NaN win."""

    def combine(earlier: Words, later: Words) -> Words:
        wins = (later[0] >= earlier[0] if largest else later[0] <= earlier[0]) | later[0].isnan()
        return [torch.where(wins, b, a) for a, b in zip(earlier, later, strict=True)]

    most = math.inf if dtype.is_floating_point else torch.iinfo(dtype).max
    return Monoid(combine, ((-most - 1) if largest else most, 0))


def has_float64(x: Tensor) -> bool:
    return not x.is_mps and (not x.is_xpu or torch.xpu.get_device_properties(x.device).has_fp64)


def widened(x: Tensor) -> Tensor:
    """In 64 bits, where the device has them. A tree's products have more range and more roundings than a loop's."""
    if not (x.is_floating_point() or x.is_complex()):
        return x.long()
    return x.to(torch.promote_types(x.dtype, torch.float64 if has_float64(x) else torch.float32))


def _interleaved(evens: Tensor, odds: Tensor) -> Tensor:
    pairs = odds.shape[0]
    both = torch.stack([evens.narrow(0, 0, pairs), odds], 1).reshape(2 * pairs, *odds.shape[1:])
    return torch.cat([both, evens[pairs:]]) if evens.shape[0] > pairs else both


def _in_pairs(combine: Callable[[Words, Words], Words], state: Words) -> Words:
    """The scan along dim 0, with twice the work of a loop: it scans the pairs, and then fills in between them."""
    length = state[0].shape[0]
    if length < 2:
        return state
    odds = _in_pairs(combine, combine([word[:-1:2] for word in state], [word[1::2] for word in state]))
    evens = combine([word.narrow(0, 0, (length - 1) // 2) for word in odds], [word[2::2] for word in state])
    evens = [torch.cat([word[:1], even]) for word, even in zip(state, evens, strict=True)]
    return [_interleaved(even, odd) for even, odd in zip(evens, odds, strict=True)]


def _by_doubling(combine: Callable[[Words, Words], Words], state: Words) -> Words:
    """The same with more work, in a graph that serves any length."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    length, reach = state[0].shape[0], 1
    steps = torch.arange(length, device=state[0].device)
    # torch.compile may guard on the length, while an exported program must cover all of its range.
    while reach < 1 << 31 and not (
        statically_known_true(reach >= length) if torch.compiler.is_exporting() else reach >= length
    ):
        alone = (steps < reach).view(-1, *[1] * (state[0].ndim - 1))
        earlier = [word.index_select(0, (steps - reach).clamp(min=0)).masked_fill(alone, 0) for word in state]
        state = [torch.where(alone, a, b) for a, b in zip(state, combine(earlier, state), strict=True)]
        reach *= 2
    return state


def _is_symbolic(length: int) -> bool:
    if not torch.compiler.is_compiling():
        return False
    from torch.fx.experimental.symbolic_shapes import has_static_value  # which takes a second to import

    return not has_static_value(length)


class Axis(NamedTuple):
    """The lines that a scan walks, and where they start afresh. Every tensor here has one shape."""

    dim: int
    reverse: bool
    resets: Tensor | None = None

    def earlier(self, x: Tensor, fill: Any, first: Tensor | None = None) -> Tensor:
        """x one step before. That is `fill` at a reset, and at the first step unless there is a `first`."""
        if x.ndim == 0:
            return x.masked_fill(torch.ones_like(x, dtype=torch.bool), fill)
        shape = [1 if dim == self.dim else size for dim, size in enumerate(x.shape)]
        first = x.new_full(shape, fill) if first is None else first.expand(shape)
        x = torch.cat([x, first] if self.reverse else [first, x], self.dim).narrow(
            self.dim, int(self.reverse), x.shape[self.dim]
        )
        return x if self.resets is None else x.masked_fill(self.resets, fill)

    def backwards(self) -> "Axis":
        """The same stretches, walked the other way."""
        turned = Axis(self.dim, not self.reverse)
        return turned if self.resets is None else turned._replace(resets=turned.earlier(self.resets, False))

    def by_op(self, op: Callable[..., Tensor], x: Tensor) -> Tensor:
        """One of torch's own scans, which know no resets."""
        return op(x.flip(self.dim), self.dim).flip(self.dim) if self.reverse else op(x, self.dim)

    def by_loop(self, op: Callable[[Tensor, Tensor], Tensor], x: Tensor) -> Tensor:
        """One step at a time. `op` must have finite derivatives, or a NaN would cross the resets in backward."""
        assert self.resets is not None
        order, states = -1 if self.reverse else 1, list[Tensor]()
        for step, reset in zip(x.unbind(self.dim)[::order], self.resets.unbind(self.dim)[::order], strict=True):
            states.append(torch.where(reset, step, op(states[-1], step)) if states else step)
        return torch.stack(states[::order], self.dim)

    def scan(self, monoid: Monoid, *state: Tensor) -> list[Tensor]:
        """Each word of the state after each step."""
        words = len(state)

        def with_resets(earlier: Words, later: Words) -> Words:
            joined = monoid.combine(monoid.blanked(later[words], earlier[:words]), later[:words])
            return *joined, earlier[words] | later[words]

        given = state if self.resets is None else (*state, self.resets)
        lines = [(x if x.ndim else x[None]).transpose(self.dim, 0) for x in given]
        tree = _by_doubling if _is_symbolic(lines[0].shape[0]) else _in_pairs
        combine = monoid.combine if self.resets is None else with_resets
        scanned = tree(combine, [x.flip(0) for x in lines] if self.reverse else lines)[:words]
        return [(x.flip(0) if self.reverse else x).transpose(0, self.dim).reshape(state[0].shape) for x in scanned]

    def any_so_far(self, mask: Tensor) -> Tensor:
        return self.scan(Monoid(lambda earlier, later: (earlier[0] | later[0],), (0,)), mask)[0]
