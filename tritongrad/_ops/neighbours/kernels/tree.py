"""A tree of boxes over the rows of y, in their order along the curve. All clouds share one.

A leaf holds consecutive rows: each column of them, and then their indices. A node holds the boxes of its FAN children:
their lower corners, their upper corners, and the lowest index in each. Both are stored as integers.

The tree needs no pointers. Node i of a level has the children from FAN * i on, and with n leaves, the nodes that are j
levels above them are stored from n // FAN**j on.
"""

# Triton grows tuples in unrolled loops, which mypy cannot type.
# mypy: disable-error-code="assignment, var-annotated"

from typing import NamedTuple

import triton
import triton.language as tl

from tritongrad._core.tiles import load, loop
from tritongrad._ops.distances.kernels.rows import Sides, chosen, load_columns
from tritongrad._ops.distances.kernels.terms import INF
from tritongrad._ops.neighbours import spatial_tiling
from tritongrad._ops.neighbours.kernels.best import LAST

FAN = tl.constexpr(spatial_tiling.FAN)


class Boxes(NamedTuple):
    """A box with no row but those with a NaN has its corners the wrong way round, at inf and -inf."""

    lower: tl.tuple
    upper: tl.tuple
    first: tl.tensor
    """The lowest index."""


@triton.jit
def load_run(base: tl.tensor, starts: tl.tensor, ALIGNED: tl.constexpr) -> tl.tensor:
    """FAN neighbours from each of the `starts`, which stay in one thread."""
    RUN: tl.constexpr = 128 // base.dtype.element_ty.primitive_bitwidth
    offsets, every = starts[:, None] + tl.arange(0, RUN)[None, :], tl.full((1, 1), True, tl.int1)
    run = load(base, offsets, every, 0, 1, RUN, ALIGNED)
    if RUN < FAN:  # as one load, the run would be spread over two threads
        run = tl.join(run, load(base, offsets + RUN, every, 0, 1, RUN, ALIGNED))
        run = tl.reshape(tl.permute(run, (0, 2, 1)), (starts.shape[0], FAN))
    return run


@triton.jit
def children_of(
    nodes: tl.tensor, parents: tl.tensor, WIDTH: tl.constexpr, REAL: tl.constexpr, ALIGNED: tl.constexpr
) -> Boxes:
    """A row of boxes for each of the `parents`. That of a child which does not exist may hold anything."""
    starts, corners = parents.to(tl.int64) * ((2 * WIDTH + 1) * FAN), ()
    for at in tl.static_range(2 * WIDTH):
        corners += (load_run(nodes, starts + at * FAN, ALIGNED).to(REAL, bitcast=True),)
    return Boxes(corners[:WIDTH], corners[WIDTH:], load_run(nodes, starts + 2 * WIDTH * FAN, ALIGNED).to(tl.int32))


@triton.jit
def child_of(nodes: tl.tensor, parents: tl.tensor, child: tl.tensor, WIDTH: tl.constexpr, REAL: tl.constexpr) -> Boxes:
    """One box of each of the `parents`."""
    record, corners = nodes + parents.to(tl.int64) * ((2 * WIDTH + 1) * FAN) + child, ()
    for at in tl.static_range(2 * WIDTH):
        corners += (tl.load(record + at * FAN).to(REAL, bitcast=True),)
    return Boxes(corners[:WIDTH], corners[WIDTH:], tl.load(record + 2 * WIDTH * FAN).to(tl.int32))


@triton.jit
def _store_union(
    nodes: tl.tensor, start: tl.tensor, children: tl.tensor, parts: Boxes, real: tl.tensor, exists: tl.tensor
) -> None:
    """Gives each of the `children` the box around the `real` ones of its `parts`. Their parents begin at `start`."""
    WIDTH: tl.constexpr = len(parts.lower)
    record = nodes + (start + children // FAN).to(tl.int64) * ((2 * WIDTH + 1) * FAN) + children % FAN
    for axis in tl.static_range(WIDTH):
        lower = tl.min(tl.where(real, parts.lower[axis], INF), 1)
        upper = tl.max(tl.where(real, parts.upper[axis], -INF), 1)
        tl.store(record + axis * FAN, lower.to(nodes.dtype.element_ty, bitcast=True), exists)
        tl.store(record + (WIDTH + axis) * FAN, upper.to(nodes.dtype.element_ty, bitcast=True), exists)
    tl.store(record + 2 * WIDTH * FAN, tl.min(parts.first, 1), exists)


@triton.jit
def leaves_kernel(
    ptrs: tl.tuple,
    fields: tl.tuple,
    start: tl.tensor,
    LEAVES: tl.constexpr,
    LEAF: tl.constexpr,
    WIDTH: tl.constexpr,
    SPEC: tl.constexpr,
    INDEX: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """`ptrs` are the rows, their order, the leaves, the nodes, and the count of slow queries, which this clears."""
    sides, count = Sides(*fields), tl.cast(fields[1][0], tl.int32)
    leaves, lanes = tl.program_id(0) * LEAVES + tl.arange(0, LEAVES), tl.arange(0, LEAF)[None, :]
    places, exists = leaves[:, None] * LEAF + lanes, leaves * LEAF < sides.batches[0] * count
    inside = places < sides.batches[0] * count
    sources = tl.load(ptrs[1] + places, inside, other=0).to(tl.int32)
    own = chosen(sides, (sources // count).to(INDEX), sources % count, inside, 0)
    record, point, real = ptrs[2] + leaves[:, None].to(INDEX) * ((WIDTH + 1) * LEAF) + lanes, (), inside
    for axis in tl.static_range(WIDTH):
        point += (load_columns(ptrs, sides, own, axis, 0, SPEC, ALIGNED),)
        real &= point[axis] == point[axis]
        tl.store(record + axis * LEAF, point[axis].to(record.dtype.element_ty, bitcast=True), exists[:, None])
    indices = tl.where(inside, sources % count, LAST)
    tl.store(record + WIDTH * LEAF, indices, exists[:, None])
    _store_union(ptrs[3], start, leaves, Boxes(point, point, indices), real, exists)
    if tl.program_id(0) == 0:
        tl.store(ptrs[4], 0)


@triton.jit
def nodes_kernel(
    ptrs: tl.tuple,
    start: tl.tensor,
    count: tl.tensor,
    levels: tl.tensor,
    NODES: tl.constexpr,
    WIDTH: tl.constexpr,
    REAL: tl.constexpr,
    INDEX: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """From the `count` boxes in the nodes from `start` on to those of so many `levels` above.

    Each program builds a subtree with NODES on its lowest level.
    """
    first, boxes, share = tl.cast(start, tl.int32), tl.cast(count, tl.int32), tl.full((), NODES, tl.int32)
    lanes = tl.arange(0, NODES)
    for _ in loop(levels):
        parents = tl.program_id(0) * share + lanes
        exists = (lanes < share) & (parents * FAN < boxes)
        parts = children_of(ptrs[0], first + tl.where(exists, parents, 0), WIDTH, REAL, ALIGNED)
        real = parents[:, None] * FAN + tl.arange(0, FAN)[None, :] < boxes
        parts = Boxes(parts.lower, parts.upper, tl.where(real, parts.first, LAST))
        _store_union(ptrs[0], first // FAN, parents, parts, real, exists)
        first, boxes, share = first // FAN, tl.cdiv(boxes, FAN), share // FAN
        tl.debug_barrier()  # the next level reads what other threads have written
