"""The chunk manager. xarray reaches it through the entry points in `_sharded_xarray`."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
from xarray.core import indexing
from xarray.namedarray.parallelcompat import ChunkManagerEntrypoint, list_chunkmanagers

from _sharded_xarray import OptInGuard
from sharded.array import Array, gather_limit, node_of
from sharded.control import block_until_ready
from sharded.interop.xarray import reading, writing
from sharded.ops.base.shapes import expand_dims
from sharded.ops.creation.arrays import asarray, full
from sharded.ops.indexing.indexing import take
from sharded.ops.user_functions.gufuncs import apply_gufunc
from sharded.ops.user_functions.mapping import map_blocks
from sharded.storage.saving import DEFAULT_CHUNK_BYTES


def _full(shape: Any, fill_value: Any, *, dtype: Any = None, chunks: Any = None) -> Any:
    return np.full(shape, fill_value, dtype) if np.dtype(dtype).hasobject else full(shape, fill_value, dtype)


def _first_length(chunks: Any) -> Any:
    return chunks[0] if isinstance(chunks, tuple | list) else chunks


class ShardedManager(ChunkManagerEntrypoint[Any]):
    """xarray's interface to sharded arrays. The planner chooses the blocks, so requests for chunks change nothing."""

    def __init__(self) -> None:
        self.array_cls = Array

    @property
    def array_api(self) -> Any:
        return SimpleNamespace(full=_full)

    def chunks(self, data: Any) -> Any:
        return data.chunks

    def normalize_chunks(
        self, chunks: Any, shape: Any = None, limit: Any = None, dtype: Any = None, previous_chunks: Any = None
    ) -> Any:
        """The file's own chunks, whatever was asked for."""
        normal = []
        for length, own in zip(shape, previous_chunks or shape):
            count, rest = divmod(length, unit := max(1, _first_length(own)))
            normal.append((unit,) * count + ((rest,) if rest or not count else ()))
        return tuple(normal)

    def get_auto_chunk_size(self) -> int:
        return DEFAULT_CHUNK_BYTES

    def rechunk(self, data: Any, chunks: Any, **options: Any) -> Any:
        return data

    def unify_chunks(self, *args: Any, **options: Any) -> Any:
        arrays, dims = args[::2], args[1::2]
        return {dim: own for x, names in zip(arrays, dims) for dim, own in zip(names, x.chunks)}, list(arrays)

    def from_array(self, data: Any, chunks: Any, **options: Any) -> Any:
        """Python objects, such as strings of any length and cftime dates, stay with xarray."""
        is_lazy = isinstance(data, indexing.ImplicitToExplicitIndexingAdapter)
        if not isinstance(data.dtype, np.dtype) or data.dtype.hasobject:
            return data.array if is_lazy else data
        if not is_lazy:
            return asarray(data)
        from_file = isinstance(chunks, tuple) and all(isinstance(own, tuple) for own in chunks)
        return reading.from_lazy(data, tuple(map(_first_length, chunks)) if from_file else data.shape)

    def compute(self, *data: Any, **options: Any) -> tuple[Any, ...]:
        for x in data:
            if isinstance(x, Array) and x.nbytes > gather_limit(node_of(x)):
                raise MemoryError(
                    f"a variable of shape {x.shape} is above the gather_limit: write it with to_zarr or to_netcdf, "
                    "keep it on the devices with persist, or raise the limit in sh.init"
                )
        return tuple(np.asarray(x) if isinstance(x, Array) else x for x in self.persist(*data))

    def persist(self, *data: Any, **options: Any) -> tuple[Any, ...]:
        block_until_ready([x for x in data if isinstance(x, Array)])
        return data

    def shuffle(self, x: Any, indexer: list[list[int]], axis: int, chunks: Any) -> Any:
        return take(x, np.concatenate(indexer), axis=axis)

    def reduction(
        self,
        arr: Any,
        func: Callable[..., Any],
        combine_func: Any = None,
        aggregate_func: Any = None,
        axis: Any = None,
        dtype: Any = None,
        keepdims: bool = False,
    ) -> Any:
        axes = tuple(range(arr.ndim)) if axis is None else tuple(np.atleast_1d(axis).tolist())

        def reduce_block(block: np.ndarray) -> Any:
            return (aggregate_func or func)(func(block, axis=axes, keepdims=True), axis=axes, keepdims=False)

        result = map_blocks(reduce_block, arr, dtype=dtype, drop_axis=axes)
        return expand_dims(result, axes) if keepdims else result

    def map_blocks(self, func: Callable[..., Any], *args: Any, chunks: Any = None, **options: Any) -> Any:
        return map_blocks(func, *args, chunks=chunks and tuple(map(_first_length, chunks)), **options)

    def apply_gufunc(
        self,
        func: Callable[..., Any],
        signature: str,
        *args: Any,
        output_dtypes: Any = None,
        allow_rechunk: bool = True,
        meta: Any = None,
        **options: Any,
    ) -> Any:
        # Where Dask is absent, xarray sends its quantile here, though that is written in array operations.
        if getattr(getattr(func, "func", func), "__qualname__", "").startswith("Variable.quantile."):
            return func(*args)
        if output_dtypes is None and meta is not None:
            output_dtypes = [each.dtype for each in (meta if isinstance(meta, tuple) else [meta])]
        return apply_gufunc(func, signature, *args, output_dtypes=output_dtypes, **options)

    def store(self, sources: Any, targets: Any, **options: Any) -> Any:
        if not isinstance(sources, Sequence):
            sources, targets = [sources], [targets]
        write = functools.partial(writing.store, sources, targets, options.get("regions") or [None] * len(sources))
        if options.get("compute", True):
            return write()
        # With compute=False, xarray itself returns a Dask object, which runs what we return here.
        return importlib.import_module("dask").delayed(write)()


def register() -> None:
    """Does what the entry points do, for a sharded that is on the import path but was not installed."""
    if "sharded" not in (managers := list_chunkmanagers()):
        managers["sharded"] = ShardedManager()
        if OptInGuard.available:
            managers["sharded-opt-in-guard"] = cast(Any, OptInGuard())
