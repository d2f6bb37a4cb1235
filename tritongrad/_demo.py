"""What a case of `python -m tritongrad` is, and the ones that it times beside torch."""

import operator
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import tritongrad

_TORCH_OPS: dict[str, Callable[..., Any]] = {
    "slice": torch.ops.aten.slice,
    "index": operator.getitem,
    "views": lambda x, *keys: tuple(x[key] for key in keys),
}


class Case(NamedTuple):
    op: str
    shapes: Sequence[tuple[int, ...]]
    calls: Sequence[tuple[Any, ...]]
    """For each call of the op, the arguments after its tensors."""
    note: str = ""

    @property
    def ours(self) -> Callable[..., Any]:
        return getattr(tritongrad, self.op)

    @property
    def stock(self) -> Callable[..., Any]:
        return _TORCH_OPS.get(self.op) or getattr(torch, self.op)

    def outputs(self, op: Callable[..., Any], inputs: Sequence[Tensor]) -> list[Tensor]:
        results = [op(*inputs, *arguments) for arguments in self.calls]
        return [y for result in results for y in ((result,) if isinstance(result, Tensor) else result)]


TIMED = [
    Case("cummax", [(8192, 8192)], [(1,)], "along rows"),
    Case("cummin", [(1 << 24,)], [(0,)]),
    Case("dist", [(8192, 8192), (8192, 8192)], [(2,)]),
    Case("dist", [(4096, 1, 64), (1, 1024, 64)], [(2,)]),
    Case("diagonal", [(1 << 20, 8, 8)], [(0, 1, 2)]),
    Case("split", [(16384, 4099)], [([2048, 2048, 3], 1)], "in three"),
    Case("select", [(256, 64, 4096)], [(1, t) for t in range(64)], "in a loop of 64"),
]


def gradients(outputs: Sequence[Tensor], inputs: Sequence[Tensor], incoming: Sequence[Tensor]) -> Sequence[Tensor]:
    return torch.autograd.grad([y for y in outputs if y.requires_grad], inputs, incoming)


class Cost(NamedTuple):
    seconds: float
    peak_bytes: int


def _seconds(step: Callable[[], object], count: int) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(count):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / count


def _cost(step: Callable[[], object]) -> Cost:
    _seconds(step, 1)  # compiles
    time.sleep(0.01)  # the autograd thread lets go of a step's gradients a moment after it returns
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    first = _seconds(step, 1)
    peak = torch.cuda.max_memory_allocated() - held
    count = min(max(round(0.05 / first), 1), 100)
    return Cost(statistics.median(_seconds(step, count) for _ in range(5)), peak)


def compare(case: Case, device: torch.device) -> tuple[Cost, Cost]:
    """What forward plus backward costs with torch's op and with ours, on the current GPU."""
    inputs = [torch.randn(shape, device=device, requires_grad=True) for shape in case.shapes]
    incoming = [torch.randn(y.shape, device=device) for y in case.outputs(case.stock, inputs) if y.requires_grad]
    with tritongrad.routing("auto"):
        return (
            _cost(lambda: gradients(case.outputs(case.stock, inputs), inputs, incoming)),
            _cost(lambda: gradients(case.outputs(case.ours, inputs), inputs, incoming)),
        )
