"""Code that `knn` or `linear_scan` could replace, found by following tensors through torch's functions."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from tritongrad._comparison.places import Line, callers, current_line, library

LOOP = 8
"""So many steps of a recurrence make a loop."""

# torch's functions, by their names without underscores.
_DISTANCES = {"cdist"}
_COPIES = {"to", "type", "type_as", "float", "double", "half", "bfloat16", "clone", "contiguous", "detach"}
_ORDERS = {"neg": -1, **dict.fromkeys(("pow", "square", "squeeze", "unsqueeze", "transpose", "masked_fill"), 1)}
"""The functions that keep or reverse the ranking of distances."""
_SEARCHES = {"min": 1, "amin": 1, "argmin": 1, "max": -1, "amax": -1, "argmax": -1}
_STEPS = {"getitem", "select", "narrow", "unbind", "split", "chunk"}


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


class Patterns(TorchFunctionMode):
    """Fills `found` with the first line at which each of the two ops would serve."""

    def __init__(self) -> None:
        super().__init__()
        self.found: dict[str, Line] = {}
        self._facts, self._clock = WeakIdKeyDictionary(), itertools.count()

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if results := list(_tensors([result])):
            name, given = getattr(func, "__name__", "").strip("_"), [*args, *kwargs.values()]
            if given and self._of(given[0]).distances * _direction(name, args, kwargs) > 0:
                self._note("knn")
            self._facts.update(dict.fromkeys(results, self._follow(name, given)))
        return result

    def _of(self, value: Any) -> _Facts:
        return self._facts.get(value, _UNKNOWN) if isinstance(value, Tensor) else _UNKNOWN

    def _follow(self, name: str, args: Sequence[Any]) -> _Facts:
        first, second, third = map(self._of, [*args, None, None, None][:3])
        if name in _COPIES:
            return first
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
            self._note("linear_scan")
        return facts._replace(state=run, latest=max(facts.latest, run.began) if run.steps > 1 else facts.latest)

    def _note(self, op: str) -> None:
        # Without a kernel, our own ops are written with these very patterns.
        if library(next(frame for frame in callers() if library(frame) != "torch")) != "tritongrad":
            self.found.setdefault(op, current_line())
