"""Which way of running the step to advise. The calls propose, and only a race decides."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch.nn import Module

from tritongrad._comparison import progress
from tritongrad._comparison.sites import Sites, by_class
from tritongrad._comparison.step import AS_WRITTEN, TORCH, WHOLE_STEP, Side
from tritongrad._comparison.turns import Turns, speedup


class Choice(NamedTuple):
    side: Side
    speedup: float
    """Over torch."""


class Candidates:
    def __init__(self, model: Module, sites: Sites, calls_us: bool) -> None:
        self._holders = {site.holder for site in sites.counts if site.taken}
        self._beyond_patches = None in self._holders or sites.compiled
        self._groups = [Side(names) for names in by_class(model, self._holders).values()]
        self._plain = AS_WRITTEN if calls_us else TORCH

    def to_screen(self) -> list[Side]:
        """The sides whose times `choose` needs. One class of Module may gain while another loses."""
        return [self._plain, *self._groups] if len(self._groups) > 1 else []

    def choose(self, turns: Turns, times: Mapping[Side, Sequence[float]]) -> Choice:
        """The races are run afresh, since a side that was picked for its `times` may have been lucky in them."""
        best = Choice(TORCH, 1.0)

        def challenge(side: Side, what: str) -> Choice:
            with progress.stage(f"trying {what}"):
                gain = turns.race(best.side, side)
            return Choice(side, best.speedup * gain) if gain else best

        if self._plain == AS_WRITTEN:
            best = challenge(AS_WRITTEN, "the code's own calls")
        groups = [side for side in self._groups if side not in times or speedup(times[self._plain], times[side]) > 1]
        if groups:
            best = challenge(Side(tuple(name for side in groups for name in side.modules)), "patches")
        if self._beyond_patches or (self._holders and not best.side.modules):
            best = challenge(WHOLE_STEP, "the whole step inside enabled()")
        return best
