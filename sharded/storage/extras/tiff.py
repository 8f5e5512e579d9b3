"""Reads the image series of TIFF files. tifffile finds the strips and tiles once, and decodes them on the devices."""

from __future__ import annotations

import functools
import itertools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from sharded.sharding.box import Box, Shape, as_slices, index_within, intersect, shape_of, whole
from sharded.storage import errors
from sharded.storage.byte_ranges import read_box, read_exactly
from sharded.storage.flat import FlatArray, make_native
from sharded.storage.grid import chunk_boxes, chunk_coordinates
from sharded.storage.stamp import Stamp
from sharded.storage.stored import Fetch, StoredArray, native
from sharded.storage.variables import or_unreadable

_PREVIEWS = {"Thumbnail", "Label", "Macro", "Overview"}
_JPEG = {6, 7, 33007, 34892}


@dataclass(frozen=True, kw_only=True)
class TiffArray(StoredArray):
    """Pages that are stored alike, in one file or several. The axes that are not a page's own count the pages."""

    page_shape: Shape
    """Planes of samples, depth, rows, columns, and samples that lie together."""
    page_axes: tuple[int | None, ...]
    """The array's axis for each of those, unless its length is 1."""
    segment_shape: Shape | None
    """That of a strip or a tile. None if each page is one stretch of plain numbers."""
    file_dtype: np.dtype
    files: tuple[Stamp, ...] = field(repr=False, hash=False)
    segments: bytes = field(repr=False)
    """For each segment of each page: its file's number, its offset and its length."""
    model: tuple[int, int]
    """The file and the offset of a page that says how all are decoded."""
    jpeg_tables: tuple[bytes | None, ...] = field(repr=False, hash=False)

    fetches_in_place = True

    @property
    def metadata_bytes(self) -> int:
        return super().metadata_bytes * len(self.files) + len(self.segments)

    @functools.cached_property
    def _outer_axes(self) -> list[int]:
        return [axis for axis in range(len(self.shape)) if axis not in self.page_axes]

    def _table(self) -> np.ndarray:
        pages = math.prod(self.shape) // math.prod(self.page_shape)
        return np.frombuffer(self.segments, np.int64).reshape(pages, -1, 3)

    def _pages(self, box: Box) -> Iterator[tuple[int, tuple]]:
        """The number of each page that a box touches, with its index in the box."""
        axes, index = self._outer_axes, [slice(None)] * len(box)
        for places in itertools.product(*(enumerate(box[axis]) for axis in axes)):
            number = 0
            for axis, (place, at) in zip(axes, places):
                number, index[axis] = number * self.shape[axis] + at, slice(place, place + 1)
            yield number, (*index, ...)

    def _check_unchanged(self, box: Box) -> None:
        super()._check_unchanged(box)
        if len(self.files) > 1:
            for number in np.unique(self._table()[[page for page, _ in self._pages(box)], 0, 0]):
                self.files[number].check(self.files[number].file)

    @contextmanager
    def _open(self) -> Iterator[Fetch]:
        def fetch(box: Box, out: np.ndarray) -> None:
            table = self._table()
            part = tuple(range(1) if axis is None else box[axis] for axis in self.page_axes)
            for number, pages in itertools.groupby(self._pages(box), lambda page: table[page[0], 0, 0]):
                with open(self.files[number].file, "rb", buffering=0) as file:
                    for page, index in pages:
                        target = out[index].reshape(shape_of(part))
                        if self.segment_shape is None:
                            read_box(file.fileno(), int(table[page, 0, 1]), self.page_shape, part, target)
                            make_native(target, self.file_dtype)
                        else:
                            self._decode_page(file.fileno(), page, table[page], part, target)

        yield fetch

    def _decode_page(self, file: int, page: int, segments: np.ndarray, part: Box, out: np.ndarray) -> None:
        unit = self.segment_shape or self.page_shape
        decode, fill = _decoder(self.files[self.model[0]], self.model[1])
        options = {"jpegtables": self.jpeg_tables[page]} if self.jpeg_tables else {}
        for segment in chunk_boxes(part, unit, self.page_shape):
            number = 0
            for at, length, own in zip(chunk_coordinates(segment, unit), self.page_shape, unit):
                number = number * -(-length // own) + at
            _, offset, length = segments[number].tolist()
            common = intersect(part, segment)
            if not (offset and length):  # a sparse file leaves it out
                out[index_within(common, part)] = fill
                continue
            read_exactly(file, memoryview(encoded := bytearray(length)), offset)
            decoded = decode(encoded, number, **options)[0][None][as_slices(whole(shape_of(segment)))]
            if decoded.shape != shape_of(segment):
                raise ValueError(f"it has shape {decoded.shape[1:]}")
            out[index_within(common, part)] = decoded[index_within(common, segment)]


@functools.lru_cache(maxsize=64)
def _decoder(stamp: Stamp, offset: int) -> tuple[Callable[..., Any], Any]:
    """For the segments of pages like the one at this offset, and the value of those that are left out."""
    tifffile = errors.import_extra("tifffile", "tiff", stamp.file)
    with tifffile.TiffFile(stamp.file) as file:
        file.filehandle.seek(offset)
        page = tifffile.TiffPage(file, 0)
        return _decoder_of(page, stamp.file), _fill_value(page)


def _fill_value(page: Any) -> Any:
    return page.fillvalue if hasattr(page, "fillvalue") else page.nodata  # tifffile has renamed it


def _decoder_of(page: Any, path: str) -> Callable[..., Any]:
    def decode(*args: Any, **options: Any) -> Any:
        try:
            return own(*args, **options)
        except Exception as error:
            if "imagecodecs" in str(error):
                errors.import_extra("imagecodecs", "tiff", path)
            raise

    own = page.decode
    return functools.partial(decode, jpegheader=page.jpegheader) if page.compression in _JPEG else decode


def other_files(array: StoredArray) -> set[str]:
    """Those of an OME series in several files, each of which opens as all of it."""
    return {own.file for own in array.files} - {array.path} if isinstance(array, TiffArray) else set()


def list_tiff(stamp: Stamp, name: str | None) -> list[StoredArray]:
    """Series are called "0", "1", ..., and the smaller levels of a pyramid "0/1", "0/2", ..."""
    tifffile = errors.import_extra("tifffile", "tiff", path := stamp.file)
    with errors.parsing(path, "TIFF"), tifffile.TiffFile(path) as file:
        _check_last_page(file)
        named, secondary = {}, set()
        for number, series in enumerate(file.series):
            for depth, level in enumerate(series.levels):
                named[key := f"{number}/{depth}" if depth else str(number)] = level
                if depth or (number and (series.keyframe.is_reduced or series.name in _PREVIEWS)):
                    secondary.add(key)
        if stack := _written_page_by_page(file.series, tifffile):
            named, secondary = {"stack": stack} | named, set(named)
        arrays = []
        for key in [name] if name in named else named:
            array = or_unreadable(functools.partial(_describe, stamp, key, named[key]), path, key, "TIFF")
            arrays.append(replace(array, is_coordinate=key in secondary))
        return arrays


def _check_last_page(file: Any) -> None:
    """Where the chain of pages breaks, tifffile only logs it, and gives those before."""
    if not file.pages:
        raise ValueError("it has no pages, or is truncated")
    if not (file.is_scanimage or file.is_ndpi):  # their offsets overflow
        file.filehandle.seek(file.pages.next_page_offset)
        if file.filehandle.read(size := file.tiff.offsetsize) != bytes(size):
            raise ValueError(f"it is truncated or corrupt after page {len(file.pages)}")


def _written_page_by_page(series: Sequence[Any], tifffile: Any) -> Any:
    """tifffile's writer makes a series of each call. If those are single pages that are alike, all of them as one."""
    first = series[0]
    kind = (first.keyframe.hash, first.shape, "shaped", first.keyframe.size)
    if len(series) > 1 and all((own.keyframe.hash, own.shape, own.kind, own.size) == kind for own in series):
        pages = [own.keyframe for own in series]
        return tifffile.TiffPageSeries(pages, (len(pages), *first.shape), first.dtype, "I" + first.axes, kind="shaped")
    return None


def _describe(stamp: Stamp, name: str, series: Any) -> StoredArray:
    model, shape = series.keyframe, tuple(map(int, series.shape))
    if model.dtype is None or series.transform is not None:
        raise ValueError("its kind of sample is not supported")
    file_dtype = np.dtype(series.dtype).newbyteorder(model.parent.byteorder)
    fields: dict[str, Any] = {"path": stamp.file, "name": name, "format": "TIFF", "shape": shape, "stamp": stamp}
    fields |= {"stored_dtype": native(file_dtype), "file_dtype": file_dtype}
    is_here = not series.is_multifile and _path_of(model.parent) == stamp.file
    if not math.prod(shape) or (is_here and series.dataoffset is not None):
        offset = int(series.dataoffset or 0)
        _check_fits(stamp, offset + math.prod(shape) * file_dtype.itemsize)
        return FlatArray(**fields, offset=offset)
    pages, page_shape = list(series), tuple(map(int, model.shaped))
    if missing := math.prod(shape) // math.prod(page_shape) - sum(page is not None for page in pages):
        raise ValueError(f"{missing} of its pages are missing, or in files that are")
    if any(page.keyframe.hash != model.hash for page in pages):
        raise ValueError("its pages are not all stored in the same way")
    page_axes = _page_axes(shape, page_shape)
    segment = None if all(page.is_final for page in pages) else _segment_shape(model)
    paths = {parent: _path_of(parent) for parent in {model.parent, *(page.parent for page in pages)}}
    numbers = {path: number for number, path in enumerate(sorted(set(paths.values())))}
    files = tuple(stamp if path == stamp.file else Stamp.take(path) for path in numbers)
    table = np.empty((len(pages), 1 if segment is None else math.prod(model.chunked), 3), np.int64)
    for page, own in zip(pages, table):
        if min(len(page.dataoffsets), len(page.databytecounts)) < len(own):
            raise ValueError("a page lists too few strips or tiles")
        own[:, 0], own[:, 1] = numbers[paths[page.parent]], page.dataoffsets[: len(own)]
        own[:, 2] = model.nbytes if segment is None else page.databytecounts[: len(own)]
        _check_fits(files[own[0, 0]], int((own[:, 1] + own[:, 2]).max()))
    along = dict(zip(page_axes, segment or ()))
    return TiffArray(
        **fields,
        stored_chunks=segment and tuple(along.get(axis, 1) for axis in range(len(shape))),
        page_shape=page_shape,
        page_axes=page_axes,
        segment_shape=segment,
        files=files,
        segments=table.tobytes(),
        model=(numbers[paths[model.parent]], model.offset),
        jpeg_tables=_jpeg_tables(pages) if model.compression in _JPEG else (),
    )


def _path_of(file: Any) -> str:
    return os.path.realpath(file.filehandle.path)


def _check_fits(stamp: Stamp, end: int) -> None:
    if end > stamp.size:
        raise errors.truncated(stamp.file, end, stamp.size)


def _page_axes(shape: Shape, page_shape: Shape) -> tuple[int | None, ...]:
    """A page's long axes are the last long ones of its series."""
    remaining = [axis for axis, length in enumerate(shape) if length > 1]
    axes = [remaining.pop() if length > 1 and remaining else None for length in reversed(page_shape)][::-1]
    if tuple(1 if axis is None else shape[axis] for axis in axes) != page_shape:
        raise ValueError(f"its shape {shape} is not made of whole pages")
    return tuple(axes)


def _segment_shape(page: Any) -> Shape:
    unit = (
        (page.tiledepth, page.tilelength, page.tilewidth) if page.is_tiled else (1, page.rowsperstrip, page.imagewidth)
    )
    return tuple(map(int, (1, *unit, page.shaped[-1])))


def _jpeg_tables(pages: Sequence[Any]) -> tuple[bytes | None, ...]:
    """Equal ones are one object, and so are sent once."""
    distinct: dict[Any, bytes | None] = {}
    return tuple(distinct.setdefault(page.jpegtables, page.jpegtables) for page in pages)
