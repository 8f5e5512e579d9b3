"""The chunks that `to_zarr` gives a variable, from those that it declares."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Hashable
from typing import Any

import xarray as xr

from sharded.array import Array, current_limits
from sharded.interop.xarray.chunks import declared, with_chunks
from sharded.sharding.box import Shape
from sharded.sharding.chunking import Standing
from sharded.sizes import format_bytes
from sharded.storage.saving import default_chunks

CHUNKS_IN_SCRATCH = 8
"""Writing a chunk takes its block, the copies that its codecs make, and room for what computes it."""


def _shorter(length: int, most: int) -> int:
    """A divisor if a long one exists, so that regions of the declared chunks still line up."""
    counts = range(least := -(-length // max(1, most)), 2 * least + 1)
    return -(-length // next((count for count in counts if length % count == 0), least))


def _shrunk(chunk: Shape, axes: list[int], elements: int) -> Shape:
    lengths = list(chunk)
    for axis in axes:
        lengths[axis] = _shorter(lengths[axis], elements * lengths[axis] // math.prod(lengths))
    return tuple(lengths)


def chunks_to_store(x: Array, name: Hashable) -> Shape | None:
    """The longest chunk along each axis, cut if it could not be written. None if nothing is asked for or cut."""
    chunks, limits = declared(x), current_limits()
    if not any(own.cuts or own.standing == Standing.ASKED for own in chunks):
        return None
    wanted = tuple(max(1, own.longest(length)) for own, length in zip(chunks, x.shape))
    most = max(1, limits.scratch // CHUNKS_IN_SCRATCH // max(1, x.itemsize))
    if math.prod(wanted) <= most:
        return wanted
    asked = [axis for axis, own in enumerate(chunks) if own.standing == Standing.ASKED]
    others = sorted(set(range(x.ndim)) - set(asked), key=lambda axis: (chunks[axis].standing, axis))
    chunk = _shrunk(wanted, others, math.prod(default_chunks(x.shape, x.dtype, limits.memory)))
    chunk = _shrunk(chunk, asked, most)
    if any(chunk[axis] != wanted[axis] for axis in asked):
        warnings.warn(
            f"{name!r} is stored in chunks of {chunk}, since chunks of {wanted} are too large to write in a "
            f"memory_limit of {format_bytes(limits.memory)}: ask for smaller ones, or raise the limit",
            stacklevel=2,
        )
    return chunk


def _overrides_encoding(variable: xr.Variable) -> bool:
    """Whether chunks that were asked for cut across those which the encoding has kept from the variable's source."""
    encoding = variable.encoding
    units = encoding.get("shards") or encoding["chunks"]
    if tuple(encoding.get("preferred_chunks", {}).values()) != units or len(units) != variable.ndim:
        return False
    asked = [(own, unit) for own, unit in zip(declared(variable.data), units) if own.standing == Standing.ASKED]
    return any(not isinstance(unit, int) or cut % unit for own, unit in asked for cut in own.cuts)


def _prepared(variable: xr.Variable, name: Hashable, is_new: bool) -> xr.Variable:
    """Without declared chunks, which xarray would require to line up with the store's, as Dask needs."""
    result = variable.copy(deep=False, data=with_chunks(variable.data, None))
    encoding = result.encoding
    if is_new and encoding.get("chunks") and _overrides_encoding(variable):
        encoding.update(chunks=None, shards=None)
    if is_new and not encoding.get("chunks") and (chunk := chunks_to_store(variable.data, name)):
        shards = encoding.get("shards")
        if not isinstance(shards, tuple | list) or not any(outer % inner for outer, inner in zip(shards, chunk)):
            encoding["chunks"] = chunk
    return result


def set_variables(original: Callable[..., Any], store: Any, variables: Any, *args: Any, **options: Any) -> Any:
    sharded = {name: own for name, own in variables.items() if isinstance(own._data, Array) and own.ndim}
    existing = store.array_keys() if sharded and store._mode != "w" else ()
    prepared = {name: _prepared(own, name, name not in existing) for name, own in sharded.items()}
    return original(store, {**variables, **prepared}, *args, **options)
