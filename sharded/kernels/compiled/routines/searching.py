"""Binary searches for many needles at once. They have no branches to mispredict, and their cache misses overlap."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from sharded.kernels.compiled.ir import BOOL, BYTE, FLOAT64, INT64, SCALAR, Lanes, where
from sharded.kernels.compiled.routines.merging import sorts_before
from sharded.kernels.compiled.routines.routine import routine

WIDTH = 32
"""The needles that are looked for together, and so the fewest that a call takes."""

Column = Callable[[Lanes], Lanes]
"""Reads a table at a vector of indices."""
LastWhere = Callable[[Callable[[Lanes], Lanes]], Lanes]
"""Finds the last index at which a comparison with the needles holds, or 0 if there is none."""
Rule = Callable[..., Lanes]
"""From the needles, a `LastWhere`, the table's length and each `Column`, to the answers."""


def _count_where(holds: Callable[[Lanes], Lanes], last_where: LastWhere) -> Lanes:
    last = last_where(holds)
    return last + holds(last).astype(INT64)


def before(x: Lanes, last_where: LastWhere, length: Lanes, table: Column) -> Lanes:
    return _count_where(lambda at: sorts_before(table(at), x), last_where)


def not_after(x: Lanes, last_where: LastWhere, length: Lanes, table: Column) -> Lanes:
    return _count_where(lambda at: ~sorts_before(x, table(at)), last_where)


def is_among(x: Lanes, last_where: LastWhere, length: Lanes, table: Column) -> Lanes:
    return table(last_where(lambda at: table(at) <= x)).equals(x)


def between_knots(x: Lanes, last_where: LastWhere, length: Lanes, xp: Column, fp: Column) -> Lanes:
    """The arithmetic of `np.interp`, for two knots or more, but for its second try where this gives NaN."""
    at = last_where(lambda at: xp(at) <= x)
    at = where(at < length - 1, at, length - 2)
    x0, x1, f0, f1 = xp(at), xp(at + 1), fp(at), fp(at + 1)
    return where(x >= x1, f1, where(x <= x0, f0, (f1 - f0) / (x1 - x0) * (x - x0) + f0))


class Searcher:
    """Applies a rule to a sorted table. Its columns are not empty, and have one length and the needles' type.

    The table's range is cut into equal buckets, so that arithmetic finds the short window that a search must halve.
    """

    def __init__(self, rule: Rule, table: Sequence[np.ndarray], most_buckets: int) -> None:
        self._table = table = list(map(np.ascontiguousarray, table))
        self._routine = _compiled(rule, table[0].dtype, len(table))
        length = len(table[0])
        count, stride = max(1, min(2 * length, most_buckets)), -(-length // max(1, most_buckets))
        samples = table[0][::stride].astype(float)
        with np.errstate(all="ignore"):
            low = samples.min(initial=np.inf, where=np.isfinite(samples))
            scale = count / (samples.max(initial=low, where=np.isfinite(samples)) - low)
            last = count - 1 if 0 < scale < np.inf else 0
            sizes = np.bincount(np.fmin((samples - low) * scale, last).clip(0).astype(np.intp), minlength=count)
        self._window = min(length, (int(sizes.max()) + 1) * stride)
        self._starts = ((sizes.cumsum() - sizes - 1) * stride).clip(0, length - self._window)
        self._buckets = np.array([low, scale, last])

    def __call__(self, needles: np.ndarray, out: np.ndarray) -> None:
        """Both are flat and contiguous."""
        addresses = [x.ctypes.data for x in (needles, out, self._buckets, self._starts, *self._table)]
        self._routine(len(needles), len(self._table[0]), self._window, (self._window - 1).bit_length(), *addresses)


def _gather(address: Lanes, dtype: np.dtype, at: Lanes) -> Lanes:
    """One by one, which on many CPUs is faster than their instruction for it."""
    return at.code.pack([(address + at.lane(lane) * dtype.itemsize).load(dtype, SCALAR) for lane in range(WIDTH)])


def _bucket_of(x: Lanes, buckets: Lanes) -> Lanes:
    low, scale, last = ((buckets + 8 * at).load(FLOAT64, SCALAR).splat(WIDTH) for at in range(3))
    place = (x.astype(FLOAT64) - low) * scale
    place = where(place < last, place, last)
    return where(place > 0, place, 0).astype(INT64)


@functools.cache
def _compiled(rule: Rule, dtype: np.dtype, columns: int) -> Callable[..., None]:
    def emit(count: Lanes, length: Lanes, window: Lanes, halvings: Lanes, *addresses: Lanes) -> None:
        code, (needles, out, buckets, starts, *table) = count.code, addresses

        def last_where(first: Lanes, holds: Callable[[Lanes], Lanes]) -> Lanes:
            def halve(_: Lanes, carried: Sequence[Lanes]) -> list[Lanes]:
                start, left = carried
                middle = start + (left >> 1).splat(WIDTH)
                return [where(holds(middle), middle, start), left - (left >> 1)]

            return code.loop(halvings, [first, window], halve)[0]

        def step(number: Lanes, _: object) -> list[Lanes]:
            at = where(number * WIDTH < count - WIDTH, number * WIDTH, count - WIDTH)  # the last two may overlap
            x = (needles + at * dtype.itemsize).load(dtype, WIDTH)
            search = functools.partial(last_where, _gather(starts, INT64, _bucket_of(x, buckets)))
            found = rule(x, search, length.splat(WIDTH), *(functools.partial(_gather, own, dtype) for own in table))
            (out + at * found.dtype.itemsize).store(found.astype(BYTE) if found.dtype == BOOL else found)
            return []

        code.loop((count + (WIDTH - 1)).binary("udiv", WIDTH), [], step)

    return routine(8 + columns, emit)
