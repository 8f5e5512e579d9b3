"""Elementwise work on `a[keep]` as the same work on all of `a`, under the mask: no rows move, and no count shows."""

from __future__ import annotations

from collections.abc import Sequence

from sharded.graph import build
from sharded.graph import primitives as p
from sharded.graph.node import Node, topological
from sharded.kernels.dtypes import kind_of
from sharded.kernels.elementwise import WHERE
from sharded.kernels.monoids import Monoid, UfuncMonoid, Variance, neutral

_MOST_OPERATIONS = 32
_DENSE = 4
"""A costly function runs on the whole source, and a file is read whole, only if one row in this many is selected."""
_UNDONE = (p.Select, p.Elementwise, p.Pin)


class _MustSelectError(Exception):
    pass


class Unselection:
    """A pending node as the rows of `source` where `keep`, a mask over its first axes, is true."""

    keep: Node

    def __init__(self, root: Node) -> None:
        self.is_costly = False
        self._root, self._operations = root, 0
        self._sources: dict[Node, Node] = {}
        self.source = self._source_of(root)

    @classmethod
    def of(cls, x: Node) -> Unselection | None:
        """None unless `x` is made, row by row, from selections by one mask."""
        if not x.ndim or not isinstance(x.op, _UNDONE):
            return None
        try:
            return cls(x)
        except _MustSelectError:
            return None

    @property
    def is_dense(self) -> bool:
        return _DENSE * self._root.size >= self.source.size

    @property
    def reads_files(self) -> bool:
        return any(isinstance(x.op, p.File) for x in topological([self.source], lambda x: x.is_known))

    @property
    def is_cheap(self) -> bool:
        """Whether the rows that are left out plainly cost less to compute than the others do to select."""
        return self.is_dense or not (self.is_costly or self.reads_files)

    def _source_of(self, x: Node) -> Node:
        if x.ndim < self._root.ndim or x.shape[0] != self._root.shape[0]:
            return x  # the same for every row
        if x not in self._sources:
            self._sources[x] = self._undone(x)
        return self._sources[x]

    def _undone(self, x: Node) -> Node:
        op, inputs = x.op, x.inputs  # read before the test, since another thread may compute `x` at any moment
        self._operations += 1
        if x.is_known or self._operations > _MOST_OPERATIONS:
            raise _MustSelectError
        if isinstance(op, p.Select):
            keep = unflattened(inputs[1])
            if is_same(keep, vars(self).setdefault("keep", keep)):
                source, shape = unflattened(inputs[0]), keep.shape + x.shape[1:]
                return source if source.shape == shape else build.reshape(inputs[0], shape)
        elif isinstance(op, p.Pin) and x.placement.mesh == inputs[0].placement.mesh:
            return self._source_of(inputs[0])
        elif isinstance(op, p.Elementwise) and op.kernel.never_raises:  # a row that is left out must not raise
            self.is_costly |= op.kernel.cost > 1
            if all(kind_of(each.dtype) in "biufc" for each in inputs):
                node = build.elementwise(op.kernel, [self._source_of(each) for each in inputs], x.dtype)
                if isinstance(node.op, p.Elementwise):
                    node.op = op  # the size of the selection has fixed the implementation, and so the last bits
                return node
        raise _MustSelectError

    def reduced(self, monoid: Monoid, axes: Sequence[int]) -> Node:
        """For a reduction that `can_be_masked`."""
        source, keep = self.source, self.keep
        axes = (*range(keep.ndim), *(axis + keep.ndim - 1 for axis in axes if axis))
        mask = build.view(keep, [(axis, 0, 1) for axis in range(keep.ndim)], source.shape)
        if not isinstance(monoid, UfuncMonoid):
            return build.reduce(monoid, [source, mask], axes)
        ignored = build.full(neutral(monoid.ufunc, source.dtype), (), source.dtype, source.placement.with_axes([]))
        return build.reduce(monoid, [build.elementwise(WHERE, [mask, source, ignored], source.dtype)], axes)

    def adopt(self, source: Node | None = None) -> None:
        """Makes each step a selection from its source, so that later work starts from those. No run may be recorded
        meanwhile. The root may be given another `source` with the same selected rows."""
        is_other = source is not None and source is not self.source
        self.source = self._sources[self._root] = source or self.source
        for x, own in self._sources.items():
            if not x.is_known and (not isinstance(x.op, p.Select) or (is_other and x is self._root)):
                x.take_over(select(own, self.keep, x.shape[0]))


def can_be_masked(monoid: Monoid, inputs: int, axes: Sequence[int]) -> bool:
    """Whether a reduction takes in all rows, and can leave out those that a mask names."""
    return inputs == 1 and 0 in axes and isinstance(monoid, UfuncMonoid | Variance)


def select(x: Node, keep: Node, count: int) -> Node:
    """`x[keep]`, for a mask over any number of first axes."""
    return build.select(build.reshape(x, (keep.size, *x.shape[keep.ndim :])), build.reshape(keep, (keep.size,)), count)


def is_same(a: Node, b: Node) -> bool:
    """Whether two nodes are one, or were made from the same data in the same few steps."""
    pairs = [(a, b)]
    for _ in range(_MOST_OPERATIONS):
        a, b = pairs.pop()
        if a is not b and not _has_same_data(a, b):
            steps = a.inputs, b.inputs
            if a.is_known or b.is_known or not steps[0] or (a.op, a.shape, a.dtype) != (b.op, b.shape, b.dtype):
                return False
            if len(steps[0]) != len(steps[1]):
                return False
            pairs += zip(*steps)
        if not pairs:
            return True
    return False


def _has_same_data(a: Node, b: Node) -> bool:
    if a.value is None or b.value is None or a.traces or b.traces or (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    return a.value.tobytes() == b.value.tobytes()


def unflattened(x: Node) -> Node:
    """Without a reshape between them, a mask is computed in the loop that uses it."""
    op, inputs = x.op, x.inputs
    return inputs[0] if isinstance(op, p.Reshape) and not x.is_known else x
