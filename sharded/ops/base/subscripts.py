"""`x[key]` and `x[key] = value`."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sharded.array import Array, is_abstract, node_of, rebind, wrap
from sharded.graph import build
from sharded.graph.node import Node
from sharded.graph.primitives import Reshape, View
from sharded.kernels.elementwise import WHERE
from sharded.kernels.indexing import GetField
from sharded.kernels.monoids import without_axes
from sharded.ops.base.dtype_views import Field
from sharded.ops.base.gather_scatter import Points, combined, select
from sharded.ops.base.index_keys import Key, Pick, parse_key
from sharded.ops.base.masks import spread
from sharded.ops.base.operands import ArrayLike, aligned, as_node
from sharded.ops.base.strides import strides_of
from sharded.ops.base.views import MOST_PATCHES, Derivation, Slicing, is_view_of
from sharded.sharding.box import Shape, whole


def _traced_integers(x: Node, key: Key) -> tuple[dict[int, Node], Shape, Slicing] | None:
    """If its picks are integers that a transform traces: those by axis, the box at them, and the rest of the key."""
    picks = [pick for pick in key.picks if isinstance(pick.index, Array) and not pick.index.ndim]
    starts = {pick.named_axis: as_node(pick.index) for pick in picks}
    if len(picks) < len(key.picks) or not x.size or not any(map(is_abstract, starts.values())):
        return None
    kept = [axis for axis in range(len(key.slicing.shape)) if axis not in key.axes]
    axes = tuple((kept.index(own[0]), *own[1:]) if own[0] in kept else (None, own[1], 0) for own in key.slicing.axes)
    shape = tuple(1 if axis in starts else length for axis, length in enumerate(x.shape))
    return starts, shape, Slicing(axes, tuple(key.slicing.shape[axis] for axis in kept))


def read(x: Node, key: Key) -> Node:
    if key.picks and (traced := _traced_integers(x, key)):
        starts, shape, rest = traced
        return rest(build.dynamic_slice(x, starts, shape, checked=True))
    sliced = key.slicing(x)
    if mask := key.sole_mask:
        return select(sliced, mask.index, mask.axis, key.position)
    return Points.of(key, writing=False).read(sliced) if key.picks else sliced


def written(x: Node, key: Key, value: Node, combine: np.ufunc | None = None) -> Node:
    if not key.picks:
        return _slice_written(x, key.slicing, value, combine)
    sliced = key.slicing(x)
    if traced := _traced_integers(x, key):
        starts, shape, rest = traced
        piece = _slice_written(build.dynamic_slice(x, starts, shape, checked=True), rest, value, combine)
        return build.dynamic_update(x, piece, starts, checked=True)
    if (mask := key.sole_mask) and (filled := _mask_filled(sliced, mask, key.position, value, combine)):
        return key.slicing.write(x, filled)
    points = Points.of(key, writing=True)
    # A scatter shares the blocks that it misses only if it indexes the array's own leading axes.
    is_direct = (
        sliced is x and not isinstance(x.op, View | Reshape) and list(points.axes) == list(range(len(points.axes)))
    )
    is_few = math.prod(points.shape) <= (1 if is_direct else MOST_PATCHES)
    if is_few and all(isinstance(index, np.ndarray) for index in points.indices):
        return _written_in_turn(x, key.slicing, points, points.rows(sliced, value), combine)
    return key.slicing.write(x, points.write(sliced, value, combine))


def _slice_written(x: Node, slicing: Slicing, value: Node, combine: np.ufunc | None) -> Node:
    value = aligned(value, slicing.shape)
    return slicing.write(x, build.cast(value, x.dtype) if combine is None else combined(combine, slicing(x), value))


def _mask_filled(x: Node, mask: Pick, position: int, value: Node, combine: np.ufunc | None) -> Node | None:
    """Nothing has to move if every selected slice gets the same value, or one made from slices under the same mask."""
    rest = without_axes(x.shape, tuple(mask.axes))
    selected_axis = position - len(rest) - 1
    if value.ndim >= -selected_axis and value.shape[selected_axis] != 1:
        if mask.axis or position or not (rows := spread(value, keep := as_node(mask.index), x.shape)):
            return None
    else:
        keep, rows = as_node(mask.index), aligned(value, (*rest[:position], 1, *rest[position:]))
        rows = build.expand_dims(build.reshape(rows, rest), mask.axes)
    condition = build.expand_dims(keep, [axis for axis in range(x.ndim) if axis not in mask.axes])
    return build.elementwise(WHERE, [condition, combined(combine, x, rows), x], x.dtype).made_from(value)


def _written_in_turn(x: Node, slicing: Slicing, points: Points, rows: Node, combine: np.ufunc | None) -> Node:
    for row, point in enumerate(np.broadcast(*map(np.asarray, points.indices))):
        spans = {axis: range(index, index + 1) for axis, index in zip(points.axes, point)}
        place = slicing.within(tuple(spans.get(axis, span) for axis, span in enumerate(whole(slicing.shape))))
        value = build.take_box(rows, (range(row, row + 1), *whole(rows.shape[1:])))
        x = _slice_written(x, place, build.reshape(value, place.shape), combine)
    return x


@dataclass(frozen=True, eq=False)
class _ComputedSlicing(Derivation):
    """Slices, with integers that the devices have yet to compute."""

    key: Key
    integers: tuple[Node, ...]
    """The key's own handles on them may be deleted first, by the end of a scope."""

    def _fresh_key(self) -> Key:
        picks = tuple(replace(pick, index=wrap(node)) for pick, node in zip(self.key.picks, self.integers))
        return replace(self.key, picks=picks)

    def __call__(self, parent: Node) -> Node:
        return read(parent, self._fresh_key())

    def write(self, parent: Node, value: Node) -> Node:
        return written(parent, self._fresh_key(), value)


def _field(x: Array, key: Any) -> Field | None:
    if x.dtype.names is None:
        return None
    if isinstance(key, list) and key and all(isinstance(name, str) for name in key):
        return Field(GetField(tuple(key)))
    return Field(GetField(key)) if isinstance(key, str) else None


def getitem(x: Array, key: Any) -> Array:
    """`x[key]`: a view for slices, a copy for arrays, and a value for one element."""
    if field := _field(x, key):
        return field.of(x)
    parsed = parse_key(x.shape, key)
    if parsed.names_element or not parsed.gives_view:
        return wrap(read(node_of(x), parsed), is_value=parsed.names_element)
    if not parsed.picks:
        return parsed.slicing.of(x)
    strides = without_axes(parsed.slicing.strides(strides_of(x)), tuple(parsed.axes))
    return _ComputedSlicing(parsed, tuple(as_node(pick.index) for pick in parsed.picks)).view(x, strides)


def as_update(value: ArrayLike, dtype: np.dtype, combine: np.ufunc | None) -> Node:
    """A value to assign takes the array's dtype. One to combine is promoted as the ufunc's operand."""
    if combine is None:
        return as_node(value, dtype)
    if type(value) in (int, float, complex):
        return as_node(value, combine.resolve_dtypes((dtype, type(value), None))[1])
    return as_node(value)


def updated(x: Array, key: Any, value: ArrayLike, combine: np.ufunc | None = None) -> Node:
    """What `x` would hold after `x[key] = value`, or after `combine.at(x, key, value)`."""
    node = node_of(x)
    result = written(node, parse_key(x.shape, key), as_update(value, x.dtype, combine), combine)
    return build.pin(result, node.placement)


def check_writeable(x: Array) -> None:
    if x._is_value:
        raise TypeError("a scalar result does not support item assignment: make it a 0-d array with sh.array")
    if not x._writeable:
        raise ValueError("assignment destination is read-only")


def setitem(x: Array, key: Any, value: ArrayLike) -> None:
    """`x[key] = value`. Where an index repeats, the last value stays."""
    # The Array API has no scalars, and code written for it assigns to any result through a mask.
    if not (x._is_value and isinstance(key, Array) and key.dtype == np.bool_):
        check_writeable(x)
    if field := _field(x, key):
        if not is_view_of(value, x, field):
            setitem(field.of(x), ..., value)
        return
    parsed = parse_key(x.shape, key)
    if not parsed.picks and is_view_of(value, x, parsed.slicing):  # the second half of `x[a:b] += 1`
        return
    update = as_node(value, x.dtype)
    if update.ndim and parsed.names_element:
        raise ValueError(f"setting an array element with a sequence: the value has shape {update.shape}")
    if update.ndim > 1 and getattr(key, "dtype", None) == np.bool_ and key.shape == x.shape:
        raise TypeError(f"assignment through a mask needs a value with 0 or 1 axes, not one of shape {update.shape}")
    rebind(x, written(node_of(x), parsed, update))
