"""views: many basic indices of one tensor under one node."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tritongrad._runtime import checks, gate, private
from tritongrad._runtime.layout import PLANS
from tritongrad._views import regions, rules
from tritongrad._views.canvas import Canvas, embed_differentiably
from tritongrad.distributed import _hooks as hooks
from tritongrad.strided._region import Region
from tritongrad.strided._registry import backend_for


class Views(gate.RoutedFunction):
    """`views` without the size rule."""

    @staticmethod
    def apply(input: Tensor, *keys: Any) -> tuple[Tensor, ...]:
        return gate.route(_VIEWS, (input, keys), True)

    @staticmethod
    def forward(ctx: Any, x: Tensor, keys: tuple[Any, ...]) -> tuple[Tensor, ...]:
        taken = _index_each(x, keys)  # torch checks the keys
        ctx.set_materialize_grads(False)
        shape = x.shape
        ctx.regions = [regions.of_index(shape, regions.basic_key(key)) for key in keys]
        return taken

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, None]:
        used = [(region, grad) for region, grad in zip(ctx.regions, grads, strict=True) if grad is not None]
        if not used:
            return None, None
        if not checks.first_order(*[grad for _, grad in used]):
            total = embed_differentiably(*used[0])
            for region, grad in used[1:]:
                total = total + embed_differentiably(region, grad)
            return total, None
        joined = _join_bands(used)
        if joined is not None:
            return joined, None
        canvas = Canvas(*used[0])
        for region, grad in used[1:]:
            canvas.add(region, grad)
        return canvas.finish(), None


@functools.lru_cache(PLANS)
def _keeps_other_dims(region: Region) -> bool:
    """A None in the key adds an axis, and an integer for a dim of size 1 drops one. A join expects neither."""
    dropped = [dim for dim, window in enumerate(region.windows) if window.axis is None]
    only_its_own = not dropped or (region.band is not None and dropped == [region.band.dim])
    return only_its_own and len(region.view_shape) == len(region.shape) - len(dropped)


def _join_bands(used: Sequence[tuple[Region, Tensor]]) -> Tensor | None:
    """The gradient in one pass, if the views are disjoint bands of one dim."""
    bands = []
    for region, grad in used:
        if region.band is None or not _keeps_other_dims(region):
            return None
        bands.append((region.band, grad))
    bands.sort(key=operator.itemgetter(0))
    shape, dim = used[0][0].shape, bands[0][0].dim
    lengths: list[int] = []
    pieces: list[Tensor | None] = []
    position = 0
    for band, grad in bands:
        if band.dim != dim or band.start < position:
            return None
        lengths += band.start - position, band.stop - band.start
        pieces += None, grad
        position = band.stop
    buffer = shape, region.base_strides, grad.dtype
    join = backend_for(grad.device)._joining(buffer, dim, (*lengths, shape[dim] - position), [*pieces, None])
    return join(*pieces[1::2])[0]


def _index_each(x: Tensor, keys: tuple[Any, ...]) -> tuple[Tensor, ...]:
    return tuple([x[key] for key in keys])


def _ours(x: Tensor, keys: tuple[Any, ...]) -> tuple[Tensor, ...]:
    taken = _apply(x, keys)
    private.protect(taken)
    return taken


def _choose(sized: bool, x: Tensor, keys: tuple[Any, ...]) -> checks.Verdict:
    # From a few views on, one node takes less host time than torch's many, at any size.
    verdict = rules.choose_view(sized and len(keys) < 8, x, weight=len(keys))
    if verdict[0] != "torch" and (not keys or None in map(regions.basic_key, keys)):
        return "torch", "the keys are not all basic indices"
    return verdict


_apply = private.bare_apply(Views)
_VIEWS = gate.Op("views", _index_each, _ours, _choose, sharded=hooks.views(_index_each, regions.basic_key))


def views(input: Tensor, *keys: Any) -> tuple[Tensor, ...]:
    """`input[key]` for each key, under one autograd node. The views may overlap.

    Like the pieces of `split`, they must not be written in place while they need a gradient.
    """
    return gate.route(_VIEWS, (input, keys))
