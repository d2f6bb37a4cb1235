"""The Triton backend: the three primitives, and one-pass forms that write each element of a gradient once."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tritongrad._runtime import tuning
from tritongrad._runtime.launch import DTYPES
from tritongrad.strided._backend import Backend
from tritongrad.strided._plans import INTEGERS, plan_copy, plan_embed, plan_fill, plan_join
from tritongrad.strided._region import Region


class TritonBackend(Backend):
    name = "triton"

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
            plan_fill(dst.shape, dst.stride(), size, bits, tuning.current)(dst)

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
            plan_copy(dst.shape, dst.stride(), src.stride(), dtype, accumulate, tuning.current)(dst, src)

    def _embed(self, dst: Tensor, region: Region, src: Tensor) -> None:
        launch = plan_embed(region, src.stride(), dst.element_size(), tuning.current)
        if launch is None:
            super()._embed(dst, region, src)
        else:
            launch(dst, src)

    def _join(self, dst: Tensor, dim: int, lengths: tuple[int, ...], pieces: Sequence[Tensor | None]) -> None:
        if dst.numel() == 0:
            return
        strides = tuple([None if piece is None else piece.stride() for piece in pieces])
        plan = plan_join(dst.shape, dst.stride(), dim, lengths, strides, dst.element_size(), tuning.current)
        sources = [dst if piece is None else piece for piece in pieces]  # a slot for zeros is never read
        for launch, numbers in plan.launches:
            launch(dst, *[sources[number] for number in numbers])
        for number, position in plan.alone:
            self._place(dst.narrow(dim, position, lengths[number]), dim, pieces[number])
