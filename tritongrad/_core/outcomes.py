"""Keeping `record()` true: a call is noted before it runs, and its gradient may take another path after all."""

import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from tritongrad._core import calls
from tritongrad._core.calls import Entry, listening
from tritongrad._torch import dynamo

_FAILED = "torch", "a kernel did not compile or load"
_FORMULAS = "torch", "backward built a graph, or met a tensor or a mode that no kernel can serve"


def followed(entry: Entry, run: Callable[..., Any], *args: Any) -> Any:
    """`run(*args)`, whose entry is corrected if torch's ops do the work of its kernels, forward or backward."""
    failures, result = listening.failures, run(*args)
    if listening.failures > failures:
        entry.correct(*_FAILED)
    follow(result, entry)
    return result


def follow(result: Any, entry: Entry) -> None:
    """Watch the backward of our nodes behind `result`. The portable path is in torch's ops as it is."""
    if entry.path in ("torch", "portable"):
        return
    calls.note_formulas(False)  # a formula that calls one of our ops keeps its kernels
    for x in [result] if isinstance(result, Tensor) else result:
        watch(x.grad_fn if isinstance(x, Tensor) else None, entry)


def watch(node: Any, entry: Entry | None) -> None:
    """Correct any `entry` if this is a node of ours, and its backward runs in torch's ops."""
    if entry and isinstance(node, BackwardCFunction):
        vars(node).setdefault("apply", _Backward(node)).entries.append(entry)


class _Backward:
    """Shadows the `apply` of a node, by which the engine runs it. Hooks would change the path that is being watched."""

    def __init__(self, node: Any) -> None:
        self.node: Callable[[], Any] = weakref.ref(node)
        self.entries: list[Entry] = []

    @dynamo.never_a_frame
    def __call__(self, *grads: Tensor | None) -> Any:
        node, failures = self.node(), listening.failures
        calls.note_formulas(False)
        with calls.record():
            results = type(node).apply(node, *grads)
        if decision := _FAILED if listening.failures > failures else _FORMULAS if listening.by_formulas else None:
            for entry in self.entries:
                entry.correct(*decision)
        return results
