"""A case made real: its tensors on a device, and the step that each provider runs on them."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

import tritongrad
from benchmarks.case import Case, Forward, is_inexact
from benchmarks.libraries import LIBRARIES
from tritongrad._tools.timing import Provider

Step = Callable[[], tuple[Sequence[torch.Tensor], Sequence[torch.Tensor]]]  # -> outputs, gradients

# The ATen ops that do each op's work. FlagGems gets to override those it has, and nothing else.
_ATEN_OPS = {
    "cummax": ("cummax", "cummaxmin_backward"),
    "cummin": ("cummin", "cummaxmin_backward"),
    "cdist": ("_cdist_forward", "_cdist_backward"),
    "pdist": ("_pdist_forward", "_pdist_backward"),
    "diagonal": ("diagonal_backward",),
    "split": ("cat",),
}


class Unavailable(Exception):
    """The provider has no code for this case."""


def leaves(inputs: Sequence[Any]) -> list[torch.Tensor]:
    """The tensors and parameters among the inputs that get a gradient."""
    tensors = [x for item in inputs for x in (item.parameters() if isinstance(item, torch.nn.Module) else [item])]
    return [x for x in tensors if getattr(x, "requires_grad", False)]


def _widened(x: torch.Tensor) -> torch.Tensor:
    wide = torch.promote_types(x.dtype, torch.float64)
    return x.detach().to(wide).requires_grad_(x.requires_grad) if is_inexact(x) else x


def as_sequence(outputs: Any) -> Sequence[torch.Tensor]:
    return (outputs,) if isinstance(outputs, torch.Tensor) else outputs


@functools.cache
def _compiled(forward: Forward) -> Forward:
    import torch._dynamo

    # Many cases share one code object, and each needs its own specialisation.
    torch._dynamo.config.recompile_limit = 256
    return torch.compile(forward, fullgraph=True, dynamic=False)


def _flaggems_scope(op: str) -> Callable[[], AbstractContextManager[Any]]:
    import flag_gems

    wanted = _ATEN_OPS.get(op, (op,))
    names = [name for name, entries in flag_gems.FULL_CONFIG_BY_FUNC.items() if any(e[0] in wanted for e in entries)]
    if not names:
        raise Unavailable(f"FlagGems has no {op}")
    return lambda: flag_gems.use_gems(include=names)


class Workload:
    def __init__(self, case: Case, device: str) -> None:
        torch.manual_seed(0)
        self.case = case
        self.device = device
        self.inputs = case.inputs(device)
        # Drawn in the first step, since an extra forward just to learn the shapes costs a slow peer 0.1 s.
        self._incoming: list[torch.Tensor] = []

    def provider(self, name: str) -> Provider:
        case = self.case
        if name == "ours":
            return Provider(self._step(case.ours))
        if name == "always":
            return Provider(self._step(case.ours), lambda: tritongrad.routing("always"))
        if name == "compile":
            return Provider(self._step(_compiled(case.eager)))
        if name == "flaggems":
            return Provider(self._step(case.eager), _flaggems_scope(case.op))
        if name == "float64":
            return Provider(self._step(case.exact or case.eager, list(map(_widened, self.inputs)), widen=True))
        if library := LIBRARIES.get(name):
            inputs = library.inputs(*self.inputs)
            return Provider(self._step(lambda *inputs: library.forward(*inputs, *case.arguments), inputs))
        return Provider(self._step(getattr(case, name)))

    def _step(self, forward: Forward, inputs: Sequence[Any] = (), widen: bool = False) -> Step:
        inputs = inputs or self.inputs
        wanted, incoming = leaves(inputs), self._incoming

        def step() -> tuple[Sequence[torch.Tensor], Sequence[torch.Tensor]]:
            outputs = as_sequence(forward(*inputs))
            if not wanted:
                return outputs, ()
            roots = outputs if is_inexact(outputs[-1]) else outputs[:-1]  # indices come last
            if not incoming:
                dtypes = [self.case.dtype if widen else y.dtype for y in roots]
                incoming.extend(
                    torch.randn(y.shape, dtype=t, device=y.device) for y, t in zip(roots, dtypes, strict=True)
                )
            return outputs, torch.autograd.grad(roots, wanted, list(map(_widened, incoming)) if widen else incoming)

        return step
