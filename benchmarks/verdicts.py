"""Judges measurements against their targets. Anything that was not measured counts as missed."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from benchmarks.case import MIB, SCANS_AND_DISTANCES

Row = dict[str, Any]

# The allocator's smallest block: a smaller difference in requested bytes takes no more memory.
_BLOCK = 512


def measured(row: Row, contender: str, quantity: str) -> Any:
    return row["results"].get(contender, {}).get(quantity)


def _ratio(numerator: float | None, denominator: float | None) -> float | None:
    return round(numerator / denominator, 4) if numerator is not None and denominator else None


def derive(row: Row, rows: Mapping[str, Row], bandwidth: float | None) -> None:
    """Fills in a row's lead, floor, floor ratio and growth, and which of its targets it meets."""
    wall, peak = measured(row, "ours", "wall_us"), measured(row, "ours", "peak_bytes")
    rivals = [(time, name) for name in row["rivals"] if (time := measured(row, name, "wall_us"))]
    fastest, row["fastest_peer"] = min(rivals, default=(None, None))
    row["lead"] = _ratio(fastest, wall)
    row["floor_us"] = _ratio(measured(row, "ours", "least_bytes"), bandwidth and bandwidth / 1e6)
    # Wall time is an upper bound on GPU time, so it can stand in without flattering us.
    row["floor_ratio"] = _ratio(measured(row, "ours", "gpu_us") or wall, row["floor_us"])
    row["peak_mib"] = _ratio(peak, MIB)
    if twin := rows.get(row["smaller_twin"]):
        row["size_growth"] = _ratio(row["bytes"], twin["bytes"])
        row["growth"] = _ratio(wall, measured(twin, "ours", "wall_us"))
        row["memory_growth"] = _ratio(peak, measured(twin, "ours", "peak_bytes"))

    def meets(name: str, target: float) -> bool:
        value = row.get(name)
        if value is None or measured(row, "ours", "status") != "ok":
            return False
        return value >= target if name == "lead" else value <= target

    row["met"] = {name: meets(name, target) for name, target in row["targets"].items()}


def _time_over_allowance(row: Row) -> float | None:
    eager = measured(row, "eager", "wall_us")
    return _ratio(measured(row, "ours", "wall_us"), eager and 1.1 * eager + 80)


def _memory_over_allowance(row: Row) -> float | None:
    eager = measured(row, "eager", "peak_bytes")
    allowance = None if eager is None else eager + _BLOCK + row["bytes"] * row["fused"]
    return _ratio(measured(row, "ours", "peak_bytes"), allowance)


def _every(target: str, rows: Sequence[Row], score: Callable[[Row], float | None], limit: float) -> dict[str, Any]:
    scored = [(value, row["name"]) for row in rows if (value := score(row)) is not None]
    scored.sort(reverse=True)
    failing = sum(value > limit for value, _ in scored) + len(rows) - len(scored)
    return {
        "target": target,
        "met": bool(rows) and not failing,
        "outcome": f"{len(rows) - failing} of {len(rows)} cases"
        + f", {len(rows) - len(scored)} not measured" * (len(scored) < len(rows)),
        "worst": [{"name": name, "value": value} for value, name in scored[:8]],
    }


def _mean_lead(rows: Sequence[Row]) -> dict[str, Any]:
    leads = sorted((row["lead"], row["name"]) for row in rows if row["lead"])
    mean = statistics.geometric_mean(lead for lead, _ in leads) if leads else 0
    return {
        "target": "From 16 MiB, scans and distances lead eager by a geometric mean of 3 or more",
        "met": mean >= 3 and len(leads) == len(rows),
        "outcome": f"{mean:.2f} over {len(leads)} of {len(rows)} cases",
        "worst": [{"name": name, "value": lead} for lead, name in leads[:8]],
    }


def everywhere(rows: Sequence[Row]) -> list[dict[str, Any]]:
    """The sweep's targets, each with its worst cases."""
    large = [row for row in rows if row["bytes"] >= 64 * MIB and row["memory_bound"]]
    twins = [row for row in rows if "size_growth" in row]
    right = [row for row in rows if measured(row, "ours", "status") == "ok"]

    def per_tenfold(quantity: str) -> Callable[[Row], float | None]:
        return lambda row: _ratio(row[quantity], row["size_growth"] / 10)

    return [
        {
            "target": "Every result is right",
            "met": len(right) == len(rows),
            "outcome": f"{len(right)} of {len(rows)} cases",
            "worst": [],
        },
        _every("Wall time over (1.1 x eager's + 80 us) is at most 1", rows, _time_over_allowance, 1),
        _every(
            "Peak memory over eager's (plus one input, for fused views) is at most 1", rows, _memory_over_allowance, 1
        ),
        _every("From 64 MiB, the floor ratio of memory-bound cases is at most 2", large, lambda r: r["floor_ratio"], 2),
        _mean_lead([row for row in rows if row["bytes"] >= 16 * MIB and row["op"] in SCANS_AND_DISTANCES]),
        _every("Ten times the elements takes at most 11 times the time", twins, per_tenfold("growth"), 11),
        _every("Ten times the elements takes at most 11 times the memory", twins, per_tenfold("memory_growth"), 11),
    ]
