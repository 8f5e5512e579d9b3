"""Seconds, FLOPs and tables as people read them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

_PREFIXES = ("", "k", "M", "G", "T", "P", "E", "Z")


def format_seconds(seconds: float) -> str:
    scale, unit = (1e3, "ms") if seconds < 1 else (1, "s") if seconds < 7200 else (1 / 3600, "h")
    if 0 < seconds < 1e-4:
        scale, unit = 1e6, "us"
    return f"{float(f'{seconds * scale:.3g}'):g} {unit}"


def format_flops(flops: float) -> str:
    rounded = float(f"{flops:.3g}")
    power = min(len(_PREFIXES) - 1, (len(str(int(rounded))) - 1) // 3)
    return f"{rounded / 1000**power:.3g} {_PREFIXES[power]}FLOP"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


class Table(NamedTuple):
    """Its first column names the rows, and the others are amounts. A cell is plain text."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]

    def lines(self) -> Iterator[str]:
        rows = [self.header, *((f"  {name}", *amounts) for name, *amounts in self.rows)]
        first, *widths = (max(map(len, column)) for column in zip(*rows))
        for name, *amounts in rows:
            yield "  ".join([name.ljust(max(first, 30)), *map(str.rjust, amounts, (max(8, n) for n in widths))])
