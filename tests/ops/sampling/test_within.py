"""first_within, the rule of a ball query, against a plain loop in exact arithmetic."""

import math

import pytest
import torch
from support import LAYOUTS, forget_plans, name_of

import tritongrad
from tritongrad._ops.distances.reference import blocks
from tritongrad._ops.sampling import tiling
from tritongrad._ops.sampling.api import first_within


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch, device):
    monkeypatch.setattr(blocks, "BLOCK", 1)
    if device.type == "cpu":
        monkeypatch.setattr(tiling, "LANES", 2)
    forget_plans()


def plain(x, y, k, radius):
    def inside(query, row):
        return sum((a - b) * (a - b) for a, b in zip(query, row, strict=True)) < radius * radius

    return [([at for at, row in enumerate(y.tolist()) if inside(query, row)] + [-1] * k)[:k] for query in x.tolist()]


def found(rig, *args, **options):
    """The kernel's indices, which must be those of the reference."""
    args = [each.to(rig.device) if torch.is_tensor(each) else each for each in args]
    options = {name: value.to(rig.device) for name, value in options.items()}
    indices = first_within(*args, **options)
    with tritongrad.routing("never"):
        assert torch.equal(indices, first_within(*args, **options)) and indices.dtype == torch.int64 and rig.work
    return indices.tolist()


@pytest.mark.parametrize(
    "width, dtype, k, radius",
    [
        (3, torch.float32, 4, 2),
        (3, torch.float32, 40, 3),
        (3, torch.float32, 2, math.inf),
        (3, torch.float32, 2, 0),
        (1, torch.bfloat16, 3, 1),
        (36, torch.float64, 3, 11),
    ],
    ids=name_of,
)
def test_the_first_rows_strictly_within(width, dtype, k, radius, rig):
    x, y = (torch.randint(-2, 3, (rows, width)).to(dtype) for rows in (6, 29))
    x[1, 0], y[0, 0], y[2, -1], y[5] = math.nan, math.nan, math.inf, x[0]
    assert found(rig, x, y, k, radius) == plain(x, y, k, radius)


def test_padding_is_no_query_and_no_row(rig):
    x, y = (LAYOUTS["transposed"](torch.randint(-2, 3, (4, rows, 3)).float()) for rows in (5, 19))
    queries, rows = [5, 2, -1, 9], [99, 9, 19, 0]
    indices = found(rig, x, y, 5, 3, x_lengths=torch.tensor(queries), y_lengths=torch.tensor(rows))
    for batch, expected in enumerate(map(plain, x, [y[at, : rows[at]] for at in range(4)], [5] * 4, [3] * 4)):
        assert indices[batch] == [row if at < queries[batch] else [-1] * 5 for at, row in enumerate(expected)]


def test_the_radius_is_squared_in_the_rows_precision(rig):
    y = torch.tensor([[0.1], [0.1 - 1e-8]])
    assert found(rig, torch.zeros(1, 1), y, 2, 0.1) == [[1, -1]]
    assert found(rig, torch.zeros(1, 1).double(), y.double(), 2, 0.1 + 2e-9) == [[0, 1]]


def test_nothing_to_find(device):
    x = torch.zeros(2, 3, 3, device=device)
    assert first_within(x, x[:, :0], 2, 1).tolist() == [[[-1, -1]] * 3] * 2
    assert first_within(x[:, :0], x, 2, 1).shape == (2, 0, 2) and first_within(x, x, 0, 1).shape == (2, 3, 0)


@pytest.mark.parametrize(
    "shape, k, radius, message",
    [
        ((1, 4, 3), 1, 1, "not the same"),
        ((2, 4, 2), 1, 1, "columns"),
        ((2, 4, 3), -1, 1, "k must"),
        ((2, 4, 3), 1, -1, "radius"),
    ],
)
def test_bad_arguments_raise(shape, k, radius, message):
    with pytest.raises(RuntimeError, match=message):
        first_within(torch.zeros(2, 4, 3), torch.zeros(shape), k, radius)


@pytest.mark.gpu
@pytest.mark.parametrize("queries", [333, 2500])
def test_real_tiles(queries, rig, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK", 1 << 26)
    indices = torch.tensor(found(rig, torch.randn(2, queries, 3), torch.randn(2, 3001, 3), 32, 0.5))
    assert (indices[..., -1] >= 0).any() and (indices[..., 0] < 0).any()
