"""The speed table of `python -m tritongrad`."""

import functools
import itertools
import statistics
from typing import Any

import torch

from tritongrad._core.modes import routing
from tritongrad._core.table import format_table
from tritongrad._ops.registry import Op
from tritongrad._tools.selfcheck import OPS, gradients, outputs_of
from tritongrad._tools.timing import Provider, cuda_peak_bytes, seconds_per_step, speedup, take_turns


def _case(name: str, shapes: list[tuple[int, ...]], *calls: tuple[Any, ...], note: str = "") -> tuple[Op, str]:
    op = next(op for op in OPS if op.public.__name__ == name)._replace(shapes=shapes, calls=calls)
    return op, f"{name} {', '.join('x'.join(map(str, shape)) for shape in shapes[:2])} {note}"


_STEPS, _WEIGHTS = (4, 1024, 1024), (4, 16, 1024)
TIMED = [
    _case("cummax", [(8192, 8192)], (1,), note="along rows"),
    _case("cummin", [(1 << 24,)], (0,)),
    _case("dist", [(8192, 8192), (8192, 8192)], (2,)),
    _case("dist", [(4096, 1, 64), (1, 1024, 64)], (2,)),
    _case("diagonal", [(1 << 20, 8, 8)], (0, 1, 2)),
    _case("split", [(16384, 4099)], ([2048, 2048, 3], 1), note="in three"),
    _case("select", [(256, 64, 4096)], *[(1, t) for t in range(64)], note="in a loop of 64"),
    _case("linear_scan", [(16, 2048, 1024)] * 2, (1,)),
    _case("selective_scan", [_STEPS, _STEPS, (1024, 16), _WEIGHTS, _WEIGHTS], (None, None, None, True)),
    _case("knn", [(12000, 3)] * 2, (8,), note="k=8"),
    _case("farthest_points", [(8, 40000, 3)], (1024,), note="k=1024, no gradient"),
]


def _measure(op: Op, device: torch.device) -> list[str]:
    values = [torch.rand(shape, device=device) for shape in op.shapes]  # as gates, these keep a recurrence in range
    inputs = [(-x if at in op.negative else x).requires_grad_() for at, x in enumerate(values)]
    with routing("never"):
        incoming = [torch.randn(y.shape, device=device) for y in outputs_of(op, inputs) if y.requires_grad]

    def step() -> None:
        gradients(outputs_of(op, inputs), inputs, incoming)

    stock, ours = providers = [Provider(step, functools.partial(routing, mode)) for mode in ("never", "auto")]
    for provider in providers:
        seconds_per_step(provider, [device])  # compiles
    turns = list(itertools.islice(take_turns({each: each for each in providers}, [device]), 10))
    times = [f"{statistics.median(turn[each] for turn in turns) * 1e3:.2f}" for each in providers]
    peaks = [f"{cuda_peak_bytes(each) / 2**20:.0f}" for each in providers]
    return [*times, f"{speedup(turns, stock, ours):.1f}x", *peaks]


def print_speeds(device: torch.device) -> None:
    print("\nForward plus backward in fp32: wall time, and peak memory above the inputs and incoming gradients")
    rows = []
    for op, label in TIMED:
        print(".", end="", flush=True)
        try:
            rows.append([label, *_measure(op, device)])
        except torch.OutOfMemoryError:
            rows.append([f"{label} (skipped: not enough free GPU memory)", *[""] * 5])
    print("\n" + format_table(("case", "torch ms", "ours ms", "speed-up", "torch MiB", "ours MiB"), rows))
