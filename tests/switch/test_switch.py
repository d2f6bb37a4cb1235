"""enabled(), and activation checkpointing under it and under routing()."""

import contextlib
import functools
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from public import CASES, SAVING, close, operands, scalar, step, tensors
from support import thinned
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import tritongrad
from tritongrad import enabled, record, routing

SPELLINGS = {
    "diagonal": [
        "torch.diagonal(input=x, offset=1, dim1=1, dim2=0)",
        "x.diagonal()",
        "x.diagonal(dim1=1, dim2=0)",
        "torch.linalg.diagonal(x.view(3, 2, 2))",
        "torch.linalg.diagonal(A=x, offset=1, dim1=1, dim2=0)",
    ],
    "narrow": ["torch.narrow(input=x, dim=1, start=1, length=2)", "x.narrow(1, -3, 2)"],
    "select": ["torch.select(input=x, axis=0, index=1)", "x.select(dim=0, index=-1)"],
    "index": ["x[1]", "x[1:, None, 2]", "x[..., ::2]", "x.__getitem__(0)"],
    "split": [
        "torch.split(tensor=x, split_size_or_sections=2, dim=1)",
        "x.split(split_size=[2, 2], dim=1)",
        "x.split(2, 1)",
    ],
    "split_with_sizes": ["torch.split_with_sizes(input=x, split_sizes=(2, 2), dim=1)", "x.split_with_sizes([2, 2], 1)"],
    "chunk": ["torch.chunk(input=x, chunks=2, dim=1)", "x.chunk(2, axis=1)"],
    "unbind": ["torch.unbind(input=x, dim=0)", "x.unbind()", "list(x)"],
    "tensor_split": [
        "torch.tensor_split(input=x, sections=2, dim=1)",
        "x.tensor_split(indices=[2], axis=1)",
        "x.tensor_split(tensor_indices_or_sections=torch.tensor([2]), dim=1)",
        "torch.hsplit(input=x, sections=2)",
        "x.flatten().hsplit([5])",
        "torch.vsplit(x, indices=(2,))",
        "x.view(2, 6).vsplit(2)",
        "torch.dsplit(x.view(3, 2, 2), [1])",
        "x.view(3, 2, 2).dsplit(sections=2)",
    ],
    "cummax": ["torch.cummax(input=x, dim=1, out=None)", "x.cummax(axis=1).values"],
    "cummin": ["torch.cummin(a=x, axis=-1)", "x.cummin(1)"],
    "cumsum": ["torch.cumsum(x=x, dim=1, dtype=None)", "x.cumsum(axis=1, dtype=torch.float32)"],
    "cumprod": ["torch.cumprod(input=x, dim=1, dtype=torch.float32)", "x.cumprod(1)"],
    "logcumsumexp": ["torch.logcumsumexp(input=x, dim=1)", "x.logcumsumexp(-1)"],
    "dist": ["torch.dist(input=x, other=y, p=2)", "torch.dist(x1=x, x2=y)", "x.dist(other=y)"],
    "cdist": ["torch.cdist(x1=x, x2=y, p=2.0, compute_mode='donot_use_mm_for_euclid_dist')", "torch.cdist(x, y)"],
    "pdist": ["torch.pdist(input=x, p=2)", "torch.nn.functional.pdist(x)"],
    "pairwise_distance": [
        "F.pairwise_distance(x, y)",
        "torch.pairwise_distance(x1=x, x2=y, p=1, eps=0.5, keepdim=True)",
        "F.pairwise_distance(x.unsqueeze(1), y, 3, -0.25)",
        "F.pairwise_distance(x.detach(), y.sum(0), torch.inf)",
        "F.pairwise_distance(x.unsqueeze(1), y, eps=0, keepdim=True)",
        "F.pairwise_distance(z := x.clone(), y, eps=0) * z.mul_(2).sum()",
        "torch.nn.PairwiseDistance()(x.flatten(), y.sum().view(1))",
    ],
}


def written(code):
    return eval(f"lambda x, y: {code}", {"torch": torch, "F": F})


def paths(calls):
    return [(call.op, call.path) for call in calls]


@pytest.mark.parametrize("op", SPELLINGS)
def test_every_spelling_is_rerouted_once(op, device, launches):
    x, y = operands(device)
    for function in map(written, SPELLINGS[op]):
        launches.clear()
        with routing("always"), enabled(), record() as calls:
            result = function(x, y)
            ours = step(lambda *_, result=result: result, x, y)
        assert paths(calls) == [(op, "triton")]
        assert launches
        assert type(result) is type(function(x, y))
        close(ours, step(function, x, y))


@pytest.mark.parametrize(
    "code",
    [
        "x[True]",
        "x[[0, 0]]",
        "x[x > 0]",
        "x[torch.tensor(1)]",
        "x[:, torch.tensor(1):]",
        "x.narrow(0, torch.tensor(1), 2)",
        "x.split(torch.tensor(2))",
        "x.split([torch.tensor(1), 2])",
        "x.dist(y, torch.tensor(3.0))",
        "x.cumsum(1, dtype=torch.complex64).real",
        "F.pairwise_distance(x, y.double())",
        "F.pairwise_distance(x.sum(), y.sum())",
        "F.pairwise_distance(x, y, eps=torch.tensor(0.5))",
    ],
)
def test_what_we_do_not_cover_goes_to_torch(code, device):
    x, y = operands(device)
    with routing("always"), enabled(), record() as calls:
        ours = step(written(code), x, y)
    assert [call.path for call in calls] == ["torch"]
    close(ours, step(written(code), x, y))


@pytest.mark.parametrize(
    "code",
    [
        "x[3]",
        "x[0, 0, 0]",
        "x[::-1]",
        "x[::0]",
        "x[1.5]",
        "x[2**70]",
        "x.diagonal(0, 1, 1)",
        "x.diagonal(0, 0, 2)",
        "x.narrow(0, 2, 2)",
        "x.select(2, 0)",
        "x.split([1, 1])",
        "x.split(0)",
        "x.split(-1)",
        "x.split(1.5)",
        "x.chunk(0)",
        "x.sum().unbind()",
        "x.tensor_split(0)",
        "x.hsplit(3)",
        "x.hsplit(0)",
        "x.hsplit(-2)",
        "x.sum().hsplit(1)",
        "x.flatten().vsplit(2)",
        "torch.dsplit(x, [1])",
        "torch.linalg.diagonal(x.flatten())",
        "torch.linalg.diagonal(x, 1)",
        "F.pairwise_distance(x, y.t())",
        "F.pairwise_distance(x > 0, y > 0)",
        "F.pairwise_distance(x.narrow(1, 0, 0), y.narrow(1, 0, 0), torch.inf)",
        "F.pairwise_distance(x, y, 'fro')",
        "x.cummax(2)",
        "x.cummax(1, reverse=True)",
        "x.cumsum()",
        "x.dist(y.t())",
        "x.dist(1)",
        "torch.cdist(x, y.t())",
        "torch.cdist(x, y, -1)",
        "torch.cdist(x, y, 2, 'fast')",
        "torch.pdist(x.flatten())",
        "torch.cumsum(x, 0, out=y)",
        "x[0].add_(1)",
        "(x * 1).split(1)[0].add_(1)",
    ],
)
def test_errors_are_torchs(code, device):
    x, y = operands(device)
    with pytest.raises((RuntimeError, IndexError, TypeError, ValueError)) as expected:
        written(code)(x, y)
    with routing("always"), enabled(), pytest.raises(expected.type) as raised:
        written(code)(x, y)
    assert str(raised.value)[:40] == str(expected.value)[:40] or "Backward" in str(expected.value)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_eps_of_pairwise_distance_outlives_large_equal_rows(dtype, device, launches):
    x = torch.full((3, 4), 1000.0, dtype=dtype, device=device, requires_grad=True)
    with enabled():
        distances = F.pairwise_distance(x, x.detach())
    torch.testing.assert_close(distances * 1e6, torch.full_like(distances, 2))
    torch.testing.assert_close(torch.autograd.grad(distances.sum(), x)[0], torch.full_like(x, 0.5))
    assert len(launches) == 2


@pytest.mark.parametrize("code", ["x.detach()[0]", "x[torch.tensor([0])]", "x.detach().chunk(2)"])
def test_a_view_that_cannot_gain_never_reaches_the_router(code, device, monkeypatch):
    x, y = operands(device)
    with routing("always"), enabled():
        with record() as calls:
            expected = written(code)(x, y)
        monkeypatch.setattr(tritongrad._core.router, "obstacle_in", None)
        found = written(code)(x, y)
        monkeypatch.undo()
    assert [call.path for call in calls] == ["torch"]
    close(found, expected)


def test_out_is_written(device):
    x = torch.randn(3, 4, device=device)
    values, indices, sums = torch.empty_like(x), torch.empty_like(x, dtype=torch.int64), torch.empty_like(x)
    with routing("always"), enabled(), record() as calls:
        assert torch.cummax(x, 1, out=(values, indices)).values is values
        assert torch.cumsum(x, 1, out=sums) is sums
    assert [call.reason for call in calls] == ["out= is given"] * 2
    close((values, indices, sums), (*x.cummax(1), x.cumsum(1)))


@pytest.mark.skipif(not hasattr(torch.Tensor, "names"), reason="this torch has no named tensors")
@pytest.mark.filterwarnings("ignore:Named tensors")
def test_named_dims_go_to_torch():
    x = torch.ones(2, 2, names=("a", "b"), requires_grad=True)
    with routing("always"), enabled():
        results = x.diagonal(outdim="c", dim1="a", dim2="b"), x.select("a", 0), x.cumsum("b"), x[0]
    assert [result.names for result in results] == [("c",), ("b",), ("a", "b"), ("b",)]


def test_parameters_are_rerouted_and_subclasses_see_their_own_calls(device):
    seen = []

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            seen.append(func)
            return super().__torch_function__(func, types, args, kwargs)

    x, _ = operands(device)
    watched = x.as_subclass(Watched)
    with routing("always"), enabled(), enabled(), record() as calls:
        torch.nn.Parameter(x.detach())[0]
        results = watched.cumsum(1), watched[0], tritongrad.cumsum(watched, 1)
    assert paths(calls) == [("index", "triton"), ("cumsum", "torch"), ("index", "torch"), ("cumsum", "torch")]
    assert {torch.Tensor.cumsum, torch.Tensor.__getitem__, torch.cumsum} <= set(seen)
    assert all(type(result) is Watched for result in results)


def test_slices_of_a_dtensor_stay_writable(request):
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    request.addfinalizer(torch.distributed.destroy_process_group)
    x = DTensor.from_local(torch.ones(2, 3, requires_grad=True), init_device_mesh("cpu", (2,)), [Shard(0)]) * 1
    with routing("always"), enabled(), record() as calls:
        x[:, 1].mul_(2)
        close(F.pairwise_distance(x, x).to_local(), torch.zeros(2))
        sums = x.cumsum(1)
    assert (calls[0].reason, calls[-1].shapes) == ("DTensor's own view can be written in place", ((2, 3),))
    assert sums.to_local().tolist() == [[1, 3, 4]] * 2
    with enabled():
        assert checkpoint(torch.cumsum, input=x, dim=1, use_reentrant=False).to_local().equal(sums.to_local())


def is_on():
    with record() as calls:
        torch.ones(2)[0]
    return len(calls)


def test_it_nests_holds_for_one_thread_and_survives_an_exception():
    with enabled(), ThreadPoolExecutor(1) as thread:
        with pytest.raises(ZeroDivisionError), enabled():
            assert is_on() == 1
            raise ZeroDivisionError
        with pytest.raises(IndexError):
            torch.ones(2)[2]
        assert (is_on(), thread.submit(is_on).result()) == (1, 0)
    assert not is_on()


def test_as_a_decorator():
    decorated = enabled()(is_on)
    assert (decorated(), is_on(), enabled()(decorated)(), decorated.__name__) == (1, 0, 1, "is_on")


@pytest.mark.parametrize("given", [is_on, torch.nn.Linear, torch.nn.Identity()], ids=["function", "class", "module"])
def test_without_brackets_it_names_the_right_forms(given):
    with pytest.raises(TypeError, match=r"@tritongrad\.enabled\(\).*tritongrad\.patch\(module\)"):
        enabled(given)


def test_on_a_class_or_a_module_it_warns_and_gives_a_switched_function():
    class Probe(torch.nn.Module):
        def forward(self):
            return is_on()

    with pytest.warns(UserWarning, match=r"tritongrad\.patch\(module\)") as warned:
        make, run = enabled()(Probe), enabled()(Probe())
    assert (make()(), run(), len(warned), warned[0].filename) == (0, 1, 2, __file__)


class Passive(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("mode", ["auto", "always", "never"])
@pytest.mark.parametrize("stack", ["on", "on on", "device on", "on device", "other on", "on other", "on other on"])
def test_each_call_is_recorded_once_among_other_modes(stack, mode, device):
    def calls_of(ops, x, y):
        return x[0], x.tensor_split(2), x.cumsum(1), ops.narrow(x, 0, 0, 1), ops.unbind(x), ops.dist(x, y)

    x, y = operands(device)
    contexts = {"on": enabled, "device": functools.partial(torch.device, "meta"), "other": Passive}
    with contextlib.ExitStack() as entered, routing(mode), record() as calls:
        for name in stack.split():
            entered.enter_context(contexts[name]())
        ours = step(functools.partial(calls_of, tritongrad), x, y)
    view, scan = ("triton" if on else "torch" for on in (mode == "always", mode != "never"))
    ops = ["index", "tensor_split", "cumsum", "narrow", "unbind", "dist"]
    rerouted = ["torch"] * 3 if stack == "other on" else [view, view, scan]
    assert paths(calls) == list(zip(ops, [*rerouted, view, view, scan], strict=True))
    close(ours, step(functools.partial(calls_of, torch), x, y))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_mode_that_was_entered_before_the_switch_still_decides_the_result(compiled, device):
    class Doubling(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return func(*args, **(kwargs or {})) * 2 if func is torch.cumsum else func(*args, **(kwargs or {}))

    def scan(x):
        return torch.cumsum(x, 0)

    torch._dynamo.reset()
    x = torch.ones(3, device=device, requires_grad=True)
    with Doubling(), enabled():
        result = (torch.compile(scan, backend="aot_eager", fullgraph=True) if compiled else scan)(x)
    assert result.tolist() == [2, 4, 6]


def test_with_a_default_device(device):
    x, y = operands(device)
    function = written("(x[0], x[1], x.cummax(1), x.dist(y), torch.pdist(x))")
    expected = step(function, x, y)
    with routing("always"), enabled(), record() as calls:
        torch.set_default_device("meta")
        try:
            ours = step(function, x, y)
        finally:
            torch.set_default_device(None)
    assert [call.path for call in calls] == ["triton"] * 5
    close(ours, expected)


# Checkpointing. A recomputation must save the same tensors as the first pass, whatever has been switched in between.


def block(family, ops, x, y):
    x, y = x.cos(), y * 2
    cases = [case for case in CASES if case.name in family.split()]
    return scalar([getattr(ops, case.name)(*case.given(x, y), *case.args) for case in cases])


FAMILIES = ["select narrow cummax", "cumsum cumprod logcumsumexp", "dist cdist pdist"]


def selective():
    return create_selective_checkpoint_contexts([torch.ops.aten.cumsum.default, torch.ops.aten.cummax.default])


KINDS = {
    "reentrant": {"use_reentrant": True},
    "plain": {"use_reentrant": False},
    "selective": {"use_reentrant": False, "context_fn": selective},
}
SETTINGS = {
    "switch": (torch, enabled),
    "switch_direct": (tritongrad, enabled),
    "always": (tritongrad, functools.partial(routing, "always")),
    "never": (tritongrad, functools.partial(routing, "never")),
    "dispatch_mode": (tritongrad, functools.partial(FlopCounterMode, display=False)),
    "dual_level": (tritongrad, forward_ad.dual_level),
}


CHECKPOINTS = list(itertools.product(FAMILIES, KINDS, SETTINGS, ["inside", "forward", "backward", "both"]))


@pytest.mark.parametrize("family, kind, setting, where", thinned(CHECKPOINTS, len(CHECKPOINTS)))
def test_checkpoint(family, kind, setting, where, device):
    ops, context = SETTINGS[setting]

    def at(*places):
        return context() if where in places else contextlib.nullcontext()

    def function(x, y):
        with at("inside"):
            return block(family, ops, x, y)

    x, y = operands(device)
    with record() as calls:
        with at("forward", "both"):
            total = checkpoint(function, x, y, **KINDS[kind])
        with at("backward", "both"):
            total.backward()
    assert calls or (ops is torch and where == "backward")
    close((x.grad, y.grad), torch.autograd.grad(block(family, torch, x, y), (x, y), allow_unused=True))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("case", SAVING, ids=lambda case: case.name)
def test_checkpoint_recomputed_under_vmap(case, device, launches):
    x, y = operands(device)
    result = tensors(checkpoint(case.function, x, y, use_reentrant=False))[0]
    assert launches
    incoming = torch.randn(2, *result.shape, device=device)
    (rows,) = torch.func.vmap(lambda row: torch.autograd.grad(result, x, row))(incoming)
    close(list(rows), [torch.autograd.grad(tensors(case.torch(x, y))[0], x, row)[0] for row in incoming])


# torch.compile.


def model(x, y):
    return x[0], x[:, 1:], x.split(2), list(y), x.cummax(1), torch.cumsum(x, axis=1), x.dist(y), torch.cdist(x, y)


def broken(x, y):
    first = x.cummax(1).values[0]
    torch._dynamo.graph_break()
    return first, model(x, y)


def switched(x, y):
    with enabled():
        return model(x, y)


def switched_and_broken(x, y):
    with enabled():
        return broken(x, y)


@pytest.mark.parametrize(
    ("function", "around", "reference"),
    [
        (model, enabled, model),
        (broken, enabled, broken),
        (switched, contextlib.nullcontext, model),
        (switched, enabled, model),
        (enabled()(model), contextlib.nullcontext, model),
        (switched_and_broken, contextlib.nullcontext, broken),
    ],
    ids=["around", "around_a_break", "inside", "both", "decorator", "inside_with_a_break"],
)
def test_with_compile(function, around, reference, device, launches):
    torch._dynamo.reset()
    x, y = operands(device)
    with around():
        ours = step(torch.compile(function, backend="aot_eager", fullgraph=reference is model), x, y)
    assert not is_on()
    assert launches
    close(ours, step(reference, x, y))


@pytest.mark.parametrize("setting", ["switch", "never"])
def test_a_compiled_function_inside_a_checkpoint(setting, device):
    torch._dynamo.reset()
    ops, context = SETTINGS[setting]

    def function(ops, x, y):
        return ops.dist(x.cos(), y * 2) + ops.cummax(x, 1).values.sin().sum()

    x, y = operands(device)
    fast = torch.compile(function, backend="aot_eager", fullgraph=True)
    with context():
        # The first call's graph must not serve the second, whose recomputation runs outside the context.
        total = fast(ops, x, y) + checkpoint(fast, ops, x, y, use_reentrant=False)
    close(torch.autograd.grad(total, (x, y)), torch.autograd.grad(2 * function(torch, x, y), (x, y)))


def test_calls_that_dynamo_leaves_to_python_take_the_eager_path(device):
    torch._dynamo.reset()

    def function(x, y):
        results = []
        for name in ("unbind", "split", "chunk", "tensor_split", "cumsum", "cummax"):
            torch._dynamo.graph_break()  # in a loop, so Dynamo gives up on this frame but not on those it calls
            results += [getattr(x, name)(1), getattr(torch, name)(y, 1), x.sin(), x.cos()]
        return results

    x, y = operands(device)
    with enabled(), record() as calls:
        ours = torch.compile(function, backend="eager")(x, y)
    close(ours, function(x, y))
    assert len(calls) == 12
