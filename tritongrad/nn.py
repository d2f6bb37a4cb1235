"""Each op as a stateless Module.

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
    """`tritongrad.diagonal` with fixed arguments."""

    def __init__(self, offset: int = 0, dim1: int = 0, dim2: int = 1) -> None:
        super().__init__(offset=offset, dim1=dim1, dim2=dim2)

    def forward(self, input: Tensor) -> Tensor:
        return diagonals.diagonal(input, **self._keywords())


class Slice(_Stateless):
    """`tritongrad.slice` with fixed arguments."""

    def __init__(self, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> None:
        super().__init__(dim=dim, start=start, end=end, step=step)

    def forward(self, input: Tensor) -> Tensor:
        return slicing.slice(input, **self._keywords())


class Narrow(_Stateless):
    """`tritongrad.narrow` with fixed arguments."""

    def __init__(self, dim: int, start: int, length: int) -> None:
        super().__init__(dim=dim, start=start, length=length)

    def forward(self, input: Tensor) -> Tensor:
        return slicing.narrow(input, **self._keywords())


class Select(_Stateless):
    """`tritongrad.select` with fixed arguments."""

    def __init__(self, dim: int, index: int) -> None:
        super().__init__(dim=dim, index=index)

    def forward(self, input: Tensor) -> Tensor:
        return slicing.select(input, **self._keywords())


class Index(_Stateless):
    """`tritongrad.index` with fixed arguments."""

    def __init__(self, key: Any) -> None:
        super().__init__(key=key)

    def forward(self, input: Tensor) -> Tensor:
        return slicing.index(input, **self._keywords())


class Views(_Stateless):
    """`tritongrad.views` with fixed arguments."""

    def __init__(self, *keys: Any) -> None:
        super().__init__(keys=keys)

    def forward(self, input: Tensor) -> tuple[Tensor, ...]:
        return many.views(input, *self._keywords()["keys"])


class Split(_Stateless):
    """`tritongrad.split` with fixed arguments."""

    def __init__(self, split_size_or_sections: int | Sequence[int], dim: int = 0) -> None:
        super().__init__(split_size_or_sections=split_size_or_sections, dim=dim)

    def forward(self, input: Tensor) -> tuple[Tensor, ...]:
        return splitting.split(input, **self._keywords())


class SplitWithSizes(_Stateless):
    """`tritongrad.split_with_sizes` with fixed arguments."""

    def __init__(self, split_sizes: Sequence[int], dim: int = 0) -> None:
        super().__init__(split_sizes=split_sizes, dim=dim)

    def forward(self, input: Tensor) -> tuple[Tensor, ...]:
        return splitting.split_with_sizes(input, **self._keywords())


class Chunk(_Stateless):
    """`tritongrad.chunk` with fixed arguments."""

    def __init__(self, chunks: int, dim: int = 0) -> None:
        super().__init__(chunks=chunks, dim=dim)

    def forward(self, input: Tensor) -> tuple[Tensor, ...]:
        return splitting.chunk(input, **self._keywords())


class Unbind(_Stateless):
    """`tritongrad.unbind` with fixed arguments."""

    def __init__(self, dim: int = 0) -> None:
        super().__init__(dim=dim)

    def forward(self, input: Tensor) -> tuple[Tensor, ...]:
        return splitting.unbind(input, **self._keywords())


class TensorSplit(_Stateless):
    """`tritongrad.tensor_split` with fixed arguments."""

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
    """`tritongrad.cummax` with fixed arguments."""

    def forward(self, input: Tensor, resets: Tensor | None = None) -> Any:
        return extrema.cummax(input, resets=resets, **self._keywords())


class CumMin(_Extremum):
    """`tritongrad.cummin` with fixed arguments."""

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
    """`tritongrad.cumsum` with fixed arguments."""

    def forward(self, input: Tensor, resets: Tensor | None = None) -> Tensor:
        return cumulative.cumsum(input, resets=resets, **self._keywords())


class CumProd(_Accumulation):
    """`tritongrad.cumprod` with fixed arguments."""

    def forward(self, input: Tensor, resets: Tensor | None = None) -> Tensor:
        return cumulative.cumprod(input, resets=resets, **self._keywords())


class LogCumSumExp(_Stateless):
    """`tritongrad.logcumsumexp` with fixed arguments."""

    def __init__(self, dim: int, *, reverse: bool = False, exclusive: bool = False, keep_shards: bool = False) -> None:
        super().__init__(dim=dim, reverse=reverse, exclusive=exclusive, keep_shards=keep_shards)

    def forward(self, input: Tensor, resets: Tensor | None = None) -> Tensor:
        return cumulative.logcumsumexp(input, resets=resets, **self._keywords())


class LinearScan(_Stateless):
    """`tritongrad.linear_scan` with fixed arguments."""

    def __init__(self, dim: int, *, reverse: bool = False, return_last_state: bool = False) -> None:
        super().__init__(dim=dim, reverse=reverse, return_last_state=return_last_state)

    def forward(
        self, a: Tensor | complex, b: Tensor, initial: Tensor | complex | None = None, resets: Tensor | None = None
    ) -> Any:
        return linear.linear_scan(a, b, initial=initial, resets=resets, **self._keywords())


class SelectiveScan(_Stateless):
    """`tritongrad.selective_scan` with fixed arguments."""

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
    """`tritongrad.dist` with fixed arguments."""

    def __init__(self, p: float = 2, *, dim: int | Sequence[int] | None = None, keepdim: bool = False) -> None:
        super().__init__(p=p, dim=dim, keepdim=keepdim)

    def forward(self, input: Tensor, other: Tensor) -> Tensor:
        return distances.dist(input, other, **self._keywords())


class CDist(_Stateless):
    """`tritongrad.cdist` with fixed arguments."""

    def __init__(
        self, p: float = 2.0, compute_mode: str = "use_mm_for_euclid_dist_if_necessary", *, squared: bool = False
    ) -> None:
        super().__init__(p=p, compute_mode=compute_mode, squared=squared)

    def forward(self, x1: Tensor, x2: Tensor) -> Tensor:
        return distances.cdist(x1, x2, **self._keywords())


class PDist(_Stateless):
    """`tritongrad.pdist` with fixed arguments."""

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
