"""knn on large clouds in three dimensions: the search alone beside jztree, and data that is hard for a tree."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

import tritongrad
from benchmarks.case import Case, Pick
from benchmarks.libraries import distances_to

Cloud = Callable[[int], Tensor]
CHECKED = 256
"""So many queries are checked against every row."""


def cube(count: int) -> Tensor:
    return torch.rand(count, 3)


def sphere(count: int) -> Tensor:
    return normalize(torch.randn(count, 3), dim=1)


def disc(count: int) -> Tensor:
    """Like the ground in a lidar scan: a little rough, and a thousand times denser at the centre than at the rim."""
    radii = 0.001 + torch.rand(count, 1)
    return torch.cat([radii * normalize(torch.randn(count, 2), dim=1), 1e-4 * torch.randn(count, 1)], 1)


def clusters(count: int) -> Tensor:
    return 1e-3 * torch.randn(count, 3) + 100 * (torch.arange(count)[:, None] % 3 + torch.arange(3)).cos()


def _with(share: float, others: Cloud) -> Cloud:
    return lambda count: torch.where(torch.rand(count, 1) < share, others(count), cube(count))


def _padding(count: int) -> Tensor:
    return torch.full((count, 3), 1e9)


HARD: dict[str, tuple[Cloud, Cloud]] = {
    "in 3 tight clusters": (clusters, clusters),
    "with 1% outliers": (_with(0.01, lambda count: 1e4 * torch.randn(count, 3)),) * 2,
    "with 60% padding at 1e9": (_with(0.6, _padding),) * 2,
    "at 1000 places": (lambda count: (10 * cube(count)).floor(),) * 2,
    "against one repeated point": (cube, lambda count: torch.full((count, 3), 0.5)),
    "in two cubes 100 apart": (lambda count: cube(count) + torch.tensor([100.0, 0, 0]), cube),
    "in and around a sphere": (lambda count: torch.randn(count, 3), sphere),
}
"""Queries and rows."""


def _exact(x: Tensor, y: Tensor, k: int) -> Tensor:
    """The distances of the pairs that we chose, and the true ones for an even sample of the queries."""
    chosen = distances_to(x, y, tritongrad.knn(x.detach().float(), y.detach().float(), k).indices)
    true = chosen.detach().clone()
    for at in range(0, x.shape[-2], math.ceil(x.shape[-2] / CHECKED)):
        true[..., at, :] = (x[..., at, None, :] - y).detach().norm(dim=-1).topk(k, largest=False).values
    return true + (chosen - chosen.detach())


def _search(name: str, clouds: tuple[Cloud, Cloud], shape: tuple[int, ...], asked: int, *peers: str) -> Case:
    k = min(asked, shape[-1])  # at toy sizes

    def inputs(device: str) -> tuple[Tensor, ...]:
        with torch.device(device):
            return tuple(cloud(math.prod(shape)).view(*shape, 3) for cloud in clouds)

    def ours(x: Tensor, y: Tensor) -> Tensor:
        return tritongrad.knn(x, y, k).distances

    def exact(x: Tensor, y: Tensor) -> Tensor:
        return _exact(x, y, k)

    fields: dict[str, Any] = {"exact": exact, "peers": peers, "arguments": (k,), "memory_bound": False}
    return Case(f"knn {name}, k={asked}, forward", "knn", inputs, ours, exact, 3 * k * math.prod(shape), **fields)


def _chamfer(name: str, shape: tuple[int, ...]) -> Case:
    def exact(x: Tensor, y: Tensor) -> Tensor:
        return _exact(x, y, 1).mean() + _exact(y, x, 1).mean()

    search = _search(name, (sphere, sphere), shape, 1)

    def inputs(device: str) -> tuple[Tensor, ...]:
        return tuple(x.requires_grad_() for x in search.inputs(device))

    return replace(search, name=f"chamfer {name}", inputs=inputs, ours=tritongrad.chamfer, eager=exact, exact=exact)


def point_clouds(pick: Pick) -> Iterator[Case]:
    many, million = pick((100_000,), (3,)), pick((1_000_000,), (2,))
    yield _search("16384 on a sphere", (sphere, sphere), pick((16384,), (2,)), 1, "jztree")
    yield _search("100000 on a sphere", (sphere, sphere), many, 1, "jztree")
    yield _search("100000 in a cube", (cube, cube), many, 16, "jztree")
    yield _search("a million in a cube", (cube, cube), million, 1, "jztree")
    yield _search("a million in a cube", (cube, cube), million, 16, "jztree")
    yield _search("a million on a disc", (disc, disc), million, 16, "jztree")
    yield _search("ten million in a cube", (cube, cube), pick((10_000_000,), (2,)), 1)
    yield _search("100000 in a cube", (cube, cube), many, 128)
    yield _search("16 clouds of 16384 on a sphere", (sphere, sphere), pick((16, 16384), (2, 2)), 16)
    yield from (_search(f"a million {name}", clouds, million, 16) for name, clouds in HARD.items())
    yield _chamfer("a million on a sphere", million)
