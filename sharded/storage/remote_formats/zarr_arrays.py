"""Reads Zarr arrays at a URL or in a store."""

from __future__ import annotations

import functools
import json
import math
import operator
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sharded.sharding.box import Box, Shape, as_slices, index_within, size_of, split
from sharded.storage import errors
from sharded.storage.compressors import most_encoded
from sharded.storage.remote import clients
from sharded.storage.remote.array import RemoteArray
from sharded.storage.remote.clients import LISTED_KEYS, SIDE_REQUESTS, Listing, Reply, Version
from sharded.storage.remote.objects import forget_listings, key_of
from sharded.storage.remote.place import Place
from sharded.storage.remote.versions import Anchor, Folder
from sharded.storage.sniff import ZARR_METADATA
from sharded.storage.stored import StoredArray
from sharded.storage.zarr.chunks import ChunkFiles
from sharded.storage.zarr.codecs import RegisteredCodecs
from sharded.storage.zarr.documents import template_of
from sharded.storage.zarr.grid import file_cuts, is_rectilinear, largest_file
from sharded.storage.zarr.read import CONFIG_LOCK, arrays_under, check_length, fields_of, open_unconsolidated

KEPT_INDEX_BYTES = 2 << 20

Index = tuple[np.ndarray, Version] | None
"""A shard's table, with the version that it is of. None if there is no such shard."""


@dataclass(frozen=True, kw_only=True)
class _RemoteZarr(RemoteArray):
    object_shape: Shape
    """That of a shard, or else of a chunk."""

    @property
    def title(self) -> str:
        return key_of(super().title, self.name)

    @property
    def metadata_bytes(self) -> int:
        return super().metadata_bytes + 256 * min(LISTED_KEYS, math.prod(self.shape) // math.prod(self.object_shape))

    def _chunks_per_fetch(self) -> Shape:
        return self._chunks_within(tuple(map(min, self.object_shape, self.shape)))

    def start_check(self) -> Future[None]:
        return SIDE_REQUESTS.submit(self.folder.check_anchor)


@dataclass(frozen=True, kw_only=True)
class CodedRemoteZarr(_RemoteZarr):
    """An array that zarr decodes, since it knows every codec."""

    metadata: Any = field(repr=False, compare=False)
    registered: RegisteredCodecs

    @property
    def chunk_scratch(self) -> int:
        return 2 * super().chunk_scratch

    @property
    def version(self) -> None:
        return None  # only zarr knows which objects it reads

    def _fetch_chunks(self, box: Box, out: np.ndarray) -> None:
        array = _zarr_array(self)
        # zarr decodes together all the chunks that a box touches, and the box may cut through uneven ones.
        for part in dict(split(box, file_cuts(array))).values() if is_rectilinear(array) else [box]:
            out[index_within(part, box)] = array[as_slices(part)]


@functools.lru_cache(maxsize=64)
def _zarr_array(stored: CodedRemoteZarr) -> Any:
    import zarr

    from sharded.storage.remote_formats.zarr_store import ReadingStore
    from sharded.storage.zarr.limits import with_limits

    stored.registered.register()
    with CONFIG_LOCK, zarr.config.set({"array.rectilinear_chunks": True}):
        path = zarr.storage.StorePath(ReadingStore(stored.folder.get))
        return with_limits(zarr.Array(zarr.AsyncArray(stored.metadata, path)))


@dataclass(frozen=True, kw_only=True)
class PlainRemoteZarr(_RemoteZarr):
    """An array with common codecs, which a device reads without importing zarr."""

    files: ChunkFiles

    def piece_bytes(self, extent: Shape) -> int:
        nbytes = super().piece_bytes(extent)
        if extent == self.files.chunks and json.loads(self.files.compressor or "{}").get("id") in (
            None,
            "zstd",
            "blosc",
        ):
            nbytes = nbytes * 2 // 3  # it is decoded straight into its place
        return nbytes + (3 * self.files.index.nbytes if self.files.index else 0)

    def _key_of(self, box: Box) -> str:
        return self.files.file_of(box).lstrip("/")

    def _fill_item(self) -> np.ndarray:
        return self.files.fill_item(self.stored_dtype)

    def _decode_chunk(self, encoded: memoryview, out: np.ndarray) -> None:
        check_length(len(encoded), most_encoded(out.nbytes))
        self.files.decode(encoded, out)

    def _encoded(self, chunks: Sequence[Box]) -> Iterator[tuple[Box, memoryview | None]]:
        by_key = defaultdict(list)
        for chunk in chunks:
            by_key[self._key_of(chunk)].append(chunk)
        for key, own in by_key.items():
            if self.files.index is not None:
                yield from self._in_shard(key, own)
            else:
                reply = self.folder.get(key)
                yield own[0], None if reply is None else reply.data

    def _in_shard(self, key: str, chunks: Sequence[Box]) -> Iterator[tuple[Box, memoryview | None]]:
        layout, shard = self.files.index, None
        assert layout is not None
        spans = zip(chunks[0], self.object_shape, self.shape)
        in_array = math.prod(min(length, total - span.start // length * length) for span, length, total in spans)
        if sum(map(size_of, chunks)) == in_array:  # the whole shard, in one request
            shard = self.folder.get(key)
            index = self._index_in(shard)
        else:
            span = range(-layout.nbytes, 0) if layout.at_end else range(layout.nbytes)
            index = _INDEXES.get((self.folder, key), layout.nbytes, lambda: self._index_in(self.folder.get(key, span)))
        found = []
        for chunk in chunks:
            if index is None or (place := layout.locate(index[0], chunk)) is None:
                yield chunk, None
            else:
                check_length(place[1], most_encoded(math.prod(layout.chunks) * self.stored_dtype.itemsize))
                found.append((chunk, range(place[0], sum(place))))
        if shard is not None:
            yield from ((chunk, shard.data[span.start : span.stop]) for chunk, span in found)
        elif index is not None:
            yield from self._ranges(key, found, index[1])

    def _index_in(self, reply: Reply | None) -> Index:
        """From a shard, or from the end of one that has the index."""
        if reply is None or (layout := self.files.index) is None:
            return None
        encoded = reply.data[-layout.nbytes :] if layout.at_end else reply.data[: layout.nbytes]
        return layout.decode(np.array(encoded), reply.version.size or 2**62), reply.version


class _Indexes:
    """The indexes of the latest shards. Threads that want the same one share a request."""

    def __init__(self) -> None:
        self._kept: OrderedDict[Hashable, tuple[threading.Lock, list[Index], int]] = OrderedDict()
        self._nbytes, self._lock = 0, threading.Lock()

    def get(self, key: Hashable, nbytes: int, fetch: Any) -> Index:
        with self._lock:
            if key not in self._kept:
                while self._nbytes > KEPT_INDEX_BYTES:
                    self._nbytes -= self._kept.popitem(last=False)[1][2]
                self._kept[key] = threading.Lock(), [], nbytes + 1024
                self._nbytes += nbytes + 1024
            self._kept.move_to_end(key)
            lock, found, _ = self._kept[key]
        with lock:
            if not found:
                found.append(fetch())
            return found[0]


_INDEXES = _Indexes()


def _template_in(metadata: Mapping[str, Any]) -> str | None:
    with suppress(ValueError, KeyError, TypeError, AttributeError):
        return template_of(metadata)
    return None


def _has_chunks(template: str | None, shape: Shape, document: bytes) -> bool:
    """Whether an array with this metadata has the keys of another's chunks. Otherwise they would pass for unwritten."""
    with suppress(ValueError, KeyError, TypeError):
        metadata = json.loads(document)
        return _template_in(metadata) == template and all(map(operator.ge, metadata["shape"], shape))
    return False


def describe(
    place: Place, name: str | None, array: Any, is_coordinate: bool = False, seen: Mapping[str, Version] | None = None
) -> RemoteArray:
    """For a `zarr.Array` at `name`. `seen` has the versions of the metadata that it came from, by key.

    Without them it is another library's, whose user may append to it or set attributes while it is open.
    """
    anchor, prefix = "zarr.json" if array.metadata.zarr_format == 3 else ".zarray", name or ""
    own = {anchor: seen[key]} if seen and (key := key_of(prefix, anchor)) in seen else {}

    def list_it() -> Listing:
        versions, is_complete = clients.listing(place, prefix)
        return Listing({**versions, **own}, is_complete)

    has_chunks = functools.partial(_has_chunks, _template_in(array.metadata.to_dict()), array.shape)
    # A dataset may have hundreds of variables, and so does not wait for their listings.
    folder = Folder(place, prefix, Anchor(anchor, has_chunks, seen is None), SIDE_REQUESTS.submit(list_it))
    fields = fields_of(place.label, name, array, is_coordinate)
    fields |= {"stamp": None, "folder": folder, "object_shape": tuple(max(1, each) for each in largest_file(array))}
    if files := ChunkFiles.of(array, ""):
        return PlainRemoteZarr(**fields, files=files)
    return CodedRemoteZarr(**fields, metadata=array.metadata, registered=RegisteredCodecs.of(array))


def list_remote_zarr(place: Place, name: str | None) -> list[StoredArray]:
    """As `list_zarr`. Consolidated metadata is trusted here, since listing is dear."""
    import zarr

    from sharded.storage.remote_formats.zarr_store import ReadingStore

    def get(key: str, span: range | None) -> Reply | None:
        if (reply := clients.get(place, key, span)) is not None and key.endswith(ZARR_METADATA):
            seen[key] = reply.version
        return reply

    def names_in(folder: str) -> list[str]:
        async def listing(store: Any) -> list[str]:
            forget_listings(store)
            return [each async for each in store.list_dir(folder)]

        return place.request(listing)

    def open_root() -> Any:
        try:
            with suppress(ValueError, TypeError, KeyError):  # one odd member spoils all of the consolidated metadata
                return zarr.open(store, mode="r")
            return open_unconsolidated(store)
        except FileNotFoundError:
            raise FileNotFoundError(f"there is no Zarr array or group at {place.label}") from None

    seen: dict[str, Version] = {}
    store = ReadingStore(get, names_in)
    with errors.parsing(place.label, "Zarr"):
        arrays = arrays_under(place.label, open_root, name, functools.partial(describe, place, seen=seen), True)
    for array in arrays:
        if isinstance(array, RemoteArray):
            _ = array.folder.known
    return arrays
