"""Copies between arrays of any strides, by a compiled loop where NumPy's would be slow."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from sharded.kernels.compiled.routines.routine import can_compile
from sharded.kernels.program import Program
from sharded.sharding.box import whole

Copier = Callable[[np.ndarray, np.ndarray], None]
"""Fills its first argument from the second, which has the same shape and type and does not overlap it."""

COMPILED_FROM = 64 << 10
"""Fewer bytes than this take NumPy less time than a call of a compiled loop does."""
_ROWS_COMPILED_FROM, _LONG_ROW = 512 << 10, 256
"""The same for long rows, which NumPy copies whole."""
_WORDS = {size: Program((np.dtype(f"u{size}"),), (), (0,)) for size in (1, 2, 4, 8)}


def plain_copy(out: np.ndarray, x: np.ndarray) -> None:
    out[...] = x


def _has_long_rows(x: np.ndarray) -> bool:
    return x.flags.c_contiguous or (x.strides[-1] == x.itemsize and x.shape[-1] * x.itemsize >= _LONG_ROW)


def compiled_copy(out: np.ndarray, x: np.ndarray, streams: bool = False) -> None:
    """Any type moves as unsigned integers. With `streams`, they are written past the caches."""
    if out.nbytes < COMPILED_FROM or x.dtype != out.dtype or x.dtype.hasobject or not can_compile():
        return plain_copy(out, x)
    if out.nbytes < _ROWS_COMPILED_FROM and _has_long_rows(out) and _has_long_rows(x):
        return plain_copy(out, x)
    from sharded.kernels.compiled.loop import compiled_loop  # here, so that `import sharded` loads no compiler

    program = _WORDS[min(8, x.itemsize & -x.itemsize)]
    x, out = (each.squeeze()[..., None].view(program.operands[0]) for each in (x, out))
    compiled_loop(program, streams).run([x], [out], whole(out.shape), out.shape)
    return None
