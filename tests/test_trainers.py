"""patch() under Hugging Face's Trainer and under Lightning, as docs/switch.md shows it."""

import copy
import inspect

import pytest
import torch
from public import close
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


def test_mixed_precision_of_accelerate_keeps_the_patch_and_its_promises(device, launches, accelerate):

    class Sums(torch.nn.Linear):
        def forward(self, x):
            with torch.autocast(x.device.type, enabled=False):
                return super().forward(x).cumsum(0)

    def count(model):
        launches.clear()
        model(torch.ones(3, 2, device=device)).sum().backward()
        return len(launches)

    accelerator = accelerate.Accelerator(mixed_precision="bf16")
    model = accelerator.prepare(tritongrad.patch(Sums(2, 2)))
    twin = copy.deepcopy(model)
    assert (count(twin), count(tritongrad.unpatch(twin)), model.weight.grad) == (2, 0, None)
    assert list(inspect.signature(model.forward).parameters) == ["x"]
    assert (count(model), count(accelerator.unwrap_model(model, keep_fp32_wrapper=False))) == (2, 2)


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
