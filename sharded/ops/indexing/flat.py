"""`x.flat`: an array's elements by their row-major position."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from sharded.array import Array, node_of, wrap
from sharded.ops.base.array_steps import counting
from sharded.ops.base.gather_scatter import Points, checked, unravelled
from sharded.ops.base.index_keys import Index, Key, parse_key
from sharded.ops.base.operands import ArrayLike, Elements, as_array
from sharded.ops.base.shapes import broadcast_to, flatten, ravel, reshape
from sharded.ops.base.subscripts import check_writeable, read, setitem

BATCH = 1 << 16
"""How many elements iteration fetches at a time."""


def cycled(values: Array, count: int) -> Array:
    """The first `count` elements of `values`, repeated as often as it takes."""
    flat = ravel(values)
    if flat.size == 1:
        return broadcast_to(flat, (count,))
    if flat.size < count:
        flat = ravel(broadcast_to(flat, (-(-count // flat.size), flat.size)))
    return flat[:count]


def put_flat(x: Array, positions: Index, values: Array) -> None:
    """Writes at row-major positions, which are within bounds and not negative. The values repeat."""
    if positions.size and values.size:
        target = x if x.ndim else x[None]
        setitem(
            target, tuple(unravelled(positions, target.shape)), reshape(cycled(values, positions.size), positions.shape)
        )


class Flat(Elements):
    """Indexes, assigns to and iterates over an array as if it had one axis."""

    __slots__ = ("_rest", "base")
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, base: Array) -> None:
        self.base = base
        self._rest = self._elements(base)

    def __len__(self) -> int:
        return self.base.size

    def __iter__(self) -> Flat:
        return self

    def __next__(self) -> np.generic:
        return next(self._rest)

    @staticmethod
    def _elements(x: Array) -> Iterator[np.generic]:
        for start in range(0, x.size, BATCH):
            yield from np.asarray(flatten(x)[start : start + BATCH])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return self.copy().__array__(dtype, copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return self.base.__array_ufunc__(ufunc, method, *inputs, **options)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        return self.base.__array_function__(function, types, args, options)

    def copy(self) -> Array:
        """The elements as a new array."""
        return flatten(self.base)

    def __eq__(self, other: ArrayLike) -> Array:  # type: ignore[override]
        return self.copy() == other

    def __ne__(self, other: ArrayLike) -> Array:  # type: ignore[override]
        return self.copy() != other

    def __lt__(self, other: ArrayLike) -> Array:
        return self.copy() < other

    def __le__(self, other: ArrayLike) -> Array:
        return self.copy() <= other

    def __gt__(self, other: ArrayLike) -> Array:
        return self.copy() > other

    def __ge__(self, other: ArrayLike) -> Array:
        return self.copy() >= other

    def _key(self, key: Any) -> Key:
        items = key if isinstance(key, tuple) else (key,)
        if len(items) > 1 or any(item is None for item in items):
            raise IndexError("a flat iterator takes one integer, slice, ellipsis, integer array or mask")
        return parse_key((self.base.size,), key)

    def __getitem__(self, key: Any) -> Array:
        parsed = self._key(key)
        if parsed.picks and not parsed.sole_mask and self.base.ndim > 1:  # spares the reshape
            indices = unravelled(checked(parsed.picks[0].index, len(self), 0, at_once=False), self.base.shape)
            return wrap(Points(indices, range(self.base.ndim), 0).read(node_of(self.base)))
        return wrap(read(node_of(self.copy()), parsed))

    def __setitem__(self, key: Any, value: ArrayLike) -> None:
        x, parsed = self.base, self._key(key)
        check_writeable(x)
        values = as_array(value, x.dtype)
        if parsed.picks:
            index: Any = Points.of(parsed, writing=True).indices[0]
            put_flat(x, index, values)
        elif parsed.names_element:
            put_flat(x, np.asarray(parsed.slicing.axes[0][1]), reshape(values, ()))
        elif parsed.slicing.axes != ((0, 0, 1),) or parsed.slicing.shape != (x.size,):
            put_flat(x, wrap(parsed.slicing(node_of(counting(x.size, x)))), values)
        elif values.size:
            setitem(x, ..., reshape(cycled(values, x.size), x.shape))
