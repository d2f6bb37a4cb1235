"""What the ops that return one view have in common."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from tritongrad._runtime import checks, gate, private
from tritongrad._views import rules
from tritongrad._views.canvas import embed, embed_differentiably
from tritongrad._views.fusion import join_pool, leave_pool
from tritongrad.strided._region import Region


class SingleView(gate.RoutedFunction):
    @staticmethod
    def forward(ctx: Any, x: Tensor, call: tuple[Callable[..., Tensor], Callable[..., Region], tuple]) -> Tensor:
        take, locate, args = call
        view = take(x, *args)  # torch checks the arguments
        ctx.set_materialize_grads(False)
        ctx.region = region = locate(x.shape, *args)
        ctx.is_alias = region.whole and _skips_slices(args[0])
        ctx.pool = ()
        return view

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        region, pool = ctx.region, ctx.pool
        # Compiled autograd traces this with a stand-in for the node, and runs no pass of the engine.
        pooled = isinstance(ctx, BackwardCFunction) and len(pool) > 1
        if grad is None:
            own = None
        elif ctx.is_alias and grad.shape == region.shape:
            own = grad
        elif not checks.first_order(grad):
            own = embed_differentiably(region, grad)
        elif ctx.is_alias:
            own = grad.view(region.shape)
        elif pooled and not torch.is_anomaly_enabled():
            return pool.leave(ctx, region, grad), None
        else:
            own = embed(region, grad)
        if pooled and (shared := pool.leave(ctx, region, None)) is not None:
            return shared if own is None else shared + own, None
        return own, None


def _skips_slices(key: Any) -> bool:
    """For a key that takes every element: whether torch makes a mere alias, whose gradient it does not copy."""
    items = (key,) if key is None or key is Ellipsis else key
    return type(items) is tuple and all(
        item is None or item is Ellipsis or (type(item) is slice and not item.start and item.step in (None, 1))
        for item in items
    )


def view_op(
    name: str,
    function: type[SingleView],
    take: Callable[..., Tensor],
    locate: Callable[..., Region],
    choose: Callable[..., checks.Verdict] = rules.choose_view,
    sharded: Callable[..., Any] | None = None,
) -> gate.Op:
    """The op whose torch form is `take(x, *args)` and whose region is `locate(x.shape, *args)`."""
    apply = private.bare_apply(function)
    private.before_node_hooks(function, leave_pool)

    def ours(x: Tensor, *args: Any) -> Tensor:
        view = apply(x, (take, locate, args))
        private.grant(view, x)
        if private.works("fusion"):
            join_pool(view.grad_fn, x)
        return view

    return gate.Op(name, take, ours, choose, sharded=sharded, least_bytes=rules.LEAST_BYTES)
