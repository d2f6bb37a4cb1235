"""What compare() found, and its text."""

import re
import statistics
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from torch.nn import Module

from tritongrad._comparison.advice import Choice
from tritongrad._comparison.gradients import Difference
from tritongrad._comparison.scouting import Findings
from tritongrad._comparison.sites import Site, Sites, by_class
from tritongrad._comparison.step import AS_WRITTEN, TORCH, WHOLE_STEP, Side
from tritongrad._comparison.turns import speedup

_MOST_LINES, _MOST_NODES = 15, 5
_PATTERNS = {"knn": "the search of a cdist", "linear_scan": "the loop"}


class Measurements(NamedTuple):
    seconds: Mapping[Side, Sequence[float]]
    peak_bytes: Mapping[Side, int]
    gradients: Difference
    first_seconds: float
    """Of the first step under the switch."""
    sites: Sites
    nodes: Mapping[str, Sequence[float]]


class Comparison:
    """The report of `compare`. Print it, or act on its attributes. It holds no tensor and no Module."""

    def __init__(self, model: Module, measured: Measurements, findings: Findings, choice: Choice) -> None:
        self.modules: tuple[str, ...] = choice.side.modules
        """The submodules to patch, by the names that `get_submodule` takes. The model's own is ""."""
        self.whole_step: bool = choice.side.whole_step
        """Whether the advice is to compute the loss inside `enabled()` instead."""
        self.speedup: float = choice.speedup
        """torch's time over that after following the advice."""
        self.gradient_error: float = measured.gradients.relative
        """How far the gradients differ from torch's, relative to their norm."""
        self.advice: str = _advice(model, choice, findings)
        """The last sentence of the report."""
        sites = measured.sites
        parts = _totals(measured), _lines(sites), _holders(model, sites.counts), _nodes(measured.nodes), self.advice
        self._text = "\n\n".join(filter(None, parts))

    def __repr__(self) -> str:
        return self._text


def _table(headings: Sequence[str], rows: Iterable[Sequence[object]], most: int | None = None) -> str:
    """Empty if there are no rows."""
    body = [list(map(str, row)) for row in rows]
    shown = [headings, *body[:most]]
    widths = [max(map(len, column)) for column in zip(*shown, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in shown]
    if hidden := len(body) - len(body[:most]):
        lines.append(f"and {hidden} more")
    return "\n".join(lines) if body else ""


def _ms(seconds: float) -> str:
    return f"{seconds * 1e3:.{0 if seconds >= 0.1 else 1 if seconds >= 0.01 else 2}f}"


def _totals(measured: Measurements) -> str:
    rows = []
    for name, side in (("torch", TORCH), ("enabled()", WHOLE_STEP)):
        low, median, high = map(_ms, statistics.quantiles(measured.seconds[side], method="inclusive"))
        rows.append((name, median, f"{low} to {high}", f"{measured.peak_bytes[side] / 2**20:.1f}"))
    theirs, ours = measured.seconds[TORCH], measured.seconds[WHOLE_STEP]
    error, name = measured.gradients
    lines = [
        _table(("step", "ms", "middle half", "peak MiB"), rows),
        f"Inside enabled() it runs at {speedup(theirs, ours):.2f}x torch's speed, over {len(ours)} turns.",
        f"The gradients differ by {error:.1e} of their norm, most in {name}." if error else "The gradients are equal.",
        f"Compiling and warming up took {max(measured.first_seconds - statistics.median(ours), 0):.1f} s.",
    ]
    return "\n".join(lines)


def _lines(sites: Sites) -> str:
    counts: Counter[Site] = Counter()
    for site, count in sites.counts.items():
        counts[site._replace(holder=None)] += count
    ranked = sorted(counts, key=lambda site: (not site.taken, -counts[site]))
    rows = ((site.line, site.op, counts[site], site.path, site.reason) for site in ranked)
    table = _table(("line", "op", "calls", "path", "reason"), rows, _MOST_LINES)
    if sites.compiled:
        return f"{table}\nCalls inside compiled code are not listed.".lstrip()
    return table or "No call reached tritongrad."


def _starred(names: Sequence[str]) -> str:
    """Names that differ only in their numbers are written once, with a star."""
    stems: dict[str, str] = {}
    for name in names:
        stem = re.sub(r"\b\d+\b", "*", name)
        stems[stem] = stem if stem in stems else name or "(the model)"
    return ", ".join(stems.values())


def _holders(model: Module, sites: Counter[Site]) -> str:
    def row(label: str, kind: str, names: Sequence[str | None]) -> tuple[str, str, int, int]:
        held = [(site, count) for site, count in sites.items() if site.holder in names]
        return label, kind, sum(count for _, count in held), sum(count for site, count in held if site.taken)

    holders = {site.holder for site in sites}
    rows = [row(_starred(names), kind, names) for kind, names in by_class(model, holders).items()]
    rows += [row("(outside the model)", "", [None])] if rows and None in holders else []
    rows.sort(key=lambda row: -row[-1])
    return _table(("submodule", "class", "calls", "taken"), rows, _MOST_LINES)


def _nodes(nodes: Mapping[str, Sequence[float]]) -> str:
    costliest = sorted(nodes, key=lambda name: -sum(nodes[name]))[:_MOST_NODES]
    rows = ((name.rpartition("::")[2], len(nodes[name]), _ms(sum(nodes[name]))) for name in costliest)
    return _table(("backward node not reached", "count", "ms"), rows)


def _targets(kind: str, names: Sequence[str]) -> str:
    if len(names) > 1:
        return f"the {len(names)} {kind} modules {_starred(names)}"
    return f"the {kind} module {names[0]}" if names[0] else "the model"


def _advice(model: Module, choice: Choice, findings: Findings) -> str:
    side, gain = choice.side, f"which ran at {choice.speedup:.2f}x torch's speed"
    if side.modules:
        targets = " and ".join(_targets(kind, names) for kind, names in by_class(model, side.modules).items())
        action = f"Patch {targets} and nothing else, {gain}"
    elif side == WHOLE_STEP:
        action = f"Compute the loss inside tritongrad.enabled(), {gain}"
    elif side == AS_WRITTEN:
        action = f"Patch nothing and keep the code's own use of tritongrad, {gain}"
    else:
        how = ' with tritongrad.routing("never")' if findings.calls_us else ""
        action = f"Leave tritongrad off{how}, since no gain stood clear of the noise"
    hints = [f"tritongrad.{op} could replace {_PATTERNS[op]} at {line}" for op, line in findings.patterns.items()]
    return "; ".join([action, *hints]) + "."
