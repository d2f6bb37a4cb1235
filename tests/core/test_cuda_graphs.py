"""Nothing reads the device from the host, so CUDA graphs capture forward and backward."""

import contextlib

import pytest
import torch
from public import CASES, close, operands, raw_gradients, step

import tritongrad

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:Synchronization debug mode")]


def fused(x, y):
    return x[0], x[2], x[:, 1:], x.diagonal(), y[0], y[1]


def many_pieces(x, y):
    return x.repeat(40, 1).unbind()[::2]


def loop(x, y):
    long = x.repeat(8, 1)
    out = torch.zeros_like(long)
    for t in range(len(long)):
        out[t] = out[t - 1] / 2 + long[t] * y[0]
    return out


def host_scalar(x, y):
    return x.dist(torch.tensor(0.5)), torch.tensor(0.5).dist(y)


def long_axis(x, y):
    line = x.flatten().repeat(4096) * torch.linspace(0, 1, 12 * 4096, device=x.device)
    return line.cummax(0).values.mean(), line.dist(y.flatten().repeat(4096)) / 256


def searches(ops):
    """Large enough for tensor cores, and for torch's sort in backward. The copies of a row of y tie."""

    def run(x, y):
        queries, rows = x.repeat(8192, 4), y.repeat(256, 4)
        nearest = ops.knn(queries, rows, 1)[0] if ops is tritongrad else exact(queries, rows).amin(1)
        return nearest.mean(), (ops.cdist if ops is tritongrad else exact)(queries, rows).mean()

    def exact(a, b):
        return torch.cdist(a.double(), b.double()).float()

    return run


def raw(ops):
    return lambda x, y: (x * y, raw_gradients(ops, x.detach(), y.detach()))


PAIRS = [
    *(pytest.param(case.function, case.torch, id=case.name) for case in CASES),
    *(
        pytest.param(tritongrad.enabled()(function), function, id=function.__name__)
        for function in (fused, many_pieces, loop, host_scalar, long_axis)
    ),
    pytest.param(raw(tritongrad), raw(torch.ops.aten), id="raw_gradients"),
    pytest.param(searches(tritongrad), searches(torch), id="searches"),
]


@pytest.fixture(autouse=True)
def always():
    with tritongrad.routing("always"):
        yield


def detached_step(function, x, y):
    """A graph that stayed alive would tie the leaves' nodes to the stream that it was built on."""
    outputs, grads = step(function, x, y)
    return [output.detach() for output in outputs], grads


@contextlib.contextmanager
def no_synchronising():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize(("ours", "stock"), PAIRS)
def test_no_synchronisation_then_capture_and_replay(ours, stock, device, launches):
    x, y = operands(device)
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side), no_synchronising():
        detached_step(ours, x, y)
    torch.cuda.synchronize()

    launches.clear()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        captured = detached_step(ours, x, y)
    assert launches

    for _ in range(2):
        fresh = operands(device)
        with torch.no_grad():
            x.copy_(fresh[0])
            y.copy_(fresh[1])
        graph.replay()
        close(captured, detached_step(stock, *fresh))


def test_the_debug_mode_sees_a_synchronisation_in_backward(device):
    x, _ = operands(device)
    x.register_hook(lambda grad: grad * grad.sum().item())
    with no_synchronising(), pytest.raises(RuntimeError, match="synchroniz"):
        x.sum().backward()


@pytest.mark.parametrize("flipped", [False, True])
@pytest.mark.parametrize("trained", [False, True])
def test_dist_with_a_cpu_scalar(flipped, trained, device):
    x, scalar = operands(device)[0], torch.tensor(0.5, requires_grad=trained)
    pair, leaves = (scalar, x) if flipped else (x, scalar), (x, scalar) if trained else (x,)
    with tritongrad.record() as calls:
        ours = step(lambda *_: tritongrad.dist(*pair), *leaves)
    assert [call.path for call in calls] == ["torch" if trained else "triton"]
    close(ours, step(lambda *_: (x - scalar).norm(), *leaves))


def test_autocast_leaves_an_explicit_dtype_and_float64_alone(device):
    x, _ = operands(device)
    with torch.autocast("cuda", torch.bfloat16), tritongrad.record() as calls:
        ours, stock = (
            [ops.cumsum(x.bfloat16(), 1, dtype=torch.bfloat16), ops.cumsum(x.double(), 1)]
            for ops in (tritongrad, torch)
        )
    assert [call.path for call in calls] == ["triton"] * 2
    torch.testing.assert_close(ours, stock, rtol=0.03, atol=0.03)
