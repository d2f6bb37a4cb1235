"""`python -m tritongrad` passes where it should, and fails on a wrong result or a wrong path."""

import re

import pytest
import torch
from support import run_python

import tritongrad
from tritongrad import __main__ as demo
from tritongrad import _demo, _ops

CHECKED = [op.function.op_name for op in _ops.OPS]
_RUN = "import runpy; runpy.run_module('tritongrad', run_name='__main__')"


def paths(output):
    return dict(re.findall(r"^\[.*\] (\w+) +(\w+) .* ok$", output, re.MULTILINE))


def test_without_a_gpu_it_interprets_the_kernels_and_prints_no_speeds():
    # Triton's interpreter is slow as it ships, so this takes one layout. The tests below take them all.
    program = f"from tritongrad import _selfcheck as c; c.LAYOUTS = {{'strided': c.LAYOUTS['strided']}}; {_RUN}"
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
    views = len(_ops.VIEWS)
    assert list(paths(output).values()) == ["portable"] * views + ["torch"] * (len(CHECKED) - views)
    assert "Triton is not installed" in output and "speed-up" not in output


def test_the_exit_status_shows_a_mismatch():
    program = f"""
import sys, torch, tritongrad
sys.modules["triton"] = None
torch.dist = lambda a, b, p, right=torch.dist: right(a, b, p) * (1.001 if a.dtype == torch.float32 else 1)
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
    "op, verdict",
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
def test_a_faulty_op_fails(op, verdict, monkeypatch, capsys):
    def faulty(x, dim):
        return torch.cumsum(x, dim) if x.dtype == torch.float64 else op(x, dim)

    monkeypatch.setattr(_ops, "OPS", [_ops.Op(faulty, tritongrad.CumSum, [(3, 6)], [(1,)])])
    assert demo.main() == 1
    assert verdict in capsys.readouterr().out


def test_the_table_times_the_kernels_for_each_case(device, launches, monkeypatch, capsys):
    """At small sizes, so that no row may be skipped for want of memory."""
    if device.type == "cpu":
        for name in ("synchronize", "reset_peak_memory_stats", "memory_allocated", "max_memory_allocated"):
            monkeypatch.setattr(torch.cuda, name, lambda: 0)
    monkeypatch.setattr(_demo, "routing", lambda mode: tritongrad.routing(mode.replace("auto", "always")))
    sizes = {4099: 4099, 64: 64, 1: 1}  # the arguments depend on these
    for op, note in _demo.TIMED:
        shapes = [tuple(sizes.get(size, 2) for size in shape) for shape in op.shapes]
        monkeypatch.setattr(_demo, "TIMED", [(op._replace(shapes=shapes, calls=op.calls[:2]), note)])
        launches.clear()
        demo._compare_all(device)
        row = rf"^\[1/1\] {op.function.op_name} .* +[\d.]+ +[\d.]+ +[\d.]+x +\d+ +\d+$"
        assert launches and re.search(row, capsys.readouterr().out, re.MULTILINE)


def test_the_table_goes_on_when_memory_runs_out(device, monkeypatch, capsys):
    def exhausted(case, device):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(_demo, "compare", exhausted)
    demo._compare_all(device)
    assert capsys.readouterr().out.count("skipped") == len(_demo.TIMED)
