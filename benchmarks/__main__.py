"""The command line: `python -m benchmarks COMMAND`."""

import argparse
import os
import re
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from benchmarks import changing, pages, report, results, startup
from benchmarks.case import TABLES
from benchmarks.checking import OURS
from benchmarks.runner import Runner
from benchmarks.worker import Suite

PEERS = [name for name in results.PROVIDERS if name not in OURS]
GPU_TABLES = [table for table in TABLES if table != "cpu"]


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    measuring = argparse.ArgumentParser(add_help=False)
    measuring.add_argument("--toy", action="store_true", help="tiny inputs, to test the benchmark itself")
    measuring.add_argument("--out", type=Path, help="CSV file in which to replace or add the rows that are measured")
    measuring.add_argument("--workers", type=_positive, default=min(12, os.cpu_count() or 1), help="processes")
    timing = argparse.ArgumentParser(add_help=False, parents=[measuring])
    timing.add_argument("--name", type=re.compile, help="only cases whose name matches this regular expression")
    timing.add_argument("--kernels", action="store_true", help="print the time of each of our kernels")
    timing.add_argument("--wall-only", action="store_true", help="skip the profiler: no GPU times and no floors")
    timing.add_argument("--always", action="store_true", help='also time ours under routing("always")')
    timing.add_argument("--limit", type=float, default=60, help="seconds that a peer gets for a case")

    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser("run", parents=[timing], help="the tables, beside every peer")
    run.add_argument("--table", nargs="+", choices=TABLES, default=GPU_TABLES, help="default: all but cpu")
    run.add_argument("--peer", nargs="*", choices=PEERS, default=PEERS)
    sweep = commands.add_parser("sweep", parents=[timing], help="random cases, beside eager")
    sweep.add_argument("--count", type=_positive, default=232)
    sweep.add_argument("--seed", type=int, default=0)
    for command, seconds in ((run, 0.2), (sweep, 0.06)):
        command.add_argument("--seconds", type=float, default=seconds, help="of timing, per case and provider")
    first_calls = commands.add_parser("startup", parents=[measuring], help="import time and first-call time")
    first_calls.add_argument("--op", nargs="+", choices=startup.CALLS, default=list(startup.CALLS))
    lengths = commands.add_parser("changing", parents=[measuring], help="steps with a new length each time")
    lengths.add_argument("--name", type=re.compile, default="", help="only cases that match this regular expression")
    write = commands.add_parser("report", help="rewrite the pages' tables and the chart from the results")
    write.add_argument("--results", type=Path, default=results.COMMITTED)
    write.add_argument("--root", type=Path, default=pages.ROOT, help="the checkout whose pages are rewritten")
    return parser


def _device(toy: bool) -> str:
    if torch.cuda.is_available():
        return "cuda"
    if not toy:
        sys.exit("This needs a GPU. Without one, pass --toy or use `run --table cpu`.")
    return "cpu"


def _measure(args: argparse.Namespace) -> int:
    if args.command == "sweep":
        suite = Suite(_device(args.toy), args.toy, args.seconds, args.count, args.seed)
        cases, peers = suite.cases(), ["eager"]
    else:
        if "cpu" in args.table and len(args.table) > 1:
            sys.exit("The cpu table runs on another device, so run it on its own.")
        suite = Suite("cpu" if "cpu" in args.table else _device(args.toy), args.toy, args.seconds)
        cases, peers = [case for case in suite.cases() if case.table in args.table], args.peer
    cases = [case for case in cases if not args.name or args.name.search(case.name)]
    if not cases:
        sys.exit("No case matches.")

    setup = results.setup(suite.device, suite.toy)
    runner = Runner(suite, cases, peers + ["always"] * args.always, args.limit)
    measured = runner.measured
    try:
        runner.run(args.workers, not args.wall_only)
    finally:
        # A case that was not timed, since it failed, lacks transformers or was cut off, keeps the row that it has.
        timed = [case for case in cases if "wall_us" in measured[case.name].get("ours", {})]
        rows = [results.as_row(case, measured[case.name], runner.bandwidth) | setup for case in timed]
        if args.out:
            results.update(args.out, rows)
        print(report.summary(rows, measured, args.kernels), flush=True)
    statuses = {result["status"] for case in measured.values() for name, result in case.items() if name in OURS}
    return int(not statuses <= {"ok", "unavailable"})


def main(argv: Sequence[str] | None = None) -> int:
    """The exit status is 1 if a result of ours is wrong or missing. Being slower is no failure."""
    args = _parser().parse_args(argv)
    if args.command == "report":
        pages.write_all(results.read(args.results), args.root)
    elif args.command == "startup":
        rows = startup.measure_startup(args.op, _device(args.toy), args.toy, args.workers)
        if args.out:
            results.update(args.out, rows)
        print(report.startup_table(rows))
    elif args.command == "changing":
        cases = list(filter(args.name.search, changing.CASES)) or sys.exit("No case matches.")
        rows = changing.measure_changing(cases, _device(args.toy), args.toy, args.workers)
        if args.out:
            results.update(args.out, rows)
        print(report.changing_table(rows))
    else:
        return _measure(args)
    return 0


if __name__ == "__main__":
    # A run that is told to stop still saves and prints what it has.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    sys.exit(main())
