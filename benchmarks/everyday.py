"""The ops at the sizes that real models give them. Each case gives its real shape first and its toy shape second."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from benchmarks import calls
from benchmarks.case import MIB, Case, Forward, Pick, Shape, near_one, tensor_case
from benchmarks.workload import as_sequence

BF16 = torch.bfloat16
GENERIC = "generic"
"""Ends the name of a case that comes from no particular model. A run gives the mean with and without those."""


def _repeated(case: Case, count: int) -> Case:
    """`count` independent calls in one step: a model pays autograd's hand-over once a step, not once an op."""

    def each(forward: Forward) -> Forward:
        def run(*inputs: torch.Tensor) -> list[torch.Tensor]:
            operands = len(inputs) // count
            results = [forward(*inputs[at : at + operands]) for at in range(0, len(inputs), operands)]
            return [y for result in results for y in as_sequence(result) if y.is_floating_point()]

        return run

    def inputs(device: str) -> tuple[torch.Tensor, ...]:
        return tuple(x for _ in range(count) for x in case.inputs(device))

    return replace(case, inputs=inputs, ours=each(case.ours), eager=each(case.eager), calls=count)


def _as_heads(pair: calls.Pair, heads: int) -> calls.Pair:
    """Each piece as attention takes it, so that its gradient comes back head-major."""

    def viewed(forward: Forward) -> Forward:
        return lambda x: [piece.unflatten(-1, (heads, -1)).transpose(1, 2) for piece in forward(x)]

    return viewed(pair[0]), viewed(pair[1])


def everyday(pick: Pick) -> Iterator[Case]:
    def case(op: str, use: str, real: Shape, toy: Shape, pair: calls.Pair, operands: int = 1, **fields: Any) -> Case:
        name = f"{op} {'x'.join(map(str, real))}{' bf16' * ('dtype' in fields)} {use}"
        made = tensor_case(name, op, [pick(real, toy)] * operands, *pair, peers=("eager",), **fields)
        return _repeated(made, pick(16, 2) if made.nbytes < 16 * MIB else 1)

    def scan(op: str, use: str, real: Shape) -> Case:
        data = near_one if op == "cumprod" else None
        return case(op, use, real, (2, 4)[-len(real) :], calls.call(op, -1), data=data)

    def pairs(op: str, use: str, real: Shape, p: float = 2) -> Case:
        toy = (2, 4, 3)[-len(real) :]
        *batch, rows, width = pick(real, toy)
        count = math.prod(batch) * rows**2
        sizes: dict[str, Any] = {"output_elements": count, "eager_elements": count * (1 if p == 2 else width)}
        return case(op, use, real, toy, calls.call(op, p), 1 + (op == "cdist"), memory_bound=False, **sizes)

    yield scan("cumprod", "ray transmittance", (4096, 192))
    yield scan("cumsum", "ray resampling", (4096, 64))
    yield scan("cumsum", "optical depth of an image", (65536, 256))
    yield scan("cumprod", "survival curves", (512, 100))
    yield scan("logcumsumexp", "Cox loss of a batch", (256,))
    yield scan("logcumsumexp", "Cox loss of a cohort", (100000,))
    yield scan("logcumsumexp", "ListMLE", (256, 200))
    yield scan("cummax", "drawdown over a year", (64, 252))
    yield scan("cummax", "drawdown over a decade", (512, 2520))

    yield pairs("cdist", "Chamfer", (16, 2048, 3))
    yield pairs("cdist", "Chamfer", (8, 512, 3))
    yield pairs("cdist", "hardest triplets", (256, 128))
    yield pairs("cdist", "RBF kernel", (2048, 8))
    yield pairs("cdist", "Laplacian kernel", (1024, 32), 1)
    yield pairs("pdist", "uniformity loss", (512, 128))
    yield case("dist", "triplet margin", (256, 512), (2, 4), calls.pairwise_distance(), 2)

    diagonal, first = calls.call("diagonal", 0, -2, -1), calls.call("select", 1, 0)
    yield case("diagonal", "log-determinant", (4096, 4096), (4, 4), diagonal)
    yield case("diagonal", "contrastive logits", (1024, 1024), (4, 4), diagonal)
    yield case("select", "ViT class token", (256, 197, 768), (2, 3, 4), first)
    yield case("select", "BERT class token", (32, 512, 768), (2, 3, 4), first, dtype=BF16)
    yield case("index", "ViT patch tokens", (128, 197, 768), (2, 3, 4), calls.index((slice(None), slice(1, None))))
    yield case("chunk", "LSTM gates", (128, 4096), (2, 8), calls.call("chunk", 4, -1))
    yield case("chunk", "gated MLP", (8, 2048, 8192), (2, 3, 4), calls.call("chunk", 2, -1), dtype=BF16)
    for use, real, heads in (("GPT-2 QKV", (16, 1024, 2304), 12), ("Phi-3 QKV", (4, 2048, 9216), 32)):
        thirds = _as_heads(calls.call("split", pick(real[-1] // 3, 4), -1), pick(heads, 2))
        yield case("split", use, real, (2, 3, 12), thirds, dtype=BF16)

    yield scan("cummax", GENERIC, (256, 1260))
    yield scan("cumsum", GENERIC, (8192, 64))
    yield scan("cumprod", GENERIC, (4096, 192))
    yield case("dist", GENERIC, (768, 3072), (2, 4), calls.call("dist"), 2)
    yield pairs("cdist", GENERIC, (512, 256))
