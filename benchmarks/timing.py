"""Wall time, peak memory, kernel times and the copy bandwidth."""

import math
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from operator import truediv
from typing import Any

import torch

from benchmarks.workload import Contender

ROUNDS = 5


def synchronize(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


def _seconds_per_call(function: Callable[[], Any], count: int, device: str) -> float:
    # Only the ends of a batch synchronise, so host and device overlap as they do in training.
    synchronize(device)
    start = time.perf_counter()
    for _ in range(count):
        function()
    synchronize(device)
    return (time.perf_counter() - start) / count


def _steady_seconds(function: Callable[[], Any], count: int, device: str) -> float:
    """A step's share of a loop that is already running.

    After a synchronisation the queue is empty and the autograd thread is asleep, which no training loop sees. So the
    clock is a pair of events inside the loop, and it starts after a lead-in.
    """
    if device != "cuda" or count < 4:
        return _seconds_per_call(function, count, device)
    lead_in = count // 3
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    for step in range(count):
        if step == lead_in:
            start.record()
        function()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / (count - lead_in)


def _first_sample(contender: Contender, device: str) -> tuple[float, int | None]:
    """One step's seconds, and its peak memory above what was held before it."""
    with contender.scope():
        contender.step()
        if device != "cuda":
            return _seconds_per_call(contender.step, 1, device), None
        time.sleep(0.002)  # the autograd thread lets go of the last step's gradients a moment after it returns
        # Requested bytes, since allocated bytes depend on which cached block happens to be free.
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        seconds = _seconds_per_call(contender.step, 1, device)
        return seconds, torch.cuda.memory_stats()["requested_bytes.all.peak"] - before


def _plan(step_seconds: float, budget: float) -> tuple[int, int]:
    """How many samples to take, and of how many steps each."""
    fitting = budget / step_seconds
    if fitting >= ROUNDS:
        return ROUNDS, round(fitting / ROUNDS)
    return max(int(fitting), 3 if fitting > 1 / 3 else 2 if fitting > 1 / 10 else 1), 1


def wall_times(contenders: Mapping[str, Contender], device: str, budget: float) -> dict[str, dict[str, Any]]:
    """About `budget` seconds of each contender, in alternating rounds so that a drifting host hits all alike."""
    samples, plans, peaks = {}, {}, {}
    for name, contender in contenders.items():
        first, peaks[name] = _first_sample(contender, device)
        plans[name] = _plan(first, budget)
        samples[name] = [first] if plans[name][0] < ROUNDS else []
    for _ in range(ROUNDS):
        for name, contender in contenders.items():
            rounds, batch = plans[name]
            if len(samples[name]) < rounds:
                with contender.scope():
                    samples[name].append(_steady_seconds(contender.step, batch, device))
    return {
        name: {"wall_us": round(statistics.median(seconds) * 1e6, 1), "peak_bytes": peaks[name]}
        for name, seconds in samples.items()
    }


def paired_times(contenders: Mapping[str, Contender], device: str, budget: float) -> dict[str, float]:
    """Microseconds for steps of milliseconds that may differ by a percent, in many short turns.

    The first contender's time is its median. Each other's is that times its median ratio to the first within a turn.
    """
    names, samples = list(contenders), defaultdict(list)
    first = _first_sample(contenders[names[0]], device)[0]
    count = math.ceil(min(budget, 0.02) / first) or 1
    for turn in range(max(ROUNDS, round(budget / (first * count)))):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            with contenders[name].scope():
                samples[name].append(_seconds_per_call(contenders[name].step, count, device))
    base = samples[names[0]]
    ratios = {name: statistics.median(map(truediv, samples[name], base)) for name in names}
    return {name: round(statistics.median(base) * ratio * 1e6, 1) for name, ratio in ratios.items()}


def profiled_steps(wall_us: float) -> int:
    """About 10 ms of steps."""
    return max(1, min(10, int(1e4 / wall_us)))


def kernel_times(contender: Contender, steps: int) -> dict[str, Any]:
    """GPU time of a step, in all and by kernel. The profiler slows later launches, so take wall times first."""
    with contender.scope():
        if steps > 1:
            contender.step()
        torch.cuda.synchronize()
        with torch.autograd.profiler.profile(use_cpu=False, use_device="cuda", use_kineto=True) as profile:
            # The profiler drops kernels that clock skew puts outside its window.
            time.sleep(0.003)
            for _ in range(steps):
                contender.step()
            torch.cuda.synchronize()
            time.sleep(0.003)

    durations = defaultdict(list)
    # The raw events: building the profiler's tree takes seconds for a loop of 512 steps.
    for event in profile.kineto_results.events() if profile.kineto_results else ():
        if event.device_type() == torch.autograd.DeviceType.CUDA and not event.is_user_annotation():
            durations[event.name()].append(event.duration_ns() / 1e3)
    kernels: list[dict[str, Any]] = []
    for name, times in durations.items():
        launches = math.ceil(len(times) / steps)  # so that a dropped event cannot shorten the step
        kernels.append({"name": name[:100], "launches": launches, "us": round(statistics.fmean(times) * launches, 2)})
    kernels.sort(key=lambda kernel: -kernel["us"])
    return {"gpu_us": round(sum(kernel["us"] for kernel in kernels), 2), "kernels": kernels[:12]} if kernels else {}


def copy_bandwidth(device: str, nbytes: int) -> float:
    """Bytes read plus bytes written per second."""
    source = torch.randn(nbytes // 4, device=device)
    destination = torch.empty_like(source)
    seconds = [_seconds_per_call(lambda: destination.copy_(source), 20, device) for _ in range(ROUNDS)]
    return 2 * source.nbytes / statistics.median(seconds)
