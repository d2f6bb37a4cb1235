"""Three strided primitives. A device that supplies them gets the gradient of every view."""

from tritongrad._core.release import publish as _publish
from tritongrad.strided._backend import Backend
from tritongrad.strided._primitives import contiguous, fill, strided_copy
from tritongrad.strided._registry import register_backend

__all__ = ["Backend", "contiguous", "fill", "register_backend", "strided_copy"]
_publish(globals())
