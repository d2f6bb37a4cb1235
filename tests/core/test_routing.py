"""routing(), the variable TRITONGRAD and record()."""

import contextlib
import os
import subprocess
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from public import CASES, SAVING, VIEWS, close, each, named, operands, step, tensors
from records import BY_NAME
from support import forget_plans
from torch.utils.flop_counter import FlopCounterMode

import tritongrad
from tritongrad import record, routing
from tritongrad._core.calls import listening
from tritongrad._core.compiler import KernelFailure
from tritongrad._core.plan import Plan

REASONS = {"too small to gain": "auto", "the size rule is off": "always", "routing is 'never'": "never"}


def mode():
    """The mode in force, as a small view shows it."""
    with record() as calls:
        tritongrad.diagonal(torch.ones(2, 2, requires_grad=True))
    return REASONS[calls[0].reason]


@each(CASES)
def test_never_is_stock_torch(case, device, launches):
    x, y = operands(device)
    with routing("never"), record() as calls:
        results = [step(form, x, y) for form in (case.function, case.apply)]
    close(results, [step(case.torch, x, y)] * 2)
    if BY_NAME[case.name].in_torch:
        assert results[0][0][0].grad_fn.name() == step(case.torch, x, y)[0][0].grad_fn.name()
    assert [(call.op, call.path) for call in calls] == [(case.name, "torch")] * 2
    assert not launches


@each(VIEWS + named("cummax cummin"))
def test_auto_has_a_size_rule_that_always_and_apply_skip(case, device):
    x, y = (operand.requires_grad_(case in VIEWS) for operand in operands(device))
    with record() as calls:
        case.function(x, y)
        case.apply(x, y)
        with routing("always"):
            case.function(x, y)
    assert [call.path for call in calls] == ["torch", "triton", "triton"]


@each(SAVING)
def test_the_grad_mode_does_not_change_a_bit_of_the_result(case, device, launches):
    x, y = operands(device)
    expected = tensors(case.function(x, y))
    launches.clear()
    with torch.no_grad():
        assert all(map(torch.equal, tensors(case.function(x, y)), expected))
    assert launches or case.name in ("cummax", "cummin")  # torch's bits are ours there


@each(SAVING)
def test_a_gradient_takes_the_kernels_at_any_size_and_forward_decides(case, device, launches):
    x, y = operands(device)
    result = case.function(x, y)
    forward = len(launches)
    with routing("never"):
        ours = step(lambda *_: result, x, y)
    assert 0 < forward < len(launches)
    close(ours, step(case.torch, x, y))


def test_routing_nests_and_survives_an_exception():
    with routing("always"):
        with pytest.raises(ZeroDivisionError), routing("never"):
            assert mode() == "never"
            raise ZeroDivisionError
        assert mode() == "always"
    assert mode() == "auto"


def test_routing_as_a_call_a_reused_context_and_a_decorator():
    with routing("auto"):
        routing("always")
        assert mode() == "always"
    never = routing("never")
    for _ in range(2):
        with never, never:
            assert mode() == "never"
        assert mode() == "auto"
    decorated = routing("never")(mode)
    assert (mode(), decorated(), mode(), decorated.__name__) == ("auto", "never", "auto", "mode")


def test_routing_and_record_hold_for_one_thread():
    with routing("never"), record() as calls, ThreadPoolExecutor(1) as thread:
        assert thread.submit(mode).result() == "auto"
    assert not calls


def test_an_unknown_mode_is_refused():
    with pytest.raises(ValueError, match="'auto', 'always' or 'never', but got 'on'"):
        routing("on")
    assert mode() == "auto"


@pytest.mark.parametrize(("value", "output"), [("never", "routing is 'never'"), ("1", "TRITONGRAD must be")])
def test_the_variable_sets_the_default_of_every_thread(value, output):
    program = """
import threading, torch, tritongrad
def report():
    with tritongrad.record() as calls:
        tritongrad.cumsum(torch.ones(2, requires_grad=True), 0)
    print(calls)
threading.Thread(target=report).start()
"""
    environment = {**os.environ, "TRITONGRAD": value, "PYTHONPATH": os.path.dirname(tritongrad.__path__[0])}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True, timeout=120)
    assert output in done.stdout + done.stderr
    assert done.returncode == (value != "never")


def test_record_prints_a_table_and_nests(device):
    x, y = operands(device)
    with record() as outer:
        tritongrad.dist(x, y[0, 0])
        with record() as inner:
            for row in range(3):
                tritongrad.select(x, 0, row)
    tritongrad.select(x, 0, 0)
    assert inner == [("select", ((3, 4),), "torch", "too small to gain")] * 3
    assert str(outer).splitlines() == [
        "op      shapes       calls  path    reason",
        "dist    3x4, scalar  1      triton  needs a gradient",
        "select  3x4          3      torch   too small to gain",
    ]


def test_record_says_why_torch_ran(device):
    x, _ = operands(device)
    with routing("always"), record() as calls:
        tritongrad.cumsum(x.to(torch.complex64), 0)
        tritongrad.cumsum(x.detach(), 0, out=torch.empty_like(x))
        tritongrad.cumsum(x[:0], 0)
        tritongrad.select(x.detach(), 0, 0)
        tritongrad.index(x, [0, 1])
        tritongrad.select(x.detach().to_sparse(), 0, 0)
        with FlopCounterMode(display=False):
            tritongrad.cumsum(x, 0)
    assert [call[2:] for call in calls] == [
        ("torch", "no kernel for torch.complex64"),
        ("torch", "out= is given"),
        ("torch", "the input is empty"),
        ("torch", "no gradient is needed"),
        ("torch", "the key is not a basic index"),
        ("torch", "the input is not plain strided memory"),
        ("torch", "a dispatch mode is active"),
    ]


# What record() shows stays true of the gradient.

KEEP_KERNELS_IN_A_GRAPH = named("cummax cummin cumsum linear_scan")


@pytest.mark.parametrize("backward", ["plain", "create_graph", "batched"])
@each(CASES)
def test_backward_corrects_the_path(case, backward, device, launches):
    x, y = operands(device)
    with routing("always"), record() as calls:
        result = tensors(case.function(x, y))[0]
    assert [call.path for call in calls] == ["triton"]
    launches.clear()
    batched = backward == "batched"
    incoming = result.new_ones((2,) * batched + result.shape)
    torch.autograd.grad(result, x, incoming, create_graph=backward == "create_graph", is_grads_batched=batched)
    assert bool(launches) == (backward == "plain" or (not batched and case in KEEP_KERNELS_IN_A_GRAPH))
    assert [call.path for call in calls] == ["triton" if launches else "torch"]


def test_it_corrects_the_steps_of_a_loop_and_spares_a_list_that_was_cleared(device, launches):
    x, _ = operands(device, rows=12)
    with routing("always"), record() as calls, record() as cleared:
        total = sum(tritongrad.select(x, 0, t).sum() for t in range(12))
    assert calls[-1].path == "triton"
    cleared[:] = ["mine"]
    torch.autograd.grad(total, x, create_graph=True)
    assert ({call.path for call in calls}, cleared, launches) == ({"torch"}, ["mine"], [])


def test_it_corrects_a_first_view_that_a_second_joins(device, any_size, launches):
    x, _ = operands(device)
    with record() as calls:
        first, second = tritongrad.select(x, 0, 0), tritongrad.select(x, 0, 1)
    assert [call.path for call in calls] == ["torch", "triton"]
    (first * second).sum().backward()
    assert launches and [call.path for call in calls] == ["triton", "triton"]


def test_it_corrects_a_kernel_that_fails_in_backward(device, monkeypatch):
    def failing(self, *inputs):
        listening.failures += 1
        raise KernelFailure

    x, y = operands(device)
    forget_plans()
    with record() as calls:
        total = tritongrad.dist(x, y)
    monkeypatch.setattr(Plan, "run", failing)
    total.backward()
    forget_plans()
    assert calls[0][2:] == ("torch", "a kernel did not compile or load")


@each(SAVING)
def test_it_says_when_there_is_no_gradient(case, device):
    with routing("always"), torch.no_grad(), record() as calls:
        case.function(*operands(device))
    assert calls[0].path == "triton" and calls[0].reason.startswith("forward only")


@pytest.mark.parametrize("ops", [torch, tritongrad], ids=["switch", "direct"])
def test_it_says_when_calls_are_hidden_in_compiled_code(ops, device):
    torch._dynamo.reset()
    x, _ = operands(device)
    fast, other = (torch.compile(f, backend="aot_eager") for f in (lambda x: ops.select(x, 0, 1), lambda x: x.sin()))
    for function, hidden in ((fast, True), (fast, True), (other, False), (fast, True)):
        with tritongrad.enabled() if ops is torch else contextlib.nullcontext(), record() as calls:
            function(x)
        assert (calls, calls.compiled, "inside compiled code" in str(calls)) == ([], hidden, hidden)


def test_a_call_while_another_thread_is_still_importing_dtensor(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch.distributed.tensor", types.ModuleType("partway"))
    x = torch.ones(4, requires_grad=True)
    with tritongrad.routing("always"):
        assert [piece.tolist() for piece in tritongrad.split(x, 3)] == [[1, 1, 1], [1]]
