"""The autograd engine: its nodes, the order in which it runs them, and the pass that is running."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from tritongrad._torch.probe import probe

_C: Any = torch._C


def node_class(function: Any) -> Any:
    """The class of a Function's nodes. A stand-in if it has none, since what callers set on it only saves time."""
    return getattr(function, "_backward_cls", None) or type("Unused", (), {})


def graph_task() -> int:
    return _C._current_graph_task_id()


def is_running(node: object) -> bool:
    return _C._current_autograd_node() is node


def after_graph_task(callback: Callable[[], Any]) -> None:
    """Call back if the running backward pass succeeds. However it ends, `callback` lives until then and no longer."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def will_run(node: Any) -> bool:
    """Whether `node` is part of the running backward pass. For the pass's sole root the answer may be either."""
    return _C._will_engine_execute_node(node)


def run_right_after(node: Any, other: Any | None) -> None:
    """Of the nodes that are ready, let the engine take our `node` next after `other`, or with None before all."""
    node._set_sequence_nr(1 << 62 if other is None else max(other._sequence_nr() - 1, 0))


def hooks_of(node: Any) -> list[dict[int, Any]]:
    """The live tables of the hooks before and after a node."""
    with node.register_prehook(bool) as before, node.register_hook(bool) as after:  # any callable, removed at once
        return [before.hooks_dict_ref(), after.hooks_dict_ref()]


def tensor_hooks(x: torch.Tensor) -> list[dict[int, Any]]:
    """The live tables of `register_hook` and `register_post_accumulate_grad_hook`. Each is made on first use."""
    tables = (getattr(x, name, None) for name in ("_backward_hooks", "_post_accumulate_grad_hooks"))
    return [{} if table is None else table for table in tables]


class _Copy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        return x.clone()


@probe("separate view calls do not share a gradient")
def can_fuse() -> bool:
    native: Any = (torch.ones(2, requires_grad=True) * 1)[:1]
    copy = _Copy.apply(native)  # which keeps its node alive
    ours, tables = copy.grad_fn, hooks_of(native.grad_fn)
    run_right_after(ours, native.grad_fn)
    native.grad_fn.register_prehook(bool)
    for only_in_backward in lambda: will_run(ours), lambda: after_graph_task(bool):
        with contextlib.suppress(RuntimeError):
            only_in_backward()
            return False
    ordered = ours._sequence_nr() < native.grad_fn._sequence_nr() and type(ours) is node_class(_Copy)
    return ordered and list(map(len, tables)) == [1, 0] and graph_task() == -1 and is_running(None)
