"""Operations in which sharded arrays meet data that xarray keeps on the driver, or are compared with each other."""

from __future__ import annotations

import uuid
from collections.abc import Callable
from typing import Any

import numpy as np
import xarray as xr
from xarray.core import indexing

from sharded import labelled
from sharded.array import Array
from sharded.ops.creation.arrays import asarray


def _fetched(x: Any) -> Any:
    return np.asarray(x) if isinstance(x, Array) else x


def _as_slice(key: Any) -> Any:
    """Positions that follow one another, as aligning gives them, need no gather."""
    is_run = isinstance(key, np.ndarray) and key.ndim == 1 and key.size and key[0] >= 0 and (np.diff(key) == 1).all()
    return slice(int(key[0]), int(key[-1]) + 1) if is_run else key


def apply_indexer(original: Callable[..., Any], indexable: Any, indexer: Any) -> Any:
    """Lazy positions in an array in memory, such as a coordinate: it goes to the devices, unless it cannot."""
    is_ours = isinstance(getattr(indexable, "array", None), Array)
    if is_ours and isinstance(indexer, indexing.OuterIndexer):
        keys = tuple(map(_as_slice, indexer.tuple))
        if all(
            isinstance(key, slice) and (key.stop or 0) <= length for key, length in zip(keys, indexable.array.shape)
        ):
            return indexable.array[keys].copy()
    if is_ours or not any(isinstance(each, Array) for each in indexer.tuple):
        return original(indexable, indexer)
    is_in_memory = isinstance(indexable, indexing.NumpyIndexingAdapter | indexing.PandasIndexingAdapter)
    if not (is_in_memory and isinstance(indexable.dtype, np.dtype)) or indexable.dtype.hasobject:
        return original(indexable, type(indexer)(tuple(map(_fetched, indexer.tuple))))
    return original(indexing.as_indexable(asarray(np.asarray(indexable))), indexer)


def where(original: Callable[..., Any], condition: Any, x: Any, y: Any) -> Any:
    """The devices hold no Python objects, such as the dates of a model calendar, so the condition comes to them."""
    if isinstance(condition, Array) and any(isinstance(each, np.ndarray) and each.dtype.hasobject for each in (x, y)):
        condition, x, y = map(_fetched, (condition, x, y))
    return original(condition, x, y)


def unique_variable(
    original: Callable[..., Any], name: Any, variables: Any, compat: Any = "broadcast_equals", equals: Any = None
) -> Any:
    """To compare the variables of one name in a merge, xarray would load the first."""
    first, *others = variables
    if equals is not None or not others or compat == "override" or not isinstance(first._data, Array):
        return original(name, variables, compat, equals)
    compare = getattr(first, "broadcast_equals" if compat == "minimal" else getattr(compat, "_value", compat))
    are_same = all(other._data is first._data and other.dims == first.dims for other in others)
    return are_same or None, original(name, variables, compat, all(map(compare, others)))[1]


class _ForDask:
    """An array's present values, under a name. Dask would make one from a pickle, which fetches them."""

    def __init__(self, x: Array) -> None:
        self._x, self._name = x.copy(), uuid.uuid4().hex
        self.shape, self.dtype, self.ndim = x.shape, x.dtype, x.ndim

    def __dask_tokenize__(self) -> str:
        return self._name

    def __getitem__(self, index: Any) -> np.ndarray:
        return np.asarray(self._x[index])


def to_dask_dataframe(original: Callable[..., Any], dataset: Any, *args: Any, **options: Any) -> Any:
    """Dask fetches each declared chunk when it needs that."""
    if not labelled.variables(dataset):
        return original(dataset, *args, **options)
    import dask.array

    for each in labelled.variables(dataset := dataset.copy(deep=False)):
        x = each.data
        each.data = dask.array.from_array(_ForDask(x), x.chunks, meta=np.empty(0, x.dtype))
    with xr.set_options(chunk_manager="dask"):
        return original(dataset, *args, **options)
