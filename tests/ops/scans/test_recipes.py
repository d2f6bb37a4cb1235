"""The layers that docs/scans.md builds from the scans, against their definitions in float64."""

import re
from math import inf

import pytest
import torch
from records import doubles
from support import ROOT, assert_accurate

import tritongrad
from benchmarks.examples import lru


def recipe(name):
    """A function, as the page has it."""
    (source,) = re.findall(rf"```python\n(def {name}\(.*?)```", (ROOT / "docs/scans.md").read_text(), re.DOTALL)
    exec(source, names := {"torch": torch, "tritongrad": tritongrad})
    return names[name]


def attention(decay, bonus, k, v):
    """RWKV's time mixing is a softmax over the steps so far."""
    steps = torch.arange(k.shape[1])
    ago = (steps[:, None] - steps)[..., None]
    scores = k[:, None] + torch.where(ago == 0, bonus, (1 - ago) * decay)
    return (scores.masked_fill(ago < 0, -inf).softmax(2) * v[:, None]).sum(2)


@pytest.mark.parametrize("spread, offset", [(1, 0), (3, 1e4), (3, -1e4), (300, 0)])
def test_rwkv_at_keys_of_any_size(spread, offset, rig):
    given = torch.tensor([0.01, 2.0, 50.0]), torch.randn(3), *torch.randn(2, 1, 24, 3)
    operands = [x.to(rig.device).requires_grad_() for x in (*given[:2], given[2] * spread + offset, given[3])]
    found, expected = recipe("time_mixing")(*operands), attention(*(exact := doubles(operands)))
    grad = torch.randn_like(found)
    assert_accurate(found, expected)
    wanted = torch.autograd.grad(expected, exact, grad.cpu().double())
    for actual, each in zip(torch.autograd.grad(found, operands, grad), wanted, strict=True):
        assert_accurate(actual, each, scale=1 + each.abs().max().item())
    assert len(rig.work) == 4


def test_the_lru_layer_is_its_loop(rig):
    model, x = lru.build(rig.device, True)
    ours, loop = ((y, *torch.autograd.grad(y, [x, *model.parameters()])) for y in (model.ours(x), model(x)))
    torch.testing.assert_close(ours, loop)
    assert len(rig.work) == 3
