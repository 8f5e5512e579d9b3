"""Ending arrays before the garbage collector does: one by one, by what they were made from, or by scope."""

from __future__ import annotations

import math
import threading
import weakref
from typing import Any, TypeVar

from sharded import trees
from sharded.array import OPEN_SCOPE, Array, base_of, end, extends_array, node_of
from sharded.graph.ancestors import living_groups, oldest
from sharded.graph.handles import living_handles, views_of
from sharded.running import compute_nodes, is_stale
from sharded.sharding.placement import layout_of
from sharded.trees.structures import form_of

__all__ = ["live_arrays", "scope"]

Tree = TypeVar("Tree")


def _arrays_in(tree: Any) -> list[Array]:
    """An object's other fields are passed over, but a stray item of a list, tuple or dict is a mistake."""
    form_of(tree, items := list[Any](), lambda each: not isinstance(each, list | tuple | dict))
    for item in items:
        if not isinstance(item, Array) and not trees.is_branch(item):
            raise TypeError(f"expected sharded arrays, alone or in a tree, not {type(item).__name__}")
    leaves = trees.leaves(items)
    for leaf in leaves:
        trees.refuse_hidden(leaf)
    return [leaf for leaf in leaves if isinstance(leaf, Array)]


def _ancestors(x: Array) -> dict[int, Array]:
    """`x`, and the live arrays that it was made from."""
    found = [oldest(group) for group in living_groups(node_of(x).ancestry())]
    return {id(each): each for each in (x, base_of(x), *found) if each is not None}


def _is_view_of(view: Array, parent: Array) -> bool:
    """Both have the same base."""
    return parent._base is None or any(each() is parent for each in view._parents)


def _delete(x: Array, spared: Any = ()) -> None:
    for each in [view for view in views_of(base_of(x)) if _is_view_of(view, x)] + [x]:
        if id(each) not in spared:
            end(each)


def live_arrays() -> list[Array]:
    """Every array that is still referred to and not deleted, oldest first. `created_at` says where each was made."""
    return [x for x in living_handles() if not x.is_deleted()]


class scope:
    """A `with` block that deletes, at its end, the arrays that this thread made in it.

    Its methods take an array, or a tree of them, and return what they were given.
    """

    def __init__(self) -> None:
        self._members: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()
        self._borrowed: list[tuple[weakref.ref[Array], scope | None]] = []
        self._outer: scope | None = OPEN_SCOPE.get()
        self._entered = threading.Lock()
        self._closed = False

    def __enter__(self) -> scope:
        if self._closed or not self._entered.acquire(blocking=False):
            raise RuntimeError("a scope can be entered only once: make another with sh.scope()")
        self._outer = OPEN_SCOPE.get()
        OPEN_SCOPE.set(self)
        return self

    def __exit__(self, *error: object) -> None:
        if OPEN_SCOPE.get() is self:
            OPEN_SCOPE.set(self._outer)
        self.close()

    def close(self) -> None:
        """Gives back what it has borrowed and deletes the rest."""
        self._closed = True
        while self._borrowed:
            reference, owner = self._borrowed.pop()
            if (x := reference()) is not None and x._scope is self:
                _hand_over(x, owner)
        for x in reversed(list(self._members.values())):
            end(x)

    def keep(self, arrays: Tree) -> Tree:
        """Hands arrays of this scope to the scope around it, if there is one, so that they outlive this one."""
        for x in _arrays_in(arrays):
            if x._scope is self:
                self._borrowed = [loan for loan in self._borrowed if loan[0]() is not x]
                _hand_over(x, self._outer)
        return arrays

    def attach(self, arrays: Tree) -> Tree:
        """Takes arrays in, to be deleted with this scope."""
        for x in self._takeable(arrays):
            self._borrowed = [loan for loan in self._borrowed if loan[0]() is not x]
            _hand_over(x, self)
        return arrays

    def detach(self, arrays: Tree) -> Tree:
        """Leaves arrays to no scope."""
        for x in _arrays_in(arrays):
            _hand_over(x, None)
        return arrays

    def borrow(self, arrays: Tree) -> Tree:
        """Takes arrays in, and gives them back to their present owners at the end."""
        for x in self._takeable(arrays):
            if x._scope is not self:
                self._borrowed.append((weakref.ref(x), x._scope))
                _hand_over(x, self)
        return arrays

    def _takeable(self, tree: Any) -> list[Array]:
        if self._closed:
            raise RuntimeError("this scope has ended, so it cannot take arrays in")
        arrays = _arrays_in(tree)
        for x in arrays:
            node_of(x)  # raises for a deleted one
        return arrays

    def _adopt(self, x: Array) -> None:
        _hand_over(x, self)

    def __repr__(self) -> str:
        return "<sharded scope, ended>" if self._closed else f"<sharded scope of {len(self._members)} arrays>"


def _hand_over(x: Array, owner: scope | None) -> None:
    """To the nearest scope around `owner` that is still open."""
    while owner is not None and owner._closed:
        owner = owner._outer
    if x._scope is not None:
        x._scope._members.pop(id(x), None)
    x._scope = owner
    if owner is not None:
        owner._members[id(x)] = x


@extends_array
class _Lifetime:
    def delete(self: Any) -> None:
        """Ends this array and its views. Arrays made from it stay valid; its blocks go once none of them needs them."""
        _delete(self)

    def is_deleted(self: Any) -> bool:
        """Whether it has been deleted, or its runtime has been shut down."""
        return self._placement is None or is_stale(self._placement)

    def delete_inputs(self: Any, keep: Any = ()) -> Array:
        """Computes this array, and deletes all that it was made from, except `keep` and what that was made from.

        Of an array and its unchanged copies, the oldest that is still alive counts as the input.
        """
        spared = {id(self)}.union(*map(_ancestors, _arrays_in(keep)))
        compute_nodes([node_of(self)])
        for key, x in _ancestors(self).items():
            if key not in spared:
                _delete(x, spared)
        return self

    def on_device_size_in_bytes(self: Any) -> int:
        """What its shards take on all devices together once it is computed, replicas included."""
        node = node_of(self)
        boxes = layout_of(node.placement, node.shape).boxes.values()
        return node.dtype.itemsize * sum(math.prod(map(len, box)) for box in boxes)

    @property
    def scope(self: Any) -> scope | None:
        """The scope that will delete it, or None."""
        return self._scope

    def __enter__(self: Any) -> Array:
        node_of(self)  # raises for a deleted one
        return self

    def __exit__(self: Any, *error: object) -> None:
        _delete(self)
