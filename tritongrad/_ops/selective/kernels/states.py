"""Reading and writing tiles of states x channels, and carrying the state from segment to segment."""

import triton
import triton.language as tl

from tritongrad._core.tiles import convert, loop
from tritongrad._ops.selective.kernels.chunks import real
from tritongrad._ops.selective.kernels.grid import LOG2E, STRIP, Place, Sizes, row_start


@triton.jit
def offsets(state: tl.tensor, lanes: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """The offsets of a state in a buffer of states, from the program's first channel."""
    strips, bundles = (lanes & -STRIP) * FORM.slots, (state & -FORM.bundle) * STRIP
    return strips + bundles + (lanes & (STRIP - 1)) * FORM.bundle + (state & (FORM.bundle - 1))


@triton.jit
def _flat(tile: tl.tensor) -> tl.tensor:
    """In one dim, threads take neighbouring elements on every release. So a column of states stays in its thread."""
    return tl.reshape(tile, tile.numel)


@triton.jit
def load(pointers: tl.tensor) -> tl.tensor:
    return tl.reshape(tl.load(_flat(pointers)), pointers.shape)


@triton.jit
def store(pointers: tl.tensor, tile: tl.tensor) -> None:
    tl.store(_flat(pointers), _flat(tile))


@triton.jit
def _pointers(
    base: tl.tensor,
    strides: tl.tuple,
    state: tl.tensor,
    lanes: tl.tensor,
    place: Place,
    sizes: Sizes,
    FORM: tl.constexpr,
) -> tl.tuple:
    """Pointers into a batch x channels x n tensor, and their mask."""
    channels = place.left + lanes
    apart = place.batch * strides[0] + (place.group * sizes.width + channels) * strides[1] + state * strides[2]
    return _flat(base + apart), _flat((channels < sizes.width) & (state < sizes.states))


@triton.jit
def read(
    base: tl.tensor,
    strides: tl.tuple,
    state: tl.tensor,
    lanes: tl.tensor,
    place: Place,
    sizes: Sizes,
    FORM: tl.constexpr,
) -> tl.tensor:
    pointers, mask = _pointers(base, strides, state, lanes, place, sizes, FORM)
    return real(tl.reshape(tl.load(pointers, mask, 0), state.shape[0], lanes.shape[1]), FORM)


@triton.jit
def read_rates(
    A_ptr: tl.tensor, strides: tl.tuple, state: tl.tensor, lanes: tl.tensor, place: Place, sizes: Sizes,
    FORM: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A, for `exp2`. A -inf becomes finite, since the steps that pad a chunk multiply it by zero."""
    rates = read(A_ptr, strides, state, lanes, place, sizes, FORM) * LOG2E
    return tl.where(rates == float("-inf"), -3e38, rates)


@triton.jit
def write(
    base: tl.tensor, strides: tl.tuple, tile: tl.tensor, state: tl.tensor, lanes: tl.tensor, place: Place, sizes: Sizes,
    FORM: tl.constexpr,
) -> None:  # fmt: skip
    pointers, mask = _pointers(base, strides, state, lanes, place, sizes, FORM)
    tl.store(pointers, _flat(convert(tile, base.dtype.element_ty)), mask)


@triton.jit
def entering(
    h: tl.tensor, rates: tl.tensor, ends_ptr: tl.tensor, totals_ptr: tl.tensor, state: tl.tensor, lanes: tl.tensor,
    place: Place, sizes: Sizes, FORM: tl.constexpr, BACKWARD: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The state h, or its gradient, once it has passed through the segments on the way to the program's own."""
    cells = offsets(state, lanes, FORM)
    for passed in loop(sizes.segments - 1 - place.segment if BACKWARD else place.segment):
        segment = sizes.segments - 1 - passed if BACKWARD else passed
        start = row_start(place.batch * sizes.segments + segment, place, sizes)
        totals = totals_ptr + (start + lanes) * 2
        # A whole segment's decay may be out of range where the state is not. So it is applied in two halves, and
        # not at all to zero and infinity.
        root = tl.exp2(rates * (0.5 * load(totals)))
        h = tl.where(h + h == h, h, h * root * root)
        if FORM.resets:
            h = tl.where(load(totals + 1) != 0, 0, h)
        h += load(ends_ptr + start * FORM.slots + cells)
    return h
