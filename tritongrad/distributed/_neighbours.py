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
from tritongrad._ops.neighbours.reference import Neighbours, argument_error, as_scores, first_of
from tritongrad.distributed import _placements
from tritongrad.distributed._local import AxisShard, axis_shard, run_local
from tritongrad.distributed._rules import knn_rule


def _within(shard: AxisShard, lengths: Tensor | None) -> Tensor | None:
    return None if lengths is None else lengths.long().clamp(shard.start, shard.start + shard.length) - shard.start


def _merged(shard: AxisShard, found: Neighbours, k: int) -> Neighbours:
    """The ranks come in the order of their rows, so the lower index still wins a tie."""
    indices = torch.where(found.indices < 0, -1, found.indices + shard.start)
    own = torch.stack([found.distances.double(), indices], -1)
    distances, indices = shard.all_gather(own.unsqueeze(-3), own.ndim - 2, Replicate()).flatten(-3, -2).unbind(-1)
    best = first_of(as_scores(distances.detach()).masked_fill(indices < 0, math.inf), k)
    return Neighbours(distances.gather(-1, best), indices.gather(-1, best).long())


def knn(function: Any, run: Callable[..., Neighbours], *args: Any) -> Neighbours:
    if error := argument_error("knn", *args):  # on every rank, and before any collective
        raise error
    given = tensors_in(function, args)
    rule = knn_rule(*[each.shape for each in given])
    points = zip(given[:2], _placements.for_forward(rule, given)[0], strict=False)
    queries, rows = (axis_shard(each.device_mesh, placed, each.ndim - 2, each.shape[-2]) for each, placed in points)

    def local(x: Tensor, y: Tensor, x_lengths: Any, y_lengths: Any, k: int, *options: Any) -> Neighbours:
        x_lengths, y_lengths = _within(queries, x_lengths), _within(rows, y_lengths)
        if not rows.mesh_dims:
            return run(x, y, x_lengths, y_lengths, k, *options)
        if y_lengths is None:  # an empty shard has a placeholder row
            y_lengths = torch.full(y.shape[:-2], rows.length, device=y.device)
        dtype = cdist_dtype(x)
        unrounded = x.to(precise(dtype)), y.to(precise(dtype))
        distances, indices = _merged(rows, run(*unrounded, x_lengths, y_lengths, k, *options), k)
        return Neighbours(distances.to(dtype), indices)

    return run_local(local, rule, args[:4], *args[4:])
