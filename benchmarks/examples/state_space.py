"""The sequential form of a selective state-space layer."""

import torch
from torch import Tensor, nn

import tritongrad


class StateSpace(nn.Module):
    def __init__(self, state_size: int) -> None:
        super().__init__()
        self.readout = nn.Parameter(torch.randn(state_size) / state_size**0.5)

    def forward(self, decay: Tensor, drive: Tensor) -> Tensor:
        state = drive.new_zeros(*drive.shape[:2], drive.shape[3])
        outputs = []
        for t in range(drive.shape[2]):
            state = decay[:, :, t] * state + drive[:, :, t]
            outputs.append((state * self.readout).sum(-1))
        return torch.stack(outputs, dim=-1).square().mean()

    def rewritten(self, decay: Tensor, drive: Tensor) -> Tensor:
        state = drive.new_zeros(*drive.shape[:2], drive.shape[3])
        outputs = []
        for decay_now, drive_now in zip(decay.unbind(2), drive.unbind(2), strict=True):
            state = decay_now * state + drive_now
            outputs.append((state * self.readout).sum(-1))
        return torch.stack(outputs, dim=-1).square().mean()

    def ours(self, decay: Tensor, drive: Tensor) -> Tensor:
        return (tritongrad.linear_scan(decay, drive, 2) @ self.readout).square().mean()


def build(device: str, toy: bool) -> tuple[nn.Module, Tensor, Tensor]:
    shape = (2, 3, 3, 4) if toy else (4, 1536, 512, 16)  # batch x channels x steps x state
    with torch.device(device):
        return StateSpace(shape[3]), torch.rand(shape, requires_grad=True), torch.randn(shape, requires_grad=True)
