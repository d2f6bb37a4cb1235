"""A pass over some tensors, with everything fixed but their addresses."""

import functools
from collections.abc import Callable, Sequence
from itertools import starmap
from operator import itemgetter

import torch
from torch import Tensor

from tritongrad._runtime import private
from tritongrad._runtime.compiler import KernelFailure, interpreting
from tritongrad._runtime.launch import Launch

Buffer = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]
"""A shape, strides and a dtype, in plain tuples."""

Step = tuple[Launch, Sequence[int]]
"""A launch and its tensors, which are numbered through the plan's inputs, outputs and scratch in that order."""

Pass = Callable[..., Sequence[Tensor]]
"""A `Plan`, or a function that stands in for one."""


def allocate(like: Tensor, buffers: Sequence[Buffer]) -> tuple[Tensor, ...]:
    """Uninitialised tensors on the device of `like`."""
    if like.is_cuda and like.get_device() == private.current_device():
        return tuple(starmap(private.empty_on_current_gpu, buffers))
    return tuple([like.new_empty_strided(shape, strides, dtype=dtype) for shape, strides, dtype in buffers])


class Plan:
    """Called with the inputs, it allocates, launches and returns the outputs."""

    def __init__(self, outputs: Sequence[Buffer], steps: Sequence[Step], scratch: Sequence[Buffer] = ()) -> None:
        self.buffers = (*outputs, *scratch)
        self.outputs = len(outputs)
        self.steps = steps
        self._direct: dict[int, Pass] = {}

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        fresh = allocate(inputs[0], self.buffers)
        tensors = inputs + fresh
        for launch, numbers in self.steps:
            launch(*[tensors[number] for number in numbers])
        return fresh[: self.outputs]

    def on(self, by_torch: Pass, *inputs: Tensor) -> Pass:
        """The same, with less host time for tensors that are placed like these.

        `by_torch` stands in if a kernel does not compile or load. Its results may have any dtype and layout.
        """
        device = inputs[0].get_device()
        if device in self._direct:
            return self._direct[device]
        general = functools.partial(self._or_else, by_torch)
        if device < 0 or interpreting() or device != private.current_device():
            return general
        # Compiling for aligned inputs would be wasted on others.
        if any(inputs[at].data_ptr() % 16 for at in self._packed(len(inputs))):
            return general
        try:
            return self._direct.setdefault(device, self._flattened(device, len(inputs), general))
        except KernelFailure:
            return general

    def _or_else(self, by_torch: Pass, *inputs: Tensor) -> tuple[Tensor, ...]:
        try:
            return self(*inputs)
        except KernelFailure:
            pass  # the earlier launches wrote only to fresh memory
        outputs = allocate(inputs[0], self.buffers[: self.outputs])
        for output, result in zip(outputs, by_torch(*inputs), strict=False):
            output.copy_(result)
        return outputs

    def _packed(self, inputs: int) -> set[int]:
        return {numbers[at] for launch, numbers in self.steps for at in launch.packed if numbers[at] < inputs}

    def _flattened(self, device: int, count: int, general: Pass) -> Pass:
        """`__call__` in one frame, for `count` aligned inputs on `device`. Fresh memory is always aligned."""
        packed, buffers, outputs = tuple(self._packed(count)), self.buffers, self.outputs
        starts, launches = [], []
        for launch, (first, *rest) in self.steps:
            if launch.start:
                starts.append((first, launch.start))
                first = count + len(buffers) + len(starts) - 1
            entry = launch.entry(device, launch.is_aligned([launch.start] + [0] * len(rest)))
            pick = itemgetter(first, *rest) if rest else itemgetter(slice(first, first + 1))
            launches.append((*entry, launch.programs, pick, launch.arguments))

        def run(*inputs: Tensor) -> Sequence[Tensor]:
            if private.current_device() != device:
                return general(*inputs)
            pointers = []
            for x in inputs:
                pointers.append(x.data_ptr())
            for number in packed:
                if pointers[number] & 15:
                    return general(*inputs)
            fresh = []
            for shape, strides, dtype in buffers:
                fresh.append(x := private.empty_on_current_gpu(shape, strides, dtype))
                pointers.append(x.data_ptr())
            for number, start in starts:
                pointers.append(pointers[number] + start)
            stream, every = private.current_stream(device), tuple(pointers)
            for call, handles, programs, pick, arguments in launches:
                call(programs, 1, 1, stream, *handles, pick(every), *arguments)
            return tuple(fresh[:outputs])

        return run
