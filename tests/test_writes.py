"""Assignment through brackets under the switch: a linear backward, and nothing else that a program can see."""

import contextlib
import functools
import weakref

import pytest
import torch
from numpy import s_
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


def paths(calls):
    return [call.path for call in calls if call.op == "assign"]


def agree(scenario, *args, path="portable"):
    with tritongrad.enabled(), tritongrad.record() as calls:
        ours = scenario(*args)
    assert set(paths(call for call in calls if path == "torch" or "needed" not in call.reason)) == {path}, calls
    assert_close(ours, scenario(*args), rtol=0, atol=0)


def filled(x, between=lambda out, t: None):
    out = x * 2
    for t, step in enumerate(x.unbind(1)):
        out[:, t] = step * (t + 2)
        between(out, t)
    return out


@pytest.mark.parametrize("target", [torch.zeros_like, torch.clone, lambda x: x.mT.contiguous().mT * 1], ids=range(3))
@pytest.mark.parametrize(
    "key, shape",
    [
        (s_[:, 1], (2, 3)),
        (s_[:, 1], (3,)),
        (s_[:, 1], (1, 1, 2, 1)),
        (s_[:, 1], ()),
        (s_[1, -1, 2], (1,)),
        (s_[..., None, ::2], (STEPS, 1, 2)),
        (s_[:, 2:2], (3,)),
        (s_[...], (2, STEPS, 3)),
        (0, (STEPS, 3)),
    ],
    ids=str,
)
@pytest.mark.parametrize("create_graph", [False, True])
def test_values_that_broadcast_and_overlap(target, key, shape, create_graph, device):
    def scenario():
        x, values = leaf(device), [leaf(device, shape, dtype) for dtype in (torch.float32, torch.float64, torch.half)]
        out = target(x)
        out[key] = values[0]
        out[1, 1:3] = 7
        out[key] = values[1]
        out[0] = values[2].sum()
        out[0, 0] = torch.ones(3, dtype=torch.int64, device=device)
        options = {"create_graph": create_graph, "materialize_grads": True}
        return out, out._version, out.stride(), torch.autograd.grad(loss(out), [x, *values], **options)

    agree(scenario)


def test_a_broadcast_value_is_summed_in_its_own_wider_dtype():
    def scenario():
        value, out = leaf(shape=(1,)), torch.zeros(2, 1001, dtype=torch.bfloat16)
        out[0] = value
        return torch.autograd.grad(out, value, torch.ones_like(out))

    agree(scenario)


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


@pytest.mark.parametrize(
    "swap", [lambda grad: grad.as_strided(grad.shape, (0, 3, 1)).detach(), lambda grad: grad.mT.contiguous().mT]
)
def test_a_hook_may_swap_the_gradient(swap, device):
    def scenario():
        x = leaf(device)
        out = filled(x, lambda out, t: t == STEPS - 1 and out.register_hook(swap))
        out[0, 0] = 0
        return torch.autograd.grad(loss(out), x)

    agree(scenario)


def test_the_result_of_a_users_function_may_be_written():
    class Doubled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.chain = ctx.pool = ctx.token = [2]
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            return grad * 2

    def scenario():
        out = Doubled.apply(x := leaf())
        out[0] = 1
        return torch.autograd.grad(loss(out), x)

    agree(scenario)


def whole_passes(step, shape):
    """How many ops of backward write a whole gradient."""
    with torch.autograd.profiler.profile(record_shapes=True) as profile:
        step()
    writers = ("aten::copy_", "aten::fill_", "aten::add", "aten::add_")
    return sum(each.name in writers and each.input_shapes[0] == list(shape) for each in profile.function_events)


@pytest.mark.parametrize("reads_back", [False, True])
@pytest.mark.parametrize("mode", ["auto", "always"])
def test_backward_is_linear_in_the_number_of_writes(mode, reads_back, device, any_size, counting):
    h, out = leaf(device, (2, 3)), torch.zeros(2, 50, 3, device=device)
    with tritongrad.routing(mode), tritongrad.enabled(), tritongrad.record() as calls:
        for t in range(50):
            out[:, t] = out[:, t - 1] + h if reads_back else h * (t + 1)
    assert paths(calls) == ["torch" if mode == "auto" else "portable"] + ["portable"] * 49
    assert whole_passes(lambda: out.backward(out.new_ones(()).expand_as(out)), out.shape) <= 4
    assert h.grad.unique().tolist() == [50 * 51 / 2]


def test_small_tensors_go_to_torch(device):
    with tritongrad.routing("auto"), tritongrad.enabled(), tritongrad.enabled(), tritongrad.record() as calls:
        filled(leaf(device))
    assert [call for call in calls if call.op == "assign"] == [
        ("assign", ((2, STEPS, 3),), "torch", "too small to gain")
    ] * STEPS


OTHERS = [
    "out[[0, 0], 1] = value",
    "out[out > 2] = 0",
    "out[True] = value",
    "out[torch.tensor(1)] = value",
    "out[0, 0] = torch.nn.Parameter(value).as_subclass(type('Other', (torch.Tensor,), {}))",
    "out.mT[0, :, 1] = value",
    "out.long()[0] = value",
    "out.cfloat()[0] = value",
    "out.detach()[0] = 1",
    "with torch.no_grad(): out[0] = value",
    "with tritongrad.routing('never'): out[0] = value",
    "with torch.autograd.forward_ad.dual_level(): out[0] = value",
    "out.retain_grad(); out.sum().backward(); out[0] = value",
]


@pytest.mark.parametrize("code", OTHERS)
def test_anything_else_goes_to_torch(code, device):
    def scenario():
        x, value = leaf(device), leaf(device, (3,))
        exec(code, {"torch": torch, "tritongrad": tritongrad, "out": (out := x + 1), "value": value})
        return out, out.grad.clone() if out.retains_grad else None, torch.autograd.grad(loss(out), x)

    agree(scenario, path="torch")


@pytest.mark.parametrize(
    "code",
    [
        "x[0] = 1",
        "out[2] = 1",
        "out[0, 0, 0, 0] = 1",
        "out[::-1] = 1",
        "out[0] = x",
        "out[0] = x[0, :, :2]",
        "out[0] = 'one'",
        "out[0] = [1, 2, 3]",
        "out[0] = 1j",
        "out.flatten()[1:] = out.flatten()[:-1]",
        "del out[0]",
        "square = out * out; out[0] = 1; square.sum().backward()",
    ],
)
def test_errors_are_torchs(code, device):
    def attempt(context):
        x = leaf(device)
        out = x + 1
        with context(), pytest.raises((RuntimeError, IndexError, TypeError, ValueError)) as raised:
            exec(code, {"x": x, "out": out})
        return raised.type, str(raised.value)[:40], out.tolist(), out.grad_fn.name() if ";" not in code else None

    assert attempt(tritongrad.enabled) == attempt(contextlib.nullcontext)


@pytest.mark.parametrize("backward", [False, True])
def test_nothing_leaks_without_the_collector(backward, counting, no_gc):
    x = leaf()
    with tritongrad.enabled():
        out = filled(x, lambda out, t: out.__setitem__(0, out[1]))
    if backward:
        out.sum().backward()
    watched = [weakref.ref(x), weakref.ref(out)]
    del x, out
    assert [each() for each in watched] == [None, None]


def test_a_long_chain_of_writes_is_freed_without_recursion(no_gc):
    x = leaf(shape=(2,))
    out, watched = x * 1, weakref.ref(x)
    with tritongrad.enabled():
        for _ in range(20000):
            out[0] = 1
    del x, out
    assert watched() is None


@pytest.mark.gpu
def test_writes_on_side_streams(device):
    def scenario():
        x, main = leaf(device), torch.cuda.current_stream()
        out = x * 2
        for t in range(STEPS):
            stream = torch.cuda.Stream()
            stream.wait_stream(main)
            with torch.cuda.stream(stream):
                out[:, t] = out[:, t - 1] * 2 + x[:, t]
                out.register_hook(lambda grad: torch.cuda._sleep(10_000_000))  # so that a missing wait shows
            main.wait_stream(stream)
        loss(out).backward()
        return x.grad.clone()

    agree(scenario)
