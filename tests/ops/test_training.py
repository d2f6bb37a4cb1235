"""Unmodified models train along the same loss curve inside `enabled()` as they do on stock torch."""

import contextlib
from collections.abc import Callable

import pytest
import torch

import tritongrad
from benchmarks.examples import attention, corner_pooling, gaussian_process, huggingface, recurrent, state_space
from benchmarks.workload import leaves

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STEPS = 20

BUILDERS = {
    "recurrent": recurrent.build,
    "state_space": state_space.build,
    "attention": attention.build,
    "corner_pooling": corner_pooling.build,
    "gaussian_process": gaussian_process.build,
    "phi3": huggingface.build_phi3,
    "mamba": huggingface.build_mamba,
    "recurrent_gemma": huggingface.build_recurrent_gemma,
}


def train(build: Callable, scope: Callable) -> tuple[torch.Tensor, torch.Tensor]:
    """The loss at each step, and the trained values."""
    torch.manual_seed(0)
    model, *batch = build(DEVICE, True)
    # The inputs train too. Otherwise a wrong gradient through their views would never reach the loss.
    trained = leaves([model, *batch])
    # Adam would hide a gradient that is wrong by a constant factor.
    optimizer = torch.optim.SGD(trained, lr=0.05)
    losses = []
    for _ in range(STEPS):
        optimizer.zero_grad()
        with scope():
            loss = model(*batch)
            loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses), torch.cat([x.detach().flatten() for x in trained])


@pytest.mark.parametrize("name", BUILDERS)
def test_loss_curve_matches_torch(name: str, tune: Callable) -> None:
    if DEVICE == "cpu":
        tune(max_tile=32)  # the interpreter pays for a whole tile, however little of it is used
    if BUILDERS[name].__module__ == huggingface.__name__:
        pytest.importorskip("transformers")
    expected_losses, expected_values = train(BUILDERS[name], contextlib.nullcontext)
    with tritongrad.routing("always"), tritongrad.record() as calls:
        losses, values = train(BUILDERS[name], tritongrad.enabled)

    assert sum(call.path != "torch" for call in calls) >= STEPS
    assert expected_losses[-1] < expected_losses[0]
    # On a GPU the convolutions run in TF32, which magnifies a difference in the last bit.
    tolerance = 2e-3 if DEVICE == "cuda" else 1e-5
    torch.testing.assert_close(losses, expected_losses, rtol=tolerance, atol=tolerance)
    torch.testing.assert_close(values, expected_values, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("name", ["recurrent", "state_space", "attention"])
def test_the_rewrite_by_hand_is_the_same_function(name: str) -> None:
    model, *batch = BUILDERS[name](DEVICE, True)
    trained = leaves([model, *batch])
    as_written, rewritten = model(*batch), model.rewritten(*batch)
    torch.testing.assert_close(rewritten, as_written)
    torch.testing.assert_close(torch.autograd.grad(rewritten, trained), torch.autograd.grad(as_written, trained))
