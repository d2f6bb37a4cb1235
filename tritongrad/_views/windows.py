"""The one node behind a stretch of a loop's views."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritongrad._launch.layout import Ints
from tritongrad._routing import calls
from tritongrad._routing.function import Function
from tritongrad._views import regions
from tritongrad._views.canvas import Canvas, joined
from tritongrad._views.fusion import for_token, gathering_of, leave_pool, may_paint


class Span(NamedTuple):
    """Equal pieces of one dim, side by side."""

    shape: Ints
    dim: int
    starts: range
    drops_dim: bool
    large: bool
    """Whether the gradients go into a canvas. torch's ops take more passes over the memory, and less host time."""


class Window(Function):
    """The pieces of a span. Unlike torch's `unbind`, it launches nothing for a piece that has no gradient."""

    before_node_hook = leave_pool

    @staticmethod
    def forward(ctx: Any, x: Tensor, span: Span, on_backward: Callable[[], None], token: Any) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.span, ctx.on_backward, ctx.pool, ctx.token = span, on_backward, (), token
        dim, starts = span.dim, span.starts
        band = x.narrow(dim, starts.start, len(starts) * starts.step)
        return band.unbind(dim) if span.drops_dim else band.split_with_sizes([starts.step] * len(starts), dim)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        if not torch.compiler.is_dynamo_compiling():
            ctx.on_backward()
        span, gathering = ctx.span, gathering_of(ctx)
        used = [at for at, grad in enumerate(grads) if grad is not None]
        if not used:
            own = None
        elif not (span.large and may_paint(*grads)):
            calls.note_formulas()
            own = _by_torch(span, grads, used)
        else:
            canvas = gathering.canvas() if gathering else Canvas()
            for _, run in itertools.groupby(enumerate(used), lambda pair: pair[1] - pair[0]):
                first, *rest = [at for _, at in run]
                start, stop = span.starts[first], span.starts[first + len(rest)] + span.starts.step
                band = regions.along(span.shape, span.dim, (start, stop, 1))
                canvas.add_pieces(band, grads[first : first + 1 + len(rest)])
            own = None if gathering else canvas.finish()
        return gathering.leave(ctx, own=own) if gathering else own, None, None, for_token(ctx)


def _by_torch(span: Span, grads: Sequence[Any], used: list[int]) -> Tensor:
    pieces = grads[used[0] : used[-1] + 1]
    if len(pieces) > len(used):
        zeros = torch.zeros_like(pieces[0])
        pieces = [zeros if piece is None else piece for piece in pieces]
    start, stop = span.starts[used[0]], span.starts[used[-1]] + span.starts.step
    band = joined(pieces, span.dim, len(span.shape))
    return torch.ops.aten.slice_backward.default(band, span.shape, span.dim, start, stop, 1)
