"""The cases of `python -m tritongrad`, and how one is checked or timed."""

import operator
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import tritongrad

TOLERANCE = 1e-5
"""For fp32 against float64, relative to the largest element."""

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


_ONE, _TWO = [(21, 70)], [(21, 70), (21, 70)]
VIEWS = [
    Case("diagonal", _ONE, [(1,)]),
    Case("split", _ONE, [(32, 1)]),
    Case("split_with_sizes", _ONE, [([30, 0, 40], 1)]),
    Case("chunk", _ONE, [(3, 0)]),
    Case("unbind", [(4, 70)], [(0,)]),
    Case("tensor_split", _ONE, [(3, 1)]),
    Case("narrow", _ONE, [(1, 5, 40)]),
    Case("select", _ONE, [(0, 3), (0, 4), (0, 3)]),
    Case("slice", _ONE, [(1, 5, 60, 2)]),
    Case("index", _ONE, [((slice(1, None), None, 2),)]),
    Case("views", _ONE, [(0, slice(None, 9))]),
]
SCANS_AND_DISTANCES = [
    Case("cummax", _ONE, [(1,)]),
    Case("cummin", _ONE, [(0,)]),
    Case("cumsum", _ONE, [(1,)]),
    Case("cumprod", _ONE, [(1,)]),
    Case("logcumsumexp", _ONE, [(1,)]),
    Case("dist", _TWO, [(2,)]),
    Case("cdist", _TWO, [(1,)]),
    Case("pdist", _ONE, [(2,)]),
]
TIMED = [
    Case("cummax", [(8192, 8192)], [(1,)], "along rows"),
    Case("cummin", [(1 << 24,)], [(0,)]),
    Case("dist", [(8192, 8192), (8192, 8192)], [(2,)]),
    Case("dist", [(4096, 1, 64), (1, 1024, 64)], [(2,)]),
    Case("diagonal", [(1 << 20, 8, 8)], [(0, 1, 2)]),
    Case("split", [(16384, 4099)], [([2048, 2048, 3], 1)], "in three"),
    Case("select", [(256, 64, 4096)], [(1, t) for t in range(64)], "in a loop of 64"),
]


class Check(NamedTuple):
    paths: set[str]
    output_error: float
    gradient_error: float


def _gradients(outputs: Sequence[Tensor], inputs: Sequence[Tensor], incoming: Sequence[Tensor]) -> Sequence[Tensor]:
    return torch.autograd.grad([y for y in outputs if y.requires_grad], inputs, incoming)


def _error(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The worst error, each relative to its tensor's largest element. A NaN anywhere gives NaN."""
    if [x.shape for x in actual] != [x.shape for x in expected]:
        return float("inf")
    pairs = [(a.detach().cpu().double(), b.detach().double()) for a, b in zip(actual, expected, strict=True)]
    return float(torch.stack([(a - b).abs().max() / b.abs().max() for a, b in pairs if b.numel()]).max())


def check(case: Case, device: torch.device) -> Check:
    """Our op in fp32 on `device`, against torch's in float64 on the CPU."""
    torch.manual_seed(0)
    values = [1 + torch.randn(shape) / 4 for shape in case.shapes]  # near 1, so that products stay in range
    doubles = [x.double().requires_grad_() for x in values]
    expected = case.outputs(case.stock, doubles)
    incoming = [torch.randn(y.shape) for y in expected if y.requires_grad]
    expected_gradients = _gradients(expected, doubles, [grad.double() for grad in incoming])

    inputs = [x.to(device).requires_grad_() for x in values]
    with tritongrad.routing("always"), tritongrad.record() as calls:
        outputs = case.outputs(case.ours, inputs)
    gradients = _gradients(outputs, inputs, [grad.to(device) for grad in incoming])
    return Check({call.path for call in calls}, _error(outputs, expected), _error(gradients, expected_gradients))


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
            _cost(lambda: _gradients(case.outputs(case.stock, inputs), inputs, incoming)),
            _cost(lambda: _gradients(case.outputs(case.ours, inputs), inputs, incoming)),
        )
