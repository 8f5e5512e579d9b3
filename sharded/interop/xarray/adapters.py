"""The places where xarray has no hook for a chunk manager. Each adapter passes on all calls without sharded arrays."""

from __future__ import annotations

import functools
import math
import pkgutil
from collections.abc import Callable
from typing import Any

import numpy as np
import xarray as xr
from xarray.core import indexing, nputils

from sharded.array import Array
from sharded.interop.xarray import chunk_adapters, cumulative, dates, gaps, grouping, internals, mixing, writing
from sharded.ops.base.shapes import moveaxis
from sharded.ops.math.einsum import einsum
from sharded.ops.user_functions.gufuncs import apply_gufunc
from sharded.running import current_limits
from sharded.storage.saving import default_chunks, without_absurd_padding
from sharded.storage.zarr.options import default_compressors


def _holds_sharded(obj: Any) -> bool:
    variables = obj.variables.values() if isinstance(obj, xr.Dataset) else [getattr(obj, "variable", obj)]
    return any(isinstance(getattr(variable, "_data", None), Array) for variable in variables)


def _get_points(original: Callable[..., Any], adapter: Any, indexer: Any) -> Any:
    """xarray refuses vectorised indexing to any array that follows the Array API standard."""
    if not isinstance(adapter.array, Array):
        return original(adapter, indexer)
    return nputils.NumpyVIndexAdapter(adapter.array)[indexer.tuple]


def _set_points(original: Callable[..., Any], adapter: Any, indexer: Any, value: Any) -> None:
    if not isinstance(adapter.array, Array):
        return original(adapter, indexer, value)
    nputils.NumpyVIndexAdapter(adapter.array)[indexer.tuple] = value


def _set_outer(original: Callable[..., Any], adapter: Any, indexer: Any, value: Any) -> None:
    """xarray would pair the lists of several axes up, rather than cross them."""
    if not isinstance(adapter.array, Array):
        return original(adapter, indexer, value)
    adapter.array[indexing._outer_to_numpy_indexer(indexer, adapter.array.shape)] = value


def _chunk(original: Callable[..., Any], obj: Any, *args: Any, **options: Any) -> Any:
    """A plain `.chunk()` would hand a sharded array to Dask, which gathers it."""
    if options.get("chunked_array_type") is None and _holds_sharded(obj):
        options["chunked_array_type"] = "sharded"
    return original(obj, *args, **options)


def _fit_series(lhs: np.ndarray, rcond: float | None, block: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    coefficients, residuals = nputils.least_squares(lhs, np.moveaxis(block, -1, 0), rcond=rcond, skipna=True)
    return np.moveaxis(coefficients, 0, -1), residuals.reshape(block.shape[:-1])


def _least_squares(original: Callable[..., Any], lhs: Any, rhs: Any, rcond: Any = None, skipna: bool = False) -> Any:
    """To skip NaNs, xarray would collect the fit of every series in a NumPy array, on the driver."""
    if not (isinstance(rhs, Array) and skipna):
        return original(lhs, rhs, rcond=rcond, skipna=skipna)
    fit_series, sizes = functools.partial(_fit_series, lhs, rcond), {"k": lhs.shape[1]}
    coefficients, residuals = apply_gufunc(
        fit_series, "(n)->(k),()", moveaxis(rhs, 0, -1), output_dtypes=[float] * 2, output_sizes=sizes
    )
    return moveaxis(coefficients, -1, 0), residuals


def _einsum(original: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """xarray refuses arrays of two libraries, or has opt_einsum hand them all to one."""
    return (einsum if any(isinstance(x, Array) for x in args) else original)(*args, **options)


def _unravel_index(original: Callable[..., Any], index: Any, shape: Any) -> Any:
    """For the result of an `argmax`, whose bounds need no run to check them."""
    if not isinstance(index, Array):
        return original(index, shape)
    return tuple(index // math.prod(shape[axis + 1 :]) % length for axis, length in enumerate(shape))


def _suits_flox(original: Callable[..., Any], obj: Any) -> bool:
    """flox takes any chunked array for one of Dask's or Cubed's."""
    return not _holds_sharded(obj) and original(obj)


def _describe(original: Callable[..., Any], obj: Any) -> str:
    """The array's own `repr` shows values, and so runs work."""
    return obj.data._repr_inline_(None) if _holds_sharded(obj) else original(obj)


def _zarr_encoding(original: Callable[..., Any], variable: Any, *args: Any, **options: Any) -> Any:
    """xarray would store the array's one chunk as one Zarr chunk, and without a checksum."""
    if _holds_sharded(variable) and variable.ndim and not variable.encoding.get("chunks"):
        variable = variable.copy(deep=False)
        variable.encoding["chunks"] = variable.encoding.get("shards") or default_chunks(
            variable.shape, variable.dtype, current_limits().memory
        )
    encoding = original(variable, *args, **options)
    if _holds_sharded(variable) and isinstance(chunks := encoding.get("chunks"), tuple):
        encoding["chunks"] = chunks = without_absurd_padding(chunks, variable.shape, variable.dtype)
        if isinstance(shards := encoding.get("shards"), tuple):
            cut = without_absurd_padding(shards, variable.shape, variable.dtype)
            encoding["shards"] = (
                shards if cut == shards else tuple(-(-n // unit) * unit for n, unit in zip(cut, chunks))
            )
    if _holds_sharded(variable) and encoding.get("compressors", "auto") == "auto":
        encoding["compressors"] = default_compressors(options["zarr_format"])
    return encoding


_ADAPTERS: dict[str, Callable[..., Any]] = {
    **chunk_adapters.ADAPTERS,
    "xarray.core.indexing.ArrayApiIndexingAdapter._vindex_get": _get_points,
    "xarray.core.indexing.ArrayApiIndexingAdapter._vindex_set": _set_points,
    "xarray.core.indexing.ArrayApiIndexingAdapter._oindex_set": _set_outer,
    "xarray.Dataset.chunk": _chunk,
    "xarray.Variable.chunk": _chunk,
    "xarray.Dataset.to_dask_dataframe": mixing.to_dask_dataframe,
    **grouping.ADAPTERS,
    "xarray.computation.fit.least_squares": _least_squares,
    "xarray.computation.rolling.DataArrayRolling.reduce": cumulative.reduce,
    "xarray.computation.rolling.DataArrayRolling._counts": cumulative.counts,
    "xarray.core.accessor_dt._get_date_field": dates.field,
    "xarray.core.accessor_dt._round_field": dates.rounded,
    "xarray.core.accessor_dt._strftime": dates.formatted,
    "xarray.core.duck_array_ops.einsum": _einsum,
    "xarray.core.duck_array_ops.pandas_isnull": dates.is_missing,
    "xarray.core.duck_array_ops.unravel_index": _unravel_index,
    "xarray.core.duck_array_ops.where": mixing.where,
    "xarray.core.indexing.apply_indexer": mixing.apply_indexer,
    "xarray.core.missing.push": gaps.push,
    "xarray.structure.merge.unique_variable": mixing.unique_variable,
    "xarray.core.groupby.contains_only_chunked_or_numpy": _suits_flox,
    "xarray.core._aggregations.contains_only_chunked_or_numpy": _suits_flox,
    "xarray.core.formatting.short_data_repr": _describe,
    "xarray.core.formatting_html.short_data_repr": _describe,
    "xarray.backends.zarr.extract_zarr_variable_encoding": _zarr_encoding,
    "xarray.backends.zarr.ZarrStore.store": writing.store_variables,
}


def _adapted(original: Callable[..., Any], adapter: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def adapted(*args: Any, **options: Any) -> Any:
        return adapter(original, *args, **options)

    return adapted


def install() -> None:
    """Finds every target before it changes any."""
    originals = internals.resolve(_ADAPTERS)
    for (target, adapter), original in zip(_ADAPTERS.items(), originals):
        owner, _, name = target.rpartition(".")
        setattr(pkgutil.resolve_name(owner), name, _adapted(original, adapter))
