"""A pass over some tensors, with everything fixed but their addresses."""

from collections.abc import Callable, Sequence
from itertools import starmap
from operator import itemgetter

import torch
from torch import Tensor

from tritongrad._runtime import private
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

    __slots__ = ("_buffers", "_outputs", "steps")

    def __init__(self, outputs: Sequence[Buffer], steps: Sequence[Step], scratch: Sequence[Buffer] = ()) -> None:
        self._buffers = (*outputs, *scratch)
        self._outputs = len(outputs)
        self.steps = [
            (launch, itemgetter(*numbers) if len(numbers) > 1 else itemgetter(slice(numbers[0], numbers[0] + 1)))
            for launch, numbers in steps
        ]

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        fresh = allocate(inputs[0], self._buffers)
        tensors = inputs + fresh
        for launch, pick in self.steps:
            launch(*pick(tensors))
        return fresh[: self._outputs]
