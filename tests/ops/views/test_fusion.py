"""Separate views of one tensor share a gradient buffer, and that never changes a gradient."""

import copy
import functools
import gc
import operator
import pickle
import random
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from support import forget_probes
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import tritongrad
from tritongrad._torch import aliasing, context, engine, guards

NAMES = ("diagonal", "narrow", "select", "split", "split_with_sizes", "chunk", "unbind", "tensor_split")
TORCH = SimpleNamespace(
    **{name: getattr(torch, name) for name in NAMES},
    slice=torch.ops.aten.slice.Tensor,
    index=operator.getitem,
    views=lambda x, *keys: tuple(x[key] for key in keys),
)


@pytest.fixture(autouse=True)
def always():
    with tritongrad.routing("always"):
        yield


def leaf(device="cpu", shape=(4, 4)):
    return torch.arange(1.0, 1 + torch.Size(shape).numel(), device=device).view(shape).clone().requires_grad_()


def take(ops, x):
    """Two disjoint bands, then two views that overlap them."""
    return [ops.select(x, 0, 0), ops.narrow(x, 0, 2, 2), ops.diagonal(x), ops.index(x, (slice(1, None), 1))]


def loss(views):
    return sum((view * view).sum() * weight for weight, view in enumerate(views, 1))


def groups(*outputs):
    seen, todo = set(), [output.grad_fn for output in outputs]
    while todo:
        node = todo.pop()
        if node is not None and node not in seen:
            seen.add(node)
            todo += [following for following, _ in node.next_functions]
    return len({id(node.group) for node in seen if getattr(node, "group", None)})


def agree(scenario, *args):
    """Run `scenario` on our ops and on torch's. Its numbers are small integers, so the results must be equal."""
    with tritongrad.record() as calls:
        ours = scenario(tritongrad, *args)
    assert calls
    assert all(call.path != "torch" or call.reason.startswith("backward built a graph") for call in calls), calls
    assert_close(ours, scenario(TORCH, *args), rtol=0, atol=0)


# Random programs.


def random_key(rng, shape):
    key = []
    for size in shape[: rng.randint(0, len(shape))]:
        if rng.random() < 0.15:
            key.append(None)
        if size and rng.random() < 0.3:
            key.append(rng.randrange(-size, size))
        else:
            start, stop = (rng.choice([None, None, rng.randint(-size - 1, size + 1)]) for _ in range(2))
            key.append(slice(start, stop, rng.choice([None, 1, 1, 2, 3])))
    if rng.random() < 0.15:
        key.append(...)
    return key[0] if len(key) == 1 and rng.random() < 0.5 else tuple(key)


def random_view(rng, shape):
    """An op's name and arguments, nearly always valid for `shape`."""
    dim = rng.randrange(-len(shape), len(shape)) if shape else 0
    size = shape[dim] if shape else 1
    at = rng.randint(0, size)
    choices = {
        "diagonal": (rng.randint(-2, 2), dim, rng.randrange(max(len(shape), 1))),
        "narrow": (dim, at, rng.randint(0, size - at)),
        "select": (dim, rng.randrange(-size, size) if size else 0),
        "slice": (dim, rng.choice([None, at, -at]), rng.choice([None, rng.randint(0, size + 1)]), rng.randint(1, 2)),
        "index": (random_key(rng, shape),),
        "views": tuple(random_key(rng, shape) for _ in range(rng.randint(1, 3))),
        "split": (rng.randint(1, 3), dim),
        "split_with_sizes": ([at, 0, size - at], dim),
        "chunk": (rng.randint(1, 3), dim),
        "unbind": (dim,),
        "tensor_split": (rng.choice([rng.randint(1, 3), [at, rng.randint(-size, size)]]), dim),
    }
    name = rng.choices(list(choices), [3, 4, 4, 3, 4, 1, 1, 1, 1, 1, 2])[0]
    return name, choices[name]


def run_program(ops, seed, device):
    """Everything observable about one random program: values, refusals, gradients and what hooks saw."""
    rng, numbers = random.Random(seed), torch.Generator().manual_seed(seed)

    def integers(shape):
        return torch.randint(-3, 4, shape, generator=numbers).to(device, torch.float64)

    shape = [rng.randint(1, 4) for _ in range(rng.randint(1, 3))]
    leaves = [integers(shape).requires_grad_(), integers([2, *shape])[1].requires_grad_()]
    pool = [*leaves, leaves[0] * 2, (leaves[1] + 1).transpose(0, -1)]
    seen, terms, hooked = [], [], {}

    def step():
        x, other = rng.choice(pool[:4] if rng.random() < 0.5 else pool), rng.choice(pool)
        action = rng.choices(["view", "use", "write", "foreign", "new", "hook"], [10, 6, 2, 1, 1, 1])[0]
        if action == "view":
            name, args = random_view(rng, x.shape)
            with rng.choices([torch.enable_grad, torch.no_grad, torch.inference_mode], [18, 1, 1])[0]():
                result = getattr(ops, name)(x, *args)
            pieces = [result] if isinstance(result, torch.Tensor) else result
            seen.append([(p.shape, p.stride(), p.storage_offset(), p.requires_grad) for p in pieces])
            pool.extend(pieces)
        elif action == "use":
            terms.append((x * (x.clone() if rng.random() < 0.05 else integers(x.shape))).sum())
        elif action == "write":
            with torch.set_grad_enabled(rng.random() < 0.85):
                rng.choice([lambda: x.mul_(2), lambda: x.add_(other.sum()), x.zero_])()
        elif action == "foreign":
            pool.append(rng.choice([lambda: x.unsqueeze(0), lambda: x.transpose(0, -1), x.detach])())
        elif action == "new":
            pool.append(x * 3)
        elif x.requires_grad and not x._is_view():
            x.register_hook(functools.partial(lambda at, grad: hooked.update({at: listed(grad)}), len(seen)))

    def listed(grad):
        return None if grad is None else grad.tolist()

    def attempt(action):
        try:
            seen.append(action())
        except (RuntimeError, IndexError, ValueError) as error:
            seen.append(type(error))

    for _ in range(rng.randint(5, 30)):
        attempt(step)
    for x in pool:
        if rng.random() < 0.5:
            attempt(lambda x=x: terms.append((x * integers(x.shape)).sum()))
    total = sum(terms, leaves[0].sum())
    some = [x for x in pool if x.requires_grad and rng.random() < 0.2] or leaves
    options = {"retain_graph": True, "allow_unused": True, "create_graph": rng.random() < 0.2}
    attempt(lambda: list(map(listed, torch.autograd.grad(total, some, **options))))
    attempt(total.backward)
    return seen, hooked, [x.detach().tolist() for x in pool], [listed(x.grad) for x in leaves], groups(total)


def check_programs(seeds, device):
    fused = 0
    for seed in seeds:
        *ours, count = run_program(tritongrad, seed, device)
        *theirs, _ = run_program(TORCH, seed, device)
        assert ours == theirs, f"seed {seed}"
        fused += count > 0
    assert fused > len(seeds) // 3


@pytest.mark.parametrize("first", range(0, 400, 100))
def test_random_programs_match_torch(first, counting):
    check_programs(range(first, first + 100), "cpu")
    assert counting.written


@pytest.mark.parametrize("first", range(400, 700, 100))
def test_random_programs_match_torch_when_first_views_are_its_own(first, counting, any_size):
    check_programs(range(first, first + 100), "cpu")
    assert counting.written


def test_batched_gradients_of_random_views(counting):
    rng, x = random.Random(0), leaf(shape=(3, 1, 4))
    for _ in range(150):
        name, args = random_view(rng, x.shape)
        if name == "diagonal" and args[1] % 3 == args[2]:
            continue
        result = getattr(tritongrad, name)(x, *args)
        piece = result if isinstance(result, torch.Tensor) else result[-1]
        assert isinstance(piece.grad_fn, torch.autograd.function.BackwardCFunction)
        incoming = torch.randn(2, *piece.shape)
        rows = [torch.autograd.grad(piece, x, row, retain_graph=True)[0] for row in incoming]
        assert_close(torch.autograd.grad(piece, x, incoming, is_grads_batched=True)[0], torch.stack(rows))


@pytest.mark.parametrize("seed", [1, 3, 5])
def test_random_programs_match_torch_on_the_kernels(seed, device, launches, poisoned):
    check_programs([seed], device)
    assert launches


# Ways to run backward.


def plain(ops, device):
    x = leaf(device)
    total = loss(take(ops, x)) + x.sum()
    assert groups(total) == (ops is tritongrad)
    return torch.autograd.grad(total, x)


def retained(ops, device):
    x = leaf(device)
    total = loss(take(ops, x))
    first = torch.autograd.grad(total, x, retain_graph=True)
    total.backward(retain_graph=True)
    (total + loss(take(ops, x))).backward()
    return first, x.grad


def subset(ops, device):
    x, y = leaf(device), leaf(device)
    views = take(ops, x)
    total = loss(views + take(ops, y))
    grad = functools.partial(torch.autograd.grad, retain_graph=True)
    return grad(total, views[1]), grad(loss(views[:2]), x), grad(total, y), grad(total, [views[2], x])


def stopping_at_a_view(ops, device):
    x = leaf(device)
    views = take(ops, x)
    total = loss(views)
    total.backward(inputs=[views[0]], retain_graph=True)
    assert x.grad is None
    total.backward()
    return views[0].grad, x.grad


def hooked(ops, device):
    x, seen = leaf(device), []
    base = x * 2
    base.retain_grad()
    base.register_hook(lambda grad: seen.append(grad.clone()) or grad * 3)
    x.register_post_accumulate_grad_hook(lambda x: seen.append(x.grad.clone()))
    views = take(ops, base)
    views[1].register_hook(lambda grad: -grad)
    views[2].retain_grad()
    loss(views + take(ops, x)).backward()
    return seen, base.grad, views[2].grad


def second_order(ops, device):
    x = leaf(device)
    total = loss(take(ops, x))
    (grad,) = torch.autograd.grad(total, x, create_graph=True)
    return grad, torch.autograd.grad(total + loss(take(ops, grad)), x)


def batched(ops, device):
    x = leaf(device)
    outputs = torch.cat([view.flatten() for view in take(ops, x)])
    basis = torch.eye(len(outputs), device=device)
    rows = torch.func.vmap(lambda row: torch.autograd.grad(outputs, x, row, retain_graph=True))(basis)
    return rows, torch.autograd.grad(outputs, x, basis, is_grads_batched=True)


def checkpointed(ops, device, reentrant):
    x, weight = leaf(device), leaf(device)

    def block(x):
        return loss(take(ops, x) + take(ops, weight))

    base = x * 2
    (block(base) + checkpoint(block, base, use_reentrant=reentrant) + block(base)).backward()
    return x.grad, weight.grad


def interrupted(ops, device):
    x = leaf(device)
    views = take(ops, x)
    total = loss(views)
    handle = views[0].register_hook(lambda grad: 1 // 0)
    with pytest.raises(ZeroDivisionError):
        total.backward(retain_graph=True)
    handle.remove()
    total.backward()
    return x.grad


def nested_backward(ops, device):
    x, inner = leaf(device), []
    views = take(ops, x)
    other = loss(take(ops, x))
    views[1].register_hook(lambda grad: inner.extend(torch.autograd.grad(other, x)))
    return torch.autograd.grad(loss(views), x), inner


def threaded(ops, device):
    x, barrier = leaf(device), threading.Barrier(3, timeout=60)
    shared = loss(take(ops, x))

    @tritongrad.routing("always")
    def work(scale):
        total = shared + scale * loss(take(ops, x))
        barrier.wait()
        return torch.autograd.grad(total, x, retain_graph=True)

    with ThreadPoolExecutor(3) as threads:
        return list(threads.map(work, range(3)))


def outputs_of_one_node(ops, device):
    x = leaf(device, (2, 4, 4))
    first, second = x.unbind()
    return torch.autograd.grad(loss(take(ops, first) + take(ops, second)), x)


def written_in_between(ops, device):
    x = leaf(device)
    base = x * 1
    before = [view * 2 for view in take(ops, base)]
    ops.diagonal(base).mul_(3)
    return torch.autograd.grad(loss(before + take(ops, base)), x)


def detached_in_between(ops, device):
    x = leaf(device)
    base = x * 2
    before = loss(take(ops, base))
    base.detach_().requires_grad_()
    (before + 2 * loss(take(ops, base))).backward()
    return x.grad, base.grad


def data_replaced(ops, device):
    x, grads = leaf(device), []
    earlier = take(ops, x)
    for data in (x.data * 2, x.data.t(), x.data.double()):
        x.data = data
        earlier += take(ops, x)
        grads += torch.autograd.grad(loss(earlier[-4:]), x)
    return grads


def frozen_in_between(ops, device):
    x, y = leaf(device), leaf(device)
    total = loss([a * b for a, b in zip(take(ops, x), take(ops, y), strict=True)])
    x.requires_grad_(False)
    total.backward()
    return x.grad, y.grad


def copied(ops, device):
    x = leaf(device)
    views = take(ops, x)
    copies = [copy.deepcopy(x), pickle.loads(pickle.dumps(x))]
    assert not vars(x)
    loss(views + [2 * view for each in copies for view in take(ops, each)]).backward()
    return [each.grad for each in (x, *copies)], pickle.loads(pickle.dumps(views[1]))


def shared_incoming_gradient(ops, device):
    x, y = leaf(device), leaf(device)
    incoming = torch.ones(4, device=device)
    (ops.select(x, 0, 0) + ops.select(x, 1, 0) + y.sum(0) + ops.select(x, 0, 0)).backward(incoming)
    return x.grad, y.grad, incoming


def node_called_by_hand(ops, device):
    x = leaf(device)
    view = take(ops, x)[0]
    with torch.no_grad():
        return (view.grad_fn.apply(view)[0] if ops is tritongrad else view.grad_fn(view)).detach()


SCENARIOS = [
    plain,
    retained,
    subset,
    stopping_at_a_view,
    hooked,
    second_order,
    batched,
    pytest.param(functools.partial(checkpointed, reentrant=False), id="checkpointed"),
    interrupted,
    nested_backward,
    threaded,
    outputs_of_one_node,
    written_in_between,
    detached_in_between,
    data_replaced,
    frozen_in_between,
    copied,
    shared_incoming_gradient,
    node_called_by_hand,
]


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_matches_torch(scenario, device, poisoned):
    agree(scenario, device)


def test_reentrant_checkpoint(counting):
    # On the CPU, where the recomputation runs on this thread and so keeps its routing.
    assert_close(checkpointed(tritongrad, "cpu", True), checkpointed(TORCH, "cpu", True), rtol=0, atol=0)
    assert len(counting.buffers) == 5  # for two tensors in each pass, and a first view that the inner pass displaces


@pytest.mark.parametrize(
    "whole",
    [
        lambda x: tritongrad.narrow(x, 0, 0, 1),
        lambda x: tritongrad.select(x, 0, 0),
        lambda x: tritongrad.index(x, slice(1)),
        lambda x: tritongrad.index(x, (..., slice(4))),
        lambda x: tritongrad.tensor_split(x, 1)[0],
    ],
)
def test_leaves_do_not_share_the_gradient_of_a_view_of_everything(whole, counting):
    x, y = leaf(shape=(1, 4)), leaf(shape=(1, 4))
    for _ in range(2):
        (2 * (whole(x) + whole(y))).sum().backward()
    assert x.grad.tolist() == y.grad.tolist() == [[4] * 4]


def test_a_key_that_torch_skips_costs_no_copy(counting):
    x, incoming = leaf(), torch.ones(4, 4)
    (grad,) = torch.autograd.grad(tritongrad.index(x, (..., slice(4))), x, incoming)
    assert grad.data_ptr() == incoming.data_ptr()


@pytest.mark.parametrize("hooked", range(3))
def test_a_hook_on_a_node_sees_and_edits_only_its_own_gradient(hooked, counting):
    x = leaf()
    views = [tritongrad.select(x, 0, row) for row in range(3)]
    views[hooked].grad_fn.register_hook(lambda inputs, outputs: (inputs[0] * 5, *inputs[1:]))
    assert groups(*views) == 1
    sum(views).sum().backward()
    assert x.grad[:, 0].tolist() == [5 if row == hooked else 1 for row in range(3)] + [0]


def test_a_node_called_by_hand_during_backward_changes_nothing(counting):
    x, seen = leaf(), []
    views = [tritongrad.select(x, 0, row) for row in range(3)]
    total = sum(views).sum()
    total.register_hook(lambda grad: seen.append(views[1].grad_fn.apply(torch.ones(4))[0]))
    total.backward()
    assert (x.grad[:, 0].tolist(), seen[0][:, 0].tolist()) == ([1, 1, 1, 0], [0, 1, 0, 0])


def test_the_buffer_is_handed_on_before_newer_nodes_run(counting):
    x, order = leaf(), []
    earlier = take(tritongrad, x)
    other = leaf() * 2
    other.register_hook(lambda grad: order.append("other"))
    x.register_hook(lambda grad: order.append("x"))
    (other.sum() + loss(take(tritongrad, x))).backward()
    assert order == ["x", "other"]
    assert groups(*earlier) == 1


@pytest.mark.filterwarnings("ignore:Anomaly Detection", "ignore:Error detected", "ignore:.*No forward pass")
@pytest.mark.parametrize("in_forward", [True, False])
def test_anomaly_mode_names_the_view(in_forward, counting):
    x = leaf()
    with torch.autograd.set_detect_anomaly(in_forward):
        views = take(tritongrad, x)
    assert groups(*views) == 1
    with torch.autograd.detect_anomaly():
        assert_close(torch.autograd.grad(loss(views), x, retain_graph=True)[0], plain(TORCH, "cpu")[0] - 1)
        with pytest.raises(RuntimeError, match=r"SelectBackward.* returned nan"):
            views[0].backward(torch.full((4,), torch.nan))


def test_compiled_autograd(device):
    def scenario(ops):
        x = leaf(device)
        total = loss([*take(ops, x * 2), *take(ops, x)[:2], ops.split(x, 2)[1], *ops.views(x, 0, 1)])
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
            total.backward()
        return x.grad

    torch._dynamo.reset()
    agree(scenario)


def test_backward_called_from_a_compiled_function(counting):
    def scenario(ops):
        x = leaf(shape=(12, 4))
        total = loss([ops.narrow(x, 0, 0, length) for length in range(1, 13)])
        torch.compile(lambda total: (total * 2).backward(), backend="eager")(total)
        return x.grad

    torch._dynamo.reset()
    agree(scenario)
    assert len(counting.buffers) == 1


def test_a_leaf_with_a_wider_gradient_dtype_sums_in_it(counting):
    def scenario(ops):
        x = torch.ones(2, 2, dtype=torch.bfloat16, requires_grad=True)
        x.grad_dtype = torch.float32
        return torch.autograd.grad([ops.select(x, 0, 0).sum() for _ in range(300)], x)

    agree(scenario)


_PROBES = context.can_route, aliasing.can_view, engine.can_fuse, guards.can_guard


@pytest.mark.parametrize("broken", [lambda *args: False, None], ids=["changed", "gone"])
@pytest.mark.parametrize(
    "owner, name, path",
    [
        (torch._C._autograd, "_top_saved_tensors_default_hooks", "torch"),
        (torch._C._autograd, "_get_creation_meta", "torch"),
        (torch._C, "_will_engine_execute_node", "portable"),
    ],
    ids=["routing", "views", "fusion"],
)
def test_a_changed_private_api_warns_once_and_falls_back(owner, name, path, broken, counting, monkeypatch, request):
    monkeypatch.setattr(owner, name, broken)
    forget_probes(*_PROBES)
    request.addfinalizer(lambda: forget_probes(*_PROBES))
    x = leaf()
    with warnings.catch_warnings(record=True) as caught, tritongrad.record() as calls:
        warnings.simplefilter("always")
        views = take(tritongrad, x)
        with tritongrad.enabled():
            total = loss([*views, x[0]])
        total.backward()
    assert ["private API" in str(warning.message) for warning in caught] == [True]
    assert [call.path for call in calls] == [path] * 5
    assert groups(total) == 0
    assert_close(x.grad, torch.autograd.grad(loss([*take(TORCH, x), x[0]]), x)[0])


@pytest.mark.parametrize("probe", _PROBES, ids=["routing", "views", "fusion", "guards"])
def test_probes_pass_whatever_the_caller_has_set(probe):
    with torch.inference_mode(), torch.device("meta"), tritongrad.enabled(), torch.autograd.forward_ad.dual_level():
        assert probe.__wrapped__()


# Memory and traffic.


@pytest.mark.parametrize("ending", ["none", "backward", "stopped", "failed"])
def test_nothing_leaks_without_the_garbage_collector(ending, counting, no_gc):
    x = leaf()
    views = take(tritongrad, x)
    total = loss(views)
    if ending == "failed":
        views[0].register_hook(lambda grad: 1 // 0)
        with pytest.raises(ZeroDivisionError):
            total.backward()
        leaf().sum().backward()  # torch's queue holds the nodes that were ready until its next pass
    elif ending != "none":
        total.backward(inputs=views if ending == "stopped" else x)
        x.grad = None
    assert [buffer() for buffer in counting.buffers] == [None] * (ending != "none")
    watched = [weakref.ref(each) for each in (x, views[1].grad_fn.group)]
    del x, views, total
    assert [each() for each in watched] == [None, None]


def test_a_long_chain_of_views_is_freed_without_recursion(counting, no_gc):
    x = leaf()
    watched = weakref.ref(x)
    for _ in range(20000):
        x = tritongrad.narrow(x, 0, 0, 4) + 1
    del x
    assert watched() is None


@pytest.mark.parametrize("rows", [range(6), [4, 0, 5, 2], [1, 2]])
def test_disjoint_views_write_each_element_once(rows, counting):
    x = leaf(shape=(3, 6, 2))
    sum(tritongrad.index(x, (slice(None), row)).sum() for row in rows).backward()
    assert counting.written == x.numel()
    assert x.grad[0, :, 0].tolist() == [row in rows for row in range(6)]
    assert [buffer().data_ptr() for buffer in counting.buffers if buffer() is not None] in ([], [x.grad.data_ptr()])


@pytest.mark.parametrize(
    "keys, kernels",
    [
        ([0, 1, 2, 3], "copy copy copy copy join"),
        ([3, slice(0, 2)], "copy copy join"),
        ([slice(4, 40), 1, 0], "copy copy copy join"),
        ([slice(0, 2), 1, 0], "copy copy join copy"),
    ],
    ids=["columns", "with gaps", "then a wide band", "then an overlap"],
)
def test_narrow_bands_are_put_aside_and_joined(keys, kernels, device, launches, poisoned):
    def scenario(ops):
        x = leaf(device, (5, 40))
        return torch.autograd.grad(loss([ops.index(x, (..., key)) for key in keys]), x)

    agree(scenario)
    assert [each.kernel.function.__name__ for each in launches] == [f"{name}_kernel" for name in kernels.split()]


def test_a_band_that_is_put_aside_is_safe_from_later_writes_to_its_gradient(device, launches):
    x, shared = leaf(device), torch.ones(4, device=device)
    first, second = tritongrad.select(x, 1, 0), tritongrad.select(x, 1, 1)
    first.register_hook(lambda grad: shared.zero_() + 2)
    torch.autograd.backward([first, second], [torch.ones_like(shared), shared])
    assert x.grad[0].tolist() == [2, 1, 0, 0] and launches


def test_default_routing_fuses_on_the_cpu(counting):
    x, rows = torch.ones(16, 64, 2048, requires_grad=True), [row * 27 % 64 for row in range(64)]
    with tritongrad.routing("auto"), tritongrad.enabled(), tritongrad.record() as calls:
        views = [x[:, row] for row in rows]
        total = sum(view.sum() * row for view, row in zip(views, rows, strict=True))
    total.backward()
    assert [call.path for call in calls] == ["portable"] * 64
    assert (groups(total), counting.written) == (1, x.numel())
    assert torch.equal(x.grad, torch.arange(64.0)[:, None].expand_as(x))


def test_views_that_are_not_part_of_a_pass_cost_it_nothing(counting):
    x = leaf()
    kept = [loss(take(tritongrad, x)) for _ in range(200)]
    for total in kept[0], kept[100], kept[1] + kept[-1]:
        counting.buffers.clear()
        (found,) = torch.autograd.grad(total, x)
        assert len(counting.buffers) == 1
        assert_close(found / found[0, 0], (expected := plain(TORCH, "cpu")[0] - 1) / expected[0, 0])


def test_a_first_use_under_compiled_autograd_does_not_stop_later_steps_from_sharing(counting):
    forget_probes(*_PROBES)
    torch._dynamo.reset()
    x = leaf()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        loss(take(tritongrad, x)).backward()
    total = loss(take(tritongrad, x))
    assert_close(torch.autograd.grad(total, x)[0], x.grad)
    assert groups(total) == len(counting.buffers) == 1


@pytest.mark.gpu
def test_peak_memory_is_at_most_one_input_above_torch(device):
    def peak(ops):
        x = torch.ones(64, 4096, device=device, requires_grad=True)
        total = sum((ops.narrow(x, 0, start, 32) * 2).sum() for start in range(32))
        assert groups(total) == (ops is tritongrad)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        total.backward()
        return torch.cuda.max_memory_allocated() - before

    gc.collect()
    assert peak(tritongrad) <= peak(TORCH) + 64 * 4096 * 4


@pytest.mark.gpu
def test_views_on_side_streams(device):
    def scenario(ops):
        x, main, totals = leaf(device), torch.cuda.current_stream(), []
        base = x * 2
        for stream in (torch.cuda.Stream(), torch.cuda.Stream()):
            stream.wait_stream(main)
            with torch.cuda.stream(stream):
                views = take(ops, base)
                # Holds this stream back in backward, so that a missing wait shows.
                views[0].register_hook(lambda grad: torch.cuda._sleep(20_000_000))
                totals.append(loss(views))
            main.wait_stream(stream)
        total = totals[0] + 2 * totals[1] + loss(take(ops, base))
        assert groups(total) == 3 * (ops is tritongrad)
        total.backward()
        result = x.grad.clone()
        torch.cuda.synchronize()
        return result

    agree(scenario)
