"""The arrays inside xarray's objects. Nothing here imports xarray: a program that has such objects has done so."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from sharded.array import Array


def _is(obj: Any, *names: str) -> bool:
    return isinstance(obj, tuple(getattr(sys.modules.get("xarray"), name, ()) for name in names))


def variables(obj: Any) -> list[Any]:
    """Those that hold sharded arrays, coordinates too, if `obj` is one of xarray's."""
    if _is(obj, "DataTree"):
        return [each for node in obj.subtree for each in variables(node.to_dataset(inherit=False))]
    if _is(obj, "DataArray"):
        found = [obj.variable, *obj.coords.variables.values()]
    else:
        found = obj.variables.values() if _is(obj, "Dataset") else [obj] if _is(obj, "Variable") else []
    return [each for each in found if isinstance(each._data, Array)]


def with_values(obj: Any, values: Iterator[np.ndarray]) -> Any:
    """A copy that has the next values in place of its sharded arrays."""
    if not variables(obj):
        return obj
    copy = obj.copy(deep=False)
    for each in variables(copy):
        each.data = next(values)
    return copy
