"""Pure planning: from the operands' shapes, strides and dtypes to each direction's buffers and launches."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritongrad._core import layout
from tritongrad._core.builder import PlanBuilder
from tritongrad._core.layout import VECTOR_BYTES, Ints, cdiv, dense_strides
from tritongrad._core.plan import Buffer, Plan
from tritongrad._core.tiles import triton_type
from tritongrad._ops.selective import tiling
from tritongrad._ops.selective.kernels import backward, forward, operands
from tritongrad._ops.selective.kernels.grid import CHANNELS, TIME, Access, Form, Sizes
from tritongrad._ops.selective.problem import Operands, Settings, gradient_layouts, runs_along_channels, strides_like
from tritongrad._ops.selective.tiling import STRIP

_WARP = 32 if torch.version.hip is None else 64


class _Tensor(NamedTuple):
    """An input, an output or some scratch."""

    number: int
    shape: Ints
    strides: Ints
    dtype: torch.dtype

    def per_state(self) -> Ints:
        """The strides of channels x n, as batch x channels x n. A packed B or C has no use for them."""
        return 0, *self.strides[-2:]

    def per_group(self) -> Ints:
        """The strides of B or C, as batch x groups x n x length."""
        return self.strides if len(self.shape) == 4 else (self.strides[0], 0, *self.strides[-2:])


_ABSENT = _Tensor(0, (), (0, 0, 0), torch.uint8)
"""Stands in for a tensor that a kernel takes and, in this call, does not touch."""


def _reach(x: Tensor) -> int:
    return sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))


class _Planner:
    """What the two directions have in common."""

    def __init__(self, settings: Settings, given: Operands, inputs: Sequence[Tensor | None], backward: bool) -> None:
        """The `inputs` are those of the plan, with None for any that is not there."""
        self.shape = shape = tiling.geometry(given)
        self.real, self.length, self.states = given.real(), given.u.shape[2], given.A.shape[1]
        span = tiling.span(shape, backward)
        segments = cdiv(shape.chunks, span)
        self.sizes = Sizes(
            shape.groups, shape.width, shape.padded, self.states, self.length, shape.chunks, segments, span
        )

        present = [x for x in inputs if x is not None]
        scratch = shape.batch * max(shape.chunks, 8 * segments) * shape.cells()
        reach = max(
            scratch, shape.batch * shape.groups * shape.padded * shape.chunks * shape.steps, *map(_reach, present)
        )
        wide = max(reach, *[max(x.stride()) for x in present]) >= layout.WIDE_FROM
        self.builder = PlanBuilder([x.dtype for x in present], [], wide)
        numbered = (_Tensor(at, tuple(x.shape), x.stride(), x.dtype) for at, x in enumerate(present))
        self.inputs = [_ABSENT if x is None else next(numbered) for x in inputs]

        ring = min(shape.slots, tiling.RING)
        self.form = Form(
            real=triton_type(self.real),
            steps=shape.steps,
            ring=ring,
            laps=cdiv(self.states, ring),
            slots=shape.slots,
            bundle=shape.bundle,
            run=VECTOR_BYTES // self.real.itemsize,
            varying=(given.B.ndim > 2, given.C.ndim > 2),
            planes=(given.B.ndim > 2) + (given.C.ndim > 2),
            skip=given.D is not None,
            gate=given.z is not None,
            bias=given.delta_bias is not None,
            softplus=settings.softplus,
            resets=given.resets is not None,
            reverse=settings.reverse,
        )

    def output(self, buffer: Buffer | None) -> _Tensor:
        return _ABSENT if buffer is None else _Tensor(self.builder.output(*buffer), *buffer)

    def dense_output(self, shape: Ints, wanted: bool) -> _Tensor:
        return self.output((shape, dense_strides(shape), self.real) if wanted else None)

    def scratch(self, *shape: int, dtype: torch.dtype | None = None) -> _Tensor:
        dtype = dtype or self.real
        return _Tensor(self.builder.buffer(shape, dtype), shape, dense_strides(shape), dtype)

    def access(self, x: _Tensor) -> Access:
        """For a batch x channels x length tensor. It has vectors of 16 bytes or none, so that variants stay few."""
        across = runs_along_channels(x.strides)
        dim, size = (1, self.shape.width) if across else (2, self.length)
        vector = min(VECTOR_BYTES // x.dtype.itemsize, STRIP if across else self.shape.steps)
        others = [x.strides[other] for other, extent in enumerate(x.shape) if other != dim and extent > 1]
        whole = x.strides[dim] == 1 and math.gcd(size, *others) % vector == 0 and math.prod(x.shape) >= tiling.SMALL
        return Access(CHANNELS.value if across else TIME.value, vector if whole else 1)

    def launch(self, kernel: Any, programs: int, tensors: Sequence[_Tensor], *scalars: Any, **constants: Any) -> None:
        self.builder.launch(kernel, programs, [x.number for x in tensors], *scalars, **constants)

    def scan(
        self,
        kernel: Any,
        segments: int,
        width: int,
        shares: int,
        tiles: Sequence[_Tensor],
        others: Sequence[_Tensor],
        strides: Sequence[Any],
        **constants: Any,
    ) -> None:
        """Launch a kernel that walks so many `segments`, with `shares` threads for each of a program's channels.

        It reads or writes `tiles` a chunk at a time, and the `strides` are those of the first of the `others`.
        """
        shape, how = self.shape, tuple(map(self.access, tiles))
        programs = shape.batch * segments * shape.groups * shape.padded // width
        scalars = self.sizes, (*[x.strides for x in tiles], *strides)
        warps = cdiv(shares * width, _WARP)
        self.launch(
            kernel,
            programs,
            (*tiles, *others),
            *scalars,
            warps=warps,
            FORM=self.form,
            HOW=how,
            WIDTH=width,
            **constants,
        )

    def scan_by_shares(self, kernel: Any, segments: int, *tensors_and_strides: Any, **constants: Any) -> None:
        """For the kernels that keep every state in registers."""
        shares = tiling.shares(self.shape)
        # Left to itself, the assembler would make room for a second program of so many warps, and spill.
        constants |= {"registers": 128} if shares == 16 else {}
        constants |= {"SHARES": shares, "STAGES": tiling.stages(self.shape)}
        self.scan(kernel, segments, STRIP, shares, *tensors_and_strides, **constants)

    def pack(self, B: _Tensor, C: _Tensor, resets: _Tensor) -> tuple[_Tensor, _Tensor, _Tensor]:
        """Those three, as the scans read them."""
        shape, form = self.shape, self.form
        size = shape.batch * shape.groups * shape.chunks * shape.steps * shape.slots
        packed = self.scratch(form.planes, size)
        bits = self.scratch(shape.batch, shape.chunks, dtype=torch.int32) if form.resets else _ABSENT
        if form.planes or form.resets:
            chunks = max(512 // (shape.steps * shape.slots), 1)
            programs = shape.batch * shape.groups * cdiv(shape.chunks, chunks)
            strides = B.per_group(), C.per_group(), resets.strides[:2]
            scalars = self.sizes, strides, (shape.groups // _groups(B), shape.groups // _groups(C))
            tensors = B, C, resets, packed, bits
            self.launch(operands.pack_kernel, programs, tensors, *scalars, FORM=form, CHUNKS=chunks)
        return packed if form.varying[0] else B, packed if form.varying[1] else C, bits

    def summaries(
        self, tiles: Sequence[_Tensor], A: _Tensor, M: _Tensor, bias: _Tensor, resets: _Tensor, backward: bool
    ) -> tuple[_Tensor, _Tensor]:
        """With one segment these are empty. A scan still takes them, and so has the same variant at any length."""
        shape, rows = self.shape, self.sizes.segments if self.sizes.segments > 1 else 0
        ends = self.scratch(shape.batch, rows, shape.cells())
        totals = self.scratch(shape.batch, rows, shape.groups * shape.padded, 2)
        if rows:
            others, strides = (A, M, bias, resets, ends, totals), (A.per_state(), M.per_state(), bias.strides[0])
            self.scan_by_shares(forward.summary_kernel, rows - 1, tiles, others, strides, BACKWARD=backward)
        return ends, totals


def _groups(M: _Tensor) -> int:
    return M.shape[1] if len(M.shape) == 4 else 1


def plan_forward(settings: Settings, given: Operands) -> Plan:
    """From the operands that are there to the result, any last state, and the checkpoints if a gradient is wanted."""
    planner = _Planner(settings, given, given, backward=False)
    u, delta, A, B, C, D, z, bias, initial, resets = planner.inputs
    out = planner.output((u.shape, strides_like(given.u), u.dtype))
    last = planner.dense_output(given.last_shape(), settings.last_state)
    checkpoints = planner.dense_output(planner.shape.checkpoints(), any(settings.wanted))

    B, C, resets = planner.pack(B, C, resets)
    ends, totals = planner.summaries((u, delta, _ABSENT), A, B, bias, resets, backward=False)
    planner.scan_by_shares(
        forward.forward_kernel,
        planner.sizes.segments,
        (u, delta, z, out),
        (A, B, C, D, bias, initial, last, resets, ends, totals, checkpoints),
        (A.per_state(), B.per_state(), C.per_state(), D.strides[0], bias.strides[0], initial.strides, last.strides),
        INITIAL=initial is not _ABSENT,
        LAST=last is not _ABSENT,
        CHECKPOINTS=checkpoints is not _ABSENT,
    )
    return planner.builder.plan()


def plan_backward(
    settings: Settings, incoming: Tensor, incoming_last: Tensor | None, given: Operands, saved: Tensor
) -> Plan:
    """From those of these that are there to the gradient of each operand that is there, but the resets."""
    planner = _Planner(settings, given, (incoming, incoming_last, *given, saved), backward=True)
    dout, dlast, u, delta, A, B, C, D, z, bias, _, resets, checkpoints = planner.inputs
    du, ddelta, dA, dB, dC, dD, dz, dbias, dinitial = map(planner.output, gradient_layouts(given))
    shape, rows = planner.shape, planner.shape.batch * planner.sizes.segments
    blocks = shape.groups * shape.padded // shape.block

    def parts_of(x: _Tensor) -> _Tensor:
        """A stack of rows x columns, whose sums over the rows are the gradient x."""
        if len(x.shape) > 2:
            return planner.scratch(shape.batch * _groups(x), blocks // _groups(x), planner.states * planner.length)
        return x if x is _ABSENT else planner.scratch(1, rows, math.prod(x.shape))

    B, C, resets = planner.pack(B, C, resets)
    ends, totals = planner.summaries((dout, delta, z), A, C, bias, resets, backward=True)
    work = planner.scratch(rows * blocks, 7 - 2 * planner.form.planes, shape.block * shape.slots)
    summed = dA, dB, dC, dD, dbias
    parts, dense = list(map(parts_of, summed)), dense_strides(given.last_shape())
    planner.scan(
        backward.backward_kernel,
        planner.sizes.segments,
        shape.block,
        1,
        (dout, delta, u, z, du, ddelta, dz),
        (A, B, C, D, bias, dlast, dinitial, resets, ends, totals, checkpoints, work, *parts),
        (A.per_state(), B.per_state(), C.per_state(), D.strides[0], bias.strides[0], dlast.strides, dense),
        INITIAL=dinitial is not _ABSENT,
        LAST=dlast is not _ABSENT,
    )

    pairs, jobs, programs = [], [], 0
    for part, total in zip(parts, summed, strict=True):
        if total is not _ABSENT:
            first, programs = programs, programs + part.shape[0] * cdiv(part.shape[2], 128)
            pairs += [part, total]
            jobs.append((first, programs, *part.shape[1:]))
    planner.launch(operands.sums_kernel, programs, pairs, tuple(jobs), ROWS=16, COLUMNS=128)
    return planner.builder.plan()
