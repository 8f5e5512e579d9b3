"""Records sliding windows, and reductions of them that never make the windows."""

from __future__ import annotations

from collections.abc import Sequence

from sharded.graph import build
from sharded.graph.node import Node
from sharded.graph.primitives import Blockwise, Label
from sharded.kernels.monoids import Monoid
from sharded.kernels.windows import Moving, Windows
from sharded.sharding.box import Shape


def halo_of(ndim: int, window: Shape, axes: Sequence[int]) -> Shape:
    """How much longer an array is than its windows are many, along each axis. An axis may slide several times."""
    return tuple(sum(width - 1 for width, own in zip(window, axes) if own % ndim == axis) for axis in range(ndim))


def windows(x: Node, window: Shape, axes: Sequence[int]) -> Node:
    """A view, with a new last axis for each of `axes`."""
    labels = tuple(range(x.ndim + len(window)))
    widths: dict[Label, int] = dict(enumerate(window, x.ndim))
    kernel = Windows(window, tuple(axis % x.ndim - x.ndim for axis in axes))
    halo = halo_of(x.ndim, window, axes) + (0,) * len(window)
    op = Blockwise(kernel, (labels[: x.ndim],), labels, frozenset(widths), workspace=0, halo=halo, is_view=True)
    return build.blockwise(op, [x], x.dtype, widths)


def moving(monoid: Monoid, inputs: Sequence[Node], window: Shape, axes: Sequence[int]) -> Node:
    """The monoid over each window of inputs of one shape."""
    x, labels = inputs[0], tuple(range(inputs[0].ndim))
    kernel = Moving(monoid, window, tuple(axis % x.ndim for axis in axes))
    halo, cost = halo_of(x.ndim, window, axes), Moving.cost(monoid, window)
    op = Blockwise(kernel, (labels,) * len(inputs), labels, halo=halo, cost=cost)
    return build.blockwise(op, inputs, monoid.dtype)
