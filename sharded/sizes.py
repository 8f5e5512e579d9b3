"""Byte counts as people write and read them."""

from __future__ import annotations

import math
import numbers
import re

_BINARY = ("B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB")
_SIZE = re.compile(r"\s*(\d[\d_]*\.?\d*(?:e\d+)?|\.\d+)\s*(?:([kmgtp])(i?)b?|b?)\s*", re.IGNORECASE)


def parse_bytes(size: object, name: str) -> int:
    """A number of bytes, or a text such as "512MiB" or "2 GB"."""
    if isinstance(size, numbers.Real) and not isinstance(size, bool) and 0 <= float(size) < math.inf:
        return int(float(size))
    if isinstance(size, str) and (match := _SIZE.fullmatch(size)):
        number, prefix, binary = match.groups()
        return int(float(number) * (1024 if binary else 1000) ** ("kmgtp".index(prefix.lower()) + 1 if prefix else 0))
    raise ValueError(f"{name} must be a number of bytes or a size such as '512MiB', not {size!r}")


def format_bytes(count: float, round_up: bool = False) -> str:
    """With `round_up`, a whole number with no space, which can be given back as a limit."""
    power = min(len(_BINARY) - 1, max(0, int(count).bit_length() - (5 if round_up else 1)) // 10)
    scaled = count / 1024**power
    if round_up:
        return f"{math.ceil(scaled)}{_BINARY[power]}"
    return f"{scaled:.0f} {_BINARY[power]}" if scaled >= 100 or not power else f"{scaled:.3g} {_BINARY[power]}"
