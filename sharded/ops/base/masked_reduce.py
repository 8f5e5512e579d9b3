"""Reducing `f(a[keep])` as `f(a)` under a mask, so that the selection is never built."""

from __future__ import annotations

from sharded.graph import build
from sharded.graph import primitives as p
from sharded.graph.node import Node

_MOST_OPERATIONS = 32
_DENSE = 4
"""A costly function runs on the whole source only if one row in this many is selected."""


class _MustSelectError(Exception):
    pass


def masked_source(x: Node, axes: tuple[int, ...], mask: Node | None) -> tuple[Node, tuple[int, ...], Node | None]:
    """What to reduce in place of `x`, over which axes, and under which mask."""
    if mask is not None or 0 not in axes:
        return x, axes, mask
    undoing = _Undoing(x)
    try:
        source = undoing.source_of(x)
    except _MustSelectError:
        return x, axes, None
    if undoing.is_costly and _DENSE * x.size < source.size:
        return x, axes, None
    keep = undoing.keep
    assert keep is not None
    axes = (*range(keep.ndim), *(axis + keep.ndim - 1 for axis in axes if axis))
    return source, axes, build.view(keep, [(axis, 0, 1) for axis in range(keep.ndim)], source.shape)


class _Undoing:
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
        op, inputs = x.op, x.inputs  # read before the test, since another thread may compute `x` at any moment
        if x.is_known:
            raise _MustSelectError
        if isinstance(op, p.Select):
            source, keep = map(_unflattened, inputs)
            if source.shape != keep.shape + x.shape[1:]:
                source, keep = inputs
            self.keep = self.keep or keep
            if keep is self.keep:
                return source
        # A row that is left out must not raise an error, nor put a NaN into a derivative.
        elif isinstance(op, p.Elementwise) and op.kernel.never_raises and not x.traces:
            self._operations += 1
            self.is_costly |= op.kernel.cost > 1
            if self._operations <= _MOST_OPERATIONS and all(each.dtype.kind in "biufc" for each in inputs):
                return build.elementwise(op.kernel, [self.source_of(each) for each in inputs], x.dtype)
        raise _MustSelectError


def _unflattened(x: Node) -> Node:
    """Without a reshape between them, a mask is computed in the loop that reduces."""
    op, inputs = x.op, x.inputs
    return inputs[0] if isinstance(op, p.Reshape) and not x.is_known else x
