"""compare() leaves no trace, reports what ran, and advises only what won its race."""

import array
import collections
import contextlib
import dataclasses
import functools
import gc
import inspect
import itertools
import math
import pickle
import queue
import random
import re
import sys
import weakref
from types import FunctionType, ModuleType, SimpleNamespace
from unittest import mock

import numpy
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import tritongrad
from tritongrad._tools import timing
from tritongrad._tools.compare import advice
from tritongrad._tools.compare.probes import difference
from tritongrad._tools.compare.step import TORCH, WHOLE_STEP

# The steps here take whole seconds of a clock that only pretends.
compare = functools.partial(tritongrad.compare, max_calls=255, max_seconds=math.inf)


class Clock(queue.Queue):
    """Time passes only when a test says so. Like a queue, it is shared with the outside, and so is never rewound."""

    __module__, now = "queue", 0.0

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
    monkeypatch.setattr(timing, "perf_counter", clock := Clock())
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


@pytest.mark.parametrize(("ratio", "least", "most"), [(1.05, 0, 0.01), (1.01, 0, 0.05), (0.8, 0.97, 1)])
def test_a_race_sees_through_noise(ratio, least, most, clock):
    """The step's time drifts threefold, and jumps by about a tenth from one run to the next."""
    step, noise, runs = (
        SimpleNamespace(calls=0, snapshot=SimpleNamespace(devices=[])),
        random.Random(0),
        itertools.count(),
    )

    def run():
        drift = 2 + math.sin(next(runs) / 50)
        clock.now += drift * noise.lognormvariate(0, 0.1) * (1 if step.variant == TORCH else ratio)

    step.run, step.running = run, lambda variant: contextlib.nullcontext(setattr(step, "variant", variant))
    timer = advice.Timer(step, 100, math.inf)
    wins = [timer.race(TORCH, WHOLE_STEP) is not None for _ in range(1000)]
    assert least <= numpy.mean(wins) <= most


def test_providers_rotate_and_a_quick_step_is_repeated(clock):
    order = []

    def provider(name, seconds):
        return timing.Provider(lambda: (order.append(name), setattr(clock, "now", clock.now + seconds)))

    turns = timing.take_turns({"a": provider("a", 1), "b": provider("b", 0.004), "c": provider("c", 2)}, [])
    assert list(itertools.islice(turns, 3)) == [pytest.approx({"a": 1, "b": 0.004, "c": 2}, rel=1e-5)] * 3
    assert "".join(order) == "abc" + "bbbca" + "cabbb"


# The budget.


@pytest.mark.parametrize("budget", [{}, {"max_calls": 8}, {"max_calls": 9}, {"max_calls": 21}])
def test_a_quick_step_keeps_to_the_calls_that_the_report_states(budget, clock):
    model, called = nn.Sequential(Costly(clock, 1e-6, 2e-6), Other(clock, 1e-6, 2e-6)), mock.Mock()
    report = tritongrad.compare(model, lambda: (called(), model(torch.ones(4)))[1], **budget)
    most = budget.get("max_calls", 400)
    assert 8 <= called.call_count <= most and ("It ran out" in str(report)) == bool(budget)
    assert f"called {called.call_count} times. The budget was {most} calls and 30 s" in str(report)


def test_a_step_that_slows_down_keeps_to_the_time(clock):
    model, started = Costly(clock, 0, 0), mock.Mock()

    def loss():
        started(clock.now)
        clock.now += 1e-6 * 2**started.call_count
        return model(torch.ones(4))

    report = tritongrad.compare(model, loss)
    starts = [call.args[0] for call in started.call_args_list]
    assert len(starts) > 8 and starts[-1] - starts[8] < 30 and "It ran out" in str(report)


@pytest.mark.parametrize(("with_us", "advised"), [(20, True), (50, True), (95, False)])
def test_only_a_large_gain_is_advised_when_time_runs_out(with_us, advised, clock):
    model = Costly(clock, with_us, 100)
    report = tritongrad.compare(model, lambda: model(torch.ones(4)))
    assert bool(report.whole_step or report.modules) == advised
    assert report.speedup == pytest.approx(100 / with_us if advised else 1)


@pytest.mark.parametrize("budget", [{"max_calls": 7}, {"max_seconds": 0}, {"max_seconds": math.nan}])
def test_a_budget_that_cannot_be_kept_is_refused(budget):
    with pytest.raises(ValueError, match="max_calls >= 8 and max_seconds > 0"):
        compare(X, X.sum, **budget)


# The report.


def test_calls_are_listed_by_line_and_holder(capsys):
    report = compared(nn.Sequential(nn.Identity(), Head()))
    ((line, *call),) = [row for row in rows(report) if "index" in row]
    assert line.endswith(line_of(Head, "[:, :2]")) and call[:2] + call[3:] == ["index", "1", "the size rule is off"]
    assert call[2] != "torch" and ["1", "Head", "1", "1"] in rows(report)
    printed = capsys.readouterr()
    assert not printed.out and "255 calls ....." in printed.err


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
    assert difference(ours, theirs)[0] == pytest.approx(relative)


def test_the_report_holds_no_module():
    model = Head()
    report, known = compared(model), weakref.ref(model)
    del model
    gc.collect()
    assert known() is None and report.gradient_error == 0
    assert vars(pickle.loads(pickle.dumps(report))) == vars(report)


def test_the_peak_statistics_of_the_gpu_are_not_reset(device, monkeypatch):
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", reset := mock.Mock())
    assert compared(Head().to(device), device).gradient_error < 1e-6 and not reset.called


def test_a_profiler_around_it_keeps_its_trace():
    with torch.profiler.profile() as profile:
        torch.ones(2).cosh()
        with pytest.raises(RuntimeError, match="would end the one that is running"):
            compared(Head())
        torch.ones(2).sinh()
    assert {"aten::cosh", "aten::sinh"} <= {event.name for event in profile.events()}


def test_direct_calls_in_a_checkpoint_use_torchs_ops_on_torchs_side(device):
    x, passes = torch.ones(4, device=device, requires_grad=True), mock.Mock()

    def inner(x):
        with tritongrad.record() as calls:
            y = tritongrad.narrow(x, 0, 1, 2)
        passes(calls[0].path)
        return y * 2

    compare(x, lambda: checkpoint(inner, x, use_reentrant=True), max_calls=8)
    recomputed = [call.args[0] == "torch" for call in passes.call_args_list[1::2]]
    assert recomputed == [True, True, False, False, True, False, True, False]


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


@pytest.mark.parametrize("hidden", [False, True])
def test_tensors_that_stand_in_for_a_modules_parameters(hidden):
    outside, x = mock.Mock(model=Head()), torch.randn(2, 3, 4)
    model, holder = outside.model, outside if hidden else SimpleNamespace(model=outside.model)
    own = dict(model.named_parameters())
    stacked = {name: torch.stack([p, p]).detach().requires_grad_() for name, p in own.items()}
    run = torch.vmap(lambda tensors, x: torch.func.functional_call(holder.model, tensors, x))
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


@dataclasses.dataclass
class Box:
    item: object


@dataclasses.dataclass(slots=True)
class Slotted:
    item: object


class ReadOnly(dict):
    __setitem__ = clear = update = None


def in_closure(item):
    return lambda: item


def in_class(item):
    return type("Holder", (), {"item": staticmethod(item)})()


def in_globals(item):
    return eval("lambda: item", {"item": item, "__name__": "script"})


def in_cache(size, item):
    waiting = [item]
    cached = functools.lru_cache(size)(lambda: [waiting.pop()])
    cached()
    return cached


def in_module(item):
    module = ModuleType("settings")
    module.item = item
    return module


Pair = collections.namedtuple("Pair", "item other")
# For each way to hold an object, how to wrap it and how to get it back.
HOLDERS = [
    (lambda item: [0, item], lambda held: held[1]),
    (lambda item: (item,), lambda held: held[0]),
    (lambda item: Pair(item, 0), lambda held: held.item),
    (lambda item: collections.deque([item], 2), lambda held: held[0]),
    *((lambda item, cls=cls: cls(a=item), lambda held: held["a"]) for cls in (dict, collections.UserDict, ReadOnly)),
    *((cls, lambda held: held.item) for cls in (Box, Slotted, in_class, in_module)),
    (lambda item: SimpleNamespace(item=item), lambda held: held.item),
    (lambda item: {in_closure(item)}, lambda held: next(iter(held))()),
    *((wrap, lambda held: held()) for wrap in (in_closure, in_globals, lambda item: lambda item=item: item)),
    (lambda item: functools.partial(lambda x: x, item), lambda held: held()),
    (lambda item: {0: item}.get, lambda held: held(0)),
    (lambda item: weakref.WeakKeyDictionary({Box: item}), lambda held: held[Box]),
    *((functools.partial(in_cache, size), lambda held: held()[0]) for size in (None, 4)),
]
# For each sort of state, how to make it, change it and read it.
STATES = [
    (lambda: torch.zeros(3), lambda x: x.add_(1), lambda x: (x.tolist(), x.data_ptr())),
    (lambda: torch.zeros(4, 4, dtype=torch.bfloat16)[1:, ::2], lambda x: x.data.add_(1), torch.Tensor.tolist),
    (lambda: torch.zeros(2), torch.Tensor.neg_, lambda x: x.signbit().tolist()),
    (lambda: torch.zeros(0), lambda x: x.resize_(len(x) + 1).fill_(1), torch.Tensor.tolist),
    (lambda: torch.ones(1), lambda x: x.resize_(len(x) + 9).fill_(2), torch.Tensor.tolist),
    (lambda: torch.zeros(2), torch.Tensor.requires_grad_, lambda x: x.requires_grad),
    (lambda: torch.eye(2).to_sparse(), lambda x: x.mul_(2), lambda x: x.to_dense().tolist()),
    (lambda: torch.eye(2).to_sparse_csr(), lambda x: x.mul_(2), lambda x: x.to_dense().tolist()),
    (lambda: nn.BatchNorm1d(2), lambda m: m(torch.randn(3, 2)), lambda m: repr(m.state_dict())),
    (lambda: numpy.zeros(2), lambda x: x.__iadd__(1), repr),
    (lambda: [0], lambda x: x.append(torch.ones(1)), repr),
    (lambda: {1}, lambda x: x.add(len(x) + 1), repr),
    (lambda: collections.OrderedDict(a=1, b=2), lambda x: x.move_to_end("a"), repr),
    (lambda: collections.defaultdict(int), lambda x: x[len(x)], repr),
    (lambda: bytearray(2), lambda x: x.append(1), repr),
    (lambda: array.array("i", [1]), lambda x: x.append(1), repr),
    (lambda: Slotted(0), lambda x: setattr(x, "item", x.item + 1), repr),
    (lambda: Box(0), lambda x: setattr(x, "new", 1), lambda x: repr(vars(x))),
    (lambda: in_class(0), lambda x: setattr(type(x), "item", x.item + 1), lambda x: x.item),
    (lambda: Box(itertools.count(5, 2)), lambda x: next(x.item), repr),
    (lambda: functools.lru_cache(abs), lambda f: f(1), lambda f: f.cache_info()),
    (torch.Generator, lambda g: torch.rand(1, generator=g), lambda g: g.get_state().tolist()),
    (random.Random, random.Random.random, random.Random.getstate),
    (numpy.random.default_rng, lambda g: g.random(), lambda g: g.bit_generator.state),
    (numpy.random.RandomState, lambda g: g.rand(), lambda g: repr(g.get_state())),
]


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("root", ["model", "closure", "module that a library holds"])
@pytest.mark.parametrize("seed", range(3))
def test_state_goes_back_however_it_is_held(root, seed, monkeypatch):
    draw, holders = random.Random(seed), itertools.cycle(HOLDERS)
    # The states stay out of the reach of the loss, except through their holders.
    outside, owner = mock.Mock(states=[make() for make, _, _ in STATES]), nn.Identity()
    before = [read(state) for state, (_, _, read) in zip(outside.states, STATES, strict=True)]
    owner.held = []
    for held, (_, change, _) in zip(outside.states, STATES, strict=True):
        path = [*draw.sample(HOLDERS, seed), next(holders)]
        owner.held.append((functools.reduce(lambda item, holder: holder[0](item), path, held), path[::-1], change))

    def touch(owner, args):
        for held, path, change in owner.held:
            change(functools.reduce(lambda item, holder: holder[1](item), path, held))

    owner.register_forward_pre_hook(touch)
    model = nn.Sequential(nn.Linear(4, 4), *[owner] * (root == "model"))
    monkeypatch.setattr(torch, "held_by_a_library", owner, raising=False)
    other = owner if root == "closure" else nn.Identity()
    hidden = root.startswith("module")
    compare(model, lambda: (torch.held_by_a_library if hidden else other)(model(torch.ones(4))), max_calls=9)
    assert [read(state) for state, (_, _, read) in zip(outside.states, STATES, strict=True)] == before


def test_variables_that_the_loss_rebinds_go_back(monkeypatch):
    script = {"__name__": "script", "steps": 0}
    exec("def tick():\n global steps, new\n import notes\n steps = new = notes.item = steps + 1", script)
    monkeypatch.setitem(sys.modules, "notes", notes := in_module(0))
    x, total, tick = torch.ones(2, requires_grad=True), 0, script["tick"]

    def loss():
        nonlocal total
        total += 1
        tick()
        return x * total

    assert compare(x, loss).gradient_error == 0
    assert (total, script["steps"], "new" in script, notes.item) == (0, 0, False, 0)


def test_an_optimizer_that_the_loss_steps_goes_back():
    model = Head()
    optimizer, before = torch.optim.Adam(model.parameters()), repr(model.state_dict())

    def loss():
        model(torch.ones(1, 4)).sum().backward()
        optimizer.step()
        return model(torch.ones(1, 4))

    assert compare(model, loss).gradient_error == 0
    assert repr(model.state_dict()) == before and not optimizer.state


def test_the_cache_of_a_transformers_model_goes_back():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
    model, tokens = transformers.GPT2LMHeadModel(config), torch.randint(8, (1, 3))
    with torch.no_grad():
        cache = model(tokens, use_cache=True).past_key_values
    keys = cache.layers[0].keys

    def loss():
        for layer in cache.layers:
            layer.keys, layer.values = layer.keys.detach(), layer.values.detach()
        return model(tokens, past_key_values=cache, labels=tokens).loss

    assert compare(model, loss, max_calls=8).gradient_error < 1e-6
    assert cache.get_seq_length() == 3 and cache.layers[0].keys is keys


@pytest.mark.parametrize(
    "make",
    [iter, lambda data: (x for x in data), itertools.cycle, lambda data: iter(torch.utils.data.DataLoader(data))],
)
@pytest.mark.parametrize("held", ["closure", "partial"])
def test_an_iterator_of_batches_is_refused_and_loses_none(make, held):
    batches = make([torch.zeros(1), torch.ones(1)])
    loss = (lambda: X * next(batches)) if held == "closure" else functools.partial(lambda it: X * next(it), batches)
    with pytest.raises(ValueError, match="Take one batch beforehand"):
        compare(X, loss)
    assert [next(batches).item() for _ in range(2)] == [0, 1]


def test_an_iterator_that_the_loss_does_not_use_is_no_obstacle():
    model = Head()
    batches = model.batches = (x for x in range(3))
    assert compared(model).gradient_error == 0 and model.batches is batches and next(batches) == 0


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


@pytest.mark.parametrize("had_one", [False, True])
@pytest.mark.parametrize(
    ("is_leaf", "method"),
    [(True, "register_hook"), (False, "register_hook"), (True, "register_post_accumulate_grad_hook")],
)
def test_a_tensor_keeps_its_own_hooks_and_none_that_the_loss_gave_it(is_leaf, method, had_one):
    x, fired = torch.ones(2, 2, requires_grad=True), []
    held = x if is_leaf else x.t()
    earlier = [getattr(held, method)(lambda _: fired.append("own"))] if had_one else []

    def loss():
        for handle in earlier:
            handle.remove()
        getattr(held, method)(lambda _: fired.append("of the loss"))
        return held.sin()

    compare(x, loss, max_calls=9)
    held.sum().backward()
    assert fired == ["own"] * had_one


def test_a_hook_that_changes_the_gradient_counts_once_on_each_side():
    x = torch.ones(2, requires_grad=True)
    assert compare(x, lambda: (x.register_hook(lambda grad: grad * 2), x.sin())[1], max_calls=8).gradient_error == 0


def test_state_that_only_a_tensors_hook_reaches_goes_back():
    x = torch.ones(2, requires_grad=True)
    outside = mock.Mock(optimizer=torch.optim.SGD([x], momentum=0.9))
    x.register_post_accumulate_grad_hook(lambda _, optimizer=outside.optimizer: optimizer.step())
    compare(x, x.exp, max_calls=8)
    assert x.tolist() == [1, 1] and not outside.optimizer.state


def test_a_selective_checkpoint_sees_nothing_of_the_snapshot(monkeypatch):
    monkeypatch.setattr(torch, "held_by_a_library", nn.BatchNorm1d(4).eval(), raising=False)
    x, policy = torch.randn(3, 4, requires_grad=True), mock.Mock(return_value=CheckpointPolicy.MUST_SAVE)
    contexts = functools.partial(create_selective_checkpoint_contexts, policy)
    compare(x, lambda: checkpoint(torch.held_by_a_library, x, use_reentrant=False, context_fn=contexts))
    seen = {call.args[1] for call in policy.call_args_list}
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
    report = compare(x, lambda: loss(x), max_calls=8)
    return re.findall(r"\w+\.(\w+) could replace .*? at \S*?(\w+\.py:\d+)", report.advice)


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


def assigned(out, t, h):
    out[:, t] = h


def copied(out, t, h):
    out.select(1, t).copy_(h)


def added(out, t, h):
    out[:, t] += h


@pytest.mark.parametrize(("write", "text"), [(assigned, "= h"), (copied, "copy_"), (added, "+= h")])
@pytest.mark.parametrize(("steps", "tracked", "found"), [(12, True, True), (3, True, False), (12, False, False)])
def test_a_loop_of_writes_suggests_stack(write, text, steps, tracked, found):
    def loss(x):
        out = torch.zeros(4, 12)
        for t in range(steps):
            write(out, t, x[:, t].tanh() if tracked else torch.ones(4))
        return out * x

    assert hints(loss) == [("stack", line_of(write, text))] * found


@pytest.mark.parametrize(("finish", "hint"), [(lambda h: h, "linear_scan"), (torch.tanh, "stack")])
@pytest.mark.parametrize("read_back", [False, True])
def test_a_written_recurrence_suggests_linear_scan_if_it_is_linear(finish, hint, read_back):
    def loss(x):
        out = torch.zeros(4, 12)
        out[:, 0] = h = x[:, 0]
        for t in range(1, 12):
            out[:, t] = h = finish(x[:, t] * (out[:, t - 1].clone() if read_back else h) + x[:, t])
        return out

    assert hints(loss) == [(hint, line_of(loss, "finish("))]


def test_one_write_to_each_of_many_tensors_is_no_loop_of_writes():
    def loss(x):
        for _ in range(12):
            x = x.clone()
            x[0] = 0
        return x

    assert not hints(loss)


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
