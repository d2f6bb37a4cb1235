"""Plans, and the cache in which a training loop finds everything decided."""

from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tritongrad._routing.shortcuts import describe

if TYPE_CHECKING:
    from tritongrad._routing.function import Function

Run = Callable[..., Sequence[Tensor]]
"""From tensors to new tensors: planned kernels, or torch ops in their place."""


class Plan:
    """One sort of call of an op: forward's kernels, what it saves, and backward's for each layout of gradient."""

    kernels = True

    def __init__(self, function: type["Function"], settings: Any, differentiable: bool) -> None:
        self.function, self.settings, self.differentiable = function, settings, differentiable
        self.saved: list[tuple[torch.Size, torch.dtype, torch.device]] = []
        self._backwards: dict[Hashable, Run] = {}

    def forward(self, *operands: Tensor) -> Sequence[Tensor]:
        """Run the kernels. The first call plans them, and they then take this method's place."""
        run = vars(self)["forward"] = self.function.plan_forward(self.settings, *operands)
        return run(*operands)

    def keep(self, ctx: Any, *saved: Tensor) -> None:
        """Leave this plan and the `saved` tensors on the node."""
        ctx.plan = self
        ctx.set_materialize_grads(False)
        if saved:
            ctx.save_for_backward(*saved)
            self.saved = self.saved or [(x.shape, x.dtype, x.device) for x in saved]

    def backward(self, *tensors: Tensor | None) -> Sequence[Tensor] | None:
        """Run the kernels on the incoming gradients and then the saved tensors. None if torch's ops must do the work.

        That is when a graph of this backward is being built, or a tensor is more than its memory.
        """
        layouts = None if is_dynamo_compiling() or torch.is_grad_enabled() else describe(tensors)
        read = tensors[: self.function.backward_reads]
        run = layouts and self._backwards.get(layouts)
        if not run:
            if not (self._intact(tensors) and layouts and self.kernels):
                return None
            if len(self._backwards) >= 32:
                self._backwards.clear()
            run = self._backwards[layouts] = self.function.plan_backward(self.settings, *read)
        return run(*read)

    def _intact(self, tensors: Sequence[Any]) -> bool:
        """Whether the saved tensors kept their dtypes. With another shape or device there is no gradient to be had.

        A saved-tensor hook or an assignment to `.data` can change them, and a kernel would then read out of bounds.
        """
        same = True
        for at, (shape, dtype, device) in enumerate(self.saved, -len(self.saved)):
            x = tensors[at]
            if x.shape != shape or x.device != device:
                raise RuntimeError(
                    f"a tensor that was saved for backward with shape {tuple(shape)} on {device} came back with shape "
                    f"{tuple(x.shape)} on {x.device}. Was its .data replaced, or did a saved-tensor hook change it?"
                )
            same = same and x.dtype == dtype
        return same


class TorchPlan(Plan):
    """A plan's twin in torch ops. It saves the same tensors, so a checkpoint may recompute either with the other."""

    kernels = False

    def forward(self, *operands: Tensor) -> Sequence[Tensor]:
        return self.function.by_torch(self.settings, *operands)


class Cache(dict[Hashable, Any]):
    """It starts afresh when full. An entry has a weight, since a split may list thousands of pieces."""

    capacity = 1 << 18
    _weight = 0

    def remember(self, key: Hashable, value: Any, weight: int) -> Any:
        if self._weight >= self.capacity:
            self.clear()
        self._weight = weight + (self._weight if self else 0)
        self[key] = value
        return value


def weight_of(value: Any) -> int:
    """How many items a key or some settings hold."""
    value = value.settings if isinstance(value, Plan) else value
    return 1 + sum(map(weight_of, value)) if isinstance(value, tuple) else 1


cache = Cache()


def run_planned(planner: Callable[..., Run], settings: Hashable, *tensors: Tensor) -> Sequence[Tensor]:
    """Plan once for each layout, and run: for kernels that are reached without the router, as in a compiled graph."""
    key = planner, settings, *[(x.shape, x.stride(), x.dtype, x.device) for x in tensors]
    return (cache.get(key) or cache.remember(key, planner(settings, *tensors), 16 * len(tensors)))(*tensors)
