"""patch() and unpatch()."""

import copy
import functools
import inspect
import io
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from public import close
from torch import nn
from torch.utils.checkpoint import checkpoint

from tritongrad import enabled, patch, record, unpatch


class Peaks(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x, *, fail=None):
        if fail:
            raise fail
        return self.linear(x).cummax(1).values.sin()


@pytest.fixture
def x(device):
    return torch.randn(3, 4).to(device)


@pytest.fixture
def stock(device):
    return nn.Sequential(Peaks(), Peaks()).to(device)


@pytest.fixture
def model(stock):
    return copy.deepcopy(stock)


def gradients(model, x):
    model.zero_grad()
    model(x).sum().backward()
    return [parameter.grad for parameter in model.parameters()]


def rerouted(function, *args):
    """How many calls took the kernels."""
    with record() as calls:
        function(*args)
    return [call.path for call in calls].count("triton")


def modes():
    return torch._C._len_torch_function_stack()


def test_it_works_in_place_and_keeps_the_class_the_state_and_the_signature(model, stock, x, launches):
    before = set(vars(model[0]))
    assert patch(model[0]) is model[0] and type(model[0]) is Peaks
    assert (model.state_dict().keys(), repr(model)) == (stock.state_dict().keys(), repr(stock))
    assert inspect.signature(model[0].forward) == inspect.signature(stock[0].forward)
    close(gradients(model, x), gradients(stock, x))
    assert len(launches) == 2
    assert (rerouted(model, x), rerouted(model[0].forward, x), rerouted(model[1], x)) == (1, 1, 0)
    assert unpatch(model) is model and set(vars(model[0])) == before
    assert rerouted(unpatch(model), x) == 0


def test_twice_or_nested_costs_one_switch_and_one_unpatch_undoes_all(model, x):
    seen = []
    model[0].linear.register_forward_hook(lambda *_: seen.append(modes()))
    patch(patch(model)), patch(model[0])
    with enabled():
        assert rerouted(model, x) == 2
    assert (rerouted(model, x), rerouted(unpatch(model), x), seen) == (2, 0, [1, 1, 0])


def test_a_container_has_its_parts_patched(model, x):
    patch(nn.ModuleDict({"layers": nn.ModuleList(model)}))
    assert rerouted(model, x) == 2


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_copy_is_patched_and_trains_its_own_parameters(duplicate, model, stock, x):
    patch(model), patch(model[0])
    twin = duplicate(model)
    close(gradients(twin, x), gradients(stock, x))
    assert all(parameter.grad is None for parameter in model.parameters())
    assert (rerouted(twin, x), rerouted(unpatch(twin), x), rerouted(model, x)) == (2, 0, 2)


class Scaled(nn.Module):
    scale = 1

    def forward(self, x):
        return x.cumsum(1) * self.scale


class OwnCopies(Scaled):
    def __copy__(self):
        other = type(self)()
        vars(other).update(vars(self))
        return other

    def __deepcopy__(self, memo):
        other = memo[id(self)] = type(self)()
        other.__dict__ = copy.deepcopy(vars(self), memo)
        return other


class OwnState(Scaled):
    def __getstate__(self):
        return [vars(self).copy()]

    def __setstate__(self, state):
        self.__dict__ = dict(state[0])


def replica(module):
    return module._replicate_for_data_parallel()


def old_protocol(module):
    return pickle.loads(pickle.dumps(module, 0))


COPIERS = [copy.copy, copy.deepcopy, saved_and_loaded, old_protocol, replica]


@pytest.mark.parametrize("cls", [Scaled, OwnCopies, OwnState])
@pytest.mark.parametrize("first", COPIERS)
def test_a_copy_of_a_copy_runs_its_own_forward_and_is_freed(first, cls, x, no_gc):
    for second in COPIERS:
        modules = [patch(cls())]
        modules.append(first(modules[0]))
        modules.append(second(modules[1]))
        for at in range(3):
            modules[at].scale = at + 2
        for at in range(3):
            close(modules[at](x), x.cumsum(1) * (at + 2))
        unpatch(modules[1])
        assert [rerouted(module, x) for module in modules] == [1, 0, 1]
        alive = list(map(weakref.ref, modules))
        del modules
        assert [each() for each in alive] == [None] * 3


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, saved_and_loaded])
def test_a_copy_of_a_graph_module_is_patched(duplicate, x):
    other = duplicate(patch(torch.fx.symbolic_trace(Scaled())))
    close(other(x), x.cumsum(1))
    assert rerouted(other, x) == 1


def test_a_copy_of_a_parametrized_module_is_patched(x):
    module = patch(Peaks().to(x.device))
    module.register_parameter("gain", nn.Parameter(torch.ones(1)))
    nn.utils.parametrize.register_parametrization(module, "gain", nn.Identity())
    gradients(other := copy.deepcopy(module), x)
    assert (rerouted(other, x), module.linear.weight.grad) == (1, None)


def test_the_parameters_are_freed_with_the_last_reference(x, no_gc):
    model = patch(nn.Sequential(patch(Peaks())).to(x.device))
    gradients(model, x)
    weight = weakref.ref(model[0].linear.weight)
    del model
    assert weight() is None


@pytest.mark.parametrize("duplicate", [lambda method: method, copy.deepcopy, saved_and_loaded])
def test_forward_works_after_the_module_is_gone_and_then_frees_it(duplicate, x, no_gc):
    module = patch(Scaled())
    forward = module.forward
    module.scale = torch.tensor(3.0)
    forward = duplicate(forward)
    del module
    close(forward(x), x.cumsum(1) * 3)
    assert rerouted(forward, x) == 1
    scale = weakref.ref(forward.__wrapped__.__self__.scale)
    del forward
    assert scale() is None


def test_a_forward_that_is_another_modules_stays_that(x):
    outer, inner = nn.Module(), patch(Scaled())
    outer.inner, outer.forward = inner, inner.forward
    other = copy.deepcopy(patch(outer))
    other.inner.scale = 2
    close((other(x), unpatch(outer)(x)), (x.cumsum(1) * 2, x.cumsum(1)))


def test_patching_again_mends_a_forward_that_was_replaced(x):
    module = patch(Scaled())
    module.forward = lambda x: x.cumprod(1)
    assert (rerouted(module, x), rerouted(patch(module), x), rerouted(unpatch(module), x)) == (0, 1, 0)


def test_data_parallel_has_its_module_patched_since_replicas_run_on_other_threads(x):
    assert rerouted(replica(patch(nn.DataParallel(Scaled())).module), x) == 1


def test_a_replica_of_data_parallel_runs_its_own_parts(model, x):
    replica = patch(model[0])._replicate_for_data_parallel()
    replica.linear = nn.Identity()
    close(replica(x), x.cummax(1).values.sin())
    assert rerouted(replica, x.requires_grad_()) == 1


def test_wrappers_of_other_libraries_stay_on_either_side(model, x):
    def wrap(module):
        inner = module.forward
        module.forward = functools.wraps(inner)(lambda x: inner(x) + 1)

    part, expected = model[0], model[0](x) + 2
    wrap(part), patch(part), wrap(part), patch(part)
    for change, count in ((patch, 1), (unpatch, 0), (patch, 1)):
        assert rerouted(change(part), x) == count
        close(part(x), expected)


def test_a_static_forward(x):
    class Static(nn.Module):
        forward = staticmethod(lambda x: x.cumsum(1))

    module = patch(Static())
    assert (rerouted(module, x), rerouted(unpatch(module), x)) == (1, 0)


def test_it_holds_on_every_thread(model, x):
    with ThreadPoolExecutor(1) as thread:
        assert (thread.submit(rerouted, patch(model), x).result(), thread.submit(modes).result()) == (2, 0)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_exception_leaves_the_switch_off(error, model, x):
    with pytest.raises(error):
        patch(model[0])(x, fail=error)
    assert (modes(), rerouted(model, x)) == (0, 1)


@pytest.mark.parametrize("change", [patch, unpatch])
@pytest.mark.parametrize("wrong", [Peaks, torch.cumsum], ids=["class", "function"])
def test_anything_but_a_module_is_refused(change, wrong):
    with pytest.raises(TypeError, match=r"takes an instance of torch\.nn\.Module.*enabled\(\)"):
        change(wrong)


@pytest.fixture
def group(device, tmp_path):
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("nccl" if device.type == "cuda" else "gloo", store=store, rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize("first", [True, False], ids=["patched_first", "wrapped_first"])
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
def test_with_data_parallelism(wrapper, first, model, stock, x, group, launches):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import init_device_mesh

    model = patch(model) if first else model
    if wrapper == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    else:
        for part in (*model, model):
            fully_shard(part, mesh=init_device_mesh(x.device.type, (1,)))
    found = gradients(model if first else patch(model), x)
    close([grad.full_tensor() if wrapper == "fsdp2" else grad for grad in found], gradients(stock, x))
    assert len(launches) == 4
    assert wrapper == "fsdp2" or rerouted(model.module, x) == 2


# The inference fast path of torch's attention.


@pytest.fixture
def encoder(device):
    layer = nn.TransformerEncoderLayer(4, 2, 4, dropout=0.0, batch_first=True)
    return nn.TransformerEncoder(layer, 1).to(device).eval()


@pytest.fixture
def padded(device):
    mask = torch.tensor([[False, False, False], [False, True, True]])
    return torch.randn(2, 3, 4).to(device), None, mask.to(device)


class Encoding(nn.Module):
    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder

    def forward(self, *args):
        return self.encoder(*args).cumsum(1)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("frozen", [False, True])
def test_an_encoder_keeps_torchs_values_at_padded_positions(frozen, encoder, padded):
    with torch.set_grad_enabled(frozen):
        expected = encoder.requires_grad_(not frozen)(*padded)
        assert not expected[1, 1:].any()
        with enabled():
            found = [encoder(*padded), encoder.forward(*padded)]
        model = patch(Encoding(encoder))
        close(model(*padded), expected.cumsum(1))
        assert rerouted(model, *padded) == 1
        found.append(patch(encoder)(*padded))
    assert all(torch.equal(each, expected) for each in found) and modes() == 0


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_attention_takes_nested_tensors(encoder, padded):
    layer, nested = encoder.layers[0], torch.nested.nested_tensor([padded[0][0], padded[0][1, :1]])
    for run in (lambda: layer(nested), lambda: layer.self_attn(nested, nested, nested)[0]):
        with torch.no_grad():
            close(enabled()(run)().unbind(), run().unbind())


def test_an_encoder_that_trains_is_switched(encoder, padded):
    encoder.norm = Scaled()
    assert rerouted(patch(encoder), *padded) == rerouted(encoder.train(), *padded) == 1


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_an_encoder_still_compiles_exports_and_scripts(encoder, padded, graphs):
    x = padded[0]
    with enabled():
        expected = encoder(x)
    close(compiled(encoder, graphs)(x), expected)
    close(torch.export.export(encoder, (x,)).module()(x), expected)
    if hasattr(torch.jit, "script"):
        close(enabled()(torch.jit.script)(encoder)(x), expected)
    close(compiled(patch(Encoding(encoder)), graphs)(x), expected.cumsum(1))
    close(compiled(patch(encoder), graphs)(x), expected)


# torch.compile.


@pytest.fixture
def graphs():
    torch._dynamo.reset()
    return []


def compiled(model, graphs, **options):
    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    return torch.compile(model, backend=backend, **{"fullgraph": True, **options})


FORMS = {
    "whole": lambda model, fast: fast(patch(model)),
    "parts": lambda model, fast: (patch(model[0]), patch(model[1]), fast(model))[-1],
    "both": lambda model, fast: (patch(model[0]), fast(patch(model)))[-1],
    "afterwards": lambda model, fast: patch(fast(model)),
    "each": lambda model, fast: nn.Sequential(*[fast(patch(part)) for part in model]),
    "copy": lambda model, fast: fast(copy.copy(patch(model))),
    "inside": lambda model, fast: patch(nn.Sequential(fast(model))),
}


@pytest.mark.parametrize("form", FORMS)
def test_compiled_in_one_graph(form, model, stock, x, graphs, launches):
    fast = FORMS[form](model, functools.partial(compiled, graphs=graphs))
    close(gradients(fast, x), gradients(stock, x))
    assert (len(launches), modes()) == (4, 0)
    assert len(graphs) == 1 or (form == "each" and len(graphs) == 2)  # the second part's input needs a gradient


def test_a_compiled_model_notices_a_patch_and_its_removal(model, x, graphs, launches):
    fast = compiled(model, graphs)
    for change, part, count in ((unpatch, model, 0), (patch, model[0], 2), (patch, fast, 4), (unpatch, fast, 0)):
        launches.clear()
        change(part)
        gradients(fast, x)
        assert len(launches) == count


def test_a_compiled_forward_outlives_its_module(x, graphs, launches):
    close(compiled(patch(Scaled()).forward, graphs)(x), x.cumsum(1))
    assert (len(launches), len(graphs)) == (1, 1)


def test_compiled_copies_run_their_own_attributes(x, graphs):
    first = patch(Scaled())
    second = copy.copy(first)
    second.scale = 2
    run = compiled(lambda module, x: module(x), graphs)
    close((run(first, x), run(second, x)), (x.cumsum(1), x.cumsum(1) * 2))


class Doubled(nn.Module):
    def forward(self, x):
        return x * 2


class Broken(Peaks):
    def forward(self, x):
        x = super().forward(x)
        torch._dynamo.graph_break()
        return checkpoint(super().forward, x, use_reentrant=False)


@pytest.mark.parametrize("nested", [False, True])
def test_compiled_with_a_break_and_a_checkpoint(nested, x, graphs, launches):
    stock = Broken().to(x.device)
    model = patch(copy.deepcopy(stock))
    close(
        gradients(compiled(nn.Sequential(model) if nested else model, graphs, fullgraph=False), x), gradients(stock, x)
    )
    assert (len(launches), modes()) == (5, 0) and graphs


class Checkpointed(nn.Sequential):
    def forward(self, x):
        for part in self:
            x = checkpoint(part, x, use_reentrant=False)
        return x


@pytest.mark.parametrize("where", ["around", "inside", "both"])
def test_compiled_in_one_graph_with_checkpoints(where, model, stock, x, graphs, launches):
    model = Checkpointed(*model)
    for part in {"around": [model], "inside": model, "both": [model, *model]}[where]:
        patch(part)
    close(gradients(compiled(model, graphs), x), gradients(stock, x))
    assert (len(launches), modes(), len(graphs)) == (6, 0, 1)


def test_patched_classes_do_not_share_a_recompile_limit(x, graphs):
    with torch._dynamo.config.patch(recompile_limit=1):
        for module in (Peaks(), Doubled()):
            compiled(patch(module.to(x.device)), graphs)(x)
    assert len(graphs) == 2


@pytest.mark.filterwarnings("error:While compiling")
@pytest.mark.parametrize("strict", [False, True])
def test_export_gives_torchs_ops(strict, model, stock, x):
    program = torch.export.export(patch(model[0]), (x,), strict=strict)
    close(program.module()(x), stock[0](x))
    assert list(program.state_dict) == list(stock[0].state_dict())
    assert "aten.cummax" in str(program.graph) and "tritongrad" not in str(program.graph)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no torch.jit.script")
def test_scripting_says_to_unpatch(x):
    module = patch(Doubled())
    with pytest.raises(AttributeError, match="unpatch the Module"):
        torch.jit.script(module)
    close(torch.jit.script(unpatch(module))(x), x * 2)


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no torch.jit.trace")
def test_a_trace_passes_its_check(x):
    class First(Peaks):
        def forward(self, x):
            return super().forward(x)[0]

    model = patch(First().to(x.device))
    close(torch.jit.trace(model, x)(x), model(x))
