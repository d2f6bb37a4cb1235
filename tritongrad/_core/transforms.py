"""The adapter that keeps a Function's kernels under torch.func's `vmap`, `grad`, `vjp` and `jacrev`.

torch.func takes a Function apart one transform at a time. Each `grad` records a node, and each `vmap` asks for a
batching rule, until only plain tensors are left. The two Functions here, one for each direction's plan, are written for
that protocol. Their nodes run the op's own `forward` and `backward`, so a transform gets the same autograd as eager
code, which is spared the protocol's host time.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from tritongrad._core import calls, checks, outcomes
from tritongrad._core.batching import Run, vmap_by
from tritongrad._core.compiler import KernelFailure
from tritongrad._core.specialization import Specialization, run_planned
from tritongrad._torch import context, dynamo


def _layers(x: Tensor) -> Iterator[Tensor]:
    """`x` as each transform sees it, from the innermost outwards. The last is the tensor that holds the memory."""
    yield x
    if (inner := torch.func.debug_unwrap(x, recurse=False)) is not x:
        yield from _layers(inner)


def _have_memory(tensors: Sequence[Tensor]) -> bool:
    plain = all(checks.is_plain(torch.func.debug_unwrap(x)) for x in tensors)
    return plain and all(x.numel() and not x.is_meta and x.device == tensors[0].device for x in tensors)


def _is_eager() -> bool:
    return not torch.compiler.is_compiling() and context.can_route() and not torch.jit.is_tracing()


def serves(*operands: Any) -> bool:
    """Whether this is a call under torch.func that a `Transformed` can take."""
    if not (_is_eager() and context.only_grad_and_vmap()):
        return False
    return all(type(x) in checks.PLAIN_TYPES for x in operands) and _have_memory(operands)


@dataclass(frozen=True)
class _Call:
    """What the two Functions take beside their tensors. It is no tuple, since torch.func would look inside one."""

    function: Any
    settings: Any
    kernels: bool
    entry: calls.Entry | None
    """The call in the logs of `record()`, if any is listening."""
    reads: int | None = None

    def launch(self, planner: Any, in_torch: Any, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        if self.kernels:
            try:
                return tuple(run_planned(planner, self.settings, *tensors))
            except KernelFailure:
                pass
        # torch's ops may return an input, or one tensor twice, and autograd needs an object for each result.
        return tuple([x.detach() for x in in_torch(self.settings, *tensors)])

    def runner(self, node: Any) -> Run:
        """For a batching rule: it applies one of the two Functions under the remaining transforms."""
        return lambda settings, *tensors: node.apply(replace(self, settings=settings), *tensors)


def _as_inputs(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Aliases, since torch.func treats a Function worse than an op in two ways that would spoil a derivative.

    It turns grad mode on again for the outer transforms. And of the wrappers that finished transforms left around a
    tensor, it removes only one, so that autograd would not see the tensor inside.
    """
    return [x.view_as(x) if torch.is_grad_enabled() else x.detach() for x in tensors]


class Transformed(Specialization):
    """As much of a specialization as `Function.run` needs under torch.func. Any node is inside `forward`."""

    def __init__(self, function: Any, settings: Any, kernels: bool = True) -> None:
        super().__init__(function, settings, False, kernels)

    def forward(self, *operands: Tensor) -> Sequence[Tensor]:
        entry = calls.listening.latest if self.kernels and calls.listening.logs else None
        call = _Call(self.function, self.settings, self.kernels, entry)
        if self.function.batching.backward is None:
            return _Forward.apply(call, *[x.detach() for x in operands])
        # An operand's own `requires_grad` tells only of the innermost transform, and under `vmap` it is always False.
        tracked = [torch.is_grad_enabled() and any(each.requires_grad for each in _layers(x)) for x in operands]
        wanted = tuple([each and at < self.function.operands for at, each in enumerate(tracked)])
        return _Forward.apply(replace(call, settings=self.settings._replace(wanted=wanted)), *_as_inputs(operands))


class _OfNode(Specialization):
    """The specialization that one transform's node keeps. Forward has run by then, so it only hands the results on."""

    def __init__(self, call: _Call, wanted: tuple[bool, ...], results: Sequence[Tensor]) -> None:
        super().__init__(call.function, call.settings._replace(wanted=wanted), True, call.kernels)
        self.entry, self.results = call.entry, [results]

    def forward(self, *operands: Tensor) -> Sequence[Tensor]:
        return self.results.pop()  # or the node would keep its own results alive

    def backward(self, *tensors: Tensor, reads: int | None = None) -> Sequence[Tensor] | None:
        return gradients(self, tensors, reads, self.entry)


def gradients(
    spec: Specialization, tensors: Sequence[Tensor], reads: int | None, entry: calls.Entry | None = None
) -> Sequence[Tensor] | None:
    """`Specialization.backward` for tensors that torch.func may have wrapped, and with grad mode on or off."""
    served = spec.came_back_intact(tensors) and spec.function.batching and _is_eager() and _have_memory(tensors)
    served = served and (context.only_grad_and_vmap() or not context.transform())
    # A higher derivative would need `torch.func.vjp`, which refuses saved-tensor hooks.
    served = served and not (torch.is_grad_enabled() and context.saved_tensor_hooks())
    kernels = bool(served) and spec.kernels and not context.in_dispatch_mode()
    calls.note_formulas(not kernels)
    call = _Call(spec.function, spec.settings, kernels, entry, reads)
    return _Backward.apply(call, *_as_inputs(tensors)) if served else None


class _Forward(torch.autograd.Function):
    """Forward's plan. What that writes only for backward is a result too, so that each transform can wrap it."""

    @staticmethod
    def forward(call: _Call, *operands: Tensor) -> tuple[Tensor, ...]:
        return call.launch(call.function.plan_forward, call.function.forward_in_torch, operands)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], results: tuple[Tensor, ...]) -> None:
        call, *operands = inputs
        if any(needed := ctx.needs_input_grad[1:]):
            # Each node computes only the gradients that its own transform asks for.
            wanted = tuple(map(operator.and_, call.settings.wanted, needed))
            visible = call.function.forward(ctx, *operands, _OfNode(call, wanted, results))
            ctx.mark_non_differentiable(*results[len(visible) :])
            ctx.visible = len(visible)
            outcomes.watch(ctx, call.entry)

    @staticmethod
    @dynamo.never_a_frame
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *ctx.spec.function.backward(ctx, *grads[: ctx.visible])[: len(ctx.spec.settings.wanted)]

    @staticmethod
    def vmap(info: Any, dims: tuple[int | None, ...], call: _Call, *operands: Tensor) -> tuple[Any, int]:
        return vmap_by(call.function.batching.forward, call.runner(_Forward), call.settings, dims[1:], operands)


class _Backward(torch.autograd.Function):
    """Backward's plan. torch.func always records backward, so the formulas wait until that record is differentiated."""

    @staticmethod
    def forward(call: _Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        return call.launch(call.function.plan_backward, call.function.backward_in_torch, tensors[: call.reads])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], results: tuple[Tensor, ...]) -> None:
        ctx.call = inputs[0]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs[1:])
        outcomes.watch(ctx, ctx.call.entry)

    @staticmethod
    @dynamo.never_a_frame
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        call, tensors, used = ctx.call, ctx.saved_tensors, {at: x for at, x in enumerate(grads) if x is not None}
        needed = {at: x for at, x in enumerate(tensors) if ctx.needs_input_grad[1 + at]}

        def formulas(varied: dict[int, Tensor]) -> dict[int, Tensor]:
            results = call.function.backward_in_torch(
                call.settings, *[varied.get(at, x) for at, x in enumerate(tensors)]
            )
            return {at: results[at].reshape(grad.shape).to(grad.dtype) for at, grad in used.items()}

        calls.note_formulas()
        pullback: Callable[..., Any] = torch.func.vjp(formulas, needed)[1] if used else lambda _: [{}]
        return None, *map(pullback(used)[0].get, range(len(tensors)))

    @staticmethod
    def vmap(info: Any, dims: tuple[int | None, ...], call: _Call, *tensors: Tensor) -> tuple[Any, int]:
        return vmap_by(call.function.batching.backward, call.runner(_Backward), call.settings, dims[1:], tensors)
