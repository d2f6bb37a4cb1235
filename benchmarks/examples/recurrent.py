"""A gated recurrent layer that reads its projected input one step at a time."""

import torch
from torch import Tensor, nn


class GatedRecurrent(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.hidden = nn.Linear(width, 3 * width, bias=False)

    def cell(self, gates: Tensor, state: Tensor) -> Tensor:
        input_reset, input_update, input_new = gates.chunk(3, dim=1)
        state_reset, state_update, state_new = self.hidden(state).chunk(3, dim=1)
        reset = torch.sigmoid(input_reset + state_reset)
        update = torch.sigmoid(input_update + state_update)
        return torch.lerp(torch.tanh(input_new + reset * state_new), state, update)

    def forward(self, x: Tensor) -> Tensor:
        state = x.new_zeros(x.shape[0], self.hidden.in_features)
        states = []
        for t in range(x.shape[1]):
            state = self.cell(x[:, t], state)
            states.append(state)
        return torch.stack(states, dim=1).square().mean()

    def rewritten(self, x: Tensor) -> Tensor:
        state = x.new_zeros(x.shape[0], self.hidden.in_features)
        states = []
        for gates in x.unbind(1):
            state = self.cell(gates, state)
            states.append(state)
        return torch.stack(states, dim=1).square().mean()


def build(device: str, toy: bool) -> tuple[nn.Module, Tensor]:
    batch, steps, width = (2, 3, 4) if toy else (128, 512, 1024)
    with torch.device(device):
        return GatedRecurrent(width), torch.randn(batch, steps, 3 * width, requires_grad=True)
