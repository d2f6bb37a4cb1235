"""transformers' own models under the switch, beside the stock ones."""

import contextlib
import copy
import functools
import importlib
import inspect
import pickle
import sys
import threading
import time
import types

import pytest
import torch
from public import close
from torch.utils.checkpoint import checkpoint

import tritongrad
from tritongrad._switch.adapters.binding import REPLACED

transformers = pytest.importorskip("transformers")

COMMON = {"vocab_size": 8, "hidden_size": 4, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
HYBRID = {"num_attention_heads": 1, "num_key_value_heads": 1, "intermediate_size": 4, "initializer_range": 0.5}
MIXER = {"mamba_d_state": 2, "mamba_dt_rank": 2, "mamba_expand": 1}
SIZES = {
    "Mamba": {"num_hidden_layers": 1, "state_size": 2, "expand": 1, "initializer_range": 0.5},
    "FalconMamba": {"num_hidden_layers": 1, "state_size": 2, "expand": 1, "initializer_range": 0.5},
    "Jamba": {"num_hidden_layers": 2, "attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1}
    | HYBRID
    | MIXER,
    "Zamba": {"num_hidden_layers": 2, "layers_block_type": ["hybrid", "hybrid"], "n_mamba_heads": 2} | HYBRID | MIXER,
    "RecurrentGemma": {"num_hidden_layers": 2, "block_types": ["recurrent", "attention"]} | HYBRID,
}
SCANS = {"Zamba": 4}
"""How many a forward pass has, if not one."""
every_model = pytest.mark.parametrize("name", SIZES)
each_adapter = pytest.mark.parametrize("name", ["Mamba", "RecurrentGemma"])


def pair(name, device, part=""):
    """A stock model and a patched copy."""
    config = getattr(transformers, f"{name}Config")(**COMMON, **SIZES[name])
    stock = getattr(transformers, f"{name}ForCausalLM")(config).to(device).train()
    model = copy.deepcopy(stock)
    tritongrad.patch(model.get_submodule(part))
    return stock, model


def batch(model):
    """The second sequence is padded on the left."""
    tokens = torch.tensor([[1, 5, 2, 7, 3], [0, 0, 4, 6, 2]], device=model.device)
    return {"input_ids": tokens, "attention_mask": (tokens != 0).long()}


def forward(model):
    given = batch(model)
    return model(**given, labels=given["input_ids"], use_cache=False)


def step(model, around_forward=contextlib.nullcontext, around_backward=contextlib.nullcontext):
    model.zero_grad()
    with around_forward():
        output = forward(model)
    with around_backward():
        output.loss.backward()
    return output.logits, [x.grad for x in model.parameters()]


def scans(calls):
    return [call for call in calls if call.op in ("selective_scan", "linear_scan")]


def replaced(calls):
    return [call.path for call in calls if call.reason.startswith(REPLACED)]


def same_bits(actual, expected):
    # Only the CPU's own backward repeats its bits.
    close(actual, expected)
    assert torch.equal(actual[0], expected[0])


@pytest.fixture(autouse=True)
def exact_convolutions():
    with torch.backends.cudnn.flags(enabled=False):
        yield


@pytest.fixture
def mamba():
    return importlib.import_module("transformers.models.mamba.modeling_mamba")


@every_model
def test_a_padded_batch_trains_and_generates_as_in_the_stock_model(name, device, launches):
    stock, model = pair(name, device)
    with tritongrad.record() as calls:
        ours = step(model)
    assert replaced(calls) == ["triton"] * SCANS.get(name, 1) and len(launches) >= 2 * len(replaced(calls))
    close(ours, step(stock))

    options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    with tritongrad.record() as calls:
        ours, theirs = (each.eval().generate(**batch(each), **options) for each in (model, stock))
    assert replaced(calls) == ["triton"] * SCANS.get(name, 1)  # the prompt alone
    close((ours.sequences, ours.logits), (theirs.sequences, theirs.logits))


@each_adapter
def test_under_autocast_the_error_is_no_worse_than_the_loops(name, device):
    stock, model = pair(name, device)
    autocast = functools.partial(torch.autocast, device.type, torch.bfloat16)
    with tritongrad.record() as calls:
        results = step(model, autocast), step(stock, autocast), step(stock)
    assert len(replaced(calls)) == 1 and results[0][0].dtype == results[1][0].dtype
    ours, theirs, exact = (torch.cat([x.flatten().float() for x in (y, *grads)]) for y, grads in results)
    assert (ours - exact).norm() < 1.5 * (theirs - exact).norm()


def test_recurrent_gemma_carries_its_state_into_the_next_call(device):
    stock, model = pair("RecurrentGemma", device)
    x, positions = torch.randn(2, 3, 4, device=device), torch.tensor([[3, 4, 5], [7, 0, 1]], device=device)
    ours, theirs = (each.model.layers[0].temporal_block.rg_lru for each in (model, stock))
    ours.recurrent_states = theirs.recurrent_states = torch.randn(2, 4, device=device)
    with tritongrad.record() as calls:
        close(tritongrad.patch(ours)(x, positions), theirs(x, positions))
    close(ours.recurrent_states, theirs.recurrent_states)
    assert replaced(calls) == ["triton"]


def test_a_checkpoint_may_recompute_recurrent_gemma_from_the_state_that_its_first_pass_left(device):
    stock, model = pair("RecurrentGemma", device)
    x, positions = torch.randn(1, 3, 4, device=device, requires_grad=True), torch.arange(3, device=device)[None]
    ours, theirs = (each.model.layers[0].temporal_block.rg_lru for each in (model, stock))
    results = checkpoint(tritongrad.patch(ours), x, positions, use_reentrant=False), theirs(x, positions)
    close(*[torch.autograd.grad(y.sum(), x) for y in results])


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    ("name", "part"), [("Mamba", ""), ("Mamba", "backbone.layers.0.mixer"), ("RecurrentGemma", "")]
)
def test_a_checkpoint_recomputes_with_our_op_on_another_thread(name, part, reentrant, device, launches):
    stock, model = pair(name, device, part)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    loss = forward(model).loss
    first_pass = len(launches)
    (thread := threading.Thread(target=loss.backward)).start()
    thread.join()
    assert first_pass and len(launches) > 2 * first_pass
    close([x.grad for x in model.parameters()], step(stock)[1])


@pytest.mark.parametrize("change", ["never in forward", "never in backward", "patch", "unpatch"])
def test_a_checkpoint_recomputes_as_its_first_pass_ran(change, device):
    stock, model = pair("Mamba", device, "backbone.layers")
    model.gradient_checkpointing_enable({"use_reentrant": False})
    never, plain = functools.partial(tritongrad.routing, "never"), contextlib.nullcontext
    if change == "patch":
        tritongrad.unpatch(model)
    around = {
        "never in forward": (never, plain),
        "never in backward": (plain, never),
        "patch": (plain, lambda: plain(tritongrad.patch(model.backbone.layers))),
        "unpatch": (plain, lambda: plain(tritongrad.unpatch(model))),
    }
    close(step(model, *around[change]), step(stock))


@pytest.mark.filterwarnings("ignore:'pin_memory' argument")
def test_the_trainer_takes_the_same_steps(device, tmp_path):
    accelerate = pytest.importorskip("accelerate")

    def trained(model):
        options = {"max_steps": 3, "optim": "sgd", "learning_rate": 0.3, "gradient_checkpointing": True}
        arguments = transformers.TrainingArguments(tmp_path, disable_tqdm=True, save_strategy="no", **options)
        transformers.Trainer(model, arguments, train_dataset=[{"input_ids": tokens, "labels": tokens}]).train()
        return model.state_dict()

    (stock, model), tokens = pair("Mamba", device), torch.arange(5)
    try:
        with tritongrad.record() as calls:
            close(trained(model), trained(stock))
    finally:
        accelerate.state.AcceleratorState._reset_state(True)  # it is one for the process
    assert set(replaced(calls)) == {"triton"} and len(replaced(calls)) >= 3  # a GPU recomputes on another thread


@each_adapter
def test_copies_and_pickles_keep_the_adapter(name, device):
    stock, model = pair(name, device)
    for each in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        with tritongrad.record() as calls, torch.no_grad():
            close(forward(each).logits, forward(stock).logits)
        assert replaced(calls) == ["triton"]


@each_adapter
def test_an_unpatched_model_runs_the_loop_even_while_another_thread_is_inside_a_patched_layer(name, device, launches):
    stock, model = pair(name, device)
    expected, results = step(stock), []
    assert not launches

    def run_stock(*_):
        (thread := threading.Thread(target=lambda: results.append((step(stock), len(launches))))).start()
        thread.join()
        raise KeyboardInterrupt

    next(each for each in model.modules() if isinstance(each, torch.nn.Linear)).register_forward_hook(run_stock)
    with pytest.raises(KeyboardInterrupt):
        forward(model)
    same_bits(results[0][0], expected)
    same_bits(step(stock), expected)
    assert not launches and not torch.overrides.has_torch_function_unary(None)


def test_the_switch_sees_no_call_inside_a_known_layer(device):
    _, model = pair("Mamba", device)
    seen = []
    for module in (model.backbone.layers[0].norm, model.backbone.layers[0].mixer.x_proj, model.lm_head):
        module.register_forward_hook(lambda *_: seen.append(torch.overrides.has_torch_function_unary(None)))
    forward(model)
    assert seen == [False, False, True]


@pytest.mark.filterwarnings("ignore:Dynamo detected a call")
@each_adapter
def test_torch_compile_keeps_our_op_in_one_graph_and_out_of_the_stock_models(name, device):
    stock, model = pair(name, device)
    graphs = []

    def backend(graph, inputs):
        graphs.append("tritongrad" in graph.code)
        return graph

    torch.compiler.reset()
    ours, theirs = (step(torch.compile(each, backend=backend, fullgraph=True)) for each in (model, stock))
    assert graphs == [True, False]
    close(ours, theirs)


@pytest.mark.filterwarnings("ignore:Dynamo detected a call")
def test_the_first_switch_may_go_on_in_a_graph_that_has_already_called_the_loop(mamba, monkeypatch):
    monkeypatch.setattr(mamba, "mamba_selective_scan", inspect.unwrap(mamba.mamba_selective_scan))

    def both(x):
        theirs = mamba.mamba_selective_scan(x, x, -x[0], x, x)
        with tritongrad.enabled():
            return mamba.mamba_selective_scan(x, x, -x[0], x, x), theirs

    with tritongrad.record() as calls:
        close(*torch.compile(both, backend="eager", fullgraph=True)(torch.rand(1, 2, 2)))
    assert calls.compiled


@pytest.mark.filterwarnings("ignore:Dynamo detected a call")
def test_a_mixer_that_is_compiled_on_its_own_follows_the_patch(device):
    """The switch has stepped aside around it, so the stack of modes cannot tell the two graphs apart."""
    (_, model), ran = pair("Mamba", device), []

    def backend(graph, inputs):
        return lambda *args: ran.append("tritongrad" in graph.code) or graph(*args)

    torch.compiler.reset()
    model.backbone.layers[0].mixer.compile(backend=backend, fullgraph=True)
    with torch.no_grad():
        for change in (tritongrad.patch, tritongrad.unpatch, tritongrad.patch):
            forward(change(model))
    assert ran == [True, False, True]


def test_a_graph_break_inside_a_layer_keeps_the_adapter(device, launches):
    stock, model = pair("Mamba", device)
    model.backbone.layers[0].mixer.x_proj.register_forward_hook(torch.compiler.disable(lambda *_: None))
    torch.compiler.reset()
    close(step(torch.compile(model, backend="eager")), step(stock))
    assert launches


def declined(stock, model, launches, around=contextlib.nullcontext):
    """The reason why the model's own code ran."""
    with tritongrad.record() as calls:
        same_bits(step(model, around), step(stock))
    (call,) = scans(calls)
    assert call.path == "torch" and not launches
    return call.reason


def test_routing_and_unknown_hooks_leave_the_loop_to_the_model(device, launches):
    stock, model = pair("Mamba", device, "backbone.layers.0.mixer")
    assert "routing is 'never'" in declined(stock, model, launches, lambda: tritongrad.routing("never"))

    @contextlib.contextmanager
    def hooks():
        with tritongrad.enabled(), torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach(), lambda x: x):
            yield

    assert "saved-tensor hooks" in declined(stock, tritongrad.unpatch(model), launches, hooks)


def test_a_function_that_has_changed_runs_as_it_is(mamba, device, launches, monkeypatch):
    loop = inspect.unwrap(mamba.mamba_selective_scan)

    def doubled(hidden_states, *args, **kwargs):
        return loop(2 * hidden_states, *args, **kwargs)

    monkeypatch.setattr(mamba, "mamba_selective_scan", doubled)
    assert "gave an unexpected result" in declined(*pair("Mamba", device), launches)
    monkeypatch.setattr(mamba, "mamba_selective_scan", lambda u, dt, A, B, C, **kwargs: u + dt)
    assert "raised TypeError" in declined(*pair("Mamba", device), launches)


def test_the_first_use_may_come_after_the_main_thread_has_ended(mamba, monkeypatch):
    monkeypatch.setattr(mamba, "mamba_selective_scan", inspect.unwrap(mamba.mamba_selective_scan))
    monkeypatch.setattr("concurrent.futures.thread._shutdown", True)  # as the end of the main thread leaves it
    x = torch.ones(1, 1, 1)
    with tritongrad.enabled(), tritongrad.record() as calls:
        mamba.mamba_selective_scan(x, x, x[0], x, x)
    assert len(replaced(calls)) == 1


def test_an_unknown_argument_goes_to_the_librarys_function(mamba):
    x = torch.ones(1, 1, 1)
    with tritongrad.enabled(), tritongrad.record() as calls:
        mamba.mamba_selective_scan(x, x, x[0], x, x, initial_state=x)
    assert "does not know" in scans(calls)[0].reason


def test_a_release_with_the_loop_inline_says_so(mamba, device, launches, monkeypatch):
    loop = inspect.unwrap(mamba.mamba_selective_scan)
    monkeypatch.delattr(mamba, "mamba_selective_scan")
    monkeypatch.setattr("builtins.mamba_selective_scan", loop, raising=False)
    assert "has no function mamba_selective_scan" in declined(*pair("Mamba", device), launches)


def test_an_installed_fused_kernel_keeps_its_place(mamba, device, launches, monkeypatch):
    loop, ran = inspect.unwrap(mamba.mamba_selective_scan), []

    def selective_scan_fn(u, delta, A, B, C, D, z, delta_bias, delta_softplus, return_last_state):
        ran.append(u)
        return loop(u, delta, A, B, C, D, z, delta_bias, delta_softplus, return_last_state)

    package, interface = types.ModuleType("mamba_ssm"), types.SimpleNamespace(selective_scan_fn=selective_scan_fn)
    package.ops = types.SimpleNamespace(selective_scan_interface=interface)
    monkeypatch.setitem(sys.modules, "mamba_ssm", package)
    monkeypatch.setattr("transformers.integrations.hub_kernels._PACKAGE_SUPPORTED_DEVICES", {}, raising=False)
    choosing = mamba.use_kernel_func_from_hub_with_fallback("selective_scan_fn", "mamba_ssm")(loop)
    monkeypatch.setattr(mamba, "mamba_selective_scan", choosing)
    assert "a fused kernel is installed" in declined(*pair("Mamba", device), launches) and len(ran) == 2


def test_the_module_that_the_kernels_package_makes_stays(mamba, device, monkeypatch):
    loop = inspect.unwrap(mamba.mamba_selective_scan)

    class Func(torch.nn.Module):
        def forward(self, *args, **kwargs):
            return loop(*args, **kwargs)

    monkeypatch.setattr(mamba, "mamba_selective_scan", wrapper := Func())
    _, model = pair("Mamba", device)
    with tritongrad.record() as calls:
        forward(model)
        wrapper.forward = lambda u, *args, **kwargs: u  # as `kernelize` sets a kernel from the hub
        forward(model)
    assert replaced(calls) == ["triton"] and mamba.mamba_selective_scan is wrapper


def test_the_switch_imports_no_model_and_adapts_one_that_is_imported_inside_it(mamba, monkeypatch):
    monkeypatch.delitem(sys.modules, mamba.__name__)
    monkeypatch.setitem(vars(transformers.models.mamba), "modeling_mamba", mamba)  # the import will overwrite it
    x = torch.ones(1, 1, 1)
    with tritongrad.enabled(), tritongrad.record() as calls:
        assert mamba.__name__ not in sys.modules
        importlib.import_module(mamba.__name__).mamba_selective_scan(x, x, x[0], x, x)
    assert len(replaced(calls)) == 1


def test_compare_advises_the_patch_and_does_not_time_a_slow_loop_again(mamba, device, monkeypatch):
    loop, ran = inspect.unwrap(mamba.mamba_selective_scan), []

    def slow(hidden_states, *args, **kwargs):
        if hidden_states.requires_grad:
            ran.append(time.sleep(0.4))
        return loop(hidden_states, *args, **kwargs)

    monkeypatch.setattr(mamba, "mamba_selective_scan", slow)
    # On the CPU the reference stands in for the kernels, since the interpreter would lose the race.
    monkeypatch.setattr("tritongrad._ops.selective.api.kernel_obstacle", lambda x: None if x.is_cuda else "no kernels")
    monkeypatch.setattr("tritongrad._core.router.cache", {})
    stock, _ = pair("Mamba", device)
    report = tritongrad.compare(stock, lambda: forward(stock).loss, max_calls=60, max_seconds=4)
    assert report.speedup > 3 and report.gradient_error < 1e-4 and len(ran) == 4
    assert report.modules or report.whole_step
    assert REPLACED in str(report) and "could replace" not in report.advice
