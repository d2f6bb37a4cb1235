"""The description of a run, small enough to send to a worker process, which rebuilds the cases from it."""

from dataclasses import dataclass

from benchmarks.case import Case
from benchmarks.registry import table_cases
from benchmarks.sweep import sweep_cases


@dataclass(frozen=True)
class Suite:
    device: str
    toy: bool = False
    seconds: float = 0.4  # of timing, per case and contender
    sweep_count: int = 0  # none means the tables
    seed: int = 0

    def cases(self) -> list[Case]:
        return sweep_cases(self.sweep_count, self.seed, self.toy) if self.sweep_count else table_cases(self.toy)
