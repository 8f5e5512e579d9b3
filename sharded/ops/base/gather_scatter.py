"""Reading and writing nodes at arrays of indices and through masks."""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sharded.array import Array, is_abstract, node_of, wrap
from sharded.graph import build
from sharded.graph.node import Node
from sharded.graph.primitives import Blockwise, Elementwise, Iota, Select
from sharded.graph.selections import unflattened
from sharded.kernels.dtypes import kind_of
from sharded.kernels.elementwise import CAST
from sharded.kernels.indexing import CheckIndex, check_range
from sharded.kernels.monoids import without_axes
from sharded.ops.base import masks
from sharded.ops.base.array_steps import from_front, to_front
from sharded.ops.base.index_keys import Index, Key
from sharded.ops.base.operands import INDEX, aligned, as_node
from sharded.ops.base.ufunc_call import apply_ufunc
from sharded.ops.base.ufunc_reduce import extremes
from sharded.running import DRY_RUN
from sharded.sharding.box import Shape

_RANGES: weakref.WeakKeyDictionary[Node, tuple[int, int]] = weakref.WeakKeyDictionary()


def index_range(index: Index) -> tuple[int, int]:
    """The least and the greatest of some indices."""
    if isinstance(index, np.ndarray):
        return int(index.min()), int(index.max())
    if (found := _RANGES.get(node := node_of(index))) is None:
        lowest, highest = extremes(index)[0]
        found = _RANGES[node] = int(lowest), int(highest)
    return found


def _is_selected_from_valid(index: Node, length: int) -> bool:
    """Whether all that a mask chose from are in bounds and not negative. One look at those serves every mask."""
    op, inputs = index.op, index.inputs
    if not isinstance(op, Select) or index.is_known or index.traces:
        return False
    lowest, highest = _RANGES.get(source := unflattened(inputs[0])) or index_range(wrap(source))
    return lowest >= 0 and highest < length


def count_true(mask: Index) -> int:
    if isinstance(mask, np.ndarray):
        return int(np.count_nonzero(mask))
    return masks.count(node_of(mask))


def _before_widening(index: Node) -> Node:
    """Narrow integers are quicker to check."""
    op, inputs = index.op, index.inputs  # read before the test, since another thread may compute it at any moment
    is_cast = op == Elementwise(CAST) and not index.is_known and inputs[0].placement is index.placement
    return inputs[0] if is_cast and inputs[0].dtype.kind in "iu" and inputs[0].dtype.itemsize < 8 else index


def checked(index: Index, length: int, axis: int, at_once: bool) -> Index:
    """The indices, counted from the start. Sharded ones are checked when they are used, unless `at_once` can be."""
    index = index.astype(INDEX, copy=False) if isinstance(index, np.ndarray) else wrap(as_node(index, INDEX))
    if not index.size:
        return index
    if isinstance(index, Array) and length and (not at_once or DRY_RUN.get() is True or is_abstract(node_of(index))):
        labels, given = tuple(range(index.ndim)), _before_widening(node_of(index))
        return wrap(build.blockwise(Blockwise(CheckIndex(length, axis), (labels,), labels, cost=4), [given], INDEX))
    if isinstance(index, Array) and _is_selected_from_valid(given := _before_widening(node_of(index)), length):
        return index
    lowest, highest = index_range(wrap(given) if isinstance(index, Array) else index)
    check_range(lowest, highest, length, axis)
    if isinstance(index, Array) and lowest == highest and not index.ndim:
        return np.asarray(lowest % length)
    index = index + (index < 0) * length if lowest < 0 else index
    return index if isinstance(index, Array) else np.asarray(index)


def _zeros(shape: Shape, like: Node) -> Node:
    return build.full(np.zeros((), like.dtype), shape, like.dtype, like.placement.with_axes([()] * len(shape)))


def select(x: Node, mask: Index, axis: int = 0, position: int = 0) -> Node:
    """The slices where a mask, over the axes from `axis`, is true. They lie along the axis at `position`."""
    if axis and mask.ndim == 1:  # a selection moves whole slices, which here lie across the blocks
        index = np.flatnonzero(mask) if isinstance(mask, np.ndarray) else flat_positions(mask)
        return Points([index], [axis], position).read(x)
    count, x = count_true(mask), to_front(x, range(axis, axis + mask.ndim))
    chosen = masks.selected(x, as_node(mask), count) if count and x.size else _zeros((count, *x.shape[mask.ndim :]), x)
    return from_front(chosen, [position])


def flat_positions(mask: Array) -> Array:
    """The row-major positions of the true elements."""
    flat = build.reshape(node_of(mask), (mask.size,))
    positions = build.pin(build.iota(mask.size, flat.placement.fleet), flat.placement)
    return wrap(build.select(positions, flat, count) if (count := count_true(mask)) else _zeros((0,), positions))


def unravelled(flat: Index, shape: Shape) -> list[Index]:
    """An index for each axis, from row-major positions that are within bounds."""
    indices = []
    for length in shape[:0:-1]:
        indices.append(flat % max(length, 1))
        flat = flat // max(length, 1)
    return [flat, *reversed(indices)]


def combined(combine: np.ufunc | None, old: Node, value: Node) -> Node:
    """What replaces `old`: the value itself, or the result of a ufunc on both."""
    return build.cast(value if combine is None else apply_ufunc(combine, [wrap(old), wrap(value)])[0], old.dtype)


def expand_masks(key: Key) -> list[tuple[Index, int | None]]:
    """An index for each picked axis, with the axis to name if it still has to be checked."""
    indices: list[tuple[Index, int | None]] = []
    for pick in key.picks:
        if not pick.is_mask:
            indices.append((pick.index, pick.named_axis))
        elif isinstance(pick.index, np.ndarray):
            indices += [(index, None) for index in np.nonzero(pick.index)]
        else:
            indices += [(index, None) for index in unravelled(flat_positions(pick.index), pick.index.shape)]
    return indices


def common_shape(indices: Sequence[Index | Node]) -> Shape:
    shapes = [index.shape for index in indices]
    try:
        return build.broadcast_shape(shapes)
    except ValueError:
        listed = " ".join(str(shape).replace(" ", "") for shape in shapes)
        message = f"shape mismatch: indexing arrays could not be broadcast together with shapes {listed}"
        raise IndexError(message) from None


def _as_count(index: Index | Node, table: Node, axis: int) -> Node:
    """As a range, if it is known to be all of a split axis in order. A plan sees no values, but keeps that local."""
    node, length = index if isinstance(index, Node) else as_node(index), table.shape[axis]
    value = index if isinstance(index, np.ndarray) else node.value
    if value is None or table.placement.grid[axis] == 1 or not value.size == length > 1 or length not in value.shape:
        return node
    if not np.array_equal(value.ravel(), np.arange(length)):
        return node
    counts = build.source(Iota(), (length,), INDEX, node.placement.with_axes([()]))
    return build.placed(build.view(counts, [(node.shape.index(length), 0, 1)], node.shape), node.placement)


@dataclass(frozen=True, eq=False)
class Points:
    """Indices that broadcast together, within bounds and not negative, for some ascending axes."""

    indices: Sequence[Index | Node]
    axes: Sequence[int]
    position: int
    """Where the indices' own axes go among the others."""

    @classmethod
    def of(cls, key: Key, writing: bool) -> Points:
        """An index that is written to is checked at once, so that a failure leaves the array as it was."""
        expanded = expand_masks(key)
        indices = [index for index, _ in expanded]
        if 0 not in common_shape(indices):
            indices = [
                index if named is None else checked(index, key.slicing.shape[axis], named, at_once=writing)
                for (index, named), axis in zip(expanded, key.axes)
            ]
        return cls(indices, key.axes, key.position)

    @property
    def shape(self) -> Shape:
        return common_shape(self.indices)

    @property
    def _own_axes(self) -> range:
        return range(self.position, self.position + len(self.shape))

    def _rest(self, table: Node) -> Shape:
        return without_axes(table.shape, tuple(self.axes))

    def _nodes(self, table: Node) -> list[Node]:
        nodes = [_as_count(x, table, axis) for x, axis in zip(self.indices, self.axes)]
        return [build.broadcast(x, self.shape) for x in nodes]

    def _ascend(self) -> bool:
        """Whether the host can see that they do, along the first axis. A sample tells enough for a hint."""
        first = self.indices[0]
        if not isinstance(first, np.ndarray) or first.size < 2:
            return False
        sample = first.flat[:: 1 + first.size // 1024]
        return bool((sample[1:] >= sample[:-1]).all())

    def read(self, table: Node) -> Node:
        shape = self.shape + self._rest(table)
        taken = (
            _zeros(shape, table) if 0 in shape else build.gather(table, self._nodes(table), self.axes, self._ascend())
        )
        return from_front(taken, self._own_axes)

    def rows(self, base: Node, value: Node) -> Node:
        """A value to write, with one row for each point."""
        rest = self._rest(base)
        value = aligned(value, rest[: self.position] + self.shape + rest[self.position :])
        return build.reshape(to_front(value, self._own_axes), (math.prod(self.shape), *rest))

    def write(self, base: Node, value: Node, combine: np.ufunc | None = None) -> Node:
        """`base` after the points are updated in order."""
        if not (rows := self.rows(base, value)).size:
            return base
        indices = [build.reshape(index, rows.shape[:1]) for index in self._nodes(base)]
        return from_front(_scattered(combine, to_front(base, self.axes), rows, indices), self.axes)


def _can_share_dtype(combine: np.ufunc, base: np.dtype, updates: np.dtype) -> bool:
    """Whether casting the updates first changes the result by no more than rounding."""
    loop = combine.resolve_dtypes((base, updates, None))[:2]
    kinds = {kind_of(dtype) for dtype in (base, *loop)}
    wraps_around = kinds <= {"i", "u"} and combine in (np.add, np.subtract, np.multiply)
    return loop == (base, base) or kinds in ({"f"}, {"c"}) or wraps_around


def _scattered(combine: np.ufunc | None, base: Node, rows: Node, indices: Sequence[Node]) -> Node:
    if combine is None or _can_share_dtype(combine, base.dtype, rows.dtype):
        rows = build.cast(rows, base.dtype)
    return build.scatter(combine, base, rows, indices)
