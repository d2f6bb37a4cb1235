"""The benchmark runs at toy size, fails on a wrong result, keeps the rows it did not measure, and matches its page."""

import itertools
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import tritongrad
from benchmarks import adapters, changing, pages, report, results, timing
from benchmarks.__main__ import main
from benchmarks.case import MIB, near_one
from benchmarks.checking import check
from benchmarks.pool import Failed, Worker
from benchmarks.registry import table_cases
from benchmarks.single import measure
from benchmarks.sweep import sweep_cases
from benchmarks.worker import Commands, Suite
from benchmarks.workload import Workload, as_sequence, leaves
from tritongrad._switch.adapters.binding import REPLACED
from tritongrad._tools import timing as timing_loop

CASES = {case.name: case for case in table_cases()}
TOYS = {case.name: case for case in table_cases(toy=True)}
# One of every kind that the sweep draws.
SWEPT = sweep_cases(22, toy=True)
QUICK = ("--toy", "--seconds", "0", "--workers", "1")
CUMPROD = "cumprod 8192x8192 last dim"


@pytest.fixture
def out(tmp_path: Path) -> Path:
    return Path(shutil.copy(results.COMMITTED, tmp_path))


@pytest.fixture
def in_process(monkeypatch: pytest.MonkeyPatch) -> None:
    """A worker's commands run in this process, where they start at once and see what a test has patched."""

    def call(worker: Worker, command: str, *arguments, limit: float):
        # The profiler would slow every later test, and the bandwidth takes 2 GiB.
        if command in ("check", "time"):
            return getattr(Commands(worker._suite), command)(*arguments)
        raise Failed({"status": "unavailable", "message": "not in this process"})

    monkeypatch.setattr(Worker, "start", lambda worker: None)
    monkeypatch.setattr(Worker, "call", call)


def changed(path: Path) -> list[results.Row]:
    committed = results.read(results.COMMITTED)
    return [row for row in results.read(path) if row not in committed]


@pytest.mark.parametrize("case", [*TOYS.values(), *SWEPT], ids=lambda case: case.name)
def test_every_case_runs_our_code_and_is_right(case, device) -> None:
    if case.name.startswith(("Phi-3", "Mamba", "RecurrentGemma")):
        pytest.importorskip("transformers")
    if case.table == "models":
        pytest.importorskip(case.name.split()[0])
    names = ["always", *(peer for peer in case.peers if peer in ("eager", "rewritten"))]
    checked = check(Workload(case, "cpu" if case.table == "cpu" else device.type), names)
    assert not [result for result in checked.values() if result["status"] != "ok"]
    # From an outlier all rows tie in fp32, and topk may order them in another way than the gradient's reference does.
    tied = case.op == "knn" and "outliers" in case.name
    assert not [name for name, result in checked.items() if "message" in result and not (tied and name == "eager")]
    # Some models are there because they gain nothing, and beside a GPU the CPU has no interpreter.
    if case.table == "models" or (case.table == "cpu" and device.type != "cpu"):
        assert checked["always"]["path"]
        return
    assert case.op == "contiguous" or checked["always"]["path"] not in ("", "torch")


@pytest.mark.parametrize("name", [name for name in TOYS if name.endswith(("linear_scan", "chamfer", "knn", "_points"))])
def test_an_example_agrees_with_plain_torch_in_float64(name, rig) -> None:
    model, *batch = TOYS[name].inputs(rig.device.type)
    batch = [x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x for x in batch]
    wanted = leaves([model.double(), *batch])
    results = as_sequence(model.ours(*batch)), as_sequence(model(*batch))
    ours, plain = ([*ys, *torch.autograd.grad(sum(y.sin().sum() for y in ys), wanted)] for ys in results)
    torch.testing.assert_close(ours, plain, rtol=1e-11, atol=1e-11)
    assert rig.work


def test_a_run_replaces_only_its_own_rows_and_they_reach_the_page(out: Path, capsys) -> None:
    assert main(["run", "--name", f"{CUMPROD}$", "--peer", "eager", *QUICK, "--out", str(out)]) == 0
    assert [row["name"] for row in results.read(out)] == [row["name"] for row in results.read(results.COMMITTED)]
    (row,) = changed(out)
    assert row["name"] == CUMPROD and CUMPROD in capsys.readouterr().out
    assert (row["torch"], row["tritongrad"]) == (torch.__version__, tritongrad.__version__)
    assert float(row["ours_us"]) > 0 and float(row["eager_us"]) > 0
    if torch.cuda.is_available():
        assert all(float(row[column]) > 0 for column in ("gpu_us", "floor_us", "ours_peak_bytes"))

    for page in pages.PAGES:
        (out.parent / page).parent.mkdir(parents=True)
        shutil.copy(pages.ROOT / page, out.parent / page)
    main(["report", "--results", str(out), "--root", str(out.parent)])
    assert "toy sizes" in (out.parent / "docs/benchmarks.md").read_text()
    assert (out.parent / pages.CHART).read_bytes().startswith(b"\x89PNG")


def test_the_sweep_adds_rows_under_its_seed(in_process, out: Path) -> None:
    assert (
        main(["sweep", "--seed", "7", "--count", "22", "--name", "^split", "--always", *QUICK, "--out", str(out)]) == 0
    )
    drawn = [case.name for case in sweep_cases(22, 7, toy=True) if case.name.startswith("split")]
    assert drawn and [(row["seed"], row["name"]) for row in changed(out)] == [("7", name) for name in drawn]
    assert all(float(row["always_us"]) > 0 for row in changed(out))


def test_a_model_is_timed_as_advised(in_process, out: Path, monkeypatch, capsys) -> None:
    pytest.importorskip("transformers")
    name, switched = "transformers Mamba 8x256", []

    def seconds(provider, devices, repeats) -> float:
        with provider.scope(), tritongrad.record() as calls:
            provider.step()
        switched.append(len(calls))
        return 1 / (1 + bool(calls))

    advice = SimpleNamespace(modules=("model.backbone.layers.0.mixer",), whole_step=False, advice="tritongrad.knn")
    monkeypatch.setattr(tritongrad, "compare", lambda model, loss: advice)
    monkeypatch.setattr(timing_loop, "seconds_per_step", seconds)
    assert main(["run", "--name", name, *QUICK, "--out", str(out)]) == 0
    (row,) = changed(out)
    assert [float(row[f"{column}_us"]) for column in ("eager", "ours", "advised")] == [1e6, 5e5, 5e5]
    assert len(set(switched)) == 3 and switched.count(0) == len(switched) / 3  # the patch is taken off after each turn
    assert (
        row["library"].startswith("transformers ") and "2.00 | patch MambaMixer; see knn |" in capsys.readouterr().out
    )


def test_a_patched_model_is_timed_beside_the_swap_by_hand(device) -> None:
    pytest.importorskip("transformers")
    name = "RecurrentGemma, 3 layers, 16x512"
    ways, replaced = adapters.providers(name, device.type, toy=True, kernel=None), {}
    for way, provider in ways.items():
        with provider.scope(), tritongrad.record() as calls:
            provider.step()
        replaced[way] = {call.reason.startswith(REPLACED) for call in calls if call.op == "linear_scan"}
    assert replaced == {"patch": {True}, "stock": set(), "by hand": {False}}
    rows = adapters.rows(name, ways, device.type, turns=1)
    assert [row[1] for row in rows] == list(ways) and rows[0][3] == "1.00"


def test_a_run_writes_nothing_unasked(in_process, out: Path, monkeypatch) -> None:
    before = out.read_bytes()
    monkeypatch.setattr(results, "COMMITTED", out)
    assert main(["run", "--table", "cpu", "--name", "select 16x200x", *QUICK]) == 0
    assert out.read_bytes() == before


@pytest.mark.parametrize(
    ("cumprod", "cells"),
    [(lambda x, dim: x.cumprod(dim) * 1.01, ["wrong"]), (lambda x, dim: x.cumprod(9), [])],
    ids=["wrong", "raises"],
)
def test_a_bad_result_of_ours_fails_the_run(cumprod, cells, in_process, out: Path, monkeypatch, capsys) -> None:
    monkeypatch.setattr(tritongrad, "cumprod", cumprod)
    assert main(["run", "--name", f"{CUMPROD}$", "--peer", "eager", *QUICK, "--out", str(out)]) == 1
    assert f"ours in {CUMPROD}" in capsys.readouterr().out
    assert [row["ours_us"] for row in changed(out)] == cells


def test_a_stopped_run_saves_what_it_timed(in_process, out: Path, monkeypatch) -> None:
    time = Commands.time

    def stop_at_the_second(commands: Commands, case: str, names):
        if "2000 calls" in case:
            raise KeyboardInterrupt
        return time(commands, case, names)

    monkeypatch.setattr(Commands, "time", stop_at_the_second)
    with pytest.raises(KeyboardInterrupt):
        main(["run", "--table", "cpu", *QUICK, "--out", str(out)])
    assert [row["name"] for row in changed(out)] == ["select 16x200x2048 200 calls"]


def test_startup_replaces_the_rows_of_its_op(out: Path) -> None:
    assert main(["startup", "--op", "diagonal", "--toy", "--out", str(out)]) == 0
    assert len(results.read(out)) == len(results.read(results.COMMITTED))
    assert [row["name"].split()[0] for row in changed(out) if float(row["ours_us"]) > 0] == ["diagonal"] * 4


def test_changing_shapes_replace_their_rows(out: Path) -> None:
    assert main(["changing", "--name", "cummax", "--toy", "--out", str(out)]) == 0
    (row,) = changed(out)
    assert row["name"] == "cummax 16xT" and float(row["ours_us"]) > 0 and float(row["eager_us"]) > 0
    assert row["kernels"] == ("2" if torch.cuda.is_available() else "0")


def test_a_worker_is_replaced_after_a_time_out() -> None:
    worker, case = Worker(Suite("cpu", toy=True, seconds=60)), "diagonal 128x128"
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
        "linear_scan 32x1024x256 last dim": 89,
    }.items(),
)
def test_floors_at_three_terabytes_a_second(name: str, microseconds: int) -> None:
    case = CASES[name]
    inputs = case.inputs("meta")
    traffic = case.least_traffic(inputs, as_sequence(case.eager(*inputs)))
    assert traffic / 3e6 == pytest.approx(microseconds, abs=2.1)


def test_a_small_everyday_step_holds_independent_calls() -> None:
    cases = [case for case in CASES.values() if case.table == "everyday"]
    assert len(cases) >= 20 and (min(c.nbytes for c in cases), max(c.nbytes for c in cases)) == (1024, 256 * MIB)
    for case in cases:
        inputs = case.inputs("meta")
        assert len(set(inputs)) == len(inputs) == case.calls * (2 if case.op in ("dist", "cdist") else 1)
        assert case.calls == (16 if case.nbytes < 16 * MIB else 1)


def test_the_sweep_is_seeded_and_covers_the_ground() -> None:
    cases = sweep_cases(232)
    names = [case.name for case in cases]
    assert names == [case.name for case in sweep_cases(232)] != [case.name for case in sweep_cases(232, seed=1)]
    assert len({case.op for case in cases}) == 20
    assert {name.split()[-1] for name in names} == {"contiguous", "transposed", "channels-last", "sliced"}
    assert {case.dtype for case in cases} == {torch.float16, torch.bfloat16, torch.float32, torch.float64}
    assert min(case.nbytes for case in cases) <= 1024 and 900 * MIB < max(case.nbytes for case in cases) <= 1024 * MIB


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("shape", [(2**22,), (512, 512), (3, 2)], ids=str)
def test_running_products_stay_in_range(shape, dtype) -> None:
    factors = near_one(torch.randn(shape, dtype=dtype)).to(dtype).double()
    products = factors.cumprod(0)
    assert 0.5 < products.min() < products.max() < 2


def test_every_cumprod_case_has_factors_near_one() -> None:
    cases = [case for case in (*TOYS.values(), *SWEPT) if case.op == "cumprod"]
    assert {case.seed for case in cases} == {None, 0}
    assert all((case.inputs("cpu")[0] - 1).abs().max() < 0.5 for case in cases)


def test_the_lead_is_over_the_fastest_peer_that_finished() -> None:
    walls = {"ours": 700, "eager": 2800, "compile": 1400, "rewritten": 350}
    measured = {name: {"status": "ok", "wall_us": wall} for name, wall in walls.items()}
    measured["ours"] |= {"gpu_us": 600, "least_bytes": 1.5e9}
    row = results.as_row(CASES[CUMPROD], measured | {"flaggems": {"status": "timeout"}}, bandwidth=3e12)
    assert (report.lead(row), row["floor_us"], row["flaggems_us"]) == (2, "500.0", "timeout")


def test_a_host_that_changes_speed_does_not_move_the_lead(monkeypatch) -> None:
    """The host gets three times faster in the middle of the middle turn, so the two medians differ threefold."""
    samples = itertools.count()
    monkeypatch.setattr(timing_loop, "seconds_per_step", lambda *_: 3e-4 if next(samples) < 9 else 1e-4)
    monkeypatch.setattr(timing, "MIN_TURNS", 9)
    walls = timing.wall_times(dict.fromkeys(("ours", "eager"), timing_loop.Provider(list)), "cpu", 0)
    assert walls["ours"]["wall_us"] == walls["eager"]["wall_us"] == 300 and next(samples) == 18


def test_the_providers_of_a_case_are_timed_together_and_a_hung_peer_spares_the_rest(monkeypatch) -> None:
    timed = []

    def call(worker: Worker, command: str, case: str, names, limit: float):
        if command == "time":
            timed.append(names)
        elif names == ["compile"] and case == CUMPROD:
            raise Failed({"status": "timeout", "message": "no result"})
        return {name: {"status": "ok", "wall_us": 1} for name in names}

    monkeypatch.setattr(Worker, "start", lambda worker: None)
    monkeypatch.setattr(Worker, "call", call)
    name = "(cumsum|cumprod) 8192x8192 last dim$"
    assert main(["run", "--name", name, "--peer", "eager", "compile", "--wall-only", *QUICK]) == 0
    assert timed == [["ours", "eager", "compile"], ["ours", "eager"]]


def test_the_everyday_mean_is_given_with_and_without_the_generic_cases() -> None:
    def row(case) -> results.Row:
        walls = {"ours": 1, "eager": 128 if case.name.endswith("generic") else 2}
        return results.as_row(case, {name: {"status": "ok", "wall_us": wall} for name, wall in walls.items()}, None)

    text = report.summary([row(case) for case in CASES.values() if case.table == "everyday"], {}, kernels=False)
    assert "30 everyday cases in all: 4.00" in text and "25 everyday cases from models: 2.00" in text


def test_every_committed_row_is_a_case_that_can_be_measured_again() -> None:
    rows = [row for row in results.read(results.COMMITTED) if row["table"] != "startup"]
    assert [row["name"] for row in rows if row["table"] == "changing"] == list(changing.CASES)
    rows = [row for row in rows if row["table"] != "changing"]
    cases = [*CASES.values(), *sweep_cases(232, 0), *sweep_cases(232, 7)]
    known = {("" if case.seed is None else str(case.seed), case.name) for case in cases}
    assert not {(row["seed"], row["name"]) for row in rows} - known
    assert not [row["name"] for row in rows if "toy" in row["caveat"]]


def test_the_pages_agree_with_the_committed_results() -> None:
    rows, (summary, full) = results.read(results.COMMITTED), ((pages.ROOT / page).read_text() for page in pages.PAGES)
    assert all(pages.filled_in(page, rows) == page for page in (summary, full)), "run `python -m benchmarks report`"
    assert not [row["name"] for row in rows if row["name"] in CASES and f"| {row['name']} " not in full]
    assert set(pages.FEATURED) <= set(CASES)
