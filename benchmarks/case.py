"""What a benchmark case is: its inputs, the code that each contender runs, its least traffic and its targets."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

Shape = tuple[int, ...]
Forward = Callable[..., Any]

MIB = 2**20

# How often the least traffic crosses the inputs and the floating-point outputs, forward and backward together. A
# gradient counts as a crossing of its tensor. Every other op is a view or a copy, and crosses each once.
_CROSSINGS = {
    "cummax": (2, 2),
    "cummin": (2, 2),
    "cumsum": (2, 2),
    "cumprod": (3, 2),
    "logcumsumexp": (3, 3),
    "dist": (3, 3),
    "cdist": (3, 3),
    "pdist": (3, 3),
}
SCANS_AND_DISTANCES = frozenset(_CROSSINGS)


@dataclass(frozen=True)
class Targets:
    lead: float | None = None  # at least
    floor_ratio: float | None = None  # at most
    peak_mib: float | None = None  # under
    growth: float | None = None  # at most: our wall time over that of the case's smaller twin


@dataclass(frozen=True)
class Case:
    name: str
    op: str
    inputs: Callable[[str], tuple[Any, ...]]  # device -> the arguments of every forward below
    ours: Forward
    eager: Forward
    elements: int  # of the largest input or output
    dtype: torch.dtype = torch.float32
    rewritten: Forward | None = None  # what a careful author would write with stock torch
    peers: tuple[str, ...] = ("eager", "compile", "flaggems")
    rivals: tuple[str, ...] = ("eager", "compile", "flaggems")  # the lead is over the fastest of these
    table: str = ""
    targets: Targets = field(default_factory=Targets)
    memory_bound: bool = True  # if not, the floor says nothing
    fused: bool = False  # separate views that share a gradient buffer
    eager_elements: int = 0  # of eager's largest temporary, where that dwarfs the inputs
    smaller_twin: str | None = None

    @property
    def nbytes(self) -> int:
        return self.elements * self.dtype.itemsize

    @property
    def reference(self) -> str:
        """What results are checked against. Views only copy, so stock torch is exact in any dtype."""
        if self.op in SCANS_AND_DISTANCES:
            return "float64"
        return "eager" if "eager" in self.peers else "rewritten"

    @property
    def footprint(self) -> int:
        """Roughly the bytes that checking needs, so that parallel checks can share one device."""
        return self.elements * (64 if self.reference == "float64" else 24) + self.eager_elements * 32


def least_traffic(op: str, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> int:
    """Bytes moved in a step if each input is read once and each output written once in each direction."""
    over_inputs, over_outputs = _CROSSINGS.get(op, (1, 1))
    return over_inputs * sum(x.nbytes for x in inputs) + sum(
        y.nbytes * (over_outputs if y.is_floating_point() else 1) for y in outputs
    )


def random_tensor(shape: Shape, dtype: torch.dtype, layout: str, device: str) -> torch.Tensor:
    if layout == "transposed":
        return torch.randn(*shape[:-2], shape[-1], shape[-2], dtype=dtype, device=device).mT
    if layout == "channels-last":
        return torch.randn(shape[0], *shape[2:], shape[1], dtype=dtype, device=device).movedim(-1, 1)
    if layout == "sliced":
        # Gaps between very short rows would waste most of every memory sector, which no kernel can win back.
        dim = len(shape) - 1 if shape[-1] >= 32 else shape.index(max(shape))
        padded = [size + 3 * (axis == dim) for axis, size in enumerate(shape)]
        return torch.randn(padded, dtype=dtype, device=device).narrow(dim, 1, shape[dim])
    return torch.randn(shape, dtype=dtype, device=device)


def near_one(normal: torch.Tensor) -> torch.Tensor:
    """Factors whose running product stays between about 1/2 and 2 along any dim.

    A large normal tensor holds a few exact zeros, which send torch's cumprod down a path several times slower.
    """
    spread = 0.1 / math.sqrt(max(normal.shape))
    # A half type cannot hold so small a step from 1, so there fewer factors take a larger one.
    step = max(spread, torch.finfo(normal.dtype).eps)
    moved = torch.rand(normal.shape, device=normal.device) < (spread / step) ** 2
    return (normal.double() * step * moved).exp()


def tensor_case(
    name: str,
    op: str,
    shapes: Sequence[Shape],
    ours: Forward,
    eager: Forward,
    *,
    dtype: torch.dtype = torch.float32,
    layout: str = "contiguous",
    data: Callable[[torch.Tensor], torch.Tensor] | None = None,
    output_elements: int = 0,
    **fields: Any,
) -> Case:
    """A case on random normal tensors. The first has `layout`, and `data` turns its values into others."""

    def inputs(device: str) -> tuple[torch.Tensor, ...]:
        first = random_tensor(shapes[0], dtype, layout, device)
        if data:
            first.copy_(data(first))
        rest = [torch.randn(shape, dtype=dtype, device=device) for shape in shapes[1:]]
        return tuple(x.detach().requires_grad_(op != "contiguous") for x in (first, *rest))

    return Case(name, op, inputs, ours, eager, max(output_elements, *map(math.prod, shapes)), dtype, **fields)
