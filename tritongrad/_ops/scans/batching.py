"""The scans under `vmap`. The samples are more lines to scan, and both directions take them alike."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tritongrad._core.batching import BatchingRule, Run, aligned, expanded, samples_in


def _scan(run: Run, settings: Any, *tensors: Tensor) -> Sequence[Tensor]:
    """For tensors that all have one shape."""
    if tensors[0].ndim == 1:  # each sample is a scalar, and so a line of one step
        return [x.squeeze(1) for x in _scan(run, settings, *aligned(tensors, 2))]
    return run(settings._replace(dim=settings.dim + 1), *[expanded(x, samples_in(tensors)) for x in tensors])


def _recurrence(run: Run, settings: Any, b: Tensor, *others: Tensor) -> Sequence[Tensor]:
    """The gates, any initial state and any resets broadcast to the result."""
    b = expanded(b, samples_in((b, *others)))
    return run(settings._replace(dim=settings.dim + 1), *aligned((b, *others)))


def _recurrence_gradients(run: Run, settings: Any, *tensors: Tensor) -> Sequence[Tensor]:
    return _scan(run, settings, *aligned(tensors))


SCAN = BatchingRule(_scan, _scan)
RECURRENCE = BatchingRule(_recurrence, _recurrence_gradients)
