"""Checking once that a private API of torch still does what we need."""

import functools
import warnings
from collections.abc import Callable
from threading import Thread

import torch


def probe(consequence: str) -> Callable[[Callable[[], bool]], Callable[[], bool]]:
    """Decorates a check, which then runs once and warns of `consequence` if it fails or raises.

    A check must not run a backward pass: compiled autograd, if it is on just then, would take that over.
    """

    def passes(check: Callable[[], bool]) -> bool:
        outcome: list[object] = []

        def attempt() -> None:
            try:
                outcome.append(check())
            except Exception as error:
                outcome.append(error)

        # A new thread has none of the caller's grad mode, hooks, transforms or modes.
        thread = Thread(target=attempt)
        thread.start()
        thread.join()
        if outcome[0] is not True:
            cause = repr(outcome[0]) if outcome[0] else "it behaves differently"
            message = f"tritongrad cannot use a private API of torch {torch.__version__} ({cause}), so {consequence}."
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return outcome[0] is True

    return lambda check: functools.cache(functools.partial(passes, check))
