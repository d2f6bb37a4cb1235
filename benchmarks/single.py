"""One case in the calling process, for tuning from a script."""

from collections.abc import Sequence
from typing import Any

import torch

from benchmarks import checking, timing
from benchmarks.case import Case
from benchmarks.registry import table_cases
from benchmarks.runner import profiled_steps
from benchmarks.workload import Workload


def measure(
    case: Case | str,
    contenders: Sequence[str] = ("ours", "eager"),
    *,
    seconds: float = 0.15,
    check: bool = True,
    profile: bool = True,
) -> dict[str, dict[str, Any]]:
    """Results by contender, as in the results files. `case` may be the name of a row of the tables.

    Once the profiler has run, launches in this process cost more host time: pass `profile=False` to tune small cases.
    """
    if isinstance(case, str):
        case = {row.name: row for row in table_cases()}[case]
    device = "cuda" if torch.cuda.is_available() and case.table != "cpu" else "cpu"
    workload = Workload(case, device)
    results = checking.check(workload, contenders) if check else {name: {"status": "ok"} for name in contenders}
    working = {name: workload.contender(name) for name in contenders if results[name]["status"] in ("ok", "wrong")}
    for name, times in timing.wall_times(working, device, seconds).items():
        results[name].update(times)
        if profile and device == "cuda" and (steps := profiled_steps(name, times["wall_us"])):
            results[name].update(timing.kernel_times(working[name], steps))
    return results
