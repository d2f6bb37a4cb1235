"""Sharding rules: what one is, the rule of each op, and the conversions between mappings and placements. Pure."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from tritongrad._core.arguments import is_int
from tritongrad._core.layout import broadcast
from tritongrad.strided._region import Region

if TYPE_CHECKING:
    from torch.distributed.tensor import Placement

Mapping = tuple[int, ...]
Labels = tuple[int | None, ...]
"""A name for each axis of a tensor, as in einsum. An axis named None is never sharded, and claims no mesh dimension."""


class Layouts(NamedTuple):
    """The mapping that each input must have, and the mapping that each output then has."""

    inputs: tuple[Mapping, ...]
    outputs: tuple[Mapping, ...]


@dataclass(frozen=True)
class Rule:
    """How the axes of an op's inputs and outputs correspond. Get one from `split_rule` or its like."""

    _inputs: tuple[Labels, ...]
    _outputs: tuple[Labels, ...]
    _whole: frozenset[int] = frozenset()
    """The axes of which the op needs every position on one rank."""

    def infer_forward(self, *inputs: Sequence[int]) -> Layouts:
        """The layouts that follow from a mapping for each input."""
        return self._infer(self._inputs, inputs, "input")

    def infer_backward(self, *outputs: Sequence[int]) -> Layouts:
        """The layouts that follow from a mapping for each output. This is layout inference, not the gradient.

        Mappings merge first to last. A sharded axis beats -1, and a mesh dimension stays with the first axis to claim
        it. Only then are the axes that the op needs whole set to -1. One axis on two mesh dimensions is a ValueError.
        """
        return self._infer(self._outputs, outputs, "output")

    def _infer(self, tensors: tuple[Labels, ...], mappings: Sequence[Sequence[int]], side: str) -> Layouts:
        if len(mappings) != len(tensors):
            raise ValueError(f"expected a mapping for each of {len(tensors)} {side}s, but got {len(mappings)}")
        claims: dict[int, int] = {}
        for at, (labels, mapping) in enumerate(zip(tensors, mappings, strict=True)):
            if len(mapping) != len(labels):
                raise ValueError(f"{side} {at} has {len(labels)} axes, but its mapping is {list(mapping)}")
            for axis, (label, mesh_dim) in enumerate(zip(labels, _checked(mapping), strict=True)):
                if label is not None and mesh_dim >= 0 and claims.setdefault(label, mesh_dim) != mesh_dim:
                    raise ValueError(
                        f"axis {axis} of {side} {at} is sharded on mesh dimension {mesh_dim}, "
                        f"but an earlier {side} shards that axis on mesh dimension {claims[label]}"
                    )
        owners: dict[int, int] = {}
        for label, mesh_dim in claims.items():
            owners.setdefault(mesh_dim, label)
        sharded: dict[int | None, int] = {label: dim for dim, label in owners.items() if label not in self._whole}

        def mapped(side: tuple[Labels, ...]) -> tuple[Mapping, ...]:
            return tuple(tuple(sharded.get(label, -1) for label in labels) for labels in side)

        return Layouts(mapped(self._inputs), mapped(self._outputs))


def _checked(mapping: Sequence[int]) -> Mapping:
    if not all(is_int(mesh_dim) and mesh_dim >= -1 for mesh_dim in mapping):
        raise ValueError(f"a mapping holds mesh dimensions and -1, but got {list(mapping)}")
    used = [mesh_dim for mesh_dim in mapping if mesh_dim >= 0]
    if len(set(used)) < len(used):
        raise ValueError(f"a mesh dimension can shard only one axis of a tensor, but got {list(mapping)}")
    return tuple(map(int, mapping))


def to_mapping(placements: Sequence["Placement"], ndim: int) -> Mapping:
    """The mapping of a DTensor's placements. `Partial` shards no axis, so it reads as `Replicate` does.

    Args:
        placements: One for each dimension of the mesh.
        ndim: How many axes the tensor has.

    Returns:
        For each axis, the mesh dimension that shards it, or -1.

    Raises:
        ValueError: If several mesh dimensions shard one axis, or a shard is strided.

    Example:
        >>> from torch.distributed.tensor import Replicate, Shard
        >>> tritongrad.distributed.to_mapping([Replicate(), Shard(0)], 2)
        (1, -1)
    """
    from torch.distributed.tensor import Shard

    mapping = [-1] * ndim
    for mesh_dim, placement in enumerate(placements):
        if type(placement) is Shard:
            axis = _wrapped(placement.dim, ndim)
            if mapping[axis] >= 0:
                raise ValueError(
                    f"axis {axis} is sharded on mesh dimensions {mapping[axis]} and {mesh_dim}, "
                    "which a mapping cannot express"
                )
            mapping[axis] = mesh_dim
        elif not (placement.is_replicate() or placement.is_partial()):
            raise ValueError(f"a mapping cannot express {placement!r}")
    return tuple(mapping)


def to_placements(mapping: Sequence[int], mesh_ndim: int) -> tuple["Placement", ...]:
    """The placements of a mapping.

    Args:
        mapping: For each axis of a tensor, the mesh dimension that shards it, or -1.
        mesh_ndim: How many dimensions the mesh has.

    Returns:
        A `Shard` or a `Replicate` for each dimension of the mesh.

    Raises:
        ValueError: If the mapping repeats a mesh dimension, or names one that the mesh lacks.

    Example:
        >>> tritongrad.distributed.to_placements((1, -1), 2)
        (Replicate(), Shard(dim=0))
    """
    from torch.distributed.tensor import Replicate, Shard

    mapping = _checked(mapping)
    if max(mapping, default=-1) >= mesh_ndim:
        raise ValueError(f"the mesh has {mesh_ndim} dimensions, but the mapping is {list(mapping)}")
    return tuple(Shard(mapping.index(dim)) if dim in mapping else Replicate() for dim in range(mesh_ndim))


def _wrapped(dim: int, ndim: int) -> int:
    if not -ndim <= operator.index(dim) < ndim:
        raise IndexError(f"Dimension out of range (expected to be in range of [{-ndim}, {ndim - 1}], but got {dim})")
    return operator.index(dim) % ndim


def _axes(ndim: int, *without: int) -> Labels:
    return tuple(axis for axis in range(ndim) if axis not in without)


def split_rule(ndim: int, dim: int, pieces: int) -> Rule:
    """The rule of `split`, `split_with_sizes`, `chunk` and `tensor_split`: the axis that is cut must be whole.

    Args:
        ndim: How many axes the input has.
        dim: The axis that is cut.
        pieces: How many outputs there are.

    Returns:
        The op's `Rule`.

    Raises:
        IndexError: If `dim` is out of range.
        ValueError: If `pieces` is negative.

    Example:
        >>> tritongrad.distributed.split_rule(2, 1, 2).infer_forward([0, 1]).outputs
        ((0, -1), (0, -1))
    """
    if pieces < 0:
        raise ValueError(f"pieces must not be negative, but got {pieces}")
    return Rule((_axes(ndim),), (_axes(ndim),) * pieces, frozenset({_wrapped(dim, ndim)}))


def slice_rule(ndim: int, dim: int) -> Rule:
    """The rule of `slice` and `narrow`: the axis that is cut must be whole.

    Args:
        ndim: How many axes the input has.
        dim: The axis that is cut.

    Returns:
        The op's `Rule`.

    Raises:
        IndexError: If a dim is out of range.

    Example:
        >>> tritongrad.distributed.slice_rule(2, 1).infer_forward([0, 1]).outputs
        ((0, -1),)
    """
    return split_rule(ndim, dim, 1)


def unbind_rule(ndim: int, dim: int, pieces: int) -> Rule:
    dim = _wrapped(dim, ndim)
    return Rule((_axes(ndim),), (_axes(ndim, dim),) * pieces, frozenset({dim}))


def select_rule(ndim: int, dim: int) -> Rule:
    """The rule of `select`: the axis that is removed must be whole.

    Args:
        ndim: How many axes the input has.
        dim: The axis that is removed.

    Returns:
        The op's `Rule`.

    Raises:
        IndexError: If a dim is out of range.

    Example:
        >>> tritongrad.distributed.select_rule(2, 0).infer_forward([0, 1]).outputs
        ((1,),)
    """
    return unbind_rule(ndim, dim, 1)


def diagonal_rule(ndim: int, dim1: int = 0, dim2: int = 1) -> Rule:
    """The rule of `diagonal`: its two axes must be whole, and so is the output's last.

    Args:
        ndim: How many axes the input has.
        dim1, dim2: The axes of the diagonal.

    Returns:
        The op's `Rule`.

    Raises:
        IndexError: If a dim is out of range.
        RuntimeError: If the two dims are the same.

    Example:
        >>> tritongrad.distributed.diagonal_rule(3, 1, 2).infer_forward([0, 1, -1]).outputs
        ((0, -1),)
    """
    dim1, dim2 = _wrapped(dim1, ndim), _wrapped(dim2, ndim)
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


def _broadcast(*shapes: Sequence[int]) -> tuple[Labels, ...]:
    """Each operand's axes, named by their place in the broadcast shape. An axis that is stretched gets no name."""
    common: Sequence[int] = ()
    for shape in shapes:
        if (both := broadcast(common, shape)) is None:
            raise RuntimeError(
                f"The size of tensor a {list(common)} must match the size of tensor b {list(shape)}, or broadcast"
            )
        common = both
    return tuple(
        tuple(at if size == common[at] else None for at, size in enumerate(shape, len(common) - len(shape)))
        for shape in shapes
    )


def broadcast_rule(shapes: Sequence[Sequence[int]], outputs: int = 1, whole_dim: int | None = None) -> Rule:
    """For an op whose outputs have the broadcast shape of its operands. A scan may need its axis whole."""
    ndim = max(map(len, shapes))
    whole = frozenset(() if whole_dim is None else {_wrapped(whole_dim, max(ndim, 1))})
    return Rule(_broadcast(*shapes), (_axes(ndim),) * outputs, whole)


def linear_scan_rule(shapes: Sequence[Sequence[int]], initial: Sequence[int] | None, dim: int, last: bool) -> Rule:
    """`shapes` are those of a, b and any resets. The initial and the `last` state have no position on `dim`."""
    inputs, shape = _broadcast(*shapes), broadcast(shapes[0], shapes[1]) or ()
    dim = _wrapped(dim, len(shape))
    if initial is not None:
        axes = [axis for axis in range(len(shape)) if axis != dim or len(initial) == len(shape)]
        own = zip(initial, axes[len(axes) - len(initial) :], strict=True)
        labels = tuple([axis if axis != dim and size == shape[axis] else None for size, axis in own])
        inputs = *inputs[:2], labels, *inputs[2:]
    return Rule(inputs, (_axes(len(shape)), _axes(len(shape), dim))[: 1 + last])


def cummax_rule(ndim: int, dim: int) -> Rule:
    """The rule of `cummax`, whose outputs are the values and the indices: the scanned axis must be whole.

    Args:
        ndim: How many axes the input has.
        dim: The axis that is scanned.

    Returns:
        The op's `Rule`.

    Raises:
        IndexError: If a dim is out of range.

    Example:
        >>> tritongrad.distributed.cummax_rule(2, 1).infer_forward([0, 1]).outputs
        ((0, -1), (0, -1))
    """
    return broadcast_rule([(1,) * ndim], 2, dim)


def cummin_rule(ndim: int, dim: int) -> Rule:
    """The rule of `cummin`, whose outputs are the values and the indices: the scanned axis must be whole.

    Args:
        ndim: How many axes the input has.
        dim: The axis that is scanned.

    Returns:
        The op's `Rule`.

    Raises:
        IndexError: If a dim is out of range.

    Example:
        >>> tritongrad.distributed.cummin_rule(2, 1).infer_forward([0, 1]).outputs
        ((0, -1), (0, -1))
    """
    return broadcast_rule([(1,) * ndim], 2, dim)


def reduced_axes(ndim: int, dim: int | Sequence[int] | None) -> tuple[int, ...]:
    """The axes that `dim` names, rising. None and no dims at all mean every axis, as in torch."""
    dims = () if dim is None else dim if isinstance(dim, Sequence) else (dim,)
    axes = {_wrapped(each, max(ndim, 1)) for each in dims}
    if len(axes) < len(dims):
        raise RuntimeError(f"a dim appears multiple times in the list of dims {list(dims)}")
    return tuple(axis for axis in range(ndim) if axis in axes or not axes)


def dist_rule(
    input_shape: Sequence[int],
    other_shape: Sequence[int],
    dim: int | Sequence[int] | None = None,
    keepdim: bool = False,
) -> Rule:
    """The rule of `dist`.

    The operands may stay sharded on a reduced axis. The output is then replicated on that mesh dimension.

    Args:
        input_shape, other_shape: The operands' shapes. One cannot be sharded on an axis along which it is broadcast.
        dim, keepdim: The arguments of `dist`.

    Returns:
        The op's `Rule`.

    Raises:
        IndexError: If a dim is out of range.
        RuntimeError: If the shapes do not broadcast, or a dim is repeated.

    Example:
        >>> tritongrad.distributed.dist_rule((4, 6), (6,), dim=1).infer_forward([0, 1], [1]).outputs
        ((0,),)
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


def knn_rule(x: Sequence[int], y: Sequence[int], *extents: Sequence[int]) -> Rule:
    """As for cdist, but the results have no axis for the rows of y. Offsets stay whole."""
    pairs, batch = cdist_rule(x, y), broadcast(x[:-2], y[:-2]) or ()
    result = (*pairs._outputs[0][:-1], None)
    labels = [_broadcast(each, batch)[0] if batch else (None,) * len(each) for each in extents]
    return Rule((*pairs._inputs, *labels), (result, result))


def whole_rule(inputs: Sequence[int], output: int) -> Rule:
    """Nothing may be sharded. The arguments are the tensors' numbers of axes."""
    return Rule(tuple((None,) * ndim for ndim in inputs), ((None,) * output,))
