"""The EdgeConv layer of a dynamic graph CNN, which links each point to those with the nearest features."""

import torch
from torch import Tensor, nn

import tritongrad


class EdgeConv(nn.Module):
    def __init__(self, width: int, k: int) -> None:
        super().__init__()
        self.k, self.own, self.other = k, nn.Linear(width, width), nn.Linear(width, width, bias=False)

    def loss(self, x: Tensor, neighbours: Tensor) -> Tensor:
        """An edge's linear map is the sum of one for each end, so it is applied to the points and not to the edges."""
        clouds = torch.arange(len(x), device=x.device)[:, None, None]
        features = self.own(x) + self.other(x)[clouds, neighbours].amax(2)
        return nn.functional.leaky_relu(features, 0.2).square().mean()

    def forward(self, x: Tensor) -> Tensor:
        distances = torch.cdist(x, x)
        distances.diagonal(0, 1, 2).fill_(torch.inf)
        return self.loss(x, distances.topk(self.k, largest=False).indices)

    def ours(self, x: Tensor) -> Tensor:
        return self.loss(x, tritongrad.knn(x, x, self.k, exclude_self=True).indices)


def build(device: str, toy: bool) -> tuple[nn.Module, Tensor]:
    clouds, points, width, k = (2, 5, 4, 2) if toy else (16, 4096, 64, 20)
    with torch.device(device):
        return EdgeConv(width, k), torch.randn(clouds, points, width)
