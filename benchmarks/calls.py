"""Pairs of forward functions, ours then torch's, from which the tables and the sweep build their cases."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

import tritongrad
from benchmarks.case import Forward

Pair = tuple[Forward, Forward]


def _both(op: str, bind: Callable[[Forward], Forward]) -> Pair:
    stock = torch.ops.aten.slice.Tensor if op == "slice" else getattr(torch, op)
    return bind(getattr(tritongrad, op)), bind(stock)


def call(op: str, *args: Any, **kwargs: Any) -> Pair:
    return _both(op, lambda function: lambda *inputs: function(*inputs, *args, **kwargs))


def one_piece(op: str, piece: int, *args: Any) -> Pair:
    return _both(op, lambda function: lambda x: function(x, *args)[piece])


def separate_calls(op: str, arguments: Sequence[tuple[int, ...]]) -> Pair:
    return _both(op, lambda function: lambda x: [function(x, *args) for args in arguments])


def index(key: Any) -> Pair:
    return lambda x: tritongrad.index(x, key), lambda x: x[key]


def views(keys: Sequence[Any]) -> Pair:
    return lambda x: tritongrad.views(x, *keys), lambda x: [x[key] for key in keys]


def contiguous() -> Pair:
    return tritongrad.strided.contiguous, lambda x: x.contiguous()


def dist_along(p: float, dim: int) -> Pair:
    return lambda a, b: tritongrad.dist(a, b, p, dim=dim), lambda a, b: torch.linalg.vector_norm(a - b, p, dim)


def pairwise_distance() -> Pair:
    return lambda a, b: tritongrad.dist(a, b, dim=-1), lambda a, b: torch.nn.functional.pairwise_distance(a, b, eps=0)
