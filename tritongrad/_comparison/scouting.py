"""The first step, in torch's ops, which shows what the loss touches and how it is written."""

import warnings
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.modules.module import register_module_forward_pre_hook

from tritongrad._comparison.graph import leaves, nodes
from tritongrad._comparison.patterns import Patterns
from tritongrad._comparison.places import Line
from tritongrad._comparison.step import TORCH, Step, tensors_of
from tritongrad._routing import private
from tritongrad._routing.calls import record


class Findings(NamedTuple):
    patterns: dict[str, Line]
    """The ops that could replace some of the code, and where."""
    calls_us: bool
    """Whether the code uses tritongrad even with its model unpatched."""


def scout(step: Step) -> Findings:
    """Tensors that the loss reaches outside the model are added to the snapshot, before the step can change them."""

    def keep(module: Module, args: object) -> None:
        private.outside_selective_checkpoints(private.outside_transforms, step.snapshot.keep, tensors_of(module))

    def keep_leaves(*roots: Tensor) -> None:
        step.snapshot.keep(leaves(*roots))
        for node in nodes(*roots):
            private.after_reentrant_recomputation(node, keep_leaves)

    with (
        step.on(TORCH),
        torch.compiler.set_stance("force_eager"),  # or the hook and the mode would be compiled in
        register_module_forward_pre_hook(keep),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Using `torch.compile.module.` when there are global hooks")
        with record() as calls, Patterns() as patterns:
            loss = step.forward()
        keep_leaves(loss)
        loss.backward()
    if all(x.grad is None for x in step.trained.values()):
        raise ValueError("the loss depends on none of the parameters or tensors that compare() was given")
    return Findings(patterns.found, bool(calls))
