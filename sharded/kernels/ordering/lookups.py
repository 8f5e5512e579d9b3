"""Looking needles up in one block of a table, and comparing rows as single values."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from sharded.kernels.elementwise import Kernel

Side = Literal["left", "right"]


@dataclass(frozen=True)
class SearchSorted:
    """Counts the entries that come before each needle. The counts of a table's blocks add up."""

    side: Side

    def __call__(self, table: np.ndarray, needles: np.ndarray) -> np.ndarray:
        return np.searchsorted(table, needles, self.side)


@dataclass(frozen=True)
class IsIn:
    def __call__(self, table: np.ndarray, needles: np.ndarray) -> np.ndarray:
        return np.isin(needles, table)


def interpolate(x: np.ndarray, xp: np.ndarray, fp: np.ndarray, left: Any, right: Any) -> np.ndarray:
    return np.interp(x, xp, fp, left[()], right[()])


def _differs(a: np.ndarray, b: np.ndarray, *, out: np.ndarray) -> None:
    out[...] = a != b


DIFFERS = Kernel("differs", _differs)
"""`!=` for records, which the ufunc does not take."""
