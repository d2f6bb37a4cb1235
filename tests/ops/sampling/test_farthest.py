"""farthest_points against a plain loop in exact arithmetic, and its kernel against its reference."""

import math
from itertools import pairwise

import pytest
import torch
from support import FEW, FLOATS, LAYOUTS, forget_plans, name_of, thinned

import tritongrad
from tritongrad import farthest_points
from tritongrad._ops.sampling import tiling

ROUNDS = {"THREADS": 2, "WHOLE": 4, "BLOCK": 8, "LISTED": {99: 16}, "WIDE": 8, "ENTRIES": (5, 5)}
"""A cloud of 9 rows needs rounds, and one of 25 has more blocks than groups."""
SCHEDULES = {"whole": {}, "rounds": ROUNDS, "ordered": {**ROUNDS, "SORTED_ROWS": 0, "SORTED_K": 0, "SORTED_PAIRS": 0}}


@pytest.fixture(params=["whole", "ordered"] if FEW else SCHEDULES)
def schedule(request, monkeypatch):
    for name, value in SCHEDULES[request.param].items():
        monkeypatch.setattr(tiling, name, value)
    forget_plans()
    return request.param


def plain(cloud, k, start=0):
    """In Python's floats, which are exact for small whole numbers."""
    rows, chosen = cloud.tolist(), []
    nearest = {at: math.inf if all(map(math.isfinite, row)) else -1 for at, row in enumerate(rows)}
    while nearest and len(chosen) < k:
        last = max(nearest, key=nearest.get) if chosen else max(min(start, len(rows) - 1), 0)
        chosen.append(last)
        del nearest[last]
        for at in nearest:
            nearest[at] = min(nearest[at], sum((a - b) * (a - b) for a, b in zip(rows[at], rows[last], strict=True)))
    return chosen + [-1] * (k - len(chosen))


def whole_numbers(*shape, most=9):
    return torch.randint(-most, most + 1, shape).float()


def sampled(rig, x, k, **options):
    """The kernel's indices, which must be those of the reference on the CPU."""
    moved = {name: value.to(rig.device) if torch.is_tensor(value) else value for name, value in options.items()}
    rig.work.clear()
    found = farthest_points(x.to(rig.device), k, **moved)
    assert [each.kernel.function.__name__ for each in rig.work].count("farthest_kernel") == 1
    with tritongrad.routing("never"):
        expected = farthest_points(x.cpu(), k, **options)
    assert found.dtype == expected.dtype == torch.int64 and found.tolist() == expected.tolist()
    return found.tolist()


def test_each_row_is_the_farthest_from_those_before(rig, schedule):
    x = whole_numbers(45, 3, most=40)
    assert sampled(rig, x, 14, start=7) == plain(x, 14, 7)
    assert bool(rig.work[-1].kernel.constants["PLANNED"].block) == (schedule != "whole")
    assert (rig.work[-1].kernel.constants["AT"].order is not None) == (schedule == "ordered")


def test_ties_go_to_the_lowest_index_and_repeated_rows_come_once_each(rig, schedule):
    x = whole_numbers(26, 3, most=1)[torch.arange(26) % 11]
    found = sampled(rig, x, 28)
    assert found == plain(x, 28) and sorted(found) == [-1, -1, *range(26)]


@pytest.mark.parametrize("start", [0, 3])
def test_rows_that_are_not_finite_come_last_and_bring_none_nearer(start, rig, schedule):
    x = whole_numbers(13, 3)
    x[3, 0], x[5, 2], x[9, 1], x[10] = math.nan, math.inf, -math.inf, -math.nan
    found = sampled(rig, x, 13, start=start)
    assert found == plain(x, 13, start) and found[-3:] == [5, 9, 10]


@pytest.mark.parametrize("schedule", ["rounds"], indirect=True)
def test_rows_that_are_not_finite_come_once_each_over_several_rounds(rig, schedule):
    x = torch.tensor([math.inf, -math.inf, math.nan]).repeat_interleave(7)[:, None] * torch.ones(3)
    x[2::5, 1:] = 1
    assert sampled(rig, x, 21) == list(range(21))


@pytest.mark.parametrize("schedule", ["rounds"], indirect=True)
def test_a_block_takes_a_choice_that_only_just_reaches_it(rig, schedule):
    """Each block is one point. The second choice, 100 from the first, brings the third block from 99.1 to 98.1."""
    x = torch.tensor([[0.0, 0, 0], [100, 0, 0], [51, 85, 0], [-99, 0, 0]]).repeat_interleave(8, 0)
    assert sampled(rig, x, 4) == plain(x, 4) == [0, 8, 24, 16]


def test_a_row_whose_squares_overflow_leaves_the_rest_right(rig, schedule):
    x = whole_numbers(12, 3)
    x[4] = 3e38
    assert sampled(rig, x, 6) == plain(x, 6)


def test_lengths_and_starts_are_clamped(rig, schedule):
    x, lengths, starts = whole_numbers(2, 3, 19, 3), [[19, 0, -4], [2**40, 1, 11]], [[-1, 0, 5], [2**40, 3, 11]]
    x[1, 2, 11:] = 1e9
    found = sampled(rig, x, 4, lengths=torch.tensor(lengths), start=torch.tensor(starts))
    assert found == [
        [plain(cloud[: max(length, 0)], 4, start) for cloud, length, start in zip(*batch, strict=True)]
        for batch in zip(x, lengths, starts, strict=True)
    ]


@pytest.mark.parametrize(
    "offsets, rising",
    [([0, 3, 3, 21, 23, 33, 35], None), ([2, 15, 4, -7, 30], [2, 15, 15, 15, 30]), ([-5, 9, 99, 1], [0, 9, 35, 35])],
    ids=["rising", "falling", "outside"],
)
def test_packed_clouds_count_from_the_start_of_x(offsets, rising, rig, schedule):
    x, rising = whole_numbers(35, 3), rising or offsets
    starts = torch.arange(len(offsets) - 1, dtype=torch.int32)
    found = sampled(rig, x, 4, offsets=torch.tensor(offsets, dtype=torch.int32), start=starts)
    for cloud, (first, end) in enumerate(pairwise(rising)):
        assert found[cloud] == [at + first * (at >= 0) for at in plain(x[first:end], 4, cloud)]


@pytest.mark.parametrize("schedule", ["rounds"], indirect=True)
@pytest.mark.parametrize(
    "width, dtype, rows",
    thinned(zip((1, 2, 4, 5, 7, 8, 36, 33, 68), FLOATS * 3, (20, 2, 12, 12, 2, 12, 12, 7, 12), strict=False), 3),
    ids=name_of,
)
def test_any_width_and_dtype(width, dtype, rows, rig, schedule):
    x = whole_numbers(rows, width).to(dtype)
    x[1, -1] = math.nan
    assert sampled(rig, x, 5) == plain(x, 5)


@pytest.mark.parametrize("width, dtype", [(3, torch.float32), (7, torch.float64), (70, torch.float32)], ids=name_of)
def test_the_kernel_rounds_as_the_reference_does(width, dtype, rig):
    """Every row is as far from the first as any other, so the roundings alone decide."""
    x = torch.nn.functional.normalize(torch.randn(8, 100, width, dtype=torch.float64), dim=-1).to(dtype)
    x[:, 0] = 0
    assert len({second for _, second in sampled(rig, x, 2)}) > 3


@pytest.mark.parametrize("layout, width", [("transposed", 3), ("stepped", 12), ("misaligned", 12), ("expanded", 3)])
def test_strides_do_not_matter(layout, width, rig):
    x = LAYOUTS[layout](whole_numbers(2, 9, width).to(rig.device))
    lengths = torch.tensor([[9, 0], [5, 0]], dtype=torch.uint8, device=rig.device)[:, 0]
    assert farthest_points(x, 3, lengths=lengths).tolist() == [plain(x[0], 3), plain(x[1, :5], 3)] and rig.work


@pytest.mark.parametrize("schedule", ["ordered"], indirect=True)
def test_wide_offsets(rig, tune, schedule):
    tune(wide_from=0)
    x = whole_numbers(11, 3)
    assert sampled(rig, x, 3) == plain(x, 3) and rig.work[-1].kernel.wide


def test_nothing_to_choose(device):
    def of(shape, k, **options):
        return farthest_points(torch.zeros(shape, device=device), k, **options)

    assert of((2, 5, 3), 0).shape == (2, 0) and of((0, 5, 3), 2).shape == (0, 2)
    assert of((2, 0, 3), 2).tolist() == [[-1, -1]] * 2 and of((3, 0), 4, start=1).tolist() == [1, 0, 2, -1]
    assert of((5, 3), 2, offsets=torch.tensor([0], device=device)).shape == (0, 2)
    assert of((0, 3), 2, offsets=torch.tensor([0, 4], device=device)).tolist() == [[-1, -1]]


X, TWO = torch.zeros(2, 5, 3), torch.tensor([1, 2])


@pytest.mark.parametrize(
    "x, k, options, error, message",
    [
        ([[0.0]], 1, {}, TypeError, "x must be a tensor"),
        (X.long(), 1, {}, RuntimeError, "must be floating point"),
        (X[0, 0], 1, {}, RuntimeError, "at least 2 dims"),
        (X, 1.0, {}, TypeError, "k must be an int"),
        (X, TWO, {}, TypeError, "k must be an int"),
        (X, -1, {}, RuntimeError, "k must not be negative"),
        (X, 1, {"start": -1}, RuntimeError, "start must not be negative"),
        (X, 1, {"start": None}, TypeError, "start must be an int"),
        (X, 1, {"start": TWO[:1]}, RuntimeError, "start must have one entry for each cloud"),
        (X, 1, {"lengths": [1, 2]}, TypeError, "lengths must be a tensor"),
        (X, 1, {"lengths": TWO.float()}, RuntimeError, "lengths must hold integers"),
        (X, 1, {"lengths": TWO.to("meta")}, RuntimeError, "same device"),
        (X[0], 1, {"lengths": TWO}, RuntimeError, "lengths must have one entry for each cloud"),
        (X, 1, {"offsets": TWO}, RuntimeError, "x must have 2 dims"),
        (X[0], 1, {"offsets": TWO[:0]}, RuntimeError, "offsets must be 1-D"),
        (X[0], 1, {"offsets": TWO, "start": TWO}, RuntimeError, "start must have one entry for each cloud"),
        (X[0], 1, {"offsets": TWO, "lengths": TWO}, RuntimeError, "padded or packed"),
    ],
)
def test_bad_arguments_raise_before_any_launch(x, k, options, error, message, rig):
    with pytest.raises(error, match=message):
        farthest_points(x, k, **options)
    assert not rig.work


@pytest.mark.gpu
@pytest.mark.parametrize("data", ["normal", "voxels", "line"])
@pytest.mark.parametrize(
    "shape, k", [((3, 1000, 3), 1000), ((2, 200_001, 3), 400), ((300, 5000, 3), 9), ((3000, 64), 99)]
)
def test_real_tiles_with_many_programs(shape, k, data, rig):
    """Only a GPU runs a cloud's programs at the same time."""
    x = torch.randn(shape, device=rig.device)
    x = x if data == "normal" else (3 * x).round() if data == "voxels" else x.sort(-2).values
    with tritongrad.routing("never"):
        expected = farthest_points(x, k)
    assert all(torch.equal(farthest_points(x, k), expected) for _ in range(3)) and rig.work
