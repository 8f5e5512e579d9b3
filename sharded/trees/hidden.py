"""Finds arrays inside objects that are not trees, so that they are not skipped silently."""

from __future__ import annotations

import dataclasses
import gc
from collections.abc import Iterator
from types import FrameType, FunctionType, GeneratorType, ModuleType
from typing import Any

from sharded.array import Array

MOST_DEPTH = 8
_NOT_CONTAINERS = (type, ModuleType, FunctionType, FrameType, GeneratorType)
"""They lead to the whole program."""


def is_ours(cls: type) -> bool:
    return str(cls.__module__).partition(".")[0] == "sharded"


def holds_arrays(value: Any, kinds: Any = Array) -> bool:
    """Whether it is one of these, or leads to one by attributes and items. None of its own code runs."""
    return any(issubclass(cls, kinds) for level in _levels(value) for cls in set(map(type, level)))


def hidden_arrays(leaf: Any) -> list[Array]:
    """The live arrays to which a leaf leads that is not the library's own."""
    found = [] if is_ours(type(leaf)) else [x for level in _levels(leaf) for x in level if type(x) is Array]
    return [x for x in found if not x.is_deleted()]


def _levels(value: Any) -> Iterator[list[Any]]:
    level, seen = [value], set[int]()
    for _ in range(MOST_DEPTH):
        yield level
        if not (inner := {id(each): each for each in level if _may_hold(each) and id(each) not in seen}):
            return
        seen.update(inner)
        level = gc.get_referents(*inner.values())


def _may_hold(value: Any) -> bool:
    cls = type(value)
    if cls is dict or cls is tuple:  # the collector may have lost interest in them
        return True
    if not gc.is_tracked(value) or issubclass(cls, _NOT_CONTAINERS):
        return False
    return not is_ours(cls) or hasattr(cls, "nnz")


def remedy_for(value: Any) -> str:
    name = type(value).__name__
    first = "" if dataclasses.is_dataclass(value) else f"make {name} a dataclass, "
    return f"{first}register it with sh.tree.register_pytree_node, or pass its arrays in a dict"


def refuse_hidden(leaf: Any) -> None:
    """For a leaf that is about to be passed over."""
    if not is_ours(type(leaf)) and holds_arrays(leaf):
        raise TypeError(f"this {type(leaf).__name__} holds sharded arrays, but is not a tree: {remedy_for(leaf)}")
