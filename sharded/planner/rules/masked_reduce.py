"""The rewrite that reduces `f(a[keep])` as `f(a)` under a mask, so that the selection is never built."""

from __future__ import annotations

from typing import Any

from sharded.graph import build
from sharded.graph import primitives as p
from sharded.graph.node import Node, topological
from sharded.kernels.elementwise import WHERE
from sharded.kernels.monoids import UfuncMonoid, Variance, neutral
from sharded.planner.rules.gather_tables import is_made_whole
from sharded.stages.limits import Limits

_MOST_OPERATIONS = 32
_DENSE = 4
"""A costly function runs on the whole source, and a file is read whole, only if one row in this many is selected."""


class _MustSelectError(Exception):
    pass


def under_mask(node: Any, limits: Limits) -> list[Node] | None:
    monoid, axes, (x, *others) = node.op.monoid, node.op.axes, node.inputs
    if others or 0 not in axes or not isinstance(monoid, UfuncMonoid | Variance):
        return None
    undoing = _Undoing(x)
    try:
        source = undoing.source_of(x)
    except _MustSelectError:
        return None
    keep = undoing.keep
    assert keep is not None
    if _DENSE * x.size < source.size and (undoing.is_costly or files_of(source) - files_of(keep)):
        return None
    axes = (*range(keep.ndim), *(axis + keep.ndim - 1 for axis in axes if axis))
    mask = build.view(keep, [(axis, 0, 1) for axis in range(keep.ndim)], source.shape)
    if isinstance(monoid, Variance):
        return [build.reduce(monoid, [source, mask], axes)]
    ignored = build.full(neutral(monoid.ufunc, x.dtype), (), x.dtype, source.placement.with_axes([]))
    return [build.reduce(monoid, [build.elementwise(WHERE, [mask, source, ignored], x.dtype)], axes)]


class _Undoing:
    """Repeats on the source of a selection, under the mask `keep`, what was done to the selected rows."""

    def __init__(self, root: Node) -> None:
        self.keep: Node | None = None
        self.is_costly = False
        self._root, self._operations = root, 0
        self._sources: dict[Node, Node] = {}

    def source_of(self, x: Node) -> Node:
        if x.ndim < self._root.ndim or x.shape[0] != self._root.shape[0]:
            return x  # the same for every row
        if x not in self._sources:
            self._sources[x] = self._undone(x)
        return self._sources[x]

    def _undone(self, x: Node) -> Node:
        op, inputs = x.op, x.inputs
        if isinstance(op, p.Select):
            source, keep = map(_unflattened, inputs)
            if source.shape != keep.shape + x.shape[1:]:
                source, keep = inputs
            self.keep = self.keep or keep
            if keep is self.keep:
                return source
        elif isinstance(op, p.Elementwise) and op.kernel.never_raises:  # a row that is left out must not raise
            self._operations += 1
            self.is_costly |= op.kernel.cost > 1
            if self._operations <= _MOST_OPERATIONS and all(each.dtype.kind in "biufc" for each in inputs):
                return build.elementwise(op.kernel, [self.source_of(each) for each in inputs], x.dtype)
        raise _MustSelectError


def files_of(x: Node) -> set[Node]:
    return {node for node in topological([x], is_made_whole) if isinstance(node.op, p.File)}


def _unflattened(x: Node) -> Node:
    """Without a reshape between them, a mask is computed in the loop that reduces."""
    return x.inputs[0] if isinstance(x.op, p.Reshape) else x
