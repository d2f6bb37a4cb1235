"""Other libraries' forms of our ops. Each takes a case's own tensors, and pays for any change of layout that it needs.

They are optional, run in processes of their own, and are timed without a check.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor


def _accelerated_scan(a: Tensor, b: Tensor, dim: int) -> Tensor:
    scan = importlib.import_module("accelerated_scan.scalar").scan
    a, b = (x.movedim(dim, -1).contiguous() for x in (a, b))
    lines = -1, b.shape[-2], b.shape[-1]
    return scan(a.view(lines), b.view(lines)).view(b.shape).movedim(-1, dim)


def _fla(name: str, log_gates: Tensor, b: Tensor, dim: int) -> Tensor:
    scan = getattr(importlib.import_module("fla.ops.hgrn"), name)
    log_gates, b = (x.movedim(dim, -2).contiguous() for x in (log_gates, b))
    lines = -1, b.shape[-2], b.shape[-1]
    return scan(b.view(lines), log_gates.view(lines))[0].view(b.shape).movedim(-2, dim)


def _with_log_gates(a: Tensor, b: Tensor) -> tuple[Tensor, ...]:
    return a.detach().log().requires_grad_(a.requires_grad), b


class Library(NamedTuple):
    heading: str
    distribution: str
    package: str
    forward: Callable[..., Any]
    """Takes the inputs and then the case's `arguments`."""
    inputs: Callable[..., tuple[Tensor, ...]] = lambda *inputs: inputs
    """Applied once, outside the clock."""


LIBRARIES = {
    "accelerated_scan": Library("accelerated-scan", "accelerated-scan", "accelerated_scan", _accelerated_scan),
    "fla_chunk": Library("fla, chunks", "fla-core", "fla", functools.partial(_fla, "chunk_hgrn"), _with_log_gates),
    "fla_recurrent": Library(
        "fla, serial", "fla-core", "fla", functools.partial(_fla, "fused_recurrent_hgrn"), _with_log_gates
    ),
}
