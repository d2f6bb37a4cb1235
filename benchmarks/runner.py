"""The runner: compile and check in parallel, then time one case at a time.

A case is timed by the process that checked it, so nothing is compiled or loaded twice. The others sit idle meanwhile.
"""

import importlib.util
import math
import sys
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from benchmarks.case import MIB, Case
from benchmarks.checking import OURS, Measured
from benchmarks.libraries import LIBRARIES
from benchmarks.pool import START_LIMIT, Failed, MemoryBudget, Worker, in_parallel
from benchmarks.timing import profiled_steps
from benchmarks.worker import Suite

# The kinds of process, with the relative cost of warming one case. Ours, eager and the hand rewrite share "main" so
# that they can alternate. The other peers are kept apart: one may hang in its compiler, or override ATen.
_COSTS = {"main": 1.0, "compile": 1.4, "flaggems": 0.7, **dict.fromkeys(LIBRARIES, 0.5)}
# "main" does several contenders' work under one limit, and imports transformers.
_MAIN_EXTRA_LIMIT = 50.0


@dataclass
class Job:
    case: Case
    kind: str
    names: list[str]
    worker: Worker | None = None


def _jobs(cases: Sequence[Case], peers: Sequence[str], device: str) -> list[Job]:
    packages = {"flaggems": "flag_gems"} | {name: library.package for name, library in LIBRARIES.items()}
    apart = [
        "compile",
        *(name for name, each in packages.items() if device == "cuda" and importlib.util.find_spec(each)),
    ]
    jobs = []
    for case in cases:
        names = ["ours", *(name for name in ("always", *case.peers) if name in peers)]
        jobs.append(Job(case, "main", [name for name in names if name not in _COSTS]))
        jobs += [Job(case, name, [name]) for name in apart if name in names]
    return jobs


def _workers(jobs: Sequence[Job], suite: Suite, count: int) -> list[Worker]:
    total = sum(_COSTS[job.kind] for job in jobs)
    workers = []
    for kind, cost in _COSTS.items():
        share = sum(job.kind == kind for job in jobs)
        workers += [Worker(kind, suite) for _ in range(min(share, max(1, round(count * share * cost / total))))]
    return workers


class Runner:
    """Fills in `measured` and `bandwidth` as it goes, so that a run that is stopped leaves what it had."""

    def __init__(self, suite: Suite, cases: Sequence[Case], limit: float) -> None:
        self.suite, self.cases, self.limit = suite, cases, limit
        self.measured: dict[str, Measured] = {case.name: {} for case in cases}
        self.bandwidth: float | None = None
        self._start = time.monotonic()

    def run(self, peers: Sequence[str], worker_count: int) -> None:
        jobs = _jobs(self.cases, peers, self.suite.device)
        workers = _workers(jobs, self.suite, worker_count)
        try:
            self._say(f"compiling and checking {len(self.cases)} cases in {len(workers)} processes")
            self._check(jobs, workers)
            try:
                self.bandwidth = workers[0].call("bandwidth", limit=START_LIMIT)
            except Failed as failed:
                self._say(f"no copy bandwidth, so no floors: {failed}")
            for kind in _COSTS:
                self._time([job for job in jobs if job.kind == kind])
            profiled = [job for job in jobs if job.kind == "main" and job.case.table != "models"]
            if profiled and self.suite.device == "cuda":
                self._profile(profiled, [worker for worker in workers if worker.kind == "main"])
            self._say("done")
        finally:
            in_parallel(workers, Worker.close)

    def _say(self, message: str) -> None:
        print(f"[{time.monotonic() - self._start:4.0f} s] {message}", file=sys.stderr, flush=True)

    def _call(self, job: Job, command: str, names: Any, *, essential: bool = True) -> None:
        assert job.worker
        limit = self.limit + (_MAIN_EXTRA_LIMIT if job.kind == "main" else 0)
        try:
            update = job.worker.call(command, job.case.name, names, limit=limit)
        except Failed as failed:
            update = dict.fromkeys(names, failed.result if essential else {"message": f"{command}: {failed}"})
        measured = self.measured[job.case.name]
        for name, values in update.items():
            measured[name] = values if command == "check" else {**measured[name], **values}

    def _results(self, job: Job) -> Measured:
        return {name: result for name, result in self.measured[job.case.name].items() if name in job.names}

    def _check(self, jobs: Sequence[Job], workers: Sequence[Worker]) -> None:
        on_gpu = self.suite.device == "cuda"
        budget = MemoryBudget(0.65 * torch.cuda.get_device_properties(0).total_memory if on_gpu else math.inf)
        queues = {kind: deque(job for job in jobs if job.kind == kind) for kind in _COSTS}

        def drain(worker: Worker) -> None:
            while True:
                worker.start()
                try:
                    # From the end, where the cases that are slowest to compile stand.
                    job = queues[worker.kind].pop()
                except IndexError:
                    return
                job.worker = worker
                with budget.hold(job.case.footprint):
                    self._call(job, "check", job.names)

        in_parallel(workers, drain)
        for job in jobs:
            messages = [result.get("message", "") for result in self._results(job).values()]
            if job.worker is None or any("out of memory" in text or "ALLOC_FAILED" in text for text in messages):
                job.worker = job.worker or next(worker for worker in workers if worker.kind == job.kind)
                self._call(job, "check", job.names)

    def _time(self, jobs: Sequence[Job]) -> None:
        if jobs:
            self._say(f"{jobs[0].kind}: wall times")
        for job in jobs:
            if names := [name for name, result in self._results(job).items() if result["status"] in ("ok", "wrong")]:
                self._call(job, "time", names)

    def _profile(self, jobs: Sequence[Job], workers: Sequence[Worker]) -> None:
        self._say("kernel times")
        in_parallel(workers, lambda worker: worker.call("start_profiler", limit=self.limit))
        for job in jobs:
            timed = self._results(job).items()
            steps = {name: profiled_steps(r["wall_us"]) for name, r in timed if name in OURS and "wall_us" in r}
            # Profiling all of a sweep would double its time, and its smaller cases are bound by the host.
            if steps and (job.case.seed is None or job.case.nbytes >= 16 * MIB):
                self._call(job, "profile", steps, essential=False)
