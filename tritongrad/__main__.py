"""Report the environment, check every op against float64 and, on a GPU, time a few beside torch."""

import argparse
import functools
import importlib.util
import os
import platform
import sys
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from tritongrad import __version__, _demo, _ops, _selfcheck
from tritongrad._launch import compiler

say = functools.partial(print, flush=True)


def _introduce() -> torch.device:
    """Choose the device, and say what will run on it."""
    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"  # before Triton is imported
    on_gpu = torch.cuda.is_available() and not compiler.interpreting()
    device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
    triton = importlib.import_module("triton").__version__ if importlib.util.find_spec("triton") else None

    say(
        f"tritongrad {__version__}, torch {torch.__version__}, Triton {triton or '(not installed)'}, "
        f"Python {platform.python_version()}"
    )
    say(f"Device: {torch.cuda.get_device_name(device) if on_gpu else 'the CPU'}")
    if not compiler.has_kernels(device):
        why = "This Triton cannot run the kernels here" if triton else "Triton is not installed"
        say(f"{why}. Views use the portable backend; scans and distances are torch's own.")
    elif not on_gpu:
        why = "TRITON_INTERPRET is set" if torch.cuda.is_available() else "There is no GPU"
        say(f"{why}, so the kernels run in Triton's interpreter. That checks results, and says nothing of speed.")
    else:
        say("Each kernel compiles on first use, so the first run is the slowest.")
    return device


def _verdict(checks: Mapping[str, Future[_selfcheck.Check]], path: str) -> str:
    """The rest of an op's row, from its check in each layout. It ends in "ok" if they all passed."""
    try:
        results = {layout: check.result() for layout, check in checks.items()}
    except Exception as error:  # such as an illegal access, after which every later check fails too
        return f"ERROR {type(error).__name__}: {str(error).strip().partition(os.linesep)[0]}"
    paths = set().union(*(result.paths for result in results.values()))
    output, gradient = (max(errors) for errors in zip(*(result[1:] for result in results.values()), strict=True))
    wrong = [layout for layout, result in results.items() if max(result[1:]) > _selfcheck.TOLERANCE]
    verdict = (
        f"MISMATCH ({', '.join(wrong)})" if wrong else "ok" if paths == {path} else f"WRONG PATH (expected {path})"
    )
    return f"{'+'.join(sorted(paths)):9} {output:8.1e} {gradient:9.1e}  {verdict}"


def _check_all(device: torch.device) -> list[str]:
    """Print a row for each op, and return the ops that failed."""
    view_path, other_path = ("triton", "triton") if compiler.has_kernels(device) else ("portable", "torch")
    cases = [(op, view_path if op in _ops.VIEWS else other_path) for op in _ops.OPS]
    say(f"\nRelative error of fp32 against float64 (at most {_selfcheck.TOLERANCE:.0e})")
    say(f"The worst over these inputs and incoming gradients: {', '.join(_selfcheck.LAYOUTS)}\n")
    say(f"{'':7} {'op':17} {'path':9} {'output':>8} {'gradient':>9}")
    failed = []
    # Nearly all the time goes to compiling, much of which releases the GIL.
    threads = ThreadPoolExecutor(8 if device.type == "cuda" else 1)
    try:
        started = [
            {
                name: threads.submit(_selfcheck.check, case, layout, device)
                for name, layout in _selfcheck.LAYOUTS.items()
            }
            for case, _ in cases
        ]
        for number, ((case, path), checks) in enumerate(zip(cases, started, strict=True), 1):
            say(f"[{number:2}/{len(cases)}] {case.function.op_name:17}", end=" ")
            say(verdict := _verdict(checks, path))
            if not verdict.endswith("  ok"):
                failed.append(case.function.op_name)
    finally:
        threads.shutdown(cancel_futures=True)
    return failed


def _compare_all(device: torch.device) -> None:
    say("\nForward plus backward in fp32: wall time, and peak memory above the inputs and incoming gradients\n")
    say(f"{'':5} {'case':36} {'torch ms':>9} {'ours ms':>8} {'speed-up':>9} {'torch MiB':>10} {'ours MiB':>9}")
    for number, (case, note) in enumerate(_demo.TIMED, 1):
        shapes = ", ".join("x".join(map(str, shape)) for shape in case.shapes)
        say(f"[{number}/{len(_demo.TIMED)}] {f'{case.function.op_name} {shapes} {note}':36}", end=" ")
        try:
            stock, ours = _demo.compare(case, device)
        except torch.OutOfMemoryError:
            say("skipped: not enough free GPU memory")
            continue
        say(
            f"{stock.seconds * 1e3:9.2f} {ours.seconds * 1e3:8.2f} {stock.seconds / ours.seconds:8.1f}x "
            f"{stock.peak_bytes / 2**20:10.0f} {ours.peak_bytes / 2**20:9.0f}"
        )


def main() -> int:
    device = _introduce()
    if failed := _check_all(device):
        say(f"\nFAILED: {', '.join(failed)}")
        return 1
    if device.type == "cuda" and compiler.has_kernels(device):
        _compare_all(device)
    say("\nAll checks passed.")
    return 0


if __name__ == "__main__":
    argparse.ArgumentParser("python -m tritongrad", description=__doc__).parse_args()
    sys.exit(main())
