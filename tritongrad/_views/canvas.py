"""Building the gradient of a base from the gradients of its views."""

import bisect
import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tritongrad._launch.launch import allocate
from tritongrad._routing.plan import Run
from tritongrad._views import regions
from tritongrad.strided._region import Band, Region
from tritongrad.strided._registry import backend_for


def plan_embed(region: Region, like: Tensor) -> Run:
    """`embed` as a function of any gradient laid out `like` this one."""
    backend = backend_for(like.device)
    if region.whole:
        return lambda grad: (backend.contiguous(grad).view(region.shape),)
    return backend._embedding(region, like)


def embed(region: Region, grad: Tensor) -> Tensor:
    """The gradient of one view's base, in memory of its own: autograd may keep it as a leaf's `.grad`."""
    return plan_embed(region, grad)(grad)[0]


def view_differentiably(region: Region, base: Tensor) -> Tensor:
    """The region's elements in order. Unlike as_strided and brackets, it works on batched tensors and subclasses."""
    view = base
    walked: list[int] = []
    for start, step, axis in region.windows:
        if axis is None:
            view = view.select(len(walked), start)
        else:
            stop = start + region.view_shape[axis] * step
            view = torch.ops.aten.slice.Tensor(view, len(walked), start, stop, step)
            walked.append(axis)
    tied = [dim for dim, axis in enumerate(walked) if walked.count(axis) > 1]
    return view.diagonal(0, tied[0], tied[1]) if tied else view


def embed_differentiably(region: Region, grad: Tensor) -> Tensor:
    """`embed` in torch ops, for double backward and for gradients that are more than their memory."""
    base = grad.new_zeros(region.shape)
    view = view_differentiably(region, base)
    view.copy_(grad.reshape(view.shape))
    return base


def joined(pieces: Sequence[Tensor], dim: int, rank: int) -> Tensor:
    """In torch ops. The pieces all have the base's `rank`, or all lack `dim`."""
    join = torch.cat if pieces[0].ndim == rank else torch.stack
    # The CPU's autocast refuses to join the half type that is not its own.
    with torch.autocast("cpu", enabled=False) if torch.is_autocast_enabled("cpu") else contextlib.nullcontext():
        return join(tuple(pieces), dim)


def _keeps_other_dims(region: Region) -> bool:
    """A None in the key adds an axis, and an integer for a dim of size 1 drops one. A join expects neither."""
    dropped = [dim for dim, window in enumerate(region.windows) if window.axis is None]
    only_its_own = not dropped or (region.band is not None and dropped == [region.band.dim])
    return only_its_own and len(region.view_shape) == len(region.shape) - len(dropped)


def plan_join(terms: Sequence[tuple[Region, Tensor]]) -> Run | None:
    """From gradients like these to their base's in one pass, if the regions are disjoint bands of one dim."""
    bands = sorted(
        (region.band, at) for at, (region, _) in enumerate(terms) if region.band and _keeps_other_dims(region)
    )
    if len(bands) < len(terms):
        return None
    (base, like), dim = terms[0], bands[0][0].dim
    lengths: list[int] = []
    pieces: list[Tensor | None] = []
    position = 0
    for band, at in bands:
        if band.dim != dim or band.start < position:
            return None
        lengths += band.start - position, band.stop - band.start
        pieces += None, terms[at][1]
        position = band.stop
    buffer = base.shape, base.base_strides, like.dtype
    join = backend_for(like.device)._joining(buffer, dim, (*lengths, base.shape[dim] - position), [*pieces, None])
    return lambda *grads: join(*[grads[at] for _, at in bands])


class Canvas:
    """A buffer that takes each gradient as it arrives.

    While the views are disjoint bands of one dim, the rest stays unwritten, so each element is written once. Any other
    view first zeroes the gaps, and from then on gradients are added.

    Narrow bands would each rewrite every memory sector, so they are put aside and then joined.
    """

    def __init__(self) -> None:
        self._backend: Any = None  # until the first gradient
        self._buffer: Any = None
        self._bands: list[Band] = []  # sorted; empty once every element holds a value
        self._aside: list[tuple[Region, Tensor]] = []

    def add(self, region: Region, grad: Tensor, lasts: bool = False) -> None:
        """`lasts` says that `grad` stays as it is until `finish`."""
        if self._backend and 0 in region.view_shape:
            return
        if not self._claim(region.band, grad):
            self._allocated(region, grad)
            self._fill_in()
            self._backend._copy_into(self._buffer, region, grad, True)
        elif self._is_narrow(region, grad):
            self._aside.append((region, grad if lasts else self._backend.contiguous(grad)))
        elif region.band is None and not region.whole:
            (self._buffer,) = self._backend._embedding(region, grad)(grad)
        else:
            self._backend._copy_into(self._allocated(region, grad), region, grad, False)

    def add_pieces(self, region: Region, pieces: Sequence[Tensor]) -> None:
        """The gradient of a band, in equal pieces along its dim."""
        assert region.band
        (dim, start, stop), like = region.band, pieces[0]
        if self._claim(region.band, like):
            lengths = ((stop - start) // len(pieces),) * len(pieces)
            self._backend._join_into(self._allocated(region, like), dim, start, lengths, pieces)
        else:
            self.add(region, joined(pieces, dim, len(region.shape)))

    def take(self, grad: Tensor) -> None:
        """A row-major gradient of the whole base, which nothing else holds."""
        if self._claim(None, grad):
            self._buffer = grad
        else:
            self.add(regions.of_index(grad.shape, ()), grad)

    def finish(self) -> Tensor | None:
        """Hand the buffer over, keeping no reference, so that autograd need not copy it."""
        if self._buffer is None and self._aside and (join := plan_join(self._aside)):
            return join(*[grad for _, grad in self._aside])[0]
        self._fill_in()
        buffer, self._buffer = self._buffer, None
        return buffer

    def _allocated(self, region: Region, like: Tensor) -> Tensor:
        if self._buffer is None:
            (self._buffer,) = allocate(like, ((region.shape, region.base_strides, like.dtype),))
        return self._buffer

    def _is_narrow(self, region: Region, grad: Tensor) -> bool:
        if region.band is None or not _keeps_other_dims(region):
            return False
        dim, start, stop = region.band
        return (stop - start) * region.base_strides[dim] * grad.itemsize < self._backend._narrow_bytes

    def _claim(self, band: Band | None, grad: Tensor) -> bool:
        """Whether no gradient has touched this band, or for None the base."""
        bands = self._bands
        if self._backend is None:
            self._backend, self._bands = backend_for(grad.device), [band] if band else []
            return True
        if band is None or not bands or band.dim != bands[0].dim:
            return False
        at = bisect.bisect(bands, band)
        if (at and bands[at - 1].stop > band.start) or (at < len(bands) and bands[at].start < band.stop):
            return False
        bands.insert(at, band)
        return True

    def _fill_in(self) -> None:
        """Give every element of the buffer its value."""
        if not self._bands:
            return
        dim, aside = self._bands[0].dim, {region.band: grad for region, grad in self._aside}
        run: list[Band] = []
        position, end = 0, self._buffer.shape[dim]
        for band in (*self._bands, Band(dim, end, end)):
            if run and (band.start > position or band not in aside):
                lengths = tuple([each.stop - each.start for each in run])
                self._backend._join_into(self._buffer, dim, run[0].start, lengths, [aside[each] for each in run])
                run = []
            if band.start > position:
                self._backend.fill(self._buffer.narrow(dim, position, band.start - position), 0)
            if band in aside:
                run.append(band)
            position = band.stop
        self._bands, self._aside = [], []
