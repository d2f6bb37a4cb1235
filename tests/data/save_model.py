"""Makes model-VERSION.pt, with the release that is first on the path: `python save_model.py 0.1.0`."""

import sys
from pathlib import Path

import torch

import tritongrad
from tritongrad import distributed, nn, strided

model = torch.nn.ModuleDict(
    {
        "diagonal": nn.Diagonal(1, 0, 1),
        "slice": nn.Slice(1, 1, 4, 2),
        "narrow": nn.Narrow(1, 1, 2),
        "select": nn.Select(0, -1),
        "index": nn.Index((slice(1, None), None, 2)),
        "views": nn.Views(0, slice(None, 2)),
        "split": nn.Split(2, 1),
        "split_with_sizes": nn.SplitWithSizes([1, 3], 1),
        "chunk": nn.Chunk(2, 1),
        "unbind": nn.Unbind(1),
        "tensor_split": nn.TensorSplit([3, 1], 1),
        "cummax": nn.CumMax(1),
        "cummin": nn.CumMin(1),
        "cumsum": nn.CumSum(1),
        "cumprod": nn.CumProd(1),
        "logcumsumexp": nn.LogCumSumExp(1),
        "dist": nn.Dist(2),
        "cdist": nn.CDist(2.0),
        "pdist": nn.PDist(2.0),
    }
)
model.named = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (tritongrad, distributed, nn, strided)
    for name in module.__all__
    if callable(getattr(module, name))
}
model.applies = {name: getattr(tritongrad, name).apply for name in nn.__all__}
with tritongrad.routing("auto"), tritongrad.record() as model.calls:
    tritongrad.select(torch.ones(2, 3), 0, 0)
    with tritongrad.routing("never"):
        model.routing = tritongrad.routing("never")
with model.routing:
    model.switch, model.rule = tritongrad.enabled(), distributed.split_rule(2, 1, 2)
torch.save(model, Path(__file__).with_name(f"model-{sys.argv[1]}.pt"))
