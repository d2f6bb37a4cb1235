"""The scans where no kernel runs: the loop in place, its chunks, and the loop over wide packed steps."""

import functools
import itertools
from math import inf, nan

import pytest
import torch
from records import doubles, loop
from support import assert_accurate, forget_plans, name_of

import tritongrad
from tritongrad._core import compiler
from tritongrad._ops.scans.api.cumulative import LogCumSumExp
from tritongrad._ops.scans.reference import formulas, in_place, recurrence, trees


@pytest.fixture(autouse=True)
def no_kernels(launches):
    with tritongrad.routing("never"):
        yield
    assert not launches


@pytest.fixture(params=["loop", "chunks"])
def schedule(request, monkeypatch):
    """Chunks of 3 steps take a line of 50 through two levels, with steps left over in each."""
    monkeypatch.setattr(in_place, "CHUNK", 3)
    monkeypatch.setitem(in_place.THIN, True, 0 if request.param == "loop" else 1 << 20)


def step(scan, operands, incoming, dim, **options):
    h = scan(*operands[:2], dim, initial=operands[2], **options)
    return h, *torch.autograd.grad(h, operands, incoming.to(h.dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64], ids=name_of)
@pytest.mark.parametrize("length", [1, 2, 12, 50])
def test_ordinary_operands_are_scanned_in_place(length, dtype, schedule, monkeypatch):
    for slower in "_by_loop", "_by_tree", "gradients":
        monkeypatch.setattr(recurrence, slower, None)
    for reverse, gate, packed in itertools.product([False, True], [(2, length, 3), (3,)], [False, True]):
        a, b, initial = (torch.randn(shape, dtype=dtype) for shape in (gate, (2, length, 3), (2, 3)))
        operands = [x.requires_grad_() for x in (a / (1 + a.abs()), b, initial)]
        options = {"reverse": reverse, "resets": torch.rand(2, length, 1) < 0.1 if packed else None}
        wide = [x.detach().to(torch.promote_types(dtype, torch.float64)).requires_grad_() for x in operands]
        incoming = torch.randn_like(b)
        expected = step(loop, wide, incoming, 1, **options)
        for found, wanted in zip(step(tritongrad.linear_scan, operands, incoming, 1, **options), expected, strict=True):
            assert_accurate(*[torch.view_as_real(x.resolve_conj() + 0j) for x in (found, wanted)])


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("poison", [nan, inf])
def test_what_is_not_finite_stops_at_a_reset(poison, reverse, schedule):
    a, b, incoming, resets = torch.rand(50), torch.randn(50), torch.randn(50), torch.arange(50) % 20 == 10
    b[20], incoming[22] = poison, poison
    operands = [x.requires_grad_() for x in (a, b, torch.ones(()))]
    found = [step(op, operands, incoming, 0, reverse=reverse, resets=resets) for op in (tritongrad.linear_scan, loop)]
    for ours, loops in zip(*found, strict=True):
        torch.testing.assert_close(ours[loops.isfinite()], loops[loops.isfinite()])
    assert found[0][0][:10].isfinite().all() and found[0][0][31:].isfinite().all()


def test_a_huge_state_outlasts_a_product_that_underflows(schedule):
    a, b = torch.full((50,), 1e-120, dtype=torch.float64), torch.zeros(50, dtype=torch.float64)
    a[3:] = 1
    assert tritongrad.linear_scan(a, b, 0, initial=1e300)[-1].item() == pytest.approx(1e-60, rel=1e-12, abs=0)


def test_the_result_and_the_initial_state_may_be_overwritten(schedule):
    operands = [torch.rand(shape, requires_grad=True) for shape in [(20, 2), (20, 2), (2,)]]
    initial = operands[2] * 1
    h = tritongrad.linear_scan(*operands[:2], 0, initial=initial).mul_(2)
    initial.detach().zero_()
    expected = step(loop, doubles(operands), torch.full((20, 2), 2), 0)[1:]
    for found, wanted in zip(torch.autograd.grad(h.sum(), operands), expected, strict=True):
        assert_accurate(found, wanted)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("op", [tritongrad.cumprod, tritongrad.logcumsumexp])
def test_wide_packed_steps_take_a_loop(op, reverse, monkeypatch):
    x, resets = torch.randn(3, 9, 4, dtype=torch.float64), torch.rand(3, 9, 1) < 0.3
    x[0, 4] = 0

    def derivatives():
        result = op(x.requires_grad_(), 1, resets=resets, reverse=reverse)
        (grad,) = torch.autograd.grad(result.square().sum(), x, create_graph=True)
        return result, grad, *torch.autograd.grad(grad.square().sum(), x)

    by_tree = derivatives()
    monkeypatch.setattr(formulas, "WIDE_STEP", 12)
    monkeypatch.setattr(trees.Axis, "scan", None)
    torch.testing.assert_close(derivatives(), by_tree)


@pytest.mark.parametrize("length", [1, 3])
def test_samples_that_differ_only_in_their_resets_share_the_gradient_of_cumprod(length):
    x, resets = torch.rand(length, dtype=torch.float64), torch.eye(3, length, dtype=torch.bool)

    def total(x, resets):
        return tritongrad.cumprod(x, 0, resets=resets).sum()

    found = torch.func.grad(lambda x: torch.vmap(total, (None, 0))(x, resets).sum())(x)
    torch.testing.assert_close(found, sum(torch.func.grad(total)(x, each) for each in resets))


@pytest.mark.parametrize("resets", [None, torch.zeros(3, dtype=torch.bool)])
def test_the_gradient_of_cumprod_does_not_divide_by_an_inf(resets):
    x = torch.tensor([2, inf, 3], requires_grad=True)
    result = formulas.differentiable_products(x, trees.Axis(0, False, resets))
    assert torch.autograd.grad(result[0], x, retain_graph=True)[0].tolist() == [1, 0, 0]
    assert torch.autograd.grad(result.sum(), x)[0].tolist() == [inf, 8, inf]


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("length", [1, 3])
def test_the_gradient_of_a_complex_last_state_is_differentiable(length, reverse):
    settings = recurrence.Recurrence(1, reverse, torch.complex128, torch.complex128, False, False, True, (True, True))
    grad, last = (torch.randn(shape, dtype=settings.dtype, requires_grad=True) for shape in [(2, length), (2,)])
    expected = grad.clone()
    expected[:, 0 if reverse else -1] += last
    both = functools.partial(recurrence.with_last_gradient, settings, grad.shape)
    assert torch.equal(both(grad, last), expected)
    assert torch.autograd.gradcheck(both, (grad, last), check_batched_grad=True)


def test_without_a_gradient_the_states_are_not_copied(monkeypatch):
    written, scan = [], in_place.scan
    monkeypatch.setattr(in_place, "scan", lambda *args: (written.append(args[3]), scan(*args))[1])
    a, b = torch.rand(3, 5).T, torch.randn(3, 5).T
    h, state = tritongrad.linear_scan(a, b, 0, return_last_state=True)
    assert h.data_ptr() == written[0].data_ptr() and h.is_contiguous()
    torch.testing.assert_close(h, expected := loop(a, b, 0))
    h.zero_()
    torch.testing.assert_close(state, expected[-1])


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(
    "values, expected",
    [([-inf, -inf, 1, 1], [0, 0, 0.5, 0.5]), ([1e8] * 4, [0.25] * 4), ([0, inf, 0, 0], [0, 1, 0, 0])],
)
def test_the_gradient_of_logcumsumexp_on_the_plain_cpu(values, expected, reverse):
    order = -1 if reverse else 1
    x = torch.tensor(values[::order], requires_grad=True)
    with tritongrad.routing("auto"):
        result = LogCumSumExp.reference(x, None, 0, None, reverse, False, False)
    result[reverse - 1].backward()
    assert x.grad.tolist() == pytest.approx(expected[::order])


def test_the_gradient_of_logcumsumexp_when_compiled_for_the_cpu(monkeypatch):
    monkeypatch.setattr(compiler, "has_kernels", lambda device: False)
    forget_plans()
    torch._dynamo.reset()
    x = torch.tensor([-inf, -inf, 1e8, 1e8], requires_grad=True)
    with tritongrad.routing("auto"):
        torch.compile(lambda x: tritongrad.logcumsumexp(x, 0), backend="aot_eager", fullgraph=True)(x)[-1].backward()
    assert x.grad.tolist() == pytest.approx([0, 0, 0.5, 0.5])
