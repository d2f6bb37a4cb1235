"""cdist and pdist on tensor cores, on data that makes a matrix product cancel."""

from dataclasses import replace
from math import inf, nan

import pytest
import torch
from support import HARD, PRODUCTS, SEARCH, assert_accurate, assert_same_bits, reached

import tritongrad
from tritongrad._core.plan import Plan
from tritongrad._ops.distances.kernels.products import LEFT_OUT
from tritongrad._ops.distances.plan import operands, tensor_cores
from tritongrad._ops.distances.reference.problem import Problem
from tritongrad._ops.neighbours import plan as neighbours


def _in_classes(points, labels, apart=1000):
    return points + apart * torch.randn(len(points), points.shape[1])[labels]


def _numbers(points):
    return torch.arange(len(points))


GROUPED = {
    "classes in turn": lambda points: _in_classes(points, _numbers(points) % 2),
    "sorted classes": lambda points: _in_classes(points, _numbers(points) * 4 // len(points)),
    "outliers": lambda points: points * torch.where(_numbers(points) % 9 == 4, 1e7, 1)[:, None],
    "padding": lambda points: points.masked_fill(_numbers(points)[:, None] % 5 < 2, 1e9),
}
"""One centre, if it is the mean, leaves a quarter of these pairs or more too close for a product."""
DATA = {
    **HARD,
    "padding": GROUPED["padding"],
    "classes of classes": lambda points: _in_classes(GROUPED["classes in turn"](points), _numbers(points) % 6, 10),
    "tiny, and mostly zero": lambda points: points * 1e-8 * (torch.arange(len(points)) % 30 % 13 < 5)[:, None],
    "constant rows": lambda points: points[:, :1].expand(points.shape).contiguous(),
    "normal": lambda points: points,
    # Tensor cores truncate, which adds up where all products have one sign. These pairs are barely not close.
    "of one sign": lambda points: (
        (1 + 0.4 * points) * (-1) ** torch.arange(len(points)).div(3, rounding_mode="floor")[:, None]
    ),
}


def exact(x, y):
    return torch.cdist(x.double(), y.double(), 2, "donot_use_mm_for_euclid_dist")


def assert_exact(found, expected, operands, rig):
    torch.testing.assert_close(found.double(), expected, rtol=1e-5, atol=0)
    incoming = torch.randn_like(found)
    wanted = torch.autograd.grad(expected, operands, incoming.double())
    grads, again = (torch.autograd.grad(found, operands, incoming, retain_graph=True) for _ in range(2))
    for grad, second, each in zip(grads, again, wanted, strict=True):
        assert_accurate(grad, each.double())
        assert_same_bits(grad, second)
    assert {"distance", "distance_gradient"} <= reached(rig.work)


@pytest.mark.parametrize("data", DATA)
def test_cdist_is_exact(data, rig, tune):
    tune(**PRODUCTS)
    points = DATA[data](torch.randn(30, 20)).to(rig.device)
    x, y = points[:12].requires_grad_(), points[12:].requires_grad_()
    assert_exact(tritongrad.cdist(x, y), exact(x, y), [x, y], rig)


@pytest.mark.parametrize("data", ["tight clusters", "repeated rows"])
def test_pdist_is_exact(data, rig, tune):
    tune(**PRODUCTS)
    x = DATA[data](torch.randn(19, 20)).to(rig.device).requires_grad_()
    assert_exact(tritongrad.pdist(x), torch.pdist(x.double()), [x], rig)


@pytest.mark.parametrize("data", GROUPED)
def test_classes_and_outliers_leave_few_pairs_to_repair(data, rig):
    x = GROUPED[data](torch.randn(32, 16)).to(rig.device)
    y = torch.cat([x, x]) * (1 + 1e-4 * torch.randn(64, 16, device=rig.device) * (data != "padding"))
    plan = tensor_cores.plan_forward(Problem(2.0, torch.float32, (False, False), pairs=True, products=True), x, y)
    (found,) = Plan(plan.outputs, plan.launches[:-1], plan.scratch).run(x, y)
    kept = found != LEFT_OUT.value
    torch.testing.assert_close(found[kept].double(), exact(x, y)[kept], rtol=1e-5, atol=0)
    assert kept.float().mean() > 0.9


@pytest.mark.parametrize("shared", [False, True], ids=["own rows", "shared rows"])
def test_each_batch_may_have_its_own_classes(shared, rig, tune):
    tune(**PRODUCTS, **{"wide_from": 0} if shared else {})
    points = torch.stack([torch.randn(17, 16), GROUPED["classes in turn"](torch.randn(17, 16))]).to(rig.device)
    x, y = points[:, :5].requires_grad_(), (points[1, 5:] if shared else points[:, 5:]).requires_grad_()
    assert_exact(tritongrad.cdist(x, y, squared=shared), exact(x, y) ** (1 + shared), [x, y], rig)
    assert ("wide" if shared else "narrow") in reached(rig.work)


def test_the_tiles_of_cards_with_fewer_registers_to_spare(rig, tune, monkeypatch):
    tune(**PRODUCTS, **SEARCH)
    for module in (operands, neighbours):
        monkeypatch.setattr(module, "capability_of", lambda x: (8, 6))
    x, y = (torch.randn(rows, 20, device=rig.device, requires_grad=True) for rows in (40, 24))
    assert_exact(tritongrad.cdist(x, y), exact(x, y), [y], rig)
    assert tritongrad.knn(y[:2], x, 3).indices.equal(exact(y[:2], x).topk(3, largest=False).indices)
    tiles = {each.kernel.function.__name__: each.kernel.constants.get("TILE") for each in rig.work}
    assert tiles["distance_gradient_kernel"].others == 32 and tiles["products_kernel"].warps == 8


def test_anchors_whose_distance_underflows_are_repaired(rig, tune):
    tune(**PRODUCTS)
    rows = torch.randn(2, 16, device=rig.device) * 1e-22
    x, y = rows.repeat(8, 1).requires_grad_(), rows.repeat(8, 1)
    assert_exact(tritongrad.cdist(x, y), exact(x, y), [x], rig)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(3101, 160), (1501, 1024), (600, 4100)], ids=str)
@pytest.mark.parametrize("data", DATA)
def test_real_sizes_are_exact(data, shape, rig, tune):
    tune(products_from=0)
    points = DATA[data](torch.randn(shape)).to(rig.device)
    x, y = (part.requires_grad_() for part in points.tensor_split(2))
    found, expected = tritongrad.cdist(x, y), torch.cat([exact(part, y) for part in x.split(128)])
    assert_exact(found, expected, [x, y], rig)


@pytest.mark.gpu
def test_a_real_pdist_is_exact(rig):
    x = DATA["repeated rows"](torch.randn(3001, 128)).index_add(0, torch.arange(9, 3001), torch.randn(2992, 128))
    x = x.to(rig.device).requires_grad_()
    assert_exact(tritongrad.pdist(x), torch.pdist(x.double()), [x], rig)


def test_zero_rows_at_the_centre_leave_room_for_tiny_ones(rig, tune):
    tune(**PRODUCTS)
    x, y = (torch.randn(rows, 16, device=rig.device) * 1e-8 for rows in (4, 128))
    y[16:] = 0  # nearly all of the sample
    assert_exact(tritongrad.cdist(x.requires_grad_(), y), exact(x, y), [x], rig)


def test_rounding_does_not_add_up_over_very_wide_rows(rig, tune, monkeypatch):
    tune(**PRODUCTS)
    if rig.device.type == "cpu":  # the interpreter would spend most of its time on padding
        monkeypatch.setattr(tensor_cores, "PADDING", 16)
        monkeypatch.setattr(tensor_cores, "FORWARD_TILE", replace(tensor_cores.FORWARD_TILE, rows=16, others=16))
    x, y = (torch.rand(rows, 1, device=rig.device).repeat(1, 12288) for rows in (16, 16))
    torch.testing.assert_close(tritongrad.cdist(x[:2], y).double(), exact(x[:2], y), rtol=3e-6, atol=0)
    nearest = tritongrad.knn(x[:1], y, 16).distances
    torch.testing.assert_close(nearest.double(), exact(x[:1], y).sort().values, rtol=3e-6, atol=0)
    assert {"distance", "ranking"} <= reached(rig.work)


def test_a_wide_row_keeps_the_many_terms_that_follow_a_large_one(rig):
    y = torch.full((1, 2**14), 0.9 * 2.0**-30, device=rig.device)
    y[0, 0] = 1
    nearest = tritongrad.knn(torch.zeros_like(y), y, 1, p=1).distances
    torch.testing.assert_close(nearest.double(), y.double().sum(1, keepdim=True), rtol=2e-7, atol=0)
    assert "ranking" in reached(rig.work)


def test_a_row_that_is_not_finite_spoils_only_its_own_pairs(rig, tune):
    tune(**PRODUCTS)
    x, y = torch.randn(4, 16, device=rig.device), torch.randn(6, 16, device=rig.device)
    y[0, 3], y[4, 0] = nan, inf
    x.requires_grad_()
    found = tritongrad.cdist(x, y)
    assert_accurate(found, exact(x, y))
    (wanted,) = torch.autograd.grad(exact(x, y[1:4]).sum(), x)
    assert_accurate(torch.autograd.grad(found[:, 1:4].sum(), x)[0], wanted.double())
    assert "distance_gradient" in reached(rig.work)


@pytest.mark.parametrize("needs_grad", [False, True])
@pytest.mark.parametrize(
    "mode, kernels",
    [
        ("use_mm_for_euclid_dist_if_necessary", {"distance"}),
        ("donot_use_mm_for_euclid_dist", {"norm"}),
        ("use_mm_for_euclid_dist", set()),
    ],
)
def test_each_compute_mode_keeps_its_meaning(mode, kernels, needs_grad, rig, tune):
    tune(**PRODUCTS)
    x = torch.full((26, 16), 10000.0, device=rig.device, requires_grad=needs_grad)
    with tritongrad.routing("auto"):
        found = tritongrad.cdist(x, x + 1, compute_mode=mode)
    assert reached(rig.work) & {"distance", "norm"} == kernels
    assert found.equal(torch.full_like(found, 4) if kernels else torch.cdist(x, x + 1, compute_mode=mode))


@pytest.mark.parametrize("routing", ["always", "never"])
def test_only_p_2_may_be_squared(routing, rig):
    x = torch.ones(3, 4, device=rig.device)
    with tritongrad.routing(routing):
        for call in (lambda: tritongrad.cdist(x, x, 1, squared=True), lambda: tritongrad.pdist(x, 3, squared=True)):
            with pytest.raises(RuntimeError, match="needs p=2"):
                call()
    assert not rig.work
