"""The parameters that the kernels share, and where a program works."""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from tritongrad._ops.selective import tiling

TIME, CHANNELS = tl.constexpr(0), tl.constexpr(1)
"""The axes of a tile."""
STRIP = tl.constexpr(tiling.STRIP)
LOG2E = tl.constexpr(1.4426950408889634)


@dataclass(frozen=True)
class Form:
    """The constants that the kernels of one call have in common."""

    real: tl.dtype
    """The type of all arithmetic."""
    steps: int
    """How many steps a chunk has."""
    ring: int
    """How many positions a ring of the backward kernel has."""
    laps: int
    slots: int
    """The number of states, rounded up to a power of two."""
    bundle: int
    """How many states of a channel are neighbours in a buffer of states."""
    run: int
    """How many steps of the packed B or C make one load."""
    varying: tuple[bool, bool]
    """Whether B and C vary with time. If not, they vary with the channel."""
    planes: int
    """How many of the two do, and so are packed."""
    skip: bool
    """Whether there is a D."""
    gate: bool
    bias: bool
    softplus: bool
    resets: bool
    reverse: bool


@dataclass(frozen=True)
class Access:
    """How to read or write a batch x channels x length tensor."""

    axis: int
    """The axis of a tile along which its memory runs."""
    vector: int


class Sizes(NamedTuple):
    groups: tl.tensor
    width: tl.tensor
    """How many channels a group has."""
    padded: tl.tensor
    """The width, in whole programs of every kernel."""
    states: tl.tensor
    length: tl.tensor
    chunks: tl.tensor
    segments: tl.tensor
    span: tl.tensor
    """How many chunks a segment has."""


class Place(NamedTuple):
    """Where a program works."""

    batch: tl.tensor
    group: tl.tensor
    left: tl.tensor
    """Its first channel, counted within the group."""
    segment: tl.tensor
    first: tl.tensor
    """Its first chunk, counted in the order of the scan."""
    count: tl.tensor


@triton.jit
def locate(sizes: Sizes, segments: tl.tensor, skipped: tl.tensor, WIDTH: tl.constexpr, INDEX: tl.constexpr) -> Place:
    """For a grid of batch x `segments` x groups x blocks of WIDTH channels, which starts after `skipped` segments."""
    program, blocks = tl.program_id(0).to(INDEX), sizes.padded // WIDTH
    rest = program // blocks // sizes.groups
    segment = rest % segments + skipped
    first = segment * sizes.span
    count = tl.minimum(sizes.span, sizes.chunks - first)
    return Place(rest // segments, program // blocks % sizes.groups, program % blocks * WIDTH, segment, first, count)


@triton.jit
def chunk_after(done: tl.tensor, place: Place, sizes: Sizes, BACKWARD: tl.constexpr, FORM: tl.constexpr) -> tl.tensor:
    """Which chunk in memory a program takes when it has `done` so many. Once it has done all, its last again."""
    done = tl.minimum(done, place.count - 1)
    chunk = place.first + (place.count - 1 - done if BACKWARD else done)
    return sizes.chunks - 1 - chunk if FORM.reverse else chunk


@triton.jit
def row_start(row: tl.tensor, place: Place, sizes: Sizes) -> tl.tensor:
    """Where the program's channels start in a buffer of rows x groups x padded channels."""
    return (row * sizes.groups + place.group) * sizes.padded + place.left
