"""The sharding rule of each op, and the way in which it runs on shards."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from tritongrad._core.function import Function, tensors_in
from tritongrad._core.layout import Ints
from tritongrad._ops.distances.api.norms import Dist
from tritongrad._ops.distances.api.pairwise import CDist, PDist
from tritongrad._ops.neighbours.api import KNN
from tritongrad._ops.scans.api.cumulative import Cumulative
from tritongrad._ops.scans.api.extrema import Extremum
from tritongrad._ops.scans.api.linear import LinearScan
from tritongrad._ops.scans.api.scatter import Scatter
from tritongrad._ops.views.api.diagonals import Diagonal
from tritongrad._ops.views.api.gradients import DiagonalEmbedding, SelectEmbedding, SliceEmbedding
from tritongrad._ops.views.api.many import Views
from tritongrad._ops.views.api.slicing import Index, Narrow, Select, Slice
from tritongrad._ops.views.api.splitting import Partition, TensorSplit, Unbind
from tritongrad._ops.views.plan.regions import basic_key
from tritongrad.distributed import _rules
from tritongrad.distributed._dist import across_ranks
from tritongrad.distributed._layouts import mesh_of
from tritongrad.distributed._linear import as_embedding, as_view
from tritongrad.distributed._local import locally
from tritongrad.distributed._neighbours import searching
from tritongrad.distributed._outside import without_shards
from tritongrad.distributed._rule import Rule
from tritongrad.distributed._scans import scanning


class Sharding(NamedTuple):
    way: Callable[..., Any]
    """Takes the Function, the op for local tensors, `rule` and the op's arguments."""
    rule: Callable[..., Rule]
    """Takes the op's arguments. A view's are valid, and its base's shape and number of results replace the base."""
    covers: Callable[..., bool] = lambda *args: True


def _of_diagonal(shape: Ints, _: int, offset: int, dim1: int, dim2: int) -> Rule:
    return _rules.diagonal_rule(len(shape), dim1, dim2)


def _of_select(shape: Ints, _: int, dim: int, index: int) -> Rule:
    return _rules.select_rule(len(shape), dim)


def _of_slice(shape: Ints, _: int, *args: Any) -> Rule:
    return _rules.region_rule(shape, [Slice.locate(shape, *args)])


def _of_pieces(shape: Ints, pieces: int, how: Any, dim: int) -> Rule:
    return _rules.split_rule(len(shape), dim, pieces)


def _of_keys(shape: Ints, _: int, keys: Any) -> Rule:
    return _rules.region_rule(shape, [Index.locate(shape, key) for key in keys])


def _all_basic(x: Tensor, keys: Any) -> bool:
    return None not in map(basic_key, keys)


def _of_scan(x: Tensor, resets: Tensor | None, dim: int, outputs: int, keep_shards: bool) -> Rule:
    return _rules.packed_scan_rule([each.shape for each in (x, resets) if each is not None], dim, outputs, keep_shards)


def _of_linear_scan(
    a: Tensor, b: Tensor, initial: Tensor | None, resets: Tensor | None, dim: int, _: bool, last: bool
) -> Rule:
    first, mask = (None if each is None else each.shape for each in (initial, resets))
    rule = _rules.linear_scan_rule(a.shape, b.shape, first, mask, dim)
    (labels,), at = rule._outputs, dim % max(a.ndim, b.ndim)
    return Rule(rule._inputs, (labels, labels[:at] + labels[at + 1 :])) if last else rule


def _of_scatter(grad: Tensor, input: Tensor, indices: Tensor, dim: int) -> Rule:
    if grad.shape == input.shape == indices.shape:
        return _rules.scan_rule(grad.ndim, dim, 3, 1)
    return _rules.whole_rule((grad.ndim, input.ndim, indices.ndim), input.ndim)


TABLE: dict[type, Sharding] = {
    Diagonal: Sharding(as_view, _of_diagonal),
    Select: Sharding(as_view, _of_select),
    Slice: Sharding(as_view, _of_slice),
    Narrow: Sharding(as_view, lambda shape, _, dim, start, length: _rules.slice_rule(len(shape), dim)),
    Index: Sharding(as_view, lambda shape, _, key: _of_keys(shape, 1, [key]), lambda x, key: _all_basic(x, [key])),
    Views: Sharding(as_view, _of_keys, _all_basic),
    Partition: Sharding(as_view, _of_pieces),
    TensorSplit: Sharding(as_view, _of_pieces),
    Unbind: Sharding(as_view, lambda shape, pieces, dim: _rules.unbind_rule(len(shape), dim, pieces)),
    DiagonalEmbedding: Sharding(as_embedding, _of_diagonal),
    SelectEmbedding: Sharding(as_embedding, _of_select),
    SliceEmbedding: Sharding(as_embedding, _of_slice),
    Extremum: Sharding(scanning, lambda x, resets, dim, _, indices, keep: _of_scan(x, resets, dim, 1 + indices, keep)),
    Cumulative: Sharding(scanning, lambda x, resets, dim, *options: _of_scan(x, resets, dim, 1, options[-1])),
    LinearScan: Sharding(scanning, _of_linear_scan),
    Scatter: Sharding(locally, _of_scatter),
    Dist: Sharding(across_ranks, lambda a, b, p, dim, keepdim: _rules.dist_rule(a.shape, b.shape, dim, keepdim)),
    CDist: Sharding(locally, lambda a, b, *options: _rules.cdist_rule(a.shape, b.shape)),
    PDist: Sharding(locally, lambda x, *options: _rules.whole_rule((x.ndim,), 1)),
    KNN: Sharding(searching, lambda *args: _rules.knn_rule(*[each.shape for each in tensors_in(KNN, args)])),
}
"""An op takes the row of its nearest class. With none, DTensor's own op serves it."""


def on_shards(function: type[Function], run: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    """The op's result, or None for a call that is left to DTensor's own op."""
    sharding = next((TABLE[each] for each in function.__mro__ if each in TABLE), None)
    if not (sharding and sharding.covers(*args)):
        return None
    if mesh_of(tensors_in(function, args)).get_coordinate() is None:
        return without_shards(run, args[: function.operands], args[function.operands :])
    return sharding.way(function, run, sharding.rule, *args)
