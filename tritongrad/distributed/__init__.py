"""Sharding rules: which layouts an op can work in, inferred from its inputs or from its outputs.

A mapping gives, for each axis of a tensor, the mesh dimension that shards it, or -1. The ops apply these rules to
DTensors by themselves, so only code that plans layouts needs this module.
"""

from typing import Any as _Any

from tritongrad._core import router as _router
from tritongrad._core.release import publish as _publish
from tritongrad.distributed._rules import (
    Layouts,
    Rule,
    cummax_rule,
    cummin_rule,
    diagonal_rule,
    dist_rule,
    select_rule,
    slice_rule,
    split_rule,
    to_mapping,
    to_placements,
)

__all__ = [
    "Layouts",
    "Rule",
    "cummax_rule",
    "cummin_rule",
    "diagonal_rule",
    "dist_rule",
    "select_rule",
    "slice_rule",
    "split_rule",
    "to_mapping",
    "to_placements",
]
_publish(globals())


def _on_shards(*args: _Any) -> _Any:
    from tritongrad.distributed._table import on_shards  # imports torch.distributed.tensor, which takes a second

    return on_shards(*args)


_router.on_shards = _on_shards
