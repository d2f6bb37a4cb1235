"""Calls at the edge of what torch accepts."""

import pytest
import torch
from support import log_launches
from torch.nn.functional import embedding

import tritongrad

DISTANCES = {
    "dist": lambda x, p: tritongrad.dist(x[:, None], x, p, dim=-1),
    "cdist": lambda x, p: tritongrad.cdist(x, x, p),
    "pdist": tritongrad.pdist,
}


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("p", [1, 2, 3, torch.inf])
@pytest.mark.parametrize("name", DISTANCES)
def test_a_zero_distance_has_a_zero_gradient_even_under_a_root(name, p, create_graph, rig):
    x = torch.tensor([[1.0, 2], [1, 2], [5, 2]], device=rig.device, requires_grad=True)
    (grad,) = torch.autograd.grad(DISTANCES[name](x, p).sqrt().sum(), x, create_graph=create_graph)
    pull = 0.25 if name == "pdist" else 0.5
    torch.testing.assert_close(grad.cpu(), torch.tensor([[-pull, 0], [-pull, 0], [2 * pull, 0]]))
    assert rig.work


@pytest.mark.parametrize("stride, wide", [(1, False), (128, True)])
def test_pdist_reaches_a_strided_gradient_with_wide_offsets(stride, wide, device, tune, monkeypatch):
    """No kernel runs, and on the CPU the 4 GiB of the gradient are never touched."""
    log_launches(monkeypatch, launches := [], run=None)
    x = torch.ones(6000, 16, dtype=torch.bfloat16, device=device, requires_grad=True)
    result = tritongrad.pdist(x, 1)
    launches.clear()
    torch.autograd.grad(result, x, result.new_empty_strided(result.shape, (stride,)))
    assert {launch.kernel.wide for launch in launches} == {wide}


def test_an_exponent_beyond_fp32_goes_to_torch(rig):
    with tritongrad.record() as calls:
        tritongrad.pdist(torch.rand(3, 2, device=rig.device), 1e35)
    assert calls[0].path == "torch" and not rig.work


@pytest.mark.parametrize("take", [lambda w: tritongrad.chunk(w, 2), lambda w: [tritongrad.index(w, ...)]])
def test_sparse_gradients_pass_through(take, rig):
    weight = torch.ones(4, 3, device=rig.device, requires_grad=True)
    pieces = take(weight)
    assert isinstance(pieces[0].grad_fn, torch.autograd.function.BackwardCFunction)
    sum(embedding(torch.tensor([0], device=rig.device), piece, sparse=True).sum() for piece in pieces).backward()
    assert weight.grad.is_sparse
    assert weight.grad.to_dense()[:, 0].tolist() == [1, 0, len(pieces) - 1, 0]


@pytest.mark.parametrize("op", [lambda x: tritongrad.cummax(x, 0).values, lambda x: tritongrad.dist(x, x * 2)])
def test_inference_mode_wins_over_enable_grad(op, rig):
    weight = torch.nn.Parameter(torch.randn(3, 2, device=rig.device))
    expected = [op(weight) for _ in range(2)][-1]  # the router remembers the second call
    with torch.inference_mode(), torch.enable_grad():
        found = op(weight)
    assert torch.equal(found, expected) and not found.requires_grad and rig.work


def test_a_subclass_whose_backward_would_be_ignored_is_refused():
    with pytest.raises(TypeError, match="would ignore"):

        class Negated(tritongrad.Select):
            backward = staticmethod(lambda ctx, grad: -grad)
