"""Attaches the public functions to `Array` as its methods and operators."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import sharded
from sharded.array import Array, node_of, wrap
from sharded.ops import indexing, shapes
from sharded.ops.operators import OPERATORS


def _late(name: str, home: Any = sharded) -> Callable[..., Any]:
    return lambda *args, **options: getattr(home, name)(*args, **options)


def _one_or_many(values: tuple[Any, ...]) -> Any:
    return values[0] if len(values) == 1 else values


class _Methods:
    def reshape(self: Any, *shape: Any, **options: Any) -> Array:
        return sharded.reshape(self, _one_or_many(shape), **options)

    def transpose(self: Any, *axes: Any) -> Array:
        return sharded.transpose(self, _one_or_many(axes) if axes else None)

    def compress(self: Any, condition: Any, *args: Any, **options: Any) -> Array:
        return sharded.compress(condition, self, *args, **options)

    def copy(self: Any, order: str = "C") -> Array:
        return wrap(node_of(self), is_value=self._is_value)

    def fill(self: Any, value: Any) -> None:
        self[...] = value

    def item(self: Any, *args: Any) -> Any:
        return np.asarray(self).item(*args)

    def tolist(self: Any) -> Any:
        return np.asarray(self).tolist()

    def __iter__(self: Any) -> Iterator[Array]:
        return (self[i] for i in range(len(self)))


for _name in (
    "all any argmax argmin max min ptp sum prod mean std var cumsum cumprod sort argsort argpartition searchsorted "
    "nonzero choose take repeat diagonal trace dot astype ravel squeeze clip round conj conjugate swapaxes put"
).split():
    setattr(Array, _name, _late(_name))
for _name, _member in {
    **OPERATORS,
    **{name: member for name, member in vars(_Methods).items() if callable(member)},
    "__getitem__": _late("getitem", indexing),
    "__setitem__": _late("setitem", indexing),
    "flatten": _late("flatten", shapes),
    "view": _late("view", shapes),
    "strides": property(_late("strides_of", shapes)),
    "T": property(_late("transpose")),
    "mT": property(_late("matrix_transpose")),
    "real": property(_late("real")),
    "imag": property(_late("imag")),
    "at": property(_late("At")),
}.items():
    setattr(Array, _name, _member)
