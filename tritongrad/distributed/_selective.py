"""selective_scan on shards of the batch or the channels. No rank needs another's data."""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from tritongrad._core.function import tensors_in
from tritongrad._ops.selective.problem import Operands, argument_error
from tritongrad.distributed import _placements
from tritongrad.distributed._local import AxisShard, axis_shard, run_local
from tritongrad.distributed._rules import Labels, Rule

_BATCH, _CHANNELS = 0, 1


def _rule(given: Operands, last_state: bool) -> Rule:
    """Every rank gets all the groups of B and C, which are small, so shards of the channels need not follow them."""
    steps, states = (_BATCH, _CHANNELS, None), (_CHANNELS, None)
    B, C = (states if x.ndim == 2 else (_BATCH, *[None] * (x.ndim - 1)) for x in (given.B, given.C))
    resets: Labels = () if given.resets is None else (None,) * given.resets.ndim
    if given.resets is not None and given.resets.shape[:-1] == given.u.shape[:1]:
        resets = _BATCH, None
    labels = steps, steps, states, B, C, (_CHANNELS,), steps, (_CHANNELS,), steps, resets
    inputs = tuple(each for each, x in zip(labels, given, strict=True) if x is not None)
    return Rule(inputs, (steps,) * (1 + last_state))


def _own_groups(M: Tensor, channels: int, shard: AxisShard) -> Tensor:
    """B or C for a rank's shard of the channels. Where that cuts a group, all are divided into equal smaller ones."""
    if M.ndim != 4 or M.shape[1] == 1 or not (shard.mesh_dims and channels):
        return M
    start, length = (shard.start, shard.length) if shard.length else (0, 1)  # an empty shard has a placeholder channel
    width = channels // M.shape[1]
    narrower = math.gcd(width, start, length)
    touched = M[:, start // width : (start + length - 1) // width + 1]
    divided = touched.unsqueeze(2).expand(-1, -1, width // narrower, -1, -1).flatten(1, 2)
    return divided.narrow(1, start % width // narrower, length // narrower)


def selective_scan(function: Any, run: Callable[..., Any], *args: Any) -> Any:
    whole, options, tensors = (
        Operands(*args[: function.operands]),
        args[function.operands :],
        tensors_in(function, args),
    )
    if error := argument_error(whole):  # on every rank, and before any collective
        raise error
    rule, channels = _rule(whole, last_state=options[1]), whole.u.shape[1]
    shard = axis_shard(tensors[0].device_mesh, _placements.for_forward(rule, tensors)[0][0], 1, channels)

    def local(u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, *others: Any) -> Any:
        return run(u, delta, A, _own_groups(B, channels, shard), _own_groups(C, channels, shard), *others)

    return run_local(local, rule, args[: function.operands], *options)
