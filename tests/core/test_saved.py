"""What is saved for backward, and what happens when it comes back changed."""

import pytest
import torch
from public import CASES, SAVING, close, each, named, operands, scalar, step, tensors
from support import name_of
from torch.autograd.graph import saved_tensors_hooks

import tritongrad

KEEPING = [case for case in SAVING if case.name != "cumsum"]


@pytest.fixture(autouse=True)
def always():
    with tritongrad.routing("always"):
        yield


@each([case for case in CASES if case not in KEEPING])
def test_an_op_that_saves_nothing_may_run_backward_again(case, device, launches):
    x, y = operands(device)
    ours = tensors(case.function(x, y))[0]
    ours.sum().backward()
    ours.sum().backward()
    close(x.grad, 2 * torch.autograd.grad(tensors(case.torch(x, y))[0].sum(), x)[0])
    assert launches


@each(KEEPING)
def test_any_other_refuses_as_torch_does(case, device):
    result = tensors(case.function(*operands(device)))[0]
    result.sum().backward()
    with pytest.raises(RuntimeError, match="a second time"):
        result.sum().backward()


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16], ids=name_of)
@each([*KEEPING, *(case._replace(args=(torch.inf,)) for case in named("dist cdist"))])
def test_saved_tensors_in_another_dtype_give_the_right_gradient(case, dtype, device, launches):
    x, y = (operand.detach().half().float().requires_grad_() for operand in operands(device))
    with saved_tensors_hooks(
        torch.Tensor.detach, lambda saved: saved if saved.dtype == torch.int64 else saved.to(dtype)
    ):
        result = case.function(x, y)
    assert launches
    tolerance = 1e-2 if dtype == torch.float16 else 1e-4
    torch.testing.assert_close(step(lambda *_: result, x, y), step(case.torch, x, y), rtol=tolerance, atol=tolerance)


CHANGES = {
    "smaller": lambda x: x.flatten()[:1].clone(),
    "larger": lambda x: torch.stack([x, x]),
    "elsewhere": lambda x: x.to("meta"),
}


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("change", CHANGES)
@each(KEEPING)
def test_saved_tensors_of_another_shape_or_device_are_refused(case, change, create_graph, device, launches):
    x, y = operands(device)
    with saved_tensors_hooks(lambda saved: saved.detach(), CHANGES[change]):
        result = case.function(x, y)
    launches.clear()
    with pytest.raises(RuntimeError, match="saved for backward"):
        torch.autograd.grad(scalar(result), x, create_graph=create_graph)
    assert not launches


@pytest.mark.parametrize("shape", [(2, 4), (1, 1), (4, 3), (5, 4)], ids=str)
@each([case for case in KEEPING if case not in named("cummax cummin")])
def test_an_input_whose_data_was_replaced_is_refused(case, shape, device, launches):
    x, y = operands(device)
    step(case.function, x, y)  # backward's plan is remembered too
    result = case.function(x, y)
    x.data = x.new_ones(shape)
    launches.clear()
    with pytest.raises(RuntimeError, match="saved for backward"):
        scalar(result).backward()
    assert not launches


@pytest.mark.parametrize("change", [CHANGES["smaller"], torch.Tensor.double], ids=["smaller", "dtype"])
@each([case for case in KEEPING if case.name != "dist"])
def test_a_compiled_graph_gives_the_right_gradient_or_an_error(case, change, device, launches):
    torch._dynamo.reset()
    x, y = operands(device)
    with saved_tensors_hooks(lambda saved: saved.detach(), change):
        result = torch.compile(case.function, backend="aot_eager", fullgraph=True)(x, y)
    assert launches
    if change is torch.Tensor.double and case.name not in ("cdist", "pdist", "knn"):
        close(step(lambda *_: result, x, y), step(case.torch, x, y))
    else:
        with pytest.raises((RuntimeError, IndexError)):
            scalar(result).backward()


def test_compiled_cdist_refuses_rows_that_have_become_narrower(device):
    torch._dynamo.reset()
    x, y = operands(device)
    result = torch.compile(tritongrad.cdist, backend="aot_eager", fullgraph=True)(x, y)
    y.data = y.new_ones(3, 1)
    with pytest.raises(RuntimeError, match="saved for backward"):
        torch.autograd.grad(result.sum(), x)


@each(SAVING)
def test_a_parameter_made_in_inference_mode_gets_no_graph(case, device, launches):
    with torch.inference_mode():
        x, y = (torch.nn.Parameter(operand.detach().clone()) for operand in operands(device))
        given = [torch.nn.Parameter(each) for each in case.given(x, y)]
    results = tensors(getattr(tritongrad, case.name)(*given, *case.args))
    close(results, tensors(case.torch(x.detach(), y.detach())))
    assert launches and not any(result.requires_grad for result in results)
    if case.name in ("cumsum", "cumprod"):
        assert not getattr(tritongrad, case.name)(x, 1, dtype=torch.float16).requires_grad
    if case.name in ("dist", "cdist"):
        for form in (case.function, case.torch):
            with pytest.raises(RuntimeError, match="Inference tensors cannot be saved"):
                form(x, torch.ones(y.shape, device=device))
