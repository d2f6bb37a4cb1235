"""compare() leaves no trace, reports what ran, and advises only what won its race."""

import contextlib
import functools
import gc
import inspect
import itertools
import random
import re
import weakref
from types import FunctionType

import numpy
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import tritongrad
from tritongrad import compare
from tritongrad._comparison import step as steps
from tritongrad._comparison import turns
from tritongrad._comparison.gradients import difference
from tritongrad._comparison.step import AS_WRITTEN, TORCH, WHOLE_STEP, Side


class Clock:
    """Time passes only when a test says so."""

    def __init__(self):
        self.now = 0.0

    def __call__(self):
        self.now += 1e-9
        return self.now

    def spend(self, with_us, without):
        """A line that costs `with_us` seconds if its call reaches our code."""
        with tritongrad.record() as calls:
            torch.ones(2, requires_grad=True)[0]
        self.now += with_us if any(call.path != "torch" for call in calls) else without


@pytest.fixture(autouse=True)
def clock(monkeypatch, counting):
    """Views take our path at any size, on a backend that is quick on the CPU."""
    monkeypatch.setattr(steps, "perf_counter", clock := Clock())
    monkeypatch.setattr(turns, "SAMPLE", 1e-12)
    monkeypatch.setattr(turns, "TURNS", (5, 5))
    with tritongrad.routing("always"):
        yield clock


class Costly(nn.Module):
    def __init__(self, clock, with_us, without):
        super().__init__()
        self.weight, self.clock, self.costs = nn.Parameter(torch.randn(4)), clock, (with_us, without)

    def forward(self, x):
        self.clock.spend(*self.costs)
        return x * self.weight


class Other(Costly):
    pass


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(head, x):  # a holder is found whatever it calls itself
        return head.linear(x)[:, :2].sin()


def compared(model, device="cpu"):
    x = torch.randn(3, 4, device=device)
    return compare(model, lambda: model(x).sum())


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return f"test_compare.py:{first + next(at for at, line in enumerate(lines) if text in line)}"


def rows(report):
    return [re.split(r"  +", line) for line in str(report).splitlines()]


def switched(model):
    """The names of the Modules whose calls reach tritongrad."""
    seen = []
    for name, module in model.named_children():
        with tritongrad.record() as calls:
            module(torch.randn(3, 4))
        seen += [name] * bool(calls)
    return seen


# The advice.


def test_only_the_modules_that_gain_are_advised(clock):
    model = nn.Sequential(Costly(clock, 1, 3), Other(clock, 3, 2), Costly(clock, 1, 3), nn.Linear(4, 4))
    report = compared(model)
    assert (report.modules, report.whole_step, report.speedup) == (("0", "2"), False, pytest.approx(2))
    assert report.advice == "Patch the 2 Costly modules * and nothing else, which ran at 2.00x torch's speed."
    assert str(report).endswith(report.advice) and "runs at 1.60x torch's speed" in str(report)
    assert ["torch", "8000", "8000 to 8000"] == rows(report)[1][:3] and rows(report)[2][:2] == ["enabled()", "5000"]


def test_the_model_itself_has_the_empty_name(clock):
    report = compared(Costly(clock, 1, 2))
    assert report.modules == ("",) and report.advice.startswith("Patch the model and nothing else")


@pytest.mark.parametrize("with_us", [1.1, 1, 0.99])
def test_no_clear_gain_leaves_it_off(clock, with_us):
    report = compared(Costly(clock, with_us, 1))
    assert (report.modules, report.whole_step, report.speedup) == ((), False, 1)
    assert report.advice == "Leave tritongrad off, since no gain stood clear of the noise."


def test_a_gain_outside_any_module_calls_for_the_whole_step(clock):
    model = nn.Sequential(Costly(clock, 1, 2))

    def loss():
        clock.spend(1, 4)
        return model(torch.ones(4))

    report = compare(model, loss)
    assert (report.modules, report.whole_step, report.speedup) == ((), True, pytest.approx(3))
    assert "inside tritongrad.enabled()" in report.advice and ["(outside the model)", "1", "1"] in rows(report)


@pytest.mark.parametrize(("with_us", "advice"), [(1, "keep the code's own use"), (3, 'tritongrad.routing("never")')])
def test_direct_calls_are_compared_with_torchs_ops(clock, with_us, advice):
    x = torch.randn(4, requires_grad=True)

    def loss():
        with tritongrad.record() as calls:
            y = tritongrad.narrow(x, 0, 1, 2)
        clock.now += 2 if calls[0].path == "torch" else with_us
        return y

    report = compare(x, loss)
    assert advice in report.advice and not (report.modules or report.whole_step)
    assert report.speedup == pytest.approx(max(2 / with_us, 1))


class Noisy:
    """A step whose time drifts threefold, and jumps by about a tenth from one run to the next."""

    def __init__(self, ratio):
        self.ratio, self.random, self.runs = ratio, random.Random(0), itertools.count()

    def seconds(self, side, count):
        drift = 2 + numpy.sin(next(self.runs) / 50)
        return drift * self.random.lognormvariate(0, 0.1) * (1 if side == TORCH else self.ratio)


@pytest.mark.parametrize(("ratio", "least", "most"), [(1.05, 0, 0.01), (1.01, 0, 0.05), (0.8, 0.97, 1)])
def test_a_race_sees_through_noise(ratio, least, most):
    racing = turns.Turns(Noisy(ratio), 1)
    wins = [racing.race(TORCH, WHOLE_STEP) is not None for _ in range(1000)]
    assert least <= numpy.mean(wins) <= most


def test_the_sides_take_turns_in_both_orders():
    order, step = [], Noisy(1)
    step.seconds = lambda side, count: order.append(side)
    sides = [TORCH, AS_WRITTEN, Side(("a",))]
    turns.Turns(step, 1).time(sides)
    assert order == (sides + sides[::-1]) * 2 + sides


# The report.


def test_calls_are_listed_by_line_and_holder(capsys):
    report = compared(nn.Sequential(nn.Identity(), Head()))
    ((line, *call),) = [row for row in rows(report) if "index" in row]
    assert line.endswith(line_of(Head, "[:, :2]")) and call[:2] + call[3:] == ["index", "1", "the size rule is off"]
    assert call[2] != "torch" and ["1", "Head", "1", "1"] in rows(report)
    printed = capsys.readouterr()
    assert not printed.out and "compare: timing ....." in printed.err


def test_the_costliest_nodes_that_are_not_ours_come_first(clock):
    class Slow(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())

        @staticmethod
        def backward(ctx, grad):
            clock.now += 0.25
            return grad

    x = torch.randn(4, requires_grad=True)
    table = rows(compare([x], lambda: Slow.apply(Slow.apply(x[1:])).exp()))
    first, *rest = table[table.index(["backward node not reached", "count", "ms"]) + 1 : -2]
    assert first == ["SlowBackward", "2", "500"] and {row[0] for row in rest} == {"ExpBackward0", "SumBackward0"}


def test_the_first_steps_excess_is_the_time_spent_compiling(clock):
    model = Costly(clock, 8, 1)

    def loss():
        before, y = clock.now, model(torch.ones(4))
        if clock.now - before > 2:
            model.costs = 1, 1
        return y

    assert "Compiling and warming up took 7.0 s." in str(compare(model.weight, loss))


def test_each_side_has_its_own_peak(device):
    x = torch.randn(2**18, device=device, requires_grad=True)

    def loss():
        with tritongrad.record() as calls:
            first = x[:1]
        torch.ones(2**21 if calls else 2**20, device=device)
        return first

    peaks = [float(row[-1]) for row in rows(compare(x, loss))[1:3]]
    assert peaks == pytest.approx([4, 8], abs=1)


def test_a_wrong_gradient_shows():
    model = Head()

    def loss():
        with tritongrad.record() as calls:
            y = model(torch.ones(3, 4))
        return y.sum() + model.linear.bias.sum() * bool(calls)

    report = compare(model, loss)
    assert report.gradient_error > 0.1 and "most in linear.bias" in str(report)


@pytest.mark.parametrize(
    ("ours", "theirs", "relative"),
    [
        ([3.0, 5.0], [3.0, 4.0], 0.2),
        ([torch.nan, torch.inf, 1.0], [torch.nan, torch.inf, 1.0], 0),
        ([torch.nan], [1.0], torch.inf),
        ([1.0], [0.0], torch.inf),
        (None, [2.0], 1),
        (None, None, 0),
        ([1j], [2j], 0.5),
    ],
)
def test_the_difference_of_unusual_gradients(ours, theirs, relative):
    ours, theirs = ({"x": x and torch.tensor(x)} for x in (ours, theirs))
    assert difference(ours, theirs).relative == pytest.approx(relative)


def test_the_report_holds_no_module():
    model = Head()
    report, known = compared(model), weakref.ref(model)
    del model
    gc.collect()
    assert known() is None and report.gradient_error == 0


# Models of all kinds.


def test_both_sides_draw_the_same_numbers_from_the_same_state(device):
    class Drifting(nn.Module):
        def forward(self, x):
            self.calls = getattr(self, "calls", 0) + 1
            return x * self.calls * random.random() * numpy.random.rand()

    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), Drifting(), Head()).to(device)
    assert compared(model, device).gradient_error < 1e-6


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints(reentrant, device):
    model, x = nn.Sequential(Head(), nn.Dropout()).to(device), torch.randn(3, 4, device=device, requires_grad=True)
    report = compare(model, lambda: checkpoint(model, x, use_reentrant=reentrant))
    assert report.gradient_error < 1e-6 and x.grad is None
    assert any(row[:2] == ["0", "Head"] and int(row[-1]) > 0 for row in rows(report))


def test_a_compiled_model():
    model = torch.compile(Head(), backend="eager", fullgraph=True)
    report = compared(model)
    assert report.gradient_error == 0 and "Calls inside compiled code are not listed." in str(report)


def test_sparse_gradients_and_buffers_that_cannot_be_written():
    model = nn.Embedding(5, 2, sparse=True)
    model.register_buffer("edges", torch.eye(2).to_sparse())
    model.register_buffer("expanded", torch.tensor([[1], [torch.nan]]).expand(2, 2))
    with torch.inference_mode():
        model.register_buffer("table", torch.ones(2))
    assert compare(model, lambda: model(torch.tensor([1, 3]))[1:]).gradient_error == 0


def test_tensors_that_stand_in_for_a_modules_parameters():
    model, x = Head(), torch.randn(2, 3, 4)
    own = dict(model.named_parameters())
    stacked = {name: torch.stack([p, p]).detach().requires_grad_() for name, p in own.items()}
    run = torch.vmap(lambda tensors, x: torch.func.functional_call(model, tensors, x))
    assert compare(stacked.values(), lambda: run(stacked, x)).gradient_error == 0
    assert all(p is own[name] for name, p in model.named_parameters())


# No trace.


class Restless(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.table, self.drop = nn.BatchNorm1d(4), nn.Embedding(3, 4, max_norm=0.1), nn.Dropout()
        self.codes, self.steps = nn.Parameter(torch.ones(4)), 0
        self.register_buffer("mean", torch.zeros(4))
        self.register_buffer("cache", None)

    def forward(self, x):
        self.steps, self.mean, self.cache = self.steps + 1, self.mean + 1, x.detach()
        self.codes.data = self.codes.data + random.random() + numpy.random.rand()
        return self.drop(self.norm(x)) * self.codes + self.table(torch.arange(3, device=x.device))


def random_states():
    torch_states = [torch.get_rng_state(), *(torch.cuda.get_rng_state_all() if torch.cuda.is_available() else ())]
    return random.getstate(), repr(numpy.random.get_state()), [state.tolist() for state in torch_states]


@pytest.mark.parametrize("fails_at", [None, 1, 4, 12])
def test_everything_is_left_as_it_was(fails_at, device):
    model = nn.ModuleDict({"restless": Restless(), "patched": tritongrad.patch(Head()), "plain": Head()}).to(device)
    teacher, x = nn.BatchNorm1d(4).to(device), torch.randn(3, 4, device=device, requires_grad=True)
    gradient = model.restless.codes.grad = torch.ones(4, device=device)
    both, calls = nn.ModuleList([model, teacher]), itertools.count(1)
    tensors = both.state_dict(keep_vars=True)
    before = {name: (each.data_ptr(), each.tolist()) for name, each in tensors.items()}, random_states()

    def loss():
        y = model.restless(teacher(x))
        if next(calls) == fails_at:
            raise KeyboardInterrupt
        return model.patched(y) + model.plain(y)

    with pytest.raises(KeyboardInterrupt) if fails_at else contextlib.nullcontext():
        compare(model, loss)
    after = both.state_dict(keep_vars=True)
    assert ({name: (each.data_ptr(), each.tolist()) for name, each in after.items()}, random_states()) == before
    assert all(after[name] is each for name, each in tensors.items())
    assert [each.grad for each in (x, *both.parameters()) if each.grad is not None] == [gradient]
    assert gradient.tolist() == [1] * 4 and (model.restless.steps, model.restless.cache) == (0, None)
    assert switched(model.cpu()) == ["patched"]
    assert not switched(tritongrad.unpatch(model))


def test_state_in_plain_attributes_goes_back(device):
    class Noting(Head):
        def forward(self, x):
            self.mean += 1
            self.history.append(None), self.seen.add(len(self.history))
            return super().forward(x) * self.mean * len(self.history)

    model = Noting().to(device)
    model.mean, model.history, model.seen = torch.zeros(2, device=device), [0], set()
    assert compared(model, device).gradient_error < 1e-6
    assert (model.mean.tolist(), model.history, model.seen) == ([0, 0], [0], set())


def test_a_leaf_that_only_reentrant_checkpoints_reach_keeps_its_gradient(device):
    x, scale = (torch.ones(2, device=device, requires_grad=True) for _ in range(2))
    gradient = scale.grad = torch.ones_like(scale)

    def outer(x):
        return checkpoint(lambda y: (y * scale, None), x.sin(), use_reentrant=True)[0]

    with pytest.warns(UserWarning, match="None of the inputs have requires_grad"):
        compare(x, lambda: checkpoint(outer, x, use_reentrant=True))
    assert scale.grad is gradient and gradient.tolist() == [1, 1]


def test_no_hook_stays_on_a_node_from_before(clock):
    x = torch.ones(2, 2, requires_grad=True)
    view = x.t()
    compare(x, view.sin)
    now = clock.now
    view.sum().backward()
    assert clock.now == now


def test_a_selective_checkpoint_sees_nothing_of_the_snapshot():
    norm, x = nn.BatchNorm1d(4).eval(), torch.randn(3, 4, requires_grad=True)
    seen = set()

    def policy(context, op, *args, **kwargs):
        seen.add(op)
        return CheckpointPolicy.MUST_SAVE

    contexts = functools.partial(create_selective_checkpoint_contexts, policy)
    compare(x, lambda: checkpoint(norm, x, use_reentrant=False, context_fn=contexts))
    assert seen and torch.ops.aten._to_copy.default not in seen


def test_a_patch_does_not_count_towards_torchs_time(clock):
    model = nn.Sequential(Costly(clock, 1, 2), tritongrad.patch(Other(clock, 3, 2)))
    report = compared(model)
    assert report.modules == ("0",) and report.speedup == pytest.approx(4 / 3) and switched(model) == ["1"]


def test_a_graph_from_before_still_works():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    pending = model[0].weight.square().sum()
    compared(model)
    pending.backward()
    assert torch.equal(model[0].weight.grad, 2 * model[0].weight)


# Patterns.


def hints(loss):
    x = torch.rand(4, 12, requires_grad=True)
    return re.findall(r"tritongrad\.(\w+) could replace .*? at \S*?(\w+\.py:\d+)", compare(x, lambda: loss(x)).advice)


@pytest.mark.parametrize(
    ("loss", "found"),
    [
        (lambda x: torch.cdist(x, x + 1).min(1).values, True),
        (lambda x: x[torch.cdist(x, x + 1).detach().argmin(1)], True),
        (lambda x: (torch.cdist(x, x + 1) ** 2).topk(2, largest=False).values, True),
        (lambda x: torch.topk(-torch.cdist(x, x + 1), 2).values, True),
        (lambda x: tritongrad.cdist(x, x + 1).amin(1), True),
        (lambda x: torch.cdist(x, x + 1).topk(2).values, False),
        (lambda x: torch.min(torch.cdist(x, x + 1), x[:, :4]), False),
        (lambda x: torch.cdist(x, x + 1).sum(1).min(), False),
    ],
)
def test_a_search_of_distances_suggests_knn(loss, found):
    assert hints(loss) == [("knn", line_of(loss, "cdist"))] * found


@pytest.mark.parametrize(
    ("update", "found"),
    [
        (lambda h, x: x.sigmoid() * h + x, True),
        (lambda h, x: 2 * x + 1 + 0.9 * h.double().float(), True),
        (lambda h, x: (1 - x) * h + x * x.tanh(), True),
        (lambda h, x: h.clone().mul_(0.5).add_(x), True),
        (lambda h, x: torch.addcmul(x, h, x), True),
        (lambda h, x: torch.lerp(h, x, 0.1), True),
        (lambda h, x: (x * h + x).tanh(), False),
        (lambda h, x: (x + h).sigmoid() * h + x, False),
        (lambda h, x: 0.5 * h + (h * x).sin(), False),
        (lambda h, x: h + x * x, False),
    ],
)
@pytest.mark.parametrize("pieces", [lambda x: (x[:, t] for t in range(12)), lambda x: x.T], ids=["index", "iterate"])
def test_a_linear_loop_suggests_linear_scan(update, found, pieces):
    def loss(x):
        h = torch.zeros(4)
        for piece in pieces(x):
            h = update(h, piece)
        return h

    assert hints(loss) == [("linear_scan", line_of(update, "lambda"))] * found


def test_our_own_reference_is_no_pattern():
    def search(x):
        return torch.cdist(x, x + 1).amin(1)

    assert hints(search) and not hints(FunctionType(search.__code__, {"__name__": "tritongrad.ops", "torch": torch}))


# Bad arguments.

X = torch.ones(2, requires_grad=True)
MODEL = nn.Linear(2, 2)


@pytest.mark.parametrize(
    ("model", "loss", "error", "message"),
    [
        (MODEL, X.sum(), TypeError, "a function of no arguments"),
        (MODEL, MODEL, TypeError, "a function of no arguments"),
        (X.sum, MODEL, TypeError, "a Module, a tensor or an iterable of tensors"),
        ({"x": X}, X.sum, TypeError, "but got str"),
        (X * 2, X.sum, ValueError, "leaf tensors"),
        (nn.ReLU(), X.sum, ValueError, "requires a gradient"),
        (nn.LazyLinear(2), X.sum, ValueError, "Run the model once first"),
        (X, lambda: X.sum().item(), TypeError, "must return a tensor, but returned float"),
        (X, X.detach, ValueError, "the loss has no gradient"),
        (MODEL, X.sum, ValueError, "depends on none"),
    ],
)
def test_bad_arguments(model, loss, error, message):
    with pytest.raises(error, match=message):
        compare(model, loss)
    assert X.grad is None


def test_it_refuses_to_run_inside_the_switch():
    with tritongrad.enabled(), pytest.raises(RuntimeError, match="outside enabled"):
        compare(X, X.sum)


@pytest.mark.skipif(not torch.distributed.is_available(), reason="this torch has no torch.distributed")
def test_it_refuses_a_model_whose_ranks_must_keep_in_step():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=0, world_size=1, store=FakeStore())
    try:
        with pytest.raises(ValueError, match="before it is wrapped or sharded"):
            compared(nn.parallel.DistributedDataParallel(Head(), init_sync=False))
    finally:
        torch.distributed.destroy_process_group()
