"""The tile rules of the selective scan. They are pure, and tests may change their numbers."""

import math
from typing import NamedTuple

import torch

from tritongrad._core.layout import Ints, cdiv, power_of_two
from tritongrad._ops.selective.problem import Operands

MOST_STATES = 256
"""The forward kernel holds all of a channel's states in registers."""
STEPS = 16
"""The steps of a chunk. At n = 16, the checkpoints then take as much memory as one input in fp32."""
RING = 16
"""The most positions that a ring has. Two lanes of a warp share each."""
STRIP = 32
"""The channels of a warp. A buffer of states is rows x strips x bundles x a strip's channels x a bundle's states."""
BLOCK = 128
"""The most channels in a program of the backward kernel. Each program has its own partial sums for dB and dC."""
SMALL = 1 << 17
"""A call with fewer elements uses no vector accesses, which would gain nothing and take another compilation."""
PROCESSORS = 132
"""Those of an H100. The rules do not ask the device, so that all cards cut a call alike."""
LEAST_SPAN = 4
"""The fewest chunks that are worth a segment of their own."""


class Geometry(NamedTuple):
    """How the kernels of both directions divide a call."""

    batch: int
    groups: int
    """B and C are each the same for all the channels of one of these."""
    width: int
    """How many channels a group has."""
    block: int
    padded: int
    """The width, in whole blocks."""
    steps: int
    chunks: int
    slots: int
    """The number of states, rounded up to a power of two."""
    bundle: int
    """How many states of a channel are neighbours in a buffer of states."""

    def cells(self) -> int:
        """How many numbers one state of one sequence takes."""
        return self.groups * self.padded * self.slots

    def checkpoints(self) -> Ints:
        return self.batch, self.chunks, self.cells()


def _whole(size: int, unit: int) -> int:
    """`cdiv` negates, which makes symbolic sizes hard to reason about."""
    return (size + unit - 1) // unit


def geometry(given: Operands) -> Geometry:
    """Under torch.compile, the batch, the channels and the length may stay symbolic."""
    batch, channels, length = given.u.shape
    groups = math.lcm(*[int(x.shape[1]) for x in (given.B, given.C) if x.ndim == 4])
    width, slots, block = channels // groups, power_of_two(int(given.A.shape[1])), BLOCK
    while block > STRIP and _whole(width, block) * block * 3 > width * 4:  # over a quarter would be padding
        block //= 2
    steps = STEPS if given.real() == torch.float32 else min(STEPS, 8)  # fp64 takes twice the registers
    padded, chunks = _whole(width, block) * block, _whole(length, steps)
    return Geometry(batch, groups, width, block, padded, steps, chunks, slots, min(slots, 4))


def shares(shape: Geometry) -> int:
    """Among how many warps the forward kernel divides a channel's states."""
    return min(max(shape.slots // 16, 4), shape.slots // shape.bundle)


def stages(shape: Geometry) -> int:
    """How deep the forward kernel's pipeline of loads is. Each stage has a chunk of B and C in shared memory."""
    return 3 if shape.slots <= 64 else 2


def span(shape: Geometry, backward: bool) -> int:
    """How many chunks a segment has."""
    strips, chunks = shape.batch * shape.groups * shape.padded // STRIP, shape.chunks
    # Each program goes through the summaries of all the segments before its own.
    most = min(chunks // LEAST_SPAN, math.isqrt(4 * chunks))
    if not backward:
        # Summaries add over half to the work, so they pay only where processors would have no program at all.
        segments = min(4 * PROCESSORS // strips, most)
        return cdiv(chunks, segments) if strips < PROCESSORS and segments > 2 else chunks

    # Here they add a quarter. A processor holds eight warps, and a last wave takes as long however empty it is.
    wave = 8 * PROCESSORS

    def cost(span: int) -> float:
        return cdiv(strips * cdiv(chunks, span), wave) * (span + 1) + strips * (chunks - span) / (4 * wave)

    return min((cdiv(chunks, max(min(waves * wave // strips, most), 1)) for waves in range(4)), key=cost)
