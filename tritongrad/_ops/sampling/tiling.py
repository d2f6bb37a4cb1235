"""The tile rules of the sampling ops, measured on an H200."""

from tritongrad._core.layout import cdiv, power_of_two

HELD = 8
"""Rows of up to so many columns are kept in registers."""
WIDE = 256
"""For wider rows: the threads of a program, and the rows of a whole cloud, of a block and of the lists."""
THREADS = 128
"""For narrow rows. More warps take longer to agree on a choice than they save."""
WHOLE = 4096
"""The most rows of up to four fp32 columns that so many threads keep."""
BLOCK = 1024
"""The rows in a block of a cloud that needs rounds."""
LISTED = {1 << 17: 256, 1 << 30: 1024}
"""By a cloud's most rows, how many its groups list in all. Longer lists make fewer rounds, but slower choices."""
ENTRIES = 8, 32
"""The fewest and the most rows in one group's list."""
PROGRAMS = 2
"""How many programs share the rounds, for each multiprocessor."""
HELPERS = 1 << 14
"""Any packed cloud may be the one that needs all programs, but the grid offers at most so many."""
SORTED_ROWS, SORTED_K, SORTED_PAIRS = 1 << 14, 512, 3 << 27
"""Sorting along a curve pays from so many rows in a cloud, choices from each, and pairs of a row and a choice."""
LANES = 32
"""The threads of first_within."""


def held_width(width: int) -> int:
    return width if width <= HELD else 0


def whole_tile(rows: int, width: int, itemsize: int, clouds: int, k: int) -> tuple[int, int] | None:
    """The threads and the rows a thread with which one program keeps a whole cloud. None where it needs rounds."""
    if not held_width(width):
        return (WIDE, 1) if rows <= WIDE else None
    most = WHOLE // power_of_two(cdiv((width + 1) * itemsize, 20))
    if rows <= most:
        room = max(power_of_two(rows), 2 * THREADS)
        return THREADS, room // THREADS
    # Twice the threads still beat rounds where those have too few choices to make, or too few programs a cloud.
    return (2 * THREADS, most // THREADS) if rows <= 2 * most and (k < 512 or clouds > 32) else None


def listed_rows(rows: int) -> int:
    return next(listed for most, listed in LISTED.items() if rows <= most)


def sorts(clouds: int, rows: int, width: int, k: int) -> bool:
    """For the `rows` of all clouds. Fewer than 128 blocks take as long as 128, since they run side by side."""
    pairs = max(rows, 128 * BLOCK) * k
    return width <= 3 and rows // clouds >= SORTED_ROWS and k >= SORTED_K and pairs >= SORTED_PAIRS


def within_tile(queries: int, width: int) -> tuple[int, int]:
    """A warp's queries, and the rows that each of its lanes takes at a time."""
    return (1, 1) if not held_width(width) else (2, 8) if queries < 4096 and width <= 4 else (4, 4)
