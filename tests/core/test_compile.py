"""torch.compile, torch.export and torch.jit.trace."""

import re
import shutil

import pytest
import torch
from public import CASE, CASES, SAVING, VIEWS, close, each, named, operands, raw_gradients, scalar, step, tensors
from support import ROOT, run_python
from torch._dynamo.utils import counters
from torch._inductor.utils import run_and_get_code
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import tritongrad

OPAQUE = [case for case in SAVING if case.name != "dist"]
"""The ops that keep our kernels in a compiled graph, with or without a gradient."""


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()
    # The caches know nothing of changes to this package. Workers and vector probes would cost more than they save.
    with (
        torch._inductor.config.patch({"fx_graph_cache": False, "compile_threads": 1, "cpp.vec_isa_ok": False}),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield


def compiled(function, **options):
    return torch.compile(function, **{"fullgraph": True, "backend": "aot_eager", **options})


class Everything(torch.nn.Module):
    """The function, the Function and the Module of each case."""

    def __init__(self, *cases):
        super().__init__()
        self.cases = cases
        self.ops = torch.nn.ModuleList(case.module() for case in cases)

    def forward(self, x, y):
        return [
            (case.function(x, y), case.apply(x, y), op(*case.given(x, y)))
            for case, op in zip(self.cases, self.ops, strict=True)
        ]

    def stock(self, x, y):
        return [[case.torch(x, y)] * 3 for case in self.cases]


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@each(CASES)
def test_every_form_compiles_to_one_graph(case, dynamic, device, launches):
    model = Everything(case)
    fast = compiled(model, dynamic=dynamic)
    for rows in (5, 6) if dynamic else (3,):
        x, y = operands(device, rows)
        with tritongrad.routing("always"), torch._dynamo.config.patch(error_on_recompile=True):
            result = fast(x, y)
        forward = len(launches)
        close(step(lambda *_, result=result: result, x, y), step(model.stock, x, y))
        assert list(map(type, result[0])) == [type(case.torch(x, y))] * 3
    assert 0 < forward < len(launches) if case in SAVING else not launches


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_raw_gradients_compile(dynamic, device):
    grad, x = (operand.detach() for operand in operands(device))
    fast = compiled(lambda grad, x: raw_gradients(tritongrad, grad, x), dynamic=dynamic)
    close(fast(grad, x), raw_gradients(torch.ops.aten, grad, x))


OPTIONS = {
    "reverse": lambda x, y, dim, p: tritongrad.cummax(x, axis=dim, reverse=True),
    "return_indices": lambda x, y, dim, p: tritongrad.cummin(x, dim, return_indices=False),
    "dtype": lambda x, y, dim, p: tritongrad.cumsum(x, dim, dtype=x.dtype, reverse=True),
    "keepdim": lambda x, y, dim, p: tritongrad.dist(x, y[0], p, dim=dim, keepdim=True),
    "p": lambda x, y, dim, p: tritongrad.cdist(x, y, p),
    "sizes": lambda x, y, dim, p: tritongrad.tensor_split(tritongrad.narrow(x, 0, 1, len(x) - 1), sections=2, dim=dim),
}


@pytest.mark.parametrize("option", OPTIONS)
def test_options_compile_with_symbolic_arguments(option, device):
    fast, stock = compiled(OPTIONS[option], dynamic=True), tritongrad.routing("never")(OPTIONS[option])
    x, y = operands(device)
    close(step(lambda x, y: fast(x, y, 1, 2.0), x, y), step(lambda x, y: stock(x, y, 1, 2.0), x, y))


@each(named("diagonal cummax dist"))
def test_an_op_compiles_on_its_own(case, device):
    x, y = operands(device)
    fast = compiled(getattr(tritongrad, case.name))
    close(step(lambda *inputs: fast(*case.given(*inputs), *case.args), x, y), step(case.torch, x, y))


def _filled_through_a_view(x):
    buffer = torch.ones_like(x)
    buffer[:2].copy_(x[:2])
    return buffer


def _viewed_before_it_is_filled(x):
    buffer = torch.zeros_like(x)
    view = buffer[:]
    buffer.add_(x)
    return view


@pytest.mark.parametrize("fill", [_filled_through_a_view, _viewed_before_it_is_filled])
@pytest.mark.parametrize("name", [*(case.name for case in OPAQUE), "narrowing"])
def test_an_operand_that_needs_a_gradient_only_through_an_alias(name, fill, device, launches):
    """Dynamo still believes that it needs none."""

    def model(x, y):
        if name == "narrowing":
            return tritongrad.cumsum(fill(x.double()), 1, dtype=torch.float32), x * y
        return CASE[name].function(fill(x), y), x * y

    x, y = operands(device)
    found = step(compiled(model), x, y)
    assert len(launches) >= 2
    close(found, step(tritongrad.routing("never")(model), x, y))


@pytest.mark.parametrize("without", [torch.no_grad, torch.inference_mode])
def test_without_gradients(without, device, launches):
    x, y = operands(device)
    with without():
        close(
            tensors(compiled(lambda x, y: [case.function(x, y) for case in OPAQUE])(x, y)),
            tensors([case.torch(x, y) for case in OPAQUE]),
        )
    assert len(launches) >= len(OPAQUE)


def test_a_write_to_a_view_and_a_checkpoint_compile(device):
    def model(ops, x):
        x = x * 2
        ops.diagonal(x).add_(1)
        return checkpoint(lambda x: ops.cummax(x.sin(), 1).values.cos(), x, use_reentrant=False)

    x, _ = operands(device)
    close(step(compiled(lambda x: model(tritongrad, x)), x), step(lambda x: model(torch, x), x))


def test_routing_is_honoured_after_compiling(device, launches):
    x, _ = operands(device)
    fast = compiled(lambda x: tritongrad.cumsum(x, 1))
    for mode in ("auto", "never", "always", "never"):
        launches.clear()
        with tritongrad.routing(mode):
            close(fast(x), x.cumsum(1))
        assert bool(launches) == (mode != "never")


def test_routing_inside_a_compiled_function(device, launches):
    def model(x):
        with tritongrad.routing("never"):
            x = tritongrad.cumsum(x, 1)
        return tritongrad.cumsum(x, 1)

    x, _ = operands(device)
    close(compiled(model)(x), x.cumsum(1).cumsum(1))
    assert len(launches) == 1


def test_ops_called_from_a_frame_that_dynamo_skips(device):
    model = Everything(*CASES)
    x, y = operands(device)

    @torch.compiler.disable(recursive=False)
    def skipped(x, y):
        return [getattr(tritongrad, case.name)(*case.given(x, y), *case.args) for case in CASES[::3]]

    with tritongrad.routing("always"):
        ours = step(compiled(lambda x, y: skipped(x, y), fullgraph=False), x, y)
    close(ours, step(lambda x, y: [forms[0] for forms in model.stock(x, y)[::3]], x, y))


def test_torch_func_inside_compile(device):
    def gradient(ops, x):
        return torch.func.vmap(torch.func.grad(lambda row: scalar(ops.cumsum(ops.narrow(row, 0, 1, 2), 0))))(x)

    x = operands(device)[0].detach()
    close(compiled(gradient)(tritongrad, x), gradient(torch, x))


def test_compiled_autograd_over_an_eager_forward(device, launches):
    x, y = operands(device)
    total = scalar([case.function(x, y) for case in SAVING])
    assert launches
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        total.backward()
    close((x.grad, y.grad), step(lambda x, y: [case.torch(x, y) for case in SAVING], x, y)[1])


@each(named("cummax cumprod cdist"))
def test_inductor_keeps_our_kernels(case, device, launches):
    x, y = operands(device)
    ours = step(compiled(case.function, backend="inductor"), x, y)
    assert len(launches) >= 2
    close(ours, step(case.torch, x, y))


@pytest.mark.gpu
@each(named("diagonal cummax cumprod dist cdist"))
def test_reduce_overhead_replays_on_new_data(case, device, launches):
    counters.clear()
    fast = torch.compile(lambda x, y: tensors(case.function(x, y))[0] * 2, fullgraph=True, mode="reduce-overhead")
    for _ in range(5):
        torch.compiler.cudagraph_mark_step_begin()
        before = len(launches)
        x, y = operands(device)
        close(step(fast, x, y), step(lambda x, y: tensors(case.torch(x, y))[0] * 2, x, y))
    assert not counters["inductor"]["cudagraph_skips"]
    assert bool(launches) == (case in SAVING)
    assert len(launches) == before  # a replay runs no Python


def test_inductor_fuses_dist_with_its_neighbours(device, launches):
    x, y = (operand.detach() for operand in operands(device))
    fast = compiled(lambda x, y: tritongrad.dist(x.sin(), y * 2).exp(), backend="inductor")
    result, (code,) = run_and_get_code(fast, x, y)
    close(result, torch.dist(x.sin(), y * 2).exp())
    (kernel,) = re.findall(r"^(\w+) = async_compile\.", code, re.MULTILINE)
    assert {"sin", "mul", "sub", "norm", "exp"} <= set(kernel.split("_"))
    # Each allocation is a single number.
    assert set(re.findall(r"= empty_strided_\w+\((\(.*?\))", code)) <= {"()", "(1, 1)"}
    assert not launches


def test_inductor_saves_nothing_of_the_broadcast_shape_for_dist(device):
    x, y = (torch.randn(shape, device=device, requires_grad=True) for shape in [(5, 1, 4), (7, 4)])
    fast, sizes = compiled(lambda x, y: tritongrad.dist(x, y), backend="inductor"), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x, lambda x: x):
        close(fast(x, y), torch.dist(x, y))
    assert max(sizes) == y.numel()


def test_compiled_dist_widens_half_types(device):
    x = torch.tensor([6e4, 0], dtype=torch.float16, device=device, requires_grad=True)
    result = compiled(tritongrad.dist)(x, torch.zeros_like(x), 3)
    assert (result.item(), result.dtype) == (6e4, torch.float16)
    assert torch.autograd.grad(result, x)[0].tolist() == [1, 0]


@pytest.mark.parametrize("p, dim", [(torch.inf, -1), (-torch.inf, 1), (-1, (-1,)), (2, -1)])
def test_compiled_dist_of_no_rows(p, dim, device):
    x, y = torch.ones(0, 3, device=device, requires_grad=True), torch.ones(3, device=device)
    result = compiled(lambda x, y: tritongrad.dist(x, y, p, dim=dim))(x, y)
    assert result.shape == (0,) and torch.autograd.grad(result.sum(), x)[0].shape == (0, 3)


@pytest.mark.parametrize("far", [3e38, torch.inf])
@pytest.mark.parametrize("p", [2, 3])
def test_a_compiled_dist_that_is_not_used_may_overflow(p, far, device):
    x, y = torch.ones(2, device=device, requires_grad=True), torch.tensor([[0, 0], [far, far]], device=device)
    result = compiled(lambda x, y: tritongrad.dist(x, y, p, dim=1))(x, y).min()
    assert torch.autograd.grad(result, x)[0].tolist() == pytest.approx([2 ** (1 / p - 1)] * 2)


@pytest.mark.parametrize(
    "p, dtype, size, backend",
    [
        (2, torch.float32, 1e19, "inductor"),
        (2, torch.float64, 1e200, "aot_eager"),
        (2, torch.bfloat16, 2.0**64, "aot_eager"),
        (2.5, torch.float32, 1e19, "aot_eager"),
        (-3, torch.float32, 1e19, "aot_eager"),
    ],
    ids=str,
)
def test_compiled_dist_has_the_range_of_eager_code(p, dtype, size, backend, device, launches):
    sizes = torch.tensor([size, size**-1.5, 0], dtype=torch.float64, device=device)
    unit = torch.tensor([3, 4], dtype=torch.float64, device=device, requires_grad=True)
    x, norm = (sizes[:, None] * unit.detach()).to(dtype).requires_grad_(), torch.linalg.vector_norm(unit, p)
    fast = compiled(lambda x: tritongrad.dist(x, x.new_zeros(2), p, dim=1), backend=backend)
    found = [fast(x.detach())]
    assert bool(launches) == (p != 2)
    found += [result := fast(x), *torch.autograd.grad(result.sum(), x)]
    expected = sizes * norm, sizes * norm, sizes.sign()[:, None] * torch.autograd.grad(norm, unit)[0]
    torch.testing.assert_close(found, expected, rtol=8 * torch.finfo(dtype).eps, atol=0, check_dtype=False)
    assert launches


_CACHED = """
import torch, tritongrad
from torch._dynamo.utils import counters
import torch._inductor.config
with torch._inductor.config.patch({"compile_threads": 1, "cpp.vec_isa_ok": False}):
    x = torch.ones(3, device="cuda" if torch.cuda.is_available() else "cpu", requires_grad=True)
    result = torch.compile(lambda x: tritongrad.cumsum(x, 0))(x)
    result.backward(torch.ones_like(x))
print(x.grad.tolist(), counters["aot_autograd"]["autograd_cache_hit"])
"""


def test_the_disk_cache_does_not_serve_the_backward_of_another_release(tmp_path):
    shutil.copytree(ROOT / "tritongrad", tmp_path / "tritongrad")
    (tmp_path / "step.py").write_text(_CACHED)

    def run():
        return run_python(tmp_path / "step.py", TORCHINDUCTOR_CACHE_DIR=str(tmp_path / "cache")).strip()

    assert [run(), run()] == ["[3.0, 2.0, 1.0] 0", "[3.0, 2.0, 1.0] 1"]
    source = tmp_path / "tritongrad/_ops/scans/api/cumulative.py"
    source.write_text(source.read_text().replace("return results[0], None, None", "return grad, None, None"))
    assert run() == "[1.0, 1.0, 1.0] 0"


@each(OPAQUE)
def test_the_ops_in_a_graph_pass_opcheck(case, device, launches):
    calls = []

    class Listing(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.namespace == "tritongrad":
                calls.append((func, [[x.detach() for x in args[0]], *args[1:]]))
            return func(*args, **kwargs or {})

    def backend(graph, examples):
        return lambda *inputs: listed(graph, *inputs)

    def listed(function, *args):
        with Listing():
            return function(*args)

    x, y = operands(device)
    listed(scalar(compiled(case.function, backend=backend)(x, y)).backward)
    assert [op.name() for op, _ in calls] == [f"tritongrad::{case.name}_{way}" for way in ("forward", "backward")]
    for op, args in calls:
        launches.clear()
        assert set(torch.library.opcheck(op, tuple(args)).values()) == {"SUCCESS"}
        assert launches


@each(OPAQUE)
def test_a_graph_that_runs_eagerly_has_the_node_and_the_second_derivative_of_eager_code(case, device, launches):
    def derivatives(function, x, y):
        result = tensors(function(x, y))[0]
        (grad,) = torch.autograd.grad(result.sin().sum(), x, create_graph=True)
        return result.grad_fn.name(), torch.autograd.grad(grad.square().sum(), x)

    x, y = operands(device)
    name, found = derivatives(compiled(case.function, backend="eager"), x, y)
    assert launches and name == f"{case.title}Backward"
    close(found, derivatives(case.function, x, y)[1])


@pytest.mark.parametrize("strict", [True, False], ids=["strict", "loose"])
@pytest.mark.parametrize("cases", [VIEWS, SAVING], ids=["views", "saving"])
def test_export_gives_aten_ops_with_right_gradients(cases, strict, device, launches):
    model = Everything(*cases)
    with tritongrad.routing("always"):
        program = torch.export.export(model, tuple(operands(device)), strict=strict)
    targets = {str(node.target) for node in program.graph.nodes if node.op == "call_function"}
    assert all(target.startswith("aten.") or "getitem" in target for target in targets), targets
    x, y = operands(device)
    close(step(program.module(), x, y), step(model.stock, x, y))
    assert not launches


@pytest.mark.parametrize("strict", [True, False], ids=["strict", "loose"])
def test_export_under_the_switch(strict, device, launches):
    class Model(torch.nn.Module):
        def forward(self, x, y):
            return x[0], x[:, 1:], x.cummax(1).values, x.dist(y), y.split(2)

    with tritongrad.enabled():
        program = torch.export.export(Model(), tuple(operands(device)), strict=strict)
    x, y = operands(device)
    close(step(program.module(), x, y), step(Model(), x, y))
    assert not launches


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no torch.jit.trace")
def test_jit_trace_gives_aten_ops_with_right_gradients(device):
    model = Everything(*CASES)
    with tritongrad.routing("always"), tritongrad.record() as calls:
        traced = torch.jit.trace(lambda x, y: tuple(tensors(model(x, y))), tuple(operands(device)), check_trace=False)
    assert {call.reason for call in calls} == {"inside torch.jit.trace"}
    assert str(calls).splitlines()[1].split()[:3] == ["diagonal", "3x4", "3"]
    assert "PythonOp" not in str(traced.graph)
    x, y = operands(device)
    with torch.jit.optimized_execution(False):
        close(step(traced, x, y), step(model.stock, x, y))
