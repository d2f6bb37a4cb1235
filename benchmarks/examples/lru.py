"""The linear recurrent unit (Orvieto et al., 2023): each state turns and decays by a complex gate of its own."""

import math

import torch
from torch import Tensor, nn

import tritongrad


class LRU(nn.Module):
    def __init__(self, width: int, states: int) -> None:
        super().__init__()
        radius = torch.empty(states).uniform_(0.9**2, 0.999**2).sqrt()
        self.log_decay = nn.Parameter(radius.log().neg().log())
        self.log_phase = nn.Parameter(torch.empty(states).uniform_(1e-3, 2 * math.pi).log())
        self.log_scale = nn.Parameter((1 - radius.square()).sqrt().log())
        # Each projection holds the real and the imaginary part of a state side by side.
        self.project_in = nn.Linear(width, 2 * states, bias=False)
        self.project_out = nn.Linear(2 * states, width, bias=False)
        self.skip = nn.Parameter(torch.randn(width))

    def parts(self, x: Tensor) -> tuple[Tensor, Tensor]:
        weight = self.project_in.weight * self.log_scale.exp().repeat_interleave(2)[:, None]
        terms = torch.view_as_complex(nn.functional.linear(x, weight).unflatten(-1, (-1, 2)))
        return torch.complex(-self.log_decay.exp(), self.log_phase.exp()).exp(), terms

    def loss(self, x: Tensor, states: Tensor) -> Tensor:
        return (self.project_out(torch.view_as_real(states).flatten(-2)) + self.skip * x).square().mean()

    def forward(self, x: Tensor) -> Tensor:
        gate, terms = self.parts(x)
        state, states = torch.zeros_like(gate), []
        for term in terms.unbind(1):
            state = gate * state + term
            states.append(state)
        return self.loss(x, torch.stack(states, 1))

    def ours(self, x: Tensor) -> Tensor:
        return self.loss(x, tritongrad.linear_scan(*self.parts(x), 1))


def build(device: str, toy: bool) -> tuple[nn.Module, Tensor]:
    batch, steps, width, states = (2, 7, 4, 3) if toy else (16, 1024, 512, 256)
    with torch.device(device):
        return LRU(width, states), torch.randn(batch, steps, width, requires_grad=True)
