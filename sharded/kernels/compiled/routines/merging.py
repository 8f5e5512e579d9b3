"""The stable merge of two sorted runs, without the branch that random keys make NumPy's mispredict."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from sharded.kernels.compiled.ir import SCALAR, Lanes, where
from sharded.kernels.compiled.routines.routine import routine

Columns = Sequence[np.ndarray]
"""The keys of a run, and then any arrays that move with them. All are flat, and of types that can be compiled."""


def merge_two(first: Columns, second: Columns, outs: Columns) -> None:
    """Neither run may be empty, and the `outs` are contiguous."""
    runs = [[np.ascontiguousarray(x, own.dtype) for x, own in zip(run, first, strict=True)] for run in (first, second)]
    (one,), (other,) = ({len(x) for x in run} for run in runs)
    addresses = [x.ctypes.data for arrays in zip(*runs, outs) for x in arrays]
    _compiled(tuple(x.dtype for x in first))(one, other, *addresses)


def sorts_before(x: Lanes, y: Lanes) -> Lanes:
    return ~(x >= y) & x.equals(x) if x.dtype.kind == "f" else x < y


@functools.cache
def _compiled(dtypes: tuple[np.dtype, ...]) -> Callable[..., None]:
    def emit(one: Lanes, other: Lanes, *addresses: Lanes) -> None:
        total = one + other

        def load(column: int, run: int, at: Lanes) -> Lanes:
            """Past either end of a run, it reads the first element, and the result is not used."""
            inside = at.bits() < (one, other)[run].bits()
            dtype = dtypes[column]
            return (addresses[3 * column + run] + where(inside, at, 0) * dtype.itemsize).load(dtype, SCALAR)

        def move(place: Lanes, i: Lanes, j: Lanes, from_second: Lanes) -> None:
            for column, dtype in enumerate(dtypes):
                source = where(
                    from_second,
                    addresses[3 * column + 1] + j * dtype.itemsize,
                    addresses[3 * column] + i * dtype.itemsize,
                )
                (addresses[3 * column + 2] + place * dtype.itemsize).store(source.load(dtype, SCALAR))

        # From both ends at once, since each step must wait for the comparison before it.
        def step(place: Lanes, carried: Sequence[Lanes]) -> list[Lanes]:
            i, j, last_i, last_j = carried
            low = (i >= one) | ((j < other) & sorts_before(load(0, 1, j), load(0, 0, i)))
            high = (last_i < 0) | ((last_j >= 0) & ~sorts_before(load(0, 1, last_j), load(0, 0, last_i)))
            move(place, i, j, low)
            move(total - place - 1, last_i, last_j, high)
            steps = [taken.astype(place.dtype) for taken in (~low, low, ~high, high)]
            return [i + steps[0], j + steps[1], last_i - steps[2], last_j - steps[3]]

        one.code.loop((total + 1) >> 1, [one.like(0), one.like(0), one - 1, other - 1], step)

    return routine(2 + 3 * len(dtypes), emit)
