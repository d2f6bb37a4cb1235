"""What autograd records about views and writes in place."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tritongrad._torch.probe import probe

_autograd: Any = getattr(torch._C, "_autograd", None)
_WRITABLE, _PROTECTED = (
    getattr(getattr(_autograd, "CreationMeta", None), name, None) for name in ("DEFAULT", "MULTI_OUTPUT_NODE")
)

version: Callable[[Tensor], int] = operator.attrgetter("_version")
base: Callable[[Tensor], Tensor | None] = operator.attrgetter("_base")


def is_idle(leaf: Any) -> bool:
    """Whether no graph and no view holds this leaf."""
    return leaf._use_count() == 1


def writable(x: Tensor) -> bool | None:
    """Whether a new view of `x` may be written in place. None where only torch's own view op records it rightly."""
    rights = _WRITABLE if x._base is None else _autograd._get_creation_meta(x)
    return True if rights == _WRITABLE else False if rights == _PROTECTED else None


def grant(views: Sequence[Tensor], writable: bool) -> None:
    """Let a Function's views be written in place, which they refuse, or make them refuse in the words of `split`."""
    for view in views:
        _autograd._set_creation_meta(view, _WRITABLE if writable else _PROTECTED)


class _Head(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x[:1]


@probe("views use the torch ops")
def can_view() -> bool:
    leaf = torch.ones(2, requires_grad=True)
    idle, x = is_idle(leaf), leaf * 1
    view = _Head.apply(x)
    grant([view], True)
    view.mul_(3)
    with torch.no_grad():
        blind = x[:1]
    grant([view], False)
    inherited = list(map(writable, (x[:1], view, x.unbind()[0], blind))) == [True, False, False, None]
    written = type(x.grad_fn).__name__ == "CopySlices" and version(x) == 1 and base(view) is x
    return inherited and written and idle and not is_idle(leaf)
