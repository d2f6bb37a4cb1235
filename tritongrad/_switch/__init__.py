"""Sending torch's own calls to our ops: `enabled`, `patch`, and what keeps them on in a checkpoint."""

from tritongrad._switch.mode import enabled

__all__ = ["enabled"]
