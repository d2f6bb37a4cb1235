"""The plans of linear_scan."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tritongrad._core import layout
from tritongrad._core.builder import PlanBuilder
from tritongrad._core.layout import PLANS, cdiv, flattened
from tritongrad._core.plan import Plan, Runnable
from tritongrad._core.tiles import triton_type
from tritongrad._ops.scans.kernels import affine
from tritongrad._ops.scans.kernels.gates import gate_kernel
from tritongrad._ops.scans.plan.planner import Scan
from tritongrad._ops.scans.reference.recurrence import Recurrence, initial_gradient, state_dtype

GATE_TILE, GATE_PROGRAMS = 2048, 2048


def plan_forward(settings: Recurrence, b: Tensor, a: Tensor, *others: Tensor) -> Plan:
    scan = _forward_scan(settings, *[x.dtype for x in (b, a, *others)])
    return scan.plan(b, a, *others, shape=layout.broadcast(a.shape, b.shape))


def plan_backward(settings: Recurrence, grad: Tensor, a: Tensor, *saved: Tensor) -> Runnable:
    summed = settings.sums_gates(grad, a)
    unread = 0 if settings.wanted[1] and not summed else len(saved) - settings.has_resets
    inputs = grad, a, *saved[unread:]
    scan = _backward_scan(settings, settings.gradient_dtypes(grad, a), *[x.dtype for x in inputs])
    plan = scan.plan(*inputs, shape=grad.shape)
    if not summed and not settings.wants_initial:
        return plan
    return _Gradients(settings, plan, unread, _plan_gate_sums(settings, a, grad, saved) if summed else None)


@functools.lru_cache(PLANS)
def _forward_scan(settings: Recurrence, *dtypes: torch.dtype) -> Scan:
    operator = affine.recurrence(settings.dtype, settings.has_initial)
    outputs = [settings.dtype, *[state_dtype(settings.dtype)] * settings.last_state]
    options = {"resets": settings.has_resets, "last_state": settings.last_state}
    return Scan(operator, settings.dim, settings.reverse, dtypes, outputs, **options)


@functools.lru_cache(PLANS)
def _backward_scan(settings: Recurrence, outputs: tuple[torch.dtype, ...], *dtypes: torch.dtype) -> Scan:
    operator = affine.gradients(settings.dtype, len(outputs) == 2, settings.has_initial)
    return Scan(operator, settings.dim, settings.reverse, dtypes, outputs, settings.has_resets, backward=True)


class _Gradients(NamedTuple):
    """Backward for a broadcast gate or an initial state, whose gradients come from that of the terms."""

    settings: Recurrence
    scan: Plan
    unread: int
    """How many of the saved tensors after the gates the scan leaves out."""
    gate_sums: Plan | None

    def run(self, grad: Tensor, a: Tensor, *saved: Tensor) -> list[Tensor]:
        results = list(self.scan.run(grad, a, *saved[self.unread :]))
        if self.gate_sums:
            results.append(self.gate_sums.run(results[0], *saved)[0].sum(0).to(a.dtype))
        if self.settings.wants_initial:
            results.append(initial_gradient(self.settings, results[0], a, *saved))
        return results


def _plan_gate_sums(settings: Recurrence, a: Tensor, grad: Tensor, saved: Sequence[Tensor]) -> Plan:
    """From a dense gradient of the terms, shaped like `grad`, and tensors like `saved` to a stack of partial sums."""
    shape, gate, dim, real = grad.shape, a.shape, settings.dim, state_dtype(settings.dtype).to_real()
    inputs = [layout.dense_strides(shape), *[layout.broadcast_strides(x.shape, x.stride(), shape) for x in saved]]
    counting = [int(at == dim) for at in range(len(shape))]
    dims = layout.dims_of(shape, *inputs, counting, layout.broadcast_strides(gate, layout.dense_strides(gate), shape))
    kept = layout.collapse([each for each in dims if each.strides[-1]], len(inputs) + 2)
    summed = layout.collapse([each for each in dims if not each.strides[-1]], len(inputs) + 2)
    gates, terms, tile = layout.count(kept), layout.count(summed), min(GATE_TILE, layout.MAX_TILE)

    # The axis that is contiguous gets one of three extents, and the other takes the rest of the tile.
    fastest = int(kept[0].strides[0] != 1)
    length = (gates, terms)[fastest]
    extent = min(8 if length <= 16 else 32 if length <= 128 else 256, tile)
    across = extent if fastest == 0 else 1 if gates == 1 else tile // extent
    tiles, walk = cdiv(gates, across), cdiv(terms, tile // across)
    share = max(cdiv(walk, cdiv(GATE_PROGRAMS, tiles)), min(walk, 4))
    splits, back = cdiv(walk, share), inputs[1][dim] * (1 if settings.reverse else -1)
    dtypes = [settings.unrounded_terms, *[x.dtype for x in saved]]
    builder = PlanBuilder(
        dtypes, [((splits, *gate), real.to_complex() if a.is_complex() else real)], layout.needs_wide(dims)
    )
    scalars = flattened(kept), flattened(summed), share, (shape[dim] - 1) * settings.reverse, back
    shaping = {"KEPT": across, "SUMMED": tile // across, "FASTEST": fastest}
    reading = {"INITIAL": int(settings.has_initial), "PACKED": settings.has_resets, "REAL": triton_type(real)}
    reading |= {"PARTS": 1 + settings.dtype.is_complex, "GATE_PARTS": 1 + a.is_complex()}
    builder.launch(gate_kernel, tiles * splits, range(len(dtypes) + 1), *scalars, warps=8, **shaping, **reading)
    return builder.plan()
