"""Layouts, tile settings and comparisons that the tests share."""

import math
import os
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch

from tritongrad._core import layout, router
from tritongrad._core.plan import Plan, allocate
from tritongrad._ops.distances.plan import tiling as norms
from tritongrad._ops.neighbours import spatial_tiling
from tritongrad._ops.neighbours import tiling as neighbours
from tritongrad._ops.scans.plan import tiling as scans
from tritongrad._ops.selective import tiling as selective
from tritongrad.strided import Backend
from tritongrad.strided._backend import PortableBackend

ROOT = Path(__file__).parent.parent
FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

TUNED = {"scan_small": 0, "norm_small": 0, "pairs_small": 0, "copy_small": 0, "selective_small": 0}
"""Small inputs get the tiles and vectors of large ones. Any smaller `max_tile` implies it."""
SERIAL = {"max_tile": 16, "scan_serial_tiles": 1 << 20, "norm_serial_tiles": 1 << 20}
"""Small inputs span several tiles, and one program walks a whole line."""
CUT = {
    "max_tile": 16,
    "scan_serial_tiles": 1,
    "scan_programs": 16,
    "looks_back": False,
    "norm_serial_tiles": 1,
    "norm_programs": 16,
    "norm_cached": 2,
}
"""Small inputs are scanned in chunks, and their reductions are split."""
BACK = {**CUT, "looks_back": True}
"""Small rows are scanned in one pass, by programs that look back through windows of three tiles."""
PRODUCTS = {"products_from": 0, "products_rows": 1}
"""Few wide rows go to tensor cores."""
SEARCH = {"search_from": 0, "search_queries": 1, "pairs_chunk": 8}
"""knn searches groups first, however few the queries, and sums a row's pairs in small chunks."""
AGAIN = {"again_from": 0, "again_queries": 1}
"""Queries that tensor cores leave in doubt are searched again by differences, however few."""
SPLIT = {**SEARCH, "search_span": 32, "pairs_counted": 0}
"""It also splits few rows between programs, and has torch sort the pairs."""
TREE = {"tree_rows": 0, "tree_saving": -math.inf}
"""knn searches a tree of boxes, however few the rows."""
CHUNKED = {**TUNED, "selective_steps": 4, "selective_ring": 2, "selective_span": 1}
"""A short selective scan has several chunks, each a segment, and three states take two laps."""
_LIMITS = {
    "max_tile": (layout, "MAX_TILE"),
    "wide_from": (layout, "WIDE_FROM"),
    "scan_rules": (scans, "RULES"),
    "scan_serial_tiles": (scans, "SERIAL_TILES"),
    "scan_programs": (scans, "PROGRAMS"),
    "scan_small": (scans, "SMALL"),
    "looks_back": (scans, "LOOKS_BACK"),
    "copy_small": ("tritongrad.strided._plans.SMALL",),  # by name, since that module imports Triton
    "norm_small": (norms, "SMALL"),
    "pairs_small": (norms, "SMALL_PAIRS"),
    "norm_serial_tiles": (norms, "SERIAL_TILES"),
    "norm_programs": (norms, "PROGRAMS"),
    "norm_cached": (norms, "CACHED"),
    "products_from": (norms, "LEAST_TERMS"),
    "products_rows": (norms, "LEAST_ROWS"),
    "products_programs": (norms, "PRODUCT_PROGRAMS"),
    "search_from": (neighbours, "LEAST_TERMS"),
    "search_queries": (neighbours, "LEAST_QUERIES"),
    "again_from": (neighbours, "AGAIN_TERMS"),
    "again_queries": (neighbours, "AGAIN_QUERIES"),
    "search_span": (neighbours, "LEAST_SPAN"),
    "pairs_counted": (neighbours, "COUNTED"),
    "pairs_chunk": (neighbours, "CHUNK"),
    "tree_rows": (spatial_tiling, "LEAST_ROWS"),
    "tree_saving": (spatial_tiling, "LEAST_SAVING"),
    "tree_leaf": (spatial_tiling, "LEAF"),
    "tree_lanes": (spatial_tiling, "LANES"),
    "tree_slots": (spatial_tiling, "SLOTS"),
    "tree_rounds": (spatial_tiling, "ROUNDS"),
    "tree_helping": (spatial_tiling, "HELPING"),
    "tree_levels": (spatial_tiling, "SUBTREE_LEVELS"),
    "tree_shallow": (spatial_tiling, "SHALLOW"),
    "selective_small": (selective, "SMALL"),
    "selective_steps": (selective, "STEPS"),
    "selective_ring": (selective, "RING"),
    "selective_span": (selective, "LEAST_SPAN"),
}
_changed_limits = pytest.MonkeyPatch()

_CASES = os.environ.get("TRITONGRAD_TEST_CASES", "few" if torch.cuda.is_available() else "all")
FEW, HALF = _CASES == "few", _CASES == "half"
"""Sweeps are thinned on a GPU, where each new kernel variant takes seconds to compile, and halved in CI."""


def thinned(cases, count):
    """All of `cases`, or `count` of them where kernels are compiled. Golden-ratio steps fall in with no period."""
    cases = list(cases)
    count = count if FEW else max(len(cases) // 2, 4) if HALF else len(cases)
    return [cases[at] for at in sorted(sorted(range(len(cases)), key=lambda at: at * 0.6180339887 % 1)[:count])]


def forget_plans():
    router.cache.clear()
    for name, module in list(sys.modules.items()):
        if name.startswith(("tritongrad.strided.", "tritongrad._ops.", "tritongrad._core.")):
            for planner in vars(module).values():
                if hasattr(planner, "cache_clear") and planner.cache_parameters()["maxsize"]:
                    planner.cache_clear()


def set_limits(**limits):
    """Plan from now on with these numbers of the tile rules, and the defaults for the rest."""
    _changed_limits.undo()
    for name, value in {**(TUNED if "max_tile" in limits else {}), **limits}.items():
        _changed_limits.setattr(*_LIMITS[name], value)
    forget_plans()


def forget_probes(*probes):
    for probe in probes:
        probe.cache_clear()
    forget_plans()


def name_of(value):
    return str(value).removeprefix("torch.") if isinstance(value, torch.dtype) else None


def as_tuple(outputs):
    return (outputs,) if isinstance(outputs, torch.Tensor) else tuple(outputs)


def poison(x):
    """Set every bit behind `x`: NaN in each float type."""
    x.untyped_storage().fill_(255)
    return x


def _within(x, shape, key):
    return poison(x.new_empty(shape))[key].copy_(x)


def _permuted(x, order):
    return x.permute(order).contiguous().permute([order.index(dim) for dim in range(x.ndim)])


LAYOUTS = {
    "dense": lambda x: x.contiguous(),
    "transposed": lambda x: _permuted(x, list(range(x.ndim))[::-1]),
    "rotated": lambda x: _permuted(x, [*range(1, x.ndim), 0][: x.ndim]),
    "stepped": lambda x: _within(x, [2 * size for size in x.shape], (slice(None, None, 2),) * x.ndim),
    "padded": lambda x: _within(x, [size + 1 for size in x.shape], tuple(map(slice, x.shape))),
    "misaligned": lambda x: _within(x.flatten(), [x.numel() + 1], slice(1, None)).view(x.shape),
    "expanded": lambda x: x[:1].expand(x.shape) if x.ndim else x,
    "constant": lambda x: x[(slice(1),) * x.ndim].expand(x.shape),
}
"""Each lays a tensor out anew, with poison in the gaps. The last two also change its values."""


def bits(x):
    x = torch.view_as_real(x) if x.is_complex() else x
    return x.detach().cpu().view(INTEGERS[x.element_size()])


def assert_same_bits(actual, expected):
    assert actual.dtype == expected.dtype
    torch.testing.assert_close(bits(actual), bits(expected), rtol=0, atol=0)


def assert_accurate(actual, expected, *, exact=False, scale=None, slack=1):
    """`actual` is the float64 `expected` but for one rounding and the error of sums taken in fp32 or better.

    That error is judged against `scale`, by default the largest expected value. Long sums get more `slack`.
    """
    expected = expected.detach()
    rtol = atol = 0.0
    if actual.is_floating_point():
        rounded = expected.to(actual.dtype)
        expected = torch.where(rounded.isinf(), rounded.double(), expected)
    if actual.is_floating_point() and not exact:
        if scale is None:
            scale = expected.nan_to_num(0, 0, 0).abs().max().item() if expected.numel() else 0
        own = torch.finfo(actual.dtype)
        summing = 32 * slack * min(own.eps, torch.finfo(torch.float32).eps)
        rtol, atol = own.eps / 2 + summing, summing * scale + own.smallest_normal * own.eps
    actual = actual.detach().to(expected.device, expected.dtype)
    torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol, equal_nan=True)


def log_launches(monkeypatch, seen, run=Plan.run):
    """Append each kernel launch to `seen`, from any thread. With `run=None` it is only logged."""

    def logged(self, *inputs):
        seen.extend(self.launches)
        return run(self, *inputs) if run else allocate(inputs[0], self.outputs)

    def written_out(self, inputs, *args, original=Plan._written_out):
        replay = original(self, inputs, *args)

        def logged_replay(*inputs):
            before = len(seen)
            results = replay(*inputs)
            seen.extend(self.launches if len(seen) == before else ())
            return results

        return logged_replay

    monkeypatch.setattr(Plan, "run", logged)
    monkeypatch.setattr(Plan, "_written_out", written_out)
    forget_plans()  # a repeated plan holds a function of its own


def reached(launches):
    """The names of the kernels and of the schedules among `launches`."""
    names = set()
    for each in launches:
        name, constants = each.kernel.function.__name__.strip("_").removesuffix("_kernel"), each.kernel.constants
        names |= {name, "wide" if constants["INDEX"].primitive_bitwidth == 64 else "narrow"}
        if name == "scan":
            whole = "rows" if constants["READS"][0].axis == scans.STEP else "columns"
            names.add((whole, "chunks", "chunks", "look_back", "redo")[constants["PHASE"]])
        elif name == "merge" or (name == "ranking" and constants["SOURCE"] == 1):
            names.add("split")
        elif name == "norm":
            a, b = (access.moves for access in constants["ACCESS"][:2])
            moves = {(x, y) for x, y, extent in zip(a, b, constants["TILING"].extents, strict=True) if extent > 1}
            names |= {"outer"} if {(True, False), (False, True)} <= moves else set()
    return names


def run_python(*arguments, before=(), timeout=900, **variables):
    """Run a fresh interpreter to success and give its output. A variable set to None is removed."""
    merged = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path]), **variables}
    environment = {name: value for name, value in merged.items() if value is not None}
    command = [*before, sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=timeout)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


class Counting(PortableBackend):
    """Counts the elements written, and watches the buffers they go to."""

    def __init__(self):
        self.written = 0
        self.buffers = []

    def _count(self, dst):
        self.written += dst.numel()
        base = dst if dst._base is None else dst._base
        if not any(known() is base for known in self.buffers):
            self.buffers.append(weakref.ref(base))

    def fill(self, dst, value):
        self._count(dst)
        super().fill(dst, value)

    def strided_copy(self, dst, src, accumulate=False):
        self._count(dst)
        super().strided_copy(dst, src, accumulate)


class NumPyBackend(Backend):
    """A third device, as far as tritongrad can tell: the three primitives and nothing else."""

    @staticmethod
    def _array(x):
        return (x.detach().view(torch.int16) if x.dtype == torch.bfloat16 else x.detach()).numpy()

    def fill(self, dst, value):
        self._array(dst)[...] = self._array(torch.tensor(value, dtype=dst.dtype))

    def contiguous(self, src):
        return torch.from_numpy(np.array(self._array(src), order="C")).view(src.dtype)

    def strided_copy(self, dst, src, accumulate=False):
        target, source = self._array(dst), self._array(src)
        if accumulate and dst.dtype == torch.bfloat16:
            a, b = (np.asarray(each.astype(np.int32) << 16).view(np.float32) for each in (target, source))
            total = np.asarray(a + b).view(np.int32)
            target[...] = (total + 0x7FFF + (total >> 16 & 1)) >> 16
        else:
            target[...] = target + source if accumulate else source


HARD = {
    "far from the origin": lambda points: points + 1e4,
    "tight clusters": lambda points: (
        points * 1e-3 + 100 * torch.randn(3, points.shape[1])[torch.arange(len(points)) % 3]
    ),
    "repeated rows": lambda points: points[torch.arange(len(points)) % 7],
    "of every size": lambda points: (
        points * 10.0 ** torch.linspace(-12, 12, len(points))[torch.randperm(len(points)), None]
    ),
    "squares overflow": lambda points: points * 1e25,
    "squares underflow": lambda points: points * 1e-28,
}
"""Each changes normal rows."""
