"""Drop-in PyTorch ops with fast, deterministic Triton gradients, and no compiler to install.

    A model as it stands   patch, unpatch, enabled; compare says whether that pays
    Recurrences            selective_scan (Mamba's), linear_scan
    Scans                  cummax, cummin, cumsum, cumprod, logcumsumexp
    Point clouds           knn, chamfer, farthest_points
    Drop-in imports        tritongrad.compat.pytorch3d, tritongrad.compat.pyg
    Distances              dist, cdist, pdist
    Views                  diagonal, narrow, select, slice, index, views, and the family of split
    Did the kernels run?   record; routing chooses when they do

An op that is named after one of torch's has its keywords, return type, aliasing and exception types. The kernels run
on GPU tensors, and torch's ops do the same work elsewhere. `help(tritongrad.knn)` describes one op, with an example.
`tritongrad.nn` has each as a Module, and `python -m tritongrad` checks them all on this machine. Without a GPU,
setting TRITON_INTERPRET=1 before Python starts runs the kernels, very slowly, in Triton's interpreter.

The capitalised names here are the ops' autograd Functions. Their `apply` takes the op's arguments, and skips the size
rules that send small views to torch.
"""

from tritongrad import _old_paths as _old_paths
from tritongrad import compat, distributed, nn, strided
from tritongrad._core.calls import Call, Calls, record
from tritongrad._core.modes import routing
from tritongrad._core.release import VERSION as _VERSION
from tritongrad._core.release import publish as _publish
from tritongrad._ops.distances.api import CDist, Dist, PDist, cdist, dist, pdist
from tritongrad._ops.neighbours.api import KNN, knn
from tritongrad._ops.neighbours.chamfer import chamfer
from tritongrad._ops.sampling.api import farthest_points
from tritongrad._ops.scans.api.cumulative import CumProd, CumSum, LogCumSumExp, cumprod, cumsum, logcumsumexp
from tritongrad._ops.scans.api.extrema import CumMax, CumMin, cummax, cummin
from tritongrad._ops.scans.api.linear import LinearScan, linear_scan
from tritongrad._ops.scans.api.scatter import cummaxmin_backward
from tritongrad._ops.selective.api import SelectiveScan, selective_scan
from tritongrad._ops.views.api.diagonals import Diagonal, diagonal
from tritongrad._ops.views.api.gradients import diagonal_backward, select_backward, slice_backward
from tritongrad._ops.views.api.many import Views, views
from tritongrad._ops.views.api.slicing import Index, Narrow, Select, Slice, index, narrow, select, slice
from tritongrad._ops.views.api.splitting import (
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
from tritongrad._switch.mode import enabled
from tritongrad._switch.patching import patch, unpatch
from tritongrad._tools.compare.api import compare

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
    "SelectiveScan",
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
    "compat",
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
    "farthest_points",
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
    "selective_scan",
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
_publish(globals())
