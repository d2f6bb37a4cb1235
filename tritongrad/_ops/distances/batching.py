"""The distances under `vmap`. The samples are one more dim along which the operands broadcast."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tritongrad._core.batching import BatchingRule, Run, aligned, expanded, samples_in
from tritongrad._ops.distances.reference import blocks
from tritongrad._ops.distances.reference.problem import Problem


def _batched(problem: Problem) -> Problem:
    if problem.pairs:
        return problem._replace(triangle=False)
    if not problem.dims:  # each sample is a scalar, which gets a dim to reduce
        return problem._replace(dims=(1,), keepdim=False)
    return problem._replace(dims=tuple([dim + 1 for dim in problem.dims]))


def _forward(run: Run, problem: Problem, a: Tensor, b: Tensor) -> Sequence[Tensor]:
    if not problem.triangle:
        return run(_batched(problem), *aligned((a, b), 2))
    # pdist has no batches, so it takes the upper triangle of cdist. That depends on both of the operands.
    count, whole = a.shape[1], _batched(problem)._replace(wanted=(problem.wanted[0],) * 2)
    rows, columns = torch.triu_indices(count, count, 1, device=a.device)
    places = rows * count + columns
    return [matrix.flatten(1).index_select(1, places) for matrix in run(whole, a, b)]


def _backward(run: Run, problem: Problem, grad: Tensor, *saved: Tensor) -> Sequence[Tensor]:
    samples, norms = samples_in((grad, *saved)), list(saved[2:])
    if problem.triangle:  # with symmetric weights, the first operand's gradient is the whole of pdist's
        count = saved[0].shape[1]
        grad, *norms = [blocks.rows_of_matrix(x, count, (0, count)) for x in (grad, *norms)]
    pairs = zip(aligned(saved[:2], 2), problem.as_saved(*problem.wanted), strict=True)
    operands = [expanded(x, samples) if wanted else x for x, wanted in pairs]
    return run(_batched(problem), expanded(grad, samples), *operands, *[expanded(x, samples) for x in norms])


NORM = BatchingRule(_forward, _backward)
