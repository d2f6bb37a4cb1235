"""The user's training step, and the variants in which it is run."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from tritongrad._core.modes import routing
from tritongrad._switch.mode import enabled
from tritongrad._switch.patching import patch, unpatch
from tritongrad._tools.compare.snapshot import Snapshot


class Variant(NamedTuple):
    """Where tritongrad is switched on. By default only the code's own calls reach it."""

    patched: tuple[str, ...] = ()
    whole_step: bool = False
    routed: bool = True


TORCH, AS_WRITTEN, WHOLE_STEP = Variant(routed=False), Variant(), Variant(whole_step=True)


def refuse_unsupported(module: Module, tensors: Iterable[Tensor] = ()) -> None:
    tensors = [*tensors, *module.parameters(recurse=False), *module.buffers(recurse=False)]
    if any(map(torch.nn.parameter.is_lazy, tensors)):
        raise ValueError("compare() would initialise a lazy Module. Run the model once first.")
    classes = {cls.__name__ for each in (module, *tensors) for cls in type(each).__mro__}
    if classes & {"DistributedDataParallel", "FullyShardedDataParallel", "DTensor"}:
        raise ValueError(
            "compare() would run a different number of steps on each rank, and hang. "
            "Give it the model before it is wrapped or sharded."
        )


def _named(model: Module | Tensor | Iterable[Tensor]) -> dict[str, Tensor]:
    if isinstance(model, Module):
        return dict(model.named_parameters())
    tensors = list(model) if isinstance(model, Iterable) and not isinstance(model, Tensor) else [model]
    for x in tensors:
        if not isinstance(x, Tensor):
            raise TypeError(f"compare() takes a Module, a tensor or an iterable of tensors, but got {type(x).__name__}")
        if not x.is_leaf:
            raise ValueError("compare() takes the leaf tensors that are trained, but got one that was computed")
    return {f"tensor {at}": x for at, x in enumerate(tensors)}


class Step:
    """Forward and backward of `loss`."""

    def __init__(self, model: Module | Tensor | Iterable[Tensor], loss: Callable[[], Tensor]) -> None:
        if not callable(loss) or loss is model:
            raise TypeError(
                "compare() takes the loss as a function of no arguments, such as `lambda: model(x).sum()`, "
                f"but got {type(loss).__name__}"
            )
        self.model, self.loss = model if isinstance(model, Module) else Module(), loss
        self.trained = {name: x for name, x in _named(model).items() if x.requires_grad}
        if not self.trained:
            raise ValueError("compare() needs a parameter or a tensor that requires a gradient")
        refuse_unsupported(self.model, self.trained.values())
        self.snapshot, self.variant, self.calls = Snapshot(loss), AS_WRITTEN, 0
        self.uses_tritongrad = True
        """Whether the code calls tritongrad even with its model unpatched. The first step finds out."""

    @contextlib.contextmanager
    def running(self, variant: Variant) -> Iterator[None]:
        """Set the model up for `variant`. Each time, the steps inside draw the same random numbers."""
        self.variant = variant
        unpatch(self.model)
        for name in variant.patched:
            patch(self.model.get_submodule(name))
        self.snapshot.rewind_generators()
        self._zero_grad()
        with contextlib.ExitStack() as stack:
            if not variant.routed:
                stack.enter_context(routing("never"))
            if self.uses_tritongrad:  # routing() does not reach autograd's threads, on which a checkpoint recomputes
                stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            yield

    def _zero_grad(self) -> None:
        for x in self.snapshot.leaves:
            x.grad = None

    def forward(self) -> Tensor:
        self.calls += 1
        with enabled() if self.variant.whole_step else contextlib.nullcontext():
            loss = self.loss()
        if not isinstance(loss, Tensor):
            raise TypeError(f"the loss function must return a tensor, but returned {type(loss).__name__}")
        if not loss.requires_grad:
            raise ValueError("the loss has no gradient. Is it detached, or is compare() inside torch.no_grad()?")
        return loss.sum() if loss.ndim else loss

    def run(self) -> None:
        self._zero_grad()
        self.forward().backward()  # a reentrant checkpoint refuses autograd.grad
