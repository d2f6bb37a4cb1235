"""Views of a DTensor, and their gradients.

A view is linear and saves nothing, so its backward need not use the layout of its forward. It follows the incoming
gradients instead, and a `Partial` passes through in both directions.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from tritongrad._core import checks, modes
from tritongrad._core.function import Function
from tritongrad._core.layout import Ints
from tritongrad._ops.views.api.gradients import Embedding
from tritongrad.distributed import _layouts
from tritongrad.distributed._boundary import assembled, lent, moved, outline_of, owned, related, shard_of
from tritongrad.distributed._layouts import Placements
from tritongrad.distributed._rule import Rule

Grads = Sequence[Tensor | None]


class _Map(NamedTuple):
    """A view op with its arguments."""

    rule: Rule
    shape: Ints
    take: Callable[[Tensor], Any]
    """By the torch op, of a shard or of a meta tensor."""
    embed: Callable[[Ints, Grads], Tensor]
    """The gradient of a shard of that shape."""


def _frozen(arg: Any) -> Any:
    """Backward reads the arguments again, by when the caller may have changed a list or a tensor."""
    if isinstance(arg, Tensor):
        return arg.clone()
    return tuple(map(_frozen, arg)) if isinstance(arg, (list, tuple)) else arg


def _each(result: Any) -> tuple[Tensor, ...]:
    return (result,) if isinstance(result, Tensor) else tuple(result)


class _Take(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: _Map, outputs: Sequence[Placements], x: DTensor) -> tuple[DTensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.op, ctx.placements, ctx.mesh = op, x.placements, x.device_mesh
        parts = zip(_each(op.take(shard_of(x))), outputs, _each(op.take(outline_of(x))), strict=True)
        # As views of x that a Function returns, these refuse the in-place writes that autograd could not follow.
        return tuple(
            related(assembled(local, x.device_mesh, placements, like.shape, like.stride()), x, torch.ops.aten.alias)
            for local, placements, like in parts
        )

    @staticmethod
    def backward(ctx: Any, *grads: DTensor | None) -> tuple[None, None, DTensor | None]:
        _layouts.check_mesh(ctx.mesh, *(grad for grad in grads if grad is not None))
        return None, None, _embed(ctx.op, grads, ctx.placements) if any(g is not None for g in grads) else None


def _placed(op: _Map, x: DTensor) -> tuple[DTensor, list[Placements]]:
    """`x` in a layout in which its views can be taken, and their placements."""
    (base,), outputs = _layouts.forward(op.rule, (x,))
    given = _layouts.known(x)
    return moved(x, _layouts.with_partials(base, given)), [_layouts.with_partials(each, given) for each in outputs]


class _Embed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: _Map, placements: Placements, *grads: DTensor | None) -> DTensor:
        ctx.set_materialize_grads(False)
        ctx.op = op
        shards = [None if grad is None else lent(shard_of(grad)) for grad in grads]
        at, grad = next((at, grad) for at, grad in enumerate(grads) if grad is not None)
        sizes = dict(zip(op.rule._outputs[at], shard_of(grad).shape, strict=True))
        sharded = _layouts.sharded_axes(placements)
        shape = tuple(sizes[axis] if axis in sharded else size for axis, size in enumerate(op.shape))
        return assembled(owned(op.embed(shape, shards)), grad.device_mesh, placements, op.shape)

    @staticmethod
    def backward(ctx: Any, grad: DTensor | None) -> tuple[DTensor | None, ...]:
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        grad, outputs = _placed(ctx.op, grad)
        views = zip(_Take.apply(ctx.op, outputs, grad), ctx.needs_input_grad[2:], strict=True)
        return None, None, *(each if needed else None for each, needed in views)


def _embed(op: _Map, grads: Sequence[DTensor | None], earlier: Placements | None) -> DTensor:
    base, outputs = _layouts.backward(op.rule, grads, earlier)
    placed = (None if grad is None else moved(grad, each) for grad, each in zip(grads, outputs, strict=True))
    return _Embed.apply(op, base, *placed)


class _LocalGradient:
    """The local op's own backward, reached through views of a stand-in that holds one element."""

    def __init__(self, run: Callable[[Tensor], Any], like: Tensor) -> None:
        self._run, self._dtype, self._device = run, like.dtype, like.device
        self._mode = modes.current.mode  # backward may run on another thread
        self._graphs: dict[Ints, tuple[Tensor, tuple[Tensor, ...]]] = {}

    def graph(self, shape: Ints) -> tuple[Tensor, tuple[Tensor, ...]]:
        if shape not in self._graphs:
            base = torch.empty_strided(shape, (0,) * len(shape), dtype=self._dtype, device=self._device)
            with torch.enable_grad(), modes.routing(self._mode):
                self._graphs[shape] = base, _each(self._run(base.requires_grad_()))
        return self._graphs[shape]

    def __call__(self, shape: Ints, grads: Grads) -> Tensor:
        base, views = self.graph(shape)
        used = [each for each, grad in zip(views, grads, strict=True) if grad is not None]
        return torch.autograd.grad(used, base, [grad for grad in grads if grad is not None], retain_graph=True)[0]


def as_view(
    function: type[Function], run: Callable[..., Any], rule: Callable[..., Rule], x: DTensor, *args: Any
) -> Any:
    """The Function's views of `x`, with the gradient of `run`."""
    take = function.reference
    outline = take(outline_of(x), *args)  # torch checks the arguments, alike on every rank
    if not _each(outline):
        return ()
    shape, args = tuple(x.shape), _frozen(args)
    gradient = _LocalGradient(lambda local: run(local, *args), x)
    op = _Map(rule(shape, len(_each(outline)), *args), shape, lambda local: take(local, *args), gradient)
    x, outputs = _placed(op, x)
    # The route is chosen, and recorded, in forward.
    if checks.needs_grad(x):
        gradient.graph(tuple(shard_of(x).shape))
    else:
        run(shard_of(x), *args)
    views = _Take.apply(op, outputs, x)
    return views[0] if isinstance(outline, Tensor) else views


def as_embedding(
    function: type[Embedding], run: Callable[..., Any], rule: Callable[..., Rule], grad: DTensor, sizes: Any, *args: Any
) -> DTensor:
    """`run(grad, sizes, *args)`, the raw gradient of a view."""
    take = function.view.reference
    outline = take(torch.empty(sizes, device="meta"), *args)
    shape, args = tuple(map(int, sizes)), _frozen(args)
    op = _Map(
        rule(shape, 1, *args),
        shape,
        lambda local: take(local, *args),
        lambda local_shape, grads: run(grads[0], local_shape, *args),
    )
    if grad.shape != outline.shape:  # ATen broadcasts it
        grad = cast(DTensor, grad.expand(outline_of(grad).expand(outline.shape).shape))
    return _embed(op, [grad], None)
