"""dist, cdist and pdist, and pairwise_distance for the switch. Their plans import Triton on first use."""

import math
from collections.abc import Callable, Sequence
from itertools import compress
from numbers import Real
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from tritongrad._core import checks, compiler, modes, transforms
from tritongrad._core.arguments import is_dim, is_int, numpy_keywords
from tritongrad._core.checks import FLOATS
from tritongrad._core.compiled import kept_in_graphs
from tritongrad._core.compiler import KernelFailure, kernel_obstacle
from tritongrad._core.function import Function
from tritongrad._core.layout import Ints, broadcast
from tritongrad._core.plan import DTYPES, Runnable, packing
from tritongrad._core.router import any_dtensor, obstacle_in, route
from tritongrad._core.specialization import Specialization
from tritongrad._ops.distances.batching import NORM
from tritongrad._ops.distances.plan.tiling import uses_tensor_cores
from tritongrad._ops.distances.reference import blocks, formulas, host_direct, traceable
from tritongrad._ops.distances.reference.problem import DIRECT, Problem, cdist_dtype
from tritongrad._torch import context

Dims = int | Sequence[int] | None
_IF_NECESSARY = "use_mm_for_euclid_dist_if_necessary"
_ALWAYS = "use_mm_for_euclid_dist"


def is_exponent(p: Any) -> bool:
    """Whether `p` is a number that stays itself in fp32."""
    return (type(p) in (int, float) or isinstance(p, Real)) and (p == 0 or 1e-30 < abs(p) < 1e30 or abs(p) == math.inf)


def is_plain_call(*operands: Tensor) -> bool:
    """Whether an autograd node of ours can take these operands. Otherwise autograd must follow our torch ops."""
    return not is_compiling() and not obstacle_in(operands)


def _routing_is_never() -> bool:
    """An eager checkpoint must save the same tensors under any routing. A compiled one follows the default routing."""
    if modes.hooked:
        return is_dynamo_compiling() and modes.DEFAULT == "never"
    return modes.current.mode == "never"


def _are_strided(*operands: Any) -> bool:
    return all(isinstance(x, Tensor) and x.layout == torch.strided and not x.is_nested for x in operands)


class Norm(Function):
    """The p-norm of a broadcast difference, over the dims that a `Problem` names. Nothing of that shape is stored.

    Forward saves the operands, the unrounded norm and, where ties share the gradient, their number.
    """

    operands, Settings, batching = 2, Problem, NORM
    torch_op: ClassVar[Callable[..., Tensor]]
    """(*args): torch's own op, with its errors, its overflow and its cancellation."""
    unsupported: ClassVar[Callable[..., str | None]]
    """(*args): why the call must go to `torch_op`, whatever the device."""

    @classmethod
    def reference(cls, *args: Any) -> Any:
        """Where no kernel runs, torch ops give results that are as accurate as the kernels'."""
        operands = args[: cls.operands]
        if _routing_is_never() or not _are_strided(*operands) or cls.unsupported(*args):
            return cls.torch_op(*args)
        problem, a, b = cls.settings_for(*args), operands[0], operands[-1]
        if transforms.serves(*operands) and (problem.pairs or _have_terms(a, b)):
            return cls.run(transforms.Transformed(cls, problem, kernels=False), *operands)
        if not is_plain_call(*operands):
            return (traceable.pairwise if problem.pairs else traceable.dist)(problem, a, b)
        if not (problem.pairs or _have_terms(a, b)):
            return cls.torch_op(*args)
        # This node saves what the kernels' does, so a checkpoint may recompute either with the other.
        spec = Specialization(cls, problem, any(problem.wanted), kernels=False)
        return context.outside_transforms(cls.run, spec, *operands)

    @classmethod
    def plan_forward(cls, problem: Problem, a: Tensor, b: Tensor) -> Runnable:
        _require_kernels(a)
        from tritongrad._ops.distances.plan import direct, tensor_cores

        return (tensor_cores if uses_tensor_cores(problem, a, b) else direct).plan_forward(problem, a, b)

    @classmethod
    def plan_backward(cls, problem: Problem, grad: Tensor, *saved: Tensor) -> Runnable:
        _check_saved(problem, grad, *saved)
        _require_kernels(grad)
        from tritongrad._ops.distances.plan import direct, tensor_cores

        plan = (tensor_cores if uses_tensor_cores(problem, *saved[:2]) else direct).plan_backward(problem, grad, *saved)
        # A saved-tensor hook may hand the norms back in any layout.
        return packing(plan, (grad, *saved), range(3, len(saved) + 1))

    forward_in_torch = staticmethod(blocks.forward)

    @classmethod
    def backward_in_torch(cls, problem: Problem, grad: Tensor, *saved: Tensor) -> list[Tensor]:
        a, b = problem.as_saved(*saved[:2])
        # A saved-tensor hook may have rounded these, and then the norms are no longer those of the operands.
        intact = problem.pairs and a.dtype == b.dtype == problem.dtype and saved[2].dtype == problem.real
        if intact and not torch.is_grad_enabled() and host_direct.suits(problem, a, b, grad):
            return host_direct.gradients(problem, grad, a, b, saved[2])
        return list(compress(blocks.gradients(problem, grad, a, b), problem.wanted))

    @classmethod
    def empty_results(cls, problem: Problem, a: Tensor, b: Tensor) -> list[Tensor]:
        shape = problem.result_shape(torch.broadcast_shapes(*(x.shape for x in problem.aligned(a, b))))
        return [a.new_empty(shape, dtype=dtype) for dtype in problem.result_dtypes() if dtype]

    @classmethod
    def empty_gradients(cls, problem: Problem, grad: Tensor, *saved: Tensor) -> list[Tensor]:
        return [torch.empty_like(x) for x in compress(problem.as_saved(*saved[:2]), problem.wanted)]

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor | None, spec: Specialization) -> Sequence[Tensor]:
        b = a if b is None else b
        problem, results = spec.settings, spec.forward(a, b)
        spec.save(ctx, *problem.as_saved(a, b), *results[-1 - problem.shares_ties :])
        return (results[0],)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        spec, problem, saved = ctx.spec, ctx.spec.settings, ctx.saved_tensors
        if grad is None or (problem.p == 0 and not problem.pairs):  # as in torch, where only pairs get zeros
            return None, None, None
        if problem.p == 0:
            results = [torch.zeros_like(x) for x in saved[:2]]
        else:
            results = spec.backward(grad, *saved) or Norm.backward_in_torch(problem, grad, *saved)
        return results[0] if problem.wanted[0] else None, results[-1] if problem.wanted[1] else None, None


def _require_kernels(x: Tensor) -> None:
    """A compiled graph keeps its opaque op on a device without kernels, where that op then runs torch's ops."""
    if not compiler.has_kernels(x.device):
        raise KernelFailure(f"no kernels for {x.device.type}")


def _check_saved(problem: Problem, grad: Tensor, first: Tensor, second: Tensor, *norms: Tensor) -> None:
    """Neither a compiled graph nor a shard has a note of what was saved, so it must agree with the gradient."""
    shape = broadcast(*problem.aligned_dims(*problem.as_saved(first.shape, second.shape)))
    if (
        shape is None
        or problem.result_shape(shape) != grad.shape
        or (problem.pairs and first.shape[-1] != second.shape[-1])
        or any(x.device != grad.device for x in (first, second, *norms))
        or any(x.shape != grad.shape or x.dtype != problem.real for x in norms)
    ):
        raise RuntimeError("a tensor that was saved for backward came back with another shape, dtype or device")


class Dist(Norm):
    """The p-norm of the difference of two tensors that broadcast, over all of their dims or some."""

    op_name = "dist"

    @staticmethod
    def apply(input: Tensor, other: Tensor, p: float = 2, dim: Dims = None, keepdim: bool = False) -> Tensor:
        return route(Dist, (input, other, p, dim, keepdim), True)

    @staticmethod
    def torch_op(a: Any, b: Any, p: Any, dim: Any, keepdim: Any) -> Tensor:
        """With `dim` or `keepdim`, it is the norm of a difference, for which half types are widened."""
        if dim is None and keepdim is False:
            return torch.dist(a, b, p)
        if not _are_strided(a, b) or _result_dtype(a, b) not in FLOATS or torch.bool in (a.dtype, b.dtype):
            return torch.linalg.vector_norm(torch.sub(a, b), p, dim, keepdim)
        # torch traces the norm of an empty tensor only if the dims are a sequence, and none is negative.
        dim = dim if dim is None else _reduced(dim, max(a.ndim, b.ndim)) or dim
        dtype = checks.autocast_result(a if a.is_cuda else b, _result_dtype(a, b))
        real = checks.precise(dtype)
        return torch.linalg.vector_norm(a.to(real) - b.to(real), p, dim, keepdim).to(dtype)

    @staticmethod
    def unsupported(a: Tensor, b: Tensor, p: Any, dim: Any, keepdim: Any) -> str | None:
        if a.device != b.device and not (_is_host_scalar(a, b) or _is_host_scalar(b, a)):
            return "the operands are on different devices"
        for x in (a, b):
            if x.dtype not in DTYPES or x.dtype == torch.bool or not (a.is_floating_point() or b.is_floating_point()):
                return f"no kernel for {x.dtype}"
        if not is_exponent(p) or type(keepdim) is not bool or _reduced(dim, max(a.ndim, b.ndim)) is None:
            return "p, dim or keepdim is not plain"
        return None

    @staticmethod
    def traced(a: Tensor, b: Tensor, p: float, dim: Dims, keepdim: bool) -> Tensor:
        """Inductor fuses a norm with its neighbours where that takes one pass. The others keep our kernels.

        So does p = 2 with a gradient, for which Inductor would save a mask of the broadcast shape.
        """
        fuses = not is_exponent(p) or a.device != b.device or p in (0, 1, math.inf, -math.inf)
        fuses = fuses or (p == 2 and not checks.needs_grad(a, b))
        return Dist.reference(a, b, p, dim, keepdim) if fuses else _OpaqueDist.traced(a, b, p, dim, keepdim)

    @classmethod
    def choose(cls, sized: bool, a: Tensor, b: Tensor, p: Any, dim: Any, keepdim: Any) -> checks.Decision:
        if reason := kernel_obstacle(b if _is_host_scalar(a, b) else a) or cls.unsupported(a, b, p, dim, keepdim):
            return "torch", reason
        if not _have_terms(a, b):
            return "torch", "the operands do not broadcast to any element"
        return checks.at_any_size(a, b)

    @classmethod
    def settings_for(cls, a: Tensor, b: Tensor, p: float, dim: Dims, keepdim: bool) -> Problem:
        dtype = checks.autocast_result(a if a.is_cuda else b, _result_dtype(a, b))
        return Problem(float(p), dtype, checks.wanted(a, b), _reduced(dim, max(a.ndim, b.ndim)) or (), keepdim)

    @classmethod
    def run(cls, spec: Specialization, a: Tensor, b: Tensor) -> Tensor:
        if a.is_cpu != b.is_cpu:
            a, b = _beside(a, b), _beside(b, a)
        return (cls.apply_node(a, b, spec) if spec.differentiable else spec.forward(a, b))[0]


@kept_in_graphs
class _OpaqueDist(Dist):
    """`Dist` as one op of a compiled graph."""


def _have_terms(a: Tensor, b: Tensor) -> bool:
    shape = broadcast(a.shape, b.shape)
    return shape is not None and 0 not in shape


def _result_dtype(a: Tensor, b: Tensor) -> torch.dtype:
    # torch.result_type, which Dynamo cannot trace: a 0-dim operand yields to one of its own category or higher.
    if a.dtype != b.dtype and (a.ndim == 0) != (b.ndim == 0):
        sized, scalar = (b, a) if a.ndim == 0 else (a, b)
        if sized.is_floating_point() and not scalar.is_complex():
            return sized.dtype
    return torch.promote_types(a.dtype, b.dtype)


def _reduced(dim: Any, rank: int) -> Ints | None:
    """`dim` as a rising tuple, or None if it is malformed. No dims at all mean every dim, as in torch."""
    dims = (dim,) if is_int(dim) else () if dim is None else dim
    if not isinstance(dims, (list, tuple)) or not all(is_dim(each, rank) for each in dims):
        return None
    wrapped = {int(each) % max(rank, 1) for each in dims}
    if len(wrapped) < len(dims):
        return None
    return tuple(sorted(wrapped) if wrapped and rank else range(rank))


def _is_host_scalar(x: Tensor, beside: Tensor) -> bool:
    return x.is_cpu and x.ndim == 0 and beside.is_cuda and not checks.needs_grad(x)


def _beside(x: Tensor, other: Tensor) -> Tensor:
    # Filled from the host's value: a copy would synchronise, and could not be captured.
    return torch.full((), x.item(), dtype=x.dtype, device=other.device) if x.is_cpu else x


class PairwiseDistance(Function):
    """The p-norm of `a - b + eps` along the last dim, as the `Dist` from `a - b` to `-eps`.

    Added to an operand, a small `eps` would be rounded away, and with it the distance between equal rows. As in
    torch, the operands are not saved, so they may be written in place before backward.
    """

    op_name, operands, batching = "pairwise_distance", 2, NORM

    class Settings(NamedTuple):
        eps: float
        with_kernels: Specialization
        without_kernels: Specialization

    @classmethod
    def reference(cls, a: Tensor, b: Tensor, p: float, eps: float, keepdim: bool) -> Tensor:
        plain = _are_strided(a, b) and not any_dtensor((a, b))
        if _routing_is_never() or not plain or cls.unsupported(a, b, p, eps, keepdim):
            return torch.pairwise_distance(a, b, p, eps, keepdim)
        return Dist.reference(a - b, a.new_full((), -eps, dtype=checks.precise(a.dtype)), p, -1, keepdim)

    @staticmethod
    def unsupported(a: Tensor, b: Tensor, p: Any, eps: Any, keepdim: Any) -> str | None:
        if a.dtype != b.dtype or a.device != b.device:
            return "the operands differ in dtype or device"
        if not (a.ndim and b.ndim and (type(eps) is float or isinstance(eps, Real))):
            return "the operands are not rows, or eps is not plain"
        return Dist.unsupported(a, b, p, -1, keepdim)

    @classmethod
    def choose(cls, sized: bool, a: Tensor, b: Tensor, p: Any, eps: Any, keepdim: Any) -> checks.Decision:
        reason = cls.unsupported(a, b, p, eps, keepdim)
        return ("torch", reason) if reason else Dist.choose(sized, a, b, p, -1, keepdim)

    @classmethod
    def settings_for(cls, a: Tensor, b: Tensor, p: float, eps: float, keepdim: bool) -> Settings:
        problem, differentiable = Dist.settings_for(a, b, p, -1, keepdim), checks.needs_grad(a, b)
        problem = problem._replace(wanted=(differentiable, False))
        specs = [Specialization(Dist, problem, differentiable, kernels) for kernels in (True, False)]
        return cls.Settings(float(eps), *specs)

    @classmethod
    def run(cls, spec: Specialization, a: Tensor, b: Tensor) -> Tensor:
        eps, with_kernels, without_kernels = spec.settings
        a, b = a - b, a.new_full((), -eps, dtype=checks.precise(a.dtype))
        if isinstance(spec, transforms.Transformed):
            return Dist.run(transforms.Transformed(Dist, with_kernels.settings, spec.kernels), a, b)
        return Dist.run(with_kernels if spec.kernels else without_kernels, a, b)


class _Pairs(Norm):
    """The base of cdist and pdist, which stay one opaque op of a compiled graph on every device.

    Inductor has no lowering for them. From torch ops, it would unroll the blocks or store the broadcast difference.
    """

    @classmethod
    def choose(cls, sized: bool, *args: Any) -> checks.Decision:
        obstacle = None if is_dynamo_compiling() else kernel_obstacle(args[0])
        reason = obstacle or cls.unsupported(*args)
        return ("torch", reason) if reason else checks.at_any_size(*args[: cls.operands])


@kept_in_graphs
class CDist(_Pairs):
    """The p-norm distance from each row of one tensor to each row of another."""

    op_name = "cdist"

    @staticmethod
    def apply(
        x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = _IF_NECESSARY, squared: bool = False
    ) -> Tensor:
        return route(CDist, (x1, x2, p, compute_mode, bool(squared)), True)

    @classmethod
    def torch_op(cls, a: Tensor, b: Tensor, p: float, mode: str, squared: bool) -> Tensor:
        if squared:
            _check_squared("cdist", p)
            if mode == _ALWAYS:
                return torch.cdist(a, b, p, mode).square()
            dtype = cls.torch_op(_no_rows(a), _no_rows(b), p, mode, False).dtype
            return traceable.squares(a, b).to(dtype)
        # Only torch's matrix product takes half types.
        if _is_half(a) and _is_half(b) and a.dtype == b.dtype and not _torch_multiplies(a, b, p, mode):
            result = torch.cdist(a.float(), b.float(), p, mode)
            return result if torch.is_autocast_enabled("cuda" if a.is_cuda else "cpu") else result.to(a.dtype)
        return torch.cdist(a, b, p, mode)

    @staticmethod
    def unsupported(a: Tensor, b: Tensor, p: Any, mode: Any, squared: bool) -> str | None:
        if a.dtype not in FLOATS or b.dtype not in FLOATS:
            return f"no kernel for {b.dtype if a.dtype in FLOATS else a.dtype}"
        if a.device != b.device or cdist_dtype(a) != cdist_dtype(b):
            return "the operands differ in dtype or device"
        if min(a.ndim, b.ndim) < 2 or a.shape[-1] != b.shape[-1] or a.numel() == 0 or b.numel() == 0:
            return "the operands are not rows of one length"
        if broadcast(a.shape[:-2], b.shape[:-2]) is None:
            return "the batches do not broadcast"
        if not (_is_valid(p, squared) and mode in (_IF_NECESSARY, _ALWAYS, DIRECT)):
            return "p or compute_mode is not valid"
        return "torch's matrix product is asked for" if p == 2 and mode == _ALWAYS else None

    @classmethod
    def settings_for(cls, a: Tensor, b: Tensor, p: float, mode: str, squared: bool) -> Problem:
        dtype, wanted = cdist_dtype(a), checks.wanted(a, b)
        return Problem(float(p), dtype, wanted, pairs=True, squared=squared, products=mode != DIRECT)


@kept_in_graphs
class PDist(_Pairs):
    """The p-norm distance between each pair of rows of one tensor: the upper triangle of `CDist` against itself."""

    op_name, operands = "pdist", 1

    @staticmethod
    def apply(input: Tensor, p: float = 2.0, squared: bool = False) -> Tensor:
        return route(PDist, (input, p, bool(squared)), True)

    @classmethod
    def torch_op(cls, x: Tensor, p: float, squared: bool) -> Tensor:
        if squared:
            _check_squared("pdist", p)
            dtype = cls.torch_op(_no_rows(x), p, False).dtype
            return formulas.triangle_of(traceable.squares(x, x)).to(dtype)
        if _is_half(x):
            return cls.torch_op(x.float(), p, False).to(checks.autocast_result(x, x.dtype))
        if isinstance(x, Tensor) and x.ndim == 2 and x.size(0) == 0:
            # One row has no pairs either, and torch's backward crashes on none.
            x = torch.cat([x, x.new_zeros(1, x.size(1))])
        return torch.pdist(x, p)

    @staticmethod
    def unsupported(x: Tensor, p: Any, squared: bool) -> str | None:
        if x.dtype not in FLOATS:
            return f"no kernel for {x.dtype}"
        if x.ndim != 2 or x.shape[0] < 2 or x.shape[1] == 0:
            return "the input is not two rows or more"
        return None if _is_valid(p, squared) else "p is not valid"

    @classmethod
    def settings_for(cls, x: Tensor, p: float, squared: bool) -> Problem:
        wanted = checks.needs_grad(x), False  # each row meets all the others, so the first gradient is the whole of it
        dtype = checks.autocast_result(x, x.dtype)
        return Problem(float(p), dtype, wanted, pairs=True, triangle=True, squared=squared, products=True)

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
    """An empty slice, on which torch checks the arguments and picks the dtype at no cost."""
    return x.detach()[..., :0, :] if isinstance(x, Tensor) and x.ndim >= 2 else x


def _is_half(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dtype in (torch.float16, torch.bfloat16) and x.ndim >= 2


@numpy_keywords
def dist(input: Tensor, other: Tensor, p: float = 2, *, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """`torch.dist`: the p-norm of `input - other`. The kernels store nothing of the broadcast shape.

    Args:
        input: A tensor of any shape.
        other: A tensor that broadcasts against `input`. At least one of the two must be floating point or complex.
        p: The order of the norm. It may be 0, negative or infinite.
        dim: The dims of the broadcast shape to reduce, as in `torch.linalg.vector_norm`. By default that is all.
        keepdim: Whether the reduced dims stay, with size 1.

    Returns:
        A tensor of the broadcast shape without the reduced dims, and so by default a scalar.

    Raises:
        IndexError: A dim is out of range.
        RuntimeError: The operands do not broadcast, both hold integers, or a dim is named twice.

    Example:
        >>> points = torch.tensor([[3.0, 4.0], [6.0, 8.0]])
        >>> tritongrad.dist(points[0], points[1])
        tensor(5.)
        >>> tritongrad.dist(points, torch.zeros(2), p=1, dim=1)
        tensor([ 7., 14.])
    """
    return route(Dist, (input, other, p, dim, keepdim))


@numpy_keywords
def pairwise_distance(x1: Tensor, x2: Tensor, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False) -> Tensor:
    """`F.pairwise_distance`: the p-norm of `x1 - x2 + eps` along the last dim."""
    return route(PairwiseDistance, (x1, x2, p, eps, keepdim))


def cdist(
    x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = _IF_NECESSARY, *, squared: bool = False
) -> Tensor:
    """`torch.cdist`: the p-norm distance from each row of `x1` to each row of `x2`, accurate for close rows too.

    Args:
        x1: Floating-point rows, ... x n x d.
        x2: Rows of the same dtype, ... x m x d. The batch dims broadcast against those of `x1`.
        p: The order of the norm, from 0 to inf.
        compute_mode: How to take the distances at `p=2`. By default, wide rows go to a matrix product, and the pairs
            for which that would cancel take direct differences. With "donot_use_mm_for_euclid_dist" all pairs do.
            "use_mm_for_euclid_dist" gives torch's own matrix product, which cancels.
        squared: Whether to give sums of squares in place of distances. It needs `p=2`.

    Returns:
        The distances, ... x n x m. Under autocast they are at least fp32, as torch's are.

    Raises:
        RuntimeError: The shapes, dtypes or devices do not agree, `p` is negative, or `squared` comes with another `p`.
        ValueError: `compute_mode` is none of the three.

    Example:
        >>> x = torch.tensor([[0.0, 0.0], [3.0, 4.0]])
        >>> tritongrad.cdist(x, x)
        tensor([[0., 5.],
                [5., 0.]])
        >>> tritongrad.cdist(x, x[:1], squared=True)
        tensor([[ 0.],
                [25.]])
    """
    return route(CDist, (x1, x2, p, compute_mode, bool(squared)))


@numpy_keywords
def pdist(input: Tensor, p: float = 2.0, *, squared: bool = False) -> Tensor:
    """`torch.pdist`: the p-norm distance between each pair of rows.

    Args:
        input: Floating-point rows, n x d.
        p: The order of the norm, from 0 to inf.
        squared: Whether to give sums of squares in place of distances. It needs `p=2`.

    Returns:
        The n * (n - 1) / 2 distances above the diagonal of `cdist(input, input)`, row by row.

    Raises:
        RuntimeError: `input` is not a floating-point matrix, `p` is negative, or `squared` comes with another `p`.

    Example:
        >>> tritongrad.pdist(torch.tensor([[0.0], [1.0], [4.0]]))
        tensor([1., 4., 3.])
    """
    return route(PDist, (input, p, bool(squared)))
