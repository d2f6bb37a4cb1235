"""A Gaussian process's marginal likelihood. A control: the Cholesky factor takes the time, not the two diagonals."""

import torch
from torch import Tensor, nn

JITTER = 1e-4


class GaussianProcess(nn.Module):
    def __init__(self, features: int) -> None:
        super().__init__()
        self.log_length = nn.Parameter(torch.zeros(features))
        self.log_noise = nn.Parameter(torch.tensor(-1.0))

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        x = x / self.log_length.exp()
        norms = x.square().sum(1, keepdim=True)
        # The copy is what may be written in place: exp keeps its own result for backward.
        covariance = torch.exp(x @ x.T - (norms + norms.T) / 2).clone()
        covariance.diagonal().add_(self.log_noise.exp() + JITTER)
        factor = torch.linalg.cholesky(covariance)
        fit = (y * torch.cholesky_solve(y, factor)).sum() / 2
        return (fit + factor.diagonal().log().sum()) / len(y)


def build(device: str, toy: bool) -> tuple[nn.Module, Tensor, Tensor]:
    points, features = (6, 2) if toy else (4096, 8)
    with torch.device(device):
        return GaussianProcess(features), torch.randn(points, features), torch.randn(points, 1)
