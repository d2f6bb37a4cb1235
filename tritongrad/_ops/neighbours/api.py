"""knn. Its plans import the kernels, and so Triton, on first use."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from tritongrad._core import checks, transforms
from tritongrad._core.compiled import kept_in_graphs
from tritongrad._core.compiler import kernel_obstacle
from tritongrad._core.function import Function, tensors_in
from tritongrad._core.plan import Runnable, packing
from tritongrad._core.router import route
from tritongrad._core.specialization import Specialization
from tritongrad._ops.distances.api import is_exponent, is_plain_call
from tritongrad._ops.distances.reference.problem import batch_shape, cdist_dtype
from tritongrad._ops.neighbours.arguments import knn_error
from tritongrad._ops.neighbours.batching import NEIGHBOURS
from tritongrad._ops.neighbours.query import NO_RADIUS, Query, too_many
from tritongrad._ops.neighbours.reference import Neighbours, gradients, nearest
from tritongrad._torch import context

MAX_K = 1024
"""The largest k that the kernels serve. What a query keeps must fit in registers."""


@kept_in_graphs
class KNN(Function):
    """The k rows of one tensor that are nearest each row of another, with no matrix of distances.

    Forward saves the operands, the indices and an unrounded copy of the distances.
    """

    op_name, operands, optional, Settings = "knn", 6, 4, Query
    batching = NEIGHBOURS

    @staticmethod
    def apply(
        x: Tensor,
        y: Tensor,
        k: int,
        p: float = 2.0,
        squared: bool = False,
        x_lengths: Tensor | None = None,
        y_lengths: Tensor | None = None,
        x_offsets: Tensor | None = None,
        y_offsets: Tensor | None = None,
        radius: float | None = None,
        exclude_self: bool = False,
    ) -> Neighbours:
        operands = x, y, x_lengths, y_lengths, x_offsets, y_offsets
        return route(KNN, (*operands, k, p, bool(squared), radius, bool(exclude_self)), True)

    @classmethod
    def reference(cls, *args: Any) -> Neighbours:
        if error := knn_error(*args):
            raise error
        if args[1].shape[-2] == 0:
            args = _with_a_row_of_padding(*args)
        query, operands = cls.settings_for(*args), tensors_in(cls, args)
        if transforms.serves(*operands):
            return cls.run(transforms.Transformed(cls, query, kernels=False), *args[: cls.operands])
        if not is_plain_call(*operands):
            return Neighbours(*nearest(query, *operands, differentiable=True)[:2])
        # Our own node saves only the operands and the results.
        spec = Specialization(cls, query, any(query.wanted), kernels=False)
        return context.outside_transforms(cls.run, spec, *args[: cls.operands])

    @classmethod
    def choose(cls, sized: bool, x: Tensor, y: Tensor, *args: Any) -> checks.Decision:
        if obstacle := kernel_obstacle(x) or kernel_obstacle(y):
            return "torch", obstacle
        if knn_error(x, y, *args):
            return "torch", "the arguments are not valid"
        k, p = args[4:6]
        if k > MAX_K or not is_exponent(p) or too_many(x, y):
            return "torch", "no kernel for so many rows, or such a k or p"
        return checks.at_any_size(x, y)

    @classmethod
    def settings_for(cls, *args: Any) -> Query:
        x, y, x_lengths, y_lengths, x_offsets, _, k, p, squared, radius, exclude_self = args
        return Query(
            k=int(k),
            p=float(p),
            squared=squared,
            dtype=cdist_dtype(x),
            x_padded=x_lengths is not None,
            y_padded=y_lengths is not None,
            wanted=checks.wanted(x, y),
            packed=x_offsets is not None,
            exclude_self=exclude_self,
            radius=NO_RADIUS if radius is None else float(radius),
        )

    @classmethod
    def forward_in_torch(cls, query: Query, *operands: Tensor) -> list[Tensor]:
        return nearest(query, *operands)[: len(query.dtypes())]

    @classmethod
    def plan_forward(cls, query: Query, *operands: Tensor) -> Runnable:
        from tritongrad._ops.neighbours.plan import plan_forward
        from tritongrad._ops.neighbours.spatial import is_spatial, plan_spatial

        planner = plan_spatial if is_spatial(query, *operands) else plan_forward
        return packing(planner(query, *operands), operands, range(2, len(operands)))

    @classmethod
    def plan_backward(cls, query: Query, grad: Tensor, x: Tensor, y: Tensor, *results: Tensor) -> Runnable:
        from tritongrad._ops.neighbours.plan import plan_backward

        # A compiled graph has no note of what was saved, so that must agree with the incoming gradient.
        shape, saved = (*batch_shape(x, y), x.shape[-2], query.k), [(each.shape, each.dtype) for each in results]
        fits = grad.shape == shape and saved == [(shape, query.problem.real), (shape, torch.int64)]
        if not fits or x.shape[-1] != y.shape[-1] or any(each.device != grad.device for each in (x, y, *results)):
            raise RuntimeError("a tensor that was saved for backward came back with another shape, dtype or device")
        return packing(plan_backward(query, grad, x, y, *results), (grad, x, y, *results), (0, 3, 4))

    @classmethod
    def backward_in_torch(cls, query: Query, grad: Tensor, x: Tensor, y: Tensor, *results: Tensor) -> list[Tensor]:
        return list(compress(gradients(query, grad, x, y, results[1]), query.wanted))

    @classmethod
    def empty_results(cls, query: Query, x: Tensor, y: Tensor, *extents: Tensor) -> list[Tensor]:
        shape = *torch.broadcast_shapes(x.shape[:-2], y.shape[:-2]), x.shape[-2], query.k
        return [x.new_empty(shape, dtype=dtype) for dtype in query.dtypes()]

    @classmethod
    def empty_gradients(cls, query: Query, grad: Tensor, *saved: Tensor) -> list[Tensor]:
        return [each.new_empty(each.shape) for each in compress(saved[:2], query.wanted)]

    @classmethod
    def run(cls, spec: Specialization, x: Tensor, y: Tensor, *extents: Tensor | None) -> Neighbours:
        given = [each for each in extents if each is not None]
        operands = _with_batches(x, extents[0]), _with_batches(y, extents[1]), *given
        return Neighbours(*(cls.apply_node(*operands, spec) if spec.differentiable else spec.forward(*operands))[:2])

    @staticmethod
    def forward(ctx: Any, *operands_and_spec: Any) -> Sequence[Tensor]:
        x, y, *extents, spec = operands_and_spec
        distances, indices, unrounded = spec.forward(x, y, *extents)
        spec.save(ctx, x, y, unrounded, indices)
        return distances, indices

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, unused: None) -> tuple[Tensor | None, ...]:
        spec, query, (x, y, distances, indices) = ctx.spec, ctx.spec.settings, ctx.saved_tensors
        if grad is None:
            return (None,) * 5
        if indices.dtype != torch.int64:  # as a float, one may have been rounded to another
            raise RuntimeError(f"the indices that were saved for backward came back as {indices.dtype}")
        if query.p == 0:
            results = [torch.zeros_like(x), torch.zeros_like(y)]
        elif not (results := spec.backward(grad, x, y, distances, indices)):
            results = KNN.backward_in_torch(query, grad, x, y, distances, indices)
        return results[0] if query.wanted[0] else None, results[-1] if query.wanted[1] else None, None, None, None


def _with_a_row_of_padding(
    x: Tensor, y: Tensor, x_lengths: Any, y_lengths: Any, x_offsets: Any, y_offsets: Any, *options: Any
) -> tuple[Any, ...]:
    """The arguments for a `y` with no rows, so that the gathers have something to read."""
    if y_offsets is None:
        y_lengths = y.new_zeros(y.shape[:-2] if y_lengths is None else y_lengths.shape, dtype=torch.int64)
    else:
        y_offsets = torch.zeros_like(y_offsets)
    return x, pad(y, (0, 0, 0, 1)), x_lengths, y_lengths, x_offsets, y_offsets, *options


def _with_batches(rows: Tensor, lengths: Tensor | None) -> Tensor:
    """Rows that all batches share may still have a length in each."""
    return rows if lengths is None or lengths.shape == rows.shape[:-2] else rows.expand(*lengths.shape, -1, -1)


def knn(
    x: Tensor,
    y: Tensor,
    k: int,
    p: float = 2.0,
    *,
    squared: bool = False,
    x_lengths: Tensor | None = None,
    y_lengths: Tensor | None = None,
    x_offsets: Tensor | None = None,
    y_offsets: Tensor | None = None,
    radius: float | None = None,
    exclude_self: bool = False,
) -> Neighbours:
    """The distances and indices of the `k` rows of `y` nearest each row of `x`, with no matrix of distances.

    The lower index wins a tie, and NaN comes last. Both operands get a gradient.

    Args:
        x: The queries, ... x n x d, or n x d with offsets.
        y: The rows among which to search, ... x m x d, or m x d with offsets. The batch dims broadcast.
        k: How many neighbours each query gets. It may exceed the rows only with `y_lengths`, offsets or a radius.
        p: The order of the norm, as in `cdist`.
        squared: Whether to give sums of squares in place of distances. It needs `p=2`.
        x_lengths: For padded clouds, how many rows of each batch of `x` are real. These are integers of the batches'
            shape, and are clamped to the rows that there are.
        y_lengths: The same for `y`.
        x_offsets: For packed clouds, clouds + 1 integers: cloud i is the rows of `x` from `x_offsets[i]` up to
            `x_offsets[i + 1]`. Each is clamped to the rows, and raised to the largest before it.
        y_offsets: The same for `y`. A query of cloud i searches only cloud i of `y`.
        radius: Only rows at this distance or nearer count. It is a distance, also with `squared=True`.
        exclude_self: Whether row i of `y` is no neighbour of row i of `x`. An equal row with another index still is.

    Returns:
        The named tuple `(distances, indices)`, each ... x n x k and nearest first. The indices are int64, and count
        from the start of `y` for packed clouds. Where there is no neighbour, the distance is inf and the index -1.

    Raises:
        TypeError: An argument has the wrong type.
        RuntimeError: The shapes, dtypes or devices do not agree, `k` is out of range, or `p` or `radius` is negative.

    Example:
        >>> x = torch.tensor([[0.0], [1.0], [3.0], [3.5]])
        >>> distances, indices = tritongrad.knn(x, x, 2, radius=2, exclude_self=True)
        >>> indices.tolist()
        [[1, -1], [0, 2], [3, 1], [2, -1]]
        >>> offsets = torch.tensor([0, 3, 4])
        >>> tritongrad.knn(x, x, 1, x_offsets=offsets, y_offsets=offsets, exclude_self=True).distances.flatten()
        tensor([1., 1., 2., inf])
    """
    return route(
        KNN, (x, y, x_lengths, y_lengths, x_offsets, y_offsets, k, p, bool(squared), radius, bool(exclude_self))
    )
