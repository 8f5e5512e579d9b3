"""Reduces all the groups of a `groupby` or `resample` together. xarray would read the data again for each group."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import xarray as xr
from xarray.core import duck_array_ops

from sharded.array import Array
from sharded.ops.base.elementwise import where
from sharded.ops.base.ufuncs import isnan, sqrt
from sharded.ops.creation.arrays import asarray
from sharded.ops.reductions.segments import binned, segment_max, segment_min, segment_sum


class _Groups:
    """The rows of a floating-point array, in numbered groups. A row with the number -1 is in none."""

    def __init__(self, x: Array, codes: np.ndarray, size: int, options: dict[str, Any]) -> None:
        self.x, self.codes, self.size, self.options = x, asarray(codes), size, options
        self.skips_nan = options.get("skipna") in (None, True)

    def _total(self, terms: Array) -> Array:
        return segment_sum(where(isnan(self.x), 0, terms) if self.skips_nan else terms, self.codes, self.size)

    def _total_and_count(self, values: Array) -> tuple[Array, Array]:
        """As the parts of one complex sum. Two sums by group cannot share a loop, and would read a file twice."""
        both = self._total(values.astype(float) + 1j)
        return both.real, both.imag

    def _ratio(self, values: Array, ddof: float = 0) -> Array:
        total, count = self._total_and_count(values)
        return total / where(count > ddof, count - ddof, np.nan)

    def _extreme(self, skipping: np.ufunc, keeping: Callable[..., Array]) -> Array:
        if not self.skips_nan:
            return keeping(self.x, self.codes, self.size)
        return binned(where(self.codes < 0, self.size, self.codes), self.size, self.x, skipping)

    def count(self) -> Array:
        return segment_sum((~isnan(self.x)).astype(int), self.codes, self.size)

    def sum(self) -> Array:
        if not (self.skips_nan and (least := self.options.get("min_count"))):
            return self._total(self.x.astype(float))
        total, count = self._total_and_count(self.x)
        return where(count >= least, total, np.nan)

    def mean(self) -> Array:
        return self._ratio(self.x)

    def var(self) -> Array:
        return self._ratio((self.x - self.mean()[self.codes]) ** 2, self.options.get("ddof", 0))

    def std(self) -> Array:
        return sqrt(self.var())

    def min(self) -> Array:
        return self._extreme(np.fmin, segment_min)

    def max(self) -> Array:
        return self._extreme(np.fmax, segment_max)


_REDUCTIONS = {
    getattr(duck_array_ops, name): getattr(_Groups, name)
    for name in ("count", "sum", "mean", "var", "std", "min", "max")
}
_KNOWN_OPTIONS = {"skipna", "min_count", "ddof", "keep_attrs", "numeric_only", "shortcut"}


def _is_along_one_dimension(groups: Any, dim: Any) -> bool:
    is_plain = len(groups.groupers) == 1 and groups._stacked_dim is None
    dims = list(dim) if isinstance(dim, list | tuple) else [dim]
    return is_plain and dims in ([None], [groups._group_dim])


def reduce_together(original: Callable[..., Any], groups: Any, func: Any, dim: Any = None, **options: Any) -> Any:
    """xarray's own result, which is lazy, supplies the labels and dtypes. Only its data is replaced."""
    result = original(groups, func, dim, **options)
    given = {name for name, value in options.items() if value is not None}
    reduction = next((own for known, own in _REDUCTIONS.items() if known is func), None)
    if reduction is None or not given <= _KNOWN_OPTIONS or not _is_along_one_dimension(groups, dim):
        return result
    along, size = groups._group_dim, len(groups.encoded.full_index)
    if isinstance(result, xr.Dataset):
        pairs = [(groups._obj.variables[name], result.variables[name]) for name in result.data_vars]
    else:
        pairs = [(groups._obj.variable, result.variable)]
    for source, reduced in pairs:
        if not isinstance(source._data, Array) or source.dtype.kind != "f" or along not in source.dims:
            continue
        source, codes = source.transpose(along, ...), groups.group1d.values
        (label,) = set(reduced.dims) - set(source.dims[1:])
        data = reduction(_Groups(source.data, codes, size, options))
        if not (is_filled := np.isin(np.arange(size), codes)).all():
            data = where(is_filled.reshape(size, *[1] * (data.ndim - 1)), data, np.nan)
        reduced.data = xr.Variable((label, *source.dims[1:]), data.astype(reduced.dtype)).transpose(*reduced.dims).data
    return result
