"""Tricks that save host time, which decides every call that takes the GPU under about 300 us.

Backward runs on another thread, and on many hosts each hand-over leaves the CPU's caches cold. A line of Python then
costs several times what a microbenchmark shows, so what counts is how many frames and different C calls a step touches.
docs/architecture.md has what the larger tricks save.
"""

import contextlib
import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from tritongrad._routing import private
from tritongrad._routing.private import PLAIN_TYPES

_C: Any = torch._C

# One of Dynamo's guards recognises a tensor in one C call, where a key of its attributes takes a dozen.

Kind = Callable[[Tensor], bool]
"""Whether a tensor has one type, rank, dtype, device and `requires_grad`, and one set of dispatch keys.

Those keys include the thread's own, so they also tell of autocast, inference mode, torch.func and jit tracing. A key
that the thread excludes, as a dispatch handler does that of lazy negation, counts no more here than for torch's ops.
"""

_kinds: dict[tuple[int, torch.dtype, bool], tuple[Kind, ...]] = {}


def describe(tensors: Sequence[Any], layouts: bool = False) -> tuple[Any, ...] | None:
    """The kind of each that is not None, and with `layouts` also its shape and strides.

    The whole is None unless all are plain, with no transform, jit tracing or dispatch mode.
    """
    found: list[Any] = []
    for x in tensors:
        if type(x) not in PLAIN_TYPES or x.is_nested:  # on which a guard would abort
            if x is not None:
                return None
            found.append(None)
            continue
        candidates = _kinds.get(sort := (x.ndim, x.dtype, x.requires_grad), ())
        for kind in candidates:
            if kind(x):
                break
        else:
            if not private.can_route() or not private.is_plain(x):
                return None
            if private.transform() or private.jit_tracing() or private.in_dispatch_mode():
                return None
            kind = _guard(x) if can_guard() else _comparison(x)
            _kinds[sort] = (*candidates[-63:], kind)
        found.append((kind, x.shape, x.stride()) if layouts else kind)
    return None if _C._len_torch_dispatch_stack() or forward_ad._current_level >= 0 else tuple(found)


def exactly_like(x: Tensor) -> Kind:
    """Whether a tensor has the kind, shape and strides of the plain `x`."""
    if can_guard():
        return _guard(x, exact=True)
    own = describe((x,), True)
    return lambda other: describe((other,), True) == own


def _guard(x: Tensor, exact: bool = False) -> Kind:
    sizes, strides = (x.shape, x.stride()) if exact else ([None] * x.ndim,) * 2
    return _C._dynamo.guards.TensorGuards(x, dynamic_dims_sizes=[[*sizes]], dynamic_dims_strides=[[*strides]]).check


def _comparison(x: Tensor) -> Kind:
    def traits(x: Tensor) -> tuple[Any, ...]:
        modes = torch.is_autocast_enabled("cuda" if x.is_cuda else "cpu"), torch.is_inference_mode_enabled()
        tensor = private.is_plain(x) and (x.device, x.is_inference())
        return tensor, modes, private.transform(), private.jit_tracing()

    own = traits(x)
    return lambda other: traits(other) == own


@private.probe("every call takes more host time")
def can_guard() -> bool:
    x = torch.ones(2, 2, dtype=torch.complex64)
    kind = _guard(x)
    same = kind(x.t()[:1])
    others = x.conj(), x._neg_view(), x[0], x.to(torch.complex128), x.to("meta"), x.clone().requires_grad_()
    mistaken = list(map(kind, others))
    for key in ("FuncTorchDynamicLayerFrontMode", "FuncTorchDynamicLayerBackMode", "Tracer"):
        with _C._IncludeDispatchKeyGuard(_C._parse_dispatch_key(key)):
            mistaken.append(kind(x))
    with torch.inference_mode(), torch.enable_grad():
        mistaken.append(kind(x))
    torch.set_autocast_enabled("cpu", True)  # for this thread, which ends here
    return same and not any(mistaken) and not kind(x)


def unwrapped(function: Any) -> Callable[..., Any]:
    """`Function.apply` without its Python wrapper, whose checks the router has already made.

    The nodes lose theirs too, which only chooses between `backward` and `vjp`.
    """
    with contextlib.suppress(AttributeError):
        function._backward_cls.apply = function.backward
    return super(torch.autograd.Function, function).apply


# Inductor takes these three too. The public form stands in where one is missing.

current_device: Callable[[], int] = getattr(_C, "_cuda_getDevice", torch.cuda.current_device)
current_stream: Callable[[int], int] = getattr(
    _C, "_cuda_getCurrentRawStream", lambda device: torch.cuda.current_stream(device).cuda_stream
)
empty_on_current_gpu: Callable[..., Tensor] = getattr(
    getattr(getattr(_C, "_dynamo", None), "guards", None),
    "_empty_strided_cuda",
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cuda"),
)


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
