"""Code that `knn`, `linear_scan` or `torch.stack` could replace, found by following tensors through torch."""

import inspect
import itertools
import os
import sys
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from tritongrad._switch.mode import Observer

LOOP = 8
"""So many steps of a recurrence, or writes to one tensor, make a loop."""
KNN = "tritongrad.knn could replace the search of a cdist"
SCAN = "tritongrad.linear_scan could replace the loop"
STACK = "torch.stack could replace the loop of writes"

# torch's functions, by their names without underscores.
_DISTANCES = {"cdist"}
_COPIES = {"to", "type", "type_as", "float", "double", "half", "bfloat16", "clone", "contiguous", "detach"}
_ORDERS = {"neg": -1, **dict.fromkeys(("pow", "square", "squeeze", "unsqueeze", "transpose", "masked_fill"), 1)}
"""The functions that keep or reverse the ranking of distances."""
_SEARCHES = {"min": 1, "amin": 1, "argmin": 1, "max": -1, "amax": -1, "argmax": -1}
_STEPS = {"getitem", "select", "narrow", "unbind", "split", "chunk"}


def callers() -> Iterator[FrameType]:
    """The frames that led here from outside this package, innermost first."""
    frame = inspect.currentframe()
    while frame:
        if frame.f_globals.get("__package__") != __package__:
            yield frame
        frame = frame.f_back


def _library(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "").partition(".")[0]


def current_line() -> str:
    """The innermost line that is neither torch's nor ours, named from the nearest folder that Python imports from."""
    frame = next(frame for frame in callers() if _library(frame) not in ("torch", "tritongrad"))
    file = frame.f_code.co_filename
    names = [file.removeprefix(os.path.abspath(folder) + os.sep) for folder in sys.path]
    return f"{min([file, *names], key=len)}:{frame.f_lineno}"


class _Run(NamedTuple):
    """The steps of `h = a * h + b` that led to a tensor."""

    steps: int = 0
    began: int = 0


class _Facts(NamedTuple):
    distances: int = 0
    """1 if its entries rank as those of a cdist do, and -1 if in reverse."""
    sliced: bool = False
    """It was computed from a part of another tensor."""
    latest: int = -1
    """When the latest run began that it was computed from, counting only those of two steps or more."""
    state: _Run = _Run()
    """The run whose `h` it is."""
    factors: tuple["_Facts", ...] = ()
    """Those of the two factors whose product it is."""
    written: bool = False
    """The other facts are those of the value that was last assigned to a part of it, which a loop may read back."""


_UNKNOWN = _Facts()


def _tensors(values: Sequence[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, (tuple, list)):
            yield from _tensors(value)


def _direction(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> int:
    """1 if the call looks for the least entries of one tensor, -1 if for the greatest, and else 0."""
    if name == "topk":
        return -1 if kwargs.get("largest", args[3] if len(args) > 3 else True) else 1
    return 0 if any(isinstance(x, Tensor) for x in args[1:]) else _SEARCHES.get(name, 0)


class Patterns(Observer):
    """Fills `found` with each hint that applies, and the first line at which it does."""

    def __init__(self) -> None:
        super().__init__()
        self.found: dict[str, str] = {}
        self._facts, self._clock = WeakIdKeyDictionary(), itertools.count()
        self._writes = WeakIdKeyDictionary()
        """For each tensor, a counter of the writes to its parts, which its views share."""

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        name, given = getattr(func, "__name__", "").strip("_"), [*args, *kwargs.values()]
        if name == "setitem" and not any(index.ndim for index in _tensors(args[1:2])):
            self._count_write(args[0], args[2])
            self._facts[args[0]] = self._of(args[2])._replace(distances=0, factors=(), written=True)
        elif name == "copy" and self._of(args[0]).sliced:
            self._count_write(*given[:2])
        if results := list(_tensors([result])):
            if given and self._of(given[0]).distances * _direction(name, args, kwargs) > 0:
                self._note(KNN)
            if name in _STEPS and isinstance(given[0], Tensor):
                self._writes.update(dict.fromkeys(results, self._writes.setdefault(given[0], itertools.count(1))))
            self._facts.update(dict.fromkeys(results, self._follow(name, given)))
        return result

    def _count_write(self, target: Tensor, value: object) -> None:
        """Backward copies the gradient of the whole tensor once for each write, which is quadratic in a loop."""
        if target.grad_fn and next(self._writes.setdefault(target, itertools.count(1))) == LOOP:
            # The first element of a recurrence is often written as it is, with no step.
            self._note(SCAN if self._of(value).state.steps >= LOOP - 1 else STACK)

    def _of(self, value: Any) -> _Facts:
        return self._facts.get(value, _UNKNOWN) if isinstance(value, Tensor) else _UNKNOWN

    def _follow(self, name: str, args: Sequence[Any]) -> _Facts:
        first, second, third = map(self._of, [*args, None, None, None][:3])
        if name in _COPIES:
            return first
        if name in _STEPS and first.written:
            return first._replace(sliced=True, written=False)
        sources = [self._of(x) for x in _tensors(args)]
        facts = _Facts(
            distances=1 if name in _DISTANCES else first.distances * _ORDERS.get(name, 0),
            sliced=name in _STEPS or any(source.sliced for source in sources),
            latest=max((source.latest for source in sources), default=-1),
        )
        if name == "mul":
            return facts._replace(factors=(first._replace(factors=()), second._replace(factors=())))
        if name == "add":
            return self._advance(facts, [(*first.factors, second), (*second.factors, first)])
        if name in ("addcmul", "lerp"):
            return self._advance(facts, [(first, second, third), (third, second, first)])
        return facts

    def _advance(self, facts: _Facts, readings: Sequence[Sequence[_Facts]]) -> _Facts:
        """The facts of a sum. Each reading of it that has three parts is (a, h, b) or (h, a, b)."""
        run = _Run(1, next(self._clock))
        for left, right, b in (reading for reading in readings if len(reading) == 3):
            for a, h in ((left, right), (right, left)):
                # A gate or an input that was computed from the state, as in a GRU, makes the recurrence nonlinear.
                if h.state.steps >= run.steps and (a.sliced or b.sliced) and max(a.latest, b.latest) < h.state.began:
                    run = h.state._replace(steps=h.state.steps + 1)
        if run.steps == LOOP:
            self._note(SCAN)
        return facts._replace(state=run, latest=max(facts.latest, run.began) if run.steps > 1 else facts.latest)

    def _note(self, hint: str) -> None:
        # Without a kernel, our own ops are written with these very patterns.
        if _library(next(frame for frame in callers() if _library(frame) != "torch")) != "tritongrad":
            self.found.setdefault(hint, current_line())
