"""Keeping `record()` true: a call is noted before it runs, and its gradient may take another path after all."""

import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from tritongrad._routing import calls, private
from tritongrad._routing.calls import Entry, listening

_FAILED = "torch", "a kernel did not compile or load"
_FORMULAS = "torch", "backward built a graph, or met a tensor or a mode that no kernel can serve"


def followed(run: Callable[..., Any], entry: Entry) -> Callable[..., Any]:
    """`run`, which now corrects the entry if torch's ops do the work of its kernels, forward or backward."""

    def watched(*operands: Tensor) -> Any:
        failures, result = listening.failures, run(*operands)
        if listening.failures > failures:
            entry.correct(*_FAILED)
        follow(result, entry)
        return result

    return watched


def follow(result: Any, entry: Entry) -> None:
    """Watch the backward of our nodes behind `result`. The portable path is in torch's ops as it is."""
    if entry.path in ("torch", "portable"):
        return
    calls.note_formulas(False)  # a formula that calls one of our ops keeps its kernels
    for x in [result] if isinstance(result, Tensor) else result:
        node = x.grad_fn if isinstance(x, Tensor) else None
        if node is not None and not isinstance(node, BackwardCFunction):  # an alias of a piece
            node = node.next_functions[0][0]
        if isinstance(node, BackwardCFunction):
            vars(node).setdefault("apply", _Backward(node)).entries.append(entry)


def leave_on(view: Tensor, entry: Entry) -> None:
    """Keep the entry of one of torch's own views, whose gradient a later view may take over."""
    if view.grad_fn is not None:
        view.grad_fn.metadata["tritongrad: entry"] = entry  # type: ignore[index]


def left_on(node: Any) -> Entry | None:
    return node.metadata.get("tritongrad: entry")


class _Backward:
    """Shadows the `apply` of a node, by which the engine runs it. Hooks would change the path that is being watched."""

    def __init__(self, node: Any) -> None:
        self.node: Callable[[], Any] = weakref.ref(node)
        self.entries: list[Entry] = []

    @private.never_a_frame
    def __call__(self, *grads: Tensor | None) -> Any:
        node, failures = self.node(), listening.failures
        calls.note_formulas(False)
        with calls.record():
            results = type(node).apply(node, *grads)
        if verdict := _FAILED if listening.failures > failures else _FORMULAS if listening.by_formulas else None:
            for entry in self.entries:
                entry.correct(*verdict)
        return results
