"""The tile rule of the strided kernels."""

from tritongrad._core import layout

TILE_BYTES, WARPS, TRANSPOSE_SIDE = 8192, 4, 64
"""Measured on an H100 and an H200."""
SMALL = 1 << 16
"""Up to so many elements no access has a vector and no tile fits the sizes, so that few kernels serve them all."""


def tile_for(elements: int, itemsize: int) -> tuple[int, int]:
    """A tile's elements, and the most that one access may move."""
    if elements <= SMALL:  # they may still lie far apart, as on a diagonal, so they are spread over many programs
        return min(32 * WARPS, layout.MAX_TILE), 1
    tile = min(TILE_BYTES // itemsize, layout.MAX_TILE)
    return tile, min(layout.VECTOR_BYTES // itemsize, tile)
