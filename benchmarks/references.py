"""The references on the CPU, beside the plain exact forms that they replace."""

import functools
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

import tritongrad
from benchmarks import calls
from benchmarks.case import Case, Pick, Shape, tensor_case
from benchmarks.selective import mamba_case


def _loop(gates: Tensor, terms: Tensor, dim: int) -> Tensor:
    state, states = torch.zeros_like(terms.select(dim, 0)), []
    for gate, term in zip(gates.unbind(dim), terms.unbind(dim), strict=True):
        state = gate * state + term
        states.append(state)
    return torch.stack(states, dim)


def _recurrence(shape: Shape, dim: int, pick: Pick) -> Case:
    name, toy = f"linear_scan {'x'.join(map(str, shape))} dim {dim}, on the CPU", (3,) * len(shape)
    forms = [functools.partial(form, dim=dim) for form in (tritongrad.linear_scan, _loop)]
    return tensor_case(name, "linear_scan", [pick(shape, toy)] * 2, *forms, data=torch.sigmoid)


def _transformers_loop(*operands: Tensor) -> Tensor:
    from transformers.models.mamba.modeling_mamba import mamba_selective_scan

    return mamba_selective_scan(*operands, delta_softplus=True)


def _nearest(x: Tensor, y: Tensor) -> Tensor:
    return tritongrad.knn(x, y, 16).distances


def _lowest(x: Tensor, y: Tensor, mode: str) -> Tensor:
    return torch.cdist(x, y, compute_mode=mode).topk(16, largest=False).values


def _cases(pick: Pick) -> Iterator[Case]:
    for shape, dim in [((16, 1024, 256), 1), ((8, 128, 512), 2), ((8192,), 0), ((4, 512, 1024), 0), ((4, 8, 16), 1)]:
        yield _recurrence(shape, dim, pick)
    mamba = mamba_case("2x256x512, on the CPU", pick((2, 256, 512), (1, 2, 4)), torch.float32)
    yield replace(mamba, exact=mamba.eager, eager=_transformers_loop)
    direct = calls.call("cdist", compute_mode="donot_use_mm_for_euclid_dist")[1]
    for name, shape in [("1024x3", (1024, 3)), ("512x128", (512, 128))]:
        yield tensor_case(f"cdist {name}, on the CPU", "cdist", [pick(shape, (3, 3))] * 2, tritongrad.cdist, direct)
    yield tensor_case("pdist 1024x64, on the CPU", "pdist", [pick((1024, 64), (3, 3))], *calls.call("pdist"))
    square = [pick((4096, 64), (17, 3))] * 2
    for name, mode in [("inexact", "use_mm_for_euclid_dist"), ("exact", "donot_use_mm_for_euclid_dist")]:
        forms = _nearest, functools.partial(_lowest, mode=mode)
        yield tensor_case(f"knn 4096x64, k=16, on the CPU, beside the {name} cdist", "knn", square, *forms)


def references(pick: Pick) -> Iterator[Case]:
    return (replace(case, peers=("eager",), memory_bound=False) for case in _cases(pick))
