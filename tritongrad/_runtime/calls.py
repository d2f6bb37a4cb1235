"""The log of routing decisions behind `record()`."""

import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch


class Call(NamedTuple):
    """One call of an op. `path` is "torch" for the stock op, else "triton" or the name of a view backend."""

    op: str
    shapes: tuple[tuple[int, ...], ...]
    path: str
    reason: str


class Calls(list[Call]):
    """A list of calls that prints as a table, with identical calls counted on one row."""

    def __repr__(self) -> str:
        rows = [("op", "shapes", "calls", "path", "reason")]
        # Counted as text, since a symbolic size has no hash.
        counts = Counter(
            (op, ", ".join("x".join(map(format, shape)) or "scalar" for shape in shapes), path, reason)
            for op, shapes, path, reason in self
        )
        rows += [(op, shapes, str(count), path, reason) for (op, shapes, path, reason), count in counts.items()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


class _Listening(threading.local):
    def __init__(self) -> None:
        self.logs: tuple[Calls, ...] = ()


listening = _Listening()


@contextmanager
def record() -> Iterator[Calls]:
    """List this thread's calls, each with its `op`, `shapes`, `path` and `reason`. Print the list for a table."""
    calls = Calls()
    listening.logs += (calls,)
    try:
        yield calls
    finally:
        listening.logs = tuple(log for log in listening.logs if log is not calls)


def note(op: str, operands: Iterable[object], path: str, reason: str) -> None:
    shapes = tuple(tuple(x.shape) for x in operands if isinstance(x, torch.Tensor) and not x.is_nested)
    for log in listening.logs:
        log.append(Call(op, shapes, path, reason))
