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
from sharded.array import Array, node_of
from sharded.control import block_until_ready
from sharded.interop.xarray import reading, writing
from sharded.interop.xarray.chunks import along_axis, common_chunks, per_axis, rechunk, requested, with_chunks
from sharded.ops.base.shapes import expand_dims
from sharded.ops.creation.arrays import asarray, full
from sharded.ops.indexing.indexing import take
from sharded.ops.user_functions.gufuncs import call_gufunc
from sharded.ops.user_functions.mapping import map_blocks
from sharded.ops.user_functions.whole_axes import BLOCKS_IN_SCRATCH
from sharded.running import current_limits, gather_limit
from sharded.sharding.chunking import Chunked, Standing
from sharded.storage.saving import DEFAULT_CHUNK_BYTES

_GUFUNC_OPTIONS = ("output_sizes", "vectorize", "axes", "axis", "keepdims")


def _full(shape: Any, fill_value: Any, *, dtype: Any = None, chunks: Any = None) -> Any:
    if np.dtype(dtype).hasobject:
        return np.full(shape, fill_value, dtype)
    return _newly_chunked(full(shape, fill_value, dtype), chunks, None)


def _first_length(chunks: Any) -> Any:
    return chunks[0] if isinstance(chunks, tuple | list) else chunks


class _Stored(tuple[int, ...]):
    """The lengths of a file's chunks along an axis, on their way from `normalize_chunks` to `from_array`.

    The devices read those whatever is declared, so xarray has no cause to warn of requests that cut across them.
    """

    declared: Chunked


def _newly_chunked(x: Array, request: Any, own: Any) -> Array:
    """`own` are the chunks that the source has, if any. xarray gives an axis's length where none were asked for."""
    requests, previous = per_axis(request, x.ndim), []
    for axis, (length, asked) in enumerate(zip(x.shape, requests)):
        previous.append(along_axis(own[axis] if own else -1, length, Standing.FOUND))
        if isinstance(asked, _Stored):
            previous[axis], requests[axis] = asked.declared, None
        elif np.array_equal(asked, length) or np.array_equal(asked, [length]):
            requests[axis] = None
    return with_chunks(x, requested(requests, x.shape, x.dtype, previous))


class ShardedManager(ChunkManagerEntrypoint[Any]):
    """xarray's interface to sharded arrays. Chunks are only declared: the planner chooses the blocks."""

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
        previous = previous_chunks or shape
        stored = [along_axis(own, length, Standing.FOUND) for own, length in zip(previous, shape)]
        requests = [None if np.array_equal(*pair) else pair[0] for pair in zip(per_axis(chunks, len(shape)), previous)]
        normal = [_Stored(own.lengths(length)) for own, length in zip(stored, shape)]
        for lengths, own in zip(normal, requested(requests, shape, np.dtype(dtype), stored)):
            lengths.declared = own
        return tuple(normal)

    def get_auto_chunk_size(self) -> int:
        return DEFAULT_CHUNK_BYTES

    def rechunk(self, data: Any, chunks: Any, **options: Any) -> Any:
        return rechunk(data, chunks)

    def unify_chunks(self, *args: Any, **options: Any) -> Any:
        pairs = list(zip(args[::2], args[1::2]))
        common = common_chunks(pairs)
        arrays = [with_chunks(x, [common[dim] for dim in dims]) for x, dims in pairs]
        return {dim: own for x, (_, dims) in zip(arrays, pairs) for dim, own in zip(dims, x.chunks)}, arrays

    def from_array(self, data: Any, chunks: Any, **options: Any) -> Any:
        """Python objects, such as strings of any length and cftime dates, stay with xarray."""
        is_lazy = isinstance(data, indexing.ImplicitToExplicitIndexingAdapter)
        if not isinstance(data.dtype, np.dtype) or data.dtype.hasobject:
            return data.array if is_lazy else data
        if not is_lazy:
            own = getattr(data, "chunks", None)
            return _newly_chunked(asarray(data), chunks, own if isinstance(own, tuple) else None)
        from_file = isinstance(chunks, tuple) and all(isinstance(own, _Stored) for own in chunks)
        x = reading.from_lazy(data, tuple(map(_first_length, chunks)) if from_file else data.shape)
        return _newly_chunked(x, chunks, None)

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
        """No group is cut."""
        result, usual = take(x, np.concatenate(indexer), axis=axis), x.shape[axis] // len(x.chunks[axis])
        lengths = [0]
        for group in indexer:
            if lengths[-1] + len(group) > usual:
                lengths.append(0)
            lengths[-1] += len(group)
        return rechunk(result, {axis: lengths})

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
        own = {name: options.pop(name) for name in _GUFUNC_OPTIONS if name in options}
        own["block_bytes"] = current_limits().scratch // BLOCKS_IN_SCRATCH
        return call_gufunc(func, signature, args, options, output_dtypes=output_dtypes, for_xarray=True, **own)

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
