"""The log of routing decisions behind `record()`."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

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
        self.failures = 0
        """How often this thread has asked for a kernel that did not compile or load."""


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


def note(op: str, operands: Sequence[object], path: str, reason: str) -> None:
    for log in listening.logs:
        shapes = tuple(tuple(x.shape) for x in operands if isinstance(x, torch.Tensor) and not x.is_nested)
        log.append(Call(op, shapes, path, reason))


def note_out(op: str, x: torch.Tensor) -> None:
    if not torch.compiler.is_compiling():
        note(op, (x,), "torch", "out= is given")


def noting_failure(run: Callable[..., Any]) -> Callable[..., Any]:
    """`run`, which now corrects the last call if torch's ops have to do the work of its kernels."""

    def watched(*operands: torch.Tensor) -> Any:
        failures, result = listening.failures, run(*operands)
        for log in listening.logs if listening.failures > failures else ():
            log[-1] = log[-1]._replace(path="torch", reason="a kernel did not compile or load")
        return result

    return watched
