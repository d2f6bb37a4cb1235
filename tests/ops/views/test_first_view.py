"""By default a first view is torch's own unless it gains alone, and the second view takes over its gradient."""

import gc
import weakref

import pytest
import torch
from numpy import s_
from support import assert_same_bits
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import tritongrad
from tritongrad._ops.views.plan import rules

pytestmark = pytest.mark.usefixtures("any_size", "poisoned")
KEYS = s_[1:, 1:], s_[:3], s_[..., 2], s_[1:, 1:]


def views(x, index=tritongrad.index):
    return [index(x, key) for key in KEYS]


def gradient(x, taken, **options):
    numbers = torch.Generator().manual_seed(0)
    terms = [(each * torch.randn(each.shape, generator=numbers).to(x.device)).sum() for each in taken]
    return torch.autograd.grad(sum(terms), x, **options)[0]


def expected(x, used=slice(None)):
    return gradient(x, views(x.detach().requires_grad_() * 0 + x, torch.Tensor.__getitem__)[used])


@pytest.fixture
def x(device):
    return torch.randn(4, 20, device=device, requires_grad=True)


def dense_gradients(step):
    """How many torch's own nodes make."""
    with torch.autograd.profiler.profile() as profile:
        result = step()
    return result, sum(event.name == "aten::slice_backward" for event in profile.function_events)


@pytest.mark.parametrize("base", [lambda x: x, lambda x: x * 1, lambda x: (x * 1).unbind()[1]], ids=range(3))
def test_a_lone_view_is_torchs_own(base, x, launches):
    with tritongrad.record() as calls:
        view = tritongrad.narrow(base(x), -1, 0, 2)
    view.sum().backward()
    assert calls[0][2:] == ("torch", "too few views of the tensor to gain")
    assert view.grad_fn.name() == "SliceBackward0" and not launches


@pytest.mark.parametrize("leaf", [True, False])
def test_a_second_view_takes_its_gradient_and_no_bit_changes(leaf, x, launches):
    with tritongrad.routing("always"):
        ours = gradient(x, views(x if leaf else x * 1))
    launches.clear()
    with tritongrad.record() as calls:
        taken = views(x if leaf else x * 1)
    found, dense = dense_gradients(lambda: gradient(x, taken))
    assert [call.path for call in calls] == ["triton"] * 4 and launches and not dense
    assert_same_bits(found, ours)
    torch.testing.assert_close(found, expected(x))


@pytest.mark.parametrize("used", [s_[:1], s_[1:], s_[:2], s_[::2]], ids=str)
@pytest.mark.parametrize("create_graph", [False, True])
def test_any_of_the_views_may_go_unused(used, create_graph, x):
    taken = views(x)
    for _ in range(2):
        found = gradient(x, taken[used], retain_graph=True, create_graph=create_graph)
        torch.testing.assert_close(found, expected(x, used))


@pytest.mark.parametrize("leaf", [True, False])
def test_a_smaller_tensor_needs_more_views_before_they_share(leaf, x, launches, monkeypatch):
    monkeypatch.setattr(rules, "SHARED_BYTES", (5 * x.nbytes,) * 2)
    base = x if leaf else x * 1
    with tritongrad.record() as calls:
        taken = [tritongrad.select(base, 1, at) for at in range(9)]
        tritongrad.tensor_split(x * 1, 4), tritongrad.views(x * 1, 0, 1), tritongrad.tensor_split(x * 1, 5, 1)
    assert [call.path for call in calls] == ["torch"] * (4 + leaf) + ["triton"] * (5 - leaf) + [
        "torch",
        "torch",
        "triton",
    ]
    torch.testing.assert_close(gradient(x, taken), gradient(x, [x[:, at] for at in range(9)]))
    assert launches


def test_a_first_view_that_has_died_keeps_its_own_gradient(x):
    base = x * 1
    total = tritongrad.narrow(base, 0, 0, 1).sum() + tritongrad.narrow(base, 0, 0, 2).sum()
    (found,), dense = dense_gradients(lambda: torch.autograd.grad(total, x))
    assert found[:, 0].tolist() == [2, 1, 0, 0] and dense == 1


def test_a_first_view_from_long_ago_does_not_delay_the_gradient(x):
    first, order, other = tritongrad.narrow(x, 0, 0, 1), [], x.detach().requires_grad_()
    for _ in range(100):
        other = other * 1
    other.register_hook(lambda grad: order.append("other"))
    x.register_hook(lambda grad: order.append("x"))
    (other.sum() + tritongrad.narrow(x, 0, 0, 2).sum()).backward()
    assert order == ["x", "other"] and first.requires_grad


def test_each_training_step_has_its_own_first_view(x):
    losses = []
    with tritongrad.record() as calls:
        for _ in range(3):
            losses.append(tritongrad.narrow(x, 0, 0, 1).sum())
            losses[-1].backward()
            torch.optim.SGD([x]).step()
    assert [call.path for call in calls] == ["torch"] * 3


@pytest.mark.parametrize("early", [True, False])
@pytest.mark.parametrize("hook", ["tensor", "retain", "before", "after"])
def test_hooks_on_a_first_view_see_its_gradient(hook, early, x):
    first, seen = tritongrad.narrow(x, 0, 0, 1), []
    second = None if early else tritongrad.narrow(x, 0, 0, 2)
    {
        "tensor": lambda: first.register_hook(seen.append),
        "retain": first.retain_grad,
        "before": lambda: first.grad_fn.register_prehook(lambda grads: seen.append(grads[0])),
        "after": lambda: first.grad_fn.register_hook(lambda inputs, outputs: seen.append(inputs[0][:1])),
    }[hook]()
    second = tritongrad.narrow(x, 0, 0, 2) if early else second
    (3 * first.sum() + second.sum()).backward()
    assert (seen[0] if seen else first.grad).tolist() == [[3] * 20] and x.grad[:, 0].tolist() == [4, 1, 0, 0]


@pytest.mark.parametrize("change", [lambda first: first.t_(), lambda first: first.mul_(2)], ids=["shape", "values"])
def test_a_first_view_that_was_changed_in_place_keeps_its_gradient(change, x):
    def step(ops):
        base = x * 1
        first = ops.narrow(base, 1, 0, 4)
        change(first)
        return gradient(x, [first, ops.narrow(base, 1, 2, 4)])

    torch.testing.assert_close(step(tritongrad), step(torch))


@pytest.mark.parametrize("reentrant", [True, False])
def test_in_a_checkpoint(reentrant, x):
    checkpoint(lambda x: sum(each.square().sum() for each in views(x)), x, use_reentrant=reentrant).backward()
    total = sum(each.square().sum() for each in views(x, torch.Tensor.__getitem__))
    torch.testing.assert_close(x.grad, torch.autograd.grad(total, x)[0])


def test_backward_under_a_dispatch_mode(x):
    taken = views(x)
    with FlopCounterMode(display=False):
        found = gradient(x, taken)
    torch.testing.assert_close(found, expected(x))


@pytest.mark.parametrize("count", [1, 4])
@pytest.mark.parametrize("backward", [False, True])
def test_nothing_leaks_without_the_collector(count, backward, device):
    gc.disable()
    try:
        x = torch.ones(4, 20, device=device, requires_grad=True)
        taken = [tritongrad.index(x, key) for key in KEYS[:count]]
        if backward:
            gradient(x, taken)
        watched = weakref.ref(x)
        del x, taken
        if backward and device.type == "cuda":
            torch.ones(1, device=device, requires_grad=True).sum().backward()  # autograd's thread lets go late
        assert watched() is None
    finally:
        gc.enable()


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape, key, path",
    [
        pytest.param((64, 64), s_[:, :32], "triton", id="many elements"),
        pytest.param((64, 64), s_[:, :16], "torch", id="fewer"),
        pytest.param((512, 64), s_[:, 0], "triton", id="fewer but scattered"),
        pytest.param((64, 64), s_[:8, :16], "triton", id="fewer but in two cuts"),
    ],
)
def test_a_lone_view_with_enough_elements_is_ours(shape, key, path, device, monkeypatch):
    monkeypatch.setattr(rules, "LONE_BYTES", 0)
    monkeypatch.setattr(rules, "LONE_ELEMENTS", 2048)
    with tritongrad.record() as calls:
        tritongrad.index(torch.ones(shape, device=device, requires_grad=True), key)
    assert calls[0].path == path
