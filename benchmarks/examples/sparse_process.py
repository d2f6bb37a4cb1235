"""The evidence bound of a sparse variational Gaussian process, as in GPyTorch's tutorial. It needs `gpytorch`."""

from typing import Any

import torch
from torch import Tensor, nn


class NegativeBound(nn.Module):
    def __init__(self, bound: Any) -> None:
        super().__init__()
        self.bound = bound

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return -self.bound(self.bound.model(x), y)


def build(device: str, toy: bool) -> tuple[nn.Module, Tensor, Tensor]:
    import gpytorch

    class Process(gpytorch.models.ApproximateGP):
        def __init__(self, inducing: Tensor) -> None:
            posterior = gpytorch.variational.CholeskyVariationalDistribution(len(inducing))
            super().__init__(gpytorch.variational.VariationalStrategy(self, inducing, posterior))
            self.mean = gpytorch.means.ConstantMean()
            self.kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel(ard_num_dims=inducing.shape[1]))

        def forward(self, x: Tensor) -> Any:
            return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(x))

    inducing, points, features = (3, 4, 2) if toy else (1024, 4096, 8)
    process, likelihood = Process(torch.randn(inducing, features)), gpytorch.likelihoods.GaussianLikelihood()
    model = NegativeBound(gpytorch.mlls.VariationalELBO(likelihood, process, num_data=100 * points)).to(device)
    x, y = torch.randn(points, features, device=device), torch.randn(points, device=device)
    model(x, y)  # the first call draws the variational parameters
    return model, x, y
