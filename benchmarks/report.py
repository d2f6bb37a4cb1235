"""Rewrites the generated parts of docs/benchmarks.md, and its chart, from the results files."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from benchmarks import tables
from benchmarks.chart import draw_chart
from benchmarks.registry import TITLES

DOCS = Path(__file__).parents[1] / "docs"


def _tables(document: Mapping[str, Any]) -> list[str]:
    rows = document["cases"]
    parts = [tables.tally(rows), "![Our speed beside the fastest peer's, for every case](speedup.png)"]
    for table, title in TITLES.items():
        if own := [row for row in rows if row["table"] == table]:
            parts += [f"### {title}", tables.as_markdown(tables.case_table(own))]
    return parts


def _cpu(document: Mapping[str, Any]) -> list[str]:
    return [tables.as_markdown(tables.case_table(document["cases"]))]


def _everywhere(document: Mapping[str, Any]) -> list[str]:
    parts = [tables.as_markdown(tables.everywhere_table(document["everywhere"]))]
    for verdict in document["everywhere"]:
        if verdict["worst"] and not verdict["met"]:
            worst = [[case["name"], tables.number(case["value"])] for case in verdict["worst"]]
            parts += [f"{verdict['target']}. The worst cases:", tables.as_markdown([["Case", "Value"], *worst])]
    return parts


def _sweep(document: Mapping[str, Any]) -> list[str]:
    every_case = tables.as_markdown(tables.case_table(document["cases"]))
    return [*_everywhere(document), "<details><summary>Every case of the sweep</summary>", every_case, "</details>"]


def _startup(document: Mapping[str, Any]) -> list[str]:
    return [tables.as_markdown(tables.startup_table(document["startup"]))]


_SECTIONS = {"tables": _tables, "sweep": _sweep, "unseen": _everywhere, "startup": _startup, "cpu": _cpu}


def write_report(results: Path, docs: Path) -> None:
    """Each section of the page comes from the results file of the same name."""
    page = docs / "benchmarks.md"
    text = page.read_text()
    for name, render in _SECTIONS.items():
        path = results / f"{name}.json"
        parts = ["Not measured yet."]
        if path.exists():
            document = json.loads(path.read_text())
            parts = [tables.provenance(document), *render(document)]
            if name == "tables":
                draw_chart(document, docs / "speedup.png")
        start, end = f"<!-- begin {name} -->", f"<!-- end {name} -->"
        section = re.search(f"{start}.*?{end}", text, re.DOTALL)
        if section is None:
            raise ValueError(f"{page} lacks the markers {start} and {end}")
        text = text[: section.start()] + "\n\n".join([start, *parts, end]) + text[section.end() :]
    page.write_text(text)
