"""Rows made fit for tensor cores: centred, scaled by a power of two each, and split into two fp16 halves of 11 bits.

Three products of halves then give x.y about as well as fp32 does. `anchors` says from where a row is measured.

A row that cannot be split gets halves of zero. Its square is inf if it is padding or not finite, and -inf if it is
too large or too small. A square of 0 means that the row equals its anchor.
"""

import triton
import triton.language as tl

from tritongrad._core.tiles import loop, store, zeros
from tritongrad._ops.distances.kernels import anchors
from tritongrad._ops.distances.kernels.anchors import anchors_of, load_anchors
from tritongrad._ops.distances.kernels.rows import Sides, chosen, length_of, load_columns, two_sum

INF = tl.constexpr(float("inf"))
ROWS = tl.constexpr(16)
CENTRE, LABELS, CROSS_TERMS = map(tl.constexpr, range(3))
"""What a split uses: the centre alone; anchors where they are needed, with a label for each row; or their table too."""


@triton.jit
def power_of_two(exponent: tl.tensor) -> tl.tensor:
    return ((exponent + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit
def exponent_of(x: tl.tensor) -> tl.tensor:
    """For x >= 0."""
    return (x.to(tl.int32, bitcast=True) >> 23) - 127


@triton.jit
def halved(x: tl.tensor) -> tl.tuple:
    high = x.to(tl.float16)
    return high, (x - high.to(tl.float32)).to(tl.float16)


@triton.jit
def product(a: tl.tuple, b: tl.tuple, total: tl.tensor) -> tl.tensor:
    """total + a @ b, from the halves of each. Tensor cores truncate their sums, so the small terms go first."""
    return tl.dot(a[0], b[0], tl.dot(a[0], b[1], tl.dot(a[1], b[0], total)))


@triton.jit
def load_halves(base: tl.tensor, first: tl.tensor, COUNT: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    """From a buffer of chunks x rows x 2 x COLUMNS. `first` counts rows through all the chunks."""
    tile = tl.multiple_of(base + first * (2 * COLUMNS), 16)
    offsets = tl.arange(0, COUNT)[:, None] * (2 * COLUMNS) + tl.arange(0, COLUMNS)[None, :]
    return tl.load(tile + offsets), tl.load(tile + offsets + COLUMNS)


@triton.jit
def load_run(base: tl.tensor, first: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Scales, squares or labels."""
    return tl.load(tl.multiple_of(base + first, 16) + tl.arange(0, COUNT))


@triton.jit
def row_at(position: tl.tensor, group: tl.tensor, GROUPS: tl.constexpr) -> tl.tensor:
    """Rows are stored so that `group` tiles in a row hold consecutive rows in each of their GROUPS places."""
    tile = position // GROUPS
    return (tile // group * GROUPS + position % GROUPS) * group + tile % group


@triton.jit
def _split(
    ptrs: tl.tuple,
    program: tl.tensor,
    scalars: tl.tuple,
    GROUPS: tl.constexpr,
    USES: tl.constexpr,
    SPEC: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """`ptrs` are the rows, anchors, halves, scales and squares, and any labels, cross terms, votes and lengths."""
    VOTES: tl.constexpr = 5 + USES
    LENGTHS: tl.constexpr = len(ptrs) - 1 if len(ptrs) > VOTES + (USES > CENTRE) else None
    fields, padded, sizes, group = scalars
    sides, first = Sides(*fields), program * ROWS
    batch, chunks = first // padded, tl.cdiv(sides.width, SPEC.columns)
    positions = (first % padded + tl.arange(0, ROWS))[:, None]
    numbers = row_at(positions, group, GROUPS)
    own = chosen(sides, batch, numbers, numbers < length_of(ptrs, LENGTHS, batch, sides.rows[0]), 0)
    columns = tl.arange(0, SPEC.columns)[None, :]
    origins, labels = anchors_of(ptrs[1], batch, sizes, SPEC.columns), zeros(ROWS, 1, tl.int32)
    if USES > CENTRE:
        needed = anchors.are_needed(ptrs[VOTES] + batch * sizes[0], chunks)
        if needed & (first % padded < sides.rows[0]):
            labels = anchors.nearest(ptrs, sides, own, origins, SPEC, ALIGNED)
            if USES == CROSS_TERMS:
                table = ptrs[6] + batch * origins.count * padded + positions
                anchors.write_cross_terms(ptrs, sides, own, origins, labels, table, padded, SPEC, ALIGNED)
        tl.store(ptrs[5] + batch * padded + positions, tl.where(needed, labels, anchors.CENTRED))

    squares = zeros(ROWS, SPEC.columns, tl.float32)
    lost = squares
    for chunk in loop(chunks):
        x = load_columns(ptrs, sides, own, chunk, 0, SPEC, ALIGNED)
        centred = x - load_anchors(origins, chunk, labels, SPEC.columns)
        term = tl.where(centred == 0, 0.0, tl.minimum(tl.maximum(centred * centred, 2.0**-120), 2.0**90))
        term = tl.where(tl.abs(x) < INF, term, float("nan"))
        squares, lost = two_sum(squares, term + lost)
    square = tl.sum(squares, 1, keep_dims=True)
    in_range = own.valid & (square <= 2.0**80) & ((square >= 2.0**-60) | (square == 0))
    # A row of zeros gets the least scale, or it would crowd the others out of a gradient's weights.
    exponent = (exponent_of(tl.where(in_range, tl.maximum(square, 2.0**-60), 2.0**-60)) >> 1) - 13
    tl.store(ptrs[3] + batch * padded + positions, power_of_two(exponent))
    square = tl.where(in_range, square, tl.where(own.valid & (square == square), -INF, INF))
    tl.store(ptrs[4] + batch * padded + positions, square)

    everywhere = tl.full((1, 1), True, tl.int1)
    for chunk in loop(chunks):
        x = load_columns(ptrs, sides, own, chunk, 0, SPEC, ALIGNED)
        centred = x - load_anchors(origins, chunk, labels, SPEC.columns)
        high, low = halved(tl.where(in_range, centred * power_of_two(-exponent), 0.0))
        tile = ptrs[2] + ((batch * chunks + chunk) * padded + first % padded) * (2 * SPEC.columns)
        places = tl.arange(0, ROWS)[:, None] * (2 * SPEC.columns) + columns
        store(tile, places, high, everywhere, 1, 4, True)
        store(tile + SPEC.columns, places, low, everywhere, 1, 4, True)


@triton.jit
def halves_kernel(
    ptrs: tl.tuple,
    starts: tl.tuple,
    scalars: tl.tuple,
    POINTERS: tl.constexpr,
    GROUPS: tl.constexpr,
    USES: tl.constexpr,
    SPECS: tl.constexpr,
    INDEX: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """All operands in one launch. Each has the programs from one of the `starts` to the next, and likewise POINTERS."""
    program = tl.program_id(0).to(INDEX)
    for at in tl.static_range(len(SPECS)):
        if (program >= starts[at]) & (program < starts[at + 1]):
            own = ptrs[POINTERS[at] : POINTERS[at + 1]]
            _split(own, program - starts[at], scalars[at], GROUPS, USES, SPECS[at], ALIGNED)
