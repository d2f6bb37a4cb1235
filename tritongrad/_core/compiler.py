"""Everything that is asked of Triton on the host: whether it can run here, and compiling and loading a kernel."""

import copy
import ctypes
import functools
import importlib.util
import os
import re
import threading
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from tritongrad._core import calls
from tritongrad._core.release import NEWEST_TRITON, OLDEST_TRITON
from tritongrad._torch import dynamo


class KernelFailure(Exception):
    """A kernel did not compile or load. It has touched no memory, and torch's ops must do its work."""


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=3)


@functools.cache
def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


@functools.cache
def _accepts(version: str) -> bool:
    release = tuple(map(int, re.findall(r"\d+", version)[:2]))
    tested = "tritongrad is tested with Triton {}.{} to {}.{}".format(*OLDEST_TRITON, *NEWEST_TRITON)
    if release < OLDEST_TRITON:
        _warn(f"{tested}, and this is {version}. It uses torch's ops until Triton is upgraded.")
    elif release > NEWEST_TRITON:
        _warn(f"{tested}, and this is {version}. Run `python -m tritongrad` to check its kernels on this machine.")
    return release >= OLDEST_TRITON


@functools.cache
def has_kernels(device: torch.device) -> bool:
    """Whether Triton kernels run on `device`."""
    if device.type not in (("cpu", "cuda") if interpreting() else ("cuda",)) or not importlib.util.find_spec("triton"):
        return False
    if not interpreting() and torch.version.hip is None and torch.cuda.get_device_capability(device) < (8, 0):
        return False
    try:
        import triton

        version = triton.__version__
        if not interpreting():
            triton.runtime.driver.active.get_current_target()  # builds Triton's driver, which needs a C compiler
    except Exception as error:
        _warn(f"Triton does not work on {device} ({error!r}), so tritongrad uses torch's ops.")
        return False
    return _accepts(version)


@dynamo.constant_while_tracing
def _has_kernels(device: torch.device) -> bool:
    return has_kernels(device)  # Dynamo would look through its cache


def kernel_obstacle(x: torch.Tensor) -> str | None:
    """Why no scan or distance kernel can read `x`, whatever its dtype."""
    if not _has_kernels(x.device):
        return f"no kernels for {x.device.type}"
    if x.numel() == 0:
        return "the input is empty"
    if not x.is_cuda and torch.is_autocast_enabled(x.device.type):
        return f"autocast on {x.device.type}"
    return None


class Variant(NamedTuple):
    """Everything that a compiled kernel depends on."""

    kernel: Any
    types: tuple[Any, ...]
    constants: tuple[tuple[str, Any], ...]
    warps: int
    registers: int | None = None
    """The most that a thread may have, on NVIDIA."""

    def compile(self, target: Any = None) -> Any:
        """Build for `target`, by default the current device."""
        import triton
        import triton.language as tl

        def marked(value: Any) -> Any:
            # Triton can pass a nested tuple on to a device function only if its items are marked as constants.
            return tuple(map(marked, value)) if isinstance(value, tuple) else tl.constexpr(value)

        constants = {name: marked(value) if isinstance(value, tuple) else value for name, value in self.constants}
        types = self.types + ("constexpr",) * len(self.constants)
        signature = dict(zip(self.kernel.arg_names, types, strict=True))
        source = triton.compiler.ASTSource(self.kernel, signature, constants)
        # Triton's default for fusing a multiply with an add depends on its release.
        options = {"num_warps": self.warps, "maxnreg": self.registers, "enable_fp_fusion": True}
        return triton.compile(source, target=target, options=options)


class Entry(NamedTuple):
    """`launch(x, y, z, stream, *handles, *arguments)` runs a kernel on that grid."""

    launch: Callable[..., None]
    handles: tuple[Any, ...]
    bundled: bool = False
    """Whether the arguments go as one tuple, as they do to the C function from Triton 3.7."""


def entry_point(compiled: Any) -> Entry:
    """The quickest way to launch one of Triton's compiled kernels.

    This skips Triton's wrapper and its hooks, as Inductor does. Where Triton's launcher only adds constants on the way
    to its C function, which a dry run shows, it skips that too.
    """
    spy, stream, arguments = copy.copy(compiled.run), object(), (object(), object())  # `run` loads the function
    handles = compiled.function, compiled.packed_metadata, None, None, None
    passed: list[Any] = []
    scratch = [getattr(spy, f"{name}_scratch_size", None) for name in ("global", "profile")]
    if hasattr(spy, "launch") and scratch == [0, 0]:
        spy.launch = lambda *args: passed.extend(args)
        spy(1, 2, 3, stream, *handles, *arguments)
    if passed[:4] == [1, 2, 3, stream] and passed[-1] == arguments:
        return Entry(compiled.run.launch, tuple(passed[4:-1]), True)
    if passed[:4] == [1, 2, 3, stream] and tuple(passed[-2:]) == arguments:
        return Entry(compiled.run.launch, tuple(passed[4:-2]))
    return Entry(compiled.run, handles)


def _zeros(types: Any) -> Any:
    return tuple(map(_zeros, types)) if isinstance(types, tuple) else 0.0 if types == "fp64" else 0


class _Slot:
    """A variant on one device, for the life of the process."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.entry: Entry | None = None
        self.error: str | None = None

    def fill(self, variant: Variant) -> None:
        try:
            compiled = variant.compile()
            # Triton unloads a kernel that is collected, while plans and CUDA graphs keep only its handle. An ordinary
            # reference would still go at exit, when unloading fails with a traceback for each kernel.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(compiled))
            entry, arguments = entry_point(compiled), (*_zeros(variant.types), *[None] * len(variant.constants))
            # The launcher is no public API. An empty grid shows whether it takes our arguments, and runs nothing.
            entry.launch(0, 1, 1, 0, *entry.handles, *((arguments,) if entry.bundled else arguments))
            self.entry = entry
        except Exception as error:
            self.error = f"{type(error).__name__}: {str(error)[-500:]}"


_slots: dict[tuple[Variant, int], _Slot] = {}
_first_failure = threading.Lock()


def load(variant: Variant, device: int) -> Entry:
    """Compile and load once, however many threads ask, and never retry a failure. `device` must be the current one."""
    slot = _slots.setdefault((variant, device), _Slot())
    with slot.lock:
        if slot.entry is None and slot.error is None:
            slot.fill(variant)
    if slot.entry is not None:
        return slot.entry
    calls.listening.failures += 1
    if _first_failure.acquire(blocking=False):
        _warn(
            f"Triton could not compile or load tritongrad's {variant.kernel.__name__}. torch's ops stand in for it, "
            f"and for any other kernel that fails. Run `python -m tritongrad` to check them all. {slot.error}"
        )
    raise KernelFailure(slot.error)
