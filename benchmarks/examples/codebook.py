"""A vector-quantised codebook, as in a VQ-VAE: each vector is replaced by its nearest code."""

import torch
from torch import Tensor, nn

import tritongrad


class Codebook(nn.Module):
    commitment = 0.25

    def __init__(self, codes: int, width: int) -> None:
        super().__init__()
        self.codes = nn.Embedding(codes, width)

    def _quantised(self, x: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
        """The codes, through which the gradient passes straight to x, and the loss that draws both together."""
        codes, error = self.codes(indices), nn.functional.mse_loss
        return x + (codes - x).detach(), error(codes, x.detach()) + self.commitment * error(x, codes.detach())

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self._quantised(x, torch.cdist(x.detach(), self.codes.weight.detach()).argmin(1))

    def ours(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self._quantised(x, tritongrad.knn(x.detach(), self.codes.weight.detach(), 1).indices[:, 0])


def build(device: str, toy: bool) -> tuple[nn.Module, Tensor]:
    vectors, codes, width = (5, 3, 4) if toy else (65536, 8192, 64)
    with torch.device(device):
        model = Codebook(codes, width)
        # As after some training, each vector lies about one of the codes.
        near = model.codes.weight.detach()[torch.randint(codes, (vectors,))]
        return model, (near + 0.5 * torch.randn(vectors, width)).requires_grad_()
