"""Running an op on each rank's shards, and exchanging a summary of an axis that stays sharded."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from tritongrad._core.layout import cdiv
from tritongrad._ops.neighbours.reference import Neighbours
from tritongrad.distributed import _placements
from tritongrad.distributed._boundary import ShardSpec, from_local, make_dtensor, meta_like, shard_of, to_local
from tritongrad.distributed._placements import Placements, sharded_axes
from tritongrad.distributed._rules import Rule


def specs_of(operands: Sequence[DTensor], placements: Sequence[Placements]) -> list[ShardSpec]:
    return [
        ShardSpec(x.device_mesh, x.shape, each, _placements.of_gradient(each, placements))
        for x, each in zip(operands, placements, strict=True)
    ]


def _with_placeholder(x: Tensor, spec: ShardSpec) -> Tensor:
    """A tensor with one position where the shard `x` has none. It depends on `x`, with a gradient of exactly zero."""
    axes = sharded_axes(spec.value)
    shape = [1 if axis in axes and size == 0 < spec.shape[axis] else size for axis, size in enumerate(x.shape)]
    # Nothing may be saved, or a checkpoint would recompute further on this rank than on the others.
    # The cat is 2-D because its backward drops the graph of a 1-D empty input.
    return torch.cat([x.flatten()[:0, None], x.new_zeros(math.prod(shape), 1)]).view(shape)


def _packed_like(result: Any, tensors: Sequence[Tensor]) -> Any:
    """The `tensors` as the op returns them: alone, or in a tuple of the type of `result`."""
    if isinstance(result, Tensor):
        return tensors[0]
    return Neighbours(*tensors) if isinstance(result, Neighbours) else type(result)(tensors)


def as_tuple(result: Any) -> tuple[Tensor, ...]:
    return (result,) if isinstance(result, Tensor) else tuple(result)


def run_local(run: Callable[..., Any], rule: Rule, operands: Sequence[DTensor | None], *options: Any) -> Any:
    """`run(*shards, *options)` as DTensors. An operand may be None, and `rule` then leaves it out.

    `run` must itself reduce over any axis that stays sharded and is not the outputs'.
    """
    given = [x for x in operands if x is not None]
    inputs, outputs = _placements.for_forward(rule, given)
    specs = specs_of(given, inputs)
    shards = list(map(to_local, given, specs))
    sizes, empty = {}, set()
    for local, spec, labels in zip(shards, specs, rule._inputs, strict=True):
        for axis in sharded_axes(spec.value):
            sizes[labels[axis]] = spec.shape[axis]
            if local.shape[axis] == 0 < spec.shape[axis]:
                empty.add(labels[axis])
    if empty:
        # An empty input takes another path, with other errors and another graph. This rank could then miss a collective
        # in backward and hang the others. So it goes through the same motions, and drops the result.
        shards = list(map(_with_placeholder, shards, specs))

    result = run(*[None if x is None else shards.pop(0) for x in operands], *options)
    results = []
    for local, placements, labels in zip(as_tuple(result), outputs, rule._outputs, strict=True):
        shape = [sizes.get(label, size) for label, size in zip(labels, local.shape, strict=True)]
        for axis, label in enumerate(labels):
            if label in empty:
                local = local.narrow(axis, 0, 0)
        results.append(from_local(local, ShardSpec(given[0].device_mesh, shape, placements, placements)))
    return _packed_like(result, results)


class _Empty(torch.autograd.Function):
    """DTensors without a shard, with the shapes and dtypes of `metas`, that depend on `sources`."""

    @staticmethod
    def forward(ctx: Any, metas: Sequence[Tensor], *sources: DTensor) -> tuple[DTensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.metas = list(map(meta_like, sources))
        mesh, nothing = sources[0].device_mesh, shard_of(sources[0])
        placements = (Replicate(),) * mesh.ndim
        # Given no shape, from_local takes the local tensor's, so that has to be a scalar's.
        return tuple(make_dtensor(nothing.new_zeros((), dtype=x.dtype), mesh, placements, x.shape) for x in metas)

    @staticmethod
    def backward(ctx: Any, *grads: DTensor | None) -> tuple[DTensor | None, ...]:
        used = [grad for grad in grads if grad is not None]
        if not used:
            return (None,) * len(ctx.needs_input_grad)
        results = _Empty.apply(ctx.metas, *used)
        return None, *(x if needed else None for x, needed in zip(results, ctx.needs_input_grad[1:], strict=True))


def run_outside_mesh(run: Callable[..., Any], operands: Sequence[DTensor | None], *options: Any) -> Any:
    """For a rank that is outside the mesh. It holds no data and joins no collective, but runs the same program."""
    meta = run(*map(meta_like, operands), *options)
    return _packed_like(meta, _Empty.apply(as_tuple(meta), *[x for x in operands if x is not None]))


class AxisShard(NamedTuple):
    """One rank's part of an axis that stays sharded."""

    mesh: DeviceMesh
    mesh_dims: list[int]
    """Those that shard the axis. With none, the part is all of it."""
    ranks: int
    rank: int
    start: int
    length: int
    final: int
    """The rank that has the axis's last position. Those after it are empty, but some before it may be too."""

    def all_gather(self, x: Tensor, dim: int, gradient: Placement) -> Tensor:
        """Every rank's `x`, along a `dim` of size 1. The ranks' gradients of that make up the whole as `gradient` says.

        Nothing crosses the other mesh dimensions, so they count as replicated.
        """
        shape = [self.ranks if at == dim else size for at, size in enumerate(x.shape)]
        own, whole, backward = (
            tuple([each if at in self.mesh_dims else Replicate() for at in range(self.mesh.ndim)])
            for each in (Shard(dim), Replicate(), gradient)
        )
        sharded = from_local(x, ShardSpec(self.mesh, shape, own, own))
        return to_local(sharded, ShardSpec(self.mesh, shape, whole, backward))


def axis_shard(mesh: DeviceMesh, placements: Placements, dim: int, length: int) -> AxisShard:
    """This rank's part of the axis `dim` >= 0, which has that `length` in all."""
    mesh_dims = [at for at, each in enumerate(placements) if each.is_shard(dim)]
    rank, ranks, start, final, tail = 0, 1, 0, 0, max(length, 1)
    for at in mesh_dims:
        own, count = mesh.get_local_rank(at), mesh.size(at)
        skipped = min(own * cdiv(length, count), length)
        rank, ranks, start = rank * count + own, ranks * count, start + skipped
        length = min(cdiv(length, count), length - skipped)
        before, rest = divmod(tail - 1, cdiv(tail, count))
        final, tail = final * count + before, rest + 1
    return AxisShard(mesh, mesh_dims, ranks, rank, start, length, final)
