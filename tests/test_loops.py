"""Loops that read a tensor step by step are served by windows, which changes nothing that a program can see."""

import contextlib
import functools
import itertools
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from numpy import s_
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import tritongrad
from tritongrad._views import loops
from tritongrad._views.windows import Window

pytestmark = pytest.mark.usefixtures("poisoned")
STEPS, STEP, NEVER = 40, "a step of a loop", functools.partial(tritongrad.routing, "never")


@pytest.fixture(params=["auto", "always"])
def mode(request, monkeypatch):
    """These tensors are small, so "auto" joins with torch's ops and "always" in a canvas."""
    monkeypatch.setattr(loops, "FEWEST", (4, 4))
    with tritongrad.routing(request.param):
        yield request.param


def leaf(device="cpu", shape=(2, STEPS, 3)):
    return (torch.arange(torch.Size(shape).numel(), device=device) % 7.0).view(shape).clone().requires_grad_()


def loss(views):
    return sum((view * view).sum() * (weight % 5 + 1) for weight, view in enumerate(views))


def walk(x, positions=range(STEPS)):
    return [x[:, t] for t in positions]


def served(calls):
    return sum(call.reason == STEP for call in calls)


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

    agree(scenario, least=STEPS - loops.RUN - 1)
    assert bool(launches) == (mode == "always")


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
def test_direct_calls_are_served_and_apply_is_not(op, arguments, mode, counting):
    x, function = leaf(), getattr(tritongrad, op.capitalize())
    with tritongrad.record() as calls:
        direct = [getattr(tritongrad, op)(x, *arguments(t)) for t in range(STEPS)]
        applied = [function.apply(x, *arguments(t)) for t in range(STEPS)]
    assert served(calls) == served(calls[:STEPS]) >= STEPS - loops.RUN - 1
    assert calls[STEPS - 1] == (op, (x.shape,), "portable", STEP)
    assert all(type(view.grad_fn).__name__ == f"{op.capitalize()}Backward" for view in applied)
    assert_close(torch.autograd.grad(loss(direct), x), torch.autograd.grad(loss(walk(x)), x))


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


@pytest.fixture
def pieces(monkeypatch):
    """The number of pieces in each window."""
    counts, under_node = [], Window.under_node
    monkeypatch.setattr(Window, "under_node", lambda *args: counts.append(len(args[1].starts)) or under_node(*args))
    return counts


@pytest.mark.parametrize(
    "positions", [range(2), range(5), range(0, 5000, 50), [7] * 20, [t * 37 % 101 for t in range(101)]], ids=len
)
def test_few_or_scattered_views_make_no_window(positions, pieces):
    x = leaf(shape=(1, 50_000))
    with tritongrad.enabled():
        assert walk(x, positions) and not pieces


@pytest.mark.parametrize("steps", [9, 100, 3000])
def test_windows_are_few_and_waste_little(steps, pieces):
    x = leaf(shape=(1, 50_000))
    with tritongrad.enabled():
        assert walk(x, range(steps))
    assert 0 < len(pieces) <= 6 and sum(pieces) <= (loops.GROWTH + 1) * steps and max(pieces) <= loops.MOST


def test_a_loop_whose_views_die_at_once_soon_stops_making_windows(pieces):
    x = leaf(shape=(1, 2000)) * 1
    with tritongrad.enabled():
        assert [x[:, t].item() for t in range(2000)] == x[0].tolist()
    assert sum(pieces) < 1000


def test_a_read_that_is_thrown_away_does_not_lose_the_window(pieces):
    x = leaf(shape=(1, 300))
    with tritongrad.enabled(), tritongrad.record() as calls:
        total = sum(torch.where(x[:, t] > 0, x[:, t], 0.0) for t in range(300))
    assert served(calls) > 580 and len(pieces) <= 4
    assert torch.equal(torch.autograd.grad(total, x)[0], (x > 0).float())


def test_a_view_that_was_taken_without_a_gradient_is_left_alone():
    with torch.no_grad():
        x = leaf().transpose(0, 2)
    product = x * leaf(shape=(2,))
    with tritongrad.enabled():
        views = walk(x)
    assert {view.grad_fn.name() for view in views} == {x[:, 0].grad_fn.name()} and product.grad_fn


def test_every_loop_over_one_tensor_is_served(pieces):
    x = leaf() * 1
    with tritongrad.enabled(), tritongrad.record() as calls:
        assert [walk(x, range(STEPS)[::way]) for way in (1, 1, -1, -1, 1)]
    assert served(calls) == 5 * (STEPS - loops.RUN) - 1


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
    assert not any(call.path == "triton" and call.reason == STEP for call in calls)


@pytest.mark.xfail(strict=True, reason="a window keeps gradients until it runs, and torch forbids such a hook")
def test_a_hook_that_overwrites_its_gradient():
    def scenario():
        x, h = leaf(), 0
        for t in range(STEPS):
            h = h + x[:, t]
            h.register_hook(torch.Tensor.neg_)
        return torch.autograd.grad(loss([h]), x)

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
def test_nothing_leaks_without_the_collector(switch, count, ending, mode, counting, no_gc, request):
    if (switch, count, ending) == (False, 15, "written"):
        request.applymarker(pytest.mark.xfail(strict=True, reason="nothing tells us of the write until the next loop"))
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


def test_the_next_loop_frees_a_tensor_that_was_left_half_read(mode, counting, no_gc):
    base = leaf() * 1
    base += _steps(base, 15, switch=False)
    watched = weakref.ref(base)
    del base
    _steps(leaf(), 15, switch=False)
    assert watched() is None


@pytest.mark.parametrize("count, backward", [(STEPS, False), (15, True)])
def test_a_graph_that_is_kept_does_not_keep_the_tensor(count, backward, mode, counting, no_gc):
    base = leaf() * 1
    total, watched = _steps(base, count, switch=False), weakref.ref(base)
    del base
    if backward:
        total.backward()
    assert watched() is None and total.grad_fn


def test_many_tensors_are_read_side_by_side(pieces):
    tensors = [leaf() for _ in range(30)]
    with tritongrad.enabled():
        assert [x[:, t] for t, x in itertools.product(range(STEPS), tensors)]
    assert len(pieces) <= 2 * len(tensors)


@pytest.mark.gpu
def test_peak_memory_is_at_most_one_input_above_torch(mode, device):
    def peak(context):
        x = torch.ones(64, 256, 256, device=device, requires_grad=True)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        with context():
            total = sum((view * 2).sum() for view in walk(x, range(256)))
        total.backward()
        return torch.cuda.max_memory_allocated() - before

    assert peak(tritongrad.enabled) <= peak(contextlib.nullcontext) + 64 * 256 * 256 * 4
