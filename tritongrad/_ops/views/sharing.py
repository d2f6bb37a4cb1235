"""One gradient buffer for all the separate views of a tensor.

Each view keeps a node of its own on x, as in torch, which copies its gradient into the buffer as soon as it runs. The
node also has an edge to the group's collector, so the engine runs that after all the views of a pass, and the collector
hands the buffer to x. So x's gradient is ready exactly when it is in torch, which DDP and FSDP2 rely on.

Most tensors get few views, so the first have no group, and are usually torch's own. The view that starts a group gives
the one before it a hook, which sends that gradient to the buffer too.

The views' nodes own the group, and it is otherwise known only weakly. Nothing holds x, or outlives the graph.
"""

import contextlib
import functools
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_anomaly_enabled, is_grad_enabled
from torch.autograd.function import BackwardCFunction

from tritongrad._core import checks
from tritongrad._core.calls import Entry
from tritongrad._core.function import Function
from tritongrad._ops.views.buffer import GradientBuffer, Placeholder
from tritongrad._ops.views.plan import rules
from tritongrad._torch import aliasing, context, cuda, dynamo, engine
from tritongrad._torch.context import escapes_guards
from tritongrad._torch.guards import Guard, guard_for
from tritongrad.strided._region import Region
from tritongrad.strided._registry import backend_for

Buffers = weakref.WeakValueDictionary[int, GradientBuffer]
"""A group's buffer in each backward pass that is running. The pass owns it, since it may fail half-way."""


class Note(NamedTuple):
    """The views of a tensor so far."""

    views: weakref.ref[Any]
    """Their group, or the node of the latest. torch's own node takes no weak reference, so then that view itself."""
    version: int
    number: int
    latest: tuple[Any, ...]
    """Until there is a group: the latest view's op and options, the tensor's shape, and its entry in any log."""


_of_leaves: dict[int, Note] = {}
"""A leaf's node is slow to reach, so the notes on living views are also here, by the `id` that those keep in use."""


def earlier_views(x: Tensor) -> tuple[Note | None, Any]:
    """The note on x's views if it has had any in this step, and x's node if that was needed.

    The note is on the node: an attribute on x would get into its pickles, and go stale after a write in place.
    """
    node, version, note = x.grad_fn, aliasing.version(x), None
    if node is None:
        if (note := _of_leaves.get(id(x))) and note.version == version and not note.latest:
            return note, None
        if (type(x) is Tensor and aliasing.is_idle(x)) or not context.can_route() or context.in_dispatch_mode():
            return None, None
        # This alias also keeps the place before the view free in the engine's order. The collector would otherwise
        # tie with the node before, which may be the one by which FSDP2 reduces a Parameter's gradient.
        if (alias := x[...].grad_fn) is None or (node := alias.next_functions[0][0]) is None:
            return None, None  # x is a view taken without gradients
    note = node.metadata.get(("tritongrad", x.output_nr), note)  # type: ignore[attr-defined]
    return note if note and note.version == version else None, node


def note_views(x: Tensor, node: Any, views: object, number: int, latest: tuple[Any, ...] = ()) -> None:
    forget = functools.partial(_of_leaves.pop, id(x)) if x.is_leaf else None
    note = Note(weakref.ref(views, forget), aliasing.version(x), number, latest)
    if node is not None:
        node.metadata["tritongrad", x.output_nr] = note
    if forget:
        _of_leaves[id(x)] = note


def forget_views(leaf: Tensor) -> None:
    _of_leaves.pop(id(leaf), None)


def is_traced(node: Any) -> bool:
    """Whether this is compiled autograd's stand-in for a node. That cannot add up gradients which are None."""
    return not isinstance(node, BackwardCFunction)


class _Collector(Function):
    """Its result is an empty token. A view that takes the token as an input runs before this node."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, buffers: Buffers) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.buffers, ctx.shape = buffers, x.shape
        return x.new_empty(0)

    @staticmethod
    def backward(ctx: Any, nothing: Any) -> tuple[Tensor | None, None]:
        if is_traced(ctx):
            return nothing.new_zeros(()).expand(ctx.shape), None
        buffer = ctx.buffers.pop(engine.graph_task(), None)
        return buffer and buffer.finish(), None


class Group:
    """The views of one tensor that share a buffer."""

    def __init__(self, x: Tensor) -> None:
        self.buffers: Buffers = weakref.WeakValueDictionary()
        self.token = _Collector.apply_node(x, self.buffers)
        self.edge, self.writable = self.token.grad_fn.next_functions[0], aliasing.writable(x)
        self._guard, self._stream, self._shape = guard_for(x), _stream_of(x), x.shape
        self._readable: Guard | None = None
        self._first: Any = None

    def repeats(self, x: Tensor) -> bool:
        """Whether all is as it was for the group's first view, so that none of the router's checks can fail."""
        return self._guard(x) and not escapes_guards() and _stream_of(x) == self._stream and _sums_in_own_dtype(x)

    def suits(self, x: Tensor) -> bool:
        """Nothing would order writes from two streams into one buffer. The rest can change through `x.data`."""
        return x.shape == self._shape and _placement(x) == (self.token.dtype, self.token.device, self._stream)

    def takes(self, grad: Tensor) -> bool:
        """`_may_share`, which a guard answers for the many like gradients of a loop."""
        if self._readable and self._readable(grad):
            return not (is_grad_enabled() or is_anomaly_enabled() or escapes_guards())
        self._readable = guard_for(grad) if _may_share(grad) else None
        return self._readable is not None

    def add(self, region: Region, grad: Tensor) -> Tensor | None:
        """Take a view's gradient, and give what the view's node must pass to x."""
        task = engine.graph_task()
        if buffer := self.buffers.get(task):
            buffer.add(region, grad)
            return None
        buffer = self.buffers[task] = GradientBuffer(region, grad)
        engine.after_graph_task(functools.partial(id, buffer))  # only so that the pass holds it
        # A first view has no edge to the collector, so only the engine's order can make that wait for it.
        first = self._first if self._first and engine.will_run(self._first) else None
        engine.run_right_after(self.token.grad_fn, first)
        return Placeholder.standing_for(buffer, region.shape, grad)

    def invite(self, x: Tensor, first: Any, op: Any, options: Any, shape: Any, entry: Entry | None) -> None:
        """Let the `first` view add its gradient too, in a pass in which a later view has begun a buffer."""
        if isinstance(first, Tensor):  # which torch.func may have wrapped
            first = first.grad_fn if checks.is_plain(first) else None
        if first is None or shape != x.shape or op.refusal(*options) or (region := op.locate(shape, *options)).whole:
            return
        with contextlib.suppress(RuntimeError):  # the Python half of a node can outlive the node
            hook = functools.partial(_take_first, self.buffers, region, _placement(x), engine.hooks_of(first), entry)
            first.register_prehook(hook)
            self._first = first


def group_for(x: Tensor) -> Group | None:
    """The group for a further view of x, or None if its views cannot share a gradient."""
    note, _ = earlier_views(x)
    earlier = note and note.views()
    if not (engine.can_fuse() and _sums_in_own_dtype(x)):
        return None
    if isinstance(earlier, Group) and earlier.suits(x):
        return earlier
    group = Group(x)
    note_views(x, group.edge[0], group, rules.least_views(x))
    if note and note.latest:
        group.invite(x, earlier, *note.latest)
    return group


@dynamo.never_a_frame
def _take_first(buffers: Buffers, region: Region, placement: Any, hooks: Any, entry: Entry | None, grads: Any) -> Any:
    (grad,) = grads
    if grad is None or not _may_share(grad) or sum(map(len, hooks)) > 1:  # another hook must see the gradient
        return None
    if _placement(grad) != placement or not (buffer := buffers.get(engine.graph_task())):
        return None
    buffer.add(region, grad)
    if entry:
        entry.correct(backend_for(grad.device).name, "an early view, whose gradient joined those of later ones")
    return (None,)


def _may_share(grad: Tensor) -> bool:
    """Whether a gradient may go into a buffer. Anomaly mode must see each node's own gradient, to name the node."""
    return checks.first_order(grad) and not is_anomaly_enabled()


def _sums_in_own_dtype(x: Any) -> bool:
    """Autograd sums a leaf's gradient in its `grad_dtype`, which a buffer would not."""
    return not x.is_leaf or x.grad_dtype == x.dtype


def _placement(x: Tensor) -> tuple[object, ...]:
    return x.dtype, x.device, _stream_of(x)


def _stream_of(x: Tensor) -> object:
    if x.is_cuda:
        return cuda.current_stream(x.get_device())
    if x.is_cpu or getattr(torch.accelerator.current_accelerator(), "type", None) != x.device.type:
        return None
    return torch.accelerator.current_stream(x.device)
