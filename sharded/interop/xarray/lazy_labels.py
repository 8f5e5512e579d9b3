"""The codes of lazy labels that are numbers. xarray's own are slower, and make each device import pandas."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from xarray.groupers import BinGrouper, UniqueGrouper

from sharded.kernels.dtypes import kind_of
from sharded.ops.ordering.groups import codes_of

_EXACT = 1 << 53
"""Integers below this compare as their floats do."""


def _numbers(values: Any) -> np.ndarray | None:
    """As floats, if they are distinct numbers that those tell apart."""
    values = np.asarray(values)
    if kind_of(values.dtype) not in "iuf" or values.itemsize > 8 or values.ndim != 1 or not values.size:
        return None
    floats = values.astype(float)
    is_exact = (np.isinf(floats) | (abs(floats) < _EXACT)).all()
    return floats if is_exact and len(np.unique(floats)) == len(floats) else None


def with_own_codes(grouper: Any, labels: xr.DataArray, codes: xr.DataArray) -> xr.DataArray:
    """The same `codes` by a search in a table of edges, if the grouper is one that such a table describes."""
    if kind_of(labels.dtype) not in "iuf" or labels.dtype.itemsize > 8 or not labels.ndim:
        return codes
    side: Any = "right"
    if type(grouper) is UniqueGrouper and (values := _numbers(grouper.labels)) is not None and values.max() < np.inf:
        order = values.argsort()
        edges = np.stack([values[order], np.nextafter(values[order], np.inf)], axis=1).reshape(-1)
        inner = np.stack([order, np.full(len(order), -1)], axis=1).reshape(-1)[:-1]
    elif type(grouper) is BinGrouper and (values := _numbers(grouper.bins)) is not None:
        has_own_order = grouper.labels is not None and not pd.Index(list(grouper.labels)).is_unique
        if (
            has_own_order
            or isinstance(grouper.labels, pd.Categorical)
            or (grouper.include_lowest and values[0] == -np.inf)
        ):
            return codes
        edges, inner, side = values, np.arange(len(values) - 1), "left" if grouper.right else "right"
        if grouper.right and grouper.include_lowest:
            edges[0] = np.nextafter(edges[0], -np.inf)
    else:
        return codes
    table = np.concatenate([[-1], inner, [-1]]).astype(np.min_scalar_type(-1 - len(edges)))
    return codes.copy(data=codes_of(labels.data, side, edges, table))
