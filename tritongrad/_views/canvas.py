"""Building the gradient of a base from the gradients of its views."""

import bisect

import torch
from torch import Tensor

from tritongrad._launch.launch import allocate
from tritongrad._routing.plan import Run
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


def embed_differentiably(region: Region, grad: Tensor) -> Tensor:
    """`embed` in torch ops, for double backward and for gradients that are more than their memory."""
    # Unlike as_strided and brackets, these views work on batched tensors and on every subclass.
    base = view = grad.new_zeros(region.shape)
    walked: list[int] = []
    for start, step, axis in region.windows:
        if axis is None:
            view = view.select(len(walked), start)
        else:
            stop = start + region.view_shape[axis] * step
            view = torch.ops.aten.slice.Tensor(view, len(walked), start, stop, step)
            walked.append(axis)
    if tied := [dim for dim, axis in enumerate(walked) if walked.count(axis) > 1]:
        view = view.diagonal(0, tied[0], tied[1])
    view.copy_(grad.reshape(view.shape))
    return base


class Canvas:
    """A buffer that takes each gradient as it arrives.

    While the views are disjoint bands of one dim, the rest stays unwritten, so each element is written once. Any other
    view first zeroes the gaps, and from then on gradients are added.
    """

    def __init__(self, region: Region, grad: Tensor) -> None:
        self._backend = backend_for(grad.device)
        self._bands: list[Band] = [region.band] if region.band else []  # sorted; empty once every element holds a value
        if region.band is None and not region.whole:
            (self._buffer,) = self._backend._embedding(region, grad)(grad)
        else:
            (self._buffer,) = allocate(grad, ((region.shape, region.base_strides, grad.dtype),))
            self._backend._copy_into(self._buffer, region, grad, False)

    def add(self, region: Region, grad: Tensor) -> None:
        if 0 in region.view_shape:
            return
        fresh = self._claim(region.band)
        if not fresh:
            self._zero_gaps()
        self._backend._copy_into(self._buffer, region, grad, not fresh)

    def finish(self) -> Tensor:
        """Hand the buffer over, keeping no reference, so that autograd need not copy it."""
        self._zero_gaps()
        buffer = self._buffer
        del self._buffer
        return buffer

    def _claim(self, band: Band | None) -> bool:
        bands = self._bands
        if band is None or not bands or band.dim != bands[0].dim:
            return False
        at = bisect.bisect(bands, band)
        if (at and bands[at - 1].stop > band.start) or (at < len(bands) and bands[at].start < band.stop):
            return False
        bands.insert(at, band)
        return True

    def _zero_gaps(self) -> None:
        if not self._bands:
            return
        dim = self._bands[0].dim
        starts = [0] + [band.stop for band in self._bands]
        stops = [band.start for band in self._bands] + [self._buffer.shape[dim]]
        for start, stop in zip(starts, stops, strict=True):
            if start < stop:
                self._backend.fill(self._buffer.narrow(dim, start, stop - start), 0)
        self._bands = []
