"""One gradient buffer for all the separate views of a tensor.

Each view keeps a node of its own on x, as in torch, and the nodes know each other through a pool. In a backward pass
they write into one canvas and return nothing, except the last, which hands the canvas to x. They write at once: keeping
the gradients for later would hold them all alive, and another node may change a shared gradient in the meantime.

The graph has torch's shape, so x's gradient is ready exactly when it is in torch. DDP and FSDP2 rely on that.
"""

import atexit
import time
import weakref
from typing import Any

import torch
from torch import Tensor

from tritongrad._routing import private, shortcuts
from tritongrad._views.canvas import Canvas, embed
from tritongrad.strided._region import Region


class Pool(set["weakref.ref[Any]"]):
    """The living view nodes on one gradient edge. It holds them weakly, so that there is nothing to leak."""

    def leave(self, node: Any, region: Region, grad: Tensor | None) -> Tensor | None:
        """Take the gradient of `node`'s view, if it has one to share, and return what the node must pass to x.

        Once a pool has several members, each must call this whenever it runs: the others wait for it.
        """
        if private.running_node() is not node:  # called by hand
            return None if grad is None else embed(region, grad)
        task = private.graph_task()
        this = _gatherings.get((task, id(self)))
        if this is None:
            this = _gatherings[task, id(self)] = _Gathering(self)
        return this.leave(node, region, grad)


class _Gathering:
    """A pool's state in one backward pass. The pass owns it, since it may fail half-way."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool  # keeps its id in use
        # Held, so that the pool cannot shrink to a lone member while another waits.
        self._nodes = [node for member in list(pool) if (node := member()) is not None]
        self._waiting = {id(node) for node in self._nodes if private.will_run(node)}
        self._canvas: Canvas | None = None
        private.after_graph_task(self._check)

    def leave(self, node: Any, region: Region, grad: Tensor | None) -> Tensor | None:
        self._waiting.discard(id(node))
        if grad is not None:
            if self._canvas is not None:
                self._canvas.add(region, grad)
            elif self._waiting:
                self._canvas = Canvas(region, grad)
            else:
                return embed(region, grad)
        if self._waiting or self._canvas is None:
            return None
        canvas, self._canvas = self._canvas, None
        return canvas.finish()

    def _check(self) -> None:
        self._nodes = []  # now, so that nothing is left to free once `_wait_for_gatherings` has seen this go
        if self._canvas is not None:
            raise RuntimeError("tritongrad: a view's gradient never reached its base. This is a bug in tritongrad.")


_gatherings: weakref.WeakValueDictionary[tuple[int, int], _Gathering] = weakref.WeakValueDictionary()


@atexit.register
def _wait_for_gatherings(seconds: float = 1.0) -> None:
    """Autograd's GPU thread frees a pass's state a moment after backward returns, and takes the GIL to do so.

    If the interpreter is shutting down by then, the process aborts. The deadline is for a pass that is still running.
    """
    deadline = time.monotonic() + seconds
    while _gatherings and time.monotonic() < deadline:
        time.sleep(0.001)


def join_pool(node: Any, x: Tensor, region: Region) -> None:
    """Make the new `node`, of a view of `x`, share a gradient with the other views of `x`.

    The pool lives on x's gradient edge. An attribute on x, or a table keyed by x, would leak leaves and go stale after
    `detach_()` or a write in place.
    """
    if not private.can_fuse():
        return
    if x.is_leaf and x.grad_dtype != x.dtype:  # type: ignore[attr-defined]
        return  # autograd sums in that dtype, and a canvas would not
    edge, number = node.next_functions[0]
    # Nothing would order writes from two streams into one buffer. The shape can change through `x.data`.
    stream = shortcuts.current_stream(x.get_device()) if x.is_cuda else _other_stream(x)
    node.pool = pool = edge.metadata.setdefault(("tritongrad", number, stream, region.shape), Pool())
    pool.add(weakref.ref(node, pool.discard))


def leave_pool(node: Any) -> None:
    """Give `node` a gradient of its own, for a hook to see. That is too late once a pass waits for it."""
    if node.pool and not any(each.pool is node.pool for each in _gatherings.values()):
        node.pool.discard(weakref.ref(node))
        node.pool = ()


def _other_stream(x: Tensor) -> object:
    if x.is_cpu or getattr(torch.accelerator.current_accelerator(), "type", None) != x.device.type:
        return None
    return torch.accelerator.current_stream(x.device)
