"""Adapters for libraries above xarray, such as xrft, xskillscore and xgcm, that take any chunked array for Dask's.

A module is adapted only if the program has imported it. Calls without sharded arrays pass through unchanged.
"""

from __future__ import annotations

import functools
import inspect
import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from sharded.array import Array
from sharded.ops.creation.ranges import arange
from sharded.ops.reductions.segments import segment_sum


def _data(x: Any) -> Any:
    if isinstance(x, dict):  # a component of a vector, in xgcm
        return _data(next(iter(x.values()), None))
    return getattr(getattr(x, "variable", None), "_data", x)


def _fourier(name: str, original: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Dask would fetch the array to the driver, chunk by chunk."""
    if not (args and isinstance(x := _data(args[0]), Array)):
        return original(*args, **options)
    return getattr(np.fft, name)(x, *args[1:], **options)


def _join(name: str, original: Callable[..., Any], seq: Any, axis: int = 0, *args: Any, **options: Any) -> Any:
    if isinstance(seq, list | tuple) and seq and all(isinstance(x, Array) for x in seq):
        return getattr(np, name)(seq, axis)
    return original(seq, axis, *args, **options)


def _on_grid(name: str, original: Callable[..., Any], func: Any, *args: Any, **options: Any) -> Any:
    """xgcm's own operators are array operations. A user's gets NumPy blocks, whole along the axes that it works on."""
    if any(isinstance(_data(x), Array) for x in args):
        if inspect.getmodule(func) is sys.modules["xgcm.gridops"]:
            options.update(dask="allowed", map_overlap=False)
        elif options.get("map_overlap"):
            options.update(dask="parallelized", map_overlap=False)
    return original(func, *args, **options)


def _count_in_bins(name: str, original: Callable[..., Any], *arrays: Any, **options: Any) -> Any:
    """xhistogram's counts along each row, which it would find through masks and so at once."""
    if not isinstance(arrays[0], Array):
        return original(*arrays, **options)
    rows, bins = len(arrays[0]), [np.asarray(edges) for edges in options["bins"]]
    cells, is_inside = arange(rows)[:, None], True
    for x, edges in zip(arrays, bins):
        cells = cells * (len(edges) - 1) + np.searchsorted(edges[1:-1], x, side="right")
        is_inside = is_inside & (x >= edges[0]) & (x <= edges[-1])
    shape, weights = (rows, *(len(edges) - 1 for edges in bins)), options.get("weights")
    terms = np.ones_like(cells) if weights is None else weights.astype(float)
    return segment_sum(terms.ravel(), np.where(is_inside, cells, -1).ravel(), math.prod(shape)).reshape(shape)


_TRANSFORMS = [f"{kind}fft{rank}" for kind in ("", "i", "r", "ir") for rank in ("", "2", "n")]
_PENDING: dict[str, dict[str, Callable[..., Any]]] = {
    "dask.array.fft": dict.fromkeys([*_TRANSFORMS, "hfft", "ihfft", "fftshift", "ifftshift"], _fourier),
    "dask.array": dict.fromkeys(["stack", "concatenate"], _join),
    "xhistogram.core": {"_bincount_2d_vectorized": _count_in_bins},
    "xgcm.grid_ufunc": {"apply_as_grid_ufunc": _on_grid},
    "xgcm.grid": {"apply_as_grid_ufunc": _on_grid},
}


def _adapted(name: str, original: Callable[..., Any], adapter: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def adapted(*args: Any, **options: Any) -> Any:
        return adapter(name, original, *args, **options)

    return adapted


def adapt_libraries() -> None:
    """Adapts those that have been imported since the last call."""
    for name in [name for name in _PENDING if name in sys.modules]:
        module = sys.modules[name]
        if all(hasattr(module, function) for function in _PENDING.get(name, ())):
            for function, adapter in _PENDING.pop(name, {}).items():
                setattr(module, function, _adapted(function, getattr(module, function), adapter))
