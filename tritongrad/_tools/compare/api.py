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
    """Time a training step with and without tritongrad, and say which parts of the model to patch.

    Use the device, batch size and precision that you train with. All the state that the model and the loss can reach is
    left as it was, gradients and random generators included.

    Args:
        model: A Module, or the tensors that are trained.
        loss: A function of no arguments that returns the loss of one batch. `compare` calls `backward` on it.
        max_calls: The most times that `loss` is called.
        max_seconds: No call starts more than this long after the first eight, which may compile.

    Returns:
        A report, which prints as tables and a sentence of advice. Its `modules` are the names of the submodules to
        patch, and `whole_step` is true if the loss should instead be computed inside `enabled()`. It also has
        `speedup`, `gradient_error` and `advice`.

    Raises:
        TypeError, ValueError: If the arguments are not as described, or `loss` takes from an iterator.
        RuntimeError: Inside `enabled()` or another profiler.

    Example:
        >>> model, x = torch.nn.Linear(8, 8), torch.randn(4, 8)
        >>> report = tritongrad.compare(model, lambda: model(x).square().mean())
        >>> for name in report.modules:
        ...     tritongrad.patch(model.get_submodule(name))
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
