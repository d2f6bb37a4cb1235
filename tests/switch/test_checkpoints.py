"""The kernels run inside checkpoints under the switch and under patch(). test_switch.py has the other contexts."""

import contextlib
import functools
import inspect
import itertools
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from public import close, operands, scalar
from support import forget_probes, thinned
from torch import nn
from torch.autograd import forward_ad
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import tritongrad
from tritongrad import enabled, patch, record, routing, unpatch
from tritongrad._torch import checkpoints


def block(x):
    """Three of our ops, which save other tensors than torch's, some of them of the same shape and dtype."""
    products = x.cos().cumprod(1)
    return (products.logcumsumexp(1) * F.pairwise_distance(products, x, keepdim=True)).sin()


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def in_checkpoint(**options):
    return lambda function: functools.partial(checkpoint, function, **{"use_reentrant": False, **options})


def inside(context):
    def wrap(function):
        def wrapped(x):
            with context():
                return function(x)

        return wrapped

    return wrap


def composable(function):
    from torch.distributed._composable import checkpoint

    return checkpoint(Calling(function))


def save_everything():
    return create_selective_checkpoint_contexts(lambda *args, **kwargs: CheckpointPolicy.MUST_SAVE)


# Newer releases of torch must be told whether a selective checkpoint goes through hooks like those of save_on_cpu.
KEYWORD = "respect_saved_tensors_hooks"
HOOKED = {KEYWORD: True} if KEYWORD in inspect.signature(checkpoint).parameters else {}
LAYERS = {
    "switch": inside(enabled),
    "patch": lambda function: patch(Calling(function)),
    "plain": in_checkpoint(),
    "whole": in_checkpoint(early_stop=False),
    "reentrant": in_checkpoint(use_reentrant=True),
    "selective": in_checkpoint(context_fn=save_everything),
    "hooked": in_checkpoint(context_fn=save_everything, **HOOKED),
    "composable": composable,
    "cpu": inside(save_on_cpu),
    "device": inside(lambda: torch.device("meta")),
    "unknown": inside(lambda: saved_tensors_hooks(torch.Tensor.detach, lambda x: x)),
    "flops": inside(lambda: FlopCounterMode(display=False)),
    "never": inside(lambda: routing("never")),
    "scan": lambda function: lambda x: function(x.cumprod(1)).logcumsumexp(0),
}


def built(layers, only=LAYERS):
    """`block` inside these layers, outermost first."""
    function = block
    for name in reversed(layers.split()):
        function = LAYERS[name](function) if name in only else function
    return function


def check(layers, device, launches):
    """Compare the gradient with torch's, and count the launches of the first pass and of backward."""
    x, _ = operands(device)
    total = scalar(built(layers)(x))
    first = len(launches)
    with ThreadPoolExecutor(1) as thread:  # as on a GPU
        thread.submit(total.backward).result()
    close(x.grad, torch.autograd.grad(scalar(built(layers, ["scan"])(x)), x)[0])
    return first, len(launches) - first


@pytest.mark.parametrize("kind", ["plain", "whole", "reentrant", "selective", "composable", "cpu"])
@pytest.mark.parametrize("layers", ["switch {}", "{} patch", "patch {} switch"])
def test_every_pass_runs_the_kernels(layers, kind, device, launches):
    assert check(layers.format(kind), device, launches) == (3, 3 if kind == "cpu" else 6)


NESTED = itertools.product(
    ["patch {} scan {}", "{} scan patch {}", "{} scan {} patch"],
    ["plain", "reentrant", "cpu"],
    ["plain", "reentrant", "hooked", "cpu"],
)


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize(("layers", "outer", "inner"), thinned(NESTED, 12))
def test_nested_beside_other_scans(layers, outer, inner, device, launches):
    """Where those lie outside the patch, they must stay torch's in both passes."""
    ours = 5 if layers.startswith("patch") else 3
    first, backward = check(layers.format(outer, inner), device, launches)
    again = [ours] * (outer != "cpu") + [3] * (inner != "cpu")
    assert (first, backward) == (ours, ours + sum(again))


@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        ("switch unknown", (0, 0)),
        ("unknown patch", (3, 3)),
        ("switch unknown scan patch", (3, 3)),
        ("switch unknown plain", (0, 0)),
        ("switch plain scan unknown", (2, 4)),
        ("switch switch plain", (3, 6)),
        ("device switch plain", (3, 6)),
        ("switch device plain", (3, 6)),
        ("switch selective flops", (0, 0)),
        ("flops switch selective", (0, 3)),
        ("never patch plain", (0, 0)),
        ("never patch reentrant", (0, 0)),
        ("never selective patch", (0, 3)),
    ],
)
def test_among_other_hooks_modes_and_routings(layers, expected, device, launches):
    assert check(layers, device, launches) == expected


@pytest.mark.parametrize("first", [contextlib.nullcontext, enabled])
def test_a_switch_that_is_on_during_the_recomputation_changes_nothing(first, device, launches):
    x, _ = operands(device)
    with first():
        result = built("plain")(x)
    with enabled():
        recomputed = result.grad_fn._saved_self
    close(recomputed.sin(), block(x))
    assert len(launches) == (6 if first is enabled else 0)


@pytest.mark.parametrize("kind", ["plain", "selective", "composable", "plain plain"])
@pytest.mark.parametrize(("before", "after"), [("", "0"), ("0", ""), ("0", "1"), ("1", "01")])
def test_patches_that_change_between_forward_and_backward(before, after, kind, device, launches):
    def arrange(patched):
        unpatch(model)
        for at in patched:
            patch(model[int(at)])

    x, _ = operands(device)
    function = model = nn.Sequential(*[Calling(lambda x: x.logcumsumexp(1).sin()) for _ in range(2)])
    expected = torch.autograd.grad(scalar(model(x)), x)[0]
    for name in kind.split():
        function = LAYERS[name](function)
    arrange(before)
    total = scalar(function(x))
    arrange(after)
    with ThreadPoolExecutor(1) as thread:
        for _ in range(2 if "plain" in kind else 1):  # torch recomputes the others only once
            close(thread.submit(torch.autograd.grad, total, x, retain_graph=True).result()[0], expected)
    assert launches or not before


@pytest.fixture
def shard(device, tmp_path):
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh

    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("nccl" if device.type == "cuda" else "gloo", store=store, rank=0, world_size=1)
    yield functools.partial(DTensor.from_local, device_mesh=init_device_mesh(device.type, (1,)), placements=[Shard(0)])
    torch.distributed.destroy_process_group()


def scans_and_distances(ops, x):
    sums = ops.logcumsumexp(ops.cumprod(x.cos(), 1), 1)
    return (ops.dist(x.sin(), sums) + ops.cdist(sums, x, 1).mean() + ops.cummax(sums * x, 1).values.mean()).sin()


@pytest.mark.parametrize("kind", ["plain", "selective"])
@pytest.mark.parametrize("detour", [functools.partial(routing, "never"), forward_ad.dual_level], ids=["never", "dual"])
@pytest.mark.parametrize("detoured", ["forward", "backward"])
def test_a_direct_call_on_a_dtensor_whose_passes_differ_in_routing(detoured, detour, kind, device, shard, launches):
    x, _ = operands(device)
    with detour() if detoured == "forward" else contextlib.nullcontext():
        total = LAYERS[kind](functools.partial(scans_and_distances, tritongrad))(shard(x)).full_tensor()
    with detour() if detoured == "backward" else contextlib.nullcontext():
        actual = torch.autograd.grad(total, x)
    close(actual, torch.autograd.grad(scans_and_distances(torch, x), x))
    assert launches or detoured == "forward"


@pytest.mark.parametrize("kind", ["plain", "reentrant", "selective"])
def test_the_switch_reaches_a_dtensor_in_a_checkpoint(kind, device, shard, launches):
    x, _ = operands(device)
    with enabled():
        total = LAYERS[kind](functools.partial(scans_and_distances, torch))(shard(x)).full_tensor()
    first = len(launches)
    total.backward()
    close(x.grad, torch.autograd.grad(scans_and_distances(torch, x), x)[0])
    assert 0 < first < len(launches) - first


def test_backward_again_and_a_second_derivative(device, launches):
    def derivatives(function):
        total = scalar(function(x))
        once, again = (torch.autograd.grad(total, x, retain_graph=True, create_graph=each)[0] for each in (False, True))
        return once, again, torch.autograd.grad(again.square().sum(), x)

    x, _ = operands(device, dtype=torch.float64)
    close(derivatives(built("switch plain")), derivatives(block))
    assert launches


def test_a_loop_in_a_reentrant_checkpoint_is_ours_and_is_recorded(device, launches):
    def loop(x):
        return sum(x[t].sin() for t in range(len(x)))

    x, _ = operands(device, rows=12)
    with routing("always"), enabled(), record() as calls:
        total = checkpoint(loop, x, use_reentrant=True).sum()
    assert {call.path for call in calls} == {"torch"}
    total.backward()
    assert launches and [call.path for call in calls[12:]] == ["triton"] * 12
    close(x.grad, x.cos())


@pytest.mark.parametrize("kind", ["plain", "reentrant"])
def test_nothing_waits_for_the_collector(kind, device, no_gc):
    x = operands(device)[0] * 1
    alive, result = weakref.ref(x.untyped_storage()), built(f"switch {kind}")(x)
    del x, result
    assert alive() is None


def test_a_checkpoint_that_has_changed_gets_torchs_ops(device, launches, monkeypatch, request):
    monkeypatch.setattr(checkpoints, "reentrant_checkpoints", lambda: iter(()))
    forget_probes(checkpoints.can_recompute)
    request.addfinalizer(checkpoints.can_recompute.cache_clear)
    with pytest.warns(RuntimeWarning, match="does not reach into the recomputation"):
        assert check("switch plain", device, launches) == (0, 0)
