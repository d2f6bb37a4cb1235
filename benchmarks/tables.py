"""Results as rows of text, laid out for a terminal or for Markdown."""

from collections.abc import Mapping, Sequence
from typing import Any

from benchmarks.case import MIB
from benchmarks.verdicts import Row, measured

Table = list[list[str]]  # the header first

_CONTENDERS = {
    "ours": "Ours",
    "always": "Always",
    "eager": "Eager",
    "compile": "Compiled",
    "flaggems": "FlagGems",
    "rewritten": "By hand",
}


def number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def _wall(row: Row, contender: str) -> str:
    status = measured(row, contender, "status")
    if status in (None, "unavailable"):
        return ""
    return number(measured(row, contender, "wall_us")) if status == "ok" else status


def _against_target(row: Row, quantity: str) -> str:
    target = row["targets"].get(quantity)
    return number(row.get(quantity)) + ("" if target is None else f" ({target:g})")


def _has_floor(row: Row) -> bool:
    """Without kernel times, the ratio of a small case would only measure the host."""
    return "floor_ratio" in row["targets"] or measured(row, "ours", "gpu_us") is not None


def _path(row: Row) -> str:
    return "+".join(sorted({call["path"] for call in measured(row, "ours", "calls") or ()}))


def _verdict(row: Row) -> str:
    missed = [name.split("_")[0] for name, met in row["met"].items() if not met]
    return "MISSED " + ", ".join(missed) if missed else "met" if row["met"] else ""


def _mib(row: Row, contender: str) -> str:
    peak = measured(row, contender, "peak_bytes")
    return "" if peak is None else number(peak / MIB)


def case_table(rows: Sequence[Row]) -> Table:
    """Times are microseconds and targets stand in brackets. Columns with nothing in them are left out."""
    columns = {
        "Case": [row["name"] for row in rows],
        **{title: [_wall(row, name) for row in rows] for name, title in _CONTENDERS.items()},
        "Lead": [_against_target(row, "lead") for row in rows],
        "GPU": [number(measured(row, "ours", "gpu_us")) for row in rows],
        "Floor": [number(row["floor_us"]) * _has_floor(row) for row in rows],
        "Floor ratio": [_against_target(row, "floor_ratio") * _has_floor(row) for row in rows],
        "Growth": [_against_target(row, "growth") for row in rows],
        "MiB": [_against_target(row, "peak_mib") for row in rows],
        "Eager MiB": [_mib(row, "eager") for row in rows],
        "Path": [_path(row) for row in rows],
        "Targets": [_verdict(row) for row in rows],
    }
    return [
        list(line) for line in zip(*([title, *cells] for title, cells in columns.items() if any(cells)), strict=True)
    ]


def everywhere_table(verdicts: Sequence[Mapping[str, Any]]) -> Table:
    lines = [["Target", "Outcome", "Worst", "Verdict"]]
    for verdict in verdicts:
        worst = number(verdict["worst"][0]["value"]) if verdict["worst"] else ""
        lines.append([verdict["target"], verdict["outcome"], worst, "met" if verdict["met"] else "MISSED"])
    return lines


def startup_table(startup: Mapping[str, Any]) -> Table:
    lines = [["Op", "Import (ms)", "First call, empty cache (ms)", "First call, filled cache (ms)", "New shape (ms)"]]
    for op, result in startup.items():
        if "message" in result:
            lines.append([op, "failed", "", "", ""])
            continue
        cold, warm = result["cold"], result["warm"]
        seconds = (warm["import_s"], cold["first_call_s"], warm["first_call_s"], cold["new_shape_s"])
        lines.append([op, *(number(value * 1e3) for value in seconds)])
    return lines


def provenance(document: Mapping[str, Any]) -> str:
    facts = [document["card"], *(f"{name} {version}" for name, version in document["versions"].items())]
    if document.get("bandwidth") and document["suite"]["device"] == "cuda":
        facts.append(f"copy bandwidth {document['bandwidth'] / 1e12:.2f} TB/s")
    facts += [document["date"], f"source {document['source']}"]
    warnings = {
        "toy sizes": document["suite"]["toy"],
        "Triton's interpreter": document["interpreter"],
        f"routing {document['routing']}": document["routing"] != "auto",
        "an unfinished run": not document.get("complete", True),
    }
    return ", ".join(facts + [text for text, applies in warnings.items() if applies]) + "."


def tally(rows: Sequence[Row]) -> str:
    met = [value for row in rows for value in row["met"].values()]
    return f"{sum(met)} of {len(met)} targets met."


def as_text(table: Table) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    last = len(widths) - 1
    return "\n".join(
        "  ".join(
            cell.ljust(widths[i]) if i in (0, last) else cell.rjust(widths[i]) for i, cell in enumerate(line)
        ).rstrip()
        for line in table
    )


def as_markdown(table: Table) -> str:
    rule = ["---"] + ["---:"] * (len(table[0]) - 1)
    return "\n".join("| " + " | ".join(line) + " |" for line in [table[0], rule, *table[1:]])
