"""Functions that need not record again for the driver's arrays of the types that they have had before."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from sharded.array import Array, data_of, is_plain, node_of, wrap
from sharded.autodiff.tracing import Trace
from sharded.graph import build
from sharded.graph.direct import Flattened, flatten
from sharded.graph.handles import NO_DESCENT, descent_from
from sharded.graph.primitives import Placeholder
from sharded.kernels.dtypes import kind_of
from sharded.ops.base.driver.primitives import SCALARS, handle_on
from sharded.ops.base.strides import Strides
from sharded.running import DRY_RUN, QUIET, before_blas, current_limits
from sharded.sharding.placement import Placement

Function = TypeVar("Function", bound=Callable[..., Any])

_CALLS_BEFORE_TRACING = 3
_MOST_SIGNATURES = 32
_STATIC = frozenset([str, type, type(None), *SCALARS])
_STAND_IN = Placeholder("its value was asked for while its function was being remembered")


class _Remembered(NamedTuple):
    function: Flattened
    constants: list[np.ndarray]
    largest: int
    """In bytes, of the values on the way."""
    placement: Placement
    strides: Strides | None
    is_value: bool


def _signature(items: Sequence[Any], arrays: list[Array]) -> tuple:
    """Also lists the arrays. It raises `LookupError` for one that the driver lacks, and for any unknown thing."""
    signature: list[Any] = []
    for item in items:
        if (kind := type(item)) is Array:
            if (data := item._data) is None and (data := data_of(item)) is None:
                raise LookupError
            arrays.append(item)
            signature.append((data.shape, data.dtype, item._placement, item._strides, item._is_value))
        elif kind is tuple or kind is list:
            signature.append((kind, _signature(item, arrays)))
        elif kind in _STATIC or isinstance(item, np.dtype):
            signature.append((kind, item or repr(item)))  # zeros of either sign are equal
        else:
            raise LookupError
    return tuple(signature)


def _trace(function: Callable[..., Any], args: tuple, options: dict[str, Any]) -> _Remembered | None:
    """None if it looks at values, or gives anything but one new array."""
    trace, given = Trace(abstract=True), []

    def standing_in(item: Any) -> Any:
        if type(item) in (tuple, list):
            return type(item)(map(standing_in, item))
        if type(item) is not Array:
            return item
        node = build.source(_STAND_IN, item.shape, item.dtype, item._placement)
        node.traces = frozenset([trace])
        given.append((x := wrap(node, is_value=item._is_value), node))
        x._strides = item._strides
        return x

    args, values = standing_in((args, tuple(options.values())))  # in the order of the signature
    try:
        result = function(*args, **dict(zip(options, values)))
    except Exception:
        return None
    if (
        type(result) is not Array
        or result._base is not None
        or kind_of(result.dtype) not in "biufc"
        or result.committed
    ):
        return None
    if any(x is result or x._node is not own or not own.size for x, own in given):
        return None
    if (found := flatten([own for _, own in given], [node_of(result)], current_limits())) is None:
        return None
    flattened, known = found
    values = [x.value for x in known if x.value is not None and is_plain(x)]
    if (
        len(values) < len(known)
        or _MOST_SIGNATURES**2 * sum(x.nbytes for x in values) > result._placement.fleet.driver.budget
    ):
        return None
    largest = max([math.prod(step.type.shape) * step.type.dtype.itemsize for step in flattened.steps], default=0)
    return _Remembered(flattened, values, largest, result._placement, result._strides, result._is_value)


def remembered(function: Function) -> Function:
    """For a function without effects: once it is called often with equal types, its primitives run straight away."""
    known: dict[tuple, _Remembered | int | None] = {}

    @functools.wraps(function)
    def remembering(*args: Any, **options: Any) -> Any:
        arrays: list[Array] = []
        try:
            key = (
                _signature(args, arrays),
                (options and (tuple(options), _signature(tuple(options.values()), arrays))) or (),
            )
        except LookupError:
            return function(*args, **options)
        if not arrays or DRY_RUN.get():
            return function(*args, **options)
        if isinstance(entry := known.get(key, 0), int):
            if len(known) > _MOST_SIGNATURES:
                known.clear()
            known[key] = entry + 1 if entry < _CALLS_BEFORE_TRACING else _trace(function, args, options)
        elif entry is not None and (result := _run(entry, arrays)) is not None:
            return result
        return function(*args, **options)

    return cast(Function, remembering)


def _run(entry: _Remembered, arrays: Sequence[Array]) -> Array | None:
    driver = entry.placement.fleet.driver
    if entry.largest > driver.room:
        return None
    operands = [np.asarray(data_of(x) if x._data is None else x._data) for x in arrays]
    before_blas()
    try:
        (value,) = QUIET.copy().run(entry.function, *operands, *entry.constants)
    except Exception:
        return None
    if value.base is not None or any(value is each for each in (*operands, *entry.constants)):
        value = value.copy()
    driver.count(value)
    others = NO_DESCENT
    for x in arrays[1:]:
        others = x._descent if others is NO_DESCENT else descent_from(others, x._descent)
    result = handle_on(value, entry.placement, arrays[0]._descent, others)
    result._strides, result._is_value = entry.strides, entry.is_value
    return result
