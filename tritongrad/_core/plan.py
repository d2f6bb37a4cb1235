"""A plan is plain data: buffers to allocate and kernels to launch. `Plan.run` replays it, with little host time.

Triton's own launcher specialises on every integer that is 1 or a multiple of 16, so new shapes would keep compiling.
Here integers are opaque. The planners state what may be vectorised through constants (see `tiles.load`).
"""

import functools
import math
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, starmap
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.accelerator import current_device_index

from tritongrad._core import compiler, replay
from tritongrad._core.compiler import Entry, Variant
from tritongrad._core.layout import Ints, cdiv
from tritongrad._torch import cuda

Buffer = tuple[Ints, Ints, torch.dtype]
"""A shape, strides and a dtype, in plain tuples."""

_TRITON_TYPES = {
    torch.bool: "u8",
    torch.uint8: "u8",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float64: "fp64",
}
DTYPES = frozenset(_TRITON_TYPES)
_INTERPRETER = threading.Lock()  # it keeps the running program in globals


class Bits(int):
    """An integer argument that is 64 bits wide whatever the width of the offsets."""


def type_of(value: Any, integer: str) -> Any:
    if isinstance(value, tuple):
        return tuple(type_of(item, integer) for item in value)
    return "fp64" if isinstance(value, float) else "i64" if isinstance(value, Bits) else integer


@dataclass(init=False)
class Kernel:
    """A Triton function with all that its compiled code depends on. Plan of any sizes may share one.

    Its parameters are a tuple of pointers, then scalars, then `constants`, then INDEX (the type of offsets) and
    ALIGNED: whether the `packed` pointers, those with vector accesses, are multiples of 16. By default that is all.
    The memory is read as `dtypes`, which need match the tensors' own only in size. A complex one is read as its parts.
    """

    function: Any
    dtypes: tuple[torch.dtype, ...]
    warps: int
    registers: int | None
    packed: Sequence[int]
    constants: dict[str, Any]

    def __init__(
        self,
        function: Any,
        dtypes: tuple[torch.dtype, ...],
        *,
        wide: bool,
        warps: int,
        registers: int | None = None,
        packed: Sequence[int] | None = None,
        **constants: Any,
    ) -> None:
        import triton.language as tl

        self.function, self.dtypes, self.wide, self.warps, self.registers = function, dtypes, wide, warps, registers
        self.packed = range(len(dtypes)) if packed is None else packed
        self.constants = {**constants, "INDEX": tl.int64 if wide else tl.int32}
        self.blanks = (None,) * (len(self.constants) + 1)  # a compiled kernel ignores its constants
        self.entries: dict[tuple[int, bool], Entry] = {}

    def is_aligned(self, pointers: Sequence[int]) -> bool:
        return not any(pointers[at] % 16 for at in self.packed)


class Launch(NamedTuple):
    """A kernel with everything fixed but the addresses of its tensors."""

    kernel: Kernel
    programs: int
    scalars: tuple[Any, ...]
    tensors: Ints = ()
    """Which tensors of its `Plan` it takes, if not all in order."""
    start: int = 0
    """How many elements of the first to skip. That one is then fresh and dense."""

    def on(self, *tensors: int, start: int = 0) -> "Launch":
        return Launch(self.kernel, self.programs, self.scalars, tensors, start)

    def variant(self, aligned: bool) -> Variant:
        kernel = self.kernel
        pointers = tuple("*" + _TRITON_TYPES[dtype.to_real()] for dtype in kernel.dtypes)
        scalars = type_of(self.scalars, "i64" if kernel.wide else "i32")
        constants = *kernel.constants.items(), ("ALIGNED", aligned)
        return Variant(kernel.function, (pointers, *scalars), constants, kernel.warps, kernel.registers)

    def load(self, device: int, aligned: bool) -> Entry:
        entry = self.kernel.entries[device, aligned] = compiler.load(self.variant(aligned), device)
        return entry

    def interpret(self, tensors: Sequence[Tensor]) -> None:
        import numpy

        # Through `.data`, since the interpreter's copying back must not count as a write for autograd.
        kernel = self.kernel
        typed = [
            tensors[number].data.view(torch.uint8 if dtype == torch.bool else dtype)
            for number, dtype in zip(self.tensors or range(len(tensors)), kernel.dtypes, strict=True)
        ]
        typed = [torch.view_as_real(x) if x.is_complex() else x for x in typed]
        if self.start:
            typed[0] = typed[0].as_strided((typed[0].numel() - self.start,), (1,), self.start)
        aligned = kernel.is_aligned([x.data_ptr() for x in typed])
        with _INTERPRETER, numpy.errstate(all="ignore"):
            kernel.function[(self.programs,)](tuple(typed), *self.scalars, **kernel.constants, ALIGNED=aligned)


def allocate(like: Tensor, buffers: Sequence[Buffer]) -> tuple[Tensor, ...]:
    """Uninitialised tensors on the device of `like`."""
    if like.is_cuda and like.get_device() == current_device_index():
        return tuple(starmap(cuda.empty_on_current_gpu, buffers))
    return tuple([like.new_empty_strided(shape, strides, dtype=dtype) for shape, strides, dtype in buffers])


@dataclass(init=False)
class Plan:
    """Tensors are numbered through the inputs, the outputs and the scratch, which is dense."""

    outputs: tuple[Buffer, ...]
    launches: tuple[Launch, ...]
    scratch: tuple[Buffer, ...]

    def __init__(self, outputs: Sequence[Buffer], launches: Sequence[Launch], scratch: Sequence[Buffer] = ()) -> None:
        self.outputs, self.launches, self.scratch = tuple(outputs), tuple(launches), tuple(scratch)
        # One allocation holds all the scratch, which saves host time. These are its parts' offsets, and then its size.
        sizes = [cdiv(math.prod(shape) * dtype.itemsize, 512) * 512 for shape, _, dtype in scratch]
        *self._offsets, size = accumulate(sizes, initial=0)
        self._scratch_buffer, self._runs = ((size,), (1,), torch.uint8), 0

    def run(self, *inputs: Tensor) -> Sequence[Tensor]:
        """The outputs, computed on the first input's device and its current stream.

        This raises `KernelFailure` if a kernel does not compile or load.
        """
        if compiler.interpreting():
            return self._interpret(inputs)
        device = inputs[0].get_device()
        if device != current_device_index():
            with torch.cuda.device(device):
                return Plan.run(self, *inputs)
        outputs = tuple(starmap(cuda.empty_on_current_gpu, self.outputs))
        addresses, stream = tuple(map(Tensor.data_ptr, inputs + outputs)), cuda.current_stream(device)
        if self.scratch:
            scratch = cuda.empty_on_current_gpu(*self._scratch_buffer)
            addresses += tuple(map(scratch.data_ptr().__add__, self._offsets))
        used = []
        for each in self.launches:
            kernel, programs, scalars, tensors, start = each
            pointers = tuple(map(addresses.__getitem__, tensors)) if tensors else addresses
            if start:
                pointers = pointers[0] + start * kernel.dtypes[0].itemsize, *pointers[1:]
            aligned = math.gcd(16, *pointers) == 16 or kernel.is_aligned(pointers)
            used.append(entry := kernel.entries.get((device, aligned)) or each.load(device, aligned))
            arguments = pointers, *scalars, *kernel.blanks
            entry.launch(programs, 1, 1, stream, *entry.handles, *((arguments,) if entry.bundled else arguments))
        if math.gcd(16, *addresses) == 16:
            self._runs += 1
            if self._runs == 2:
                vars(self)["run"] = self._written_out(len(inputs), device, used)
        return outputs

    def _written_out(self, inputs: int, device: int, entries: Sequence[Entry]) -> Callable[..., Sequence[Tensor]]:
        """`run` with no loops, for aligned inputs on this device. Any others come back to the method."""
        values = [functools.partial(Plan.run, self), device, current_device_index, cuda.current_stream]
        values += cuda.empty_on_current_gpu, *chain(*self.outputs), self._scratch_buffer, *self._offsets
        wiring = []
        for (kernel, programs, scalars, tensors, start), entry in zip(self.launches, entries, strict=True):
            values += (
                entry.launch,
                programs,
                entry.handles,
                (*scalars, *kernel.blanks),
                start * kernel.dtypes[0].itemsize,
            )
            wiring.append(replay.Wiring(tensors or tuple(range(len(kernel.dtypes))), start != 0, entry.bundled))
        return replay.binder(inputs, len(self.outputs), len(self.scratch), tuple(wiring))(*values)

    def _interpret(self, inputs: tuple[Tensor, ...]) -> Sequence[Tensor]:
        fresh = allocate(inputs[0], self.outputs + self.scratch)
        for launch in self.launches:
            launch.interpret(inputs + fresh)
        return fresh[: len(self.outputs)]


class Runnable(Protocol):
    """A `Plan`, or a named tuple of plans whose `run` has torch's ops between them."""

    def run(self, *args: Any, **unused: Any) -> Sequence[Tensor]: ...


class Packed(NamedTuple):
    """A plan for row-major inputs at some positions, which are copied first."""

    plan: Runnable
    positions: Ints

    def run(self, *inputs: Tensor) -> Sequence[Tensor]:
        return self.plan.run(*[x.contiguous() if at in self.positions else x for at, x in enumerate(inputs)])


def packing(plan: Runnable, inputs: Sequence[Tensor], positions: Iterable[int]) -> Runnable:
    """`plan`, which needs the inputs at these `positions` row-major, for inputs laid out like these."""
    strided = tuple([at for at in positions if not inputs[at].is_contiguous()])
    return Packed(plan, strided) if strided else plan
