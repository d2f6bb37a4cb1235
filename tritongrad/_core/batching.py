"""What a batching rule is, and the steps that the ops' rules share."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

Run = Callable[..., Sequence[Tensor]]
"""(settings, *tensors): one direction of an op. It takes what that direction's planner does."""


class BatchingRule(NamedTuple):
    """How an op takes the samples of a `vmap` as one batch. Each direction is a function of (run, settings, *tensors).

    Each tensor has one more dim in front, with the samples. Its size is 1 in a tensor that all the samples share. Each
    result must have that dim at its full size, so a shared operand gets a gradient for each sample. A gradient may have
    more dims of size 1 than its operand, in front of the operand's own.
    """

    forward: Run
    backward: Run | None
    """None for an op that has no gradient."""


def vmap_by(
    rule: Run, run: Run, settings: Any, dims: Sequence[int | None], tensors: Sequence[Tensor]
) -> tuple[tuple[Tensor, ...], int]:
    """The `vmap` method of a Function, from one direction of a rule."""
    stacks = [x.unsqueeze(0) if dim is None else x.movedim(dim, 0) for x, dim in zip(tensors, dims, strict=True)]
    if all(map(len, stacks)):
        return tuple(rule(run, settings, *stacks)), 0
    # No plan takes an empty batch, and many of torch's own rules fail on one. So a sample of zeros stands in, with
    # every flag set, which is also something that a forward could have saved.
    stacks = [torch.cat([x[:0], x.new_full((1, *x.shape[1:]), x.dtype == torch.bool)]) for x in stacks]
    return tuple([x[:0] for x in rule(run, settings, *stacks)]), 0


def samples_in(tensors: Sequence[Tensor]) -> int:
    return max(x.shape[0] for x in tensors)


def expanded(x: Tensor, samples: int) -> Tensor:
    """A view that has every sample, even if they share `x`."""
    return x if x.shape[0] == samples else x.expand(samples, *x.shape[1:])


def aligned(tensors: Sequence[Tensor], ndim: int = 0) -> list[Tensor]:
    """Views with equally many dims, at least `ndim`, which broadcast as each sample's tensors do."""
    ndim = max(ndim, *[x.ndim for x in tensors])
    return [x if x.ndim == ndim else x[(slice(None), *[None] * (ndim - x.ndim))] for x in tensors]


def one_by_one(run: Run, settings: Any, *tensors: Tensor) -> list[Tensor]:
    """The rule for samples that no single call can take together."""
    samples = zip(*[expanded(x, samples_in(tensors)).unbind() for x in tensors], strict=True)
    return list(map(torch.stack, zip(*[run(settings, *sample) for sample in samples], strict=True)))
