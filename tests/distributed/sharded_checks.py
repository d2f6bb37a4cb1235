"""Checks that every rank of a mesh runs together. `test_sharded.py` starts the ranks and reports each check."""

import contextlib
import copy
import functools
import itertools
import math
import operator

import pytest
import torch
import torch.distributed as c10d
from support import log_launches
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import tritongrad as tg
from tritongrad._core import compiler

R, P, S0, S1, S2 = Replicate(), Partial(), Shard(0), Shard(1), Shard(2)
INF, NAN = math.inf, math.nan
aten = torch.ops.aten
_CHECKS = []


def check(*cases, meshes=("2", "2x2")):
    """Register a check for meshes of those shapes, once for each case if there are any."""

    def register(function):
        for case in cases:
            _CHECKS.append((f"{function.__name__}-{case}", functools.partial(function, case), meshes))
        if not cases:
            _CHECKS.append((function.__name__, function, meshes))
        return function

    return register


def for_mesh(shape):
    return {name: function for name, function, meshes in _CHECKS if shape in meshes}


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def place(x, mesh, placements):
    """A DTensor leaf that equals `x`, which every rank holds, made without a collective."""
    x = x.detach().to(mesh.device_type)
    plain = [R if each.is_partial() else each for each in placements]
    local = distribute_tensor(x, mesh, plain, src_data_rank=None).to_local().clone()
    for mesh_dim, each in enumerate(placements):
        if each.is_partial() and mesh.size(mesh_dim) > 1:
            # Unequal parts of both signs, so that no nonlinear op is right on them by chance.
            local = local * (2 if mesh.get_local_rank(mesh_dim) else -1)
    result = DTensor.from_local(local, mesh, placements, shape=x.shape, stride=x.contiguous().stride())
    return result.requires_grad_(x.is_floating_point() or x.is_complex())


def everywhere(mesh, placement):
    return (placement,) * mesh.ndim


def each_of(result):
    return [result] if isinstance(result, torch.Tensor) else list(result)


def assert_same(ours, expected, **tolerance):
    if ours is None or expected is None:
        other = expected if ours is None else ours.full_tensor()
        assert other is None or not other.any()
    else:
        assert isinstance(ours, DTensor) and ours.shape == expected.shape
        # Each rank checks its own shard, which takes no collective unless a reduction is pending.
        placements = [R if each.is_partial() else each for each in ours.placements]
        expected = expected.detach().to(ours.device_mesh.device_type)
        shard = distribute_tensor(expected, ours.device_mesh, placements, src_data_rank=None).to_local()
        assert_close(ours.detach().redistribute(placements=placements).to_local(), shard, equal_nan=True, **tolerance)


def derivatives(function, inputs, incoming, second):
    """The outputs and gradients, then second derivatives. `incoming(like, at)` makes a gradient, or None."""
    outputs = each_of(function(*inputs))
    leaves = [x for x in inputs if x.requires_grad]
    pairs = [(y, grad) for at, y in enumerate(outputs) if y.requires_grad and (grad := incoming(y, at)) is not None]
    used, grads = zip(*pairs, strict=True)
    results = torch.autograd.grad(used, leaves, grads, retain_graph=True, allow_unused=True)
    if not second:
        return [*outputs, *results]
    first = torch.autograd.grad(used, leaves, grads, create_graph=True)
    weights = [incoming(grad, -1) for grad in first]
    return [*outputs, *results, *first, *torch.autograd.grad(first, [*leaves, *grads], weights, allow_unused=True)]


def agree(mesh, function, reference, tensors, placements, arriving=None, second=False, unused=(), **tolerance):
    """Compare with `reference` on whole tensors. `arriving[at]` places an incoming gradient unlike its output."""

    def whole(like, at):
        generator = torch.Generator().manual_seed(at + 1)
        grad = torch.randn(like.shape, dtype=torch.float64, generator=generator).to(like.dtype)
        return None if at in unused else grad.requires_grad_()

    def sharded(like, at):
        own = tuple(R if each.is_partial() else each for each in like.placements)
        return None if at in unused else place(whole(like, at), mesh, (arriving or {}).get(at, own))

    inputs = [place(x, mesh, each) for x, each in zip(tensors, placements, strict=True)]
    with tg.routing("always"):
        ours = derivatives(function, inputs, sharded, second)
    leaves = [x.detach().requires_grad_(each.requires_grad) for x, each in zip(tensors, inputs, strict=True)]
    for mine, expected in zip(ours, derivatives(reference, leaves, whole, second), strict=True):
        assert_same(mine, expected, **tolerance)
    return ours


def collectives(function, *inputs, arriving=None):
    """How many collectives forward and backward make. Then the outputs and the gradients."""
    with tg.routing("always"), CommDebugMode() as forward:
        outputs = each_of(function(*inputs))
    used = [y for y in outputs if y.requires_grad]
    grads = [place(torch.ones(y.shape, dtype=y.dtype), y.device_mesh, arriving or y.placements) for y in used]
    with CommDebugMode() as backward:
        results = torch.autograd.grad(used, [x for x in inputs if x.requires_grad], grads)
    return (forward.get_total_counts(), backward.get_total_counts()), outputs, results


def flipped(scan):
    return lambda x: scan(x.flip(2), 2).flip(2)


KEYS = ((..., slice(1, 3)), (slice(None), slice(-9, 9), 2), (None, ..., slice(None, None, 2)))
# Ours, torch's, and the axes that the op leaves alone, for an input of three axes whose last has 4 positions.
UNARY = {
    "diagonal": (lambda x: tg.diagonal(x, 1, -1, 1), lambda x: x.diagonal(1, -1, 1), (0,)),
    "slice": (lambda x: tg.slice(x, 2, 1, None, 2), lambda x: x[..., 1::2], (0, 1)),
    "narrow": (lambda x: tg.narrow(x, -1, -3, 2), lambda x: x.narrow(-1, -3, 2), (0, 1)),
    "select": (lambda x: tg.Select.apply(x, 2, -1), lambda x: x.select(2, -1), (0, 1)),
    "index": (lambda x: tg.index(x, (None, ..., None, 1)), lambda x: x[None, ..., None, 1], (0, 1)),
    "views": (lambda x: tg.views(x, *KEYS), lambda x: [x[key] for key in KEYS], (0, 1)),
    "split": (lambda x: tg.split(x, 3, 2), lambda x: x.split(3, 2), (0, 1)),
    "split_with_sizes": (lambda x: tg.split_with_sizes(x, [1, 0, 3], 2), lambda x: x.split([1, 0, 3], 2), (0, 1)),
    "chunk": (lambda x: tg.chunk(x, 3, -1), lambda x: x.chunk(3, -1), (0, 1)),
    "unbind": (lambda x: tg.unbind(x, 2), lambda x: x.unbind(2), (0, 1)),
    "tensor_split": (lambda x: tg.tensor_split(x, [3, 1], 2), lambda x: x.tensor_split([3, 1], 2), (0, 1)),
    "cummax": (lambda x: tg.cummax(x, 2), lambda x: x.cummax(2), (0, 1)),
    "cummin": (
        lambda x: tg.cummin(x, -1, reverse=True, return_indices=False),
        flipped(lambda x, dim: x.cummin(dim).values),
        (0, 1),
    ),
    "cumsum": (lambda x: tg.cumsum(x, 2, reverse=True), flipped(torch.cumsum), (0, 1)),
    "cumprod": (lambda x: tg.cumprod(x, 2), lambda x: x.cumprod(2), (0, 1)),
    "logcumsumexp": (lambda x: tg.logcumsumexp(x, 2), lambda x: x.logcumsumexp(2), (0, 1)),
    "diagonal_backward": (
        lambda x: tg.diagonal_backward(x, (*x.shape[:2], 4, 5), 1, 2, 3),
        lambda x: aten.diagonal_backward(x, (*x.shape[:2], 4, 5), 1, 2, 3),
        (0, 1),
    ),
    "slice_backward": (
        lambda x: tg.slice_backward(x, (*x.shape[:2], 9), 2, 1, 9, 2),
        lambda x: aten.slice_backward(x, (*x.shape[:2], 9), 2, 1, 9, 2),
        (0, 1),
    ),
    "select_backward": (
        lambda x: tg.select_backward(x, (2, *x.shape), 0, 1),
        lambda x: aten.select_backward(x, (2, *x.shape), 0, 1),
        (0, 1, 2),
    ),
}


@check(*UNARY)
def matches_unsharded(name, mesh):
    """Three rows make uneven shards, and one row makes empty ones."""
    ours, reference, _ = UNARY[name]
    if mesh.ndim == 1:
        layouts = [(3, [S0], False), (1, [S0], True), (1, [S2], False), (1, [P], False), (1, [R], False)]
    else:
        layouts = [(3, [S0, S0], True), (1, [S1, S0], False), (3, [S2, S0], True), (3, [P, S1], True)]
    for rows, placements, second in layouts:
        agree(mesh, ours, reference, [randn(rows, 3, 4)], [placements], second=second)


@check(*UNARY)
def untouched_axes_need_no_collective(name, mesh):
    ours, reference, free = UNARY[name]
    placements = (S0, Shard(free[-1]))[: mesh.ndim]
    whole = randn(3, 3, 4).requires_grad_()
    counts, outputs, (grad,) = collectives(ours, place(whole, mesh, placements))
    assert counts == (0, 0)
    assert grad.placements == placements
    expected = each_of(reference(whole))
    sum(y.sum() for y in expected if y.requires_grad).backward()
    for mine, theirs in zip([*outputs, grad], [*expected, whole.grad], strict=True):
        assert_same(mine, theirs)


@check("select", "split", "cummax", "cumprod")
def a_touched_axis_is_gathered_once(name, mesh):
    placements = (S2, S0)[: mesh.ndim]
    counts, _, (grad,) = collectives(UNARY[name][0], place(randn(2, 2, 4), mesh, placements))
    assert counts == (1, 0)
    assert grad.placements == placements


@check("diagonal", "cummax", meshes=("2",))
@check("unbind", "cumprod", meshes=("2x2",))
def gradients_may_arrive_in_any_layout(name, mesh):
    ours, reference, _ = UNARY[name]
    if mesh.ndim == 1:
        pairs = itertools.product([[R], [S0]], [[R], [S0], [S1], [P]])
    else:
        pairs = [([R, S0], [S0, P]), ([R, R], [S1, S0]), ([S0, P], [P, P]), ([S2, R], [S0, S0])]
    for placements, arriving in pairs:
        arrivals = dict.fromkeys((-1, 0, 1, 3), arriving)
        agree(mesh, ours, reference, [randn(3, 2, 4)], [placements], arrivals, second=mesh.ndim == 2)


@check()
def a_views_backward_follows_its_gradients(mesh):
    x = place(randn(3, 3, 4), mesh, everywhere(mesh, R))
    for arriving in (S0, P):
        counts, _, (grad,) = collectives(lambda x: tg.split(x, 2, 2), x, arriving=everywhere(mesh, arriving))
        assert (counts, grad.placements) == ((0, 0), everywhere(mesh, arriving))
    _, _, (grad,) = collectives(lambda x: tg.split(x, 2, 2), x, arriving=everywhere(mesh, S2))
    assert grad.placements == everywhere(mesh, R)


@check(meshes=("2x2",))
def pieces_may_disagree_or_go_unused(mesh):
    ours, reference = (lambda x: tg.split(x, 1, 2)), (lambda x: x.split(1, 2))
    for first, later in [([S0, R], [R, S0]), ([S0, S1], [S1, S0]), ([P, S2], [R, S1]), ([S2, P], [S0, P])]:
        arriving = {1: first, 3: later}
        agree(mesh, ours, reference, [randn(3, 3, 4)], [everywhere(mesh, R)], arriving, True, unused=(0, 2))
    agree(mesh, ours, reference, [randn(3, 3, 4)], [everywhere(mesh, S0)], unused=(0, 1, 3))


@check()
def a_partial_passes_through_views(mesh):
    for reduction in ("sum", "max"):
        local = randn(3, 3) * (c10d.get_rank() - 0.5)
        x = DTensor.from_local(local, mesh, everywhere(mesh, Partial(reduction)))
        with CommDebugMode() as seen:
            y = tg.diagonal(x)
        assert seen.get_total_counts() == 0 and y.placements == x.placements
        assert_same(y, x.full_tensor().diagonal())


@check()
def raw_scatter(mesh):
    for rows, placements in [(3, [S0, S1]), (1, [S0, R]), (2, [P, S0])]:
        grad, indices = randn(rows, 4), torch.randint(4, (rows, 4))
        layouts = placements[: mesh.ndim], everywhere(mesh, R), everywhere(mesh, S1)
        operands = [place(x, mesh, each) for x, each in zip((grad, grad, indices), layouts, strict=True)]
        with torch.no_grad():
            result = tg.cummaxmin_backward(*operands, 1)
        assert_same(result, aten.cummaxmin_backward(grad, grad, indices, 1))


def norm_of_difference(p, dim=None, keepdim=False):
    return lambda a, b: torch.linalg.vector_norm(a - b, p, dim, keepdim)


@check(2, 1, 0.5, -2, INF, meshes=("2",))
@check(3, -INF, meshes=("2x2",))
def dist_matches_unsharded(p, mesh):
    if mesh.ndim == 1:
        cases = [
            ((3, 4), [S0], (4,), [R], None, False),
            ((1, 3), [S0], (1, 3), [P], None, False),
            ((2, 3), [S1], (2, 1), [S0], 1, True),
            ((1, 3), [S0], (3,), [R], -1, False),
        ]
    else:
        cases = [
            ((3, 4), [S0, S1], (4,), [R, R], None, False),
            ((3, 4), [S0, S0], (3, 4), [S1, R], None, True),
            ((1, 3), [S0, S1], (3,), [P, R], 1, False),
            ((3, 1, 3), [R, S0], (3, 2, 3), [S1, R], (1, 2), True),
            ((), [R, P], (3,), [R, S0], None, False),
            ((3, 2), [R, R], (2,), [R, R], None, False),
        ]
    for at, (first, here, other, there, dim, keepdim) in enumerate(cases):
        ours = functools.partial(tg.dist, p=p, dim=dim, keepdim=keepdim)
        tensors = [randn(*first), randn(*other)]
        second = mesh.ndim == 2 or at == 0
        agree(mesh, ours, norm_of_difference(p, dim, keepdim), tensors, [here, there], second=second)


@check(meshes=("2",))
def arguments_changed_after_the_call_change_nothing(mesh):
    def take(ops, x):
        start, sizes = torch.tensor(0), [2, 1, 2, 1]
        views = ops.narrow(x, 1, start, 2), ops.split(x, sizes, 1)[1]
        start += 2
        sizes[:] = [1, 1, 2, 2]
        return views

    ours, reference = functools.partial(take, tg), functools.partial(take, torch)
    agree(mesh, ours, reference, [randn(4, 6)], [[R]], {0: [S0], 1: [S0]}, second=True)


@check(meshes=("2",))
def a_gradient_on_another_mesh_is_refused(mesh):
    other = DeviceMesh(mesh.device_type, [1, 0])
    for op in (lambda x: tg.narrow(x, 1, 0, 2), lambda x: tg.cumsum(x, 1)):
        y = op(place(randn(4, 3), mesh, [S0]))
        with pytest.raises(RuntimeError, match="different meshes"):
            y.backward(place(randn(*y.shape), other, [S0]).detach())


@check(meshes=("2",))
def an_empty_shard_keeps_step_in_a_checkpoint(mesh):
    def scans(ops, x):
        x = x.sin()
        return ops.cumsum(x, 0), ops.cumsum(x, 1)

    ours = functools.partial(checkpoint, functools.partial(scans, tg), use_reentrant=False)
    agree(mesh, ours, functools.partial(scans, torch), [randn(1, 4)], [[S0]])


@check()
def dist_makes_one_collective(mesh):
    for placements, p in itertools.product([(S0, S1), (S0, S0), (S0, R)], [2, INF]):
        placements = placements[: mesh.ndim]
        a, b = place(randn(5, 4), mesh, placements), place(randn(1), mesh, everywhere(mesh, R))
        counts, (result,), grads = collectives(functools.partial(tg.dist, p=p), a, b)
        assert counts == (1, 0)
        assert result.placements == everywhere(mesh, R)
        assert result.item() == pytest.approx(torch.dist(a.full_tensor(), b.full_tensor(), p).item())
        assert grads[0].placements == placements
        assert grads[1].placements == tuple(P if each.is_shard() else R for each in placements)
    a = place(randn(5, 4), mesh, everywhere(mesh, S0))
    counts, (result,), _ = collectives(lambda a, b: tg.dist(a, b, dim=1), a, b)
    assert counts == (0, 0) and result.placements == a.placements


@check("as_routed", "torch")
def dist_is_right_at_its_edges(path, mesh):
    rows = [
        ([3e19, 4e19], 2, 5e19, [0.6, 0.8]),
        ([3e-30, 4e-30], 2, 5e-30, [0.6, 0.8]),
        ([0, 0], 2, 0, [0, 0]),
        ([0, 4, 4], 0.5, 16, [0, 2, 2]),
        ([3, -3, 1, 3], INF, 3, [1 / 3, -1 / 3, 0, 1 / 3]),
        ([1, 2, -1], -INF, 1, [0.5, 0, -0.5]),
        ([1, 2, 0], -1, 0, [0, 0, 0]),
        ([1, 0, NAN], INF, NAN, [0, 0, 0]),
        ([1, 0, NAN], -INF, NAN, [0, 0, 0]),
        ([1, 0, NAN], 1, NAN, [1, 0, 0]),
        ([1, 0, NAN], 3, NAN, [NAN] * 3),
        ([1, 0, NAN], 0, 2, None),
        ([], 2, 0, []),
    ]
    zero = place(torch.zeros(()), mesh, everywhere(mesh, R)).detach()
    for values, p, expected, slopes in rows:
        x = place(torch.tensor(values, dtype=torch.float32), mesh, everywhere(mesh, S0))
        with CommDebugMode() if path == "torch" else contextlib.nullcontext():
            result = tg.dist(x, zero, p)
            result.backward()
        assert result.item() == pytest.approx(expected, rel=1e-5, abs=0, nan_ok=True), (values, p)
        assert_same(x.grad, None if slopes is None else torch.tensor(slopes, dtype=torch.float32))


@check()
def dist_keeps_dtypes(mesh):
    half, whole = torch.tensor([300, 0, 400], dtype=torch.float16), torch.tensor([0, 0, 0])
    a, b = (place(x, mesh, everywhere(mesh, S0)) for x in (half, whole))
    result = tg.dist(a, b)
    result.backward()
    assert_same(result, torch.tensor(500, dtype=torch.float16))
    assert_same(a.grad, torch.tensor([0.6, 0, 0.8], dtype=torch.float16))
    tensors = [torch.complex(randn(3, 2), randn(3, 2)), randn(2)]
    agree(mesh, tg.dist, norm_of_difference(2), tensors, [everywhere(mesh, S0), everywhere(mesh, R)])


@check(3, meshes=("2",))
@check(1, 2, meshes=("2x2",))
def pairwise_matches_unsharded(p, mesh):
    # torch's own cdist and pdist have no second derivative.
    second = compiler.has_kernels(torch.device("cpu"))
    if mesh.ndim == 1:
        cases = [((3, 3), [S0], (2, 3), [S0]), ((1, 3), [S0], (2, 3), [R]), ((2, 3), [S1], (3, 1, 3), [S0])]
    else:
        cases = [((3, 3), [S0, R], (1, 3), [R, S0]), ((3, 1, 3), [S0, S1], (1, 2, 3), [S0, P])]
    for first, here, other, there in cases:
        reference = lambda a, b: norm_of_difference(p, -1)(a.unsqueeze(-2), b.unsqueeze(-3))  # noqa: E731
        tensors = [randn(*first), randn(*other)]
        agree(mesh, functools.partial(tg.cdist, p=p), reference, tensors, [here, there], second=second)
    ours, reference = functools.partial(tg.pdist, p=p), functools.partial(torch.pdist, p=p)
    agree(mesh, ours, reference, [randn(3, 3)], [(S0, S1)[: mesh.ndim]])


@check()
def cdist_of_sharded_rows_needs_no_collective(mesh):
    a, b = place(randn(5, 3), mesh, (S0, R)[: mesh.ndim]), place(randn(3, 3), mesh, (R, S0)[: mesh.ndim])
    counts, (result,), grads = collectives(tg.cdist, a, b)
    assert counts == (0, 0)
    assert result.placements == (S0, S1)[: mesh.ndim]
    assert [grad.placements for grad in grads] == [(S0, P)[: mesh.ndim], (P, S0)[: mesh.ndim]]


@check()
def an_empty_shard_adds_nothing_to_a_gradient(mesh):
    # Far from anything that the rank without rows might make up: the cube of that distance overflows.
    tensors = [torch.tensor([[1e160, 3.0]], dtype=torch.float64), torch.tensor([[1e160, 1.0]], dtype=torch.float64)]
    ours, reference = functools.partial(tg.cdist, p=3), functools.partial(torch.cdist, p=3)
    agree(mesh, ours, reference, tensors, [everywhere(mesh, S0), everywhere(mesh, R)])


def chain(ops, x, target):
    left, right = ops.split(x * x, 2, 2)
    peaks = ops.cummax(left * right, 1).values
    return ops.dist(ops.diagonal(ops.cumprod(peaks, 2), 0, 1, 2), target, 3) * ops.select(x, 1, 0).mean()


@check("plain", "checkpointed")
def composes_with_dtensor_ops(how, mesh):
    ours = functools.partial(chain, tg)
    if how == "checkpointed":
        ours = functools.partial(checkpoint, ours, use_reentrant=False)
    for rows in (1, 4):
        tensors, placements = [randn(rows, 2, 4), randn(2)], [(S0, S2)[: mesh.ndim], everywhere(mesh, R)]
        agree(mesh, ours, functools.partial(chain, torch), tensors, placements, {0: everywhere(mesh, R)})


@check()
def results_have_the_strides_they_claim(mesh):
    whole = randn(4, 2, 6)
    for placement in (S0, S2):
        x = place(whole, mesh, everywhere(mesh, placement)).transpose(1, 2)
        for op in (lambda x: tg.narrow(x, 1, 1, 3), lambda x: tg.cumsum(x, 2), lambda x: tg.chunk(x, 2, 1)[1]):
            y = op(x)
            assert y.to_local().is_contiguous() or not y.is_contiguous()
            assert_same(y.contiguous(), op(whole.transpose(1, 2)))


@check()
def views_share_memory_with_their_base(mesh):
    whole = randn(3, 2, 2)
    x = place(whole, mesh, everywhere(mesh, S0))
    with torch.no_grad():
        tg.diagonal(x, 0, 1, 2).mul_(2)
    whole.diagonal(0, 1, 2).mul_(2)
    assert_same(x, whole)
    with torch.inference_mode():
        y = tg.cumsum(tg.diagonal(x, 0, 1, 2), 1)
    assert_same(y, whole.diagonal(0, 1, 2).cumsum(1))


@check()
def in_place_writes_raise_or_are_right(mesh):
    def fresh():
        return place(randn(4, 2, 2), mesh, everywhere(mesh, S0)) * 1

    with pytest.raises(RuntimeError, match="modified inplace"):
        tg.diagonal(fresh(), 0, 1, 2).mul_(2)
    with pytest.raises(RuntimeError, match="modified inplace"):
        tg.select(fresh().detach(), 1, 0).mul_(tg.select(fresh(), 1, 0))
    base = fresh()
    view = tg.select(base, 1, 0)
    base.mul_(2)
    with pytest.raises(RuntimeError, match="modified inplace"):
        view.sum()
    cumprod = functools.partial(tg.cumprod, dim=1)
    for op in (cumprod, lambda x: tg.dist(x, fresh()), lambda x: tg.cdist(x, fresh())):
        for target in (0, 1):
            if (op, target) == (cumprod, 1) and not compiler.has_kernels(fresh().device):  # it saves only its input
                doubled = (lambda x: cumprod(x).mul_(2)), (lambda x: x.cumprod(1) * 2)
                agree(mesh, *doubled, [randn(4, 2, 2)], [everywhere(mesh, S0)])
                continue
            x = fresh()
            y = op(x)
            (x, y)[target].mul_(2)
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                y.sum().backward()
    ours, reference = (lambda x: tg.cumsum(x, 1).mul_(3)), (lambda x: x.cumsum(1) * 3)
    agree(mesh, ours, reference, [randn(3, 2)], [everywhere(mesh, S0)])


@check()
def leaves_do_not_share_a_gradient(mesh):
    """The backward of each of these may return the incoming gradient itself."""
    for op, context in itertools.product(
        [lambda x: tg.cumsum(x, 1), lambda x: tg.index(x, ...), lambda x: tg.unbind(x, 1)[0]],
        [CommDebugMode, lambda: tg.routing("always")],
    ):
        a, b = (place(randn(4, 1), mesh, everywhere(mesh, S0)) for _ in range(2))
        with context():
            for _ in range(2):
                ((op(a) + op(b)) * 3).sum().backward()
        for leaf in (a, b):
            assert_same(leaf.grad, torch.full((4, 1), 6, dtype=torch.float64))


@check(meshes=("2",))
def works_wherever_dtensor_does(mesh):
    whole = randn(4, 3)
    x = place(whole, mesh, [S0])
    pending = x.redistribute(placements=[R], async_op=True)
    assert_same(tg.cummax(pending, 0).values, whole.cummax(0).values)
    assert torch.func.grad(lambda scale: scale * len(tg.cumsum(x.detach(), 1)))(torch.ones(())) == 4
    # Rank 1 is outside this mesh.
    x = distribute_tensor(whole, DeviceMesh("cpu", [0]), [S0], src_data_rank=None).requires_grad_()
    tg.cumsum(tg.narrow(x, 1, 0, 2), 1).sum().backward()
    assert x.grad.to_local().tolist() == ([] if c10d.get_rank() else [[2, 1, 0]] * 4)
    peaks = tg.cummax(tg.split(x, 2, 1)[0], 1).values
    tg.dist(tg.cdist(peaks, peaks), tg.select(tg.pdist(x), 0, 0)).backward()
    assert (peaks.shape, x.grad.shape) == ((4, 2), (4, 3))


@check()
def bad_calls_raise_on_every_rank(mesh):
    """One row, so that some ranks hold nothing."""
    whole = randn(1, 4)
    x = place(whole, mesh, everywhere(mesh, S0))
    line = DeviceMesh("cpu", list(range(mesh.size())), mesh_dim_names=("other",))
    elsewhere = place(whole, line, [R])
    with CommDebugMode() as seen:
        for op in (tg.dist, tg.cdist):
            for pair in ((x, whole), (whole, x)):
                with pytest.raises(RuntimeError, match="mixed with a plain Tensor"):
                    op(*pair)
            with pytest.raises(RuntimeError, match="different meshes"):
                op(x, elsewhere)
    assert seen.get_total_counts() == 0
    for call in (
        lambda x: tg.select(x, 0, 1),
        lambda x: tg.narrow(x, 1, 3, 2),
        lambda x: tg.diagonal(x, 0, 1, -1),
        lambda x: tg.split(x, [1, 1], 1),
        lambda x: tg.index(x, (0, 0, 0)),
        lambda x: tg.cummax(x, 2),
        lambda x: tg.cumsum(x, 0.5),
        lambda x: tg.dist(x, 1.0),
        lambda x: tg.dist(x, x, dim=(1, -1)),
        lambda x: tg.dist(x, tg.narrow(x, 1, 0, 3)),
        lambda x: tg.dist(tg.narrow(x, 1, 0, 0), tg.narrow(x, 1, 0, 0), INF),
        lambda x: tg.cdist(x, x, -1),
        lambda x: tg.cdist(x, tg.narrow(x, 1, 0, 3)),
        lambda x: tg.pdist(tg.select(x, 0, 0)),
        lambda x: tg.select_backward(x, (2, 1, 3), 0, 0),
    ):
        with pytest.raises((RuntimeError, IndexError, TypeError)) as plain:
            call(whole)
        with pytest.raises(plain.type):
            call(x)


@check()
def advanced_keys_go_to_dtensor(mesh):
    whole, rows = randn(4, 3), torch.tensor([2, 0])
    x = place(whole, mesh, everywhere(mesh, S1)).detach()
    assert_same(tg.index(x, place(rows, mesh, everywhere(mesh, R))), whole[rows])


@check(meshes=("2x2",))
def fsdp_over_tensor_parallel_shards(mesh):
    """Such a parameter has a strided shard, which no rule describes."""
    mesh = DeviceMesh("cpu", mesh.mesh, mesh_dim_names=("data", "model"))
    whole = randn(8, 3).requires_grad_()
    layer = torch.nn.Module()
    layer.weight = torch.nn.Parameter(place(whole, mesh["model"], [S0]))
    fully_shard(layer, mesh=mesh["data"])

    def loss(ops, x):
        return ops.dist(ops.cumsum(x, 1), ops.select(x, 0, 5))

    ours, expected = loss(tg, layer.weight), loss(torch, whole)
    ours.backward()
    expected.backward()
    assert_same(ours, expected)
    assert_same(layer.weight.grad, whole.grad)
    assert layer.weight.grad.placements == layer.weight.placements


WITH_KERNELS = {name: entry[:2] for name, entry in UNARY.items()} | {
    "dist": (lambda x: tg.dist(x, x.cos()), lambda x: torch.dist(x, x.cos())),
    "cdist": (lambda x: tg.cdist(x, x.cos()), lambda x: torch.cdist(x, x.cos())),
    "knn": (lambda x: tg.knn(x, x.cos(), 2), lambda x: torch.cdist(x, x.cos()).topk(2, largest=False)),
}


@check(*WITH_KERNELS, meshes=("1", "2"))
def the_kernels_do_the_work(name, mesh):
    ours, reference = WITH_KERNELS[name]
    whole = randn(2, 3, 4).requires_grad_()
    x = place(whole.float(), mesh, [S0])
    with pytest.MonkeyPatch.context() as patch, tg.routing("always"), tg.record() as calls:
        log_launches(patch, launches := [])
        outputs = [y for y in each_of(ours(x)) if y.requires_grad]
        # A raw gradient does its work in forward.
        before = 0 if name.endswith("_backward") else len(launches)
        torch.autograd.backward(outputs, [y.detach().sin() for y in outputs])
    assert [(call.op, call.path) for call in calls] == [(name, "triton")]
    assert len(launches) > before
    assert x.grad.to_local().device.type == mesh.device_type

    expected = [y for y in each_of(reference(whole)) if y.requires_grad]
    torch.autograd.backward(expected, [y.detach().sin() for y in expected])
    for mine, theirs in zip([*outputs, x.grad], [*expected, whole.grad], strict=True):
        assert_same(mine, theirs.float(), rtol=1e-3, atol=1e-4)


@check("dist", "cdist", meshes=("1", "2"))
def record_says_when_backward_uses_formulas(name, mesh):
    x = place(randn(2, 3, 4).float().requires_grad_(), mesh, [S0])
    with tg.record() as calls:
        result = WITH_KERNELS[name][0](x)
    assert [call.path for call in calls] == ["triton"]
    torch.autograd.grad(result, x, result.detach(), create_graph=True)
    assert [call.path for call in calls] == ["torch"]


class Block(torch.nn.Module):
    """Takes several views of a parameter, and of an activation, in separate calls and in a loop."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(randn(4, 4))
        self.steps = torch.nn.Parameter(randn(30, 4) / 8)

    def forward(self, x, index):
        states = x.new_zeros(12, *x.shape)
        with contextlib.nullcontext() if index is operator.getitem else tg.enabled():
            for t in range(12):
                states[t] = x = x + self.steps[t] * self.steps[t + 1]
        x = states.mean(0)
        top, bottom = index(self.weight, slice(0, 2)), index(self.weight, slice(1, 3))
        hidden = (x @ torch.cat([top, bottom]).T + index(self.weight, 3)).tanh()
        return index(hidden, (..., slice(0, 1))) * index(hidden, (..., slice(2, 3))) + hidden


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = torch.nn.ModuleList([Block(), Block()])

    def forward(self, x, index):
        for block in self.blocks:
            x = block(x, index)
        return x.square().mean()


@check("ddp", "fsdp", "fsdp_without_resharding")
def trains_like_torch(wrapper, mesh):
    reference = Model()
    model = inner = copy.deepcopy(reference)
    if wrapper == "ddp":
        model = DistributedDataParallel(inner)
    else:
        mesh = DeviceMesh("cpu", mesh.mesh, mesh_dim_names=("replicas", "shards")[-mesh.ndim :])
        for module in (*model.blocks, model):
            fully_shard(module, mesh=mesh, reshard_after_forward=wrapper == "fsdp")
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (model, reference)]
    alive = []
    for step in range(3):
        batches = randn(mesh.size(), 2, 4)
        with tg.routing("always"), tg.record() as calls:
            if step == 1:
                # Its nodes are older than all those of the forward that is differentiated.
                with model.no_sync() if wrapper == "ddp" else contextlib.nullcontext():
                    alive.append(model(randn(2, 4), tg.index))
            loss = model(batches[c10d.get_rank()], tg.index)
        assert calls and all(call.path != "torch" for call in calls)
        loss.backward()
        reference(batches, operator.getitem).backward()
        for ours, expected in zip(inner.parameters(), reference.parameters(), strict=True):
            assert_close(ours.grad if wrapper == "ddp" else ours.grad.full_tensor(), expected.grad)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
