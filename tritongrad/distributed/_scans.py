"""Scans along an axis that stays sharded.

Each rank scans its own shard. The ranks exchange the last state of each line, and each combines the states of the ranks
before it with its results. All of that is differentiable, so backward exchanges one gradient for each of those states.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate

from tritongrad._core.layout import Ints, broadcast
from tritongrad._ops.scans.api.cumulative import CumProd, CumSum, Cumulative
from tritongrad._ops.scans.api.extrema import Extremum, cummax
from tritongrad._ops.scans.arguments import fault_in_resets, result_of
from tritongrad._ops.scans.reference import exponents, formulas, recurrence, trees
from tritongrad._ops.scans.reference.trees import Axis, Monoid, Words
from tritongrad.distributed import _placements
from tritongrad.distributed._boundary import meta_like
from tritongrad.distributed._local import AxisShard, axis_shard, run_local
from tritongrad.distributed._rules import Rule, broadcast_rule, linear_scan_rule, whole_rule


class _ShardedAxis(NamedTuple):
    """This rank's part of the scanned axis."""

    shard: AxisShard
    dim: int
    reverse: bool

    def along(self, resets: Tensor | None, shape: Ints) -> Tensor | None:
        return None if resets is None else recurrence.along(resets, shape, self.dim)

    def last(self, x: Tensor) -> Tensor:
        return x.narrow(self.dim, 0 if self.reverse else -1, 1)

    def carry(self, monoid: Monoid, last: Words, resets: Tensor | None, first: Words = ()) -> Words:
        """The state with which this shard begins, from each rank's `last` and the state before the `first` step.

        The states are joined one by one, so a shard begins with the very bits that the one before it ends with. Masks
        decide which ranks count, so all build the same graph and meet in the same collectives.
        """
        dtype, cut = last[0].dtype, None if resets is None else resets.any(self.dim, keepdim=True)
        flag = last[0].new_full((), -1 if self.shard.length == 0 else 0)
        flag = flag if cut is None or self.shard.length == 0 else cut.to(dtype)
        packed = torch.stack(torch.broadcast_tensors(*[word.to(dtype) for word in last], flag), -1)
        ranks = list(enumerate(self.shard.all_gather(packed, self.dim, Partial()).split(1, self.dim)))
        state: Words = first or [torch.full_like(packed[..., 0], unit) for unit in monoid.identity]
        for rank, each in ranks[:: -1 if self.reverse else 1]:
            *words, flag = each.unbind(-1)
            words = [word if own.is_complex() else word.real for word, own in zip(words, last, strict=True)]
            ignored = (flag == -1) | (rank <= self.shard.rank if self.reverse else rank >= self.shard.rank)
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


def _sharded_axis(rule: Rule, operands: Sequence[Any], shape: Ints, dim: int, reverse: bool) -> _ShardedAxis | None:
    """None if the scanned axis is whole on each rank, or there is nothing to scan."""
    if not shape or 0 in shape:
        return None
    given, dim = [x for x in operands if x is not None], dim % len(shape)
    shard = axis_shard(given[0].device_mesh, _placements.for_forward(rule, given)[1][0], dim, shape[dim])
    return _ShardedAxis(shard, dim, reverse) if shard.mesh_dims else None


def _shapes(*operands: Tensor | None) -> list[Ints]:
    return [x.shape for x in operands if x is not None]


def _checked_sample(function: Any, x: DTensor, resets: DTensor | None, dim: int, **keywords: Any) -> Any:
    """torch's result for one element. Bad arguments raise here, on every rank and before any collective."""
    sample = function.torch_op(torch.zeros([1] * x.ndim, dtype=x.dtype, device=x.device), dim, **keywords)
    if fault := fault_in_resets(function.op_name, meta_like(resets), x.shape, torch.device("meta")):
        raise fault
    return sample


def _scaled_products(cumprod: Callable[..., Tensor], axis: _ShardedAxis, x: Tensor, resets: Tensor | None) -> Words:
    """The shard's running product as mantissas and exponents. It may leave the range that the whole one stays in."""
    mantissas, steps = exponents.split(x, axis.dim)
    levels = CumSum.apply(steps.to(x.real.dtype), axis.dim, None, axis.reverse, False, resets)
    return cumprod(mantissas, resets), levels


def cumulative(function: type[Cumulative], run: Callable[..., Tensor], x: DTensor, mask: Any, *options: Any) -> Any:
    dim, dtype, reverse, exclusive, keep_shards = options
    dtype = _checked_sample(function, x, mask, dim, **({} if dtype is None else {"dtype": dtype})).dtype
    rule = broadcast_rule(_shapes(x, mask), 1, None if keep_shards else dim)
    if (axis := _sharded_axis(rule, (x, mask), x.shape, dim, reverse)) is None:
        return run_local(run, rule, (x, mask), *options)

    def inclusive(x: Tensor, resets: Tensor | None) -> Tensor:
        return run(x, resets, dim, None, reverse, False, True)

    def across_ranks(x: Tensor, mask: Tensor | None) -> Tensor:
        resets, x = axis.along(mask, x.shape), x.to(dtype)
        # Large logs would lose their differences, and long products their digits.
        x = x.to(recurrence.state_dtype(dtype)) if function is CumSum and x.is_floating_point() else trees.widened(x)
        if exclusive:
            # It is the inclusive scan of the elements one step before, so one that is in no result is never touched.
            (first,) = axis.carry(Monoid(lambda _, later: later, (function.identity,)), [axis.last(x)], None)
            x = Axis(axis.dim, reverse, resets).earlier(x, function.identity, first)
        if function is CumProd and x.dtype != torch.int64:
            products = axis.joined(_PRODUCT, _scaled_products(inclusive, axis, x, resets), resets)
            return result_of(exponents.scaled(*products), dtype)
        monoid = trees.SUM if function is CumSum else trees.PRODUCT if function is CumProd else _LOG_SUM
        (result,) = axis.joined(monoid, [inclusive(x, resets)], resets)
        if monoid is _LOG_SUM and not x.is_complex():
            # Rounding may have put falls in. The shard must still end on the value that the next one begins with.
            end = axis.last(result.detach())
            end = end if resets is None else end.masked_fill(resets.any(axis.dim, keepdim=True), math.inf)
            highest = cummax(result.detach(), axis.dim, reverse=reverse, return_indices=False, resets=resets)
            result = formulas.with_values(result, torch.fmin(highest, end))
        return result_of(result, dtype)

    return run_local(across_ranks, rule, (x, mask))


def extremum(function: type[Extremum], run: Callable[..., Any], x: DTensor, mask: Any, *options: Any) -> Any:
    dim, reverse, return_indices, keep_shards = options
    dtype = _checked_sample(function, x, mask, dim)[0].dtype
    rule = broadcast_rule(_shapes(x, mask), 1 + return_indices, None if keep_shards else dim)
    if (axis := _sharded_axis(rule, (x, mask), x.shape, dim, reverse)) is None:
        return run_local(run, rule, (x, mask), *options)

    def across_ranks(x: Tensor, mask: Tensor | None) -> Any:
        resets = axis.along(mask, x.shape)
        values, indices = run(x, resets, dim, reverse, True, False)
        values = trees.widened(values)
        state = values, (indices + axis.shard.start).to(values.dtype)
        values, indices = axis.joined(trees.extremum(values.dtype, function.largest), state, resets)
        values = result_of(values, dtype)
        return function.result_type((values, indices.long())) if return_indices else values

    return run_local(across_ranks, rule, (x, mask))


def linear_scan(function: Any, run: Callable[..., Any], *args: Any) -> Any:
    """Each shard is scanned twice: from zero for its last state, and then from the state that the others give it."""
    a, b, initial, mask, dim, reverse, last_state = args
    operands = a, b, initial, mask
    if fault := recurrence.fault_in(*(*map(meta_like, operands), dim)):  # on every rank, and before any collective
        raise fault
    dtype = recurrence.result_dtype(meta_like(a), meta_like(b), meta_like(initial), last_state)
    rule = linear_scan_rule(_shapes(a, b, mask), None if initial is None else initial.shape, dim, last_state)
    if (axis := _sharded_axis(rule, operands, broadcast(a.shape, b.shape) or (), dim, reverse)) is None:
        return run_local(run, rule, operands, dim, reverse, last_state)

    def cumprod(x: Tensor, resets: Tensor | None) -> Tensor:
        return CumProd.apply(x, axis.dim, None, reverse, False, resets)

    def across_ranks(a: Tensor, b: Tensor, initial: Tensor | None, mask: Tensor | None) -> Any:
        real, shape = recurrence.state_dtype(dtype), broadcast(a.shape, b.shape) or ()
        a, b = a.to(recurrence.at_least(a, real)), b.to(recurrence.at_least(b, real))
        total = trees.widened(run(a, b, None, mask, dim, reverse, True)[1].unsqueeze(axis.dim))
        gates, resets = recurrence.along(a, shape, axis.dim), axis.along(mask, shape)
        if resets is not None:
            gates, resets = torch.broadcast_tensors(torch.where(resets, 1, gates), resets)
        gain, exponent = map(axis.last, _scaled_products(cumprod, axis, gates, resets))
        first: Words = ()
        if initial is not None:
            start = recurrence.with_dim(initial, axis.dim, len(shape)).to(total.dtype).expand_as(total)
            first = torch.ones_like(start), torch.zeros_like(start.real), start
        carry = axis.carry(trees.AFFINE, [gain.to(total.dtype), exponent, total], resets, first)[2]
        states, end = run(a, b, carry.to(real), mask, dim, reverse, True)
        if not last_state:
            return result_of(states, dtype)
        ends = axis.shard.all_gather(end.unsqueeze(axis.dim), axis.dim, Replicate())
        return result_of(states, dtype), result_of(ends.select(axis.dim, 0 if reverse else axis.shard.final), real)

    return run_local(across_ranks, rule, operands)


def scatter(function: Any, run: Callable[..., Tensor], grad: DTensor, x: DTensor, indices: DTensor, dim: int) -> Any:
    if grad.shape == x.shape == indices.shape:
        rule = broadcast_rule([grad.shape] * 3, 1, dim)
    else:
        rule = whole_rule((grad.ndim, x.ndim, indices.ndim), x.ndim)
    return run_local(run, rule, (grad, x, indices), dim)
