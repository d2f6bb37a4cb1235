"""Views of a DTensor, and their gradients.

A view is linear and saves nothing, so its backward need not use the layout of its forward. It follows the incoming
gradients instead, and a `Partial` passes through in both directions.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from tritongrad._core import checks, modes
from tritongrad._core.function import Function
from tritongrad._core.layout import Ints
from tritongrad._ops.views.api.diagonals import Diagonal
from tritongrad._ops.views.api.gradients import Embedding
from tritongrad._ops.views.api.many import Views
from tritongrad._ops.views.api.slicing import Index, Narrow
from tritongrad._ops.views.api.splitting import Partition, TensorSplit, Unbind
from tritongrad._ops.views.plan.regions import basic_key
from tritongrad.distributed import _placements, _rules
from tritongrad.distributed._boundary import (
    copy_if_borrowed,
    make_dtensor,
    mark_borrowed,
    meta_like,
    redistribute,
    shard_of,
    sharing_version,
)
from tritongrad.distributed._local import as_tuple
from tritongrad.distributed._placements import Placements
from tritongrad.distributed._rules import Rule

Grads = Sequence[Tensor | None]


class _ViewOp(NamedTuple):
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


def has_advanced_index(function: type[Function], args: Sequence[Any]) -> bool:
    """Whether a key is not a basic index, so that its result is no view."""
    keys = args[1] if function is Views else args[1:] if function is Index else ()
    return None in map(basic_key, keys)


def _rule_of(function: Any, shape: Ints, results: int, *args: Any) -> Rule:
    """For valid arguments, which follow the base, and a call with that many `results`."""
    if function is Diagonal:
        return _rules.diagonal_rule(len(shape), *args[1:])
    if function is Narrow:  # even where it takes all of the axis, its length is too long for a shard
        return _rules.slice_rule(len(shape), args[0])
    if function is Unbind:
        return _rules.unbind_rule(len(shape), args[0], results)
    if issubclass(function, (Partition, TensorSplit)):
        return _rules.split_rule(len(shape), args[1], results)
    if function is Views:
        return _rules.region_rule(shape, [Index.locate(shape, key) for key in args[0]])
    return _rules.region_rule(shape, [function.locate(shape, *args)])


class _Take(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: _ViewOp, outputs: Sequence[Placements], x: DTensor) -> tuple[DTensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.op, ctx.placements, ctx.mesh = op, x.placements, x.device_mesh
        shards, metas = as_tuple(op.take(shard_of(x))), as_tuple(op.take(meta_like(x)))
        # As views of x that a Function returns, these refuse the in-place writes that autograd could not follow.
        return tuple(
            sharing_version(make_dtensor(local, ctx.mesh, each, meta.shape, meta.stride()), x, torch.ops.aten.alias)
            for local, each, meta in zip(shards, outputs, metas, strict=True)
        )

    @staticmethod
    def backward(ctx: Any, *grads: DTensor | None) -> tuple[None, None, DTensor | None]:
        _placements.check_mesh(ctx.mesh, *grads)
        return None, None, _embed(ctx.op, grads, ctx.placements) if any(g is not None for g in grads) else None


def _placed(op: _ViewOp, x: DTensor) -> tuple[DTensor, list[Placements]]:
    """`x` in a layout in which its views can be taken, and their placements."""
    (base,), outputs = _placements.for_forward(op.rule, (x,))
    given = _placements.supported(x)
    base, *outputs = (_placements.with_partials(each, given) for each in (base, *outputs))
    return redistribute(x, base), outputs


class _Embed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: _ViewOp, placements: Placements, *grads: DTensor | None) -> DTensor:
        ctx.set_materialize_grads(False)
        ctx.op = op
        shards = [None if grad is None else mark_borrowed(shard_of(grad)) for grad in grads]
        at, grad = next((at, grad) for at, grad in enumerate(grads) if grad is not None)
        sizes = dict(zip(op.rule._outputs[at], shard_of(grad).shape, strict=True))
        sharded = _placements.sharded_axes(placements)
        shape = tuple(sizes[axis] if axis in sharded else size for axis, size in enumerate(op.shape))
        return make_dtensor(copy_if_borrowed(op.embed(shape, shards)), grad.device_mesh, placements, op.shape)

    @staticmethod
    def backward(ctx: Any, grad: DTensor | None) -> tuple[DTensor | None, ...]:
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        grad, outputs = _placed(ctx.op, grad)
        views = zip(_Take.apply(ctx.op, outputs, grad), ctx.needs_input_grad[2:], strict=True)
        return None, None, *(each if needed else None for each, needed in views)


def _embed(op: _ViewOp, grads: Sequence[DTensor | None], earlier: Placements | None) -> DTensor:
    base, outputs = _placements.for_backward(op.rule, grads, earlier)
    placed = (None if grad is None else redistribute(grad, each) for grad, each in zip(grads, outputs, strict=True))
    return _Embed.apply(op, base, *placed)


def view(function: type[Function], run: Callable[..., Any], x: DTensor, *args: Any) -> Any:
    """The Function's views of `x`, with the gradient of `run`."""
    take = function.reference
    meta = take(meta_like(x), *args)  # torch checks the arguments, alike on every rank
    if not as_tuple(meta):
        return ()
    shape, args = tuple(x.shape), _frozen(args)
    dtype, device, mode = x.dtype, x.device, modes.current.mode  # backward may run on another thread

    @functools.cache
    def local_graph(shape: Ints) -> tuple[Tensor, tuple[Tensor, ...]]:
        """The local op's own backward is reached through views of a stand-in that holds one element."""
        base = torch.empty_strided(shape, (0,) * len(shape), dtype=dtype, device=device)
        with torch.enable_grad(), modes.routing(mode):
            return base, as_tuple(run(base.requires_grad_(), *args))

    def embed(shape: Ints, grads: Grads) -> Tensor:
        base, views = local_graph(shape)
        used = [each for each, grad in zip(views, grads, strict=True) if grad is not None]
        return torch.autograd.grad(used, base, [grad for grad in grads if grad is not None], retain_graph=True)[0]

    rule = _rule_of(function, shape, len(as_tuple(meta)), *args)
    op = _ViewOp(rule, shape, lambda local: take(local, *args), embed)
    x, outputs = _placed(op, x)
    # The route is chosen, and recorded, in forward.
    if checks.needs_grad(x):
        local_graph(tuple(shard_of(x).shape))
    else:
        run(shard_of(x), *args)
    views = _Take.apply(op, outputs, x)
    return views[0] if isinstance(meta, Tensor) else views


def embedding(function: type[Embedding], run: Callable[..., Any], grad: DTensor, sizes: Any, *args: Any) -> DTensor:
    """`run(grad, sizes, *args)`, the raw gradient of a view."""
    take = function.view.reference
    meta = take(torch.empty(sizes, device="meta"), *args)
    shape, args = tuple(map(int, sizes)), _frozen(args)
    op = _ViewOp(
        _rule_of(function.view, shape, 1, *args),
        shape,
        lambda local: take(local, *args),
        lambda local_shape, grads: run(grads[0], local_shape, *args),
    )
    if grad.shape != meta.shape:  # ATen broadcasts it
        grad = cast(DTensor, grad.expand(meta_like(grad).expand(meta.shape).shape))
    return _embed(op, [grad], None)
