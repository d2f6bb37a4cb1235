"""pytorch3d's neighbour searches, sampling and Chamfer loss, for padded batches of N clouds with D columns.

Lengths and weights are checked only on the CPU. On a GPU that would wait for the device, so a length is clamped there.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity, pad

from tritongrad._core.checks import precise
from tritongrad._ops.neighbours.api import knn
from tritongrad._ops.neighbours.query import may_read
from tritongrad._ops.neighbours.reference import Neighbours
from tritongrad._ops.sampling.api import farthest_points, first_within
from tritongrad.compat._starts import random_starts

__all__ = ["ball_query", "chamfer_distance", "knn_gather", "knn_points", "sample_farthest_points"]


class KNN(NamedTuple):
    """The result of `knn_points` and `ball_query`."""

    dists: Tensor
    idx: Tensor
    knn: Tensor | None


def _check_cloud(points: Any, lengths: Tensor | None) -> None:
    if not isinstance(points, Tensor) or points.ndim != 3:
        found = f"the shape {list(points.shape)}" if isinstance(points, Tensor) else f"a {type(points).__name__}"
        raise ValueError(f"points must be a tensor of shape (N, P, D), but got {found}")
    if lengths is None:
        return
    if not isinstance(lengths, Tensor) or lengths.is_floating_point():
        raise ValueError(f"lengths must be a tensor of integers, not {getattr(lengths, 'dtype', type(lengths))}")
    if lengths.shape != points.shape[:1]:
        raise ValueError(f"lengths must have the shape [{points.shape[0]}], but have {list(lengths.shape)}")
    if may_read(lengths) and (lengths.long() > points.shape[1]).any():
        raise ValueError(f"a length of {int(lengths.max())} is above the {points.shape[1]} points that a cloud holds")


def _check_clouds(p1: Tensor, p2: Tensor, lengths1: Tensor | None, lengths2: Tensor | None) -> None:
    _check_cloud(p1, lengths1)
    _check_cloud(p2, lengths2)
    if p1.shape[0] != p2.shape[0] or p1.shape[2] != p2.shape[2]:
        raise ValueError(f"the clouds must agree in N and D, but have the shapes {list(p1.shape)} and {list(p2.shape)}")


def _lengths(points: Tensor, lengths: Tensor | None) -> Tensor:
    if lengths is None:
        return points.new_full(points.shape[:1], points.shape[1], dtype=torch.int64)
    return lengths.long().clamp(0, points.shape[1])


def _gather(x: Tensor, idx: Tensor) -> Tensor:
    """The rows of each batch of `x` at its `idx`, and zeros for -1. The gradient has the same bits on every run."""
    x, flat = pad(x, (0, 0, 0, 1)) if x.shape[1] == 0 else x, idx.flatten(1)
    # On a GPU one warp adds all the gradients of one row, so the padding must not all read the same.
    places = flat.where(flat >= 0, torch.arange(flat.shape[1], device=x.device) % x.shape[1])
    if x.is_cpu:
        rows = x.gather(1, places[..., None].expand(-1, -1, x.shape[2]))
    else:
        rows = x[torch.arange(x.shape[0], device=x.device)[:, None], places]
    return rows.masked_fill(flat[..., None] < 0, 0).unflatten(1, idx.shape[1:])


def _nearest(p1: Tensor, p2: Tensor, lengths1: Tensor | None, lengths2: Tensor | None, norm: int, k: int) -> Neighbours:
    """With pytorch3d's distances, which are 0 where the index is -1."""
    _check_clouds(p1, p2, lengths1, lengths2)
    if norm not in (1, 2):
        raise ValueError(f"norm must be 1 or 2, but is {norm!r}")
    if lengths2 is None and k > p2.shape[1]:
        lengths2 = _lengths(p2, None)
    found = knn(p1, p2, k, norm, squared=norm == 2, x_lengths=lengths1, y_lengths=lengths2)
    if lengths1 is None and lengths2 is None:
        return found
    return Neighbours(found.distances.masked_fill(found.indices < 0, 0), found.indices)


def knn_points(
    p1: Tensor,
    p2: Tensor,
    lengths1: Tensor | None = None,
    lengths2: Tensor | None = None,
    norm: int = 2,
    K: int = 1,
    version: int = -1,
    return_nn: bool = False,
    return_sorted: bool = True,
) -> KNN:
    """`pytorch3d.ops.knn_points`: the `K` points of `p2` nearest each point of `p1`, nearest first.

    Args:
        p1: The queries, N x P1 x D.
        p2: The points among which to search, N x P2 x D.
        lengths1: How many points of each cloud of `p1` are real, N integers. By default all are.
        lengths2: The same for `p2`.
        norm: 2 for squared Euclidean distances, or 1 for sums of magnitudes.
        K: How many neighbours each query gets. It may exceed P2.
        version: Has no effect. It only chooses among pytorch3d's kernels.
        return_nn: Whether to gather the neighbours too.
        return_sorted: Has no effect, since the neighbours are always sorted.

    Returns:
        The named tuple `(dists, idx, knn)`. The first two are N x P1 x K, and 0 where there is no neighbour. `knn` is
        `knn_gather(p2, idx, lengths2)` with `return_nn`, and otherwise None.

    Raises:
        ValueError: The shapes do not agree, or `norm` is neither 1 nor 2.

    Example:
        >>> points = torch.tensor([[[0.0], [3.0]]])
        >>> tritongrad.compat.pytorch3d.knn_points(points, points, K=3).dists.tolist()
        [[[0.0, 9.0, 0.0], [0.0, 9.0, 0.0]]]
    """
    dists, indices = _nearest(p1, p2, lengths1, lengths2, norm, K)
    idx = indices.clamp(min=0)
    return KNN(dists, idx, knn_gather(p2, idx, lengths2) if return_nn else None)


def knn_gather(x: Tensor, idx: Tensor, lengths: Tensor | None = None) -> Tensor:
    """`pytorch3d.ops.knn_gather`: the features of the neighbours that `knn_points` found.

    Args:
        x: The features of the points among which it searched, N x M x U.
        idx: Its indices, N x L x K.
        lengths: How many points of each cloud are real, N integers. By default all are.

    Returns:
        `x[n, idx[n, l, k]]`, N x L x K x U. It is 0 where k is not below the cloud's length, and for an index of -1.

    Raises:
        ValueError: The shapes do not agree.

    Example:
        >>> features = torch.tensor([[[5.0], [7.0]]])
        >>> tritongrad.compat.pytorch3d.knn_gather(features, torch.tensor([[[1, 0, 0]]])).flatten()
        tensor([7., 5., 0.])
    """
    _check_cloud(x, lengths)
    if idx.ndim != 3 or idx.shape[0] != x.shape[0]:
        raise ValueError(f"idx must have the shape ({x.shape[0]}, L, K), but has {list(idx.shape)}")
    missing = torch.arange(idx.shape[2], device=x.device) >= _lengths(x, lengths)[:, None, None]
    return _gather(x, idx.masked_fill(missing, -1))


def ball_query(
    p1: Tensor,
    p2: Tensor,
    lengths1: Tensor | None = None,
    lengths2: Tensor | None = None,
    K: int = 500,
    radius: float = 0.2,
    return_nn: bool = True,
    skip_points_outside_cube: bool = False,
) -> KNN:
    """`pytorch3d.ops.ball_query`: for each point of `p1`, the first `K` of `p2`, by index, strictly within `radius`.

    Args:
        p1: The centres, N x P1 x D.
        p2: The points among which to search, N x P2 x D.
        lengths1: How many points of each cloud of `p1` are real, N integers. By default all are.
        lengths2: The same for `p2`.
        K: The most points that a centre gets.
        radius: The radius of each ball.
        return_nn: Whether to return the points too.
        skip_points_outside_cube: Has no effect. It only tunes pytorch3d's kernel.

    Returns:
        The named tuple `(dists, idx, knn)`: the squared distances and the indices, N x P1 x K, and the points,
        N x P1 x K x D, or None without `return_nn`. The padding is -1 in `idx`, and 0 in the others.

    Raises:
        ValueError: The shapes do not agree.

    Example:
        >>> points = torch.tensor([[[0.5], [1.0], [0.0]]])
        >>> found = tritongrad.compat.pytorch3d.ball_query(torch.zeros(1, 1, 1), points, K=3, radius=1.0)
        >>> found.idx.tolist(), found.dists.tolist()
        ([[[0, 2, -1]]], [[[0.25, 0.0, 0.0]]])
    """
    _check_clouds(p1, p2, lengths1, lengths2)
    idx = first_within(p1, p2, K, radius, x_lengths=lengths1, y_lengths=lengths2)
    points = _gather(p2, idx)
    differences = (p1[:, :, None] - points).masked_fill(idx[..., None] < 0, 0)
    return KNN(differences.square().sum(-1), idx, points if return_nn else None)


def sample_farthest_points(
    points: Tensor, lengths: Tensor | None = None, K: int | list[int] | Tensor = 50, random_start_point: bool = False
) -> tuple[Tensor, Tensor]:
    """`pytorch3d.ops.sample_farthest_points`: `K` points of each cloud, each the farthest from those before it.

    Args:
        points: The clouds, N x P x D. They are converted to fp32.
        lengths: How many points of each cloud are real, N integers. By default all are.
        K: How many points to choose, or one count for each cloud. A tensor is read on the host, for its maximum.
        random_start_point: Whether to start from a random point of each cloud, and not from the first.

    Returns:
        The points, N x max(K) x D and padded with 0, and their indices, N x max(K) and padded with -1.

    Raises:
        ValueError: The shapes do not agree.

    Example:
        >>> points = torch.tensor([[[0.0], [1.0], [4.0]]])
        >>> tritongrad.compat.pytorch3d.sample_farthest_points(points, K=4)[1]
        tensor([[ 0,  2,  1, -1]])
    """
    _check_cloud(points, lengths)
    points, start = points.float(), random_starts(_lengths(points, lengths)) if random_start_point else 0
    if not isinstance(K, (list, tuple, Tensor)):
        idx = farthest_points(points, K, lengths=lengths, start=start)
        return _gather(points, idx), idx
    counts = torch.as_tensor(K, dtype=torch.int64)
    if counts.shape != points.shape[:1]:
        raise ValueError(f"K must have one count for each of {points.shape[0]} clouds, but has {list(counts.shape)}")
    most = max(counts.tolist(), default=0)
    beyond = torch.arange(most, device=points.device) >= counts.to(points.device)[:, None]
    idx = farthest_points(points, most, lengths=lengths, start=start).masked_fill(beyond, -1)
    return _gather(points, idx), idx


class _Cloud(NamedTuple):
    points: Tensor
    lengths: Tensor | None
    normals: Tensor | None


def _widened(x: Tensor) -> Tensor:
    """A half type is too narrow for a sum over a cloud."""
    return x.to(precise(x.dtype)) if x.is_floating_point() else x


def _cloud(points: Any, lengths: Tensor | None, normals: Tensor | None) -> _Cloud:
    if hasattr(points, "points_padded"):
        if lengths is not None or normals is not None:
            raise ValueError("a Pointclouds object has lengths and normals of its own, so others cannot be given")
        points, lengths, normals = points.points_padded(), points.num_points_per_cloud(), points.normals_padded()
    _check_cloud(points, lengths)
    if normals is not None and (normals.ndim != 3 or normals.shape[:2] != points.shape[:2]):
        raise ValueError(f"normals of the shape {list(normals.shape)} do not fit points of {list(points.shape)}")
    return _Cloud(_widened(points), lengths, None if normals is None else _widened(normals))


def _terms(x: _Cloud, y: _Cloud, norm: int, abs_cosine: bool) -> list[Tensor]:
    """Each point's term of the loss, and then any of the normals' loss. Each is N x P1, and 0 for padding."""
    dists, indices = _nearest(x.points, y.points, x.lengths, y.lengths, norm, 1)
    if x.normals is None or y.normals is None:
        return [dists[..., 0]]
    padding = torch.arange(x.points.shape[1], device=dists.device) >= _lengths(x.points, x.lengths)[:, None]
    normals = x.normals.masked_fill(padding[..., None], 0), _gather(y.normals, indices[..., 0])
    cosines = cosine_similarity(*normals, dim=2, eps=1e-6)
    return [dists[..., 0], (1 - (cosines.abs() if abs_cosine else cosines)).masked_fill(padding, 0)]


def _over_points(terms: Tensor, x: _Cloud, weights: Tensor | None, reduction: str | None) -> Tensor:
    terms = terms if weights is None else terms * weights.reshape(-1, 1)
    if reduction is None:
        return terms
    if reduction == "max":
        return terms.max(1).values
    if reduction == "sum":
        return terms.sum(1)
    return terms.sum(1) / (max(terms.shape[1], 1) if x.lengths is None else _lengths(x.points, x.lengths).clamp(min=1))


def _over_clouds(losses: Tensor, weights: Tensor | None, reduction: str | None) -> Tensor:
    if reduction != "mean":
        return losses if reduction is None else losses.sum()
    if weights is None:
        return losses.sum() / max(losses.shape[0], 1)
    total = weights.sum()
    return losses.sum() / total.masked_fill(total == 0, 1)


def chamfer_distance(
    x: Any,
    y: Any,
    x_lengths: Tensor | None = None,
    y_lengths: Tensor | None = None,
    x_normals: Tensor | None = None,
    y_normals: Tensor | None = None,
    weights: Tensor | None = None,
    batch_reduction: str | None = "mean",
    point_reduction: str | None = "mean",
    norm: int = 2,
    single_directional: bool = False,
    abs_cosine: bool = True,
) -> tuple[Any, Any]:
    """`pytorch3d.loss.chamfer_distance`: how far each point is from the nearest of the other cloud, both ways.

    Args:
        x: The first clouds, N x P1 x D, or an object with the methods `points_padded`, `num_points_per_cloud` and
            `normals_padded`, such as pytorch3d's `Pointclouds`.
        y: The second clouds, N x P2 x D, or such an object.
        x_lengths: How many points of each cloud of `x` are real, N integers. By default all are.
        y_lengths: The same for `y`.
        x_normals: The normals of `x`, N x P1 x D. They get a loss of their own if `y` has some too.
        y_normals: The normals of `y`, N x P2 x D.
        weights: N factors, none negative, for the clouds' losses.
        batch_reduction: "mean", "sum" or None, over the clouds. With weights, the mean divides by their sum.
        point_reduction: "mean", "sum", "max" or None, over a cloud's points. "max" is the Hausdorff distance.
        norm: 2 for squared Euclidean distances, or 1 for sums of magnitudes.
        single_directional: Whether to measure only from `x` to `y`.
        abs_cosine: Whether opposite normals count as equal.

    Returns:
        The loss of the points, and that of the normals or None. A normal's term is 1 minus its cosine with that of
        the nearest point. With `point_reduction=None` and both directions, each loss is a pair, N x P1 and N x P2.

    Raises:
        ValueError: The shapes do not agree, or `norm` or a reduction is unknown. `point_reduction=None` needs
            `batch_reduction=None`, and "max" takes no normals.

    Example:
        >>> tritongrad.compat.pytorch3d.chamfer_distance(torch.tensor([[[0.0], [2.0]]]), torch.zeros(1, 1, 1))
        (tensor(2.), None)
    """
    if batch_reduction not in ("mean", "sum", None):
        raise ValueError(f'batch_reduction must be "mean", "sum" or None, but is {batch_reduction!r}')
    if point_reduction not in ("mean", "sum", "max", None):
        raise ValueError(f'point_reduction must be "mean", "sum", "max" or None, but is {point_reduction!r}')
    if point_reduction is None and batch_reduction is not None:
        raise ValueError("point_reduction=None needs batch_reduction=None")
    x, y = _cloud(x, x_lengths, x_normals), _cloud(y, y_lengths, y_normals)
    if point_reduction == "max" and (x.normals is not None or y.normals is not None):
        raise ValueError('point_reduction="max" takes no normals')
    if x.normals is not None and y.normals is not None and x.normals.shape[2] != y.normals.shape[2]:
        raise ValueError(f"the normals of x have {x.normals.shape[2]} columns, and those of y {y.normals.shape[2]}")
    if weights is not None and (weights.shape[:1] != x.points.shape[:1] or weights.numel() != x.points.shape[0]):
        raise ValueError(f"weights must have the shape [{x.points.shape[0]}], but have {list(weights.shape)}")
    if weights is not None and may_read(weights) and not (weights >= 0).all():
        raise ValueError("weights must not be negative")

    losses: list[Any]
    losses, *other_way = (
        [_over_points(each, own, weights, point_reduction) for each in _terms(own, other, norm, abs_cosine)]
        for own, other in ([(x, y)] if single_directional else [(x, y), (y, x)])
    )
    if other_way:
        losses = list(zip(losses, other_way[0], strict=True))
        if point_reduction is not None:
            losses = [torch.maximum(*pair) if point_reduction == "max" else pair[0] + pair[1] for pair in losses]
    losses = [_over_clouds(each, weights, batch_reduction) for each in losses]
    return losses[0], losses[1] if losses[1:] else None
