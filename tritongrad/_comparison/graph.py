"""The autograd graph of a step: its leaves, and what the nodes cost that are not ours."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from tritongrad._comparison.step import WHOLE_STEP, Step
from tritongrad._routing.function import Function

_LEAF = "torch::autograd::AccumulateGrad"


def _nodes(loss: Tensor) -> set[Any]:
    waiting = [get_gradient_edge(loss).node]
    seen = set(waiting)
    while waiting:
        fresh = {node for node, _ in waiting.pop().next_functions if node is not None and node not in seen}
        seen |= fresh
        waiting += fresh
    return seen


def leaves(loss: Tensor) -> list[Tensor]:
    """The tensors whose `.grad` backward adds to, outside reentrant checkpoints."""
    return [node.variable for node in _nodes(loss) if node.name() == _LEAF]


def _names_of_nodes(base: type[Function]) -> Iterator[str]:
    for function in base.__subclasses__():
        yield f"{function.__name__}Backward"
        yield from _names_of_nodes(function)


def time_foreign_nodes(step: Step) -> dict[str, list[float]]:
    """By kind, the seconds of each node that stays torch's under the switch. Each runs alone on the device."""
    seconds: dict[str, list[float]] = defaultdict(list)

    def watch(node: Any) -> None:
        name, starts = node.name(), list[float]()
        node.register_prehook(lambda incoming: starts.append(step.clock()))
        node.register_hook(lambda outgoing, incoming: seconds[name].append(step.clock() - starts.pop()))

    # A leaf's node may outlive the step, and its hooks with it.
    skipped = {_LEAF, *_names_of_nodes(Function)}
    with step.on(WHOLE_STEP):
        loss = step.forward()
        for node in _nodes(loss):
            if node.name() not in skipped:
                watch(node)
        loss.backward()
    return dict(seconds)
