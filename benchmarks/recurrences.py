"""linear_scan beside the libraries that have it, and what `exclusive` and `resets` cost the other scans."""

import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import tritongrad
from benchmarks.case import Case, Forward, Pick, Shape, near_one, tensor_case

C64 = torch.complex64


def _in_torch_ops(forward: Forward) -> Forward:
    def run(*inputs: Tensor) -> Any:
        with tritongrad.routing("never"):
            return forward(*inputs)

    return run


def _returns(discounts: Tensor, rewards: Tensor) -> Tensor:
    total, totals = torch.zeros_like(rewards[0]), []
    for discount, reward in zip(discounts.unbind()[::-1], rewards.unbind()[::-1], strict=True):
        total = discount * total + reward
        totals.append(total)
    return torch.stack(totals[::-1])


def _gates(normal: Tensor) -> Tensor:
    """Complex gates have any phase and a long memory, as those of an LRU do."""
    if not normal.is_complex():
        return normal.sigmoid()
    return torch.polar(0.9 + 0.099 * normal.abs().tanh(), normal.angle())


def _recurrence(name: str, shapes: list[Shape], dim: int, **fields: Any) -> Case:
    scan = functools.partial(tritongrad.linear_scan, dim=dim)
    # fla's serial kernel takes over a minute to tune itself on the longest rows.
    fields = {
        "peers": ("accelerated_scan", "fla_chunk", *["fla_recurrent"] * (dim != -1)),
        "arguments": (dim,),
        **fields,
    }
    extra = 6 * math.prod(shapes[1])
    name, reference = f"linear_scan {name}", _in_torch_ops(scan)
    return tensor_case(name, "linear_scan", shapes, scan, reference, data=_gates, eager_elements=extra, **fields)


def _with_keyword(op: str, name: str, shape: Shape, dim: int, keyword: str, mask: Shape = (), **fields: Any) -> Case:
    """The `mask` of resets has the input's shape by default, and one in a hundred set."""

    def scan(*inputs: Tensor) -> Any:
        if keyword == "exclusive":
            return getattr(tritongrad, op)(*inputs, dim, exclusive=True)
        return getattr(tritongrad, op)(*inputs[:-1], dim, resets=inputs[-1])

    data = near_one if op == "cumprod" else torch.sigmoid if op == "linear_scan" else None
    name, shapes = f"{op} {name} {keyword}", [shape] * (1 + (op == "linear_scan"))
    fields |= {"data": data, "peers": (), "eager_elements": 8 * math.prod(shape)}
    case = tensor_case(name, op, shapes, scan, _in_torch_ops(scan), **fields)
    if keyword == "exclusive":
        return case
    return replace(case, inputs=lambda device: (*case.inputs(device), torch.rand(mask or shape, device=device) < 0.01))


def recurrences(pick: Pick) -> Iterator[Case]:
    rows, columns = pick((8, 1536, 4096), (2, 2, 8)), pick((16, 4096, 1024), (2, 4, 4))
    yield _recurrence("8x1536x4096 last dim", [rows] * 2, -1)
    yield _recurrence("8x1536x4096 last dim bf16", [rows] * 2, -1, dtype=torch.bfloat16)
    yield _recurrence("32x1024x256 last dim", [pick((32, 1024, 256), (2, 2, 4))] * 2, -1)
    yield _recurrence("64x2^20 last dim", [pick((64, 2**20), (2, 16))] * 2, -1)
    yield _recurrence("16x4096x1024 dim 1", [columns] * 2, 1)
    yield _recurrence("16x4096x1024 dim 1 bf16", [columns] * 2, 1, dtype=torch.bfloat16)
    yield _recurrence("16x4096x1024 dim 1, a gate for each channel", [columns[2:], columns], 1, peers=())
    yield _recurrence("65536x256 dim 0", [pick((65536, 256), (16, 2))] * 2, 0)
    rows, columns_of_pairs = pick((8, 768, 4096), (2, 2, 8)), pick((16, 4096, 512), (2, 4, 4))
    yield _recurrence("8x768x4096 last dim complex64", [rows] * 2, -1, dtype=C64, peers=("accelerated_scan",))
    shapes = [columns_of_pairs[2:], columns_of_pairs]
    yield _recurrence("16x4096x512 dim 1 complex64, a gate for each channel", shapes, 1, dtype=C64, peers=())
    returns = _recurrence("256x4096 dim 0 reverse", [pick((256, 4096), (5, 2))] * 2, 0, memory_bound=False)
    backwards = functools.partial(tritongrad.linear_scan, dim=0, reverse=True)
    yield replace(returns, ours=backwards, eager=_returns, peers=("eager", *returns.peers))

    square = pick((8192, 8192), (4, 8))
    for op in ("cumsum", "cumprod", "logcumsumexp"):
        yield from (_with_keyword(op, "8192x8192 last dim", square, -1, each) for each in ("exclusive", "resets"))
    yield from (_with_keyword(op, "8192x8192 last dim", square, -1, "resets") for op in ("cummax", "linear_scan"))
    yield from (_with_keyword(op, "8192x8192 dim 0", square, 0, "resets") for op in ("cumsum", "logcumsumexp"))
    yield _with_keyword("cumsum", "8192x8192 dim 0 bf16", square, 0, "resets", dtype=torch.bfloat16)
    yield _with_keyword("cumsum", "16x4096x1024 dim 1", columns, 1, "resets")
    yield _with_keyword("cumsum", "16x4096x1024 dim 1, 16x4096x1", columns, 1, "resets", (*columns[:2], 1))
    yield _with_keyword("cumsum", "64x2^20 last dim", pick((64, 2**20), (2, 16)), -1, "resets")
