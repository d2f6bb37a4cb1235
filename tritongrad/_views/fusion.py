"""One gradient buffer for all the separate views of a tensor.

The first view of x makes a collector node on x, whose output is an empty token. Every view's node takes x and the
token, so the engine runs the collector after all of them. A view's backward writes into the collector's canvas at once
and returns nothing. Keeping the gradient for later would hold all of them alive, and another node may change a shared
gradient in the meantime.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

from tritongrad._runtime import private
from tritongrad._views.canvas import Canvas, embed
from tritongrad.strided._region import Region


class Pool:
    """What a collector's node shares with the views' nodes. It holds no node, so there is no reference cycle."""

    def __init__(self) -> None:
        self.views = 0
        self.retired = False
        # One canvas for each backward pass, owned by the pass: it may fail, or stop short of the collector.
        self.canvases: dict[int, weakref.ref[Canvas]] = {}

    def deposit(self, region: Region, grad: Tensor) -> Tensor | None:
        """Take a view's gradient. Returns what the view's node must pass to x itself."""
        task = private.graph_task()
        if self.views == 1 or task < 0:
            return embed(region, grad)
        if (held := self.canvases.get(task)) and (canvas := held()):
            canvas.add(region, grad)
        else:
            canvas = Canvas(region, grad)
            private.keep_for_graph_task(canvas)
            self.canvases[task] = weakref.ref(canvas)
        return None

    def withdraw(self) -> Tensor | None:
        self.retired = True
        held = self.canvases.pop(private.graph_task(), None)
        return canvas.finish() if held and (canvas := held()) else None


class Collect(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, pool: Pool) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.pool, ctx.shape = pool, x.shape
        return x.new_empty(0)

    @staticmethod
    @private.never_a_frame
    def backward(ctx: Any, token_grad: Tensor | None) -> tuple[Tensor | None, None]:
        if torch.compiler.is_compiling() and token_grad is not None:
            # Compiled autograd needs a tensor. The views have passed their gradients to x themselves.
            return token_grad.new_zeros(ctx.shape), None
        return ctx.pool.withdraw(), None


_collect = private.bare_apply(Collect)


class Collector:
    """Held strongly by the views' nodes alone, and found through a weak reference on x's gradient edge.

    An attribute on x, or a table keyed by x, would leak leaves and go stale after `detach_()`.
    """

    def __init__(self, x: Tensor) -> None:
        self.shape = x.shape
        self.pool = Pool()
        self.token = _collect(x, self.pool)
        # FSDP2 reduces gradients once it believes a module done, so the buffer must not wait behind newer nodes.
        private.run_first(self.token.grad_fn)


def collector_of(x: Tensor) -> Collector | None:
    """The collector for one more view of `x`, or None if its gradient should stand alone."""
    if torch.is_anomaly_enabled() or not private.works("fusion"):
        return None
    node = x.grad_fn
    if node is None:
        if x.grad_dtype != x.dtype:  # type: ignore[attr-defined]
            return None  # autograd sums in that dtype, and the canvas would not
        node = torch.autograd.graph.get_gradient_edge(x).node
    known: Any = node.metadata
    # Nothing would order writes from two streams into one buffer.
    key = ("tritongrad", x.output_nr, _stream(x))
    collector = known[key]() if key in known else None
    if collector is None or collector.pool.retired or collector.shape != x.shape:
        collector = Collector(x)
        known[key] = weakref.ref(collector)
    collector.pool.views += 1
    return collector


def _stream(x: Tensor) -> object:
    if x.is_cuda:
        return private.current_stream(x.get_device())
    if x.is_cpu or getattr(torch.accelerator.current_accelerator(), "type", None) != x.device.type:
        return None
    return torch.accelerator.current_stream(x.device)
