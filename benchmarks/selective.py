"""selective_scan beside mamba_ssm's CUDA kernel, with n = 16 and every option that Mamba uses."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import tritongrad
from benchmarks.case import Case, Forward, Pick, Shape, random_tensor

BF16 = torch.bfloat16
_OURS: Forward = functools.partial(tritongrad.selective_scan, delta_softplus=True)


def _in_torch_ops(*inputs: Any) -> Tensor:
    with tritongrad.routing("never"):
        return _OURS(*inputs)


def mamba_case(name: str, shape: Shape, dtype: torch.dtype, layout: str = "contiguous", trains: bool = True) -> Case:
    batch, channels, length = shape
    n = min(16, channels)

    def inputs(device: str) -> tuple[Tensor, ...]:
        """A and the step sizes are those of a new Mamba."""
        u, delta, z = (random_tensor(shape, dtype, layout, device) for _ in range(3))
        B, C = (random_tensor((batch, n, length), dtype, layout, device) for _ in range(2))
        A = -torch.arange(1.0, n + 1, device=device).repeat(channels, 1)
        bias = torch.empty(channels, device=device).uniform_(math.log(0.001), math.log(0.1))
        operands = u, delta, A, B, C, torch.ones(channels, device=device), z, bias
        return tuple(x.detach().requires_grad_(trains) for x in operands)

    fields: dict[str, Any] = {"peers": ("mamba_ssm",), "arguments": (True,), "memory_bound": False}
    return Case(
        f"selective_scan {name}", "selective_scan", inputs, _OURS, _in_torch_ops, math.prod(shape), dtype, **fields
    )


def selective(pick: Pick) -> Iterator[Case]:
    usual = pick((8, 1536, 2048), (1, 2, 8))
    yield mamba_case("8x1536x2048 bf16", usual, BF16)
    yield mamba_case("8x1536x2048", usual, torch.float32)
    yield mamba_case("8x1536x2048 bf16, channels contiguous", usual, BF16, "transposed")
    yield mamba_case("8x1536x2048 bf16, forward only", usual, BF16, trains=False)
    yield mamba_case("4x1536x1024 bf16", pick((4, 1536, 1024), (1, 2, 8)), BF16)
    yield mamba_case("4x5120x4096 bf16", pick((4, 5120, 4096), (1, 2, 8)), BF16)
    yield mamba_case("128x768x197 bf16", pick((128, 768, 197), (2, 2, 3)), BF16)
    yield mamba_case("1x512x131072 bf16", pick((1, 512, 131072), (1, 2, 20)), BF16)
