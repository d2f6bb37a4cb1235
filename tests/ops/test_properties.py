"""Random shapes, strides, dtypes, dims and tiles against float64. The examples are the same on every run."""

import math
from itertools import pairwise
from math import inf

import einops
import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from records import BY_NAME, Sample, check
from support import CUT, FEW, FLOATS, HALF, LAYOUTS, SERIAL

seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=2 if FEW else 12 if HALF else 25,
    phases=[Phase.generate] if FEW else [Phase.generate, Phase.shrink],  # each step of shrinking would compile
    suppress_health_check=list(HealthCheck),
)
sizes = st.sampled_from([4, 3, 8, 2, 1, 5, 9, 16])
tiles = st.sampled_from([CUT, SERIAL, {**CUT, "max_tile": 64}, {**CUT, "wide_from": 0}, {"max_tile": 256}, {}])


def shapes(least, most=4, elements=160):
    return st.lists(sizes, min_size=least, max_size=most).filter(lambda shape: math.prod(shape) <= elements).map(tuple)


def dims(shape):
    return st.integers(-len(shape), len(shape) - 1)


def broadcasting(draw, shape):
    kept = shape[draw(st.sampled_from([0, 0, 0, 1, len(shape)])) :]
    return tuple(size if draw(st.integers(0, 3)) < 3 else 1 for size in kept)


def laid_out(draw, x):
    """Any order of the dims in memory, perhaps with gaps or an offset, and perhaps one dim expanded."""
    names = [f"d{dim}" for dim in range(x.ndim)]
    if not names:
        return LAYOUTS["misaligned"](x)
    logical, stored = " ".join(names), " ".join(draw(st.permutations(names)))
    gaps = LAYOUTS[draw(st.sampled_from(["dense", "dense", "stepped", "padded", "misaligned"]))]
    x = einops.rearrange(gaps(einops.rearrange(x, f"{logical} -> {stored}")), f"{stored} -> {logical}")
    if x.numel() and draw(st.integers(0, 4)) == 4:
        x = x.narrow(draw(dims(x.shape)), 0, 1).expand(x.shape)
    return x


def verify(name, sample, draw, rig, tune, idle=False):
    record = BY_NAME[name]
    tune(**draw(tiles))
    torch.manual_seed(draw(st.integers(0, 9)))
    dense = record.operands(sample, draw(st.sampled_from(FLOATS)), rig.device)
    operands = [laid_out(draw, x.detach()).detach().requires_grad_(x.requires_grad) for x in dense]
    unused = draw(st.sets(st.integers(1, 6)))
    check(record, sample, operands, rig, lay=lambda x: laid_out(draw, x), use=lambda at: at not in unused, idle=idle)


def keys(draw, shape):
    items = []
    for size in shape:
        bound = st.none() | st.integers(-size - 1, size + 1)
        cut = st.builds(slice, bound, bound, st.sampled_from([None, 1, 2, 3]))
        items.append(draw(st.just(slice(None)) | st.integers(-size, size - 1) | cut))
    start, stop = sorted(draw(st.tuples(*[st.integers(0, len(items))] * 2)))
    if draw(st.booleans()):
        items[start:stop] = [...]
    if draw(st.integers(0, 3)) == 3:
        items.insert(start, None)
    return tuple(items)


def view_arguments(name, draw, shape):
    dim = draw(dims(shape))
    cuts = draw(st.lists(st.integers(0, shape[dim]), max_size=6))
    edges = [0, *sorted(cuts), shape[dim]]
    if name == "diagonal":
        return draw(st.integers(-3, 3)), *draw(st.permutations(range(len(shape))))[:2]
    if name == "index":
        return (keys(draw, shape),)
    if name == "views":
        bands = [(slice(None),) * (dim % len(shape)) + (slice(a, b),) for a, b in pairwise(edges)]
        return draw(st.permutations(bands)) + [keys(draw, shape) for _ in range(draw(st.integers(0, 2)))]
    return {
        "split": ([b - a for a, b in pairwise(edges)], dim),
        "tensor_split": (cuts, dim),
        "unbind": (dim,),
    }[name]


@pytest.mark.parametrize("backend", ["triton", "portable", "numpy"])
@pytest.mark.parametrize("name", ["diagonal", "index", "views", "split", "unbind", "tensor_split"])
@seeded
@given(data=st.data())
def test_views(name, rig, tune, data):
    shape = data.draw(shapes(2 if name == "diagonal" else 1, 5, 400))
    # A view of everything may hand its incoming gradient on with no work.
    sample = Sample(shape, *view_arguments(name, data.draw, shape))
    verify(name, sample, data.draw, rig, tune, idle=name in ("diagonal", "index", "views"))


@pytest.mark.parametrize("name", ["cummax", "cummin", "cumsum", "cumprod", "logcumsumexp", "cummaxmin_backward"])
@settings(seeded, max_examples=1 if FEW else 5 if HALF else 10)
@given(data=st.data())
def test_scans(name, rig, tune, data):
    shape = data.draw(shapes(1, elements=100) | st.tuples(st.integers(17, 40), st.integers(1, 3)))
    dim, options = data.draw(dims(shape)), {} if name == "cummaxmin_backward" else {"reverse": data.draw(st.booleans())}
    verify(name, Sample([shape] * len(BY_NAME[name].samples[0].shapes), dim, **options), data.draw, rig, tune)


@pytest.mark.parametrize("whole", [True, False])
@seeded
@given(data=st.data())
def test_dist(whole, rig, tune, data):
    shape = data.draw(shapes(1))
    operands = [broadcasting(data.draw, shape) for _ in range(2)]
    rank = max(map(len, operands))
    dim = None if whole or not rank else tuple(data.draw(st.sets(st.integers(0, rank - 1), min_size=1)))
    p = data.draw(st.sampled_from([2, 1, 3, 0.5, -1.5, inf, -inf]))
    verify("dist", Sample(operands, p, dim=dim, keepdim=data.draw(st.booleans())), data.draw, rig, tune)


@pytest.mark.parametrize("name", ["cdist", "pdist"])
@seeded
@given(data=st.data())
def test_pairwise_distances(name, rig, tune, data):
    width, batch = data.draw(sizes.filter(lambda size: size < 9)), data.draw(shapes(0, 2, 4))
    operands = [(*broadcasting(data.draw, batch), data.draw(st.integers(1, 9)), width) for _ in range(2)]
    operands = operands if name == "cdist" else (data.draw(st.integers(2, 10)), width)
    verify(name, Sample(operands, data.draw(st.sampled_from([2, 1, 3, 0.5, inf]))), data.draw, rig, tune)
