"""xarray's reductions of the groups of one array, as statistics for `reduce_groups`."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from xarray.core import duck_array_ops

from sharded.array import Array
from sharded.kernels.dtypes import kind_of
from sharded.kernels.groups.blocks import GroupKernel, Quantiles, Statistic
from sharded.kernels.groups.monoids import Earliest, Extreme, Spread, Total, missing
from sharded.kernels.monoids import widened
from sharded.kernels.ordering.quantiles import MEDIAN, QuantileRule
from sharded.ops.creation.arrays import asarray
from sharded.ops.creation.ranges import arange
from sharded.ops.ordering.groups import reduce_groups, scan_groups

KINDS = "biufcmM"
"""Of the data that the statistics take."""
SCANS = {"cumsum": np.add, "cumprod": np.multiply}
_SKIPPING = ("sum", "prod", "mean", "var", "std", "min", "max", "median", *SCANS)
_UFUNCS = {"sum": np.add, "prod": np.multiply, "mean": np.add, "min": np.minimum, "max": np.maximum}
_UFUNCS |= {"all": np.minimum, "any": np.maximum}
_FUNCTIONS: list[tuple[Any, str, bool | None]] = [
    *((getattr(duck_array_ops, name), name, None) for name in (*_SKIPPING, "count", "first", "last")),
    *((getattr(duck_array_ops, f"array_{name}"), name, None) for name in ("any", "all")),
    *((getattr(np, name), name, False) for name in (*_SKIPPING, "any", "all", "argmax", "argmin")),
    *((getattr(np, f"nan{name}"), name, True) for name in _SKIPPING),
]
"""Each with its name, and whether it skips NaN, unless it has an option for that."""


def with_gaps(dtype: np.dtype) -> np.dtype:
    """The dtype that also has a value for a group without elements."""
    if dtype.kind not in "biu":
        return dtype
    return np.dtype(np.float32 if dtype.kind != "b" and dtype.itemsize <= 2 else np.float64)


@dataclass(frozen=True)
class Reduction:
    """What is asked for, in xarray's words."""

    name: str
    skipna: bool | None = None
    min_count: int | None = None
    ddof: float = 0
    q: tuple[float, ...] = (0.5,)
    method: str = MEDIAN

    @classmethod
    def of(cls, function: Any, options: dict[str, Any]) -> Reduction | None:
        """None for a function or an option that it does not know."""
        given = {name: value for name, value in options.items() if value is not None}
        for known, name, skipna in _FUNCTIONS:
            if known is function and given.keys() <= {"skipna", "min_count", "ddof"}:
                return replace(cls(name, skipna), **given)
        return None

    def _skips_nan(self, dtype: np.dtype) -> bool:
        by_default = "fcmM" if self.name in ("count", "first", "last") else "fc"
        return kind_of(dtype) in by_default if self.skipna is None else self.skipna and kind_of(dtype) in "fcmM"

    def scanned(self, codes: np.ndarray, x: Any, axis: int, dtype: np.dtype) -> Array:
        ufunc, x = SCANS[self.name], asarray(x)
        x = np.where(x == x, x, np.array(ufunc.identity, x.dtype)) if self._skips_nan(x.dtype) else x
        return scan_groups(ufunc, codes, x.astype(dtype), axis)

    def reduced(self, codes: Any, size: int, x: Any, axes: tuple[int, ...], dtype: np.dtype, marks: bool) -> Any:
        """Of each group, over `axes`, of which the first is the slowest in the order of a group's elements.

        If it `marks`, a group without elements has NaN. Otherwise it has any value.
        """
        dtype, skips_nan = with_gaps(dtype) if marks else dtype, self._skips_nan(x.dtype)
        x = x.astype(x.dtype.newbyteorder("="), copy=False)
        if self.name == "mean" and x.dtype.kind in "mM":
            start = np.nanmin(x)
            offsets = np.where(x == x, (x - start).astype(np.int64), np.nan)
            means = self.reduced(codes, size, offsets, axes, offsets.dtype, marks)
            steps = np.nan_to_num(means).astype(np.int64).astype(f"m{x.dtype.str[2:]}")
            return np.where(means == means, start + steps, missing(dtype)).astype(dtype)
        if self.name in ("any", "all"):
            x = x.astype(bool)
        elif self.name in ("first", "last") or (marks and self.name == "quantile" and x.dtype.kind in "iu"):
            x = x.astype(dtype)
        statistic = self._statistic(x.dtype, dtype, skips_nan, marks, math.prod(x.shape[axis] for axis in axes))
        is_in_memory = isinstance(x, np.ndarray) and isinstance(codes, np.ndarray)
        positions = []
        if isinstance(statistic, Earliest):
            flat = _flat_positions(x.shape, axes, np.arange if is_in_memory else arange)
            positions = [flat if self.name == "first" else -flat]
        elif isinstance(statistic, Extreme):
            positions = [_ranks(codes)]
        if is_in_memory:
            return GroupKernel(statistic, tuple(sorted(axes)), x.itemsize)(np.arange(size), codes, x, *positions)
        return reduce_groups(statistic, tuple(sorted(axes)), size, codes, *map(asarray, [x, *positions]))

    def _statistic(self, own: np.dtype, dtype: np.dtype, skips_nan: bool, marks: bool, longest: int) -> Statistic:
        name = self.name
        if name in ("first", "last"):
            return Earliest(dtype, skips_nan)
        if name in ("argmax", "argmin"):
            return Extreme(name == "argmax", own)
        if name in ("median", "quantile"):
            return Quantiles(QuantileRule(self.method, skips_nan, False, dtype), self.q)
        if name in ("var", "std"):
            return Spread(own, dtype, self.ddof, skips_nan, name == "std")
        counter = np.dtype(np.int32 if longest < 1 << 31 else np.int64)
        total = Total(_UFUNCS.get(name), own, counter, dtype, skips_nan, int(marks))
        if name in ("sum", "prod", "mean"):
            least = max(marks, self.min_count or 0) if skips_nan or self.skipna else marks
            wide = widened(dtype) if kind_of(dtype) in "fc" else dtype
            return replace(total, wide=wide, least=0 if name == "mean" else int(least), is_mean=name == "mean")
        if skips_nan and name in ("min", "max"):
            return replace(total, ufunc=np.fmin if name == "min" else np.fmax, skips_nan=False, least=0)
        return replace(total, wide=np.dtype(np.uint8)) if own.kind == "b" else total


def _flat_positions(shape: tuple[int, ...], axes: tuple[int, ...], counting: Any) -> Any:
    flat: Any = 0
    for axis in axes:
        line = counting(shape[axis]).reshape([-1 if own == axis else 1 for own in range(len(shape))])
        flat = flat * shape[axis] + line
    return flat


def _ranks(codes: np.ndarray) -> np.ndarray:
    """How many of its group come before each element."""
    order, ranks = codes.argsort(axis=None, stable=True), np.empty(codes.size, np.intp)
    ordered = codes.reshape(-1)[order]
    ranks[order] = np.arange(codes.size) - ordered.searchsorted(ordered)
    return ranks.reshape(codes.shape)
