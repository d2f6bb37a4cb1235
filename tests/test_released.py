"""What a release offered and stored still works. data/save_model.py made each file, with the release that it names."""

import pkgutil
from pathlib import Path

import pytest
import torch
from public import CASES, close, operands, step

import tritongrad


@pytest.fixture(params=["0.1.0"])
def model(request):
    return torch.load(Path(__file__).parent / f"data/model-{request.param}.pt", weights_only=False)


def test_a_saved_model_trains_through_the_kernels(model, device, launches):
    cases = {case.name: case for case in CASES}
    for name, module in model.items():
        case, (x, y) = cases[name], operands(device)
        for form in (module, lambda *inputs, case=case: model.applies[case.title](*inputs, *case.args)):
            launches.clear()
            with tritongrad.routing("always"):
                found = step(lambda *inputs, form=form, case=case: form(*inputs[: case.operands]), x, y)
            close(found, step(case.torch, x, y))
            assert launches


def test_every_public_name_that_it_holds_is_todays(model):
    assert len(model.named) == 80
    assert model.named == {name: pkgutil.resolve_name(name) for name in model.named}


def test_the_controls_that_it_holds_still_work(model):
    x = torch.ones(2, 3, requires_grad=True)
    with model.switch, model.routing, tritongrad.record() as calls:
        x.cumsum(1)
    assert calls == [("cumsum", ((2, 3),), "torch", "routing is 'never'")]
    assert type(model.calls) is type(calls) and model.calls[0].op == "select"
    assert model.rule.infer_forward([0, 1]).outputs == ((0, -1),) * 2
