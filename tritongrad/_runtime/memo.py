"""What was planned for each kind of call, so that a training loop decides everything once.

Backward runs on another thread, and on many hosts each hand-over leaves the CPU's caches cold. A line of Python then
costs several times what a microbenchmark shows. What counts is how many different things a step touches.
"""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tritongrad._runtime import checks, private, tuning
from tritongrad._runtime.layout import PLANS

known: dict[Hashable, Any] = {}
_weight = 0


def _items(key: Any) -> int:
    return 1 + sum(map(_items, key)) if type(key) is tuple else 1


def remember(key: tuple[Any, ...], value: Any) -> Any:
    """Start afresh when full. A plan weighs what its key does: that of a split can hold thousands of pieces."""
    global _weight
    if _weight >= 64 * PLANS:
        known.clear()
    _weight = _items(key) + (_weight if known else 0)
    known[key] = value
    return value


def gradient_pass(recipe: tuple[Any, ...], *tensors: Tensor) -> Any:
    """What runs a backward on `tensors`, the incoming gradients and the saved. None unless `checks.first_order`.

    `recipe` is a planner and its first arguments, all hashable. The tensors follow, and it must not keep them.
    """
    if is_dynamo_compiling() or torch.is_grad_enabled():
        return None
    kinds = private.kinds_of(tensors)
    if kinds is None:
        return recipe[0](*recipe[1:], *tensors) if checks.readable(*tensors) else None
    key = recipe, kinds, tuning.current
    return known.get(key) or remember(key, recipe[0](*recipe[1:], *tensors))
