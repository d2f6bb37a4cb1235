"""The distances on shards. A p-norm is the p-norm of its parts' p-norms, so the ranks exchange only those."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as c10d
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate

from tritongrad._core import calls, checks, outcomes
from tritongrad._core.compiler import KernelFailure
from tritongrad._core.layout import broadcast
from tritongrad._core.router import route
from tritongrad._core.specialization import Specialization, run_planned
from tritongrad._ops.distances.api import Dist, Norm
from tritongrad._ops.distances.reference import blocks, formulas
from tritongrad._ops.distances.reference.problem import Problem
from tritongrad.distributed import _placements, _rules
from tritongrad.distributed._boundary import ShardSpec, from_local, make_dtensor, redistribute, shard_of, to_local
from tritongrad.distributed._local import run_local, specs_of


class _LocalNorm(Norm):
    """A rank's norm, then its number of ties if they share the gradient; and whether the kernels measured them."""

    op_name = "dist"

    @classmethod
    def reference(cls, a: Tensor, b: Tensor, problem: Problem) -> tuple[Sequence[Tensor], bool]:
        shape = broadcast(a.shape, b.shape) or ()
        if 0 not in shape:
            return blocks.forward(problem, a, b), False
        norm = a.new_full(problem.result_shape(shape), math.inf if problem.p < 0 else 0, dtype=problem.real)
        return [norm, torch.zeros_like(norm)][: 1 + problem.shares_ties], False

    @classmethod
    def choose(cls, sized: bool, a: Tensor, b: Tensor, problem: Problem) -> checks.Decision:
        return Dist.choose(sized, a, b, problem.p, problem.dims, problem.keepdim)

    @classmethod
    def settings_for(cls, a: Tensor, b: Tensor, problem: Problem) -> Problem:
        return problem

    @classmethod
    def run(cls, spec: Specialization, a: Tensor, b: Tensor) -> tuple[Sequence[Tensor], bool]:
        return spec.forward(a, b), True


def _gathered(part: Tensor, mesh: DeviceMesh, mesh_dims: list[int]) -> Tensor:
    """`part` from every rank along `mesh_dims`, stacked in one order for all."""
    groups: list[Any] = [mesh.get_group(dim) for dim in mesh_dims]
    ranks = math.prod(group.size() for group in groups)
    if len(groups) > 1 and ranks == c10d.get_world_size() and c10d.get_backend(groups[0]) == c10d.get_backend():
        groups = [c10d.group.WORLD]
    parts = part[None]
    for group in groups:
        received = [torch.empty_like(parts) for _ in range(group.size())]
        if parts.numel():  # the ranks of a group share their kept positions, so all skip or none does
            c10d.all_gather(received, parts, group)
        parts = torch.cat(received)
    return parts


def _merged(parts: Tensor, problem: Problem) -> list[Tensor]:
    """From ranks x (norm, ties) x the result's shape. A max all-reduce would lose NaN, and a sum of powers overflow."""
    norms = parts[:, 0]
    if problem.p == 0:
        return [norms.sum(0)]
    norm = formulas.norm(norms, problem._replace(dims=(0,)))[0]
    return [norm, (parts[:, 1] * (norms == norm)).sum(0)] if problem.shares_ties else [norm]


class _AcrossRanks(torch.autograd.Function):
    """The unrounded norm over axes that are sharded. Backward needs only that norm and the local operands."""

    @staticmethod
    def forward(ctx: Any, a: DTensor, b: DTensor, problem: Problem, spec: ShardSpec, mesh_dims: list[int]) -> DTensor:
        part, ctx.kernels = route(_LocalNorm, (shard_of(a), shard_of(b), problem), True)
        norm, *ties = _merged(_gathered(torch.stack(part), spec.mesh, mesh_dims), problem)
        result = make_dtensor(norm, spec.mesh, spec.value, spec.shape)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(a, b, result, *ties)
        ctx.problem, ctx.spec = problem, spec
        return result

    @staticmethod
    def backward(ctx: Any, grad: DTensor | None) -> tuple[DTensor | None, ...]:
        a, b, norm, *ties = ctx.saved_tensors
        problem, wanted = ctx.problem, ctx.needs_input_grad[:2]
        if grad is None or problem.p == 0:
            return (None,) * 5
        specs = specs_of((a, b), (a.placements, b.placements))
        x, y = to_local(a, specs[0]), to_local(b, specs[1])
        weight, norm = to_local(grad, ctx.spec), to_local(norm, ctx.spec)
        results = None
        if ctx.kernels and checks.first_order(weight, x, y):
            saved = *problem.as_saved(x, y), norm, *ties
            with contextlib.suppress(KernelFailure):
                results = run_planned(Dist.plan_backward, problem._replace(wanted=wanted), weight, *saved)
        if results is None:
            calls.note_formulas()
            results = formulas.gradients(problem, weight, x, y, norm, *ties)
        parts = zip((results[0], results[-1]), specs, wanted, strict=True)
        grads = [from_local(local, spec.of_gradient()) if want else None for local, spec, want in parts]
        return *grads, None, None, None


def _miniature(x: Tensor) -> Tensor:
    return torch.zeros([min(size, 1) for size in x.shape], dtype=x.dtype, device="cpu")


def _magnitudes(a: DTensor, b: DTensor) -> tuple[DTensor, DTensor]:
    """Real operands that are as far apart as the complex ones."""
    d = run_local(lambda x, y: (x - y).abs(), _rules.broadcast_rule([a.shape, b.shape]), (a, b))
    everywhere = (Replicate(),) * d.device_mesh.ndim
    return d, make_dtensor(shard_of(d).new_zeros(()), d.device_mesh, everywhere, ())


def dist(function: Any, run: Callable[..., Tensor], a: DTensor, b: DTensor, p: float, dim: Any, keepdim: bool) -> Any:
    # torch checks the arguments here, so that every rank raises, and before any collective.
    dtype = checks.autocast_result(a, function.reference(_miniature(a), _miniature(b), p, dim, keepdim).dtype)
    rule = _rules.dist_rule(a.shape, b.shape, dim, keepdim)
    inputs, (output,) = _placements.for_forward(rule, (a, b))
    partial = _placements.of_gradient(output, inputs)
    mesh_dims = [mesh_dim for mesh_dim, each in enumerate(partial) if each.is_partial()]
    if not mesh_dims:
        return run_local(run, rule, (a, b), p, dim, keepdim)

    mesh, shape = a.device_mesh, broadcast(a.shape, b.shape) or ()
    a, b = redistribute(a, inputs[0]), redistribute(b, inputs[1])
    if a.is_complex() or b.is_complex():
        a, b = _magnitudes(a, b)
    problem = Problem(float(p), checks.precise(dtype), (True, True), _rules.reduced_axes(len(shape), dim), keepdim)
    spec = ShardSpec(mesh, problem.result_shape(shape), output, partial)
    result = _AcrossRanks.apply(a, b, problem, spec, mesh_dims)
    if calls.listening.logs and calls.listening.latest:  # that of `_LocalNorm`, which has no node of its own
        outcomes.follow(result, calls.listening.latest)
    return result.to(dtype)


def cdist(function: Any, run: Callable[..., Tensor], a: DTensor, b: DTensor, *options: Any) -> Any:
    return run_local(run, _rules.cdist_rule(a.shape, b.shape), (a, b), *options)


def pdist(function: Any, run: Callable[..., Tensor], x: DTensor, *options: Any) -> Any:
    return run_local(run, _rules.whole_rule((x.ndim,), 1), (x,), *options)
