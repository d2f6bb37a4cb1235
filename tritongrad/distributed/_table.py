"""Which function runs each op on shards."""

from collections.abc import Callable
from typing import Any

from tritongrad._core.function import Function, tensors_in
from tritongrad._ops.distances.api import CDist, Dist, PDist
from tritongrad._ops.neighbours.api import KNN
from tritongrad._ops.sampling.api import Farthest
from tritongrad._ops.scans.api.cumulative import Cumulative
from tritongrad._ops.scans.api.extrema import Extremum
from tritongrad._ops.scans.api.linear import LinearScan
from tritongrad._ops.scans.api.scatter import Scatter
from tritongrad._ops.selective.api import SelectiveScan
from tritongrad._ops.views.api.gradients import Embedding
from tritongrad._ops.views.api.routing import ViewOp
from tritongrad.distributed import _distances, _neighbours, _sampling, _scans, _selective, _views
from tritongrad.distributed._local import run_outside_mesh
from tritongrad.distributed._placements import mesh_of

TABLE: dict[type, Callable[..., Any]] = {
    ViewOp: _views.view,
    Embedding: _views.embedding,
    Extremum: _scans.extremum,
    Cumulative: _scans.cumulative,
    LinearScan: _scans.linear_scan,
    SelectiveScan: _selective.selective_scan,
    Scatter: _scans.scatter,
    Dist: _distances.dist,
    CDist: _distances.cdist,
    PDist: _distances.pdist,
    KNN: _neighbours.knn,
    Farthest: _sampling.farthest_points,
}
"""Each takes the Function, the op for local tensors, and the op's arguments.

An op takes the row of its nearest class. With none, DTensor's own op serves it.
"""


def on_shards(function: type[Function], run: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    """The op's result, or None for a call that is left to DTensor's own op."""
    sharded_op = next((TABLE[each] for each in function.__mro__ if each in TABLE), None)
    if sharded_op is None or _views.has_advanced_index(function, args):
        return None
    if mesh_of(tensors_in(function, args)).get_coordinate() is None:
        return run_outside_mesh(run, args[: function.operands], *args[function.operands :])
    return sharded_op(function, run, *args)
