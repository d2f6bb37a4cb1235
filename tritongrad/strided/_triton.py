"""The Triton backend: the three primitives, and one-pass forms that write each element of a gradient once."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tritongrad._core.compiler import KernelFailure
from tritongrad._core.layout import Ints
from tritongrad._core.plan import DTYPES, Plan
from tritongrad.strided._backend import PORTABLE, Backend
from tritongrad.strided._joins import plan_join
from tritongrad.strided._plans import INTEGERS, plan_copy, plan_copy_into, plan_embed, plan_fill
from tritongrad.strided._region import Region


def _replay(plan: Plan, tensors: Sequence[Tensor], portable: Callable[..., None], *args: Any) -> None:
    """For a plan that writes into its inputs. If a kernel does not compile or load, `portable(*args)` does the work."""
    try:
        plan.run(*tensors)
    except KernelFailure:
        portable(*args)


class TritonBackend(Backend):
    name, _narrow_bytes = "triton", 64

    def fill(self, dst: Tensor, value: complex) -> None:
        size = dst.element_size()
        if size not in INTEGERS:
            self.fill(dst.real, complex(value).real)
            self.fill(dst.imag, complex(value).imag)
            return
        bits = 0
        if type(value) is not int or value:
            # torch converts the value, and raises where it does not fit.
            bits = int(torch.empty(1, dtype=dst.dtype, device="cpu").fill_(value).view(INTEGERS[size]))
        if dst.numel():
            _replay(plan_fill(dst.shape, dst.stride(), size, bits), (dst,), PORTABLE.fill, dst, value)

    def contiguous(self, src: Tensor) -> Tensor:
        dst = src.new_empty(src.shape)
        self.strided_copy(dst, src)
        return dst

    def strided_copy(self, dst: Tensor, src: Tensor, accumulate: bool = False) -> None:
        dtype = dst.dtype
        if dtype.is_complex:
            self.strided_copy(torch.view_as_real(dst), torch.view_as_real(src), accumulate)
        elif accumulate and (dtype == torch.bool or dtype not in DTYPES):
            dst.add_(src)
        elif dst.numel():
            plan = plan_copy(dst.shape, dst.stride(), src.stride(), dtype, accumulate)
            _replay(plan, (dst, src), PORTABLE.strided_copy, dst, src, accumulate)

    def _copy_into(self, base: Tensor, region: Region, src: Tensor, accumulate: bool) -> None:
        if 0 not in region.view_shape:
            plan = plan_copy_into(region, src.stride(), src.dtype, accumulate)
            _replay(plan, (base, src), PORTABLE._copy_into, base, region, src, accumulate)

    def _embed(self, region: Region, src: Tensor) -> Tensor:
        if region.whole:
            return super()._embed(region, src)
        try:
            return plan_embed(region, src.stride(), src.dtype).run(src)[0]
        except KernelFailure:
            return PORTABLE._embed(region, src)

    def _join_into(self, base: Tensor, dim: int, start: int, lengths: Ints, pieces: Sequence[Tensor | None]) -> None:
        strides = tuple([None if piece is None else piece.stride() for piece in pieces])
        plan = plan_join((tuple(base.shape), base.stride(), base.dtype), dim, start, lengths, strides)
        tensors = *[piece for piece in pieces if piece is not None], base
        _replay(plan, tensors, PORTABLE._join_into, base, dim, start, lengths, pieces)
