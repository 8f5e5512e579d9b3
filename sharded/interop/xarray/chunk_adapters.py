"""Adapters for the places where xarray keeps Dask's chunks in order, or refuses chunks that Dask could not use."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import xarray as xr

from sharded.array import Array, node_of
from sharded.interop.xarray import mapping, stored_chunks
from sharded.interop.xarray.chunks import common_chunks, rechunk, with_chunks


def _is_sharded(variable: Any) -> bool:
    return isinstance(getattr(variable, "_data", variable), Array)


def _apply(original: Callable[..., Any], func: Any, *args: Any, **options: Any) -> Any:
    """A core dimension may have any chunks, since the devices take it whole in any case."""
    if options.get("dask") == "parallelized" and any(map(_is_sharded, args)):
        options["dask_gufunc_kwargs"] = {**(options.get("dask_gufunc_kwargs") or {}), "allow_rechunk": True}
    return original(func, *args, **options)


def _keeping_chunks(original: Callable[..., Any], variable: xr.Variable, *args: Any, **options: Any) -> Any:
    result = original(variable, *args, **options)
    if _is_sharded(variable):
        result.data = with_chunks(result.data, node_of(variable.data).chunks)
    return result


def _join_characters(original: Callable[..., Any], array: Any) -> Any:
    return original(rechunk(array, {-1: -1}) if isinstance(array, Array) and array.ndim else array)


def _chunk_sizes(original: Callable[..., Any], variables: Iterable[xr.Variable]) -> Any:
    """Variables whose chunks differ can be used together as they are, so this gives what `unify_chunks` would."""
    variables = list(variables)
    common = common_chunks((own.data, own.dims) for own in variables if _is_sharded(own))

    def unified(own: xr.Variable) -> xr.Variable:
        return own.copy(deep=False, data=with_chunks(own.data, [common[dim] for dim in own.dims]))

    return original([unified(own) if _is_sharded(own) else own for own in variables])


ADAPTERS: dict[str, Callable[..., Any]] = {
    "xarray.computation.apply_ufunc.apply_variable_ufunc": _apply,
    "xarray.Variable._shift_one_dim": _keeping_chunks,
    "xarray.Variable._roll_one_dim": _keeping_chunks,
    "xarray.core.dataset.get_chunksizes": _chunk_sizes,
    "xarray.core.dataarray.get_chunksizes": _chunk_sizes,
    "xarray.core.datatree.get_chunksizes": _chunk_sizes,
    "xarray.coding.strings.char_to_bytes": _join_characters,
    "xarray.map_blocks": mapping.map_blocks,
    "xarray.core.parallel.map_blocks": mapping.map_blocks,
    "xarray.backends.zarr.ZarrStore.set_variables": stored_chunks.set_variables,
}
