"""How the sampling ops fit into torch: Modules, autograd, transforms, compiled graphs and CUDA graphs."""

import pytest
import torch

import tritongrad
from benchmarks.examples import surface_fit
from tritongrad._core import compiler
from tritongrad._ops.sampling.api import first_within


def group(x, lengths, k):
    chosen = tritongrad.farthest_points(x, k, lengths=lengths, start=lengths // 2)
    centres = x.gather(1, chosen[..., None].expand(-1, -1, 3))
    return centres, first_within(centres, x, 2, 1.0, y_lengths=lengths)


def operands(device, rows=7):
    return torch.randn(2, rows, 3, device=device, requires_grad=True), torch.tensor([rows, 5], device=device)


def test_the_module_and_the_gradient_of_what_is_gathered(rig):
    x, lengths = operands(rig.device)
    chosen = tritongrad.nn.FarthestPoints(3)(x, lengths, start=2)
    assert torch.equal(chosen, tritongrad.farthest_points(x, 3, lengths=lengths, start=2)) and rig.work
    x[0, chosen[0]].sum().backward()
    assert not chosen.requires_grad and set(x.grad[0, :, 0].nonzero().flatten().tolist()) == set(chosen[0].tolist())


@pytest.mark.parametrize("kernels", [True, False])
def test_a_compiled_graph_has_one_node_for_each_op(kernels, rig, monkeypatch):
    """Without kernels too: tracing the reference would unroll its k steps."""
    if not kernels:
        monkeypatch.setattr(compiler, "has_kernels", lambda device: False)
    graphs = []

    def backend(graph, inputs):
        graphs.append([str(node.target) for node in graph.graph.nodes])
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch._dynamo.reset()
    compiled = torch.compile(group, backend=backend, fullgraph=True, dynamic=True)
    for rows, k in (7, 4), (9, 5):
        x, lengths = operands(rig.device, rows)
        rig.work.clear()
        found = compiled(x, lengths, k)
        assert len(rig.work) == 2 * kernels and found[0].requires_grad
        torch.testing.assert_close(found, group(x, lengths, k), rtol=0, atol=0)
    (targets,) = graphs
    assert [name.split(".")[1] for name in targets if "tritongrad" in name] == ["farthest_points", "first_within"]


def test_vmap_and_meta_tensors(device):
    x, lengths = operands(device)
    mapped = torch.vmap(lambda x, lengths: tritongrad.farthest_points(x, 6, lengths=lengths))(x, lengths)
    assert torch.equal(mapped, tritongrad.farthest_points(x, 6, lengths=lengths))
    assert [each.shape for each in group(*operands("meta"), 4)] == [(2, 4, 3), (2, 4, 2)]


def test_the_example_fit_lowers_its_loss(device):
    with tritongrad.routing("never"):
        losses = surface_fit.fit(*surface_fit.build(device.type, True), 3)
    assert (losses.diff() < 0).all()


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1000, 70_000])
def test_a_cuda_graph_replays_on_new_rows(rows, rig):
    x, lengths = operands(rig.device, rows)
    x, graph = x.detach(), torch.cuda.CUDAGraph()
    lengths[1] = 700
    group(x, lengths, 500)
    with torch.cuda.graph(graph):
        found = group(x, lengths, 500)
    for _ in range(2):
        x.normal_()
        graph.replay()
        torch.testing.assert_close(found, group(x, lengths, 500), rtol=0, atol=0)


@pytest.mark.gpu
def test_rounds_on_several_streams_share_the_gpu(rig):
    """Each call asks for programs on every multiprocessor, and waits for none that has not started."""
    clouds, lengths = torch.randn(8, 2, 70_000, 3, device=rig.device), torch.tensor([70_000, 9000], device=rig.device)
    options, found = {"lengths": lengths, "start": lengths // 2}, []
    expected = [tritongrad.farthest_points(x, 500, **options) for x in clouds]
    torch.cuda.synchronize()
    for x in clouds:
        with torch.cuda.stream(torch.cuda.Stream()):
            found.append(tritongrad.farthest_points(x, 500, **options))
    torch.cuda.synchronize()
    torch.testing.assert_close(found, expected)
    assert rig.work
