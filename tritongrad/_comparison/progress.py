"""Progress on stderr: a line for each stage, and a dot for each turn."""

import contextlib
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def stage(what: str) -> Iterator[None]:
    print(f"compare: {what} ", end="", file=sys.stderr, flush=True)
    try:
        yield
    finally:
        print(file=sys.stderr, flush=True)


def tick() -> None:
    print(".", end="", file=sys.stderr, flush=True)
