"""The rule of each op. Pure."""

import functools
import operator
from collections.abc import Sequence

from tritongrad._core.layout import broadcast
from tritongrad.distributed._rule import Labels, Rule
from tritongrad.strided._region import Region


def wrapped(dim: int, ndim: int) -> int:
    if not -ndim <= operator.index(dim) < ndim:
        raise IndexError(f"Dimension out of range (expected to be in range of [{-ndim}, {ndim - 1}], but got {dim})")
    return operator.index(dim) % ndim


def _axes(ndim: int, *without: int) -> Labels:
    return tuple(axis for axis in range(ndim) if axis not in without)


def split_rule(ndim: int, dim: int, pieces: int) -> Rule:
    """For `split`, `split_with_sizes`, `chunk` and `tensor_split` into `pieces` outputs: `dim` must be whole."""
    if pieces < 0:
        raise ValueError(f"pieces must not be negative, but got {pieces}")
    return Rule((_axes(ndim),), (_axes(ndim),) * pieces, frozenset({wrapped(dim, ndim)}))


def slice_rule(ndim: int, dim: int) -> Rule:
    """For `slice` and `narrow`: `dim` must be whole."""
    return split_rule(ndim, dim, 1)


def unbind_rule(ndim: int, dim: int, pieces: int) -> Rule:
    dim = wrapped(dim, ndim)
    return Rule((_axes(ndim),), (_axes(ndim, dim),) * pieces, frozenset({dim}))


def select_rule(ndim: int, dim: int) -> Rule:
    """For `select`: `dim` must be whole, and the output lacks it."""
    return unbind_rule(ndim, dim, 1)


def diagonal_rule(ndim: int, dim1: int = 0, dim2: int = 1) -> Rule:
    """For `diagonal`: `dim1` and `dim2` must be whole, and so is the output's last axis."""
    dim1, dim2 = wrapped(dim1, ndim), wrapped(dim2, ndim)
    if dim1 == dim2:
        raise RuntimeError(f"diagonal dimensions cannot be identical {dim1}, {dim2}")
    return Rule((_axes(ndim),), ((*_axes(ndim, dim1, dim2), dim1),), frozenset({dim1, dim2}))


def region_rule(shape: Sequence[int], regions: Sequence[Region]) -> Rule:
    """For basic indices. An axis that any of them cuts must be whole. One that takes all of it takes all of a shard."""
    outputs, whole = [], set()
    for region in regions:
        walked = {extent.axis: dim for dim, extent in enumerate(region.extents) if extent.axis is not None}
        outputs.append(tuple(map(walked.get, range(len(region.view_shape)))))
        whole |= set(range(len(shape))) - {dim for axis, dim in walked.items() if region.view_shape[axis] == shape[dim]}
    return Rule((_axes(len(shape)),), tuple(outputs), frozenset(whole))


def scan_rule(ndim: int, dim: int, inputs: int, outputs: int) -> Rule:
    return Rule((_axes(ndim),) * inputs, (_axes(ndim),) * outputs, frozenset({wrapped(dim, max(ndim, 1))}))


def packed_scan_rule(shapes: Sequence[Sequence[int]], dim: int, outputs: int, keeps_shards: bool) -> Rule:
    """For a scan whose operands, of these `shapes`, broadcast."""
    shape = functools.reduce(lambda a, b: broadcast(a, b) or (), shapes)
    whole = frozenset(() if keeps_shards else {wrapped(dim, max(len(shape), 1))})
    return Rule(tuple([_broadcast(each, shape)[0] for each in shapes]), (_axes(len(shape)),) * outputs, whole)


def linear_scan_rule(
    a: Sequence[int], b: Sequence[int], initial: Sequence[int] | None, resets: Sequence[int] | None, dim: int
) -> Rule:
    """Any axis may be sharded. The initial state has no position on the scanned one."""
    rule = packed_scan_rule([a, b] if resets is None else [a, b, resets], dim, 1, True)
    if initial is None:
        return rule
    shape = broadcast(a, b) or ()
    dim = wrapped(dim, len(shape))
    axes = [axis for axis in range(len(shape)) if axis != dim or len(initial) == len(shape)]
    own = zip(initial, axes[len(axes) - len(initial) :], strict=True)
    labels = tuple([axis if axis != dim and size == shape[axis] else None for size, axis in own])
    return Rule((*rule._inputs[:2], labels, *rule._inputs[2:]), rule._outputs)


def cummax_rule(ndim: int, dim: int) -> Rule:
    """For `cummax`, whose outputs are the values and the indices: `dim` must be whole."""
    return scan_rule(ndim, dim, 1, 2)


def cummin_rule(ndim: int, dim: int) -> Rule:
    """For `cummin`, whose outputs are the values and the indices: `dim` must be whole."""
    return scan_rule(ndim, dim, 1, 2)


def _broadcast(a: Sequence[int], b: Sequence[int]) -> tuple[Labels, Labels]:
    """Each operand's axes, named by their place in the broadcast shape. An axis that is stretched gets no name."""
    shape = broadcast(a, b)
    if shape is None:
        raise RuntimeError(f"The size of tensor a {list(a)} must match the size of tensor b {list(b)}, or broadcast")
    first, second = ([at if n == shape[at] else None for at, n in enumerate(x, len(shape) - len(x))] for x in (a, b))
    return tuple(first), tuple(second)


def elementwise_rule(a: Sequence[int], b: Sequence[int]) -> Rule:
    return Rule(_broadcast(a, b), (_axes(max(len(a), len(b))),))


def reduced_axes(ndim: int, dim: int | Sequence[int] | None) -> tuple[int, ...]:
    """The axes that `dim` names, rising. None and no dims at all mean every axis, as in torch."""
    dims = () if dim is None else dim if isinstance(dim, Sequence) else (dim,)
    axes = {wrapped(each, max(ndim, 1)) for each in dims}
    if len(axes) < len(dims):
        raise RuntimeError(f"a dim appears multiple times in the list of dims {list(dims)}")
    return tuple(axis for axis in range(ndim) if axis in axes or not axes)


def dist_rule(
    input_shape: Sequence[int],
    other_shape: Sequence[int],
    dim: int | Sequence[int] | None = None,
    keepdim: bool = False,
) -> Rule:
    """For `dist`. It takes shapes, since an operand cannot be sharded on an axis along which it is broadcast.

    The operands may stay sharded on a reduced axis. The output is then replicated on that mesh dimension.
    """
    ndim = max(len(input_shape), len(other_shape))
    reduced = reduced_axes(ndim, dim)
    output = tuple(None if axis in reduced else axis for axis in range(ndim) if keepdim or axis not in reduced)
    return Rule(_broadcast(input_shape, other_shape), (output,))


def cdist_rule(a: Sequence[int], b: Sequence[int]) -> Rule:
    """The batches and each operand's rows may be sharded."""
    if min(len(a), len(b)) < 2:
        raise RuntimeError(f"cdist only supports at least 2D tensors, but got {len(a)}D and {len(b)}D")
    first, second = _broadcast(a[:-2], b[:-2])
    rows = max(len(first), len(second))
    return Rule(((*first, rows, None), (*second, rows + 1, None)), (_axes(rows + 2),))


def knn_rule(x: Sequence[int], y: Sequence[int], *lengths: Sequence[int]) -> Rule:
    """As for cdist, but the results have no axis for the rows of y."""
    pairs, batch = cdist_rule(x, y), broadcast(x[:-2], y[:-2]) or ()
    result = (*pairs._outputs[0][:-1], None)
    return Rule((*pairs._inputs, *[_broadcast(each, batch)[0] for each in lengths]), (result, result))


def whole_rule(inputs: Sequence[int], output: int) -> Rule:
    """Nothing may be sharded. The arguments are the tensors' numbers of axes."""
    return Rule(tuple((None,) * ndim for ndim in inputs), ((None,) * output,))
