"""Import time and first-call time, each in a fresh interpreter, with an empty Triton cache and then a filled one."""

import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.results import Row, setup

_ROOT = Path(__file__).parents[1]

CALLS = {
    "cummax": "tritongrad.cummax(x, -1)[0]",
    "logcumsumexp": "tritongrad.logcumsumexp(x, -1)",
    "dist": "tritongrad.dist(x, x.flip(0))",
    "cdist": "tritongrad.cdist(x, x.flip(0), 1)",
    "diagonal": "tritongrad.diagonal(x)",
    "split": "tritongrad.split(x, 3, 0)[0]",
}

_SCRIPT = """
import json, time, torch

def seconds(call, rows):
    x = torch.randn(rows, {columns}, device="{device}", requires_grad=True)
    x.sum().item()
    start = time.perf_counter()
    torch.autograd.grad(call(x).sum(), x)[0].sum().item()
    return time.perf_counter() - start

start = time.perf_counter()
import tritongrad
times = dict(import_s=time.perf_counter() - start)
seconds(lambda x: x.flip(0), {rows})  # torch's own first backward is not ours to count
with tritongrad.routing("always"):
    times["first_call_s"] = seconds(lambda x: {call}, {rows})
    times["new_shape_s"] = seconds(lambda x: {call}, {rows} + {rows} // 4)
print(json.dumps(times))
"""


def _rows(op: str, device: str, toy: bool) -> list[Row]:
    rows, columns = (4, 4) if toy else (1024, 1024)
    script = _SCRIPT.format(call=CALLS[op], device=device, rows=rows, columns=columns)

    def seconds(cache: str) -> dict[str, float]:
        command, variables = [sys.executable, "-c", script], {**os.environ, "TRITON_CACHE_DIR": cache}
        return json.loads(subprocess.check_output(command, env=variables, cwd=_ROOT, timeout=90).splitlines()[-1])

    with tempfile.TemporaryDirectory() as cache:
        empty, filled = seconds(cache), seconds(cache)
    stages = {
        "import": filled["import_s"],
        "first call with an empty cache": empty["first_call_s"],
        "first call with a filled cache": filled["first_call_s"],
        "new shape": empty["new_shape_s"],
    }
    return [
        {"table": "startup", "seed": "", "name": f"{op} {stage}", "ours_us": f"{taken * 1e6:.1f}", **setup(device, toy)}
        for stage, taken in stages.items()
    ]


def measure_startup(ops: list[str], device: str, toy: bool, workers: int) -> list[Row]:
    with ThreadPoolExecutor(workers) as threads:
        return [row for rows in threads.map(lambda op: _rows(op, device, toy), ops) for row in rows]
