"""The calls that the switch sees in a step, by source line and by the submodule that holds them."""

from collections import Counter, defaultdict
from collections.abc import Container
from types import FrameType
from typing import NamedTuple

import torch
from torch.nn import Module

from tritongrad._comparison.places import Line, callers, current_line
from tritongrad._comparison.step import WHOLE_STEP, Step
from tritongrad._routing import calls


class Site(NamedTuple):
    line: Line
    holder: str | None
    """The name of the innermost submodule whose forward was running, if any was."""
    op: str
    path: str
    reason: str

    @property
    def taken(self) -> bool:
        return self.path != "torch"


class Sites(NamedTuple):
    counts: Counter[Site]
    compiled: bool
    """Whether more calls ran inside compiled code, where they cannot be seen."""


def _first_argument(frame: FrameType) -> object:
    return frame.f_locals.get(frame.f_code.co_varnames[0]) if frame.f_code.co_argcount else None


class _Located(calls.Calls):
    """A log that notes where each call comes from."""

    def __init__(self, model: Module) -> None:
        self._names = {id(module): name for name, module in model.named_modules()}
        self.places: list[tuple[Line, str | None]] = []

    def append(self, call: calls.Call) -> None:
        super().append(call)
        # The stack is read because hooks would miss a Module whose forward is called directly, as GPyTorch's are.
        running = (id(_first_argument(frame)) for frame in callers() if frame.f_code.co_name == "forward")
        self.places.append((current_line(), next((self._names[each] for each in running if each in self._names), None)))


def find_sites(step: Step) -> Sites:
    log = _Located(step.model)
    # A checkpoint recomputes in backward, and only this thread's stack leads to the user's code.
    with step.on(WHOLE_STEP), calls.heard_by([log]), torch.autograd.set_multithreading_enabled(False):
        step.run()
    located = zip(log.places, log, strict=True)
    counts = Counter(Site(line, holder, call.op, call.path, call.reason) for (line, holder), call in located)
    return Sites(counts, log.compiled)


def by_class(model: Module, names: Container[str | None]) -> dict[str, tuple[str, ...]]:
    """Submodules' names under those of their classes, in the model's order. The layers of a stack are one group."""
    groups: dict[str, tuple[str, ...]] = defaultdict(tuple)
    for name, module in model.named_modules():
        if name in names:
            groups[type(module).__name__] += (name,)
    return dict(groups)
