"""Numbers as people read them, and tables for the terminal."""

from collections.abc import Sequence


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _scaled(value: float, units: Sequence[str]) -> str:
    """Three significant digits of the largest unit that the value reaches, in steps of 1000."""
    step = 0
    while value >= 999.5 and step < len(units) - 1:
        value, step = value / 1000, step + 1
    return f"{value:.3g} {units[step]}" if value < 999.5 else f"{value:,.0f} {units[step]}"


def size(nbytes: float) -> str:
    return _scaled(nbytes, ("B", "kB", "MB", "GB", "TB"))


def duration(microseconds: float) -> str:
    if microseconds < 1e-3:
        return "under 1 ns"
    return _scaled(microseconds * 1000, ("ns", "µs", "ms", "s"))


def columns(rows: Sequence[Sequence[str]]) -> list[str]:
    """The first column is aligned on the left, and the others on the right."""
    widths = [max(map(len, column)) for column in zip(*rows)]
    return [
        "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip()
        for name, *cells in rows
    ]
