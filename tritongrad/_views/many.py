"""views."""

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

from torch import Tensor

from tritongrad._launch.layout import Ints
from tritongrad._routing import checks, private
from tritongrad._routing.function import Function
from tritongrad._routing.plan import Plan, Run
from tritongrad._routing.router import route
from tritongrad._views import regions, rules
from tritongrad._views.canvas import Canvas, embed_differentiably, plan_join
from tritongrad._views.slicing import Index
from tritongrad.strided._region import Region


class Views(Function):
    """Many basic indices of one tensor, which may overlap, under one node."""

    op_name, history = "views", private.writable

    class Settings(NamedTuple):
        keys: tuple[Any, ...]
        shape: Ints

        def used(self, grads: Sequence[Tensor | None]) -> list[tuple[int, Region]]:
            """The number and region of each view that has a gradient. Forward has shown that the keys are valid."""
            numbers = [at for at, grad in enumerate(grads) if grad is not None]
            return [(at, Index.locate(self.shape, self.keys[at])) for at in numbers]

    @staticmethod
    def apply(input: Tensor, *keys: Any) -> tuple[Tensor, ...]:
        return route(Views, (input, keys), True)

    @staticmethod
    def freeze(rest: tuple[Any, ...]) -> tuple[regions.Key | None, ...]:
        return tuple(map(regions.basic_key, *rest))

    @classmethod
    def reference(cls, x: Tensor, keys: tuple[Any, ...]) -> tuple[Tensor, ...]:
        return tuple([x[key] for key in keys])

    @classmethod
    def choose(cls, sized: bool, x: Tensor, keys: tuple[Any, ...]) -> checks.Verdict:
        # From a few views on, one node takes less host time than torch's many, at any size.
        verdict = rules.choose_view(sized and len(keys) < 8, x, weight=len(keys))
        if verdict[0] != "torch" and (not keys or None in map(regions.basic_key, keys)):
            return "torch", "the keys are not all basic indices"
        return verdict

    @classmethod
    def settle(cls, x: Tensor, keys: tuple[Any, ...]) -> Settings:
        return cls.Settings(keys, x.shape)

    @classmethod
    def plan_backward(cls, settings: Settings, *grads: Tensor | None) -> Run:
        used = settings.used(grads)

        def paint(*grads: Tensor) -> tuple[Any]:
            canvas = Canvas()
            for at, region in used:
                canvas.add(region, grads[at], lasts=True)
            return (canvas.finish(),)

        if join := plan_join([(region, cast(Tensor, grads[at])) for at, region in used]):
            return lambda *grads: join(*[grads[at] for at, _ in used])
        return paint

    @classmethod
    def run(cls, plan: Plan, x: Tensor) -> tuple[Tensor, ...]:
        private.grant(taken := cls.under_node(x, plan), False)
        return taken

    @staticmethod
    def forward(ctx: Any, x: Tensor, plan: Plan) -> tuple[Tensor, ...]:
        plan.keep(ctx)
        return Views.reference(x, plan.settings.keys)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, None]:
        if all(grad is None for grad in grads):
            return None, None
        if results := ctx.plan.backward(ctx, *grads):
            return results[0], None
        parts = (embed_differentiably(region, grads[at]) for at, region in ctx.plan.settings.used(grads))
        return functools.reduce(operator.add, parts), None


def views(input: Tensor, *keys: Any) -> tuple[Tensor, ...]:
    """`input[key]` for each key, under one autograd node. The views may overlap.

    Like the pieces of `split`, they must not be written in place while they need a gradient.
    """
    return route(Views, (input, keys))
