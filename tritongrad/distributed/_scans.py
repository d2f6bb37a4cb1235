"""Scans along an axis that stays sharded.

Each rank scans its own shard. The ranks exchange the last state of each line, and each combines the states of the ranks
before it with its results. All of that is differentiable, so backward exchanges one gradient for each of those states.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate

from tritongrad._core.function import tensors_in
from tritongrad._core.layout import broadcast
from tritongrad._ops.scans.api.cumulative import CumProd, CumSum, Cumulative
from tritongrad._ops.scans.api.extrema import Extremum, cummax
from tritongrad._ops.scans.api.linear import LinearScan
from tritongrad._ops.scans.arguments import fault_in_resets, result_of
from tritongrad._ops.scans.reference import exponents, formulas, recurrence, trees
from tritongrad._ops.scans.reference.trees import Axis, Monoid, Words
from tritongrad.distributed import _layouts
from tritongrad.distributed._boundary import outline_of
from tritongrad.distributed._local import by_rule
from tritongrad.distributed._parts import Part, part_of
from tritongrad.distributed._rule import Rule


class _Line(NamedTuple):
    """This rank's part of the scanned axis."""

    part: Part
    dim: int
    reverse: bool

    def last(self, x: Tensor) -> Tensor:
        return x.narrow(self.dim, 0 if self.reverse else -1, 1)

    def carry(self, monoid: Monoid, last: Words, resets: Tensor | None, first: Words = ()) -> Words:
        """The state with which this shard begins, from each rank's `last` and the state before the `first` step.

        The states are joined one by one, so a shard begins with the very bits that the one before it ends with. Masks
        decide which ranks count, so all build the same graph and meet in the same collectives.
        """
        dtype, cut = last[0].dtype, None if resets is None else resets.any(self.dim, keepdim=True)
        flag = last[0].new_full((), -1 if self.part.length == 0 else 0)
        flag = flag if cut is None or self.part.length == 0 else cut.to(dtype)
        packed = torch.stack(torch.broadcast_tensors(*[word.to(dtype) for word in last], flag), -1)
        ranks = list(enumerate(self.part.exchanged(packed, self.dim, Partial()).split(1, self.dim)))
        state: Words = first or [torch.full_like(packed[..., 0], unit) for unit in monoid.identity]
        for rank, each in ranks[:: -1 if self.reverse else 1]:
            *words, flag = each.unbind(-1)
            words = [word if own.is_complex() else word.real for word, own in zip(words, last, strict=True)]
            ignored = (flag == -1) | (rank <= self.part.rank if self.reverse else rank >= self.part.rank)
            joined = monoid.combine(monoid.blanked(ignored | (flag == 1), state), monoid.blanked(ignored, words))
            state = [torch.where(ignored, old, new) for old, new in zip(state, joined, strict=True)]
        return state

    def continued(self, monoid: Monoid, carry: Words, state: Words, resets: Tensor | None) -> Words:
        """The shard's own `state` at each step, after the `carry`. That reaches as far as the first reset."""
        if resets is not None:
            behind = cummax(resets, self.dim, reverse=self.reverse, return_indices=False)
            carry = monoid.blanked(behind, torch.broadcast_tensors(*carry, behind)[:-1])
        return monoid.combine(carry, state)

    def joined(self, monoid: Monoid, state: Words, resets: Tensor | None) -> Words:
        """The shard's own `state` at each step, after the shards before it."""
        return self.continued(monoid, self.carry(monoid, list(map(self.last, state)), resets), state, resets)


class _Times(torch.autograd.Function):
    """a * b, where a zero absorbs a gradient that has overflowed."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor) -> Tensor:
        ctx.save_for_backward(a, b)
        return a * b

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        return tuple([formulas.times(grad, other.conj()) for other in ctx.saved_tensors[::-1]])


def _add_logs(earlier: Words, later: Words) -> Words:
    peak, rest = trees.LOG_SUM.combine(*[(x, torch.zeros_like(x)) for x in (earlier[0], later[0])])
    return (peak + rest.log1p(),)


_PRODUCT = Monoid(lambda earlier, later: (_Times.apply(earlier[0], later[0]), earlier[1] + later[1]), (1, 0))
_LOG_SUM = Monoid(_add_logs, (-math.inf,))


def _line(rule: Rule, operands: Sequence[DTensor], length: int, dim: int, reverse: bool) -> _Line | None:
    """None if the axis is whole on each rank."""
    part = part_of(operands[0].device_mesh, _layouts.forward(rule, operands)[1][0], dim, length)
    return _Line(part, dim, reverse) if part.mesh_dims else None


def _along_dim(resets: Tensor | None, like: Tensor, dim: int) -> Tensor | None:
    return None if resets is None else recurrence.along(resets, like.shape, dim)


def _scaled_products(run: Callable[..., Tensor], line: _Line, x: Tensor, resets: Tensor | None) -> Words:
    """The shard's running product as mantissas and exponents. It may leave the range that the whole one stays in."""
    mantissas, steps = exponents.split(x, line.dim)
    levels = CumSum.apply(steps.to(x.real.dtype), line.dim, None, line.reverse, False, resets)
    return run(mantissas, resets, line.dim, None, line.reverse, False, True), levels


def _cumulative(
    function: type[Cumulative], run: Callable[..., Tensor], line: _Line, dtype: torch.dtype, x: Tensor, *args: Any
) -> Tensor:
    mask, dim, _, reverse, exclusive, _ = args
    resets, x = _along_dim(mask, x, line.dim), x.to(dtype)
    # Large logs would lose their differences, and long products their digits.
    x = x.to(recurrence.state_dtype(dtype)) if function is CumSum and x.is_floating_point() else trees.widened(x)
    if exclusive:
        # It is the inclusive scan of the elements one step before, so one that is in no result is never touched.
        (first,) = line.carry(Monoid(lambda _, later: later, (function.identity,)), [line.last(x)], None)
        x = Axis(line.dim, reverse, resets).earlier(x, function.identity, first)
    if function is CumProd and x.dtype != torch.int64:
        return result_of(
            exponents.scaled(*line.joined(_PRODUCT, _scaled_products(run, line, x, resets), resets)), dtype
        )
    monoid = trees.SUM if function is CumSum else trees.PRODUCT if function is CumProd else _LOG_SUM
    (result,) = line.joined(monoid, [run(x, resets, dim, None, reverse, False, True)], resets)
    if monoid is _LOG_SUM and not x.is_complex():
        # Rounding may have put falls in. The shard must still end on the value that the next one begins with.
        end = line.last(result.detach())
        end = end if resets is None else end.masked_fill(resets.any(line.dim, keepdim=True), math.inf)
        highest = cummax(result.detach(), line.dim, reverse=reverse, return_indices=False, resets=resets)
        result = formulas.with_values(result, torch.fmin(highest, end))
    return result_of(result, dtype)


def _extremum(
    function: type[Extremum], run: Callable[..., Any], line: _Line, dtype: torch.dtype, x: Tensor, *args: Any
) -> Any:
    mask, dim, reverse, return_indices, _ = args
    resets = _along_dim(mask, x, line.dim)
    values, indices = run(x, resets, dim, reverse, True, False)
    values = trees.widened(values)
    monoid, state = (
        trees.extremum(values.dtype, function.largest),
        (values, (indices + line.part.start).to(values.dtype)),
    )
    values, indices = line.joined(monoid, state, resets)
    values = result_of(values, dtype)
    return function.result_type((values, indices.long())) if return_indices else values


def _linear(run: Callable[..., Any], line: _Line, dtype: torch.dtype, a: Tensor, b: Tensor, *args: Any) -> Any:
    """Each shard is scanned twice: from zero for its last state, and then from the state that the others give it."""
    initial, mask, dim, reverse, last_state = args
    real = recurrence.state_dtype(dtype)
    a, b = a.to(recurrence.at_least(a, real)), b.to(recurrence.at_least(b, real))
    total = trees.widened(run(a, b, None, mask, dim, reverse, True)[1].unsqueeze(line.dim))
    shape = broadcast(a.shape, b.shape) or ()
    gates, resets = (
        recurrence.along(a, shape, line.dim),
        mask if mask is None else recurrence.along(mask, shape, line.dim),
    )
    if resets is not None:
        gates, resets = torch.broadcast_tensors(torch.where(resets, 1, gates), resets)

    def cumprod(x: Tensor, resets: Tensor | None, *unused: Any) -> Tensor:
        return CumProd.apply(x, line.dim, None, reverse, False, resets)

    gain, exponent = map(line.last, _scaled_products(cumprod, line, gates, resets))
    first: Words = ()
    if initial is not None:
        start = recurrence.with_dim(initial, line.dim, len(shape)).to(total.dtype).expand_as(total)
        first = torch.ones_like(start), torch.zeros_like(start.real), start
    carry = line.carry(trees.AFFINE, [gain.to(total.dtype), exponent, total], resets, first)[2]
    states = run(a, b, carry.to(real), mask, dim, reverse, True)
    if not last_state:
        return result_of(states[0], dtype)
    ends = line.part.exchanged(states[1].unsqueeze(line.dim), line.dim, Replicate())
    return result_of(states[0], dtype), result_of(ends.select(line.dim, 0 if reverse else line.part.final), real)


def scanning(function: Any, run: Callable[..., Any], rule_of: Callable[..., Rule], *args: Any) -> Any:
    """The way of every scan. Without `keep_shards` its rule makes the scanned axis whole."""
    operands, rest = args[: function.operands], args[function.operands :]
    given = tensors_in(function, args)
    outlines: Any = [x if x is None else outline_of(x) for x in operands]
    # Every rank raises here, and before any collective.
    if function is LinearScan:
        if fault := recurrence.fault_in(*(*outlines, rest[0])):
            raise fault
        shape, reverse = broadcast(operands[0].shape, operands[1].shape) or (), rest[1]
        on_shard, dtype = functools.partial(_linear, run), recurrence.result_dtype(*(*outlines[:3], rest[2]))
    else:
        sums = issubclass(function, Cumulative)
        options = {"dtype": rest[1]} if sums and rest[1] is not None else {}
        miniature = torch.zeros([1] * operands[0].ndim, dtype=operands[0].dtype, device=operands[0].device)
        sample = function.torch_op(miniature, rest[0], **options)
        if fault := fault_in_resets(function.op_name, outlines[1], operands[0].shape, outlines[0].device):
            raise fault
        shape, reverse, dtype = operands[0].shape, rest[1 + sums], (sample if sums else sample[0]).dtype
        on_shard = functools.partial(_cumulative if sums else _extremum, function, run)
    rule, dim = rule_of(*args), rest[0] % max(len(shape), 1)
    line = _line(rule, given, shape[dim], dim, reverse) if shape and 0 not in shape else None

    def local(*shards: Tensor) -> Any:
        each = iter(shards)
        filled: Any = [x if x is None else next(each) for x in operands]
        return on_shard(line, dtype, *filled, *rest) if line else run(*filled, *rest)

    return by_rule(local, rule, given, ())
