"""The best few of a stream of candidates, for each row of a tile.

A candidate is a key and a number. Keys are the bits of a magnitude, which order as it does, with NaN after inf. Of
equal keys, the lower number wins.
"""

import triton
import triton.language as tl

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
def _best_and_worst(keys: tl.tensor, numbers: tl.tensor, new_keys: tl.tensor, new_numbers: tl.tensor) -> tl.tuple:
    """The first of the new, the number of the last that is kept, and whether the one is to replace the other."""
    key, worst = tl.min(new_keys, 1, keep_dims=True), tl.max(keys, 1, keep_dims=True)
    number = tl.min(tl.where(new_keys == key, new_numbers, LAST), 1, keep_dims=True)
    last = tl.max(tl.where(keys == worst, numbers, -LAST), 1, keep_dims=True)
    return key, number, last, (key < worst) | ((key == worst) & (number < last) & (last >= 0))


@triton.jit
def keep(keys: tl.tensor, numbers: tl.tensor, new_keys: tl.tensor, new_numbers: tl.tensor) -> tl.tuple:
    """The best of what is kept and what is new, in no order. It takes a turn for each that gets in."""
    key, number, last, wins = _best_and_worst(keys, numbers, new_keys, new_numbers)
    while tl.max(wins.to(tl.int32)) > 0:
        replaced = wins & (numbers == last)
        keys, numbers = tl.where(replaced, key, keys), tl.where(replaced, number, numbers)
        new_keys = tl.where(new_numbers == number, no_key(keys.dtype), new_keys)
        key, number, last, wins = _best_and_worst(keys, numbers, new_keys, new_numbers)
    return keys, numbers
