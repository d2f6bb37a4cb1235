"""The tile rules of the sampling ops, measured on an H200."""

from tritongrad._core.layout import power_of_two

HELD = 8
"""Rows of up to so many columns are kept in registers."""
THREADS = 128
"""Of a program that takes part in rounds."""
WHOLE = 4096
"""The most rows of three fp32 columns that one program samples from registers, with no rounds."""
BLOCK, LISTED = 1024, 1024
"""The rows in a block, and in the lists of all groups of a cloud."""
WIDE = 256
"""All four, for rows that are not kept in registers."""
GROUPS, ENTRIES = 128, 16
"""The most groups in a cloud, and the most rows that one lists."""
PROGRAMS = 1
"""How many programs share the rounds, for each multiprocessor."""
HELPERS = 1 << 14
"""Any packed cloud may be the one that needs all programs, but there are at most so many to offer."""
ORDERED = 1 << 26
"""From so many pairs of a row and a choice, it pays to sort the rows along a curve."""
REGISTERS = None
QUERIES, ROWS, LANES = 4, 4, 32
"""The tile of first_within: a warp's queries, and the rows that each of its lanes takes at a time."""


def held_width(width: int) -> int:
    return width if width <= HELD else 0


def whole_rows(rows: int, width: int, itemsize: int) -> int:
    """Room for a cloud of so many rows in one program, or 0 if they do not fit."""
    most = WHOLE // power_of_two((width + 1) * itemsize // 16) if held_width(width) else WIDE
    return max(power_of_two(rows), min(THREADS, most)) if rows <= most else 0


def sorts(clouds: int, rows: int, width: int, k: int) -> bool:
    """For the `rows` of all clouds."""
    return width <= 3 and rows // clouds > WHOLE and rows * k >= ORDERED


def whole_threads(rows: int) -> int:
    return max(THREADS, rows // 16)
