"""One case in the calling process, for tuning from a script."""

from collections.abc import Sequence

import torch

from benchmarks import checking, timing
from benchmarks.case import Case
from benchmarks.registry import table_cases
from benchmarks.workload import Workload


def measure(
    case: Case | str,
    providers: Sequence[str] = ("ours", "eager"),
    *,
    seconds: float = 0.15,
    check: bool = True,
    profile: bool = True,
) -> checking.Measured:
    """Measurements by provider. `case` may be the name of a row of the tables.

    Once the profiler has run, launches in this process cost more host time: pass `profile=False` to tune small cases.
    """
    if isinstance(case, str):
        case = {row.name: row for row in table_cases()}[case]
    device = "cuda" if torch.cuda.is_available() and case.table != "cpu" else "cpu"
    workload = Workload(case, device)
    results = checking.check(workload, providers) if check else {name: {"status": "ok"} for name in providers}
    working = {name: workload.provider(name) for name in providers if results[name]["status"] in ("ok", "wrong")}
    for name, times in timing.wall_times(working, device, seconds).items():
        results[name].update(times)
        if profile and device == "cuda":
            results[name].update(timing.kernel_times(working[name], timing.profiled_steps(times["wall_us"])))
    return results
