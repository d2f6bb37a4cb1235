"""The command line: `python -m benchmarks COMMAND`."""

import argparse
import json
import os
import re
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from benchmarks import report, results, startup
from benchmarks.registry import TITLES
from benchmarks.runner import Runner
from benchmarks.suite import Suite
from benchmarks.summary import summary
from benchmarks.verdicts import measured

PEERS = ("eager", "rewritten", "compile", "flaggems")
GPU_TABLES = [table for table in TITLES if table != "cpu"]


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    measuring = argparse.ArgumentParser(add_help=False)
    measuring.add_argument("--toy", action="store_true", help="tiny inputs, to test the benchmark itself")
    measuring.add_argument("--out", type=Path, help="JSON file to write; a full run defaults to benchmarks/results/")
    measuring.add_argument("--workers", type=_positive, default=min(12, os.cpu_count() or 1), help="processes")
    showing = argparse.ArgumentParser(add_help=False)
    showing.add_argument("--name", type=re.compile, help="only cases whose name matches this regular expression")
    showing.add_argument("--kernels", action="store_true", help="print the time of each kernel")
    timing = argparse.ArgumentParser(add_help=False, parents=[measuring, showing])
    timing.add_argument("--always", action="store_true", help='also time ours under routing("always")')
    timing.add_argument("--seconds", type=float, help="of timing, per case and contender")
    timing.add_argument("--limit", type=float, default=40, help="seconds that a peer gets for a case")

    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser("run", parents=[timing], help="the tables, beside every peer")
    run.add_argument("--table", nargs="+", choices=TITLES, default=GPU_TABLES, help="default: all but cpu")
    run.add_argument("--peer", nargs="*", choices=PEERS, default=PEERS)
    sweep = commands.add_parser("sweep", parents=[timing], help="random cases, beside eager")
    sweep.add_argument("--count", type=_positive, default=232)
    sweep.add_argument("--seed", type=int, default=0)
    first_calls = commands.add_parser("startup", parents=[measuring], help="import time and first-call time")
    first_calls.add_argument("--op", nargs="+", choices=startup.CALLS, default=list(startup.CALLS))
    show = commands.add_parser("show", parents=[showing], help="print a results file, with every case")
    show.add_argument("file", type=Path)
    write = commands.add_parser("report", help="rewrite the tables and the chart in docs/ from the results")
    write.add_argument("--results", type=Path, default=results.DIRECTORY)
    write.add_argument("--docs", type=Path, default=report.DOCS)
    return parser


def _device(toy: bool) -> str:
    if torch.cuda.is_available():
        return "cuda"
    if not toy:
        sys.exit("This needs a GPU. Without one, pass --toy or use `run --table cpu`.")
    return "cpu"


def _destination(args: argparse.Namespace, name: str, full: bool) -> Path | None:
    """Only a full run may replace the committed results unasked."""
    return args.out or (results.DIRECTORY / f"{name}.json" if full and not args.toy else None)


def _measure(args: argparse.Namespace) -> int:
    seconds = args.seconds if args.seconds is not None else 0.06 if args.command == "sweep" else Suite.seconds
    if args.command == "sweep":
        suite = Suite(_device(args.toy), args.toy, seconds, args.count, args.seed)
        cases, peers = suite.cases(), ["eager"]
        name, full = "sweep", args.count >= 200
    else:
        on_cpu = "cpu" in args.table
        if on_cpu and len(args.table) > 1:
            sys.exit("The cpu table runs on another device, so run it on its own.")
        suite = Suite("cpu" if on_cpu else _device(args.toy), args.toy, seconds)
        cases, peers = [case for case in suite.cases() if case.table in args.table], list(args.peer)
        name, full = "cpu" if on_cpu else "tables", (on_cpu or args.table == GPU_TABLES) and set(peers) == set(PEERS)
    cases = [case for case in cases if not args.name or args.name.search(case.name)]
    if not cases:
        sys.exit("No case matches.")

    collected = results.Results(suite, cases, _destination(args, name, full and not args.name))
    try:
        Runner(suite, collected, args.limit).run(cases, peers + ["always"] * args.always, args.workers)
    finally:
        print(summary(collected.document, every_case=bool(args.name), kernels=args.kernels), flush=True)
    # A missed target is a finding. A wrong or missing result of ours is a failure.
    return any(measured(row, "ours", "status") not in ("ok", "unavailable") for row in collected.document["cases"])


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    if args.command == "report":
        report.write_report(args.results, args.docs)
    elif args.command == "show":
        document = json.loads(args.file.read_text())
        document["cases"] = [row for row in document.get("cases", ()) if not args.name or args.name.search(row["name"])]
        print(summary(document, every_case=True, kernels=args.kernels))
    elif args.command == "startup":
        document = startup.measure_startup(args.op, _device(args.toy), args.toy, args.workers)
        if path := _destination(args, "startup", args.op == list(startup.CALLS)):
            results.write(path, document)
        print(summary(document))
        return any("message" in result for result in document["startup"].values())
    else:
        return _measure(args)
    return 0


if __name__ == "__main__":
    # A run that is told to stop still saves and prints what it has.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    sys.exit(int(main()))
