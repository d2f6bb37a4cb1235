"""Per-sample gradients by `vmap(grad(f))`. After each case comes the same work as one batched call, to compare with."""

import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import tritongrad
from benchmarks.case import Case, Forward, Pick, Shape, tensor_case

CONTROL = "as one batched call"


def _mapped(op: Forward) -> Forward:
    """The last input weighs the results."""

    def run(*inputs: Tensor) -> Any:
        gradient = torch.func.grad(lambda *sample: (op(*sample[:-1]) * sample[-1]).sum(), tuple(range(len(inputs) - 1)))
        return torch.vmap(gradient)(*inputs)

    return run


def _batched(op: Forward) -> Forward:
    def run(*inputs: Tensor) -> Any:
        leaves = [x.detach().requires_grad_() for x in inputs[:-1]]
        return torch.autograd.grad((op(*leaves) * inputs[-1]).sum(), leaves)

    return run


def _cases(op: str, name: str, shapes: list[Shape], ours: Forward, eager: Forward, **fields: Any) -> Iterator[Case]:
    fields = {"peers": ("eager",), "memory_bound": False, "exact": _batched(eager), **fields}
    case = tensor_case(f"vmap(grad) of {op} {name}", op, shapes, _mapped(ours), _mapped(eager), **fields)
    mapped = replace(case, inputs=lambda device: tuple(x.detach() for x in case.inputs(device)))
    yield mapped
    yield replace(mapped, name=f"{op} {name} {CONTROL}", ours=_batched(ours), eager=_batched(eager))


def per_sample(pick: Pick) -> Iterator[Case]:
    shape, name = pick((64, 512, 512), (2, 2, 2)), "64x512x512"
    for op, options in [("logcumsumexp", {"dim": -1}), ("cumsum", {"dim": -2})]:
        ours, eager = (functools.partial(getattr(ops, op), **options) for ops in (tritongrad, torch))
        yield from _cases(op, name, [shape] * 2, ours, eager)
    yield from _cases("cdist", name, [shape] * 3, tritongrad.cdist, torch.cdist, eager_elements=math.prod(shape))
    by_rows = functools.partial(tritongrad.dist, dim=-1)
    yield from _cases("dist", name, [shape, shape, shape[:2]], by_rows, lambda a, b: (a - b).norm(dim=-1))
