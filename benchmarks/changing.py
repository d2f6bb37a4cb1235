"""Steps whose length changes every time: what they compile, and what a shape costs when it is first seen."""

import contextlib
import itertools
import multiprocessing
import os
import random
import statistics
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

import tritongrad
from benchmarks.case import Shape
from benchmarks.results import Row, setup
from tritongrad._tools.timing import Provider, seconds_per_step, speedup, take_turns

LENGTHS, BATCH = range(8, 2001), 10


def _losses(ops: Any, scores: torch.Tensor, points: torch.Tensor) -> torch.Tensor:
    """A drawdown, a ranking loss and a Chamfer distance, as a training loop would have them."""
    wealth = ops.cumsum(scores, 1)
    drawdown, ranking = ops.cummax(wealth, 1).values - wealth, ops.logcumsumexp(scores, 1) - scores
    return drawdown.mean() + ranking.mean() + ops.cdist(points, points.flip(1) + 1, 1).amin(-1).mean()


# For each case, the operands' shapes at a length, and the step's forward in the ops of a module.
CASES: dict[str, tuple[Callable[[int], Sequence[Shape]], Callable[..., torch.Tensor]]] = {
    "cummax 16xT": (lambda t: [(16, t)], lambda ops, x: ops.cummax(x, 1).values),
    "cumsum 16xTx64 dim 1": (lambda t: [(16, t, 64)], lambda ops, x: ops.cumsum(x, 1)),
    "cumsum 8192xT": (lambda t: [(8192, t)], lambda ops, x: ops.cumsum(x, 1)),
    "cumprod 1024xT": (lambda t: [(1024, t)], lambda ops, x: ops.cumprod(x, 1)),
    "logcumsumexp BxT": (lambda t: [(1 + t * 7 % 64, t)], lambda ops, x: ops.logcumsumexp(x, 1)),
    "dist 16xT": (lambda t: [(16, t)] * 2, lambda ops, a, b: ops.dist(a, b)),
    "cdist Tx32 p=1": (lambda t: [(t, 32), (8 + t * 7 % 1993, 32)], lambda ops, a, b: ops.cdist(a, b, 1)),
    "cdist 8xTx3": (lambda t: [(8, t, 3)] * 2, lambda ops, a, b: ops.cdist(a, b)),
    "chunk 16xTx768": (lambda t: [(16, t, 768)], lambda ops, x: ops.chunk(x, 3, -1)[1]),
    "losses 16xT": (lambda t: [(16, t), (2, t, 3)], _losses),
}


def _lengths(toy: bool) -> tuple[list[int], list[int]]:
    """Those that compile, and others that are timed."""
    lengths = [2, 3, 4, 5] if toy else random.Random(0).sample(LENGTHS, 1300)
    return (lengths[:2], lengths[2:]) if toy else (lengths[:1000], lengths[1000:])


def _inputs(case: str, length: int, device: str, toy: bool) -> list[torch.Tensor]:
    shapes = [[min(size, 3) if toy and size != length else size for size in shape] for shape in CASES[case][0](length)]
    return [torch.empty(shape, device=device).uniform_(0.99, 1.01).requires_grad_() for shape in shapes]


def _provider(case: str, ops: Any, lengths: Sequence[int], size: int, device: str, toy: bool) -> Provider:
    """Each sample runs the next `size` of the lengths once. Their inputs are made outside the clock."""
    remaining, batch = iter(lengths), list[list[torch.Tensor]]()

    @contextlib.contextmanager
    def next_batch() -> Iterator[None]:
        batch[:] = [_inputs(case, length, device, toy) for length in itertools.islice(remaining, size)]
        yield

    def step() -> None:
        for inputs in batch:
            torch.autograd.grad(CASES[case][1](ops, *inputs).sum(), inputs)

    return Provider(step, next_batch)


def _compile(case: str, cache: Path, device: str, toy: bool) -> tuple[int, float]:
    """How many kernels the lengths compile into an empty `cache`, and the seconds of the steps that do."""
    os.environ["TRITON_CACHE_DIR"] = str(cache)
    lengths, devices, kernels, seconds = _lengths(toy)[0], [torch.device(device)], 0, 0.0
    seconds_per_step(_provider(case, torch, [max(lengths)], 1, device, toy), devices)  # torch's first call is not ours
    ours = _provider(case, tritongrad, lengths, 1, device, toy)
    for _ in lengths:
        taken = seconds_per_step(ours, devices)
        earlier, kernels = kernels, len(list(cache.glob("*/*.ttir")))
        seconds += taken * (kernels > earlier)
    return kernels, seconds


def _time(case: str, device: str, toy: bool) -> tuple[float, float]:
    """Our median seconds for a step on a new shape, and the median lead over eager on the same shapes."""
    lengths, size = _lengths(toy)[1], 1 if toy else BATCH
    providers = {ops: _provider(case, ops, lengths, size, device, toy) for ops in (torch, tritongrad)}
    turns = list(itertools.islice(take_turns(providers, [torch.device(device)], max_repeats=1), len(lengths) // size))
    return statistics.median(turn[tritongrad] for turn in turns) / size, speedup(turns, torch, tritongrad)


def measure_changing(cases: Sequence[str], device: str, toy: bool, workers: int) -> list[Row]:
    """Each case has a fresh process. They compile side by side, and are then timed in turn."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        context = multiprocessing.get_context("spawn")
        processes = {case: stack.enter_context(ProcessPoolExecutor(1, context)) for case in cases}

        def compile_in(case: str) -> tuple[int, float]:
            return processes[case].submit(_compile, case, Path(folder, str(cases.index(case))), device, toy).result()

        with ThreadPoolExecutor(workers) as threads:
            compiled = list(threads.map(compile_in, cases))
        timed = [processes[case].submit(_time, case, device, toy).result() for case in cases]
    return [
        {"table": "changing", "seed": "", "name": case, "kernels": str(kernels), "compiling_s": f"{seconds:.1f}"}
        | {"ours_us": f"{ours * 1e6:.1f}", "eager_us": f"{ours * lead * 1e6:.1f}", **setup(device, toy)}
        for case, (kernels, seconds), (ours, lead) in zip(cases, compiled, timed, strict=True)
    ]
