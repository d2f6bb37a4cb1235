"""Where in the user's code a call was made."""

import inspect
import os
import sys
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple


class Line(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        """With the file's name from the nearest folder that Python imports from."""
        names = [self.file.removeprefix(os.path.abspath(folder) + os.sep) for folder in sys.path]
        return f"{min([self.file, *names], key=len)}:{self.number}"


def callers() -> Iterator[FrameType]:
    """The frames that led here from outside this package, innermost first."""
    frame = inspect.currentframe()
    while frame:
        if frame.f_globals.get("__package__") != __package__:
            yield frame
        frame = frame.f_back


def library(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "").partition(".")[0]


def current_line() -> Line:
    """The innermost line that is neither torch's nor ours."""
    frame = next(frame for frame in callers() if library(frame) not in ("torch", "tritongrad"))
    return Line(frame.f_code.co_filename, frame.f_lineno)
