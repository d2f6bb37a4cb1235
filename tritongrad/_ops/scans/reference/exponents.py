"""Products in torch ops with an exponent of their own, since a stretch can leave the range that its prefixes stay in.

An exponent is an integer, and so a constant to autograd.
"""

import torch
from torch import Tensor


def largest_exponent(x: Tensor) -> int:
    """A power of two with this exponent and its inverse are both normal numbers in the dtype of `x`."""
    return 1022 if x.dtype in (torch.float64, torch.complex128) else 14 if x.dtype == torch.float16 else 126


def scaled(x: Tensor, exponent: Tensor, mantissa: Tensor | None = None) -> Tensor:
    """x * mantissa * 2**exponent, by three factors that are neither zero nor inf. Those span the dtype's range."""
    most, exponent = largest_exponent(x), exponent.to(x.real.dtype)
    for turn in range(3):
        part = exponent.clamp(-most, most)
        x, exponent = x * (part.exp2() if turn or mantissa is None else part.exp2() * mantissa), exponent - part
    return x


def _logs(x: Tensor) -> Tensor:
    return x.detach().abs().log2().nan_to_num(0, 0, 0)


def split(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """x as mantissas and exponents, such that the mantissas of any stretch along `dim` multiply to between 1/2 and 2.

    That leaves out a zero, inf or NaN, which is its own mantissa.
    """
    logs = (_logs(x) * 2**24).round().long()  # in fixed point, where a long sum loses no digits
    through = logs.cumsum(dim) + 2**23
    exponents = through // 2**24 - (through - logs) // 2**24
    return scaled(x, -exponents), exponents


def rise(x: Tensor, dim: int, reverse: bool) -> Tensor:
    """The base-2 logarithm of the largest product of any stretch of x, without its zeros, infs and NaNs."""
    levels = _logs(x.flip(dim) if reverse else x).cumsum(dim, dtype=torch.promote_types(x.real.dtype, torch.float32))
    return (levels - levels.cummin(dim).values.clamp(max=0)).amax()


def may_grow(gates: Tensor, dim: int, reverse: bool) -> bool:
    """Whether a stretch of gates magnifies what a tree rounds differently from the loop. Under vmap, in any sample."""
    largest = torch.func.debug_unwrap(gates.detach().abs()).amax()
    return not largest <= 1 and bool(torch.func.debug_unwrap(rise(gates, dim, reverse)).amax() > 24)
