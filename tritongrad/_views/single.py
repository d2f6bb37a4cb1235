"""What the ops that return one view have in common."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tritongrad._runtime import gate, private
from tritongrad._runtime.arguments import is_int
from tritongrad._views import rules
from tritongrad._views.canvas import embed, embed_differentiably
from tritongrad._views.fusion import Collector, collector_of
from tritongrad.strided._region import Region


class SingleView(gate.RoutedFunction):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, token: Tensor | None, call: tuple[Callable, Callable, tuple, Collector | None]
    ) -> Tensor:
        take, locate, args, ctx.collector = call
        view = take(x, *args)  # torch checks the arguments
        ctx.set_materialize_grads(False)
        ctx.region = region = locate(x.shape, *args)
        ctx.is_alias = region.whole and _skips_slices(args[0])
        return view

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, Tensor | None, None]:
        if grad is None:
            return None, None, None
        if not gate.first_order(grad):
            # Compiled autograd needs a tensor for the token too.
            token_grad = grad.new_zeros(0) if torch.compiler.is_compiling() and ctx.collector is not None else None
            return embed_differentiably(ctx.region, grad), token_grad, None
        if ctx.is_alias:
            return grad if grad.shape == ctx.region.shape else grad.view(ctx.region.shape), None, None
        if ctx.collector is None or torch.is_anomaly_enabled():
            return embed(ctx.region, grad), None, None
        return ctx.collector.pool.deposit(ctx.region, grad), None, None


def _skips_slices(key: Any) -> bool:
    """For a key that takes every element: whether torch makes a mere alias, whose gradient it does not copy."""
    return type(key) is tuple and all(
        item is None or item is Ellipsis or (type(item) is slice and not item.start and item.step in (None, 1))
        for item in key
    )


def choose_for_integers(sized: bool, x: Tensor, *args: Any) -> gate.Verdict:
    verdict = rules.choose_view(sized, x)
    if verdict[0] != "torch" and not all(arg is None or is_int(arg) for arg in args):
        return rules.NOT_INTEGERS
    return verdict


def view_op(
    name: str,
    function: type[SingleView],
    take: Callable[..., Tensor],
    locate: Callable[..., Region],
    choose: Callable[..., gate.Verdict] = choose_for_integers,
    sharded: Callable[..., Any] | None = None,
) -> gate.Op:
    """The op whose torch form is `take(x, *args)` and whose region is `locate(x.shape, *args)`."""
    apply = private.bare_apply(function)

    def ours(x: Tensor, *args: Any) -> Tensor:
        collector = collector_of(x)
        view = apply(x, collector and collector.token, (take, locate, args, collector))
        private.grant(view, private.view_rights(x))
        return view

    return gate.Op(name, take, ours, choose, sharded=sharded)
