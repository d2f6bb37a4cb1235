"""The runner: compile and check in parallel, then time one case at a time.

All the providers of a case share one process, in which they take turns. That is the process that checked them, so
nothing is compiled or loaded twice. The other processes sit idle meanwhile.
"""

import importlib.util
import math
import sys
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

import torch

from benchmarks.case import MIB, Case
from benchmarks.checking import OURS, Measured
from benchmarks.libraries import LIBRARIES
from benchmarks.pool import START_LIMIT, Failed, MemoryBudget, Worker, in_parallel
from benchmarks.timing import profiled_steps
from benchmarks.worker import Suite

# The optional peers, with the package that each needs.
_PACKAGES = {"flaggems": "flag_gems"} | {name: library.package for name, library in LIBRARIES.items()}
# These may hang or crash in their compilers, so each is checked in a call of its own, and a failure spares the rest.
_FRAGILE = ("compile", *_PACKAGES)


class Runner:
    """Fills in `measured` and `bandwidth` as it goes, so that a run that is stopped leaves what it had."""

    def __init__(self, suite: Suite, cases: Sequence[Case], peers: Sequence[str], limit: float) -> None:
        self.suite, self.cases, self.limit = suite, cases, limit
        self.measured: dict[str, Measured] = {case.name: {} for case in cases}
        self.bandwidth: float | None = None
        self._on_gpu = suite.device == "cuda"
        missing = [name for name, each in _PACKAGES.items() if not (self._on_gpu and importlib.util.find_spec(each))]
        self._peers = [name for name in peers if name not in missing]
        self._worker_of: dict[str, Worker] = {}
        self._start = time.monotonic()

    def run(self, worker_count: int, profile: bool) -> None:
        workers = [Worker(self.suite) for _ in range(min(worker_count, len(self.cases)))]
        try:
            self._say(f"compiling and checking {len(self.cases)} cases in {len(workers)} processes")
            self._check_all(workers)
            self._say("wall times")
            for case in self.cases:
                results = self.measured[case.name].items()
                if names := [name for name, result in results if result["status"] in ("ok", "wrong")]:
                    self._call(case, "time", names)
            if profile and self._on_gpu:
                self._profile_all(workers)
            self._say("done")
        finally:
            in_parallel(workers, Worker.close)

    def _say(self, message: str) -> None:
        print(f"[{time.monotonic() - self._start:4.0f} s] {message}", file=sys.stderr, flush=True)

    def _call(self, case: Case, command: str, names: Any) -> None:
        # A call for several providers does more work, and may have to import transformers.
        limit = self.limit * (1 if len(names) == 1 and "ours" not in names else 3)
        try:
            update = self._worker_of[case.name].call(command, case.name, names, limit=limit)
        except Failed as failed:
            update = dict.fromkeys(names, {"message": f"profile: {failed}"} if command == "profile" else failed.result)
        measured = self.measured[case.name]
        for name, values in update.items():
            measured[name] = values if command == "check" else {**measured[name], **values}

    def _check(self, case: Case, worker: Worker) -> None:
        self._worker_of[case.name] = worker
        names = ["ours", *(name for name in ("always", *case.peers) if name in self._peers)]
        self._call(case, "check", [name for name in names if name not in _FRAGILE])
        for name in names:
            if name in _FRAGILE:
                self._call(case, "check", [name])

    def _check_all(self, workers: Sequence[Worker]) -> None:
        budget = MemoryBudget(0.65 * torch.cuda.get_device_properties(0).total_memory if self._on_gpu else math.inf)
        waiting = deque(self.cases)

        def drain(worker: Worker) -> None:
            while True:
                worker.start()
                try:
                    case = waiting.pop()  # from the end, where the cases that are slowest to compile stand
                except IndexError:
                    return
                with budget.hold(case.footprint):
                    self._check(case, worker)

        in_parallel(workers, drain)
        # A case that found no worker, or too little memory beside the others, gets another try on its own.
        for case in self.cases:
            messages = [result.get("message", "") for result in self.measured[case.name].values()]
            if not messages or any("out of memory" in text or "ALLOC_FAILED" in text for text in messages):
                self._check(case, self._worker_of.get(case.name, workers[0]))

    def _profile_all(self, workers: Sequence[Worker]) -> None:
        self._say("kernel times")
        try:
            self.bandwidth = workers[0].call("bandwidth", limit=START_LIMIT)
        except Failed as failed:
            self._say(f"no copy bandwidth, so no floors: {failed}")
        in_parallel(workers, lambda worker: worker.call("start_profiler", limit=self.limit))
        for case in self.cases:
            timed = self.measured[case.name].items()
            steps = {name: profiled_steps(r["wall_us"]) for name, r in timed if name in OURS and "wall_us" in r}
            # Profiling all of a sweep would double its time, and its smaller cases are bound by the host.
            if steps and case.table != "models" and (case.seed is None or case.nbytes >= 16 * MIB):
                self._call(case, "profile", steps)
