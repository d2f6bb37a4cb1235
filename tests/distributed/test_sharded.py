"""DTensor, DDP and FSDP2 on real processes. Each world starts once and runs all its checks from `sharded_checks`."""

import contextlib
import json
import math
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch.distributed as c10d

if not c10d.is_available():
    pytest.skip("this torch has no torch.distributed", allow_module_level=True)

import sharded_checks
import sharded_neighbours  # noqa: F401
import sharded_scans  # noqa: F401
import sharded_selective  # noqa: F401
from support import ROOT

HERE = Path(__file__).parent
LIMIT = 300
"""Seconds for a whole world. It needs under a minute."""


class World:
    def __init__(self, folder, device, shape, **variables):
        self.folder, self.ranks = folder, math.prod(map(int, shape.split("x")))
        self.deadline = time.monotonic() + LIMIT
        path = os.pathsep.join(filter(None, [str(ROOT), str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
        loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "NCCL_SOCKET_IFNAME": "lo"}
        with (folder / "output").open("w") as output:
            self.process = subprocess.Popen(
                [sys.executable, HERE / "sharded_world.py", folder, device, shape],
                env=os.environ | loopback | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1", "TRITONGRAD": ""} | variables,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def _outcome(self, rank, name):
        """The check's traceback or None, in a list that is empty until the rank has run the check."""
        log = self.folder / f"{rank}.jsonl"
        lines = log.read_text().split("\n")[:-1] if log.exists() else []
        return [error for each, error in map(json.loads, lines) if each == name]

    def assert_passes(self, name):
        for rank in range(self.ranks):
            while not self._outcome(rank, name) and self.process.poll() is None and time.monotonic() < self.deadline:
                time.sleep(0.05)
            outcome = self._outcome(rank, name)
            assert outcome, f"rank {rank} hung or died:\n{(self.folder / 'output').read_text()[-4000:]}"
            assert outcome == [None], f"on rank {rank}:\n{outcome[0]}"

    def close(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


@pytest.fixture(scope="module")
def gloo(tmp_path_factory):
    """Two ranks interpret the kernels, and four run torch's ops. They wait a lot, so they start together."""
    worlds = {
        shape: World(tmp_path_factory.mktemp(shape), "cpu", shape, CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET=interpret)
        for shape, interpret in (("2", "1"), ("2x2", "0"))
    }
    yield worlds
    for world in worlds.values():
        world.close()


@pytest.mark.xdist_group("gloo")
@pytest.mark.parametrize(
    ("shape", "name"), [(shape, name) for shape in ("2", "2x2") for name in sharded_checks.for_mesh(shape)]
)
def test_on_gloo(gloo, shape, name):
    gloo[shape].assert_passes(name)


@pytest.mark.gpu
def test_the_kernels_run_on_dtensors_under_nccl(tmp_path):
    with contextlib.closing(World(tmp_path, "cuda", "1")) as world:
        for name in sharded_checks.for_mesh("1"):
            world.assert_passes(name)
