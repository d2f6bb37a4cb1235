"""Wall time, peak memory, kernel times and the copy bandwidth."""

import itertools
import math
import statistics
import time
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch

from tritongrad._tools.timing import SAMPLE_SECONDS, Provider, cuda_peak_bytes, speedup, take_turns

MIN_TURNS = 6
# Steps that take seconds stop short of MIN_TURNS after this long. The host's speed hardly matters to them.
PATIENCE_SECONDS = 4


def wall_times(providers: Mapping[str, Provider], device: str, seconds: float) -> dict[str, dict[str, Any]]:
    """Time the providers in turns, for about `seconds` each.

    The first provider's time is its median. Each other's is that times its median ratio to the first within a turn.
    Dividing two medians would not do: they can come from moments at which the host ran at different speeds.
    """
    results: dict[str, dict[str, Any]] = {name: {} for name in providers}
    for name, provider in providers.items():
        with provider.scope():
            provider.step()
        if device == "cuda":
            # Requested bytes, since allocated bytes depend on which cached block happens to be free.
            results[name]["peak_bytes"] = cuda_peak_bytes(provider, "requested_bytes")

    turns, spent = [], 0.0
    for turn in take_turns(providers, [torch.device(device)]):
        turns.append(turn)
        spent += sum(max(taken, SAMPLE_SECONDS) for taken in turn.values())
        if spent >= seconds * len(providers) and len(turns) >= (2 if spent > PATIENCE_SECONDS else MIN_TURNS):
            break
    for name, result in results.items():
        first = next(iter(providers))
        wall = statistics.median(turn[first] for turn in turns) * speedup(turns, name, first)
        low, _, high = statistics.quantiles([turn[name] / turn[first] for turn in turns], method="inclusive")
        result.update(wall_us=round(wall * 1e6, 1), ratio_quartiles=(low, high))
    return results


def profiled_steps(wall_us: float) -> int:
    """About 10 ms of steps."""
    return max(1, min(10, int(1e4 / wall_us)))


def kernel_times(provider: Provider, steps: int) -> dict[str, Any]:
    """GPU time of a step, in all and by kernel. The profiler slows later launches, so take wall times first."""
    with provider.scope():
        if steps > 1:
            provider.step()
        torch.cuda.synchronize()
        with torch.autograd.profiler.profile(use_cpu=False, use_device="cuda", use_kineto=True) as profile:
            # The profiler drops kernels that clock skew puts outside its window.
            time.sleep(0.003)
            for _ in range(steps):
                provider.step()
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
    copies = Provider(lambda: [destination.copy_(source) for _ in range(20)])
    turns = itertools.islice(take_turns({"copies": copies}, [source.device]), MIN_TURNS)
    return 20 * 2 * source.nbytes / statistics.median(turn["copies"] for turn in turns)
