"""The one launch of farthest-point sampling. Each cloud's own length decides how it is sampled."""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from tritongrad._core.tiles import offsets_along
from tritongrad._ops.distances.kernels.rows import length_of
from tritongrad._ops.sampling.kernels.points import Cloud, for_pointers, mark_unused, places, read
from tritongrad._ops.sampling.kernels.rounds import BOARD, Scratch, take_part
from tritongrad._ops.sampling.kernels.selection import first_keys, select


@dataclass(frozen=True)
class Pointers:
    """Where the optional tensors are among a kernel's pointers, which start with x and the result."""

    lengths: int | None = None
    offsets: int | None = None
    starts: int | None = None
    scratch: int | None = None
    """The first of the four in `Scratch`."""
    order: int | None = None
    """The sorted order of all rows, and after it their copy."""


class Sharing(NamedTuple):
    """How the clouds that need rounds are shared among programs."""

    rows: tl.tensor
    """How many rows get one program."""
    groups: tl.tensor
    entries: tl.tensor
    """The most groups in a cloud, and the most entries in a group's list."""


@triton.jit
def _by_rounds(
    ptrs: tl.tuple,
    cloud: Cloud,
    number: tl.tensor,
    helper: tl.tensor,
    first: tl.tensor,
    total: tl.tensor,
    results: tl.tuple,
    start: tl.tensor,
    stop: tl.tensor,
    sharing: Sharing,
    TILE: tl.constexpr,
    AT: tl.constexpr,
) -> None:
    """The cloud's rows start at `first` among the `total` of all clouds."""
    SIZE: tl.constexpr = TILE.block * TILE.threads
    LISTED: tl.constexpr = TILE.listed * TILE.threads
    groups = tl.minimum(tl.cdiv(cloud.count, SIZE), sharing.groups).to(tl.int32)
    if helper < tl.minimum(tl.maximum(cloud.count // sharing.rows, 1), groups):
        # Where there may be countless small clouds, only the large ones have scratch. No two start in one stretch.
        slot = number if TILE.whole == 0 else first // (TILE.whole * TILE.threads)
        scratch = Scratch(
            ptrs[AT.scratch] + slot * BOARD,
            ptrs[AT.scratch + 1] + first,
            ptrs[AT.scratch + 2] + slot * 2 * LISTED,
            ptrs[AT.scratch + 3] + (first // SIZE + slot) * 2 * TILE.held,
        )
        ordered = ()
        if AT.order is not None:
            copy = Cloud(ptrs[AT.order + 1] + first, cloud.count, tl.full((), 1, tl.int32), total, cloud.width)
            ordered = (ptrs[AT.order] + first, first, copy)
        entries = tl.minimum(LISTED // groups, sharing.entries).to(tl.int32)
        take_part(cloud, scratch, ordered, results, start, stop, groups, entries, TILE)


@triton.jit
def farthest_kernel(
    ptrs: tl.tuple,
    layout: tl.tuple,
    clouds: tl.tensor,
    k: tl.tensor,
    start: tl.tensor,
    sharing: tl.tuple,
    PLANNED: tl.constexpr,
    AT: tl.constexpr,
    INDEX: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """Each cloud has one program, and then as many helpers as the grid gives it. Any offsets must be rising."""
    TILE: tl.constexpr = for_pointers(PLANNED, ALIGNED)
    batches, rows, row_stride, column_stride, width = layout
    number, helper = tl.program_id(0).to(INDEX) % clouds, tl.program_id(0) // clouds
    if AT.offsets is None:
        first, count = number * rows, length_of(ptrs, AT.lengths, number, rows).to(tl.int32)
        base, added = ptrs[0] + offsets_along(number, batches, 0), tl.zeros((), tl.int64)
    else:
        first = tl.load(ptrs[AT.offsets] + number).to(INDEX)
        count = (tl.load(ptrs[AT.offsets] + number + 1) - first).to(tl.int32)
        base, added = ptrs[0] + first * row_stride, first.to(tl.int64)
    cloud, results = Cloud(base, count, row_stride, column_stride, width), (ptrs[1] + number * k, added)
    given = start if AT.starts is None else tl.load(ptrs[AT.starts] + number).to(tl.int64)
    own_start, stop = tl.maximum(tl.minimum(given, count - 1), 0).to(tl.int32), tl.minimum(k, count).to(tl.int32)

    if helper == 0:
        mark_unused(results[0], stop, k, TILE.threads)
    if TILE.whole > 0 and (helper == 0) & (count > 0) & (count <= TILE.whole * TILE.threads):
        own = places(TILE.whole, TILE.threads)
        points = read(cloud, own, TILE)
        keys = first_keys(cloud, own, points, own_start, TILE)
        select(cloud, keys, own, points, results, tl.zeros((), tl.int32), stop, (), TILE)
    if TILE.block > 0 and count > TILE.whole * TILE.threads:
        total = rows if AT.offsets is not None else clouds * rows
        _by_rounds(ptrs, cloud, number, helper, first, total, results, own_start, stop, Sharing(*sharing), TILE, AT)
