"""Rows of results as tables."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

from benchmarks.case import MIB, TABLES
from benchmarks.checking import Measured
from benchmarks.everyday import GENERIC
from benchmarks.libraries import LIBRARIES
from benchmarks.results import PROVIDERS, SETUP, Row
from tritongrad._core.table import format_table

_TITLES = "Ours", "Always", "Eager", "Compiled", "FlagGems", *(each.heading for each in LIBRARIES.values()), "By hand"
HEADINGS = dict(zip(PROVIDERS, _TITLES, strict=True))
_SIZES = {"under 1 MiB": MIB, "1 to 64 MiB": 64 * MIB, "from 64 MiB": math.inf}

Key = TypeVar("Key")


def value_in(row: Row, column: str) -> float:
    """NaN for a blank or a word, so that whatever is derived from it is blank too."""
    try:
        return float(row[column])
    except ValueError:
        return math.nan


def ratio_in(row: Row, numerator: str, denominator: str) -> float:
    return value_in(row, numerator) / (value_in(row, denominator) or math.nan)


def fastest_peer(row: Row) -> str:
    """The rewrite by hand is no peer: it is other code."""
    timed = [peer for peer in ("eager", "compile", "flaggems", *LIBRARIES) if value_in(row, f"{peer}_us") > 0]
    return min(timed, key=lambda peer: value_in(row, f"{peer}_us"), default="eager")


def lead(row: Row) -> float:
    """The fastest peer's wall time over ours."""
    return ratio_in(row, f"{fastest_peer(row)}_us", "ours_us")


def rounded(value: float) -> str:
    return "" if math.isnan(value) else f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def op_of(row: Row) -> str:
    return row["name"].split()[0]


def grouped(rows: Iterable[Row], key: Callable[[Row], Key]) -> dict[Key, list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return groups


def markdown(lines: Sequence[Mapping[str, str]]) -> str:
    """Each line maps headings to cells. Empty columns are left out."""
    headings = dict.fromkeys(heading for line in lines for heading in line)
    filled = [heading for heading in headings if any(line.get(heading) for line in lines)]
    rows = [[line.get(heading, "") for heading in filled] for line in lines]
    return format_table(filled, rows, markdown=True) if filled else ""


def _model_line(row: Row, heading: str) -> dict[str, str]:
    line = {heading: row["name"], "Eager": rounded(value_in(row, "eager_us"))}
    for title, column in (("`enabled()`", "ours_us"), ("As advised", "advised_us")):
        line[title] = rounded(value_in(row, column)) or row[column]
        line[f"{title}, lead"] = rounded(ratio_in(row, "eager_us", column))
    return line | {"Advice": row["advice"]}


def case_line(row: Row, heading: str) -> dict[str, str]:
    return {
        heading: row["name"],
        **{title: rounded(value_in(row, f"{name}_us")) or row[f"{name}_us"] for name, title in HEADINGS.items()},
        "Lead": rounded(lead(row)),
        "Over eager, middle half": row.get("spread", ""),
        "GPU": rounded(value_in(row, "gpu_us")),
        "Floor ratio": rounded(ratio_in(row, "gpu_us", "floor_us")),
        "MiB": rounded(value_in(row, "ours_peak_bytes") / MIB),
        "Eager MiB": rounded(value_in(row, "eager_peak_bytes") / MIB),
        "Path": row["path"],
    }


def case_tables(rows: Sequence[Row]) -> str:
    by_table = grouped(rows, lambda row: row["table"])
    tables = [
        [(_model_line if table == "models" else case_line)(row, title) for row in by_table[table]]
        for table, title in TABLES.items()
    ]
    return "\n\n".join(markdown(lines) for lines in tables if lines)


def setup_table(rows: Sequence[Row]) -> str:
    lines = []
    for setup, own in grouped(rows, lambda row: tuple(row[column] for column in SETUP)).items():
        ops = sorted({op_of(row) for row in own})
        line = {
            "Rows": f"{len(own)}, of {' and '.join(ops)}"
            if len(ops) < 3 and all(map(str.isidentifier, ops))
            else str(len(own))
        }
        line |= zip(("Device", "torch", "Triton", "tritongrad", "Caveat"), setup, strict=True)
        for heading, column in (("Copy TB/s", "copy_tb_s"), ("With", "library")):
            line[heading] = ", ".join(sorted({each for row in own for each in row[column].split(", ")} - {""}))
        lines.append(line)
    return markdown(lines)


def sweep_table(rows: Sequence[Row]) -> str:
    def size(row: Row) -> str:
        return next(name for name, limit in _SIZES.items() if int(row["bytes"]) < limit)

    groups = grouped((row for row in rows if row["seed"] and lead(row) > 0), lambda row: (row["table"], size(row)))
    lines = []
    for table, title in TABLES.items():
        for band in (band for band in _SIZES if (table, band) in groups):
            lines.append({"Lead over eager": f"{title}, {band}"})
            for seed, own in sorted(grouped(groups[table, band], lambda row: int(row["seed"])).items()):
                leads = [lead(row) for row in own]
                mean, worst, best = map(rounded, (statistics.geometric_mean(leads), min(leads), max(leads)))
                lines[-1][f"Seed {seed}"] = f"{mean} ({worst} to {best}, {len(leads)} cases)"
    return markdown(lines)


def startup_table(rows: Sequence[Row]) -> str:
    stages = grouped((row for row in rows if row["table"] == "startup"), lambda row: row["name"].partition(" ")[2])
    return markdown(
        [
            {"Milliseconds": stage.capitalize(), **{op_of(row): rounded(value_in(row, "ours_us") / 1e3) for row in own}}
            for stage, own in stages.items()
        ]
    )


def changing_table(rows: Sequence[Row]) -> str:
    return markdown(
        [
            {"A new length T each step": row["name"], "Kernels": row["kernels"], "Compiling, s": row["compiling_s"]}
            | {title: rounded(value_in(row, f"{name}_us")) for name, title in (("ours", "Ours"), ("eager", "Eager"))}
            | {"Lead": rounded(ratio_in(row, "eager_us", "ours_us"))}
            for row in rows
            if row["table"] == "changing"
        ]
    )


def _everyday_means(rows: Sequence[Row]) -> str:
    leads = {row["name"]: lead(row) for row in rows if row["table"] == "everyday" and lead(row) > 0}
    groups = {"in all": list(leads.values()), "from models": [leads[name] for name in leads if GENERIC not in name]}
    return "\n".join(
        f"Geometric mean of the lead in the {len(own)} everyday cases {which}: {statistics.geometric_mean(own):.2f}"
        for which, own in groups.items()
        if own
    )


def _remarks(measured: Mapping[str, Measured], kernels: bool) -> Iterator[str]:
    problems = defaultdict(list)
    for case, results in measured.items():
        for name, result in results.items():
            if kernels and "kernels" in result:
                yield f"{case}: {name}"
                yield from (f"{k['us']:12.1f} us {k['launches']:5} x {k['name']}" for k in result["kernels"])
            if "message" in result and (result["status"] != "unavailable" or name == "ours"):
                problems[name, result["message"]].append(case)
    for (name, message), cases in problems.items():
        yield f"{name} in {cases[0]}{f' and {len(cases) - 1} more' if cases[1:] else ''}: {message}"


def summary(rows: Sequence[Row], measured: Mapping[str, Measured], kernels: bool) -> str:
    """What a run prints, with whatever went wrong last."""
    remarks = "\n".join(_remarks(measured, kernels))
    parts = setup_table(rows), case_tables(rows), _everyday_means(rows), sweep_table(rows), remarks
    return "\n\n".join(filter(None, parts))
