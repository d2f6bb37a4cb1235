"""An op, specialized to one signature: the same options, and operands of the same shapes, strides and dtypes."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from tritongrad._core import calls, checks
from tritongrad._core.compiler import KernelFailure
from tritongrad._core.plan import Runnable
from tritongrad._torch import context
from tritongrad._torch.context import escapes_guards
from tritongrad._torch.guards import Guard, guard_for


class Specialization:
    """It plans each direction when that first runs, and from then on only replays the plan.

    Without `kernels`, torch's ops compute and save the same tensors. So a checkpoint may recompute either form with
    the other.
    """

    def __init__(self, function: Any, settings: Any, differentiable: bool, kernels: bool = True) -> None:
        self.function, self.settings, self.differentiable, self.kernels = function, settings, differentiable, kernels
        self.forward_plan: Runnable | None = None
        self.backward_plans: dict[Hashable, tuple[Guard, Runnable]] = {}
        """By the strides of the incoming gradients and the saved tensors, which forward cannot know."""
        self.saved: list[tuple[Any, ...]] = []
        """The shape, device and dtype of each tensor that forward saves."""

    def forward(self, *operands: Tensor) -> Sequence[Tensor]:
        """What forward's kernels write."""
        if self.kernels:
            if self.forward_plan is None:
                self.forward_plan = self.function.plan_forward(self.settings, *operands)
            try:
                return self.forward_plan.run(*operands)
            except KernelFailure:
                pass
        return self.function.forward_in_torch(self.settings, *operands)

    def save(self, ctx: Any, *saved: Tensor) -> None:
        """Leave this specialization and the `saved` tensors on a node."""
        ctx.spec = self
        ctx.set_materialize_grads(False)
        if saved:
            ctx.save_for_backward(*saved)
            self.saved = self.saved or [(x.shape, x.device, x.dtype) for x in saved]

    def backward(self, *tensors: Tensor, reads: int | None = None) -> Sequence[Tensor] | None:
        """What backward's kernels write, from the incoming gradients and then the saved tensors, or `reads` of them.

        None means that torch's ops must do the work: a graph of this backward is being built, a tensor is more than
        its memory, or a kernel failed.
        """
        if is_dynamo_compiling() or is_grad_enabled() or not self.kernels:
            plan = None
            self.came_back_intact(tensors)
        else:
            known = self.backward_plans.get(strides := tuple(map(Tensor.stride, tensors)))
            hit = known and known[0](*tensors) and not escapes_guards()
            plan = known[1] if known and hit else self._plan_backward(strides, tensors, reads)
        if plan is not None:
            try:
                return plan.run(*tensors[:reads])
            except KernelFailure:
                pass
        elif not is_dynamo_compiling() and self.kernels and context.can_route() and context.only_grad_and_vmap():
            return self.function.transformed_backward(self, tensors, reads)  # as in a vmap over `autograd.grad`
        calls.note_formulas()
        return None

    def _plan_backward(self, strides: Hashable, tensors: Sequence[Tensor], reads: int | None) -> Runnable | None:
        if not (self.came_back_intact(tensors) and checks.readable(*tensors)):
            return None
        if len(self.backward_plans) >= 16:
            self.backward_plans.clear()
        plan = self.function.plan_backward(self.settings, *tensors[:reads])
        self.backward_plans[strides] = guard_for(*tensors), plan
        return plan

    def came_back_intact(self, tensors: Sequence[Tensor]) -> bool:
        """Whether the saved tensors, with which these end, kept their dtypes. Another shape or device is an error.

        A saved-tensor hook or an assignment to `.data` can change them, and a kernel would then read out of bounds.
        """
        same = True
        for at, (shape, device, dtype) in enumerate(self.saved, -len(self.saved)):
            x = tensors[at]
            if x.shape != shape or x.device != device:
                raise RuntimeError(
                    f"a tensor that was saved for backward with shape {tuple(shape)} on {device} came back with shape "
                    f"{tuple(x.shape)} on {x.device}. Was its .data replaced, or did a saved-tensor hook change it?"
                )
            same = same and x.dtype == dtype
        return same


@functools.lru_cache(1024)
def _slot(*signature: Hashable) -> list[Runnable]:
    return []


def run_planned(planner: Callable[..., Runnable], settings: Hashable, *tensors: Tensor) -> Sequence[Tensor]:
    """Plan once for each layout, and replay: for kernels that the router does not reach. A failure is the caller's."""
    slot = _slot(planner, settings, *[(x.shape, x.stride(), x.dtype, x.device) for x in tensors])
    if not slot:
        slot.append(planner(settings, *tensors))
    return slot[0].run(*tensors)
