"""Byte counts for people."""

import math

UNITS = ("B", "kB", "MB", "GB", "TB")


def human_size(size: float, *, up: bool = False) -> str:
    """In powers of 1000, as the Hub shows them. A size that someone must provide is rounded `up`."""
    power = next((n for n in range(len(UNITS)) if size < 999.95 * 1000**n), len(UNITS) - 1)
    tenths = (math.ceil if up else round)(10 * size / 1000**power)
    return f"{tenths / 10:.{1 if power else 0}f} {UNITS[power]}"
