"""knn and chamfer. Their plans import the kernels, and so Triton, on first use."""

import math
from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from tritongrad._core import checks
from tritongrad._core.compiled import kept_in_graphs
from tritongrad._core.compiler import kernel_obstacle
from tritongrad._core.function import Function, tensors_in
from tritongrad._core.plan import Runnable, packing
from tritongrad._core.router import any_dtensor, route
from tritongrad._core.specialization import Specialization
from tritongrad._ops.distances.api import is_exponent, is_plain_call
from tritongrad._ops.distances.reference.problem import batch_shape, cdist_dtype
from tritongrad._ops.neighbours.reference import Neighbours, Query, argument_error, gradients, nearest
from tritongrad._torch import context

MAX_K = 64
"""The largest k that the kernels serve. What a query keeps must fit in registers."""
_MAX_ROWS = 1 << 30
"""The kernels number rows in 32 bits."""


@kept_in_graphs
class KNN(Function):
    """The k rows of one tensor that are nearest each row of another, with no matrix of distances.

    Forward saves the operands, the indices and an unrounded copy of the distances.
    """

    op_name, operands, optional, Settings = "knn", 4, 2, Query

    @staticmethod
    def apply(
        x: Tensor,
        y: Tensor,
        k: int,
        p: float = 2.0,
        squared: bool = False,
        x_lengths: Tensor | None = None,
        y_lengths: Tensor | None = None,
    ) -> Neighbours:
        return route(KNN, (x, y, x_lengths, y_lengths, k, p, bool(squared)), True)

    @classmethod
    def reference(cls, *args: Any) -> Neighbours:
        if error := argument_error("knn", *args):
            raise error
        x, y, x_lengths, y_lengths, *options = args
        if y.shape[-2] == 0:  # a row of padding gives the gathers something to read
            args = x, pad(y, (0, 0, 0, 1)), x_lengths, torch.zeros_like(y_lengths), *options
        query, operands = cls.settings_for(*args), tensors_in(cls, args)
        if not is_plain_call(*operands):
            return Neighbours(*nearest(query, *operands, differentiable=True)[:2])
        # Our own node saves only the operands and the results.
        spec = Specialization(cls, query, any(query.wanted), kernels=False)
        return context.outside_transforms(cls.run, spec, *args[: cls.operands])

    @classmethod
    def choose(cls, sized: bool, x: Tensor, y: Tensor, *args: Any) -> checks.Decision:
        if obstacle := kernel_obstacle(x) or kernel_obstacle(y):
            return "torch", obstacle
        if argument_error("knn", x, y, *args):
            return "torch", "the arguments are not valid"
        if args[2] > MAX_K or not is_exponent(args[3]) or _too_many(x, y):
            return "torch", "no kernel for so many rows, or such a k or p"
        return checks.at_any_size(x, y)

    @classmethod
    def settings_for(
        cls, x: Tensor, y: Tensor, x_lengths: Any, y_lengths: Any, k: int, p: float, squared: bool
    ) -> Query:
        padded = x_lengths is not None, y_lengths is not None
        return Query(int(k), float(p), squared, cdist_dtype(x), *padded, checks.wanted(x, y))

    @classmethod
    def forward_in_torch(cls, query: Query, *operands: Tensor) -> list[Tensor]:
        return nearest(query, *operands)[: len(query.dtypes())]

    @classmethod
    def plan_forward(cls, query: Query, *operands: Tensor) -> Runnable:
        from tritongrad._ops.neighbours.plan import plan_forward

        return packing(plan_forward(query, *operands), operands, range(2, len(operands)))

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
    def empty_results(cls, query: Query, x: Tensor, y: Tensor, *lengths: Tensor) -> list[Tensor]:
        shape = *torch.broadcast_shapes(x.shape[:-2], y.shape[:-2]), x.shape[-2], query.k
        return [x.new_empty(shape, dtype=dtype) for dtype in query.dtypes()]

    @classmethod
    def empty_gradients(cls, query: Query, grad: Tensor, *saved: Tensor) -> list[Tensor]:
        return [each.new_empty(each.shape) for each in compress(saved[:2], query.wanted)]

    @classmethod
    def run(
        cls, spec: Specialization, x: Tensor, y: Tensor, x_lengths: Tensor | None, y_lengths: Tensor | None
    ) -> Neighbours:
        lengths = [each for each in (x_lengths, y_lengths) if each is not None]
        operands = _with_batches(x, x_lengths), _with_batches(y, y_lengths), *lengths
        return Neighbours(*(cls.apply_node(*operands, spec) if spec.differentiable else spec.forward(*operands))[:2])

    @staticmethod
    def forward(ctx: Any, *operands_and_spec: Any) -> Sequence[Tensor]:
        x, y, *lengths, spec = operands_and_spec
        distances, indices, unrounded = spec.forward(x, y, *lengths)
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


def _too_many(x: Tensor, y: Tensor) -> bool:
    return math.prod(batch_shape(x, y)) * max(x.shape[-2], y.shape[-2]) >= _MAX_ROWS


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
) -> Neighbours:
    """The distances and indices of the `k` rows of `y` nearest each row of `x`, nearest first. Batch dims broadcast.

    The lower index wins a tie, and NaN comes last. The lengths say how many rows of each batch are real. Where there is
    no neighbour, the distance is inf and the index -1. Without `y_lengths`, `k` may not exceed the rows of `y`.
    """
    return route(KNN, (x, y, x_lengths, y_lengths, k, p, bool(squared)))


def _mean_nearest(
    x: Tensor, y: Tensor, x_lengths: Tensor | None, y_lengths: Tensor | None, p: float, squared: bool
) -> Tensor:
    if x.shape[-2] == 0 or y.shape[-2] == 0:
        zeros = (x[..., :0, :].sum((-2, -1)) + y[..., :0, :].sum((-2, -1))).to(checks.precise(x.dtype))
        if x.shape[-2] == 0:
            return zeros
        return zeros + math.inf if x_lengths is None else zeros.masked_fill(x_lengths > 0, math.inf)
    distances, indices = knn(x, y, 1, p, squared=squared, x_lengths=x_lengths, y_lengths=y_lengths)
    real = checks.precise(distances.dtype)
    if x_lengths is None:
        return distances.sum((-2, -1), dtype=real) / x.shape[-2]
    count = x_lengths.long().clamp(0, x.shape[-2])
    mean = distances.masked_fill(indices < 0, 0).sum((-2, -1), dtype=real) / count.clamp(min=1)
    return mean if y_lengths is None else mean.masked_fill((count > 0) & (y_lengths <= 0), math.inf)


def chamfer(
    x: Tensor,
    y: Tensor,
    p: float = 2.0,
    *,
    squared: bool = False,
    x_lengths: Tensor | None = None,
    y_lengths: Tensor | None = None,
) -> Tensor:
    """For each batch, the mean distance from a row of `x` to its nearest in `y`, plus the same from `y` to `x`.

    The keywords are those of `knn`. Two clouds of length 0 are 0 apart, and one is inf from any other.
    """
    if error := argument_error("chamfer", x, y, x_lengths, y_lengths, 1, p, squared):
        raise error
    dtype = cdist_dtype(x)
    if dtype == torch.float16:  # too narrow for a distance whose mean fits, and for its share of the gradient
        x, y = x.float(), y.float()
    there = _mean_nearest(x, y, x_lengths, y_lengths, p, squared)
    back = _mean_nearest(y, x, y_lengths, x_lengths, p, squared)
    total = there + back
    if any_dtensor((total,)):
        total = total.clamp(min=0)  # only to finish a sum that is pending between the ranks, as `.item()` would not
    return total.to(dtype)
