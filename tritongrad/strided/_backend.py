"""What a device supplies, and the portable backend on torch's own ops."""

import abc
from collections.abc import Sequence

from torch import Tensor

from tritongrad.strided._region import Region


class Backend(abc.ABC):
    """The three primitives for one kind of device.

    They are called with checked arguments: strided tensors of any rank, perhaps empty, of one shape, dtype and device.
    A destination overlaps neither itself nor the source. A source may have zero strides and must not be written.
    """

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

    def _embed(self, dst: Tensor, region: Region, src: Tensor) -> None:
        """Write all of the fresh row-major `dst`: `src` inside the region and zero outside."""
        self.fill(dst, 0)
        self.strided_copy(region.of(dst), src, False)

    def _join(self, dst: Tensor, dim: int, lengths: tuple[int, ...], pieces: Sequence[Tensor | None]) -> None:
        """Write all of the fresh dense `dst` from pieces along `dim`. None is zeros; a piece of 1 may lack `dim`."""
        for band, piece in zip(dst.split_with_sizes(lengths, dim), pieces, strict=True):
            self._place(band, dim, piece)

    def _place(self, band: Tensor, dim: int, piece: Tensor | None) -> None:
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
