"""Any object that gives its values for a tuple of slices. Each device gets a pickled copy of it."""

from __future__ import annotations

import itertools
import math
import pickle
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from sharded.kernels.user_functions import checked_block
from sharded.sharding.box import Box, Cuts, Shape, index_within, shape_of, size_of, split
from sharded.sharding.chunking import Chunked, Chunks, Standing
from sharded.storage.cache import ChunkCache
from sharded.storage.foreign.kept import Keeper, KeptArray, is_worth_keeping
from sharded.storage.foreign.packing import pack, unpack
from sharded.storage.grid import Indices
from sharded.storage.on_disk import declared_chunks
from sharded.storage.stamp import Stamp
from sharded.storage.stored import Fetch, StoredArray

_CHECKED_AT_EACH_READ = 64
"""More files than this are checked only as a loop begins."""


@dataclass(frozen=True, kw_only=True)
class SliceableArray(StoredArray):
    """A source that is read by slicing it. `path` is only what messages call it."""

    pickled: bytes = field(repr=False)
    cuts: tuple[tuple[int, ...], ...] | None = field(default=None, repr=False, hash=False)
    """If given, it is only ever asked for one whole chunk between these. `stored_chunks` is then the largest."""
    stamps: tuple[Stamp, ...] = field(default=(), repr=False, hash=False)
    """Of the files that it is known to read."""
    loaded_bytes: int = 0
    """What it takes once in use, besides the pickle and the variables in that."""
    inner: tuple[StoredArray, ...] = field(default=(), repr=False, hash=False)
    """Those in the pickle."""
    loaded: Any = field(default=None, repr=False, compare=False)

    fetches_in_place = True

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

    def load(self) -> Any:
        for stamp in self.stamps:
            stamp.check(stamp.file)
        return unpack(self.pickled)

    def _in_loop(self, cache: ChunkCache) -> SliceableArray:
        own = _LOADED.setdefault(cache, {})
        if self not in own:
            own[self] = replace(self, loaded=self.load())
        return own[self]

    def read(self, box: Box, out: np.ndarray, cache: ChunkCache) -> int:
        own = self._in_loop(cache)
        if self.cuts is None:
            return StoredArray.read(own, box, out, cache)
        with self._reading(box):
            return own._read_between_cuts(self.cuts, box, out, cache) * self.stored_dtype.itemsize

    def take(self, axes: Sequence[int], indices: Indices, rest: Box, out: np.ndarray, cache: ChunkCache) -> int:
        return StoredArray.take(self._in_loop(cache), axes, indices, rest, out, cache)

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
        return checked_block(self.loaded[index], shape_of(box), self.dtype, f"{self.path}, given {index},")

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
        for stamp in self.stamps if len(self.stamps) <= _CHECKED_AT_EACH_READ else ():
            stamp.check(stamp.file)


_LOADED: weakref.WeakKeyDictionary[ChunkCache, dict[SliceableArray, SliceableArray]] = weakref.WeakKeyDictionary()
"""Each loop has copies of its own: local devices must not share a file's position, nor keep a file open afterwards."""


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


def from_sliceable(x: Any, dtype: np.dtype, keeper: Keeper, most_bytes: int) -> StoredArray:
    shape = tuple(map(int, x.shape))
    fields: dict[str, Any] = {}
    if chunks := own_chunks(x):
        longest = _longest(chunks, shape)
        is_regular = chunks == as_chunks(longest, shape)  # then small chunks are asked for together
        fields = {"stored_chunks": longest} if is_regular else chunk_fields(chunks, shape)
    return pickled_source(x, keeper, most_bytes, {}, path=type(x).__name__, shape=shape, stored_dtype=dtype, **fields)


def pickled_source(x: Any, keeper: Keeper, most_bytes: int, stand_ins: Mapping[int, Any], **fields: Any) -> StoredArray:
    """If it names files, there is a second form of it that names their kept versions."""

    def packed(moved: Mapping[str, str]) -> tuple[SliceableArray, dict[str, tuple[Stamp, ...]]]:
        pickled, paths = pack(x, most_bytes, stand_ins, moved)
        stamps = tuple(itertools.chain(*paths.values()))
        stored = SliceableArray(name=None, format="sliceable", stamp=None, pickled=pickled, stamps=stamps, **fields)
        return stored, paths

    original, paths = packed({})
    if not paths:
        return original
    is_kept = is_worth_keeping(original)
    moved = {path: kept for path, state in paths.items() if is_kept and (kept := keeper.version_of(path, state))}
    return KeptArray.of(original, packed(moved)[0] if moved else None)
