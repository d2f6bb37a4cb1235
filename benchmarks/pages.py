"""The generated parts of docs/benchmarks.md, its chart, and the full tables beside the results."""

import re
import statistics
from collections.abc import Sequence
from pathlib import Path

from benchmarks import report
from benchmarks.case import MIB, TABLES
from benchmarks.per_sample import CONTROL
from benchmarks.report import case_line, grouped, lead, markdown, op_of, ratio_in, rounded, value_in
from benchmarks.results import Row

ROOT = Path(__file__).parents[1]
PAGES = "docs/benchmarks.md", "benchmarks/results/README.md"
CHART = "docs/speedup.png"
FEATURED = [
    "selective_scan 8x1536x2048 bf16",
    "selective_scan 128x768x197 bf16",
    "linear_scan 8x1536x4096 last dim",
    "linear_scan 16x4096x1024 dim 1",
    "minGRU 16x1024x512 as one linear_scan",
    "cummax 8192x8192 last dim",
    "cumsum 8192x8192 last dim",
    "logcumsumexp 8192x8192 last dim",
    "knn a million in a cube, k=1, forward",
    "knn a million in a cube, k=16, forward",
    "farthest_points 2048 of each of 16x8192",
    "point clouds 16x4096x3 with chamfer",
    "knn 32768x64, k=16",
    "cdist 8192x128",
    "cdist 2048x128 p=1",
    "stack of x[:, t] 64x512x2048",
]
_FASTER, _SLOWER = "#2a7ab0", "#d1662b"


def _with_leads(rows: Sequence[Row]) -> dict[str, list[Row]]:
    """Under the title of each table, its cases that have a peer, from the worst to the best."""
    named = [row for row in rows if lead(row) > 0 and not row["seed"] and not row["name"].endswith(CONTROL)]
    tables = grouped(sorted(named, key=lead), lambda row: row["table"])
    return {title: tables[table] for table, title in TABLES.items() if table in tables}


def _overview(rows: Sequence[Row]) -> str:
    return markdown(
        [
            {
                "Lead": title,
                "Cases": str(len(own)),
                "Geometric mean": rounded(statistics.geometric_mean(map(lead, own))),
            }
            | {"Best": rounded(lead(own[-1])), "Worst": rounded(lead(own[0])), "The worst case": own[0]["name"]}
            for title, own in _with_leads(rows).items()
        ]
    )


def _featured(rows: Sequence[Row]) -> str:
    by_name, lines = {row["name"]: row for row in rows}, []
    for row in [by_name[name] for name in FEATURED if name in by_name]:
        line, peer = case_line(row, "Case"), report.HEADINGS[report.fastest_peer(row)]
        lines.append({"Case": row["name"], "Ours": line["Ours"], "Fastest peer": peer, "Its time": line[peer]})
        lines[-1] |= {heading: line[heading] for heading in ("Lead", "GPU", "Eager", "MiB", "Eager MiB")}
    return markdown(lines)


def _losses(rows: Sequence[Row]) -> str:
    timed = sorted((row for row in rows if lead(row) > 0), key=lead)
    slower, much_slower = (sum(lead(row) < limit for row in timed) for limit in (1, 0.9))
    text = f"Of {len(timed)} cases with a lead, it is under 1 in {slower} and under 0.9 in {much_slower}."
    text += "".join(f"\nOurs is wrong in `{row['name']}`." for row in rows if row["ours_us"] == "wrong")
    # A case must also use that much memory, since the size of a whole step is only a bound.
    large = [row for row in timed if int(row["bytes"]) >= 64 * MIB and not value_in(row, "ours_peak_bytes") < 64 * MIB]
    for what, over, under in (
        ("peak memory over eager's", "ours_peak_bytes", "eager_peak_bytes"),
        ("floor ratio", "gpu_us", "floor_us"),
    ):
        if ratios := [(value, row["name"]) for row in large if (value := ratio_in(row, over, under)) > 0]:
            value, name = max(ratios)
            text += f"\nFrom 64 MiB, the highest {what} is {rounded(value)}, in `{name}`."
    heading = "The worst case of the ten ops that lose most"
    worst = [case_line(own[0], heading) for own in grouped(timed, op_of).values() if lead(own[0]) < 1][:10]
    table = markdown([{key: line[key] for key in (heading, "Ours", "Eager", "Lead", "Path")} for line in worst])
    return f"{text}\n\n{table}"


def _draw_chart(rows: Sequence[Row], path: Path) -> None:
    from matplotlib.figure import Figure

    tables = _with_leads([row for row in rows if row["table"] != "cpu"])
    if not tables:
        raise ValueError("no case of the tables has a lead to draw")
    figure = Figure(figsize=(8, 1.2 + 0.34 * len(tables)), layout="constrained")
    axes = figure.subplots()
    for position, own in enumerate(tables.values()):
        leads = list(map(lead, own))
        colors = [_FASTER if value >= 1 else _SLOWER for value in leads]
        axes.scatter(
            leads, [position + (at % 3 - 1) / 6 for at in range(len(own))], 26, colors, alpha=0.8, linewidths=0
        )
    axes.set(xscale="log", ylim=(len(tables) - 0.4, -0.6), yticks=range(len(tables)), yticklabels=list(tables))
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.grid(axis="y", color="0.92")
    axes.set_axisbelow(True)
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right", "left"]].set_visible(False)
    devices = " and ".join(sorted({row["device"] for own in tables.values() for row in own}))
    figure.suptitle(f"Speed beside the fastest peer's, with a dot for each named case\n{devices}", fontsize=11)
    figure.savefig(path, dpi=110)


def filled_in(page: str, rows: Sequence[Row]) -> str:
    """The page with fresh text between each `<!-- begin NAME -->` and the `<!-- end -->` after it."""
    sections = {
        "setup": report.setup_table(rows),
        "overview": _overview(rows),
        "featured": _featured(rows),
        "tables": report.case_tables([row for row in rows if not row["seed"]]),
        "sweep": report.sweep_table(rows),
        "startup": report.startup_table(rows),
        "changing": report.changing_table(rows),
        "losses": _losses([row for row in rows if row["table"] != "changing"]),
    }
    marked = re.compile(r"(<!-- begin (\w+) -->).*?(<!-- end -->)", re.DOTALL)
    return marked.sub(lambda match: f"{match[1]}\n{sections[match[2]]}\n\n{match[3]}", page)


def write_all(rows: Sequence[Row], root: Path) -> None:
    texts = {root / page: filled_in((root / page).read_text(), rows) for page in PAGES}
    _draw_chart(rows, root / CHART)
    for page, text in texts.items():
        page.write_text(text)
