"""Timing the variants of a step within a budget, and choosing the one to advise."""

import contextlib
import functools
import itertools
import sys
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence

from torch.nn import Module

from tritongrad._tools.compare.probes import Trace
from tritongrad._tools.compare.step import AS_WRITTEN, TORCH, WHOLE_STEP, Step, Variant
from tritongrad._tools.timing import Provider, clock, speedup, take_turns

Turn = dict[Variant, float]

MARGIN, CLEAR_MARGIN, LEAD, DEFICIT, LONGEST = 0.98, 0.8, 7, 3, 25
"""The rules of `Timer.race`."""
SAMPLES = 128
"""About the most samples that a comparison takes. A quick step is repeated in each as often as the budget allows."""


def by_class(model: Module, names: Container[str | None]) -> dict[str, tuple[str, ...]]:
    """Submodules' names under those of their classes, in the model's order. The layers of a stack are one group."""
    groups: dict[str, tuple[str, ...]] = defaultdict(tuple)
    for name, module in model.named_modules():
        if name in names:
            groups[type(module).__name__] += (name,)
    return dict(groups)


class _OutOfBudget(Exception):
    pass


class Timer:
    """Starts no step once the loss has had `max_calls` calls, or `max_seconds` from now."""

    def __init__(self, step: Step, max_calls: int, max_seconds: float) -> None:
        self._step, self._max_calls, self._max_seconds, self._start = step, max_calls, max_seconds, clock(())
        self.ran_out, self._known = False, Turn()

    def spare_torch(self, first: Turn) -> None:
        """Reuse torch's `first` time if it is far behind, and timing it again would take much of the budget."""
        if first[TORCH] > max(3 * first[WHOLE_STEP], self._max_seconds / 20):
            self._known = {TORCH: first[TORCH]}

    def _spent(self) -> float:
        """The share of the calls or of the time that is gone, whichever is larger."""
        return max(self._step.calls / self._max_calls, (clock(()) - self._start) / self._max_seconds)

    def _run(self) -> None:
        if self._spent() >= 1:
            self.ran_out = True
            raise _OutOfBudget
        self._step.run()

    def _turns(self, variants: Sequence[Variant], most: int) -> Iterator[Turn]:
        timed = [each for each in variants if each not in self._known]
        providers = {each: Provider(self._run, functools.partial(self._step.running, each)) for each in timed}
        turns = take_turns(providers, self._step.snapshot.devices, max(1, self._max_calls // SAMPLES))
        with contextlib.suppress(_OutOfBudget):
            for turn in itertools.islice(turns, most):
                print(".", end="", file=sys.stderr, flush=True)
                yield turn | self._known

    def screen(self, variants: Sequence[Variant]) -> list[Turn]:
        """Five turns, or up to fifteen of a quick step. Two thirds of the budget are left for the races."""
        turns: list[Turn] = []
        for turn in self._turns(variants, 15):
            turns.append(turn)
            if self._spent() > 1 / 3 or (len(turns) >= 5 and sum(each[TORCH] for each in turns) > 0.4):
                break
        return turns

    def race(self, holder: Variant, challenger: Variant, earlier: Sequence[Turn] = ()) -> float | None:
        """The challenger's speed-up, if it is clear of the noise.

        This is a sequential sign test. The challenger wins a turn by taking under MARGIN of the holder's time. It must
        get LEAD turns ahead, before it falls DEFICIT behind and within LONGEST. If the budget ends first, it must have
        taken under CLEAR_MARGIN in every turn that there was, the `earlier` ones included.
        """
        turns, score = [], 0
        for turn in self._turns((holder, challenger), LONGEST):
            turns.append(turn)
            score += 1 if turn[challenger] < MARGIN * turn[holder] else -1
            if score in (LEAD, -DEFICIT):
                return speedup(turns, holder, challenger) if score == LEAD else None
        turns += [turn for turn in earlier if holder in turn and challenger in turn]
        clear = self.ran_out and turns and all(turn[challenger] < CLEAR_MARGIN * turn[holder] for turn in turns)
        return speedup(turns, holder, challenger) if clear else None


def choose(step: Step, trace: Trace, timer: Timer, first: Turn) -> tuple[list[Turn], Variant, float]:
    """The turns in which torch and the whole step were timed, the variant to advise, and its speed-up over torch."""
    timer.spare_torch(first)
    modules = {site.module for site in trace.sites if site.taken}
    groups = [Variant(names) for names in by_class(step.model, modules).values()]
    plain = AS_WRITTEN if step.uses_tritongrad else TORCH
    # One class of Module may gain while another loses, so each is timed with only its own Modules patched.
    screened = [plain, *groups] if len(groups) > 1 else []
    turns = timer.screen(list(dict.fromkeys([TORCH, WHOLE_STEP, *screened])))
    if turns and screened:
        groups = [group for group in groups if speedup(turns, plain, group) > 1]
    turns = turns or [first]

    def challenge(challenger: Variant) -> tuple[Variant, float]:
        # A race takes fresh turns, since a variant that was picked for its times may have been lucky in them.
        won = timer.race(best, challenger, turns)
        return (challenger, gain * won) if won else (best, gain)

    best, gain = TORCH, 1.0
    if step.uses_tritongrad:
        best, gain = challenge(AS_WRITTEN)
    if groups:
        best, gain = challenge(Variant(tuple(name for group in groups for name in group.patched)))
    if None in modules or trace.compiled or (modules and not best.patched):
        best, gain = challenge(WHOLE_STEP)
    return turns, best, gain
