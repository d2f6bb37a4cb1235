"""Loops that read a tensor step by step share one gradient buffer, which changes nothing that a program can see."""

import contextlib
import functools
import itertools
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from numpy import s_
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import tritongrad

pytestmark = pytest.mark.usefixtures("poisoned")
STEPS, NEVER = 40, functools.partial(tritongrad.routing, "never")


@pytest.fixture(params=["auto", "always"])
def mode(request, any_size):
    """Every tensor counts as large. Under "auto" the first view is still torch's own."""
    with tritongrad.routing(request.param):
        yield request.param


def leaf(device="cpu", shape=(2, STEPS, 3)):
    return (torch.arange(torch.Size(shape).numel(), device=device) % 7.0).view(shape).clone().requires_grad_()


def loss(views):
    return sum((view * view).sum() * (weight % 5 + 1) for weight, view in enumerate(views))


def walk(x, positions=range(STEPS)):
    return [x[:, t] for t in positions]


def served(calls):
    return sum(call.path != "torch" for call in calls)


def agree(scenario, *args, least=1):
    """With the switch and without. The numbers are small integers, so the results must be equal."""
    with tritongrad.enabled(), tritongrad.record() as calls:
        ours = scenario(*args)
    assert served(calls) >= least, calls
    assert_close(ours, scenario(*args), rtol=0, atol=0)
    return calls


READS = {
    "position": lambda x, t: x[:, t],
    "negative": lambda x, t: x[:, t - STEPS, :],
    "numpy": lambda x, t: x[:, np.int64(t)],
    "ellipsis": lambda x, t: x[..., t, :],
    "new axes": lambda x, t: x[None, :, None, t, ..., None],
    "new axes after an ellipsis": lambda x, t: x[..., None, t : t + 1, None, :],
    "block of one": lambda x, t: x[:, t : t + 1],
    "select": lambda x, t: x.select(-2, t),
    "narrow": lambda x, t: torch.narrow(x, 1, t - STEPS, 1),
    "mixed": lambda x, t: x[:, t] if t % 2 else x.select(1, t),
}


@pytest.mark.parametrize("order", [range(STEPS), range(STEPS)[::-1]], ids=["forwards", "backwards"])
@pytest.mark.parametrize("read", READS)
def test_every_spelling_gives_torchs_views_and_gradient(read, order, mode, device, launches):
    def scenario():
        x = leaf(device)
        base = (x * 1).transpose(0, 2)
        views = [READS[read](base, t) for t in order]
        assert all(view._base is base._base and view.grad_fn for view in views)
        layouts = [(*view.shape, *view.stride(), view.storage_offset(), view._version) for view in views]
        return views, layouts, torch.autograd.grad(loss(views), x)

    agree(scenario, least=STEPS - 1)
    assert launches


@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.parametrize("first", [0, 2])
@pytest.mark.parametrize("dim", range(3))
def test_blocks_along_any_dim_with_a_short_last_one(dim, first, backwards, mode, counting):
    def scenario():
        x = leaf(shape=[62 if at == dim else 2 for at in range(3)])
        starts = range(first, 62, 3)[:: -1 if backwards else 1]
        return torch.autograd.grad(loss([x[(s_[:],) * dim + (s_[t : t + 3],)] for t in starts]), x)

    agree(scenario, least=13)


@pytest.mark.parametrize("op, arguments", [("select", lambda t: (1, t)), ("narrow", lambda t: (1, t, 1))])
def test_direct_calls_and_apply_share_a_buffer(op, arguments, mode, counting):
    x, function = leaf(), getattr(tritongrad, op.capitalize())
    views = [(function.apply if t % 2 else getattr(tritongrad, op))(x, *arguments(t)) for t in range(STEPS)]
    assert all(type(view.grad_fn).__name__ == f"{op.capitalize()}Backward" for view in views[1:])
    assert_close(torch.autograd.grad(loss(views), x), torch.autograd.grad(loss(walk(x)), x))
    assert counting.written == x.numel()


PATTERNS = {
    "twice": lambda t: (t, t),
    "one back": lambda t: (t, t - 1),
    "one back first": lambda t: (t - 1, t),
    "four back": lambda t: (t, t - 1, t - 2, t - 3, t - 4),
    "and the first": lambda t: (t, 0),
    "and the last": lambda t: (t, -1),
    "both ways": lambda t: (t, 199 - t),
}


@pytest.mark.parametrize("pattern", PATTERNS)
def test_a_loop_may_read_other_positions_too(pattern, mode, counting):
    def scenario():
        x = leaf(shape=(2, 200))
        return torch.autograd.grad(loss(walk(x, [at for t in range(4, 200) for at in PATTERNS[pattern](t)])), x)

    agree(scenario, least=175 * (1 if pattern.startswith("and") else len(PATTERNS[pattern](0))))


def test_a_small_tensor_goes_to_torch():
    with tritongrad.enabled(), tritongrad.record() as calls:
        views = walk(leaf(shape=(1, 3000)), range(3000))
    assert not served(calls) and {view.grad_fn.name() for view in views} == {"SelectBackward0"}


def test_views_that_die_at_once(mode):
    x = leaf(shape=(1, 200)) * 1
    with tritongrad.enabled():
        assert [x[:, t].item() for t in range(200)] == x[0].tolist()


def test_a_read_that_is_thrown_away_does_not_lose_the_buffer(mode, counting):
    x = leaf(shape=(1, 300))
    with tritongrad.enabled(), tritongrad.record() as calls:
        total = sum(torch.where(x[:, t] > 0, x[:, t], 0.0) for t in range(300))
    assert torch.equal(torch.autograd.grad(total, x)[0], (x > 0).float())
    assert served(calls) > 590 and counting.written <= 3 * x.numel()


def test_a_view_that_was_taken_without_a_gradient_is_left_alone(mode):
    with torch.no_grad():
        x = leaf().transpose(0, 2)
    product = x * leaf(shape=(2,))
    with tritongrad.enabled():
        views = walk(x)
    assert {view.grad_fn.name() for view in views} == {x[:, 0].grad_fn.name()} and product.grad_fn


def test_every_loop_over_one_tensor_is_served(mode):
    x = leaf() * 1
    with tritongrad.enabled(), tritongrad.record() as calls:
        assert [walk(x, range(STEPS)[::way]) for way in (1, 1, -1, -1, 1)]
    assert served(calls) >= 5 * STEPS - 1


@pytest.mark.parametrize("used", [s_[:], s_[::3], s_[10:12], s_[-1:]], ids=str)
def test_each_element_of_the_gradient_is_written_once(used, counting):
    x = leaf()
    with tritongrad.routing("always"), tritongrad.enabled():
        views = walk(x)
    found = torch.autograd.grad(loss(views[used]), x)
    assert counting.written == x.numel() and len(counting.buffers) == 1
    assert_close(found, torch.autograd.grad(loss(walk(x)[used]), x))


# What may happen in the middle of a loop.


def _no_grad(function):
    return torch.no_grad()(function)


CHANGES = {
    "written": lambda x: x.mul_(2),
    "written through a view": lambda x: x[:, 15].mul_(2),
    "written unseen": _no_grad(lambda x: x.add_(1)),
    "detached": lambda x: x.detach_().requires_grad_(),
    "frozen": lambda x: x.detach_(),
    "other data": lambda x: setattr(x, "data", x.data + 1),
    "other strides": lambda x: setattr(x, "data", x.data.as_strided(x.shape, (1, 2, 80))),
    "differentiated": lambda x: x[:, 15].sum().backward(retain_graph=True),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_tensor_changes_half_way(change, mode, counting):
    def scenario():
        x = leaf()
        base = x * 1
        early = sum(walk(base, range(15))).sum()
        CHANGES[change](base)
        late = walk(base, range(15, STEPS))
        (early + loss(late)).backward()
        return late, [view.requires_grad for view in late], x.grad, base.grad if base.is_leaf else None

    agree(scenario)


@pytest.mark.parametrize(
    "context", [torch.no_grad, torch.inference_mode, NEVER, functools.partial(FlopCounterMode, display=False)]
)
def test_a_mode_changes_half_way(context, mode, counting):
    x = leaf()
    with tritongrad.enabled():
        views = walk(x, range(15))
        with context(), tritongrad.record() as calls:
            inside = x[:, 15]
        views += walk(x, range(16, STEPS))
    with context():
        assert (inside.grad_fn is None) == (x[:, 15].grad_fn is None) and not served(calls)
    expected = torch.autograd.grad(loss(walk(x, [t for t in range(STEPS) if t != 15])), x)
    assert_close(torch.autograd.grad(loss(views), x), expected)


@pytest.mark.parametrize(
    "key",
    [s_[:1, 20], s_[::2, 20], s_[:, True], s_[:, [20]], s_[np.arange(2), 20], s_[:, -20], s_[:, 20, 1], 1],
    ids=str,
)
def test_another_key_in_the_middle_of_a_loop(key, mode, counting):
    def scenario():
        x = leaf()
        views = [*walk(x, range(20)), x[key]]
        return views, torch.autograd.grad(loss(views), x)

    agree(scenario)


def test_errors_are_torchs(mode, counting):
    x = leaf()
    with tritongrad.enabled():
        views, protected = walk(x, range(20)), walk((x[None] * 1).unbind()[0])
        for key in s_[:, STEPS], s_[:, 20, :, :], s_[:, 20.0]:
            with pytest.raises(IndexError):
                x[key]
        with pytest.raises(RuntimeError, match="exceeds dimension size"):
            x.narrow(1, STEPS - 1, 2)
        with pytest.raises(RuntimeError, match="view of a leaf Variable"):
            views[-1].add_(1)
        with pytest.raises(RuntimeError, match="multiple views"):
            protected[-1].add_(1)
        base = x * 1
        total = loss(walk(base)[10:])
        base[:, 0].zero_()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            total.backward()


# Ways to run backward.


def written_afterwards(device):
    x = leaf(device)
    base = x * 1
    views = walk(base)
    for view in views[::7]:
        view.mul_(3)
    return base, base._version, torch.autograd.grad(loss(views) + base.sum(), x)


def hooked(device):
    x, seen = leaf(device), []
    views = walk(x, [*range(20), *range(19, STEPS)])
    views[19].retain_grad()
    views[20].register_hook(seen.append)
    views[21].register_hook(lambda grad: -grad)
    x.register_hook(seen.append)
    incoming = [torch.ones_like(view) for view in views]
    torch.autograd.backward(views, incoming)
    return seen, views[19].grad, x.grad, incoming


def retained(device):
    x = leaf(device)
    views = walk(x)
    grad = functools.partial(torch.autograd.grad, retain_graph=True)
    return grad(loss(views), x), grad(loss(views[20:22]), x), grad(loss(views), views[30]), grad(loss(views), x)


def second_order(device):
    x = leaf(device)
    total = loss(walk(x)[::2])
    (grad,) = torch.autograd.grad(total, x, create_graph=True)
    return grad, torch.autograd.grad(total + loss(walk(grad)), x)


def batched(device):
    x = leaf(device)
    outputs = torch.stack(walk(x)[::3]).sum((1, 2))
    basis = torch.eye(len(outputs), device=device)
    rows = torch.func.vmap(lambda row: torch.autograd.grad(outputs, x, row, retain_graph=True))(basis)
    return rows, torch.autograd.grad(outputs, x, basis, is_grads_batched=True)


def checkpointed(device, reentrant):
    x, weight = leaf(device), leaf(device)

    def block(x, part):
        return loss(walk(x, part) + walk(weight, part))

    base = x * 2
    parts = [range(12), range(12, 24), range(24, STEPS)]
    total = block(base, parts[0]) + checkpoint(block, base, parts[1], use_reentrant=reentrant) + block(base, parts[2])
    total.backward()
    return x.grad, weight.grad


def backward_at_every_step(device):
    x = leaf(device)
    for t in range(STEPS):
        total = x[:, t].square().sum()
        total.backward()
    return x.grad


def compiled_autograd(device):
    torch._dynamo.reset()
    x = leaf(device, (2, 12))
    total = loss(walk(x, range(12))[::2])
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        total.backward()
    return x.grad


def backward_under_another_autocast(device):
    x = torch.ones(2, STEPS, device=device, dtype=torch.half, requires_grad=True)
    total = loss(walk(x))
    with torch.autocast(device.type, torch.bfloat16):
        return torch.autograd.grad(total, x)


def wider_gradient(device):
    x, other = (torch.ones(1, STEPS, device=device, dtype=torch.bfloat16, requires_grad=True) for _ in range(2))
    x.grad_dtype = torch.float32
    return torch.autograd.grad([*walk(x, [*range(20), *[19] * 300]), *walk(other)], x)


SCENARIOS = [
    written_afterwards,
    hooked,
    retained,
    second_order,
    pytest.param(functools.partial(checkpointed, reentrant=False), id="checkpointed"),
    pytest.param(functools.partial(checkpointed, reentrant=True), id="reentrant"),
    backward_at_every_step,
    compiled_autograd,
    wider_gradient,
    backward_under_another_autocast,
]


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_matches_torch(scenario, mode, device, counting):
    agree(scenario, device)


def test_batched_gradients_take_torchs_ops(mode, device, counting):
    calls = agree(batched, device, least=0)
    corrected = sum(call.path == "torch" and "no kernel can serve" in call.reason for call in calls)
    assert served(calls) + corrected > STEPS // 2
    assert device.type == "cpu" or corrected


def test_a_hook_that_overwrites_its_gradient(mode):
    def scenario():
        x, h = leaf(), 0
        for t in range(STEPS):
            h = h + x[:, t]
            h.register_hook(torch.Tensor.neg_)
        return torch.autograd.grad(loss([h]), x)

    agree(scenario)


# Code that overwrites a gradient, or reuses its memory.


class Overwriting(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 0.5

    @staticmethod
    def backward(ctx, grad):
        return grad.mul_(0.5)


class Reusing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, workspace):
        ctx.workspace = workspace
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return torch.mul(grad, 2, out=ctx.workspace), None


def scaled_by_a_hook(x, steps):
    h = 0
    for step in steps:
        h = h + step
        h.register_hook(lambda grad: grad.mul_(0.9))
    return h


def overwritten_by_a_function(x, steps):
    return functools.reduce(lambda h, step: Overwriting.apply(h + step), steps, 0)


def in_a_workspace(x, steps):
    workspace = x.new_empty(len(x))
    return sum(t * Reusing.apply(step, workspace) for t, step in enumerate(steps))


SPELLINGS = {
    "brackets": lambda x: (x[:, t] for t in range(64)),
    "blocks": lambda x: (x[:, t : t + 1].flatten() for t in range(64)),
    "direct": lambda x: (tritongrad.select(x, 1, t) for t in range(64)),
}


@pytest.mark.parametrize("size", ["small", "large"])
@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize(
    "loop, end",
    [
        (scaled_by_a_hook, [0.729, 0.81, 0.9]),
        (overwritten_by_a_function, [0.125, 0.25, 0.5]),
        (in_a_workspace, [122.0, 124.0, 126.0]),
    ],
)
def test_each_gradient_is_copied_when_it_arrives(loop, end, spelling, size, device, launches, request):
    if size == "large":
        request.getfixturevalue("any_size")
    x = torch.ones(4, 64, device=device, requires_grad=True)
    with tritongrad.enabled():
        h = loop(x, SPELLINGS[spelling](x))
    h.backward(torch.ones_like(h))
    assert_close(x.grad[:, -3:], x.new_tensor([end] * 4))
    assert bool(launches) == (size == "large")


@pytest.mark.parametrize(
    "pieces",
    [
        lambda ops, x: ops.tensor_split(x, 4, 1),
        lambda ops, x: [ops.narrow(x, 1, t, 1) for t in range(4)],
        lambda ops, x: [x[:, t] for t in range(4)] if ops is torch else ops.views(x, *[s_[:, t] for t in range(4)]),
    ],
    ids=["tensor_split", "narrow bands", "views"],
)
def test_a_hook_on_one_piece_overwrites_the_gradient_of_all(pieces, mode, device, launches):
    def scenario(ops):
        x = leaf(device, (3, 4))
        taken = pieces(ops, x)
        for piece in taken:
            piece.register_hook(lambda grad: grad.mul_(2))
        total = sum(taken)
        return torch.autograd.grad(total, x, torch.ones_like(total))[0].tolist()

    assert scenario(tritongrad) == scenario(torch) == [[16, 8, 4, 2]] * 3 and launches


@pytest.mark.parametrize("view_comes_last", [False, True])
def test_a_gradient_of_the_whole_tensor_is_summed_before_it_is_overwritten(view_comes_last, mode, device):
    """A residual sum gives one gradient to both its terms. In torch, a view's makes autograd add that of x at once."""

    def scenario():
        x = leaf(device, (3, 4))
        first, second = x[:, :1], x[:1]
        branch = Overwriting.apply(first * second)
        gate = None if view_comes_last else x[:, 1:2]
        total = branch + x
        return torch.autograd.grad(loss([total * (x[:, 1:2] if view_comes_last else gate)]), x)

    agree(scenario)


class InNumPy(torch.autograd.Function):
    """Its gradient lies in a workspace that autograd takes for the gradient's own memory."""

    @staticmethod
    def forward(ctx, x, workspace):
        ctx.workspace = workspace
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        ctx.workspace[...] = 2 * grad.numpy()
        return torch.from_numpy(ctx.workspace), None


def test_another_gradient_does_not_become_the_running_sum(mode, counting):
    def scenario():
        x, workspace = leaf(), np.empty((2, STEPS, 3), np.float32)
        terms = [(t + 1) * InNumPy.apply(x, workspace).sum() + x[:, t].sum() for t in range(8)]
        return torch.autograd.grad(sum(terms), x)

    agree(scenario)


OTHER_USES = {
    "transposed": lambda x: (x * torch.ones_like(x).mT.contiguous().mT).sum(),
    "zero": lambda x: x.sgn().sum(),
    "sparse": lambda x: torch.nn.functional.embedding(torch.tensor([1], device=x.device), x, sparse=True).sum(),
    "none": lambda x: 0,
}


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize("use", OTHER_USES)
def test_the_gradient_has_torchs_layout_beside_other_uses(use, first, mode, device):
    def scenario():
        x = leaf(device, (3, STEPS))
        terms = [OTHER_USES[use](x) if first else 0, loss(walk(x)), 0 if first else OTHER_USES[use](x)]
        (grad,) = torch.autograd.grad(sum(terms), x)
        return grad, grad.stride(), type(grad) is torch.Tensor

    agree(scenario)


def test_the_buffer_becomes_the_gradient_without_a_copy(mode, counting):
    x = leaf()
    with tritongrad.enabled():
        views = walk(x)
    with torch.autograd.profiler.profile() as profile:
        torch.autograd.backward(views, [torch.ones(2, 3)] * STEPS)
    assert x.grad.eq(1).all() and counting.written == x.numel()
    assert not {"aten::zeros", "aten::add_", "aten::clone", "aten::new_empty"} & {
        event.name for event in profile.function_events
    }


def test_a_parameter_that_was_made_in_inference_mode(mode):
    with torch.inference_mode():
        weight = torch.nn.Parameter(torch.ones(2, STEPS))
    agree(lambda: [(view.requires_grad, view) for view in walk(weight)], least=0)


@pytest.mark.parametrize("swaps", [False, True])
def test_a_parameter_gets_a_new_node_while_an_old_graph_lives(swaps, mode, request):
    torch.__future__.set_swap_module_params_on_conversion(swaps)
    request.addfinalizer(lambda: torch.__future__.set_swap_module_params_on_conversion(False))

    def scenario():
        module, steps = torch.nn.Linear(STEPS, 2), []
        earlier = sum(view.sum() for view in walk(module.weight))
        module.double().float()
        module.weight.register_post_accumulate_grad_hook(steps.append)
        sum(view.sum() for view in walk(module.weight)).backward()
        return module.weight.grad, len(steps), earlier.requires_grad

    agree(scenario)


def test_a_wider_gradient_dtype_is_set_while_an_old_graph_lives(mode):
    def scenario():
        x = torch.ones(1, STEPS, dtype=torch.bfloat16, requires_grad=True)
        earlier, x.grad_dtype = walk(x), torch.float32
        return torch.autograd.grad(walk(x, [0] * 600), x), len(earlier)

    agree(scenario)


def test_threads_read_one_tensor(mode, counting):
    x = leaf(shape=(2, 400))

    @tritongrad.routing(mode)
    @tritongrad.enabled()
    def work(way):
        return torch.autograd.grad(sum(walk(x, range(400)[::way])).sum(), x)[0].unique().tolist()

    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(work, [1, -1, 1] * 3)) == [[1]] * 9


@pytest.mark.gpu
def test_a_loop_that_moves_to_a_side_stream(mode, device):
    def scenario():
        x, main, totals = leaf(device, (2, 120)), torch.cuda.current_stream(), []
        base = x * 2
        for first, stream in zip((0, 20, 80), (main, torch.cuda.Stream(), torch.cuda.Stream()), strict=True):
            stream.wait_stream(main)
            with torch.cuda.stream(stream):
                views = walk(base, range(first, first + 20 + 40 * (first == 20)))
                views[-1].register_hook(lambda grad: torch.cuda._sleep(20_000_000))  # so that a missing wait shows
                totals.append(loss(views))
            main.wait_stream(stream)
        sum(totals).backward()
        return x.grad.clone()

    agree(scenario)


# Memory.


def _steps(base, count, switch):
    with tritongrad.enabled() if switch else contextlib.nullcontext(), tritongrad.record() as calls:
        total = sum(base[:, t] if switch else tritongrad.select(base, 1, t) for t in range(count)).sum()
    assert served(calls)
    return total


@pytest.mark.parametrize("ending", ["none", "backward", "written", "written and backward"])
@pytest.mark.parametrize("count", [15, STEPS])
@pytest.mark.parametrize("switch", [False, True])
def test_nothing_leaks_without_the_collector(switch, count, ending, mode, counting, no_gc):
    x = leaf()
    base = x * 1
    total = _steps(base, count, switch)
    if "written" in ending:
        base += total  # its history now holds the views' nodes
    if "backward" in ending:
        total.backward()
    watched = [weakref.ref(x), weakref.ref(base)]
    del x, base, total
    assert [each() for each in watched] == [None, None]


def test_a_tensor_that_is_half_read_and_then_written_is_freed_in_any_thread(mode, no_gc):
    @tritongrad.routing(mode)
    def work():
        x = leaf(shape=(4, 400, 64)) * 1
        x += sum(tritongrad.select(x, 1, t) for t in range(40))[:, None]
        return weakref.ref(x)

    for _ in range(3):
        with ThreadPoolExecutor(1) as thread:
            assert thread.submit(work).result()() is None


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("count", [15, STEPS])
def test_a_graph_that_is_kept_does_not_keep_the_tensor(count, backward, mode, counting, no_gc):
    base = leaf() * 1
    total, watched = _steps(base, count, switch=False), weakref.ref(base)
    del base
    if backward:
        total.backward()
    assert watched() is None and total.grad_fn


def test_many_tensors_are_read_side_by_side(mode, counting):
    tensors = [leaf() for _ in range(30)]
    with tritongrad.enabled():
        views = [x[:, t] for t, x in itertools.product(range(STEPS), tensors)]
    torch.autograd.backward(views, [torch.ones(2, 3)] * len(views))
    assert len({id(view.grad_fn.group) for view in views[30:]}) == 30 and all(x.grad.eq(1).all() for x in tensors)


def _growing(x, hook=lambda grad: None):
    """Each step's gradient is a view of one that is as long as the sequence so far."""
    sequence, total = x[:, :1], 0
    for t in range(1, x.shape[1]):
        sequence = torch.cat([sequence, x[:, t : t + 1]], 1)
        sequence.register_hook(hook)
        total = total + sequence.mean()
    return total


def test_no_steps_gradient_is_kept(mode, counting):
    seen, living = [], []

    def watch(grad):
        seen.append(StorageWeakRef(grad.untyped_storage()))
        living.append(sum(not each.expired() for each in seen))

    with tritongrad.enabled():
        total = _growing(leaf(), watch)
    total.backward()
    assert len(living) == STEPS - 1 and max(living) <= 2 and counting.written


@pytest.mark.gpu
@pytest.mark.parametrize("loop", [_growing, lambda x: sum((view * 2).sum() for view in walk(x, range(1000)))])
def test_peak_memory_is_at_most_one_input_above_torch(loop, mode, device):
    def peak(context):
        x = torch.ones(4, 1000, 64, device=device, requires_grad=True)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        with context():
            total = loop(x)
        total.backward()
        return torch.cuda.max_memory_allocated() - before

    assert peak(tritongrad.enabled) <= peak(contextlib.nullcontext) + 4 * 1000 * 64 * 4
