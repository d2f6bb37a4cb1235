"""A workload that reaches every kernel, for a process of its own.

`every_kernel.py run` runs its first part on the GPU. `every_kernel.py sm_120` compiles all of it for that target, with
no GPU, and `every_kernel.py nvidia` covers all of NVIDIA's targets in less time than it would take one by one.
`every_kernel.py spills` checks that the most common variants of the scans and the views keep to their registers.
"""

import importlib
import re
import subprocess
import sys
import tempfile
from math import inf
from pathlib import Path

import pytest
import torch
from records import selective_shapes
from support import AGAIN, CHUNKED, CUT, PRODUCTS, SEARCH, SPLIT, TREE, TUNED, as_tuple, log_launches, set_limits

import tritongrad
from tritongrad._ops.registry import OPS, VIEWS
from tritongrad._ops.sampling.api import first_within

SHARED_KIB = {"sm_80": 163, "sm_86": 99, "sm_89": 99, "sm_90": 227, "sm_120": 99, "gfx942": 64}
"""The most shared memory that one program can have on each target."""
CONSUMER = "sm_86", "sm_89", "sm_120"
f16, bf16, f32, f64 = torch.float16, torch.bfloat16, torch.float32, torch.float64


def step(op, shapes, *args, dtype=f32, backward=True, tiles=None, **kwargs):
    def run(device):
        set_limits(**(TUNED if tiles is None else tiles))
        operands = [torch.randn(shape, device=device).to(dtype).requires_grad_(backward) for shape in shapes]
        with tritongrad.routing("always"):
            outputs = [output for output in as_tuple(op(*operands, *args, **kwargs)) if output.requires_grad]
        if backward:
            torch.autograd.grad(outputs, operands, [torch.ones_like(output) for output in outputs])

    run.op = getattr(op, "op", op)
    return run


def _primitives(x):
    tritongrad.strided.fill(x[:, 1:], 1)
    return tritongrad.strided.strided_copy(x, x.t(), True)


def _stray_indices(x):
    return tritongrad.cummaxmin_backward(x, x, torch.randint(-50, 90, x.shape, device=x.device), 1)


def _packed(scan):
    return lambda *args, **kwargs: scan(*args, resets=args[-2].detach().abs() > 2, **kwargs)


def _padded_knn(x, y, *args):
    lengths = torch.tensor([7, 200], device=x.device)
    return tritongrad.knn(x, y, *args, x_lengths=lengths, y_lengths=lengths)


def _packed_knn(x, y, *args):
    offsets = torch.tensor([[0, 4, 9], [1, 100, 300]], device=x.device)
    return tritongrad.knn(x, y, *args, x_offsets=offsets[0], y_offsets=offsets[1], radius=2, exclude_self=True)


def _packed_farthest(x, k):
    return tritongrad.farthest_points(x, k, offsets=torch.tensor([0, 9, 20, 30, 40, 40, 40, len(x)], device=x.device))


def _selective(*operands):
    u, initial = operands[0], operands[-1]
    options = {"initial": initial, "resets": u[:, 0].detach() > 1, "reverse": True}
    return tritongrad.selective_scan(*operands[:-1], True, True, **options)


_selective.op = tritongrad.selective_scan

# No size fills its tiles, so every mask matters.
EACH_KERNEL = [
    step(_primitives, [(70, 70)], dtype=bf16, backward=False),
    step(tritongrad.diagonal, [(3, 37, 41)], 1, 1, 2),
    step(tritongrad.split, [(37, 72)], [8, 24, 40], 1, dtype=f16),
    step(tritongrad.unbind, [(301, 11)], 1, dtype=f16),
    step(tritongrad.cumprod, [(7, 30, 9)], 1, tiles={}),
    step(tritongrad.cummax, [(2_001, 5)], 0, backward=False, tiles={**TUNED, "scan_serial_tiles": 1}),
    step(_stray_indices, [(5, 37, 3)], dtype=bf16, backward=False),
    step(tritongrad.cummax, [(3, 150_004)], 1, backward=False),
    step(tritongrad.dist, [(300, 132), (132,)], dtype=bf16),
    step(_packed(tritongrad.linear_scan), [(36,), (3, 70, 36)], 1, dtype=bf16, initial=0.5),
    step(tritongrad.cdist, [(70, 20), (131, 20)], tiles=PRODUCTS),
    step(tritongrad.knn, [(9, 3), (301, 3)], 5, tiles=SPLIT),
    step(tritongrad.knn, [(9, 20), (301, 20)], 1, dtype=bf16, tiles=SEARCH),
    step(_packed_knn, [(9, 3), (301, 3)], 2, backward=False, tiles=SEARCH),
    step(first_within, [(9, 3), (301, 3)], 5, 0.5, backward=False),
    step(_packed_farthest, [(8200, 3)], 3, dtype=bf16, backward=False),
    step(_packed_knn, [(9, 3), (301, 3)], 2, backward=False, tiles=TREE),
    step(_selective, [*selective_shapes(2, 70, 11, 3, 2), (2, 70, 3)], dtype=bf16, tiles=CHUNKED),
]
EACH_OPERATOR = [
    step(tritongrad.cummin, [(40, 100, 72)], 1, dtype=torch.int64, backward=False, reverse=True),
    step(tritongrad.cumsum, [(7, 1000)], 1, dtype=f16, backward=False, tiles={"wide_from": 0}),
    step(tritongrad.cumprod, [(7, 100, 6)], 1, dtype=bf16),
    step(tritongrad.cumprod, [(40_001,)], 0, dtype=f64),
    step(tritongrad.cumsum, [(2, 40_000)], 1, backward=False),
    step(tritongrad.cummin, [(40_000,)], 0, dtype=f16, backward=False),
    step(lambda x: tritongrad.cumsum(x.t(), 0), [(33, 20_001)], backward=False),
    step(lambda a, b: tritongrad.dist(a.t(), b), [(67, 131), (131, 67)], dtype=bf16),
    step(tritongrad.logcumsumexp, [(9, 1001)], 1, dtype=f64),
    step(_packed(tritongrad.logcumsumexp), [(9, 100)], 1, exclusive=True, tiles={}),
    step(_packed(tritongrad.cumsum), [(2, 40_000)], 1, backward=False, exclusive=True),
    step(tritongrad.linear_scan, [(2, 40_000)] * 2, 1, reverse=True),
    step(tritongrad.linear_scan, [(36,), (3, 70, 36)], 1, dtype=torch.complex64, initial=0.5, tiles={}),
    step(_packed(tritongrad.linear_scan), [(3, 100)] * 2, 1, dtype=torch.complex128, backward=False),
    step(tritongrad.dist, [(99,)] * 2, 0, backward=False),
    step(tritongrad.dist, [(99,)] * 2, inf, tiles={**CUT, "wide_from": 0}),
    step(tritongrad.dist, [(9, 1, 40), (9, 5, 40)], -inf, dtype=f16, dim=-1),
    step(tritongrad.dist, [(99,)] * 2, -1.5, dtype=f64, tiles=CUT),
    step(tritongrad.dist, [(99,)] * 2, 1.5, backward=False),
    step(tritongrad.dist, [(99,)] * 2, 0.5, tiles=CUT),
    step(tritongrad.dist, [(3, 5, 40), (5, 40)], 3, dim=1, tiles=CUT),
    step(tritongrad.cdist, [(40, 24), (50, 24)], 0, backward=False),
    step(tritongrad.pdist, [(40, 24)], 1),
    step(tritongrad.pdist, [(40, 3)], 3, dtype=f16, tiles={"wide_from": 0}),
    step(tritongrad.cdist, [(40, 3), (50, 3)], squared=True, backward=False),
    step(_padded_knn, [(2, 9, 70), (2, 301, 70)], 2, backward=False, tiles={**SEARCH, **AGAIN}),
    step(_padded_knn, [(2, 9, 11), (2, 301, 11)], 2, inf, dtype=f64, backward=False, tiles=SEARCH),
    step(tritongrad.farthest_points, [(40, 36)], 3, dtype=f64, backward=False),
    # Of all the selective scan's variants, this takes the most shared memory.
    step(tritongrad.selective_scan, selective_shapes(1, 4, 9, 256, 1)[:5], dtype=f64, backward=False),
    # Tile axes of 1, along which the compiler turns tensors into scalars.
    step(tritongrad.split, [(5, 1)], 1, 1),
    step(tritongrad.cumsum, [(1,)], 0, backward=False),
    step(tritongrad.dist, [(3, 2048)] * 2, dim=1, backward=False),
    step(tritongrad.dist, [()] * 2),
]


_LARGE = 2048, 8192
COMMON = [
    step(tritongrad.cummax, [_LARGE], 1),
    step(tritongrad.cumsum, [_LARGE], 0, backward=False),
    step(tritongrad.cumprod, [_LARGE], 1),
    step(tritongrad.logcumsumexp, [_LARGE], 0),
    step(tritongrad.linear_scan, [_LARGE] * 2, 1),
    step(_packed(tritongrad.linear_scan), [_LARGE] * 2, 1),
    step(tritongrad.linear_scan, [(512,), (16, 512, 512)], 1, dtype=torch.complex64),
    step(tritongrad.diagonal, [_LARGE]),
    step(tritongrad.split, [(4096, 4099)], [2048, 2048, 3], 1, dtype=bf16),
    step(tritongrad.unbind, [(1 << 16, 64)], 1),
    step(lambda x: tritongrad.strided.contiguous(x.t()), [_LARGE], backward=False),
]
"""They get the benchmarks' tiles. ops/selective/selective_code.py checks the selective scan."""


def _plan_only():
    """From now on calls launch nothing. This gives the list in which their launches are noted."""
    for name, module in list(sys.modules.items()):
        if name.startswith("tritongrad") and hasattr(module, "has_kernels"):
            module.has_kernels = lambda device: True
    log_launches(pytest.MonkeyPatch(), launches := [], run=None)
    return launches


def spilled_bytes(compiled):
    """How much local memory a thread has. Our kernels use it for nothing else."""
    import triton

    with tempfile.NamedTemporaryFile(suffix=".cubin") as binary:
        binary.write(compiled.kernel)
        binary.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary.name], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


def check_spills():
    launches = _plan_only()
    for run in COMMON:
        launches.clear()
        run("cpu")
        assert launches
        for each in launches:
            assert spilled_bytes(compile_for("sm_90", each.variant(True))) == 0, each


def all_variants():
    from tritongrad._ops.distances.reference.problem import Problem
    from tritongrad._ops.scans.kernels import affine, complex_affine, operators

    package = Path(tritongrad.__file__).parent
    kernels = set()
    for path in package.rglob("*.py"):
        if "_kernel(" in path.read_text():
            module = importlib.import_module(".".join(path.relative_to(package.parent).with_suffix("").parts))
            kernels |= {
                name for name, x in vars(module).items() if name.endswith("_kernel") and hasattr(x, "arg_names")
            }
    launches = _plan_only()
    steps = EACH_KERNEL + EACH_OPERATOR
    for run in steps:
        run("cpu")
    # A scan or a distance that has no step of its own is compiled for its example.
    for op in OPS:
        if op not in VIEWS and op.public not in [run.op for run in steps]:
            step(op.public, op.shapes, *op.calls[0])("cpu")

    def seen(constant):
        return {each.kernel.constants[constant] for each in launches if constant in each.kernel.constants}

    exponents = 0, 0.5, 1, 1.5, 2, 3, -3, inf, -inf
    problems = [
        Problem(p, dtype, (), pairs=pairs) for p in exponents for dtype in (f16, f32) for pairs in (False, True)
    ]
    combines = {x for name, x in (vars(operators) | vars(affine)).items() if name.startswith("_combine")}
    combines.add(complex_affine.combine)
    assert {each.kernel.function.__name__ for each in launches} == kernels, kernels
    assert combines <= {op.combine for op in seen("OP")} and len(seen("PHASE")) == 5 and len(seen("INDEX")) == 2
    assert seen("METHOD") == {problem.method for problem in problems} | {"squared"}
    return list(dict.fromkeys(each.variant(at % 5 != 4) for at, each in enumerate(launches)))


def compile_for(target, variant, earlier=None):
    """An `earlier` result for another NVIDIA target lends its IR, which saves the time of Triton's front end."""
    import triton
    from triton.backends.compiler import GPUTarget

    print(target, variant.kernel.__name__, flush=True)
    gpu = GPUTarget("cuda", int(target[3:]), 32) if target.startswith("sm_") else GPUTarget("hip", target, 64)
    if earlier is None:
        compiled = variant.compile(gpu)
    else:
        options = {name: getattr(earlier.metadata, name) for name in ("num_warps", "maxnreg", "enable_fp_fusion")}
        with tempfile.NamedTemporaryFile("w", suffix=".ttir") as source:
            print(earlier.asm["ttir"], file=source, flush=True)
            compiled = triton.compile(source.name, gpu, options)
    assert compiled.kernel and compiled.metadata.shared <= SHARED_KIB[target] << 10, compiled.metadata.shared
    return compiled


def compile_for_nvidia(variants):
    """The consumer cards run code like that for sm_80, so they get each kernel's variant that is largest there."""
    largest = {}
    for variant in variants:
        compiled = compile_for("sm_80", variant, compile_for("sm_90", variant))
        if compiled.metadata.shared > largest.get(variant.kernel, (-1,))[0]:
            largest[variant.kernel] = compiled.metadata.shared, variant, compiled
    for _, variant, compiled in largest.values():
        for target in CONSUMER:
            compile_for(target, variant, compiled)


if __name__ == "__main__":
    if sys.argv[1] == "run":
        for run in EACH_KERNEL:
            with tritongrad.record() as calls:
                run("cuda" if torch.cuda.is_available() else "cpu")
            assert all(call.path == "triton" for call in calls), calls
        if torch.cuda.is_available():
            torch.cuda.synchronize()
    elif sys.argv[1] == "spills":
        check_spills()
    elif sys.argv[1] == "nvidia":
        compile_for_nvidia(all_variants())
    else:
        for variant in all_variants():
            compile_for(sys.argv[1], variant)
    print("done")
