"""Launch kernels with little host time, and with few compiled variants.

Triton's own launcher specialises on every integer that is 1 or a multiple of 16, so new shapes would keep compiling.
Here integers are opaque. The planners state what may be vectorised through constants (see `tiles.load`).
"""

import copy
import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from itertools import starmap
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from tritongrad._launch import compiler
from tritongrad._launch.compiler import KernelFailure, Variant
from tritongrad._launch.layout import Ints
from tritongrad._routing import shortcuts
from tritongrad._routing.plan import Run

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


def _type_of(value: Any, integer: str) -> Any:
    if isinstance(value, tuple):
        return tuple(_type_of(item, integer) for item in value)
    return "fp64" if isinstance(value, float) else "i64" if isinstance(value, Bits) else integer


class Launch:
    """A kernel with everything fixed but the addresses of its tensors.

    A kernel's parameters are a tuple of pointers, then `scalars`, then `constants`, then INDEX (the type of offsets)
    and ALIGNED: whether the `packed` pointers, those with vector accesses, are multiples of 16. By default that is all.
    The memory is read as `dtypes`, which need match the tensors' own only in size.
    """

    def __init__(
        self,
        kernel: Any,
        programs: int,
        dtypes: tuple[torch.dtype, ...],
        scalars: tuple[Any, ...],
        *,
        wide: bool,
        warps: int,
        registers: int | None = None,
        packed: Sequence[int] | None = None,
        **constants: Any,
    ) -> None:
        import triton.language as tl

        self.kernel = kernel
        self.programs = programs
        self.dtypes = dtypes
        self.scalars = scalars
        self.wide = wide
        self.warps = warps
        self.registers = registers
        self.packed = range(len(dtypes)) if packed is None else packed
        self.constants = {**constants, "INDEX": tl.int64 if wide else tl.int32}
        self.tensors: Sequence[int] = range(len(dtypes))
        self.start = 0

    def on(self, *tensors: int, start: int = 0) -> "Launch":
        """The same launch on other tensors of its `Launches`, `start` elements into the first: a fresh, dense one."""
        moved = copy.copy(self)
        moved.tensors, moved.start = tensors, start
        return moved

    def variant(self, aligned: bool) -> Variant:
        pointers = tuple("*" + _TRITON_TYPES[dtype] for dtype in self.dtypes)
        scalars = _type_of(self.scalars, "i64" if self.wide else "i32")
        constants = *self.constants.items(), ("ALIGNED", aligned)
        return Variant(self.kernel, (pointers, *scalars), constants, self.warps, self.registers)

    def is_aligned(self, addresses: Sequence[int]) -> bool:
        pointers = [addresses[number] for number in self.tensors]
        pointers[0] += self.start * self.dtypes[0].itemsize
        return not any(pointers[at] % 16 for at in self.packed)

    def interpret(self, tensors: Sequence[Tensor]) -> None:
        import numpy

        # Through `.data`, since the interpreter's copying back must not count as a write for autograd.
        typed = [
            tensors[number].data.view(torch.uint8 if dtype == torch.bool else dtype)
            for number, dtype in zip(self.tensors, self.dtypes, strict=True)
        ]
        if self.start:
            typed[0] = typed[0].as_strided((typed[0].numel() - self.start,), (1,), self.start)
        aligned = self.is_aligned([x.data_ptr() for x in tensors])
        with _INTERPRETER, numpy.errstate(all="ignore"):
            self.kernel[(self.programs,)](tuple(typed), *self.scalars, **self.constants, ALIGNED=aligned)


def allocate(like: Tensor, buffers: Sequence[Buffer]) -> tuple[Tensor, ...]:
    """Uninitialised tensors on the device of `like`."""
    if like.is_cuda and like.get_device() == shortcuts.current_device():
        return tuple(starmap(shortcuts.empty_on_current_gpu, buffers))
    return tuple([like.new_empty_strided(shape, strides, dtype=dtype) for shape, strides, dtype in buffers])


class Launches:
    """Buffers to allocate and kernels to launch. Tensors are numbered through inputs, outputs and scratch."""

    def __init__(self, outputs: Sequence[Buffer], steps: Sequence[Launch], scratch: Sequence[Buffer] = ()) -> None:
        self.buffers, self.outputs, self.steps = (*outputs, *scratch), len(outputs), steps
        self._loaded: dict[Hashable, list[tuple[Any, ...]]] = {}

    def or_else(self, by_torch: Run) -> Run:
        return functools.partial(self.run, by_torch)

    def run(self, by_torch: Callable[..., Any] | None, *inputs: Tensor) -> Sequence[Tensor]:
        """The outputs, computed on the first input's device and its current stream.

        If a kernel does not compile or load, none runs. The results of `by_torch`, in any dtype and layout, then fill
        the outputs. Without it, this raises `KernelFailure`. A repeated run stays in this frame: see `shortcuts`.
        """
        device, addresses, offsets = inputs[0].get_device(), [], 0
        for x in inputs:
            addresses.append(address := x.data_ptr())
            offsets |= address
        placement = (device, *[address % 16 == 0 for address in addresses]) if offsets % 16 else device
        steps = self._loaded.get(placement)
        if steps is None or device != shortcuts.current_device():
            return self._load_and_run(by_torch, inputs, placement)

        fresh = []
        for shape, strides, dtype in self.buffers:
            fresh.append(x := shortcuts.empty_on_current_gpu(shape, strides, dtype))
            addresses.append(x.data_ptr())
        stream, every = shortcuts.current_stream(device), tuple(addresses)
        for launch, handles, bundled, programs, pick, skipped, rest in steps:
            pointers = pick(every)
            if skipped:
                pointers = pointers[0] + skipped, *pointers[1:]
            if bundled:
                launch(programs, 1, 1, stream, *handles, (pointers, *rest))
            else:
                launch(programs, 1, 1, stream, *handles, pointers, *rest)
        return tuple(fresh[: self.outputs])

    def _load_and_run(self, by_torch: Any, inputs: tuple[Tensor, ...], placement: Hashable) -> Sequence[Tensor]:
        try:
            if compiler.interpreting():
                fresh = allocate(inputs[0], self.buffers)
                for step in self.steps:
                    step.interpret(inputs + fresh)
                return fresh[: self.outputs]
            with torch.cuda.device(device := inputs[0].get_device()):
                if placement not in self._loaded:
                    addresses = [x.data_ptr() for x in inputs] + [0] * len(self.buffers)  # fresh memory is aligned
                    self._loaded[placement] = [_load(step, device, addresses) for step in self.steps]
                return self.run(by_torch, *inputs)
        except KernelFailure:
            if by_torch is None:
                raise
        outputs, results = allocate(inputs[0], self.buffers[: self.outputs]), by_torch(*inputs)
        return tuple([output.copy_(results[at]) for at, output in enumerate(outputs)])


def _load(step: Launch, device: int, addresses: Sequence[int]) -> tuple[Any, ...]:
    """All that `Launches.run` needs of a step, in the order in which it unpacks it."""
    entry = compiler.load(step.variant(step.is_aligned(addresses)), device)
    first, *others = step.tensors
    pick = itemgetter(first, *others) if others else itemgetter(slice(first, first + 1))
    rest = step.scalars + (None,) * (len(step.constants) + 1)  # a compiled kernel ignores its constants
    return *entry, step.programs, pick, step.start * step.dtypes[0].itemsize, rest
