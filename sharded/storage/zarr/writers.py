"""What a device does with the boxes of a Zarr array that it writes, in a folder or in a store.

Whole chunks with common codecs are encoded here, so that a device need not import zarr. zarr gets the rest.
"""

from __future__ import annotations

import functools
import io
import math
import os
import pickle
import secrets
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, BinaryIO, Self

import cloudpickle
import numpy as np

from sharded.kernels.dtypes import is_ml_float
from sharded.sharding.box import Box, Shape, as_slices, blocks, index_within, part_of, shape_of, whole
from sharded.storage import errors, page_cache
from sharded.storage.grid import chunk_coordinates
from sharded.storage.remote import objects
from sharded.storage.remote.place import Place
from sharded.storage.remote.uploads import REQUEST_BYTES, Uploads
from sharded.storage.resuming import journal
from sharded.storage.stored import native
from sharded.storage.zarr.chunks import ChunkFiles
from sharded.storage.zarr.codecs import RegisteredCodecs
from sharded.storage.zarr.shards import ABSENT

COPIES_IN_ZARR = 4
"""Of a chunk, along zarr's chain of codecs."""
COPIES_IN_FLIGHT = 2
"""Of a request's content: ours, and what the client has still to send."""


@dataclass(frozen=True, kw_only=True)
class ZarrWriter(ABC):
    """A part of a Zarr array that shares no chunk or shard with another writer. It is a `Destination`."""

    folder: str
    chunks: Shape
    """The unit of writing: a shard if the array has those, clipped to the part."""
    origin: Shape
    """Where the part starts in the array."""
    shape: Shape
    """Of the whole array."""
    file_shape: Shape
    itemsize: int
    files: ChunkFiles | None
    window: Shape
    """How much of a chunk is encoded at a time."""
    needs_zarr: bool
    """For its codecs, or because it has only a part of some chunk."""
    keeps_empty: bool
    """Whether chunks that hold only the fill value are stored."""
    registered: RegisteredCodecs
    pickled: bytes
    """zarr's metadata and settings."""

    @classmethod
    def of(cls, array: Any, folder: str, part: Box, dtype: np.dtype, memory: int | None, **fields: Any) -> Self:
        """For a `zarr.Array`, into a part of which items of `dtype` are to go."""
        file_shape, config = array.shards or array.chunks, array.async_array.config
        if is_ml_float(array.dtype):  # zarr would take a chunk of -0.0 for an empty one
            config = replace(config, write_empty_chunks=True)
        files = ChunkFiles.of(array, folder) if native(dtype) == native(array.dtype) else None
        needs_zarr = files is None or not _is_on_grid(part, file_shape, array.shape)
        return cls(
            folder=folder,
            chunks=tuple(max(1, min(pair)) for pair in zip(file_shape, shape_of(part))),
            origin=tuple(span.start for span in part),
            shape=array.shape,
            file_shape=file_shape,
            itemsize=max(dtype.itemsize, array.dtype.itemsize),
            files=files,
            window=files.window(memory) if files and not needs_zarr else file_shape,
            needs_zarr=needs_zarr,
            keeps_empty=config.write_empty_chunks,
            registered=RegisteredCodecs.of(array),
            pickled=cloudpickle.dumps((array.metadata, config)),
            **fields,
        )

    @property
    def scratch_bytes(self) -> int:
        # A dense window, its encoding, which may be a little longer, and a trimmed copy of that.
        nbytes = math.prod(self.window) * self.itemsize
        index_bytes = self.files.index.nbytes if self.files and self.files.index else 0
        return (COPIES_IN_ZARR if self.needs_zarr else 3) * (nbytes + index_bytes) + nbytes // 64

    @property
    def upload_bytes(self) -> int:
        return 0

    def write(self, box: Box, data: np.ndarray, uploads: Uploads) -> None:
        data = np.broadcast_to(data, shape_of(box))
        self._check_visible(uploads)
        for part in blocks(box, self.chunks):
            chunk = data[index_within(part, box)]
            there = tuple(range(start + span.start, start + span.stop) for span, start in zip(part, self.origin))
            if self.files is None or not _is_on_grid(there, self.file_shape, self.shape):
                self._write_through_zarr(there, chunk, uploads)
            else:
                is_absent = not self.keeps_empty and self.files.is_all_fill(chunk)
                self._write_file(self.files.file_of(there), None if is_absent else chunk, uploads)

    def key_of(self, chunk: Box) -> str:
        """The path of a chunk's or a shard's file, if the part is the whole array."""
        if self.files:
            return self.files.file_of(chunk)
        self.registered.register()
        return (
            f"{self.folder}/{_unpickled(self.pickled)[0].encode_chunk_key(chunk_coordinates(chunk, self.file_shape))}"
        )

    def _encode(self, data: np.ndarray, file: BinaryIO) -> None:
        """One chunk, or a shard with its chunks in row-major order."""
        files = self.files
        assert files is not None
        if (index := files.index) is None:
            files.encode(data, self.window, file)
            return
        table = np.full((*index.counts, 2), ABSENT, "<u8")
        window = tuple(map(min, self.window, files.chunks))
        file.seek(0 if index.at_end else index.nbytes)
        for box in blocks(whole(data.shape), files.chunks):
            if self.keeps_empty or not files.is_all_fill(part_of(data, box)):
                start = file.tell()
                files.encode(part_of(data, box), window, file)
                table[tuple(span.start // length for span, length in zip(box, files.chunks))] = (
                    start,
                    file.tell() - start,
                )
        end = file.tell()
        file.seek(end if index.at_end else 0)
        file.write(index.encode(table))
        file.seek(max(end, file.tell()))

    def _in_zarr(self, store: Any, path: str) -> Any:
        """As a `zarr.AsyncArray`, whether or not the store has its metadata yet."""
        import zarr

        self.registered.register()
        metadata, config = _unpickled(self.pickled)
        return zarr.AsyncArray(metadata, zarr.storage.StorePath(store, path), config)

    @abstractmethod
    def _check_visible(self, uploads: Uploads) -> None: ...

    @abstractmethod
    def _write_file(self, path: str, data: np.ndarray | None, uploads: Uploads) -> None:
        """None removes the file, which an earlier attempt may have written."""

    @abstractmethod
    def _write_through_zarr(self, box: Box, data: np.ndarray, uploads: Uploads) -> None: ...


_unpickled = functools.lru_cache(maxsize=16)(pickle.loads)


def _is_on_grid(box: Box, chunks: Shape, shape: Shape) -> bool:
    spans = zip(box, chunks, shape)
    return not any(span.start % n or (span.stop % n and span.stop != extent) for span, n, extent in spans)


@dataclass(frozen=True, kw_only=True)
class FolderWriter(ZarrWriter):
    """Writes files."""

    has_readers: bool
    """Whether others can see the folder, so that each file must appear in one step."""
    outgrows_memory: bool

    def checksum(self, box: Box, is_thorough: bool) -> int:
        """As `Draft.checksum`. The quick one is the size of the files."""
        total = 0
        for path in map(self.key_of, blocks(box, self.chunks)):
            try:
                if not is_thorough:
                    total += os.stat(path).st_size
                    continue
                with open(path, "rb", buffering=0) as file:
                    total += journal.checksum_of(iter(functools.partial(file.read, journal.CHECKED_BYTES), b""))
            except FileNotFoundError:
                total += journal.ABSENT
        return total

    def _check_visible(self, uploads: Uploads) -> None:
        if not os.path.isdir(self.folder):
            raise errors.not_visible(self.folder)

    def _write_file(self, path: str, data: np.ndarray | None, uploads: Uploads) -> None:
        if data is None:
            with suppress(FileNotFoundError):
                os.unlink(path)
        else:
            self._fill_file(path, functools.partial(self._encode, data))

    def _fill_file(self, path: str, fill: Callable[[BinaryIO], object]) -> None:
        self._make_folder(os.path.dirname(path))
        partial = f"{path}.{secrets.token_hex(8)}.partial" if self.has_readers else path
        try:
            # Not emptied first: a device that was given up for lost may still be writing the same bytes.
            with open(os.open(partial, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
                fill(file)
                nbytes = file.tell() if self.has_readers else file.truncate()
            if self.has_readers:
                os.replace(partial, path)
        except BaseException:
            if self.has_readers:
                with suppress(OSError):
                    os.unlink(partial)
            raise
        if nbytes >= page_cache.SMALLEST_FILE and self.outgrows_memory:
            page_cache.has_written(path)

    def _make_folder(self, folder: str) -> None:
        """Never the array's own, so that a late writer cannot bring a discarded draft back."""
        if folder != self.folder and not os.path.isdir(folder):
            self._make_folder(os.path.dirname(folder))
            with suppress(FileExistsError):
                os.mkdir(folder)

    def _write_through_zarr(self, box: Box, data: np.ndarray, uploads: Uploads) -> None:
        import zarr

        # A draft's chunk is encoded apart. zarr would read a torn one at the array's edge, and to delete that first
        # would let a device that was given up take away what its successor has written.
        encoded: dict[str, Any] = {}
        store = zarr.storage.LocalStore(self.folder) if self.has_readers else zarr.storage.MemoryStore(encoded)
        zarr.Array(self._in_zarr(store, ""))[as_slices(box)] = data
        if encoded:
            self._fill_file(self.key_of(box), lambda file: file.write(encoded.popitem()[1].as_numpy_array().data))
        elif not self.has_readers:
            self._write_file(self.key_of(box), None, uploads)


@dataclass(frozen=True, kw_only=True)
class StoreWriter(ZarrWriter):
    """Writes objects, several at a time."""

    place: Place
    witness: str
    """The key of an object that the driver has seen. A device that cannot see it has some other store."""
    when_stored: Callable[[Any, bytes | None], Awaitable[None]] | None = None
    """Called with the store and each object's content."""

    def key_of(self, chunk: Box) -> str:
        return super().key_of(chunk).lstrip("/")

    @property
    def _file_bytes(self) -> int:
        nbytes = math.prod(self.file_shape) * self.itemsize
        return nbytes + nbytes // 64

    @property
    def scratch_bytes(self) -> int:
        return max(super().scratch_bytes + self._file_bytes, COPIES_IN_FLIGHT * self._file_bytes)

    @property
    def upload_bytes(self) -> int:
        copies = COPIES_IN_FLIGHT if self.files else COPIES_IN_ZARR + 1
        return objects.MOST_REQUESTS * (copies * self._file_bytes + REQUEST_BYTES)

    def _check_visible(self, uploads: Uploads) -> None:
        async def look(store: Any) -> None:
            if await objects.get(store, self.witness) is None:
                raise errors.not_visible(objects.key_of(self.place.label, self.folder))

        if (self.place, self.folder) not in uploads.seen:
            uploads.seen.add((self.place, self.folder))
            uploads.start(self.place, look)
            if objects.is_icechunk(self.place.source):  # its record of the chunks is in the session
                uploads.receipts[self.place.identity] = self.place.store()

    def _write_file(self, path: str, data: np.ndarray | None, uploads: Uploads) -> None:
        key, content = path.lstrip("/"), None
        if data is not None:
            self._encode(data, file := io.BytesIO())
            content = file.getvalue()

        async def put(store: Any) -> None:
            await objects.put(store, key, content)
            if self.when_stored:
                await self.when_stored(store, content)

        uploads.start(self.place, put, COPIES_IN_FLIGHT * len(content or ""))

    def _write_through_zarr(self, box: Box, data: np.ndarray, uploads: Uploads) -> None:
        own = data.copy()  # a view would keep all of its block

        async def put(store: Any) -> None:
            from zarr.storage import MemoryStore

            encoded: dict[str, Any] = {}  # apart, as in a folder
            array = self._in_zarr(MemoryStore(encoded) if self.when_stored else store, self.folder)
            await array.setitem(as_slices(box), own)
            if self.when_stored:
                content = encoded.popitem()[1].to_bytes() if encoded else None
                await objects.put(store, self.key_of(box), content)
                await self.when_stored(store, content)

        uploads.start(self.place, put, (COPIES_IN_ZARR + 1) * self._file_bytes)
