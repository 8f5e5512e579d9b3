"""Any object that gives its values for a tuple of slices. Each device gets a pickled copy of it."""

from __future__ import annotations

import functools
import io
import math
import os
import pickle
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import cloudpickle
import numpy as np

from sharded.kernels.user_functions import checked_block
from sharded.sharding.box import Box, Cuts, Shape, index_within, shape_of, size_of, split
from sharded.sharding.chunking import Chunked, Chunks, Standing
from sharded.storage.cache import ChunkCache
from sharded.storage.foreign.kept import REMEDY
from sharded.storage.foreign.libraries import UnsendableError, is_instance
from sharded.storage.on_disk import declared_chunks
from sharded.storage.stamp import Stamp
from sharded.storage.stored import Fetch, StoredArray, native

_CHECKED_AT_EACH_READ = 64
_LONGEST_PATH = 4096


@dataclass(frozen=True, kw_only=True)
class SliceableArray(StoredArray):
    """A source that is read by slicing it. `path` is only what messages call it."""

    pickled: bytes = field(repr=False)
    cuts: tuple[tuple[int, ...], ...] | None = field(default=None, repr=False, hash=False)
    """If given, it is only ever asked for one whole chunk between these. `stored_chunks` is then the largest."""
    stamps: tuple[Stamp, ...] = field(default=(), repr=False, hash=False)
    """Of the files that it is known to read."""
    opened_ns: int = 0
    """Tells apart equal pickles, behind which there may be other data."""
    loaded_bytes: int = 0
    """What it takes once in use, besides the pickle and the variables in that."""
    inner: tuple[StoredArray, ...] = field(default=(), repr=False, hash=False)
    """Those in the pickle."""

    fetches_in_place = True

    @property
    def title(self) -> str:
        return self.path

    @property
    def carried_bytes(self) -> int:
        return 2 * len(self.pickled) + self.loaded_bytes

    @property
    def chunk_scratch(self) -> int:
        # Our copy, what the source returns, and two temporaries of its own.
        own = 4 * math.prod(self.stored_chunks or ()) * self.stored_dtype.itemsize
        return own + max((stored.scratch_bytes for stored in self.inner), default=0)

    def scratch_for(self, extent: Shape) -> int:
        return super().scratch_for(extent) * (1 if self.chunks else 3)

    def source(self) -> Any:
        """This thread's own copy, since local devices must not share a file's position or a client."""
        if not hasattr(own := self._threads, "source"):
            own.source = pickle.loads(self.pickled)
        return own.source

    @functools.cached_property
    def _threads(self) -> threading.local:
        return threading.local()

    @functools.cached_property
    def _checked_for(self) -> weakref.WeakSet[ChunkCache]:
        return weakref.WeakSet()

    def read(self, box: Box, out: np.ndarray, cache: ChunkCache) -> int:
        if len(self.stamps) > _CHECKED_AT_EACH_READ and cache not in self._checked_for:  # once for each loop
            self.check_files()
            self._checked_for.add(cache)
        if self.cuts is None:
            return super().read(box, out, cache)
        with self._reading(box):
            return self._read_between_cuts(self.cuts, box, out, cache) * self.stored_dtype.itemsize

    def _read_between_cuts(self, cuts: Sequence[Cuts], box: Box, out: np.ndarray, cache: ChunkCache) -> int:
        elements = 0
        for place, part in split(box, cuts):
            chunk = tuple(range(*own[i : i + 2]) for own, i in zip(cuts, place))
            if (data := cache.get((self, chunk))) is None:
                data = self._sliced(chunk)
                elements += data.size
                if size_of(part) < data.size:
                    cache.put((self, chunk), data.copy())  # the source may use its buffer again
            out[index_within(part, box)] = data[index_within(part, chunk)]
            del data  # or it would outlive the next allocation
        return elements

    def _sliced(self, box: Box) -> np.ndarray:
        index = tuple(slice(span[0], span[-1] + 1, span.step if span.step > 1 else None) for span in box)
        return checked_block(self.source()[index], shape_of(box), self.dtype, f"{self.path}, given {index},")

    def _chunks_per_fetch(self) -> Shape:
        return super()._chunks_per_fetch() if self.cuts is None else self.chunks or ()

    @contextmanager
    def _open(self) -> Iterator[Fetch]:
        def fetch(box: Box, out: np.ndarray) -> None:
            if self.cuts is None:
                out[...] = self._sliced(box)
            else:
                self._read_between_cuts(self.cuts, box, out, ChunkCache(0))

        yield fetch

    def _fetch(self, fetch: Fetch, box: Box, stored: np.ndarray) -> None:
        fetch(box, stored)  # an error in the user's code keeps its type

    def _check_unchanged(self, box: Box) -> None:
        if len(self.stamps) <= _CHECKED_AT_EACH_READ:
            self.check_files()

    def check_files(self) -> None:
        try:
            for stamp in self.stamps:
                stamp.check(stamp.file)
        except OSError as error:
            error.add_note(REMEDY)
            raise


def chunk_fields(chunks: Chunks, shape: Shape) -> dict[str, Any]:
    """Those of a `SliceableArray` that is asked for one of these at a time."""
    cuts = tuple((0, *own.cuts, length) for own, length in zip(chunks, shape))
    return {"cuts": cuts, "stored_chunks": _longest(chunks, shape)}


def _longest(chunks: Chunks, shape: Shape) -> Shape:
    return tuple(max(1, own.longest(length)) for own, length in zip(chunks, shape))


def as_chunks(chunks: Any, shape: Shape) -> Chunks:
    """From one length for all axes, or for each a length, -1 or None for all of it, or the lengths of its chunks."""
    by_axis = list(chunks) if isinstance(chunks, tuple | list) else [chunks] * len(shape)
    if len(by_axis) != len(shape):
        raise ValueError(f"chunks must have an entry for each of the {len(shape)} axes, not {len(by_axis)}")
    return tuple(map(_as_chunked, by_axis, shape))


def _as_chunked(own: Any, length: int) -> Chunked:
    if own is None or (isinstance(own, int | np.integer) and (own > 0 or own == -1)):
        return Chunked.every(length if own in (None, -1) else int(own), length, Standing.FOUND)
    is_list = isinstance(own, tuple | list) and all(isinstance(n, int | np.integer) and n >= 0 for n in own)
    if not is_list or sum(own) != length:
        raise ValueError(
            f"chunks for an axis of length {length} must be a positive integer, -1, None, "
            f"or lengths that add up to it, not {own!r}"
        )
    return Chunked.of_lengths(map(int, own), Standing.FOUND)


def own_chunks(x: Any) -> Chunks | None:
    """Those that a source declares."""
    with suppress(ValueError):  # its `chunks` mean something else
        if chunks := declared_chunks(x):
            return as_chunks(chunks, tuple(map(int, x.shape)))
    return None


@dataclass(frozen=True)
class _Called:
    function: Callable[[tuple[slice, ...]], Any]

    def __getitem__(self, index: tuple[slice, ...]) -> Any:
        return self.function(index)


def from_callback(function: Callable[..., Any], shape: Shape, dtype: np.dtype, chunks: Chunks) -> SliceableArray:
    """`function` is `Shipped` already."""
    return SliceableArray(
        path="the callback",
        name=None,
        format="callback",
        shape=shape,
        stored_dtype=dtype,
        stamp=None,
        pickled=pickle.dumps(_Called(function)),
        **chunk_fields(chunks, shape),
    )


def from_sliceable(x: Any, dtype: np.dtype, most_bytes: int) -> SliceableArray:
    shape = tuple(map(int, x.shape))
    fields: dict[str, Any] = {}
    if chunks := own_chunks(x):
        longest = _longest(chunks, shape)
        is_regular = chunks == as_chunks(longest, shape)  # then small chunks are asked for together
        fields = {"stored_chunks": longest} if is_regular else chunk_fields(chunks, shape)
    return pickled_source(x, type(x).__name__, shape, dtype, Packer(most_bytes), **fields)


def pickled_source(x: Any, title: str, shape: Shape, dtype: np.dtype, packer: Packer, **fields: Any) -> SliceableArray:
    return SliceableArray(
        path=title,
        name=None,
        format="sliceable",
        shape=shape,
        stored_dtype=native(dtype),
        stamp=None,
        pickled=packer.pack(x),
        stamps=tuple(packer.stamps()),
        opened_ns=time.time_ns(),
        **fields,
    )


class _Bounded(io.BytesIO):
    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes

    def require(self, nbytes: int) -> None:
        if self.tell() + nbytes > self._most_bytes:
            raise UnsendableError("it holds its data in memory")

    def write(self, data: Any) -> int:
        self.require(memoryview(data).nbytes)
        return super().write(data)


class Packer(cloudpickle.Pickler):
    """Pickles one source, unless that takes more than `most_bytes`, and notes the files that it names.

    `replacements` has what is to stand for some of its objects, by their `id`.
    """

    def __init__(self, most_bytes: int, replacements: Mapping[int, Any] | None = None) -> None:
        self._file, self._replacements = _Bounded(most_bytes), replacements or {}
        self._texts: set[str] = set()
        self._folders: set[str] = set()
        super().__init__(self._file, protocol=5)

    def pack(self, x: Any) -> bytes:
        try:
            self.dump(x)
        except UnsendableError:
            raise
        except Exception as error:  # a class may refuse in any way
            raise UnsendableError(f"it cannot be pickled: {error}") from None
        return self._file.getvalue()

    def persistent_id(self, obj: Any) -> None:
        """Unlike `reducer_override`, it is shown strings too."""
        if type(obj) is str and len(obj) < _LONGEST_PATH and ("." in obj or os.sep in obj):
            self._texts.add(obj)

    def reducer_override(self, obj: Any) -> Any:
        if id(obj) in self._replacements:
            return pickle.loads, (pickle.dumps(self._replacements[id(obj)]),)
        if isinstance(obj, np.ndarray):
            self._file.require(obj.nbytes)  # before NumPy copies it
        elif isinstance(obj, os.PathLike):
            self._texts.add(os.fsdecode(obj))
        elif is_instance(obj, "zarr", "Array") and hasattr(obj.store, "root"):
            self._folders.add(os.path.join(obj.store.root, obj.path))
        elif str(getattr(obj if callable(obj) else type(obj), "__module__", "")).startswith("distributed."):
            raise UnsendableError("it needs a Dask cluster")
        return super().reducer_override(obj)

    def stamps(self) -> Iterator[Stamp]:
        """zarr renames each chunk into place, which changes the time of its folder."""
        folders = (folder for root in self._folders for folder, _, _ in os.walk(root))
        return map(Stamp.take, sorted({*folders, *filter(_is_data_file, self._texts)}))


def _is_data_file(text: str) -> bool:
    """Not a text file, which is more likely code, or a log that the source itself writes to."""
    with suppress(OSError):
        if os.path.isfile(text):
            with open(text, "rb") as file:
                return b"\0" in file.read(1024)
    return False
