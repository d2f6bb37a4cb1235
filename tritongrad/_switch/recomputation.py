"""Carrying the switch into the recomputation of a checkpoint.

A checkpoint runs its function again in backward, when a switch around it is long gone. A reentrant one would then
take its gradient from torch's ops. A non-reentrant one pairs the saved tensors of the two passes by order, and would
hand our backward what torch's op saved. So a rerouted call finds each checkpoint that began inside its switch, and
makes it recompute inside one too.

A switch inside a checkpoint comes back by itself, unless `patch` or `unpatch` was called between the passes. So the
second pass reroutes only the calls that the first did, and `unpatch` carries the switch into those that are waiting.
"""

import itertools
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from tritongrad._core import calls, modes
from tritongrad._torch import checkpoints, context

Switch = Callable[[], AbstractContextManager[Any]]

_rerouted: weakref.WeakKeyDictionary[Any, set[tuple[int, str, bool]]] = weakref.WeakKeyDictionary()
"""For each non-reentrant checkpoint, the calls that its first pass rerouted. Each goes by how many tensors were saved
before it, its op, and whether it needs a gradient. Two calls can agree in those only if neither saves anything."""


class Place(NamedTuple):
    """Where code runs: under which saved-tensor hook, and in which reentrant checkpoint. Each is the innermost."""

    hook: object
    reentrant: object


def here() -> Place:
    return Place(next(iter(context.pack_hooks()), None), next(checkpoints.reentrant_checkpoints(), None))


class _Recomputation:
    """A checkpoint's function, inside a switch and under the routing of the first pass. It may run on any thread."""

    def __init__(self, function: Callable[..., Any], switch: Switch, logs: tuple[calls.Calls, ...]) -> None:
        self.function, self.switch, self.logs, self.mode = function, switch, logs, modes.current.mode

    def __call__(self, *args: Any) -> Any:
        with self.switch(), modes.routing(self.mode), calls.heard_by(self.logs):
            return self.function(*args)


def carry_through_hooks(switch: Switch, entered: Place) -> bool:
    """Whether every saved-tensor hook that was set since the switch was `entered` can now take our tensors.

    A hook that we do not know may be another library's checkpoint.
    """
    hooks = itertools.takewhile(lambda hook: hook is not entered.hook, context.pack_hooks())
    found = [checkpoints.checkpoint_of(hook) for hook in hooks if not checkpoints.saves_on_cpu(hook)]
    if found and not (all(found) and checkpoints.can_recompute()):
        return False
    for checkpoint in found:
        _carry(switch, checkpoint)
    return True


def _carry(switch: Switch, checkpoint: Any) -> None:
    if not isinstance(checkpoint.recompute_fn, _Recomputation):
        checkpoint.recompute_fn = _Recomputation(checkpoint.recompute_fn, switch, ())


def in_both_passes(op: str, differentiable: bool, wanted: bool = True) -> bool:
    """Whether to reroute a call: `wanted`, unless a checkpoint is recomputing it, which does as its first pass did."""
    pack = context.pack_hooks()[0]
    progress = checkpoints.is_checkpoints(pack) and checkpoints.can_recompute() and checkpoints.progress_under(pack)
    if not progress:
        return wanted
    known, call = _rerouted.setdefault(progress.frame, set()), (progress.saved, op, differentiable)
    if progress.first_pass and wanted:
        known.add(call)
    return call in known


def carry_into_waiting(switch: Switch) -> None:
    """For when a switch goes, which the checkpoints that have yet to recompute may rely on."""
    for known in _rerouted.keyrefs():
        if checkpoint := known():
            _carry(switch, checkpoint)


def carry_into_reentrant(switch: Switch, entered: Place) -> None:
    """There the second pass builds the graph, so it is the one that `record()` must list."""
    for node in checkpoints.reentrant_checkpoints():
        carried = isinstance(getattr(node, "run_function", None), _Recomputation)
        if node is entered.reentrant or carried or not checkpoints.can_recompute():
            return
        node.run_function = _Recomputation(node.run_function, switch, calls.listening.logs)
