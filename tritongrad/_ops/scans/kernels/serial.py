"""The rare path: a scan one step at a time, for stretches that the parallel scan could not be trusted with.

A parallel scan multiplies factors that a loop never brings together, so it can leave the range that the loop stays in.
An operator therefore checks its own results, and the kernel notes the first and last doubtful step of each line. The
stretches between resets that touch those steps are then walked again by the operator's `fallback`.
"""

import triton
import triton.language as tl

from tritongrad._ops.scans.kernels.runs import Place, read_all, write
from tritongrad._ops.scans.kernels.states import choose, extended, results_of, values_at


@triton.jit
def any_of(mask: tl.tensor) -> tl.tensor:
    return tl.max(mask.to(tl.int32)) != 0


@triton.jit
def redo(
    place: Place,
    first: tl.tensor,
    last: tl.tensor,
    start: tl.tuple,
    OP: tl.constexpr,
    READS: tl.constexpr,
    WRITES: tl.constexpr,
    REVERSE: tl.constexpr,
) -> None:
    """Write each stretch again that has a step from `first` to `last`. Each line moves through its own stretches.

    With OP.looks_ahead, `leave` finds the stretch's last state behind the values that it reads.
    """
    begin, last = tl.zeros_like(first), tl.minimum(last, place.length - 1)
    while any_of(begin <= last):
        going, end, final = begin <= last, begin, start
        if OP.resets == 0 and not OP.looks_ahead:
            end = tl.where(going, place.length, begin)
        else:
            while any_of(going):
                ahead = values_at(read_all(place, end, 1, READS, REVERSE, False), 0, READS, OP)
                if OP.resets > 0:
                    going &= (ahead[1][0] == 0) | (end == begin)
                if OP.looks_ahead:
                    final = choose(going, extended(final, ahead, end, OP), final)
                end += going.to(end.dtype)
                going &= end < place.length

        at, state = tl.where(end > first, begin, end), start
        while any_of(at < end):
            values, reset = values_at(read_all(place, at, 1, READS, REVERSE, False), 0, READS, OP)
            after = extended(state, (values, reset), at, OP)
            step = values + final if OP.looks_ahead else values, reset
            results = results_of((start, state, after), step, at, OP)
            lines = place.lines & (at < end)
            these = Place(place.ptrs, place.starts, place.step_strides, lines, place.length, (), lines)
            for output in tl.static_range(len(WRITES)):
                write(these, place.length - 1 - at if REVERSE else at, (results[output],), WRITES[output], False)
            at, state = at + 1, after
        begin = end
