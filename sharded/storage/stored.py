"""An array in a file, and how any box of it is put together from what the format can fetch."""

from __future__ import annotations

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

import numpy as np

from sharded.kernels.points import group_points, interleave, take_points
from sharded.sharding.box import (
    Box,
    Shape,
    as_slices,
    blocks,
    clip,
    fit_block,
    index_within,
    intersect,
    shape_of,
    size_of,
    whole,
)
from sharded.storage import errors
from sharded.storage.cache import ChunkCache
from sharded.storage.conventions import Decoding, Quantity
from sharded.storage.grid import Indices, chunk_boxes, chunk_coordinates, covered_span, fetch_boxes, hull_of, neighbours
from sharded.storage.stamp import Stamp

Fetch = Callable[[Box, np.ndarray], None]
"""Fills an array, contiguous in the file's order, with the stored numbers of a box in native byte order."""

WINDOW_BYTES = 1 << 20
"""How much is fetched at once where the format leaves the choice to us."""
PAGE_BYTES = 4096
SKIPPED_BYTES = 64 << 10
"""Reading through a gap this long costs about as much as one more call to a library."""


@dataclass(frozen=True, kw_only=True)
class StoredArray(ABC):
    """One version of one variable of a file. It holds no handle, so it can be sent to any process."""

    path: str
    name: str | None
    format: str
    shape: Shape
    stored_dtype: np.dtype
    """Before decoding, in native byte order."""
    stamp: Stamp | None
    stored_chunks: Shape | None = None
    """As the file declares them, which may be longer than the array."""
    fortran: bool = False
    decoding: Decoding | None = None
    is_coordinate: bool = field(default=False, compare=False)
    quantity: Quantity = field(default=Quantity(), compare=False)

    fetches_in_place: ClassVar[bool] = False
    """Whether a fetch allocates next to nothing, however large its box."""
    reads_in_parallel: ClassVar[bool] = False
    """Whether several threads, each with a piece, read it sooner than one."""
    is_remote: ClassVar[bool] = False
    """Whether a fetch mostly waits for a network, so that many should be in flight."""

    @property
    def dtype(self) -> np.dtype:
        return self.decoding.dtype if self.decoding else self.stored_dtype

    @property
    def order(self) -> tuple[int, ...]:
        """The axes from slowest to fastest on disk."""
        return tuple(range(len(self.shape)))[:: -1 if self.fortran else 1]

    @property
    def chunks(self) -> Shape | None:
        """The unit that must be decoded whole, or None if any box can be read directly."""
        if self.stored_chunks is None:
            return None
        return tuple(max(1, min(pair)) for pair in zip(self.stored_chunks, self.shape))

    @property
    def label(self) -> str:
        return self.path if self.name is None else f"{self.name!r} in {self.path}"

    @property
    def title(self) -> str:
        """What a plan calls it."""
        return os.path.basename(self.path)

    @property
    def members(self) -> Sequence[StoredArray]:
        """The arrays of single files that it consists of."""
        return (self,)

    @property
    def metadata_bytes(self) -> int:
        """About what this record takes in memory."""
        return 1024

    @property
    def carried_bytes(self) -> int:
        """The data of the user's that is part of it, which counts against the memory limit."""
        return 0

    @property
    def file_shape(self) -> Shape:
        """The most of it that one file has."""
        return self.shape

    @property
    def scratch_bytes(self) -> int:
        """The most that any read allocates for chunks."""
        if self.chunks is None:
            return 0
        return -(-self.chunk_scratch * math.prod(self._chunks_per_fetch()) // math.prod(self.chunks))

    @property
    def chunk_scratch(self) -> int:
        """What a fetch allocates for each chunk: our copy, and the library's along its chain of codecs."""
        return 6 * math.prod(self.stored_chunks or ()) * self.stored_dtype.itemsize

    def scratch_for(self, extent: Shape) -> int:
        """The most that a read of a box with this shape allocates. It fetches together only chunks that it covers."""
        if self.chunks is None:
            return math.prod(extent) * self.dtype.itemsize
        count = math.prod(-(-length // chunk) for length, chunk in zip(extent, self.chunks))
        return min(self.scratch_bytes, count * self.chunk_scratch)

    @property
    def together(self) -> Shape:
        """The shape of the chunks that are fetched together."""
        return self._chunks_per_fetch()

    def piece_bytes(self, extent: Shape) -> int:
        """The most that `fetch_piece` takes for a box of this shape, with its result."""
        return math.prod(extent) * self.stored_dtype.itemsize + self.scratch_for(extent)

    def fetch_piece(self, box: Box, stored: np.ndarray) -> np.ndarray:
        """One fetch by itself, on any thread. It returns `stored`."""
        with self._reading(box), self._open() as fetch:
            self._fetch(fetch, box, stored)
        return stored

    def start_check(self) -> Future[None] | None:
        """Starts a check for changes that is too slow for each fetch. A loop waits for it once."""
        return None

    @property
    def version(self) -> Hashable | None:
        """What its chunks are kept under from one run to the next. None if a change to them might go unnoticed."""
        return self if self.stamp else None

    def check_kept(self, box: Box) -> None:
        """Raises if these whole chunks, which an earlier run has read, have changed. Any thread may call it."""
        self._check_unchanged(box)

    def twin(self, path: str, stamp: Stamp) -> Self:
        """The array of another file that has the same metadata."""
        return replace(self, path=path, stamp=stamp)

    def read(self, box: Box, out: np.ndarray, cache: ChunkCache) -> int:
        """Fills `out` with a non-empty box, and returns the bytes read, as uncompressed stored bytes."""
        with self._reading(box), self._open() as fetch:
            if self.chunks is None:
                elements = self._read_windows(fetch, box, out)
            else:
                elements = self._read_chunks(fetch, self.chunks, box, out, cache)
        return elements * self.stored_dtype.itemsize

    def take(self, axes: Sequence[int], indices: Indices, rest: Box, out: np.ndarray, cache: ChunkCache) -> int:
        """As `read`, for points along some axes and a box over the rest. `out` has a row for each point."""
        with self._reading(hull_of(axes, indices, rest)):
            if self.chunks is None:
                self._take_windows(axes, indices, rest, out)
                elements = out.size
            else:
                elements = self._take_chunks(self.chunks, axes, indices, rest, out, cache)
        return elements * self.stored_dtype.itemsize

    @contextmanager
    def _reading(self, box: Box) -> Iterator[None]:
        """Makes the checks around a read within a box."""
        self._check_unchanged(box)
        try:
            yield
        finally:
            self._check_unchanged(box)  # also the true cause of any error that a change brought about

    @abstractmethod
    def _open(self) -> AbstractContextManager[Fetch]:
        """Opens the file for one read. With chunks, only boxes made of whole chunks are fetched."""

    def _chunks_per_fetch(self) -> Shape:
        """Small chunks are fetched together, since each call to a library has its price."""
        elements = int(WINDOW_BYTES / max(1, self.stored_dtype.itemsize * self._padding))
        return fit_block(self.shape, elements, self.chunks, self.order)

    @property
    def _padding(self) -> float:
        """How many times larger a chunk is decoded than the array's part of it."""
        return math.prod(self.stored_chunks or ()) / math.prod(self.chunks or ())

    def _check_unchanged(self, box: Box) -> None:
        if self.stamp is not None:
            self.stamp.check(self.path)

    def _read_windows(self, fetch: Fetch, box: Box, out: np.ndarray) -> int:
        if self.fetches_in_place and self._can_fetch_into(out):
            self._fetch(fetch, box, out)
            return out.size
        window_bytes = min(WINDOW_BYTES, max(PAGE_BYTES, out.nbytes // 3))
        window = fit_block(out.shape, window_bytes // max(1, out.itemsize), order=self.order)
        for positions in blocks(whole(out.shape), window, self.order):
            part = tuple(span[at.start : at.stop] for span, at in zip(box, positions))
            self._fill(fetch, part, out[index_within(part, box)])
        return out.size

    def _read_chunks(self, fetch: Fetch, chunks: Shape, box: Box, out: np.ndarray, cache: ChunkCache) -> int:
        def copy_from(stored: np.ndarray, chunk: Box) -> None:
            part = intersect(box, chunk)
            self.decode(stored[index_within(part, chunk)], out[index_within(part, box)])

        covered = tuple(map(covered_span, cache.without_halo(self, box), chunks, self.shape))
        absent = []
        if size_of(covered) < size_of(box):
            # Every hit is used before a miss can evict it.
            for chunk in chunk_boxes(box, chunks, self.shape):
                if all(clip(span, own.start, own.stop) for span, own in zip(covered, chunk)):
                    continue
                if (stored := cache.find(self, chunk)) is None:
                    absent.append(chunk)
                else:
                    copy_from(stored, chunk)
        for part in blocks(covered, self._chunks_per_fetch(), self.order):
            self._fill(fetch, part, out[index_within(part, box)])
        for chunk in absent:
            stored = self._fetch_new(fetch, chunk)
            copy_from(stored, chunk)
            cache.add(self, chunk, stored)
            del stored  # or it would outlive the next allocation
        return size_of(covered) + sum(map(size_of, absent))

    def _take_windows(self, axes: Sequence[int], indices: Indices, rest: Box, out: np.ndarray) -> None:
        itemsize = max(1, out.itemsize)
        elements = min(WINDOW_BYTES, max(PAGE_BYTES, out.nbytes // 3)) // itemsize
        with self._open() as fetch:
            for members in neighbours(self.shape, self.order, axes, indices, rest, elements, SKIPPED_BYTES // itemsize):
                own = [index[members] for index in indices]
                around = hull_of(axes, own, rest)
                window = fit_block(shape_of(rest), elements * size_of(rest) // size_of(around))
                for positions in blocks(whole(shape_of(rest)), window):
                    part = tuple(span[at.start : at.stop] for span, at in zip(rest, positions))
                    box = interleave(axes, [around[axis] for axis in axes], part)
                    taken = take_points(self._fetch_new(fetch, box), box, axes, own, part)
                    out[:, *as_slices(positions)][members] = self.decoded(taken)

    def _take_chunks(
        self, chunks: Shape, axes: Sequence[int], indices: Indices, rest: Box, out: np.ndarray, cache: ChunkCache
    ) -> int:
        elements, together = 0, self._chunks_per_fetch()
        with self._open() as fetch:
            for members, _ in group_points([index // chunks[axis] for axis, index in zip(axes, indices)]):
                own = [index[members] for index in indices]
                first = interleave(axes, [range(index[0], index[0] + 1) for index in own], rest)
                for chunk in fetch_boxes(first, chunks, self.shape, together):
                    if (stored := cache.find(self, chunk)) is None:
                        cache.add(self, chunk, stored := self._fetch_new(fetch, chunk))
                        elements += stored.size
                    part = intersect(rest, tuple(span for axis, span in enumerate(chunk) if axis not in axes))
                    taken = take_points(stored, chunk, axes, own, part)
                    out[:, *index_within(part, rest)][members] = self.decoded(taken)
                    del stored, taken  # or they would outlive the next allocation
        return elements

    def decoded(self, stored: np.ndarray) -> np.ndarray:
        if self.decoding is None:
            return stored
        self.decoding.apply(stored, out := np.empty(stored.shape, self.dtype))
        return out

    def _can_fetch_into(self, out: np.ndarray) -> bool:
        return self.decoding is None and (out.flags.f_contiguous if self.fortran else out.flags.c_contiguous)

    def _fill(self, fetch: Fetch, box: Box, out: np.ndarray) -> None:
        if self._can_fetch_into(out):
            self._fetch(fetch, box, out)
        else:
            self.decode(self._fetch_new(fetch, box), out)

    def _fetch_new(self, fetch: Fetch, box: Box) -> np.ndarray:
        stored = np.empty(shape_of(box), self.stored_dtype, order="F" if self.fortran else "C")
        self._fetch(fetch, box, stored)
        return stored

    def _fetch(self, fetch: Fetch, box: Box, stored: np.ndarray) -> None:
        try:
            fetch(box, stored)
        except Exception as error:
            if self.path in str(error) or isinstance(error, ImportError | MemoryError):
                raise
            raise self._unreadable(fetch, box, error) from None

    def _unreadable(self, fetch: Fetch, box: Box, error: Exception) -> OSError:
        if self.chunks is None:
            return OSError(f"{self.label} cannot be read: {errors.cause_of(error)}")
        parts = list(blocks(box, self.chunks))
        if len(parts) > 1:
            for part in parts:  # one at a time, so that the error names the right one
                self._fetch_new(fetch, part)
        place = chunk_coordinates(box, self.chunks)
        return OSError(f"chunk {place} of {self.label} is corrupt or unreadable: {errors.cause_of(error)}")

    def decode(self, stored: np.ndarray, out: np.ndarray) -> None:
        if self.decoding is None:
            np.copyto(out, stored)
        else:
            self.decoding.apply(stored, out)


def native(dtype: np.dtype) -> np.dtype:
    return dtype if dtype.kind == "T" else dtype.newbyteorder("=")


def bytes_of(array: np.ndarray) -> memoryview:
    """The memory of a C-contiguous array, also for the types that the buffer protocol refuses."""
    return array.reshape(-1).view(np.uint8).data
