"""views."""

from typing import Any

from torch import Tensor

from tritongrad._core.checks import Decision
from tritongrad._ops.views.api.routing import route_view
from tritongrad._ops.views.api.single import SeparateViews
from tritongrad._ops.views.api.slicing import Index
from tritongrad._ops.views.plan import regions, rules


class Views(SeparateViews):
    """Many basic indices of one tensor, which may overlap, and share one gradient buffer."""

    op_name = "views"

    @staticmethod
    def apply(input: Tensor, *keys: Any) -> tuple[Tensor, ...]:
        return route_view(Views, (input, keys), True)

    @classmethod
    def reference(cls, x: Tensor, keys: tuple[Any, ...]) -> tuple[Tensor, ...]:
        return tuple([x[key] for key in keys])

    @classmethod
    def choose(cls, sized: bool, x: Tensor, keys: tuple[Any, ...]) -> Decision:
        decision = rules.choose_view(sized, x)
        if decision[0] != "torch" and (not keys or None in map(regions.basic_key, keys)):
            return "torch", "the keys are not all basic indices"
        return rules.TOO_FEW if decision[0] != "torch" and sized and len(keys) < rules.least_views(x) else decision

    @classmethod
    def take(cls, x: Tensor, keys: tuple[Any, ...]) -> Any:
        return cls.take_each(x, Index, [(key,) for key in keys])


def views(input: Tensor, *keys: Any) -> tuple[Tensor, ...]:
    """`input[key]` for each of several keys. The views may overlap, and backward builds one gradient for them all.

    Args:
        input: A tensor of any shape.
        *keys: One key for each view, as for `index`.

    Returns:
        A tuple with one view for each key. They may be written in place.

    Raises:
        IndexError, ValueError: As `input[key]` does.

    Example:
        >>> x = torch.zeros(2, 3, requires_grad=True)
        >>> row, right = tritongrad.views(x, 0, (..., slice(1, None)))
        >>> (row.sum() + right.sum()).backward()
        >>> x.grad.tolist()
        [[1.0, 2.0, 2.0], [0.0, 1.0, 1.0]]
    """
    return route_view(Views, (input, keys))
