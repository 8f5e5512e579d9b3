"""Adds rows to the sums or the spreads of their groups in one pass, which also widens them and skips their NaNs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from sharded.kernels.compiled.ir import BYTE, INT64, SCALAR, Lanes, where
from sharded.kernels.compiled.routines.routine import routine

Update = Callable[[Lanes, Lanes, Sequence[Lanes]], Sequence[Lanes]]
"""From some terms, which of them count, and their groups' state, the new state."""

_LANES = 8


def sums(terms: Lanes, counts: Lanes, state: Sequence[Lanes]) -> Sequence[Lanes]:
    """The state is (total,) or (total, count)."""
    total, *count = state
    return [total + where(counts, terms, 0), *(own + counts.astype(own.dtype) for own in count)]


def spreads(terms: Lanes, counts: Lanes, state: Sequence[Lanes]) -> Sequence[Lanes]:
    """Welford's step, on (count, mean, M2)."""
    count, mean, squares = state
    step, count = terms - mean, count + counts.astype(count.dtype)
    moved = mean + step / count
    return count, where(counts, moved, mean), where(counts, squares + step * (terms - moved), squares)


def add_rows(update: Update, skips_nan: bool, state: Sequence[np.ndarray], codes: np.ndarray, rows: np.ndarray) -> None:
    """The parts of the state are contiguous, with rows of the same length. The terms get the first one's dtype."""
    codes, rows = np.ascontiguousarray(codes, INT64), np.ascontiguousarray(rows)
    function = _adding(update, skips_nan, BYTE if rows.dtype.kind == "b" else rows.dtype, *(x.dtype for x in state))
    function(*rows.shape, len(state[0]), *(x.ctypes.data for x in (codes, rows, *state)))


@functools.cache
def _adding(update: Update, skips_nan: bool, dtype: np.dtype, *dtypes: np.dtype) -> Callable[..., None]:
    def emit(count: Lanes, width: Lanes, size: Lanes, codes: Lanes, rows: Lanes, *parts: Lanes) -> None:
        code, vectors, rest = count.code, width >> _LANES.bit_length() - 1, width & _LANES - 1

        def along(source: Lanes, target: Lanes, times: Lanes, lanes: int) -> None:
            def step(at: Lanes, _: object) -> list[Lanes]:
                terms = (rows + (source + at * lanes) * dtype.itemsize).load(dtype, lanes).astype(dtypes[0])
                places = [part + (target + at * lanes) * own.itemsize for part, own in zip(parts, dtypes)]
                counts = terms.equals(terms) if skips_nan else terms.like(0).equals(0)
                state = [place.load(own, lanes) for place, own in zip(places, dtypes)]
                for place, value in zip(places, update(terms, counts, state)):
                    place.store(value)
                return []

            def loop() -> None:
                code.loop(times, [], step)

            code.branch(times > 0, loop, lambda: None)

        def row(at: Lanes, _: object) -> list[Lanes]:
            group = (codes + at * INT64.itemsize).load(INT64, SCALAR)

            def add() -> None:
                along(at * width, group * width, vectors, _LANES)
                along((at + 1) * width - rest, (group + 1) * width - rest, rest, 1)

            code.branch(group.bits() < size.bits(), add, lambda: None)
            return []

        code.loop(count, [], row)

    return routine(5 + len(dtypes), emit)
