"""The list of ops, from which the switch, the self-check and the generic tests draw."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tritongrad._core.function import Function
from tritongrad._ops.distances import api as distances
from tritongrad._ops.neighbours import api as neighbours
from tritongrad._ops.sampling.api import Farthest, farthest_points
from tritongrad._ops.scans.api import cumulative, extrema, linear
from tritongrad._ops.selective.api import SelectiveScan, selective_scan
from tritongrad._ops.views.api import diagonals, many, slicing, splitting


class Op(NamedTuple):
    public: Callable[..., Any]
    function: type[Function]
    shapes: Sequence[tuple[int, ...]]
    """The operands of an example, large enough to fill real tiles."""
    calls: Sequence[tuple[Any, ...]]
    """For each call in that example, the arguments after the operands."""
    negative: Sequence[int] = ()
    """The operands that must be negative, or the example would overflow."""


_MATRIX, _STACK = [(384, 520)], [(4, 120, 264)]
_STEPS, _WEIGHTS = (2, 136, 264), (2, 16, 264)
VIEWS = [
    Op(diagonals.diagonal, diagonals.Diagonal, _MATRIX, [(1,)]),
    Op(slicing.slice, slicing.Slice, _MATRIX, [(1, 5, -5, 2)]),
    Op(slicing.narrow, slicing.Narrow, _MATRIX, [(1, 4, 12)]),
    Op(slicing.select, slicing.Select, [(4, 264, 264)], [(0, 1), (0, 3), (0, 1)]),
    Op(slicing.index, slicing.Index, _STACK, [((slice(1, None), None, 2),)]),
    Op(many.views, many.Views, _MATRIX, [(0, slice(None, -9))]),
    Op(splitting.split, splitting.Split, _MATRIX, [(200, 1)]),
    Op(splitting.split_with_sizes, splitting.SplitWithSizes, _STACK, [([1, 0, 3], 0)]),
    Op(splitting.chunk, splitting.Chunk, _MATRIX, [(3, 1)]),
    Op(splitting.unbind, splitting.Unbind, [(200, 264, 4)], [(2,)]),
    Op(splitting.tensor_split, splitting.TensorSplit, _MATRIX, [(2, 1)]),
]
OPS = [
    *VIEWS,
    Op(extrema.cummax, extrema.CumMax, _MATRIX, [(1,)]),
    Op(extrema.cummin, extrema.CumMin, _MATRIX, [(0,)]),
    Op(cumulative.cumsum, cumulative.CumSum, [(2, 150_000)], [(1,)]),
    Op(cumulative.cumprod, cumulative.CumProd, _MATRIX, [(1,)]),
    Op(cumulative.logcumsumexp, cumulative.LogCumSumExp, _MATRIX, [(1,)]),
    Op(linear.linear_scan, linear.LinearScan, _MATRIX * 2, [(1,)]),
    Op(selective_scan, SelectiveScan, [_STEPS, _STEPS, (136, 16), _WEIGHTS, _WEIGHTS], [(None, None, None, True)], [2]),
    Op(distances.dist, distances.Dist, _MATRIX * 2, [(2,)]),
    Op(distances.cdist, distances.CDist, [(200, 40), (120, 40)], [(1,)]),
    Op(distances.pdist, distances.PDist, [(200, 40)], [(2,)]),
    Op(neighbours.knn, neighbours.KNN, [(200, 40), (1200, 40)], [(3,)]),
]
WITHOUT_GRADIENT = [Op(farthest_points, Farthest, [(2, 6000, 3)], [(40,)])]
"""Only the self-check draws from these."""
