"""Reads the columns of Parquet files through pyarrow."""

from __future__ import annotations

import bisect
import functools
import itertools
import math
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from sharded.sharding.box import Box, Shape
from sharded.storage import errors
from sharded.storage.cache import ChunkCache
from sharded.storage.grid import Indices
from sharded.storage.stamp import Stamp
from sharded.storage.stored import WINDOW_BYTES, Fetch, StoredArray
from sharded.storage.variables import Unreadable, or_unreadable

_BUFFER_BYTES = 64 << 10
_PAGE_BYTES = 1 << 20
"""What writers give a page, and a column's dictionary, by default."""


class _Cursor:
    """A place in some columns of a file. A row group decodes only from its start, so a pass goes on where it was."""

    def __init__(self) -> None:
        self._stamp: Stamp | None = None
        self._file: Any = None
        self._batch: Any = None
        self._rows, self._group = range(0), -1

    def batch_at(self, array: ParquetArray, row: int) -> tuple[Any, range]:
        """The decoded rows around one, and their numbers."""
        if self._stamp != array.stamp:
            self._file, self._stamp, self._group = _open_file(array.path), array.stamp, -1
        group = bisect.bisect_right(array.cuts, row) - 1
        if group != self._group or row < self._rows.start:
            columns = list(dict.fromkeys(array.columns))
            self._batches = self._file.iter_batches(array.batch_rows, [group], columns, use_threads=False)
            self._rows = range(array.cuts[group], array.cuts[group])
        self._group = -1  # an error leaves it nowhere
        while row not in self._rows:
            if (batch := next(self._batches, None)) is None:
                raise ValueError(f"row group {group} has fewer rows than it claims")
            self._batch, self._rows = batch, range(self._rows.stop, self._rows.stop + batch.num_rows)
        self._group = group
        return self._batch, self._rows


_CURSORS: weakref.WeakKeyDictionary[ChunkCache, dict[tuple[str, ...], _Cursor]] = weakref.WeakKeyDictionary()
"""They last as long as a loop's cache. The same columns of a series of files share one, so few files are open."""


@dataclass(frozen=True, kw_only=True)
class ParquetArray(StoredArray):
    """A column, whose lists add their axes last, or several columns along the second axis."""

    columns: tuple[str, ...]
    is_table: bool = False
    """Whether it has an axis for the columns."""
    cuts: tuple[int, ...] = field(repr=False, hash=False)
    """Between its row groups."""
    page_bytes: int
    """What decoding holds of its columns' pages and dictionaries."""
    cursor: _Cursor | None = field(default=None, repr=False, compare=False)

    @property
    def batch_rows(self) -> int:
        return (self.chunks or (1,))[0]

    @property
    def chunk_scratch(self) -> int:
        return super().chunk_scratch + self.page_bytes

    def _chunks_per_fetch(self) -> Shape:
        return self.chunks or ()

    def read(self, box: Box, out: np.ndarray, cache: ChunkCache) -> int:
        return StoredArray.read(self._in_loop(cache), box, out, cache)

    def take(self, axes: Sequence[int], indices: Indices, rest: Box, out: np.ndarray, cache: ChunkCache) -> int:
        return StoredArray.take(self._in_loop(cache), axes, indices, rest, out, cache)

    @property
    def version(self) -> ParquetArray:
        return replace(self, cursor=None)  # which has the file open

    def _in_loop(self, cache: ChunkCache) -> ParquetArray:
        return replace(self, cursor=_CURSORS.setdefault(cache, {}).setdefault(self.columns, _Cursor()))

    @contextmanager
    def _open(self) -> Iterator[Fetch]:
        yield functools.partial(self._fetch_rows, self.cursor or _Cursor())

    def _fetch_rows(self, cursor: _Cursor, box: Box, out: np.ndarray) -> None:
        row, first, stop = box[0].start, box[0].start, box[0].stop
        while row < stop:
            batch, rows = cursor.batch_at(self, row)
            count = min(stop, rows.stop) - row
            target = out[row - first :][:count]
            for number, name in enumerate(self.columns):
                own = target[:, number] if self.is_table else target
                values = _values(batch.column(name).slice(row - rows.start, count), own.shape)
                np.copyto(own, values, casting="same_kind")
            row += count


def _open_file(path: str) -> Any:
    errors.import_extra("pyarrow", "parquet", path)
    import pyarrow.parquet

    return pyarrow.parquet.ParquetFile(
        path, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
    )


def _values(column: Any, shape: Shape) -> np.ndarray:
    """With NaN or NaT for a null, and for each item of a list that is null."""
    import pyarrow as pa

    if hasattr(column, "storage"):  # a tensor's items are one list
        return _values(column.storage, (shape[0], math.prod(shape[1:]))[: len(shape)]).reshape(shape)
    if len(shape) > 1:
        if not pa.types.is_fixed_size_list(column.type):
            lengths = column.value_lengths().drop_null().to_numpy()
            if (others := lengths[lengths != shape[1]]).size:
                raise ValueError(f"its lists differ in length: one has {others[0]} items, and not {shape[1]}")
        items = _values(column.flatten(), ((len(column) - column.null_count) * shape[1], *shape[2:]))
        if not column.null_count:
            return items.reshape(shape)
        values = np.full(shape, None, items.dtype if items.dtype.kind in "fmM" else float)
        values[column.is_valid().to_numpy(zero_copy_only=False)] = items.reshape(-1, *shape[1:])
        return values
    if pa.types.is_boolean(column.type) and column.null_count:
        column = column.cast(pa.uint8())
    return column.to_numpy(zero_copy_only=False)


def _is_list(kind: Any) -> bool:
    import pyarrow as pa

    return pa.types.is_fixed_size_list(kind) or pa.types.is_list(kind) or pa.types.is_large_list(kind)


def _item_type(kind: Any) -> tuple[np.dtype | None, list[int | None]]:
    """The dtype inside any lists, if there is one, and their lengths where the type fixes them."""
    import pyarrow as pa

    if isinstance(kind, pa.FixedShapeTensorType) and (kind.permutation or []) == sorted(kind.permutation or []):
        return _item_type(kind.value_type)[0], list(kind.shape)
    lengths = []
    while _is_list(kind):
        lengths.append(getattr(kind, "list_size", None))
        kind = kind.value_type
    if pa.types.is_timestamp(kind) or pa.types.is_duration(kind):
        return np.dtype(f"{'M' if pa.types.is_timestamp(kind) else 'm'}8[{kind.unit}]"), lengths
    if pa.types.is_date(kind):
        return np.dtype("M8[D]" if pa.types.is_date32(kind) else "M8[ms]"), lengths
    is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)
    return np.dtype(kind.to_pandas_dtype()) if is_number else None, lengths


def _leaves(kind: Any) -> int:
    """How many of the file's own columns one of this type takes."""
    kind = getattr(kind, "storage_type", kind)
    return sum(_leaves(kind.field(i).type) for i in range(kind.num_fields)) or 1


def list_parquet(stamp: Stamp, name: str | Sequence[str] | None) -> list[StoredArray]:
    """The named columns if it has them all, and otherwise all."""
    with errors.parsing(stamp.file, "Parquet"), _open_file(stamp.file) as file:
        schema, metadata = file.schema_arrow, file.metadata
        groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
        index = (schema.pandas_metadata or {}).get("index_columns", ())
        wanted = {name} if isinstance(name, str) else set(name or schema.names)
        wanted = wanted if wanted.issubset(schema.names) else set(schema.names)
        arrays = []
        for column, leaf in zip(schema, itertools.accumulate((_leaves(own.type) for own in schema), initial=0)):
            if column.name in wanted:
                describe = functools.partial(_describe, stamp, file, groups, column, leaf)
                array = or_unreadable(describe, stamp.file, column.name, "Parquet")
                arrays.append(replace(array, is_coordinate=column.name in index))
        return arrays


def _describe(stamp: Stamp, file: Any, groups: Sequence[Any], column: Any, leaf: int) -> StoredArray:
    fields: dict[str, Any] = {"path": stamp.file, "name": column.name, "format": "Parquet", "stamp": stamp}
    dtype, lengths = _item_type(column.type)
    label, parts = f"{column.name!r} in {stamp.file}", [group.column(leaf) for group in groups if group.num_rows]
    if len(file.schema_arrow.get_all_field_indices(column.name)) > 1:
        raise ValueError("several columns have that name")
    if dtype is None or None in lengths[1:]:
        error = ValueError(
            f"{label} has the type {column.type}: only a column of numbers, booleans or times, "
            "or of lists of them that have one length, is an array"
        )
        return Unreadable(**fields, shape=(), stored_dtype=np.dtype("V0"), error=error)
    if None in lengths:  # as pandas writes vectors
        found = (own.column(0).value_lengths().drop_null() for own in _batches(file, column.name, 16))
        lengths[0] = next((own[0].as_py() for own in found if len(own)), 0)
    cuts = tuple(itertools.accumulate((group.num_rows for group in groups), initial=0))
    shape: Shape = (cuts[-1], *(length or 0 for length in lengths))
    if dtype.kind in "biu" and all(shape) and _has_nulls(file, column.name, leaf, parts, shape):
        dtype = np.dtype(float)
    largest = max((part.total_uncompressed_size for part in parts), default=0)
    return ParquetArray(
        **fields,
        shape=shape,
        stored_dtype=dtype,
        stored_chunks=_chunks(shape, dtype, cuts),
        columns=(column.name,),
        cuts=cuts,
        page_bytes=_BUFFER_BYTES + 3 * min(largest, _PAGE_BYTES),
    )


def _batches(file: Any, name: str, rows: int) -> Iterator[Any]:
    return file.iter_batches(rows, columns=[name], use_threads=False)


def _has_nulls(file: Any, name: str, leaf: int, parts: Sequence[Any], shape: Shape) -> bool:
    """Without statistics, the column has to be read."""
    if not file.schema.column(leaf).max_definition_level:
        return False
    if all(part.statistics is not None and part.statistics.has_null_count for part in parts):
        return any(part.statistics.null_count for part in parts)
    batches = _batches(file, name, max(1, WINDOW_BYTES // 8 // math.prod(shape[1:])))
    return any(_values(own.column(0), (own.num_rows, *shape[1:])).dtype.kind == "f" for own in batches)


def _chunks(shape: Shape, dtype: np.dtype, cuts: Sequence[int]) -> Shape:
    """A row group, or an even part of a large one."""
    longest = max(map(int.__sub__, cuts[1:], cuts), default=0) or 1
    parts = -(-longest * math.prod(shape[1:]) * dtype.itemsize // WINDOW_BYTES)
    return (-(-longest // max(1, parts)), *(max(1, length) for length in shape[1:]))


def side_by_side(columns: Sequence[StoredArray]) -> StoredArray:
    """Columns of one file, along the second axis and in their common dtype."""
    first = columns[0]
    if not isinstance(first, ParquetArray):
        raise TypeError(
            f"only the columns of a Parquet file can be named by a list, and {first.path} is {first.format}"
        )
    kinds = {(own.shape[1:], own.dtype.kind if own.dtype.kind in "mM" else "") for own in columns}
    if len(kinds) > 1:
        listed = ", ".join(f"{own.name} is {own.dtype}{list(own.shape[1:]) or ''}" for own in columns)
        raise ValueError(f"these columns of {first.path} do not make one array: {listed}")
    shape, dtype = (first.shape[0], len(columns), *first.shape[1:]), np.result_type(*{own.dtype for own in columns})
    return replace(
        first,
        name=", ".join(names := tuple(str(own.name) for own in columns)),
        shape=shape,
        stored_dtype=dtype,
        stored_chunks=_chunks(shape, dtype, first.cuts),
        columns=names,
        is_table=True,
        page_bytes=sum(own.page_bytes for own in columns if isinstance(own, ParquetArray)),
    )
