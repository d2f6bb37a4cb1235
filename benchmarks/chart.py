"""One chart of every case's lead."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from benchmarks.registry import TITLES
from benchmarks.verdicts import measured

_FASTER, _SLOWER = "#2a7ab0", "#d1662b"
_COLUMNS = (("core",), ("more", "views", "steps", "cpu"))


def _draw_table(axes: Any, title: str, rows: list[dict[str, Any]], limits: tuple[float, float]) -> None:
    leads = [row["lead"] for row in rows]
    # Bars grow from 1, so a loss points left.
    axes.barh(
        range(len(rows)), [x - 1 for x in leads], 0.7, left=1, color=[_FASTER if x >= 1 else _SLOWER for x in leads]
    )
    for position, lead in enumerate(leads):
        label = f"{lead:.0f}x" if lead >= 10 else f"{lead:.1f}x" if lead >= 2 else f"{lead:.2f}x"
        axes.text(max(lead, 1) * 1.08, position, label, va="center", fontsize=9)
    over_eager = all(list(row["rivals"]) == ["eager"] for row in rows)
    axes.set_title(
        f"{title}\nover {'eager' if over_eager else 'the fastest peer'}", loc="left", fontsize=11, weight="bold"
    )
    axes.set_yticks(range(len(rows)), [row["name"] for row in rows], fontsize=9)
    axes.set(xscale="log", xlim=limits, ylim=(len(rows) - 0.4, -0.6))
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.minorticks_off()
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right", "left"]].set_visible(False)


def draw_chart(document: Mapping[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    rows = [row for row in document["cases"] if row["lead"] and measured(row, "ours", "status") == "ok"]
    if not rows:
        raise ValueError("no case has a lead to draw")
    limits = (min(0.6, *(row["lead"] * 0.8 for row in rows)), max(4, *(row["lead"] * 3 for row in rows)))
    by_table = {table: [row for row in rows if row["table"] == table] for table in TITLES}
    columns = [filled for column in _COLUMNS if (filled := [table for table in column if by_table[table]])]
    lines = max(sum(len(by_table[table]) + 4 for table in column) for column in columns)

    figure = Figure(figsize=(6.5 * len(columns), 0.8 + 0.23 * lines), layout="constrained")
    for panel, column in zip(figure.subfigures(1, len(columns), squeeze=False)[0], columns, strict=True):
        heights = [len(by_table[table]) for table in column]
        for axes, table in zip(
            panel.subplots(len(column), height_ratios=heights, squeeze=False)[:, 0], column, strict=True
        ):
            _draw_table(axes, TITLES[table], by_table[table], limits)
    toy = " (toy sizes)" if document["suite"]["toy"] else ""
    figure.suptitle(
        f"Speed-up of forward plus backward, wall time\n{document['card']}, torch {document['versions']['torch']}{toy}"
    )
    figure.savefig(path, dpi=110)
