"""A way to write down a plan, for ops that run several kernels over shared scratch."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from tritongrad._core.layout import PLANS, dense_strides
from tritongrad._core.plan import Buffer, Kernel, Launch, Plan, type_of


@functools.lru_cache(PLANS)
def _kernel(
    function: Any, dtypes: tuple[torch.dtype, ...], scalars: Any, wide: bool, warps: int, **constants: Any
) -> Kernel:
    """The nesting of the `scalars` is part of what is compiled."""
    return Kernel(function, dtypes, wide=wide, warps=warps, **constants)


class PlanBuilder:
    """Tensors go by their numbers: the inputs, then the outputs, then scratch."""

    def __init__(
        self, inputs: Sequence[torch.dtype], outputs: Sequence[tuple[Sequence[int], torch.dtype]], wide: bool = True
    ) -> None:
        self._dtypes, self._outputs, self._wide = list(inputs), len(outputs), wide
        self._buffers: list[Buffer] = []
        self._launches: list[Launch] = []
        self.outputs = [self.buffer(shape, dtype) for shape, dtype in outputs]

    def buffer(self, shape: Sequence[int], dtype: torch.dtype) -> int:
        """A new row-major tensor."""
        return self._add(shape, dense_strides(shape), dtype)

    def output(self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> int:
        """One more output, with any dense strides. It must come before all scratch."""
        self._outputs += 1
        return self._add(shape, strides, dtype)

    def _add(self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> int:
        self._buffers.append((tuple(shape), tuple(strides), dtype))
        self._dtypes.append(dtype)
        return len(self._dtypes) - 1

    def launch(
        self, function: Any, programs: int, tensors: Sequence[int], *scalars: Any, warps: int = 4, **constants: Any
    ) -> None:
        dtypes = tuple([self._dtypes[at] for at in tensors])
        kernel = _kernel(function, dtypes, type_of(scalars, ""), self._wide, warps, **constants)
        self._launches.append(Launch(kernel, programs, scalars, tuple(tensors)))

    def plan(self) -> Plan:
        return Plan(self._buffers[: self._outputs], self._launches, self._buffers[self._outputs :])
