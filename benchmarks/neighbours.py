"""knn, and cdist at p = 2, beside the libraries and the matrix product that people use for them."""

import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import tritongrad
from benchmarks import calls
from benchmarks.case import Case, Pick, Shape, tensor_case
from benchmarks.libraries import distances_to


def _exact(x: Tensor, y: Tensor, k: int) -> Tensor:
    """The true distances, with the gradients of our choice: rounding may put two neighbours in either order."""
    chosen = distances_to(x, y, tritongrad.knn(x.detach().float(), y.detach().float(), k).indices)
    with torch.no_grad():
        true = torch.cat([torch.cdist(block, y).topk(k, largest=False).values for block in x.split(2048, -2)], -2)
    return true + (chosen - chosen.detach())


def _knn(name: str, shapes: list[Shape], k: int, *peers: str) -> Case:
    def ours(x: Tensor, y: Tensor) -> Tensor:
        return tritongrad.knn(x, y, k).distances

    def eager(x: Tensor, y: Tensor) -> Tensor:
        matrix = torch.cdist(x, y)
        return matrix.min(-1, keepdim=True).values if k == 1 else matrix.topk(k, largest=False).values

    pairs = (math.prod(shapes[0][:-1]) if "eager" in peers else 2048) * shapes[1][-2]
    fields: dict[str, Any] = {"peers": peers, "arguments": (k,), "memory_bound": False, "eager_elements": pairs // 2}
    return tensor_case(f"knn {name}, k={k}", "knn", shapes, ours, eager, exact=functools.partial(_exact, k=k), **fields)


def _cdist(name: str, shapes: list[Shape]) -> Case:
    pairs = shapes[0][0] * shapes[1][0]
    fields: dict[str, Any] = {"peers": ("eager", "compile"), "memory_bound": False, "output_elements": pairs}
    return tensor_case(f"cdist {name}", "cdist", shapes, *calls.call("cdist"), **fields)


def _clustered(case: Case, count: int) -> Case:
    """Tight clusters far from each other, in which a matrix product says nothing. Rows take them in turn."""

    def inputs(device: str) -> tuple[Tensor, ...]:
        operands = [x.detach() for x in case.inputs(device)]
        centres = 1000 * torch.randn(count, operands[0].shape[1], device=device)
        return tuple((x + centres[torch.arange(len(x)) % count]).requires_grad_() for x in operands)

    return replace(case, name=f"{case.name}, in {count} tight clusters", inputs=inputs, peers=("eager",))


def neighbours(pick: Pick) -> Iterator[Case]:
    every = "eager", "compile", "keops"
    yield _knn("16x2048x3", [pick((16, 2048, 3), (2, 2, 3))] * 2, 1, *every)
    yield _knn("100000x3", [pick((100_000, 3), (3, 3))] * 2, 1, "keops")
    yield _knn("50000x3", pick([(50_000, 3)] * 2, [(2, 3), (20, 3)]), 16, "eager", "keops")
    yield _knn("65536x64 among 8192", pick([(65536, 64), (8192, 64)], [(3, 4), (2, 4)]), 1, *every, "flash_kmeans")
    yield (wide := _knn("32768x64", pick([(32768, 64)] * 2, [(2, 4), (20, 4)]), 16, *every))
    yield _knn("16384x256", pick([(16384, 256)] * 2, [(2, 4), (9, 4)]), 8, *every)
    yield _knn("16x128 among 2^20", pick([(16, 128), (2**20, 128)], [(2, 4), (12, 4)]), 10, "eager")
    yield _clustered(wide, 2)
    yield (square := _cdist("8192x128", [pick((8192, 128), (5, 4))] * 2))
    yield _cdist("32768x64 against 1024", pick([(32768, 64), (1024, 64)], [(5, 4), (2, 4)]))
    yield _cdist("4096x1024", [pick((4096, 1024), (3, 8))] * 2)
    yield from (_clustered(square, count) for count in (100, 2))
