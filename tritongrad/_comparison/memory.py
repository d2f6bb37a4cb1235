"""The peak memory of one step."""

import itertools

import torch

from tritongrad._comparison.step import Step


def peak_bytes(step: Step) -> int:
    """Run the step, and give the most that it held beyond what was there: on the model's GPUs, if it is on any."""
    gpus = [device for device in step.accelerators if device.type == "cuda"]
    return _on_gpus(step, gpus) if gpus else _by_profiler(step)


def _on_gpus(step: Step, gpus: list[torch.device]) -> int:
    held = sum(map(torch.cuda.memory_allocated, gpus))
    for gpu in gpus:
        torch.cuda.reset_peak_memory_stats(gpu)
    step.run()
    return sum(map(torch.cuda.max_memory_allocated, gpus)) - held


def _by_profiler(step: Step) -> int:
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step.run()
    # The raw events, since building the profiler's tree takes seconds for a long loop.
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in events), initial=0))
