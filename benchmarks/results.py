"""The results file: what was measured, on what, and from which source."""

import datetime
import hashlib
import importlib.metadata
import json
import os
import platform
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

import tritongrad
from benchmarks import verdicts
from benchmarks.case import Case
from benchmarks.suite import Suite

DIRECTORY = Path(__file__).parent / "results"


def source_hash() -> str:
    """Ties results to the code that made them, also where there is no git."""
    root = Path(tritongrad.__file__).parent
    digest = hashlib.sha256()
    for path in sorted(root.rglob("*.py")):
        digest.update(path.relative_to(root).as_posix().encode() + b"\0" + path.read_bytes() + b"\0")
    return digest.hexdigest()[:16]


def environment(device: str) -> dict[str, Any]:
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    for package in ("triton", "flag_gems", "transformers"):
        try:
            versions[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            continue
    return {
        "card": torch.cuda.get_device_name()
        if device == "cuda"
        else f"{platform.machine()} CPU, {os.cpu_count()} cores",
        "versions": versions,
        "date": datetime.datetime.now(datetime.timezone.utc).date().isoformat(),
        "source": source_hash(),
        "routing": os.environ.get("TRITONGRAD", "auto"),
        "interpreter": os.environ.get("TRITON_INTERPRET") == "1",
    }


def write(path: Path, document: Mapping[str, Any]) -> None:
    """Replaces the file in one move, so that a killed run never leaves half of one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(path.name + ".partial")
    partial.write_text(json.dumps(document, indent=1) + "\n")
    partial.replace(path)


def _row(case: Case) -> verdicts.Row:
    copied = ("name", "table", "op", "reference", "rivals", "memory_bound", "fused", "smaller_twin")
    return {
        **{key: getattr(case, key) for key in copied},
        "bytes": case.nbytes,
        "targets": {name: value for name, value in asdict(case.targets).items() if value is not None},
        "results": {},
    }


class Results:
    """Collects measurements from any thread, and keeps the file at most a second or so behind."""

    def __init__(self, suite: Suite, cases: Sequence[Case], path: Path | None) -> None:
        self._rows = {case.name: _row(case) for case in cases}
        self._path = path
        self._lock = threading.RLock()
        self._saved = time.monotonic()
        self.document: dict[str, Any] = {
            **environment(suite.device),
            "suite": asdict(suite),
            "complete": False,
            "bandwidth": None,
            "cases": list(self._rows.values()),
        }

    def of(self, case: str, names: Sequence[str]) -> dict[str, dict[str, Any]]:
        results = self._rows[case]["results"]
        return {name: results[name] for name in names if name in results}

    def update(self, case: str, update: Mapping[str, Mapping[str, Any]], fresh: bool = False) -> None:
        with self._lock:
            results = self._rows[case]["results"]
            for name, values in update.items():
                results[name] = {**({} if fresh else results[name]), **values}
            if time.monotonic() - self._saved > 1:
                self.save()

    def set_bandwidth(self, bytes_per_second: float) -> None:
        self.document["bandwidth"] = round(bytes_per_second)

    def finish(self, seconds: float) -> None:
        self.document.update(complete=True, seconds=round(seconds))

    def save(self) -> None:
        with self._lock:
            for row in self._rows.values():
                verdicts.derive(row, self._rows, self.document["bandwidth"])
            if self.document["suite"]["sweep_count"]:
                self.document["everywhere"] = verdicts.everywhere(self.document["cases"])
            if self._path:
                write(self._path, self.document)
            self._saved = time.monotonic()
