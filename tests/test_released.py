"""What a release offered and stored still works. data/save_model.py made each file, with the release that it names."""

import copy
import pkgutil
import weakref
from pathlib import Path

import pytest
import torch
from public import CASE, close, operands, step

import tritongrad
from tritongrad import strided


def load(name):
    return torch.load(Path(__file__).parent / f"data/{name}.pt", weights_only=False)


@pytest.fixture(params=["0.1.0", "0.2.0", "0.3.0"])
def model(request):
    return load(f"model-{request.param}")


@pytest.fixture(params=["0.2.0", "0.3.0"])
def release(request):
    """Those that have `patch`, `knn` and `compare`."""
    return request.param


def test_a_saved_model_trains_through_the_kernels(model, device, launches):
    for name, module in model.items():
        if name == "chamfer":  # it has no Function
            x, y = operands(device)
            nearest = torch.cdist(x, y)
            close(module(x, y), nearest.amin(0).mean() + nearest.amin(1).mean())
            continue
        if name == "farthest_points":  # nor has this
            launches.clear()
            with tritongrad.routing("always"):
                chosen = module(torch.tensor([[0.0], [1.0], [5.0], [2.0]], device=device))
            assert chosen.tolist() == [0, 2] and launches
            continue
        case, (x, y) = CASE[name], operands(device)
        for form in (module, lambda *inputs, case=case: model.applies[case.title](*inputs, *case.args)):
            launches.clear()
            with tritongrad.routing("always"):
                found = step(lambda *inputs, form=form, case=case: form(*case.given(*inputs)), x, y)
            close(found, step(case.torch, x, y))
            assert launches


def test_every_public_name_that_it_holds_is_todays(model):
    assert len(model.named) in (80, 93, 109)
    assert model.named == {name: pkgutil.resolve_name(name) for name in model.named}


def test_the_controls_that_it_holds_still_work(model):
    x = torch.ones(2, 3, requires_grad=True)
    with model.switch, model.routing, tritongrad.record() as calls:
        x.cumsum(1)
    assert calls == [("cumsum", ((2, 3),), "torch", "routing is 'never'")]
    assert type(model.calls) is type(calls) and model.calls[0].op == "select"
    assert model.rule.infer_forward([0, 1]).outputs == ((0, -1),) * 2


def test_saved_results_keep_their_fields(release):
    model = load(f"model-{release}")
    assert (model.neighbours.distances.tolist(), model.neighbours.indices.tolist()) == ([[1.0]], [[1]])
    assert model.layouts.outputs == ((0, -1),) * 2
    report = model.report
    assert repr(report).endswith(report.advice) and report.speedup > 0 and report.gradient_error == 0
    assert isinstance(report.modules, tuple) and isinstance(report.whole_step, bool)


def test_a_saved_result_in_the_form_of_pytorch3d_keeps_its_fields():
    found = load("model-0.3.0").pytorch3d
    assert (found.dists.item(), found.idx.item(), found.knn.item()) == (4, 1, 2)


def test_a_saved_backend_serves_a_device(release):
    backend, x = load(f"model-{release}").backend, torch.ones(2, 2, requires_grad=True)
    earlier = strided.register_backend("cpu", backend)
    try:
        tritongrad.Diagonal.apply(x).sum().backward()
    finally:
        strided.register_backend("cpu", earlier)
    assert backend.copies and x.grad.tolist() == [[1, 0], [0, 1]]


def run(function):
    """The last of the sums of three ones, which each Module doubles first, and whether the switch took the call."""
    with tritongrad.record() as calls:
        result = function(torch.ones(3, 3))
    return result[-1, -1].item(), "cumsum" in [call.op for call in calls]


@pytest.mark.parametrize(
    ("name", "value"),
    [("ordinary", 6), ("nested", 6), ("training_step", 6), ("own_forward", 12), ("wrapped", 7), ("hook_removed", 6)],
)
def test_a_saved_module_is_still_patched(release, name, value):
    module = load(f"patched-{release}")[name]
    assert run(module) == run(module.forward) == run(copy.deepcopy(module)) == (value, True)
    assert name != "training_step" or run(module.training_step) == (value, True)
    assert run(tritongrad.unpatch(module)) == (value, False)
    assert not [key for key in vars(module) if "tritongrad" in key or key.startswith("__")]
    assert run(tritongrad.patch(module)) == (value, True)


def test_a_saved_method_and_a_patch_that_was_undone(release):
    saved = load(f"patched-{release}")
    assert (run(saved["method"]), run(saved["unpatched"])) == ((6, True), (7, False))


@pytest.mark.parametrize("name", ["ordinary", "nested", "training_step", "hook_removed"])
def test_a_saved_module_is_copied_and_freed_like_a_new_one(release, name, no_gc):
    module = load(f"patched-{release}")[name]
    other, alive = copy.copy(module), weakref.ref(module)
    del module
    assert (alive(), run(other)) == (None, (6, True))
    alive = weakref.ref(next(other.parameters()))
    del other
    assert alive() is None
