"""knn, and cdist at p = 2, beside the libraries and the matrix product that people use for them."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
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


def _changed(case: Case, name: str, change: Callable[[list[Tensor]], Iterable[Tensor]]) -> Case:
    def inputs(device: str) -> tuple[Tensor, ...]:
        return tuple(x.requires_grad_() for x in change([x.detach() for x in case.inputs(device)]))

    return replace(case, name=f"{case.name}, {name}", inputs=inputs, peers=("eager",))


def clustered(case: Case, count: int, order: str = "") -> Case:
    """Tight clusters far from each other, in which a matrix product says nothing. Rows take them in turn by default."""

    def change(operands: list[Tensor]) -> Iterator[Tensor]:
        centres = 1000 * torch.randn(count, operands[0].shape[1], device=operands[0].device)
        for x in operands:
            labels = torch.randint(count, (len(x),)) if order else torch.arange(len(x)) % count
            yield x + centres[labels.sort().values if order == "sorted" else labels]

    return _changed(case, f"in {count} tight clusters{order and ', '}{order}", change)


def with_outliers(case: Case) -> Case:
    """One row in fifty is a million times as long, which would carry a mean away."""

    def change(operands: list[Tensor]) -> Iterator[Tensor]:
        return (x.where(torch.rand_like(x[:, :1]) > 0.02, 1e6 * x) for x in operands)

    return _changed(case, "with 2% outliers", change)


def _forward(case: Case) -> Case:
    def inputs(device: str) -> tuple[Tensor, ...]:
        return tuple(x.detach() for x in case.inputs(device))

    return replace(case, name=f"{case.name}, forward", inputs=inputs)


def _packed(name: str, shape: Shape, k: int) -> Case:
    """The clouds are of one size, so that torch can take them as a batch. Only the device knows that."""

    def ours(x: Tensor, y: Tensor) -> Tensor:
        offsets = torch.arange(0, math.prod(shape[:2]) + 1, shape[1], device=x.device)
        distances = tritongrad.knn(x.flatten(0, 1), y.flatten(0, 1), k, x_offsets=offsets, y_offsets=offsets).distances
        return distances.unflatten(0, shape[:2])

    return replace(_knn(name, [shape] * 2, k, "eager"), ours=ours)


def neighbours(pick: Pick) -> Iterator[Case]:
    every = "eager", "compile", "keops"
    yield _knn("16x2048x3", [pick((16, 2048, 3), (2, 2, 3))] * 2, 1, *every)
    yield _packed("64 packed clouds of 1024x3", pick((64, 1024, 3), (1, 8, 3)), 8)
    yield _packed("8192 packed clouds of 24x3", pick((8192, 24, 3), (2, 4, 3)), 4)
    yield _knn("100000x3", [pick((100_000, 3), (3, 3))] * 2, 1, "keops")
    yield _knn("50000x3", pick([(50_000, 3)] * 2, [(2, 3), (20, 3)]), 16, "eager", "keops")
    yield _knn("65536x64 among 8192", pick([(65536, 64), (8192, 64)], [(3, 4), (2, 4)]), 1, *every, "flash_kmeans")
    yield (wide := _knn("32768x64", pick([(32768, 64)] * 2, [(2, 4), (20, 4)]), 16, *every))
    yield (wider := _knn("16384x256", pick([(16384, 256)] * 2, [(2, 4), (9, 4)]), 8, *every))
    yield _knn("16x128 among 2^20", pick([(16, 128), (2**20, 128)], [(2, 4), (12, 4)]), 10, "eager")
    yield _forward(_knn("32768x64", pick([(32768, 64)] * 2, [(1, 4), (100, 4)]), 100, "eager", "flashlib"))
    yield from (clustered(wide, 2), clustered(wide, 1000, "shuffled"), with_outliers(wide), clustered(wider, 2))
    yield (square := _cdist("8192x128", [pick((8192, 128), (5, 4))] * 2))
    yield _cdist("32768x64 against 1024", pick([(32768, 64), (1024, 64)], [(5, 4), (2, 4)]))
    yield (embeddings := _cdist("4096x1024", [pick((4096, 1024), (3, 8))] * 2))
    yield from (clustered(square, count) for count in (100, 2))
    yield from (clustered(square, 10, "sorted"), clustered(square, 1000, "shuffled"), with_outliers(square))
    yield clustered(embeddings, 40, "shuffled")
