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
from typing import Any

import torch
from torch import Tensor

from tritongrad._routing import calls, private
from tritongrad._routing.shortcuts import Kind, describe
from tritongrad._views import fusion, rules
from tritongrad._views.steps import Form, Step
from tritongrad._views.windows import Span, Window

RUN = 6
"""So many neighbouring views make a loop."""
GROWTH, FEWEST, MOST = 4, 4, 1024
"""A window has this many pieces for each step so far, within these limits."""

_clock = itertools.count()


class _Walks:
    """The runs of neighbouring views of one form that a gradient edge has seen lately."""

    def __init__(self, version: int) -> None:
        self.version, self.needs, self.offered = version, RUN, range(0)
        self.runs: dict[int, tuple[int, int, int]] = {}
        """By the start of their latest view: how many views lead there upwards and downwards, and since when."""

    def ahead(self, start: int, length: int, size: int) -> range:
        """Count a view that no window served. If it goes on with a loop, give the starts of a window from there."""
        runs = self.runs
        if start in self.offered:  # that window was lost half-way, and so would the next be
            self.needs *= 4
            runs.clear()
        self.offered = range(0)
        if start in runs:
            return range(0)
        if len(runs) >= 32:
            del runs[next(iter(runs))]
        alone = 0, 0, next(_clock)
        below, above = runs.get(start - length, alone), runs.get(start + length, alone)
        up, down, _ = runs[start] = below[0] + 1, above[1] + 1, min(below[2], above[2])
        if max(up, down) <= self.needs:
            return range(0)
        left = range(start, size - length + 1, length) if up >= down else range(start, -1, -length)
        wanted = min(GROWTH * (max(up, down) - 1 - self.needs + RUN), MOST)
        return left if len(left) < wanted + FEWEST else left[:wanted]

    def offer(self, starts: range) -> int:
        """Count the views of a window as taken, and say when their run began."""
        (up, down, began), more = self.runs[starts[0]], len(starts) - 1
        self.runs[starts[-1]] = (up + more, 0, began) if starts.step > 0 else (0, down + more, began)
        self.offered = starts
        return began


class _Supply:
    """The pieces of x's windows of one form, by their starts, for as long as x stays in one `state`."""

    def __init__(self, x: Tensor, kind: Kind, walks: _Walks) -> None:
        self.x: Tensor | None = x  # keeps its id in use
        self.kind, self.state, self.walks, self.path = kind, _state(x), walks, ""
        self.pieces: dict[int, Tensor] = {}
        self.writable, self.served = bool(private.writable(x)), 0
        self.ending: list[int] = []
        """The last start of the dim and the one before, until they are served in turn."""

    def close(self) -> None:
        self.pieces, self.x, self.state = {}, None, ()


class _Open(threading.local):
    def __init__(self) -> None:
        self.supplies: dict[tuple[int, Form], weakref.ref[_Supply]] = {}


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


def read(op: str, as_step: Callable[..., Step | None], sized: bool, x: Tensor, *args: Any) -> Tensor | None:
    """The view for `args`, if it goes on with a loop over x."""
    if type(x) not in private.PLAIN_TYPES or not (x.requires_grad and torch.is_grad_enabled()):
        return None
    if x.is_nested or private.is_watched() or not (step := as_step(x.shape, *args)):
        return None
    form, start = step
    known = _open.supplies.get((id(x), form))
    supply = known() if known else None
    if supply and not (supply.kind(x) and supply.state == _state(x)):
        supply.close()
        supply = None
    view: Any
    if supply and (piece := supply.pieces.get(start)) is not None:
        view = piece[...]
    elif opened := _open_window(supply, sized, x, form, start):
        supply, view = opened[0], opened[1][...]
        view.grad_fn.metadata["tritongrad"] = supply
    else:
        return None

    private.grant((view,), supply.writable)
    supply.served = next(_clock)
    if supply.ending and start == supply.ending[-1]:
        supply.ending.pop()
        if not supply.ending:
            supply.walks.runs, supply.walks.offered = {}, range(0)
            supply.close()
    if calls.listening.logs:
        calls.note(op, (x,), supply.path, "a step of a loop")
    return view


def _state(x: Tensor) -> tuple[Any, ...]:
    """What a piece has in common with a new view. `x.data = ...` and `detach_()` leave the version as it is."""
    return private.version(x), x.grad_fn, x.data_ptr(), x.shape, x.stride(), fusion.stream_of(x)


def _open_window(
    supply: _Supply | None, sized: bool, x: Tensor, form: Form, start: int
) -> tuple[_Supply, Tensor] | None:
    """If the view at `start` calls for a new window, the supply that now has its pieces, and the first of those."""
    size, length = x.shape[form.dim], form.length or 1
    if size < (RUN + FEWEST) * length or not (
        private.can_fuse() and private.is_in_graph(x) and x.layout is torch.strided
    ):
        return None
    edge, version = private.edge_of(x), private.version(x)
    notes, key = edge.metadata, ("tritongrad", x.output_nr, form, threading.get_ident())
    walks = notes.get(key)
    if walks is None or walks.version != version:
        walks = notes[key] = _Walks(version)
    starts = walks.ahead(start, length, size)
    if supply:
        starts = starts[: next((at for at, each in enumerate(starts) if each in supply.pieces), None)]
    if len(starts) < FEWEST or not ((kinds := describe((x,))) and x.numel() and fusion.sums_in_own_dtype(x)):
        return None
    path, large = rules.choose_view(False, x)[0], not sized or x.nbytes >= rules.LEAST_BYTES[x.is_cuda]
    if path == "torch":
        return None

    close_windows(walks.offer(starts))
    supply = supply if supply and supply.pieces else _Supply(x, kinds[0], walks)
    known = _open.supplies[id(x), form] = weakref.ref(supply)
    supply.path = path if large else "portable"
    if not 0 <= starts[-1] + starts.step <= size - length:
        supply.ending = [starts[-1], starts[-2]]
    base, dim = x, form.dim
    for axis in form.new_axes:
        base, dim = base.unsqueeze(axis), dim + (axis <= dim)
    span = Span(tuple(base.shape), dim, starts if starts.step > 0 else starts[::-1], not form.length, large)
    args = base, span, functools.partial(_close, known)
    pieces = fusion.pooled(Window, *args) if large else Window.under_node(*args, None)
    supply.pieces.update(zip(span.starts, pieces, strict=True))
    return supply, pieces[span.starts.index(start)]
