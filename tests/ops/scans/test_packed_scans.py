"""`resets=` and `exclusive=`, against torch's own op on each stretch."""

import itertools
from math import inf, nan

import pytest
import torch
from records import BY_NAME, doubles
from support import BACK, CUT, FLOATS, SERIAL, as_tuple, assert_accurate, thinned
from torch.utils.checkpoint import checkpoint

import tritongrad

UNITS = {"cumsum": 0, "cumprod": 1, "logcumsumexp": -inf}
NAMES = [*UNITS, "cummax", "cummin"]
TILES = {"general": {}, "serial": SERIAL, "chunks": CUT, "look_back": BACK, "torch": {}}


def by_stretches(name, x, dim, *, resets=None, exclusive=False, reverse=False):
    def line(x, flags):
        starts = [at for at, flag in enumerate(flags.tolist()) if flag or at == 0]
        results = []
        for start, piece in zip(starts, x.tensor_split(starts[1:]), strict=True):
            values, *indices = as_tuple(getattr(torch, name)(piece[:-1] if exclusive else piece, 0))
            values = torch.cat([x.new_full((1,), UNITS[name]), values]) if exclusive else values
            results.append([values, *[len(x) - 1 - start - each if reverse else start + each for each in indices]])
        return [torch.cat(each) for each in zip(*results, strict=True)]

    flags = (torch.tensor(False) if resets is None else resets.cpu()).expand(x.shape)
    x, flags = (each.movedim(dim, -1).flip([-1] * reverse) for each in (x, flags))
    lines = map(line, x.reshape(-1, x.shape[-1]), flags.reshape(-1, x.shape[-1]))
    return [torch.stack(each).view(x.shape).flip([-1] * reverse).movedim(-1, dim) for each in zip(*lines, strict=True)]


@pytest.fixture
def path(request, rig, tune):
    tune(**TILES[request.param])
    with tritongrad.routing("never" if request.param == "torch" else "always"):
        yield
    assert bool(rig.work) == (request.param != "torch")


def compare(name, x, dim, graph=False, **options):
    x.requires_grad_()
    (twin,) = doubles([x])
    ours, expected = as_tuple(getattr(tritongrad, name)(x, dim, **options)), by_stretches(name, twin, dim, **options)
    for actual, each in zip(ours, expected, strict=True):
        assert actual.is_contiguous() and actual.dtype in (x.dtype, torch.int64)
        assert_accurate(actual, each)
    grad = torch.randn_like(x)
    (actual,), (wanted,) = (
        torch.autograd.grad(ours[0], x, grad, create_graph=graph),
        torch.autograd.grad(expected[0], twin, grad.cpu().double()),
    )
    assert_accurate(actual, wanted, scale=max(wanted.nan_to_num().abs().max().item(), 1))


_SHAPES = [
    ("general", (3, 9, 2), 1, (3, 9, 2)),
    ("serial", (2, 48), 1, (2, 48)),
    ("serial", (2, 11, 8), 1, (2, 11, 1)),
    ("chunks", (75,), 0, (75,)),
    ("chunks", (19, 4), 0, (19, 4)),
    ("look_back", (2, 128), 1, (128,)),
    ("torch", (2, 13, 3), -2, (13, 1)),
]
_KEYWORDS = [(name, True, False) for name in NAMES] + [(name, each, True) for name in UNITS for each in (False, True)]


@pytest.mark.parametrize(
    "path, shape, dim, mask, name, packed, exclusive, turn",
    thinned([(*a, *b, at) for at, (a, b) in enumerate(itertools.product(_SHAPES, _KEYWORDS))], 12),
    indirect=["path"],
    ids=str,
)
def test_values_and_gradients(path, shape, dim, mask, name, packed, exclusive, turn, rig):
    x = (torch.randn(shape) / 8).exp() * torch.randn(shape).sign() * (torch.rand(shape) > 0.05)
    options = {"exclusive": True} if exclusive else {}
    if packed:
        options["resets"] = torch.rand(mask, device=rig.device) < 2 / shape[dim] ** 0.75
    compare(name, x.to(rig.device, FLOATS[turn // 2 % 4]), dim, reverse=turn % 2 == 1, **options)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name, shape, dim, mask, dtype",
    [
        ("cumsum", (3, 1 << 20), 1, (3, 1 << 20), torch.float32),
        ("cumsum", (3, 1 << 20), 1, (1 << 20,), torch.bfloat16),
        ("cumsum", (1000, 4096), 0, (1000, 4096), torch.bfloat16),
        ("cumsum", (16, 300, 1024), 1, (16, 300, 1), torch.float32),
        ("linear_scan", (2048, 2000), 1, (2048, 2000), torch.float32),
    ],
)
def test_the_tiles_of_large_packed_scans(name, shape, dim, mask, dtype, rig):
    def run(operands):
        result = getattr(tritongrad, name)(*operands, dim, resets=resets)
        return result, *torch.autograd.grad(result, operands, grad.to(result.dtype))

    resets, grad = torch.rand(mask, device=rig.device) < 2e-4, torch.randn(shape, device=rig.device).to(dtype)
    operands = [torch.rand_like(grad, requires_grad=True) for _ in range(1 + (name == "linear_scan"))]
    with tritongrad.routing("never"):
        expected = run([x.detach().double().requires_grad_() for x in operands])
    for actual, each in zip(run(operands), expected, strict=True):
        assert_accurate(actual, each)
    assert rig.work


@pytest.mark.parametrize("name, packed, exclusive", thinned(_KEYWORDS, 2))
def test_second_derivatives(name, packed, exclusive, rig):
    x = torch.randn(2, 5, dtype=torch.float64, device=rig.device)
    x[0, 1] = x[1, 2] = 0
    x[1, 4] *= name != "cumprod"
    resets = torch.tensor([[0, 0, 0, 1, 0], [1, 1, 0, 0, 0]], dtype=torch.bool, device=rig.device)
    options = {**({"exclusive": True} if exclusive else {}), **({"resets": resets} if packed else {})}
    compare(name, x.detach(), 1, graph=True, **options)

    def scan(x):
        return as_tuple(getattr(tritongrad, name)(x, 1, **options))[0].clamp(min=-99)

    for mode in ("always", "never"):
        with tritongrad.routing(mode):
            assert torch.autograd.gradgradcheck(scan, x.detach().requires_grad_(), fast_mode=True)
    assert rig.work


@pytest.mark.parametrize(
    "path, name, exclusive, graph",
    thinned(
        [
            (path, name, exclusive, graph)
            for path, graph in [("general", True), ("chunks", False), ("look_back", False), ("torch", False)]
            for name, packed, exclusive in _KEYWORDS
            if packed
        ],
        4,
    ),
    indirect=["path"],
)
def test_nothing_crosses_a_reset(path, name, exclusive, graph, rig):
    steps = torch.arange(70, device=rig.device)
    resets, middle = (steps == 19) | (steps == 50), (steps >= 19) & (steps < 50)
    values, grad = torch.randn(2, 70, device=rig.device)
    # The last element of a stretch is in no exclusive result.
    unused = middle | (resets.roll(-1) | (steps == 69)) & exclusive

    def run(poison):
        x = values.masked_fill(unused, poison).requires_grad_()
        y = as_tuple(getattr(tritongrad, name)(x, 0, resets=resets, **({"exclusive": True} if exclusive else {})))[0]
        return torch.stack([y, *torch.autograd.grad(y, x, grad.masked_fill(middle, poison), create_graph=graph)])[
            :, ~middle
        ]

    clean = run(0.5)
    for poison in (nan, inf):
        torch.testing.assert_close(run(poison), clean)


@pytest.mark.parametrize("path", ["general", "torch"], indirect=True)
def test_a_rays_transmittance_behind_an_opaque_sample(path, rig):
    x = torch.tensor([[0.5, 0.0, 0.25, 0.5], [0.0, 0.0, 0.5, 0.0]], device=rig.device)
    compare("cumprod", x, 1, exclusive=True)


@pytest.mark.parametrize("path", ["general", "torch"], indirect=True)
def test_masked_elements_get_no_gradient(path, rig):
    x = torch.tensor([-inf, -inf, 1, -inf, 2, 0], device=rig.device, requires_grad=True)
    y = tritongrad.logcumsumexp(x, 0, exclusive=True, resets=torch.arange(6, device=rig.device) == 3)
    assert y.tolist() == [-inf, -inf, -inf, -inf, -inf, 2]
    assert torch.autograd.grad(y.sum(), x)[0].tolist() == [0, 0, 0, 0, 1, 0]


@pytest.mark.parametrize("path", thinned(["serial", "chunks", "look_back"], 1), indirect=True)
def test_sums_keep_their_order_within_a_stretch(path, rig):
    x = torch.rand(200, device=rig.device) ** 8 * (torch.rand(200, device=rig.device) < 0.7)
    resets = torch.arange(200, device=rig.device) % 83 == 5
    steps = tritongrad.cumsum(x, 0, resets=resets).diff()[~resets[1:]]
    assert (steps >= 0).all() and not steps[x[1:][~resets[1:]] == 0].any()


@pytest.mark.parametrize("dtype", [torch.int32, torch.bool], ids=str)
@pytest.mark.parametrize("name", ["cumsum", "cumprod", "cummax", "cummin"])
def test_integers(name, dtype, rig):
    x, resets = torch.randint(-3, 3, (3, 9)).to(dtype), torch.rand(3, 9) < 0.3
    for mode in ("always", "never"):
        with tritongrad.routing(mode):
            ours = getattr(tritongrad, name)(x.to(rig.device), 1, resets=resets.to(rig.device))
        torch.testing.assert_close(list(as_tuple(ours)), by_stretches(name, x, 1, resets=resets), check_device=False)
    if name in UNITS:
        ours = getattr(tritongrad, name)(x.to(rig.device), 1, exclusive=True)
        torch.testing.assert_close(ours.cpu(), by_stretches(name, x.long(), 1, exclusive=True)[0])


@pytest.mark.parametrize("name", UNITS)
def test_scalars_and_empty_inputs(name, rig):
    for mode, shape in itertools.product(("always", "never"), ((), (0,), (3, 0), (0, 3))):
        x = torch.full(shape, 2.0, device=rig.device, requires_grad=True)
        with tritongrad.routing(mode):
            y = getattr(tritongrad, name)(x, 0, exclusive=True, resets=x > 0)
        torch.testing.assert_close((y, *torch.autograd.grad(y.sum(), x)), (torch.full_like(x, UNITS[name]), x * 0))


@pytest.mark.parametrize("name", thinned(NAMES, 1))
def test_functions_modules_and_checkpoints(name, rig):
    x, resets = torch.randn(3, 6, device=rig.device, requires_grad=True), torch.rand(6, device=rig.device) < 0.4
    options, function = {"exclusive": True} if name in UNITS else {}, BY_NAME[name].function
    module = getattr(tritongrad.nn, function)(1, **options)

    def recomputed(x):
        return checkpoint(module, x, resets, use_reentrant=False)

    (twin,) = doubles([x])
    expected = by_stretches(name, twin, 1, resets=resets, **options)[0]
    (wanted,) = torch.autograd.grad(expected.exp().sum(), twin)
    for run in (recomputed, lambda x: getattr(tritongrad, function).apply(x, 1, resets=resets, **options)):
        y = as_tuple(run(x))[0]
        with tritongrad.routing("never"):  # a checkpoint then recomputes with torch's ops
            assert_accurate(torch.autograd.grad(y.exp().sum(), x)[0], wanted, slack=4)
    assert rig.work


@pytest.mark.parametrize("name", NAMES)
def test_errors(name, rig):
    op, x = getattr(tritongrad, name), torch.ones(3, 4, device=rig.device, requires_grad=True)
    mask = x > 0
    for resets, error, message in [
        (mask.int(), RuntimeError, "bool"),
        (mask[:2], RuntimeError, "broadcast"),
        (mask[None], RuntimeError, "broadcast"),
        (mask.to("meta"), RuntimeError, "same device"),
        (True, TypeError, "must be a tensor"),
    ]:
        with pytest.raises(error, match=f"{name}.*resets.*{message}"):
            op(x, 1, resets=resets)
    with pytest.raises(IndexError):
        op(x, 2, resets=mask)
    with pytest.raises(TypeError, match="resets"):
        op(x, 1, resets=mask, out=x)
    assert not rig.work
