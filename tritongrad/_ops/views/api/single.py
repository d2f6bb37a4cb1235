"""What the ops have in common whose views each have a node of their own."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd.function import BackwardCFunction
from torch.overrides import has_torch_function_unary

from tritongrad._core import calls, checks
from tritongrad._core.arguments import is_int
from tritongrad._core.calls import listening
from tritongrad._ops.views import reference
from tritongrad._ops.views.api.routing import ViewOp
from tritongrad._ops.views.plan import rules
from tritongrad._ops.views.sharing import Group, earlier_views, forget_views, group_for, is_traced, note_views
from tritongrad._torch import aliasing, context, engine
from tritongrad.strided._region import Region
from tritongrad.strided._registry import backend_for


class SeparateViews(ViewOp):
    """Each view has a node of its own, as in torch, which writes its gradient into a region of the base's."""

    @classmethod
    def take_each(cls, x: Tensor, op: type["View"], each: Sequence[tuple[Any, ...]]) -> tuple[Tensor, ...]:
        """`op(x, *options)` for `each` set of options."""
        group = group_for(x)
        return tuple([cls.with_node(x, group, op, options) for options in each])

    @classmethod
    def with_node(cls, x: Tensor, group: Group | None, op: type["View"], options: tuple[Any, ...]) -> Tensor:
        view = cls.apply_node(x, group and group.token, (group, op, options))
        if group and view.grad_fn.next_functions[0] != group.edge:  # a change of dtype gives a leaf a new node
            forget_views(x)
            return cls.with_node(x, group_for(x), op, options)
        aliasing.grant((view,), bool(group.writable if group else aliasing.writable(x)))
        return view

    @staticmethod
    def forward(ctx: Any, x: Tensor, token: Tensor | None, call: tuple[Any, ...]) -> Tensor:
        ctx.group, op, options = call
        view = op.reference(x, *options)  # torch checks the arguments
        region = op.locate(x.shape, *options)
        ctx.set_materialize_grads(False)
        ctx.token, ctx.region, ctx.is_alias = token, region, region.whole and _skips_slices(options[0])
        return view

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, Tensor | None, None]:
        region, traced = ctx.region, is_traced(ctx)
        if grad is None:
            result = None
        elif ctx.is_alias:
            result = grad if grad.shape == region.shape else grad.reshape(region.shape)
        elif not traced and ctx.group and ctx.group.takes(grad) and engine.is_running(ctx):  # not called by hand
            result = ctx.group.add(region, grad)
        elif checks.first_order(grad):
            result = backend_for(grad.device)._embed(region, grad)
        else:
            calls.note_formulas()
            result = reference.embed(region, grad)
        return result, torch.zeros_like(ctx.token) if traced and ctx.token is not None else None, None

    def register_hook(self: Any, hook: Any) -> Any:
        """A hook on a view's node must see, and may edit, that view's own gradient. So the node leaves its group."""
        self.group = None
        return BackwardCFunction.register_hook(self, hook)


class View(SeparateViews):
    """An op that gives one view."""

    locate: ClassVar[Callable[..., Region]]
    """(shape, *options): the view's region in a base of that shape. The options are valid."""

    @classmethod
    def refusal(cls, *options: Any, **unused: Any) -> checks.Decision | None:
        """Why only torch can take these options."""
        return None if all(each is None or is_int(each) for each in options) else rules.NOT_INTEGERS

    @classmethod
    def choose(cls, sized: bool, x: Tensor, *options: Any, **unused: Any) -> checks.Decision:
        decision = rules.choose_view(sized, x)
        return decision if decision[0] == "torch" else cls.refusal(*options) or decision

    @classmethod
    def gains_alone(cls, view: Tensor, x: Tensor, *options: Any, **unused: Any) -> bool:
        return rules.gains_alone(view)

    @classmethod
    def shortcut(cls, x: Tensor, *options: Any) -> Tensor | None:
        """The first views are torch's own unless one gains alone, and a step of a loop joins the group of the last."""
        if not (x.requires_grad and is_grad_enabled() and aliasing.can_view()) or x.is_inference():
            return None
        note, node = earlier_views(x)
        number, least = note.number + 1 if note else 1, rules.least_views(x)
        if note and number >= least:
            group = note.views()
            if type(group) is Group and group.repeats(x) and not (listening.logs or cls.refusal(*options)):
                return cls.with_node(x, group, cls, options)
            return None
        view, decision = cls.reference(x, *options), rules.TOO_FEW
        if aliasing.base(view) is None:  # an advanced index has made a copy
            decision = rules.NOT_BASIC
        elif x.nbytes >= rules.LONE_BYTES and cls.gains_alone(view, x, *options) and not _is_watched():
            return None
        entry = calls.note(cls.op_name, (x,), *decision) if listening.logs else None
        if decision is rules.TOO_FEW and (node or least == 2):  # with no node, x was idle, and may as well count late
            note_views(x, node, view, number, (cls, options, x.shape, entry))
        return view

    @classmethod
    def take(cls, x: Tensor, *options: Any) -> Tensor:
        note, node = earlier_views(x)
        if note:
            return cls.with_node(x, group_for(x), cls, options)
        view = cls.with_node(x, None, cls, options)
        note_views(x, node, view.grad_fn, 1, (cls, options, x.shape, None))
        return view


def _is_watched() -> bool:
    """Whether a mode would notice that a view was taken twice."""
    return has_torch_function_unary(None) or not context.can_route() or context.in_dispatch_mode()


def _skips_slices(key: Any) -> bool:
    """For a key that takes every element: whether torch makes a mere alias, whose gradient it does not copy."""
    items = (key,) if key is None or key is Ellipsis else key
    return type(items) is tuple and all(
        item is None or item is Ellipsis or (type(item) is slice and not item.start and item.step in (None, 1))
        for item in items
    )
