"""What a results file says, for the terminal."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from benchmarks import tables
from benchmarks.registry import TITLES
from benchmarks.verdicts import Row


def _problems(rows: Sequence[Row]) -> Iterator[str]:
    cases = defaultdict(list)
    for row in rows:
        for name, result in row["results"].items():
            if "message" in result and (result["status"] != "unavailable" or name == "ours"):
                cases[name, result["status"], " ".join(result["message"].split())[:140]].append(row["name"])
    for (name, status, message), names in list(cases.items())[:12]:
        others = f" and {len(names) - 1} more" if len(names) > 1 else ""
        yield f"{name} {status} in {names[0]}{others}: {message}"


def _kernels(rows: Sequence[Row]) -> Iterator[str]:
    for row in rows:
        for name, result in row["results"].items():
            if "kernels" in result:
                yield f"{row['name']}: {name}, {tables.number(result['gpu_us'])} us"
                yield from (f"{k['us']:12.1f} us {k['launches']:5} x {k['name']}" for k in result["kernels"])


def _lines(document: Mapping[str, Any], every_case: bool, kernels: bool) -> Iterator[str]:
    yield tables.provenance(document)
    if "startup" in document:
        yield tables.as_text(tables.startup_table(document["startup"]))
        yield from (result["message"] for result in document["startup"].values() if "message" in result)
        return
    rows = document["cases"]
    if kernels:
        yield from _kernels(rows)
    yield from _problems(rows)
    if "everywhere" in document:
        if every_case:
            yield tables.as_text(tables.case_table(rows))
        for verdict in document["everywhere"]:
            yield f"\n{'met' if verdict['met'] else 'MISSED'}: {verdict['target']}: {verdict['outcome']}"
            worst = verdict["worst"][: 2 if verdict["met"] else None]
            yield from (f"{tables.number(case['value']):>8}  {case['name']}" for case in worst)
        return
    for table, title in TITLES.items():
        if own := [row for row in rows if row["table"] == table]:
            yield f"\n{title} (microseconds, targets in brackets)\n{tables.as_text(tables.case_table(own))}"
    yield f"\n{tables.tally(rows)}"


def summary(document: Mapping[str, Any], every_case: bool = False, kernels: bool = False) -> str:
    return "\n".join(_lines(document, every_case, kernels))
