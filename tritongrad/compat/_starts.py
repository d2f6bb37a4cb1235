"""Where farthest-point sampling starts, when a library's caller asks for chance."""

import torch
from torch import Tensor


def random_starts(sizes: Tensor) -> Tensor:
    """A row of each cloud, counted within it. It is drawn on the sizes' device, so nothing is read from that."""
    return torch.randint(1 << 62, sizes.shape, device=sizes.device) % sizes.clamp(min=1)
