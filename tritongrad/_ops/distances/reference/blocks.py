"""Any distance and its gradient in torch ops, with cdist and pdist in blocks of rows so that memory stays bounded."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from tritongrad._core import checks
from tritongrad._ops.distances.reference import formulas, host_direct, host_products
from tritongrad._ops.distances.reference.problem import DIRECT, Problem, batch_shape
from tritongrad._torch import aten

BLOCK = 1 << 20
"""How many numbers a block holds, unless one row in each batch, or the other operand, has more."""


def is_fixed(size: int) -> bool:
    if not torch.compiler.is_compiling():
        return isinstance(size, int)
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return has_static_value(size)


def row_blocks(a: Tensor, b: Tensor, each: int) -> list[tuple[int, int]]:
    """The start and the length of each block of the rows of `a`, where a row takes so many numbers in `each` batch.

    A traced program that must take other sizes cannot loop over them, so it has one block.
    """
    if not all(map(is_fixed, (*a.shape, *b.shape, each))):
        return [(0, a.shape[-2])]
    batches = math.prod(batch_shape(a, b))
    step = max(max(BLOCK, b.numel()) // max(batches * each, 1), 1)
    return [(start, min(step, a.shape[-2] - start)) for start in range(0, max(a.shape[-2], 1), step)]


def pairs(measure: Callable[..., Tensor], problem: Problem, a: Tensor, b: Tensor, each: int) -> Tensor:
    """cdist or pdist, from a `measure` that gives the matrix of one block's distances."""
    parts = []
    for rows in row_blocks(a, b, each):
        matrix = measure(problem, a.narrow(-2, *rows), b[rows[0] :] if problem.triangle else b)
        parts.append(formulas.triangle_of(matrix) if problem.triangle else matrix)
    return torch.cat(parts, 0 if problem.triangle else -2)


def _directly(problem: Problem, a: Tensor, b: Tensor) -> Tensor:
    return formulas.norm(formulas.difference(a, b, problem), problem).squeeze(-1)


def _suits_cdist(problem: Problem, *tensors: Tensor) -> bool:
    """Whether torch's cdist may take direct differences in float64. On the CPU that is quicker at p = 1 and 2."""
    suits = problem.p in (1, 2) and not problem.squared and formulas.fits_float64(problem)
    return suits and tensors[0].is_cpu and checks.readable(*tensors) and aten.has_distance_gradients()


def _by_cdist(problem: Problem, a: Tensor, b: Tensor) -> Tensor:
    return torch.cdist(a.double(), b.double(), problem.p, DIRECT).to(problem.real)


def _gradients_by_cdist(problem: Problem, grad: Tensor, a: Tensor, b: Tensor) -> list[Tensor]:
    grad, x, y, p = grad.double(), a.double(), b.double(), problem.p
    norms = grad if p == 1 else torch.cdist(x, y, p, DIRECT)  # at p = 1 the gradient does not depend on them
    return [aten.cdist_gradient(grad, x, y, p, norms).float(), aten.cdist_gradient(grad.mT, y, x, p, norms.mT).float()]


def distances(problem: Problem, a: Tensor, b: Tensor) -> Tensor:
    """The unrounded result of cdist or pdist. It is not differentiable."""
    if host_direct.suits(problem, a, b):
        return host_direct.distances(problem, a, b)
    if host_products.suits(problem, a, b):
        return pairs(host_products.distances, problem, a, b, b.shape[-2])
    if _suits_cdist(problem, a, b):
        return pairs(_by_cdist, problem, a, b, b.shape[-2])
    return pairs(_directly, problem, a.to(problem.real), b.to(problem.real), b.shape[-2] * b.shape[-1])


def forward(problem: Problem, a: Tensor, b: Tensor) -> list[Tensor]:
    """The result, with all that backward needs beside it. It is not differentiable."""
    tied = []
    if problem.pairs:
        r = distances(problem, a, b)
    else:
        d = formulas.difference(a, b, problem)
        r, shape = formulas.norm(d, problem), problem.result_shape(d.shape)
        tied = [formulas.ties(d, r, problem).reshape(shape)] if problem.shares_ties else []
        r = r.reshape(shape).clone()  # a view that a Function returns could not be written in place
    return [r, *tied] if problem.dtype == problem.real else [r.to(problem.dtype), r, *tied]


def rows_of_matrix(triangle: Tensor, count: int, rows: tuple[int, int]) -> Tensor:
    """From pdist's result to some rows of the symmetric matrix with a zero diagonal."""
    every = torch.arange(count, device=triangle.device)
    own = every.narrow(0, *rows)[:, None]
    low, high = torch.minimum(own, every), torch.maximum(own, every)
    return torch.where(low < high, triangle[..., low * (2 * count - low - 3) // 2 + high - 1], 0)


def gradients(problem: Problem, grad: Tensor, a: Tensor, b: Tensor) -> list[Tensor]:
    """The gradients of `a` and `b`. While grad mode is on they are differentiable, and their graph holds the blocks."""
    if not problem.pairs:
        return formulas.gradients(problem, grad, a, b)
    x, y, first_order = a.to(problem.real), b.to(problem.real), not torch.is_grad_enabled()
    of_block: Callable[..., list[Tensor]]
    if first_order and host_products.suits(problem, a, b, grad):
        of_block, each = host_products.gradients, b.shape[-2]
    # With a row that is not finite, torch's gradient is NaN even if that row's distances are not used.
    elif first_order and _suits_cdist(problem, a, b, grad) and math.isfinite(x.sum() + y.sum()):
        of_block, each = _gradients_by_cdist, b.shape[-2]
    else:
        of_block, each = formulas.gradients, b.shape[-2] * b.shape[-1]
    parts, total = [], torch.zeros_like(y)
    for rows in row_blocks(a, b, each):
        weights = rows_of_matrix(grad, a.shape[0], rows) if problem.triangle else grad.narrow(-2, *rows)
        own, other = of_block(problem, weights, x.narrow(-2, *rows), y)
        parts.append(own)
        total = total + other
    return [torch.cat(parts, -2).to(a.dtype), total.to(b.dtype)]
