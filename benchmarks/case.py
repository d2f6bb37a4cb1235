"""What a benchmark case is: its inputs, the code that each provider runs, and its least traffic."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

Shape = tuple[int, ...]
Forward = Callable[..., Any]
Pick = Callable[[Any, Any], Any]  # (real, toy) -> the one in use

MIB = 2**20

TABLES = {
    "scans": "Scans",
    "recurrences": "Recurrences, and packed scans",
    "selective": "The selective scan",
    "distances": "Distances",
    "neighbours": "Neighbours, and cdist at p = 2",
    "point_clouds": "Point clouds",
    "sampling": "Farthest points",
    "per_sample": "Per-sample gradients",
    "views": "Views",
    "everyday": "Everyday sizes",
    "loops": "Loops",
    "steps": "Whole steps",
    "models": "Third-party models",
    "cpu": "On the CPU",
}

# How often a scan or a distance must cross its inputs and its floating-point outputs, where a gradient counts as a
# crossing of its tensor: twice each, unless backward must read them again. A view crosses each once.
_CROSSINGS = {
    **dict.fromkeys(("cummax", "cummin", "cumsum"), (2, 2)),
    "cumprod": (3, 2),
    "linear_scan": (2, 3),  # and the gates once more
    "selective_scan": (3, 2),
    **dict.fromkeys(("logcumsumexp", "dist", "cdist", "pdist", "knn"), (3, 3)),
}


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
    exact: Forward | None = None  # what runs in float64 for the check, if not eager
    peers: tuple[str, ...] = ("eager", "compile", "flaggems")
    table: str = ""  # a key of TABLES
    seed: int | None = None  # of the sweep that drew it
    memory_bound: bool = True  # if not, the floor says nothing
    eager_elements: int = 0  # of eager's largest temporary, where that dwarfs the inputs
    arguments: tuple[Any, ...] = ()  # what another library's form of the op takes after the inputs
    calls: int = 1  # independent ones in a step. The sizes above are those of one

    @property
    def nbytes(self) -> int:
        return self.elements * self.dtype.itemsize

    @property
    def reference(self) -> str:
        """What results are checked against. Views only copy, so stock torch is exact in any dtype."""
        if self.op in _CROSSINGS:
            return "float64"
        return "eager" if "eager" in self.peers else "rewritten"

    @property
    def footprint(self) -> int:
        """Roughly the bytes that checking needs, so that parallel checks can share one device."""
        return (self.elements * (64 if self.reference == "float64" else 24) + self.eager_elements * 32) * self.calls

    def least_traffic(self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> int:
        """Bytes moved in a step if each input is read once and each output written once in each direction."""
        over_inputs, over_outputs = _CROSSINGS.get(self.op, (1, 1))
        given = over_inputs * sum(x.nbytes for x in inputs) + (inputs[0].nbytes if self.op == "linear_scan" else 0)
        return given + sum(y.nbytes * (over_outputs if is_inexact(y) else 1) for y in outputs)


def is_inexact(x: torch.Tensor) -> bool:
    """Whether it holds values, which have gradients, and not indices."""
    return x.is_floating_point() or x.is_complex()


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
