"""Which backend serves which device."""

import functools

import torch

from tritongrad._core.compiler import has_kernels
from tritongrad._core.router import cache
from tritongrad.strided._backend import PORTABLE, Backend

_registered: dict[str, Backend] = {}


def register_backend(device_type: str, backend: Backend | None) -> Backend | None:
    """Serve devices of this type ("cpu", "cuda", "xpu", ...) with `backend`. None restores the default.

    Returns the backend that was registered before, if any.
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
