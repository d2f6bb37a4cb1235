"""Which release this is, where its names live, and which releases of Triton it was tested with."""

import functools
import hashlib
from pathlib import Path
from typing import Any

from tritongrad._torch import dynamo

VERSION = "0.3.0"

OLDEST_TRITON, NEWEST_TRITON = (3, 6), (3, 9)
"""The kernels are tested with these and every release between."""


def publish(module: dict[str, Any]) -> None:
    """Make a public module, given its globals, the home of what it exports. New pickles then name no private path."""
    for name in module["__all__"]:
        if callable(module[name]):
            module[name].__module__ = module["__name__"]


@functools.cache
def _digest() -> str:
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))
    return f"{VERSION}-{hashlib.sha256(sources).hexdigest()[:16]}"


@dynamo.constant_while_tracing
def fingerprint() -> str:
    """An argument for our ops in a compiled graph, which changes whenever this package does.

    torch's disk caches know a custom op by its name and arguments alone. Without this, they would serve the backward
    and the output shapes of an earlier release.
    """
    return _digest()
