"""The way of a view to torch's op, or to a node of ours.

A view has no kernel in forward, and a loop takes each view only once a step. So there is no plan to remember, and
what counts is that a view which gains nothing gets to torch quickly.
"""

import functools
from collections.abc import Callable
from typing import Any, ClassVar

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function_unary

from tritongrad._core import calls, outcomes, router
from tritongrad._core.calls import listening
from tritongrad._core.checks import PLAIN_TYPES
from tritongrad._core.function import Function
from tritongrad._core.modes import current
from tritongrad._ops.views.plan import rules
from tritongrad._torch import context, dynamo


class ViewOp(Function):
    """An op whose results are torch's own views of its one operand."""

    take: ClassVar[Callable[..., Any]]
    """(*args): the results, with our nodes."""

    @classmethod
    def shortcut(cls, x: Tensor, *options: Any) -> Any:
        """Under the size rule, for a large tensor: the result if the path is plain without the other checks."""
        return None


def is_large(x: Any) -> bool | None:
    """Whether `x` passes the size rule. None if that does not apply to it just now."""
    if type(x) not in PLAIN_TYPES or current.mode != "auto":
        return None
    try:
        return x.nbytes >= rules.LEAST_BYTES[x.is_cuda]
    except RuntimeError:  # a sparse tensor has no such size
        return None


@dynamo.never_a_frame
def route_view(function: type[ViewOp], args: tuple[Any, ...], forced: bool = False) -> Any:
    """Run a view op. `forced` skips the size rule."""
    if is_dynamo_compiling() and calls.in_graph:
        return function.reference(*args)
    x = args[0]
    large = None if forced else is_large(x)
    if large is False and not listening.logs:
        return function.reference(*args)
    if has_torch_function_unary(None) and (others := router.beside_switch()) is not None:
        return context.under_function_modes(others, route_view, function, args, forced)
    if large and not x.is_nested and (result := function.shortcut(*args)) is not None:
        return result
    if reason := router.obstacle_in((x,)) or router.detour():
        local = functools.partial(route_view, function, forced=forced)
        if (result := router.by_shards(function, args, local, saves=False)) is not None:
            return result
    decision = ("torch", reason) if reason else function.choose(current.mode == "auto" and not forced, *args)
    entry = calls.note(function.op_name, (x,), *decision) if listening.logs else None
    if decision[0] == "torch":
        return function.reference(*args)
    return outcomes.followed(entry, function.take, *args) if entry else function.take(*args)
