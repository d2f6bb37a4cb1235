"""The distances and neighbours where no kernel runs: on the CPU, under torch.func and tracers, and with no float64."""

from math import inf, nan

import pytest
import torch
import torch.nn.functional as F
from records import doubles, nearest
from support import assert_accurate, forget_plans, name_of
from torch import func
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import tritongrad
from tritongrad._core import compiler
from tritongrad._ops.distances.reference import blocks, formulas, host_direct, host_products

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")


@pytest.fixture(autouse=True)
def no_kernels(monkeypatch, launches):
    """The CPU as it is without Triton's interpreter. Even small problems take the matrix product."""
    monkeypatch.setattr(compiler, "has_kernels", lambda device: False)
    monkeypatch.setattr(host_products, "LEAST_TERMS", 0)
    forget_plans()
    yield
    assert not launches


def module_of(function):
    return type("Model", (torch.nn.Module,), {"forward": lambda self, x, y: function(x, y)})()


def eagerly(function, x, y, incoming, create_graph=False):
    x, y = x.detach().requires_grad_(), y.detach().requires_grad_()
    result = function(x, y)
    return result, *torch.autograd.grad(result, [x, y], incoming.to(result), create_graph=create_graph)


def by_vjp(function, x, y, incoming):
    result, pull = func.vjp(function, x, y)
    return result, *pull(incoming.to(result))


def with_a_tangent(function, x, y, incoming):
    with forward_ad.dual_level():
        return eagerly(lambda x, y: function(forward_ad.make_dual(x, torch.ones_like(x)), y), x, y, incoming)


def compiled(function, *args):
    torch._dynamo.reset()
    return eagerly(torch.compile(function, fullgraph=True, backend="eager"), *args)


WAYS = {
    "eager": eagerly,
    "create_graph": lambda *args: eagerly(*args, create_graph=True),
    "vjp": by_vjp,
    "dual": with_a_tangent,
    "export": lambda f, x, y, incoming: eagerly(torch.export.export(module_of(f), (x, y)).module(), x, y, incoming),
    "compile": compiled,
}
"""Each gives the result and both gradients."""
OPS = {
    "dist": lambda x, y, p: tritongrad.dist(x[:, None], y, p, dim=-1),
    "cdist": tritongrad.cdist,
    "pdist": lambda x, y, p: tritongrad.pdist(torch.cat([x, y]), p)[: len(y)][None],
}
"""Each gives a matrix of distances, though pdist only for an x of one row."""


def exact(x, y, p=2):
    return torch.linalg.vector_norm(x.unsqueeze(-2) - y.unsqueeze(-3), p, -1)


@pytest.mark.parametrize("p", [2, 3, 9.5])
@pytest.mark.parametrize("way", WAYS)
def test_the_references_have_the_range_of_the_kernels(way, p):
    """The rows are huge, tiny, equal to the query, and infinite, NaN or out of range but not used."""
    x = torch.zeros(1, 2)
    y = torch.tensor([[3e19, 4e19], [3e-30, -4e-30], [1e30, 0], [0, 0], [inf, 1], [nan, 1], [3.3e38, 3.3e38]])
    incoming = torch.tensor([[1, 1e-20, 1e20, 1, 0, 0, 0]])
    peaks = y[:4].double().abs().amax(1).clamp(min=1e-40)
    result, of_x, of_y = eagerly(lambda x, y: exact(x, y, p), x.double(), y[:4] / peaks[:, None], incoming[:, :4])
    expected = F.pad(result * peaks, (0, 3), value=inf), of_x, F.pad(of_y, (0, 0, 0, 3))
    expected[0][0, 5] = nan
    for op in OPS.values():
        for found, wanted in zip(WAYS[way](lambda x, y: op(x, y, p), x, y, incoming), expected, strict=True):  # noqa: B023
            torch.testing.assert_close(found.double(), wanted, rtol=3e-6, atol=0, equal_nan=True)


@pytest.mark.parametrize("way", ["eager", "vjp", "dual"])
@pytest.mark.parametrize(
    "dtype, size", [(torch.float64, 1e200), (torch.float64, 1e-200), (torch.float16, 1e4)], ids=str
)
def test_the_range_of_other_dtypes(dtype, size, way):
    x, y = torch.zeros(1, 2, dtype=dtype), torch.tensor([[3, 4]], dtype=dtype) * size
    for op in (*OPS.values(), lambda x, y, p: tritongrad.knn(x, torch.cat([y * 1.25, y]), 1, p).distances):
        result, _, grad = WAYS[way](lambda x, y: op(x, y, 2), x, y, torch.ones(1, 1))  # noqa: B023
        assert_accurate(result, torch.tensor([[5 * size]], dtype=torch.float64))
        assert_accurate(grad, torch.tensor([[0.6, 0.8]], dtype=torch.float64))


@pytest.mark.parametrize("way", WAYS)
def test_cdist_does_not_cancel(way):
    x = torch.full((26, 1), 10000.0)
    found = WAYS[way](tritongrad.cdist, x, x + 1, torch.ones(26, 26))
    assert [each.unique().tolist() for each in found] == [[1], [-26], [26]]


def test_the_switch_has_the_same_references_and_never_has_torchs():
    x, far = torch.full((26, 1), 10000.0), torch.tensor([[3e19, 4e19]])
    with tritongrad.enabled():
        assert torch.cdist(x, x + 1).unique().tolist() == [1]
        assert [torch.dist(far, far * 0).item(), F.pairwise_distance(far, far * 0).item()] == pytest.approx([5e19] * 2)
        equal = torch.full((2, 4), 1e4)
        assert F.pairwise_distance(equal, equal).tolist() == pytest.approx([2e-6] * 2)
    with tritongrad.routing("never"):
        assert tritongrad.cdist(x, x + 1).equal(torch.cdist(x, x + 1))


HARD = {
    "normal": lambda points: points,
    "far clusters": lambda points: points * 1e-3 + 1e3 * torch.randint(2, (*points.shape[:-1], 1)),
    "repeated rows": lambda points: points.round().clamp(0, 1),
    "tiny beside large": lambda points: torch.cat([points[..., :1].sign(), points[..., 1:] * 1e-20], -1),
}


@pytest.mark.parametrize("data", HARD)
@pytest.mark.parametrize("squared", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=name_of)
def test_matrix_products_on_the_cpu_are_exact(dtype, squared, data, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK", 200)
    monkeypatch.setattr(host_direct, "PRODUCTS_WIN", {False: 0, True: 0})
    x, y = (HARD[data](torch.randn(shape, dtype=dtype)) for shape in [(2, 1, 19, 4), (3, 13, 4)])
    low, high = torch.triu_indices(39, 39, 1)
    for ours, theirs in (
        (lambda x, y: tritongrad.cdist(x, y, squared=squared), exact),
        (
            lambda x, y: tritongrad.pdist(y.flatten(0, 1), squared=squared) + 0 * x.sum(),
            lambda x, y: exact(*[y.flatten(0, 1)] * 2)[low, high] + 0 * x.sum(),
        ),
    ):
        incoming = torch.randn_like(ours(x, y))
        expected = eagerly(lambda x, y: theirs(x, y) ** (1 + squared), x.double(), y.double(), incoming)  # noqa: B023
        result, *grads = eagerly(ours, x, y, incoming)
        torch.testing.assert_close(result, expected[0].to(dtype), rtol=16 * torch.finfo(dtype).eps, atol=1e-44)
        for grad, wanted in zip(grads, expected[1:], strict=True):
            assert_accurate(grad, wanted, slack=4)


@pytest.mark.parametrize("data", HARD)
@pytest.mark.parametrize("p", [1, 2])
@pytest.mark.parametrize("scale", [1e-15, 1, 1e30])
def test_direct_differences_by_torchs_cdist_are_exact(scale, p, data, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK", 200)
    monkeypatch.setattr(host_products, "LEAST_TERMS", inf)
    monkeypatch.setattr(formulas, "difference", None)  # the slower way would fail
    x, y = (HARD[data](torch.randn(shape)) * scale for shape in [(2, 1, 19, 4), (3, 13, 4)])
    for ours, theirs in (
        (lambda x, y: tritongrad.cdist(x, y, p), lambda x, y: exact(x, y, p)),
        (
            lambda x, y: tritongrad.pdist(y.flatten(0, 1), p) + 0 * x.sum(),
            lambda x, y: torch.pdist(y.flatten(0, 1), p) + 0 * x.sum(),
        ),
    ):
        incoming = torch.randn_like(ours(x, y))
        result, *grads = eagerly(ours, x, y, incoming)
        expected = eagerly(theirs, x.double(), y.double(), incoming)
        assert_accurate(result, expected[0], scale=0)
        for grad, wanted in zip(grads, expected[1:], strict=True):
            assert_accurate(grad, wanted)


@pytest.mark.parametrize("p", [1, 1.5, 2, 3, inf])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=name_of)
def test_ordinary_narrow_rows_take_torchs_own_differences(dtype, p, monkeypatch):
    monkeypatch.setattr(blocks, "row_blocks", None)  # every other way would fail
    x, y = torch.randn(2, 1, 5, 19).to(dtype).mT, torch.randn(3, 13, 5).to(dtype)
    for ours, theirs in (
        (lambda x, y: tritongrad.cdist(x, y, p), lambda x, y: torch.cdist(x, y, p, "donot_use_mm_for_euclid_dist")),
        (lambda x, y: tritongrad.pdist(x[0, 0], p) + 0 * y.sum(), lambda x, y: torch.pdist(x[0, 0], p) + 0 * y.sum()),
    ):
        incoming = torch.randn_like(ours(x, y))
        real = torch.promote_types(dtype, torch.float32)  # in which the ties at p = inf are found
        expected = eagerly(theirs, x.to(real), y.to(real), incoming)
        for found, wanted in zip(eagerly(ours, x, y, incoming), expected, strict=True):
            assert_accurate(found, wanted.double())
    y.requires_grad_()
    found = [torch.autograd.grad(op(x.double(), y.double(), p).sum(), y) for op in (tritongrad.cdist, torch.cdist)]
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("size, weight", [(1e-9, 1e-36), (1e12, 1e30)])
def test_an_extreme_incoming_gradient_keeps_its_range(size, weight):
    x, y = torch.zeros(1, 2), torch.tensor([[3.0, 4.0]]) * size
    for op in OPS.values():
        grad = eagerly(lambda x, y: op(x, y, 2), x, y, torch.full((1, 1), weight))[2]  # noqa: B023
        assert_accurate(grad, torch.tensor([[0.6, 0.8]], dtype=torch.float64) * weight)


@pytest.mark.parametrize("p", [2, 3])
def test_the_diagonal_does_not_spoil_the_third_derivative_of_pdist(p):
    x, (low, high) = torch.randn(3, 2, dtype=torch.float64, requires_grad=True), torch.triu_indices(3, 3, 1)
    both = [tritongrad.pdist(x, p), (x[low] - x[high]).abs().pow(p).sum(-1).pow(1 / p)]
    for _ in range(3):
        both = [torch.autograd.grad(each.sin().sum(), x, create_graph=True)[0] for each in both]
    torch.testing.assert_close(*both)


def test_jacrev_of_cdist():
    jacobian = func.jacrev(tritongrad.cdist)(torch.tensor([[0.0], [5.0]]), torch.tensor([[1.0]]))
    assert jacobian.flatten().tolist() == [-1, 0, 0, 1]


def _sines(function):
    return lambda x, y: function(x, y).sin().sum()


TRANSFORMS = {
    "jacrev": lambda f, x, y: func.jacrev(f, (0, 1))(x, y),
    "jacfwd": lambda f, x, y: func.jacfwd(f, (0, 1))(x, y),
    "vectorised jacobian": lambda f, x, y: torch.autograd.functional.jacobian(f, (x, y), vectorize=True),
    "per sample": lambda f, x, y: func.vmap(func.grad(_sines(f), (0, 1)), (2, None))(torch.stack([x, -x], 2), y),
    "hessian": lambda f, x, y: func.hessian(_sines(f))(x, y),
    "jacrev twice": lambda f, x, y: func.jacrev(func.jacrev(_sines(f)))(x, y),
    "jacfwd twice": lambda f, x, y: func.jacfwd(func.jacfwd(_sines(f)))(x, y),
    "jvp of a pullback": lambda f, x, y: func.jvp(func.vjp(f, x, y)[1], (f(x, y),), (f(x, -y),)),
}


@pytest.mark.parametrize("p", [1, 2, 3, inf])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_are_right(name, p):
    x, y = torch.randn(3, 2, dtype=torch.float64), torch.randn(2, 4, 2, dtype=torch.float64)
    low, high = torch.triu_indices(7, 7, 1)

    def triangle(rows):
        return torch.linalg.vector_norm(rows[low] - rows[high], p, -1)

    for ours, theirs in (
        (lambda x, y: tritongrad.cdist(x, y, p), lambda x, y: exact(x, y, p)),
        (lambda x, y: tritongrad.dist(x[:, None], y[0], p, dim=2), lambda x, y: exact(x, y[0], p)),
        (lambda x, y: tritongrad.pdist(torch.cat([x, y[0]]), p), lambda x, y: triangle(torch.cat([x, y[0]]))),
    ):
        torch.testing.assert_close(TRANSFORMS[name](ours, x, y), TRANSFORMS[name](theirs, x, y))


def test_a_long_sum_keeps_its_digits_on_the_cpu():
    x = torch.full((1, 1 << 20), 0.3)
    for op in OPS.values():
        for p in (1, 2, 3):
            assert_accurate(op(x, torch.zeros_like(x), p), x[:, :1].double() * 2 ** (20 / p))


@pytest.mark.parametrize("name", OPS)
def test_a_checkpoint_may_recompute_under_other_routing(name):
    x, y, incoming = torch.randn(1, 3, requires_grad=True), torch.randn(4, 3), torch.randn(1, 4)
    with tritongrad.routing("never"):
        result = checkpoint(lambda x: OPS[name](x * 2, y, 2), x, use_reentrant=False)
    expected = eagerly(lambda x, y: exact(x * 2, y), x.double(), y.double(), incoming)[1]
    assert_accurate(torch.autograd.grad(result, x, incoming)[0], expected)


class Made(TorchDispatchMode):
    """Notes the dtypes and the largest size of the tensors that ops make."""

    def __init__(self):
        super().__init__()
        self.dtypes, self.largest = set(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        made = [each for each in tree_leaves(result) if torch.is_tensor(each)]
        self.dtypes |= {each.dtype for each in made}
        # Off the CPU, torch's cdist may hold all of its differences.
        terms = result.numel() * args[0].shape[-1] if "cdist" in func.name() else 0
        self.largest = max([self.largest, terms, *map(torch.numel, made)])
        return result


BOUNDED = {
    "cdist": (tritongrad.cdist, exact),
    "pdist": (lambda x, y, p: tritongrad.pdist(x + y[0], p), lambda x, y, p: torch.pdist(x + y[0], p)),
    "knn": (lambda x, y, p: tritongrad.knn(x, y, 3, p)[0], lambda x, y, p: nearest(x, y, 3, p)[0]),
    "dist": (lambda x, y, p: tritongrad.dist(x, y[0], p), lambda x, y, p: torch.dist(x, y[0], p)),
}


@pytest.mark.parametrize("way", ["eager", "vjp", "dual"])
@pytest.mark.parametrize("p", [0.5, 1, 2, 3])
@pytest.mark.parametrize("name", BOUNDED)
def test_a_device_with_no_float64_works_in_blocks(name, p, way, monkeypatch):
    monkeypatch.setattr(formulas, "widest", lambda x: torch.float32)
    monkeypatch.setattr(blocks, "BLOCK", 1000)
    (ours, theirs), x, y = BOUNDED[name], torch.randn(20, 16) + 1e3, torch.randn(30, 16) + 1e3
    y[0] = 0 if name == "pdist" else y[0]
    incoming = torch.randn_like(theirs(x, y, p))
    with Made() as made:
        found = WAYS[way](lambda x, y: ours(x, y, p), x, y, incoming)
    assert torch.float64 not in made.dtypes and made.largest <= 1000
    expected = eagerly(lambda x, y: theirs(x, y, p), x.double(), y.double(), incoming)
    for each, wanted in zip(found, expected, strict=True):
        torch.testing.assert_close(each.double(), wanted, rtol=1e-4, atol=1e-4 * found[1].abs().max().item())


@pytest.mark.parametrize("name", ["cdist", "pdist"])
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_compiled_graph_holds_no_differences(name, dynamic):
    (ours, theirs), x, y = BOUNDED[name], torch.randn(20, 16), torch.randn(30, 16)
    incoming, sizes = torch.randn_like(theirs(x, y, 2)), []
    torch._dynamo.reset()
    fast = torch.compile(lambda x, y: ours(x, y, 2), fullgraph=True, dynamic=dynamic, backend="aot_eager")
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x, lambda x: x):
        found = eagerly(fast, x, y, incoming)
    assert sizes and set(sizes) <= {x.numel(), y.numel(), incoming.numel()}  # the operands and the result
    torch.testing.assert_close(found, eagerly(lambda x, y: theirs(x, y, 2), x, y, incoming))


def test_only_devices_that_are_sure_to_have_float64_are_given_it():
    on = [type("Stub", (), {"device": torch.device(name)}) for name in ("cpu", "cuda", "mps", "xpu")]
    assert list(map(formulas.widest, on)) == [torch.float64] * 2 + [torch.float32] * 2


@pytest.mark.parametrize("strict", [False, True], ids=["loose", "strict"])
def test_a_program_exported_on_few_rows_takes_many(strict):
    def function(x, y):
        return *tritongrad.knn(x, y, 3), tritongrad.chamfer(x, y), tritongrad.cdist(x, y[:2]), tritongrad.dist(x, y[0])

    dims = [{0: torch.export.Dim(name, min=4)} for name in "nm"]
    example = torch.randn(9, 3), torch.randn(11, 3)
    program = torch.export.export(module_of(function), example, dynamic_shapes=dims, strict=strict).module()
    x, y = torch.randn(5 if strict else 3000, 3), torch.randn(7 if strict else 5000, 3)
    torch.testing.assert_close(program(x, y), function(x, y))


def test_autocast_on_the_cpu_gives_fp32_as_for_cdist():
    x, y = torch.randn(3, 4).bfloat16().requires_grad_(), torch.randn(5, 4, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        found = tritongrad.knn(x, y, 2).distances, tritongrad.chamfer(x, y), tritongrad.cdist(x, y)
        assert {each.dtype for each in (*found, torch.cdist(x, y), tritongrad.chamfer(x, x))} == {torch.float32}
    in_double = doubles([x, y])
    matrix = exact(*in_double)
    expected = matrix.topk(2, largest=False).values, matrix.amin(0).mean() + matrix.amin(1).mean(), matrix
    for each, wanted in zip(found, expected, strict=True):
        assert_accurate(each, wanted)
    grads = torch.autograd.grad(found[0].sum(), [x, y])
    for grad, wanted in zip(grads, torch.autograd.grad(expected[0].sum(), in_double), strict=True):
        assert_accurate(grad, wanted)
