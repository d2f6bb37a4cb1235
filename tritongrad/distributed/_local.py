"""Running a scan or a distance on each rank's shards, where no rank needs another's data."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from tritongrad._core.function import Function
from tritongrad._ops.neighbours.reference.query import Neighbours
from tritongrad.distributed import _layouts
from tritongrad.distributed._boundary import Frame, unwrap, wrap
from tritongrad.distributed._layouts import Placements, sharded_axes
from tritongrad.distributed._rule import Rule


def frames(operands: Sequence[DTensor], placements: Sequence[Placements]) -> list[Frame]:
    return [
        Frame(x.device_mesh, x.shape, each, _layouts.of_gradient(each, placements))
        for x, each in zip(operands, placements, strict=True)
    ]


def _made_up(x: Tensor, frame: Frame) -> Tensor:
    """A tensor with one position where the shard `x` has none. It depends on `x`, with a gradient of exactly zero."""
    axes = sharded_axes(frame.value)
    shape = [1 if axis in axes and size == 0 < frame.shape[axis] else size for axis, size in enumerate(x.shape)]
    # Nothing may be saved, or a checkpoint would recompute further on this rank than on the others.
    # The cat is 2-D because its backward drops the graph of a 1-D empty input.
    return torch.cat([x.flatten()[:0, None], x.new_zeros(math.prod(shape), 1)]).view(shape)


def like(result: Any, results: Sequence[Tensor]) -> Any:
    """The `results` in a tuple of the kind of `result`. torch's own named tuples take one sequence."""
    return Neighbours(*results) if isinstance(result, Neighbours) else type(result)(results)


def by_rule(run: Callable[..., Any], rule: Rule, operands: Sequence[DTensor], args: Sequence[Any]) -> Any:
    """`run(*operands, *args)`, which must itself reduce over any axis that stays sharded and is not the outputs'."""
    inputs, outputs = _layouts.forward(rule, operands)
    sides = frames(operands, inputs)
    shards = list(map(unwrap, operands, sides))
    sizes, empty = {}, set()
    for local, frame, labels in zip(shards, sides, rule._inputs, strict=True):
        for axis in sharded_axes(frame.value):
            sizes[labels[axis]] = frame.shape[axis]
            if local.shape[axis] == 0 < frame.shape[axis]:
                empty.add(labels[axis])
    if empty:
        # An empty input takes another path, with other errors and another graph. This rank could then miss a collective
        # in backward and hang the others. So it goes through the same motions, and drops the result.
        shards = list(map(_made_up, shards, sides))

    result = run(*shards, *args)
    results = []
    for local, placements, labels in zip(
        (result,) if isinstance(result, Tensor) else result, outputs, rule._outputs, strict=True
    ):
        shape = [sizes.get(label, size) for label, size in zip(labels, local.shape, strict=True)]
        for axis, label in enumerate(labels):
            if label in empty:
                local = local.narrow(axis, 0, 0)
        results.append(wrap(local, Frame(operands[0].device_mesh, shape, placements, placements)))
    return results[0] if isinstance(result, Tensor) else like(result, results)


def locally(function: type[Function], run: Callable[..., Any], rule: Callable[..., Rule], *args: Any) -> Any:
    return by_rule(run, rule(*args), args[: function.operands], args[function.operands :])
