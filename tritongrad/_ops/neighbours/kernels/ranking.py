"""The exact ranking of one query's candidates, by direct differences. Every result comes from here.

It checks that the search cannot have missed a row. Where that is in doubt, it ranks every row of the split instead.
"""

import triton
import triton.language as tl

from tritongrad._core.tiles import convert, loop
from tritongrad._ops.distances.kernels import terms
from tritongrad._ops.distances.kernels.rows import Sides, chosen, norms
from tritongrad._ops.neighbours.kernels import best
from tritongrad._ops.neighbours.kernels.clouds import range_of

ALL, LISTED, IN_RANGE, BOUNDED = map(tl.constexpr, range(4))
"""The candidates: every row; those of the listed groups; or those, given powers in range, or a bound on the others."""
NO_BOUND = tl.constexpr(-1.0)
"""Stands for the bound of groups that were chosen by direct differences."""


@triton.jit
def _under(distances: tl.tensor, bound: tl.tensor, METHOD: tl.constexpr) -> tl.tensor:
    return (distances if METHOD == "squared" else distances * distances) < bound


@triton.jit
def _in_doubt(last: tl.tensor, bound: tl.tensor, p: tl.tensor, METHOD: tl.constexpr) -> tl.tensor:
    """Whether a row that was not listed may come before the one at the distance `last`."""
    if terms.is_scaled(METHOD):
        power = terms.power(last, p, METHOD)
        in_range = (last == 0) | ((power > 2.0**-100) & (power < 2.0**120))
    else:
        in_range = last < terms.INF
    return ~tl.where(bound == NO_BOUND, in_range, _under(last, bound, METHOD))


@triton.jit
def within(distances: tl.tensor, radius: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """Which of the unrounded `distances` count. A negative `radius` stands for none."""
    limit = tl.full(distances.shape, radius, SPEC.real)
    return (limit < 0) | (distances <= (limit * limit if SPEC.method == "squared" else limit))


@triton.jit
def ranking_kernel(
    ptrs: tl.tuple,
    fields: tl.tuple,
    k: tl.tensor,
    splits: tl.tensor,
    span: tl.tensor,
    listed: tl.tensor,
    group: tl.tensor,
    p: tl.tensor,
    radius: tl.tensor,
    exclude_self: tl.tensor,
    SOURCE: tl.constexpr,
    PAIRS: tl.constexpr,
    SLOTS: tl.constexpr,
    SPEC: tl.constexpr,
    WRITES: tl.constexpr,
    EXTENTS: tl.constexpr,
    INDEX: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """Each program takes a query and a split of `span` rows, for which so many groups are `listed`.

    `ptrs` are both operands, any groups and bounds, the results and any EXTENTS. WRITES are the places of the results:
    the indices, and then any distances.
    """
    KEY: tl.constexpr = best.key_type(SPEC.real)
    sides, program = Sides(*fields), tl.program_id(0).to(INDEX)
    first, query, batch = program % splits * span, program // splits % sides.rows[0], program // splits // sides.rows[0]
    low, high = range_of(ptrs, sides, batch, query, EXTENTS)
    first, end = tl.maximum(first, low).to(tl.int32), tl.minimum(first + span, high).to(tl.int32)
    excluded = tl.where(exclude_self != 0, query, -1).to(tl.int32)
    own = chosen(sides, batch, query + tl.zeros((1, 1), INDEX), tl.full((1, 1), True, tl.int1), 0)

    bound = tl.load(ptrs[3] + program) if SOURCE == BOUNDED else tl.full((), NO_BOUND, tl.float32)
    keys, numbers = best.empty(k, 1, SLOTS, KEY)
    every, due = tl.full((), SOURCE == ALL, tl.int1), end > first
    while due:
        keys, numbers = best.empty(k, 1, SLOTS, KEY)
        count = tl.where(every, end - first, listed * group).to(tl.int32)
        for step in loop(tl.cdiv(count, PAIRS)):
            places = step * PAIRS + tl.arange(0, PAIRS)
            rows = first + places
            if SOURCE != ALL:
                size = group.to(tl.int32)
                groups = tl.load(ptrs[2] + program * listed + places // size, (places < count) & ~every, other=-1)
                rows = tl.where(every, rows, groups * size + places % size)
            valid = (places < count) & (rows >= first) & (rows < end) & (rows != excluded)
            if SOURCE != BOUNDED or tl.max(valid.to(tl.int32)) > 0:  # that search drops most of its spare groups
                others = chosen(sides, batch, rows[:, None], valid[:, None], 1)
                distances = norms(ptrs, sides, (own, others), p, SPEC, ALIGNED)
                wanted = valid[None, :]
                if SOURCE == BOUNDED:  # if any other row were among the best, all would be ranked anyway
                    wanted &= tl.where(every | (bound == NO_BOUND), True, _under(distances.T, bound, SPEC.method))
                found = tl.where(wanted, best.key_of(best.as_bits(distances.T)), best.no_key(KEY))
                keys, numbers = best.keep(keys, numbers, found, rows[None, :])
        if SOURCE >= IN_RANGE:
            last = tl.max(keys).to(SPEC.real, bitcast=True)
            due = ~every & _in_doubt(last, bound, tl.full((), p, SPEC.real), SPEC.method)
            every |= due
        else:
            due &= False

    places, kept = program * k + best.ranks(keys, numbers, k), keys >= 0
    distances = keys.to(SPEC.real, bitcast=True)
    counts = (numbers >= 0) & within(distances, radius, SPEC)
    tl.store(ptrs[WRITES[0]] + places, tl.where(counts, numbers, -1), kept)
    distances = tl.where(counts, distances, terms.INF)
    for at in tl.static_range(1, len(WRITES)):
        tl.store(ptrs[WRITES[at]] + places, convert(distances, ptrs[WRITES[at]].dtype.element_ty), kept)
