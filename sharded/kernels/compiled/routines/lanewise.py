"""Runs a function of lanes, with several results, over contiguous arrays of one size."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from sharded.kernels.compiled.ir import Lanes
from sharded.kernels.compiled.loop import address_of
from sharded.kernels.compiled.routines.routine import routine

Function = Callable[..., Sequence[Lanes]]
_LANES = 8


def lanewise(function: Function, operands: Sequence[np.ndarray], outs: Sequence[np.ndarray]) -> None:
    """An out may be an operand as well."""
    arrays, size = [*operands, *outs], outs[0].size
    if not all(x.size == size and x.flags.c_contiguous for x in arrays):
        raise ValueError(f"a kernel for {size} neighbouring elements was given shapes {[x.shape for x in arrays]}")
    _compiled(function, len(operands), *[x.dtype for x in arrays])(size, *map(address_of, arrays))


@functools.cache
def _compiled(function: Function, operands: int, *dtypes: np.dtype) -> Callable[..., None]:
    def emit(size: Lanes, *starts: Lanes) -> None:
        def along(first: Lanes, times: Lanes, lanes: int) -> None:
            def step(at: Lanes, _: object) -> list[Lanes]:
                position = first + at * lanes
                places = [(start + position * dtype.itemsize, dtype) for start, dtype in zip(starts, dtypes)]
                results = function(*(place.load(dtype, lanes) for place, dtype in places[:operands]))
                for (place, dtype), result in zip(places[operands:], results, strict=True):
                    place.store(result.astype(dtype))
                return []

            def loop() -> None:
                size.code.loop(times, [], step)

            size.code.branch(times > 0, loop, lambda: None)

        along(size.like(0), size >> _LANES.bit_length() - 1, _LANES)
        along(size & -_LANES, size & _LANES - 1, 1)

    return routine(1 + len(dtypes), emit)
