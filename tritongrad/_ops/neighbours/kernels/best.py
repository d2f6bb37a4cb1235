"""The best few of a stream of candidates, for each row of a tile.

A candidate is a key and a number. Keys are the bits of a magnitude, which order as it does, with NaN after inf. Of
equal keys, the lower number wins.
"""

import triton
import triton.language as tl

from tritongrad._core.tiles import loop

LAST = tl.constexpr(2**31 - 1)
"""After every number."""


@triton.constexpr_function
def key_type(real: tl.dtype) -> tl.dtype:
    return tl.int64 if real == tl.float64 else tl.int32


@triton.constexpr_function
def no_key(dtype: tl.dtype) -> int:
    """After every key."""
    return 2 ** (dtype.primitive_bitwidth - 1) - 1


@triton.jit
def as_bits(x: tl.tensor) -> tl.tensor:
    """Without a sign, so that a NaN of either sign comes last."""
    return x.to(tl.uint64 if x.dtype == tl.float64 else tl.uint32, bitcast=True)


@triton.jit
def key_of(bits: tl.tensor) -> tl.tensor:
    """Every NaN gets one key."""
    KEY: tl.constexpr = tl.int64 if bits.dtype == tl.uint64 else tl.int32
    return tl.minimum(bits, no_key(KEY) - 1).to(KEY)


@triton.jit
def empty(count: tl.tensor, ROWS: tl.constexpr, SLOTS: tl.constexpr, KEY: tl.constexpr) -> tl.tuple:
    """Room for `count` in each row. An empty slot has a negative number of its own, and a spare one is never last."""
    slots = tl.arange(0, SLOTS)[None, :] + tl.zeros((ROWS, SLOTS), tl.int32)
    return tl.where(slots < count, no_key(KEY), -1).to(KEY), -1 - slots


@triton.jit
def _worst(keys: tl.tensor, numbers: tl.tensor) -> tl.tuple:
    """The key and the number of the last that is kept."""
    # Scalars let Triton spread the slots of a lone row over a whole warp, however the candidates lie.
    AXIS: tl.constexpr = None if keys.shape[0] == 1 else 1
    worst = tl.max(keys, AXIS, keep_dims=AXIS is not None)
    return worst, tl.max(tl.where(keys == worst, numbers, -LAST), AXIS, keep_dims=AXIS is not None)


@triton.jit
def _best_and_worst(keys: tl.tensor, numbers: tl.tensor, new_keys: tl.tensor, new_numbers: tl.tensor) -> tl.tuple:
    """The first of the new, the number of the last that is kept, and whether the one is to replace the other."""
    AXIS: tl.constexpr = None if keys.shape[0] == 1 else 1
    key = tl.min(new_keys, AXIS, keep_dims=AXIS is not None)
    number = tl.min(tl.where(new_keys == key, new_numbers, LAST), AXIS, keep_dims=AXIS is not None)
    worst, last = _worst(keys, numbers)
    return key, number, last, (key < worst) | ((key == worst) & (number < last) & (last >= 0))


@triton.jit
def keep(keys: tl.tensor, numbers: tl.tensor, new_keys: tl.tensor, new_numbers: tl.tensor) -> tl.tuple:
    """The best of what is kept and what is new, in no order. It takes a turn for each that gets in."""
    key, number, last, wins = _best_and_worst(keys, numbers, new_keys, new_numbers)
    while wins if keys.shape[0] == 1 else tl.max(wins.to(tl.int32)) > 0:
        replaced = wins & (numbers == last)
        keys, numbers = tl.where(replaced, key, keys), tl.where(replaced, number, numbers)
        new_keys = tl.where(new_numbers == number, no_key(keys.dtype), new_keys)
        key, number, last, wins = _best_and_worst(keys, numbers, new_keys, new_numbers)
    return keys, numbers


@triton.jit
def ranks(keys: tl.tensor, numbers: tl.tensor, count: tl.tensor) -> tl.tensor:
    """The place of each of the `count` that are kept, with the empty slots last. A spare slot gets -1."""
    places = tl.zeros_like(numbers) - 1
    for turn in loop(count.to(tl.int32)):
        taken = numbers == _worst(keys, numbers)[1]
        keys, places = tl.where(taken, -1, keys), tl.where(taken, count.to(tl.int32) - 1 - turn, places)
    return places


@triton.jit
def empty_bounds(count: tl.tensor, ROWS: tl.constexpr, SLOTS: tl.constexpr, PLACES: tl.constexpr) -> tl.tensor:
    """Room for `count` in each row of `keep_bounds`. An empty slot holds a NaN, and a spare one is negative."""
    slots = tl.arange(0, SLOTS)[None, :] + tl.zeros((ROWS, SLOTS), tl.int32)
    return tl.where(slots < count, LAST - (PLACES - 1) + slots, -1)


@triton.jit
def keep_bounds(
    keys: tl.tensor, new_keys: tl.tensor, first: tl.tensor, lists: tl.tensor, listed: tl.tensor, PLACES: tl.constexpr
) -> tl.tensor:
    """`keep` for lower bounds, in half the registers and instructions. The new are numbered from the `first`.

    A bound may be rounded down, and a tie may go either way. So a key's last bits, up to PLACES, say where it stands,
    and one minimum finds both. The numbers go straight to the `lists` in memory of those rows that are `listed`.
    """
    new_keys = new_keys & -PLACES | tl.arange(0, new_keys.shape[1])[None, :]
    key, worst = tl.min(new_keys, 1, keep_dims=True), tl.max(keys, 1, keep_dims=True)
    while tl.max((key < worst & -PLACES).to(tl.int32)) > 0:
        wins, slot = key < worst & -PLACES, worst & (PLACES - 1)
        tl.store(lists + slot, first + (key & (PLACES - 1)), wins & listed)
        keys = tl.where(keys == worst, tl.where(wins, key & -PLACES | slot, worst), keys)
        new_keys = tl.where(new_keys == key, LAST, new_keys)
        key, worst = tl.min(new_keys, 1, keep_dims=True), tl.max(keys, 1, keep_dims=True)
    return keys
