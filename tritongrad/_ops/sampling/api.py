"""farthest_points and first_within. They give indices, so neither has a gradient or records a node."""

import math
from typing import Any

import torch
from torch import Tensor

from tritongrad._core import checks
from tritongrad._core.compiler import kernel_obstacle
from tritongrad._core.function import Function, tensors_in
from tritongrad._core.plan import Runnable, packing
from tritongrad._core.router import route
from tritongrad._core.specialization import Specialization
from tritongrad._ops.neighbours.query import MAX_ROWS
from tritongrad._ops.sampling import reference
from tritongrad._ops.sampling.arguments import farthest_error, within_error
from tritongrad._ops.sampling.batching import INDICES
from tritongrad._ops.sampling.reference import Ball, Selection


class _Indices(Function):
    """An op whose one result holds indices."""

    batching = INDICES

    @staticmethod
    def error(*args: Any) -> Exception | None:
        raise NotImplementedError

    @classmethod
    def reference(cls, *args: Any) -> Tensor:
        if error := cls.error(*args):
            raise error
        return cls.forward_in_torch(cls.settings_for(*args), *tensors_in(cls, args))[0]

    @classmethod
    def choose(cls, sized: bool, *args: Any) -> checks.Decision:
        if cls.error(*args):
            return "torch", "the arguments are not valid"
        k = args[cls.operands]
        for x in args[: cls.operands - cls.optional]:
            if obstacle := kernel_obstacle(x):
                return "torch", obstacle
            if max(math.prod(x.shape[:-1]), k) >= MAX_ROWS:
                return "torch", "no kernel for so many rows"
        if k == 0 or 0 in cls.shape(*args):
            return "torch", "the result is empty"
        return "triton", "torch has no such op"

    @staticmethod
    def shape(*args: Any) -> tuple[int, ...]:
        raise NotImplementedError

    @classmethod
    def run(cls, spec: Specialization, *operands: Tensor | None, **unused: Any) -> Tensor:
        return spec.forward(*[x for x in operands if x is not None])[0]

    @classmethod
    def keep_in_graphs(cls, parameters: str) -> None:
        """Let torch.compile call the op as a whole, on any device. It would unroll the reference's loop."""
        name = f"tritongrad::{cls.op_name}"
        torch.library.define(name, f"({parameters}) -> Tensor", tags=[torch.Tag.pt2_compliant_tag])
        torch.library.impl(name, "default", lambda *args: route(cls, args))
        torch.library.register_fake(name, lambda *args: args[0].new_empty(cls.shape(*args), dtype=torch.int64))
        op = getattr(torch.ops.tritongrad, cls.op_name).default

        def traced(*args: Any) -> Tensor:
            if error := cls.error(*args):
                raise error
            return op(*[each.detach() if isinstance(each, Tensor) else each for each in args])

        cls.traced = staticmethod(traced)


class Farthest(_Indices):
    """Its arguments are x, the lengths, the offsets, each cloud's start, k, and the start that all clouds share."""

    op_name, operands, optional = "farthest_points", 4, 3
    error = staticmethod(farthest_error)

    @staticmethod
    def shape(x: Tensor, lengths: Any, offsets: Any, starts: Any, k: int, start: int) -> tuple[int, ...]:
        return (*x.shape[:-2], k) if offsets is None else (offsets.shape[0] - 1, k)

    @classmethod
    def settings_for(cls, x: Tensor, lengths: Any, offsets: Any, starts: Any, k: int, start: int) -> Selection:
        return Selection(int(k), int(start) if starts is None else None, lengths is not None, offsets is not None)

    @classmethod
    def forward_in_torch(cls, selection: Selection, *operands: Tensor) -> list[Tensor]:
        return [reference.farthest(selection, *operands)]

    @classmethod
    def plan_forward(cls, selection: Selection, *operands: Tensor) -> Runnable:
        from tritongrad._ops.sampling.plan import plan_farthest

        return packing(plan_farthest(selection, *operands), operands, range(1, len(operands)))


class FirstWithin(_Indices):
    """Its arguments are x, y, the lengths of each, k and the radius."""

    op_name, operands, optional = "first_within", 4, 2
    error = staticmethod(within_error)

    @staticmethod
    def shape(x: Tensor, y: Tensor, x_lengths: Any, y_lengths: Any, k: int, radius: float) -> tuple[int, ...]:
        return *x.shape[:-1], k

    @classmethod
    def settings_for(cls, x: Tensor, y: Tensor, x_lengths: Any, y_lengths: Any, k: int, radius: float) -> Ball:
        return Ball(int(k), float(radius), x_lengths is not None, y_lengths is not None)

    @classmethod
    def forward_in_torch(cls, ball: Ball, *operands: Tensor) -> list[Tensor]:
        return [reference.within(ball, *operands)]

    @classmethod
    def plan_forward(cls, ball: Ball, *operands: Tensor) -> Runnable:
        from tritongrad._ops.sampling.plan import plan_within

        return packing(plan_within(ball, *operands), operands, range(2, len(operands)))


Farthest.keep_in_graphs("Tensor x, Tensor? lengths, Tensor? offsets, Tensor? starts, SymInt k, SymInt start")
FirstWithin.keep_in_graphs("Tensor x, Tensor y, Tensor? x_lengths, Tensor? y_lengths, SymInt k, float radius")


def farthest_points(
    x: Tensor, k: int, *, lengths: Tensor | None = None, offsets: Tensor | None = None, start: int | Tensor = 0
) -> Tensor:
    """Choose `k` rows of each cloud that are spread as evenly as greedy choice allows: farthest-point sampling.

    The first row is `start`. Each later one is the row farthest from the nearest of those before it. The lowest index
    wins a tie, and no row is chosen twice. Rows that hold a NaN or an infinity come after all others. The result is the
    same on every device, and has no gradient.

    Args:
        x: The clouds, ... x n x d, or n x d with `offsets`. Any floating-point dtype.
        k: How many rows to choose from each cloud. It may exceed n.
        lengths: For padded clouds, how many rows of each are real: integers with the shape of the batch dims.
            They are clamped to [0, n].
        offsets: For packed clouds, one integer more than there are clouds. Cloud i is the rows from `offsets[i]` up to
            `offsets[i + 1]`. They are clamped to [0, n], and one that falls counts as the one before it.
        start: The first row, counted within its cloud: a number, or integers with one for each cloud. One that lies
            outside its cloud is moved to the nearer end.

    Returns:
        The int64 indices in the order of choice, ... x k, with -1 once a cloud is used up. With `offsets` they are
        clouds x k, and count from the start of `x`.

    Raises:
        TypeError: If an argument has the wrong type.
        RuntimeError: If a shape, dtype or device does not fit, if `k` or a number for `start` is negative, or if both
            `lengths` and `offsets` are given.

    Example:
        >>> x = torch.tensor([[0.0], [1.0], [4.0], [9.0], [10.0]])
        >>> tritongrad.farthest_points(x, 3)
        tensor([0, 4, 2])
        >>> tritongrad.farthest_points(x, 3, offsets=torch.tensor([0, 3, 5]))
        tensor([[ 0,  2,  1],
                [ 3,  4, -1]])
    """
    starts, shared = (start, 0) if isinstance(start, Tensor) else (None, start)
    return route(Farthest, (x, lengths, offsets, starts, k, shared))


def first_within(
    x: Tensor, y: Tensor, k: int, radius: float, *, x_lengths: Tensor | None = None, y_lengths: Tensor | None = None
) -> Tensor:
    """For each row of `x`, the indices of the first `k` rows of `y` that lie strictly within `radius`, and then -1.

    This is the rule of PointNet++'s ball query. `x` and `y` have the same batch dims. The lengths are as in `knn`.
    """
    return route(FirstWithin, (x, y, x_lengths, y_lengths, k, radius))
