"""Reads Zarr v2 and v3 arrays, in a folder or in a zip file."""

from __future__ import annotations

import base64
import functools
import math
import os
import stat
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from sharded.sharding.box import Box, Cuts, Shape, as_slices, index_within, split, whole
from sharded.storage import errors, page_cache
from sharded.storage.byte_ranges import read_exactly
from sharded.storage.compressors import most_encoded
from sharded.storage.conventions import Attributes, coordinate_names, decoding_for, quantity_of
from sharded.storage.sniff import zarr_metadata_file
from sharded.storage.stamp import Stamp
from sharded.storage.stored import Fetch, StoredArray, native
from sharded.storage.variables import or_unreadable
from sharded.storage.zarr.chunks import ChunkFiles
from sharded.storage.zarr.codecs import Chain, RegisteredCodecs, chain_of, most_chunk_bytes, register_floats
from sharded.storage.zarr.grid import file_cuts, is_rectilinear, largest_chunk, largest_file
from sharded.storage.zarr.shards import ShardIndex
from sharded.storage.zarr.stamps import ChunkStamps
from sharded.storage.zarr.zipped import zipped_store

CONFIG_LOCK = threading.Lock()
"""zarr has one set of settings for all threads."""


@dataclass(frozen=True, kw_only=True)
class ZarrArray(StoredArray):
    """A Zarr array that is read through zarr, which knows every codec and store."""

    chunk_stamps: ChunkStamps | None = field(repr=False)
    """None unless the array is a folder."""
    registered: RegisteredCodecs

    @property
    def location(self) -> str:
        return _location(self.path, self.name)

    @property
    def metadata_bytes(self) -> int:
        return super().metadata_bytes + (2 * len(self.chunk_stamps.versions) if self.chunk_stamps else 0)

    def twin_store(self, path: str) -> ZarrArray:
        """The array of another folder that has the same metadata."""
        return replace(self, path=path, **self._bound_to(_location(path, self.name)))

    def _bound_to(self, location: str) -> dict[str, Any]:
        assert self.stamp is not None
        stamp = Stamp.take(os.path.join(location, os.path.basename(self.stamp.file)))
        return {"stamp": stamp, "chunk_stamps": ChunkStamps.take(location)}

    @contextmanager
    def _open(self) -> Iterator[Fetch]:
        yield functools.partial(self._fetch_box, _zarr_handle(self))

    def _fetch_box(self, handle: _Handle, box: Box, out: np.ndarray) -> None:
        parts = dict(split(box, handle.cuts))
        key_of = handle.array.metadata.encode_chunk_key
        files = {os.path.join(self.location, key_of(place)): place for place in parts} if self.chunk_stamps else {}
        try:
            for file, place in files.items():
                handle.check_intact(file, place)
            # zarr decodes together all the chunks that a box touches, and the box may cut through uneven ones.
            for part in parts.values() if is_rectilinear(handle.array) else [box]:
                out[index_within(part, box)] = handle.array[as_slices(part)]
        finally:
            for file in files:
                self._check_chunk(file)

    def check_kept(self, box: Box) -> None:
        super().check_kept(box)
        for file in self._files_of(box) if self.chunk_stamps else ():
            self._check_chunk(file)

    def _files_of(self, box: Box) -> list[str]:
        handle = _zarr_handle(self)
        keys = (handle.array.metadata.encode_chunk_key(place) for place, _ in split(box, handle.cuts))
        return [os.path.join(self.location, key) for key in keys]

    def _check_chunk(self, file: str) -> None:
        if self.chunk_stamps is not None:
            self.chunk_stamps.check(file, self.path)


@dataclass(frozen=True, kw_only=True)
class PlainZarrArray(ZarrArray):
    """A local Zarr array with common codecs, decoded from its chunk files straight into the caller's memory."""

    files: ChunkFiles

    reads_in_parallel = True

    @property
    def chunk_scratch(self) -> int:
        # The encoded chunk, the decoded one, and a padded or streamed copy.
        chunk_bytes = math.prod(self.files.chunks) * self.stored_dtype.itemsize
        return 3 * chunk_bytes + (3 * self.files.index.nbytes if self.files.index else 0)

    def _bound_to(self, location: str) -> dict[str, Any]:
        return super()._bound_to(location) | {"files": replace(self.files, folder=location)}

    def _chunks_per_fetch(self) -> Shape:
        return self.chunks or ()

    @contextmanager
    def _open(self) -> Iterator[Fetch]:
        yield functools.partial(self._fetch_chunk, {})

    def _files_of(self, box: Box) -> list[str]:
        return [self.files.file_of(box)]

    def _fetch_chunk(self, last_index: dict[str, np.ndarray], chunk: Box, out: np.ndarray) -> None:
        path = self.files.file_of(chunk)
        try:
            encoded = self._read_encoded(path, chunk, last_index)
        finally:
            self._check_chunk(path)
        if encoded is None:
            out[...] = self.files.fill_item(out.dtype)
            return
        if len(encoded) >= page_cache.SMALLEST_FILE and self.files.index is None:
            if page_cache.outgrows_cache(len(encoded) * math.prod(self.shape) // math.prod(self.files.chunks)):
                page_cache.has_read(path)
            self._read_ahead_after(chunk)
        if out.shape == self.files.chunks:
            self.files.decode(encoded, out)
        else:
            padded = np.empty(self.files.chunks, out.dtype)
            self.files.decode(encoded, padded)
            out[...] = padded[as_slices(whole(out.shape))]

    def _read_encoded(self, path: str, chunk: Box, last_index: dict[str, np.ndarray]) -> memoryview | None:
        """`last_index` carries a shard's index, by its file, from one chunk to the next."""
        if (size := _chunk_file_size(path)) is None:
            return None
        with open(path, "rb", buffering=0) as file:
            offset, length = 0, size
            if index := self.files.index:
                if path not in last_index:
                    last_index.clear()
                    last_index[path] = index.read(file.fileno())
                if (place := index.locate(last_index[path], chunk)) is None:
                    return None
                offset, length = place
            check_length(length, most_encoded(math.prod(self.files.chunks) * self.stored_dtype.itemsize))
            encoded = np.empty(length, np.uint8).data
            read_exactly(file.fileno(), encoded, offset)
            return encoded

    def _read_ahead_after(self, chunk: Box) -> None:
        """Most passes go in row-major order, so the disk fetches the next chunk while this one decodes."""
        for axis in reversed(range(len(chunk))):
            if (start := chunk[axis].stop) < self.shape[axis]:
                following = (*chunk[:axis], range(start, start + 1), *whole(self.shape[axis + 1 :]))
                page_cache.will_read(self.files.file_of(following))
                return


def _chunk_file_size(file: str) -> int | None:
    """None if the chunk was never written, which is not so where a link has lost its target."""
    try:
        status = os.stat(file)
    except FileNotFoundError:
        while not os.path.lexists(file):
            file = os.path.dirname(file)
        if not os.path.exists(file):
            raise ValueError(f"the link {os.path.basename(file)!r} on its path leads nowhere") from None
        return None
    if not stat.S_ISREG(status.st_mode):
        raise ValueError("it is not a file")
    return status.st_size


def check_length(length: int, most: int) -> None:
    if not length:
        raise ValueError("it is empty")
    if length > most:
        raise ValueError(f"it takes {length:,} bytes, and one of its shape needs at most {most:,}")


class _Handle(NamedTuple):
    """A `zarr.Array` that is open for reading."""

    array: Any
    cuts: list[Cuts]
    chain: Chain
    most_file_bytes: int

    def check_intact(self, file: str, place: Shape) -> None:
        """zarr would read a file of any size, and take a broken link or the lost end of a shard for absent chunks."""
        if (size := _chunk_file_size(file)) is None:
            return
        check_length(size, self.most_file_bytes)
        if index := ShardIndex.of(self.chain, tuple(cuts[i + 1] - cuts[i] for cuts, i in zip(self.cuts, place))):
            with open(file, "rb", buffering=0) as shard:
                index.read(shard.fileno())


@functools.lru_cache(maxsize=64)
def _zarr_handle(stored: ZarrArray) -> _Handle:
    import zarr

    from sharded.storage.zarr.limits import with_limits

    stored.registered.register()
    # The program has opted in already, if it had to, when it opened the array.
    with CONFIG_LOCK, zarr.config.set({"array.rectilinear_chunks": True}):
        array = _open_location(stored.location)
        chain = chain_of(array.metadata)
        most_file_bytes = most_chunk_bytes(chain, math.prod(largest_file(array)), array.dtype.itemsize)
        return _Handle(with_limits(array), file_cuts(array), chain, most_file_bytes)


def _location(path: str, name: str | None) -> str:
    return path if name is None else f"{path.rstrip('/')}/{name}"


def _open_location(location: str) -> Any:
    """A `zarr.Array` or `zarr.Group`. Consolidated metadata is not trusted."""
    import zarr

    return open_unconsolidated(zipped_store(location) or zarr.storage.LocalStore(location, read_only=True))


def open_unconsolidated(store: Any, zarr_format: Any = None) -> Any:
    import zarr

    register_floats()
    try:
        return zarr.open_array(store, mode="r", zarr_format=zarr_format)
    except (zarr.errors.NodeTypeValidationError, FileNotFoundError):
        return zarr.open_group(store, mode="r", zarr_format=zarr_format, use_consolidated=False)


def list_zarr(path: str, name: str | None) -> list[StoredArray]:
    with errors.parsing(path, "Zarr"):
        return arrays_under(path, lambda: _open_location(path), name, functools.partial(_describe, path))


def arrays_under(
    path: str,
    open_root: Callable[[], Any],
    name: str | None,
    describe: Callable[..., StoredArray],
    is_remote: bool = False,
) -> list[StoredArray]:
    """The array called `name` if there is one, since not every store can be listed; otherwise all of them.

    `describe` takes a name, a `zarr.Array`, and whether that is a coordinate.
    """
    import zarr

    register_floats()
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        root = open_root()
        if isinstance(root, zarr.Array):
            return [describe(None, root)]
        if name and not {".", ".."} & set(name.split("/")) and isinstance(member := root.get(name), zarr.Array):
            return [describe(name, member)]
        members = dict(_members(path, root, is_remote=is_remote))
        arrays = {key: each for key, each in members.items() if isinstance(each, zarr.Array)}
        coordinates = coordinate_names((key, _dimensions(each), each.attrs) for key, each in arrays.items())
        for key, array in arrays.items():
            members[key] = or_unreadable(functools.partial(describe, key, array, key in coordinates), path, key, "Zarr")
        return [members[key] for key in sorted(members) if isinstance(members[key], StoredArray)]


def _members(path: str, group: Any, prefix: str = "", is_remote: bool = False) -> Iterator[tuple[str, Any]]:
    """At any depth. zarr's own listing makes its requests together, but fails for one member that it cannot open."""
    import zarr
    from zarr.core.sync import collect_aiterator

    def open_member(key: str) -> Any:
        with suppress(FileNotFoundError):  # a file, or a folder without metadata
            return open_unconsolidated(group.store_path / key, group.metadata.zarr_format)

    if is_remote:
        with suppress(ValueError, TypeError, KeyError):
            yield from group.members(max_depth=None)
            return
    for key in {each.strip("/") for each in collect_aiterator(group.store.list_dir(group.path))} - {""}:
        member = or_unreadable(functools.partial(open_member, key), path, prefix + key, "Zarr")
        if isinstance(member, zarr.Group):
            yield from _members(path, member, f"{prefix}{key}/")
        else:
            yield prefix + key, member


def _describe(path: str, name: str | None, array: Any, is_coordinate: bool = False) -> ZarrArray:
    location, fields = _location(path, name), fields_of(path, name, array, is_coordinate)
    metadata_file = zarr_metadata_file(location)
    fields |= {
        "stamp": Stamp.take(metadata_file or path),  # a zip file changes as a whole
        "chunk_stamps": ChunkStamps.take(location) if metadata_file else None,
        "registered": RegisteredCodecs.of(array),
    }
    files = ChunkFiles.of(array, location) if metadata_file else None
    return PlainZarrArray(**fields, files=files) if files else ZarrArray(**fields)


def fields_of(path: str, name: str | None, array: Any, is_coordinate: bool = False) -> dict[str, Any]:
    """What a `zarr.Array` says of a `StoredArray`."""
    dtype, chunks = native(array.dtype), largest_chunk(array)
    if min(chunks, default=1) < 1 and array.size:
        raise ValueError(f"it claims chunks of shape {chunks}")
    return {
        "path": path,
        "name": name,
        "format": f"Zarr v{array.metadata.zarr_format}",
        "shape": array.shape,
        "stored_dtype": dtype,
        "stored_chunks": chunks,
        "decoding": decoding_for(dtype, _cf_attributes(array)),
        "is_coordinate": is_coordinate,
        "quantity": quantity_of(_dimensions(array), array.attrs),
    }


def _dimensions(array: Any) -> tuple[str | None, ...]:
    return tuple(getattr(array.metadata, "dimension_names", None) or array.attrs.get("_ARRAY_DIMENSIONS", ()))


def _cf_attributes(array: Any) -> Attributes:
    """With `_FillValue` taken from where xarray keeps it in each version of the format."""
    attributes = dict(array.attrs)
    if array.metadata.zarr_format == 2:
        # Outside xarray's stores the fill value is an ordinary number, most often 0.
        if "_ARRAY_DIMENSIONS" in attributes and array.fill_value is not None:
            attributes["_FillValue"] = array.fill_value
    elif array.dtype.kind == "f" and isinstance(text := attributes.get("_FillValue"), str):
        with suppress(ValueError):
            attributes["_FillValue"] = np.frombuffer(base64.b64decode(text), "<f8").item()
    return attributes
