"""Sizes and durations, as people type and read them."""

import argparse
import math
import re
import sys

_SIZE = re.compile(r"(\d+)\s*(?:([KMG])I?)?B?", re.IGNORECASE)
_PREFIXES = {"G": 1 << 30, "M": 1 << 20, "K": 1 << 10}


def parse_sizes(text: str) -> list[int]:
    """Read a list of byte counts such as `8,64K,1MiB`. Prefixes are powers of 1024."""
    sizes = []
    for item in text.split(","):
        match = _SIZE.fullmatch(item.strip())
        if match is None or int(match[1]) == 0:
            raise argparse.ArgumentTypeError(
                f"{item!r} is not a size; write positive whole numbers, as in 8,64K,1M,1G"
            )
        sizes.append(int(match[1]) * (_PREFIXES[match[2].upper()] if match[2] else 1))
        if sizes[-1] > sys.maxsize // 2:
            raise argparse.ArgumentTypeError(f"{item!r} is too large for an array")
    return sizes


def parse_seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds, such as 0.5")
    return seconds


def format_size(nbytes: int) -> str:
    for prefix, factor in _PREFIXES.items():
        if nbytes >= factor:
            return f"{nbytes / factor:.4g} {prefix}iB"
    return f"{nbytes} B"


def format_number(value: float) -> str:
    """At least three significant digits, and never an exponent."""
    decimals = max(0, 2 - math.floor(math.log10(abs(value)))) if value else 0
    return f"{value:,.{decimals}f}"
