"""patch() under Hugging Face's Trainer, accelerate, peft and Lightning, as docs/models.md shows it."""

import copy
import inspect
import io
import itertools
import weakref

import pytest
import torch
from public import close
from torch.torch_version import TorchVersion
from torch.utils.checkpoint import checkpoint

import tritongrad


@pytest.fixture
def accelerate():
    module = pytest.importorskip("accelerate")
    yield module
    module.state.AcceleratorState._reset_state(True)  # it is one for the process


@pytest.mark.filterwarnings("ignore:'pin_memory' argument")
@pytest.mark.parametrize(("reentrant", "part"), [(False, ""), (True, ""), (False, "backbone.layers")])
def test_hugging_faces_trainer(reentrant, part, device, launches, accelerate, tmp_path):
    transformers = pytest.importorskip("transformers")

    def trained(model):
        arguments = transformers.TrainingArguments(
            tmp_path,
            max_steps=1,
            optim="sgd",
            learning_rate=1.0,
            gradient_checkpointing=True,
            gradient_checkpointing_kwargs={"use_reentrant": reentrant},
            disable_tqdm=True,
        )
        transformers.Trainer(model, arguments, train_dataset=[{"input_ids": tokens, "labels": tokens}]).train()
        return model.state_dict()

    sizes = {"hidden_size": 4, "num_heads": 2, "head_dim": 4, "state_size": 2, "n_groups": 1, "chunk_size": 4}
    stock = transformers.Mamba2ForCausalLM(transformers.Mamba2Config(vocab_size=8, num_hidden_layers=1, **sizes))
    tokens, model = torch.arange(8), copy.deepcopy(stock)
    tritongrad.patch(model.get_submodule(part))
    with tritongrad.record() as calls:
        ours = trained(model)
    scans = [call for call in calls if call.op == "cumsum"]
    assert {call.path for call in scans} == {"triton"}
    assert len(launches) == 3 * 3  # the layer's three scans in forward, its recomputation and backward
    close(ours, trained(stock))


class Sums(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(2, 2)

    def forward(self, x):
        with torch.autocast(x.device.type, enabled=False):
            return self.linear(x).cumsum(0)


def test_mixed_precision_of_accelerate_keeps_the_patch_and_its_promises(device, launches, accelerate):
    def count(model):
        launches.clear()
        model(torch.ones(3, 2, device=device)).sum().backward()
        return len(launches)

    accelerator = accelerate.Accelerator(mixed_precision="bf16")
    model = accelerator.prepare(tritongrad.patch(Sums()))
    other = copy.deepcopy(model)
    assert (count(other), count(tritongrad.unpatch(other)), model.linear.weight.grad) == (2, 0, None)
    assert list(inspect.signature(model.forward).parameters) == ["x"]
    assert (count(model), count(accelerator.unwrap_model(model, keep_fp32_wrapper=False))) == (2, 2)


def is_switched(model, device):
    with tritongrad.record() as calls:
        model(torch.ones(3, 2, device=device))
    return [call.op for call in calls] == ["cumsum"]


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def orders(*chains):
    """Every order of the steps that keeps the order within each chain."""
    chains = [chain.split() for chain in chains]
    for order in itertools.permutations(itertools.chain(*chains)):
        if all([step for step in order if step in chain] == chain for chain in chains):
            yield order


def test_accelerate_in_any_order(device, accelerate, no_gc):
    class Counting(accelerate.hooks.ModelHook):
        def pre_forward(self, module, *args, **kwargs):
            hooked.append(torch.is_autocast_enabled(device.type))
            return args, kwargs

    accelerator, hooked = accelerate.Accelerator(mixed_precision="bf16"), []
    steps = {
        "patch": tritongrad.patch,
        "hook": lambda model: accelerate.hooks.add_hook_to_module(model, Counting()),
        "unhook": accelerate.hooks.remove_hook_from_module,
        "prepare": accelerator.prepare,
        "unwrap": lambda model: accelerator.unwrap_model(model, keep_fp32_wrapper=False),
    }

    def observed(model):
        hooked.clear()
        handle = model.linear.register_forward_hook(lambda *_: hooked.append("linear"))
        try:
            return is_switched(model, device), list(hooked)
        finally:
            handle.remove()

    for order in orders("patch", "hook unhook", "prepare unwrap"):
        model, stock = Sums().to(device), Sums().to(device)
        for at, step in enumerate(order):
            model, stock = steps[step](model), stock if step == "patch" else steps[step](stock)
            try:
                _, expected = observed(stock)
            except (AttributeError, TypeError):  # accelerate itself cannot take its layers off in every order
                break
            assert observed(model) == ("patch" in order[: at + 1], expected), (order, step)
            # Before 1.16, a hook on an unwrapped model takes the signature of the unbound function.
            unbound = "unwrap" in order[:at] and TorchVersion(accelerate.__version__) < "1.16"
            assert list(inspect.signature(model.forward).parameters) in [["x"], *[["self", "x"]] * unbound]
        else:
            assert not is_switched(tritongrad.unpatch(model), device), order


@pytest.mark.parametrize("order", [*orders("patch", "hook unhook"), *orders("patch", "prepare unwrap")], ids="-".join)
def test_what_accelerate_leaves_can_be_copied_saved_and_freed(order, device, accelerate, no_gc):
    if "unwrap" in order:
        pytest.importorskip("accelerate", "1.16", reason="its unwrap_model binds any model's forward in a cycle")
    accelerator, model = accelerate.Accelerator(mixed_precision="bf16"), Sums().to(device)
    steps = {
        "patch": tritongrad.patch,
        "hook": lambda model: accelerate.hooks.add_hook_to_module(model, accelerate.hooks.ModelHook()),
        "unhook": accelerate.hooks.remove_hook_from_module,
        "prepare": accelerator.prepare,
        "unwrap": lambda model: accelerator.unwrap_model(model, keep_fp32_wrapper=False),
    }
    for at, step in enumerate(order):
        other = copy.deepcopy(steps[step](model))
        other(torch.ones(3, 2, device=device)).sum().backward()
        assert (is_switched(other, device), model.linear.weight.grad) == ("patch" in order[: at + 1], None)
    for duplicate in (copy.copy, copy.deepcopy, saved_and_loaded):
        other = duplicate(model)
        assert other.forward.__wrapped__.__self__ is other and is_switched(other, device)
        assert is_switched(tritongrad.patch(other), device) and not is_switched(tritongrad.unpatch(other), device)
    accelerator._models.clear()
    weight = weakref.ref(model.linear.weight)
    del model
    assert weight() is None


@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize("order", list(orders("patch", "wrap merge")), ids="-".join)
def test_peft_in_any_order(order, mixed, device):
    peft = pytest.importorskip("peft")
    steps = {
        "patch": tritongrad.patch,
        "wrap": lambda model: peft.get_peft_model(model, peft.LoraConfig(r=1, target_modules=["linear"]), mixed=mixed),
        "merge": lambda model: model.merge_and_unload(),
    }
    model, x = Sums().to(device), torch.randn(3, 2).to(device)
    expected = model(x)
    for at, step in enumerate(order):
        model = steps[step](model)
        for each in (model, copy.deepcopy(model), saved_and_loaded(model)):
            assert is_switched(each, device) == ("patch" in order[: at + 1])
            close(each(x), expected)
        assert not is_switched(tritongrad.unpatch(each), device)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("reentrant", [False, True])
def test_lightning(reentrant, device, launches, tmp_path):
    lightning = pytest.importorskip("lightning")

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.linear = torch.nn.Linear(4, 4)

        def training_step(self, batch, batch_idx):
            sums = checkpoint(lambda x: x.logcumsumexp(1).sin(), self.linear(batch), use_reentrant=reentrant)
            return sums.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def trained(task):
        quiet = {"barebones": True, "default_root_dir": tmp_path}
        lightning.Trainer(max_epochs=1, accelerator=device.type, devices=1, **quiet).fit(task, batches)
        return task.state_dict()

    stock, batches = Task(), torch.utils.data.DataLoader(torch.randn(6, 4), 3)
    close(trained(tritongrad.patch(copy.deepcopy(stock))), trained(stock))
    assert len(launches) == 6  # two steps of forward, its recomputation and backward
