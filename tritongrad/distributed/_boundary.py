"""Differentiable steps between a DTensor and its local shard.

They replace torch's `to_local`, `from_local` and `redistribute`, which are safe only where no gradient is recorded:
their backward passes drop the graph, so that second derivatives come out silently wrong, and they hide in-place writes
from autograd.

The gradient of a DTensor is always the whole gradient of its global value, in whichever placements are at hand.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from tritongrad._core.layout import dense_strides
from tritongrad._torch.context import TorchDispatchMode
from tritongrad.distributed._placements import Placements, check_mesh

_Tensor = TypeVar("_Tensor", bound=Tensor)


class _Returning(TorchDispatchMode):
    """Every op returns `result`, and autograd, which runs above this mode, takes that for the op's own."""

    def __init__(self, result: Tensor) -> None:
        super().__init__()
        self.result = result

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Tensor:
        return self.result


def sharing_version(fresh: _Tensor, source: Tensor, by: Callable[[Tensor], Any] = Tensor.detach) -> _Tensor:
    """`fresh`, which autograd now takes for `by(source)`, so that a write to either counts as a write to both.

    A DTensor and its shard have separate version counters. Without this, changing a saved tensor or the base of a view
    would give a wrong gradient instead of an error.
    """
    if fresh.is_inference() or source.is_inference():
        return fresh
    with _Returning(fresh):
        return by(source)


def meta_like(x: Tensor | None) -> Any:
    """A tensor with the shape, strides and dtype of `x` and no data. An absent operand stays None."""
    return None if x is None else torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")


def shard_of(x: DTensor) -> Tensor:
    """The local tensor, outside autograd."""
    with torch.no_grad():
        local = x.to_local()
    wait = getattr(local, "wait", None)  # the result of a pending collective has no memory to read yet
    return (local if wait is None else wait()).detach()


_borrowed: "weakref.WeakSet[Any]" = weakref.WeakSet()


def mark_borrowed(grad: Tensor) -> Tensor:
    """Note that `grad` is the shard of an incoming gradient."""
    _borrowed.add(grad.untyped_storage())
    return grad


def copy_if_borrowed(grad: Tensor) -> Tensor:
    """`grad`, or a copy where a local backward has passed on the memory of an incoming gradient.

    Autograd would take a new DTensor around that memory for its own. Two leaves could then accumulate into one `.grad`.
    """
    return grad.clone() if grad.untyped_storage() in _borrowed else grad


def make_dtensor(
    local: Tensor, mesh: DeviceMesh, placements: Placements, shape: Sequence[int], stride: Sequence[int] | None = None
) -> DTensor:
    """A DTensor, outside autograd. Without a `stride` it is contiguous, which is the same claim on every rank."""
    if stride is None:
        local, stride = local.contiguous(), dense_strides(shape)
    return DTensor.from_local(local.detach(), mesh, placements, shape=torch.Size(shape), stride=tuple(stride))


class _Redistribute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: DTensor, placements: Placements) -> DTensor:
        ctx.set_materialize_grads(False)
        ctx.origin = x.placements
        local = shard_of(x.redistribute(placements=placements))
        return sharing_version(make_dtensor(local, x.device_mesh, placements, x.shape), x)

    @staticmethod
    def backward(ctx: Any, grad: DTensor | None) -> tuple[DTensor | None, None]:
        if grad is None:
            return None, None
        # A sharded tensor gets its gradient in the same shards, as optimizers and FSDP expect.
        pairs = zip(ctx.origin, grad.placements, strict=True)
        placements = tuple(now if old.is_replicate() or old.is_partial() else old for old, now in pairs)
        return redistribute(grad, placements), None


def redistribute(x: DTensor, placements: Placements) -> DTensor:
    return x if x.placements == placements else _Redistribute.apply(x, placements)


class ShardSpec(NamedTuple):
    """How the local tensors of the ranks make up a global tensor, and how their gradients make up its gradient."""

    mesh: DeviceMesh
    shape: Sequence[int]
    value: Placements
    gradient: Placements

    def of_gradient(self) -> "ShardSpec":
        return self._replace(value=self.gradient, gradient=self.value)


class _ToLocal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: DTensor, spec: ShardSpec) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.spec = spec
        return sharing_version(shard_of(x), x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[DTensor | None, None]:
        return None if grad is None else from_local(copy_if_borrowed(grad), ctx.spec.of_gradient()), None


class _FromLocal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, spec: ShardSpec) -> DTensor:
        ctx.set_materialize_grads(False)
        ctx.spec = spec
        return sharing_version(make_dtensor(local, spec.mesh, spec.value, spec.shape), local)

    @staticmethod
    def backward(ctx: Any, grad: DTensor | None) -> tuple[Tensor | None, None]:
        return None if grad is None else mark_borrowed(to_local(grad, ctx.spec.of_gradient())), None


def to_local(x: DTensor, spec: ShardSpec) -> Tensor:
    check_mesh(spec.mesh, x)
    return _ToLocal.apply(redistribute(x, spec.value), spec)


def from_local(local: Tensor, spec: ShardSpec) -> DTensor:
    return _FromLocal.apply(local, spec)
