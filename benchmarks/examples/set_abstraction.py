"""The set-abstraction layer of PointNet++: choose centres, group the points around each, and reduce each group."""

import torch
from torch import Tensor, nn

import tritongrad
from tritongrad.compat import pytorch3d


def farthest_in_a_loop(points: Tensor, count: int) -> Tensor:
    clouds = torch.arange(len(points), device=points.device)
    nearest, chosen = torch.full_like(points[..., 0], torch.inf), [torch.zeros_like(clouds)]
    for _ in range(count - 1):
        nearest = nearest.minimum((points - points[clouds, chosen[-1], None]).square().sum(-1))
        chosen.append(nearest.argmax(-1))
    return torch.stack(chosen, -1)


def scanned(*shape: int) -> Tensor:
    """Points in the unit cube, at a scanner's resolution. Squared distances are exact, so all forms choose alike."""
    return torch.randint(2048, (*shape, 3)) / 2048


def _rows(x: Tensor, indices: Tensor) -> Tensor:
    return x.take_along_dim(indices.flatten(1)[..., None], 1).unflatten(1, indices.shape[1:])


class SetAbstraction(nn.Module):
    def __init__(self, centres: int, radius: float, group: int, widths: tuple[int, int]) -> None:
        super().__init__()
        self.centres, self.radius, self.group = centres, radius, group
        self.mlp = nn.Sequential(nn.Linear(3, widths[0]), nn.ReLU(), nn.Linear(*widths))

    def pool(self, points: Tensor, centres: Tensor, members: Tensor) -> Tensor:
        """A group that is short of members, where they are -1, repeats its first."""
        members = torch.where(members < 0, members[..., :1], members)
        return self.mlp(_rows(points, members) - centres[:, :, None]).amax(2)

    def forward(self, points: Tensor) -> Tensor:
        centres, count = _rows(points, farthest_in_a_loop(points, self.centres)), points.shape[1]
        inside = (centres[:, :, None] - points[:, None]).square().sum(-1) < self.radius**2
        members = torch.where(inside, torch.arange(count, device=points.device), count)
        members = members.topk(self.group, largest=False).values
        return self.pool(points, centres, members.masked_fill(members == count, -1))

    def ours(self, points: Tensor) -> Tensor:
        centres = _rows(points, tritongrad.farthest_points(points, self.centres))
        members = pytorch3d.ball_query(centres, points, K=self.group, radius=self.radius, return_nn=False).idx
        return self.pool(points, centres, members)


def build(device: str, toy: bool) -> tuple[nn.Module, Tensor]:
    layer = SetAbstraction(3, 0.5, 4, (4, 2)) if toy else SetAbstraction(1024, 0.125, 32, (32, 64))
    with torch.device(device):
        return layer.to(device), scanned(2, 9) if toy else scanned(16, 4096)
