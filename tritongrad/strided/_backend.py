"""What a device supplies, and the portable backend on torch's own ops."""

import abc
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tritongrad._launch.launch import Buffer, allocate
from tritongrad._launch.layout import Ints
from tritongrad._routing.plan import Run
from tritongrad.strided._region import Region


class Backend(abc.ABC):
    """The three primitives for one kind of device.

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
        self.strided_copy(region.of(base), src, accumulate)

    def _embedding(self, region: Region, like: Tensor) -> Run:
        """From a tensor laid out `like` this one to a row-major base: the tensor inside the region and zero outside."""

        def embed(src: Tensor) -> tuple[Tensor, ...]:
            (base,) = allocate(src, ((region.shape, region.base_strides, src.dtype),))
            self.fill(base, 0)
            self._copy_into(base, region, src, False)
            return (base,)

        return embed

    def _joining(self, buffer: Buffer, dim: int, lengths: Ints, like: Sequence[Tensor | None]) -> Run:
        """From pieces laid out `like` these to the dense `buffer` that they make along `dim`.

        None stands for zeros, and is left out of the call. A piece of length 1 may lack `dim`.
        """
        present = [piece is not None for piece in like]

        def join(*pieces: Tensor) -> tuple[Tensor, ...]:
            (base,), rest = allocate(pieces[0], (buffer,)), iter(pieces)
            Backend._join_into(self, base, dim, 0, lengths, [next(rest) if there else None for there in present])
            return (base,)

        return join

    def _join_into(self, base: Tensor, dim: int, start: int, lengths: Ints, pieces: Sequence[Any]) -> None:
        """Write such pieces into the fresh dense `base`, from `start` on."""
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
