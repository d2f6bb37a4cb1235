"""What mypy makes of a user's script."""

import re
import subprocess
import sys

import pytest
from support import ROOT

SCRIPT = """
import torch
import tritongrad
from tritongrad import Call, Calls, cummax, cummin, routing

def script(x: torch.Tensor, flag: bool) -> None:
    cummax(x, 0).values
    cummin(x, 0, reverse=True, resets=None).indices
    cummax(x, 0).valeus  # attr-defined
    cummin(x, 0, reverse=True).indecies  # attr-defined
    cummax(x, 0, return_indices=flag).indecies  # union-attr
    cummax(x, 0, revrse=True)  # call-overload
    routing("always")
    routing("alwys")  # arg-type
    with tritongrad.record() as calls:
        log: Calls = calls
        first: Call = log[0]
        first.paht  # attr-defined
"""
# Reading all of torch and NumPy is slow, and these two of torch's modules are enough.
CONFIG = f"""
[mypy]
mypy_path = {ROOT}
follow_imports = silent
follow_imports_for_stubs = True
[mypy-torch.*,triton.*,numpy.*]
follow_imports = skip
[mypy-torch,torch.return_types]
follow_imports = silent
"""


def test_mypy_finds_each_mistake_and_nothing_else(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "mypy.ini").write_text(CONFIG)
    done = subprocess.run([sys.executable, "-m", "mypy", "script.py"], cwd=tmp_path, capture_output=True, text=True)
    expected = [(str(at), line.split("# ")[1]) for at, line in enumerate(SCRIPT.splitlines(), 1) if "#" in line]
    found = re.findall(r"script.py:(\d+): error: .*\[([\w-]+)\]", done.stdout)
    assert list(dict.fromkeys(found)) == expected, done.stdout + done.stderr
