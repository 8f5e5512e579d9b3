"""Looking needles up in a table, and comparing rows as single values."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from sharded.kernels.compiled.ir import is_representable
from sharded.kernels.compiled.routines import searching
from sharded.kernels.compiled.routines.routine import can_compile
from sharded.kernels.elementwise import Kernel
from sharded.kernels.ordering.sorting import sort_values

Side = Literal["left", "right"]
Finder = Callable[[np.ndarray, np.ndarray], None]
"""Takes a flat, contiguous tile of needles, and fills a second array with the answers."""

COMPILED_FROM = 1 << 16
"""The number of needles that repays loading the compiler."""
_TILE = 1 << 15
_BUCKET_BYTES = 64
"""What each of a compiled search's buckets takes while they are worked out."""


def _tiles(*arrays: np.ndarray) -> Iterator[list[np.ndarray]]:
    """Parts of flat arrays, such that a few indices for each element stay in cache and take less than the first."""
    size = min(_TILE, max(1024, arrays[0].nbytes // 24))
    return ([x[start : start + size] for x in arrays] for start in range(0, len(arrays[0]), size))


def find_all(finder: Finder, needles: np.ndarray, out: np.ndarray) -> np.ndarray:
    """`out` is contiguous."""
    for tile in _tiles(np.ravel(needles), out.reshape(-1)):
        finder(*tile)
    return out


class TableKernel(ABC):
    """A function of each needle and of the whole of a table, whose columns are vectors of one length."""

    index_copies: ClassVar[int] = 0
    """How many times the table's size `finder` keeps besides. If any, it may have to sort the table."""

    @abstractmethod
    def dtype(self, *table: np.dtype) -> np.dtype: ...

    @abstractmethod
    def finder(self, table: Sequence[np.ndarray], needles: int, room: int) -> Finder:
        """Does the work on the table, once for this many needles. It may keep `room` bytes."""

    def condensed(self, *part: np.ndarray) -> Sequence[np.ndarray]:
        """Rows that can stand for this part of the table, and are no more."""
        return part

    def __call__(self, needles: np.ndarray, *table: np.ndarray) -> np.ndarray:
        finder = self.finder(table, needles.size, needles.nbytes + table[0].nbytes)
        return find_all(finder, needles, np.empty(needles.shape, self.dtype(*(x.dtype for x in table))))


def _searcher(rule: searching.Rule, plain: Finder, table: Sequence[np.ndarray], needles: int, room: int) -> Finder:
    """The compiled form of a search, where it has one and that is worth loading."""
    is_plain = any(x.dtype.kind == "b" or not is_representable(x.dtype) for x in table)
    if is_plain or needles < COMPILED_FROM or not can_compile():
        return plain
    compiled = searching.Searcher(rule, table, min(needles // 16, room // _BUCKET_BYTES))
    return lambda tile, out: (compiled if len(tile) >= searching.WIDTH else plain)(tile, out)


@dataclass(frozen=True)
class SearchSorted(TableKernel):
    """Counts the entries that come before each needle. The counts of a table's blocks add up."""

    side: Side

    def dtype(self, *table: np.dtype) -> np.dtype:
        return np.dtype(np.intp)

    def finder(self, table: Sequence[np.ndarray], needles: int, room: int) -> Finder:
        def plain(tile: np.ndarray, out: np.ndarray) -> None:
            out[...] = np.searchsorted(table[0], tile, self.side)

        return _searcher(searching.before if self.side == "left" else searching.not_after, plain, table, needles, room)


def _offsets(x: np.ndarray, origin: int) -> np.ndarray:
    """It wraps around, so only integers that are just above `origin` come out small and positive."""
    return np.subtract(x, np.uint64(origin % 2**64), dtype=np.uint64, casting="unsafe").view(np.int64)


def _flags(x: np.ndarray, most: int) -> tuple[np.ndarray, int] | None:
    """For integers of a range shorter than `most`: a flag for each from an origin. The first and last are not set."""
    if x.dtype.kind not in "biu":
        return None
    origin = int(x.min()) - 1
    if (length := int(x.max()) - origin + 2) > most:
        return None
    flags = np.zeros(length, bool)
    for (tile,) in _tiles(x):
        flags[_offsets(tile, origin)] = True
    return flags, origin


@dataclass(frozen=True)
class IsIn(TableKernel):
    """Whether each needle equals any entry."""

    index_copies = 1

    def dtype(self, *table: np.dtype) -> np.dtype:
        return np.dtype(bool)

    def condensed(self, *part: np.ndarray) -> Sequence[np.ndarray]:
        (entries,) = part
        if (dense := _flags(entries, len(entries))) is None:
            return part
        return [_offsets(np.flatnonzero(dense[0]), -dense[1]).astype(entries.dtype, copy=False)]

    def finder(self, table: Sequence[np.ndarray], needles: int, room: int) -> Finder:
        if (dense := _flags(table[0], room)) is not None:
            flags, origin = dense
            return lambda tile, out: np.copyto(out, flags.take(_offsets(tile, origin), mode="clip"))
        ordered = sort_values(table[0])

        def plain(tile: np.ndarray, out: np.ndarray) -> None:
            out[...] = ordered.take(np.searchsorted(ordered, tile), mode="clip") == tile

        return _searcher(searching.is_among, plain, [ordered], needles, room - ordered.nbytes)


@dataclass(frozen=True)
class Interpolate(TableKernel):
    """`np.interp`, of a table of knots and their values."""

    def dtype(self, *table: np.dtype) -> np.dtype:
        return table[1]

    def finder(self, table: Sequence[np.ndarray], needles: int, room: int) -> Finder:
        xp, fp = table = [
            np.require(x, requirements=["C", "W"]) for x in table
        ]  # or NumPy would copy them at each call

        def plain(tile: np.ndarray, out: np.ndarray) -> None:
            out[...] = np.interp(tile, xp, fp)

        usual = _searcher(searching.between_knots, plain, table, needles, room) if len(xp) > 1 else plain

        def find(tile: np.ndarray, out: np.ndarray) -> None:
            usual(tile, out)
            if (is_rare := np.isnan(out)).any():
                out[is_rare] = np.interp(tile[is_rare], xp, fp)

        return plain if usual is plain else find


def _differs(a: np.ndarray, b: np.ndarray, *, out: np.ndarray) -> None:
    out[...] = a != b


DIFFERS = Kernel("differs", _differs)
"""`!=` for records, which the ufunc does not take."""
