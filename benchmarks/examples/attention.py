"""A causal attention block that slices a fused QKV projection and the halves of its rotary embedding."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn


def rotate_sliced(x: Tensor) -> Tensor:
    half = x.shape[-1] // 2
    return torch.cat((-x[..., half:], x[..., :half]), dim=-1)


def rotate_chunked(x: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return torch.cat((-second, first), dim=-1)


class Attention(nn.Module):
    cos: Tensor
    sin: Tensor

    def __init__(self, width: int, heads: int, length: int) -> None:
        super().__init__()
        self.width, self.heads = width, heads
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        frequencies = 10000 ** -(torch.arange(0, width // heads, 2) / (width // heads))
        angles = torch.outer(torch.arange(length), frequencies).repeat(1, 2)
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())

    def attend(self, projections: Sequence[Tensor], rotate: Callable[[Tensor], Tensor]) -> Tensor:
        query, key, value = (x.unflatten(-1, (self.heads, -1)).transpose(1, 2) for x in projections)
        query, key = (x * self.cos + rotate(x) * self.sin for x in (query, key))
        mixed = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2)).square().mean(dtype=torch.float32)

    def forward(self, x: Tensor) -> Tensor:
        qkv, width = self.qkv(x), self.width
        return self.attend((qkv[..., :width], qkv[..., width : 2 * width], qkv[..., 2 * width :]), rotate_sliced)

    def rewritten(self, x: Tensor) -> Tensor:
        return self.attend(self.qkv(x).split(self.width, dim=-1), rotate_chunked)


def build(device: str, toy: bool) -> tuple[nn.Module, Tensor]:
    batch, length, width, heads = (1, 4, 16, 2) if toy else (4, 2048, 3072, 24)
    dtype = torch.float32 if toy else torch.bfloat16
    with torch.device(device):
        x = torch.randn(batch, length, width, dtype=dtype, requires_grad=True)
        return Attention(width, heads, length).to(dtype), x
