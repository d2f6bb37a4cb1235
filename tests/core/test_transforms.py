"""torch.func, forward AD, autocast, inference mode, tensors without data, and the Modules."""

import copy
import io
import pickle

import pytest
import torch
from public import CASES, SAVING, VIEWS, close, each, operands, raw_gradients, scalar, step, tensors
from torch import func
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import tritongrad

pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop", "ignore:.*torch.jit.script")


@pytest.fixture(autouse=True)
def always():
    with tritongrad.routing("always"):
        yield


def dual(function, x, y):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, y), x * y)).tangent


TRANSFORMS = {
    "grad": lambda f, x, y: func.grad(f, (0, 1))(x, y),
    "vmap": lambda f, x, y: func.vmap(f, (0, None))(torch.stack([x, -x]), y),
    "jvp": lambda f, x, y: func.jvp(f, (x, y), (y, x)),
    "jacrev": lambda f, x, y: func.jacrev(f)(x, y),
    "hessian": lambda f, x, y: func.hessian(f)(x, y),
    "functionalize": lambda f, x, y: func.functionalize(f)(x, y),
    "captured": lambda f, x, y: func.vmap(lambda scale: scale * f(x, y))(x.sum(0)),
    "dual": dual,
}
WITH_FORWARD_AD = {
    "cdist": lambda x, y: (x[:, None] - y).norm(dim=-1),
    "pdist": lambda x, y: torch.cat([(x[at] - x[at + 1 :]).norm(dim=-1) for at in range(len(x) - 1)]),
}
"""torch's own have none."""


@pytest.mark.parametrize("name", TRANSFORMS)
@each(CASES)
def test_transforms_give_what_torch_gives(case, name, device, launches):
    x, y = operands(device)

    def outcome(form):
        return TRANSFORMS[name](lambda x, y: scalar(form(x, y)), x, y)

    forward_mode = name in ("jvp", "hessian", "dual")
    kernels = case.name == "linear_scan" and x.is_cuda if forward_mode else case in SAVING and name != "functionalize"
    forms = [case.function, case.apply, tritongrad.enabled()(case.torch)]
    if kernels:  # the interpreter is slow, so the transforms take the forms in turn. The switch knows only torch's ops
        forms = [forms[list(TRANSFORMS).index(name) % (3 if hasattr(torch, case.name) else 2)]]
    with tritongrad.record() as calls:
        ours = [outcome(form) for form in forms]
    close(ours, [outcome(WITH_FORWARD_AD.get(case.name, case.torch))] * len(forms))
    assert {call.reason for call in calls} == {"forward-mode AD is on" if forward_mode else "inside torch.func"}
    assert bool(launches) == kernels and {call.path for call in calls} == {"triton" if kernels else "torch"}


@each(CASES)
def test_a_dual_incoming_gradient_keeps_its_tangent(case, device):
    x, y = operands(device)
    result = tensors(case.function(x, y))[0]
    assert isinstance(result.grad_fn, torch.autograd.function.BackwardCFunction)
    primal, tangent = torch.randn_like(result), torch.randn_like(result)
    with forward_ad.dual_level():
        ours = tuple(forward_ad.unpack_dual(torch.autograd.grad(result, x, forward_ad.make_dual(primal, tangent))[0]))
    close(ours, [torch.autograd.grad(tensors(case.torch(x, y))[0], x, grad)[0] for grad in (primal, tangent)])


@each(CASES)
def test_batched_incoming_gradients(case, device):
    x, y = operands(device)
    result = tensors(case.function(x, y))[0]
    assert isinstance(result.grad_fn, torch.autograd.function.BackwardCFunction)
    incoming = torch.randn(2, *result.shape, device=device)
    expected = torch.stack([torch.autograd.grad(tensors(case.torch(x, y))[0], x, row)[0] for row in incoming])
    close(func.vmap(lambda row: torch.autograd.grad(result, x, row, retain_graph=True)[0])(incoming), expected)
    close(torch.autograd.grad(result, x, incoming, is_grads_batched=True)[0], expected)


@each(CASES)
def test_autocast_gives_torchs_dtypes(case, device):
    x, y = operands(device, dtype=torch.bfloat16)
    with torch.autocast(device.type, torch.bfloat16), tritongrad.record() as calls:
        results = [case.function(x, y), case.apply(x, y)]
        # On the CPU torch neither casts for pdist nor has a kernel for half types.
        expected = [x] if case.name == "pdist" and not x.is_cuda else tensors(case.torch(x, y))
        if case.name == "knn":  # its dtypes are those of the ops that it replaces
            expected = torch.cdist(x, y).topk(1)
    assert [call.path for call in calls] == ["triton" if x.is_cuda or case in VIEWS else "torch"] * 2
    for result in results:
        assert [each.dtype for each in tensors(result)] == [each.dtype for each in expected]
    ours, exact = (
        (first, torch.autograd.grad(first, x, torch.ones_like(first)))
        for first in (tensors(results[0])[0], tensors(case.torch(x.double(), y.double()))[0])
    )
    torch.testing.assert_close(ours, exact, rtol=0.03, atol=0.03, check_dtype=False)


@each(CASES)
def test_inference_mode(case, device):
    x, y = operands(device)
    with torch.inference_mode(), tritongrad.record() as calls:
        made_inside = x.clone(), y.clone()
        results = [tensors(form(*inputs)) for form in (case.function, case.torch) for inputs in ((x, y), made_inside)]
    results += [tensors(form(*made_inside)) for form in (case.function, case.torch)]
    ours, theirs = (tensors([results[at] for at in places]) for places in ((0, 1, 4), (2, 3, 5)))
    close(ours, theirs)
    assert [(x.is_inference(), x.requires_grad) for x in ours] == [(x.is_inference(), x.requires_grad) for x in theirs]
    assert [call.path for call in calls] == ["torch" if case in VIEWS else "triton"] * 2


@pytest.mark.filterwarnings("ignore:Anomaly Detection")
@each(SAVING)
def test_anomaly_mode(case, device, launches):
    x, y = operands(device)
    with torch.autograd.detect_anomaly():
        close(step(case.function, x, y), step(case.torch, x, y))
    assert launches


def layouts(result):
    return [None if x is None else (x.shape, x.dtype, x.device) for part in result for x in part]


@pytest.mark.parametrize("kind", ["meta", "fake"])
@each(CASES)
def test_tensors_without_data(case, kind, device, launches):
    with torch.device("meta") if kind == "meta" else FakeTensorMode(), tritongrad.record() as calls:
        x, y = operands("meta" if kind == "meta" else device)
        assert layouts(step(case.function, x, y)) == layouts(step(case.torch, x, y))
    assert [call.path for call in calls] == ["torch"]
    assert not launches


def test_raw_gradients_of_meta_tensors(launches):
    grad, x = (operand.detach() for operand in operands("meta"))
    assert layouts([raw_gradients(tritongrad, grad, x)]) == layouts([raw_gradients(torch.ops.aten, grad, x)])
    assert not launches


@pytest.mark.parametrize("mode", ["real", "symbolic"])
def test_make_fx_sees_forward_and_backward(mode, device):
    def everything(form):
        return lambda x, y: step(lambda x, y: [getattr(case, form)(x, y) for case in CASES], x, y)

    with tritongrad.record() as calls:
        graph = make_fx(everything("function"), tracing_mode=mode)(*operands(device))
    assert len(str(calls).splitlines()) == 1 + len(CASES)
    x, y = operands(device)
    close(graph(x.detach(), y.detach()), everything("torch")(x, y))


@each(CASES)
def test_modules_pickle_and_deepcopy(case, device):
    module, saved = case.module(), io.BytesIO()
    torch.save(module, saved)
    saved.seek(0)
    x, y = operands(device)
    for twin in (copy.deepcopy(module), pickle.loads(pickle.dumps(module)), torch.load(saved, weights_only=False)):
        assert (type(twin), repr(twin), twin.state_dict()) == (type(module), repr(module), {})
        with tritongrad.record() as calls:
            close(tensors(twin(*case.given(x, y))), tensors(case.torch(x, y)))
        assert [(call.op, call.path) for call in calls] == [(case.name, "triton")]


def test_a_module_shows_and_follows_its_attributes():
    module = tritongrad.nn.Select(0, index=1)
    module.index = 2
    assert repr(module) == "Select(dim=0, index=2)"
    assert module(torch.arange(3)) == 2
