"""Unmodified third-party models: in torch, inside `enabled()`, and after following the advice of `compare`."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

import tritongrad
from benchmarks import timing
from benchmarks.case import Case, Pick
from benchmarks.checking import Measured
from benchmarks.examples import graph_pooling, huggingface, neural_ode, sparse_process
from benchmarks.workload import Workload
from tritongrad._tools.timing import Provider

Build = Callable[[str, bool], tuple[Any, ...]]


def _forward(model: torch.nn.Module, *batch: torch.Tensor) -> torch.Tensor:
    return model(*batch)


def models(pick: Pick) -> Iterator[Case]:
    """A name starts with the package that the model needs."""

    def case(name: str, build: Build) -> Case:
        return Case(
            name,
            "step",
            lambda device: build(device, pick(False, True)),
            tritongrad.enabled()(_forward),
            _forward,
            elements=pick(2**28, 2**8),
            dtype=torch.bfloat16 if "bf16" in name else torch.float32,
            peers=("eager",),
            memory_bound=False,
        )

    def checkpointed(name: str, build: Build) -> Case:
        return case(f"{name} checkpointed", lambda device, toy: huggingface.checkpointed(*build(device, toy)))

    mamba, gemma = huggingface.build_mamba, huggingface.build_recurrent_gemma
    yield case("transformers Mamba 8x256", functools.partial(mamba, batch=(8, 256)))
    yield checkpointed("transformers Mamba 16x128", functools.partial(mamba, batch=(16, 128)))
    yield case("transformers RecurrentGemma 32x256 bf16", functools.partial(gemma, batch=(32, 256)))
    yield case("transformers Mamba2 2x512", huggingface.build_mamba2)
    yield checkpointed("transformers Qwen3-Next 4x2048 bf16", huggingface.build_qwen3_next)
    yield case("transformers Phi-3 4x2048 bf16", huggingface.build_phi3)
    yield checkpointed("transformers Llama 8x2048 bf16", huggingface.build_llama)
    yield case("transformers GPT-2 16x1024 bf16", huggingface.build_gpt2)
    yield case("transformers ViT 128 images bf16", huggingface.build_vit)
    yield case("torchdiffeq dopri5 32x1024x64", neural_ode.build)
    yield case("gpytorch sparse GP 4096 points, 1024 inducing", sparse_process.build)
    yield case("torch_geometric TopKPooling 256 graphs of 256", graph_pooling.build)


@contextlib.contextmanager
def _patched(modules: Sequence[torch.nn.Module]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for module in modules:
            stack.callback(tritongrad.unpatch, tritongrad.patch(module))
        yield


def time_with_advice(workload: Workload, names: Sequence[str], budget: float) -> Measured:
    """Asks `compare`, and then times afresh. The advice and its time are listed with ours."""
    model, *batch = workload.inputs
    report = tritongrad.compare(model, lambda: model(*batch))
    print(f"{workload.case.name}\n{report}\n", file=sys.stderr, flush=True)
    modules = [model.get_submodule(name) for name in report.modules]
    advised = Provider(workload.provider("ours" if report.whole_step else "eager").step, lambda: _patched(modules))
    providers = {name: workload.provider(name) for name in sorted(names, key=lambda name: name != "eager")}
    walls = timing.wall_times(providers | {"advised": advised}, workload.device, budget)

    classes = ", ".join(dict.fromkeys(type(module).__name__ for module in modules))
    advice = f"patch {classes}" if modules else "enabled()" if report.whole_step else "leave it off"
    advice += "".join(f"; see {op}" for op in ("knn", "linear_scan") if f"tritongrad.{op}" in report.advice)
    measured: Measured = {name: {"wall_us": walls[name]["wall_us"]} for name in names}
    measured.setdefault("ours", {}).update(advised_us=walls["advised"]["wall_us"], advice=advice)
    return measured
