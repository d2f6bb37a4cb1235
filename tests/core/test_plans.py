"""A remembered plan must never serve a call that differs from the one it was made for."""

import contextlib
import itertools
import weakref

import pytest
import torch
from public import CASES, SAVING, VIEWS, close, each, named, operands, scalar, step, tensors
from support import LAYOUTS, forget_plans, forget_probes
from torch import func
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import tritongrad
from tritongrad._core import compiler, router
from tritongrad._core.builder import PlanBuilder
from tritongrad._core.plan import Plan
from tritongrad._torch import cuda, guards
from tritongrad.strided._kernels import copy_kernel


@pytest.fixture(autouse=True)
def always():
    with tritongrad.routing("always"):
        yield


def warmed(case, device):
    """Operands of a kind that `case` has been called on, often enough for every probe to have run."""
    for _ in range(2):
        step(case.function, *operands(device))
    return operands(device)


@pytest.mark.parametrize("watched", [contextlib.nullcontext, tritongrad.record, tritongrad.enabled])
@each(CASES)
def test_a_repeated_step_plans_nothing(case, watched, device, launches, monkeypatch):
    x, y = warmed(case, device)
    expected = step(case.torch, x, y)
    launches.clear()
    monkeypatch.setattr(Plan, "__init__", None)
    for name in ("choose", "settings_for", "plan_forward", "plan_backward") if case in SAVING else ():
        monkeypatch.setattr(getattr(tritongrad, case.title), name, None)
    with watched():
        result = case.function(x, y)
    close(step(lambda *_: result, x, y), expected)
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
    "captured by functionalize": lambda form, x, y: func.functionalize(lambda scale: scale * scalar(form(x, y)))(x),
    "forward AD": _jvp,
    "dispatch mode": _under(lambda: FlopCounterMode(display=False)),
    "jit": lambda form, x, y: torch.jit.trace(lambda x, y: scalar(form(x, y)), (x, y), check_trace=False)(y, x),
}
OTHER_KINDS = {
    "strides": lambda form, x, y: step(form, LAYOUTS["transposed"](x.detach()).requires_grad_(), y),
    "address": lambda form, x, y: step(form, LAYOUTS["misaligned"](x.detach()).requires_grad_(), y),
    "no gradient": lambda form, x, y: _under(contextlib.nullcontext)(form, x.detach(), y.detach()),
    "captured by vmap": lambda form, x, y: func.vmap(lambda scale: scale * scalar(form(x, y)))(x.sum(0)),
    "no_grad": _under(torch.no_grad),
    "inference": _under(_inference_with_grad),
    "default device": _under(lambda: torch.device("cpu")),
}


@pytest.fixture(params=["guards", "no guards"])
def recognition(request, monkeypatch):
    """Each way to tell one kind of tensor from another. Without Dynamo's guards there must be exactly one warning."""
    if request.param == "no guards":
        monkeypatch.setattr(guards, "_guard", lambda *tensors: lambda *others: True)
        forget_probes(guards.can_guard)
        request.addfinalizer(lambda: forget_probes(guards.can_guard))
        with pytest.warns(RuntimeWarning, match="more host time") as caught:
            for _ in range(2):
                tritongrad.cummax(torch.ones(2), 0), tritongrad.cummax(torch.ones(3), 0)
        assert len(caught) == 1


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("change", [*NOT_FOR_KERNELS, *OTHER_KINDS])
@each(named("index chunk cummax cumprod dist"))
def test_forward_notices(case, change, recognition, device, launches):
    if change == "jit" and not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no jit tracing")
    x, y = warmed(case, device)
    launches.clear()
    run = {**NOT_FOR_KERNELS, **OTHER_KINDS}[change]
    close(run(case.function, x, y), run(case.torch, x, y))
    if change in NOT_FOR_KERNELS or case in SAVING:
        assert bool(launches) == (change in OTHER_KINDS)


@pytest.mark.parametrize("change", ["transposed", "misaligned", "constant", "negated"])
@each(named("narrow split cummin logcumsumexp cdist"))
def test_backward_notices_another_gradient(case, change, recognition, device, launches):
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
        with tritongrad.record() as calls:
            close(step(case.function, operand, y), step(case.torch, operand, y))
        assert bool(launches) == (calls[0].path == "triton") == (operand is base)


@each(named("split views"))
def test_each_set_of_used_pieces_gets_its_own_gradient(case, device, launches):
    x, y = operands(device)
    for used in ([0], [1], [0, 1], [1], [0]):
        launches.clear()
        close(
            *(
                step(lambda x, y, f=f, used=used: [f(x, y)[at] for at in used], x, y)
                for f in (case.function, case.torch)
            )
        )
        assert launches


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
    """One would abort the process."""
    rows = [torch.ones(2), torch.zeros(2)]
    tritongrad.unbind(torch.stack(rows))
    close(tritongrad.unbind(torch.nested.nested_tensor(rows)), rows)


def test_old_specializations_are_freed_without_the_collector_and_keep_no_tensor(monkeypatch, no_gc, device):
    monkeypatch.setattr(router, "CAPACITY", 8)
    router.cache.clear()
    x, living, counts = torch.ones(40, device=device, requires_grad=True), weakref.WeakSet(), []
    for length in range(1, 30):
        living.add(tritongrad.cumsum(x[:length], 0).grad_fn.spec)
        counts.append(len(living))
    assert max(counts) == 8 and x._use_count() == 1


def test_a_plan_is_data(device):
    x = torch.ones(3, 4, device=device, requires_grad=True)
    plan = tritongrad.cummax(x, 1).values.grad_fn.spec.forward_plan
    assert plan.outputs == tuple(((3, 4), (4, 1), dtype) for dtype in (torch.float32, torch.int64, torch.bool))
    ((kernel, programs, scalars, *_),) = plan.launches
    assert (kernel.function.__name__, programs, scalars) == ("scan_kernel", 3, (((3, 4), (4, 1), (4, 1)),))
    forget_plans()
    again = tritongrad.cummax(x, 1).values.grad_fn.spec.forward_plan
    assert again is not plan and again == plan and "programs=3" in repr(plan)


@pytest.mark.parametrize("bundled", [False, True])
def test_a_repeated_plan_is_written_out_and_launches_the_same(bundled, monkeypatch, request):
    """On the CPU, with a launcher that only takes notes."""
    request.addfinalizer(forget_plans)  # or a cached Kernel would keep that launcher
    seen, memory = [], torch.empty(1 << 12, dtype=torch.uint8)
    places = itertools.cycle([0, 1024, 2048])
    monkeypatch.setattr(compiler, "interpreting", lambda: False)
    monkeypatch.setattr(
        compiler,
        "load",
        lambda variant, _: compiler.Entry(lambda *args: seen.append(args), (variant.constants[-1],), bundled),
    )
    monkeypatch.setattr("tritongrad._core.plan.current_device_index", lambda: -1)
    monkeypatch.setattr(cuda, "current_stream", lambda device: "stream")
    monkeypatch.setattr(cuda, "empty_on_current_gpu", lambda *buffer: memory[next(places) :])
    builder = PlanBuilder([torch.float32] * 2, [((2, 3), torch.float32), ((3,), torch.int64)])
    scratch = [builder.buffer((size,), torch.float32) for size in (5, 200)]
    builder.launch(copy_kernel, 7, (1, *scratch), (4, 5), 6.0, TILE=8)
    builder.launch(copy_kernel, 9, (*builder.outputs, scratch[1], 0), TILE=8)
    plan = builder.plan()
    plan.launches = plan.launches[0], plan.launches[1]._replace(start=3)

    def replayed(*inputs):
        seen.clear()
        return [x.data_ptr() for x in plan.run(*inputs)], list(seen)

    x, y = torch.ones(8), torch.ones(8)
    misaligned, *runs = [replayed(*inputs) for inputs in [(x, y[1:])] + [(x, y)] * 3]
    assert "run" in vars(plan) and runs[0] == runs[1] == runs[2] and len(runs[0][1]) == 2
    assert replayed(x, y[1:]) == misaligned and misaligned[1][0][4] == ("ALIGNED", False)


@each(named("dist cdist"))
def test_planning_allocates_no_gradient_that_nobody_wants(case, device, launches, monkeypatch):
    x, y = operands(device)[0][:1], torch.randn(7, 4, device=device)
    result, made, empty_like = case.function(x, y), [], torch.empty_like
    monkeypatch.setattr(torch, "empty_like", lambda *args, **named: made.append(empty_like(*args, **named)) or made[-1])
    launches.clear()
    close(step(lambda x: result, x), step(lambda x: case.torch(x, y), x))
    assert launches and not [each for each in made if each.shape == y.shape and not each.is_meta]


@each(VIEWS)
def test_inference_mode_is_told_from_a_call_below_autograd(case, device):
    """The two set the same dispatch keys."""
    x, y = operands(device)
    with torch._C._AutoDispatchBelowAutograd():
        case.function(x, y)
    with _inference_with_grad(), tritongrad.record() as calls:
        case.function(x, y)
    assert [call.path for call in calls] == ["torch"]


@pytest.mark.parametrize("name, args", [("narrow", (1, 0, 2)), ("chunk", (2, 1))])
def test_a_function_mode_sees_a_view_once_whether_or_not_it_is_remembered(name, args):
    class Listing(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs or {})

    router.cache.clear()
    x, seen = torch.ones(3, 4, requires_grad=True), []
    with Listing():
        for calls in (1, 2):
            getattr(tritongrad, name)(x, *args)
            assert seen.count(getattr(torch, name)) == calls
