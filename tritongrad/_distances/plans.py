"""Pure planning for the distance kernels: the split, the accesses and the launches."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritongrad._distances import kernels, tiling
from tritongrad._distances.problem import Problem, broadcast
from tritongrad._distances.tiling import TARGET, leading_dim, moving, size_of, tile_for
from tritongrad._launch import layout
from tritongrad._launch.launch import Buffer, Launch, Launches
from tritongrad._launch.layout import Dim, Ints, cdiv, divisor
from tritongrad._launch.tiles import triton_type


def _strides_along(shape: Ints, x: Tensor) -> Ints:
    """The strides of `x` when it is broadcast to `shape`."""
    own = (0 if size == 1 else stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return *(0,) * (len(shape) - x.ndim), *own


def _result_strides(problem: Problem, shape: Ints, strides: Ints | None = None) -> Ints:
    """The strides along `shape` of a tensor shaped like the result, by default a row-major one."""
    if problem.triangle:
        # The kernel indexes the triangle itself. These only keep the two dims apart and carry the stride.
        return 2 * shape[0] + 1, 1 if strides is None else strides[0], 0
    reduced = problem.reduced(len(shape))
    present = [dim for dim in range(len(shape)) if problem.keepdim or dim not in reduced]
    if strides is None:
        strides = layout.dense_strides([1 if dim in reduced else shape[dim] for dim in present])
    return tuple(0 if dim in reduced else strides[present.index(dim)] for dim in range(len(shape)))


class _Reduction(NamedTuple):
    """What `norm_kernel` and `gradient_kernel` have in common."""

    programs: int
    splits: int
    streaming: bool
    scalars: tuple[Any, ...]
    options: dict[str, Any]

    def packed(self, *operands: int) -> list[int]:
        """Which pointers have vector accesses, given the operand whose strides each follows."""
        return [at for at, operand in enumerate(operands) if self.options["ACCESS"][operand].vector > 1]


def _accesses(dims: list[Dim], extents: list[int], triangular: Ints, most: int) -> list[kernels.Access]:
    """With vectors of at most `most` elements."""
    axes = [dim if extent > 1 else Dim(1, dim.strides) for dim, extent in zip(dims[-3:], extents[-3:], strict=True)]
    # The triangle's rows are its slower axis.
    pair = tuple(sorted(range(3), key=lambda axis: -dims[axis].strides[triangular[-1]])[:2]) if triangular else ()

    def access(operand: int) -> kernels.Access:
        axis, vector = layout.fastest(axes, operand), 1
        if axis is not None and operand not in triangular:
            vector = layout.vector_width(dims, len(dims) - 3 + axis, operand, min(most, extents[axis - 3]))
        moves = tuple(dim.strides[operand] > 0 for dim in axes)
        return kernels.Access(operand, 2 if axis is None else axis, vector, moves, *pair * (operand in triangular))

    return list(map(access, range(len(dims[0].strides))))


def _reduction(problem: Problem, shape: Ints, strides: list[Ints], outputs: int, itemsize: int) -> _Reduction:
    operands = len(strides)
    triangular: Ints = () if not problem.triangle else (TARGET,) if operands == 3 else (3, 4)
    dims = layout.dims_of(shape, *strides)
    larger = max((0, 1), key=lambda operand: size_of(dims, operand))
    dims.sort(key=lambda dim: dim.strides[larger] or dim.strides[1 - larger] or math.inf)
    dims = layout.collapse(dims, operands)
    tile, warps, streaming = tile_for(dims, larger, itemsize)

    unit = [Dim(1, (0,) * operands)] * (3 - len(tile))
    dims = [*(dims[at] for at in tile), *unit, *(dim for at, dim in enumerate(dims) if at not in tile)][::-1]
    extents = [*tile.values(), *[1] * (len(dims) - len(tile))][::-1]
    tiles = [cdiv(dim.size, extent) for dim, extent in zip(dims, extents, strict=True)]
    reduced = tuple(dim.strides[TARGET] == 0 for dim in dims)
    steps = math.prod(count for count, is_reduced in zip(tiles, reduced, strict=True) if is_reduced)
    programs = math.prod(tiles) // steps
    # A long walk also lets rounding errors pile up, so even a busy GPU splits one.
    wanted = max(tiling.PROGRAMS // programs if programs * 3 <= tiling.PROGRAMS else 1, cdiv(steps, 1024))
    share = max(cdiv(steps, wanted), min(steps, tiling.SERIAL_TILES))
    splits = cdiv(steps, share)

    reaches = [[max(dims)], *(moving(dims, operand) or dims[-1:] for operand in range(operands))]
    wide = (
        max(steps, 2 * splits * outputs) >= 2**30
        or any(layout.needs_wide(each) for each in reaches)
        or any(shape[0] ** 2 * strides[operand][1] >= 2**31 for operand in triangular)
    )
    accesses = _accesses(dims, extents, triangular, max(layout.VECTOR_BYTES // itemsize, 1))
    widest = tuple(max([1, *(each.vector for each in accesses if each.axis == axis)]) for axis in range(3))
    space = (
        tuple(dim.size for dim in dims),
        tuple(map(divisor, tiles)),
        tuple(zip(*(dim.strides for dim in dims), strict=True)),
    )
    options = {
        "wide": wide,
        "warps": warps,
        "METHOD": problem.method,
        "REAL": triton_type(problem.real),
        "TILING": kernels.Tiling(tuple(extents[-3:]), widest, reduced, leading_dim(dims, tiles)),
        "ACCESS": tuple(accesses),
    }
    scalars = space, steps, share, outputs, float(problem.p)
    return _Reduction(programs * splits, splits, streaming, scalars, options)


def _merge(work: _Reduction, method: str, real: torch.dtype, outputs: int, results: dict[int, torch.dtype]) -> Launch:
    budget = min(2048, layout.MAX_TILE)
    width = min(1 if outputs == 1 else 16 if work.splits > 16 else 256, budget)
    return Launch(
        kernels.merge_kernel,
        cdiv(outputs, width),
        (real, real, *results.values()),
        (work.splits, outputs, work.scalars[-1]),
        wide=work.options["wide"],
        warps=8,
        METHOD=method,
        WRITES=tuple(results),
        SPLITS=budget // width,
        OUTPUTS=width,
    )


def plan_norm(problem: Problem, a: Tensor, b: Tensor) -> Launches:
    """From any operands laid out like these to a tensor for each of `problem.result_dtypes` that is not None."""
    a, b = problem.aligned(a, b)
    shape = broadcast(a.shape, b.shape) or ()
    result = problem.result_shape(shape)
    outputs = math.prod(result)
    strides = [_strides_along(shape, a), _strides_along(shape, b), _result_strides(problem, shape)]
    work = _reduction(problem, shape, strides, outputs, min(a.itemsize, b.itemsize))
    wanted = {at: dtype for at, dtype in enumerate(problem.result_dtypes()) if dtype is not None}
    results = tuple((result, layout.dense_strides(result), dtype) for dtype in wanted.values())

    def norm(writes: Ints, *targets: torch.dtype) -> Launch:
        options = {**work.options, "WRITES": writes, "packed": work.packed(0, 1, *[TARGET] * len(targets))}
        return Launch(kernels.norm_kernel, work.programs, (a.dtype, b.dtype, *targets), work.scalars, **options)

    if work.splits == 1:
        return Launches(results, [norm(tuple(wanted), *wanted.values())])
    written = range(2, 2 + len(results))
    partials = written.stop, written.stop + 1
    merge = _merge(work, problem.method, problem.real, outputs, wanted).on(*partials, *written)
    steps = norm((), problem.real, problem.real).on(0, 1, *partials), merge
    return Launches(results, steps, [((work.splits * outputs,), (1,), problem.real)] * 2)


def plan_gradients(problem: Problem, grad: Tensor, first: Tensor, second: Tensor, *norms: Tensor) -> Launches:
    """From an incoming gradient and saved tensors like these to the wanted gradients, laid out as the operands."""
    given, places = problem.as_saved(first, second), problem.as_saved(1, 2)
    operands = problem.aligned(*given)
    shape = broadcast(*(x.shape for x in operands))
    # Neither a compiled graph nor a shard has a note of what was saved, so it must agree with the incoming gradient.
    if (
        shape is None
        or problem.result_shape(shape) != grad.shape
        or (problem.pairs and first.shape[-1] != second.shape[-1])
        or any(x.device != grad.device for x in (first, second, *norms))
        or any((x.shape, x.dtype) != (grad.shape, problem.real) for x in norms)
    ):
        raise RuntimeError("a tensor that was saved for backward came back with another shape, dtype or device")

    targets = [torch.empty_like(x, device="meta") for x in given]
    reads, writes = ([_strides_along(shape, x) for x in each] for each in (operands, problem.aligned(*targets)))
    counts, inputs = [x.numel() for x in given], 3 + len(norms)
    sides = [side for side in (0, 1) if problem.wanted[side]]
    gradients = [(tuple(targets[side].shape), targets[side].stride(), targets[side].dtype) for side in sides]
    numbers = {side: inputs + at for at, side in enumerate(sides)}
    steps: list[Launch] = []
    partials: list[Buffer] = []

    def add(own: int, both: bool) -> None:
        """Sum the gradient of one operand and, if `both`, write the other's on the way."""
        other, real = 1 - own, problem.real
        results = [_result_strides(problem, shape, grad.stride()), _result_strides(problem, shape)]
        strides = [reads[own], reads[other], writes[own], *results, *([writes[other]] if both else [])]
        work = _reduction(problem, shape, strides, counts[own], min(first.itemsize, second.itemsize))
        mine, theirs = given[own].dtype, given[other].dtype
        dtypes = (mine, theirs, mine if work.splits == 1 else real, grad.dtype, real, real, theirs)[: 6 + both]
        broadcasts = counts[own] < math.prod(shape)
        launch = Launch(
            kernels.gradient_kernel,
            work.programs,
            dtypes,
            work.scalars,
            packed=work.packed(*(0, 1, 2, 3, 4, 4, 5)[: len(dtypes)]),
            **work.options,
            TIES=problem.shares_ties,
            SUMS=broadcasts,
            AHEAD=broadcasts and work.streaming,
        )
        sums = numbers[own] if work.splits == 1 else inputs + len(gradients) + len(partials)
        steps.append(launch.on(places[own], places[other], sums, 0, 3, inputs - 1, *([numbers[other]] if both else [])))
        if work.splits > 1:
            partials.append(((work.splits * counts[own],), (1,), real))
            steps.append(_merge(work, "sum", real, counts[own], {0: mine}).on(sums, sums, numbers[own]))

    if len(sides) == 2 and max(counts) == math.prod(shape):
        add(counts.index(min(counts)), True)
    else:
        for side in sides:
            add(side, False)
    return Launches(gradients, steps, partials)
