"""Drop-in PyTorch views, scans and distances with fast, deterministic Triton gradients."""

from tritongrad import _old_paths as _old_paths
from tritongrad import distributed, nn, strided
from tritongrad._distances.norms import Dist, dist
from tritongrad._distances.pairwise import CDist, PDist, cdist, pdist
from tritongrad._neighbours.nearest import KNN, chamfer, knn
from tritongrad._patching import patch, unpatch
from tritongrad._routing.calls import Call, Calls, record
from tritongrad._routing.modes import routing
from tritongrad._routing.release import VERSION as _VERSION
from tritongrad._scans.cumulative import CumProd, CumSum, LogCumSumExp, cumprod, cumsum, logcumsumexp
from tritongrad._scans.extrema import CumMax, CumMin, cummax, cummin
from tritongrad._scans.linear import LinearScan, linear_scan
from tritongrad._scans.scatter import cummaxmin_backward
from tritongrad._switch import enabled
from tritongrad._tools.compare.api import compare
from tritongrad._views.diagonals import Diagonal, diagonal
from tritongrad._views.gradients import diagonal_backward, select_backward, slice_backward
from tritongrad._views.many import Views, views
from tritongrad._views.slicing import Index, Narrow, Select, Slice, index, narrow, select, slice
from tritongrad._views.splitting import (
    Chunk,
    Split,
    SplitWithSizes,
    TensorSplit,
    Unbind,
    chunk,
    split,
    split_with_sizes,
    tensor_split,
    unbind,
)

__version__ = _VERSION

__all__ = [
    "KNN",
    "CDist",
    "Call",
    "Calls",
    "Chunk",
    "CumMax",
    "CumMin",
    "CumProd",
    "CumSum",
    "Diagonal",
    "Dist",
    "Index",
    "LinearScan",
    "LogCumSumExp",
    "Narrow",
    "PDist",
    "Select",
    "Slice",
    "Split",
    "SplitWithSizes",
    "TensorSplit",
    "Unbind",
    "Views",
    "cdist",
    "chamfer",
    "chunk",
    "compare",
    "cummax",
    "cummaxmin_backward",
    "cummin",
    "cumprod",
    "cumsum",
    "diagonal",
    "diagonal_backward",
    "dist",
    "distributed",
    "enabled",
    "index",
    "knn",
    "linear_scan",
    "logcumsumexp",
    "narrow",
    "nn",
    "patch",
    "pdist",
    "record",
    "routing",
    "select",
    "select_backward",
    "slice",
    "slice_backward",
    "split",
    "split_with_sizes",
    "strided",
    "tensor_split",
    "unbind",
    "unpatch",
    "views",
]
