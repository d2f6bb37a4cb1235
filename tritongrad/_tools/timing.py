"""The timing loop of `compare`, the demo and the benchmarks.

A host can run the same code three times slower from one moment to the next. So the providers take short turns, and a
time is only ever divided by another from the same turn.
"""

import contextlib
import itertools
import math
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from time import perf_counter, sleep
from typing import Any, NamedTuple, TypeVar

import torch

SAMPLE_SECONDS = 0.01
"""A quick step is repeated for this long, so that host and device overlap as they do in training."""

Name = TypeVar("Name")


class Provider(NamedTuple):
    """One implementation of a step. `scope` is entered around each sample, outside the clock."""

    step: Callable[[], Any]
    scope: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext


def clock(devices: Iterable[torch.device]) -> float:
    """The time in seconds, once the devices have finished their work."""
    for device in devices:
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
    return perf_counter()


def seconds_per_step(provider: Provider, devices: Sequence[torch.device], repeats: int = 1) -> float:
    with provider.scope():
        start = clock(devices)
        for _ in range(repeats):
            provider.step()
        return (clock(devices) - start) / repeats


def take_turns(
    providers: Mapping[Name, Provider], devices: Sequence[torch.device], max_repeats: int = 1000
) -> Iterator[dict[Name, float]]:
    """Yield each provider's seconds for a step, turn after turn. The order rotates, so that none is always first."""
    names, repeats = list(providers), dict.fromkeys(providers, 1)
    for first in itertools.cycle(range(len(names))):
        turn = {}
        for name in names[first:] + names[:first]:
            turn[name] = seconds_per_step(providers[name], devices, repeats[name])
            repeats[name] = min(math.ceil(SAMPLE_SECONDS / turn[name]), max_repeats)
        yield turn


def speedup(turns: Iterable[Mapping[Name, float]], before: Name, after: Name) -> float:
    """The median, over the turns, of the time of `before` divided by that of `after`."""
    return statistics.median(turn[before] / turn[after] for turn in turns)


def cuda_peak_bytes(provider: Provider, statistic: str = "allocated_bytes") -> int:
    """The most memory that a step holds on the current GPU, beyond what was held before it."""
    with provider.scope():
        sleep(0.002)  # the autograd thread lets go of the last step's gradients a moment after that step returns
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()[f"{statistic}.all.current"]
        provider.step()
        return torch.cuda.memory_stats()[f"{statistic}.all.peak"] - before
