"""Dates that are written as text."""

from __future__ import annotations

import numpy as np

UNITS = ("generic", "Y", "M", "W", "D", "h", "m", "s", "ms", "us", "ns", "ps", "fs", "as")


def finest_unit(text: np.ndarray) -> np.ndarray:
    """The place in `UNITS` of the unit that a block's dates need."""
    return np.array(UNITS.index(np.datetime_data(text.astype("M8").dtype)[0]), np.intp)
