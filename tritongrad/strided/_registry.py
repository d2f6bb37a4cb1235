"""Which backend serves which device."""

import functools

import torch

from tritongrad._core.compiler import has_kernels
from tritongrad._core.router import cache
from tritongrad.strided._backend import PORTABLE, Backend

_registered: dict[str, Backend] = {}


def register_backend(device_type: str, backend: Backend | None) -> Backend | None:
    """Use your own kernels for the gradients of views on one type of device, in the whole process.

    Args:
        device_type: A type with no index, such as "cpu", "cuda" or "xpu".
        backend: An instance of a subclass of `Backend`, or None to restore the default.

    Returns:
        The backend that was registered before, or None.

    Raises:
        TypeError: If `backend` is neither a `Backend` nor None.
        ValueError: If `device_type` has an index.

    Example:
        >>> earlier = tritongrad.strided.register_backend("cpu", None)
        >>> tritongrad.strided.register_backend("cpu", earlier) is None
        True
    """
    if backend is not None and not isinstance(backend, Backend):
        raise TypeError(f"register_backend() expects an instance of Backend, but got {backend!r}")
    if torch.device(device_type).type != device_type:
        raise ValueError(f"register_backend() expects a device type without an index, but got {device_type!r}")
    earlier = _registered.pop(device_type, None)
    if backend is not None:
        _registered[device_type] = backend
    backend_for.cache_clear()
    cache.clear()
    return earlier


@functools.cache
def backend_for(device: torch.device) -> Backend:
    if device.type in _registered:
        return _registered[device.type]
    if not has_kernels(device):
        return PORTABLE
    from tritongrad.strided._triton import TritonBackend

    return TritonBackend()
