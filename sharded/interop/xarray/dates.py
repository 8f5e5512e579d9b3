"""The `.dt` accessor, which xarray runs on the driver for all arrays but Dask's."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from sharded.array import Array
from sharded.ops.base import ufuncs
from sharded.ops.base.joining import stack
from sharded.ops.user_functions.mapping import map_blocks


def _field(block: np.ndarray, name: str, dtype: Any, row: Any = ...) -> np.ndarray:
    from xarray.core import accessor_dt

    return accessor_dt._get_date_field(block, name, dtype)[row]


def _rounded(block: np.ndarray, name: str, freq: str) -> np.ndarray:
    from xarray.core import accessor_dt

    return accessor_dt._round_field(block, name, freq)


def field(original: Callable[..., Any], values: Any, name: str, dtype: Any) -> Any:
    if not isinstance(values, Array):
        return original(values, name, dtype)
    own, with_nat = (original(np.array([0, each], values.dtype), name, dtype).dtype for each in (0, "NaT"))
    if own.hasobject:
        return original(np.asarray(values), name, dtype)
    if with_nat != own and ufuncs.isnat(values).any():  # the data decides between integers and floats
        own = with_nat
    of_blocks = functools.partial(map_blocks, _field, values, name, dtype, dtype=own)
    return stack([of_blocks(row=row) for row in range(3)]) if name == "isocalendar" else of_blocks()


def rounded(original: Callable[..., Any], values: Any, name: str, freq: str) -> Any:
    if not isinstance(values, Array):
        return original(values, name, freq)
    return map_blocks(_rounded, values, name, freq, dtype=original(np.zeros(1, values.dtype), name, freq).dtype)


def formatted(original: Callable[..., Any], values: Any, date_format: str) -> Any:
    """The result is of Python objects."""
    return original(np.asarray(values) if isinstance(values, Array) else values, date_format)


def is_missing(original: Callable[..., Any], values: Any) -> Any:
    """For the mean of dates, xarray asks pandas."""
    return values != values if isinstance(values, Array) else original(values)
