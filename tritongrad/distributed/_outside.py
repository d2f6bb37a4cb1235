"""The ops on a rank that is outside the mesh. It holds no data and joins no collective, but runs the same program."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from tritongrad.distributed._boundary import assembled, outline_of, shard_of
from tritongrad.distributed._local import like


class _Empty(torch.autograd.Function):
    """DTensors without a shard, like `outlines`, that depend on `sources`."""

    @staticmethod
    def forward(ctx: Any, outlines: Sequence[Tensor], *sources: DTensor) -> tuple[DTensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.outlines = list(map(outline_of, sources))
        mesh, nothing = sources[0].device_mesh, shard_of(sources[0])
        placements = (Replicate(),) * mesh.ndim
        # Given no shape, from_local takes the local tensor's, so that has to be a scalar's.
        return tuple(assembled(nothing.new_zeros((), dtype=x.dtype), mesh, placements, x.shape) for x in outlines)

    @staticmethod
    def backward(ctx: Any, *grads: DTensor | None) -> tuple[DTensor | None, ...]:
        used = [grad for grad in grads if grad is not None]
        if not used:
            return (None,) * len(ctx.needs_input_grad)
        results = _Empty.apply(ctx.outlines, *used)
        return None, *(x if needed else None for x, needed in zip(results, ctx.needs_input_grad[1:], strict=True))


def without_shards(run: Callable[..., Any], operands: Sequence[DTensor | None], args: Sequence[Any]) -> Any:
    outline = run(*[None if x is None else outline_of(x) for x in operands], *args)
    given = [x for x in operands if x is not None]
    if isinstance(outline, Tensor):
        return _Empty.apply([outline], *given)[0]
    return like(outline, _Empty.apply(list(outline), *given))
