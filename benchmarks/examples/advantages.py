"""Generalised advantage estimation over a rollout in which episodes end. Tensors are steps x environments."""

import torch
from torch import Tensor, nn

import tritongrad


class Advantages(nn.Module):
    discount, smoothing = 0.99, 0.95

    def forward(self, rewards: Tensor, values: Tensor, ends: Tensor) -> Tensor:
        """`values` has one more step, for the state after the rollout."""
        advantage, advantages = torch.zeros_like(rewards[0]), []
        for t in reversed(range(len(rewards))):
            going_on = ~ends[t]
            surprise = rewards[t] + self.discount * values[t + 1] * going_on - values[t]
            advantage = surprise + self.discount * self.smoothing * advantage * going_on
            advantages.append(advantage)
        return torch.stack(advantages[::-1])

    def ours(self, rewards: Tensor, values: Tensor, ends: Tensor) -> Tensor:
        surprises = rewards + self.discount * values[1:] * ~ends - values[:-1]
        return tritongrad.linear_scan(self.discount * self.smoothing, surprises, 0, reverse=True, resets=ends)


def build(device: str, toy: bool) -> tuple[nn.Module, Tensor, Tensor, Tensor]:
    steps, environments = (9, 3) if toy else (256, 4096)
    with torch.device(device):
        values, ends = torch.randn(steps + 1, environments), torch.rand(steps, environments) < 2 / steps
        return Advantages(), torch.randn(steps, environments), values.requires_grad_(), ends
