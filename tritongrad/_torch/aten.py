"""Two ATen ops that have no public name."""

import torch
from torch import Tensor

from tritongrad._torch.probe import probe


def cdist_gradient(grad: Tensor, a: Tensor, b: Tensor, p: float, distances: Tensor) -> Tensor:
    """The gradient of `a` in `torch.cdist`, with no graph. On the CPU it holds no differences."""
    return torch.ops.aten._cdist_backward(grad, a, b, p, distances).sum_to_size(a.shape)


def pdist_gradient(grad: Tensor, rows: Tensor, p: float, distances: Tensor) -> Tensor:
    return torch.ops.aten._pdist_backward(grad, rows.contiguous(), p, distances.contiguous())


@probe("cdist and pdist take longer on the CPU")
def has_distance_gradients() -> bool:
    one = torch.ones(1, 1, dtype=torch.float64, device="cpu")
    both = pdist_gradient(2 * one[0], torch.cat([one, 4 * one]), 2, 3 * one[0])
    return cdist_gradient(2 * one, one, 4 * one, 2, 3 * one).tolist() == [[-2]] and both.tolist() == [[-2], [2]]
