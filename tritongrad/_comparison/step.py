"""The user's training step, and the ways in which it can be run."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from time import perf_counter
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from tritongrad._comparison.snapshot import RandomState, Snapshot
from tritongrad._patching import patch, unpatch
from tritongrad._routing import modes, router
from tritongrad._switch import enabled


class Side(NamedTuple):
    """One way to run the step. By default only the code's own calls of tritongrad reach it."""

    modules: tuple[str, ...] = ()
    """The names of those that are patched."""
    whole_step: bool = False
    """Whether all of forward runs inside `enabled()`."""
    routed: bool = True


TORCH, AS_WRITTEN, WHOLE_STEP = Side(routed=False), Side(), Side(whole_step=True)


def tensors_of(module: Module) -> Iterator[Tensor]:
    """Its parameters, its buffers, and the tensors that it or its parts hold as plain attributes."""
    plain = (value for part in module.modules() for value in vars(part).values() if isinstance(value, Tensor))
    return itertools.chain(module.parameters(), module.buffers(), plain)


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
        named = _named(model)
        self.model, self._loss = model if isinstance(model, Module) else Module(), loss
        self.trained = {name: x for name, x in named.items() if x.requires_grad}
        if not self.trained:
            raise ValueError("compare() needs a parameter or a tensor that requires a gradient")
        if isinstance(model, torch.nn.parallel.DistributedDataParallel) or router.any_dtensor(tuple(named.values())):
            raise ValueError(
                "compare() would run a different number of steps on each rank, and hang. "
                "Give it the model before it is wrapped or sharded."
            )
        self._tensors = [*named.values(), *tensors_of(self.model)]
        self.accelerators = {x.device for x in self._tensors if not (x.is_cpu or x.is_meta)}
        self.snapshot, self._random = Snapshot(self.model), RandomState(self.accelerators)
        self._side = AS_WRITTEN

    @contextlib.contextmanager
    def leaving_no_trace(self) -> Iterator[None]:
        try:
            self.snapshot.keep(self._tensors)
            yield
        finally:
            self._random.restore()
            self.snapshot.restore()

    @contextlib.contextmanager
    def on(self, side: Side) -> Iterator[None]:
        """Set the model up for `side`. Each time, the steps inside draw the same random numbers."""
        self._side = side
        unpatch(self.model)
        for name in side.modules:
            patch(self.model.get_submodule(name))
        self._random.restore()
        self.snapshot.zero_grad()
        with modes.routing(modes.current.mode if side.routed else "never"):
            yield

    def forward(self) -> Tensor:
        with enabled() if self._side.whole_step else contextlib.nullcontext():
            loss = self._loss()
        if not isinstance(loss, Tensor):
            raise TypeError(f"the loss function must return a tensor, but returned {type(loss).__name__}")
        if not loss.requires_grad:
            raise ValueError("the loss has no gradient. Is it detached, or is compare() inside torch.no_grad()?")
        return loss.sum() if loss.ndim else loss

    def run(self) -> None:
        self.snapshot.zero_grad()
        self.forward().backward()  # a reentrant checkpoint refuses autograd.grad

    def clock(self) -> float:
        """Seconds, once the devices have caught up."""
        for device in self.accelerators:
            torch.accelerator.synchronize(device)
        return perf_counter()

    def seconds(self, side: Side, count: int = 1) -> float:
        """The mean of `count` steps in a row."""
        with self.on(side):
            start = self.clock()
            for _ in range(count):
                self.run()
            return (self.clock() - start) / count
