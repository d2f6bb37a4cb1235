"""PyTorch Geometric's neighbour searches and sampling, for clouds that sorted batch vectors tell apart.

The number of clouds and of edges depends on the data, so these functions read the device, as PyTorch Geometric's do.
"""

import math
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from tritongrad._core.arguments import is_int
from tritongrad._core.checks import precise
from tritongrad._ops.neighbours import api as neighbours
from tritongrad._ops.neighbours.query import may_read
from tritongrad._ops.sampling.api import farthest_points
from tritongrad.compat._starts import random_starts

__all__ = ["fps", "knn", "knn_graph", "nearest", "radius", "radius_graph"]

_FIRST_TRY = 64
"""`max_num_neighbors` is often a generous cap. A radius search asks for so many, and doubles that while it must."""


def _rows(x: Tensor) -> Tensor:
    """As a matrix in a dtype whose distances keep their range."""
    if x.ndim not in (1, 2):
        raise ValueError(f"points must have the shape (N, F) or (N,), but have {list(x.shape)}")
    if x.is_complex():
        raise ValueError(f"points must be real, but are {x.dtype}")
    x = x.detach().to(precise(x.dtype) if x.is_floating_point() else torch.float64)
    return x[:, None] if x.ndim == 1 else x


def _both(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Checked here, since the search has the queries first, and its errors would swap the names."""
    x, y = _rows(x), _rows(y)
    if x.shape[1] != y.shape[1]:
        raise ValueError(f"x has {x.shape[1]} columns and y has {y.shape[1]}, but they must have as many")
    dtype = torch.promote_types(x.dtype, y.dtype)
    return x.to(dtype), y.to(dtype)


def _offsets(batch_size: int | None, *sides: tuple[Tensor, Tensor | None]) -> list[Tensor] | None:
    """For each of the `sides`, which are rows and their batch vector. None if there is just one cloud."""
    batches, facts = [], []
    for rows, batch in sides:
        if batch is None:
            continue
        if batch.shape != rows.shape[:1] or batch.is_floating_point():
            raise ValueError(f"a batch vector must hold one integer for each of {rows.shape[0]} points")
        batches.append(batch := batch.to(rows.device, torch.int64).contiguous())
        padded = torch.nn.functional.pad(batch, (1, 0))
        facts += [padded[-1], (batch < padded[:-1]).sum()]
    read = torch.stack(facts).tolist() if facts else [0]
    if any(read[1::2]):
        raise ValueError("a batch vector must be sorted, and must not be negative")
    clouds = max(read[::2]) + 1
    if batch_size is not None and clouds > max(batch_size, 1):
        raise ValueError(f"batch_size is {batch_size}, but a batch vector names cloud {clouds - 1}")
    if clouds == 1:
        return None
    if len(batches) < len(sides):
        raise ValueError(f"one batch vector names {clouds} clouds, so the other must be given too")
    numbers = torch.arange(clouds + 1, device=batches[0].device)
    return [torch.searchsorted(batch, numbers) for batch in batches]


def _search(queries: Tensor, rows: Tensor, offsets: list[Tensor] | None, k: int, **options: Any) -> tuple[Tensor, ...]:
    """The distances and the indices."""
    if offsets is None:
        return neighbours.knn(queries, rows, k, **options)
    if k <= neighbours.MAX_K or may_read(offsets[0]):
        return neighbours.knn(queries, rows, k, x_offsets=offsets[0], y_offsets=offsets[1], **options)
    # With no kernel and no look at the offsets, every query would meet the rows of every cloud.
    parts = []
    for own, (start, end) in zip(*[pairwise(each.tolist()) for each in offsets], strict=True):
        distances, indices = neighbours.knn(queries[slice(*own)], rows[start:end], k, **options)
        parts.append((distances, indices + start))
    return tuple(map(torch.cat, zip(*parts, strict=True)))


def _edges(
    queries: Tensor, rows: Tensor, offsets: list[Tensor] | None, most: int, r: float | None, loop: bool = True
) -> Tensor:
    """2 x edges, from each query to its nearest rows: at `most` so many, and strictly within any radius `r`."""
    if not is_int(most):
        raise TypeError(f"the number of neighbours must be an int, not {type(most).__name__}")
    if most < 0:
        raise ValueError(f"the number of neighbours must not be negative, but is {most}")
    if r is not None and not r >= 0:
        raise ValueError(f"r must not be negative, but is {r}")
    most = min(most, rows.shape[0] if offsets is None or most <= _FIRST_TRY else int(offsets[1].diff().max()))
    if most == 0 or queries.shape[0] == 0:
        return queries.new_zeros(2, 0, dtype=torch.int64)
    k, reach = (most, math.inf) if r is None else (min(most, _FIRST_TRY), float(r))
    while True:
        # The strict test below decides. The search's own radius only saves work, so it is a rounding wider.
        options = {"radius": reach * (1 + 2**-20), "squared": r is not None, "exclude_self": not loop}
        distances, indices = _search(queries, rows, offsets, k, **options)
        found = distances < reach * reach
        if k == most or not found[:, -1].any():
            break
        k = min(2 * k, most)
    owners, places = found.nonzero(as_tuple=True)
    return torch.stack([owners, indices[owners, places]])


def _directed(edges: Tensor, flow: str) -> Tensor:
    if flow not in ("source_to_target", "target_to_source"):
        raise ValueError(f'flow must be "source_to_target" or "target_to_source", but is {flow!r}')
    return edges.flip(0) if flow == "source_to_target" else edges


def _unit(x: Tensor) -> Tensor:
    """Rows of length 1 are in the order of their cosines. A row of zeros becomes NaN, and so has no neighbours."""
    x = x / x.abs().amax(1, keepdim=True)
    return x / torch.linalg.vector_norm(x, dim=1, keepdim=True)


def knn(
    x: Tensor,
    y: Tensor,
    k: int,
    batch_x: Tensor | None = None,
    batch_y: Tensor | None = None,
    cosine: bool = False,
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    """`torch_geometric.nn.knn`: for each point of `y`, the `k` nearest points of `x` in the same cloud.

    Args:
        x: The points among which to search, N x F.
        y: The queries, M x F.
        k: How many neighbours each query gets, if its cloud has so many.
        batch_x: The cloud of each point of `x`, N sorted integers. By default there is one cloud.
        batch_y: The same for `y`.
        cosine: Whether the nearest points are those at the smallest angle.
        num_workers: Has no effect. It only tunes PyTorch Geometric's speed.
        batch_size: The number of clouds. It is only checked.

    Returns:
        The int64 edges, 2 x E, by query and then nearest first. Row 0 indexes `y`, and row 1 `x`.

    Raises:
        ValueError: A batch vector is not sorted, or does not fit its points or `batch_size`.

    Example:
        >>> tritongrad.compat.pyg.knn(torch.tensor([[0.0], [1.0], [5.0]]), torch.tensor([[4.0]]), 2).tolist()
        [[0, 0], [2, 1]]
    """
    x, y = (_unit(each) if cosine else each for each in _both(x, y))
    return _edges(y, x, _offsets(batch_size, (y, batch_y), (x, batch_x)), k, None)


def knn_graph(
    x: Tensor,
    k: int,
    batch: Tensor | None = None,
    loop: bool = False,
    flow: str = "source_to_target",
    cosine: bool = False,
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    """`torch_geometric.nn.knn_graph`: the edges between each point and its `k` nearest in the same cloud.

    Args:
        x: The points, N x F.
        k: How many neighbours each point gets, if its cloud has so many.
        batch: The cloud of each point, N sorted integers. By default there is one cloud.
        loop: Whether a point may be its own neighbour.
        flow: "source_to_target" puts the neighbours in row 0, and "target_to_source" in row 1.
        cosine: Whether the nearest points are those at the smallest angle.
        num_workers: Has no effect. It only tunes PyTorch Geometric's speed.
        batch_size: The number of clouds. It is only checked.

    Returns:
        The int64 edges, 2 x E, by point and then nearest first.

    Raises:
        ValueError: `flow` is unknown, or `batch` is not sorted, or does not fit the points or `batch_size`.

    Example:
        >>> tritongrad.compat.pyg.knn_graph(torch.tensor([[0.0], [1.0], [5.0]]), 1).tolist()
        [[1, 0, 1], [0, 1, 2]]
    """
    x = _unit(_rows(x)) if cosine else _rows(x)
    offsets = _offsets(batch_size, (x, batch))
    return _directed(_edges(x, x, offsets and offsets * 2, k, None, loop), flow)


def radius(
    x: Tensor,
    y: Tensor,
    r: float,
    batch_x: Tensor | None = None,
    batch_y: Tensor | None = None,
    max_num_neighbors: int | None = 32,
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    """`torch_geometric.nn.radius`: for each point of `y`, the points of `x` in the same cloud strictly within `r`.

    Args:
        x: The points among which to search, N x F.
        y: The queries, M x F.
        r: The radius.
        batch_x: The cloud of each point of `x`, N sorted integers. By default there is one cloud.
        batch_y: The same for `y`.
        max_num_neighbors: The most points that a query gets, which are its nearest. None sets no limit.
        num_workers: Has no effect. It only tunes PyTorch Geometric's speed.
        batch_size: The number of clouds. It is only checked.

    Returns:
        The int64 edges, 2 x E, by query and then nearest first. Row 0 indexes `y`, and row 1 `x`.

    Raises:
        ValueError: A batch vector is not sorted, or does not fit its points or `batch_size`.

    Example:
        >>> tritongrad.compat.pyg.radius(torch.tensor([[0.0], [1.0], [5.0]]), torch.tensor([[4.0]]), 4.0).tolist()
        [[0, 0], [2, 1]]
    """
    (x, y), most = _both(x, y), x.shape[0] if max_num_neighbors is None else max_num_neighbors
    return _edges(y, x, _offsets(batch_size, (y, batch_y), (x, batch_x)), most, float(r))


def radius_graph(
    x: Tensor,
    r: float,
    batch: Tensor | None = None,
    loop: bool = False,
    max_num_neighbors: int | None = 32,
    flow: str = "source_to_target",
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    """`torch_geometric.nn.radius_graph`: the edges between points of one cloud that are less than `r` apart.

    Args:
        x: The points, N x F.
        r: The radius.
        batch: The cloud of each point, N sorted integers. By default there is one cloud.
        loop: Whether a point may be its own neighbour.
        max_num_neighbors: The most neighbours that a point gets, which are its nearest. None sets no limit.
        flow: "source_to_target" puts the neighbours in row 0, and "target_to_source" in row 1.
        num_workers: Has no effect. It only tunes PyTorch Geometric's speed.
        batch_size: The number of clouds. It is only checked.

    Returns:
        The int64 edges, 2 x E, by point and then nearest first.

    Raises:
        ValueError: `flow` is unknown, or `batch` is not sorted, or does not fit the points or `batch_size`.

    Example:
        >>> tritongrad.compat.pyg.radius_graph(torch.tensor([[0.0], [1.0], [5.0]]), 2.0).tolist()
        [[1, 0], [0, 1]]
    """
    x, most = _rows(x), x.shape[0] if max_num_neighbors is None else max_num_neighbors
    offsets = _offsets(batch_size, (x, batch))
    return _directed(_edges(x, x, offsets and offsets * 2, most, float(r), loop), flow)


def nearest(x: Tensor, y: Tensor, batch_x: Tensor | None = None, batch_y: Tensor | None = None) -> Tensor:
    """`torch_geometric.nn.nearest`: for each point of `x`, the nearest point of `y` in the same cloud.

    Args:
        x: The queries, N x F.
        y: The points among which to search, M x F.
        batch_x: The cloud of each point of `x`, N sorted integers. By default there is one cloud.
        batch_y: The same for `y`.

    Returns:
        N int64 indices into `y`.

    Raises:
        ValueError: A batch vector is not sorted or does not fit its points, or a cloud of `x` has no point in `y`.

    Example:
        >>> tritongrad.compat.pyg.nearest(torch.tensor([[0.0], [1.0], [5.0]]), torch.tensor([[4.0], [-1.0]]))
        tensor([1, 1, 0])
    """
    x, y = _both(x, y)
    offsets = _offsets(None, (x, batch_x), (y, batch_y))
    if x.shape[0] == 0:
        return x.new_zeros(0, dtype=torch.int64)
    if y.shape[0] == 0 or (offsets and ((offsets[0].diff() > 0) & (offsets[1].diff() == 0)).any()):
        raise ValueError("a cloud has points in x and none in y")
    return _search(x, y, offsets, 1)[1][:, 0]


def fps(
    x: Tensor,
    batch: Tensor | None = None,
    ratio: float = 0.5,
    random_start: bool = True,
    batch_size: int | None = None,
) -> Tensor:
    """`torch_geometric.nn.fps`: a share of each cloud's points, each the farthest from those before it.

    Args:
        x: The points, N x F. Any further dims count as columns.
        batch: The cloud of each point, N sorted integers. By default there is one cloud.
        ratio: The share to keep, from 0 to 1. Each cloud's count is worked out in fp32, and rounded up.
        random_start: Whether to start from a random point of each cloud, and not from the first.
        batch_size: The number of clouds. It is only checked.

    Returns:
        The int64 indices into `x`, by cloud and then in the order of choice.

    Raises:
        ValueError: `ratio` is out of range, or `batch` is not sorted, or does not fit the points or `batch_size`.

    Example:
        >>> tritongrad.compat.pyg.fps(torch.tensor([[0.0], [1.0], [5.0]]), random_start=False)
        tensor([0, 2])
    """
    if not 0 <= ratio <= 1:
        raise ValueError(f"ratio must be from 0 to 1, but is {ratio}")
    x = _rows(x.flatten(1) if x.ndim > 2 else x)
    (offsets,) = _offsets(batch_size, (x, batch)) or [torch.arange(2, device=x.device) * x.shape[0]]
    sizes = offsets.diff()
    counts = (sizes.float() * ratio).ceil().long().minimum(sizes)
    most = int(counts.max())
    indices = farthest_points(x, most, offsets=offsets, start=random_starts(sizes) if random_start else 0)
    return indices[torch.arange(most, device=x.device) < counts[:, None]]
