"""Reading, writing and rearranging a chunk, which is a tile of steps x channels."""

import triton
import triton.language as tl

from tritongrad._core.tiles import INTERPRETED, below, load, store, widen
from tritongrad._ops.selective.kernels.grid import CHANNELS, TIME, Place, Sizes


@triton.jit
def real(x: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """x in the type of the arithmetic. Compiled, the plain conversion takes fewer instructions than `widen`."""
    return (widen(x) if INTERPRETED else x).to(FORM.real)


@triton.jit
def per_channel(
    base: tl.tensor, stride: tl.tensor, WIDTH: tl.constexpr, place: Place, sizes: Sizes, FORM: tl.constexpr
) -> tl.tensor:
    channels = place.left + tl.arange(0, WIDTH)
    return real(tl.load(base + (place.group * sizes.width + channels) * stride, channels < sizes.width, 0), FORM)


@triton.jit
def _tile(
    strides: tl.tuple,
    chunk: tl.tensor,
    place: Place,
    sizes: Sizes,
    HOW: tl.constexpr,
    WIDTH: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tuple:
    steps, lanes, first = tl.arange(0, FORM.steps), tl.arange(0, WIDTH), chunk * FORM.steps
    ALONG: tl.constexpr = HOW.vector if HOW.axis == TIME else 1
    ACROSS: tl.constexpr = HOW.vector if HOW.axis == CHANNELS else 1
    mask = below(steps, sizes.length - first, ALONG)[:, None] & below(lanes, sizes.width - place.left, ACROSS)[None, :]
    channels, times = place.group * sizes.width + place.left + lanes, first + steps
    starts = place.batch * strides[0] + (times if ALONG > 1 else times * strides[2])
    return starts[:, None] + (channels if ACROSS > 1 else channels * strides[1])[None, :], mask


@triton.jit
def read(
    base: tl.tensor, strides: tl.tuple, chunk: tl.tensor, place: Place, sizes: Sizes, HOW: tl.constexpr,
    WIDTH: tl.constexpr, FORM: tl.constexpr, ALIGNED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A tile of steps x WIDTH channels, in the type of the memory, and zero beyond the tensor."""
    offsets, mask = _tile(strides, chunk, place, sizes, HOW, WIDTH, FORM)
    return load(base, offsets, mask, 0, HOW.axis, HOW.vector, ALIGNED)


@triton.jit
def read_tiles(
    ptrs: tl.tuple, strides: tl.tuple, chunk: tl.tensor, place: Place, sizes: Sizes, HOW: tl.constexpr,
    WIDTH: tl.constexpr, COUNT: tl.constexpr, FORM: tl.constexpr, ALIGNED: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """A tile of each of a kernel's first COUNT tensors."""
    tiles: tl.tuple = ()
    for at in tl.static_range(COUNT):
        tiles += (read(ptrs[at], strides[at], chunk, place, sizes, HOW[at], WIDTH, FORM, ALIGNED),)
    return tiles


@triton.jit
def write(
    base: tl.tensor, strides: tl.tuple, tile: tl.tensor, chunk: tl.tensor, place: Place, sizes: Sizes,
    HOW: tl.constexpr, FORM: tl.constexpr, ALIGNED: tl.constexpr,
) -> None:  # fmt: skip
    offsets, mask = _tile(strides, chunk, place, sizes, HOW, tile.shape[1], FORM)
    store(base, offsets, tile, mask, HOW.axis, HOW.vector, ALIGNED)


@triton.jit
def packed_at(base: tl.tensor, chunk: tl.tensor, place: Place, sizes: Sizes, FORM: tl.constexpr) -> tl.tensor:
    """A chunk of the packed B and C. It is planes x runs x states x the steps of a run, in the order of the scan."""
    row = (place.batch * sizes.groups + place.group) * sizes.chunks + chunk
    return base + row * (FORM.planes * FORM.steps * FORM.slots)


@triton.jit
def _halves(x: tl.tensor) -> tl.tuple:
    return tl.split(tl.permute(tl.reshape(x, 2, x.shape[0] // 2, x.shape[1]), 1, 2, 0))


@triton.jit
def rows_of(tile: tl.tensor) -> tl.tuple:
    """The rows of a tile. Each has one element a thread.

    A tile is loaded with neighbouring threads along its memory. A split needs both halves in one thread, so this is
    where the compiler transposes the tile, through shared memory, unless each thread has its own column already.
    """
    if tile.shape[0] == 1:
        rows = (tl.reshape(tile, tile.shape[1]),)
    else:
        upper, lower = _halves(tile)
        rows = rows_of(upper) + rows_of(lower)
    return rows


@triton.jit
def tile_of(rows: tl.tuple) -> tl.tensor:
    """The inverse of `rows_of`."""
    if len(rows) == 1:
        tile = tl.reshape(rows[0], 1, rows[0].shape[0])
    else:
        pair = tl.join(tile_of(rows[: len(rows) // 2]), tile_of(rows[len(rows) // 2 :]))
        tile = tl.reshape(tl.permute(pair, 2, 0, 1), len(rows), rows[0].shape[0])
    return tile


@triton.jit
def folded(tile: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """The sum of a tile's blocks of WIDTH columns. `tl.sum` costs more, since it leaves each thread a copy."""
    if tile.shape[1] > WIDTH:
        left, right = tl.split(tl.permute(tl.reshape(tile, tile.shape[0], 2, tile.shape[1] // 2), 0, 2, 1))
        total = folded(left + right, WIDTH)
    else:
        total = tile
    return total


@triton.jit
def in_order(steps: tl.tuple, FORM: tl.constexpr) -> tl.tuple:
    """From the order of the memory to that of the scan, or back."""
    return steps[::-1] if FORM.reverse else steps


@triton.jit
def repeated(x: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    copies: tl.tuple = ()
    for _ in tl.static_range(COUNT):
        copies += (x,)
    return copies


@triton.jit
def unless_reset(x: tl.tensor, resets: tl.tensor, STEP: tl.constexpr, FORM: tl.constexpr) -> tl.tensor:
    """x, or zero if the chunk has a reset at this step. A product with zero would let a NaN through."""
    return tl.where((resets & (1 << STEP)) != 0, 0, x) if FORM.resets else x
