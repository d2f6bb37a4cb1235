import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton

from tritongrad._runtime import launch, tuning


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def device():
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


@pytest.fixture
def launches(monkeypatch):
    """Every kernel launch of the test, from any thread."""
    seen, run = [], launch.Launch.__call__

    def logged(self, *tensors):
        seen.append(self)
        run(self, *tensors)

    monkeypatch.setattr(launch.Launch, "__call__", logged)
    return seen


@pytest.fixture
def tune(monkeypatch):
    """`tune(max_tile=16, ...)` changes the tile rules for the test."""
    return lambda **settings: monkeypatch.setattr(tuning, "current", tuning.Tuning(**settings))
