"""compare(): one training step with and without tritongrad."""

from collections.abc import Callable, Iterable

from torch import Tensor
from torch.nn import Module

from tritongrad._comparison import progress
from tritongrad._comparison.advice import Candidates
from tritongrad._comparison.gradients import Difference, difference
from tritongrad._comparison.graph import time_foreign_nodes
from tritongrad._comparison.memory import peak_bytes
from tritongrad._comparison.report import Comparison, Measurements
from tritongrad._comparison.scouting import scout
from tritongrad._comparison.sites import find_sites
from tritongrad._comparison.step import TORCH, WHOLE_STEP, Side, Step
from tritongrad._comparison.turns import Turns
from tritongrad._routing import router


def compare(model: Module | Tensor | Iterable[Tensor], loss: Callable[[], Tensor]) -> Comparison:
    """Time `loss().backward()` with and without tritongrad, and say what to patch. Print the result.

    `model` is a Module, or the tensors that are trained. `loss` takes no arguments and is called dozens of times, so
    it should use one batch and step no optimizer. Parameters, their `.grad`, buffers, patches and random state are
    left as they were.
    """
    if router.beside_switch() is not None:
        raise RuntimeError("compare() must run the step without the switch too, so call it outside enabled()")
    step = Step(model, loss)
    with step.leaving_no_trace():
        with progress.stage("first steps, which may compile"):
            findings = scout(step)
            step.seconds(TORCH)  # a compiled model compiles only now
            turns = Turns(step, step.seconds(TORCH))
            first_seconds = step.seconds(WHOLE_STEP)
        with progress.stage("calls, memory and gradients"):
            sites, nodes = find_sites(step), time_foreign_nodes(step)
            peaks, gradients = _from_one_state(step)
        candidates = Candidates(step.model, sites, findings.calls_us)
        with progress.stage("timing"):
            seconds = turns.time(list(dict.fromkeys([TORCH, WHOLE_STEP, *candidates.to_screen()])))
        choice = candidates.choose(turns, seconds)
    measured = Measurements(seconds, peaks, gradients, first_seconds, sites, nodes)
    return Comparison(step.model, measured, findings, choice)


def _from_one_state(step: Step) -> tuple[dict[Side, int], Difference]:
    """The peaks of memory and the difference of the gradients, for steps that start alike."""
    peaks, gradients = {}, {}
    for side in (TORCH, WHOLE_STEP):
        step.snapshot.rewind()
        with step.on(side):
            peaks[side] = peak_bytes(step)
        gradients[side] = {name: x.grad for name, x in step.trained.items()}
    return peaks, difference(gradients[WHOLE_STEP], gradients[TORCH])
