"""How far two sets of gradients differ."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

Gradients = Mapping[str, Tensor | None]


class Difference(NamedTuple):
    relative: float
    """The norm of all the differences over that of all of torch's gradients."""
    mostly_in: str


def _norm(x: Tensor) -> float:
    """Infinite if x holds a NaN."""
    norm = torch.linalg.vector_norm(x, dtype=torch.promote_types(x.dtype, torch.float32)).item()
    return math.inf if math.isnan(norm) else norm


def difference(ours: Gradients, theirs: Gradients) -> Difference:
    """A missing gradient counts as zero. An infinity or a NaN that both sides have counts as no difference."""
    errors, norms = {}, []
    for name in ours:
        a, b = (torch.zeros(()) if x is None else x.detach().to_dense() for x in (ours[name], theirs[name]))
        errors[name] = _norm((a - b).masked_fill_((a == b) | (a.isnan() & b.isnan()), 0))
        norms.append(_norm(b.nan_to_num(0, 0, 0)))
    error, norm = math.hypot(*errors.values()), math.hypot(*norms)
    return Difference(error / norm if norm else math.inf if error else 0.0, max(errors, key=errors.__getitem__))
