"""The log of routing decisions behind `record()`."""

import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch

from tritongrad._core.table import format_table


class Call(NamedTuple):
    """One call of an op. `path` is "torch" for the stock op, else "triton" or the name of a view backend."""

    op: str
    shapes: tuple[tuple[int, ...], ...]
    path: str
    reason: str


class Calls(list[Call]):
    """A list of calls that prints as a table, with identical calls counted on one row."""

    compiled = False
    """Whether code from torch.compile ran too, with calls that the list cannot show."""

    def __repr__(self) -> str:
        # Counted as text, since a symbolic size has no hash.
        counts = Counter(
            (op, ", ".join("x".join(map(format, shape)) or "scalar" for shape in shapes), path, reason)
            for op, shapes, path, reason in self
        )
        rows = [(op, shapes, count, path, reason) for (op, shapes, path, reason), count in counts.items()]
        table = format_table(("op", "shapes", "calls", "path", "reason"), rows)
        return table + "\nMore calls ran inside compiled code, and are not listed." * self.compiled


class Entry:
    """One call in each log that heard it."""

    def __init__(self, call: Call, logs: Sequence[Calls]) -> None:
        self.call, self._places, self.path = call, [(log, len(log)) for log in logs], call.path
        for log in logs:
            log.append(call)

    def correct(self, path: str, reason: str) -> None:
        earlier, self.call = self.call, self.call._replace(path=path, reason=reason)
        for log, at in self._places:
            if at < len(log) and log[at] is earlier:  # its owner may have cleared it
                log[at] = self.call


class _Listening(threading.local):
    def __init__(self) -> None:
        self.logs: tuple[Calls, ...] = ()
        self.failures = 0
        """How often this thread has asked for a kernel that did not compile or load."""
        self.by_formulas = False
        self.latest: Entry | None = None


listening = _Listening()


def __getattr__(name: str) -> bool:
    """`in_graph`, which is True. Dynamo guards on an attribute, so every run of code that it traced reads it again."""
    if name != "in_graph":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    for log in listening.logs:
        log.compiled = True
    return True


@contextmanager
def record() -> Iterator[Calls]:
    """A context manager that lists this thread's calls of our ops, to show whether the kernels ran.

    If a gradient takes another path than its call was given, backward corrects the list, also after the context has
    ended. Calls inside `torch.compile` are not listed.

    Returns:
        A list with a `Call` for each call, which prints as a table. Each has its `op`, the `shapes` of its tensors, a
        `path` and the `reason` for it. The path is "triton" where the kernels ran, and "torch" where torch's ops did
        the work, as they do on the CPU. The gradient of a view there has the path "portable". Small views are
        left to torch on purpose, so look at the rows of the op that you care about.

    Example:
        >>> with tritongrad.record() as calls:
        ...     peaks = tritongrad.cummax(torch.randn(4, 8, requires_grad=True), 1)
        >>> calls[0].op, calls[0].shapes
        ('cummax', ((4, 8),))
        >>> kernels_ran = any(call.op == "cummax" and call.path == "triton" for call in calls)
    """
    with heard_by([calls := Calls()]):
        yield calls


@contextmanager
def heard_by(logs: Sequence[Calls]) -> Iterator[None]:
    """Note this thread's calls in these logs too."""
    new = {id(log): log for log in logs if all(log is not other for other in listening.logs)}
    listening.logs += tuple(new.values())
    try:
        yield
    finally:
        listening.logs = tuple(log for log in listening.logs if id(log) not in new)


def note(op: str, operands: Sequence[object], path: str, reason: str) -> Entry:
    shapes = tuple(tuple(x.shape) for x in operands if isinstance(x, torch.Tensor) and not x.is_nested)
    listening.latest = Entry(Call(op, shapes, path, reason), listening.logs)
    return listening.latest


def note_out(op: str, x: torch.Tensor) -> None:
    if not torch.compiler.is_compiling() and listening.logs:
        note(op, (x,), "torch", "out= is given")


def note_formulas(used: bool = True) -> None:
    """Say whether the running backward leaves its work to torch's ops. The last word counts."""
    if not torch.compiler.is_compiling():
        listening.by_formulas = used
