"""The Triton backend: the three primitives, and one-pass forms that write each element of a gradient once."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tritongrad._launch.launch import DTYPES, Buffer
from tritongrad._launch.layout import Ints
from tritongrad._routing.plan import Run
from tritongrad.strided._backend import PORTABLE, Backend
from tritongrad.strided._joins import plan_join
from tritongrad.strided._plans import INTEGERS, plan_copy, plan_copy_into, plan_embed, plan_fill
from tritongrad.strided._region import Region


class TritonBackend(Backend):
    """Where a kernel does not compile or load, the portable form does its work."""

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
            plan_fill(dst.shape, dst.stride(), size, bits).run(lambda dst: PORTABLE.fill(dst, value), dst)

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
            launches = plan_copy(dst.shape, dst.stride(), src.stride(), dtype, accumulate)
            launches.run(lambda *_: PORTABLE.strided_copy(dst, src, accumulate), dst, src)

    def _copy_into(self, base: Tensor, region: Region, src: Tensor, accumulate: bool) -> None:
        if 0 not in region.view_shape:
            launches = plan_copy_into(region, src.stride(), src.dtype, accumulate)
            launches.run(lambda *_: PORTABLE._copy_into(base, region, src, accumulate), base, src)

    def _embedding(self, region: Region, like: Tensor) -> Run:
        return plan_embed(region, like.stride(), like.dtype).or_else(PORTABLE._embedding(region, like))

    def _joining(self, buffer: Buffer, dim: int, lengths: Ints, like: Sequence[Tensor | None]) -> Run:
        strides = tuple([None if piece is None else piece.stride() for piece in like])
        return plan_join(buffer, dim, lengths, strides).or_else(PORTABLE._joining(buffer, dim, lengths, like))

    def _join_into(self, base: Tensor, dim: int, start: int, lengths: Ints, pieces: Sequence[Tensor]) -> None:
        buffer = tuple(base.shape), base.stride(), base.dtype
        launches = plan_join(buffer, dim, lengths, tuple(map(Tensor.stride, pieces)), start)
        launches.run(lambda *_: PORTABLE._join_into(base, dim, start, lengths, pieces), *pieces, base)
