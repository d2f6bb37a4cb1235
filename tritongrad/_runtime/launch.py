"""Launch a kernel with little host time, and with few compiled variants.

Triton's own launcher specialises on every integer that is 1 or a multiple of 16, so new shapes would keep compiling.
Here integers are opaque. The planners state what may be vectorised through constants (see `tiles.load`).
"""

import copy
import math
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tritongrad._runtime import compiler, private
from tritongrad._runtime.compiler import Entry, Variant, interpreting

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
_address = Tensor.data_ptr
_INTERPRETER = threading.Lock()  # it keeps the running program in globals


class Bits(int):
    """An integer argument that is 64 bits wide whatever the width of the offsets."""


def _type_of(value: Any, integer: str) -> Any:
    if isinstance(value, tuple):
        return tuple(_type_of(item, integer) for item in value)
    return "fp64" if isinstance(value, float) else "i64" if isinstance(value, Bits) else integer


class Launch:
    """A kernel with everything fixed but the tensors. Planners cache these.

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
        self.start = 0
        self.constants = {**constants, "INDEX": tl.int64 if wide else tl.int32}
        self.arguments = scalars + (None,) * (len(self.constants) + 1)  # a compiled kernel ignores its constants
        self._ready: dict[tuple[int, bool], Entry] = {}

    def variant(self, aligned: bool) -> Variant:
        pointers = tuple("*" + _TRITON_TYPES[dtype] for dtype in self.dtypes)
        scalars = _type_of(self.scalars, "i64" if self.wide else "i32")
        constants = *self.constants.items(), ("ALIGNED", aligned)
        return Variant(self.kernel, (pointers, *scalars), constants, self.warps, self.registers)

    def starting_at(self, elements: int) -> "Launch":
        """The same launch, that far into its first tensor, which is fresh and dense. It saves taking a view."""
        moved = copy.copy(self)
        moved.start = elements * self.dtypes[0].itemsize
        return moved

    def is_aligned(self, pointers: Sequence[int]) -> bool:
        return not any(pointers[at] % 16 for at in self.packed)

    def entry(self, device: int, aligned: bool) -> Entry:
        """The kernel on this device, which must be the current one. The pointers and `arguments` follow."""
        if (device, aligned) not in self._ready:
            self._ready[device, aligned] = compiler.load(self.variant(aligned), device)
        return self._ready[device, aligned]

    def __call__(self, *tensors: Tensor) -> None:
        """Run on the first tensor's device and its current stream, or raise `KernelFailure`."""
        pointers = tuple(map(_address, tensors))
        if self.start:
            pointers = (pointers[0] + self.start, *pointers[1:])
        device, aligned = tensors[0].get_device(), math.gcd(16, *pointers) == 16 or self.is_aligned(pointers)
        ready = self._ready.get((device, aligned))
        if ready is not None and device == private.current_device():
            run, handles = ready
            run(self.programs, 1, 1, private.current_stream(device), *handles, pointers, *self.arguments)
        elif interpreting():
            self._interpret(tensors, aligned)
        else:
            with torch.cuda.device(device):
                run, handles = self.entry(device, aligned)
                run(self.programs, 1, 1, private.current_stream(device), *handles, pointers, *self.arguments)

    def _interpret(self, tensors: tuple[Tensor, ...], aligned: bool) -> None:
        import numpy

        # Through `.data`, since the interpreter's copying back must not count as a write for autograd.
        typed = [
            x.data.view(torch.uint8 if dtype == torch.bool else dtype)
            for x, dtype in zip(tensors, self.dtypes, strict=True)
        ]
        if self.start:
            skipped = self.start // typed[0].itemsize
            typed[0] = typed[0].as_strided((typed[0].numel() - skipped,), (1,), skipped)
        with _INTERPRETER, numpy.errstate(all="ignore"):
            self.kernel[(self.programs,)](tuple(typed), *self.scalars, **self.constants, ALIGNED=aligned)
