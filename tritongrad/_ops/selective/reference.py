"""The selective scan and its gradients in torch ops, which are themselves differentiable.

The expanded state exists for one block of steps at a time, and backward computes each block again from the state
before it. Inside a block, time is the first dim, so that a step is contiguous.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, silu, softplus

from tritongrad._core.batching import vmap_by
from tritongrad._core.checks import needs_grad
from tritongrad._ops.scans.reference.trees import Axis, Monoid
from tritongrad._ops.selective.batching import SELECTIVE
from tritongrad._ops.selective.problem import Operands, Settings
from tritongrad._ops.selective.tiling import STRIP, Geometry, geometry
from tritongrad._torch import context

BLOCK = 1 << 18
"""How many numbers the states of a block have, unless that is too few steps to save memory."""
_AFFINE = Monoid(lambda earlier, later: (earlier[0] * later[0], earlier[1] * later[0] + later[1]), (1, 0))


def _grouped(x: Tensor, M: Tensor) -> Tensor:
    """Steps x batch x channels x anything, with the channels split into the groups of M."""
    groups = M.shape[2]
    return x.reshape(x.shape[0], x.shape[1], groups, x.shape[2] // max(groups, 1), x.shape[3])


def _outer(x: Tensor, M: Tensor) -> Tensor:
    """Each channel's value times its group's B or C, which is steps x batch x groups x n."""
    return (_grouped(x.unsqueeze(3), M) * M.unsqueeze(3)).reshape(*x.shape, M.shape[3])


def _over_states(h: Tensor, M: Tensor) -> Tensor:
    """A matrix product would be subject to autocast and TF32."""
    return _real_part((_grouped(h, M) * M.unsqueeze(3)).sum(4).reshape(h.shape[:3]))


def _over_channels(h: Tensor, x: Tensor, M: Tensor, like: Tensor) -> Tensor:
    """The sum of h x over each of M's groups, with its dims in the order of the operand that it is `like`."""
    sums = _grouped(h * x.unsqueeze(3), M).sum(3)
    return sums.sum((0, 1)) if like.ndim == 2 else (sums if like.ndim == 4 else sums.squeeze(2)).movedim(0, -1)


def _real_part(x: Tensor) -> Tensor:
    return x.real if x.is_complex() else x


def _conj(x: Tensor) -> Tensor:
    return x.conj() if x.is_complex() else x


def _state_dtype(given: Operands) -> torch.dtype:
    return torch.promote_types(given.real(), given.A.dtype)


def _first_state(given: Operands) -> Tensor:
    dtype = _state_dtype(given)
    return given.u.new_zeros(given.last_shape(), dtype=dtype) if given.initial is None else given.initial.to(dtype)


class _Block:
    """Some steps of a call."""

    def __init__(self, settings: Settings, given: Operands, start: int, count: int) -> None:
        self.settings, self.given, self.start, self.count, self.real = settings, given, start, count, given.real()
        self.u, self.delta = self.steps_of(given.u), self.steps_of(given.delta)
        if given.delta_bias is not None:
            self.delta = self.delta + given.delta_bias
        self.dt = softplus(self.delta) if settings.softplus else self.delta
        self.x, self.B, self.C = self.dt * self.u, self._weights(given.B), self._weights(given.C)
        self.decays = (self.dt.unsqueeze(3) * given.A).exp()
        self.resets = None if given.resets is None else given.resets.narrow(1, start, count).t()[:, :, None, None]
        # A complex state stands for itself and its conjugate.
        self.copies = 2 if given.A.is_complex() else 1

    def steps_of(self, x: Tensor) -> Tensor:
        return (
            x.narrow(-1, self.start, self.count).movedim(-1, 0).to(torch.promote_types(x.dtype, self.real)).contiguous()
        )

    def _weights(self, M: Tensor) -> Tensor:
        """One that does not vary with time has a group for each channel."""
        return M[None, None] if M.ndim == 2 else self.steps_of(M if M.ndim == 4 else M.unsqueeze(1))

    def _loop(self, terms: Tensor, backward: bool) -> Iterator[tuple[Any, ...]]:
        resets = [None] * self.count if self.resets is None else self.resets.unbind()
        steps = list(
            zip((_conj(self.decays) if backward else self.decays).unbind(), terms.unbind(), resets, strict=True)
        )
        return reversed(steps) if backward != self.settings.reverse else iter(steps)

    def states(self, h: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """From the state before the block: those before each step, those after each step, and the last."""
        terms, reverse = _outer(self.x, self.B), self.settings.reverse
        if _is_traced():  # a loop would make a huge graph, for one length only
            axis = Axis(0, reverse, None if self.resets is None else self.resets.expand(terms.shape))
            terms = terms + self.decays * axis.earlier(torch.zeros_like(terms), 0, h)
            after = axis.scan(_AFFINE, self.decays, terms)[1]
            every = torch.cat([after, h[None]] if reverse else [h[None], after])
        else:
            states = [h]
            for decay, term, reset in self._loop(terms, False):
                states.append(torch.addcmul(term, decay, _unless(reset, states[-1])))
            every = torch.stack(states[::-1] if reverse else states)
        before, after = every.narrow(0, int(reverse), self.count), every.narrow(0, 1 - reverse, self.count)
        return before, after, every[0 if reverse else -1].clone()

    def ungated(self, after: Tensor) -> Tensor:
        y = _over_states(after, self.C) * self.copies
        return y if self.given.D is None else y + self.given.D * self.u

    def gradients(self, h: Tensor, dout: Tensor, q: Tensor) -> tuple[list[Tensor | None], Tensor]:
        """The block's part of the gradients of u up to the bias, and that of the state h before it.

        q is the gradient of the state after it. kernels/backward.py has the formulas.
        """
        given, (before, after, _), dy, dz = self.given, self.states(h), self.steps_of(dout), None
        if given.z is not None:
            gate = (z := self.steps_of(given.z)).sigmoid()
            dy, dz = dy * z * gate, (dy * self.ungated(after) * gate * (1 + z * (1 - gate))).movedim(0, -1)
        terms, gs = _outer(dy * self.copies, _conj(self.C)), []
        for decay, term, reset in self._loop(terms, True):
            gs.append(q + term)
            q = _unless(reset, gs[-1] * decay)
        g = torch.stack(gs if self.settings.reverse else gs[::-1]) if gs else terms
        dexponents = _unless(self.resets, g * _conj(self.decays * _unless(self.resets, before)))
        dx = _over_states(g, _conj(self.B))
        ddelta = _real_part((dexponents * _conj(given.A)).sum(3)) + dx * self.u
        if self.settings.softplus:
            ddelta = torch.where(self.delta > 20, ddelta, ddelta * self.delta.sigmoid())
        du = dx * self.dt if given.D is None else dx * self.dt + dy * given.D
        return [
            du.movedim(0, -1),
            ddelta.movedim(0, -1),
            (dexponents * self.dt.unsqueeze(3)).sum((0, 1)),
            _over_channels(g, self.x, self.B, given.B),
            _over_channels(_conj(after), dy * self.copies, self.C, given.C),
            None if given.D is None else (dy * self.u).sum((0, 1)),
            dz,
            None if given.delta_bias is None else ddelta.sum((0, 1)),
        ], q


def _unless(reset: Tensor | None, x: Tensor) -> Tensor:
    return x if reset is None else torch.where(reset, 0, x)


def _is_traced() -> bool:
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def _blocks(settings: Settings, given: Operands, steps: int | None = None) -> list[tuple[int, int]]:
    """The start and the length of each block, in the order of the scan."""
    length = given.u.shape[2]
    if _is_traced():
        return [(0, length)]
    # At the root of the length, the states before all the blocks take as much memory as one block's.
    steps = steps or max(BLOCK // max(math.prod(given.last_shape()), 1), math.isqrt(length), 1)
    blocks = [(start, min(steps, length - start)) for start in range(0, max(length, 1), steps)]
    return blocks[::-1] if settings.reverse else blocks


def _walk(settings: Settings, given: Operands, blocks: Sequence[tuple[int, int]]) -> tuple[Tensor, list[Tensor]]:
    """The result, and the state before each block and after the last."""
    parts, borders = [], [_first_state(given)]
    for span in blocks:
        block = _Block(settings, given, *span)
        _, after, last = block.states(borders[-1])
        y = block.ungated(after) if given.z is None else block.ungated(after) * silu(block.steps_of(given.z))
        parts.append(y.to(given.u.dtype).movedim(0, -1))
        borders.append(last)
    return torch.cat(parts[::-1] if settings.reverse else parts, -1).contiguous(), borders


def _as_checkpoints(states: Sequence[Tensor], shape: Geometry) -> Tensor:
    """The state before each chunk, laid out as the kernels store it."""
    every = torch.stack(list(states), 1).unflatten(2, (shape.groups, shape.width))
    every = pad(every, (0, shape.slots - every.shape[4], 0, shape.padded - shape.width))
    return every.unflatten(4, (-1, shape.bundle)).unflatten(3, (-1, STRIP)).transpose(4, 5).flatten(2).contiguous()


def forward(settings: Settings, given: Operands) -> list[Tensor]:
    """What the forward kernels give. A checkpoint may run this in one pass, and their backward after the other."""
    shape = geometry(given)
    out, borders = _walk(settings, given, _blocks(settings, given, shape.steps))
    results = [out, borders[-1]] if settings.last_state else [out]
    if any(settings.wanted):
        results.append(_as_checkpoints(borders[-2::-1] if settings.reverse else borders[:-1], shape))
    return results


def gradients(settings: Settings, given: Operands, dout: Tensor, dlast: Tensor | None) -> list[Tensor]:
    """The gradient of each operand that is there, but the resets."""
    blocks, borders = _blocks(settings, given), [_first_state(given)]
    for span in blocks[:-1]:
        borders.append(_Block(settings, given, *span).states(borders[-1])[2])
    q = torch.zeros_like(borders[0]) if dlast is None else dlast
    parts: list[list[Tensor]] = [[] for _ in given[:8]]
    for span in reversed(blocks):
        own, q = _Block(settings, given, *span).gradients(borders.pop(), dout, q)
        for x, pieces, piece in zip(given, parts, own, strict=False):
            if x is not None and piece is not None:
                pieces.append(piece.to(x.dtype) if x.ndim > 2 else piece + pieces.pop() if pieces else piece)
    results = [
        torch.cat(pieces if settings.reverse else pieces[::-1], -1).to(x.dtype)
        for x, pieces in zip(given, parts, strict=False)
        if x is not None
    ]
    return results if given.initial is None else [*results, q.to(given.initial.dtype)]


class _Recomputed(torch.autograd.Function):
    """One node, which saves only the operands. It also serves `torch.func.grad` and `vmap`."""

    @staticmethod
    def forward(settings: Settings, *operands: Tensor) -> tuple[Tensor, Tensor]:
        given = settings.operands(operands)
        out, borders = _walk(settings, given, _blocks(settings, given))
        return out, borders[-1]

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.settings = inputs[0]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlast: Tensor | None) -> tuple[Tensor | None, ...]:
        given = ctx.settings.operands(ctx.saved_tensors)
        if dout is None:
            dout, given = given.without_result()
        return None, *gradients(ctx.settings, given, dout, dlast), *[None] * (given.resets is not None)

    @staticmethod
    def vmap(info: Any, dims: tuple[int | None, ...], settings: Settings, *operands: Tensor) -> tuple[Any, int]:
        # torch's generated rule would count the gradient of a last state that the samples share once for each of them.
        return vmap_by(SELECTIVE.forward, _Recomputed.apply, settings._replace(last_state=True), dims[1:], operands)


def _as_complex(x: Tensor, dtype: torch.dtype) -> Tensor:
    if x.ndim > 2 and not x.is_complex():
        x = x.to(dtype.to_real())
        return torch.complex(x[..., 0::2], x[..., 1::2])
    return x.to(dtype)


def scan(settings: Settings, given: Operands) -> tuple[Tensor, Tensor]:
    """The result and the last state of a valid call."""
    if given.A.is_complex():
        dtype = _state_dtype(given)
        initial = None if given.initial is None else given.initial.to(dtype)
        given = given._replace(B=_as_complex(given.B, dtype), C=_as_complex(given.C, dtype), initial=initial)
    tensors = [x for x in given if x is not None]
    # Without grad mode there must be no Function, which torch.func would still record for its outer transforms.
    if torch.is_grad_enabled() and not _is_traced() and context.can_route():
        transform = context.transform()
        if context.only_grad_and_vmap() if transform else needs_grad(*tensors):
            return _Recomputed.apply(settings, *tensors)
    return _Recomputed.forward(settings, *tensors)
