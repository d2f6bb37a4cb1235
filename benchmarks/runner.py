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
from benchmarks.checking import OURS
from benchmarks.pool import START_LIMIT, Failed, MemoryBudget, Worker, in_parallel
from benchmarks.results import Results
from benchmarks.suite import Suite

# The kinds of process, with the relative cost of warming one case. Ours, eager and the hand rewrite share "main" so
# that they can alternate. The other peers are kept apart: one may hang in its compiler, the other overrides ATen.
_COSTS = {"main": 1.0, "compile": 1.4, "flaggems": 0.7}
# "main" does several contenders' work under one limit, and imports transformers.
_MAIN_EXTRA_LIMIT = 50.0


@dataclass
class Job:
    case: Case
    kind: str
    names: list[str]
    worker: Worker | None = None


def _jobs(cases: Sequence[Case], peers: Sequence[str], device: str) -> list[Job]:
    with_flaggems = device == "cuda" and importlib.util.find_spec("flag_gems") is not None
    jobs = []
    for case in cases:
        names = ["ours", *(name for name in ("always", *case.peers) if name in peers)]
        jobs.append(Job(case, "main", [name for name in names if name not in _COSTS]))
        if "compile" in names:
            jobs.append(Job(case, "compile", ["compile"]))
        if "flaggems" in names and with_flaggems:
            jobs.append(Job(case, "flaggems", ["flaggems"]))
    return jobs


def _workers(jobs: Sequence[Job], suite: Suite, count: int) -> list[Worker]:
    total = sum(_COSTS[job.kind] for job in jobs)
    workers = []
    for kind, cost in _COSTS.items():
        share = sum(job.kind == kind for job in jobs)
        workers += [Worker(kind, suite) for _ in range(min(share, max(1, round(count * share * cost / total))))]
    return workers


def profiled_steps(name: str, wall_us: float) -> int:
    """About 10 ms of steps. A peer's slowest cases are left out, since no target rests on them."""
    return 0 if wall_us > 1e5 and name not in OURS else max(1, min(10, int(1e4 / wall_us)))


class Runner:
    def __init__(self, suite: Suite, results: Results, limit: float) -> None:
        self.suite, self.results, self.limit = suite, results, limit
        self._start = time.monotonic()

    def run(self, cases: Sequence[Case], peers: Sequence[str], worker_count: int) -> None:
        jobs = _jobs(cases, peers, self.suite.device)
        workers = _workers(jobs, self.suite, worker_count)
        try:
            self._say(f"compiling and checking {len(cases)} cases in {len(workers)} processes")
            self._check(jobs, workers)
            try:
                self.results.set_bandwidth(workers[0].call("bandwidth", limit=START_LIMIT))
            except Failed as failed:
                self._say(f"no copy bandwidth, so no floors: {failed}")
            for kind in _COSTS:
                if own := [job for job in jobs if job.kind == kind]:
                    self._measure(kind, own, [worker for worker in workers if worker.kind == kind])
            self.results.finish(time.monotonic() - self._start)
            self._say("done")
        finally:
            in_parallel(workers, Worker.close)
            self.results.save()

    def _say(self, message: str) -> None:
        print(f"[{time.monotonic() - self._start:4.0f} s] {message}", file=sys.stderr, flush=True)

    def _call(self, job: Job, command: str, names: Any, *, essential: bool = True) -> None:
        assert job.worker
        limit = self.limit + (_MAIN_EXTRA_LIMIT if job.kind == "main" else 0)
        try:
            update = job.worker.call(command, job.case.name, names, limit=limit)
        except Failed as failed:
            update = dict.fromkeys(names, failed.result if essential else {"message": f"{command}: {failed}"})
        self.results.update(job.case.name, update, fresh=command == "check")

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
            messages = [result.get("message", "") for result in self.results.of(job.case.name, job.names).values()]
            if job.worker is None or any("out of memory" in text or "ALLOC_FAILED" in text for text in messages):
                job.worker = job.worker or next(worker for worker in workers if worker.kind == job.kind)
                self._call(job, "check", job.names)

    def _measure(self, kind: str, jobs: Sequence[Job], workers: Sequence[Worker]) -> None:
        self._say(f"{kind}: wall times")
        for job in jobs:
            checked = self.results.of(job.case.name, job.names)
            if names := [name for name, result in checked.items() if result["status"] in ("ok", "wrong")]:
                self._call(job, "time", names)
        if self.suite.device != "cuda":
            return

        self._say(f"{kind}: kernel times")
        in_parallel(workers, lambda worker: worker.call("start_profiler", limit=self.limit))
        for job in jobs:
            timed = self.results.of(job.case.name, job.names)
            steps = {name: profiled_steps(name, r["wall_us"]) for name, r in timed.items() if "wall_us" in r}
            if self.suite.sweep_count:
                # Profiling all of a sweep would double its time, and only our larger cases are held to a floor.
                steps = {name: n for name, n in steps.items() if name in OURS and job.case.nbytes >= 16 * MIB}
            if steps := {name: count for name, count in steps.items() if count}:
                self._call(job, "profile", steps, essential=False)
