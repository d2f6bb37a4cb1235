"""The formatter of every table that the library and its benchmarks print."""

from collections.abc import Iterable, Sequence


def format_table(headings: Sequence[str], rows: Iterable[Sequence[object]], *, markdown: bool = False) -> str:
    """Pad the cells into columns. In Markdown, all columns but the first are aligned to the right."""
    lines = [list(map(str, row)) for row in (headings, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    if not markdown:
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
    first, *rest = (max(width, 3) for width in widths)
    lines.insert(1, ["-" * first, *("-" * (width - 1) + ":" for width in rest)])
    return "\n".join(f"| {' | '.join([line[0].ljust(first), *map(str.rjust, line[1:], rest)])} |" for line in lines)
