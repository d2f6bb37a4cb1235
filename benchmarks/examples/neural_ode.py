"""A neural ODE fitted to trajectories, through an adaptive solver. It needs `torchdiffeq`."""

import torch
from torch import Tensor, nn


class NeuralODE(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.field = nn.Sequential(nn.Linear(width, 4 * width), nn.Tanh(), nn.Linear(4 * width, width))

    def forward(self, times: Tensor, observed: Tensor) -> Tensor:
        from torchdiffeq import odeint

        path = odeint(lambda time, y: self.field(y), observed[0], times, method="dopri5", rtol=1e-4, atol=1e-5)
        return (path - observed).square().mean()


def build(device: str, toy: bool) -> tuple[nn.Module, Tensor, Tensor]:
    times, batch, width = (2, 2, 2) if toy else (32, 1024, 64)
    with torch.device(device):
        return NeuralODE(width), torch.linspace(0, 0.01 if toy else 4, times), torch.randn(times, batch, width)
