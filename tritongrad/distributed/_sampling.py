"""farthest_points on shards. Each choice depends on a whole cloud, so only the batch axes stay sharded."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from tritongrad._core.function import tensors_in
from tritongrad.distributed._local import run_local
from tritongrad.distributed._rules import Rule


def farthest_points(function: Any, run: Callable[..., Tensor], *args: Any) -> Tensor:
    if error := function.error(*args):  # on every rank, and before any collective
        raise error
    x, *integers = tensors_in(function, args)
    batch = tuple(range(x.ndim - 2))
    clouds = batch if args[2] is None else (None,)
    rule = Rule(((*batch, None, None), *[clouds] * len(integers)), ((*clouds, None),))
    return run_local(run, rule, args[:4], *args[4:])
