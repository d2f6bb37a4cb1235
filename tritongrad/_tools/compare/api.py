"""compare(): one training step with and without tritongrad."""

import functools
import sys
from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.nn import Module

from tritongrad._core.calls import record
from tritongrad._switch.adapters.binding import REPLACED
from tritongrad._tools.compare import probes, report
from tritongrad._tools.compare.advice import Timer, choose
from tritongrad._tools.compare.patterns import SCAN
from tritongrad._tools.compare.step import TORCH, WHOLE_STEP, Step, Variant
from tritongrad._tools.timing import Provider, seconds_per_step
from tritongrad._torch import context

FIRST_CALLS = 8
"""The calls of the loss that every report needs, whatever the budget."""


def compare(
    model: Module | Tensor | Iterable[Tensor],
    loss: Callable[[], Tensor],
    *,
    max_calls: int = 400,
    max_seconds: float = 30,
) -> report.Comparison:
    """Time `loss().backward()` with and without tritongrad, and say what to patch. Print the result.

    `model` is a Module, or the tensors that are trained. `loss` takes no arguments, and uses one batch. It is called at
    most `max_calls` times. The first eight calls may compile, and no call starts more than `max_seconds` after them.
    All the state that the model and the loss can reach is left as it was, random generators included.
    """
    if not (max_calls >= FIRST_CALLS and max_seconds > 0):
        raise ValueError(f"compare() needs max_calls >= {FIRST_CALLS} and max_seconds > 0")
    with record() as rerouted:
        torch.ones(1, device="cpu").cumsum(0)
    if rerouted:
        raise RuntimeError("compare() must run the step without the switch too, so call it outside enabled()")
    if context.profiling():
        raise RuntimeError("compare() starts a profiler, which would end the one that is running. Call it outside.")
    step = Step(model, loss)

    def seconds(variant: Variant) -> float:
        return seconds_per_step(Provider(step.run, functools.partial(step.running, variant)), step.snapshot.devices)

    with step.snapshot:
        print("compare: first steps, which may compile", file=sys.stderr, flush=True)
        step.snapshot.add(step.model, step.trained, loss)
        hints = probes.first_step(step)
        seconds(TORCH)  # a compiled model compiles only now
        cold_seconds = seconds(WHOLE_STEP)
        trace = probes.trace_step(step)
        if any(site.reason.startswith(REPLACED) for site in trace.sites):
            hints.pop(SCAN, None)  # an adapter already replaces that loop
        their_peak, theirs = probes.peak_and_gradients(step, TORCH)
        our_peak, ours = probes.peak_and_gradients(step, WHOLE_STEP)
        error, worst = probes.difference(ours, theirs)
        del ours, theirs
        first = {variant: seconds(variant) for variant in (TORCH, WHOLE_STEP)}
        print(f"compare: timing, for at most {max_seconds:g} s and {max_calls} calls ", end="", file=sys.stderr)
        timer = Timer(step, max_calls, max_seconds)
        turns, best, gain = choose(step, trace, timer, first)
        print(file=sys.stderr, flush=True)

    advice = report.advice(step, best, gain, hints)
    parts = [
        report.totals(turns, {TORCH: their_peak, WHOLE_STEP: our_peak}, error, worst, cold_seconds),
        report.budget(step.calls, max_calls, max_seconds, timer.ran_out),
        *report.tables(step.model, trace),
        advice,
    ]
    return report.Comparison(best.patched, best.whole_step, gain, error, advice, "\n\n".join(filter(None, parts)))
