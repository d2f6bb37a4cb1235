"""The kernels under torch.func, against plain autograd on one sample at a time, in float64."""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable
from math import inf, nan
from typing import NamedTuple

import pytest
import torch
from public import tensors
from records import loop, nearest, selective_loop
from support import FEW, PRODUCTS, reached, thinned
from torch import func
from torch.nn.functional import pairwise_distance
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import tritongrad as tg
from tritongrad._core import compiler, transforms
from tritongrad._core.compiler import KernelFailure
from tritongrad._core.specialization import Specialization
from tritongrad._ops.neighbours import query
from tritongrad._ops.sampling.api import first_within

pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop", "ignore:.*torch.jit.script")


class Loops:
    """torch.func's transforms, in loops and plain autograd."""

    @staticmethod
    def vmap(f, dims):
        def mapped(*args):
            count = next(x.shape[dim] for x, dim in zip(args, dims, strict=True) if dim is not None)
            each = [[x] * count if dim is None else x.unbind(dim) for x, dim in zip(args, dims, strict=True)]
            return list(map(torch.stack, zip(*map(tensors, map(f, *each)), strict=True)))

        return mapped

    @staticmethod
    def grad(f, places):
        def gradient(*args):
            args = [(x.clone() if x.requires_grad else x.clone().requires_grad_()) if at in places else x
                    for at, x in enumerate(args)]  # fmt: skip
            varied = [args[at] for at in places]
            total = f(*args) + 0 * varied[0].sum().nan_to_num()
            return torch.autograd.grad(total, varied, create_graph=True, materialize_grads=True)

        return gradient

    @staticmethod
    def jacrev(f, places):
        """Of a function that gives a vector."""

        def jacobian(*args):
            rows = [Loops.grad(lambda *args, at=at: f(*args)[at], places)(*args) for at in range(len(f(*args)))]
            return list(map(torch.stack, zip(*rows, strict=True)))

        return jacobian


class Mask(tuple):
    """The shape of resets."""


class Lengths(tuple):
    """The shape of lengths, which are 2 or 3."""


class Op(NamedTuple):
    name: str
    ours: Callable
    plain: Callable
    shapes: list

    def operands(self, dims=(), samples=(2,)):
        """With the `samples` at each of the `dims` that is not None."""
        made = []
        for shape, dim in itertools.zip_longest(self.shapes, dims):
            x = torch.rand((*samples * (dim is not None), *shape), dtype=torch.float64)
            x = x < 0.4 if type(shape) is Mask else (2 + 2 * x).long() if type(shape) is Lengths else x + 0.25
            made.append(x if dim is None else x.movedim(0, dim).contiguous())
        return made

    @property
    def floats(self):
        return tuple(at for at, shape in enumerate(self.shapes) if type(shape) is tuple)

    def __repr__(self):
        return self.name


def _segments(combine, x, resets, reverse=False, first=None):
    """A scan along dim 0, which is exclusive if it has a `first` result."""
    resets, h, results = resets.expand(x.shape), None, {}
    for t in range(len(x))[:: -1 if reverse else 1]:
        before = torch.full_like(x[t], first or 0) if h is None else torch.where(resets[t], first or 0, h)
        h = x[t] if h is None else torch.where(resets[t], x[t], combine(h, x[t]))
        results[t] = h if first is None else before
    return torch.stack([results[t] for t in range(len(x))])


def _matrix(x, y, p=2):
    return (x.unsqueeze(-2) - y.unsqueeze(-3)).abs().pow(p).sum(-1).pow(1 / p)


def _triangle(x, p=2):
    return torch.cat([_matrix(x[at : at + 1], x[at + 1 :], p)[0] for at in range(len(x) - 1)])


def _padded(x, y, x_lengths, y_lengths):
    matrix = _matrix(x, y).masked_fill(torch.arange(y.shape[-2]) >= y_lengths[..., None, None], inf)
    return matrix.amin(-1).masked_fill(torch.arange(x.shape[-2]) >= x_lengths[..., None], 0)


def _knn_padded(x, y, x_lengths, y_lengths):
    distances, indices = tg.knn(x, y, 1, x_lengths=x_lengths, y_lengths=y_lengths)
    return distances.masked_fill(indices < 0, 0)[..., 0]


def _knn_packed(x, y):
    offsets = torch.tensor([[0, 1, 3], [0, 2, 4]], device=x.device)
    return tuple(tg.knn(x, y, 1, x_offsets=offsets[0], y_offsets=offsets[1], radius=9))


def _packed(x, y):
    own = torch.tensor([0, 1, 1])[:, None] == torch.tensor([0, 0, 1, 1])
    return tuple(_matrix(x, y).masked_fill(~own, inf).min(-1, keepdim=True))


def _chamfer(x, y):
    return _matrix(x, y).amin(-1).mean(-1) + _matrix(x, y).amin(-2).mean(-1)


def _recurrence(scan, a, b, initial, resets):
    if scan is tg.linear_scan:
        return scan(a, b, 0, initial=initial, resets=resets, reverse=True, return_last_state=True)
    return (h := scan(a, b, 0, initial=initial, resets=resets, reverse=True)), h[0]


def _mamba(scan, u, delta, A, B, C, D=None, z=None, bias=None, initial=None, resets=None):
    return scan(u, delta.mT, -A, B, C, D, z, bias, True, True, initial=initial, resets=resets)


def _either(name, call, ours, plain, shapes):
    return Op(name, functools.partial(call, ours), functools.partial(call, plain), shapes)


def _selective(name, *shapes):
    return _either(name, _mamba, tg.selective_scan, selective_loop, [(2, 2, 3), (2, 3, 2), (2, 2), *shapes])


_LINES = [(3, 2), Mask((3, 1))]
OPS = [
    Op("cummax", lambda x: tg.cummax(x, -1), lambda x: x.cummax(-1), [(2, 3)]),
    Op(
        "cummin with resets",
        lambda x, resets: tg.cummin(x, 0, resets=resets, reverse=True, return_indices=False),
        lambda x, resets: _segments(torch.minimum, x, resets, True),
        _LINES,
    ),
    Op("cumsum", lambda x: tg.cumsum(x, 1), lambda x: x.cumsum(1), [(2, 3)]),
    Op("cumsum of a scalar", lambda x: tg.cumsum(x, -1), lambda x: x, [()]),
    Op("cumprod", lambda x: tg.cumprod(x, 0), lambda x: x.cumprod(0), [(3,)]),
    Op(
        "cumprod with resets",
        lambda x, resets: tg.cumprod(x, 0, resets=resets, exclusive=True),
        lambda x, resets: _segments(torch.mul, x, resets, first=1),
        _LINES,
    ),
    Op(
        "logcumsumexp with resets",
        lambda x, resets: tg.logcumsumexp(x, 0, resets=resets, reverse=True),
        lambda x, resets: _segments(torch.logaddexp, x, resets, True),
        _LINES,
    ),
    Op("linear_scan", lambda a, b: tg.linear_scan(a, b, -1), lambda a, b: loop(a, b, -1), [(2, 3), (3,)]),
    _either("linear_scan, a broadcast gate", _recurrence, tg.linear_scan, loop, [(2,), (3, 2), (2,), Mask((3, 1))]),
    _either(
        "linear_scan, complex",
        lambda scan, phase, b: torch.view_as_real(scan((phase * 1j).exp().conj(), b, 0)),
        tg.linear_scan,
        loop,
        [(2,), (3, 2)],
    ),
    _selective("selective_scan", (2, 2, 3), (2, 2, 2, 3), (2,), (2, 2, 3), (2,), (2, 2, 2), Mask((2, 3))),
    _selective("selective_scan, a fixed B", (2, 2), (2, 2, 3)),
    _selective("selective_scan, a fixed B and C", (2, 2), (2, 2)),
    Op("dist", lambda a, b: tg.dist(a, b, 3), lambda a, b: (a - b).abs().pow(3).sum().pow(1 / 3), [(3,), (2, 3)]),
    Op(
        "dist with ties",
        lambda a, b: tg.dist(a, b, inf, dim=0, keepdim=True),
        lambda a, b: (a - b).abs().amax(0, keepdim=True),
        [(2, 3), ()],
    ),
    Op("dist of scalars", lambda a, b: tg.dist(a, b, keepdim=True), lambda a, b: (a - b).abs(), [(), ()]),
    Op("pairwise_distance", tg.enabled()(lambda a, b: pairwise_distance(a, b)), pairwise_distance, [(2, 3), (3,)]),
    Op("cdist", tg.cdist, _matrix, [(2, 2), (2, 3, 2)]),
    Op("pdist", tg.pdist, _triangle, [(4, 2)]),
    Op("knn", lambda x, y: tuple(tg.knn(x, y, 2)), lambda x, y: tuple(nearest(x, y, 2)), [(2, 2, 2), (3, 2)]),
    Op("knn with lengths", _knn_padded, _padded, [(3, 2), (2, 3, 2), Lengths(()), Lengths((2,))]),
    Op("knn with offsets", _knn_packed, _packed, [(3, 2), (4, 2)]),
    Op("chamfer", tg.chamfer, _chamfer, [(1, 2, 2), (3, 2)]),
]  # fmt: skip
OP = {op.name: op for op in OPS}


def total(f):
    """A loss whose gradient differs from element to element, and depends on the values."""

    def loss(*args):
        results = [x.flatten() for x in tensors(f(*args)) if x.is_floating_point()]
        return sum((x + torch.arange(len(x), device=x.device)).sin().sum() for x in results)

    return loss


def pair(f):
    """Two losses, as a vector."""
    return lambda *args: torch.stack([total(f)(*args), total(lambda *args: tensors(f(*args))[0] * 2)(*args)])


def mapping(op, *only):
    """in_dims that put the samples first and last in turn."""
    return tuple([-(at % 2) if at in only or not only else None for at in range(len(op.shapes))])


def under_autograd(f, op, order=1):
    def run(*args):
        g = f
        for _ in range(order):
            g = Loops.grad(total(g), op.floats)
        return g(*args)

    return run


def twice(lib, inner, op):
    """The outer vmap has the first operand, and the inner one the last."""
    return lib.vmap(lib.vmap(inner, mapping(op, len(op.shapes) - 1)), mapping(op, 0))


FIRST_ORDER = {
    "vmap": lambda lib, f, op, dims: lib.vmap(f, dims),
    "vmap(grad)": lambda lib, f, op, dims: lib.vmap(lib.grad(total(f), op.floats), dims),
    "vmap(grad of one)": lambda lib, f, op, dims: lib.vmap(lib.grad(total(f), op.floats[:1]), dims),
    "grad(vmap)": lambda lib, f, op, dims: lib.grad(total(lib.vmap(f, dims)), op.floats),
    "autograd(vmap)": lambda lib, f, op, dims: under_autograd(lib.vmap(f, dims), op),
    "vmap(jacrev)": lambda lib, f, op, dims: lib.vmap(lib.jacrev(pair(f), op.floats), dims),
    "jacrev(vmap)": lambda lib, f, op, dims: lib.jacrev(pair(lib.vmap(f, dims)), op.floats),
}
SECOND_ORDER = {
    "vmap(grad(grad))": lambda lib, f, op, dims: lib.vmap(
        lib.grad(total(lib.grad(total(f), op.floats)), op.floats), dims
    ),
    "grad(vmap(grad of another))": lambda lib, f, op, dims: lib.grad(
        total(lib.vmap(lib.grad(total(f), op.floats[-1:]), dims)), op.floats[:1]
    ),
    "autograd(vmap(grad))": lambda lib, f, op, dims: under_autograd(lib.vmap(lib.grad(total(f), op.floats), dims), op),
    "autograd(autograd(vmap))": lambda lib, f, op, dims: under_autograd(lib.vmap(f, dims), op, 2),
    "jacrev(jacrev(vmap))": lambda lib, f, op, dims: lib.jacrev(
        pair(lib.jacrev(pair(lib.vmap(f, dims)), op.floats)), op.floats
    ),
}
NESTINGS = FIRST_ORDER | SECOND_ORDER


def agree(build, op, operands, device, ours=None):
    """`build(lib, f)` is a function of the operands. This gives the calls that ours made."""
    with tg.record() as calls:
        found = tensors(build(func, ours or op.ours)(*[x.to(device) for x in operands]))
    expected = tensors(build(Loops, op.plain)(*operands))
    torch.testing.assert_close(found, expected, check_device=False, rtol=1e-6, atol=1e-7, equal_nan=True)
    return calls


def nested(name, op, dims, device):
    return agree(lambda lib, f: NESTINGS[name](lib, f, op, dims), op, op.operands(dims), device)


def paths(calls):
    return {call.path for call in calls}


@pytest.fixture
def plans(monkeypatch):
    """The direction of each plan that runs under a transform."""
    seen, run = [], transforms.run_planned
    monkeypatch.setattr(transforms, "run_planned", lambda *args: (seen.append(args[0].__name__), run(*args))[1])
    return seen


@pytest.fixture
def quick(monkeypatch):
    """The same, with torch's ops in place of the kernels, so that the rules can meet every nesting in little time."""
    seen = []

    def fail(planner, *args):
        seen.append(planner.__name__)
        raise KernelFailure("left out")

    monkeypatch.setattr(transforms, "run_planned", fail)
    return seen


def named(names):
    return pytest.mark.parametrize("op", [OP[name] for name in names.split("; ")], ids=repr)


FAMILIES = named("cummin with resets; linear_scan, a broadcast gate; selective_scan, a fixed B; dist; pdist; knn")
SOME = named("cummax; linear_scan; cdist")


@(FAMILIES if FEW else pytest.mark.parametrize("op", OPS, ids=repr))
def test_per_sample_gradients_take_one_plan_each_way(op, rig, plans):
    """All but the first operand are shared."""
    calls = nested("vmap(grad)", op, mapping(op, 0), rig.device)
    assert {(call.path, call.reason) for call in calls} == {("triton", "inside torch.func")} and rig.work
    one_by_one = {"selective_scan, a fixed B and C": ["plan_backward"], "knn with offsets": ["plan_forward"]}
    assert sorted(plans) == sorted(["plan_forward", "plan_backward"] * len(calls) + one_by_one.get(op.name, []))


def _mappings(op):
    """Every operand mapped, and then each one alone."""
    return list(dict.fromkeys([mapping(op), *[mapping(op, at) for at in range(len(op.shapes))]]))


@pytest.mark.parametrize("name", NESTINGS)
@pytest.mark.parametrize("op", OPS, ids=repr)
def test_every_nesting(op, name, device, quick):
    """The nestings take the mappings in turn, and per-sample gradients take them all."""
    every = _mappings(op)
    for dims in every if name == "vmap(grad)" else [every[list(NESTINGS).index(name) % len(every)]]:
        nested(name, op, dims, device)
    assert "plan_forward" in quick and ("plan_backward" in quick) == (name != "vmap")


@pytest.mark.parametrize("name, mapped", thinned([("vmap(jacrev)", 2), ("autograd(vmap)", 0)], 1))
@FAMILIES
def test_the_kernels_take_what_the_rules_give_them(op, name, mapped, rig, plans):
    dims = mapping(op, mapped % len(op.shapes))
    assert paths(nested(name, op, dims, rig.device)) == {"triton"} and rig.work
    assert plans[-1] == "plan_backward"


@pytest.mark.parametrize("op", OPS, ids=repr)
def test_a_vmap_inside_another(op, device, quick):
    first, *others = op.operands(mapping(op, len(op.shapes) - 1), (3,))
    operands = torch.stack([first, first * 0.9]), *others
    for inner in (lambda lib, f: f, lambda lib, f: lib.grad(total(f), op.floats)):
        agree(lambda lib, f, inner=inner: twice(lib, inner(lib, f), op), op, operands, device)
    assert "plan_backward" in quick


@pytest.fixture
def no_kernels(monkeypatch, launches):
    monkeypatch.setattr(compiler, "has_kernels", lambda device: False)
    yield
    assert not launches


@pytest.mark.parametrize("op", OPS, ids=repr)
def test_a_device_without_kernels(op, no_kernels):
    """Where only C, D or z is mapped, the samples share selective_scan's last state, but not its gradient."""
    calls = [call for dims in _mappings(op) for call in nested("grad(vmap)", op, dims, "cpu")]
    calls += nested("grad(vmap(grad of another))", op, mapping(op, 0), "cpu")
    assert {(call.path, call.reason) for call in calls} == {("torch", "no kernels for cpu")}


@pytest.mark.parametrize("mapped", [2, 4])
def test_selective_scan_with_a_complex_a(mapped, no_kernels):
    op = OP["selective_scan, a fixed B"]._replace(shapes=[(2, 2, 3), (2, 3, 2), (2, 2), (2, 2), (2, 2, 6)])

    def turning(f):
        return lambda u, delta, A, *weights: [x.abs() for x in f(u, delta, A * (1 + 1j), *weights)]

    nested("grad(vmap)", op._replace(ours=turning(op.ours), plain=turning(op.plain)), mapping(op, mapped), "cpu")


def test_knn_takes_samples_one_by_one_where_their_rows_together_are_too_many(device, quick, monkeypatch):
    monkeypatch.setattr(query, "MAX_ROWS", 7)
    nested("vmap(grad)", OP["knn"], (0, None), device)
    assert quick == ["plan_forward"] * 2 + ["plan_backward"] * 2


@pytest.mark.parametrize("dims", [(0, 0), (1, None), (None, 0)], ids=str)
def test_the_sampling_ops_take_samples_as_more_clouds(dims, rig, plans):
    def sampled(x, lengths):
        offsets = torch.cat([lengths[:1] * 0, lengths[:1], lengths[:1] + 2])
        return (
            tg.farthest_points(x, 3, lengths=lengths, start=lengths - 2),
            tg.farthest_points(x[0], 2, offsets=offsets),
            first_within(x[:, :2], x, 2, 0.5, y_lengths=lengths),
        )

    x, lengths = Op("", None, None, [(2, 5, 2), Lengths((2,))]).operands(dims)
    x, lengths = x.to(rig.device, torch.float32).requires_grad_(), lengths.to(rig.device)
    with tg.record() as calls:
        found = func.vmap(sampled, dims)(x, lengths)
    assert paths(calls) == {"triton"} and len(plans) == 4 and rig.work
    with tg.routing("never"):
        torch.testing.assert_close(found, Loops.vmap(sampled, dims)(x, lengths))


def _directional(f, args):
    """The Hessian of `total(f)` times the floats among `args`, with zeros for the others."""
    places = [at for at, x in enumerate(args) if x.is_floating_point()]

    def along(*varied):
        return sum((grad * args[at]).sum() for at, grad in zip(places, Loops.grad(total(f), places)(*varied)))  # noqa: B905

    return Loops.grad(along, places)(*args)


@FAMILIES
def test_forward_mode_inside_and_outside(op, device, quick):
    operands = op.operands()
    expected, floats = _directional(op.plain, operands), tuple(operands[at].to(device) for at in op.floats)

    def loss(*floats):
        return total(op.ours)(*floats, *[x.to(device) for x in operands[len(floats) :]])

    def jvp(f, *primals):
        return func.jvp(f, primals, floats)[1]

    with tg.record() as calls:
        outside = jvp(func.grad(loss, op.floats), *floats)
        inside = func.grad(functools.partial(jvp, loss), op.floats)(*floats)
        hessian = func.hessian(loss)(*floats)
    assert not quick and {call.reason for call in calls} == {"forward-mode AD is on"}
    torch.testing.assert_close([outside, inside], [expected] * 2, check_device=False)
    torch.testing.assert_close(hessian, func.jacrev(func.jacrev(loss))(*floats))

    # Here forward is ours, and only backward meets forward mode.
    one, quick[:] = floats[0].new_ones(()), []
    with tg.record() as calls:
        tangents = func.jvp(func.vjp(loss, *floats)[1], (one,), (one,))[1]
    assert "plan_backward" not in quick
    torch.testing.assert_close(tangents, Loops.grad(total(op.plain), op.floats)(*operands), check_device=False)


@SOME
def test_chunks_of_samples(op, device, quick):
    dims = mapping(op, 0)

    def chunked(lib, f):
        if lib is Loops:
            return lib.vmap(lib.jacrev(pair(f), op.floats), dims)
        return lib.vmap(lib.jacrev(pair(f), op.floats, chunk_size=1), dims, chunk_size=2)

    agree(chunked, op, op.operands(dims, (3,)), device)


@pytest.mark.parametrize("op", OPS, ids=repr)
def test_no_samples(op, device, quick):
    dims = mapping(op, 0)
    operands, one = ([x.to(device) for x in op.operands(dims, (count,))] for count in (0, 1))

    def both_ways(f, *args):
        floats = len(op.floats)
        result, pullback = func.vjp(lambda *varied: tensors(f(*varied, *args[floats:]))[0], *args[:floats])
        return result, *pullback(result)

    found, expected = (func.vmap(functools.partial(both_ways, op.ours), dims)(*each) for each in (operands, one))
    torch.testing.assert_close(found, [x[:0] for x in expected])
    found = both_ways(func.vmap(op.ours, dims), *operands)[1:]
    torch.testing.assert_close(found, [torch.zeros_like(operands[at]) for at in op.floats])


@FAMILIES
def test_a_vmap_over_autograd_runs_backwards_plan(op, device, quick, monkeypatch):
    monkeypatch.setattr(Specialization, "forward", lambda spec, *x: spec.function.forward_in_torch(spec.settings, *x))

    def rows(lib, f):
        def gradients(*args):
            leaves = [args[at].clone().requires_grad_() for at in op.floats]
            losses = pair(f)(*leaves, *args[len(leaves) :])
            backward = functools.partial(torch.autograd.grad, losses, leaves, retain_graph=True)
            return lib.vmap(backward, (0,))(torch.eye(2).to(losses))

        return gradients

    assert paths(agree(rows, op, op.operands(), device)) == {"triton"} and "plan_backward" in quick


@SOME
def test_a_pullback_outlives_its_transforms(op, device, quick):
    x, *others = [x.to(device) for x in op.operands()]
    kept = []

    def outer(x):
        loss, pullback = func.vjp(lambda x: total(op.ours)(x, *others), x)
        return kept.append(pullback) or loss

    func.grad(outer)(x.requires_grad_())
    (found,), (expected,) = kept[0](x.new_ones(())), Loops.grad(total(op.plain), (0,))(x, *others)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*[torch.autograd.grad((each * x).sum(), x) for each in (found, expected)])


@pytest.mark.parametrize("kernels", [True, False])
@named("cumprod; linear_scan; selective_scan, a fixed B; cdist")
def test_no_grad_holds_for_every_transform(op, kernels, device, quick, request):
    if not kernels:
        request.getfixturevalue("no_kernels")

    def stopped(f, x, *others):
        with torch.no_grad():
            constant = tensors(f(x, *others))[0]
        return constant.sum() * x.pow(3).sum()

    agree(
        lambda lib, f: lib.grad(total(lib.grad(functools.partial(stopped, f), (0,))), (0,)), op, op.operands(), device
    )
    assert quick == ["plan_forward"] * kernels


def test_what_is_not_saved_may_be_overwritten(rig):
    def overwriting(ops, x):
        x = x * 1
        x += ops.cumsum(x, 0).mul_(2)
        return x.add_(ops.cumsum(constant, 0).mul_(x[0].detach())).sin().sum()

    x, constant = torch.randn(3, device=rig.device), torch.randn(3, device=rig.device)
    torch.testing.assert_close(*[func.grad(functools.partial(overwriting, ops))(x) for ops in (tg, torch)])
    assert len(rig.work) == 3
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        func.vmap(func.grad(lambda x: tg.cumprod(x, 0).mul_(2).sum()))(x[None])


def test_only_the_gradients_that_a_transform_asks_for_are_computed(device, monkeypatch):
    wanted, run = [], transforms.run_planned
    monkeypatch.setattr(transforms, "run_planned", lambda *args: (wanted.append(args[1].wanted), run(*args))[1])
    x, y = OP["cdist"].operands((0,))
    func.vmap(func.grad(total(tg.cdist)), (0, None))(x.to(device), y.to(device).requires_grad_())
    assert wanted == [(True, True), (True, False)]


def test_a_graph_is_freed_without_the_collector(device, quick, no_gc):
    func.grad(torch.sum)(torch.ones(1))  # the first use imports Dynamo, which leaves the callers' frames in a cycle
    x = torch.rand(2, 3, device=device, requires_grad=True)
    result = func.vmap(lambda x: tg.cumprod(x, 0))(x)
    gradient = func.vmap(func.grad(lambda x: tg.cumprod(x, 0).sum()))(x)
    alive = [weakref.ref(each.untyped_storage()) for each in (result, gradient)]
    del result, gradient
    x.sum().backward()  # another pass makes autograd's GPU thread let go of the previous one's gradients
    assert [each() for each in alive] == [None, None]


@pytest.mark.parametrize("detour", [lambda: tg.routing("never"), lambda: FlopCounterMode(display=False)])
@pytest.mark.parametrize("detoured", ["forward", "backward"])
@named("cdist" if FEW else "cumprod; cdist")
def test_a_checkpoint_whose_passes_differ_in_routing(op, detoured, detour, rig):
    dims = mapping(op, 0)
    x, *others = [x.to(rig.device) for x in op.operands(dims)]
    with detour() if detoured == "forward" else contextlib.nullcontext():
        loss = checkpoint(total(func.vmap(op.ours, dims)), x.requires_grad_(), *others, use_reentrant=False)
    assert bool(rig.work) == (detoured == "backward")
    with detour() if detoured == "backward" else contextlib.nullcontext():
        found = torch.autograd.grad(loss, x)
    torch.testing.assert_close(found, Loops.grad(total(func.vmap(op.plain, dims)), (0,))(x, *others))


def test_a_second_derivative_under_saved_tensor_hooks(device, quick):
    with torch.autograd.graph.save_on_cpu():
        nested("autograd(autograd(vmap))", OP["cdist"], (0, None), device)


def test_record_tells_of_each_way_that_leaves_the_kernels(rig):
    op, dims = OP["cummax"], (0,)
    with tg.routing("never"):
        assert [call.reason for call in nested("vmap(grad)", op, dims, rig.device)] == ["routing is 'never'"]
    with FlopCounterMode(display=False):
        assert [call.reason for call in nested("vmap(grad)", op, dims, rig.device)] == ["a dispatch mode is active"]
    assert not rig.work
    assert paths(nested("vmap(grad(grad))", op, dims, rig.device)) == {"torch"}

    x = op.operands(dims)[0].to(rig.device).requires_grad_()
    with tg.record() as calls:
        values = func.vmap(op.ours)(x).values
    assert paths(calls) == {"triton"}
    torch.autograd.grad(values, x, torch.ones_like(values)[None], is_grads_batched=True)
    assert paths(calls) == {"torch"}


@pytest.mark.parametrize("p", thinned([2, 1, 3, inf], 1))
def test_pdist_has_the_gradient_of_an_eager_call_where_rows_are_equal_or_not_finite(p, rig):
    x = torch.randn(3, 4, 2, device=rig.device)
    x[0, 1], x[1, 3, 0], x[2, 3, 1] = x[0, 0], inf, nan

    def loss(x):
        return tg.pdist(x, p)[[0, 1, 3]].sum()  # the last row is not used

    expected = Loops.vmap(Loops.grad(loss, (0,)), (0,))(x)[0]
    torch.testing.assert_close(func.vmap(func.grad(loss))(x), expected, equal_nan=True)
    torch.testing.assert_close(func.grad(lambda x: func.vmap(loss)(x).sum())(x), expected, equal_nan=True)


@pytest.mark.parametrize("op", thinned([OP[name] for name in ("cumprod with resets", "dist", "pdist")], 1), ids=repr)
def test_half_types_give_what_eager_calls_give(op, rig):
    dims = mapping(op, 0)
    operands = [x.to(rig.device, torch.bfloat16 if x.is_floating_point() else None) for x in op.operands(dims)]

    def eager(*args):
        leaves = [args[at].clone().requires_grad_() for at in op.floats]
        return torch.autograd.grad(total(op.ours)(*leaves, *args[len(leaves) :]), leaves)

    found = NESTINGS["vmap(grad)"](func, op.ours, op, dims)(*operands)
    torch.testing.assert_close(found, Loops.vmap(eager, dims)(*operands))


def test_per_sample_gradients_on_tensor_cores(rig, tune):
    tune(**PRODUCTS)
    x, y = torch.randn(2, 3, 32, device=rig.device), torch.randn(4, 32, device=rig.device)
    found = func.vmap(func.grad(total(tg.cdist), (0, 1)), (0, None))(x, y)
    assert {"distance", "distance_gradient"} <= reached(rig.work)
    expected = Loops.vmap(Loops.grad(total(_matrix), (0, 1)), (0, None))(x.double(), y.double())
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4, check_dtype=False)


class _Prototypes(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.centres = torch.nn.Parameter(torch.randn(3, 2, dtype=torch.float64))

    def forward(self, x):
        return torch.cdist(x.cumsum(0), self.centres).sin().sum()


def test_per_sample_gradients_of_a_patched_module(rig):
    model, x = _Prototypes().to(rig.device), torch.randn(2, 4, 2, dtype=torch.float64, device=rig.device)
    expected = torch.stack([torch.autograd.grad(model(each), model.centres)[0] for each in x])
    tg.patch(model)
    with tg.record() as calls:
        gradient = func.grad(lambda parameters, x: func.functional_call(model, parameters, x))
        found = func.vmap(gradient, (None, 0))(dict(model.named_parameters()), x)
    assert [(call.op, call.path) for call in calls] == [("cumsum", "triton"), ("cdist", "triton")] and rig.work
    torch.testing.assert_close(found["centres"], expected)


def test_inside_torch_compile(device):
    op, dims = OP["cdist"], (0, None)
    torch.compiler.reset()

    def gradients(lib, f):
        cumsum = tg.cumsum if lib is func else torch.cumsum
        mapped = lib.vmap(lib.grad(lambda x, y: f(cumsum(x, 0), y).sin().sum(), (0, 1)), dims)
        return torch.compile(mapped, backend="eager", fullgraph=True) if lib is func else mapped

    agree(gradients, op, op.operands(dims), device)


def test_a_backward_that_dynamo_watches_keeps_its_plan(device, quick):
    x, y = (x.to(device).requires_grad_() for x in OP["cdist"].operands((0,)))
    loss = total(func.vmap(tg.cdist, (0, None)))(x, y)
    torch.compile(lambda loss: (loss * 1).backward(), backend="eager")(loss)
    assert quick == ["plan_forward", "plan_backward"]
    torch.testing.assert_close(
        (x.grad, y.grad), torch.autograd.grad(total(func.vmap(_matrix, (0, None)))(x, y), (x, y))
    )
