"""Scans along an axis that stays sharded.

Each rank scans its own shard. The ranks exchange the last state of each line, and each combines the states of the ranks
before it with its results. All of that is differentiable, so backward exchanges one gradient for each of those states.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial

from tritongrad._launch.layout import broadcast
from tritongrad._scans import recurrence, trees
from tritongrad._scans.common import fault_in_resets, positions, result_of
from tritongrad._scans.cumulative import CumProd, CumSum, Cumulative
from tritongrad._scans.extrema import Extremum, cummax
from tritongrad._scans.linear import LinearScan
from tritongrad._scans.trees import Axis, Monoid, Words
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

        Masks decide which ranks count, so all build the same graph and meet in the same collectives.
        """
        words = [*last] if resets is None else [*last, resets.any(self.dim, keepdim=True).to(last[0].dtype)]
        packed = torch.stack(torch.broadcast_tensors(*words), -1)
        empty = torch.full((), self.part.length == 0, device=packed.device)
        packed = torch.cat([packed, empty.to(packed.dtype).expand_as(packed[..., :1])], -1)
        *words, empty = self.part.exchanged(packed, self.dim, Partial()).unbind(-1)
        ranks = positions(empty, self.dim)
        ignored = (empty != 0) | (ranks <= self.part.rank if self.reverse else ranks >= self.part.rank)
        state, cuts = monoid.blanked(ignored, words[: len(last)]), [(x != 0) & ~ignored for x in words[len(last) :]]
        carry = [self.last(x) for x in Axis(self.dim, self.reverse, *cuts).scan(monoid, *state)]
        if first:
            first = monoid.blanked(cuts[0].any(self.dim, keepdim=True), first) if cuts else first
            return monoid.combine(first, carry)
        return carry

    def continued(self, monoid: Monoid, carry: Words, state: Words, resets: Tensor | None) -> Words:
        """The shard's own `state` at each step, after the `carry`. That reaches as far as the first reset."""
        if resets is not None:
            behind = cummax(resets, self.dim, reverse=self.reverse, return_indices=False)
            carry = monoid.blanked(behind, torch.broadcast_tensors(*carry, behind)[:-1])
        return monoid.combine(carry, state)


def _line(rule: Rule, operands: Sequence[DTensor], length: int, dim: int, reverse: bool) -> _Line | None:
    """None if the axis is whole on each rank."""
    part = part_of(operands[0].device_mesh, _layouts.forward(rule, operands)[1][0], dim, length)
    return _Line(part, dim, reverse) if part.mesh_dims else None


def _along_dim(resets: Tensor | None, like: Tensor, dim: int) -> Tensor | None:
    """With all of `like`'s dims, and its length."""
    if resets is None:
        return None
    resets = resets[(None,) * (like.ndim - resets.ndim)]
    return resets.expand([like.shape[at] if at == dim else -1 for at in range(like.ndim)])


def _cumulative(
    function: type[Cumulative], run: Callable[..., Tensor], line: _Line, dtype: torch.dtype, x: Tensor, *args: Any
) -> Tensor:
    mask, dim, _, reverse, exclusive, _ = args
    monoid, resets, x = function.monoid, _along_dim(mask, x, line.dim), x.to(dtype)
    # A shard's product may leave the range that the whole one stays in, and large logs would lose their differences.
    x = (
        x.to(torch.promote_types(dtype, torch.float32))
        if function is CumSum and x.is_floating_point()
        else trees.widened(x)
    )
    local = run(x, resets, dim, None, reverse, exclusive, True)
    last = monoid.combine([line.last(local)], [line.last(x)]) if exclusive else [line.last(local)]
    return result_of(line.continued(monoid, line.carry(monoid, last, resets), [local], resets)[0], dtype)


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
    values, indices = line.continued(monoid, line.carry(monoid, list(map(line.last, state)), resets), state, resets)
    values = result_of(values, dtype)
    return function.result_type((values, indices.long())) if return_indices else values


def _linear(run: Callable[..., Tensor], line: _Line, dtype: torch.dtype, a: Tensor, b: Tensor, *args: Any) -> Tensor:
    initial, mask, dim, reverse = args
    a, b = (x.to(torch.promote_types(x.dtype, torch.promote_types(dtype, torch.float32))) for x in (a, b))
    values = run(a, b, None, mask, dim, reverse)
    gates, resets = _along_dim(a, values, line.dim), _along_dim(mask, values, line.dim)
    assert gates is not None
    if resets is not None:
        gates, resets = torch.broadcast_tensors(torch.where(resets, 1, gates), resets)
    gains = CumProd.apply(gates, line.dim, values.dtype, reverse, False, resets)
    first: Words = ()
    if initial is not None:
        start = recurrence.with_dim(initial, line.dim, values.ndim).to(values.dtype).expand_as(line.last(values))
        first = torch.ones_like(start), start
    carry = line.carry(trees.AFFINE, [line.last(gains), line.last(values)], resets, first)
    return result_of(line.continued(trees.AFFINE, carry, [gains, values], resets)[1], dtype)


def scanning(function: Any, run: Callable[..., Any], rule_of: Callable[..., Rule], *args: Any) -> Any:
    """The way of every scan. Without `keep_shards` its rule makes the scanned axis whole."""
    operands, rest = args[: function.operands], args[function.operands :]
    given = function.given(args)
    outlines: Any = [x if x is None else outline_of(x) for x in operands]
    # Every rank raises here, and before any collective.
    if function is LinearScan:
        if fault := recurrence.fault_in(*(*outlines, rest[0])):
            raise fault
        shape, reverse = broadcast(operands[0].shape, operands[1].shape) or (), rest[1]
        on_shard, dtype = functools.partial(_linear, run), recurrence.result_dtype(*outlines[:3])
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
