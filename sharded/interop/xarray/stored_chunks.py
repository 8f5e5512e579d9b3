"""The chunks that `to_zarr` gives a variable, from those that it declares."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import xarray as xr

from sharded.array import Array, node_of
from sharded.interop.xarray.chunks import declared, with_chunks
from sharded.ops.base.stored_chunks import chunks_to_store
from sharded.sharding.chunking import Standing
from sharded.storage.remote import objects


def _overrides_encoding(variable: xr.Variable) -> bool:
    """Whether chunks that were asked for cut across those which the encoding has kept from the variable's source."""
    encoding = variable.encoding
    units = encoding.get("shards") or encoding["chunks"]
    if tuple(encoding.get("preferred_chunks", {}).values()) != units or len(units) != variable.ndim:
        return False
    asked = [(own, unit) for own, unit in zip(declared(variable.data), units) if own.standing == Standing.ASKED]
    return any(not isinstance(unit, int) or cut % unit for own, unit in asked for cut in own.cuts)


def _has_usual_codecs(encoding: Mapping[Any, Any]) -> bool:
    if any(encoding.get(name) for name in ("filters", "shards", "compressor")):
        return False
    compressors = encoding.get("compressors", ())
    codecs = [*(compressors if isinstance(compressors, tuple | list) else [compressors]), encoding.get("serializer")]
    return {type(own).__name__ for own in codecs if own} <= {"ZstdCodec", "BytesCodec"} and len(codecs) <= 2


def _prepared(variable: xr.Variable, name: Hashable, is_new: bool, is_local: bool) -> xr.Variable:
    """Without declared chunks, which xarray would require to line up with the store's, as Dask needs."""
    result = variable.copy(deep=False, data=with_chunks(variable.data, None))
    encoding = result.encoding
    if is_new and encoding.get("chunks") and _overrides_encoding(variable):
        encoding.update(chunks=None, shards=None)
    is_streamed = is_local and _has_usual_codecs(encoding)
    if is_new and not encoding.get("chunks") and (chunk := chunks_to_store(node_of(variable.data), name, is_streamed)):
        shards = encoding.get("shards")
        if not isinstance(shards, tuple | list) or not any(outer % inner for outer, inner in zip(shards, chunk)):
            encoding["chunks"] = chunk
    return result


def set_variables(original: Callable[..., Any], store: Any, variables: Any, *args: Any, **options: Any) -> Any:
    sharded = {name: own for name, own in variables.items() if isinstance(own._data, Array) and own.ndim}
    existing = store.array_keys() if sharded and store._mode != "w" else ()
    is_local = bool(sharded and objects.local_root(store.zarr_group.store))
    prepared = {name: _prepared(own, name, name not in existing, is_local) for name, own in sharded.items()}
    return original(store, {**variables, **prepared}, *args, **options)
