"""The statistics of groups whose states merge. A state has a row for each group, and takes in rows where it lies."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sharded.kernels import points
from sharded.kernels.compiled.ir import is_representable
from sharded.kernels.compiled.routines import moments
from sharded.kernels.compiled.routines.routine import can_compile
from sharded.kernels.dtypes import kind_of
from sharded.kernels.monoids import ArgExtremum, Monoid, State, Variance, neutral
from sharded.sharding.box import Box, Shape, whole

NOWHERE = np.iinfo(np.intp).max
"""The position of an element that there is not."""


def missing(dtype: np.dtype) -> np.ndarray:
    """The value of a group without elements. For a dtype that has none, the caller must mask the result."""
    return np.array("NaT" if dtype.kind in "mM" else np.nan if kind_of(dtype) in "fc" else 0, dtype)


def _combine(table: np.ndarray, codes: np.ndarray, rows: np.ndarray, ufunc: np.ufunc) -> np.ndarray:
    points.update_points(table, whole(table.shape), [codes], rows.astype(table.dtype, order="C", copy=False), ufunc)
    return table


def _combined(size: int, codes: np.ndarray, rows: np.ndarray, ufunc: np.ufunc, dtype: np.dtype) -> np.ndarray:
    return _combine(np.full((size, rows.shape[1]), neutral(ufunc, dtype)), codes, rows, ufunc)


def _is_compiled(rows: np.ndarray, wide: np.dtype) -> bool:
    return rows.size >= points.COMPILED_FROM and all(map(is_representable, (rows.dtype, wide))) and can_compile()


class GroupMonoid(Monoid):
    """A reduction of each group. `finish` may overwrite the state."""

    @abstractmethod
    def _empty(self) -> Sequence[object]:
        """The state of one group without elements."""

    def empty(self, shape: Shape) -> State:
        return tuple(np.full(shape, value, dtype) for value, dtype in zip(self._empty(), self.state_dtypes))

    def add(self, state: State, codes: np.ndarray, *rows: np.ndarray) -> None:
        """Takes in a row of elements for each code, and a row of their positions if it needs those."""
        present: np.ndarray | slice = slice(None)
        if (size := len(state[0])) > len(codes):
            present, codes = np.unique(codes, return_inverse=True)
            size = len(present)
        merged = self.merge(tuple(part[present] for part in state), self._of_rows(size, codes, *rows))
        for part, own in zip(state, merged):
            part[present] = own

    def _of_rows(self, size: int, codes: np.ndarray, *rows: np.ndarray) -> State:
        raise NotImplementedError

    def lift(self, operands: Sequence[np.ndarray], axes: tuple[int, ...], box: Box, shape: Shape) -> State:
        raise NotImplementedError("a state of groups is filled by `add`")


@dataclass(frozen=True)
class Total(GroupMonoid):
    """The elements combined by a ufunc, or their count if there is none. The state is (total, count), as needed."""

    ufunc: np.ufunc | None
    wide: np.dtype
    """In which it is combined."""
    counter: np.dtype
    dtype: np.dtype
    skips_nan: bool
    least: int = 0
    """A group with fewer elements has no value."""
    is_mean: bool = False

    @property
    def state_dtypes(self) -> tuple[np.dtype, ...]:
        is_counted = self.ufunc is None or self.is_mean or self.least > 0
        return (self.wide,) * (self.ufunc is not None) + (self.counter,) * is_counted

    @property
    def exact(self) -> bool:
        return kind_of(self.wide) not in "fc"

    def _empty(self) -> Sequence[object]:
        return [neutral(self.ufunc, self.wide), 0] if self.ufunc else [0]

    def add(self, state: State, codes: np.ndarray, *rows: np.ndarray) -> None:
        if self.ufunc is np.add and _is_compiled(rows[0], self.wide):
            return moments.add_rows(moments.sums, self.skips_nan, state, codes, rows[0])
        terms = rows[0].astype(self.wide, order="C", copy=self.skips_nan)
        is_valid = terms == terms if self.skips_nan else None
        is_valid = None if is_valid is None or is_valid.all() else is_valid
        if self.ufunc:
            if is_valid is not None:
                np.copyto(terms, neutral(self.ufunc, self.wide), where=~is_valid)
            _combine(state[0], codes, terms, self.ufunc)
        if len(state) > bool(self.ufunc):
            ones = np.broadcast_to(np.ones(terms.shape[1], self.counter), terms.shape)
            counted = ones if is_valid is None else is_valid.astype(self.counter)
            points.update_points(state[-1], whole(state[-1].shape), [codes], counted, np.add)

    def merge(self, a: State, b: State) -> State:
        for ufunc, ours, theirs in zip([self.ufunc or np.add, np.add], a, b):
            ufunc(ours, theirs, out=ours)
        return a

    def finish(self, state: State) -> np.ndarray:
        with np.errstate(all="ignore"):
            if self.is_mean:
                return np.divide(state[0], state[1], out=np.empty(state[0].shape, self.dtype), casting="unsafe")
            result = state[0].astype(self.dtype, copy=self.least > 0)
        if self.least:
            np.copyto(result, missing(self.dtype), where=state[-1] < self.least)
        return result


@dataclass(frozen=True)
class Spread(GroupMonoid, Variance):
    """The variance, or its root."""

    skips_nan: bool
    is_root: bool

    def _empty(self) -> Sequence[object]:
        return 0, 0, 0

    def add(self, state: State, codes: np.ndarray, *rows: np.ndarray) -> None:
        if _is_compiled(rows[0], self.state_dtypes[1]):
            return moments.add_rows(moments.spreads, self.skips_nan, state, codes, rows[0])
        super().add(state, codes, *rows)

    def _of_rows(self, size: int, codes: np.ndarray, *rows: np.ndarray) -> State:
        real, wide, _ = self.state_dtypes
        terms = rows[0].astype(wide, order="C")
        is_nan = np.isnan(terms) if self.skips_nan else np.False_
        count = np.bincount(codes, minlength=size).astype(real)[:, None].repeat(terms.shape[1], axis=1)
        if has_nan := is_nan.any():
            np.copyto(terms, 0, where=is_nan)
            count -= _combined(size, codes, np.asarray(is_nan), np.add, np.dtype(np.int32))
        mean = _combined(size, codes, terms, np.add, wide)
        mean /= np.maximum(count, 1)
        terms -= mean[codes]
        if has_nan:
            np.copyto(terms, 0, where=is_nan)
        squares = np.square(terms, out=terms) if wide == real else terms.real**2 + terms.imag**2
        return count, mean, _combined(size, codes, squares, np.add, real)

    def finish(self, state: State) -> np.ndarray:
        count, _, squares = state
        is_undefined = count <= (max(0, self.ddof) if self.skips_nan else 0)
        with np.errstate(all="ignore"):
            squares /= np.maximum(np.subtract(count, self.ddof, out=count), 0, out=count)
            np.copyto(squares, np.nan, where=is_undefined)
            return (np.sqrt(squares, out=squares) if self.is_root else squares).astype(self.dtype, copy=False)


@dataclass(frozen=True)
class Earliest(GroupMonoid):
    """The element with the least position. The state is (position, element)."""

    dtype: np.dtype
    skips_nan: bool

    @property
    def state_dtypes(self) -> tuple[np.dtype, ...]:
        return np.dtype(np.intp), self.dtype

    @property
    def exact(self) -> bool:
        return True

    def _empty(self) -> Sequence[object]:
        return NOWHERE, missing(self.dtype)

    def add(self, state: State, codes: np.ndarray, *rows: np.ndarray) -> None:
        (earliest, chosen), (values, positions) = state, rows
        is_valid = values == values if self.skips_nan else True
        wins = (positions < earliest[codes]) & is_valid
        if (used := np.flatnonzero(wins.any(axis=1))).size:
            codes, positions = codes[used], np.where(wins[used], positions[used], NOWHERE)
            wins = (positions == _combine(earliest, codes, positions, np.minimum)[codes]) & wins[used]
            row, column = wins.nonzero()
            chosen[codes[row], column] = values[used[row], column]

    def merge(self, a: State, b: State) -> State:
        wins = b[0] < a[0]
        for ours, theirs in zip(a, b):
            np.copyto(ours, theirs, where=wins)
        return a

    def finish(self, state: State) -> np.ndarray:
        return state[1]


@dataclass(frozen=True)
class Extreme(GroupMonoid, ArgExtremum):
    """The position of the largest or the least element."""

    @property
    def ufunc(self) -> np.ufunc:
        return np.maximum if self.largest else np.minimum

    def _empty(self) -> Sequence[object]:
        return neutral(self.ufunc, self.operand_dtype), NOWHERE

    def _of_rows(self, size: int, codes: np.ndarray, *rows: np.ndarray) -> State:
        values, positions = rows
        best = _combined(size, codes, values, self.ufunc, self.operand_dtype)
        positions = np.where((values == best[codes]) | (values != values), positions, NOWHERE)
        return best, _combined(size, codes, positions, np.minimum, self.dtype)
