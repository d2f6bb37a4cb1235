"""Launch kernels with little host time, and with few compiled variants.

Triton's own launcher specialises on every integer that is 1 or a multiple of 16, so new shapes would keep compiling.
Here integers are opaque. The planners state what may be vectorised through constants (see `tiles.load`).
"""

import functools
import math
import threading
from collections.abc import Callable, Sequence
from itertools import accumulate, starmap
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritongrad._launch import compiler
from tritongrad._launch.compiler import KernelFailure, Variant
from tritongrad._launch.layout import Ints, cdiv
from tritongrad._routing import shortcuts
from tritongrad._routing.plan import Run
from tritongrad._routing.shortcuts import Entry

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


class Kernel:
    """A Triton function with all that its compiled code depends on. Launches of any sizes may share one.

    Its parameters are a tuple of pointers, then scalars, then `constants`, then INDEX (the type of offsets) and
    ALIGNED: whether the `packed` pointers, those with vector accesses, are multiples of 16. By default that is all.
    The memory is read as `dtypes`, which need match the tensors' own only in size.
    """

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
    """Which tensors of its `Launches` it takes, if not all in order."""
    start: int = 0
    """How many elements of the first to skip. That one is then fresh and dense."""

    def on(self, *tensors: int, start: int = 0) -> "Launch":
        return Launch(self.kernel, self.programs, self.scalars, tensors, start)

    def variant(self, aligned: bool) -> Variant:
        kernel = self.kernel
        pointers = tuple("*" + _TRITON_TYPES[dtype] for dtype in kernel.dtypes)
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
        if self.start:
            typed[0] = typed[0].as_strided((typed[0].numel() - self.start,), (1,), self.start)
        aligned = kernel.is_aligned([x.data_ptr() for x in typed])
        with _INTERPRETER, numpy.errstate(all="ignore"):
            kernel.function[(self.programs,)](tuple(typed), *self.scalars, **kernel.constants, ALIGNED=aligned)


def allocate(like: Tensor, buffers: Sequence[Buffer]) -> tuple[Tensor, ...]:
    """Uninitialised tensors on the device of `like`."""
    if like.is_cuda and like.get_device() == shortcuts.current_device():
        return tuple(starmap(shortcuts.empty_on_current_gpu, buffers))
    return tuple([like.new_empty_strided(shape, strides, dtype=dtype) for shape, strides, dtype in buffers])


class Launches:
    """Buffers to allocate and kernels to launch. Tensors are numbered through inputs, outputs and dense scratch."""

    __slots__ = ("buffers", "on_gpu", "outputs", "places", "steps")

    def __init__(self, outputs: Sequence[Buffer], steps: Sequence[Launch], scratch: Sequence[Buffer] = ()) -> None:
        self.buffers, self.outputs, self.steps = (*outputs, *scratch), len(outputs), steps
        self.on_gpu, self.places = self.buffers, []
        if len(scratch) > 1:  # one allocation holds it all, which saves host time
            sizes = [cdiv(math.prod(shape) * dtype.itemsize, 512) * 512 for shape, _, dtype in scratch]
            *self.places, total = accumulate(sizes)
            self.on_gpu = *outputs, ((total,), (1,), torch.uint8)

    def or_else(self, by_torch: Run | None) -> Run:
        return functools.partial(self.run, by_torch)

    def run(self, by_torch: Callable[..., Any] | None, *inputs: Tensor) -> Sequence[Tensor]:
        """The outputs, computed on the first input's device and its current stream.

        If a kernel does not compile or load, the results of `by_torch`, in any dtype and layout, fill the outputs.
        Without it, this raises `KernelFailure`. A run on the current GPU stays in this frame: see `shortcuts`.
        """
        device, addresses, offsets = inputs[0].get_device(), [], 0
        try:
            if compiler.interpreting():
                return self._interpret(inputs)
            if device != shortcuts.current_device():
                with torch.cuda.device(device):
                    return self.run(by_torch, *inputs)
            for x in inputs:
                addresses.append(address := x.data_ptr())
                offsets |= address
            fresh, stream = [], shortcuts.current_stream(device)
            for shape, strides, dtype in self.on_gpu:
                fresh.append(x := shortcuts.empty_on_current_gpu(shape, strides, dtype))
                addresses.append(address := x.data_ptr())  # fresh memory is aligned
            for place in self.places:
                addresses.append(address + place)
            for step in self.steps:
                kernel, programs, scalars, tensors, start = step
                pointers = tuple(map(addresses.__getitem__, tensors) if tensors else addresses)
                if start:
                    pointers = pointers[0] + start * kernel.dtypes[0].itemsize, *pointers[1:]
                aligned = not (offsets | pointers[0]) % 16 or kernel.is_aligned(pointers)
                launch, handles, bundled = kernel.entries.get((device, aligned)) or step.load(device, aligned)
                if bundled:
                    launch(programs, 1, 1, stream, *handles, (pointers, *scalars, *kernel.blanks))
                else:
                    launch(programs, 1, 1, stream, *handles, pointers, *scalars, *kernel.blanks)
            return tuple(fresh[: self.outputs])
        except KernelFailure:
            if by_torch is None:
                raise
        outputs, results = allocate(inputs[0], self.buffers[: self.outputs]), by_torch(*inputs)
        return tuple([output.copy_(results[at]) for at, output in enumerate(outputs)])

    def _interpret(self, inputs: tuple[Tensor, ...]) -> Sequence[Tensor]:
        fresh = allocate(inputs[0], self.buffers)
        for step in self.steps:
            step.interpret(inputs + fresh)
        return fresh[: self.outputs]
