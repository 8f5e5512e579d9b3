"""The ways to derive a view from its parent, each with the way to write the view back."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from sharded.array import Array, Lens, base_of, view_of
from sharded.graph import build
from sharded.graph.node import Node
from sharded.graph.primitives import ViewAxis
from sharded.ops.strides import Strides, strides_of
from sharded.sharding.box import Shape, shape_of


class Derivation(ABC):
    """Called with the parent's value, it gives the view's. Equal ones give views of the same elements."""

    @abstractmethod
    def __call__(self, parent: Node) -> Node: ...

    @abstractmethod
    def write(self, parent: Node, value: Node) -> Node:
        """The parent's new value, given the view's."""

    def view(self, x: Array, strides: Strides, writeable: bool = True) -> Array:
        return view_of(x, Lens(self, self.write), strides, writeable)


@dataclass(frozen=True)
class Slicing(Derivation):
    """Slices, flips, transposes and new axes. One that broadcasts cannot be written back."""

    axes: tuple[ViewAxis, ...]
    shape: Shape

    def __call__(self, parent: Node) -> Node:
        return build.view(parent, self.axes, self.shape)

    def write(self, parent: Node, value: Node) -> Node:
        box = []
        inverse: list[ViewAxis] = [(None, 0, 0)] * len(self.shape)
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
    axes = tuple((list(order).index(axis), 0, 1) for axis in range(len(shape)))
    return Slicing(axes, tuple(shape[axis] for axis in order))


@dataclass(frozen=True)
class Regrouping(Derivation):
    """A row-major reshape."""

    shape: Shape

    def __call__(self, parent: Node) -> Node:
        return build.reshape(parent, self.shape)

    def write(self, parent: Node, value: Node) -> Node:
        return build.reshape(value, parent.shape)


def is_view_of(candidate: object, x: Array, derivation: Derivation) -> bool:
    """Whether `candidate` is the view of `x` that `derivation` gives."""
    return (
        isinstance(candidate, Array)
        and candidate._base is base_of(x)
        and candidate._lenses[:-1] == x._lenses
        and candidate._lenses[-1].derive == derivation
    )
