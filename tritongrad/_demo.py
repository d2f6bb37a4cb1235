"""The cases that `python -m tritongrad` times beside torch."""

import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from tritongrad._ops import OPS, Op
from tritongrad._routing.modes import routing
from tritongrad._selfcheck import gradients, outputs_of


def _case(name: str, shapes: list[tuple[int, ...]], *calls: tuple[Any, ...], note: str = "") -> tuple[Op, str]:
    return next(op for op in OPS if op.function.op_name == name)._replace(shapes=shapes, calls=calls), note


TIMED = [
    _case("cummax", [(8192, 8192)], (1,), note="along rows"),
    _case("cummin", [(1 << 24,)], (0,)),
    _case("dist", [(8192, 8192), (8192, 8192)], (2,)),
    _case("dist", [(4096, 1, 64), (1, 1024, 64)], (2,)),
    _case("diagonal", [(1 << 20, 8, 8)], (0, 1, 2)),
    _case("split", [(16384, 4099)], ([2048, 2048, 3], 1), note="in three"),
    _case("select", [(256, 64, 4096)], *[(1, t) for t in range(64)], note="in a loop of 64"),
]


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


def compare(op: Op, device: torch.device) -> list[Cost]:
    """What forward plus backward of the example costs with torch's op and with ours, on the current GPU."""
    inputs = [torch.randn(shape, device=device, requires_grad=True) for shape in op.shapes]
    with routing("never"):
        incoming = [torch.randn(y.shape, device=device) for y in outputs_of(op, inputs) if y.requires_grad]
    costs = [routing(mode)(_cost) for mode in ("never", "auto")]
    return [cost(lambda: gradients(outputs_of(op, inputs), inputs, incoming)) for cost in costs]
