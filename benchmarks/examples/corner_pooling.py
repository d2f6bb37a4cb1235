"""A detection head in the manner of CornerNet: a convolution, then a running maximum in each of four directions."""

import torch
from torch import Tensor, nn


class CornerPooling(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(channels, channels, 3, padding=1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        x = self.conv(x)
        bottom = x.cummax(2).values
        right = x.cummax(3).values
        top = x.flip(2).cummax(2).values.flip(2)
        left = x.flip(3).cummax(3).values.flip(3)
        return (top + left + bottom + right).square().mean()


def build(device: str, toy: bool) -> tuple[nn.Module, Tensor]:
    shape = (1, 2, 4, 4) if toy else (16, 128, 128, 128)
    with torch.device(device):
        return CornerPooling(shape[1]), torch.randn(shape, requires_grad=True)
