"""Between mappings and DTensor placements."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from tritongrad.distributed._rule import Mapping, checked
from tritongrad.distributed._rules import wrapped

if TYPE_CHECKING:
    from torch.distributed.tensor import Placement


def to_mapping(placements: Sequence["Placement"], ndim: int) -> Mapping:
    """The mapping of a tensor with `ndim` axes. `Partial` shards no axis, so it reads as `Replicate` does."""
    from torch.distributed.tensor import Shard

    mapping = [-1] * ndim
    for mesh_dim, placement in enumerate(placements):
        if type(placement) is Shard:
            axis = wrapped(placement.dim, ndim)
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
    """A `Shard` or a `Replicate` for each dimension of the mesh."""
    from torch.distributed.tensor import Replicate, Shard

    mapping = checked(mapping)
    if max(mapping, default=-1) >= mesh_ndim:
        raise ValueError(f"the mesh has {mesh_ndim} dimensions, but the mapping is {list(mapping)}")
    return tuple(Shard(mapping.index(dim)) if dim in mapping else Replicate() for dim in range(mesh_ndim))
