"""Assignment through brackets is torch's own under the switch, also between views that are ours."""

import functools

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import tritongrad

pytestmark = pytest.mark.usefixtures("poisoned")
STEPS = 5


@pytest.fixture(autouse=True)
def always():
    with tritongrad.routing("always"):
        yield


def leaf(device="cpu", shape=(2, STEPS, 3), dtype=torch.float32):
    values = torch.arange(torch.Size(shape).numel(), device=device) % 5 + 1
    return values.view(shape).to(dtype).requires_grad_()


def loss(out):
    return (out * leaf(out.device, out.shape, out.dtype).detach()).sum()


def agree(scenario, *args):
    with tritongrad.enabled(), tritongrad.record() as calls:
        ours = scenario(*args)
    assert "assign" not in [call.op for call in calls]
    assert_close(ours, scenario(*args), rtol=0, atol=0)


def filled(x, between=lambda out, t: None):
    out = x * 2
    for t, step in enumerate(x.unbind(1)):
        out[:, t] = step * (t + 2)
        between(out, t)
    return out


def read_back(device):
    x = leaf(device)
    out = torch.zeros_like(x)
    for t in range(STEPS):
        out[:, t] = out[:, t - 1] * 2 + out[:, : t + 1].sum(1) + x[:, t]
    return out, torch.autograd.grad(loss(out) + loss(out[1]), x)


def moved_within(device):
    x = leaf(device)
    out = filled(x)
    out[0] = out[1]
    out[:, 1] += x[:, 0]
    out[:, 2] = out[:, 2]
    return out, out._version, torch.autograd.grad(loss(out), x)


def only_a_read_is_used(device):
    x, reads = leaf(device), []
    out = filled(x, lambda out, t: reads.append(loss(out[:, t:])))
    return [torch.autograd.grad(total, x, retain_graph=True) for total in (reads[2], reads[0] + loss(out))]


def earlier_views_follow(device):
    x = leaf(device)
    out = torch.zeros_like(x)
    view = out[1]
    out[:, 0] = x[:, 1]
    out[:, 1] = x[:, 1]
    return view, torch.autograd.grad(loss(view), x)


def used_between(device):
    x, terms = leaf(device), []
    out = filled(x, lambda out, t: terms.append(out + x if t % 2 else out.add_(x).clone()))
    return torch.autograd.grad(loss(sum(terms) + out), x)


def the_callers_gradient(device):
    x = leaf(device)
    out, incoming = filled(x), leaf(device).detach()
    grads = [torch.autograd.grad(out, x, each, retain_graph=True) for each in (incoming, incoming[:1].expand_as(x))]
    out.backward(incoming)
    return grads, x.grad, incoming


def retained_gradients(device):
    x, edges = leaf(device), []
    out = filled(x, lambda out, t: edges.append(torch.autograd.graph.get_gradient_edge(out)) or out.retain_grad())
    between = torch.autograd.grad(loss(out), [*edges, x], retain_graph=True)
    loss(out).backward()
    return between, out.grad


def second_order(device):
    x = leaf(device)
    total = filled(x).square().sum()
    (grad,) = torch.autograd.grad(total, x, create_graph=True)
    return grad, torch.autograd.grad(total + loss(grad), x)


def batched(device):
    x = leaf(device)
    outputs = filled(x).sum((0, 2))
    basis = torch.eye(STEPS, device=device)
    rows = torch.func.vmap(lambda row: torch.autograd.grad(outputs, x, row, retain_graph=True))(basis)
    return rows, torch.autograd.grad(outputs, x, basis, is_grads_batched=True)


def checkpointed(device, reentrant):
    x = leaf(device)
    loss(filled(checkpoint(lambda x: filled(x).square(), x, use_reentrant=reentrant))).backward()
    return x.grad


def compiled_autograd(device):
    torch._dynamo.reset()
    x, reads = leaf(device), []
    total = loss(filled(x, lambda out, t: reads.append(out[0].sum()))) + sum(reads)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        total.backward()
    return x.grad


SCENARIOS = [
    read_back,
    moved_within,
    only_a_read_is_used,
    earlier_views_follow,
    used_between,
    the_callers_gradient,
    retained_gradients,
    second_order,
    batched,
    pytest.param(functools.partial(checkpointed, reentrant=False), id="checkpointed"),
    pytest.param(functools.partial(checkpointed, reentrant=True), id="reentrant"),
    compiled_autograd,
]


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_matches_torch(scenario, device):
    agree(scenario, device)


def _over(storage, like):
    return like.new_empty(0).set_(storage, 0, like.shape)


KEEPERS = {
    "itself": (lambda grad: grad, lambda kept, like: kept),
    "an alias": (torch.Tensor.detach, lambda kept, like: kept),
    "a view": (lambda grad: grad[0], lambda kept, like: kept),
    "its storage": (torch.Tensor.untyped_storage, _over),
    "a capsule": (torch.utils.dlpack.to_dlpack, lambda kept, like: torch.from_dlpack(kept)),
}


@pytest.mark.parametrize("place", ["tensor", "before", "after"])
@pytest.mark.parametrize("keeper", KEEPERS)
def test_a_gradient_that_a_hook_keeps_is_never_changed(keeper, place, device):
    keep, look = KEEPERS[keeper]

    def scenario():
        x, kept = leaf(device), []
        register = {
            "tensor": lambda out: out.register_hook(lambda grad: kept.append(keep(grad))),
            "before": lambda out: out.grad_fn.register_prehook(lambda grads: kept.append(keep(grads[0]))),
            "after": lambda out: out.grad_fn.register_hook(lambda passed, given: kept.append(keep(passed[0]))),
        }[place]
        loss(filled(x, lambda out, t: t % 2 and register(out))).backward()
        return [look(each, x.grad) for each in kept], x.grad

    agree(scenario)


def test_a_gradient_that_a_hook_keeps_behind_a_graph_break_is_never_changed(device):
    def scenario():
        torch._dynamo.reset()
        x, kept = leaf(device), []

        @torch.compiler.disable
        def keep(out, t):
            out.register_hook(kept.append)

        out = filled(x, keep)
        torch.compile(loss, backend="aot_eager")(out).backward()
        return kept, x.grad, out.grad_fn.name() == "CopySlices"

    agree(scenario)
