"""What compare() found, and its text."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy
from torch.nn import Module

from tritongrad._core.table import format_table
from tritongrad._tools.compare.advice import Turn, by_class
from tritongrad._tools.compare.probes import Trace
from tritongrad._tools.compare.step import AS_WRITTEN, TORCH, WHOLE_STEP, Step, Variant
from tritongrad._tools.timing import speedup


@dataclass(eq=False)
class Comparison:
    """The report of `compare`. Print it, or act on its attributes. It holds no tensor and no Module."""

    modules: tuple[str, ...]
    """The submodules to patch, by the names that `get_submodule` takes. The model's own is ""."""
    whole_step: bool
    """Whether the advice is to compute the loss inside `enabled()` instead."""
    speedup: float
    """torch's time over that after following the advice."""
    gradient_error: float
    """How far the gradients differ from torch's, relative to their norm."""
    advice: str
    """The last sentence of the report."""
    _text: str

    def __repr__(self) -> str:
        return self._text


def _first_rows(headings: Sequence[str], rows: Sequence[Sequence[object]], most: int = 15) -> str:
    return format_table(headings, rows[:most]) + f"\nand {len(rows) - most} more" * (len(rows) > most) if rows else ""


def _ms(seconds: float) -> str:
    return f"{seconds * 1e3:.{0 if seconds >= 0.1 else 1 if seconds >= 0.01 else 2}f}"


def _starred(names: Sequence[str]) -> str:
    """Names that differ only in their numbers are written once, with a star."""
    stems: dict[str, str] = {}
    for name in names:
        stem = re.sub(r"\b\d+\b", "*", name)
        stems[stem] = stem if stem in stems else name or "(the model)"
    return ", ".join(stems.values())


def totals(turns: Sequence[Turn], peaks: Mapping[Variant, int], error: float, worst: str, cold_seconds: float) -> str:
    rows = []
    for name, variant in (("torch", TORCH), ("enabled()", WHOLE_STEP)):
        low, median, high = numpy.quantile([turn[variant] for turn in turns], (0.25, 0.5, 0.75))
        rows.append((name, _ms(median), f"{_ms(low)} to {_ms(high)}", f"{peaks[variant] / 2**20:.1f}"))
    lines = [
        format_table(("step", "ms", "middle half", "peak MiB"), rows),
        f"Inside enabled() it runs at {speedup(turns, TORCH, WHOLE_STEP):.2f}x torch's speed, over {len(turns)} turns.",
        f"The gradients differ by {error:.1e} of their norm, most in {worst}." if error else "The gradients are equal.",
        f"Compiling and warming up took {max(cold_seconds - median, 0):.1f} s.",
    ]
    return "\n".join(lines)


def budget(calls: int, max_calls: int, max_seconds: float, ran_out: bool) -> str:
    text = f"The loss was called {calls} times. The budget was {max_calls} calls and {max_seconds:g} s of timing."
    return text + "\nIt ran out, so a small gain may have been missed. Raise max_calls or max_seconds." * ran_out


def tables(model: Module, trace: Trace) -> list[str]:
    """The calls by line, the calls by submodule, and the costliest backward nodes that are not ours."""
    counts = Counter(site._replace(module=None) for site in trace.sites.elements())
    ranked = sorted(counts, key=lambda site: (not site.taken, -counts[site]))
    lines = [(site.line, site.op, counts[site], site.path, site.reason) for site in ranked]
    by_line = _first_rows(("line", "op", "calls", "path", "reason"), lines)
    by_line += "\nCalls inside compiled code are not listed." * trace.compiled

    def row(label: str, cls: str, names: Sequence[str | None]) -> tuple[str, str, int, int]:
        made = [site for site in trace.sites.elements() if site.module in names]
        return label, cls, len(made), sum(site.taken for site in made)

    callers = {site.module for site in trace.sites}
    modules = [row(_starred(names), cls, names) for cls, names in by_class(model, callers).items()]
    modules += [row("(outside the model)", "", [None])] if modules and None in callers else []
    costliest = sorted(trace.node_seconds.items(), key=lambda node: -sum(node[1]))[:5]
    nodes = [(name.rpartition("::")[2], len(seconds), _ms(sum(seconds))) for name, seconds in costliest]
    return [
        by_line.lstrip() or "No call reached tritongrad.",
        _first_rows(("submodule", "class", "calls", "taken"), sorted(modules, key=lambda row: -row[-1])),
        _first_rows(("backward node not reached", "count", "ms"), nodes),
    ]


def advice(step: Step, best: Variant, gain: float, hints: Mapping[str, str]) -> str:
    def target(cls: str, names: Sequence[str]) -> str:
        if len(names) > 1:
            return f"the {len(names)} {cls} modules {_starred(names)}"
        return f"the {cls} module {names[0]}" if names[0] else "the model"

    speed = f"which ran at {gain:.2f}x torch's speed"
    if best.patched:
        targets = " and ".join(target(cls, names) for cls, names in by_class(step.model, best.patched).items())
        action = f"Patch {targets} and nothing else, {speed}"
    elif best == WHOLE_STEP:
        action = f"Compute the loss inside tritongrad.enabled(), {speed}"
    elif best == AS_WRITTEN:
        action = f"Patch nothing and keep the code's own use of tritongrad, {speed}"
    else:
        how = ' with tritongrad.routing("never")' if step.uses_tritongrad else ""
        action = f"Leave tritongrad off{how}, since no gain stood clear of the noise"
    return "; ".join([action, *(f"{hint} at {line}" for hint, line in hints.items())]) + "."
