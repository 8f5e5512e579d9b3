"""Collectives over the named axes of `shard_map` and `vmap`, with the signatures of `jax.lax`.

Each collects the instances' values into one array, does array operations on it, and hands the result back.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from sharded import trees
from sharded.array import Array, wrap
from sharded.autodiff import axes
from sharded.autodiff.axes import Axis
from sharded.autodiff.moving import flattened, move_axis, positions, slice_axis
from sharded.autodiff.terms import Term, zeros_like
from sharded.graph import build
from sharded.graph.build import placed
from sharded.graph.node import Node
from sharded.kernels.monoids import UfuncMonoid
from sharded.ops.base.operands import as_node
from sharded.running import current_fleet
from sharded.sharding.placement import Placement
from sharded.transforms.boundary import arrays_like, nodes_of

__all__ = [
    "all_gather",
    "all_to_all",
    "axis_index",
    "axis_size",
    "pmax",
    "pmean",
    "pmin",
    "ppermute",
    "psum",
    "psum_scatter",
    "pvary",
]

AxisName = Hashable | Sequence[Hashable]


class _Group:
    """The instances along one or more named axes, numbered in row-major order."""

    def __init__(self, axis_name: AxisName, axis_index_groups: object = None) -> None:
        if axis_index_groups is not None:
            raise NotImplementedError("axis_index_groups is not supported: give the mesh an axis for the groups")
        known = {axis.name: axis for axis in axes.open_axes() if axis.name is not None}
        names = list(axis_name) if isinstance(axis_name, tuple | list) else [axis_name]
        for name in names:
            if name not in known:
                raise NameError(
                    f"unbound axis name {name!r}: the enclosing maps have {list(known)}. "
                    "Call collectives inside shard_map, or inside vmap with axis_name="
                )
        if len(set(names)) < len(names):
            raise ValueError(f"an axis is named twice in {axis_name}")
        self.axes: list[Axis] = [known[name] for name in names]
        self.size = math.prod(axis.size for axis in self.axes)
        self._mesh_axes = tuple(str(axis.name) for axis in self.axes if axis.mesh is not None)

    def shared(self, x: Node) -> Node:
        """`x`, whole for every instance."""
        return build.pin(x, self._unsplit(x))

    def _unsplit(self, x: Node) -> Placement:
        for axis in self.axes:
            x = build.pin(x, axis.shared(x))
        return x.placement

    def with_rows_apart(self, x: Node) -> Node:
        """`x`, made with each row where its instance is."""
        own = self._unsplit(x)
        return placed(x, own.with_axes([self._mesh_axes + own.axes[0], *own.axes[1:]]))

    def collect(self, x: Node) -> Node:
        for axis in reversed(self.axes):
            x = axes.collect(axis, x)
        return x if len(self.axes) == 1 else self.with_rows_apart(flattened(x, len(self.axes)))

    def spread(self, x: Node) -> Node:
        if len(self.axes) != 1:
            own = self._unsplit(x)
            leading = [(str(axis.name),) if axis.mesh else () for axis in self.axes]
            x = build.reshape(x, (*(axis.size for axis in self.axes), *x.shape[1:]))
            x = placed(x, own.with_axes([*leading, *own.axes[1:]]))
        for axis in self.axes:
            x = axes.spread(axis, x)
        return x

    def copied(self, x: Node, *, everywhere: bool) -> Node:
        """A copy of `x` for each instance: along unchecked axes only, unless `everywhere`."""
        for axis in self.axes:
            if (everywhere or not axis.checked) and not axis.varies(x):
                x = axes.vary(axis, x)
        return x

    def reduced(self, ufunc: np.ufunc, x: Node) -> Node:
        x = build.cast(x, np.dtype(np.int32)) if ufunc is np.add and x.dtype.kind == "b" else x
        if not x.size:
            return self.shared(zeros_like(x))
        total = build.reduce(UfuncMonoid(ufunc, x.dtype), [self.collect(x)], [0])
        return placed(total, self._unsplit(x))

    def parts(self, x: Node, axis: int, tiled: bool, name: str) -> Node:
        """`x` cut along an axis into a part for each instance, stacked."""
        axis = normalize_axis_index(axis, x.ndim)
        length = x.shape[axis]
        if length % self.size if tiled else length != self.size:
            need = "a multiple of" if tiled else "equal (without tiled=True) to"
            raise ValueError(f"{name} needs axis {axis} of shape {x.shape} to be {need} the {self.size} instances")
        if tiled:
            x = placed(
                build.reshape(x, (*x.shape[:axis], self.size, length // self.size, *x.shape[axis + 1 :])),
                x.placement.with_axes([*x.placement.axes[:axis], (), *x.placement.axes[axis:]]),
            )
        return move_axis(x, axis, 0)


def _joined(parts: Node, axis: int, tiled: bool) -> Node:
    """Stacked parts, concatenated along `axis` if `tiled`, and otherwise stacked there."""
    axis = normalize_axis_index(axis, parts.ndim - tiled)
    x = move_axis(parts, 0, axis)
    if not tiled:
        return x
    names = list(x.placement.axes)
    names[axis : axis + 2] = [names[axis]]
    shape = (*x.shape[:axis], x.shape[axis] * x.shape[axis + 1], *x.shape[axis + 2 :])
    return placed(build.reshape(x, shape), x.placement.with_axes(names))


def _each(function: Callable[[Node], Node], tree: Any) -> Any:
    return arrays_like(tree, map(function, nodes_of(tree)))


def _all_reduce(ufunc: np.ufunc, x: Any, group: _Group) -> Array:
    return wrap(group.copied(group.reduced(ufunc, as_node(x)), everywhere=False))


def psum(x: Any, axis_name: AxisName, *, axis_index_groups: None = None) -> Any:
    """The sum of `x`, which may be a tree, over the instances along the named axes. A Python number stays one."""
    group = _Group(axis_name, axis_index_groups)
    return trees.map_leaves(lambda x: x * group.size if type(x) in (int, float) else _all_reduce(np.add, x, group), x)


def pmean(x: Any, axis_name: AxisName, *, axis_index_groups: None = None) -> Any:
    """The mean of `x` over the instances along the named axes."""
    count = axis_size(axis_name)
    return trees.map_leaves(lambda total: total / count, psum(x, axis_name, axis_index_groups=axis_index_groups))


def pmax(x: Any, axis_name: AxisName, *, axis_index_groups: None = None) -> Any:
    """The elementwise maximum of `x` over the instances along the named axes."""
    group = _Group(axis_name, axis_index_groups)
    return trees.map_leaves(lambda leaf: _all_reduce(np.maximum, leaf, group), x)


def pmin(x: Any, axis_name: AxisName, *, axis_index_groups: None = None) -> Any:
    """The elementwise minimum of `x` over the instances along the named axes."""
    group = _Group(axis_name, axis_index_groups)
    return trees.map_leaves(lambda leaf: _all_reduce(np.minimum, leaf, group), x)


def pvary(x: Any, axis_name: AxisName) -> Any:
    """A copy of a shared `x` for each instance, so that its gradient is each one's own and not their sum."""
    group = _Group(axis_name)
    return _each(lambda leaf: group.copied(leaf, everywhere=True), x)


def all_gather(
    x: Any,
    axis_name: AxisName,
    *,
    axis_index_groups: None = None,
    axis: int = 0,
    tiled: bool = False,
    to: str = "varying",
) -> Any:
    """Every instance's `x`, stacked along a new `axis`, or concatenated along it if `tiled`.

    As in JAX, the result counts as varying. With `to="invarying"` it is one value that the instances share.
    """
    if to not in ("varying", "invarying"):
        raise ValueError(f"to must be 'varying' or 'invarying', not {to!r}")
    group = _Group(axis_name, axis_index_groups)

    def gathered(leaf: Node) -> Node:
        return group.copied(group.shared(_joined(group.collect(leaf), axis, tiled)), everywhere=to == "varying")

    return _each(gathered, x)


def psum_scatter(
    x: Any, axis_name: AxisName, *, scatter_dimension: int = 0, axis_index_groups: None = None, tiled: bool = False
) -> Any:
    """`psum`, of which each instance gets its own index along `scatter_dimension`, or its own slice if `tiled`."""
    group = _Group(axis_name, axis_index_groups)

    def scattered(leaf: Node) -> Node:
        total = group.reduced(np.add, group.parts(leaf, scatter_dimension, tiled, "psum_scatter"))
        return group.spread(group.with_rows_apart(total))

    return _each(scattered, x)


def all_to_all(
    x: Any,
    axis_name: AxisName,
    split_axis: int,
    concat_axis: int,
    *,
    axis_index_groups: None = None,
    tiled: bool = False,
) -> Any:
    """Sends part `j` of `split_axis` to instance `j`, which joins what it receives along `concat_axis`."""
    group = _Group(axis_name, axis_index_groups)

    def exchanged(leaf: Node) -> Node:
        sent = group.collect(group.parts(leaf, split_axis, tiled, "all_to_all"))
        return _joined(group.spread(move_axis(sent, 1, 0)), concat_axis, tiled)

    return _each(exchanged, x)


def ppermute(x: Any, axis_name: AxisName, perm: Sequence[tuple[int, int]]) -> Any:
    """Sends `x` from `source` to `destination` for each pair in `perm`. Instances that get nothing get zeros."""
    group = _Group(axis_name)
    pairs = [(operator.index(source), operator.index(destination)) for source, destination in perm]
    for ends in zip(*pairs):
        if len(set(ends)) < len(ends) or not all(0 <= end < group.size for end in ends):
            raise ValueError(f"perm must have distinct sources and destinations in range({group.size}), not {pairs}")
    stretches = list(_stretches({destination: source for source, destination in pairs}, group.size))

    def permuted(leaf: Node) -> Node:
        sent = group.collect(leaf)
        pieces = [slice_axis(sent if arrives else zeros_like(sent), 0, part) for arrives, part in stretches]
        return group.spread(group.with_rows_apart(build.concatenate(pieces, 0)))

    return _each(permuted, x)


def _stretches(sources: dict[int, int], size: int) -> Iterator[tuple[bool, slice]]:
    """For each stretch of destinations whose sources are evenly spaced, whether they have any, and which."""
    start = 0
    while start < size:
        first, stop = sources.get(start), start + 1
        if first is None:
            while stop < size and stop not in sources:
                stop += 1
            yield False, slice(start, stop)
        else:
            step = sources.get(stop, first + 1) - first
            while sources.get(stop) == first + step * (stop - start):
                stop += 1
            end = first + step * (stop - start)
            yield True, slice(first, end if end >= 0 else None, step)
        start = stop


def axis_index(axis_name: AxisName) -> Array:
    """This instance's position along the named axes, as an int32."""
    group = _Group(axis_name)
    anchor = group.shared(build.scalar(0, build.INDEX, current_fleet()))
    numbers = Term(positions((group.size,), 0, anchor)).cast(np.dtype(np.int32))
    return wrap(group.spread(numbers.node))


def axis_size(axis_name: AxisName) -> int:
    """The number of instances along the named axes."""
    return _Group(axis_name).size
