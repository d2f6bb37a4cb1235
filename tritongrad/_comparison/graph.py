"""The autograd graph of a step: its leaves, and what the nodes cost that are not ours."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from tritongrad._comparison.step import WHOLE_STEP, Step
from tritongrad._routing.function import Function

_LEAF = "torch::autograd::AccumulateGrad"


def nodes(*roots: Tensor) -> set[Any]:
    waiting = [get_gradient_edge(root).node for root in roots]
    seen = set(waiting)
    while waiting:
        fresh = {node for node, _ in waiting.pop().next_functions if node is not None and node not in seen}
        seen |= fresh
        waiting += fresh
    return seen


def leaves(*roots: Tensor) -> list[Tensor]:
    """The tensors whose `.grad` backward adds to, outside reentrant checkpoints."""
    return [node.variable for node in nodes(*roots) if node.name() == _LEAF]


def _names_of_nodes(base: type[Function]) -> Iterator[str]:
    for function in base.__subclasses__():
        yield f"{function.__name__}Backward"
        yield from _names_of_nodes(function)


def time_foreign_nodes(step: Step) -> dict[str, list[float]]:
    """By kind, the seconds of each node that stays torch's under the switch. Each runs alone on the device."""
    seconds: dict[str, list[float]] = defaultdict(list)

    def watch(node: Any) -> None:
        name, starts = node.name(), list[float]()
        hooks.enter_context(node.register_prehook(lambda _: starts.append(step.clock())))
        hooks.enter_context(node.register_hook(lambda *_: seconds[name].append(step.clock() - starts.pop())))

    skipped = {_LEAF, *_names_of_nodes(Function)}
    # A node may outlive the step, as that of a view does which was taken beforehand.
    with step.on(WHOLE_STEP), contextlib.ExitStack() as hooks:
        loss = step.forward()
        for node in nodes(loss):
            if node.name() not in skipped:
                watch(node)
        loss.backward()
    return dict(seconds)
