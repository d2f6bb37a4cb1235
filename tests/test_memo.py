"""A remembered plan must never serve a call that differs from the one it was made for."""

import contextlib
import warnings

import pytest
import torch
from public import CASES, SAVING, VIEWS, close, each, operands, scalar, step, tensors
from support import LAYOUTS
from torch import func
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import tritongrad
from tritongrad._runtime import gate, launch, memo, private
from tritongrad._runtime.plan import Plan


@pytest.fixture(autouse=True)
def always():
    with tritongrad.routing("always"):
        yield


def warmed(case, device):
    """Operands of a kind that `case` has been called on, often enough for every probe to have run."""
    for _ in range(2):
        step(case.function, *operands(device))
    return operands(device)


@each(CASES)
def test_a_repeated_step_plans_nothing(case, device, launches, monkeypatch):
    x, y = warmed(case, device)
    launches.clear()
    monkeypatch.setattr(gate, "_route_in_full", None)
    monkeypatch.setattr(memo, "remember", None)
    close(step(case.function, x, y), step(case.torch, x, y))
    assert launches


def _jvp(form, x, y):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(scalar(form(forward_ad.make_dual(x, y), y))).tangent


def _under(context):
    def run(form, x, y):
        with context():
            return [(out.requires_grad, out) for out in tensors(form(x, y))]

    return run


@contextlib.contextmanager
def _inference_with_grad():
    with torch.inference_mode(), torch.enable_grad():
        yield


NOT_FOR_KERNELS = {
    "negated": lambda form, x, y: step(form, torch._neg_view(x.detach()).requires_grad_(), y),
    "captured by vmap": lambda form, x, y: func.vmap(lambda scale: scale * scalar(form(x, y)))(x.sum(0)),
    "forward AD": _jvp,
    "dispatch mode": _under(lambda: FlopCounterMode(display=False)),
    "jit": lambda form, x, y: torch.jit.trace(lambda x, y: scalar(form(x, y)), (x, y), check_trace=False)(y, x),
}
OTHER_KINDS = {
    "strides": lambda form, x, y: step(form, LAYOUTS["transposed"](x.detach()).requires_grad_(), y),
    "address": lambda form, x, y: step(form, LAYOUTS["misaligned"](x.detach()).requires_grad_(), y),
    "no gradient": lambda form, x, y: _under(contextlib.nullcontext)(form, x.detach(), y.detach()),
    "no_grad": _under(torch.no_grad),
    "inference": _under(_inference_with_grad),
    "default device": _under(lambda: torch.device("cpu")),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("change", [*NOT_FOR_KERNELS, *OTHER_KINDS])
@each([case for case in CASES if case.name in ("index", "chunk", "cummax", "cumprod", "dist")])
def test_forward_notices(case, change, device, launches):
    if change == "jit" and not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no jit tracing")
    x, y = warmed(case, device)
    launches.clear()
    run = {**NOT_FOR_KERNELS, **OTHER_KINDS}[change]
    close(run(case.function, x, y), run(case.torch, x, y))
    if change in NOT_FOR_KERNELS or case in SAVING:
        assert bool(launches) == (change in OTHER_KINDS)


@pytest.mark.parametrize("change", ["transposed", "misaligned", "constant", "negated"])
@each([case for case in CASES if case.name in ("narrow", "split", "cummin", "logcumsumexp", "cdist")])
def test_backward_notices_another_gradient(case, change, device, launches):
    x, y = warmed(case, device)
    ours, stock = ([out for out in tensors(form(x, y)) if out.requires_grad] for form in (case.function, case.torch))
    incoming = [{**LAYOUTS, "negated": torch._neg_view}[change](torch.randn_like(out)) for out in stock]
    launches.clear()
    close(torch.autograd.grad(ours, x, incoming), torch.autograd.grad(stock, x, [g.clone() for g in incoming]))
    assert bool(launches) == (change != "negated")


@each(SAVING)
def test_backward_notices_saved_tensors_in_another_layout(case, device, launches):
    x, y = warmed(case, device)
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.detach(), LAYOUTS["stepped"]):
        result = case.function(x, y)
    launches.clear()
    close(step(lambda *_: result, x, y), step(case.torch, x, y))
    assert launches


@each(VIEWS)
def test_a_tensor_with_restricted_views_is_told_from_others_of_its_kind(case, device, launches):
    x, y = operands(device)
    base = x * 1
    with torch.no_grad():
        blind = base[:]
    for operand in (blind, base, blind, base):
        launches.clear()
        close(step(case.function, operand, y), step(case.torch, operand, y))
        assert bool(launches) == (operand is base)


def test_arguments_that_compare_equal_or_change_later(device):
    x, y = operands(device)
    sizes, dims = [1, 3], [0]
    tritongrad.split(x, sizes, 1), tritongrad.tensor_split(x, sizes, 1), tritongrad.dist(x, y, dim=dims)
    tritongrad.select(x, 0, 1), tritongrad.index(x, 1), tritongrad.index(x, (slice(1, 2), 1))
    sizes[:], dims[0] = [2, 2], 1
    for listed in ([1, 3], sizes):
        close(tritongrad.split(x, listed, 1), torch.split(x, listed, 1))
        close(tritongrad.tensor_split(x, listed, 1), torch.tensor_split(x, listed, 1))
    close([tritongrad.dist(x, y, dim=each) for each in ([0], dims)], [(x - y).norm(dim=0), (x - y).norm(dim=1)])
    close([tritongrad.index(x, key) for key in (True, (slice(1, 2), True))], [x[True], x[1:2, True]])
    for call in (lambda: tritongrad.select(x, 0, 1.0), lambda: tritongrad.split(x, [1.0, 3.0], 1)):
        with pytest.raises(TypeError):
            call()


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_a_nested_tensor_reaches_no_guard():
    assert private.kinds_of([torch.ones(2, 2)]) and not private.kinds_of([torch.nested.nested_tensor([torch.ones(2)])])


@pytest.mark.parametrize("pieces, most", [(2, 80), (200, 6)])
def test_the_memo_is_bounded_by_weight_and_keeps_no_tensor(pieces, most, monkeypatch):
    monkeypatch.setattr(memo, "PLANS", 16)
    monkeypatch.setattr(memo, "known", {})
    x, counts = torch.ones(400, requires_grad=True), []
    for first in range(100):
        tritongrad.split(x, [first, *[1] * (pieces - 2), 402 - first - pieces])
        counts.append(len(memo.known))
    assert most // 2 < max(counts) <= most and x._use_count() == 1


@pytest.mark.parametrize("name, args", [("narrow", (1, 0, 2)), ("chunk", (2, 1))])
def test_a_function_mode_sees_a_view_once_whether_or_not_it_is_remembered(name, args, monkeypatch):
    class Listing(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs or {})

    monkeypatch.setattr(memo, "known", {})
    x, seen = torch.ones(3, 4, requires_grad=True), []
    with Listing():
        for calls in (1, 2):
            getattr(tritongrad, name)(x, *args)
            assert seen.count(getattr(torch, name)) == calls


@pytest.mark.parametrize("broken", [lambda: False, lambda: torch._C._no_such_function()], ids=["changed", "gone"])
def test_the_kernels_still_run_if_the_guards_fail(broken, device, launches, monkeypatch, request):
    monkeypatch.setitem(private._PROBES, "kinds", (broken, private._PROBES["kinds"][1]))
    private.works.cache_clear()
    private.works("routing")
    request.addfinalizer(private.works.cache_clear)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for case in (VIEWS[0], SAVING[0]):
            x, y = operands(device)
            launches.clear()
            close(step(case.function, x, y), step(case.torch, x, y))
            assert launches
    assert ["more host time" in str(warning.message) for warning in caught] == [True]


@pytest.mark.parametrize("start", [0, 1, 4])
@pytest.mark.parametrize("skipped", [0, 1])
def test_a_flattened_plan_launches_as_the_plan_does(start, skipped, monkeypatch):
    """With a stand-in for Triton's launcher, so that it needs no GPU."""
    calls, pool = [], torch.empty(3, 16)

    class Spy(launch.Launch):
        def entry(self, device, aligned):
            self._ready[device, aligned] = lambda *args: calls.append(args), ("handle", aligned)
            return self._ready[device, aligned]

    def spy(programs, pointers):
        made = Spy(None, programs, (torch.float32,) * pointers, (7, 8), wide=False, warps=1)
        made.entry(-1, False), made.entry(-1, True)
        return made

    def fresh(shape, *unused, **also_unused):
        return pool[shape[0]]

    for name, stand_in in [("current_device", lambda: -1), ("current_stream", str), ("empty_on_current_gpu", fresh)]:
        monkeypatch.setattr(private, name, stand_in)
    monkeypatch.setattr(torch.Tensor, "new_empty_strided", lambda self, *args, **kwargs: fresh(*args))
    steps = [(spy(5, 1), [2]), (spy(6, 3).starting_at(start), [1, 0, 2])]
    plan = Plan([((0,), (1,), torch.float32)], steps, [((1,), (1,), torch.float32)])
    outputs = [run(pool[2, skipped:]) for run in (plan, plan._flattened(-1, 1, plan))]
    assert [[x.data_ptr() for x in each] for each in outputs] == [[pool.data_ptr()]] * 2
    assert len(calls) == 4 and calls[:2] == calls[2:]
    assert calls[1][5:7] == (start != 1 and not skipped, (pool[0, start:].data_ptr(), *calls[1][6][1:]))
