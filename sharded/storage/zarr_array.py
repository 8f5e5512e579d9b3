"""Reads Zarr v2 and v3 arrays, in a folder or at a URL."""

from __future__ import annotations

import base64
import functools
import math
import os
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from sharded.sharding.box import Box, Shape, as_slices, blocks, whole
from sharded.storage import errors, page_cache
from sharded.storage.conventions import Attributes, coordinate_names, decoding_for
from sharded.storage.runs import read_exactly
from sharded.storage.sniff import is_url, zarr_metadata_file
from sharded.storage.stamp import Stamp, outlast_tick
from sharded.storage.stored import Fetch, StoredArray, native
from sharded.storage.zarr_chunks import ChunkFiles

MAX_SCANNED_FILES = 10_000


@dataclass(frozen=True, kw_only=True)
class ZarrArray(StoredArray):
    """Read through zarr, which knows every codec and store."""

    as_of_ns: int
    """A chunk with a later time was written after the array was opened."""

    @property
    def location(self) -> str:
        return _location(self.path, self.name)

    @contextmanager
    def _open(self) -> Iterator[Fetch]:
        array = _zarr_handle(self)

        def fetch(box: Box, out: np.ndarray) -> None:
            try:
                out[...] = array[as_slices(box)]
            finally:
                if not is_url(self.path):
                    grid = array.shards or array.chunks
                    for part in blocks(box, grid):
                        cell = tuple(span.start // length for span, length in zip(part, grid))
                        self._check_chunk(os.path.join(self.location, array.metadata.encode_chunk_key(cell)))

        yield fetch

    def _check_chunk(self, file: str) -> None:
        """An absent chunk is judged by the nearest folder above it, which its deletion would have touched."""
        try:
            written_ns = os.stat(file).st_ctime_ns
        except (FileNotFoundError, NotADirectoryError):
            while not os.path.exists(file):
                file = os.path.dirname(file)
            written_ns = os.stat(file).st_mtime_ns
        if written_ns > self.as_of_ns:
            raise errors.changed(self.path) from None


@dataclass(frozen=True, kw_only=True)
class PlainZarrArray(ZarrArray):
    """Decoded from its chunk files straight into the caller's memory."""

    files: ChunkFiles

    @property
    def scratch_bytes(self) -> int:
        # The encoded chunk, the decoded one, and a padded or streamed copy.
        chunk_bytes = math.prod(self.files.chunks) * self.stored_dtype.itemsize
        return 3 * chunk_bytes + (3 * self.files.index.nbytes if self.files.index else 0)

    def _chunks_per_fetch(self) -> Shape:
        return self.files.chunks

    @contextmanager
    def _open(self) -> Iterator[Fetch]:
        yield functools.partial(self._fetch_chunk, {})

    def _fetch_chunk(self, last_index: dict[str, np.ndarray], chunk: Box, out: np.ndarray) -> None:
        path = self.files.file_of(chunk)
        try:
            encoded = self._read_encoded(path, chunk, last_index)
        except FileNotFoundError:
            encoded = None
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
        with open(path, "rb", buffering=0) as file:
            offset, length = 0, os.fstat(file.fileno()).st_size
            if index := self.files.index:
                if path not in last_index:
                    last_index.clear()
                    last_index[path] = index.read(file.fileno())
                if (place := index.locate(last_index[path], chunk)) is None:
                    return None
                if sum(place) > length:
                    raise ValueError("its shard is truncated")
                offset, length = place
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


@functools.lru_cache(maxsize=64)
def _zarr_handle(array: ZarrArray) -> Any:
    return _open_node(array.location)


def _location(path: str, name: str | None) -> str:
    return path if name is None else f"{path.rstrip('/')}/{name}"


def _open_node(location: str) -> Any:
    import zarr
    from zarr.storage import LocalStore

    if not is_url(location):
        store = LocalStore(location, read_only=True)
        try:
            return zarr.open_array(store, mode="r")
        except (zarr.errors.NodeTypeValidationError, FileNotFoundError):
            # Consolidated metadata may be stale, and a folder is cheap to list.
            return zarr.open_group(store, mode="r", use_consolidated=False)
    try:
        return zarr.open(location, mode="r")
    except FileNotFoundError:
        raise FileNotFoundError(f"there is no Zarr array or group at {location}") from None
    except ImportError as error:
        raise ImportError(
            f"reading {location} needs fsspec and its package for that protocol, such as "
            f'`pip install "fsspec[http]"` or `pip install s3fs`: {errors.cause_of(error)}'
        ) from None


def list_zarr(path: str, name: str | None) -> list[StoredArray]:
    """The array called `name` if there is one, since not every store can be listed; otherwise all of them."""
    import zarr

    with errors.parsing(path, "Zarr"), warnings.catch_warnings(action="ignore", category=UserWarning):
        root = _open_node(path)
        if isinstance(root, zarr.Array):
            return [_describe(path, None, root, False)]
        if name and not {".", ".."} & set(name.split("/")) and isinstance(member := root.get(name), zarr.Array):
            return [_describe(path, name, member, False)]
        members = {key: node for key, node in root.members(max_depth=None) if isinstance(node, zarr.Array)}
        coordinates = coordinate_names((key, _dimensions(node), node.attrs) for key, node in members.items())
        return [_describe(path, key, members[key], key in coordinates) for key in sorted(members)]


def _describe(path: str, name: str | None, array: Any, is_coordinate: bool) -> ZarrArray:
    location, dtype = _location(path, name), native(array.dtype)
    if min(array.chunks, default=1) < 1 and array.size:
        raise ValueError(f"it claims chunks of shape {array.chunks}")
    metadata_file = None if is_url(path) else zarr_metadata_file(location)
    fields: dict[str, Any] = {
        "path": path,
        "name": name,
        "format": f"Zarr v{array.metadata.zarr_format}",
        "shape": array.shape,
        "stored_dtype": dtype,
        "stored_chunks": array.chunks,
        "decoding": decoding_for(dtype, _cf_attributes(array)),
        "is_coordinate": is_coordinate,
        "stamp": Stamp.take(metadata_file) if metadata_file else None,
        "as_of_ns": _last_write_ns(location) if metadata_file else time.time_ns(),
    }
    files = ChunkFiles.of(array, location) if metadata_file else None
    return PlainZarrArray(**fields, files=files) if files else ZarrArray(**fields)


def _last_write_ns(folder: str) -> int:
    """By the file system's own clock, unless the store has so many files that the present must do."""
    latest, count, folders = 0, 0, [folder]
    while folders:
        latest = max(latest, os.stat(folders[-1]).st_mtime_ns)
        with os.scandir(folders.pop()) as entries:
            for entry in entries:
                count += 1
                if count > MAX_SCANNED_FILES:
                    outlast_tick(now := time.time_ns())
                    return max(latest, now)
                if entry.is_dir():
                    folders.append(entry.path)
                elif entry.is_file():
                    latest = max(latest, entry.stat().st_ctime_ns)
    outlast_tick(latest)
    return latest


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
