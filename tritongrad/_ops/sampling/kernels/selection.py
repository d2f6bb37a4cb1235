"""Farthest-point sampling among rows that one program keeps in registers.

A row's key is the bits of its squared distance from the nearest chosen row. Of two rows, the one with the greater key
is farther, and of equal keys the one with the lower index. Tiles are rows a thread x threads.
"""

import triton
import triton.language as tl

from tritongrad._core.tiles import INTERPRETED
from tritongrad._ops.neighbours.kernels.best import LAST, key_type, no_key
from tritongrad._ops.sampling.kernels.points import Cloud, read, squares

WARP = tl.constexpr(32)
NOT_FINITE, TAKEN = tl.constexpr(-2.0), tl.constexpr(-1.0)
"""The keys of a row that comes after all finite ones, and of one that was chosen or is not there.

No distance lowers them, as they are negative. As integers they come before every distance, and in reverse order.
"""


@triton.jit
def as_keys(value: tl.constexpr, like: tl.tensor, REAL: tl.constexpr) -> tl.tensor:
    return tl.full(like.shape, value, REAL).to(key_type(REAL), bitcast=True)


@triton.jit
def first_keys(cloud: Cloud, rows: tl.tensor, points: tl.tuple, start: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    """Before any choice, all finite rows are infinitely far, and the `start` is farther still."""
    REAL: tl.constexpr = COLUMNS.real
    finite = squares(cloud, points, cloud, points, COLUMNS) == 0
    keys = tl.where(finite, as_keys(float("inf"), rows, REAL), as_keys(NOT_FINITE, rows, REAL))
    keys = tl.where(rows == start, no_key(keys.dtype), keys)
    return tl.where(rows < cloud.count, keys, as_keys(TAKEN, rows, REAL))


@triton.jit
def after(
    cloud: Cloud, keys: tl.tensor, rows: tl.tensor, points: tl.tuple, chosen: tl.tensor, COLUMNS: tl.constexpr
) -> tl.tensor:
    """The keys once a row is `chosen`. A NaN distance changes nothing."""
    old, new = keys.to(COLUMNS.real, bitcast=True), squares(cloud, points, cloud, read(cloud, chosen, COLUMNS), COLUMNS)
    nearest = tl.where(new < old, new, old) if INTERPRETED else tl.minimum(old, new)
    return tl.where(rows == chosen, as_keys(TAKEN, rows, COLUMNS.real), nearest.to(keys.dtype, bitcast=True))


@triton.jit
def is_farther(key: tl.tensor, row: tl.tensor, other_key: tl.tensor, other_row: tl.tensor) -> tl.tensor:
    return (key > other_key) | ((key == other_key) & (row < other_row))


@triton.jit
def farther(key: tl.tensor, row: tl.tensor, other_key: tl.tensor, other_row: tl.tensor) -> tl.tuple:
    wins = is_farther(key, row, other_key, other_row)
    return tl.where(wins, key, other_key), tl.where(wins, row, other_row)


@triton.jit
def _along(keys: tl.tensor, rows: tl.tensor, AXIS: tl.constexpr) -> tl.tuple:
    key = tl.max(keys, AXIS)
    return key, tl.min(tl.where(keys == tl.expand_dims(key, AXIS), rows, LAST), AXIS)


@triton.jit
def _in_each_thread(pairs: tl.tensor) -> tl.tuple:
    """The farthest of 1 x warps x (key, row). Splitting hands all of them to every thread, in one exchange.

    A reduction across warps would take two, with shuffles between them.
    """
    if pairs.shape[1] == 1:
        key, row = tl.split(pairs)
        key, row = tl.max(key), tl.max(row).to(tl.int32)
    else:
        halves = tl.split(tl.permute(tl.reshape(pairs, (1, 2, pairs.shape[1] // 2, 2)), (0, 2, 3, 1)))
        a, b = _in_each_thread(halves[0]), _in_each_thread(halves[1])
        key, row = farther(a[0], a[1], b[0], b[1])
    return key, row


@triton.jit
def farthest(keys: tl.tensor, rows: tl.tensor) -> tl.tuple:
    """The key and the index of a tile's farthest row: within each thread, within each warp, and then among warps."""
    LANES: tl.constexpr = min(keys.shape[1], WARP)
    WARPS: tl.constexpr = keys.shape[1] // LANES
    keys, rows = _along(keys, rows, 0)
    if WARPS == 1:
        key, row = _along(keys, rows, 0)
    else:
        keys, rows = _along(tl.reshape(keys, (WARPS, LANES)), tl.reshape(rows, (WARPS, LANES)), 1)
        key, row = _in_each_thread(tl.join(keys, rows.to(keys.dtype))[None, :, :])
    return key, row


@triton.jit
def select(
    cloud: Cloud,
    keys: tl.tensor,
    rows: tl.tensor,
    points: tl.tuple,
    results: tl.tuple,
    done: tl.tensor,
    stop: tl.tensor,
    bound: tl.tuple,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Choose rows until `stop` are `done`, or any `bound` is farther than all that are left. Gives how many are done.

    `results` are where the cloud's indices go, and what is added to each.
    """
    key, row = farthest(keys, rows)
    while (done < stop) & (~is_farther(bound[0], bound[1], key, row) if len(bound) > 0 else True):
        tl.store(results[0] + done, results[1] + row)
        keys = after(cloud, keys, rows, points, row, COLUMNS)
        key, row = farthest(keys, rows)
        done += 1
    return done
