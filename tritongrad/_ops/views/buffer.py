"""Building the gradient of a base from the gradients of its views."""

import bisect
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tritongrad._core.layout import Ints
from tritongrad._core.plan import allocate
from tritongrad.strided._region import Band, Region
from tritongrad.strided._registry import backend_for


class GradientBuffer:
    """It copies each gradient as it arrives, since a hook or a later node may overwrite one, or reuse its memory.

    While the views are disjoint bands of one dim, the rest stays unwritten, so each element is written once. Any other
    view first zeroes the gaps, and from then on gradients are added.

    Narrow bands would each rewrite every memory sector, so they are copied aside and joined at the end.
    """

    def __init__(self, region: Region, grad: Tensor) -> None:
        self._backend = backend_for(grad.device)
        self._bands = [region.band] if region.band else []  # sorted; empty once every element holds a value
        self._aside: dict[Band, Tensor] = {}
        self._buffer: Any
        self.finished: Callable[[], Tensor | None] = lambda: None
        if region.band:
            (self._buffer,) = allocate(grad, ((region.shape, region.base_strides, grad.dtype),))
            self._write(region, region.band, grad)
        else:
            self._buffer = self._backend._embed(region, grad)

    def add(self, region: Region, grad: Tensor) -> None:
        if region.band and self._claim(region.band):
            self._write(region, region.band, grad)
        elif 0 not in region.view_shape:
            self._fill_in()
            self._backend._copy_into(self._buffer, region, grad, True)

    def finish(self) -> Tensor:
        """Hand the buffer over, keeping no reference, so that autograd need not copy it."""
        self._fill_in()
        buffer, self._buffer, self.finished = self._buffer, None, weakref.ref(self._buffer)
        return buffer

    def _write(self, region: Region, band: Band, grad: Tensor) -> None:
        width = (band.stop - band.start) * region.base_strides[band.dim] * grad.itemsize
        if width < self._backend._narrow_bytes and _keeps_other_dims(region, band):
            self._aside[band] = self._backend.contiguous(grad)
        else:
            self._backend._copy_into(self._buffer, region, grad, False)

    def _claim(self, band: Band) -> bool:
        """Whether no gradient has touched this band. It then counts as touched."""
        bands = self._bands
        if not bands or band.dim != bands[0].dim:
            return False
        at = bisect.bisect(bands, band)
        if (at and bands[at - 1].stop > band.start) or (at < len(bands) and bands[at].start < band.stop):
            return False
        bands.insert(at, band)
        return True

    def _fill_in(self) -> None:
        """Give every element of the buffer its value: join the bands that were put aside, and zero the gaps."""
        if not self._bands:
            return
        dim, aside = self._bands[0].dim, self._aside
        lengths: list[int] = []
        pieces: list[Tensor | None] = []
        position, end = 0, self._buffer.shape[dim]
        for band in (*self._bands, Band(dim, end, end)):
            if band.start > position:
                lengths.append(band.start - position)
                pieces.append(None)
            if band in aside:
                lengths.append(band.stop - band.start)
                pieces.append(aside[band])
            elif pieces:
                start = band.start - sum(lengths)
                if len(pieces) == 1 and pieces[0] is None:
                    self._backend.fill(self._buffer.narrow(dim, start, lengths[0]), 0)
                else:
                    self._backend._join_into(self._buffer, dim, start, tuple(lengths), pieces)
                lengths, pieces = [], []
            position = band.stop
        self._bands, self._aside = [], {}


class Placeholder(Tensor):
    """Zeros that take no memory, which the first view of a pass hands to the base while the buffer is not ready.

    In torch that view's dense gradient becomes the base's running sum, to which autograd adds any other gradient at
    once, before a hook can overwrite it. Adding to these zeros does the same, and adding the buffer to them is free.
    """

    buffer: GradientBuffer

    @classmethod
    def standing_for(cls, buffer: GradientBuffer, shape: Ints, like: Tensor) -> Tensor:
        zeros = like.new_empty_strided(shape, (0,) * len(shape)).as_subclass(cls)
        zeros.buffer = buffer
        return zeros

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.add.Tensor and type(args[0]) is cls and args[0].buffer.finished() is args[1]:
            return args[1]
        real = [torch.zeros(x.shape, dtype=x.dtype, device=x.device) if type(x) is cls else x for x in args]
        if func is torch.ops.aten.add.Tensor and type(args[0]) is cls:
            return real[0].add_(real[1])
        return func(*real, **kwargs or {})


def _keeps_other_dims(region: Region, band: Band) -> bool:
    """A None in the key adds an axis, and an integer for a dim of size 1 drops one. A join expects neither."""
    dropped = [dim for dim, extent in enumerate(region.extents) if extent.axis is None]
    return dropped in ([], [band.dim]) and len(region.view_shape) == len(region.shape) - len(dropped)
