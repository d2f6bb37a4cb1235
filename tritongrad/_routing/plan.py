"""Plans, and the cache in which a training loop finds everything decided."""

from collections.abc import Callable, Hashable, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tritongrad._routing import calls
from tritongrad._routing.shortcuts import describe

if TYPE_CHECKING:
    from tritongrad._routing.function import Function

Run = Callable[..., Sequence[Tensor]]
"""From tensors to new tensors: planned kernels, or torch ops in their place."""
_shape = attrgetter("shape")


class Recent(dict[Hashable, Any]):
    """What was planned for the last few layouts. Keeping it for every length would only feed the collector."""

    def remember(self, layouts: Hashable, planned: Any) -> Any:
        if len(self) >= 64:
            self.clear()
        self[layouts] = planned
        return planned


class Plan:
    """One sort of call of an op: what it saves, and both directions' kernels for each layout that they meet."""

    kernels = True

    def __init__(self, function: type["Function"], settings: Any, differentiable: bool) -> None:
        self.function, self.settings, self.differentiable = function, settings, differentiable
        self.saved: list[tuple[torch.dtype, torch.device]] = []
        self._forwards, self._backwards = Recent(), Recent()

    def forward(self, *operands: Tensor) -> Sequence[Tensor]:
        """Run the kernels. If they serve any layout, they take this method's place."""
        layouts = (*map(_shape, operands), *map(Tensor.stride, operands))
        run = self._forwards.get(layouts)
        if run is None:
            run = self._forwards.remember(layouts, self.function.plan_forward(self.settings, *operands))
            if self.function.one_shape:
                vars(self)["forward"] = run
        return run(*operands)

    def keep(self, ctx: Any, *saved: Tensor) -> None:
        """Leave this plan and the `saved` tensors on the node."""
        ctx.plan = self
        ctx.set_materialize_grads(False)
        if saved:
            ctx.save_for_backward(*saved)
            self.saved = self.saved or [(x.dtype, x.device) for x in saved]
            if not self.function.one_shape:
                ctx.shapes = tuple(map(_shape, saved))

    def backward(self, ctx: Any, *tensors: Tensor | None) -> Sequence[Tensor] | None:
        """Run the kernels on the incoming gradients and then the saved tensors. None if torch's ops must do the work.

        That is when a graph of this backward is being built, or a tensor is more than its memory.
        """
        function, exact = self.function, not self.function.one_shape
        kinds = None if is_dynamo_compiling() or torch.is_grad_enabled() else describe(tensors, exact)
        key, read = (kinds, ctx.shapes) if exact and self.saved else kinds, tensors[: function.backward_reads]
        run = kinds and self._backwards.get(key)
        # Kernels that take any layout check the shapes themselves, but only of what they read.
        if not run or (not exact and function.backward_reads and _shape(tensors[-1]) != _shape(tensors[0])):
            if not (self._intact(ctx, tensors) and kinds and self.kernels):
                calls.note_formulas()
                return None
            run = self._backwards.remember(key, function.plan_backward(self.settings, *read))
        return run(*read)

    def _intact(self, ctx: Any, tensors: Sequence[Any]) -> bool:
        """Whether the saved tensors kept their dtypes. With another shape or device there is no gradient to be had.

        A saved-tensor hook or an assignment to `.data` can change them, and a kernel would then read out of bounds.
        """
        same = True
        for at, (dtype, device) in enumerate(self.saved, -len(self.saved)):
            x, shape = tensors[at], tensors[0].shape if self.function.one_shape else ctx.shapes[at]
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
    """It starts afresh when full. An entry weighs as many items as its key and settings: a split may list thousands."""

    capacity = 1 << 18
    _weight = 0

    def remember(self, key: Hashable, value: Any, settings: Any = None) -> Any:
        if self._weight >= self.capacity:
            self.clear()
        self._weight = _items((key, settings)) + (self._weight if self else 0)
        self[key] = value
        return value


def _items(value: Any) -> int:
    value = value.settings if isinstance(value, Plan) else value
    return 1 + sum(map(_items, value)) if isinstance(value, tuple) else 1


cache = Cache()


def run_planned(planner: Callable[..., Run], settings: Hashable, *tensors: Tensor) -> Sequence[Tensor]:
    """Plan once for each layout, and run: for kernels that are reached without the router, as in a compiled graph."""
    key = planner, settings, *[(x.shape, x.stride(), x.dtype, x.device) for x in tensors]
    return (cache.get(key) or cache.remember(key, planner(settings, *tensors)))(*tensors)
