"""A length that changes at every step compiles few kernels, plans little, and fills no cache without bound."""

import gc
import itertools
import random

import pytest
import torch
from records import selective_shapes
from support import as_tuple, log_launches

import tritongrad
from tritongrad._core import router
from tritongrad._core.plan import Kernel
from tritongrad._ops.registry import OPS, VIEWS

LENGTHS = random.Random(0).sample(range(8, 2001), 1000)


def _name(op):
    return op.function.op_name


@pytest.fixture
def planned(tune, monkeypatch):
    """The launches of the test. None runs, so no memory is touched either."""
    tune()
    log_launches(monkeypatch, launches := [], run=None)
    with tritongrad.routing("always"):
        yield launches


def step(function, shapes, device, dtype=torch.float32):
    operands = [torch.empty(shape, device=device, dtype=dtype, requires_grad=True) for shape in shapes]
    results = [each for each in as_tuple(function(*operands)) if each.requires_grad]
    torch.autograd.grad(results, operands, [torch.empty(each.shape, device=device, dtype=dtype) for each in results])


def variants(planned, function, shapes_at, device, lengths=LENGTHS):
    for length in lengths:
        step(function, shapes_at(length), device)
    assert planned
    return len({launch.variant(True) for launch in planned})


@pytest.mark.parametrize("op", OPS, ids=_name)
def test_every_op_compiles_few_kernels_over_changing_lengths(op, planned, device):
    """The longest dim of each operand of its example changes, if it is long, and the others are at most 16."""

    def shapes_at(length):
        longest = [shape.index(max(shape)) if max(shape) >= 200 else None for shape in op.shapes]
        return [
            [length if dim == at else min(size, 16) for dim, size in enumerate(shape)]
            for at, shape in zip(longest, op.shapes, strict=True)
        ]

    lengths = [length for length in LENGTHS[:300] if length >= 16]  # the examples' arguments need so many
    assert variants(planned, lambda *operands: op.public(*operands, *op.calls[0]), shapes_at, device, lengths) <= 8


def _other(length):
    return 8 + length * 7 % 1993


FAMILIES = {
    "cummax 16xT": (lambda x: tritongrad.cummax(x, 1), lambda t: [(16, t)], 2),
    "cummax 1024xT": (lambda x: tritongrad.cummax(x, 1), lambda t: [(1024, t)], 8),
    "logcumsumexp BxT": (lambda x: tritongrad.logcumsumexp(x, 1), lambda t: [(1 + t * 7 % 64, t)], 2),
    "cumsum 16xTx64": (lambda x: tritongrad.cumsum(x, 1), lambda t: [(16, t, 64)], 8),
    "dist 16xT along T": (lambda a, b: tritongrad.dist(a, b, dim=1), lambda t: [(16, t)] * 2, 8),
    "dist 16xTx8 along 8": (lambda a, b: tritongrad.dist(a, b, dim=2), lambda t: [(16, t, 8)] * 2, 8),
    "cdist Tx64": (lambda a, b: tritongrad.cdist(a, b, 1), lambda t: [(t, 64), (_other(t), 64)], 8),
    "cdist Tx3": (tritongrad.cdist, lambda t: [(t, 3), (_other(t), 3)], 8),
    # These grow large enough for tiles and vectors that fit the sizes.
    "cummax 8192xT": (lambda x: tritongrad.cummax(x, 1), lambda t: [(8192, t)], 32),
    "logcumsumexp 16xTx512": (lambda x: tritongrad.logcumsumexp(x, 1), lambda t: [(16, t, 512)], 8),
    "cumsum 4xT^2": (lambda x: tritongrad.cumsum(x, 1), lambda t: [(4, t * t)], 12),
    "dist 8192xT along T": (lambda a, b: tritongrad.dist(a, b, dim=1), lambda t: [(8192, t)] * 2, 32),
    "cdist 8xTx3": (tritongrad.cdist, lambda t: [(8, t, 3), (8, _other(t), 3)], 8),
    "chunk 16xTx768": (lambda x: tritongrad.chunk(x, 3, 2), lambda t: [(16, t, 768)], 8),
    "chunk 8192xT": (lambda x: tritongrad.chunk(x, 3, 1), lambda t: [(8192, t)], 32),
    "narrow 8192xT": (lambda x: tritongrad.narrow(x, 1, 0, x.size(1) - 1), lambda t: [(8192, t)], 8),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_everyday_families_of_shapes(family, planned, device):
    function, shapes_at, most = FAMILIES[family]
    assert variants(planned, function, shapes_at, device) <= most


@pytest.mark.parametrize("op", [op for op in OPS if op not in VIEWS], ids=_name)
def test_a_new_length_is_not_tiled_again(op, planned, device, monkeypatch):
    def steps(*firsts):
        for first in firsts:
            for scale in (1, 64):  # a small size and a large one
                shapes = [(first * scale, 40) for _ in op.shapes]
                if op.function.op_name == "selective_scan":
                    shapes = selective_shapes(1, 40, first * scale, 16, optional=False)
                if op.function.op_name not in ("cdist", "pdist") or scale == 1:
                    step(lambda *operands: op.public(*operands, *op.calls[0]), shapes, device)

    steps(1001)
    planned.clear()
    monkeypatch.setattr(Kernel, "__init__", None)
    steps(1003, 1011)
    assert planned


def test_memory_stays_bounded_however_many_shapes_come(planned, device, monkeypatch):
    """With the caches that are keyed by exact sizes made small, ever new shapes leave no more objects behind."""
    monkeypatch.setattr(router, "CAPACITY", 64)
    calls = (lambda x: tritongrad.cummax(x, 1)), (lambda x: tritongrad.dist(x, x, dim=1)), tritongrad.pdist
    shapes = itertools.product(range(33, 256), range(65, 127, 2))

    def objects_after(count):
        for shape in itertools.islice(shapes, count):
            for call in calls:
                step(call, [shape], device)
            planned.clear()
        gc.collect()
        return len(gc.get_objects())

    assert objects_after(128 * 4) + 200 > objects_after(128 * 12)
