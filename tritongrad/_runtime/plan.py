"""A pass over some tensors, with everything fixed but their addresses."""

from collections.abc import Callable, Sequence
from itertools import starmap
from operator import itemgetter

import torch
from torch import Tensor

from tritongrad._runtime import private
from tritongrad._runtime.launch import Launch, interpreting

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

    def on(self, *inputs: Tensor) -> Pass:
        """The same, with less host time for tensors that are placed like these."""
        device = inputs[0].get_device()
        if device < 0 or interpreting():
            return self
        if device not in self._direct:
            # Compiling for aligned inputs would be wasted on others.
            if device != private.current_device() or any(
                inputs[at].data_ptr() % 16 for at in self._packed(len(inputs))
            ):
                return self
            self._direct[device] = self._flattened(device, len(inputs))
        return self._direct[device]

    def _packed(self, inputs: int) -> set[int]:
        return {numbers[at] for launch, numbers in self.steps for at in launch.packed if numbers[at] < inputs}

    def _flattened(self, device: int, count: int) -> Pass:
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

        def run(*inputs: Tensor) -> tuple[Tensor, ...]:
            if private.current_device() != device:
                return self(*inputs)
            pointers = []
            for x in inputs:
                pointers.append(x.data_ptr())
            for number in packed:
                if pointers[number] & 15:
                    return self(*inputs)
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
