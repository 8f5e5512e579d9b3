"""`ffill` and `bfill`, which xarray would hand to bottleneck on the driver."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from sharded.array import Array, node_of, wrap
from sharded.graph import build, sliding
from sharded.graph.results import ResultType
from sharded.kernels.dtypes import kind_of
from sharded.kernels.elementwise import LATEST
from sharded.kernels.monoids import UfuncMonoid
from sharded.kernels.windows import Moving
from sharded.ops.base import ufuncs
from sharded.ops.base.array_steps import converted, positions, replaced
from sharded.ops.base.composite import Operation
from sharded.ops.manipulation.padding import pad
from sharded.stages.limits import Limits


def _missing(x: Array) -> np.ndarray:
    return np.array("NaT" if x.dtype.kind in "mM" else np.nan, x.dtype)


def _filled(x: Array, axis: int) -> Array:
    return wrap(build.scan(LATEST, node_of(x), axis))


@dataclass(frozen=True)
class _FillWithin(Operation):
    """A value fills no more than `limit` gaps after it."""

    axis: int
    limit: int

    def definition(self, x: Array) -> Array:  # type: ignore[override]
        index = converted(positions(x.shape, self.axis, node_of(x).placement), np.min_scalar_type(x.shape[self.axis]))
        last = ufuncs.maximum.accumulate(index * (x == x), self.axis)
        return replaced(_filled(x, self.axis), index - last > self.limit, _missing(x))

    def fast_form(self, limits: Limits, x: Array) -> Array | None:  # type: ignore[override]
        monoid, window = UfuncMonoid(LATEST, x.dtype), (self.limit + 1,)
        if not Moving.fits(monoid, window, limits.fiber_bytes):
            return None
        padded = pad(x, {self.axis: (self.limit, 0)}, constant_values=_missing(x))
        return wrap(sliding.moving(monoid, [node_of(padded)], window, [self.axis]))


def push(original: Callable[..., Any], array: Any, n: int | None, axis: int, **options: Any) -> Any:
    if not isinstance(array, Array):
        return original(array, n, axis, **options)
    axis = normalize_axis_index(axis, array.ndim)
    limit = array.shape[axis] if n is None else operator.index(n)
    if limit < 0:
        raise ValueError(f"limit must not be negative, but is {limit}")
    if kind_of(array.dtype) not in "fcmM" or not array.size or not limit:
        return array.copy()
    if limit + 1 >= array.shape[axis]:
        return _filled(array, axis)
    return _FillWithin(axis, limit)([array], ResultType.of(node_of(array)))[0]
