"""The ways to derive a view from its parent, each with the way to write the view back."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from sharded.array import Array, Lens, base_of, lenses_of, view_of
from sharded.graph import build
from sharded.graph.direct import viewer
from sharded.graph.node import Node
from sharded.graph.primitives import Assemble, Reshape, View
from sharded.ops.base.driver import primitives as on_driver
from sharded.ops.base.strides import Strides, strides_of
from sharded.sharding.box import Box, Shape, shape_of, size_of
from sharded.sharding.reshape import boxes_of_run, count_runs, runs

MOST_DEFERRED = 4
MOST_PATCHES = 8
"""Up to this many boxes are overwritten one by one."""


def _is_same(a: Node, b: Node) -> bool:
    """Whether two nodes are one, or were derived from one in the same steps."""
    while a is not b:
        if not isinstance(a.op, View | Reshape) or (a.op, a.shape) != (b.op, b.shape):
            return False
        a, b = a.inputs[0], b.inputs[0]
    return True


class Derived(NamedTuple):
    """A step in a path that has yet to be worked out. The other steps are keys."""

    lens: Any
    strides: Strides


def deferred(x: Array, step: tuple) -> functools.partial | None:
    """If the path to `x` has yet to be worked out, and is short: the same with one more step."""
    if type(path := x._lenses) is not functools.partial or len(path.args[1]) >= MOST_DEFERRED:
        return None
    return functools.partial(path.func, path.args[0], (*path.args[1], step))


class Derivation(ABC):
    """Called with the parent's value, it gives the view's. Equal ones give views of the same elements."""

    @abstractmethod
    def __call__(self, parent: Node) -> Node: ...

    @abstractmethod
    def write(self, parent: Node, value: Node) -> Node:
        """The parent's new value, given the view's."""

    def _patches(self, parent: Node, value: Node) -> list[tuple[Box, Node]]:
        """If `value` is this view with a few boxes overwritten: those, in order, with their contents.

        Writing only them to the parent costs the blocks that they touch, and not all that the view spans.
        """
        patches: list[tuple[Box, Node]] = []
        while isinstance(value.op, Assemble) and len(value.inputs) == 2 == len(value.op.boxes) + 1:
            if len(patches) == MOST_PATCHES:
                return []
            patches.insert(0, (value.op.boxes[0], value.inputs[0]))
            value = value.inputs[1]
            if _is_same(value, self(parent)):
                return patches
        return []

    def alias(self, parent: np.ndarray) -> np.ndarray | None:
        return None

    def after(self, earlier: object) -> Derivation | None:
        """One derivation that does the work of both, if there is one."""
        return None

    def following(self, path: tuple[Lens, ...]) -> tuple[Lens, ...]:
        """The path from the base. Merging keeps it short in a loop such as `rest = rest[1:]`."""
        return (*path[:-1], both) if path and (both := self.after(path[-1])) else (*path, self)

    def view(self, x: Array, strides: Strides, writeable: bool = True) -> Array:
        if (view := on_driver.aliasing(x, self.alias, self.axes if isinstance(self, Slicing) else None)) is not None:
            view._lenses, view._strides = deferred(x, Derived(self, strides)) or self.following(lenses_of(x)), strides
            view._writeable = writeable and x._writeable
            return view
        return view_of(x, self, self.following(lenses_of(x)), strides, writeable)


@dataclass(frozen=True)
class Slicing(Derivation):
    """Slices, flips, transposes and new axes. One that broadcasts cannot be written back."""

    axes: tuple[tuple, ...]
    """As `build.view` takes them."""
    shape: Shape

    def __call__(self, parent: Node) -> Node:
        return build.view(parent, self.axes, self.shape)

    def alias(self, parent: np.ndarray) -> np.ndarray | None:
        return self._viewer and self._viewer(parent)

    @functools.cached_property
    def _viewer(self) -> Callable[[np.ndarray], np.ndarray] | None:
        followed = {own[0] for own in self.axes}
        is_plain = all(length == 1 or (length and axis in followed) for axis, length in enumerate(self.shape))
        return viewer(self.axes, self.shape) if is_plain else None

    def after(self, earlier: object) -> Slicing | None:
        if not isinstance(earlier, Slicing) or 0 in self.shape:
            return None
        axes = [
            (None, start, 0)
            if axis is None
            else (own[0], start + step * own[1], 0 if own[0] is None else step * own[2])
            for axis, start, step in earlier.axes
            for own in [() if axis is None else self.axes[axis]]
        ]
        return Slicing(tuple(axes), self.shape)

    def within(self, box: Box) -> Slicing:
        """The slicing that gives only a box of what this one gives."""
        axes = tuple(
            (axis, start, step) if axis is None else (axis, start + step * box[axis].start, step * box[axis].step)
            for axis, start, step in self.axes
        )
        return Slicing(axes, shape_of(box))

    def write(self, parent: Node, value: Node) -> Node:
        if not (patches := self._patches(parent, value)):
            return self._overwrite(parent, value)
        for box, piece in patches:
            parent = self.within(box)._overwrite(parent, piece)
        return parent

    def _overwrite(self, parent: Node, value: Node) -> Node:
        box = []
        inverse: list[tuple] = [(None, 0, 0)] * len(self.shape)
        for own, (axis, start, step) in enumerate(self.axes):
            if axis is None:
                box.append(range(start, start + 1))
                continue
            span = range(start, start + step * self.shape[axis], step)
            box.append(span if step > 0 else span[::-1])
            inverse[axis] = (own, 0, 1) if step > 0 else (own, len(span) - 1, -1)
        return build.overwrite(parent, tuple(box), build.view(value, inverse, shape_of(tuple(box))))

    def strides(self, parent: Strides) -> Strides:
        strides = [0] * len(self.shape)
        for stride, (axis, _, step) in zip(parent, self.axes):
            if axis is not None:
                strides[axis] = stride * step
        return tuple(strides)

    def of(self, x: Array, writeable: bool = True) -> Array:
        return self.view(x, self.strides(strides_of(x)), writeable)


def permutation(shape: Shape, order: Sequence[int]) -> Slicing:
    return _permutation(shape, tuple(order))


@functools.lru_cache(maxsize=256)
def _permutation(shape: Shape, order: tuple[int, ...]) -> Slicing:
    axes = tuple((list(order).index(axis), 0, 1) for axis in range(len(shape)))
    return Slicing(axes, tuple(shape[axis] for axis in order))


@dataclass(frozen=True)
class Regrouping(Derivation):
    """A row-major reshape."""

    shape: Shape

    def __call__(self, parent: Node) -> Node:
        return build.reshape(parent, self.shape)

    def alias(self, parent: np.ndarray) -> np.ndarray | None:
        view = parent.reshape(self.shape)
        return view if np.may_share_memory(view, parent) else None

    def after(self, earlier: object) -> Regrouping | None:
        return self if isinstance(earlier, Regrouping) else None

    def write(self, parent: Node, value: Node) -> Node:
        patches = self._patches(parent, value)
        if not (patches and parent.ndim and all(_is_run(box, self.shape) for box, _ in patches)):
            return build.reshape(value, parent.shape)
        for box, piece in patches:
            rest = build.reshape(piece, (piece.size,))
            for part in boxes_of_run(*next(runs(box, self.shape)), parent.shape):
                own = build.take_box(rest, [range(size_of(part))])
                parent = build.overwrite(parent, part, build.reshape(own, shape_of(part)))
                rest = build.take_box(rest, [range(own.size, rest.size)])
        return parent


def _is_run(box: Box, shape: Shape) -> bool:
    return all(span.step == 1 for span in box) and count_runs(shape_of(box), shape) == 1


def is_view_of(candidate: object, x: Array, derivation: Derivation) -> bool:
    """Whether `candidate` is the view of `x` that `derivation` gives."""
    return (
        isinstance(candidate, Array)
        and candidate._base is base_of(x)
        and lenses_of(candidate) == derivation.following(lenses_of(x))
    )
