"""The code that runs inside a worker process: it checks, times and profiles the cases that it is told to."""

import contextlib
import gc
import os
from collections.abc import Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection

import torch

from benchmarks import checking, timing
from benchmarks.case import Case
from benchmarks.models import time_with_advice
from benchmarks.registry import table_cases
from benchmarks.sweep import sweep_cases
from benchmarks.workload import Workload
from tritongrad._tools.timing import Provider


@dataclass(frozen=True)
class Suite:
    """The description of a run. Cases cannot be pickled, so a worker rebuilds them from this."""

    device: str
    toy: bool
    seconds: float  # of timing, per case and provider
    sweep_count: int = 0  # none means the tables
    seed: int = 0

    def cases(self) -> list[Case]:
        return sweep_cases(self.sweep_count, self.seed, self.toy) if self.sweep_count else table_cases(self.toy)


class Commands:
    def __init__(self, suite: Suite) -> None:
        self.suite = suite
        self.cases = {case.name: case for case in suite.cases()}

    def start(self, scratch: str) -> None:
        # FlagGems keeps an SQLite database there, which two processes would fight over.
        os.environ["FLAGGEMS_CACHE_DIR"] = scratch
        # Left to itself it takes the first vendor whose probe returns, and the probe for Arm succeeds anywhere.
        os.environ.setdefault("GEMS_VENDOR", "amd" if torch.version.hip else "nvidia")
        # The workers are the parallelism, and Inductor's own pool of compilers would disturb the timing.
        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"

    def check(self, case: str, names: Sequence[str]) -> checking.Measured:
        return checking.check(Workload(self.cases[case], self.suite.device), names)

    def time(self, case: str, names: Sequence[str]) -> checking.Measured:
        workload = Workload(self.cases[case], self.suite.device)
        if workload.case.table == "models":
            return time_with_advice(workload, names, self.suite.seconds)
        return timing.wall_times({name: workload.provider(name) for name in names}, workload.device, self.suite.seconds)

    def start_profiler(self) -> None:
        # Keeps CUPTI loaded between cases, since loading it takes seconds.
        os.environ["TEARDOWN_CUPTI"] = "0"
        x = torch.ones(8, device="cuda")
        timing.kernel_times(Provider(lambda: ([x + 1], ())), 1)

    def profile(self, case: str, steps: dict[str, int]) -> checking.Measured:
        workload = Workload(self.cases[case], self.suite.device)
        # Draws the incoming gradients, which must not be counted as part of a step.
        first = workload.provider(next(iter(steps)))
        with first.scope():
            first.step()
        return {name: timing.kernel_times(workload.provider(name), count) for name, count in steps.items()}

    def bandwidth(self) -> float:
        return timing.copy_bandwidth(self.suite.device, 2**30 if self.suite.device == "cuda" else 2**22)


def _release_memory(device: str) -> bool:
    """Hands cached memory back for the other workers. False if the CUDA context is broken."""
    if device != "cuda":
        return True
    try:
        torch.cuda.synchronize()
        # Compilers and tracebacks leave tensors in cycles, but a collection takes too long to run every time.
        if torch.cuda.memory_allocated() > 2**28:
            gc.collect()
        torch.cuda.empty_cache()
    except Exception:
        return False
    return True


def serve(connection: Connection, suite: Suite) -> None:
    """Answers each (command, arguments) with (value, failure, whether the process is fit to go on)."""
    commands = Commands(suite)
    with contextlib.suppress(EOFError, ConnectionError, KeyboardInterrupt):
        while True:
            command, arguments = connection.recv()
            try:
                value, failure = getattr(commands, command)(*arguments), None
            except Exception as error:
                value, failure = None, checking.failure(error)
            connection.send((value, failure, _release_memory(suite.device)))
