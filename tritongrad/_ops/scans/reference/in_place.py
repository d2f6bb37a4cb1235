"""A linear recurrence in torch ops that write in place, for tensors that autograd is not following.

Time is the first dim of every tensor here.
"""

import math
from typing import Any

import torch
from torch import Tensor

from tritongrad._ops.scans.reference import exponents, trees

CHUNK = 8
"""The steps in a chunk. Chunks run side by side, so that one op does the work of many thin steps."""
THIN = {True: 256, False: 1 << 18}
"""On the CPU and off it: with fewer elements in a step, calling an op takes longer than the extra pass of chunks."""


def loop(gates: Tensor, terms: Tensor, state: Tensor, out: Tensor, reverse: bool, resets: Tensor | None = None) -> None:
    """Write each state to `out`, which may be `terms`."""
    order = -1 if reverse else 1
    steps = [x.detach().unbind()[::order] for x in (gates, terms, out)]
    marks = [None] * len(out) if resets is None else resets.unbind()[::order]
    for gate, term, own, reset in zip(*steps, marks, strict=True):
        state = torch.addcmul(term, gate, state if reset is None else state.masked_fill(reset, 0), out=own)


def _loop_unrounded(gates: Tensor, terms: Tensor, state: Tensor, out: Tensor, *options: Any) -> None:
    """`loop` in the dtype of `state`."""
    loop(gates, terms, state, states := out.to(state.dtype), *options)
    out.copy_(states)


def _chunks(gates: Tensor, terms: Tensor, state: Tensor, out: Tensor, reverse: bool) -> None:
    """Total each chunk, scan the totals, and run each chunk again from the state before it."""
    count, rest = divmod(len(out), CHUNK)
    if count < 4:
        loop(gates, terms, state, out, reverse)
        return

    def chunked(x: Tensor) -> Tensor:
        return x.narrow(0, rest * reverse, count * CHUNK).unflatten(0, (count, CHUNK)).transpose(0, 1)

    a, b = (trees.widened(chunked(x)).contiguous() for x in (gates, terms))
    borders = b.new_empty(count + 1, *b.shape[2:])
    borders[-reverse] = state
    before, after = (borders[1:], borders[:-1]) if reverse else (borders[:-1], borders[1:])
    loop(a, b, b.new_zeros(()), after.expand(b.shape), reverse)  # each step overwrites the one before
    _chunks(a.prod(0), after, borders[-reverse], after, reverse)
    states = torch.empty_like(b)
    loop(a, b, before, states, reverse)
    chunked(out).copy_(states)
    gates, terms, out = (x.narrow(0, 0 if reverse else count * CHUNK, rest) for x in (gates, terms, out))
    _loop_unrounded(gates, terms, after[reverse - 1], out, reverse)


def _largest(x: Tensor) -> float:
    least, most = (torch.view_as_real(x) if x.is_complex() else x).aminmax()
    return torch.maximum(-least, most).item()


def scan(gates: Tensor, terms: Tensor, state: Tensor, out: Tensor, reverse: bool, resets: Tensor | None = None) -> bool:
    """Write each state to `out`, and say whether they are sure to be finite. The gate at a reset must be zero."""
    if len(out) == 0:
        return True
    if len(out) >= 8 * CHUNK and out[0].numel() < THIN[out.is_cpu] and not exponents.may_grow(gates, 0, reverse):
        _chunks(gates, terms, state, out, reverse)
        # A product of gates may have underflowed. Without a wider type to hold it, that would show on a huge state.
        state = trees.widened(state)
        limit = math.inf if state.itemsize > out.itemsize else 1 / torch.finfo(out.dtype).eps
        if _largest(out) < limit and _largest(state) < limit:
            return True
    else:
        loop(gates, terms, state, out, reverse)
        if _largest(out[reverse - 1]) < math.inf:  # no step makes an inf or NaN finite again, not even a gate of zero
            return True
    # In the same precision, so that a NaN in one stretch changes no bit of another.
    _loop_unrounded(gates, terms, state, out, reverse, resets)
    return False


def _split(reverse: bool) -> tuple[int, slice, slice]:
    """The first step of a scan, the steps that follow another, and the steps that they follow."""
    return (-1, slice(-1), slice(1, None)) if reverse else (0, slice(1, None), slice(-1))


def backward(reverse: bool, gates: Tensor, grad: Tensor, out: Tensor) -> bool:
    """`scan` for the gradient of the terms, which runs the other way with each gate one step later."""
    last, earlier, later = _split(not reverse)
    return scan(gates[later], grad[earlier], out[last].copy_(grad[last]), out[earlier], not reverse)


def times_earlier(reverse: bool, x: Tensor, states: Tensor, initial: Tensor, out: Tensor) -> None:
    """Write each step of `x` times the state before that step."""
    first, later, earlier = _split(reverse)
    torch.mul(x[first], initial[first], out=out[first])
    torch.mul(x[later], states[earlier], out=out[later])
