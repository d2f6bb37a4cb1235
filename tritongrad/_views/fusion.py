"""One gradient buffer for all the separate views of a tensor.

Each view keeps a node of its own on x, as in torch, and the nodes know each other through a pool. In a backward pass
they write into one canvas and return nothing, except the last, which hands the canvas to x. They write at once: keeping
the gradients for later would hold them all alive, and another node may change a shared gradient in the meantime.

A first view may be torch's own, since it may stay the only one. The second adopts it: a hook takes its gradient away.

The graph has torch's shape, so x's gradient is ready exactly when it is in torch. DDP and FSDP2 rely on that.
"""

import atexit
import functools
import time
import weakref
from typing import Any

import torch
from torch import Tensor

from tritongrad._routing import checks, private, shortcuts
from tritongrad._views.canvas import Canvas, embed
from tritongrad.strided._region import Region


class Pool(set["weakref.ref[Any]"]):
    """The living view nodes on one gradient edge. It holds them weakly, so that there is nothing to leak."""

    adopted = False

    def is_shared(self) -> bool:
        return self.adopted or len(self) > 1

    def leave(self, node: Any, region: Region, grad: Tensor | None) -> Tensor | None:
        """Take the gradient of `node`'s view, if it has one to share, and return what the node must pass to x.

        Once a pool is shared, each member must call this whenever it runs: the others wait for it.
        """
        if private.running_node() is not node:  # called by hand
            return None if grad is None else embed(region, grad)
        return self._gathering().leave(node, region, grad)

    def adopt(self, native: Any, region: Region, member: Any) -> None:
        """Take the gradient of torch's node too. That cannot pass a canvas to x, so `member` is put just after it."""
        self.adopted = True
        native.register_prehook(functools.partial(self._take, region, private.node_hooks(native)))
        private.run_after(member, native)

    def _take(self, region: Region, hooks: Any, grads: tuple[Any]) -> tuple[None] | None:
        if grads[0] is None or not checks.first_order(*grads) or torch.is_anomaly_enabled():
            return None
        watched = sum(map(len, hooks)) > 1
        return (None,) if not watched and self._gathering().hold(region, *grads) else None

    def _gathering(self) -> "_Gathering":
        task = private.graph_task()
        this = _gatherings.get((task, id(self)))
        if this is None:
            this = _gatherings[task, id(self)] = _Gathering(self)
        return this


class _Gathering:
    """A pool's state in one backward pass. The pass owns it, since it may fail half-way."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool  # keeps its id in use
        # Held, so that the pool cannot shrink to a lone member while another waits.
        self._nodes = [node for member in list(pool) if (node := member()) is not None]
        self._waiting = {id(node) for node in self._nodes if private.will_run(node)}
        self._canvas: Canvas | None = None
        self._held: list[tuple[Region, Tensor]] = []
        private.after_graph_task(self._check)

    def hold(self, region: Region, grad: Tensor) -> bool:
        """Keep an adopted view's gradient for the next member, so that the terms add up in their views' order."""
        if self._waiting:
            self._held.append((region, grad))
        return bool(self._waiting)

    def leave(self, node: Any, region: Region, grad: Tensor | None) -> Tensor | None:
        self._waiting.discard(id(node))
        terms, self._held = self._held if grad is None else [(region, grad), *self._held], []
        if len(terms) == 1 and self._canvas is None and not self._waiting:
            return embed(*terms[0])
        for term in terms:
            self._canvas = self._canvas or Canvas()
            self._canvas.add(*term, lasts=not self._waiting)
        if self._waiting or self._canvas is None:
            return None
        canvas, self._canvas = self._canvas, None
        return canvas.finish()

    def _check(self) -> None:
        self._nodes = []  # now, so that nothing is left to free once `_wait_for_gatherings` has seen this go
        if self._canvas is not None or self._held:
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


def _key(x: Tensor, number: int) -> tuple[Any, ...]:
    # Nothing would order writes from two streams into one buffer. The shape can change through `x.data`.
    stream = shortcuts.current_stream(x.get_device()) if x.is_cuda else _other_stream(x)
    return "tritongrad", number, stream, x.shape


def is_first(view: Tensor, x: Tensor, function: Any, args: tuple[Any, ...]) -> bool:
    """Whether x's graph has no view before torch's new `view`. It is then noted, for the next to adopt."""
    edge: Any = x.grad_fn
    if edge is None:
        edge = view.grad_fn
        while edge is not None and (following := edge.next_functions):
            edge = following[0][0]
        if edge is None:
            return True
    note = weakref.ref(view), view._version, function, args
    return edge.metadata.setdefault(_key(x, x.output_nr), note) is note


def join_pool(node: Any, x: Tensor) -> None:
    """Make the new `node`, of a view of `x`, share a gradient with the other views of `x`.

    The pool lives on x's gradient edge. An attribute on x, or a table keyed by x, would leak leaves and go stale after
    `detach_()` or a write in place.
    """
    if not private.can_fuse():
        return
    if x.is_leaf and x.grad_dtype != x.dtype:  # type: ignore[attr-defined]
        return  # autograd sums in that dtype, and a canvas would not
    edge, number = node.next_functions[0]
    notes, key = edge.metadata, _key(x, number)
    pool = earlier = notes.get(key)
    if type(pool) is not Pool:
        pool = notes[key] = Pool()
        if earlier is not None:
            _adopt_first(pool, node, x, *earlier)
    node.pool = pool
    pool.add(weakref.ref(node, pool.discard))


def _adopt_first(pool: Pool, node: Any, x: Tensor, view: Any, version: int, function: Any, args: Any) -> None:
    """Only a living view leads to its node: on x's edge, that would be a cycle which the collector cannot see."""
    first = view()
    if first is not None and first._version == version and function.choose(False, x, *args)[0] != "torch":
        region = function.locate(x.shape, *args)
        if not region.whole:
            pool.adopt(first.grad_fn, region, node)


def leave_pool(node: Any) -> None:
    """Give `node` a gradient of its own, for a hook to see. That is too late once a pass waits for it."""
    if node.pool and not any(each.pool is node.pool for each in _gatherings.values()):
        node.pool.discard(weakref.ref(node))
        node.pool = ()


def _other_stream(x: Tensor) -> object:
    if x.is_cpu or getattr(torch.accelerator.current_accelerator(), "type", None) != x.device.type:
        return None
    return torch.accelerator.current_stream(x.device)
