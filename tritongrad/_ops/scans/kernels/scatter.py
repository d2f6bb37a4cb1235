"""The kernels around the segmented sum that make it a general scatter-add, with no read on the host."""

import triton
import triton.language as tl

from tritongrad._core.tiles import convert, divide, loop, offsets_along, widen


@triton.jit
def find_records_kernel(
    ptrs: tl.tuple,
    elements: tl.tuple,
    inner: tl.tuple,
    length: tl.tuple,
    step_stride: tl.tensor,
    TILE: tl.constexpr,
    INDEX: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """Flag the indices that point at themselves. Raise `irregular` if another differs from the one before it."""
    records_ptr, irregular_ptr, indices_ptr = ptrs
    element = tl.program_id(0).to(INDEX) * TILE + tl.arange(0, TILE)
    inside = element < elements[0]
    position = divide(element, inner)
    position -= divide(position, length) * length[0]
    source = indices_ptr + offsets_along(element, elements, 0)
    index = tl.load(source, inside)
    follows = (position > 0) & (index == tl.load(source - step_stride, inside & (position > 0)))
    tl.store(records_ptr + element, (index == position).to(tl.uint8), inside)
    if tl.max((inside & (index != position) & ~follows).to(tl.int32)) > 0:
        tl.store(irregular_ptr, 1)


@triton.jit
def repair_kernel(
    ptrs: tl.tuple,
    lines: tl.tuple,
    length: tl.tensor,
    step_strides: tl.tuple,
    SIDE: tl.constexpr,
    INDEX: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """If `irregular` is set, scatter afresh. A line belongs to one program, which walks it in order: no atomics."""
    result_ptr, sums_ptr, irregular_ptr, grad_ptr, indices_ptr = ptrs
    lane = tl.arange(0, SIDE).to(INDEX)
    program = tl.program_id(0).to(INDEX)
    rounds = tl.cdiv(tl.cdiv(lines[0], SIDE) - program, tl.num_programs(0))
    for turn in loop(tl.where(tl.load(irregular_ptr) != 0, rounds, 0)):
        line = (turn * tl.num_programs(0) + program) * SIDE + lane
        start = offsets_along(line, lines, 0)[:, None]
        for phase in tl.static_range(3):  # clear, add, round
            for tile in loop(tl.cdiv(length, SIDE)):
                step = (tile * SIDE + lane)[None, :]
                inside = (line < lines[0])[:, None] & (step < length)
                own = start + step * step_strides[0]
                if phase == 0:
                    tl.store(sums_ptr + own, 0.0, inside)
                elif phase == 1:
                    grad = tl.load(grad_ptr + offsets_along(line, lines, 1)[:, None] + step * step_strides[1], inside)
                    at = indices_ptr + offsets_along(line, lines, 2)[:, None] + step * step_strides[2]
                    index = tl.load(at, inside, other=-1)
                    same = index[:, :, None] == index[:, None, :]
                    total = tl.sum(tl.where(same, widen(grad)[:, None, :], 0.0), 2)
                    leads = tl.min(tl.where(same, lane[None, None, :], SIDE), 2) == lane[None, :]
                    leads &= (index >= 0) & (index < length)
                    target = sums_ptr + start + index * step_strides[0]
                    total += tl.load(target, leads)
                    tl.debug_barrier()
                    tl.store(target, total, leads)
                else:
                    tl.store(
                        result_ptr + own, convert(tl.load(sums_ptr + own, inside), ptrs[0].dtype.element_ty), inside
                    )
                tl.debug_barrier()
