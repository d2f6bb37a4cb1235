"""Other libraries' forms of our ops. Each takes a case's own tensors, and pays for any change of layout that it needs.

They are optional, and are timed without a check.
"""

import functools
import importlib
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor


def _accelerated_scan(a: Tensor, b: Tensor, dim: int) -> Tensor:
    scan = importlib.import_module(f"accelerated_scan.{'complex' if a.is_complex() else 'scalar'}").scan
    a, b = (x.movedim(dim, -1).contiguous() for x in (a, b))
    lines = -1, b.shape[-2], b.shape[-1]
    return scan(a.view(lines), b.view(lines)).view(b.shape).movedim(-1, dim)


def _fla(name: str, log_gates: Tensor, b: Tensor, dim: int) -> Tensor:
    scan = getattr(importlib.import_module("fla.ops.hgrn"), name)
    log_gates, b = (x.movedim(dim, -2).contiguous() for x in (log_gates, b))
    lines = -1, b.shape[-2], b.shape[-1]
    return scan(b.view(lines), log_gates.view(lines))[0].view(b.shape).movedim(-2, dim)


def _with_log_gates(a: Tensor, b: Tensor) -> tuple[Tensor, ...]:
    return a.detach().log().requires_grad_(a.requires_grad), b


def _mamba_ssm(*arguments: Any) -> Tensor:
    return importlib.import_module("mamba_ssm.ops.selective_scan_interface").selective_scan_fn(*arguments)


def _as_jax_arrays(*tensors: Tensor) -> tuple[Any, ...]:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or JAX takes most of the GPU's memory
    return tuple(map(importlib.import_module("jax.dlpack").from_dlpack, tensors))


def _jztree(x: Any, y: Any, k: int) -> tuple[()]:
    """JAX has a stream of its own, so this waits for the result."""
    distances, _ = importlib.import_module("jztree.knn").knn.jit(y, k, part_query=x)
    distances.block_until_ready()
    return ()


def distances_to(x: Tensor, y: Tensor, indices: Tensor) -> Tensor:
    """From each row of x to the rows of y that a search has chosen for it."""
    places = indices.long().flatten(-2).unsqueeze(-1)
    chosen = y.gather(-2, places.expand(*places.shape[:-1], y.shape[-1])).unflatten(-2, indices.shape[-2:])
    return torch.linalg.vector_norm(x.unsqueeze(-2) - chosen, dim=-1)


def _keops(x: Tensor, y: Tensor, k: int) -> Tensor:
    lazy = importlib.import_module("pykeops.torch").LazyTensor
    squares = lazy(x.detach().unsqueeze(-2)).sqdist(lazy(y.detach().unsqueeze(-3)))
    return distances_to(x, y, squares.argmin(dim=x.ndim - 1) if k == 1 else squares.argKmin(k, dim=x.ndim - 1))


def _flash_kmeans(x: Tensor, y: Tensor, k: int) -> Tensor:
    assign = importlib.import_module("flash_kmeans.assign_euclid_triton").euclid_assign_triton
    with torch.no_grad():
        indices = assign(x[None], y[None], x.square().sum(-1)[None])
    return distances_to(x, y, indices.view(-1, k))


def _flashlib(x: Tensor, y: Tensor, k: int) -> Tensor:
    """It gives squared distances, and no gradient."""
    return importlib.import_module("flashlib").flash_knn(x, y, k)[0]


def _torch_fps(x: Tensor, mask: Tensor, k: int) -> Tensor:
    """With its quickest options: no check on the host, and none for NaN."""
    sample = importlib.import_module("torch_fps").farthest_point_sampling
    return sample(x, mask, k, random_start=False, validate=False, assume_finite=True)


def _with_mask(x: Tensor) -> tuple[Tensor, ...]:
    return x, torch.ones_like(x[..., 0], dtype=torch.bool)


class Library(NamedTuple):
    heading: str
    distribution: str
    package: str
    forward: Callable[..., Any]
    """Takes the inputs and then the case's `arguments`."""
    inputs: Callable[..., tuple[Tensor, ...]] = lambda *inputs: inputs
    """Applied once, outside the clock."""


LIBRARIES = {
    "accelerated_scan": Library("accelerated-scan", "accelerated-scan", "accelerated_scan", _accelerated_scan),
    "fla_chunk": Library("fla, chunks", "fla-core", "fla", functools.partial(_fla, "chunk_hgrn"), _with_log_gates),
    "fla_recurrent": Library(
        "fla, serial", "fla-core", "fla", functools.partial(_fla, "fused_recurrent_hgrn"), _with_log_gates
    ),
    "mamba_ssm": Library("mamba_ssm", "mamba-ssm", "mamba_ssm", _mamba_ssm),
    "jztree": Library("jztree", "jztree", "jztree", _jztree, _as_jax_arrays),
    "keops": Library("KeOps", "pykeops", "pykeops", _keops),
    "flash_kmeans": Library("flash-kmeans", "flash-kmeans", "flash_kmeans", _flash_kmeans),
    "flashlib": Library("flashlib", "flashlib", "flashlib", _flashlib),
    "torch_fps": Library("torch-fps", "torch-fps", "torch_fps", _torch_fps, _with_mask),
}
