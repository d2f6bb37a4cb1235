"""knn on shards. Where the rows of y are sharded, each rank searches its own, and all merge the k best of each."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import Replicate

from tritongrad._core.checks import precise
from tritongrad._core.function import tensors_in
from tritongrad._ops.distances.reference.problem import cdist_dtype
from tritongrad._ops.neighbours.arguments import knn_error
from tritongrad._ops.neighbours.reference import Neighbours
from tritongrad._ops.neighbours.selection import as_scores, first_of
from tritongrad.distributed import _placements
from tritongrad.distributed._local import AxisShard, axis_shard, run_local
from tritongrad.distributed._rules import knn_rule


def _within(shard: AxisShard, extents: Tensor | None) -> Tensor | None:
    """Lengths or offsets, counted from the start of this rank's rows."""
    return None if extents is None else extents.long().clamp(shard.start, shard.start + shard.length) - shard.start


def _gathered(shard: AxisShard, distances: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """Every rank's candidates. The ranks come in the order of their rows, so the lower index still wins a tie."""
    own = torch.stack([distances.double(), torch.where(indices < 0, -1, indices + shard.start)], -1)
    distances, indices = shard.all_gather(own.unsqueeze(-3), own.ndim - 2, Replicate()).flatten(-3, -2).unbind(-1)
    return distances, indices.long()


def knn(function: Any, run: Callable[..., Neighbours], *args: Any) -> Neighbours:
    if error := knn_error(*args):  # on every rank, and before any collective
        raise error
    given = tensors_in(function, args)
    rule = knn_rule(*[each.shape for each in given])
    points = zip(given[:2], _placements.for_forward(rule, given)[0], strict=False)
    queries, rows = (axis_shard(each.device_mesh, placed, each.ndim - 2, each.shape[-2]) for each, placed in points)

    k, p, squared, radius, exclude_self = options = args[function.operands :]

    def local(x: Tensor, y: Tensor, *extents: Any) -> Neighbours:
        x_lengths, y_lengths, *offsets = map(_within, (queries, rows) * 2, extents)
        if not (rows.mesh_dims or (exclude_self and queries.mesh_dims)):
            return run(x, y, x_lengths, y_lengths, *offsets, *options)
        if y_lengths is None and offsets[1] is None:  # an empty shard has a placeholder row
            y_lengths = torch.full(y.shape[:-2], rows.length, device=y.device)
        dtype = cdist_dtype(x)
        # A shard numbers its rows from its own start, so a query finds one row more and drops itself afterwards.
        operands = x.to(precise(dtype)), y.to(precise(dtype)), x_lengths, y_lengths, *offsets
        distances, indices = run(*operands, k + exclude_self, p, squared, radius, False)
        if rows.mesh_dims:
            distances, indices = _gathered(rows, distances, indices)
        if exclude_self:
            own = indices == queries.start + torch.arange(x.shape[-2], device=x.device)[:, None]
            distances, indices = distances.masked_fill(own, math.inf), indices.masked_fill(own, -1)
        best = first_of(as_scores(distances.detach()).masked_fill(indices < 0, math.inf), k)
        return Neighbours(distances.gather(-1, best).to(dtype), indices.gather(-1, best))

    return run_local(local, rule, args[: function.operands])
