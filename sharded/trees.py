"""Pytrees: arrays in nested tuples, lists and dicts, as in JAX. None is a tree with no leaves."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

from sharded.sharding.shardings import PartitionSpec

_BRANCHES = (dict, list, tuple)


def _is_sequence(tree: Any) -> bool:
    return isinstance(tree, (list, tuple)) and not isinstance(tree, PartitionSpec)


def map_leaves(function: Callable[..., Any], tree: Any, *prefixes: Any) -> Any:
    """Calls `function(leaf, *others)` in a fixed order. A leaf of a prefix stands for the subtree in its place."""
    if tree is None:
        return None
    if not isinstance(tree, dict) and not _is_sequence(tree):
        return function(tree, *prefixes)
    keys = sorted(tree, key=repr) if isinstance(tree, dict) else range(len(tree))
    branches = [isinstance(prefix, dict) or _is_sequence(prefix) for prefix in prefixes]
    for prefix, is_branch in zip(prefixes, branches):
        if is_branch and set(prefix if isinstance(prefix, dict) else range(len(prefix))) != set(keys):
            raise ValueError(f"tree structures differ: a {_outline(prefix)} where there is a {_outline(tree)}")
    children = {
        key: map_leaves(function, tree[key], *(p[key] if branch else p for p, branch in zip(prefixes, branches)))
        for key in keys
    }
    if isinstance(tree, dict):
        rebuilt = tree.copy()
        rebuilt.update(children)
        return rebuilt
    return type(tree)(*children.values()) if hasattr(tree, "_fields") else type(tree)(children.values())


def _outline(tree: Any) -> str:
    return f"dict with keys {list(tree)}" if isinstance(tree, dict) else f"{type(tree).__name__} of {len(tree)}"


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    _collect([tree], found)
    return found


def _collect(children: Iterable[Any], found: list[Any]) -> None:
    for child in children:
        if not isinstance(child, _BRANCHES) or isinstance(child, PartitionSpec):
            if child is not None:
                found.append(child)
        elif isinstance(child, dict):
            _collect([child[key] for key in sorted(child, key=repr)], found)
        else:
            _collect(child, found)


def with_leaves(tree: Any, new: Iterable[Any]) -> Any:
    """The same structure with other leaves, in the order of `leaves`."""
    remaining = iter(new)
    return map_leaves(lambda _: next(remaining), tree)


def spread_prefix(prefix: Any, tree: Any) -> list[Any]:
    """For each leaf of `tree`, the leaf of `prefix` that stands for it."""
    found: list[Any] = []
    map_leaves(lambda _, own: found.append(own), tree, prefix)
    for own in found:
        if isinstance(own, dict) or _is_sequence(own):
            raise ValueError(f"tree structures differ: a {_outline(own)} where there is one array")
    return found


def flatten(tree: Any, found: list[Any]) -> Hashable:
    """Appends the leaves to `found`, and returns the structure. Here dicts keep their order, and None is a leaf."""
    if not isinstance(tree, _BRANCHES) or isinstance(tree, PartitionSpec):
        found.append(tree)
        return None
    if isinstance(tree, dict):
        return type(tree), tuple(tree), tuple([flatten(child, found) for child in tree.values()])
    return type(tree), tuple([flatten(child, found) for child in tree])


def refill(tree: Any, new: Iterable[Any]) -> Any:
    """The same structure with other leaves, in the order of `flatten`."""
    return _refilled(tree, iter(new))


def _refilled(tree: Any, new: Iterator[Any]) -> Any:
    if not isinstance(tree, _BRANCHES) or isinstance(tree, PartitionSpec):
        return next(new)
    if isinstance(tree, dict):
        rebuilt = tree.copy()
        for key, child in tree.items():
            rebuilt[key] = _refilled(child, new)
        return rebuilt
    children = [_refilled(child, new) for child in tree]
    return type(tree)(*children) if hasattr(tree, "_fields") else type(tree)(children)
