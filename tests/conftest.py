import gc
import os
from typing import NamedTuple

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton

pytest.register_assert_rewrite("records", "support")

from support import Counting, NumPyBackend, forget_plans, log_launches, poison, set_limits  # noqa: E402

import tritongrad  # noqa: E402
from tritongrad._core import checks, compiler  # noqa: E402
from tritongrad._ops.views.plan import rules  # noqa: E402
from tritongrad._torch import cuda  # noqa: E402
from tritongrad.strided._backend import PortableBackend  # noqa: E402

if compiler.has_kernels(torch.device("cpu")):
    import interpreter

    interpreter.install()

with torch.device("cpu"):
    torch.empty(0)  # torch lists its factory functions on first use, and must not find the poisoned ones


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU")


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks all of torch and every test case
    gc.set_threshold(20_000)  # the interpreter makes small objects by the million


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton's bindings report leaks at exit


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def no_kernel_fails():
    """torch's ops would stand in for it, and a test would compare torch with itself."""
    yield
    assert not [slot.error for slot in compiler._slots.values() if slot.error]


@pytest.fixture(scope="session")
def device():
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


@pytest.fixture
def launches(monkeypatch):
    """Every kernel launch of the test, from any thread."""
    log_launches(monkeypatch, seen := [])
    yield seen
    forget_plans()


@pytest.fixture
def tune():
    """`tune(max_tile=16, ...)` changes the tile rules for the test."""
    yield set_limits
    set_limits()


@pytest.fixture
def any_size(monkeypatch):
    """Default routing, with every tensor large enough for the size rule of views."""
    for name in "LEAST_BYTES", "SHARED_BYTES":
        monkeypatch.setattr(rules, name, (0, 0))
    forget_plans()
    with tritongrad.routing("auto"):
        yield
    forget_plans()


@pytest.fixture
def poisoned(monkeypatch):
    """Fresh allocations are full of NaN, so that an element left unwritten shows."""

    def poisoning(allocate):
        def allocate_poisoned(*args, **kwargs):
            x = allocate(*args, **kwargs)
            return poison(x) if type(x) is torch.Tensor and checks.is_plain(x) and not x.is_meta else x

        return allocate_poisoned

    allocators = [(torch.Tensor, "new_empty"), (torch.Tensor, "new_empty_strided"), (cuda, "empty_on_current_gpu")]
    allocators += [(torch, "empty"), (torch, "empty_like")]
    for owner, name in allocators:
        monkeypatch.setattr(owner, name, poisoning(getattr(owner, name)))


@pytest.fixture
def counting(poisoned):
    """Serves the CPU with torch's ops, which are far faster than Triton's interpreter."""
    counting = Counting()
    earlier = tritongrad.strided.register_backend("cpu", counting)
    yield counting
    tritongrad.strided.register_backend("cpu", earlier)


@pytest.fixture
def no_gc():
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def backend():
    """Parametrise this with "portable" or "numpy" to give `rig` another backend."""
    return "triton"


class Rig(NamedTuple):
    device: torch.device
    work: list
    """The kernel launches so far or, for another backend, the calls of its primitives."""
    backend: str


@pytest.fixture
def rig(backend, device, launches, poisoned, monkeypatch):
    """No size rules, poisoned allocations, and a log that shows whether our code did the work."""
    with tritongrad.routing("always"):
        if backend == "triton":
            yield Rig(device, launches, backend)
            return
        other, device = (NumPyBackend(), torch.device("cpu")) if backend == "numpy" else (PortableBackend(), device)
        calls = []

        def logged(primitive):
            return lambda *args: (calls.append(primitive.__name__), primitive(*args))[1]

        for name in ("fill", "contiguous", "strided_copy"):
            monkeypatch.setattr(other, name, logged(getattr(other, name)))
        earlier = tritongrad.strided.register_backend(device.type, other)
        yield Rig(device, calls, backend)
        tritongrad.strided.register_backend(device.type, earlier)
        assert not launches
