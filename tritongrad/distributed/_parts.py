"""One rank's part of an axis that stays sharded while the ranks exchange a summary of it."""

from typing import NamedTuple

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement, Replicate, Shard

from tritongrad._core.layout import cdiv
from tritongrad.distributed._boundary import Frame, unwrap, wrap
from tritongrad.distributed._layouts import Placements


class Part(NamedTuple):
    mesh: DeviceMesh
    mesh_dims: list[int]
    """Those that shard the axis. With none, the part is all of it."""
    ranks: int
    rank: int
    start: int
    length: int
    final: int
    """The rank that has the axis's last position. Those after it are empty, but some before it may be too."""

    def exchanged(self, x: Tensor, dim: int, gradient: Placement) -> Tensor:
        """Every rank's `x`, along a `dim` of size 1. The ranks' gradients of that make up the whole as `gradient` says.

        Nothing crosses the other mesh dimensions, so they count as replicated.
        """
        shape = [self.ranks if at == dim else size for at, size in enumerate(x.shape)]
        own, whole, backward = (
            tuple([each if at in self.mesh_dims else Replicate() for at in range(self.mesh.ndim)])
            for each in (Shard(dim), Replicate(), gradient)
        )
        return unwrap(wrap(x, Frame(self.mesh, shape, own, own)), Frame(self.mesh, shape, whole, backward))


def part_of(mesh: DeviceMesh, placements: Placements, dim: int, length: int) -> Part:
    """Of the axis `dim` >= 0, which has that `length` in all."""
    mesh_dims = [at for at, each in enumerate(placements) if each.is_shard(dim)]
    rank, ranks, start, final, tail = 0, 1, 0, 0, max(length, 1)
    for at in mesh_dims:
        own, count = mesh.get_local_rank(at), mesh.size(at)
        skipped = min(own * cdiv(length, count), length)
        rank, ranks, start = rank * count + own, ranks * count, start + skipped
        length = min(cdiv(length, count), length - skipped)
        before, rest = divmod(tail - 1, cdiv(tail, count))
        final, tail = final * count + before, rest + 1
    return Part(mesh, mesh_dims, ranks, rank, start, length, final)
