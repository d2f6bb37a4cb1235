"""minGRU (Feng et al., 2024): a GRU whose gate and candidate do not depend on the state."""

import torch
from torch import Tensor, nn

import tritongrad


class MinGRU(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.project = nn.Linear(width, 2 * width)
        self.initial = nn.Parameter(torch.randn(width))

    def parts(self, x: Tensor) -> tuple[Tensor, Tensor]:
        gate, candidate = self.project(x).chunk(2, -1)
        return torch.sigmoid(-gate), torch.sigmoid(gate) * candidate

    def forward(self, x: Tensor) -> Tensor:
        state: Tensor = self.initial
        states = []
        for keep, new in zip(*(part.unbind(1) for part in self.parts(x)), strict=True):
            state = keep * state + new
            states.append(state)
        return torch.stack(states, 1).square().mean()

    def ours(self, x: Tensor) -> Tensor:
        return tritongrad.linear_scan(*self.parts(x), 1, initial=self.initial).square().mean()


def build(device: str, toy: bool) -> tuple[nn.Module, Tensor]:
    batch, steps, width = (2, 7, 4) if toy else (16, 1024, 512)
    with torch.device(device):
        return MinGRU(width), torch.randn(batch, steps, width, requires_grad=True)
