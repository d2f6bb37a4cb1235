"""Fitting a batch of point clouds to scans, with a Chamfer loss. The points themselves are what is learnt."""

import torch
from torch import Tensor, nn

import tritongrad


class Clouds(nn.Module):
    def __init__(self, clouds: int, points: int) -> None:
        super().__init__()
        self.points = nn.Parameter(torch.randn(clouds, points, 3))

    def forward(self, scans: Tensor) -> Tensor:
        distances = torch.cdist(self.points, scans).square()
        return (distances.min(2).values.mean(1) + distances.min(1).values.mean(1)).mean()

    def ours(self, scans: Tensor) -> Tensor:
        return tritongrad.chamfer(self.points, scans, squared=True).mean()


def build(device: str, toy: bool) -> tuple[nn.Module, Tensor]:
    clouds, points = (2, 4) if toy else (16, 4096)
    with torch.device(device):
        return Clouds(clouds, points), torch.randn(clouds, points, 3)
