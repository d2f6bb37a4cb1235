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
from tritongrad._ops.neighbours.reference.formulas import as_scores, first_of
from tritongrad._ops.neighbours.reference.query import Neighbours, fault_in
from tritongrad.distributed import _layouts
from tritongrad.distributed._local import by_rule
from tritongrad.distributed._parts import Part, part_of
from tritongrad.distributed._rule import Rule


def _within(part: Part, lengths: Tensor | None) -> Tensor | None:
    return None if lengths is None else lengths.long().clamp(part.start, part.start + part.length) - part.start


def _merged(part: Part, found: Neighbours, k: int) -> Neighbours:
    """The ranks come in the order of their rows, so the lower index still wins a tie."""
    indices = torch.where(found.indices < 0, -1, found.indices + part.start)
    own = torch.stack([found.distances.double(), indices], -1)
    distances, indices = part.exchanged(own.unsqueeze(-3), own.ndim - 2, Replicate()).flatten(-3, -2).unbind(-1)
    best = first_of(as_scores(distances.detach()).masked_fill(indices < 0, math.inf), k)
    return Neighbours(distances.gather(-1, best), indices.gather(-1, best).long())


def searching(function: Any, run: Callable[..., Neighbours], rule_of: Callable[..., Rule], *args: Any) -> Neighbours:
    operands, (k, *options), given = args[:4], args[4:], tensors_in(function, args)
    if fault := fault_in("knn", *args):  # on every rank, and before any collective
        raise fault
    rule = rule_of(*args)
    sides = zip(given[:2], _layouts.forward(rule, given)[0], strict=False)
    queries, rows = (part_of(each.device_mesh, placed, each.ndim - 2, each.shape[-2]) for each, placed in sides)

    def local(x: Tensor, y: Tensor, *lengths: Tensor) -> Neighbours:
        x_lengths = _within(queries, None if operands[2] is None else lengths[0])
        y_lengths = _within(rows, None if operands[3] is None else lengths[-1])
        if not rows.mesh_dims:
            return run(x, y, x_lengths, y_lengths, k, *options)
        if y_lengths is None:  # an empty shard has a made-up row
            y_lengths = torch.full(y.shape[:-2], rows.length, device=y.device)
        dtype = cdist_dtype(x)
        unrounded = x.to(precise(dtype)), y.to(precise(dtype))
        distances, indices = _merged(rows, run(*unrounded, x_lengths, y_lengths, k, *options), k)
        return Neighbours(distances.to(dtype), indices)

    return by_rule(local, rule, given, ())
