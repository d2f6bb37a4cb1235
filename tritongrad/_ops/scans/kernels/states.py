"""The steps that the engine takes with an `Operator`'s device functions.

A state is a tuple of words. With resets it has one more than the op knows: whether its stretch holds a reset. Such a
stretch replaces the one before it. Selecting, unlike multiplying by zero, keeps a NaN from crossing.
"""

import functools
from typing import Any

import triton
import triton.language as tl

from tritongrad._core.tiles import widen


@triton.jit
def _joined(earlier: tl.tuple, later: tl.tuple, COMBINE: tl.constexpr, WORDS: tl.constexpr) -> tl.tuple:
    state = COMBINE(*earlier[:WORDS], *later[:WORDS])
    if WORDS == 1:  # Triton's scan wants a lone word bare
        state = (state,)
    if len(later) > WORDS:
        state = choose(later[WORDS] != 0, later[:WORDS], state) + (earlier[WORDS] | later[WORDS],)
    return state


@functools.cache
def with_resets(combine: Any, words: int) -> Any:
    """`Operator.flat` for a scan with resets. A device function cannot take a varying number of arguments."""

    @triton.jit
    def two(a: tl.tensor, b: tl.tensor, cut: tl.tensor, p: tl.tensor, q: tl.tensor, later_cut: tl.tensor) -> tl.tuple:
        return _joined((a, b, cut), (p, q, later_cut), combine, 2)

    @triton.jit
    def three(
        a: tl.tensor,
        b: tl.tensor,
        c: tl.tensor,
        cut: tl.tensor,
        p: tl.tensor,
        q: tl.tensor,
        r: tl.tensor,
        later_cut: tl.tensor,
    ) -> tl.tuple:
        return _joined((a, b, c, cut), (p, q, r, later_cut), combine, 3)

    @triton.jit
    def four(
        a: tl.tensor,
        b: tl.tensor,
        c: tl.tensor,
        d: tl.tensor,
        cut: tl.tensor,
        p: tl.tensor,
        q: tl.tensor,
        r: tl.tensor,
        s: tl.tensor,
        later_cut: tl.tensor,
    ) -> tl.tuple:
        return _joined((a, b, c, d, cut), (p, q, r, s, later_cut), combine, 4)

    @triton.jit
    def six(
        a: tl.tensor,
        b: tl.tensor,
        c: tl.tensor,
        d: tl.tensor,
        e: tl.tensor,
        f: tl.tensor,
        cut: tl.tensor,
        p: tl.tensor,
        q: tl.tensor,
        r: tl.tensor,
        s: tl.tensor,
        t: tl.tensor,
        u: tl.tensor,
        later_cut: tl.tensor,
    ) -> tl.tuple:
        return _joined((a, b, c, d, e, f, cut), (p, q, r, s, t, u, later_cut), combine, 6)

    return {2: two, 3: three, 4: four, 6: six}.get(words)  # an op of one word joins its runs as `ordered` does


@triton.jit
def identity(like: tl.tensor, OP: tl.constexpr) -> tl.tuple:
    """The state of no steps."""
    state = ()
    for word in tl.static_range(len(OP.start)):
        state += (tl.full(like.shape, OP.start[word], OP.types[word]),)
    return state


@triton.jit
def choose(condition: tl.tensor, chosen: tl.tuple, others: tl.tuple) -> tl.tuple:
    words = ()
    for word in tl.static_range(len(chosen)):
        words += (tl.where(condition, chosen[word], others[word]),)
    return words


@triton.jit
def unless(condition: tl.tensor, NUMBER: tl.constexpr, element: tl.tensor) -> tl.tensor:
    """`element`, widened, with NUMBER in each of its parts where the condition holds."""
    if isinstance(element, tl.tensor):
        element = tl.where(condition, NUMBER, widen(element))
    else:
        element = tl.where(condition, NUMBER, element[0]), tl.where(condition, NUMBER, element[1])
    return element


@triton.jit
def join(earlier: tl.tuple, later: tl.tuple, OP: tl.constexpr) -> tl.tuple:
    """The state of two stretches, one after the other."""
    return _joined(earlier, later, OP.combine, OP.words)


@triton.jit
def across_groups(state: tl.tuple, OP: tl.constexpr) -> tl.tuple:
    """The inclusive scan of one state for each group."""
    return tl.associative_scan(state, 1, OP.flat)


@triton.jit
def values_at(runs: tl.tuple, AT: tl.constexpr, READS: tl.constexpr, OP: tl.constexpr) -> tl.tuple:
    """What the op reads at one step of a run, and then the step's own reset, if there are resets.

    The last RESETS runs are flags: any of the next step, and then the step's own. A look ahead ends at a reset.
    """
    RESETS: tl.constexpr = OP.resets
    values = ()
    for read in tl.static_range(len(runs) - RESETS):
        value = runs[read][AT]
        if RESETS == 2 and READS[read].ahead == 1:
            value = unless(runs[len(runs) - 2][AT] != 0, READS[read].past_ends, value)
        if READS[read].conjugate:
            value = value[0], -value[1]
        values += (value,)
    if RESETS == 0:
        found = values, ()
    else:
        found = values, ((runs[len(runs) - 1][AT] != 0).to(tl.int32),)
    return found


@triton.jit
def extended(state: tl.tuple, step: tl.tuple, position: tl.tensor, OP: tl.constexpr) -> tl.tuple:
    """`state` one `step` from `values_at` later. With no words, it is the state of that step alone."""
    values, reset = step
    own = OP.enter(values, position, OP.types[0]) + reset
    if len(state) == 0:
        state = own
    elif OP.advance is None:
        state = join(state, own, OP)
    elif len(reset) == 0:
        state = OP.advance(state, values)
    else:
        state = choose(reset[0] != 0, own[: OP.words], OP.advance(state[: OP.words], values)) + (
            state[OP.words] | reset[0],
        )
    return state


@triton.jit
def results_of(states: tl.tuple, step: tl.tuple, position: tl.tensor, OP: tl.constexpr) -> tl.tuple:
    """From `states` at the start of a line, before the step and after it."""
    EXCLUSIVE: tl.constexpr = OP.exclusive
    values, reset = step
    results = OP.leave(states[2], values, position)
    if EXCLUSIVE != 0:
        # Choosing among results, not states, lets the compiler share their arithmetic with the step before.
        without = OP.leave(states[1], values, position)
        if len(reset) > 0:
            without = choose(reset[0] != 0, OP.leave(states[0], values, position), without)
        within, results = results, ()
        for at in tl.static_range(len(within)):
            results += (without[at] if EXCLUSIVE >> at & 1 else within[at],)
    return results
