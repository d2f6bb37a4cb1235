"""The CPU's search narrows the field first, and must still choose the very rows that exact distances for all do."""

import functools
from math import inf, nan

import pytest
import torch
from support import FLOATS, HARD, name_of

import tritongrad
from tritongrad._ops.distances.reference import blocks
from tritongrad._ops.neighbours import narrowing, selection


@pytest.fixture
def ranked(monkeypatch):
    """How many pairs of each narrowed block got exact distances. Small problems are narrowed too."""
    counts, rank = [], selection._rank_pairs
    monkeypatch.setattr(selection, "_rank_pairs", lambda *args: (counts.append(len(args[-1])), rank(*args))[1])
    monkeypatch.setattr(narrowing, "LEAST_PAIRS", 0)
    with tritongrad.routing("never"):
        yield counts


def assert_as_exact(*args, **options):
    found = tritongrad.knn(*args, **options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(narrowing, "suits", lambda *args: False)
        torch.testing.assert_close(found, tritongrad.knn(*args, **options), rtol=0, atol=0, equal_nan=True)


def _with_strays(x):
    most = torch.finfo(x.dtype).max
    x[0], x[1, 0], x[2, 1], x[40], x[41, 0], x[42], x[43, 1] = most / 2, nan, -inf, nan, inf, most / 2, -most
    return x


def _shell(x):
    """Around the first query, the distances differ by no more than a rounding."""
    x[0], x[40:90] = 1e3, 1e3 + torch.nn.functional.normalize(x[40:90])
    return x


DATA = {
    **HARD,
    "ties": lambda x: (2 * x).round(),
    "strays": _with_strays,
    "a shell": _shell,
    "a scale at which squares underflow": lambda x: x * torch.finfo(x.dtype).tiny ** 0.5 / 2**9,
    "a scale at which some squares overflow": lambda x: x * torch.finfo(x.dtype).max ** 0.5 / 2,
}


@pytest.mark.parametrize("data", DATA)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=name_of)
def test_hard_data_gives_the_same_rows(data, dtype, ranked):
    points = DATA[data](torch.randn(443, 5, dtype=dtype)).to(dtype)
    for queries, k, p in ((32, 1, 2), (32, 7, 2), (7, 3, 2), (32, 3, 1), (32, 3, 3.5), (32, 3, inf)):
        assert_as_exact(points[:queries], points[32:], k, p)
    assert ranked or "scale" in data


@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
def test_batches_strides_and_padding(dtype, ranked, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK", 5000)
    x, y = torch.randn(2, 1, 3, 20).to(dtype).mT, torch.randn(3, 203, 6).to(dtype)[..., ::2]
    x[0, 0, 9:], y[0, 2:], y[1, 150:] = nan, nan, 0
    lengths = {"x_lengths": torch.tensor([[9], [99]]), "y_lengths": torch.tensor([2, 150, 203])}
    for p in (1, 2):
        assert_as_exact(x, y, 4, p, **lengths, exclude_self=True, radius=1)
        assert_as_exact(x, y[2], 4, p, y_lengths=torch.tensor([[0], [70]]))
    offsets = {"x_offsets": torch.tensor([0, 9, 20]), "y_offsets": torch.tensor([3, 100, 200])}
    assert_as_exact(y[2, :20], y[2], 4, **offsets, exclude_self=True)
    assert len(ranked) > 5


@pytest.mark.parametrize("precision", ["none", "bf16"])
@pytest.mark.parametrize("data", ["far from the origin", "tight clusters", "strays"])
def test_few_pairs_remain_whatever_the_precision_of_products(data, precision, ranked, request):
    products = torch.backends.mkldnn.matmul
    request.addfinalizer(functools.partial(setattr, products, "fp32_precision", products.fp32_precision))
    products.fp32_precision = precision
    points = DATA[data](torch.randn(1100, 64))
    with torch.autocast("cpu", torch.bfloat16):
        assert_as_exact(points[3:35], points[35:], 8)
    assert 32 * 8 <= sum(ranked) <= 32 * 32


def test_a_compiled_graph_narrows_too(ranked):
    def search(x, offsets):
        return tritongrad.knn(x, x, 2, x_offsets=offsets, y_offsets=offsets)

    x, offsets = torch.randn(80, 2), torch.tensor([0, 40, 80])
    found = torch.compile(search, fullgraph=True, backend="eager")(x, offsets)
    assert ranked
    torch.testing.assert_close(found, search(x, offsets))
