"""One gradient buffer for all the separate views of a tensor.

Each view keeps a node of its own on x, as in torch, and the nodes know each other through a pool. In a backward pass
they write into one canvas and return nothing, except the last, which hands the canvas to x. They write at once: keeping
the gradients for later would hold them all alive, and another node may change a shared gradient in the meantime.

A first view may be torch's own, since it may stay the only one. The second adopts it: a hook takes its gradient away.

To know the last, a pass asks about each member. So a pool has few, and further nodes have an edge to one of them, the
hub, which the engine then runs after those that are part of the pass.

No node is delayed, so x's gradient is ready exactly when it is in torch. DDP and FSDP2 rely on that.
"""

import atexit
import functools
import time
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from tritongrad._routing import checks, outcomes, private, shortcuts
from tritongrad._routing.calls import Entry
from tritongrad._routing.function import Function
from tritongrad._views.canvas import Canvas, embed
from tritongrad.strided._region import Region
from tritongrad.strided._registry import backend_for

MEMBERS = 16


class Pool(set["weakref.ref[Any]"]):
    """The living members on one gradient edge. It holds them weakly, so that there is nothing to leak."""

    has_guests = False
    """Whether nodes that are no members give it their gradients."""
    _token: "weakref.ref[Tensor] | None" = None

    def enrol(self, node: Any) -> None:
        node.pool = self
        self.add(weakref.ref(node, self.discard))

    def token(self, x: Tensor) -> Tensor:
        """The hub's empty result. A node that takes it as an input runs before the hub."""
        token = self._token() if self._token else None
        if token is None:
            token = _Hub.under_node(x)
            private.run_when_ready(token.grad_fn)
            self.enrol(token.grad_fn)
            self._token, self.has_guests = weakref.ref(token), True
        return token

    def adopt(self, native: Any, region: Region, member: Any) -> None:
        """Take the gradient of torch's node too. That cannot pass a canvas to x, so `member` must run after it."""
        if private.run_after(member, native):
            self.has_guests = True
            take = functools.partial(self._take, region, private.node_hooks(native), outcomes.left_on(native))
            native.register_prehook(take)

    def _take(self, region: Region, hooks: Any, entry: Entry | None, grads: tuple[Any]) -> tuple[None] | None:
        if grads[0] is None or not may_paint(*grads):
            return None
        watched = sum(map(len, hooks)) > 1
        if watched or not self.gathering().hold(region, *grads):
            return None
        if entry:
            entry.correct(backend_for(grads[0].device).name, "a first view, whose gradient joined those of later ones")
        return (None,)

    def gathering(self) -> "Gathering":
        task = private.graph_task()
        this = _gatherings.get((task, id(self)))
        if this is None:
            this = _gatherings[task, id(self)] = Gathering(self)
        return this


class _Hub(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.shape = x.shape
        return x.new_empty(0)

    @staticmethod
    def backward(ctx: Any, nothing: Any) -> Tensor | None:
        if not isinstance(ctx, BackwardCFunction):  # see `for_token`
            return nothing.new_zeros(()).expand(ctx.shape)
        gathering = gathering_of(ctx)
        return gathering.leave(ctx) if gathering else None


class Gathering:
    """A pool's state in one backward pass. The pass owns it, since it may fail half-way."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool  # keeps its id in use
        # Held, so that the pool cannot shrink to a lone member while another waits.
        self._nodes = [node for member in list(pool) if (node := member()) is not None]
        self._waiting = {id(node) for node in self._nodes if private.will_run(node)}
        self._canvas: Canvas | None = None
        self._held: list[tuple[Region, Tensor]] = []
        private.after_graph_task(self._check)

    def canvas(self) -> Canvas:
        self._canvas = self._canvas or Canvas()
        return self._canvas

    def hold(self, region: Region, grad: Tensor) -> bool:
        """Keep an adopted view's gradient for the next member, so that the terms add up in their views' order."""
        if self._waiting:
            self._held.append((region, grad))
        return bool(self._waiting)

    def leave(self, node: Any, *terms: tuple[Region, Tensor], own: Tensor | None = None) -> Tensor | None:
        """Take the last `terms` of `node`, and return what it must pass to x, with a gradient of its `own`."""
        self._waiting.discard(id(node))
        terms, self._held = (*terms, *self._held), []
        if len(terms) == 1 and self._canvas is None and not self._waiting:
            shared: Tensor | None = embed(*terms[0])
        else:
            for term in terms:
                self.canvas().add(*term, lasts=not self._waiting)
            if self._waiting or self._canvas is None:
                return own
            shared, self._canvas = self._canvas.finish(), None
        return shared if own is None else own if shared is None else shared + own

    def _check(self) -> None:
        self._nodes = []  # now, so that nothing is left to free once `_wait_for_gatherings` has seen this go
        if self._canvas is not None or self._held:
            raise RuntimeError("tritongrad: a view's gradient never reached its base. This is a bug in tritongrad.")


def gathering_of(node: Any) -> Gathering | None:
    """None if the running `node` has no siblings. Otherwise it must `leave`, since they wait for it."""
    # Compiled autograd traces backward with a stand-in for the node, and a user may call a node by hand.
    pool = node.pool
    shared = isinstance(node, BackwardCFunction) and pool and (pool.has_guests or len(pool) > 1)
    return pool.gathering() if shared and private.running_node() is node else None


def for_token(node: Any) -> Tensor | None:
    """The gradient for the last argument of `forward`. Compiled autograd cannot add up gradients that are None."""
    return None if isinstance(node, BackwardCFunction) or node.token is None else torch.zeros_like(node.token)


def may_paint(*grads: Tensor) -> bool:
    """Whether these may go into a shared canvas. Anomaly mode must see each node's own gradient, to name it."""
    return checks.first_order(*grads) and not torch.is_anomaly_enabled()


_gatherings: weakref.WeakValueDictionary[tuple[int, int], Gathering] = weakref.WeakValueDictionary()


@atexit.register
def _wait_for_gatherings(seconds: float = 1.0) -> None:
    """Autograd's GPU thread frees a pass's state a moment after backward returns, and takes the GIL to do so.

    If the interpreter is shutting down by then, the process aborts. The deadline is for a pass that is still running.
    """
    deadline = time.monotonic() + seconds
    while _gatherings and time.monotonic() < deadline:
        time.sleep(0.001)


def _key(x: Tensor) -> tuple[Any, ...]:
    # Nothing would order writes from two streams into one buffer. The shape can change through `x.data`.
    return "tritongrad", x.output_nr, stream_of(x), x.shape


def is_first(view: Tensor, x: Tensor, function: Any, args: tuple[Any, ...]) -> bool:
    """Whether x's graph has no view before torch's new `view`. It is then noted, for the next to adopt."""
    edge: Any = x.grad_fn
    if edge is None:
        edge = view.grad_fn
        while edge is not None and (following := edge.next_functions):
            edge = following[0][0]
        if edge is None:
            return True
    elif hasattr(edge, "tritongrad_chain"):  # one of our writes. The next would share its buffer with this view
        return False
    notes, key = edge.metadata, _key(x)
    earlier = notes.get(key)
    # A Parameter's edge outlives the optimiser's step.
    if earlier is None or (type(earlier) is not Pool and earlier[1] != private.version(x)):
        notes[key] = weakref.ref(view), private.version(view), function, args
        return True
    return False


def pooled(function: type[Function], x: Tensor, *args: Any, founding: bool = True) -> Any:
    """`function.under_node(x, *args)`, whose node shares x's gradient with the other views of x.

    The pool lives on x's gradient edge. An attribute on x, or a table keyed by x, would leak leaves and go stale after
    `detach_()` or a write in place. Only a `founding` node makes a new one. `forward` must take one more argument,
    and set `ctx.pool, ctx.token` to () and that.
    """
    edge = private.edge_of(x) if x.requires_grad and private.can_fuse() and sums_in_own_dtype(x) else None
    if edge is None or not (founding or edge.metadata):
        return function.under_node(x, *args, None)
    notes, key = edge.metadata, _key(x)
    pool = earlier = notes.get(key)
    if type(pool) is not Pool:
        if not founding:
            return function.under_node(x, *args, None)
        pool = notes[key] = Pool()
    token = pool.token(x) if len(pool) >= MEMBERS else None
    result = function.under_node(x, *args, token)
    node = (result[0] if type(result) is tuple else result).grad_fn
    if token is not None:
        node.pool = pool
        return result
    pool.enrol(node)
    if earlier is not None and earlier is not pool:
        _adopt_first(pool, node, x, *earlier)
    return result


def sums_in_own_dtype(x: Tensor) -> bool:
    """Autograd sums a leaf's gradient in its `grad_dtype`, which a canvas would not."""
    return not x.is_leaf or x.grad_dtype == x.dtype  # type: ignore[attr-defined]


def _adopt_first(pool: Pool, node: Any, x: Tensor, view: Any, version: int, function: Any, args: Any) -> None:
    """Only a living view leads to its node: on x's edge, that would be a cycle which the collector cannot see."""
    first = view()
    if first is not None and private.version(first) == version and function.choose(False, x, *args)[0] != "torch":
        region = function.locate(x.shape, *args)
        if not region.whole:
            pool.adopt(first.grad_fn, region, node)


def leave_pool(node: Any) -> None:
    """Give `node` a gradient of its own, for a hook to see. That is too late once a pass waits for it."""
    if node.pool and not any(each.pool is node.pool for each in _gatherings.values()):
        node.pool.discard(weakref.ref(node))
        node.pool = ()


def stream_of(x: Tensor) -> object:
    if x.is_cuda:
        return shortcuts.current_stream(x.get_device())
    if x.is_cpu or getattr(torch.accelerator.current_accelerator(), "type", None) != x.device.type:
        return None
    return torch.accelerator.current_stream(x.device)
