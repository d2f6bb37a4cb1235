"""The sampling ops under `vmap`. All their operands have the same batch dims, and the samples are one more."""

import math
from collections.abc import Sequence

from torch import Tensor

from tritongrad._core.batching import BatchingRule, Run, expanded, one_by_one, samples_in
from tritongrad._ops.neighbours.query import MAX_ROWS
from tritongrad._ops.sampling.reference import Ball, Selection


def _forward(run: Run, settings: Selection | Ball, *operands: Tensor) -> Sequence[Tensor]:
    operands = tuple([expanded(x, samples_in(operands)) for x in operands])
    packed = isinstance(settings, Selection) and settings.packed  # packed clouds have no batch dims
    if packed or any(math.prod(x.shape[:-1]) >= MAX_ROWS for x in operands):
        return one_by_one(run, settings, *operands)
    return run(settings, *operands)


INDICES = BatchingRule(_forward, None)
