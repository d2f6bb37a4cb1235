"""farthest_points beside torch-fps and the loop that people write in torch."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import tritongrad
from benchmarks.case import Case, Pick
from benchmarks.examples.set_abstraction import farthest_in_a_loop, scanned


def _case(name: str, clouds: int, points: int, k: int) -> Case:
    def inputs(device: str) -> tuple[Tensor, ...]:
        with torch.device(device):
            return (scanned(clouds, points),)

    ours, eager = functools.partial(tritongrad.farthest_points, k=k), functools.partial(farthest_in_a_loop, count=k)
    fields: dict[str, Any] = {"peers": ("eager", "torch_fps"), "arguments": (k,), "memory_bound": False}
    return Case(f"farthest_points {name}", "farthest_points", inputs, ours, eager, clouds * points * 3, **fields)


def sampling(pick: Pick) -> Iterator[Case]:
    yield _case("512 of each of 32x1024", *pick((32, 1024, 512), (2, 4, 2)))
    yield _case("2048 of each of 16x8192", *pick((16, 8192, 2048), (1, 5, 2)))
    yield _case("2048 of each of 8x40000", *pick((8, 40_000, 2048), (1, 6, 2)))
    yield _case("4096 of 200000", *pick((1, 200_000, 4096), (1, 7, 3)))
