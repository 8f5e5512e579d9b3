"""Running a ufunc along one axis of a block."""

from __future__ import annotations

import numpy as np

from sharded.kernels.compiled.routines.scans import can_scan, continue_scan

COMPILED_FROM = 1 << 18
WIDE_ROW = 256
"""From this width on, a call for each row beats NumPy's accumulate, which walks down one column at a time."""


def scan_block(ufunc: np.ufunc, x: np.ndarray, axis: int, carry: np.ndarray | None, out: np.ndarray) -> None:
    """Continues from `carry`: the result just before this block, which lacks the axis."""
    rows, results = np.moveaxis(x, axis, 0), np.moveaxis(out, axis, 0)
    if carry is None:
        results[0] = rows[0]
    else:
        ufunc(carry, rows[0], out=results[0, ...], casting="unsafe")
    if out.strides[axis] >= WIDE_ROW * out.itemsize:
        for row in range(1, len(rows)):
            ufunc(results[row - 1], rows[row], out=results[row], casting="unsafe")
    elif out.size >= COMPILED_FROM and can_scan(ufunc, x, out):
        continue_scan(ufunc, x, axis, out)
    else:
        results[1:] = rows[1:]
        ufunc.accumulate(out, axis, None if out.dtype.kind in "mM" else out.dtype, out=out)


def hold_within(rows: np.ndarray, end: np.ndarray, direction: np.ndarray) -> None:
    """Sets results that lie beyond `end` to it, in the fibers that only rise (`direction` is 1) or only fall (-1)."""

    def beyond(results: np.ndarray) -> np.ndarray:
        return np.where(direction > 0, results > end, results < end) & (direction != 0)

    count = 0  # such results come last, and are mostly few
    while count < len(rows) and beyond(rows[-1 - count]).any():
        count = 2 * count + 1
    if count:
        np.copyto(rows[-count:], end, where=beyond(rows[-count:]))
