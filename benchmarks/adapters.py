"""A training step of transformers' models under `patch`, beside the same model with its loop swapped by hand.

Run `python -m benchmarks.adapters`. Mamba's swap needs mamba_ssm. With `--stock` the model's own loop is timed too,
which takes minutes and 40 GiB.
"""

import argparse
import contextlib
import functools
import gc
import importlib
import itertools
import statistics
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import tritongrad
from benchmarks.examples.huggingface import build_mamba, build_recurrent_gemma
from tritongrad._core.table import format_table
from tritongrad._tools.timing import Provider, cuda_peak_bytes, speedup, take_turns

MODELS: dict[str, Callable[..., Any]] = {
    "Mamba, 24 layers, 4x1024": functools.partial(build_mamba, batch=(4, 1024), layers=24, autocast=True),
    "Mamba, 2 layers, 8x256": functools.partial(build_mamba, batch=(8, 256), autocast=True),
    "RecurrentGemma, 3 layers, 16x512": build_recurrent_gemma,
}


def _rnn_scan(self: Any, hidden_states: Tensor, recurrent_gate: Tensor, reset: Tensor, recurrent_states: Any) -> Any:
    options = {"initial": recurrent_states, "resets": reset}
    states, last = tritongrad.linear_scan(recurrent_gate, hidden_states, 1, return_last_state=True, **options)
    return states.to(hidden_states.dtype), last


def providers(name: str, device: str, toy: bool, kernel: Callable[..., Any] | None) -> dict[str, Provider]:
    """The ways to run a step of one model. `kernel` is mamba_ssm's `selective_scan_fn`, if there is one."""
    model, tokens = MODELS[name](device, toy)
    module = sys.modules[type(model.model).__module__]

    def step() -> None:
        model(tokens).backward()
        model.zero_grad()

    @contextlib.contextmanager
    def patched() -> Iterator[None]:
        tritongrad.patch(model)
        yield
        tritongrad.unpatch(model)

    ways = {"patch": Provider(step, patched), "stock": Provider(step)}
    if name.startswith("RecurrentGemma"):
        ways["by hand"] = Provider(step, lambda: mock.patch.object(module.RecurrentGemmaRglru, "_rnn_scan", _rnn_scan))
    elif kernel:

        def scan(*args: Any, use_mambapy: bool, use_associative_scan: bool, **kwargs: Any) -> Any:
            return kernel(*args, **kwargs)

        ways["by hand"] = Provider(step, lambda: mock.patch.object(module, "mamba_selective_scan", scan))
    return ways


def rows(name: str, ways: dict[str, Provider], device: str, turns: int) -> list[tuple[str, ...]]:
    timed = list(itertools.islice(take_turns(ways, [torch.device(device)]), 1, turns + 1))  # the first may compile
    return [
        (
            name,
            way,
            f"{statistics.median(turn[way] for turn in timed) * 1e3:.1f}",
            f"{speedup(timed, way, 'patch'):.2f}",
            f"{(cuda_peak_bytes(provider) + torch.cuda.memory_allocated()) / 2**30:.2f}" if device != "cpu" else "",
        )
        for way, provider in ways.items()
    ]


def _take_mamba_ssm() -> Callable[..., Any] | None:
    """Its kernel. The package is then hidden, or transformers would use it in place of the loop and of ours."""
    kernel = None
    with contextlib.suppress(ImportError):
        kernel = importlib.import_module("mamba_ssm.ops.selective_scan_interface").selective_scan_fn
    sys.modules["mamba_ssm"] = None  # type: ignore[assignment]
    return kernel


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stock", action="store_true", help="time the model's own loop too")
    parser.add_argument("--turns", type=int, default=15)
    options, kernel, table = parser.parse_args(), _take_mamba_ssm(), []
    device = "cuda:0" if torch.cuda.is_available() else "cpu"
    for name in MODELS:
        ways = providers(name, device, device == "cpu", kernel)
        gc.collect()  # the previous model is in a cycle, and would count towards this one's peak
        table += rows(name, {way: ways[way] for way in ways if options.stock or way != "stock"}, device, options.turns)
    print(format_table(("model", "step", "ms", "over patch", "peak GiB"), table))


if __name__ == "__main__":
    main()
