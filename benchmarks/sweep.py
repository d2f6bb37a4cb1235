"""Seeded random cases over every op, shape, dim, layout and dtype, to find cliffs that the tables miss."""

import itertools
import math
import random
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from benchmarks import calls
from benchmarks.case import MIB, Case, Shape, near_one, tensor_case

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "fp64": torch.float64}
_NORMS = (1, 2, 2, 3, 1.5, math.inf)
_MOST_PIECES = 64
# The float64 reference of a larger scan or distance needs tens of GiB.
_MOST_ELEMENTS = {"logcumsumexp": 2**27, "cumprod": 2**27, "cdist": 2**23, "pdist": 2**20}


@dataclass
class Draw:
    """One op's arguments for a drawn shape."""

    op: str
    label: str
    pair: calls.Pair
    shapes: list[Shape]
    fields: dict[str, Any] = field(default_factory=dict)


# (op, generator, shape) -> None where the op does not fit the shape or eager would take seconds over it
Drawer = Callable[[str, random.Random, Shape], Draw | None]


def _spelled(shape: Shape) -> str:
    return "x".join(map(str, shape))


def _scan(op: str, rng: random.Random, shape: Shape) -> Draw | None:
    dim = rng.randrange(len(shape))
    # Eager walks any dim but the last one element at a time, at 0.4 to 2 us each.
    longest = 2**24 if len(shape) == 1 else 2**20 if dim == len(shape) - 1 else 2**15
    fields = {"data": near_one} if op == "cumprod" else {}
    return Draw(op, f"dim {dim}", calls.call(op, dim), [shape], fields) if shape[dim] <= longest else None


def _dist(op: str, rng: random.Random, shape: Shape) -> Draw | None:
    p, dim = rng.choice(_NORMS), rng.randrange(len(shape))
    other = tuple(1 if rng.random() < 0.25 else size for size in shape)
    label = f"p={p}" if other == shape else f"against {_spelled(other)} p={p}"
    if op == "dist":
        return Draw("dist", label, calls.call("dist", p), [shape, other])
    return Draw("dist", f"{label} dim {dim}", calls.dist_along(p, dim), [shape, other])


def _all_pairs(op: str, rng: random.Random, shape: Shape) -> Draw | None:
    """Here the drawn shape is that of the output."""
    p, width = rng.choice(_NORMS), rng.choice((2, 3, 7, 16, 33, 64, 128))
    pairs = math.prod(shape)
    # Eager's backward holds every pair's difference.
    if len(shape) not in (2, 3) or pairs * width > 2**27 or max(shape) > 2**15:
        return None
    fields = {"memory_bound": False, "output_elements": pairs, "eager_elements": pairs * width}
    if op == "pdist":
        return Draw(op, f"p={p}", calls.call(op, p), [(math.isqrt(2 * pairs) + 1, width)], fields)
    shapes = [(*shape[:-2], rows, width) for rows in shape[-2:]]
    return Draw(op, f"against {_spelled(shapes[1])} p={p}", calls.call(op, p), shapes, fields)


def _diagonal(op: str, rng: random.Random, shape: Shape) -> Draw | None:
    if len(shape) < 2:
        return None
    offset, (first, second) = rng.choice((0, 0, 1, -1)), rng.sample(range(len(shape)), 2)
    return Draw(op, f"offset {offset} dims {first},{second}", calls.call(op, offset, first, second), [shape])


def _pieces(op: str, rng: random.Random, shape: Shape) -> Draw | None:
    dim = rng.randrange(len(shape))
    length = shape[dim]
    count = length if op == "unbind" else min(length, rng.choice((2, 3, 3, 5, 16, _MOST_PIECES)))
    if count > _MOST_PIECES:
        return None
    edges = [0, *sorted(int(rng.random() * length) for _ in range(count - 1)), length]
    arguments = {
        "split": (-(-length // count), dim),
        "split_with_sizes": ([end - start for start, end in itertools.pairwise(edges)], dim),
        "chunk": (count, dim),
        "tensor_split": (count, dim),
        "unbind": (dim,),
    }[op]
    return Draw(op, f"dim {dim} in {count}", calls.call(op, *arguments), [shape])


def _window(rng: random.Random, length: int) -> tuple[int, int]:
    start = int(rng.choice((0, 0.25, 0.5)) * length)
    return start, max(start + 1, int(rng.choice((0.6, 0.75, 0.99)) * length))


def _one_view(op: str, rng: random.Random, shape: Shape) -> Draw | None:
    dim, step = rng.randrange(len(shape)), rng.choice((1, 2, 3))
    start, end = _window(rng, shape[dim])
    if op == "index":
        key = tuple(slice(*_window(rng, size), step if axis == dim else 1) for axis, size in enumerate(shape))
        return Draw(op, ",".join(f"{s.start}:{s.stop}:{s.step}" for s in key), calls.index(key), [shape])
    arguments = {"select": (dim, start), "narrow": (dim, start, end - start), "slice": (dim, start, end, step)}[op]
    return Draw(op, f"({','.join(map(str, arguments))})", calls.call(op, *arguments), [shape])


def _many_views(op: str, rng: random.Random, shape: Shape) -> Draw | None:
    dim = rng.randrange(len(shape))
    count = min(shape[dim], rng.choice((2, 3, 8, 32)))
    width = shape[dim] // count
    if op == "views":
        keys = [(slice(None),) * dim + (slice(i * width, (i + 1) * width),) for i in range(count)]
        return Draw(op, f"dim {dim} {count} slices", calls.views(keys), [shape])
    op = rng.choice(("select", "narrow"))
    arguments = [(dim, i) if op == "select" else (dim, i * width, width) for i in range(count)]
    return Draw(op, f"dim {dim} {count} calls", calls.separate_calls(op, arguments), [shape])


def _contiguous(op: str, rng: random.Random, shape: Shape) -> Draw | None:
    return Draw(op, "forward", calls.contiguous(), [shape])


_DRAWERS: dict[str, Drawer] = {
    **dict.fromkeys(("cummax", "cummin", "cumsum", "cumprod", "logcumsumexp"), _scan),
    **dict.fromkeys(("dist", "dist along a dim"), _dist),
    **dict.fromkeys(("cdist", "pdist"), _all_pairs),
    "diagonal": _diagonal,
    **dict.fromkeys(("split", "split_with_sizes", "chunk", "tensor_split", "unbind"), _pieces),
    **dict.fromkeys(("narrow", "select", "slice", "index"), _one_view),
    **dict.fromkeys(("views", "separate views"), _many_views),
    "contiguous": _contiguous,
}
_TABLE_OF: dict[Drawer, str] = {_scan: "scans", _dist: "distances", _all_pairs: "distances"}  # the rest are views
# The kinds with the most schedules come round twice.
_ROTATION = (*_DRAWERS, "cummax", "cumsum", "logcumsumexp", "dist", "dist along a dim", "diagonal", "separate views")


def _shape(rng: random.Random, elements: float) -> list[int]:
    """About that many elements, over axes that are very short, odd or round."""
    sizes = []
    for axes_left in range(rng.choice((1, 2, 2, 3, 3, 4, 4)), 0, -1):
        if axes_left > 1 and rng.random() < 0.3:
            size = rng.choice((2, 3, 4, 5))
        else:
            share = 1 if axes_left == 1 else rng.uniform(0.6, 1.4) / axes_left
            size = max(2, int(elements**share))
            size = (size - 1) | 1 if size > 2 and rng.random() < 0.5 else size - size % 16 if size > 32 else size
        sizes.append(size)
        elements = max(elements / size, 1)
    rng.shuffle(sizes)
    return sizes


def _case(kind: str, seed: int, nbytes: float, growth: int = 1) -> Case | None:
    """The same seed with `growth=10` gives the same case with its longest axis ten times as long."""
    rng = random.Random(seed)
    # Eager has no half-precision cdist or pdist.
    dtype = rng.choice(("fp32", "fp32", "fp64") if kind in ("cdist", "pdist") else ("fp32", "fp32", "bf16", *_DTYPES))
    most = _MOST_ELEMENTS.get(kind, 2**28)
    sizes = _shape(rng, min(nbytes / _DTYPES[dtype].itemsize, most))
    sizes[sizes.index(max(sizes))] *= growth
    choice = rng.random()
    draw = _DRAWERS[kind](kind, rng, tuple(sizes))
    if draw is None or math.prod(sizes) > most:
        return None
    rank = len(draw.shapes[0])
    layouts = ["transposed"] * (rank > 1) + ["channels-last"] * 2 * (rank == 4)
    # Packing a tensor that is already packed would time nothing.
    if kind != "contiguous":
        layouts += ["sliced"] + ["contiguous"] * (len(layouts) + 1)
    if not layouts:
        return None
    layout = layouts[int(choice * len(layouts))]
    name = f"{draw.op} {_spelled(draw.shapes[0])} {draw.label} {dtype} {layout}"
    fields = {"table": _TABLE_OF.get(_DRAWERS[kind], "views"), "peers": ("eager",), **draw.fields}
    return tensor_case(name, draw.op, draw.shapes, *draw.pair, dtype=_DTYPES[dtype], layout=layout, **fields)


def sweep_cases(count: int, seed: int = 0, toy: bool = False) -> list[Case]:
    """`count` cases spread evenly over the logarithm of size, and for some a twin with ten times the elements."""
    rng = random.Random(seed)
    smallest, largest = (32, 128) if toy else (2**10, 2**30)
    cases: dict[str, Case] = {}
    for position in range(count):
        kind = _ROTATION[position % len(_ROTATION)]
        nbytes = smallest * (largest / smallest) ** (position / max(count - 1, 1))
        case = None
        while case is None or case.name in cases:
            case_seed = rng.getrandbits(32)
            case = _case(kind, case_seed, nbytes)
        cases[case.name] = case
        # A twin shows how time grows with size, which host time hides in smaller cases. The all-pairs ops do far
        # more work for their size.
        paired = position % 4 == 0 if toy else 8 * MIB <= nbytes <= 100 * MIB
        if paired or kind in ("cdist", "pdist"):
            twin = _case(kind, case_seed, nbytes, growth=10)
            if twin:
                cases.setdefault(twin.name, twin)
    return [replace(case, seed=seed) for case in cases.values()]
