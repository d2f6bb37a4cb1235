"""Checking once that a private API of torch still does what we need."""

import functools
import warnings
from collections.abc import Callable
from threading import Thread

import torch


def on_new_thread(check: Callable[[], bool]) -> bool | BaseException:
    """What `check` returns or raises with none of the caller's grad mode, autocast, hooks, transforms or modes."""
    outcome: list[bool | BaseException] = []

    def attempt() -> None:
        try:
            outcome.append(check())
        except BaseException as error:
            outcome.append(error)

    # An executor would refuse the work once the main thread has ended, though others may still be training.
    thread = Thread(target=attempt)
    thread.start()
    thread.join()
    return outcome[0]


def probe(consequence: str) -> Callable[[Callable[[], bool]], Callable[[], bool]]:
    """Decorates a check, which then runs once and warns of `consequence` if it fails or raises.

    A check must not run a backward pass: compiled autograd, if it is on just then, would take that over.
    """

    def passes(check: Callable[[], bool]) -> bool:
        if (outcome := on_new_thread(check)) is not True:
            cause = repr(outcome) if outcome else "it behaves differently"
            message = f"tritongrad cannot use a private API of torch {torch.__version__} ({cause}), so {consequence}."
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return outcome is True

    return lambda check: functools.cache(functools.partial(passes, check))
