"""The kernels compile for real GPUs, new shapes compile nothing, and the interpreter's checks catch what they claim."""

import every_kernel
import pytest
import torch
import triton
import triton.language as tl
from support import FEW, log_launches, run_python

import tritongrad
from tritongrad._core import compiler
from tritongrad._core.tiles import below, load


@pytest.mark.skipif(FEW, reason="the other tests compile the kernels for this GPU, and the targets need none")
@pytest.mark.parametrize("target", ["nvidia", "gfx942"])
def test_every_kernel_compiles_ahead_of_time(target):
    """A warning from the compiler fails too: users would see it."""
    output = run_python("-W", "error", every_kernel.__file__, target, TRITON_INTERPRET=None)
    print("Triton", triton.__version__)
    assert output.endswith("done\n")


@pytest.mark.skipif(FEW, reason="it needs no GPU")
def test_the_common_variants_spill_no_registers():
    assert run_python(every_kernel.__file__, "spills", TRITON_INTERPRET=None).endswith("done\n")


@pytest.mark.parametrize(
    "op, arguments, seen, new",
    [
        (tritongrad.diagonal, (1,), [(512, 1024)], [(768, 1040)]),
        (tritongrad.narrow, (1, 16, 64), [(1001, 203)], [(777, 305)]),
        (tritongrad.diagonal, (), [(1024, 1024)], [(1280, 1024)]),
        (tritongrad.chunk, (2, 1), [(128, 8192)], [(150, 12288)]),
        (tritongrad.cummax, (1,), [(1024, 4096)], [(1100, 5104)]),
        (tritongrad.cumprod, (1,), [(1025, 4095)], [(1111, 4093)]),
        (tritongrad.cumsum, (1,), [(800, 32, 256)], [(700, 30, 512)]),
        (tritongrad.logcumsumexp, (0,), [(4_000_000,)], [(4_100_000,)]),
        (tritongrad.dist, (3,), [(1 << 22,)] * 2, [(2000, 2512)] * 2),
        (tritongrad.cdist, (1,), [(512, 64), (768, 64)], [(640, 96), (896, 96)]),
        (tritongrad.pdist, (1,), [(512, 64)], [(640, 96)]),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_new_shape_compiles_nothing(op, arguments, seen, new, device, tune, monkeypatch):
    variants = []
    for shapes in (seen, new):
        log_launches(monkeypatch, launches := [], run=None)
        every_kernel.step(op, shapes, *arguments)(device)
        variants.append({launch.variant(True) for launch in launches})
    assert variants[0] and variants[1] == variants[0]


@triton.jit
def _claims(ptrs, start, stride, count, VECTOR: tl.constexpr, RUN: tl.constexpr):
    index = tl.arange(0, 8)
    tl.store(ptrs[1] + index, load(ptrs[0], start + index * stride, below(index, count, RUN), None, 0, VECTOR, True))


@pytest.mark.skipif(not compiler.interpreting(), reason="checks the interpreter")
@pytest.mark.parametrize(
    "start, stride, count, vector, run, complaint",
    [
        (4, 1, 4, 4, 4, None),
        (1, 2, 7, 1, 1, None),
        (2, 1, 8, 4, 4, "not aligned"),
        (1, 1, 8, 2, 2, "not aligned"),
        (0, 2, 8, 2, 2, "not consecutive"),
        (0, 0, 8, 2, 2, "not consecutive"),
        (0, 2, 0, 2, 2, "not consecutive"),
        (1, 1, 0, 2, 2, "not aligned"),
        (0, 1, 8, 16, 1, "longer than its axis"),
        (0, 1, 6, 4, 2, "mask changes"),
        (0, 1, 6, 1, 4, "claimed constant"),
        (9, 1, 8, 1, 1, "leaves its tensor"),
        (-1, 1, 8, 1, 1, "leaves its tensor"),
    ],
)
def test_the_interpreter_catches_false_hints(start, stride, count, vector, run, complaint):
    source, target = torch.arange(-4.0, 20)[4:20], torch.zeros(8)
    arguments = (source, target), start, stride, count, vector, run
    if complaint:
        with pytest.raises(triton.TritonError, match=complaint):
            _claims[(1,)](*arguments)
    else:
        _claims[(1,)](*arguments)
        assert torch.equal(target[:count], source[start::stride][:count]) and target[count:].isnan().all()
