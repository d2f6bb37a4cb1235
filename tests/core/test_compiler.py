"""Which releases of Triton run, and what happens when a kernel does not compile or load."""

import configparser
import gc
import inspect
import re
import threading
import time
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import triton
from public import CASE, CASES, SAVING, close, each, named, operands, raw_gradients, step
from support import CUT, ROOT, run_python

import tritongrad
from tritongrad import __main__ as demo
from tritongrad import strided
from tritongrad._core import compiler, plan
from tritongrad._core.release import NEWEST_TRITON, OLDEST_TRITON
from tritongrad._ops import registry
from tritongrad._torch import cuda

_WITH_RELEASE = """
import os, sys, warnings, torch, triton, tritongrad
os.dup2(1, 2)  # whatever else is printed counts too, also at exit
triton.__version__ = sys.argv[1]
x = torch.ones(3, 3, device="cuda" if torch.cuda.is_available() else "cpu", requires_grad=True)
with warnings.catch_warnings(record=True) as caught, tritongrad.routing("always"), tritongrad.record() as calls:
    warnings.simplefilter("always")
    for _ in range(2):
        (tritongrad.cumsum(x, 1).sum() + tritongrad.diagonal(x).sum()).backward()
assert x.grad.tolist() == [[8, 4, 2], [6, 6, 2], [6, 4, 4]]
print(*[call.path for call in calls[2:]])
print(*[warning.message for warning in caught], sep="\\n", end="")
"""


@pytest.mark.parametrize(
    "version, paths, advice",
    [
        (triton.__version__, "triton triton", None),
        (f"{OLDEST_TRITON[0]}.{OLDEST_TRITON[1] - 1}.1", "torch portable", "until Triton is upgraded"),
        (f"{NEWEST_TRITON[0]}.{NEWEST_TRITON[1] + 1}.0+git1a2b", "triton triton", "python -m tritongrad"),
    ],
    ids=["installed", "older", "newer"],
)
def test_only_an_untested_release_warns_and_only_once(version, paths, advice):
    found, *messages = run_python("-c", _WITH_RELEASE, version).splitlines()
    assert found == paths
    assert [advice in message and version in message for message in messages] == ([True] if advice else [])


def test_the_docs_state_the_tested_releases_as_the_code_does():
    pages = [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]
    stated = [each for page in pages for each in re.findall(r"Triton (\d+\.\d+ to \d+\.\d+)", page.read_text())]
    assert stated == ["{}.{} to {}.{}".format(*OLDEST_TRITON, *NEWEST_TRITON)]


def test_installing_never_replaces_the_triton_that_torch_brought():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    extras = setup["options.extras_require"]
    assert "triton" not in setup["options"]["install_requires"]
    assert [name for name, requirements in extras.items() if "triton" in requirements] == ["triton"]
    assert "triton>={}.{};".format(*OLDEST_TRITON) in extras["triton"]


@pytest.fixture
def fresh(monkeypatch):
    """No kernel has been loaded, and none has failed."""
    monkeypatch.setattr(compiler, "_slots", {})
    monkeypatch.setattr(compiler, "_first_failure", threading.Lock())


@pytest.fixture
def broken(fresh, poisoned, tune, monkeypatch):
    """Kernels whose names match `broken.pattern` fail to compile. Then there must be exactly one warning."""
    state = SimpleNamespace(pattern="", attempts=[])
    compile, interpret = compiler.Variant.compile, plan.Launch.interpret

    def failing(variant):
        if not re.search(state.pattern, variant.kernel.__name__):
            return compile(variant)
        state.attempts.append(variant)
        raise RuntimeError("no assembler")

    def interpret_or_fail(self, tensors):
        if re.search(state.pattern, self.kernel.function.__name__):
            compiler.load(self.variant(True), -1)
        interpret(self, tensors)

    monkeypatch.setattr(compiler.Variant, "compile", failing)
    monkeypatch.setattr(plan.Launch, "interpret", interpret_or_fail)
    tune()  # new plans, with no kernels in them
    with warnings.catch_warnings(record=True) as caught, tritongrad.routing("always"):
        warnings.simplefilter("always", RuntimeWarning)
        yield state
    assert ["no assembler" in str(each.message) for each in caught if each.category is RuntimeWarning] == [True]
    assert len(state.attempts) == len(set(state.attempts)) > 0


@pytest.mark.parametrize("case", [*CASES, CASE["dist"]._replace(args=(torch.inf,))], ids=lambda case: case.name)
def test_torch_stands_in_for_kernels_that_fail(case, broken, device):
    x, y = operands(device)
    for _ in range(2):
        close(step(case.function, x, y), step(case.torch, x, y))
        with tritongrad.record() as calls:
            close(step(case.function, x, y), step(case.torch, x, y))
        assert case not in SAVING or calls[0][2:] == ("torch", "a kernel did not compile or load")


@each(SAVING)
def test_a_failure_that_only_backward_meets(case, broken, device):
    x, y = operands(device)
    broken.pattern = "nothing"
    result = case.function(x, y)
    broken.pattern = ""
    close(step(lambda *_: result, x, y), step(case.torch, x, y))


def _several_views(ops, x):
    return ops.diagonal(x), ops.select(x, 0, 1), ops.narrow(x, 1, 0, 2), ops.select(x, 0, 1)


@pytest.mark.parametrize(
    "pattern, function",
    [
        ("copy", _several_views),
        ("fill|embed|join", _several_views),
        ("merge", lambda ops, x: ops.dist(x, x[:1].detach() + 1)),
    ],
    ids=["copy", "fill", "merge"],
)
def test_a_failure_half_way_loses_nothing(pattern, function, broken, device, tune):
    tune(**CUT)
    broken.pattern = pattern
    x, _ = operands(device, rows=12)
    close(step(lambda x: function(tritongrad, x), x), step(lambda x: function(torch, x), x))


def test_raw_gradients_and_primitives_stand_a_failure(broken, device):
    grad, x = (operand.detach() for operand in operands(device))
    close(raw_gradients(tritongrad, grad, x), raw_gradients(torch.ops.aten, grad, x))
    strays = torch.tensor([[0, 0, -1, 4]] * 3, device=device)
    assert tritongrad.cummaxmin_backward(torch.ones_like(x), x, strays, 1).tolist() == [[2, 0, 0, 0]] * 3
    close(strided.strided_copy(strided.fill(torch.empty_like(x), 2), x, accumulate=True), x + 2)
    close(strided.contiguous(x.t()), x.t())


@each(named("cummax logcumsumexp cdist"))
def test_a_compiled_graph_stands_a_failure(case, broken, device):
    torch._dynamo.reset()
    x, y = operands(device)
    close(step(torch.compile(case.function, backend="aot_eager", fullgraph=True), x, y), step(case.torch, x, y))


def test_the_self_check_fails_if_a_backward_kernel_does(broken, monkeypatch, capsys):
    monkeypatch.setattr(registry, "OPS", [registry.OPS[0]._replace(shapes=[(6, 6)])])
    assert demo.main() == 1
    assert "WRONG PATH" in capsys.readouterr().out


class Compiled:
    """As much of Triton's compiled kernel as loading looks at."""

    function = packed_metadata = None

    def __init__(self, run):
        self.run = run


VARIANT = compiler.Variant(_several_views, (("*fp32",), "i32"), (("TILE", 8),), 4)


def test_threads_share_one_kernel_that_is_never_collected(fresh, monkeypatch):
    made = []

    def compile(variant):
        time.sleep(0.05)
        compiled = Compiled(lambda *args: None)
        made.append(weakref.ref(compiled))
        return compiled

    monkeypatch.setattr(compiler.Variant, "compile", compile)
    with ThreadPoolExecutor(4) as threads:
        entries = list(threads.map(compiler.load, [VARIANT] * 4, [0] * 4))
    compiler._slots.clear()  # as at exit
    gc.collect()
    assert len(made) == len(set(entries)) == 1 and made[0]() is not None


class Launcher:
    """Hands its arguments to a C function, as NVIDIA's does."""

    global_scratch_size = profile_scratch_size = 0

    def __init__(self, bundled):
        self.bundled, self.wrapped, self.received = bundled, [], []
        self.launch = lambda *args: self.received.append(args)

    def __call__(self, x, y, z, stream, function, metadata, *rest):
        self.wrapped.append(x)
        self.launch(x, y, z, stream, function, "flag", metadata, *rest[:3], *([rest[3:]] if self.bundled else rest[3:]))


@pytest.mark.parametrize("scratch", [0, 128])
@pytest.mark.parametrize("bundled", [False, True], ids=["3.6", "3.7"])
def test_a_launch_skips_tritons_wrapper_unless_that_has_work_to_do(bundled, scratch, fresh, monkeypatch):
    """With stand-ins for the launcher and the GPU, so that it needs neither."""
    launcher, memory = Launcher(bundled), torch.empty(3, 16)
    launcher.global_scratch_size = scratch
    monkeypatch.setattr(compiler.Variant, "compile", lambda variant: Compiled(launcher))
    monkeypatch.setattr(compiler, "interpreting", lambda: False)
    monkeypatch.setattr(plan, "current_device_index", lambda: -1)
    monkeypatch.setattr(cuda, "current_stream", str)
    monkeypatch.setattr(cuda, "empty_on_current_gpu", lambda shape, *layout: memory[min(shape[0], 1)])
    step = plan.Launch(plan.Kernel(_several_views, (torch.float32,) * 2, wide=False, warps=1), 5, (7,))
    planned = plan.Plan(
        [((0,), (1,), torch.float32)], [step.on(2, 0, start=4), step.on(0, 1)], [((1,), (1,), torch.float32)]
    )
    out, spare, given = (row.data_ptr() for row in memory)

    for skipped in (0, 1, 0, 0, 1):
        (result,) = planned.run(memory[2, skipped:])
        assert result.data_ptr() == out
        pointers = (spare + 16, given + 4 * skipped), (given + 4 * skipped, out)
        arguments = [[(each, 7, None, None)] if bundled else (each, 7, None, None) for each in pointers]
        assert launcher.received[-2:] == [(5, 1, 1, "-1", None, "flag", *[None] * 4, *each) for each in arguments]
    assert (5 in launcher.wrapped) == bool(scratch)
    assert [dict(variant.constants)["ALIGNED"] for variant, _ in compiler._slots] == [True, False]


def test_a_launcher_that_refuses_our_arguments_is_a_failure_to_load(fresh, monkeypatch):
    monkeypatch.setattr(compiler.Variant, "compile", lambda variant: Compiled(lambda grid, stream: None))
    with pytest.warns(RuntimeWarning, match="TypeError"), pytest.raises(compiler.KernelFailure):
        compiler.load(VARIANT, 0)


@pytest.mark.gpu
@pytest.mark.skipif(torch.version.hip is not None, reason="only NVIDIA's launcher is skipped")
def test_this_tritons_launcher_is_skipped(fresh, device, tune):
    tune()
    tritongrad.cumsum(torch.ones(3, device=device), 0)
    assert [inspect.isbuiltin(slot.entry.launch) for slot in compiler._slots.values()] == [True]


@pytest.mark.gpu
def test_threads_that_first_use_a_kernel_together(fresh, device, tune, launches):
    tune()
    x, barrier = torch.randn(4, 9, device=device), threading.Barrier(4)

    def scan(rows):
        barrier.wait()
        tritongrad.cumsum(x[:rows], 1)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(scan, [1, 2, 3, 4]))
    gc.collect()
    launches.clear()
    for rows in (1, 2, 3, 4):
        close(tritongrad.cumsum(x[:rows], 1), x[:rows].cumsum(1))
    assert len(launches) == 4
