"""Elementwise functions that are not ufuncs."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sharded.array import Array, rebind, wrap
from sharded.graph import build
from sharded.graph.results import ResultType
from sharded.kernels.dtypes import FLOAT32, finfo, is_ml_float, kind_of
from sharded.kernels.elementwise import COMPLEX, IMAG, REAL, WHERE
from sharded.ops.base import ufuncs
from sharded.ops.base.composite import Operation
from sharded.ops.base.driver.remembering import remembered
from sharded.ops.base.operands import (
    BOOL,
    ArrayLike,
    DTypeLike,
    as_array,
    as_node,
    cast_dtype,
    deliver,
    new_node,
    promoted,
)
from sharded.ops.base.strides import laid_out_like
from sharded.ops.base.ufunc_reduce import UNSET, filled
from sharded.stages.limits import Limits

__all__ = [
    "angle",
    "around",
    "astype",
    "clip",
    "fix",
    "iscomplex",
    "iscomplexobj",
    "isneginf",
    "isposinf",
    "isreal",
    "isrealobj",
    "nan_to_num",
    "piecewise",
    "polyval",
    "round",
    "select",
    "sinc",
    "where",
]


@remembered
def where(condition: ArrayLike, x: ArrayLike = UNSET, y: ArrayLike = UNSET, /) -> Any:
    """`x` where the condition holds, and `y` elsewhere. With neither, the indices where it holds."""
    if x is UNSET:
        return as_array(condition).nonzero()
    if y is UNSET:
        raise ValueError("either both or neither of x and y should be given")
    yes, no = promoted(x, y)
    chosen = build.elementwise(WHERE, [as_node(condition, BOOL), yes, no], yes.dtype)
    return laid_out_like(wrap(chosen, is_value=False), [condition, x, y])


def astype(
    x: ArrayLike, dtype: DTypeLike, /, *, copy: bool = True, device: Any = None, casting: Any = "unsafe"
) -> Array:
    """The array converted to another dtype."""
    array = as_array(x)
    target = cast_dtype(as_node(array), dtype)
    if casting != "unsafe" and not np.can_cast(array.dtype, target, casting):
        raise TypeError(f"Cannot cast array data from {array.dtype!r} to {target!r} according to the rule {casting!r}")
    if not copy and device is None and target == array.dtype:
        return array
    return laid_out_like(wrap(new_node(array, target, device), is_value=array._is_value), [x])


@remembered
def clip(
    a: ArrayLike,
    a_min: ArrayLike = None,
    a_max: ArrayLike = None,
    out: Any = None,
    *,
    min: ArrayLike = None,
    max: ArrayLike = None,
    **options: Any,
) -> Array:
    """Limits the values to an interval. A bound of None is no bound. The options are those of a ufunc."""
    if (a_min is not None and min is not None) or (a_max is not None and max is not None):
        raise ValueError("give each bound once: as `a_min` and `a_max`, or as `min` and `max`")
    x = as_array(a)
    low, high = a_min if min is None else min, a_max if max is None else max
    if x.dtype.kind in "iu":  # a Python integer beyond the dtype's range is no bound
        low = None if type(low) is int and low <= np.iinfo(x.dtype).min else low
        high = None if type(high) is int and high >= np.iinfo(x.dtype).max else high
    if low is None and high is None:
        return ufuncs.positive(x, out=out, **options)
    if high is None:
        return ufuncs.maximum(x, low, out=out, **options)
    if low is not None:
        x, low, high = map(wrap, promoted(x, low, high))
        x = ufuncs.maximum(x, low)
    return ufuncs.minimum(x, high, out=out, **options)


def complex_parts(z: Array) -> tuple[Array, Array]:
    """The real and imaginary parts of a complex array, as copies."""
    node, dtype = as_node(z), np.finfo(z.dtype).dtype
    return wrap(build.elementwise(REAL, [node], dtype)), wrap(build.elementwise(IMAG, [node], dtype))


def from_parts(real: Array, imag: Array) -> Array:
    """Undoes `complex_parts`."""
    return wrap(build.elementwise(COMPLEX, [as_node(real), as_node(imag)], np.result_type(real.dtype, 1j)))


def by_parts(function: Callable[[Array], Array], x: Array) -> Array:
    return from_parts(*map(function, complex_parts(x))) if x.dtype.kind == "c" else function(x)


@remembered
def round(a: ArrayLike, decimals: int = 0, out: Any = None) -> Array:
    """Rounds to a number of decimal places, with halves going to the even neighbour."""
    x, decimals = as_array(a), operator.index(decimals)
    if x.dtype.kind in "iu" and decimals >= 0:
        return deliver(as_node(x), out, "same_kind")
    if not decimals:
        return ufuncs.rint(x, out=out)
    if kind_of(x.dtype) not in "iufc":
        raise TypeError(f"cannot round dtype {x.dtype} to {decimals} decimals")
    scale = float(f"1e{abs(decimals)}")

    def rounded(part: Array) -> Array:
        return ufuncs.rint(part * scale) / scale if decimals > 0 else ufuncs.rint(part / scale) * scale

    return deliver(
        as_node(by_parts(rounded, as_array(x, FLOAT32) if is_ml_float(x.dtype) else x), x.dtype), out, "same_kind"
    )


around = round


def fix(x: ArrayLike, out: Any = None) -> Array:
    """Rounds towards zero."""
    return ufuncs.trunc(x, out=out)


def angle(z: ArrayLike, deg: bool = False) -> Array:
    """The argument of a complex number, in radians or degrees."""
    z = as_array(z)
    real, imag = complex_parts(z) if z.dtype.kind == "c" else (z, 0)
    radians = ufuncs.arctan2(imag, real)
    return radians * (180 / np.pi) if deg else radians


@dataclass(frozen=True)
class _Sinc(Operation):
    """`sin(x) / x`. Near zero the quotient is accurate, but its derivatives cancel, so those come from a series."""

    def definition(self, x: Array) -> Array:  # type: ignore[override]
        square = where(is_small := abs(x) < 0.01, x, 0) ** 2
        series = 1 - square / 6 * (1 - square / 20 * (1 - square / 42))
        return where(is_small, series, _sine_over(where(is_small, 1, x)))

    def fast_form(self, limits: Limits, x: Array) -> Array:  # type: ignore[override]
        return where(is_zero := x == 0, 1, _sine_over(where(is_zero, 1, x)))

    def batched(self, mapped: tuple[bool, ...]) -> _Sinc:
        return self


def _sine_over(x: Array) -> Array:
    return ufuncs.sin(x) / x


def sinc(x: ArrayLike) -> Array:
    """`sin(pi x) / (pi x)`, which is 1 at zero."""
    phase = np.pi * as_array(x)
    if not phase.ndim:  # a user's ufunc is traced on 0-d arrays, and can hold only elementwise steps
        return wrap(as_node(_Sinc().definition(phase)))
    return _Sinc()([phase], ResultType.of(as_node(ufuncs.sin(phase))))[0]


def nan_to_num(
    x: ArrayLike, copy: bool = True, nan: ArrayLike = 0.0, posinf: ArrayLike = None, neginf: ArrayLike = None
) -> Array:
    """Replaces NaN by zero and the infinities by the largest finite numbers, or by the given values."""
    array = as_array(x)

    def finite(part: Array) -> Array:
        limits, result = finfo(part.dtype), part
        for found, value in [
            (ufuncs.isnan(part), nan),
            (part == np.inf, limits.max if posinf is None else posinf),
            (part == -np.inf, limits.min if neginf is None else neginf),
        ]:
            result = where(found, as_array(value, part.dtype), result)
        return result

    node = as_node(by_parts(finite, array) if kind_of(array.dtype) in "fc" else array)
    if copy or array._is_value:
        return wrap(node)
    rebind(array, node)
    return array


def iscomplexobj(x: ArrayLike) -> bool:
    """Whether the dtype is complex, whatever the values."""
    return (x.dtype if isinstance(x, np.ndarray) else as_node(x).dtype).kind == "c"


def isrealobj(x: ArrayLike) -> bool:
    """Whether the dtype is not complex."""
    return not iscomplexobj(x)


def iscomplex(x: ArrayLike) -> Array:
    """Where the imaginary part is not zero."""
    node = as_node(x)
    if node.dtype.kind == "c":
        return complex_parts(wrap(node))[1] != 0
    return wrap(build.full(False, node.shape, BOOL, node.placement))


def isreal(x: ArrayLike) -> Array:
    """Where the imaginary part is zero."""
    x = as_array(x)
    return iscomplex(x) if x.dtype.kind in "SUM" else ~iscomplex(x)


def _is_infinity(x: ArrayLike, infinity: float, out: Any) -> Array:
    x = as_array(x)
    if kind_of(x.dtype) not in "biuf":
        raise TypeError(f"the sign of an infinity is not defined for dtype {x.dtype}")
    return ufuncs.equal(x, infinity, out=out)


def isposinf(x: ArrayLike, out: Any = None) -> Array:
    """Where the value is positive infinity."""
    return _is_infinity(x, np.inf, out)


def isneginf(x: ArrayLike, out: Any = None) -> Array:
    """Where the value is negative infinity."""
    return _is_infinity(x, -np.inf, out)


def select(condlist: Sequence[ArrayLike], choicelist: Sequence[ArrayLike], default: ArrayLike = 0) -> Array:
    """For each element, the choice of the first condition that holds, or else the default."""
    if len(condlist) != len(choicelist):
        raise ValueError("list of cases must be same length as list of conditions")
    if not len(condlist):
        raise ValueError("select with an empty condition list is not possible")
    conditions = [as_node(condition) for condition in condlist]
    for position, condition in enumerate(conditions):
        if condition.dtype != BOOL:
            raise TypeError(f"invalid entry {position} in condlist: should be boolean, not {condition.dtype}")
    result, *choices = promoted(default, *choicelist)
    for condition, choice in zip(conditions[::-1], choices[::-1]):
        result = build.elementwise(WHERE, [condition, choice, result], result.dtype)
    return wrap(result, is_value=False)


def piecewise(x: ArrayLike, condlist: Any, funclist: Sequence[Any], *args: Any, **kw: Any) -> Array:
    """Applies each function, or constant, to the elements where its condition holds. One more serves the rest."""
    x = as_array(x)
    if isinstance(condlist, list | tuple):
        is_single = x.ndim and not isinstance(condlist[0], list | np.ndarray | Array)
    else:
        is_single = as_array(condlist).ndim <= min(x.ndim, 1)
    conditions = [as_array(condition, BOOL) for condition in ([condlist] if is_single else condlist)]
    count = len(conditions)
    if len(funclist) == count + 1:
        conditions.append(select(conditions, [False] * count, True))
    elif len(funclist) != count:
        raise ValueError(f"with {count} condition(s), either {count} or {count + 1} functions are expected")
    result = wrap(build.full(0, x.shape, x.dtype, as_node(x).placement), is_value=False)
    for condition, piece in zip(conditions, funclist):
        if not callable(piece):
            result[condition] = piece
        elif (chosen := x[condition]).size:
            result[condition] = piece(chosen, *args, **kw)
    return result


def polyval(p: ArrayLike, x: ArrayLike) -> Array:
    """The polynomial with coefficients `p`, highest power first, at `x`."""
    x = as_array(x)
    result = wrap(filled(0, x.shape, x.dtype, as_node(x)))
    for coefficient in as_array(p):
        result = result * x + coefficient
    return result
