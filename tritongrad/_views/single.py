"""What the ops that return one view have in common."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from tritongrad._runtime import checks, gate, memo, private
from tritongrad._views import rules
from tritongrad._views.canvas import embed_differentiably, prepare_embed
from tritongrad._views.fusion import join_pool, leave_pool
from tritongrad.strided._region import Region


class SingleView(gate.RoutedFunction):
    @staticmethod
    def forward(ctx: Any, x: Tensor, call: tuple[Callable[..., Tensor], tuple[Any, ...], Region, bool]) -> Tensor:
        take, args, ctx.region, ctx.is_alias = call
        ctx.set_materialize_grads(False)
        ctx.pool = ()
        return take(x, *args)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        region, pool = ctx.region, ctx.pool
        # Compiled autograd traces this with a stand-in for the node, and runs no pass of the engine.
        pooled = isinstance(ctx, BackwardCFunction) and len(pool) > 1
        if grad is None:
            own = None
        elif ctx.is_alias and grad.shape == region.shape:
            own = grad
        elif ctx.is_alias:
            own = grad.view(region.shape) if checks.first_order(grad) else embed_differentiably(region, grad)
        elif pooled and not torch.is_anomaly_enabled() and checks.first_order(grad):
            return pool.leave(ctx, region, grad), None
        elif run := memo.gradient_pass((prepare_embed, region), grad):
            own = run(grad)[0]
        else:
            own = embed_differentiably(region, grad)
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
    **options: Any,
) -> gate.Op:
    """The op whose torch form is `take(x, *args)` and whose region is `locate(x.shape, *args)`."""
    apply = private.bare_apply(function)
    private.before_node_hooks(function, leave_pool)

    def bind(x: Tensor, *args: Any) -> Callable[[Tensor], Tensor]:
        private.under_function_modes((), take, x, *args)  # torch checks the arguments
        region = locate(x.shape, *args)
        call = take, args, region, region.whole and _skips_slices(args[0])
        fuses = private.works("fusion")

        def run(x: Tensor) -> Tensor:
            rights = private.view_rights(x)
            if rights is None:
                return take(x, *args)
            view = apply(x, call)
            private.grant(view, rights)
            if fuses:
                join_pool(view.grad_fn, x)
            return view

        return run

    return gate.Op(name, take, gate.running(bind), choose, bind=bind, least_bytes=rules.LEAST_BYTES, **options)
