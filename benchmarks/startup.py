"""Import time and first-call time, each in a fresh interpreter, with an empty Triton cache and then a filled one."""

import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.results import environment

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


def _cold_and_warm(call: str, device: str, toy: bool) -> dict[str, Any]:
    rows, columns = (4, 4) if toy else (1024, 1024)
    command = [sys.executable, "-c", _SCRIPT.format(call=call, device=device, rows=rows, columns=columns)]
    result: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as cache:
        variables = {**os.environ, "TRITON_CACHE_DIR": cache}
        for state in ("cold", "warm"):
            try:
                done = subprocess.run(
                    command, env=variables, cwd=Path(__file__).parents[1], capture_output=True, text=True, timeout=90
                )
            except subprocess.TimeoutExpired:
                return {"message": "timed out"}
            if done.returncode:
                return {"message": done.stderr[-1000:]}
            result[state] = json.loads(done.stdout.splitlines()[-1])
    return result


def measure_startup(ops: list[str], device: str, toy: bool, workers: int) -> dict[str, Any]:
    with ThreadPoolExecutor(workers) as threads:
        results = list(threads.map(lambda op: _cold_and_warm(CALLS[op], device, toy), ops))
    return {**environment(device), "suite": {"toy": toy}, "startup": dict(zip(ops, results, strict=True))}
