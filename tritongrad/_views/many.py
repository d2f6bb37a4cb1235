"""views."""

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from tritongrad._launch.layout import Ints
from tritongrad._routing import checks, private
from tritongrad._routing.function import Function
from tritongrad._routing.plan import Plan, Run
from tritongrad._routing.router import route
from tritongrad._views import regions, rules
from tritongrad._views.canvas import Canvas, embed_differentiably
from tritongrad._views.slicing import Index
from tritongrad.strided._region import Region
from tritongrad.strided._registry import backend_for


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

        def paint(*grads: Tensor) -> tuple[Tensor]:
            canvas = Canvas(used[0][1], grads[used[0][0]])
            for at, region in used[1:]:
                canvas.add(region, grads[at])
            return (canvas.finish(),)

        return _plan_join(used, grads) or paint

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
        if results := ctx.plan.backward(*grads):
            return results[0], None
        parts = (embed_differentiably(region, grads[at]) for at, region in ctx.plan.settings.used(grads))
        return functools.reduce(operator.add, parts), None


def _keeps_other_dims(region: Region) -> bool:
    """A None in the key adds an axis, and an integer for a dim of size 1 drops one. A join expects neither."""
    dropped = [dim for dim, window in enumerate(region.windows) if window.axis is None]
    only_its_own = not dropped or (region.band is not None and dropped == [region.band.dim])
    return only_its_own and len(region.view_shape) == len(region.shape) - len(dropped)


def _plan_join(used: Sequence[tuple[int, Region]], grads: Sequence[Any]) -> Run | None:
    """The gradient in one pass, if the views that are `used` are disjoint bands of one dim."""
    bands = [(region.band, at) for at, region in used if region.band and _keeps_other_dims(region)]
    if len(bands) < len(used):
        return None
    bands.sort(key=operator.itemgetter(0))
    base, dim = used[0][1], bands[0][0].dim
    lengths: list[int] = []
    pieces: list[Tensor | None] = []
    position = 0
    for band, at in bands:
        if band.dim != dim or band.start < position:
            return None
        lengths += band.start - position, band.stop - band.start
        pieces += None, grads[at]
        position = band.stop
    buffer = base.shape, base.base_strides, grads[at].dtype
    join = backend_for(grads[at].device)._joining(buffer, dim, (*lengths, base.shape[dim] - position), [*pieces, None])
    return lambda *grads: join(*[grads[at] for _, at in bands])


def views(input: Tensor, *keys: Any) -> tuple[Tensor, ...]:
    """`input[key]` for each key, under one autograd node. The views may overlap.

    Like the pieces of `split`, they must not be written in place while they need a gradient.
    """
    return route(Views, (input, keys))
