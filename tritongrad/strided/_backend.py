"""What a device supplies, and the portable backend on torch's own ops."""

import abc
from collections.abc import Sequence

from torch import Tensor

from tritongrad._core.layout import Ints
from tritongrad._core.plan import allocate
from tritongrad.strided._region import Region


class Backend(abc.ABC):
    """The three primitives for one type of device.

    They are called with checked arguments: strided tensors of any rank, perhaps empty, of one shape, dtype and device.
    A destination overlaps neither itself nor the source. A source may have zero strides and must not be written.
    """

    _narrow_bytes: int = 0
    """Pieces with fewer neighbouring bytes are much faster to join in one pass than to copy one by one."""

    @property
    def name(self) -> str:
        """The path that `record()` reports."""
        return type(self).__name__

    @abc.abstractmethod
    def fill(self, dst: Tensor, value: complex) -> None:
        """Set every element of `dst` to `value`."""

    @abc.abstractmethod
    def contiguous(self, src: Tensor) -> Tensor:
        """Return a new row-major tensor with the elements of `src`."""

    @abc.abstractmethod
    def strided_copy(self, dst: Tensor, src: Tensor, accumulate: bool = False) -> None:
        """Copy `src` into `dst`, or add it if `accumulate`."""

    def _copy_into(self, base: Tensor, region: Region, src: Tensor, accumulate: bool) -> None:
        """`strided_copy` into a region of the fresh row-major `base`."""
        self.strided_copy(base.as_strided(region.view_shape, region.strides, region.offset), src, accumulate)

    def _embed(self, region: Region, src: Tensor) -> Tensor:
        """A new row-major base with `src` inside the region and zeros outside."""
        if region.whole:
            return self.contiguous(src).view(region.shape)
        (base,) = allocate(src, ((region.shape, region.base_strides, src.dtype),))
        self.fill(base, 0)
        self._copy_into(base, region, src, False)
        return base

    def _join_into(self, base: Tensor, dim: int, start: int, lengths: Ints, pieces: Sequence[Tensor | None]) -> None:
        """Write pieces of these lengths along `dim` of the fresh dense `base`, from `start` on.

        None stands for zeros. A piece of length 1 may lack `dim`.
        """
        bands = base.narrow(dim, start, sum(lengths)).split_with_sizes(lengths, dim)
        for band, piece in zip(bands, pieces, strict=True):
            if piece is None:
                self.fill(band, 0)
            else:
                self.strided_copy(band if piece.ndim == band.ndim else band.squeeze(dim), piece, False)


class PortableBackend(Backend):
    name = "portable"

    def fill(self, dst: Tensor, value: complex) -> None:
        dst.fill_(value)

    def contiguous(self, src: Tensor) -> Tensor:
        return src.new_empty(src.shape).copy_(src)

    def strided_copy(self, dst: Tensor, src: Tensor, accumulate: bool = False) -> None:
        if accumulate:
            dst.add_(src)
        else:
            dst.copy_(src)


PORTABLE = PortableBackend()
