"""`python -m tritongrad` passes where it should, and fails on a wrong result or a wrong path."""

import itertools
import re
from collections import Counter

import pytest
import torch
from support import run_python

import tritongrad
from tritongrad.__main__ import main
from tritongrad._ops import registry
from tritongrad._tools import demo, selfcheck
from tritongrad._tools.timing import take_turns

CHECKED = [op.public.__name__ for op in registry.OPS] + ["farthest_points"]
_RUN = "import runpy; runpy.run_module('tritongrad', run_name='__main__')"


def paths(output):
    return dict(re.findall(r"^(\w+) +(\w+) .* ok$", output, re.MULTILINE))


def test_without_a_gpu_it_interprets_the_kernels_and_prints_no_speeds():
    # Triton's interpreter is slow as it ships, so this takes one layout. The tests below take them all.
    program = f"from tritongrad._tools import selfcheck as c; c.LAYOUTS = {{'strided': c.LAYOUTS['strided']}}; {_RUN}"
    output = run_python(
        "-W", "error", "-c", program, CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET=None, TRITONGRAD="never"
    )
    assert paths(output) == dict.fromkeys(CHECKED, "triton")
    assert (
        f"tritongrad {tritongrad.__version__}, torch {torch.__version__}" in output
        and "interpreter" in output
        and "speed-up" not in output
    )


def test_without_triton_it_checks_what_is_left():
    output = run_python("-c", f"import sys; sys.modules['triton'] = None; {_RUN}", TRITON_INTERPRET=None)
    views = len(registry.VIEWS)
    assert list(paths(output).values()) == ["portable"] * views + ["torch"] * (len(CHECKED) - views)
    assert "Triton is not installed" in output and "speed-up" not in output


def test_the_exit_status_shows_a_mismatch():
    program = f"""
import sys, torch, tritongrad
sys.modules["triton"] = None
right = tritongrad.Dist.reference
tritongrad.Dist.reference = lambda a, *rest: right(a, *rest) * (1.001 if a.dtype == torch.float32 else 1)
try:
    {_RUN}
except SystemExit as exit:
    print("status", exit.code)
"""
    assert run_python("-c", program).endswith("FAILED: dist\nstatus 1\n")


def _with_gradient(change):
    def op(x, dim, right=tritongrad.cumsum):
        x.register_hook(change)
        return right(x, dim)

    return op


def _wrong_if(condition, right=tritongrad.cumsum):
    return lambda x, dim: right(x, dim) + 0.01 * condition(x)


def _wrong_if_incoming(condition, right=tritongrad.cumsum):
    def op(x, dim):
        result = right(x, dim)
        result.register_hook(lambda grad: grad * (1 + condition(grad)))
        return result

    return op


@pytest.mark.parametrize(
    "op, result",
    [
        (_with_gradient(lambda grad: grad * 1.001), "MISMATCH"),
        (_with_gradient(lambda grad: grad.masked_fill(grad == grad.max(), torch.nan)), "MISMATCH"),
        (lambda x, dim, right=tritongrad.cumsum: right(x, dim) + 0.01, "MISMATCH"),
        (tritongrad.routing("never")(tritongrad.cumsum), "WRONG PATH"),
        (torch.cumsum, "WRONG PATH"),
        (_wrong_if(lambda x: x.size(1) % 2), "MISMATCH (odd)"),
        (_wrong_if(lambda x: x.stride(1) > 1), "MISMATCH (strided)"),
        (_wrong_if(lambda x: x.stride(1) == 0), "MISMATCH (expanded)"),
        (_wrong_if_incoming(lambda grad: grad.stride(1) > 1), "MISMATCH (strided)"),
        (_wrong_if_incoming(lambda grad: grad.stride() == (0, 0)), "MISMATCH (expanded)"),
        (lambda x, dim: x[99], "ERROR IndexError: index 99"),
    ],
    ids=[
        "gradient",
        "nan",
        "output",
        "fallback",
        "unrecorded",
        "odd",
        "strided",
        "expanded",
        "stepped",
        "sum",
        "error",
    ],
)
def test_a_faulty_op_fails(op, result, monkeypatch, capsys):
    def faulty(x, dim):
        return torch.cumsum(x, dim) if x.dtype == torch.float64 else op(x, dim)

    monkeypatch.setattr(selfcheck, "OPS", [registry.Op(faulty, tritongrad.CumSum, [(3, 6)], [(1,)])])
    assert main() == 1
    assert result in capsys.readouterr().out


def test_a_wrong_choice_of_rows_fails(monkeypatch, capsys):
    def faulty(x, k):
        return tritongrad.farthest_points(x, k, start=int(x.dtype == torch.float32))

    monkeypatch.setattr(selfcheck, "OPS", [registry.WITHOUT_GRADIENT[0]._replace(public=faulty, calls=[(2,)])])
    assert main() == 1 and "MISMATCH" in capsys.readouterr().out


def test_the_table_times_the_kernels_for_each_case(device, launches, monkeypatch, capsys):
    """At small sizes, so that no row may be skipped for want of memory."""
    if device.type == "cpu":
        monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda: None)
        monkeypatch.setattr(torch.cuda, "memory_stats", Counter)
    monkeypatch.setattr(demo, "take_turns", lambda *args: itertools.islice(take_turns(*args), 1))
    monkeypatch.setattr(demo, "routing", lambda mode: tritongrad.routing(mode.replace("auto", "always")))
    sizes = {4099: 4099, 12000: 8, 64: 64, 1: 1}  # the arguments depend on these
    for op, note in demo.TIMED:
        shapes = [tuple(sizes.get(size, 2) for size in shape) for shape in op.shapes]
        monkeypatch.setattr(demo, "TIMED", [(op._replace(shapes=shapes, calls=op.calls[:2]), note)])
        launches.clear()
        demo.print_speeds(device)
        row = rf"^{op.public.__name__} .* +[\d.]+ +[\d.]+ +[\d.]+x +\d+ +\d+$"
        assert launches and re.search(row, capsys.readouterr().out, re.MULTILINE)


def test_the_table_goes_on_when_memory_runs_out(device, monkeypatch, capsys):
    def exhausted(case, device):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(demo, "_measure", exhausted)
    demo.print_speeds(device)
    assert capsys.readouterr().out.count("skipped") == len(demo.TIMED)
