"""knn under `vmap`. The samples are one more batch dim, along which the two clouds broadcast."""

from collections.abc import Sequence

from torch import Tensor

from tritongrad._core.batching import BatchingRule, Run, aligned, expanded, one_by_one, samples_in
from tritongrad._ops.neighbours.query import Query, too_many


def _forward(run: Run, query: Query, x: Tensor, y: Tensor, *extents: Tensor) -> Sequence[Tensor]:
    if query.packed:  # packed clouds have no batch dims
        return one_by_one(run, query, x, y, *extents)
    clouds, given, lengths = aligned((x, y)), iter(extents), []
    for side, padded in enumerate((query.x_padded, query.y_padded)):
        if padded:  # a cloud and its lengths have the same batch dims
            own = aligned([next(given)], clouds[side].ndim - 2)[0]
            clouds[side] = expanded(clouds[side], samples_in((clouds[side], own)))
            lengths.append(own.expand(clouds[side].shape[:-2]))
    return one_by_one(run, query, x, y, *extents) if too_many(*clouds) else run(query, *clouds, *lengths)


def _backward(run: Run, query: Query, grad: Tensor, x: Tensor, y: Tensor, *results: Tensor) -> Sequence[Tensor]:
    """It needs only the indices, so packed clouds are like any others."""
    samples, sides = samples_in((grad, x, y, *results)), zip(aligned((x, y)), query.wanted, strict=False)
    clouds = [expanded(cloud, samples) if wanted else cloud for cloud, wanted in sides]
    if too_many(*clouds):
        return one_by_one(run, query, grad, x, y, *results)
    return run(query, expanded(grad, samples), *clouds, *[expanded(each, samples) for each in results])


NEIGHBOURS = BatchingRule(_forward, _backward)
