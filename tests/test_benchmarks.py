"""The benchmark runs at toy size, survives its peers, and judges and reports what it measured."""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from benchmarks import verdicts
from benchmarks.case import MIB, least_traffic
from benchmarks.pool import Failed, Worker
from benchmarks.registry import table_cases
from benchmarks.report import write_report
from benchmarks.results import Results, source_hash
from benchmarks.single import measure
from benchmarks.suite import Suite
from benchmarks.sweep import sweep_cases
from benchmarks.workload import as_sequence

ROOT = Path(__file__).parents[1]
CASES = {case.name: case for case in table_cases()}
TOYS = {case.name: case for case in table_cases(toy=True)}
ON_GPU = torch.cuda.is_available()


def benchmark(out: Path, *arguments: str) -> tuple[dict, str]:
    """The results file and the printed summary of a toy run."""
    command = [sys.executable, "-m", "benchmarks", *arguments, "--toy", "--out", str(out)]
    # Toy tensors are below every size rule.
    done = subprocess.run(
        command, cwd=ROOT, env={**os.environ, "TRITONGRAD": "always"}, capture_output=True, text=True, timeout=500
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(out.read_text()), done.stdout


def test_the_tables_run_and_every_case_reaches_the_report(tmp_path: Path) -> None:
    # A scan costs the interpreter half a second, so some of the many that differ only in shape are left out.
    wanted = r"^(?!cummin (?!64x256)|cummax (64x2\^|2\^18|16x))"
    options = ("--peer", "eager", "rewritten", "--seconds", "0", "--name", wanted)
    document, printed = benchmark(tmp_path / "tables.json", "run", *options)
    assert document["complete"] and document["source"] == source_hash()
    assert document["versions"]["torch"] == torch.__version__
    names = [name for name, case in CASES.items() if case.table != "cpu" and re.search(wanted, name)]
    assert [row["name"] for row in document["cases"]] == names
    for row in document["cases"]:
        ours, eager = row["results"]["ours"], row["results"]["eager"]
        if ours["status"] == "unavailable":  # transformers is optional
            continue
        assert {result["status"] for result in row["results"].values()} == {"ok"}, row
        assert row["op"] == "contiguous" or any(call["path"] != "torch" for call in ours["calls"]), row
        assert row["lead"] == pytest.approx(eager["wall_us"] / ours["wall_us"], abs=1e-4)
        assert row["met"].keys() == row["targets"].keys() and row["name"] in printed
        if ON_GPU:
            assert ours["kernels"] and ours["gpu_us"] > 0 and ours["peak_bytes"] > 0

    page = Path(shutil.copy(ROOT / "docs" / "benchmarks.md", tmp_path))
    method = page.read_text().partition("<!--")[0]
    write_report(tmp_path, tmp_path)
    text = page.read_text()
    assert text.startswith(method) and "toy sizes" in text
    assert all(f"| {row['name']} |" in text for row in document["cases"])
    assert (tmp_path / "speedup.png").read_bytes().startswith(b"\x89PNG")
    write_report(tmp_path, tmp_path)
    assert page.read_text() == text


def test_the_sweep_runs_and_is_judged(tmp_path: Path) -> None:
    options = ("--count", "22", "--always", "--seconds", "0", "--name", "^(?!cumm|cumprod|logcumsumexp)")
    document, printed = benchmark(tmp_path / "sweep.json", "sweep", *options)
    assert all(row["results"][name]["wall_us"] > 0 for row in document["cases"] for name in ("ours", "always", "eager"))
    assert any(row.get("growth") for row in document["cases"])
    assert document["everywhere"][0]["met"]

    page = Path(shutil.copy(ROOT / "docs" / "benchmarks.md", tmp_path))
    write_report(tmp_path, tmp_path)
    for verdict in document["everywhere"]:
        assert verdict["target"] in printed and verdict["target"] in page.read_text()


def test_startup_is_timed_with_an_empty_and_a_filled_cache(tmp_path: Path) -> None:
    document, _ = benchmark(tmp_path / "startup.json", "startup", "--op", "diagonal")
    for cache in ("cold", "warm"):
        assert all(seconds > 0 for seconds in document["startup"]["diagonal"][cache].values())


def test_a_worker_is_replaced_after_a_time_out() -> None:
    worker, case = Worker("main", Suite("cpu", toy=True, seconds=60)), "diagonal 128x128"
    try:
        with pytest.raises(Failed) as failed:
            worker.call("time", case, ["eager"], limit=0.2)
        assert failed.value.result["status"] == "timeout"
        with pytest.raises(Failed, match="no such case"):
            worker.call("check", "no such case", ["eager"], limit=60)
        assert worker.call("check", case, ["eager"], limit=60)["eager"]["status"] == "ok"
    finally:
        worker.close()


@pytest.mark.parametrize(
    ("ours", "status"),
    [
        (lambda x: x.cumsum(-1), "ok"),
        (lambda x: x.cumsum(-1) * 1.01, "wrong"),
        (lambda x: x.cumsum(-1).detach() + (x - x.detach()), "wrong"),  # in the gradient alone
        (lambda x: x.cumsum(-1) * torch.nan, "wrong"),
        (lambda x: x.cumsum(9), "error"),
    ],
)
def test_a_result_is_checked_and_a_bad_one_spares_the_peers(ours, status: str) -> None:
    results = measure(replace(TOYS["cumsum 8192x8192 last dim"], ours=ours), seconds=0, profile=False)
    assert results["ours"]["status"] == status
    assert results["eager"]["wall_us"] > 0


@pytest.mark.parametrize(
    ("name", "microseconds"),
    {
        "cummax 8192x8192 last dim": 536,
        "cummin 8192x8192 last dim bf16": 357,
        "cummax 2^24": 134,
        "cummax 16x128x128x128 dim 3": 268,
        "dist 2^26 p=3": 536,
        "dist 2^26 bf16": 268,
        "dist 16384x4096 against 4096": 268,
        "diagonal 8192x8192": 89,
        "diagonal 2^20x8x8": 100,
        "diagonal 2^22x3x3": 67,
        "split 8x2048x12288 bf16 in three": 268,
        "split 8x2048x12288 bf16 one piece used": 179,
        "split 16384x4099 into 2048, 2048, 3": 179,
        "unbind 2^22x4 last dim": 45,
        "narrow 8x2048x12288 bf16 to a third": 179,
        "narrow 8x2048x32000 bf16 drop last": 698,
        "narrow 8x2048x12288 bf16 three calls": 268,
        "views 8x2048x12288 bf16 three slices": 268,
        "diagonal 8192x8192 seven calls": 89,
        "contiguous 8192x8192 transposed": 179,
        "logcumsumexp 8192x8192 dim 0": 536,
        "cumprod 8192x8192 last dim": 446,
        "cumsum 8192x8192 last dim": 357,
        "dist 2^18x256 row-wise": 536,
        "cdist 8x2048x3 p=2 no matmul": 134,
    }.items(),
)
def test_floors_at_three_terabytes_a_second(name: str, microseconds: int) -> None:
    case = CASES[name]
    inputs = case.inputs("meta")
    traffic = least_traffic(case.op, inputs, as_sequence(case.eager(*inputs)))
    assert traffic / 3e6 == pytest.approx(microseconds, abs=2.1)


def test_the_sweep_is_seeded_and_covers_the_ground() -> None:
    cases = sweep_cases(232)
    names = [case.name for case in cases]
    assert names == [case.name for case in sweep_cases(232)] != [case.name for case in sweep_cases(232, seed=1)]
    assert len({case.op for case in cases}) == 20
    assert {name.split()[-1] for name in names} == {"contiguous", "transposed", "channels-last", "sliced"}
    assert {case.dtype for case in cases} == {torch.float16, torch.bfloat16, torch.float32, torch.float64}
    assert min(case.nbytes for case in cases) <= 1024 and 900 * MIB < max(case.nbytes for case in cases) <= 1024 * MIB
    assert sum(case.smaller_twin is not None for case in cases) >= 20


def judged(name: str, **measurements: dict) -> dict:
    results = Results(Suite("cpu"), [CASES[name]], None)
    results.set_bandwidth(3e12)
    results.update(name, measurements, fresh=True)
    results.save()
    return results.document["cases"][0]


def test_targets_are_judged_against_the_right_peer() -> None:
    ours = {"status": "ok", "wall_us": 700, "gpu_us": 600, "least_bytes": 1.5e9}
    peers = {"eager": {"wall_us": 2800}, "compile": {"wall_us": 1400}, "flaggems": {"status": "timeout"}}
    core = judged("cummax 8192x8192 last dim", ours=ours, **peers)
    assert (core["lead"], core["fastest_peer"], core["floor_ratio"]) == (2, "compile", 1.2)
    assert core["met"] == {"lead": False, "floor_ratio": True}
    assert judged("narrow 8x2048x12288 bf16 three calls", ours=ours, **peers)["lead"] == 4
    assert not any(judged("cummax 8192x8192 last dim", ours={**ours, "status": "wrong"}, **peers)["met"].values())


@pytest.mark.parametrize(("wall_us", "extra_mib", "met"), [(1179, 256, True), (1181, 257, False)])
def test_everywhere_allows_some_host_time_and_one_input_for_fused_views(wall_us, extra_mib, met: bool) -> None:
    ours = {"status": "ok", "wall_us": wall_us, "peak_bytes": (100 + extra_mib) * MIB}
    row = judged("diagonal 8192x8192 seven calls", ours=ours, eager={"wall_us": 1000, "peak_bytes": 100 * MIB})
    _, time, memory, *_ = verdicts.everywhere([row])
    assert (time["met"], memory["met"]) == (met, met)
