"""`cumulative`, as scans. To xarray it is a rolling window as long as the axis, which is quadratic work."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from sharded.array import Array
from sharded.kernels.dtypes import kind_of
from sharded.ops.base import ufuncs
from sharded.ops.base.array_steps import along, replaced
from sharded.ops.base.elementwise import where
from sharded.ops.manipulation.padding import pad

_UFUNCS = {"sum": ufuncs.add, "prod": ufuncs.multiply, "max": ufuncs.maximum, "min": ufuncs.minimum}


def _axes(rolling: Any) -> tuple[int, ...]:
    """Those of the windows, if each reaches back to the start of a sharded array of numbers."""
    obj = rolling.obj
    is_cumulative = all(width >= obj.sizes[dim] for dim, width in zip(rolling.dim, rolling.window))
    is_ours = isinstance(obj.variable._data, Array) and kind_of(obj.dtype) in "biuf" and obj.size
    return obj.get_axis_num(rolling.dim) if is_ours and is_cumulative and not any(rolling.center) else ()


def _running(ufunc: Any, x: Array, axes: tuple[int, ...]) -> Array:
    for axis in axes:
        x = ufunc.accumulate(x, axis)
    return x


def _variance(x: Array, axis: int, ddof: float) -> Array:
    """By Welford's sums, whose terms are never negative."""
    is_valid, wide = x == x, x.astype(float)
    count = is_valid.cumsum(axis)
    mean = replaced(wide, ~is_valid, 0).cumsum(axis) / ufuncs.maximum(count, 1)
    before = along(pad(mean, {axis: (1, 0)}), axis, slice(-1))
    terms = where(count > 1, ufuncs.square(wide - before) * ((count - 1) / count), 0)
    squares = where(is_valid, terms + (wide - wide), 0).cumsum(axis)  # NaN from the first infinity on
    dtype = x.dtype if kind_of(x.dtype) == "f" else np.promote_types(x.dtype, np.float32)
    return where(count > ddof, squares / (count - ddof), np.nan).astype(dtype)


def _result(rolling: Any, data: Array, keep_attrs: bool | None) -> Any:
    result = rolling.obj.copy(deep=False, data=data).drop_encoding()
    result.attrs = rolling.obj.attrs if keep_attrs else {}
    return result


def counts(original: Callable[..., Any], rolling: Any, keep_attrs: bool | None) -> Any:
    if not (axes := _axes(rolling)):
        return original(rolling, keep_attrs)
    return _result(rolling, _running(ufuncs.add, rolling.obj.notnull().data, axes), keep_attrs)


def reduce(
    original: Callable[..., Any], rolling: Any, func: Any, keep_attrs: bool | None = None, **options: Any
) -> Any:
    axes, given = _axes(rolling), options.keys() - {"sliding_window_view_kwargs"}
    name = func.__name__ if getattr(func, "__module__", None) == "xarray.core.duck_array_ops" else None
    if axes and name in _UFUNCS and given == {"fillna", "skipna"}:
        data = _running(_UFUNCS[name], rolling.obj.fillna(options["fillna"]).data, axes)
    elif len(axes) == 1 and name in ("var", "std") and given <= {"ddof"}:
        data = _variance(rolling.obj.data, axes[0], options.get("ddof", 0))
        data = ufuncs.sqrt(data) if name == "std" else data
    else:
        return original(rolling, func, keep_attrs, **options)
    result = _result(rolling, data, rolling._get_keep_attrs(keep_attrs))
    return result.where(rolling._counts(keep_attrs=False) >= rolling.min_periods)
