"""The results file: a CSV with a row for each case, which also says what the case was measured on."""

import csv
import importlib.metadata
import os
import platform
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

import tritongrad
from benchmarks.case import Case
from benchmarks.checking import Measured
from benchmarks.libraries import LIBRARIES

Row = dict[str, str]

COMMITTED = Path(__file__).parent / "results" / "results.csv"

PROVIDERS = ("ours", "always", "eager", "compile", "flaggems", *LIBRARIES, "rewritten")
SETUP = ("device", "torch", "triton", "tritongrad", "caveat")
COLUMNS = (
    *("table", "seed", "name", "bytes"),
    *(f"{name}_us" for name in PROVIDERS),  # wall time, or a word for why there is none
    *("gpu_us", "floor_us", "ours_peak_bytes", "eager_peak_bytes", "ours_error", "eager_error", "path"),
    *("kernels", "compiling_s"),  # of a case whose shape changes
    *("advised_us", "advice"),  # of a third-party model
    *("copy_tb_s", "library", *SETUP),
)


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return ""


def setup(device: str, toy: bool) -> Row:
    """What this process measures on, and anything that makes its figures unlike a user's."""
    routing = os.environ.get("TRITONGRAD", "auto")
    caveats = {
        "toy sizes": toy,
        "Triton's interpreter": os.environ.get("TRITON_INTERPRET") == "1",
        f"routing {routing}": routing != "auto",
    }
    cpu = f"{platform.machine()} CPU with {os.cpu_count()} cores"
    return {
        "device": torch.cuda.get_device_name() if device == "cuda" else cpu,
        "torch": str(torch.__version__),
        "triton": _version("triton"),
        "tritongrad": tritongrad.__version__,
        "caveat": "; ".join(text for text, applies in caveats.items() if applies),
    }


def _wall(result: Mapping[str, Any]) -> float | str | None:
    if result["status"] == "ok":
        return result["wall_us"]
    return None if result["status"] == "unavailable" else result["status"]


def as_row(case: Case, measured: Measured, bandwidth: float | None) -> Row:
    ours = measured["ours"]
    cells: dict[str, Any] = {"table": case.table, "seed": case.seed, "name": case.name, "bytes": case.nbytes}
    cells |= {f"{name}_us": _wall(result) for name, result in measured.items()}
    cells |= {"gpu_us": ours.get("gpu_us"), "path": ours.get("path")}
    cells |= {"advised_us": ours.get("advised_us"), "advice": ours.get("advice")}
    for name in ("ours", "eager"):
        result = measured.get(name, {})
        cells[f"{name}_peak_bytes"] = result.get("peak_bytes")
        cells[f"{name}_error"] = f"{result['error']:.2g}" if "error" in result else None
    if bandwidth and "gpu_us" in ours and "least_bytes" in ours:
        cells |= {"floor_us": round(ours["least_bytes"] / bandwidth * 1e6, 4), "copy_tb_s": f"{bandwidth / 1e12:.2f}"}
    used = [library.distribution for name, library in LIBRARIES.items() if cells.get(f"{name}_us")]
    used += ["flag_gems"] * bool(cells.get("flaggems_us")) + ["transformers"] * (case.table == "steps")
    used += case.name.split()[:1] * (case.table == "models")
    cells["library"] = ", ".join(f"{name} {_version(name)}" for name in dict.fromkeys(used) if _version(name))
    row = {column: "" if cells.get(column) is None else str(cells[column]) for column in COLUMNS}
    # The quartiles of eager's time over ours are printed by a run, to show how far it can be trusted, and not saved.
    return row | {
        "spread": " to ".join(f"{ratio:.2f}" for ratio in measured.get("eager", {}).get("ratio_quartiles", ()))
    }


def read(path: Path) -> list[Row]:
    with path.open(newline="") as file:
        # A library that was added after the file was written has no column in it.
        return [dict.fromkeys(COLUMNS, "") | row for row in csv.DictReader(file)]


def update(path: Path, rows: Iterable[Row]) -> None:
    """Replaces the rows of the same cases, adds the new ones and keeps the rest."""
    # Two seeds of the sweep can draw the same name.
    merged = {(row["seed"], row["name"]): row for row in (*(read(path) if path.exists() else ()), *rows)}
    path.parent.mkdir(parents=True, exist_ok=True)
    # Replaced in one move, so that a killed run never leaves half a file.
    partial = path.with_name(path.name + ".partial")
    with partial.open("w", newline="") as file:
        writer = csv.DictWriter(file, COLUMNS, extrasaction="ignore", lineterminator="\n")
        writer.writeheader()
        writer.writerows(merged.values())
    partial.replace(path)
