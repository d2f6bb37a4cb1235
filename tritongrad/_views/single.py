"""What the ops that return one view have in common."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from tritongrad._routing import checks, private
from tritongrad._routing.function import Function
from tritongrad._routing.plan import Plan, Run
from tritongrad._views import rules
from tritongrad._views.canvas import embed_differentiably, plan_embed
from tritongrad._views.fusion import for_token, gathering_of, is_first, leave_pool, may_paint, pooled
from tritongrad.strided._region import Region


class View(Function):
    """torch's own view, whose gradient is written into a region of the base's. Views of one tensor share that base."""

    least_bytes: ClassVar[tuple[int, int] | None] = rules.LEAST_BYTES
    history, before_node_hook = private.writable, leave_pool
    locate: ClassVar[Callable[..., Region]]
    """The view's region, from the base's shape and the other arguments, which are valid."""

    class Settings(NamedTuple):
        args: tuple[Any, ...]
        region: Region
        is_alias: bool
        writable: bool

    @classmethod
    def alone(cls, x: Tensor, *args: Any) -> Tensor | None:
        # The view that is taken here may be dropped, which no mode must notice.
        if x.is_nested or private.any_function_mode() or not private.can_route() or private.in_dispatch_mode():
            return None
        if not (x.requires_grad and torch.is_grad_enabled()):
            return None
        view = cls.reference(x, *args)
        return view if not cls.gains_alone(view, x, *args) and is_first(view, x, cls, args) else None

    @classmethod
    def gains_alone(cls, view: Tensor, x: Tensor, *args: Any) -> bool:
        return rules.gains_alone(view)

    @classmethod
    def choose(cls, sized: bool, x: Tensor, *args: Any, **unused: Any) -> checks.Verdict:
        return rules.choose_view(sized, x, *args)

    @classmethod
    def settle(cls, x: Tensor, *args: Any) -> Settings:
        private.under_function_modes((), cls.reference, x, *args)  # torch checks the arguments
        region = cls.locate(x.shape, *args)
        is_alias = region.whole and _skips_slices(args[0])
        return cls.Settings(args, region, is_alias, bool(private.writable(x)))

    @classmethod
    def plan_backward(cls, settings: Settings, grad: Tensor) -> Run:
        return plan_embed(settings.region, grad)

    @classmethod
    def run(cls, plan: Plan, x: Tensor) -> Tensor:
        view = pooled(cls, x, plan)
        private.grant((view,), plan.settings.writable)
        return view

    @staticmethod
    def forward(ctx: Any, x: Tensor, plan: Plan, token: Tensor | None) -> Tensor:
        plan.keep(ctx)
        ctx.pool, ctx.token = (), token
        return plan.function.reference(x, *plan.settings.args)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        plan, gathering = ctx.plan, gathering_of(ctx)
        region, is_alias = plan.settings.region, plan.settings.is_alias
        if grad is None:
            own = None
        elif is_alias and grad.shape == region.shape:
            own = grad
        elif is_alias:
            own = grad.view(region.shape) if checks.first_order(grad) else embed_differentiably(region, grad)
        elif gathering and may_paint(grad):
            return gathering.leave(ctx, (region, grad)), None, None
        elif results := plan.backward(ctx, grad):
            own = results[0]
        else:
            own = embed_differentiably(region, grad)
        return gathering.leave(ctx, own=own) if gathering else own, None, for_token(ctx)


def _skips_slices(key: Any) -> bool:
    """For a key that takes every element: whether torch makes a mere alias, whose gradient it does not copy."""
    items = (key,) if key is None or key is Ellipsis else key
    return type(items) is tuple and all(
        item is None or item is Ellipsis or (type(item) is slice and not item.start and item.step in (None, 1))
        for item in items
    )
