"""A variable that xarray has opened lazily, as a file that the devices read."""

from __future__ import annotations

import functools
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import cloudpickle
import numpy as np
import xarray as xr
from xarray.core import indexing

from sharded.array import Array, wrap
from sharded.interop.xarray import backends, own_readers
from sharded.ops.base.operands import as_dtype, file_node
from sharded.ops.creation.arrays import asarray
from sharded.sharding.box import Box, Shape, as_slices
from sharded.storage.netcdf import LIBRARY_LOCK
from sharded.storage.remote.place import Place
from sharded.storage.remote.retries import retried
from sharded.storage.stamp import Stamp
from sharded.storage.stored import Fetch, StoredArray


@dataclass(frozen=True, kw_only=True)
class LazyVariable(StoredArray):
    """A variable that is read through the engine with which xarray opened it."""

    pickled: bytes = field(repr=False)
    """xarray's lazy array, which decodes what it reads."""

    @property
    def metadata_bytes(self) -> int:
        return super().metadata_bytes + len(self.pickled)

    @contextmanager
    def _open(self) -> Iterator[Fetch]:
        if self.stamp is None or self.stamp.file != self.path:
            yield functools.partial(_fetch, [self._kept_open])
            return
        # A file that a device kept open could not be written again. xarray closes it with its last array.
        with LIBRARY_LOCK:
            opened = [pickle.loads(self.pickled)]
            try:
                yield functools.partial(_fetch, opened)
            finally:
                opened.clear()

    @functools.cached_property
    def _kept_open(self) -> Any:
        return pickle.loads(self.pickled)


@dataclass(frozen=True, kw_only=True)
class RemoteVariable(LazyVariable):
    """Such a variable at a URL or in a store."""

    place: Place

    is_remote = True

    @contextmanager
    def _open(self) -> Iterator[Fetch]:
        def fetch(box: Box, out: np.ndarray) -> None:
            with self.place.explaining():
                retried(lambda: _fetch([self._kept_open], box, out))

        yield fetch


def _fetch(opened: list[Any], box: Box, out: np.ndarray) -> None:
    out[...] = np.asarray(opened[0][as_slices(box)])


def _layers(lazy: Any) -> list[Any]:
    """From the outermost wrapper to the array that has the data."""
    layers = [lazy]
    while not isinstance(layers[-1], xr.backends.BackendArray) and hasattr(layers[-1], "array"):
        layers.append(layers[-1].array)
    return layers


def _stored_chunks(layers: list[Any], preferred: Shape) -> Shape | None:
    """The file's chunks along the axes that indexing has left, or else those that its engine prefers."""
    if (chunks := backends.file_chunks(layers[-1])) is None:
        return None if backends.library_array(layers[-1]) is not None or preferred == layers[0].shape else preferred
    for layer in reversed(layers):
        if isinstance(layer, indexing.LazilyIndexedArray):
            chunks = tuple(length for length, key in zip(chunks, layer.key.tuple) if not isinstance(key, int))
    return chunks if len(chunks) == layers[0].ndim else None


def from_lazy(lazy: indexing.ImplicitToExplicitIndexingAdapter, preferred: Shape) -> Array:
    layers = _layers(lazy)
    if isinstance(layers[-1], np.ndarray) or not lazy.size:
        return asarray(np.asarray(lazy))
    if (x := own_readers.from_layers(layers)) is not None:
        return x
    path, file = backends.location(layers[-1])
    chunks = _stored_chunks(layers, preferred)
    try:
        pickled = cloudpickle.dumps(lazy)
    except (TypeError, pickle.PicklingError) as error:
        raise TypeError(f"this dataset cannot be sent to the devices ({error}): open it by its path") from error
    place = backends.remote_place(layers[-1])
    stored = (LazyVariable if place is None else functools.partial(RemoteVariable, place=place))(
        path=path,
        name=getattr(layers[-1], "variable_name", None),
        format="xarray",
        shape=lazy.shape,
        stored_dtype=as_dtype(lazy.dtype),
        stamp=None if file is None else Stamp.take(file),
        stored_chunks=chunks,
        pickled=pickled,
    )
    return wrap(file_node(stored), is_value=False)
