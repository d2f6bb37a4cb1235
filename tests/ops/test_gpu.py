"""What only a GPU can show: the default tiles on real sizes, huge offsets, streams, determinism and memory errors."""

import itertools
import shutil
from math import inf

import every_kernel
import pytest
import torch
from numpy import s_
from records import BY_NAME, Sample, check
from support import as_tuple, assert_accurate, assert_same_bits, name_of, reached, run_python

import tritongrad

pytestmark = pytest.mark.gpu
f16, bf16, f32, f64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
S = Sample

# At p = inf the inputs are half types, whose differences tie in fp32 exactly where they do in float64.
REAL_SIZES = [
    ("diagonal", bf16, S((8, 512, 520), 3, 1, 2)),
    ("diagonal", f32, S((301, 7, 403), -5, 0, 2)),
    ("slice", f16, S((1000, 2001), 1, 7, -9, 3)),
    ("narrow", bf16, S((64, 96, 512), 1, 32, 40)),
    ("select", f32, S((64, 100, 256), 1, 17)),
    ("index", f32, S((16, 32, 64, 64), s_[1:, ::2, ..., 4:60])),
    ("views", bf16, S((512, 2048), s_[:, :1024], s_[:, 512:], s_[3])),
    ("split", bf16, S((70000, 48), 16, 1)),
    ("split_with_sizes", f32, S((33, 1001, 31), [1, 500, 0, 500], 1)),
    ("chunk", f16, S((1024, 3072), 3, -1)),
    ("unbind", bf16, S((20001, 33), 1, reaches="interleave")),
    ("unbind", f16, S((30001, 5), 1, reaches="join")),
    ("unbind", f32, S((16, 200, 512), 1)),
    ("tensor_split", f32, S((3001, 500), [1000, 900, 2500])),
    ("diagonal_backward", f32, S((1024,), (1024, 1024), 0, 0, 1)),
    ("cummax", bf16, S((1040, 2048), 1, reaches="rows")),
    ("cummax", f32, S((400000, 3, 2), 1, reaches="columns")),
    ("cummax", f32, S((2_000_003,), 0, reaches="look_back")),
    ("cummin", f16, S((70000, 33), 1, reverse=True, reaches="rows")),
    ("cummin", bf16, S((600, 24, 256), 1, reaches="columns")),
    ("cummin", f32, S((40000, 24), 0, reverse=True, reaches="chunks")),
    ("cumsum", f32, S((1025, 2049), 1, reaches="rows")),
    ("cumsum", f64, S((700, 50, 65), 1, reaches="columns")),
    ("cumsum", bf16, S((2, 1 << 20), 1, reaches="look_back")),
    ("cumprod", f32, S((1040, 2048), 1, reaches="rows")),
    ("cumprod", bf16, S((600, 24, 256), 1, reverse=True, reaches="columns")),
    ("cumprod", f32, S((500_001,), 0, reaches="look_back")),
    ("logcumsumexp", bf16, S((1040, 2048), 1, reaches="rows")),
    ("logcumsumexp", f32, S((600, 24, 256), 1, reaches="columns")),
    ("logcumsumexp", f32, S((3, 300_000), 1, reverse=True, reaches="look_back")),
    ("cummaxmin_backward", bf16, S([(1024, 2048)] * 3, 1)),
    ("dist", bf16, S([(1 << 22,)] * 2, reaches="split")),
    ("dist", f32, S([(2048, 1024), (1024,)], 3, reaches="split")),
    ("dist", f16, S([(1001, 1003), (1001, 1)], inf, reaches="split")),
    ("dist", f32, S([(64, 1, 500), (64, 100, 500)], 1, dim=-1)),
    ("dist", f32, S([(70000, 6), (70000, 6)], -1.5, dim=1)),
    ("cdist", f32, S([(300, 64), (260, 64)], 1, reaches="outer")),
    ("cdist", bf16, S([(4, 200, 3), (4, 333, 3)], 2, reaches="outer")),
    ("cdist", f16, S([(130, 37), (90, 37)], inf, reaches="outer")),
    ("cdist", bf16, S([(2, 1001, 200), (900, 200)], 2, reaches="distance distance_gradient")),
    ("cdist", f16, S([(2100, 132), (1000, 132)], 2, reaches="distance splits")),
    ("pdist", f32, S((300, 40), 2, reaches="outer")),
    ("pdist", bf16, S((129, 33), 0.5, reaches="outer")),
]


def _label(value):
    return name_of(value) or ("x".join(map(str, value.shapes[0])) if isinstance(value, Sample) else None)


def _training_step(record, sample, operands, incoming=None):
    outputs = as_tuple(sample(record.op, operands))
    losses = [output for output in outputs if output.requires_grad]
    incoming = incoming or [record.incoming(output) for output in losses]
    return [*outputs, *(torch.autograd.grad(losses, operands, incoming) if losses else ())], incoming


@pytest.mark.parametrize("name, dtype, sample", REAL_SIZES, ids=_label)
def test_real_sizes_are_accurate_and_repeat_bit_for_bit(name, dtype, sample, rig):
    record = BY_NAME[name]
    operands = record.operands(sample, dtype, rig.device)
    check(record, sample, operands, rig, slack=8)
    first, incoming = _training_step(record, sample, operands)
    for _ in range(20):
        assert all(map(torch.equal, first, _training_step(record, sample, operands, incoming)[0]))


@pytest.mark.parametrize("name", ["diagonal", "split", "cummax", "logcumsumexp", "dist", "cdist"])
def test_a_side_stream_with_no_host_synchronisation(name, rig):
    record = BY_NAME[name]
    dtype, sample = next(case[1:] for case in REAL_SIZES if case[0] == name)
    operands = record.operands(sample, dtype, rig.device)
    expected, incoming = _training_step(record, sample, operands)
    late = [torch.zeros_like(x) for x in (*operands, *incoming)]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # a kernel on any other stream would run before the copies, and see zeros
        for target, source in zip(late, (*operands, *incoming), strict=True):
            target.copy_(source.detach())
        leaves = [x.requires_grad_() for x in late[: len(operands)]]
        torch.cuda.set_sync_debug_mode("error")
        try:
            found, _ = _training_step(record, sample, leaves, late[len(operands) :])
        finally:
            torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    for each, wanted in zip(found, expected, strict=True):
        assert_same_bits(each, wanted)


@pytest.mark.parametrize("name, dtype", [("cumsum", f32), ("cummax", f64), ("logcumsumexp", f32)], ids=name_of)
def test_one_pass_gives_the_same_bits_beside_a_busy_stream_and_in_a_graph(name, dtype, rig):
    """The other work takes multiprocessors away, so programs start late, unevenly and only a few at a time."""
    record, sample = BY_NAME[name], S((3, 2_500_000), 1, reaches="look_back")
    operands = record.operands(sample, dtype, rig.device)
    check(record, sample, operands, rig, slack=8)
    busy, side, square = torch.cuda.Stream(priority=-1), torch.cuda.Stream(), torch.randn(4096, 4096, device=rig.device)
    torch.cuda.synchronize()

    def step(incoming=None):
        results, incoming = _training_step(record, sample, [x.detach().requires_grad_() for x in operands], incoming)
        return [each.detach() for each in results], incoming

    with torch.cuda.stream(side):
        expected, incoming = step()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side):
            replayed, _ = step(incoming)
        for turn in range(10):
            with torch.cuda.stream(busy):
                for _ in range(2):
                    square @ square, square.sin()
                step(incoming)
            for each in replayed:
                each.zero_()
            graph.replay()
            for found in (replayed, step(incoming)[0]):
                assert all(map(torch.equal, found, expected)), turn
    torch.cuda.synchronize()


@pytest.mark.parametrize("first", [True, False])
def test_dist_takes_a_scalar_from_the_host(first, rig):
    x, scalar = torch.randn(3, 4, device=rig.device, requires_grad=True), torch.tensor(0.5)
    check(BY_NAME["dist"], S([]), [scalar, x] if first else [x, scalar], rig)
    with pytest.raises(RuntimeError, match="device"):
        tritongrad.dist(x, torch.ones(4))


def _huge_strides(rig):
    arena, starts = (
        torch.empty_strided(((1 << 31) + (1 << 16),), (1,), dtype=bf16, device=rig.device),
        itertools.count(),
    )

    def scattered(x):
        """`x` with its first and last rows 2^31 elements apart."""
        if x.ndim == 0:
            return x
        strides = (1 << 31) // (len(x) - 1) + 8, *x.contiguous().stride()[1:]
        return arena.data.as_strided(x.shape, strides, 64 * next(starts)).copy_(x.detach())

    for name in ("diagonal", "split", "tensor_split", "cummax", "cumprod", "dist", "cdist"):
        record = BY_NAME[name]
        sample = S(record.samples[0].shapes, *record.samples[0].args)
        operands = [scattered(x).requires_grad_() for x in record.operands(sample, bf16, rig.device)]
        check(record, sample, operands, rig, lay=scattered)
        assert "wide" in reached(rig.work)


def _blocks(side):
    return [slice(start, start + 1024) for start in range(0, side, 1024)]


def _huge_views(x):
    side = len(x)
    incoming = torch.randn(side, dtype=bf16, device=x.device)
    (grad,) = torch.autograd.grad(tritongrad.diagonal(x), x, incoming)
    assert torch.equal(grad.diagonal(), incoming)
    grad.diagonal().zero_()
    assert not any(grad[rows].any() for rows in _blocks(side))
    del grad

    (grad,) = torch.autograd.grad(tritongrad.split(x, [6, side - 6], 1)[1], x, x.detach()[:, 6:])
    assert not grad[:, :6].any() and all(torch.equal(grad[rows, 6:], x[rows, 6:]) for rows in _blocks(side))
    del grad

    packed = tritongrad.strided.contiguous(x.detach().t())
    assert all(torch.equal(packed[rows], x.detach().t()[rows]) for rows in _blocks(side))
    tritongrad.strided.fill(packed, 3)
    assert all((packed[rows] == 3).all() for rows in _blocks(side))


def _huge_scan(x, dim):
    values = tritongrad.cummax(x, dim, return_indices=False)
    (grad,) = torch.autograd.grad(values, x, x.detach())
    for start in (0, len(x) - 8):
        lines = x.detach().narrow(1 - dim, start, 8).cpu().double().requires_grad_()
        expected = lines.cummax(dim).values
        expected.backward(lines.detach())
        assert_accurate(values.narrow(1 - dim, start, 8), expected, exact=True)
        assert_accurate(grad.narrow(1 - dim, start, 8), lines.grad, slack=8)


def _huge_line(x):
    line = torch.zeros_like(x).view(-1)
    line[[5, len(line) // 2, -3]] = 1
    sums = tritongrad.cumsum(line, 0)
    assert sums[[4, 5, len(line) // 2 - 1, len(line) // 2, -4, -3, -1]].tolist() == [0, 1, 1, 2, 2, 3, 3]


def _huge_dist(x):
    row = torch.randn(len(x), dtype=bf16, device=x.device, requires_grad=True)
    result = tritongrad.dist(x, row)
    grad, row_grad = torch.autograd.grad(result, (x, row))

    def difference(rows):
        return x.detach()[rows].double() - row.detach().double()

    norm = sum(difference(rows).square().sum() for rows in _blocks(len(x))).sqrt()
    assert_accurate(result, norm)
    assert_accurate(row_grad, -sum(difference(rows).sum(0) for rows in _blocks(len(x))) / norm, slack=8)
    for rows in (s_[:8], s_[-8:]):
        assert_accurate(grad[rows], difference(rows) / norm, slack=8)


def test_offsets_past_2_to_the_31(rig, side=46342):
    """One test, so that the parts never hold their memory at once. The peak is 15 GB."""
    if torch.cuda.mem_get_info()[0] < 20e9:
        pytest.skip("needs 20 GB of free GPU memory")
    try:
        _huge_strides(rig)
        torch.cuda.empty_cache()
        x = torch.randn(side, side, dtype=bf16, device=rig.device, requires_grad=True)
        for part in (_huge_views, lambda x: _huge_scan(x, 0), lambda x: _huge_scan(x, 1), _huge_line, _huge_dist):
            rig.work.clear()
            part(x)
            assert "wide" in reached(rig.work)
            torch.cuda.empty_cache()
        del x
    finally:
        torch.cuda.empty_cache()


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
def test_no_access_out_of_bounds():
    sanitizer = ("compute-sanitizer", "--tool", "memcheck", "--error-exitcode", "1", "--report-api-errors", "no")
    # With torch's cache off each tensor is an allocation of its own, so that its bounds are known.
    output = run_python(every_kernel.__file__, "run", before=sanitizer, PYTORCH_NO_CUDA_MEMORY_CACHING="1")
    assert "done" in output and "ERROR SUMMARY: 0 errors" in output
