"""Fitting a million points to a scanned surface with a Chamfer loss. Run this module on a GPU to watch the fit.

The matrix of all distances would take 4 TB, so the plain form searches in blocks of rows.
"""

import torch
from torch import Tensor, nn

import tritongrad

BLOCK = 1 << 27
"""How many pairs the plain form meets at a time."""


def _mean_nearest(x: Tensor, y: Tensor) -> Tensor:
    with torch.no_grad():
        blocks = x.split(max(BLOCK // len(y), 1))
        nearest = torch.cat([(block[:, None] - y).square().sum(-1).argmin(1) for block in blocks])
    return (x - y[nearest]).square().sum(-1).mean()


def _quantized(points: Tensor) -> Tensor:
    """At a scanner's resolution. Squared distances are then exact, so both forms choose the same neighbours."""
    return (points * 2048).round() / 2048


class Surface(nn.Module):
    """It starts as a sphere."""

    def __init__(self, points: int) -> None:
        super().__init__()
        self.points = nn.Parameter(_quantized(nn.functional.normalize(torch.randn(points, 3), dim=1)))

    def forward(self, scan: Tensor) -> Tensor:
        return _mean_nearest(self.points, scan) + _mean_nearest(scan, self.points)

    def ours(self, scan: Tensor) -> Tensor:
        return tritongrad.chamfer(self.points, scan, squared=True)


def torus(points: int) -> Tensor:
    around, across = 2 * torch.pi * torch.rand(2, points)
    reach = 1 + 0.4 * across.cos()
    return _quantized(torch.stack([reach * around.cos(), reach * around.sin(), 0.4 * across.sin()], 1))


def build(device: str, toy: bool, points: int = 1_000_000) -> tuple[Surface, Tensor]:
    with torch.device(device):
        return Surface(6 if toy else points), torus(6 if toy else points)


def fit(surface: Surface, scan: Tensor, steps: int) -> Tensor:
    """The loss at each step."""
    optimizer, losses = torch.optim.Adam(surface.parameters(), lr=0.02, eps=1e-15), []
    for _ in range(steps):
        optimizer.zero_grad()
        (loss := surface.ours(scan)).backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses)


if __name__ == "__main__":
    print(fit(*build("cuda", False), 100)[::10])
