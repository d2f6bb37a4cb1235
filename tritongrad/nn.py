"""Each op as a Module with no parameters or buffers. It is built with the op's settings, and called with its tensors.

Saved models refer to these classes by their names here, and to their attributes, so neither may change.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tritongrad._ops.distances import api as distances
from tritongrad._ops.neighbours import api as neighbours
from tritongrad._ops.neighbours.chamfer import chamfer
from tritongrad._ops.neighbours.reference import Neighbours
from tritongrad._ops.sampling.api import farthest_points
from tritongrad._ops.scans.api import cumulative, extrema, linear
from tritongrad._ops.selective.api import selective_scan
from tritongrad._ops.views.api import diagonals, many, slicing, splitting

__all__ = [
    "KNN",
    "CDist",
    "Chamfer",
    "Chunk",
    "CumMax",
    "CumMin",
    "CumProd",
    "CumSum",
    "Diagonal",
    "Dist",
    "FarthestPoints",
    "Index",
    "LinearScan",
    "LogCumSumExp",
    "Narrow",
    "PDist",
    "Select",
    "SelectiveScan",
    "Slice",
    "Split",
    "SplitWithSizes",
    "TensorSplit",
    "Unbind",
    "Views",
]


class _Stateless(torch.nn.Module):
    """Holds an op's arguments as attributes, and lists them in its repr."""

    def __init__(self, **arguments: Any) -> None:
        super().__init__()
        self._arguments = tuple(arguments)
        for name, value in arguments.items():
            setattr(self, name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A model that an earlier release saved gets the default of each argument that came later."""
        ours: Any = next(each for each in type(self).__mro__ if each.__module__ == __name__)
        defaults = ours.__init__.__kwdefaults__ or {}
        later = {name: value for name, value in defaults.items() if name not in state}
        super().__setstate__({**later, **state, "_arguments": (*state["_arguments"], *later)})

    def _keywords(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._arguments}

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self._keywords().items())


class Diagonal(_Stateless):
    """`tritongrad.diagonal` as a Module: a view of a diagonal. A call takes a tensor.

    Args:
        offset: Which diagonal: 0 is the main one, and a positive number is above it.
        dim1, dim2: The dims of its rows and its columns.

    Returns:
        From a call, a view without the two dims, and with the diagonal as its last dim.

    Raises:
        IndexError, RuntimeError: From a call, as `tritongrad.diagonal` does.

    Example:
        >>> tritongrad.nn.Diagonal(1)(torch.arange(6).reshape(2, 3))
        tensor([1, 5])
    """

    def __init__(self, offset: int = 0, dim1: int = 0, dim2: int = 1) -> None:
        super().__init__(offset=offset, dim1=dim1, dim2=dim2)

    def forward(self, input: Tensor) -> Tensor:
        return diagonals.diagonal(input, **self._keywords())


class Slice(_Stateless):
    """`tritongrad.slice` as a Module: a view of `start:end:step`. A call takes a tensor.

    Args:
        dim: The dim to cut.
        start, end, step: As in a Python slice, but the step must be positive.

    Returns:
        From a call, a view with fewer positions along `dim`.

    Raises:
        IndexError, RuntimeError: From a call, as `tritongrad.slice` does.

    Example:
        >>> tritongrad.nn.Slice(0, step=2)(torch.arange(5))
        tensor([0, 2, 4])
    """

    def __init__(self, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> None:
        super().__init__(dim=dim, start=start, end=end, step=step)

    def forward(self, input: Tensor) -> Tensor:
        return slicing.slice(input, **self._keywords())


class Narrow(_Stateless):
    """`tritongrad.narrow` as a Module: a view of consecutive positions. A call takes a tensor.

    Args:
        dim: The dim to cut.
        start: The first position.
        length: How many positions to keep.

    Returns:
        From a call, a view with `length` positions along `dim`.

    Raises:
        IndexError, RuntimeError: From a call, as `tritongrad.narrow` does.

    Example:
        >>> tritongrad.nn.Narrow(0, 1, 2)(torch.arange(5))
        tensor([1, 2])
    """

    def __init__(self, dim: int, start: int, length: int) -> None:
        super().__init__(dim=dim, start=start, length=length)

    def forward(self, input: Tensor) -> Tensor:
        return slicing.narrow(input, **self._keywords())


class Select(_Stateless):
    """`tritongrad.select` as a Module: a view of one position. A call takes a tensor.

    Args:
        dim: The dim to remove.
        index: The position.

    Returns:
        From a call, a view without `dim`.

    Raises:
        IndexError, RuntimeError: From a call, as `tritongrad.select` does.

    Example:
        >>> tritongrad.nn.Select(1, -1)(torch.arange(6).reshape(2, 3))
        tensor([2, 5])
    """

    def __init__(self, dim: int, index: int) -> None:
        super().__init__(dim=dim, index=index)

    def forward(self, input: Tensor) -> Tensor:
        return slicing.select(input, **self._keywords())


class Index(_Stateless):
    """`tritongrad.index` as a Module: `input[key]`. A call takes a tensor.

    Args:
        key: What would stand in the brackets.

    Returns:
        From a call, `input[key]`.

    Raises:
        IndexError, ValueError: From a call, as `tritongrad.index` does.

    Example:
        >>> tritongrad.nn.Index((..., 0))(torch.arange(6).reshape(2, 3))
        tensor([0, 3])
    """

    def __init__(self, key: Any) -> None:
        super().__init__(key=key)

    def forward(self, input: Tensor) -> Tensor:
        return slicing.index(input, **self._keywords())


class Views(_Stateless):
    """`tritongrad.views` as a Module: `input[key]` for several keys. A call takes a tensor.

    Args:
        *keys: For each view, what would stand in the brackets.

    Returns:
        From a call, a tuple with one view for each key.

    Raises:
        IndexError, ValueError: From a call, as `tritongrad.views` does.

    Example:
        >>> tritongrad.nn.Views(0, (..., 0))(torch.arange(6).reshape(2, 3))
        (tensor([0, 1, 2]), tensor([0, 3]))
    """

    def __init__(self, *keys: Any) -> None:
        super().__init__(keys=keys)

    def forward(self, input: Tensor) -> tuple[Tensor, ...]:
        return many.views(input, *self._keywords()["keys"])


class Split(_Stateless):
    """`tritongrad.split` as a Module: views of consecutive pieces. A call takes a tensor.

    Args:
        split_size_or_sections: The size of every piece but perhaps the last, or a list of all the sizes.
        dim: The dim to cut.

    Returns:
        From a call, a tuple of views that lie side by side along `dim`.

    Raises:
        IndexError, RuntimeError: From a call, as `tritongrad.split` does.

    Example:
        >>> tritongrad.nn.Split(3)(torch.arange(5))
        (tensor([0, 1, 2]), tensor([3, 4]))
    """

    def __init__(self, split_size_or_sections: int | Sequence[int], dim: int = 0) -> None:
        super().__init__(split_size_or_sections=split_size_or_sections, dim=dim)

    def forward(self, input: Tensor) -> tuple[Tensor, ...]:
        return splitting.split(input, **self._keywords())


class SplitWithSizes(_Stateless):
    """`tritongrad.split_with_sizes` as a Module: views of pieces of the listed sizes. A call takes a tensor.

    Args:
        split_sizes: The size of each piece.
        dim: The dim to cut.

    Returns:
        From a call, a tuple of views that lie side by side along `dim`.

    Raises:
        IndexError, RuntimeError: From a call, as `tritongrad.split_with_sizes` does.

    Example:
        >>> tritongrad.nn.SplitWithSizes([1, 4])(torch.arange(5))
        (tensor([0]), tensor([1, 2, 3, 4]))
    """

    def __init__(self, split_sizes: Sequence[int], dim: int = 0) -> None:
        super().__init__(split_sizes=split_sizes, dim=dim)

    def forward(self, input: Tensor) -> tuple[Tensor, ...]:
        return splitting.split_with_sizes(input, **self._keywords())


class Chunk(_Stateless):
    """`tritongrad.chunk` as a Module: views of equal pieces. A call takes a tensor.

    Args:
        chunks: The most pieces to make.
        dim: The dim to cut.

    Returns:
        From a call, a tuple of views that lie side by side along `dim`.

    Raises:
        IndexError, RuntimeError: From a call, as `tritongrad.chunk` does.

    Example:
        >>> tritongrad.nn.Chunk(2)(torch.arange(5))
        (tensor([0, 1, 2]), tensor([3, 4]))
    """

    def __init__(self, chunks: int, dim: int = 0) -> None:
        super().__init__(chunks=chunks, dim=dim)

    def forward(self, input: Tensor) -> tuple[Tensor, ...]:
        return splitting.chunk(input, **self._keywords())


class Unbind(_Stateless):
    """`tritongrad.unbind` as a Module: a view of each position. A call takes a tensor.

    Args:
        dim: The dim to remove.

    Returns:
        From a call, a tuple of views, each without `dim`.

    Raises:
        IndexError, RuntimeError: From a call, as `tritongrad.unbind` does.

    Example:
        >>> tritongrad.nn.Unbind(0)(torch.arange(6).reshape(2, 3))
        (tensor([0, 1, 2]), tensor([3, 4, 5]))
    """

    def __init__(self, dim: int = 0) -> None:
        super().__init__(dim=dim)

    def forward(self, input: Tensor) -> tuple[Tensor, ...]:
        return splitting.unbind(input, **self._keywords())


class TensorSplit(_Stateless):
    """`tritongrad.tensor_split` as a Module: views of near-equal pieces. A call takes a tensor.

    Args:
        indices_or_sections: The number of pieces, or a list of the positions at which to cut.
        dim: The dim to cut.

    Returns:
        From a call, a tuple of views that lie side by side along `dim`.

    Raises:
        IndexError, RuntimeError: From a call, as `tritongrad.tensor_split` does.

    Example:
        >>> tritongrad.nn.TensorSplit([2])(torch.arange(5))
        (tensor([0, 1]), tensor([2, 3, 4]))
    """

    def __init__(self, indices_or_sections: int | Sequence[int], dim: int = 0) -> None:
        super().__init__(indices_or_sections=indices_or_sections, dim=dim)

    def forward(self, input: Tensor) -> tuple[Tensor, ...]:
        return splitting.tensor_split(input, **self._keywords())


class _Extremum(_Stateless):
    def __init__(
        self, dim: int, *, reverse: bool = False, return_indices: bool = True, keep_shards: bool = False
    ) -> None:
        super().__init__(dim=dim, reverse=reverse, return_indices=return_indices, keep_shards=keep_shards)


class CumMax(_Extremum):
    """`tritongrad.cummax` as a Module: the running maximum. A call takes a tensor, and any `resets`.

    Args:
        dim: The dim to scan.
        reverse: Whether to scan from the end.
        return_indices: Whether to give the positions beside the values.
        keep_shards: Whether a DTensor stays sharded along `dim`.

    Returns:
        From a call, `(values, indices)` or the values alone, with the shape of the input.

    Raises:
        IndexError, RuntimeError: From a call, as `tritongrad.cummax` does.

    Example:
        >>> tritongrad.nn.CumMax(0, return_indices=False)(torch.tensor([2.0, 3.0, 1.0]))
        tensor([2., 3., 3.])
    """

    def forward(self, input: Tensor, resets: Tensor | None = None) -> Any:
        return extrema.cummax(input, resets=resets, **self._keywords())


class CumMin(_Extremum):
    """`tritongrad.cummin` as a Module: the running minimum. A call takes a tensor, and any `resets`.

    Args:
        dim: The dim to scan.
        reverse: Whether to scan from the end.
        return_indices: Whether to give the positions beside the values.
        keep_shards: Whether a DTensor stays sharded along `dim`.

    Returns:
        From a call, `(values, indices)` or the values alone, with the shape of the input.

    Raises:
        IndexError, RuntimeError: From a call, as `tritongrad.cummin` does.

    Example:
        >>> tritongrad.nn.CumMin(0, return_indices=False)(torch.tensor([2.0, 3.0, 1.0]))
        tensor([2., 2., 1.])
    """

    def forward(self, input: Tensor, resets: Tensor | None = None) -> Any:
        return extrema.cummin(input, resets=resets, **self._keywords())


class _Accumulation(_Stateless):
    def __init__(
        self,
        dim: int,
        *,
        dtype: torch.dtype | None = None,
        reverse: bool = False,
        exclusive: bool = False,
        keep_shards: bool = False,
    ) -> None:
        super().__init__(dim=dim, dtype=dtype, reverse=reverse, exclusive=exclusive, keep_shards=keep_shards)


class CumSum(_Accumulation):
    """`tritongrad.cumsum` as a Module: the running sum. A call takes a tensor, and any `resets`.

    Args:
        dim: The dim to scan.
        dtype: The dtype to which the input is cast first.
        reverse: Whether to scan from the end.
        exclusive: Whether to leave each position's own element out.
        keep_shards: Whether a DTensor stays sharded along `dim`.

    Returns:
        From a call, a tensor with the shape of the input.

    Raises:
        IndexError, RuntimeError: From a call, as `tritongrad.cumsum` does.

    Example:
        >>> tritongrad.nn.CumSum(0, exclusive=True)(torch.tensor([2.0, 3.0, 1.0]))
        tensor([0., 2., 5.])
    """

    def forward(self, input: Tensor, resets: Tensor | None = None) -> Tensor:
        return cumulative.cumsum(input, resets=resets, **self._keywords())


class CumProd(_Accumulation):
    """`tritongrad.cumprod` as a Module: the running product. A call takes a tensor, and any `resets`.

    Args:
        dim: The dim to scan.
        dtype: The dtype to which the input is cast first.
        reverse: Whether to scan from the end.
        exclusive: Whether to leave each position's own element out.
        keep_shards: Whether a DTensor stays sharded along `dim`.

    Returns:
        From a call, a tensor with the shape of the input.

    Raises:
        IndexError, RuntimeError: From a call, as `tritongrad.cumprod` does.

    Example:
        >>> tritongrad.nn.CumProd(0, reverse=True)(torch.tensor([2.0, 3.0, 1.0]))
        tensor([6., 3., 1.])
    """

    def forward(self, input: Tensor, resets: Tensor | None = None) -> Tensor:
        return cumulative.cumprod(input, resets=resets, **self._keywords())


class LogCumSumExp(_Stateless):
    """`tritongrad.logcumsumexp` as a Module: a running log-sum. A call takes a tensor, and any `resets`.

    Args:
        dim: The dim to scan.
        reverse: Whether to scan from the end.
        exclusive: Whether to leave each position's own element out.
        keep_shards: Whether a DTensor stays sharded along `dim`.

    Returns:
        From a call, a tensor with the shape of the input.

    Raises:
        IndexError, RuntimeError: From a call, as `tritongrad.logcumsumexp` does.

    Example:
        >>> tritongrad.nn.LogCumSumExp(0)(torch.zeros(3)).exp()
        tensor([1., 2., 3.])
    """

    def __init__(self, dim: int, *, reverse: bool = False, exclusive: bool = False, keep_shards: bool = False) -> None:
        super().__init__(dim=dim, reverse=reverse, exclusive=exclusive, keep_shards=keep_shards)

    def forward(self, input: Tensor, resets: Tensor | None = None) -> Tensor:
        return cumulative.logcumsumexp(input, resets=resets, **self._keywords())


class LinearScan(_Stateless):
    """`tritongrad.linear_scan` as a Module: a linear recurrence. A call takes `a`, `b`, and any `initial` or `resets`.

    Args:
        dim: The dim to scan.
        reverse: Whether to scan from the end.
        return_last_state: Whether to give the unrounded state after the last step too.

    Returns:
        From a call, every `h[t] = a[t] * h[t - 1] + b[t]`, in the broadcast shape, and the last state if asked.

    Raises:
        TypeError, IndexError, RuntimeError: From a call, as `tritongrad.linear_scan` does.

    Example:
        >>> tritongrad.nn.LinearScan(0)(0.5, torch.tensor([4.0, 0.0, 1.0]))
        tensor([4., 2., 2.])
    """

    def __init__(self, dim: int, *, reverse: bool = False, return_last_state: bool = False) -> None:
        super().__init__(dim=dim, reverse=reverse, return_last_state=return_last_state)

    def forward(
        self, a: Tensor | complex, b: Tensor, initial: Tensor | complex | None = None, resets: Tensor | None = None
    ) -> Any:
        return linear.linear_scan(a, b, initial=initial, resets=resets, **self._keywords())


class SelectiveScan(_Stateless):
    """`tritongrad.selective_scan` as a Module: Mamba's scan. A call takes the function's tensors, `u` first.

    Args:
        delta_softplus: Whether the step sizes go through softplus.
        return_last_state: Whether to give the unrounded state after the last step too.
        reverse: Whether to scan from the end.

    Returns:
        From a call, the result, batch x channels x length, and if asked the last state, batch x channels x n.

    Raises:
        TypeError, RuntimeError: From a call, as `tritongrad.selective_scan` does.

    Example:
        >>> u, A, B = torch.ones(1, 1, 3), torch.zeros(1, 2), torch.ones(1, 2, 3)
        >>> tritongrad.nn.SelectiveScan()(u, u, A, B, B)
        tensor([[[2., 4., 6.]]])
    """

    def __init__(self, *, delta_softplus: bool = False, return_last_state: bool = False, reverse: bool = False) -> None:
        super().__init__(delta_softplus=delta_softplus, return_last_state=return_last_state, reverse=reverse)

    def forward(
        self,
        u: Tensor,
        delta: Tensor,
        A: Tensor,
        B: Tensor,
        C: Tensor,
        D: Tensor | None = None,
        z: Tensor | None = None,
        delta_bias: Tensor | None = None,
        initial: Tensor | None = None,
        resets: Tensor | None = None,
    ) -> Any:
        return selective_scan(u, delta, A, B, C, D, z, delta_bias, initial=initial, resets=resets, **self._keywords())


class Dist(_Stateless):
    """`tritongrad.dist` as a Module: the norm of a difference. A call takes two tensors that broadcast.

    Args:
        p: The order of the norm.
        dim: The dims of the broadcast shape to reduce, or None for all.
        keepdim: Whether those dims stay, with size 1.

    Returns:
        From a call, the norms, in the broadcast shape without `dim`.

    Raises:
        IndexError, RuntimeError: From a call, as `tritongrad.dist` does.

    Example:
        >>> tritongrad.nn.Dist(dim=1)(torch.tensor([[3.0, 4.0], [6.0, 8.0]]), torch.zeros(2))
        tensor([ 5., 10.])
    """

    def __init__(self, p: float = 2, *, dim: int | Sequence[int] | None = None, keepdim: bool = False) -> None:
        super().__init__(p=p, dim=dim, keepdim=keepdim)

    def forward(self, input: Tensor, other: Tensor) -> Tensor:
        return distances.dist(input, other, **self._keywords())


class CDist(_Stateless):
    """`tritongrad.cdist` as a Module: all distances between two sets of rows. A call takes ... x n x d and ... x m x d.

    Args:
        p: The order of the norm.
        compute_mode: Whether a matrix product may be used at `p=2`, as in `tritongrad.cdist`.
        squared: Whether to give sums of squares in place of distances. It needs `p=2`.

    Returns:
        From a call, the distances, ... x n x m.

    Raises:
        RuntimeError, ValueError: From a call, as `tritongrad.cdist` does.

    Example:
        >>> tritongrad.nn.CDist()(torch.zeros(1, 2), torch.tensor([[3.0, 4.0], [6.0, 8.0]]))
        tensor([[ 5., 10.]])
    """

    def __init__(
        self, p: float = 2.0, compute_mode: str = "use_mm_for_euclid_dist_if_necessary", *, squared: bool = False
    ) -> None:
        super().__init__(p=p, compute_mode=compute_mode, squared=squared)

    def forward(self, x1: Tensor, x2: Tensor) -> Tensor:
        return distances.cdist(x1, x2, **self._keywords())


class PDist(_Stateless):
    """`tritongrad.pdist` as a Module: the distance between each pair of rows. A call takes a tensor of n x d.

    Args:
        p: The order of the norm.
        squared: Whether to give sums of squares in place of distances. It needs `p=2`.

    Returns:
        From a call, the n (n - 1) / 2 distances above the diagonal, row by row.

    Raises:
        RuntimeError: From a call, as `tritongrad.pdist` does.

    Example:
        >>> tritongrad.nn.PDist(1)(torch.tensor([[3.0, 4.0], [6.0, 8.0]]))
        tensor([7.])
    """

    def __init__(self, p: float = 2.0, *, squared: bool = False) -> None:
        super().__init__(p=p, squared=squared)

    def forward(self, input: Tensor) -> Tensor:
        return distances.pdist(input, **self._keywords())


class KNN(_Stateless):
    """`tritongrad.knn` with fixed arguments. A call takes `x`, `y`, and any lengths or offsets.

    Args:
        k: How many neighbours each query gets.
        p: The order of the norm, as in `cdist`.
        squared: Whether to give sums of squares in place of distances. It needs `p=2`.
        radius: Only rows at this distance or nearer count.
        exclude_self: Whether row i of `y` is no neighbour of row i of `x`.

    Returns:
        From a call, the named tuple `(distances, indices)`, each ... x n x k.

    Raises:
        TypeError, RuntimeError: From a call, as `tritongrad.knn` does.

    Example:
        >>> x = torch.tensor([[0.0], [1.0], [3.0]])
        >>> tritongrad.nn.KNN(1, exclude_self=True)(x, x).indices.tolist()
        [[1], [0], [1]]
    """

    def __init__(
        self, k: int, p: float = 2.0, *, squared: bool = False, radius: float | None = None, exclude_self: bool = False
    ) -> None:
        super().__init__(k=k, p=p, squared=squared, radius=radius, exclude_self=exclude_self)

    def forward(
        self,
        x: Tensor,
        y: Tensor,
        x_lengths: Tensor | None = None,
        y_lengths: Tensor | None = None,
        *,
        x_offsets: Tensor | None = None,
        y_offsets: Tensor | None = None,
    ) -> Neighbours:
        return neighbours.knn(
            x, y, x_lengths=x_lengths, y_lengths=y_lengths, x_offsets=x_offsets, y_offsets=y_offsets, **self._keywords()
        )


class Chamfer(_Stateless):
    """`tritongrad.chamfer` with fixed arguments. A call takes `x`, `y`, and any lengths or offsets.

    Args:
        p: The order of the norm, as in `cdist`.
        squared: Whether to average sums of squares in place of distances. It needs `p=2`.

    Returns:
        From a call, one distance for each pair of clouds.

    Raises:
        TypeError, RuntimeError: From a call, as `tritongrad.chamfer` does.

    Example:
        >>> tritongrad.nn.Chamfer(squared=True)(torch.tensor([[0.0], [2.0]]), torch.tensor([[0.0]]))
        tensor(2.)
    """

    def __init__(self, p: float = 2.0, *, squared: bool = False) -> None:
        super().__init__(p=p, squared=squared)

    def forward(
        self,
        x: Tensor,
        y: Tensor,
        x_lengths: Tensor | None = None,
        y_lengths: Tensor | None = None,
        *,
        x_offsets: Tensor | None = None,
        y_offsets: Tensor | None = None,
    ) -> Tensor:
        return chamfer(
            x, y, x_lengths=x_lengths, y_lengths=y_lengths, x_offsets=x_offsets, y_offsets=y_offsets, **self._keywords()
        )


class FarthestPoints(_Stateless):
    """`tritongrad.farthest_points` with a fixed `k`. A call takes `x`, and any `lengths`, `offsets` or `start`.

    Args:
        k: How many rows to choose from each cloud.

    Returns:
        From a call, the int64 indices of the chosen rows, ... x k.

    Raises:
        TypeError, RuntimeError: From a call, as `tritongrad.farthest_points` does.

    Example:
        >>> tritongrad.nn.FarthestPoints(3)(torch.tensor([[0.0], [1.0], [4.0], [9.0]]), start=1)
        tensor([1, 3, 2])
    """

    def __init__(self, k: int) -> None:
        super().__init__(k=k)

    def forward(
        self, x: Tensor, lengths: Tensor | None = None, *, offsets: Tensor | None = None, start: int | Tensor = 0
    ) -> Tensor:
        return farthest_points(x, lengths=lengths, offsets=offsets, start=start, **self._keywords())
