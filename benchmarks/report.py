"""Rows of results as tables for the terminal and for docs/benchmarks.md, and as that page's chart."""

import math
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from benchmarks.case import MIB, TABLES
from benchmarks.checking import Measured
from benchmarks.everyday import GENERIC
from benchmarks.libraries import LIBRARIES
from benchmarks.results import PROVIDERS, SETUP, Row
from tritongrad._core.table import format_table

DOCS = Path(__file__).parents[1] / "docs"

_TITLES = "Ours", "Always", "Eager", "Compiled", "FlagGems", *(each.heading for each in LIBRARIES.values()), "By hand"
_HEADINGS = dict(zip(PROVIDERS, _TITLES, strict=True))
_SIZES = {"under 1 MiB": MIB, "1 to 64 MiB": 64 * MIB, "from 64 MiB": math.inf}
_FASTER, _SLOWER = "#2a7ab0", "#d1662b"

Key = TypeVar("Key")


def _value(row: Row, column: str) -> float:
    """NaN for a blank or a word, so that whatever is derived from it is blank too."""
    try:
        return float(row[column])
    except ValueError:
        return math.nan


def _ratio(row: Row, numerator: str, denominator: str) -> float:
    return _value(row, numerator) / (_value(row, denominator) or math.nan)


def lead(row: Row) -> float:
    """The fastest peer's wall time over ours. The rewrite by hand is no peer: it is other code."""
    peers = [f"{peer}_us" for peer in ("eager", "compile", "flaggems", *LIBRARIES)]
    leads = [_ratio(row, peer, "ours_us") for peer in peers]
    return min((value for value in leads if value > 0), default=math.nan)


def _number(value: float) -> str:
    return "" if math.isnan(value) else f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def _op(row: Row) -> str:
    return row["name"].split()[0]


def _grouped(rows: Iterable[Row], key: Callable[[Row], Key]) -> dict[Key, list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return groups


def _markdown(lines: Sequence[Mapping[str, str]]) -> str:
    """Each line maps headings to cells. Empty columns are left out."""
    headings = dict.fromkeys(heading for line in lines for heading in line)
    filled = [heading for heading in headings if any(line.get(heading) for line in lines)]
    rows = [[line.get(heading, "") for heading in filled] for line in lines]
    return format_table(filled, rows, markdown=True) if filled else ""


def _model_line(row: Row, heading: str) -> dict[str, str]:
    line = {heading: row["name"], "Eager": _number(_value(row, "eager_us"))}
    for title, column in (("`enabled()`", "ours_us"), ("As advised", "advised_us")):
        line[title] = _number(_value(row, column)) or row[column]
        line[f"{title}, lead"] = _number(_ratio(row, "eager_us", column))
    return line | {"Advice": row["advice"]}


def _case_line(row: Row, heading: str) -> dict[str, str]:
    return {
        heading: row["name"],
        **{title: _number(_value(row, f"{name}_us")) or row[f"{name}_us"] for name, title in _HEADINGS.items()},
        "Lead": _number(lead(row)),
        "Over eager, middle half": row.get("spread", ""),
        "GPU": _number(_value(row, "gpu_us")),
        "Floor ratio": _number(_ratio(row, "gpu_us", "floor_us")),
        "MiB": _number(_value(row, "ours_peak_bytes") / MIB),
        "Eager MiB": _number(_value(row, "eager_peak_bytes") / MIB),
        "Path": row["path"],
    }


def _case_tables(rows: Sequence[Row]) -> str:
    by_table = _grouped(rows, lambda row: row["table"])
    tables = [
        [(_model_line if table == "models" else _case_line)(row, title) for row in by_table[table]]
        for table, title in TABLES.items()
    ]
    return "\n\n".join(_markdown(lines) for lines in tables if lines)


def _setup_table(rows: Sequence[Row]) -> str:
    lines = []
    for setup, own in _grouped(rows, lambda row: tuple(row[column] for column in SETUP)).items():
        ops = sorted({_op(row) for row in own})
        line = {
            "Rows": f"{len(own)}, of {' and '.join(ops)}"
            if len(ops) < 3 and all(map(str.isidentifier, ops))
            else str(len(own))
        }
        line |= zip(("Device", "torch", "Triton", "tritongrad", "Caveat"), setup, strict=True)
        for heading, column in (("Copy TB/s", "copy_tb_s"), ("With", "library")):
            line[heading] = ", ".join(sorted({each for row in own for each in row[column].split(", ")} - {""}))
        lines.append(line)
    return _markdown(lines)


def _sweep_table(rows: Sequence[Row]) -> str:
    def size(row: Row) -> str:
        return next(name for name, limit in _SIZES.items() if int(row["bytes"]) < limit)

    groups = _grouped((row for row in rows if row["seed"] and lead(row) > 0), lambda row: (row["table"], size(row)))
    lines = []
    for table, title in TABLES.items():
        for band in (band for band in _SIZES if (table, band) in groups):
            lines.append({"Lead over eager": f"{title}, {band}"})
            for seed, own in sorted(_grouped(groups[table, band], lambda row: int(row["seed"])).items()):
                leads = [lead(row) for row in own]
                mean, worst, best = map(_number, (statistics.geometric_mean(leads), min(leads), max(leads)))
                lines[-1][f"Seed {seed}"] = f"{mean} ({worst} to {best}, {len(leads)} cases)"
    return _markdown(lines)


def startup_table(rows: Sequence[Row]) -> str:
    stages = _grouped((row for row in rows if row["table"] == "startup"), lambda row: row["name"].partition(" ")[2])
    return _markdown(
        [
            {"Milliseconds": stage.capitalize(), **{_op(row): _number(_value(row, "ours_us") / 1e3) for row in own}}
            for stage, own in stages.items()
        ]
    )


def changing_table(rows: Sequence[Row]) -> str:
    return _markdown(
        [
            {"A new length T each step": row["name"], "Kernels": row["kernels"], "Compiling, s": row["compiling_s"]}
            | {title: _number(_value(row, f"{name}_us")) for name, title in (("ours", "Ours"), ("eager", "Eager"))}
            | {"Lead": _number(_ratio(row, "eager_us", "ours_us"))}
            for row in rows
            if row["table"] == "changing"
        ]
    )


def _losses(rows: Sequence[Row]) -> str:
    timed = sorted((row for row in rows if lead(row) > 0), key=lead)
    slower, much_slower = (sum(lead(row) < limit for row in timed) for limit in (1, 0.9))
    text = f"Of {len(timed)} cases with a lead, it is under 1 in {slower} and under 0.9 in {much_slower}."
    text += "".join(f"\nOurs is wrong in `{row['name']}`." for row in rows if row["ours_us"] == "wrong")
    # A case must also use that much memory, since the size of a whole step is only a bound.
    large = [row for row in timed if int(row["bytes"]) >= 64 * MIB and not _value(row, "ours_peak_bytes") < 64 * MIB]
    for what, over, under in (
        ("peak memory over eager's", "ours_peak_bytes", "eager_peak_bytes"),
        ("floor ratio", "gpu_us", "floor_us"),
    ):
        if ratios := [(value, row["name"]) for row in large if (value := _ratio(row, over, under)) > 0]:
            value, name = max(ratios)
            text += f"\nFrom 64 MiB, the highest {what} is {_number(value)}, in `{name}`."
    heading = "The worst case of the ten ops that lose most"
    worst = [_case_line(own[0], heading) for own in _grouped(timed, _op).values() if lead(own[0]) < 1][:10]
    table = _markdown([{key: line[key] for key in (heading, "Ours", "Eager", "Lead", "Path")} for line in worst])
    return f"{text}\n\n{table}"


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
    parts = _setup_table(rows), _case_tables(rows), _everyday_means(rows), _sweep_table(rows), remarks
    return "\n\n".join(filter(None, parts))


def _draw_table(axes: Any, title: str, rows: Sequence[Row]) -> None:
    leads = [lead(row) for row in rows]
    colors = [_FASTER if value >= 1 else _SLOWER for value in leads]
    # Bars grow from 1, so a loss points left.
    axes.barh([row["name"] for row in rows], [value - 1 for value in leads], 0.7, left=1, color=colors)
    for position, value in enumerate(leads):
        axes.text(max(value, 1) * 1.08, position, f"{_number(value)}x", va="center", fontsize=9)
    axes.set_title(title, loc="left", fontsize=11, weight="bold")
    axes.set(xscale="log", ylim=(len(rows) - 0.4, -0.6))
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.minorticks_off()
    axes.tick_params(axis="y", length=0, labelsize=9)
    axes.spines[["top", "right", "left"]].set_visible(False)


def _draw_chart(rows: Sequence[Row], path: Path) -> None:
    from matplotlib.figure import Figure

    rows = [row for row in rows if not row["seed"] and row["table"] not in ("cpu", "changing") and lead(row) > 0]
    if not rows:
        raise ValueError("no case of the tables has a lead to draw")
    tables = sorted(_grouped(rows, lambda row: row["table"]).items(), key=lambda table: list(TABLES).index(table[0]))
    columns = [column for column in (tables[:4], tables[4:]) if column]
    lines = max(sum(len(own) + 3 for _, own in column) for column in columns)
    figure = Figure(figsize=(6.5 * len(columns), 0.8 + 0.23 * lines), layout="constrained")
    for panel, column in zip(figure.subfigures(1, len(columns), squeeze=False)[0], columns, strict=True):
        grid = panel.subplots(len(column), height_ratios=[len(own) for _, own in column], squeeze=False)
        for axes, (table, own) in zip(grid[:, 0], column, strict=True):
            _draw_table(axes, "Models, inside enabled()" if table == "models" else TABLES[table], own)
            axes.set_xlim(0.8 * min(1, *map(lead, rows)), 5 * max(1, *map(lead, rows)))
    devices, releases = (" and ".join(sorted({row[column] for row in rows})) for column in ("device", "tritongrad"))
    figure.suptitle(f"Speed-up of forward plus backward over the fastest peer\n{devices}, tritongrad {releases}")
    figure.savefig(path, dpi=110)


def filled_in(page: str, rows: Sequence[Row]) -> str:
    """The page with fresh text between each `<!-- begin NAME -->` and the `<!-- end -->` after it."""
    sections = {
        "setup": _setup_table(rows),
        "tables": _case_tables([row for row in rows if not row["seed"]]),
        "sweep": _sweep_table(rows),
        "startup": startup_table(rows),
        "changing": changing_table(rows),
        "losses": _losses([row for row in rows if row["table"] != "changing"]),
    }
    marked = re.compile(r"(<!-- begin (\w+) -->).*?(<!-- end -->)", re.DOTALL)
    return marked.sub(lambda match: f"{match[1]}\n{sections[match[2]]}\n\n{match[3]}", page)


def write_docs(rows: Sequence[Row], docs: Path) -> None:
    page = docs / "benchmarks.md"
    text = filled_in(page.read_text(), rows)
    _draw_chart(rows, docs / "speedup.png")
    page.write_text(text)
