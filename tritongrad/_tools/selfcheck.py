"""The self-check of `python -m tritongrad`: every op against float64, as this machine's Triton compiles it.

A compiler's fault may show only where a thread holds several elements, or where an access is not contiguous. So the
sizes fill real tiles, and each op runs in every one of `LAYOUTS`.
"""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor

from tritongrad._core import calls
from tritongrad._core.modes import routing
from tritongrad._core.table import format_table
from tritongrad._ops import registry
from tritongrad._ops.registry import VIEWS, Op

OPS = [*registry.OPS, *registry.WITHOUT_GRADIENT]
TOLERANCE = 1e-5
"""For fp32 against float64, relative to the largest element."""


def outputs_of(op: Op, inputs: Sequence[Tensor]) -> list[Tensor]:
    results = [op.public(*inputs, *arguments) for arguments in op.calls]
    return [y for result in results for y in ((result,) if isinstance(result, Tensor) else result)]


def gradients(outputs: Sequence[Tensor], inputs: Sequence[Tensor], incoming: Sequence[Tensor]) -> Sequence[Tensor]:
    return torch.autograd.grad([y for y in outputs if y.requires_grad], inputs, incoming) if incoming else ()


def _stepped(x: Tensor) -> Tensor:
    return torch.stack([x, torch.full_like(x, torch.nan)], -1)[..., 0]


class Layout(NamedTuple):
    odd: bool
    input: Callable[[Tensor], Tensor] = Tensor.contiguous
    incoming: Callable[[Tensor], Tensor] = Tensor.contiguous


LAYOUTS = {
    "dense": Layout(False),
    "odd": Layout(True),
    "strided": Layout(False, lambda x: _stepped(x.mT).mT, _stepped),
    # The incoming gradient is one number, as from `sum()`.
    "expanded": Layout(False, lambda x: x[..., :1].expand(x.shape), lambda x: x.new_ones(()).expand(x.shape)),
}


class Check(NamedTuple):
    paths: set[str]
    output_error: float
    gradient_error: float


def _error(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The worst error, each relative to its tensor's largest element. A NaN anywhere counts as infinite."""
    if [x.shape for x in actual] != [x.shape for x in expected]:
        return float("inf")
    pairs = [(a.detach().cpu().double(), b.detach().double()) for a, b in zip(actual, expected, strict=True)]
    worst = torch.tensor([0.0, *[(a - b).abs().max() / b.abs().max() for a, b in pairs if b.numel()]]).max()
    return float("inf") if worst.isnan() else float(worst)


def check(op: Op, layout: Layout, device: torch.device) -> Check:
    """Our op in fp32 on `device`, against torch's in float64 on the CPU. Several threads may check at once."""
    generator = torch.Generator().manual_seed(0)
    # The interpreter compiles nothing, and scans a whole tile for each line, one element at a time.
    most = 1 << 30 if device.type == "cuda" else 24 if op in VIEWS else 6
    shapes = [[min(size, most) - (layout.odd and size > 4) for size in shape] for shape in op.shapes]
    values = [1 + torch.randn(shape, generator=generator) / 64 for shape in shapes]  # products stay in range
    values = [-x if at in op.negative else x for at, x in enumerate(values)]
    inputs = [layout.input(x.to(device)).requires_grad_() for x in values]
    doubles = [x.detach().cpu().double().requires_grad_() for x in inputs]
    with routing("never"):
        expected = outputs_of(op, doubles)
    drawn = [torch.randn(y.shape, generator=generator) for y in expected if y.requires_grad]
    incoming = [layout.incoming(grad.to(device)) for grad in drawn]
    expected_gradients = gradients(expected, doubles, [grad.cpu().double() for grad in incoming])

    # Backward stays on this thread, which then sees it fall back to torch too.
    failures = calls.listening.failures
    with torch.autograd.set_multithreading_enabled(False), routing("always"), calls.record() as log:
        outputs = outputs_of(op, inputs)
        found = gradients(outputs, inputs, incoming)
    paths = {call.path for call in log} | ({"torch"} if calls.listening.failures > failures else set())
    return Check(paths, _error(outputs, expected), _error(found, expected_gradients))


def _cells(checks: Mapping[str, Future[Check]], path: str) -> list[str]:
    """An op's paths, errors and result, from its check in each layout."""
    try:
        results = {layout: check.result() for layout, check in checks.items()}
    except Exception as error:  # such as an illegal access, after which every later check fails too
        return ["", "", "", f"ERROR {type(error).__name__}: " + str(error).strip().partition("\n")[0]]
    paths, output_errors, gradient_errors = zip(*results.values(), strict=True)
    taken = "+".join(sorted(set().union(*paths)))
    wrong = ", ".join(layout for layout, (_, *errors) in results.items() if max(errors) > TOLERANCE)
    result = f"MISMATCH ({wrong})" if wrong else "ok" if taken == path else f"WRONG PATH (expected {path})"
    return [taken, f"{max(output_errors):.1e}", f"{max(gradient_errors):.1e}", result]


def check_all(device: torch.device, has_kernels: bool) -> list[str]:
    """Print a row for each op, and return the ops that failed."""
    print(f"\nRelative error of fp32 against float64 (at most {TOLERANCE:.0e})")
    print(f"The worst over these inputs and incoming gradients: {', '.join(LAYOUTS)}", flush=True)
    rows = []
    # Nearly all the time goes to compiling, much of which releases the GIL.
    threads = ThreadPoolExecutor(8 if device.type == "cuda" else 1)
    try:
        started = [{name: threads.submit(check, op, layout, device) for name, layout in LAYOUTS.items()} for op in OPS]
        for op, checks in zip(OPS, started, strict=True):
            path = "triton" if has_kernels else "portable" if op in VIEWS else "torch"
            rows.append([op.public.__name__, *_cells(checks, path)])
            print(".", end="", flush=True)
    finally:
        threads.shutdown(cancel_futures=True)
    print("\n" + format_table(("op", "path", "output", "gradient", "result"), rows), flush=True)
    return [row[0] for row in rows if row[-1] != "ok"]
