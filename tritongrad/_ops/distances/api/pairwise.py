"""cdist and pdist. Inductor has no lowering of its own for them, and torch's backward holds an n x m x d buffer."""

from typing import Any

import torch
from torch import Tensor

from tritongrad._core import checks
from tritongrad._core.arguments import numpy_keywords
from tritongrad._core.checks import FLOATS
from tritongrad._core.compiled import kept_in_graphs
from tritongrad._core.compiler import kernel_obstacle
from tritongrad._core.layout import broadcast
from tritongrad._core.router import route
from tritongrad._core.specialization import Specialization
from tritongrad._ops.distances.api.function import Norm, are_strided, is_exponent, is_plain_call, wants_stock
from tritongrad._ops.distances.reference import formulas, traceable
from tritongrad._ops.distances.reference.problem import Problem, cdist_dtype

_IF_NECESSARY = "use_mm_for_euclid_dist_if_necessary"
_ALWAYS = "use_mm_for_euclid_dist"
_NEVER = "donot_use_mm_for_euclid_dist"
_HALVES = (torch.float16, torch.bfloat16)


@kept_in_graphs
class CDist(Norm):
    """The p-norm distance from each row of one tensor to each row of another."""

    op_name = "cdist"

    @staticmethod
    def apply(
        x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = _IF_NECESSARY, squared: bool = False
    ) -> Tensor:
        return route(CDist, (x1, x2, p, compute_mode, bool(squared)), True)

    @classmethod
    def reference(cls, a: Tensor, b: Tensor, p: float, mode: str, squared: bool) -> Tensor:
        if wants_stock() or not are_strided(a, b) or cls._refusal(a, b, p, mode, squared):
            return cls._stock(a, b, p, mode, squared)
        problem = cls.settings_for(a, b, p, mode, squared)
        return cls.without_kernels(problem, a, b) if is_plain_call(a, b) else traceable.distances(problem, a, b)

    @classmethod
    def _stock(cls, a: Tensor, b: Tensor, p: float, mode: str, squared: bool) -> Tensor:
        if squared:
            _check_squared("cdist", p)
            if mode == _ALWAYS:
                return torch.cdist(a, b, p, mode).square()
            dtype = cls._stock(_no_rows(a), _no_rows(b), p, mode, False).dtype
            return traceable.squares(a, b).to(dtype)
        # Only torch's matrix product takes half types.
        if _is_half(a) and _is_half(b) and a.dtype == b.dtype and not _torch_multiplies(a, b, p, mode):
            result = torch.cdist(a.float(), b.float(), p, mode)
            return result if torch.is_autocast_enabled("cuda" if a.is_cuda else "cpu") else result.to(a.dtype)
        return torch.cdist(a, b, p, mode)

    @staticmethod
    def _refusal(a: Tensor, b: Tensor, p: Any, mode: Any, squared: bool) -> str | None:
        """Why this call is torch's own, whatever the device."""
        if a.dtype not in FLOATS or b.dtype not in FLOATS:
            return f"no kernel for {b.dtype if a.dtype in FLOATS else a.dtype}"
        if a.device != b.device or cdist_dtype(a) != cdist_dtype(b):
            return "the operands differ in dtype or device"
        if min(a.ndim, b.ndim) < 2 or a.shape[-1] != b.shape[-1] or a.numel() == 0 or b.numel() == 0:
            return "the operands are not rows of one length"
        if broadcast(a.shape[:-2], b.shape[:-2]) is None:
            return "the batches do not broadcast"
        if not (_is_valid(p, squared) and mode in (_IF_NECESSARY, _ALWAYS, _NEVER)):
            return "p or compute_mode is not valid"
        return "torch's matrix product is asked for" if p == 2 and mode == _ALWAYS else None

    @classmethod
    def choose(cls, sized: bool, a: Tensor, b: Tensor, p: Any, mode: Any, squared: bool) -> checks.Decision:
        reason = kernel_obstacle(a) or cls._refusal(a, b, p, mode, squared)
        return ("torch", reason) if reason else checks.at_any_size(a, b)

    @classmethod
    def settings_for(cls, a: Tensor, b: Tensor, p: float, mode: str, squared: bool) -> Problem:
        dtype, wanted = cdist_dtype(a), checks.wanted(a, b)
        return Problem(float(p), dtype, wanted, pairs=True, squared=squared, products=mode != _NEVER)


@kept_in_graphs
class PDist(Norm):
    """The p-norm distance between each pair of rows of one tensor: the upper triangle of `CDist` against itself."""

    op_name, operands = "pdist", 1

    @staticmethod
    def apply(input: Tensor, p: float = 2.0, squared: bool = False) -> Tensor:
        return route(PDist, (input, p, bool(squared)), True)

    @classmethod
    def reference(cls, x: Tensor, p: float, squared: bool) -> Tensor:
        if wants_stock() or not are_strided(x) or cls._refusal(x, p, squared):
            return cls._stock(x, p, squared)
        problem = cls.settings_for(x, p, squared)
        return cls.without_kernels(problem, x) if is_plain_call(x) else traceable.distances(problem, x, x)

    @classmethod
    def _stock(cls, x: Tensor, p: float, squared: bool) -> Tensor:
        if squared:
            _check_squared("pdist", p)
            dtype = cls._stock(_no_rows(x), p, False).dtype
            return formulas.triangle_of(traceable.squares(x, x)).to(dtype)
        if _is_half(x):
            return cls._stock(x.float(), p, False).to(checks.autocast_result(x, x.dtype))
        if isinstance(x, Tensor) and x.ndim == 2 and x.size(0) == 0:
            # One row has no pairs either, and torch's backward crashes on none.
            x = torch.cat([x, x.new_zeros(1, x.size(1))])
        return torch.pdist(x, p)

    @staticmethod
    def _refusal(x: Tensor, p: Any, squared: bool) -> str | None:
        if x.dtype not in FLOATS:
            return f"no kernel for {x.dtype}"
        if x.ndim != 2 or x.shape[0] < 2 or x.shape[1] == 0:
            return "the input is not two rows or more"
        return None if _is_valid(p, squared) else "p is not valid"

    @classmethod
    def choose(cls, sized: bool, x: Tensor, p: Any, squared: bool) -> checks.Decision:
        reason = kernel_obstacle(x) or cls._refusal(x, p, squared)
        return ("torch", reason) if reason else checks.at_any_size(x)

    @classmethod
    def settings_for(cls, x: Tensor, p: float, squared: bool) -> Problem:
        gradients = checks.needs_grad(x), False  # each row meets all the others, so the first is the whole of it
        return Problem(
            float(p),
            checks.autocast_result(x, x.dtype),
            gradients,
            pairs=True,
            triangle=True,
            squared=squared,
            products=True,
        )

    @classmethod
    def run(cls, spec: Specialization, x: Tensor) -> Tensor:
        return (cls.apply_node(x, None, spec) if spec.differentiable else spec.forward(x, x))[0]


def _torch_multiplies(a: Tensor, b: Tensor, p: float, mode: str) -> bool:
    return p == 2 and (mode == _ALWAYS or (mode == _IF_NECESSARY and (a.shape[-2] > 25 or b.shape[-2] > 25)))


def _is_valid(p: Any, squared: bool) -> bool:
    return is_exponent(p) and (p == 2 if squared else p >= 0)


def _check_squared(op: str, p: Any) -> None:
    if p != 2:
        raise RuntimeError(f"{op}(): squared=True needs p=2, but p is {p}")


def _no_rows(x: Any) -> Any:
    """On which torch checks the arguments and picks the dtype, at no cost."""
    return x.detach()[..., :0, :] if isinstance(x, Tensor) and x.ndim >= 2 else x


def _is_half(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dtype in _HALVES and x.ndim >= 2


def cdist(
    x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = _IF_NECESSARY, *, squared: bool = False
) -> Tensor:
    """`torch.cdist`: the p-norm distance from each row of `x1` to each row of `x2`. Batch dims broadcast.

    With `squared`, p must be 2, and the result is the sum of squares.
    """
    return route(CDist, (x1, x2, p, compute_mode, bool(squared)))


@numpy_keywords
def pdist(input: Tensor, p: float = 2.0, *, squared: bool = False) -> Tensor:
    """`torch.pdist`: the p-norm distance between each pair of rows, as the upper triangle, row by row.

    With `squared`, p must be 2, and the result is the sum of squares.
    """
    return route(PDist, (input, p, bool(squared)))
