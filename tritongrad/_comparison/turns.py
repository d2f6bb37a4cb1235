"""Timing in turns. The host's speed drifts, so a time is only ever compared with one from the same turn."""

import math
import statistics
from collections.abc import Sequence
from operator import truediv

from tritongrad._comparison import progress
from tritongrad._comparison.step import Side, Step

SAMPLE = 0.02
"""Short steps are repeated to fill so many seconds, so that host and device overlap as they do in training."""
TURNS, SECONDS = (5, 15), 0.4
"""The fewest and the most turns. Between those, each side gets about this long."""
MARGIN, LEAD, DEFICIT, LONGEST = 0.98, 7, 3, 25
"""The rules of a race: see `Turns.race`."""


def speedup(before: Sequence[float], after: Sequence[float]) -> float:
    """The median over the turns."""
    return statistics.median(map(truediv, before, after))


class Turns:
    def __init__(self, step: Step, seconds: float) -> None:
        """`seconds` is roughly what one step takes."""
        self._step, self._count = step, math.ceil(SAMPLE / seconds)
        self._turns = min(max(round(SECONDS / (seconds * self._count)), TURNS[0]), TURNS[1])

    def _take(self, sides: Sequence[Side], turn: int) -> dict[Side, float]:
        # Every other turn runs backwards, so that no side always comes first.
        seconds = {side: self._step.seconds(side, self._count) for side in sides[:: -1 if turn % 2 else 1]}
        progress.tick()
        return seconds

    def time(self, sides: Sequence[Side]) -> dict[Side, list[float]]:
        """Each side's seconds for a step, turn by turn."""
        turns = [self._take(sides, turn) for turn in range(self._turns)]
        return {side: [seconds[side] for seconds in turns] for side in sides}

    def race(self, holder: Side, challenger: Side) -> float | None:
        """The challenger's speed-up, if it is clear of the noise.

        This is a sequential sign test. The challenger wins a turn by taking under MARGIN of the holder's time. It must
        get LEAD turns ahead, before it falls DEFICIT behind and within LONGEST. So a plain case ends soon.
        """
        before, after, score = [], [], 0
        for turn in range(LONGEST):
            seconds = self._take((holder, challenger), turn)
            before.append(seconds[holder])
            after.append(seconds[challenger])
            score += 1 if after[-1] < MARGIN * before[-1] else -1
            if score == LEAD:
                return speedup(before, after)
            if score == -DEFICIT:
                break
        return None
