"""A variable that xarray has opened in a Zarr store or in a remote NetCDF-4 file, as an array of our own readers.

A device then imports neither xarray nor zarr for it, unless it has a rare codec or decoding.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from xarray.core import indexing

from sharded.array import Array, wrap
from sharded.interop.xarray import backends
from sharded.kernels.dtypes import kind_of
from sharded.ops.base.operands import as_dtype, file_node
from sharded.storage.conventions import Decoding
from sharded.storage.remote.clients import head, place_to_read
from sharded.storage.remote.objects import local_root
from sharded.storage.remote.versions import Folder
from sharded.storage.remote_formats.hdf5_arrays import describe_open
from sharded.storage.remote_formats.zarr_arrays import describe
from sharded.storage.sniff import zarr_metadata_file
from sharded.storage.stamp import Stamp
from sharded.storage.stored import StoredArray
from sharded.storage.zarr.chunks import ChunkFiles
from sharded.storage.zarr.codecs import RegisteredCodecs
from sharded.storage.zarr.read import PlainZarrArray, fields_of

_UNCHANGING = ("ImplicitToExplicitIndexingAdapter", "MemoryCachedArray", "CopyOnWriteArray", "NativeEndiannessArray")
_folders: WeakKeyDictionary[Any, Folder] = WeakKeyDictionary()
"""By xarray's manager of an open file, so that its variables share one request for its version."""


@dataclass(frozen=True)
class _Functions(Decoding):
    """xarray's own, such as that for times."""

    functions: tuple[Callable[[np.ndarray], np.ndarray], ...] = field(default=(), repr=False)

    def apply(self, stored: np.ndarray, out: np.ndarray) -> None:
        for function in self.functions:
            stored = function(stored)
        np.copyto(out, stored, casting="unsafe")


def from_layers(layers: Sequence[Any]) -> Array | None:
    """For xarray's wrappers, from the outermost to the array that has the data. None if only xarray can read them."""
    functions, keys = [], []
    for layer in reversed(layers[:-1]):
        if isinstance(layer, indexing.LazilyIndexedArray):
            keys.append(layer.key.tuple)
        elif type(layer).__name__ == "_ElementwiseFunctionArray":
            functions.append(layer.func)
        elif type(layer).__name__ not in _UNCHANGING:
            return None
    if (stored := _stored(layers[-1])) is None:
        return None
    decoding = _decoding(stored.stored_dtype, as_dtype(layers[0].dtype), functions)
    x = wrap(file_node(replace(stored, decoding=decoding)), is_value=False)
    for key in keys:  # each entry indexes its own axis
        for axis, own in reversed(list(enumerate(key))):
            if not (isinstance(own, slice) and range(x.shape[axis])[own] == range(x.shape[axis])):
                x = x[(slice(None),) * axis + (own,)]
    return x


def _stored(backend: Any) -> StoredArray | None:
    if backends.is_zarr(array := backends.library_array(backend)):
        return _stored_zarr(array) if kind_of(array.dtype) in "biufcmMSU" else None
    dataset, place = getattr(array, "_h5ds", None), backends.remote_place(backend)
    if dataset is None or place is None or dataset.shape != backend.shape:  # h5netcdf pads a short variable
        return None
    if (opening := backend.datastore._manager) not in _folders:
        if (version := head(place, "")) is None:
            return None
        _folders[opening] = Folder.of_object(place, version)
    return describe_open(_folders[opening], dataset)


def _stored_zarr(array: Any) -> StoredArray | None:
    """The chunks of a local array have no stamps, since xarray's users write regions of a store that they have open."""
    if (folder := backends.local_folder(array)) is None:
        return describe(place_to_read(array.store), array.path or None, array)
    if local_root(array.store) is None:  # a subclass may do more than read the files
        return None
    if (files := ChunkFiles.of(array, folder)) is None or (metadata := zarr_metadata_file(folder)) is None:
        return None
    own: dict[str, Any] = {"stamp": Stamp.take(metadata), "chunk_stamps": None, "registered": RegisteredCodecs(())}
    return PlainZarrArray(**fields_of(folder, None, array), **own, files=files)


def _decoding(stored: np.dtype, dtype: np.dtype, functions: Sequence[Any]) -> Decoding | None:
    """One of ours, with the same results, for masking and then scaling."""
    if not functions and dtype == stored:
        return None
    names = [getattr(getattr(each, "func", None), "__name__", None) for each in functions]
    is_known = names in (["_apply_mask"], ["_scale_offset_decoding"], ["_apply_mask", "_scale_offset_decoding"])
    given = {name: value for each in functions if is_known for name, value in each.keywords.items()}
    is_exact = is_known and kind_of(stored) in "iuf" and np.can_cast(stored, first := functions[0].keywords["dtype"])
    is_float = is_exact and dtype.kind == np.dtype(first).kind == "f"
    if not (is_float and np.isnan(given.get("decoded_fill_value", np.nan))):
        return _Functions(stored, dtype, functions=tuple(functions))
    marks = given.get("encoded_fill_values", ())
    missing = tuple(np.result_type(first, mark).type(mark) for mark in marks)
    scale, offset = given.get("scale_factor"), given.get("add_offset")
    return Decoding(stored, dtype, missing, scale, offset, f"{scale!r} {offset!r}")
