"""Rewrites for work on sliding windows, which repeat each element of their source as often as they are wide."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sharded.graph import build, sliding
from sharded.graph import primitives as p
from sharded.graph.contract import by_elements
from sharded.graph.node import Node
from sharded.kernels.contraction import Contraction
from sharded.kernels.elementwise import CAST
from sharded.kernels.monoids import Monoid, UfuncMonoid, Variance, without_axes
from sharded.kernels.windows import Moving, Windows
from sharded.sharding.box import Shape
from sharded.sharding.index_map import IndexMap
from sharded.stages.cost import Work
from sharded.stages.limits import Limits


@dataclass(frozen=True)
class _Slid:
    """How a node is a view of the windows of some source."""

    window: Shape
    axes: tuple[int, ...]
    map: IndexMap
    """From the node's indices to those of the windows."""
    source_shape: Shape

    def over(self, source: Node, shape: Shape) -> Node:
        return build.view(sliding.windows(source, self.window, self.axes) if self.window else source, self.map, shape)


def _slid(x: Node) -> tuple[_Slid, Node] | None:
    """With the source."""
    views = []
    while isinstance(op := x.op, p.View):
        views.append(op.map)
        x = x.inputs[0]
    if not isinstance(op, p.Blockwise) or not isinstance(op.kernel, Windows):
        return None
    (source,), own = x.inputs, IndexMap.identity(x.ndim)
    for view in reversed(views):
        own = own.compose(view)
    return _Slid(op.kernel.shape, tuple(a % source.ndim for a in op.kernel.axes), own, source.shape), source


def _constant(x: Node) -> Node | None:
    """Its one value, with no axes."""
    while x.size > 1 and isinstance(x.op, p.View | p.Pin):
        x = x.inputs[0]
    return build.reshape(x, ()) if x.size == 1 else None


def _alike(inputs: Sequence[Node], shape: Shape) -> tuple[_Slid, list[Node]] | None:
    """The one way in which inputs slide, and their sources. Some may be constants."""
    found = [_slid(x) if x.shape == shape else None for x in inputs]
    if len(ways := {each[0] for each in found if each}) != 1:
        return None
    sources = [each[1] if each else _constant(x) for x, each in zip(inputs, found)]
    return (ways.pop(), [x for x in sources if x is not None]) if None not in sources else None


def before_sliding(node: Any, limits: Limits) -> list[Node] | None:
    """An elementwise function of windows is the windows of that function of their source."""
    if not (found := _alike(node.inputs, node.shape)) or not node.op.kernel.never_raises:
        return None
    slid, sources = found
    if math.prod(slid.source_shape) >= node.size:
        return None
    placement = max(sources, key=lambda x: x.size).placement
    return [slid.over(Node(node.op, tuple(sources), slid.source_shape, node.dtype, placement), node.shape)]


def by_moving(node: Any, limits: Limits) -> list[Node] | None:
    """A reduction of whole windows shares its work between neighbours. Other axes are reduced before they slide."""
    x, monoid, reduced = node.inputs[0], node.op.monoid, node.op.axes
    if type(monoid) not in (UfuncMonoid, Variance) or not (found := _alike(node.inputs, x.shape)):
        return None
    slid, sources = found
    lengths, ndim = slid.source_shape + slid.window, len(slid.source_shape)
    gone = tuple(axis for axis, index in enumerate(slid.map) if index.axis in reduced)
    if len(gone) < len(reduced) or any(lengths[axis] != x.shape[slid.map[axis].axes[0]] for axis in gone):
        return None
    plain, wide = tuple(axis for axis in gone if axis < ndim), tuple(axis - ndim for axis in gone if axis >= ndim)
    if set(plain) & set(slid.axes) or (isinstance(monoid, Variance) and (plain or len(wide) != 1)):
        return None
    sources = [build.broadcast(each, slid.source_shape) for each in sources]
    axes = [axis - sum(own < axis for own in plain) for axis in slid.axes]
    window = tuple(slid.window[each] for each in wide)
    size = math.prod(without_axes(slid.source_shape, plain))
    shared = Work(additions=sources[0].size + size * Moving.cost(monoid, window), memory_bytes=size * x.dtype.itemsize)
    if not Moving.fits(monoid, window, limits.fiber_bytes) or limits.cost(shared) >= limits.cost(
        _folding(monoid, x.size)
    ):
        return None
    if plain:
        sources = [build.reduce(monoid, sources, plain)]
    result = _moved(monoid, sources, window, [axes[each] for each in wide]) if wide else sources[0]
    kept = without_axes(tuple(range(x.ndim)), reduced)
    indices = [
        own._replace(axis=None if own.axis is None else kept.index(own.axis)) for own in without_axes(slid.map, gone)
    ]
    rest = replace(slid, window=without_axes(slid.window, wide), axes=without_axes(tuple(axes), wide))
    return [replace(rest, map=IndexMap(indices)).over(result, node.shape)]


def _folding(monoid: Monoid, points: int) -> Work:
    return Work(additions=points * len(monoid.state_dtypes))


def _moved(monoid: Any, sources: Sequence[Node], window: Shape, axes: Sequence[int]) -> Node:
    x: Any = sources[0]
    is_count = x.op == p.Elementwise(CAST) and x.inputs[0].dtype.kind == "b" and x.dtype.kind in "iu"
    if is_count and monoid == UfuncMonoid(np.add, x.dtype):  # the narrowest integers that hold it are the quickest
        narrow = np.min_scalar_type(math.prod(window))
        counts = sliding.moving(UfuncMonoid(np.add, narrow), [build.cast(x.inputs[0], narrow)], window, axes)
        return build.cast(counts, x.dtype)
    return sliding.moving(monoid, sources, window, axes)


def without_copies(node: Any, limits: Limits) -> list[Node] | None:
    """A weighted sum of windows is a fused reduction, since BLAS would need them copied."""
    if not isinstance(kernel := getattr(node.op, "kernel", None), Contraction):
        return None
    for x, own, other in zip(node.inputs, node.op.inputs, node.op.inputs[::-1]):
        if set(other) <= set(own) and (found := _slid(x)) and x.size > 2 * found[1].size:
            return [by_elements(node.inputs[0], kernel.left, node.inputs[1], kernel.right, kernel.output, own)]
    return None
