"""What only selective_scan has. Its record covers the rest."""

import itertools
import math
from pathlib import Path

import pytest
import torch
from records import doubles, selective_loop
from selective_code import plans_for
from support import CHUNKED, FEW, LAYOUTS, assert_accurate, assert_same_bits, reached, run_python
from torch.utils.checkpoint import checkpoint

import tritongrad
from tritongrad._ops.selective import reference
from tritongrad._ops.selective.api import SelectiveScan

f16, bf16, f32, f64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
OVER_TIME = "u", "delta", "B", "C", "z"
own_variants = pytest.mark.skipif(FEW, reason="each case compiles kernels of its own")


def operands(device, batch=1, channels=4, length=11, n=3, *, B=(), C=(), dtype=f32, without=(), initial=True):
    """Leaves by name. B and C are a tuple of any groups, or None for one value for each channel and state."""
    real, steps = f64 if dtype == f64 else f32, (batch, channels, length)
    weights = [(channels, n) if groups is None else (batch, *groups, n, length) for groups in (B, C)]
    shapes = {"u": steps, "delta": steps, "A": (channels, n), "B": weights[0], "C": weights[1], "D": (channels,)}
    shapes |= {"z": steps, "delta_bias": (channels,)} | ({"initial": (batch, channels, n)} if initial else {})
    values = {name: torch.randn(shape, dtype=f64) for name, shape in shapes.items() if name not in without}
    values["A"], values["delta"] = -values["A"].exp(), values["delta"].abs() / 2
    return {
        name: x.to(device, dtype if name in OVER_TIME and x.ndim > 2 else real).requires_grad_()
        for name, x in values.items()
    }


def step(function, given, use=(0, 1), **options):
    """The result and the last state, and the gradients of a fixed loss on those in `use`."""
    outputs = function(**given, return_last_state=True, **options)
    generator = torch.Generator().manual_seed(1)
    incoming = [(torch.randn(y.shape, generator=generator) * 8).round().to(y) / 8 for y in outputs]
    grads = [[each[at] for at in use] for each in (outputs, incoming)]
    return [*outputs, *torch.autograd.grad(grads[0], list(given.values()), grads[1], materialize_grads=True)]


def exactly(given, **options):
    options = {name: x.cpu() if torch.is_tensor(x) else x for name, x in options.items()}
    return step(selective_loop, dict(zip(given, doubles(given.values()), strict=True)), **options)


def assert_as_the_loop(given, function=tritongrad.selective_scan, **options):
    results = step(function, given, **options)
    assert [x.dtype for x in results[2:]] == [x.dtype for x in given.values()] and results[0].dtype == given["u"].dtype
    for actual, expected in zip(results, exactly(given, **options), strict=True):
        assert_accurate(actual, expected)
    return results


@pytest.fixture(params=["kernels", "reference"])
def path(request, rig, tune, monkeypatch):
    """The device. Small inputs span several chunks and segments, or blocks."""
    tune(**CHUNKED)
    monkeypatch.setattr(reference, "BLOCK", 1)
    with tritongrad.routing("always" if request.param == "kernels" else "never"):
        yield rig.device
    assert bool(rig.work) == (request.param == "kernels")


@own_variants
@pytest.mark.parametrize("B, C", [((), None), (None, (2,)), (None, None), ((2,), (3,)), ((6,), ())], ids=str)
def test_every_shape_of_b_and_c(B, C, path):
    assert_as_the_loop(operands(path, 1 + (B is None), 6, 7, B=B, C=C), delta_softplus=True)


@own_variants
@pytest.mark.parametrize("without", [("D",), ("z", "initial"), ("D", "z", "delta_bias", "initial")], ids=str)
def test_optional_operands(without, path):
    assert_as_the_loop(operands(path, n=2, without=without), delta_softplus=len(without) < 3, reverse=len(without) == 2)


@own_variants
@pytest.mark.parametrize("n, length", [(1, 1), (16, 17), (17, 3)], ids=str)
def test_real_rings_and_chunks(n, length, rig):
    assert_as_the_loop(operands(rig.device, 1, 130 if n == 1 else 35, length, n), delta_softplus=True)
    assert {"forward", "backward"} <= reached(rig.work)


def test_the_most_states_have_kernels_and_more_do_not(rig):
    for n, path in [(256, "triton"), (257, "torch")]:
        given = {name: x.detach() for name, x in operands(rig.device, 1, 2, 2, n).items()}
        with tritongrad.record() as calls:
            out = tritongrad.selective_scan(**given, delta_softplus=True)
        assert [call.path for call in calls] == [path]
        assert_accurate(out, selective_loop(*doubles(list(given.values())[:8]), True, initial=given["initial"].cpu()))


@own_variants
@pytest.mark.parametrize("dtypes", [(bf16, f32, bf16, f32), (f16, bf16, f32, f16), (f32, f32, f64, bf16)], ids=str)
def test_dtypes_mix(dtypes, path):
    given = operands(path, length=8, n=2)
    for name, dtype in zip(("u", "delta", "B", "A"), dtypes, strict=True):
        given[name] = given[name].detach().to(dtype).requires_grad_()
    assert assert_as_the_loop(given, delta_softplus=True)[1].dtype == (f64 if f64 in dtypes else f32)


@own_variants
def test_autocast_changes_nothing(path):
    given = operands(path, n=2, dtype=bf16)
    plain = step(tritongrad.selective_scan, given, delta_softplus=True)
    with torch.autocast(path.type, bf16):
        for actual, expected in zip(step(tritongrad.selective_scan, given, delta_softplus=True), plain, strict=True):
            torch.testing.assert_close(actual, expected)


@own_variants
def test_strides_change_no_bits_and_need_no_copies(rig, tune):
    tune(**CHUNKED)
    given = operands(rig.device, 2, 8, 8, 2, dtype=bf16)
    dense = step(tritongrad.selective_scan, given, delta_softplus=True)
    layouts = itertools.cycle(["transposed", "stepped", "transposed", "misaligned"])
    laid = {name: LAYOUTS[next(layouts) if x.ndim > 1 else "stepped"](x.detach()) for name, x in given.items()}
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        out = tritongrad.selective_scan(**laid, delta_softplus=True)
    assert not {"aten::contiguous", "aten::clone"} & {event.name for event in profile.events()}
    assert out.mT.is_contiguous()
    results = step(
        tritongrad.selective_scan, {name: x.requires_grad_() for name, x in laid.items()}, delta_softplus=True
    )
    for actual, expected in zip(results, dense, strict=True):
        torch.testing.assert_close(actual, expected)


@own_variants
@pytest.mark.parametrize("use", [(0,), (1,)], ids=["result", "last state"])
def test_either_result_alone_has_gradients(use, path):
    assert_as_the_loop(operands(path, n=2), use=use, delta_softplus=True)


@own_variants
@pytest.mark.parametrize("reverse", [False, True])
def test_a_sequence_in_pieces_is_the_whole(reverse, path):
    def in_pieces(initial, return_last_state, **given):
        outs = []
        for times in [slice(0, 5), slice(5, 5), slice(5, None)][:: -1 if reverse else 1]:
            piece = {name: x[..., times] if name in OVER_TIME else x for name, x in given.items()}
            out, initial = tritongrad.selective_scan(**piece, initial=initial, return_last_state=True)
            outs.append(out)
        return torch.cat(outs[:: -1 if reverse else 1], 2), initial

    assert_as_the_loop(operands(path, n=2), in_pieces, delta_softplus=True, reverse=reverse)


@own_variants
@pytest.mark.parametrize("reverse", [False, True])
def test_resets(reverse, path):
    resets = torch.zeros(2, 14, dtype=torch.bool, device=path)
    resets[0, [0, 4, 6, 7]] = resets[1, 13] = True
    assert_as_the_loop(operands(path, 2, 2, 14, 2), delta_softplus=True, resets=resets, reverse=reverse)


@own_variants
@pytest.mark.parametrize("reverse", [False, True])
def test_segments_of_several_chunks_and_a_shorter_last(reverse, rig, tune):
    tune(**CHUNKED | {"selective_span": 2})
    resets = torch.arange(27, device=rig.device) == 10
    assert_as_the_loop(operands(rig.device, 1, 2, 27, 2), delta_softplus=True, resets=resets, reverse=reverse)
    summaries = [each for each in rig.work if each.kernel.function.__name__ == "summary_kernel"]
    assert [(each.scalars[0].segments, each.scalars[0].span) for each in summaries] == [(3, 3)] * 2


@pytest.mark.parametrize("reverse", [False] if FEW else [False, True])
@pytest.mark.parametrize("start, stop", [(2, 9), (4, 8)])
def test_no_nan_crosses_a_reset(start, stop, reverse, path):
    """Every operand and incoming gradient is NaN in the middle one of three sequences."""
    given, resets = operands(path, 1, 2, 13, 2), torch.zeros(13, dtype=torch.bool, device=path)
    resets[[start - reverse, stop - reverse]] = True
    dirty = (start <= torch.arange(13, device=path)) & (torch.arange(13, device=path) < stop)

    def outside(spoil):
        own = {name: spoil(x) if name in OVER_TIME else x for name, x in given.items()}
        options = {"delta_softplus": True, "return_last_state": True, "resets": resets, "reverse": reverse}
        out, last = tritongrad.selective_scan(**own, **options)
        leaves, incoming = [own[name] for name in (*OVER_TIME, "initial")], (spoil(torch.ones_like(out)), last * 0 + 1)
        *grads, dinitial = torch.autograd.grad((out, last), leaves, incoming)
        return last, dinitial, *[x[..., ~dirty] for x in (out, *grads)]

    for actual, expected in zip(outside(lambda x: x.masked_fill(dirty, math.nan)), outside(torch.clone), strict=True):
        assert actual.isfinite().all()
        assert_same_bits(actual, expected)


@own_variants
def test_step_sizes_keep_their_digits(path):
    """With these operands, the result is softplus(delta) itself."""
    delta = torch.linspace(-80, 30, 1024, device=path).view(1, -1, 1)
    ones = torch.ones(1, 1, 1, device=path)
    out = tritongrad.selective_scan(
        torch.ones_like(delta), delta, -torch.ones_like(delta[0]), ones, ones, delta_softplus=True
    )
    exact = torch.nn.functional.softplus(delta.double())
    assert ((out / exact - 1).abs() <= 2**-23 * (3 + delta.clamp(max=0).abs())).all()


@own_variants
@pytest.mark.parametrize("reverse", [False, True])
def test_a_state_that_forgets_infinitely_fast(reverse, path):
    given = {name: x.detach() for name, x in operands(path, length=7).items()}
    given["A"][:, 0] = -math.inf
    options = {"delta_softplus": True, "return_last_state": True, "reverse": reverse}
    expected = selective_loop(**dict(zip(given, doubles(given.values()), strict=True)), **options)
    for actual, wanted in zip(tritongrad.selective_scan(**given, **options), expected, strict=True):
        assert wanted.isfinite().all()
        assert_accurate(actual, wanted)


def test_an_unused_result_cannot_spoil_the_gradient_of_the_last_state(path):
    given = operands(path)
    expected = step(tritongrad.selective_scan, given, use=(1,))[1:]
    with torch.no_grad():
        given["z"][..., 2] = given["C"][..., 3] = given["D"][0] = math.inf
    for actual, wanted in zip(step(tritongrad.selective_scan, given, use=(1,))[1:], expected, strict=True):
        assert_same_bits(actual, wanted)


@own_variants
def test_decays_that_underflow_or_grow(path):
    """One channel forgets at once. Another grows by more than fp32's range over a segment, and stays within it."""
    given = operands(path, 1, 3, 12, 1, without=("D", "z", "delta_bias"))
    with torch.no_grad():
        given["delta"].fill_(1)
        given["A"].copy_(torch.tensor([[-200.0], [23.0], [100.0]]))
        given["delta"][0, 1, 4:] = 0
        given["delta"][0, 2] = 0.5
        given["u"][0, 1:] = 0
        given["initial"][0, 1:, 0] = torch.tensor([1e-20, 0])
        out = tritongrad.selective_scan(**given)
    expected = selective_loop(*doubles(list(given.values())[:5]), initial=given["initial"].double().cpu())
    torch.testing.assert_close(out.double().cpu(), expected.detach(), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("sizes", [(0, 4, 5, 2), (2, 0, 5, 2), (2, 4, 0, 2), (2, 4, 5, 0)], ids=str)
def test_empty_operands(sizes, rig):
    assert_as_the_loop(operands(rig.device, *sizes, C=None), delta_softplus=True)
    assert not rig.work


@pytest.mark.parametrize("interleaved", [False, True])
def test_a_complex_state(interleaved, rig):
    given = operands(rig.device, 2, 4, 5, 2, C=None, dtype=f64)
    for name in ("A", "B", "C", "initial"):
        x = torch.complex(given[name].detach(), torch.randn_like(given[name]))
        given[name] = (torch.view_as_real(x).flatten(-2) if interleaved and name == "B" else x).requires_grad_()
    torch.testing.assert_close(
        step(tritongrad.selective_scan, given, delta_softplus=True), step(selective_loop, given, delta_softplus=True)
    )


@own_variants
@pytest.mark.parametrize("first, second", [("always", "never"), ("never", "always")])
@pytest.mark.parametrize("reverse", [False, True])
def test_a_checkpoint_may_recompute_under_other_routing(first, second, reverse, rig, tune):
    tune(**CHUNKED)

    def recomputed(**arguments):
        with tritongrad.routing(first):
            return checkpoint(tritongrad.selective_scan, **arguments, use_reentrant=False)

    with tritongrad.routing(second):
        assert_as_the_loop(operands(rig.device, 1, 10, 6, B=(2,)), recomputed, delta_softplus=True, reverse=reverse)
    assert rig.work


@own_variants
def test_torch_ops_save_the_checkpoints_that_the_kernels_do(rig, tune):
    tune(**CHUNKED)
    given = [x.detach() for x in operands(rig.device, 2, 10, 6, B=(2,)).values()]
    settings = SelectiveScan.settings_for(*given, None, True, False, True)._replace(wanted=(True,))
    torch.testing.assert_close(
        SelectiveScan.plan_forward(settings, *given).run(*given), SelectiveScan.forward_in_torch(settings, *given)
    )


def test_the_reference_saves_only_its_operands(device):
    given, saved = operands(device, length=50), []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x)
    given["A"] = given["A"].to(torch.complex64)  # for which there is no kernel
    given |= {name: given[name].to(torch.complex64) for name in ("B", "C", "initial")}
    with hooks:
        tritongrad.selective_scan(**given)
    assert sum(x.numel() for x in saved) == sum(x.numel() for x in given.values())


def test_per_sample_gradients_and_tangents(device):
    given = {name: x.detach() for name, x in operands(device, 3, dtype=f64, initial=False).items()}
    resets = torch.arange(11, device=device) % 4 == 2

    def loss(function):
        def of_one(A, u):
            own = {name: x[:1] if name in OVER_TIME else x for name, x in given.items()} | {"A": A, "u": u[None]}
            return function(**own, delta_softplus=True, resets=resets).sin().sum()

        return of_one

    A, u = given["A"], given["u"]
    for transform in (
        lambda f: torch.vmap(torch.func.grad(f, (0, 1)), (None, 0))(A, u),
        lambda f: torch.func.jvp(f, (A, u[0]), (A, u[1])),
        lambda f: torch.func.hessian(f)(A, u[0]),
        lambda f: torch.func.jacrev(torch.func.grad(f))(A, u[0]),
    ):
        torch.testing.assert_close(transform(loss(tritongrad.selective_scan)), transform(loss(selective_loop)))


@own_variants
@pytest.mark.parametrize("routing", ["always", "never"])
def test_a_compiled_graph_serves_any_length(routing, rig, tune):
    tune(**CHUNKED)
    torch.compiler.reset()
    compiled = torch.compile(
        tritongrad.selective_scan, fullgraph=True, dynamic=routing == "always", backend="aot_eager"
    )
    with tritongrad.routing(routing):
        for length in (7, 10) if routing == "always" else (7,):
            given, resets = operands(rig.device, 1, 4, length, 2, B=(2,)), torch.arange(length, device=rig.device) == 3
            given["u"] = LAYOUTS["transposed"](given["u"].detach()).requires_grad_()
            assert_as_the_loop(given, compiled, delta_softplus=True, resets=resets, reverse=True)
    assert ("backward" in reached(rig.work)) == (routing == "always")


def test_an_exported_program_serves_any_length(device):
    module, length = (
        tritongrad.nn.SelectiveScan(delta_softplus=True, return_last_state=True),
        torch.export.Dim("length", max=64),
    )
    example = operands(device, 2)
    shapes = {name: {2: length} if name in OVER_TIME else None for name in example}
    program = torch.export.export(module, (), example, dynamic_shapes=shapes).module()
    assert_as_the_loop(
        operands(device, 2, length=37), lambda delta_softplus, return_last_state, **x: program(**x), delta_softplus=True
    )


@pytest.mark.parametrize(
    "sizes, segments, most",
    [
        ((8, 1536, 2048), (1, 8), 366),
        ((4, 5120, 4096), (1, 3), 1212),
        ((128, 768, 197), (1, 1), 301),
        ((1, 512, 131072), (33, 66), 1002),
    ],
    ids=str,
)
def test_plans_fill_the_gpu_in_little_memory(sizes, segments, most):
    """`most` is in MiB, and half as much again as mamba_ssm takes."""
    plans = plans_for(*sizes)
    for plan, count, others in zip(plans, segments, (2, 3), strict=True):
        assert plan.launches[1].scalars[0].segments == count and len(plan.launches) == others + (count > 1)
    buffers = *plans[0].outputs, *plans[1].outputs, *plans[1].scratch
    assert sum(math.prod(shape) * dtype.itemsize for shape, _, dtype in buffers) <= most << 20


def test_offsets_are_wide_only_where_they_must_be():
    for length, bits in [(1 << 14, 32), (1 << 15, 64)]:
        launches = [launch for plan in plans_for(16, 4096, length) for launch in plan.launches]
        assert {launch.kernel.constants["INDEX"].primitive_bitwidth for launch in launches} == {bits}


BAD = [
    ("u", lambda x: x[0], RuntimeError),
    ("u", lambda x: x.long(), RuntimeError),
    ("delta", lambda x: x[..., :1], RuntimeError),
    ("delta", lambda x: None, TypeError),
    ("A", lambda x: x.t(), RuntimeError),
    ("A", lambda x: x.to("meta"), RuntimeError),
    ("B", lambda x: x.mT, RuntimeError),
    ("B", lambda x: x[:, None].expand(-1, 3, -1, -1), RuntimeError),
    ("B", lambda x: x[:, None][:, :0], RuntimeError),
    ("C", lambda x: x.to(torch.complex64), RuntimeError),
    ("C", lambda x: x[0], RuntimeError),
    ("D", lambda x: 1.0, TypeError),
    ("D", lambda x: x[:, None], RuntimeError),
    ("z", lambda x: x[:, 1:], RuntimeError),
    ("delta_bias", lambda x: x[1:], RuntimeError),
    ("initial", lambda x: x[0], RuntimeError),
    ("resets", lambda x: x.float(), RuntimeError),
    ("resets", lambda x: x[:, None], RuntimeError),
]


@pytest.mark.parametrize("name, spoil, error", BAD, ids=lambda x: x if isinstance(x, str) else "")
def test_an_error_names_its_argument_before_any_launch(name, spoil, error, rig):
    given = operands(rig.device) | {"resets": torch.zeros(1, 11, dtype=torch.bool, device=rig.device)}
    with pytest.raises(error, match=rf"^selective_scan\(\): {name} "):
        tritongrad.selective_scan(**given | {name: spoil(given[name])})
    assert not rig.work


@own_variants
def test_the_inner_loops_keep_their_data_in_registers():
    """The kernels rest on the layouts that the compiler chooses, which no hint can state."""
    pytest.importorskip("triton.backends.nvidia")
    assert "done" in run_python(
        Path(__file__).with_name("selective_code.py"), TRITON_INTERPRET=None, CUDA_VISIBLE_DEVICES=""
    )


REAL = [((2, 256, 512, 16), bf16, False), ((2, 200, 397, 40), f32, True)]


@pytest.mark.gpu
@pytest.mark.parametrize("sizes, dtype, rare", REAL, ids=["usual", "rare"])
def test_real_sizes_are_accurate_and_repeat_their_bits(sizes, dtype, rare, rig):
    given, options = operands(rig.device, *sizes, dtype=dtype, C=None if rare else ()), {"delta_softplus": True}
    given["z"] = LAYOUTS["transposed"](given["z"].detach()).requires_grad_()
    if rare:
        options |= {"reverse": True, "resets": torch.rand(sizes[0], sizes[2], device=rig.device) < 0.02}
    first, second = (step(tritongrad.selective_scan, given, **options) for _ in range(2))
    for actual, again, expected in zip(first, second, exactly(given, **options), strict=True):
        assert_same_bits(actual, again)
        assert_accurate(actual, expected, slack=4)
    assert "summary" in reached(rig.work)
