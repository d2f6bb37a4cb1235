"""Makes model-VERSION.pt and patched-VERSION.pt. From the root: `PYTHONPATH=.:tests python tests/data/save_model.py`.

Run it once for each release, and never for an earlier one: the files must stay as that release wrote them.
"""

import functools
from pathlib import Path

import torch
from accelerate import hooks
from saved_classes import Copies, Sums, Task, doubled, plus_one

import tritongrad
from tritongrad import distributed, nn, patch, strided, unpatch
from tritongrad.compat import pyg, pytorch3d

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
        "linear_scan": nn.LinearScan(1),
        "selective_scan": nn.SelectiveScan(),
        "knn": nn.KNN(2),
        "chamfer": nn.Chamfer(),
        "farthest_points": nn.FarthestPoints(2),
    }
)
model.named = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (tritongrad, distributed, nn, strided, pyg, pytorch3d)
    for name in module.__all__
    if callable(getattr(module, name))
}
model.applies = {name: getattr(tritongrad, name).apply for name in nn.__all__ if hasattr(tritongrad, name)}
with tritongrad.routing("auto"), tritongrad.record() as model.calls:
    tritongrad.select(torch.ones(2, 3), 0, 0)
    with tritongrad.routing("never"):
        model.routing = tritongrad.routing("never")
with model.routing:
    model.switch, model.rule = tritongrad.enabled(), distributed.split_rule(2, 1, 2)
model.layouts, model.backend = model.rule.infer_forward([0, 1]), Copies()
model.neighbours = tritongrad.knn(torch.zeros(1, 1), torch.tensor([[3.0], [1.0]]), 1)
model.pytorch3d = pytorch3d.knn_points(torch.zeros(1, 1, 1), torch.tensor([[[3.0], [2.0]]]), return_nn=True)
sums = Sums()
model.report = tritongrad.compare(sums, lambda: sums(torch.ones(2, 3)).sum())


def with_own_forward(module):
    module.forward = functools.partial(doubled, module)
    return module


def wrapped(module):
    module.forward = functools.partial(plus_one, module.forward)
    return module


def hooked(module):
    return hooks.add_hook_to_module(module, hooks.ModelHook())


patched = {
    "ordinary": patch(Sums()),
    "nested": patch(torch.nn.Sequential(patch(Sums()), nn.Slice(1))),
    "training_step": patch(Task()),
    "own_forward": patch(with_own_forward(Sums())),
    "wrapped": wrapped(patch(Sums())),
    "hook_removed": hooks.remove_hook_from_module(hooked(patch(Sums()))),
    "unpatched": unpatch(wrapped(patch(Sums()))),
    "method": patch(Sums()).forward,
}
for name, saved in (("model", model), ("patched", patched)):
    torch.save(saved, Path(__file__).with_name(f"{name}-{tritongrad.__version__}.pt"))
