"""Which release this is, and which releases of Triton it was tested with."""

import functools
import hashlib
from pathlib import Path

from tritongrad._routing import private

VERSION = "0.2.0"

OLDEST_TRITON, NEWEST_TRITON = (3, 6), (3, 9)
"""The kernels are tested with these and every release between."""


@functools.cache
def _digest() -> str:
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))
    return f"{VERSION}-{hashlib.sha256(sources).hexdigest()[:16]}"


@private.constant_while_tracing
def fingerprint() -> str:
    """An argument for our ops in a compiled graph, which changes whenever this package does.

    torch's disk caches know a custom op by its name and arguments alone. Without this, they would serve the backward
    and the output shapes of an earlier release.
    """
    return _digest()
