"""Report the environment, check every op against float64 and, on a GPU, time a few beside torch."""

import argparse
import importlib.util
import os
import platform
import sys

import torch

from tritongrad import __version__
from tritongrad._core import compiler
from tritongrad._tools import demo, selfcheck


def _introduce() -> torch.device:
    """Choose the device, and say what will run on it."""
    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"  # before Triton is imported
    on_gpu = torch.cuda.is_available() and not compiler.interpreting()
    device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
    triton = importlib.import_module("triton").__version__ if importlib.util.find_spec("triton") else None

    print(
        f"tritongrad {__version__}, torch {torch.__version__}, Triton {triton or '(not installed)'}, "
        f"Python {platform.python_version()}"
    )
    print(f"Device: {torch.cuda.get_device_name(device) if on_gpu else 'the CPU'}")
    if not compiler.has_kernels(device):
        why = "This Triton cannot run the kernels here" if triton else "Triton is not installed"
        print(f"{why}. Views use the portable backend; scans and distances are torch's own.")
    elif not on_gpu:
        why = "TRITON_INTERPRET is set" if torch.cuda.is_available() else "There is no GPU"
        print(f"{why}, so the kernels run in Triton's interpreter. That checks results, and says nothing of speed.")
    else:
        print("Each kernel compiles on first use, so the first run is the slowest.")
    return device


def main() -> int:
    device = _introduce()
    if failed := selfcheck.check_all(device, compiler.has_kernels(device)):
        print(f"\nFAILED: {', '.join(failed)}")
        return 1
    if device.type == "cuda" and compiler.has_kernels(device):
        demo.print_speeds(device)
    print("\nAll checks passed.")
    return 0


if __name__ == "__main__":
    argparse.ArgumentParser("python -m tritongrad", description=__doc__).parse_args()
    sys.exit(main())
