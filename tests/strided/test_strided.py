"""The three primitives on each backend, and the registry."""

import itertools
import math

import pytest
import torch
from support import LAYOUTS, NumPyBackend, assert_same_bits, log_launches, name_of, reached, thinned

import tritongrad
from tritongrad.strided import Backend, contiguous, fill, register_backend, strided_copy

BACKENDS = ["triton", "portable", "numpy"]
every_backend = pytest.mark.parametrize("backend", BACKENDS)

DTYPES = [torch.bool, torch.int8, torch.bfloat16, torch.float16, torch.float32, torch.int64, torch.float64]
DTYPES += [torch.complex64, torch.complex128]
SHAPES = [(), (1,), (37,), (8, 16), (5, 7), (4, 1, 8), (2, 3, 2, 4), (2, 2, 3, 1, 2, 2), (2,) * 7]
WRITABLE = list(LAYOUTS)[:-2]
TILES = [{}, {"max_tile": 64}, {"max_tile": 16, "wide_from": 0}]


def sweep(*axes, few):
    """The product of `axes`, each case with its own dtype and tiles, for each backend."""
    cases = [
        (*case, DTYPES[(at + at // len(DTYPES)) % len(DTYPES)], TILES[at // 2 % 3])
        for at, case in enumerate(itertools.product(*axes))
    ]
    chosen = [
        (backend, case) for backend in BACKENDS for case in (thinned(cases, few) if backend == "triton" else cases)
    ]
    return [pytest.param(backend, *case, id="-".join(map(str, (backend, *case[:-1])))) for backend, case in chosen]


def random(shape, dtype, rig, layout="dense"):
    x = torch.randn(shape, dtype=torch.complex128) * 40
    x = x.real > 0 if dtype == torch.bool else (x if dtype.is_complex else x.real).to(dtype)
    return LAYOUTS[layout](x.to(rig.device))


def memory(x):
    """Every byte of the storage, the gaps between elements included."""
    return torch.tensor([], dtype=torch.uint8, device=x.device).set_(x.untyped_storage())


def clone_with_gaps(x):
    return memory(x).clone().view(x.dtype).as_strided(x.shape, x.stride(), x.storage_offset())


@pytest.mark.parametrize("backend, shape, layout, dtype, tiles", sweep(SHAPES, WRITABLE, few=8))
def test_fill(shape, layout, dtype, tiles, rig, tune):
    tune(**tiles)
    dst = random(shape, dtype, rig, layout)
    for value in (0, 3, True, *((-0.0, -1.7, math.inf) if dtype.is_floating_point else (2 - 1j,) * dtype.is_complex)):
        expected = clone_with_gaps(dst).fill_(value)
        assert fill(dst, value) is dst
        assert torch.equal(memory(dst), memory(expected))
    assert rig.work


@pytest.mark.parametrize("backend, shape, layouts, dtype, tiles", sweep(SHAPES, range(len(LAYOUTS)), few=12))
def test_strided_copy(shape, layouts, dtype, tiles, rig, tune):
    tune(**tiles)
    dst = random(shape, dtype, rig, WRITABLE[(layouts + len(shape)) % len(WRITABLE)])
    src = random(shape, dtype, rig, list(LAYOUTS)[layouts])
    kept = memory(src).clone()
    for accumulate in (True, False):
        expected = clone_with_gaps(dst).add_(src) if accumulate else clone_with_gaps(dst).copy_(src)
        assert strided_copy(dst, src, accumulate) is dst
        assert torch.equal(memory(dst), memory(expected))
    assert torch.equal(memory(src), kept) and rig.work


@pytest.mark.parametrize("backend, order, dtype, tiles", sweep(itertools.permutations(range(4)), few=5))
def test_contiguous(order, dtype, tiles, rig, tune):
    tune(**tiles)
    src = random((2, 8, 3, 4), dtype, rig).permute(order)
    packed = contiguous(src)
    assert packed.is_contiguous() and (packed is src) == src.is_contiguous() == (not rig.work)
    assert_same_bits(packed, src)


@every_backend
def test_contiguous_is_differentiable(rig):
    x = torch.randn(3, 4, dtype=torch.float64, device=rig.device, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: contiguous(x.t()), x) and rig.work
    assert torch.autograd.gradgradcheck(lambda x: contiguous(x.t()), x)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.uint16], ids=name_of)
def test_types_with_no_arithmetic_are_moved(dtype, rig):
    src = torch.arange(12, device=rig.device).to(dtype).view(3, 4).t()
    assert_same_bits(contiguous(src), src)
    assert fill(src, 2).float().unique().tolist() == [2] and {"copy", "fill"} <= reached(rig.work)


@every_backend
def test_empty_tensors(rig):
    dst = torch.ones(3, 4, device=rig.device)
    strided_copy(fill(dst[:, 2:2], 7), torch.ones(3, 0, device=rig.device), True)
    assert dst.unique().tolist() == [1] and contiguous(dst[:0].t()).shape == (4, 0)


@every_backend
@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize(
    "pair", [lambda x: (x[1:], x[:-1]), lambda x: (x[:-1], x[1:]), lambda x: (x, x.t()), lambda x: (x, x)]
)
def test_a_source_that_overlaps_the_destination_is_read_first(pair, accumulate, rig, tune):
    tune(max_tile=16)
    x = random((8, 8), torch.float32, rig)
    dst, src = pair(x)
    expected = dst + src if accumulate else src.clone()
    assert torch.equal(strided_copy(dst, src, accumulate), expected) and rig.work


@every_backend
def test_self_overlap_is_judged_exactly(rig, monkeypatch):
    log_launches(monkeypatch, [], run=None)
    x = torch.zeros(64, device=rig.device)
    for strides in itertools.product(range(7), repeat=3):
        offsets = torch.arange(64).as_strided((2, 3, 2), strides)
        if offsets.unique().numel() == 12:
            assert fill(x.as_strided((2, 3, 2), strides), 0) is not None
        else:
            with pytest.raises(RuntimeError, match="single memory location"):
                fill(x.as_strided((2, 3, 2), strides), 1)
    assert not x.any()


@every_backend
@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda x: strided_copy(x, x.new_ones(4)), RuntimeError, "shape"),
        (lambda x: strided_copy(x, x.double() + 1), RuntimeError, "dtype"),
        (lambda x: strided_copy(x, x.to("meta")), RuntimeError, "device"),
        (lambda x: strided_copy(x[:1].expand(3, 4), x + 1), RuntimeError, "single memory location"),
        (lambda x: strided_copy(x.view(-1).unfold(0, 3, 2), x.new_ones(5, 3)), RuntimeError, "single memory location"),
        (lambda x: strided_copy(x, (x + 1).to_sparse()), RuntimeError, "strided"),
        (lambda x: strided_copy(x, 1.0), TypeError, "Tensor"),
        (lambda x: fill(x, "1"), TypeError, "number"),
        (lambda x: fill([0.0], 1), TypeError, "Tensor"),
        (lambda x: contiguous(x.to_sparse()), RuntimeError, "strided"),
    ],
)
def test_errors_write_nothing(call, error, message, rig):
    x = torch.zeros(3, 4, device=rig.device)
    with pytest.raises(error, match=message):
        call(x)
    assert not x.any() and not rig.work and x._version == 0


@pytest.mark.parametrize("dtype, value", [(torch.int8, 300), (torch.float32, 1j), (torch.int32, math.nan)])
def test_a_value_that_does_not_fit_is_refused(dtype, value, rig):
    x = torch.zeros(3, dtype=dtype, device=rig.device)
    with pytest.raises(RuntimeError, match="overflow"):
        fill(x, value)
    assert not x.any() and not rig.work


_WRITES = [lambda x: fill(x, 2), lambda x: strided_copy(x, torch.ones_like(x), True)]


@every_backend
@pytest.mark.parametrize("write", _WRITES)
def test_autograd_notices_a_write(write, rig):
    x, weight = torch.ones(4, device=rig.device), torch.ones(4, device=rig.device, requires_grad=True)
    loss = (x * weight).sum()
    write(x[:])
    assert rig.work
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@every_backend
@pytest.mark.parametrize("write", _WRITES)
def test_writes_that_torch_refuses(write, rig):
    with pytest.raises(RuntimeError, match="leaf Variable"):
        write(torch.ones(4, device=rig.device, requires_grad=True))
    with torch.inference_mode():
        frozen = write(torch.ones(4, device=rig.device))
    with pytest.raises(RuntimeError, match="inference tensor"):
        write(frozen)
    assert frozen.tolist() == [2] * 4


@every_backend
def test_a_write_that_needs_a_gradient_is_recorded(rig):
    src = torch.ones(2, device=rig.device, requires_grad=True)
    dst = torch.zeros(4, device=rig.device)
    strided_copy(dst[::2], src)
    (dst * torch.arange(4, device=rig.device)).sum().backward()
    assert src.grad.tolist() == [0, 2]


@every_backend
def test_lazy_conjugates_are_resolved(rig):
    src = random((3, 4), torch.complex64, rig).t().conj()
    assert torch.equal(contiguous(src), src)
    assert torch.equal(strided_copy(torch.empty_like(src.real), src.imag), src.imag)
    assert fill(src, 1j).resolve_conj()[0, 0].item() == 1j


def test_register_backend_replaces_and_restores():
    def path():
        with tritongrad.record() as calls:
            tritongrad.Select.apply(torch.ones(2, requires_grad=True), 0, 0)
        return calls[0].path

    default, backend = path(), NumPyBackend()
    assert register_backend("cpu", backend) is None
    try:
        assert path() == "NumPyBackend"
    finally:
        assert register_backend("cpu", None) is backend
    assert path() == default


def test_register_backend_checks_its_arguments():
    class Incomplete(Backend):
        def fill(self, dst, value): ...

    with pytest.raises(TypeError, match="abstract"):
        Incomplete()
    with pytest.raises(TypeError, match="instance of Backend"):
        register_backend("cpu", NumPyBackend)
    with pytest.raises(ValueError, match="without an index"):
        register_backend("cuda:0", NumPyBackend())
    with pytest.raises(RuntimeError, match="device type"):
        register_backend("abacus", NumPyBackend())
