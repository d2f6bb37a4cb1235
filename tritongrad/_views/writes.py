"""`out[key] = value`, with a backward that touches only the part that was written.

torch copies the whole gradient for every write, so a loop is quadratic. Here the last write copies it, and each earlier
one takes its part out of that buffer and zeroes the part in place. That needs proof that nothing else sees the buffer:
it must be the one that the next write handed on, with no more references than backward itself makes.
"""

from typing import Any

import torch
from torch import Tensor

from tritongrad._routing import calls, checks, modes, private, router
from tritongrad._routing.function import Function
from tritongrad._routing.shortcuts import describe
from tritongrad._views import regions, rules
from tritongrad._views.canvas import view_differentiably
from tritongrad._views.fusion import for_token, gathering_of, leave_pool, may_paint, pooled


class _Chain:
    """What consecutive writes to one tensor share."""

    handed: tuple[int, int] | None = None
    """The backward pass and the storage of the buffer that one of them last passed on."""
    references: tuple[int, ...] | None = None
    """Those that one of them last found to its incoming gradient."""
    alone: tuple[int, ...] | None = None
    """Those to a gradient that nothing else holds. They vary with Python and torch, so `_can_write` counts them."""


class Assign(Function):
    op_name, before_node_hook = "assign", leave_pool

    @staticmethod
    def forward(ctx: Any, out: Tensor, key: Any, value: Any, token: Any) -> Tensor:
        out.data[key] = value  # marking it counts the version up, which must happen once
        ctx.mark_dirty(out)
        ctx.set_materialize_grads(False)
        ctx.tritongrad_chain = getattr(out.grad_fn, "tritongrad_chain", None) or _Chain()
        ctx.pool, ctx.token = (), token
        ctx.key, ctx.value = key, (value.shape, value.dtype) if isinstance(value, Tensor) else None
        return out

    @staticmethod
    def backward(ctx: Any, grad: Any) -> tuple[Tensor | None, ...]:
        gathering, chain, (for_out, _, for_value, _) = gathering_of(ctx), ctx.tritongrad_chain, ctx.needs_input_grad
        if grad is None:
            return gathering.leave(ctx) if gathering else None, None, None, None
        if checks.first_order(grad):
            storage, references = private.holders(grad)
            task, chain.references = private.graph_task(), references
            ours = (task, storage) == chain.handed and references == chain.alone
            if for_out and not (ours and grad.is_contiguous() and not grad.storage_offset()):
                grad = grad.clone(memory_format=torch.contiguous_format)
                chain.handed = task, private.holders(grad)[0]
            part = taken = grad[ctx.key]
        else:
            region = regions.of_index(tuple(grad.shape), regions.basic_key(ctx.key))
            taken = view_differentiably(region, grad).reshape(region.view_shape)
            part = view_differentiably(region, grad := grad.clone())
        of_value = _summed(taken, *ctx.value) if for_value else None
        if not for_out:
            return None, None, of_value, None
        part.zero_()
        if gathering and may_paint(grad):
            gathering.canvas().take(grad)
            return gathering.leave(ctx), None, of_value, None
        return gathering.leave(ctx, own=grad) if gathering else grad, None, of_value, for_token(ctx)


def _summed(part: Tensor, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """A value's gradient, in memory of its own. The value may have leading dims of size 1 that the part lacks."""
    if part.shape == shape:
        return part.clone() if part.dtype == dtype else part.to(dtype)
    wide = part.to(torch.promote_types(part.dtype, dtype), copy=True)
    return wide.sum_to_size(shape[max(len(shape) - part.ndim, 0) :]).reshape(shape).to(dtype)


@private.probe("writes use the torch op")
def _can_write() -> bool:
    def references(keep: Any) -> Any:
        leaf, kept = torch.ones(2, requires_grad=True), list[object]()
        out = Assign.under_node(leaf * 1, 0, 0.0, None)
        out.register_hook(lambda grad: kept.append(keep(grad)))
        Assign.under_node(out, 1, 0.0, None).sum().backward()
        return out.grad_fn.tritongrad_chain.references

    ways = lambda grad: grad, Tensor.detach, Tensor.untyped_storage, torch.utils.dlpack.to_dlpack
    alone, *shared = map(references, (id, *ways))
    _Chain.alone = None if alone in shared else alone
    return _Chain.alone is not None


def _choose(out: Tensor, key: Any, value: Any) -> checks.Verdict:
    mode = modes.current.mode
    if mode == "never":
        return "torch", "routing is 'never'"
    if type(out) not in private.PLAIN_TYPES or out.layout is not torch.strided:
        return "torch", "the target is not plain strided memory"
    if mode == "auto" and out.nbytes < rules.LEAST_BYTES[out.is_cuda]:
        return checks.TOO_SMALL
    tensors = (out, value) if isinstance(value, Tensor) else (out,)
    if not checks.needs_grad(*tensors):
        return "torch", "no gradient is needed"
    if not describe(tensors):
        return "torch", private.transform() or "the tensors are not plain memory, or a mode watches them"
    if regions.basic_key(key) is None:
        return "torch", "the key is not a basic index"
    if type(value) not in (int, float, bool) and not (tensors[1:] and _fits(value, out)):
        return "torch", "the value is not a real number, or a tensor of such on the target's device"
    if private.is_view(out):
        return "torch", "the target is a view"
    node = out.grad_fn
    if (node is None or out.retains_grad) and out.grad is not None:
        return "torch", "a Function would clear the target's .grad"
    if not hasattr(node, "tritongrad_chain") and (obstacle := _obstacle(out, mode == "auto")):
        return "torch", obstacle
    return "portable", checks.TAKEN[mode == "auto"]


def _obstacle(out: Tensor, sized: bool) -> str | None:
    """Why no chain of writes may begin here."""
    if sized and not private.was_written(out):
        return "a first write, which gains nothing alone"
    if out.dtype not in checks.FLOATS or out.is_meta or 0 in out.stride():
        return "the target is not a dense floating-point tensor"
    if (out.is_leaf and out.requires_grad) or out.is_inference():
        return "autograd restricts writes to the target"
    return None if private.can_fuse() and _can_write() else "a private torch API changed"


def _fits(value: Tensor, out: Tensor) -> bool:
    return value.device == out.device and not value.is_complex()


def assign(out: Tensor, key: Any, value: Any) -> None:
    """`out[key] = value`."""
    if private.any_function_mode() and (others := router.beside_switch()) is not None:
        return private.under_function_modes(others, assign, out, key, value)
    path, reason = _choose(out, key, value)
    if calls.listening.logs:
        calls.note(Assign.op_name, (out,), path, reason)
    if path == "torch":
        out[key] = value
    else:
        pooled(Assign, out, key, value, founding=False)
