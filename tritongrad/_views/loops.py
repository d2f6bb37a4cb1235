"""Loops that read a tensor step by step.

A Python node costs more host time than torch's view, so a loop gets no such node for each step. Once views walk along a
dim, one `Window` takes a stretch of them ahead. Each step gets an alias of its piece: a native node with one output, so
it may be written in place.

Pieces hold their base, so what holds the pieces decides what can leak. That is only the node of each window's first
alias, and only while the loop may go on. The base's gradient edge holds just the count of the steps.
"""

import functools
import itertools
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritongrad._routing import calls, modes, outcomes, private, shortcuts
from tritongrad._routing.shortcuts import describe
from tritongrad._views import fusion, rules, steps
from tritongrad._views.steps import Form, Step
from tritongrad._views.windows import Span, Window

RUN = 4
"""So many neighbouring views make a loop, not counting a tensor's first."""
GROWTH, MOST = 32, 1024
"""A window has so many pieces a step so far, up to a limit, since a piece costs a hundredth of a window ..."""
FEWEST = 24, 4
"""... and no fewer than make up for its own host time, in a small tensor and in a large one."""

_clock = itertools.count()


class _Run(NamedTuple):
    """How many neighbouring views lead to one, from below and from above, and since when."""

    up: int
    down: int
    began: int


class _Walks:
    """The runs of neighbouring views of one form that a gradient edge has seen lately."""

    def __init__(self, version: int) -> None:
        self.version, self._needs = version, RUN
        self.start_afresh()

    def start_afresh(self) -> None:
        self._runs: dict[int, _Run] = {}  # by the start of their latest view
        self._offered, self._retries = range(0), 3

    def ahead(self, start: int, length: int, size: int) -> range:
        """Count a view that no window served. If it goes on with a loop, give the starts of a window from there."""
        runs = self._runs
        if start in self._offered[:1] and self._retries:  # the window died with its first view, as in x[t] > 0
            self._retries -= 1
            return self._offered
        if start in self._offered:  # it was lost half-way, and so would the next be
            self._needs *= 4
            runs.clear()
        self._offered = range(0)
        if start in runs:
            return range(0)
        if len(runs) >= 32:
            del runs[next(iter(runs))]
        none = _Run(0, 0, next(_clock))
        below, above = runs.get(start - length, none), runs.get(start + length, none)
        up, down, _ = runs[start] = _Run(below.up + 1, above.down + 1, min(below.began, above.began))
        if max(up, down) <= self._needs:
            return range(0)
        left = range(start, size - length + 1, length) if up >= down else range(start, -1, -length)
        wanted = min(GROWTH * (max(up, down) - 1 - self._needs + RUN), MOST)
        return left if len(left) < wanted + max(FEWEST) else left[:wanted]  # leave no rest too short for a window

    def offer(self, starts: range) -> int:
        """Count the views of a window as taken, and say when their run began."""
        (up, down, began), more = self._runs[starts[0]], len(starts) - 1
        self._runs[starts[-1]] = _Run(up + more, 0, began) if starts.step > 0 else _Run(0, down + more, began)
        self._offered = starts
        return began


class _Supply:
    """The pieces of x's windows of one form, by their starts, for as long as x stays in one `state`."""

    def __init__(self, x: Tensor, walks: _Walks) -> None:
        self.x: Tensor | None = x  # keeps its id in use
        self.fits, self.state, self.walks, self.path = shortcuts.exactly_like(x), _state(x), walks, ""
        self.pieces: dict[int, Tensor] = {}
        self.rights, self.served = private.rights(bool(private.writable(x))), 0
        self.awaited = self.last = -1
        """The loop ends at the `last` start of the dim, if it has served the one before."""

    def serve(self, op: str, x: Tensor, start: int) -> Tensor | None:
        piece = self.pieces.get(start)
        if piece is None or not torch.is_grad_enabled():
            return None
        if not self.fits(x) or self.state != _state(x) or private.in_dispatch_mode():
            self.close()
            return None
        view, self.served = piece[...], next(_clock)
        private.set_rights(view, self.rights)
        if start == self.awaited:
            self.awaited = self.last
            if start == self.last:
                self.walks.start_afresh()
                self.close()
        if calls.listening.logs:
            outcomes.follow(view, calls.note(op, (x,), self.path, "a step of a loop"))
        return view

    def close(self) -> None:
        self.pieces, self.x, self.state = {}, None, ()


def _state(x: Tensor) -> tuple[Any, ...]:
    """What else a piece has in common with a new view. `x.data = ...` and `detach_()` leave the version as it is."""
    return private.version(x), x.grad_fn, x.data_ptr(), fusion.stream_of(x)


class _Open(threading.local):
    def __init__(self) -> None:
        self.supplies: dict[tuple[int, Form], weakref.ref[_Supply]] = {}
        self.spellings: dict[int, tuple[weakref.ref[_Supply], steps.Spelling]] = {}
        """For `read_again`: the key that a loop uses on each tensor."""


_open = _Open()


def _close(supply: "weakref.ref[_Supply]") -> None:
    if living := supply():
        living.close()


def close_windows(idle_since: int | None = None) -> None:
    """Let go of the tensors that this thread's loops read, or of those that were not read since then."""
    for key, known in list(_open.supplies.items()):
        supply = known()
        if not (supply and supply.pieces) or idle_since is None or supply.served < idle_since:
            _close(_open.supplies.pop(key))
            _open.spellings.pop(key[0], None)


def read(op: str, as_step: Callable[..., Step | None], large: bool, x: Tensor, *args: Any) -> Tensor | None:
    """The view for `args`, if it goes on with a loop over x."""
    if not (x.requires_grad and torch.is_grad_enabled()) or not _note_view(x) or private.is_watched() or x.is_nested:
        return None
    if not (shape := x.shape) or max(shape) < RUN + FEWEST[large] or not (step := as_step(shape, *args)):
        return None
    form, start = step
    if shape[form.dim] < (RUN + FEWEST[large]) * (form.length or 1) or x.layout is not torch.strided:
        return None
    known = _open.supplies.get((id(x), form))
    supply = known() if known else None
    view = supply.serve(op, x, start) if supply else None
    if view is None and (supply := _open_window(supply, x, form, start, large)):
        view = supply.serve(op, x, start)
        if view is not None:  # else a backward pass on another thread has just closed it
            view.grad_fn.metadata["tritongrad"] = supply  # type: ignore[union-attr,index]
    if supply and view is not None and as_step is steps.of_key and not form.length:
        _open.spellings[id(x)] = weakref.ref(supply), steps.spelling(len(shape), *args)
    return view


def _note_view(x: Any) -> bool:
    """True if a view of x came before. Most tensors get only one, so that one is not even counted."""
    if (edge := x.grad_fn) is None:
        return private.can_fuse() and private.is_in_graph(x)
    return edge.metadata.setdefault("tritongrad: viewed", mark := object()) is not mark


def read_again(x: Tensor, key: Any) -> Tensor | None:
    """`x[key]`, if that is an open loop's key with another position. The router's way takes twice the host time."""
    known = _open.spellings.get(id(x))
    if not known or private.any_function_mode() or modes.current.mode == "never":
        return None
    supply, (types, slices, at), items = known[0](), known[1], key if type(key) is tuple else (key,)
    alike = supply and tuple(map(type, items)) == types and items.count(steps.ALL) == slices
    return supply.serve("index", x, items[at]) if supply and alike else None


def _open_window(supply: _Supply | None, x: Tensor, form: Form, start: int, large: bool) -> _Supply | None:
    """If the view at `start` calls for a new window, the supply that now has its pieces."""
    edge, version, size, length = private.edge_of(x), private.version(x), x.shape[form.dim], form.length or 1
    if edge is None:  # a view that was taken under no_grad
        return None
    notes, key = edge.metadata, ("tritongrad", x.output_nr, form, threading.get_ident())
    walks = notes.get(key)
    if walks is None or walks.version != version:
        walks = notes[key] = _Walks(version)
    if not (starts := walks.ahead(start, length, size)):
        return None
    if supply and not (supply.fits(x) and supply.state == _state(x)):
        supply.close()
    if supply and (taken := supply.pieces.keys() & starts):
        starts = starts[: min(map(starts.index, taken))]
    if len(starts) < FEWEST[large] or not (describe((x,)) and x.numel() and fusion.sums_in_own_dtype(x)):
        return None
    if (path := rules.choose_view(False, x)[0]) == "torch" or not private.can_fuse():
        return None

    close_windows(walks.offer(starts))
    supply = supply if supply and supply.pieces else _Supply(x, walks)
    known = _open.supplies[id(x), form] = weakref.ref(supply)
    supply.path = path if large else "portable"
    if not 0 <= starts[-1] + starts.step <= size - length:
        supply.awaited, supply.last = starts[-2:]
    base, dim = x, form.dim
    for axis in form.new_axes:
        base, dim = base.unsqueeze(axis), dim + (axis <= dim)
    span = Span(tuple(base.shape), dim, starts if starts.step > 0 else starts[::-1], not form.length, large)
    args = base, span, functools.partial(_close, known)
    pieces = fusion.pooled(Window, *args) if large else Window.under_node(*args, None)
    supply.pieces.update(zip(span.starts, pieces, strict=True))
    return supply
